"""Compare centres for an inverted-file index with SuperKMeans and faiss, as single-threaded processes.

The last 1,000 of SOFIA_VECTORS are the queries, and the rest are the rows. The arguments `training` and `assignment`
select a benchmark.
"""

import os
import sys
from tempfile import TemporaryDirectory

import numpy as np

from bench.clustering import PEER
from bench.harness import compare_timings, format_table, get_data_directory, is_peer_installed, measure_run
from sofia_py.features.distances import find_nearest_centres

QUERIES, NEIGHBOURS, RECALL = 1000, 10, 0.9
K, LARGE_K = 2048, 16_384
SOFIA_COMMAND = "sofia-kmeans --threads 1 --seed 1"


def compute_mean_rows_scanned(queries, centres, labels, neighbours):
    """Return the mean number of rows scanned by a search that probes enough lists to reach RECALL."""
    order = np.argsort(np.square(centres).sum(axis=1) - 2 * queries @ centres.T)
    ranks = np.take_along_axis(order.argsort(), labels[neighbours], axis=1)
    recalls = np.bincount(ranks.ravel(), minlength=len(centres)).cumsum() / ranks.size
    return np.interp(RECALL, recalls, np.bincount(labels, minlength=len(centres))[order].cumsum(axis=1).mean(axis=0))


def benchmark_training(rows, queries):
    chunks = np.array_split(queries, 10)  # The vectors have unit norm, so products rank them as distances do.
    neighbours = np.vstack([np.argpartition(-chunk @ rows.T, NEIGHBOURS)[:, :NEIGHBOURS] for chunk in chunks])
    commands = {flag: f"{SOFIA_COMMAND} rows.npy --k {K} {flag} -o" for flag in ("", "--fast", "--balance")}
    if is_peer_installed("superkmeans"):
        commands["SuperKMeans"] = f"{PEER} SuperKMeans {K} rows.npy"
    timings = compare_timings({name: f"{command} centres{name}.npy" for name, command in commands.items()})
    faiss = measure_run(f"{PEER} faiss {K} rows.npy faiss.npy 1")  # Its peak is that of its first step.
    lines, results = [], {}
    for name, timing in timings.items():
        labels, squared_distances = find_nearest_centres(rows, centres := np.load(f"centres{name}.npy"))
        imbalance = K * np.square(np.bincount(labels) / len(rows)).sum()
        scanned = compute_mean_rows_scanned(queries, centres, labels, neighbours)
        results[name] = timing.seconds, timing.megabytes, squared_distances.mean(dtype=float), imbalance, scanned
        lines.append([name or "Default", *map(format, results[name], (".1f", ".0f", ".4f", ".2f", ",.0f"))])
    print(format_table(["", "Seconds", "Peak, MB", "Mean squared distance", "Imbalance", "Rows scanned"], lines))
    print(f"faiss peaks at {faiss.megabytes:.0f} MB.")
    default, fast, balanced = results[""], results["--fast"], results["--balance"]
    targets = {
        "the default peaks no higher than faiss": default[1] <= faiss.megabytes,
        "--balance has an imbalance of at most 1.2": balanced[3] <= 1.2,
    }
    if peer := results.get("SuperKMeans"):
        targets["--fast is 2.5 × as fast as SuperKMeans, and as good"] = 2.5 * fast[0] <= peer[0] and fast[2] <= peer[2]
        targets["--balance scans 0.9 × the rows, in 1.5 × the time"] = (
            balanced[4] <= 0.9 * peer[4] and balanced[0] <= 1.5 * peer[0]
        )
    return [target for target, is_met in targets.items() if not is_met]


def benchmark_assignment(rows, _):
    measure_run(f"{SOFIA_COMMAND} rows.npy --k {LARGE_K} -o many.npy")
    sofia_command = f"{SOFIA_COMMAND} --model_in many.npy --test_file rows.npy --fast --cluster_assignments_out"
    commands = {"--fast": sofia_command, "faiss": f"{PEER} faiss-search many.npy rows.npy"}
    timings = compare_timings(
        {name: f"{command} labels{name}.npy" for name, command in commands.items()}, max_repeat_seconds=15
    )
    centres, seconds = np.load("many.npy"), [timing.seconds for timing in timings.values()]
    objectives = [np.square(rows - centres[np.load(f"labels{name}.npy")]).sum(dtype=float) for name in timings]
    speedup, loss = seconds[1] / seconds[0], objectives[0] / objectives[1] - 1
    print(f"{LARGE_K} centres: {seconds[0]:.1f} s, faiss {seconds[1]:.1f} s, {speedup:.1f} ×, objective {loss:+.2%}")
    return ["--fast assigns 8 × as fast as faiss, within 0.5%"] if speedup < 8 or loss > 0.005 else []


if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    benchmarks, vectors = (
        {"training": benchmark_training, "assignment": benchmark_assignment},
        np.load(get_data_directory("SOFIA_VECTORS")),
    )
    with TemporaryDirectory() as directory:
        os.chdir(directory)
        np.save("rows.npy", vectors[:-QUERIES])
        failures = [
            failure
            for name in sys.argv[1:] or benchmarks
            for failure in benchmarks[name](*np.split(vectors, [-QUERIES]))
        ]
    sys.exit("\n".join(f"missed: {failure}" for failure in failures) or None)
