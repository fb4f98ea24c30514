"""sofia-fit with default options against CatBoost and LightGBM, on the sets in $SOFIA_DATA/tables.

Usage: python -m bench.tables [--without PART]... [--keep FILE] [SET...]

sofia-fit is timed as an entire process, including imports and reading. For the peers, only the fit is timed.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench.harness import format_table, get_data_directory
from bench.tables.ablation import PARTS
from bench.tables.suite import FULL_MODEL, PEERS, ResultCache, RunResult, format_loss, run_contender

TARGETS = "Targets: a mean of 0.98, wins on half, two sets above 1.04, none above 1.15, and 3 times LightGBM's time."


def collect_runs(data_directory, names, contenders, cache_path):
    """Return, by contender, a `RunResult` for each data set in `names`."""
    cache = ResultCache(cache_path)
    runs = {contender: [] for contender in contenders}
    with TemporaryDirectory() as temporary_directory:
        run_contender(FULL_MODEL, data_directory / names[0], Path(temporary_directory))  # Warm up the kernel cache.
        for name in names:
            for contender in contenders:
                values = cache.get_or_compute(
                    f"{name} {contender}", run_contender, contender, data_directory / name, Path(temporary_directory)
                )
                runs[contender].append(RunResult(*values))
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        choices=PARTS,
        help="Also run sofia-fit without this part of its method.",
    )
    parser.add_argument("--keep", type=Path, help="Cache results in this JSON file, and reuse any that it has.")
    parser.add_argument("sets", nargs="*")
    arguments, data_directory = parser.parse_args(), get_data_directory("SOFIA_DATA") / "tables"
    names = arguments.sets or sorted(path.parent.name for path in data_directory.glob("*/set.json"))
    runs = collect_runs(data_directory, names, [*PEERS, FULL_MODEL, *arguments.without], arguments.keep)
    losses = {name: np.array([result.loss for result in results]) for name, results in runs.items()}
    seconds = {name: np.array([result.seconds for result in results]) for name, results in runs.items()}
    best_peer_losses = np.minimum(*(losses[peer] for peer in PEERS))
    contenders = [FULL_MODEL, *PEERS]
    ratios = {variant: losses[variant] / best_peer_losses for variant in [FULL_MODEL, *arguments.without]}
    rows = [
        [
            name,
            *(format_loss(losses[contender][j]) for contender in contenders),
            *(f"{values[j]:.2f}" for values in ratios.values()),
            *(f"{seconds[contender][j]:.1f}" for contender in contenders),
        ]
        for j, name in enumerate(names)
    ]
    means = [f"{np.exp(np.log(values).mean()):.3f}" for values in ratios.values()]
    rows.append(["all", "", "", "", *means, *(f"{seconds[contender].sum():.0f}" for contender in contenders)])
    titles = ["sofia-fit", "CatBoost", "LightGBM"]
    ablation_titles = [f"without {part}" for part in arguments.without]
    print(format_table(["Set", *titles, "Ratio", *ablation_titles, *(f"{title}, s" for title in titles)], rows))
    full_ratios = ratios[FULL_MODEL]
    time_ratio = seconds[FULL_MODEL].sum() / seconds["lightgbm"].sum()
    print(
        f"\nWins on {(full_ratios < 1).sum()} of {len(full_ratios)}; {(full_ratios > 1.04).sum()} above 1.04; "
        f"worst {full_ratios.max():.2f}; {time_ratio:.2f} times LightGBM's time.\n{TARGETS}"
    )


if __name__ == "__main__":
    main()
