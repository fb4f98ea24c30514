"""Benchmark csv2libsvm on one core against pyarrow.csv, and compare its peak memory at ten times the rows."""

import lzma
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from bench.harness import compare_timings, format_table, get_data_directory, measure_run

MEGABYTES = 200
MIN_RATE, MAX_MEMORY_GROWTH = 50, 0.15  # The rate is in MB/s, for the mixed table with and without a schema.
PUBLIC_TABLE_LABELS = {"adult": "income", "nycflights13": "arr_delay", "diabetes130": "readmitted"}

_PEER_SCRIPT = """
import sys, pyarrow.csv as csv
for _ in csv.open_csv(sys.argv[1], csv.ReadOptions(use_threads=False, block_size=1 << 22)): pass
"""


def make_mixed_csv(count=100_000):
    """Return a CSV of orders: an ID, numbers, counts, missing values, small and large category sets, and dates."""
    rng = np.random.default_rng(0)
    columns = {
        "id": [f"SKU-{number:07}" for number in rng.permutation(count)],
        **{f"x{j}": rng.normal(0, 10**j, count).round(4) for j in range(4)},
        "weight": np.where(rng.random(count) < 0.1, np.nan, rng.gamma(9, 8, count).round(2)),
        "quantity": rng.poisson(3, count),
        "visits": rng.integers(0, 5000, count),
        "channel": rng.choice(["web", "phone", "shop", "partner"], count),
        "district": rng.choice([f"District {number}" for number in range(40)], count),
        "seller": rng.choice([f"S{number:x}Z" for number in range(1000)], count),
        "day": np.datetime64("2020-01-01") + rng.integers(0, 1500, count),
        "price": rng.lognormal(4, 1, count).round(2),
    }
    return pd.DataFrame(columns).to_csv(index=False).encode()


def write_repeated_rows(text, megabytes, path):
    header, _, body = text.partition(b"\n")
    with open(path, "wb") as file:
        file.writelines([header, b"\n", *[body] * round(megabytes * 1e6 / len(body))])
    return path


def main(directory, names):
    table_rows, failures = [], []
    for name in names or ["mixed", *PUBLIC_TABLE_LABELS]:
        if name == "mixed":
            text, flags = make_mixed_csv(), "--label price --id id"
        else:
            text = lzma.decompress((get_data_directory("SOFIA_DATA") / "tables" / name / "train.csv.xz").read_bytes())
            flags = f"--label {PUBLIC_TABLE_LABELS[name]}"
        small, large = (
            write_repeated_rows(text, MEGABYTES / divisor, directory / f"{divisor}.csv") for divisor in (10, 1)
        )
        command, schema = f"csv2libsvm {flags} --threads 1 -o /dev/null", f"--schema {directory / name}.json"
        measure_run(f"{command} {small} {schema}")  # Writes the schema and compiles the kernels.
        peer = f"{sys.executable} -c '{_PEER_SCRIPT}' {large}"
        times = compare_timings({"twice": f"{command} {large}", "once": f"{command} {large} {schema}", "peer": peer}, 2)
        rates = [large.stat().st_size / 1e6 / timing.seconds for timing in times.values()]
        peaks = measure_run(f"{command} {small}").megabytes, times["twice"].megabytes
        cell_bytes = len(text) / (text.count(b",") + text.count(b"\n"))
        table_rows.append(
            [name, f"{cell_bytes:.1f}", *(f"{rate:.0f} MB/s" for rate in rates), "{:.0f} MB, {:.0f} MB".format(*peaks)]
        )
        if name == "mixed" and min(rates[:2]) < MIN_RATE:
            failures.append(f"{name}: under {MIN_RATE} MB/s")
        if peaks[1] > peaks[0] * (1 + MAX_MEMORY_GROWTH):
            failures.append(f"{name}: memory grows by more than {MAX_MEMORY_GROWTH:.0%}")
    memory = f"Peak at {MEGABYTES // 10} and {MEGABYTES} MB"
    print(
        format_table(
            ["Table", "Bytes per cell", "Two passes", "With a schema", "`pyarrow.csv` alone", memory], table_rows
        )
    )
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        main(Path(directory), sys.argv[1:])
