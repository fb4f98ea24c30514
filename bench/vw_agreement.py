"""The test loss that `sofia-fit --for-vw --test` reports, compared with real VW's from the commands that it prints.

Name sets of SOFIA_DATA as arguments, or none for all.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_svmlight_file

from bench.harness import format_table, get_data_directory
from bench.vw import run_script
from sofia_py import load_model
from sofia_py.cli.fit import format_vw_commands
from sofia_py.tables.settings import TableSettings

SETS = [
    "phoneme",
    "svmguide1",
    "madelon",
    "satimage",
    "pendigits",
    "a9a",
    "abalone",
    "kin8nm",
    "cpusmall",
    "california",
]
MAX_DIFFERENCE = 0.05


def compute_vw_loss(labels, scores, classes):
    """Return the RMSE, or the log loss of VW's probabilities, which are the classes' normalised sigmoids."""
    if classes is None:
        return np.sqrt(np.mean(np.square(scores[:, 0] - labels)))
    if scores.shape[1] == 1:
        return np.logaddexp(0, np.where(labels == classes[1], -1, 1) * scores[:, 0]).mean()
    sigmoids = 1 / (1 + np.exp(-scores))
    true_class_sigmoids = sigmoids[np.arange(len(labels)), (labels - classes[0]).astype(int)]
    return -np.log(true_class_sigmoids / sigmoids.sum(axis=1)).mean()


def compare_losses(name, directory):
    data_directory = get_data_directory("SOFIA_DATA") / name
    train, test = (
        next(data_directory.glob("train.*")),
        next(iter([*data_directory.glob("validation.*"), *data_directory.glob("test.*")])),
    )
    task = "--task regress" if name == "abalone" else ""
    summary = json.loads(
        run_script(directory, f"sofia-fit {train} --for-vw -o map --test {test} {task} --json --threads 1").result
    )
    run_script(directory, format_vw_commands(summary["vw"], ["map", str(train)], TableSettings(), None))
    run_script(directory, f"sofia-map map {test} --labels none -o test.vw; vw -d test.vw -t -i model.vw -p p -r raw")
    classes = load_model(directory / "map").classes
    lines = (directory / ("p" if classes is None else "raw")).read_text().splitlines()
    scores = np.array([[float(word.rpartition(":")[2]) for word in line.split()] for line in lines])
    loss = "rmse" if classes is None else "log_loss"
    reported_loss, vw_loss = summary["test"][loss], compute_vw_loss(load_svmlight_file(test)[1], scores, classes)
    difference = f"{vw_loss / reported_loss - 1:+.1%}"
    if abs(vw_loss / reported_loss - 1) > MAX_DIFFERENCE:
        difference += " (misses)"
    return [name, loss, f"{reported_loss:.4g}", f"{vw_loss:.4g}", difference]


def main():
    with tempfile.TemporaryDirectory() as directory:
        lines = [compare_losses(name, Path(directory)) for name in sys.argv[1:] or SETS]
    print(format_table(["Set", "Loss", "Reported", "Real VW", "Difference"], lines))


if __name__ == "__main__":
    main()
