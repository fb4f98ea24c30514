"""The time of a default fit and of its predictions beside LightGBM's, in CPU seconds on one thread.

Usage: python -m bench.tables.speed [SET...]

A fit is timed as an entire process that reads the file. LightGBM then predicts with 500 trees, on a frame with
prepared categories, and sofia-py on the frame as pandas reads it. Contenders run interleaved, and the best of three
rounds counts. Exits with an error if a ratio exceeds `MAX_RATIOS`.
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMRegressor

from bench.harness import format_table, get_data_directory
from bench.tables import peers
from sofia_py import Model, load_model

SETS = ["airfoil", "concrete", "ames", "wine_quality", "coupon", "online_shoppers", "bike_sharing", "adult", "diamonds"]
BATCH_ROWS, SINGLE_ROWS, ROUNDS = 50_000, 100, 3
# The maximum ratio of sofia-py's time to LightGBM's, as the median over the sets and at worst.
MAX_RATIOS = {"Fit": (1.2, np.inf), "50,000 rows": (0.4, 1), "One row": (0.5, np.inf), "A dict": (0.2, np.inf)}
LIGHTGBM_FIT = """
import json, pathlib, sys
from bench.tables import peers
directory = pathlib.Path(sys.argv[1])
metadata = json.loads((directory / "set.json").read_text())
peers.fit_lightgbm(*peers.read_tables(directory, metadata, ["train"])[:2], metadata["task"] == "regress", 1)
"""


def measure_process_seconds(*command):
    def get_child_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start = get_child_seconds()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return get_child_seconds() - start


def measure_call_seconds(predict, inputs):
    """Return the median CPU seconds of `predict` over `inputs`."""
    times = []
    for rows in inputs:
        start = time.process_time()
        predict(rows)
        times.append(time.process_time() - start)
    return np.median(times)


def measure_fit_seconds(directory, metadata, output):
    flags = ["--label", metadata["target"], "--threads", 1, "-o", output]
    if metadata["task"] == "regress":
        flags += ["--task", "regress"]
    flags += [word for name in metadata.get("categorical", ()) for word in ("--categorical", name)]
    commands = (
        ("sofia-fit", next(directory.glob("train.csv*")), *flags),
        (sys.executable, "-c", LIGHTGBM_FIT, directory),
    )
    return np.min([[measure_process_seconds(*command) for command in commands] for _ in range(ROUNDS)], axis=0)


def measure_prediction_seconds(directory, metadata, path):
    """Return (sofia-py, LightGBM) seconds for a large batch, a one-row frame, and a dict against a one-row frame."""
    rows, labels, prepared = peers.read_tables(directory, metadata)
    model_class = LGBMRegressor if metadata["task"] == "regress" else LGBMClassifier
    trees = model_class(n_estimators=500, learning_rate=0.05, n_jobs=1, verbose=-1).fit(rows, labels)
    model = Model(load_model(path)._stored_model, 1, 1)
    frame = pd.read_csv(next(directory.glob("test.csv*"))).drop(columns=metadata["target"])
    batch_indices = np.random.default_rng(0).integers(len(frame), size=BATCH_ROWS)
    model.predict(frame)
    contenders = (model.predict, frame), (trees.predict, prepared)
    rounds = [
        [measure_call_seconds(predict, [table.iloc[batch_indices]]) for predict, table in contenders]
        for _ in range(ROUNDS)
    ]
    single = [
        measure_call_seconds(predict, [table.iloc[[row]] for row in range(SINGLE_ROWS)])
        for predict, table in contenders
    ]
    return (
        np.min(rounds, axis=0),
        single,
        (measure_call_seconds(model.predict, frame[:SINGLE_ROWS].to_dict("records")), single[1]),
    )


def main(names):
    data_directory, seconds = get_data_directory("SOFIA_DATA") / "tables", []
    with TemporaryDirectory() as temporary_directory:
        for name in names:
            metadata, path = (
                json.loads((data_directory / name / "set.json").read_text()),
                Path(temporary_directory) / "model",
            )
            seconds.append(
                [
                    measure_fit_seconds(data_directory / name, metadata, path),
                    *measure_prediction_seconds(data_directory / name, metadata, path),
                ]
            )
            print(name, np.round(seconds[-1], 5).tolist(), file=sys.stderr)
    sofia_seconds, lightgbm_seconds = np.moveaxis(seconds, 2, 0)
    ratios = sofia_seconds / lightgbm_seconds
    units = ("s", 1), ("s", 1), ("ms", 1e3), ("ms", 1e3)
    lines = [
        [name, *(f"{a * scale:.2f} / {b * scale:.2f} {unit}" for (a, b), (unit, scale) in zip(pairs, units))]
        for name, pairs in zip(names, seconds)
    ]
    medians, maxima = np.median(ratios, axis=0), ratios.max(axis=0)
    lines += [["Median ratio", *medians.round(2)], ["Worst ratio", *maxima.round(2)]]
    print(format_table(["Set: sofia-py / LightGBM", *MAX_RATIOS], lines))
    results = zip(MAX_RATIOS.items(), medians, maxima)
    if failures := [case for (case, limits), *actual in results if np.greater(actual, limits).any()]:
        sys.exit(f"too slow: {', '.join(failures)}")


if __name__ == "__main__":
    main(sys.argv[1:] or SETS)
