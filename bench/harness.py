"""Timing helpers for a noisy machine: contenders run interleaved, and the best round of each one counts."""

import os
import subprocess
import sys
import sysconfig
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from sofia_py.runtime.threads import count_available_cores, map_in_order, use_threads

CORE_COUNT = count_available_cores()
os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]

# A child inherits its parent's peak memory, so a small intermediate process spawns and measures the command.
_MEASURING_SCRIPT = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp("bash", ["bash", "-o", "pipefail", "-c", sys.argv[1]], os.environ), 0)
print("", time.perf_counter() - start, usage.ru_maxrss, file=sys.stderr)
sys.exit(status != 0)
"""


@dataclass(frozen=True)
class Timing:
    seconds: float
    result: object = None  # The function's return value, or the command's standard output.
    megabytes: float | None = None  # The peak memory of a command's largest process.


def get_data_directory(variable):
    """Return the directory in the environment variable `variable`, or exit if it is unset."""
    if variable not in os.environ:
        sys.exit(f"{variable} must be set to a data directory; see docs/performance.md")
    return Path(os.environ[variable]).resolve()


def is_peer_installed(module_name):
    """Return whether a peer that has no wheel can be imported. If not, report it as absent."""
    is_installed = find_spec(module_name) is not None
    if not is_installed:
        print(f"{module_name} is absent, so it is not compared; see docs/performance.md", file=sys.stderr)
    return is_installed


def measure_run(contender):
    """Return the wall-clock `Timing` of a function in this process, or of a shell command in a new process."""
    if callable(contender):
        start = time.perf_counter()
        result = contender()
        return Timing(time.perf_counter() - start, result)
    process = subprocess.run([sys.executable, "-S", "-c", _MEASURING_SCRIPT, contender], capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{contender}\n{process.stderr}")
    seconds, kilobytes = process.stderr.split()[-2:]
    return Timing(float(seconds), process.stdout, int(kilobytes) / 1024)


def compare_timings(contenders, rounds=3, max_repeat_seconds=float("inf")):
    """Return the best `Timing` by name, for a dictionary of functions or commands.

    A contender that takes more than `max_repeat_seconds` is not repeated, as noise is then negligible.
    """
    timings = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            if all(run.seconds < max_repeat_seconds for run in timings[name]):
                timings[name].append(measure_run(contender))
    return {name: min(runs, key=lambda run: run.seconds) for name, runs in timings.items()}


def measure_sgemm_flops(cores=CORE_COUNT):
    """Return the floating-point operations per second that BLAS reaches on large float32 matrices."""
    matrix = np.random.default_rng(0).standard_normal((2048, 2048), np.float32)
    outputs = [np.zeros_like(matrix) for _ in range(cores)]

    def square_matrix(out):
        np.matmul(matrix, matrix, out=out)

    with use_threads(cores):
        seconds = compare_timings({"sgemm": lambda: list(map_in_order(square_matrix, outputs))}, 5)["sgemm"].seconds
    return cores * 2 * len(matrix) ** 3 / seconds


def format_table(header, rows):
    """Return `header` and `rows` as a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
