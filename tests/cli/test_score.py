"""sofia-score against scikit-learn's metrics."""

import json
import sys

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

RNG = np.random.default_rng(0)
SIGNS = RNG.choice([-1, 1], 50)
MARGINS = SIGNS + 1.5 * RNG.normal(size=50)
CLASSES = RNG.integers(1, 4, 50)
PROBABILITIES = softmax(np.eye(3)[CLASSES - 1] + RNG.normal(size=(50, 3)), axis=1)


@pytest.fixture
def score_lines(run_command, tmp_path):
    def score_lines(labels, lines, *flags):
        (tmp_path / "truth").write_text("".join(f"{label} 1:1\n" for label in labels))
        return json.loads(run_command("sofia-score", "truth", "--json", *flags, stdin="\n".join(map(str, lines))).out)

    return score_lines


def test_values_followed_by_vw_tags_get_regression_metrics(score_lines):
    result = score_lines(MARGINS, [f"{value} row{i}" for i, value in enumerate(SIGNS * 0.9)])
    assert result["rmse"] == pytest.approx(metrics.root_mean_squared_error(MARGINS, SIGNS * 0.9))
    assert result["r2"] == pytest.approx(metrics.r2_score(MARGINS, SIGNS * 0.9))


@pytest.mark.parametrize("labels", [SIGNS, (SIGNS + 1) // 2])
@pytest.mark.parametrize(("kind", "lines"), [("margins", MARGINS), ("probabilities", expit(MARGINS))])
def test_binary_metrics_match_scikit_learn(score_lines, labels, kind, lines):
    assert {name: x for name, x in score_lines(labels, lines).items() if not name.endswith("_se")} == pytest.approx(
        {
            "rows": 50,
            "read_as": kind,
            "accuracy": metrics.accuracy_score(SIGNS > 0, MARGINS > 0),
            "precision": metrics.precision_score(SIGNS > 0, MARGINS > 0),
            "recall": metrics.recall_score(SIGNS > 0, MARGINS > 0),
            "f1": metrics.f1_score(SIGNS > 0, MARGINS > 0),
            "auc": metrics.roc_auc_score(SIGNS, MARGINS),
            "average_precision": metrics.average_precision_score(SIGNS, MARGINS),
            "log_loss": metrics.log_loss(SIGNS, expit(MARGINS)),
        }
    )


def test_integer_predictions_are_classes_unless_task_is_regress(score_lines):
    predicted = PROBABILITIES.argmax(axis=1) + 1
    assert score_lines(CLASSES, predicted)["accuracy"] == np.mean(predicted == CLASSES)
    assert score_lines(CLASSES, predicted, "--task", "regress")["rmse"] == np.mean((predicted - CLASSES) ** 2) ** 0.5


@pytest.mark.parametrize("line", ["{} {} {}", "1:{} 2:{} 3:{} tag"])
def test_multiclass_probability_metrics_match_scikit_learn(score_lines, line):
    result = score_lines(CLASSES, [line.format(*row) for row in PROBABILITIES])
    assert result["log_loss"] == pytest.approx(metrics.log_loss(CLASSES, PROBABILITIES))
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(CLASSES, PROBABILITIES, multi_class="ovr"))


def test_two_probability_columns_give_binary_auc(score_lines):
    result = score_lines(SIGNS, [f"{1 - probability} {probability}" for probability in expit(MARGINS)])
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(SIGNS, MARGINS))


def test_probabilities_may_all_be_0_or_1(score_lines):
    assert score_lines([0, 1, 1, 1], ["1 0", "0 1", "0 1", "1 0"])["accuracy"] == 0.75


def test_interval_columns_give_coverage(score_lines):
    result = score_lines([1.5, 2.5, 7, 4], ["1 0 2", "2 1 3", "3 2 4", "4 3 5"])
    assert (result["coverage"], result["rmse"]) == pytest.approx((0.75, (16.5 / 4) ** 0.5))


