"""Test coverage of the 90% prediction intervals on each regression table. Arguments select tables by name."""

import json
import shlex
import sys
from tempfile import TemporaryDirectory

import pandas as pd

from bench.harness import format_table, get_data_directory, measure_run

MIN_COVERAGE, MAX_COVERAGE = 0.87, 0.93


def measure_coverage(path, metadata, directory):
    """Return the test row count, the coverage (overall, narrowest third, widest third) and the thirds' width ratio."""
    flags = ["--label", metadata["target"], *(f"--categorical={name}" for name in metadata.get("categorical", ()))]
    train, test = (shlex.quote(str(path / f"{part}.csv.xz")) for part in ("train", "test"))
    measure_run(f"sofia-fit {train} {shlex.join(flags)} -o {directory}/model")
    measure_run(f"sofia-predict {directory}/model {test} --interval 0.9 -o {directory}/bounds.csv")
    bounds, labels = pd.read_csv(f"{directory}/bounds.csv"), pd.read_csv(path / "test.csv.xz")[metadata["target"]]
    covered, widths = labels.between(bounds.lower, bounds.upper), bounds.upper - bounds.lower
    thirds = pd.qcut(widths.rank(method="first"), 3, labels=False)
    narrow, wide = thirds == 0, thirds == 2
    return (
        len(labels),
        covered.mean(),
        covered[narrow].mean(),
        covered[wide].mean(),
        widths[wide].mean() / widths[narrow].mean(),
    )


def main(names, directory):
    lines, failures = [], []
    for path in sorted((get_data_directory("SOFIA_DATA") / "tables").glob("*/set.json")):
        metadata, name = json.loads(path.read_text()), path.parent.name
        if metadata["task"] == "regress" and (name in names or not names):
            count, *coverages, ratio = measure_coverage(path.parent, metadata, directory)
            lines.append([name, f"{count:,}", *(f"{coverage:.1%}" for coverage in coverages), f"{ratio:.1f}"])
            if not MIN_COVERAGE <= coverages[0] <= MAX_COVERAGE:
                failures.append(name)
    print(
        format_table(["Table", "Test rows", "Covered", "Narrowest third", "Widest third", "Widest ÷ narrowest"], lines)
    )
    if failures:
        sys.exit(f"coverage is outside {MIN_COVERAGE:.0%} to {MAX_COVERAGE:.0%} on {', '.join(failures)}")


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        main(sys.argv[1:], directory)
