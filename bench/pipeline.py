"""Real Vowpal Wabbit on the untuned pipeline's features and on those of `--for-vw`, against a random forest.

Usage: python -m bench.pipeline [--for-vw] [SET]...

The training rows are shuffled. Two classes get the labels ±1, more are numbered from 1, and a regression's label is
standardised. The loss is the test file's RMSE or error rate, divided by the forest's. Times are CPU seconds.
"""

import argparse
import resource
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.datasets import load_svmlight_files
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

from bench.harness import format_table, get_data_directory, measure_run

REGRESSION_SETS = "kin8nm", "abalone", "cpusmall", "california"
CLASSIFICATION_SETS = "madelon", "pendigits", "satimage", "a9a", "svmguide1", "phoneme", "tv16"
PREAMBLE = 'set -e; vw() { python -m vowpalwabbit --quiet "$@"; }'


@dataclass(frozen=True)
class Problem:
    """A data set, written to `directory` as the libsvm files `train` and `test`."""

    name: str
    directory: Path
    test_labels: np.ndarray
    class_count: int  # 0 for regression.

    @property
    def vw_flags(self):
        oaa_flag = f" --oaa {self.class_count}" if self.class_count > 2 else ""
        return f"--loss_function logistic{oaa_flag}" if self.class_count else ""

    def run_script(self, script):
        """Run a shell script in the directory, and return its CPU seconds."""
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        measure_run(f"{PREAMBLE}; cd {self.directory}\n{script}")
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    def compute_loss(self, predictions):
        if not self.class_count:
            return float(np.sqrt(np.mean(np.square(predictions - self.test_labels))))
        classes = np.where(predictions > 0, 1, -1) if self.class_count == 2 else predictions
        return float(np.mean(classes != self.test_labels))

    def score_vw_model(self):
        """Return the loss of model.vw on test.vw."""
        self.run_script("vw -d test.vw -t -i model.vw -p predictions")
        return self.compute_loss(np.loadtxt(self.directory / "predictions"))

    def count_nonzeros(self):
        """Return the mean number of non-zeros in a row of train.vw."""
        text = (self.directory / "train.vw").read_bytes()
        return text.count(b":") / text.count(b"\n")


def prepare_problem(name, directory):
    """Write the set's shuffled and relabelled files, and return the problem."""
    source = get_data_directory("SOFIA_DATA") / name
    paths = next(source.glob("train.*")), next(source.glob("validation.*"), source / "test.libsvm")
    training_rows, test_rows = ([line.split(" ", 1) for line in path.read_text().splitlines()] for path in paths)
    training_rows = [training_rows[i] for i in np.random.default_rng(0).permutation(len(training_rows))]
    labels = np.array([row[0] for row in training_rows + test_rows], float)
    training_count, class_count = len(training_rows), 0
    if name in REGRESSION_SETS:
        labels = (labels - labels[:training_count].mean()) / labels[:training_count].std()
    else:
        classes, labels = np.unique(labels, return_inverse=True)
        class_count = len(classes)
        labels = 2 * labels - 1 if class_count == 2 else labels + 1
    lines = [f"{label:.7g} {''.join(row[1:])}\n" for label, row in zip(labels, training_rows + test_rows)]
    (directory / "train").write_text("".join(lines[:training_count]))
    (directory / "test").write_text("".join(lines[training_count:]))
    return Problem(name, directory, labels[training_count:], class_count)


def score_forest(problem):
    """Return the loss of scikit-learn's random forest of 100 trees."""
    rows, labels, test_rows, _ = load_svmlight_files([problem.directory / "train", problem.directory / "test"])
    forest = RandomForestClassifier() if problem.class_count else RandomForestRegressor(max_features=1 / 3)
    forest.set_params(random_state=0).fit(rows.toarray(), labels)
    return problem.compute_loss(forest.predict(test_rows.toarray()))


def evaluate_untuned(problem, forest_loss):
    """Return the results of the raw columns and of the untuned commands, by column heading."""
    train_vw = f"vw -d train.vw {problem.vw_flags} -f model.vw"
    problem.run_script(f"libsvm2vw train -o train.vw; libsvm2vw test -o test.vw; {train_vw}")
    results = {"Raw columns": problem.score_vw_model() / forest_loss}
    seconds = problem.run_script(
        "sofia-kmeans --k 1000 --seed 1 --threads 1 < train > centres\n"
        f"sofia-map centres train --threads 1 | libsvm2vw --threads 1 > train.vw; {train_vw}"
    )
    problem.run_script("sofia-map centres test -o test.vw")
    results["One pass"] = problem.score_vw_model() / forest_loss
    problem.run_script(f"{train_vw} --passes 10 -c -k --holdout_off")
    results["Ten passes"] = problem.score_vw_model() / forest_loss
    return results | {"Non-zeros": problem.count_nonzeros(), "Seconds": seconds}


def evaluate_tuned(problem, forest_loss):
    """Return the results of `sofia-fit --for-vw`, and the time of a default fit, by column heading."""
    fit = f"sofia-fit train --threads 1 --task {'classify' if problem.class_count else 'regress'}"
    seconds = problem.run_script(f"{fit} --for-vw -o map > train.sh")
    problem.run_script(". ./train.sh; sofia-map map test -o test.vw")
    return {
        "`--for-vw`": problem.score_vw_model() / forest_loss,
        "Non-zeros": problem.count_nonzeros(),
        "Seconds": seconds,
        "Time / a default fit's": seconds / problem.run_script(f"{fit} -o model"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=[*REGRESSION_SETS, *CLASSIFICATION_SETS])
    parser.add_argument("--for-vw", action="store_true")
    arguments = parser.parse_args()
    evaluate, results = evaluate_tuned if arguments.for_vw else evaluate_untuned, {}
    for name in arguments.sets:
        with tempfile.TemporaryDirectory() as directory:
            problem = prepare_problem(name, Path(directory))
            results[name] = evaluate(problem, score_forest(problem))
    values = np.array([list(result.values()) for result in results.values()])
    rows = [*zip(results, values), ("Geometric mean", np.exp(np.log(values).mean(0))), ("Median", np.median(values, 0))]
    lines = [[name, *(f"{value:.3g}" for value in row)] for name, row in rows]
    print(format_table(["Set", *results[arguments.sets[0]]], lines))


if __name__ == "__main__":
    main()
