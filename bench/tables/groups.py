"""sofia-fit --group against LightGBM on $SOFIA_DATA/lapse, whose test rows are of other policies.

Usage: python -m bench.tables.groups

LightGBM has a rate of 0.05, stops early on a seventh of the policies, and is refitted on all. Times are CPU seconds on
one thread: ours of the entire process, and LightGBM's of its fit alone.
"""

import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from lightgbm import LGBMClassifier, early_stopping
from sklearn.metrics import log_loss

from bench.harness import format_table, get_data_directory
from bench.tables.peers import read_tables
from bench.tables.suite import FULL_MODEL, run_contender

METADATA = {"target": "surrender", "task": "multiclass"}  # This task is scored by log loss.


def run_lightgbm(directory):
    """Return the test log loss, the CPU seconds and the model's megabytes."""
    rows, labels, test_rows = read_tables(directory, METADATA)
    test_labels = read_tables(directory, METADATA, ("test", "test"))[1]
    policies, test_rows = rows.pop("column_0").cat.codes, test_rows.drop(columns="column_0")
    distinct = policies.unique()
    is_held_out = policies.isin(np.random.default_rng(0).permutation(distinct)[: len(distinct) // 7])
    settings, start = {"learning_rate": 0.05, "n_jobs": 1, "verbose": -1}, time.process_time()
    trial = LGBMClassifier(n_estimators=3000, **settings).fit(
        rows[~is_held_out],
        labels[~is_held_out],
        eval_set=[(rows[is_held_out], labels[is_held_out])],
        callbacks=[early_stopping(50, verbose=False)],
    )
    model = LGBMClassifier(n_estimators=round(1.1 * trial.best_iteration_), **settings).fit(rows, labels)
    seconds = time.process_time() - start
    return log_loss(test_labels, model.predict_proba(test_rows)), seconds, len(model.booster_.model_to_string()) / 1e6


def main(directory):
    for path in (get_data_directory("SOFIA_DATA") / "lapse").glob("*.csv*"):
        (directory / path.name).symlink_to(path.resolve())
    (directory / "set.json").write_text(json.dumps(METADATA))
    result = run_contender(FULL_MODEL, directory, directory, ["--group", "policy.ID"])
    results = {
        "sofia-fit": (result.loss, result.seconds, (directory / "model").stat().st_size / 1e6),
        "LightGBM": run_lightgbm(directory),
    }
    lines = [[name, f"{loss:.4f}", f"{seconds:.0f}", f"{size:.1f}"] for name, (loss, seconds, size) in results.items()]
    print(format_table(["Model", "Log loss", "Seconds", "Model, MB"], lines))


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
