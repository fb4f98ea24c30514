"""Run the cases named as arguments, or all of them, and print the table of docs/performance.md."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.harness import format_table
from bench.speed import kmeans, start_up, text
from bench.speed.case import BenchmarkInputs
from bench.speed.chart import plot_speed_ratios

CASES = {
    "warm_start": start_up.measure_warm_start,
    "cold_start": start_up.measure_cold_start,
    "parsing": text.measure_parsing,
    "mapping": text.measure_mapping,
    "converting": text.measure_conversion,
    "mini_batch": kmeans.measure_mini_batch,
    "sparse_mini_batch": kmeans.measure_sparse_mini_batch,
    "lloyd": kmeans.measure_lloyd,
}


def format_timing(timing):
    return f"{timing.seconds:.3g} s" + (f", {timing.megabytes:.0f} MB" if timing.megabytes else "")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="CASE", help=", ".join(CASES))
parser.add_argument("--chart", metavar="FILE", help="Also plot the speed ratios to this file.")
arguments = parser.parse_args()
with TemporaryDirectory() as temporary_directory:
    inputs = BenchmarkInputs(Path(temporary_directory))
    results = [result for name in arguments.names or CASES for result in CASES[name](inputs)]
rows = [
    [
        result.case,
        format_timing(result.sofia),
        f"{result.peer_name}: {format_timing(result.peer)}",
        f"**{result.ratio:.3g} ×**",
        result.note,
    ]
    for result in results
]
print(format_table(["Case", "sofia-py", "Peer", "Speed", "Notes"], rows))
if arguments.chart:
    plot_speed_ratios(results, arguments.chart)
failures = [
    f"{result.case}: speed ratio is below the minimum of {result.min_ratio:g} ×"
    for result in results
    if result.ratio < result.min_ratio
]
sys.exit("\n".join(failures) or None)
