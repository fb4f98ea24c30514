"""Measure the serial fraction of three `sofia-kmeans` processes on two threads: 2 × wall time / CPU time − 1."""

import os
import resource
import sys
from tempfile import TemporaryDirectory

import numpy as np

from bench.harness import format_table, get_data_directory, measure_run
from bench.sparse_clustering import make_hashed_documents
from sofia_py import write_libsvm


def measure_seconds(command):
    """Return the wall-clock seconds and the CPU seconds of a shell command."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = measure_run(command).seconds
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(vectors_path):
    write_libsvm("documents.libsvm", *make_hashed_documents(200_000, length=40, width=1 << 16))
    write_libsvm("narrow.libsvm", np.random.default_rng(0).normal(size=(2_000_000, 8)), np.zeros(2_000_000))
    jobs = {  # The arguments and the maximum serial fraction.
        "200,000 sparse documents, k = 1000": ("documents.libsvm --k 1000", 0.15),
        "2 million libsvm rows of 8 columns, k = 1000": ("narrow.libsvm --k 1000", 0.25),
        "Word vectors, k = 4096": (f"{vectors_path} --k 4096", 0.15),
    }
    lines, failures = [], []
    for name, (arguments, max_fraction) in jobs.items():
        command = f"sofia-kmeans {arguments} --seed 1 -o model.npz --threads"
        one_thread = measure_run(f"{command} 1").seconds
        seconds, cpu_seconds = min(measure_seconds(f"{command} 2") for _ in range(2))
        fraction = 2 * seconds / cpu_seconds - 1
        lines.append([name, f"{one_thread:.1f} s", f"{seconds:.1f} s", f"{fraction:.0%}"])
        if fraction > max_fraction:
            failures.append(f"{name}: expected a serial fraction of at most {max_fraction:.0%}, got {fraction:.0%}")
    print(format_table(["Job", "One thread", "Two threads", "Serial"], lines))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    path = get_data_directory("SOFIA_VECTORS")
    with TemporaryDirectory() as directory:
        os.chdir(directory)
        main(path)
