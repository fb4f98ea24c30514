"""Time each case on one core, beside its fastest installed peer, and print the speed ratios, worst first."""

import argparse
import logging
import os
import re
import resource
import shlex
import shutil
import statistics
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from threadpoolctl import threadpool_limits

from bench.harness import format_table
from bench.ratios import peers
from bench.ratios.cases import CASES
from bench.ratios.workload import FILE_WRITERS, SHAPE_RANGES, Workload, draw_shape

MIN_MEDIAN_RATIO, MAX_SLOWER_FRACTION, MIN_RATIO = 2, 0.1, 0.5
MIN_ROUNDS, MAX_ROUNDS, REPEAT_SECONDS = 2, 20, 0.2  # More rounds are run while the fastest times sum to less.


@dataclass(frozen=True)
class CaseResult:
    name: str
    workload: Workload
    seconds: float
    peer_name: str
    peer_seconds: float

    @property
    def ratio(self):
        return self.peer_seconds / self.seconds

    def format_cells(self):
        shape = f"{self.workload.row_count:,} × {self.workload.column_count}, k = {self.workload.k}"
        peer = f"{self.peer_name}: {self.peer_seconds:.3g}"
        return [self.name, shape, f"{self.seconds:.3g}", peer, f"{self.ratio:.3g} ×"]


def get_cpu_seconds():
    """Return the CPU time of this process and its finished children."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def run_command(command, directory):
    process = subprocess.run(command, shell=True, cwd=directory, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{command}\n{process.stderr}")


def prepare_call(contender, workload):
    """Create the inputs of `contender`, and return the function to time."""
    if callable(contender):
        return contender(workload)
    for name in FILE_WRITERS.keys() & contender.split():
        workload.get_path(name)
    command = contender.format(k=workload.k, peer=shlex.join([sys.executable, peers.__file__]))
    return partial(run_command, command, workload.directory)


def measure_case(case, workload):
    """Return a `CaseResult` of each contender's best round, or None if no peer is installed."""
    installed_peers = {name: peer for name, peer in case.peers.items() if find_spec(name) or shutil.which(name)}
    if not installed_peers:
        print(f"{case.name} is skipped, as it requires {' or '.join(case.peers)}", file=sys.stderr)
        return None
    contenders = {"sofia-py": case.sofia} | installed_peers
    calls = {name: prepare_call(contender, workload) for name, contender in contenders.items()}
    seconds = dict.fromkeys(calls, float("inf"))
    for round_count in range(1, MAX_ROUNDS + 1):
        for name, call in calls.items():
            start = get_cpu_seconds()
            call()
            seconds[name] = min(seconds[name], get_cpu_seconds() - start)
        if round_count >= MIN_ROUNDS and round_count * sum(seconds.values()) > REPEAT_SECONDS:
            break
    peer_name = min(installed_peers, key=seconds.get)
    return CaseResult(case.name, workload, seconds["sofia-py"], peer_name, seconds[peer_name])


def measure_size(cases, size, seed):
    """Yield the result of each case that has a peer, and report it on standard error."""
    with TemporaryDirectory() as directory:
        get_workload = cache(lambda shape: Workload(Path(mkdtemp(dir=directory)), seed, *shape))
        for case in cases:
            if result := measure_case(case, get_workload(draw_shape(size, seed, case.row_divisor))):
                print(size, *result.format_cells(), sep=" | ", file=sys.stderr)
                yield result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="A regular expression that selects cases by name.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of the shapes and the data.")
    parser.add_argument("--sizes", nargs="+", choices=SHAPE_RANGES, default=list(SHAPE_RANGES))
    arguments = parser.parse_args()
    # Every contender sizes its thread pool by the CPU affinity, except the libraries that are already loaded.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    threadpool_limits(1)
    warnings.simplefilter("ignore")  # Peers that are given one pass warn that they have not converged.
    logging.disable()

    cases = [case for case in CASES if re.search(arguments.pattern, case.name)]
    results = [result for size in arguments.sizes for result in measure_size(cases, size, arguments.seed)]
    if not results:
        sys.exit(f"pattern {arguments.pattern!r} matches no case with an installed peer")
    results.sort(key=lambda result: result.ratio)
    print(format_table(["Case", "Input", "Seconds", "Peer", "Speed"], [result.format_cells() for result in results]))
    ratios = [result.ratio for result in results]
    median, slower_count = statistics.median(ratios), sum(ratio < 1 for ratio in ratios)
    print(f"\nMedian {median:.2f} ×, minimum {ratios[0]:.2f} ×; {slower_count} of {len(ratios)} are below 1.")
    if median < MIN_MEDIAN_RATIO or slower_count > MAX_SLOWER_FRACTION * len(ratios) or ratios[0] < MIN_RATIO:
        bounds = f"a median of at least {MIN_MEDIAN_RATIO} ×, a minimum of at least {MIN_RATIO} ×"
        sys.exit(f"expected {bounds}, and at most {MAX_SLOWER_FRACTION:.0%} of the ratios below 1")


if __name__ == "__main__":
    main()
