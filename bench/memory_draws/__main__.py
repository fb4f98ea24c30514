"""Run each job on seeded random shapes, and fail if peak memory exceeds --memory plus the base allowance.

If a tool reports that it requires a larger --memory, it is run again with that value, which it must then respect.
"""

import argparse
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from tempfile import TemporaryDirectory

from bench.harness import CORE_COUNT, format_table, measure_run
from bench.memory_draws.inputs import RandomChooser
from bench.memory_draws.jobs import JOBS
from bench.memory_limits import BASE_MEGABYTES, DEFAULT_MEGABYTES, measure_peak_memory

_WITHOUT_MEMORY_FLAG = "sofia-predict", "csv2libsvm", "libsvm2vw"
_MAX_MEGABYTES = 1500  # A run that requires more than this is not retried.


def iter_runs(name, seed):
    """Yield the description, ratio of peak memory to its bound, and outcome of each run of one draw."""
    chooser = RandomChooser(seed, *name.encode())
    shape, commands = JOBS[name](chooser)
    for command in filter(None, commands):
        has_flag = not command.startswith(_WITHOUT_MEMORY_FLAG)
        limit_megabytes = chooser.choose_value(16, 64, 64, 256) if has_flag else DEFAULT_MEGABYTES
        command = " ".join([*command.split(), "--threads", str(chooser.choose_value(1, 2, 2, 16))])
        while True:
            full_command = f"{command} --memory {limit_megabytes}M" if has_flag else command
            peak, outcome = measure_peak_memory(full_command)
            match = re.match(r"requires (\d+)M", outcome)
            required_megabytes = int(match[1]) if match else 0
            if 0 < required_megabytes <= limit_megabytes:
                outcome = f"failed: {outcome}, but --memory is already {limit_megabytes}M"
            yield (
                f"{name} {seed} ({shape}): {full_command}: {peak:.0f} MB",
                peak / (limit_megabytes + BASE_MEGABYTES),
                outcome,
            )
            if not limit_megabytes < required_megabytes <= _MAX_MEGABYTES:
                break
            limit_megabytes = required_megabytes
        if outcome != "ok":
            return


def run_draw(job):
    """Return the results of `iter_runs` for a (name, seed) pair, run in a temporary directory."""
    runs, start = [], time.monotonic()
    with TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        for description, ratio, outcome in iter_runs(*job):
            runs.append((f"{description}; {outcome}", ratio, outcome))
            print(f"{ratio:4.0%} {time.monotonic() - start:4.1f} s {runs[-1][0]}", file=sys.stderr, flush=True)
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="JOB", help=f"Jobs to run: {', '.join(JOBS)}. [default: all]")
    parser.add_argument("--draws", type=int, default=40, help="Number of draws per job. [default: 40]")
    parser.add_argument("--first", type=int, default=0, help="First seed. [default: 0]")
    parser.add_argument("--jobs", type=int, default=CORE_COUNT, help="Concurrent draws. [default: all cores]")
    arguments = parser.parse_args()
    measure_run("sofia-map --compile")  # Otherwise a compiler's memory would count as a tool's.
    seeds = range(arguments.first, arguments.first + arguments.draws)
    lines, failures = [], []
    with ProcessPoolExecutor(arguments.jobs) as pool:
        draws = {name: pool.map(run_draw, [(name, seed) for seed in seeds]) for name in arguments.names or JOBS}
        for name, results in draws.items():
            runs = [run for result in results for run in result]
            failures += [text for text, ratio, outcome in runs if ratio > 1 or outcome.startswith("failed")]
            rejected_count = sum(outcome.startswith(("requires", "rejected")) for _, _, outcome in runs)
            lines.append([name, arguments.draws, len(runs), rejected_count, f"{max(run[1] for run in runs):.0%}"])
    print(format_table(["Job", "Draws", "Runs", "Rejected", "Highest peak ÷ bound"], lines))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
