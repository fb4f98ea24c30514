"""A million synthetic rows of 30 mixed columns within --memory 1G against LightGBM, on three draws of the generator.

Usage: python -m bench.tables.million [SEED...]

Seconds are of CPU on one thread: the entire process for sofia-fit, and only the fit for LightGBM.
Exits with an error if LightGBM is faster or more accurate on any draw.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from bench.harness import format_table
from bench.tables.suite import FULL_MODEL, run_contender

TRAINING_ROWS, TEST_ROWS, LEVELS = 1_000_000, 100_000, (2, 3, 4, 6, 10, 20, 50, 200, 1000, 10_000)


def make_synthetic_table(row_count, rng):
    """Return 20 numeric columns, some skewed or incomplete, 10 categorical ones, and a label with interactions."""
    x = rng.normal(size=(20, row_count))
    codes = [(size * rng.random(row_count) ** 2).astype(int) for size in LEVELS]
    effects = [rng.normal(size=size)[column_codes] for size, column_codes in zip(LEVELS, codes)]
    missing = rng.random((3, row_count)) < 0.1
    labels = np.sin(2 * x[0] + x[1]) + x[2] * x[3] / 2 + (x[4] > 0.7) * (x[5] < 0) + np.abs(x[6]) + missing[0] / 2
    labels += sum(effects[::2]) / 3 + effects[9] / 2 + effects[5] * x[7] / 2 + rng.normal(size=row_count) / 2
    x[5:9], x[10:13] = np.exp(x[5:9]), np.where(missing, np.nan, x[10:13])
    columns = {f"x{j}": values.round(3) for j, values in enumerate(x)}
    columns |= {f"c{j}": np.char.add("v", column_codes.astype(str)) for j, column_codes in enumerate(codes)}
    return pd.DataFrame(columns | {"y": labels.round(3)})


def compare_on_seed(seed):
    rows = make_synthetic_table(TRAINING_ROWS + TEST_ROWS, np.random.default_rng(seed))
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        (directory / "set.json").write_text(json.dumps({"target": "y", "task": "regress"}))
        rows[:TRAINING_ROWS].to_csv(directory / "train.csv", index=False)
        rows[TRAINING_ROWS:].to_csv(directory / "test.csv", index=False)
        runs = [
            run_contender(contender, directory, directory, ("--memory", "1G")) for contender in (FULL_MODEL, "lightgbm")
        ]
    print(seed, *runs, file=sys.stderr)
    return runs


def main(seeds):
    draws, formats = [compare_on_seed(seed) for seed in seeds], (".4f", ".0f", ",.0f")
    lines = [
        [seed, *(f"{a:{spec}} / {b:{spec}}" for a, b, spec in zip(*runs, formats))] for seed, runs in zip(seeds, draws)
    ]
    print(format_table(["Seed: sofia-fit / LightGBM", "RMSE", "Seconds", "Peak, MB"], lines))
    if any(sofia.loss > peer.loss or sofia.seconds > peer.seconds for sofia, peer in draws):
        sys.exit("LightGBM is faster or more accurate")


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]] or [0, 1, 2])
