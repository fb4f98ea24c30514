"""sofia-fit with no options against a random forest and gradient boosting, on the sets in $SOFIA_DATA.

Usage: python -m bench.tabular [SET...]

Each contender is timed as an entire process that reads the training file and fits. sofia-fit also writes its model,
and is scored by sofia-predict and sofia-score. The trees' time stops before they read the test file.
"""

import json
import shlex
import sys
import time
from dataclasses import dataclass
from tempfile import TemporaryDirectory

from bench.harness import CORE_COUNT, format_table, get_data_directory, measure_run


@dataclass(frozen=True)
class Case:
    score: str
    file_names: tuple = ("train.libsvm", "test.libsvm")
    tree_count: int = 300
    rounds: int = 0  # Boosting rounds. 0 means up to 500, with early stopping.


CLASSIC_FILE_NAMES = "train.libsvm.txt", "validation.libsvm.txt"
SUITE = {
    "kin8nm": Case("rmse", CLASSIC_FILE_NAMES, rounds=2000),
    "madelon": Case("auc", CLASSIC_FILE_NAMES, tree_count=500, rounds=300),
    "madelon500": Case("error"),
    "pendigits": Case("error"),
    "satimage": Case("error"),
    "a9a": Case("error"),
    "abalone": Case("rmse"),
    "svmguide1": Case("error"),
    "phoneme": Case("error"),
    "cpusmall": Case("rmse"),
    "california": Case("rmse"),
}


def run_sofia(case, train, test):
    with TemporaryDirectory() as temporary_directory:
        model = shlex.quote(f"{temporary_directory}/model")
        seconds = measure_run(f"sofia-fit {train} -o {model}").seconds
        flag = "--scores" if case.score == "auc" else ""
        scores = json.loads(measure_run(f"sofia-predict {model} {test} {flag} | sofia-score {test} --json").result)
    return 1 - scores["accuracy"] if case.score == "error" else scores[case.score], seconds


def run_trees(ensemble_type, case, train, test):
    size = case.tree_count if ensemble_type == "forest" else case.rounds
    start = time.time()
    output = measure_run(f"{sys.executable} -m bench.trees {ensemble_type} {size} {case.score} {train} {test}").result
    score, fitted_at = map(float, output.split())
    return score, fitted_at - start


def compute_excess_loss(case, sofia, *trees):
    """Return the relative excess of sofia-fit's loss over the better tree model's. The loss of an AUC is 1 − AUC."""
    sofia, *trees = (1 - score if case.score == "auc" else score for score in (sofia, *trees))
    return sofia / min(trees) - 1


def main(names):
    data_directory, rows, excesses, seconds = get_data_directory("SOFIA_DATA"), [], [], []
    if unknown := set(names) - set(SUITE):
        sys.exit(f"SET must be one of {', '.join(SUITE)}, got {min(unknown)}")
    measure_run(
        f"sofia-fit {shlex.quote(str(data_directory / 'satimage/train.libsvm'))} --k 50 -o /dev/null"
    )  # Warm-up.
    for name in names or SUITE:
        case = SUITE[name]
        paths = [shlex.quote(str(data_directory / name / file)) for file in case.file_names]
        runs = [
            run_sofia(case, *paths),
            *(run_trees(ensemble_type, case, *paths) for ensemble_type in ("forest", "boosting")),
        ]
        scores, times = zip(*runs)
        excesses.append(compute_excess_loss(case, *scores))
        seconds.append(times)
        figures = [f"{score:.4g}" if score < 1000 else f"{score:,.0f}" for score in scores]
        label = case.score if case.score == "error" else case.score.upper()
        rows.append([name, label, *figures, f"{excesses[-1]:+.1%}", *(f"{value:.1f}" for value in times)])
        print(*rows[-1], file=sys.stderr)
    totals = [sum(column) for column in zip(*seconds)]
    rows.append(["total", *[""] * 5, *(f"{total:.1f}" for total in totals)])
    contenders = ["sofia-fit", "Forest", "Boosting"]
    print(
        format_table(
            ["Set", "Score", *contenders, "Loss against the better", *(f"{contender}, s" for contender in contenders)],
            rows,
        )
    )
    print(
        f"\nAt least as good as the better tree model on {sum(value <= 1e-9 for value in excesses)} of "
        f"{len(excesses)}; worst {max(excesses):+.1%}; {totals[0] / totals[1]:.2f} times the forest's time, "
        f"on {CORE_COUNT} cores."
    )


if __name__ == "__main__":
    main(sys.argv[1:])
