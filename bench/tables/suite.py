"""Running one contender on one set, on one thread, and scoring it."""

import json
import shlex
import sys
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from bench.harness import measure_run

PEERS = "catboost", "lightgbm"
FULL_MODEL = "nothing"  # The contender that is sofia-fit with no part disabled.


class ResultCache:
    """Results by key, saved to a JSON file after each computation unless `path` is None."""

    def __init__(self, path):
        self.path = path
        self.results = json.loads(path.read_text()) if path and path.exists() else {}

    def get_or_compute(self, key, function, *arguments):
        """Return the cached result for `key`, or else compute, print and save `function(*arguments)`."""
        if key not in self.results:
            self.results[key] = function(*arguments)
            print(key, self.results[key], file=sys.stderr)
            if self.path:
                self.path.write_text(json.dumps(self.results))
        return self.results[key]


class RunResult(NamedTuple):
    loss: float
    seconds: float  # CPU time.
    megabytes: float


def run_contender(contender, directory, output_directory, flags=()):
    """Return the `RunResult` of `contender`: a peer, `FULL_MODEL`, or the part of sofia-fit to disable."""
    metadata, output = json.loads((directory / "set.json").read_text()), output_directory / "predictions.csv"
    train, test = (next(directory.glob(f"{split}.csv*")) for split in ("train", "test"))

    def measure_command(*arguments):
        return measure_run(shlex.join(map(str, arguments)))

    if contender in PEERS:
        timing = measure_command(sys.executable, "-m", "bench.tables.peers", contender, 1, directory, output)
    else:
        categorical_flags = [
            argument for name in metadata.get("categorical", ()) for argument in ("--categorical", name)
        ]
        arguments = (
            train,
            "--label",
            metadata["target"],
            *categorical_flags,
            "--threads",
            1,
            "-o",
            output_directory / "model",
            *flags,
        )
        timing = measure_command(sys.executable, "-m", "bench.tables.ablation", contender, *arguments)
        score_flags = [] if metadata["task"] == "regress" else ["--scores"]
        measure_command("sofia-predict", output_directory / "model", test, "-o", output, *score_flags)
    truth = pd.read_csv(test, usecols=[metadata["target"]], dtype=str, keep_default_na=False).iloc[:, 0]
    test_loss = compute_loss(metadata["task"], truth, pd.read_csv(output))
    return RunResult(test_loss, float(timing.result.split()[-1]), timing.megabytes)


def format_loss(value):
    """Return a loss with four significant digits, or as an integer from 1,000."""
    return f"{value:.4g}" if value < 1000 else f"{value:,.0f}"


def compute_loss(task, truth, predictions):
    """Return the RMSE, 1 − AUC or log loss, according to `task`."""
    if task == "regress":
        return float(np.sqrt(np.mean((truth.astype(float) - predictions["prediction"]) ** 2)))
    if task == "binary":
        return float(1 - roc_auc_score(truth == truth[0], predictions[f"p_{truth[0]}"]))
    columns = predictions.columns.get_indexer("p_" + truth)
    assert columns.min() >= 0
    probabilities = predictions.to_numpy()[np.arange(len(truth)), columns].astype(float)
    return float(-np.log(np.maximum(probabilities, 1e-6)).mean())
