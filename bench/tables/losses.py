"""sofia-fit under a deviance or the pinball loss, on four jobs in $SOFIA_DATA.

Usage: python -m bench.tables.losses

It prints each test loss, and the CPU seconds on one thread of that fit and of a default regression on the same table.
"""

import json
import resource
import subprocess

from bench.harness import format_table, get_data_directory

CLAIMS = "insurance", "--label claims --drop amount"
JOBS = [  # The directory, the flags that select columns, and those of the loss.
    (*CLAIMS, "--loss poisson --exposure exposure"),
    (*CLAIMS, "--loss poisson --exposure exposure --increasing Bonus"),
    ("insurance", "--label amount --drop claims", "--loss tweedie --exposure exposure"),
    ("tables/diamonds", "--label price", "--loss quantile"),
    ("tables/ames", "--label price", "--loss quantile --quantile 0.9"),
]


def run_fit(name, flags):
    """Return the test metrics and the CPU seconds."""
    directory = get_data_directory("SOFIA_DATA") / name
    command = ["sofia-fit", directory / "train.csv.xz", "--test", directory / "test.csv.xz", *flags.split()]
    command += ["--task", "regress", "--threads", "1", "--json", "--quiet", "-o", "/dev/null"]
    start = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    summary = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return summary["test"], resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - start


def main():
    lines, default_seconds = [], {}
    for name, column_flags, loss_flags in JOBS:
        metrics, seconds = run_fit(name, f"{column_flags} {loss_flags}")
        if (name, column_flags) not in default_seconds:
            default_seconds[name, column_flags] = run_fit(name, column_flags)[1]
        loss = metrics.get("deviance", metrics.get("pinball"))
        lines.append([name, loss_flags, f"{loss:.5g}", f"{seconds:.1f}", f"{default_seconds[name, column_flags]:.1f}"])
    print(format_table(["Table", "Flags", "Loss", "Seconds", "Default fit, seconds"], lines))


if __name__ == "__main__":
    main()
