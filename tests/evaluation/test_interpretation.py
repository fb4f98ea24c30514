"""Inference of the kind of a prediction file, and rejection of ambiguous predictions."""

import numpy as np
import pytest
from sklearn import metrics

from sofia_py.evaluation.interpretation import ScoringContext, interpret_predictions
from sofia_py.evaluation.prediction_files import score_prediction_file
from sofia_py.evaluation.scores import Outcomes
from sofia_py.io.formats.npy import make_matrix_rows
from sofia_py.io.formats.predictions import PredictionReader
from sofia_py.io.source import MemorySource
from sofia_py.runtime.errors import SofiaError

RNG = np.random.default_rng(0)
LABELS = np.arange(200) % 5
PREDICTED = np.where(np.arange(200) < 20, (LABELS + 2) % 5, LABELS)


def score_predictions(labels, predicted, queries=None, **options):
    context = ScoringContext(Outcomes(np.array(labels, float), queries=queries), "file", **options)
    predicted = np.array(predicted, float)
    kind, outcomes = interpret_predictions(
        context, **{"predicted" if predicted.ndim == 1 else "probabilities": predicted}
    )
    return {"read_as": kind} | outcomes.compute_metrics()


@pytest.mark.parametrize(("first_label", "first_class"), [(0, 1), (1, 0), (0, 0)])
def test_class_index_origin_is_inferred(first_label, first_class, caplog):
    assert score_predictions(LABELS + first_label, PREDICTED + first_class)["accuracy"] == 0.9
    assert ("appear to be numbered from" in caplog.text) == (first_label != first_class)


def test_first_label_resolves_predictions_that_are_valid_in_both_numberings():
    predicted = np.minimum(PREDICTED, 3)
    assert score_predictions(LABELS, predicted + 1, first_label=0)["accuracy"] == np.mean(predicted == LABELS)
    assert score_predictions(LABELS, predicted + 1, first_label=1)["accuracy"] == np.mean(predicted + 1 == LABELS)


@pytest.mark.parametrize("origin", [0, 1])
@pytest.mark.parametrize("labels", [(3, 4, 5, 6, 7), (-2, -1, 0, 1, 2), (10, 20, 30, 40, 50)])
def test_classes_may_be_numbered_in_the_order_of_the_labels(labels, origin, caplog):
    assert score_predictions(np.take(labels, LABELS), PREDICTED + origin)["accuracy"] == 0.9
    assert f"appear to be numbered from {origin}" in caplog.text


@pytest.mark.parametrize("absent", [[0], [4], [2, 3, 4], [0, 3, 4]])
@pytest.mark.parametrize("shift", [0, 1])
def test_predicted_classes_may_be_absent_from_the_truth(absent, shift):
    mask = ~np.isin(LABELS, absent)
    assert score_predictions(LABELS[mask], PREDICTED[mask] + shift)["accuracy"] == 0.9


