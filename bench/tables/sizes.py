"""A default fit's seconds on small and wide synthetic tables, and its gain from a second thread on a real one.

Usage: python -m bench.tables.sizes

Each time is the best of five runs of an entire process. Exits with an error if threads change the model's bytes.
"""

import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from bench.harness import compare_timings, format_table, get_data_directory

SHAPES = (400, 10), (1000, 20), (400, 1500)
THREADED_ROWS, ROUNDS = 30_000, 5


def make_synthetic_table(rows, columns):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(columns, rows))
    labels = np.exp((np.sin(2 * x[0]) + x[1] * x[2] / 2 + (x[3] > 0) + rng.normal(size=rows) / 3) / 2)
    return pd.DataFrame(x.T).add_prefix("x").assign(y=labels).round(3)


def main():
    diamonds = pd.read_csv(
        next((get_data_directory("SOFIA_DATA") / "tables/diamonds").glob("train.csv*")), nrows=THREADED_ROWS
    )
    with TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        commands = {}
        for rows, columns in SHAPES:
            make_synthetic_table(rows, columns).to_csv(path := f"{rows}x{columns}.csv", index=False)
            commands[f"{rows:,} × {columns:,}", 1] = f"sofia-fit {path} --label y --threads 1 -o small"
        diamonds.to_csv("diamonds.csv", index=False)
        for threads in 1, 2:
            name = f"The first {THREADED_ROWS:,} rows of diamonds"
            commands[name, threads] = f"sofia-fit diamonds.csv --label price --threads {threads} -o {threads}"
        timings = compare_timings(commands, ROUNDS)
        print(
            format_table(
                ["Table", "Threads", "Seconds"], [[*key, f"{timing.seconds:.2f}"] for key, timing in timings.items()]
            )
        )
        if Path("1").read_bytes() != Path("2").read_bytes():
            sys.exit("the model depends on the number of threads")


if __name__ == "__main__":
    main()
