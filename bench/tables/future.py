"""sofia-fit --time on the tables in $SOFIA_DATA/future, whose test rows are all later than their training rows.

Usage: python -m bench.tables.future [--seeds N] [--keep FILE] [SET...]

The peers' losses are those in that directory's peers.json. Every figure but the spread over seeds is that of seed 0.
"""

import argparse
import json
import resource
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from bench.harness import format_table, get_data_directory
from bench.tables.suite import ResultCache, compute_loss, format_loss

LEVEL = 0.9
TARGETS = "Targets: a mean of 0.96, none above 1.25, seeds within 15%, and coverage of 78% or more."


def fit_and_score(path, seed, temporary_directory):
    """Return the test loss, the fit's CPU seconds and, for a regression, the intervals' coverage and mean score."""
    metadata, model, output = (
        json.loads((path / "set.json").read_text()),
        temporary_directory / "model",
        temporary_directory / "out.csv",
    )
    is_regression, common_flags = metadata["task"] == "regress", ["--threads=1", "--quiet", "-o"]
    flags = [f"--categorical={name}" for name in metadata.get("categorical", ())]
    if is_regression:
        flags.append("--task=regress")
    flags += [f"--label={metadata['target']}", f"--time={metadata['time']}", f"--seed={seed}"]
    start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(["sofia-fit", path / "train.csv.xz", *flags, *common_flags, model], check=True)
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds
    output_flag = f"--interval={LEVEL}" if is_regression else "--scores"
    subprocess.run(["sofia-predict", model, path / "test.csv.xz", output_flag, *common_flags, output], check=True)
    truth = pd.read_csv(path / "test.csv.xz", dtype=str, keep_default_na=False)[metadata["target"]]
    predictions = pd.read_csv(output)
    scores = {"loss": compute_loss(metadata["task"], truth, predictions), "seconds": seconds}
    return scores | (score_intervals(truth.astype(float), predictions) if is_regression else {})


def score_intervals(truth, bounds):
    """Return the coverage and the mean interval score of Gneiting and Raftery: the width plus 2/α times any miss."""
    misses = (bounds.lower - truth).clip(lower=0) + (truth - bounds.upper).clip(lower=0)
    scores = bounds.upper - bounds.lower + 2 / (1 - LEVEL) * misses
    return {"coverage": float((misses == 0).mean()), "score": float(scores.mean())}


def collect_runs(data_directory, names, seed_count, cache_path):
    """Return, by data set, the scores of each seed."""
    cache = ResultCache(cache_path)
    runs = {name: [] for name in names}
    with TemporaryDirectory() as temporary_directory:
        for name in names:
            for seed in range(seed_count):
                runs[name].append(
                    cache.get_or_compute(
                        f"{name} {seed}", fit_and_score, data_directory / name, seed, Path(temporary_directory)
                    )
                )
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="Cache results in this JSON file, and reuse any that it has.")
    parser.add_argument("sets", nargs="*")
    arguments, data_directory = parser.parse_args(), get_data_directory("SOFIA_DATA") / "future"
    peers, rows, ratios = json.loads((data_directory / "peers.json").read_text()), [], []
    runs_by_name = collect_runs(data_directory, arguments.sets or sorted(peers), arguments.seeds, arguments.keep)
    for name, runs in runs_by_name.items():
        first, losses = runs[0], [result["loss"] for result in runs]
        best_peer_loss = min(result["loss"] for result in peers[name].values())
        ratios.append(first["loss"] / best_peer_loss)
        intervals = [f"{first['coverage']:.0%}", format_loss(first["score"])] if "score" in first else ["", ""]
        spread = f"{max(losses) / min(losses) - 1:.1%}"
        rows.append(
            [name, format_loss(first["loss"]), format_loss(best_peer_loss), f"{ratios[-1]:.2f}", spread, *intervals]
        )
    titles = "sofia-fit", "Better peer", "Ratio", "Worst seed over best", "Covered", "Interval score"
    print(format_table(["Set", *titles], rows))
    print(
        f"\nMedian {np.median(ratios):.3f}; geometric mean {np.exp(np.log(ratios).mean()):.3f}; worst "
        f"{max(ratios):.2f}; {sum(runs[0]['seconds'] for runs in runs_by_name.values()):.0f} CPU seconds.\n{TARGETS}"
    )


if __name__ == "__main__":
    main()