def test_label_after_prediction_is_ignored(score_lines):
    assert score_lines([0, 1, 1], ["0.25\t0", "0\t1", "0.75\t1"])["auc"] == 0.5
    assert score_lines([1, 0, 1], ["0\t1", "0.25\t0", "0.75\t1"])["auc"] == 0.5


def test_integer_tags_after_predictions_are_ignored(score_lines):
    assert score_lines(CLASSES, [f"{label} {row}" for row, label in enumerate(CLASSES, 100)])["accuracy"] == 1
    assert score_lines(SIGNS, [f"{sign / 3} {row % 7}" for row, sign in enumerate(SIGNS)])["auc"] == 1


def test_query_ids_enable_ndcg(score_lines):
    result = score_lines([f"{label} qid:{i // 10}" for i, label in enumerate(CLASSES)], MARGINS)
    expected = metrics.ndcg_score(2.0 ** CLASSES.reshape(5, 10) - 1, MARGINS.reshape(5, 10))
    assert result["ndcg"] == pytest.approx(expected)


def test_vw_probability_output_is_scored(run_command, sample_directory, tmp_path):
    truth = sample_directory / "digits.test.libsvm"
    run_command("libsvm2vw", truth, "--labels", "multiclass", "--first-label", 0, "-o", "rows.vw")
    flags = "--oaa", 10, "--probabilities", "--loss_function", "logistic"
    run_command(sys.executable, "-m", "vowpalwabbit", "-d", "rows.vw", *flags, "-p", "predictions")
    lines = (tmp_path / "predictions").read_text().splitlines()
    probabilities = np.array([[float(word.split(":")[1]) for word in line.split()] for line in lines])
    labels = [int(line.split()[0]) for line in truth.read_text().splitlines()]
    result = json.loads(run_command("sofia-score", truth, "predictions", "--json").out)
    assert result["accuracy"] == np.mean(probabilities.argmax(axis=1) == labels) > 0.5


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        ("1\n", "has 1 predictions, but truth has 2 rows"),
        ("1\nnan\n", ':2: prediction "nan" is not a finite number'),
        ("0,5\n1\n", ':1: prediction "0,5"'),
        ("301 Q0 d1 1 0.9 run\n301 Q0 d2 2 0.1 run\n", ":1: expected one prediction"),
        ("301 0.9\n302 0.1\n", "keep only the column of predictions"),
        ("1 0.9\n0 0.1\n", "keep only the column of predictions"),
        ("7 0\n8 1\n", "keep only the column of predictions"),
        ("1\n?\n", "prediction 2 is missing"),
        ("1 1:1\n0 1:2\n", "pass the file of true labels first"),
        ("0 .9 .1\n1 .2 .8\n", ":2: expected 3 probabilities"),
        (".2 .3 .5\n.2 .3 .5\n", "expected 2 probabilities per line, got 3"),
    ],
)
def test_invalid_predictions_raise_specific_errors(run_failing_command, tmp_path, predictions, message):
    (tmp_path / "truth").write_text("1 1:1\n0 1:2\n")
    assert message in run_failing_command("sofia-score", "truth", stdin=predictions)


def test_libsvm_labels_header_orders_probability_columns(score_lines):
    lines = ["labels 3 1 2", *(f"{row.argmax() + 1} {row[2]} {row[0]} {row[1]}" for row in PROBABILITIES)]
    assert score_lines(CLASSES, lines)["log_loss"] == pytest.approx(metrics.log_loss(CLASSES, PROBABILITIES))


def test_label_weights_apply_to_accuracy(run_command, tmp_path):
    (tmp_path / "truth").write_text("1:3 1:1\n0:1 1:1\n")
    assert (
        json.loads(run_command("sofia-score", "truth", "--json", "--label-weights", stdin="1\n1\n").out)["accuracy"]
        == 0.75
    )
