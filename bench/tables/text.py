"""sofia-fit with default options on the sets in $SOFIA_DATA/text_tables, against the losses that peers.json records.

Usage: python -m bench.tables.text [SET...]

sofia-fit is not told which columns are text. Its time is the CPU time of the entire process on one thread.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench.harness import format_table, get_data_directory
from bench.tables.suite import FULL_MODEL, run_contender

MAX_MEAN_RATIO, MAX_RATIO = 0.95, 1.02
PEERS = {"linear": "Linear on tf-idf", "catboost": "CatBoost", "lightgbm": "LightGBM"}


def main(temporary_directory, names):
    data_directory = get_data_directory("SOFIA_DATA") / "text_tables"
    peer_results, lines, ratios, seconds = json.loads((data_directory / "peers.json").read_text()), [], [], 0
    for name in names or peer_results:
        is_regression = json.loads((data_directory / name / "set.json").read_text())["task"] == "regress"
        result = run_contender(
            FULL_MODEL, data_directory / name, temporary_directory, ["--task", "regress"] if is_regression else []
        )
        losses = [result.loss, *(peer_results[name][peer]["loss"] for peer in PEERS)]
        ratios.append(result.loss / min(losses[1:]))
        lines.append([name, *(f"{loss:.4g}" for loss in losses), f"{ratios[-1]:.2f}", f"{result.seconds:.1f}"])
        seconds += result.seconds
    mean = np.exp(np.log(ratios).mean())
    lines.append(["all", *[""] * (1 + len(PEERS)), f"{mean:.3f}", f"{seconds:.0f}"])
    print(format_table(["Set", "sofia-fit", *PEERS.values(), "Ratio", "sofia-fit, s"], lines))
    if mean > MAX_MEAN_RATIO or max(ratios) > MAX_RATIO:
        sys.exit(f"expected a geometric mean ratio of at most {MAX_MEAN_RATIO}, with no set above {MAX_RATIO}")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), sys.argv[1:])
