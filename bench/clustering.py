"""Compare `sofia-kmeans` with faiss and SuperKMeans, as single-threaded processes. Arguments select cases."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from bench.harness import compare_timings, format_table, get_data_directory, is_peer_installed
from bench.patches import sample_whitened_patches
from sofia_py.features.distances import find_nearest_centres

PEER = f"{sys.executable} {Path(__file__).resolve().with_name('clustering_peer.py')}"


def load_word_vectors():
    return np.load(get_data_directory("SOFIA_VECTORS"))[:100_000]


class Case(NamedTuple):
    load_rows: Callable[[], np.ndarray]
    k: int
    peer: str
    min_speedup: float
    flags: str = ""


CASES = {
    "vectors-256": Case(load_word_vectors, 256, "faiss", 2),
    "vectors-4096": Case(load_word_vectors, 4096, "faiss", 10),
    "vectors-16384": Case(load_word_vectors, 16_384, "faiss", 10),
    "fast-4096": Case(load_word_vectors, 4096, "SuperKMeans", 1, "--fast"),
    "fast-16384": Case(load_word_vectors, 16_384, "SuperKMeans", 1, "--fast"),
    "patches-1600": Case(partial(sample_whitened_patches, 400_000), 1600, "faiss", 5),
    "million-4096": Case(partial(sample_whitened_patches, 1_000_000), 4096, "faiss", 5, "--memory 256M"),
}


class ClusteringResult(NamedTuple):
    seconds: float
    megabytes: float
    objective: float  # The mean squared distance.
    tiny_cluster_count: int  # Clusters with fewer than three rows.


def evaluate_centres(rows, centres, timing):
    labels = find_nearest_centres(rows, centres)[0]
    objective = np.square(rows - centres[labels]).sum(dtype=np.float64) / len(rows)
    tiny_cluster_count = (np.bincount(labels, minlength=len(centres)) < 3).sum()
    return ClusteringResult(timing.seconds, timing.megabytes, objective, tiny_cluster_count)


def run_case(case):
    np.save("rows.npy", rows := case.load_rows())
    sofia_command = f"sofia-kmeans rows.npy --k {case.k} --threads 1 --random_seed 1 {case.flags} --model_out"
    commands = {"sofia": sofia_command, "peer": f"{PEER} {case.peer} {case.k} rows.npy"}
    timings = compare_timings(
        {name: f"{command} {name}.npy" for name, command in commands.items()}, max_repeat_seconds=8
    )
    return [evaluate_centres(rows, np.load(f"{name}.npy"), timing) for name, timing in timings.items()]


def main(names):
    lines, failures = [], []
    for name in names:
        case = CASES[name]
        if not is_peer_installed(case.peer.lower()):
            continue
        sofia, peer = run_case(case)
        pairs = (f"{a:{spec}} / {b:{spec}}" for a, b, spec in zip(sofia, peer, (".1f", ".0f", ".4f", "d")))
        speedup = peer.seconds / sofia.seconds
        lines.append([name, case.peer, f"**{speedup:.3g} ×**", *pairs])
        has_more_tiny_clusters = case.peer == "faiss" and sofia.tiny_cluster_count > peer.tiny_cluster_count
        if speedup < case.min_speedup or sofia.objective > peer.objective or has_more_tiny_clusters:
            failures.append(f"{name}: expected the quality of {case.peer} at {case.min_speedup} × its speed")
    print(format_table(["Case", "Peer", "Speed", "Seconds", "MB", "Mean squared distance", "Tiny clusters"], lines))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with TemporaryDirectory() as directory:
        os.chdir(directory)
        main(sys.argv[1:] or CASES)
