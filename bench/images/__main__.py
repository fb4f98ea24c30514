"""Run one experiment of docs/images.md and print its table. An interrupted run resumes from its cached steps."""

import argparse
from pathlib import Path

from bench.images import caltech, cifar, fashion, few_labels, pairs, speed
from bench.images.work import StepCache
from sofia_py.runtime.threads import use_threads

EXPERIMENTS = {
    "cifar": cifar,
    "pairs": pairs,
    "few-labels": few_labels,
    "caltech": caltech,
    "fashion": fashion,
    "speed": speed,
}

parser = argparse.ArgumentParser(prog="python -m bench.images", description=__doc__)
parser.add_argument(
    "--work",
    type=Path,
    default="build/images",
    metavar="DIRECTORY",
    help="Cache for completed steps. [default: %(default)s]",
)
commands = parser.add_subparsers(dest="name", required=True)
for name, experiment in EXPERIMENTS.items():
    experiment.add_arguments(commands.add_parser(name, help=experiment.__doc__, description=experiment.__doc__))
settings = vars(parser.parse_args())
name = settings.pop("name")
with use_threads():
    EXPERIMENTS[name].run_experiment(StepCache(settings.pop("work") / name), **settings)