def test_weak_model_is_renumbered_only_if_it_predicts_unknown_classes(caplog):
    weak = np.where(np.arange(200) < 5, LABELS, np.arange(200) // 40)
    assert score_predictions(LABELS, weak + 1)["accuracy"] == np.mean(weak == LABELS)
    stars = np.repeat([1, 2, 3, 4, 5], [10, 10, 30, 120, 30])
    assert score_predictions(stars, np.full(200, 3))["accuracy"] == 0.15
    assert "accuracy is higher" in caplog.text


def test_worse_than_random_predictions_trigger_warning(tmp_path, caplog):
    score_predictions(LABELS, (LABELS + 2) % 5)
    assert "fewer than the 40 expected at random" in caplog.text
    np.savetxt(tmp_path / "file", 0.8 - 0.4 * (LABELS % 2) - 0.05 * PREDICTED)
    score_prediction_file(
        MemorySource(make_matrix_rows(np.ones((200, 1), np.float32), LABELS % 2)), str(tmp_path / "file"), 1 << 20
    )
    assert "is below 0.5" in caplog.text


@pytest.mark.parametrize("labels", [(0, 1), (-1, 1), (1, 2), (2, 4)])
@pytest.mark.parametrize("classes", [(0, 1), (-1, 1), (1, 2)])
def test_binary_classes_are_matched_across_encodings(labels, classes):
    result = score_predictions(np.take(labels, [0, 0, 1, 1]), np.take(classes, [0, 1, 1, 1]))
    assert (result["read_as"], result["accuracy"], result["recall"]) == ("classes", 0.75, 1)


@pytest.mark.parametrize("origin", [0, 1])
@pytest.mark.parametrize("absent", [0, 2, 3])
def test_probability_column_may_be_for_absent_class(origin, absent):
    classes = RNG.choice(np.delete(np.arange(4), absent), 150)
    table = 0.7 * RNG.dirichlet(np.ones(4), 150) + 0.3 * np.eye(4)[classes]
    expected = metrics.log_loss(classes, table, labels=range(4))
    assert score_predictions(classes + origin, table)["log_loss"] == pytest.approx(expected)


def test_regression_on_binary_labels_is_thresholded_at_midpoint():
    assert score_predictions([0, 0, 0, 1, 1], [-0.1, 0.2, 0.3, 0.8, 1.1])["accuracy"] == 1


@pytest.mark.parametrize(("label", "accuracy"), [(1, 0.75), (0, 0.25), (-1, 0.25)])
def test_single_class_labels_give_accuracy_but_no_auc(label, accuracy):
    assert score_predictions([label] * 4, [0.9, 0.8, 0.7, 0.2])["accuracy"] == accuracy
    assert not {"auc", "average_precision"} & score_predictions([label] * 4, [0.9, 0.8, 0.7, 0.2]).keys()


def test_error_size_distinguishes_integer_values_from_classes():
    labels, is_wrong = RNG.integers(18, 80, 100), RNG.random(100) < 0.3
    assert score_predictions(labels, labels + is_wrong)["read_as"] == "values"
    assert score_predictions(labels, np.where(is_wrong, labels[::-1], labels))["read_as"] == "classes"


def test_zero_inflated_and_ordinal_integers_get_regression_metrics():
    rng = np.random.default_rng(0)
    claims = rng.integers(1, 60, 500) * (rng.random(500) < 0.3)
    assert score_predictions(claims, rng.permutation(claims))["read_as"] == "values"
    assert score_predictions(LABELS, np.clip(LABELS + rng.integers(-1, 2, 200), 0, 4))["rmse"] < 1
    assert "rmse" not in score_predictions(LABELS, PREDICTED)
    assert score_predictions(np.arange(50) * 3, np.arange(50) * 3)["rmse"] == 0


def test_relevance_grades_are_not_classes():
    result = score_predictions(LABELS, PREDICTED, queries=np.arange(200) // 10)
    assert "ndcg" in result
    assert "accuracy" not in result


def test_positive_class_can_be_smaller_label():
    result = score_predictions([0, 1, 1, 1], [0.2, 0.4, 0.7, 0.9], positive="0")
    assert (result["precision"], result["recall"], result["auc"]) == (0.5, 1, 1)


@pytest.mark.parametrize(
    ("labels", "predicted", "message"),
    [
        (LABELS, RNG.dirichlet(np.ones(2), 200), "expected 5 probabilities per line, got 2"),
        (LABELS, RNG.dirichlet(np.ones(8), 200), "expected 5 probabilities per line, got 8"),
        (10 * LABELS + 10, PREDICTED + 2, "200 of 200 predictions match no label"),
        (LABELS, np.linspace(0, 1, 200), "expected 5 probabilities per row, got one number"),
        (LABELS, np.minimum(LABELS + 1, 4), "first_label 1 to score them unchanged, or first_label 0 to renumber"),
        ([3, 3], [0.2, 0.9], 'every label is "3"'),
    ],
)
def test_ambiguous_predictions_are_rejected(labels, predicted, message):
    with pytest.raises(SofiaError, match=message):
        score_predictions(labels, predicted)


def test_reader_keeps_format_and_line_numbers_across_blocks():
    reader, texts = PredictionReader("file"), [b"?\n", b"0.25 0.75\n", b"\n1e-1 .9\r\n0 1\n", b"?\n"]
    assert np.array_equal(np.vstack(list(reader.parse_blocks(texts))[1:])[:, 1], [0.75, 0.9, 1, np.nan], equal_nan=True)
    assert "probabilities" in reader.split_columns(np.array([[0.25, 0.75]]), np.ones(1))
    with pytest.raises(SofiaError, match='file:8: prediction "1e999"'):
        list(reader.parse_blocks([b"0 1\n1e999 0\n"]))


def test_memory_error_states_sufficient_limit(tmp_path):
    truth = MemorySource(make_matrix_rows(np.ones((30_000, 1), np.float32), np.arange(30_000) % 2))
    (tmp_path / "file").write_text("0.2\n0.9\n" * 15_000)
    with pytest.raises(SofiaError, match="30000 rows requires memory 4M"):
        score_prediction_file(truth, str(tmp_path / "file"), 1 << 20)
    assert score_prediction_file(truth, str(tmp_path / "file"), 3 << 20)["auc"] == 1
    np.savetxt(tmp_path / "file", np.arange(30_000) % 2 / 2 + RNG.random(30_000) / 2)  # All distinct.
    with pytest.raises(SofiaError, match="30000 rows requires memory 4M"):
        score_prediction_file(truth, str(tmp_path / "file"), 3 << 20)
    assert score_prediction_file(truth, str(tmp_path / "file"), 4 << 20)["auc"] == 1
