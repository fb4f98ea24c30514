"""Benchmark sofia-ml on the sparse text data: speed against scikit-learn, and the AUC of every learner and loop."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import roc_auc_score

from bench.harness import compare_timings, format_table, get_data_directory
from sofia_py.io.file_source import LocalFileSource
from sofia_py.sgd.settings import LEARNERS, LOOPS, SgdSettings
from sofia_py.sgd.training import train_sgd
from sofia_py.sgd.weights import SgdModel

COPY_COUNT, MIN_SPEEDUP, AUC_TOLERANCE = 200, 5, 0.001

# One epoch, the minimum for SGDClassifier. sofia-ml gets the same number of steps.
SKLEARN_SCRIPT = """
import sys, numpy
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import SGDClassifier
x, y = load_svmlight_file(sys.argv[1], dtype=numpy.float32)
x.indices, x.indptr = x.indices.astype(numpy.int32), x.indptr.astype(numpy.int32)
model = SGDClassifier(alpha=0.1, max_iter=1, tol=None, random_state=0).fit(x, y)
print(*model.intercept_, *model.coef_[0].tolist())
"""


def benchmark_speed(data_directory):
    x, y = load_svmlight_file(str(data_directory / "test.libsvm"))
    text = (data_directory / "train.libsvm").read_bytes()
    with TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "train.libsvm")
        path.write_bytes(text * COPY_COUNT)
        sofia_command = (
            f"sofia-ml --training_file {path} --iterations {COPY_COUNT * len(text.splitlines())} --random_seed 1"
        )
        sklearn_command = f"{sys.executable} -c '{SKLEARN_SCRIPT}' {path}"
        timings = compare_timings(
            {
                "scikit-learn": sklearn_command,
                "sofia-ml": sofia_command,
                "sofia-ml --threads 1": f"{sofia_command} --threads 1",
            }
        )
    speedups, aucs = {}, {}
    for name, timing in timings.items():
        weights = np.array(timing.result.split()[1:], float)
        aucs[name] = roc_auc_score(y, x[:, : len(weights)] @ weights)
        speedups[name] = timings["scikit-learn"].seconds / timing.seconds
    rows = [
        (name, f"{run.seconds:.2f}", f"{speedups[name]:.1f}", f"{run.megabytes:.0f}", f"{aucs[name]:.4f}")
        for name, run in timings.items()
    ]
    print(format_table(["Reading and training", "Seconds", "Speed", "MB", "Test AUC"], rows))
    if speedups["sofia-ml"] < MIN_SPEEDUP or aucs["sofia-ml"] < aucs["scikit-learn"] - AUC_TOLERANCE:
        sys.exit(f"sofia-ml is under {MIN_SPEEDUP} times as fast at an equal AUC")


def benchmark_accuracy(data_directory):
    training, test = (
        LocalFileSource([str(data_directory / f"{part}.libsvm")]).cache_blocks() for part in ("train", "test")
    )
    labels = np.concatenate([rows.labels for rows in test.iter_blocks()])

    def measure_auc(learner, loop):
        model = train_sgd(training, SgdSettings(learner, loop), SgdModel.from_zeros(), 1 << 30, seed=1)
        return f"{roc_auc_score(labels, np.concatenate(list(test.map_batches(model.compute_margins)))):.4f}"

    print(
        format_table(["Test AUC", *LOOPS], [(name, *(measure_auc(name, loop) for loop in LOOPS)) for name in LEARNERS])
    )


if __name__ == "__main__":
    parts = {"speed": benchmark_speed, "accuracy": benchmark_accuracy}
    for part in sys.argv[1:] or parts:
        parts[part](get_data_directory("SOFIA_DATA") / "sparse_text")
