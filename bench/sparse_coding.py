"""OMP, sparse coding and dictionary training compared with SPAMS and scikit-learn, on whitened CIFAR-10 patches.

SOFIA_CIFAR10 is the directory of binary batches. The tools are timed as whole processes, from libsvm text to
their output; the other libraries are timed on a matrix that is already in memory.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import spams
from sklearn.datasets import load_svmlight_file
from sklearn.decomposition import MiniBatchDictionaryLearning, sparse_encode

from bench.harness import CORE_COUNT, compare_timings, format_table, measure_run
from bench.patches import sample_whitened_patches
from sofia_py.io.formats.libsvm_writer import format_rows
from sofia_py.io.formats.npy import make_matrix_rows
from sofia_py.model.files import load_model

K, NONZEROS, LAMBDA = 1600, 10, 1.0
ROWS, LASSO_ROWS, HELD_OUT_ROWS = 200_000, 20_000, 3000


def write_libsvm(rows, path):
    block = make_matrix_rows(rows, np.zeros(len(rows)))
    path.write_bytes(format_rows(block.annotations, block.to_sparse(), 0))
    return path


def train_dictionary(path, flags):
    timing = measure_run(f"sofia-dict {path} --k {K} {flags} -o {path}.npz")
    return timing.seconds, load_model(f"{path}.npz").get_single_dictionary().atoms


def compute_objective(rows, codes, atoms, penalty=0.0):
    """Return the mean of ‖Ds − x‖² + penalty ‖s‖₁ over the rows that have codes."""
    count = codes.shape[0]
    errors = rows[:count] - codes @ atoms.astype(np.float64)
    return (np.square(errors).sum() + penalty * abs(codes).sum(dtype=np.float64)) / count


def run_spams_lasso(rows, atoms):
    return spams.lasso(rows.T, D=np.asfortranarray(atoms.T), lambda1=LAMBDA / 2, numThreads=CORE_COUNT).T.tocsr()


def compare_coders(rows, directory, flags, run_spams, run_sklearn, sklearn_row_count, penalty):
    path = write_libsvm(rows, directory / "rows")
    _, atoms = train_dictionary(path, "--method omp --nonzeros 10 --iterations 50")
    command = f"sofia-map {path}.npz {path} {flags} -o {directory}/codes"
    timings = compare_timings({"sofia-map": command, "SPAMS": lambda: run_spams(rows, atoms)}, 2)
    timings["scikit-learn"] = measure_run(lambda: run_sklearn(rows[:sklearn_row_count], atoms))
    split = load_svmlight_file(directory / "codes", n_features=2 * K, zero_based=False)[0]
    codes = {name: timing.result for name, timing in timings.items()} | {"sofia-map": split[:, :K] - split[:, K:]}
    rates = {name: codes[name].shape[0] / timing.seconds for name, timing in timings.items()}
    lines = [
        [
            name,
            f"{rate:,.0f}",
            f"{rate / rates['SPAMS']:.3g}",
            f"{compute_objective(rows, codes[name][:sklearn_row_count], atoms, penalty):.5f}",
            f"{compute_objective(rows, codes[name], atoms, penalty):.5f}" if name != "scikit-learn" else "",
        ]
        for name, rate in rates.items()
    ]
    return format_table([flags, "Rows/s", "× SPAMS", f"Objective, first {sklearn_row_count} rows", "All rows"], lines)


def benchmark_omp(patches, directory):
    def run_spams(rows, atoms):  # With its default eps, SPAMS returns no codes in float32.
        return spams.omp(rows.T, np.asfortranarray(atoms.T), L=NONZEROS, eps=1e-10, numThreads=CORE_COUNT).T.tocsr()

    def run_sklearn(rows, atoms):
        return sparse_encode(rows, atoms, algorithm="omp", n_nonzero_coefs=NONZEROS)

    flags = f"--encoder omp --nonzeros {NONZEROS}"
    return compare_coders(patches[:ROWS], directory, flags, run_spams, run_sklearn, 2000, 0.0)


def benchmark_lasso(patches, directory):
    def run_sklearn(rows, atoms):
        return sparse_encode(rows, atoms, algorithm="lasso_lars", alpha=LAMBDA / 2)

    flags = f"--encoder sparse-coding --lambda {LAMBDA}"
    return compare_coders(patches[:LASSO_ROWS], directory, flags, run_spams_lasso, run_sklearn, 200, LAMBDA)


def benchmark_training(patches, directory, seconds=60):
    """Train each library for `seconds`, and score every dictionary with SPAMS's lasso."""
    rows, held_out = patches[:ROWS], patches[ROWS:]

    def run_spams():
        return spams.trainDL(rows.T, K=K, lambda1=LAMBDA / 2, iter=-seconds, numThreads=CORE_COUNT, verbose=False).T

    def run_sklearn():
        learner = MiniBatchDictionaryLearning(K, alpha=LAMBDA / 2, dict_init=rows[-K:].copy(), random_state=0)
        deadline, start = time.perf_counter() + seconds, 0
        while time.perf_counter() < deadline:
            learner.partial_fit(rows[start : start + learner.batch_size])
            start = (start + learner.batch_size) % len(rows)
        return learner.components_

    results = {}
    for name, peer in {"spams.trainDL": run_spams, "MiniBatchDictionaryLearning": run_sklearn}.items():
        timing = measure_run(peer)
        results[name] = timing.seconds, timing.result
    path = write_libsvm(rows, directory / "rows")
    for flags in "--iterations 60", "--iterations 120", "":
        results[f"sofia-dict {flags}"] = train_dictionary(path, f"--method sparse-coding --lambda {LAMBDA} {flags}")
    lines = [
        [name, f"{elapsed:.1f}", f"{compute_objective(held_out, run_spams_lasso(held_out, atoms), atoms, LAMBDA):.3f}"]
        for name, (elapsed, atoms) in results.items()
    ]
    return format_table(["Training by sparse coding", "Seconds", "Held-out objective"], lines)


def main():
    cases = {"omp": benchmark_omp, "lasso": benchmark_lasso, "training": benchmark_training}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--case", action="append", choices=cases, help="Benchmark to run; may be repeated. [default: all]"
    )
    names = parser.parse_args().case or cases
    warnings.filterwarnings("ignore", module="sklearn")
    patches = sample_whitened_patches(ROWS + HELD_OUT_ROWS)
    for name in names:
        with tempfile.TemporaryDirectory() as directory:
            print(cases[name](patches, Path(directory)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
