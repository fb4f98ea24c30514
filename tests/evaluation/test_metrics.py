import math

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from sofia_py.evaluation import metrics
from sofia_py.evaluation.scores import format_metrics, format_to_resolution, format_with_error


@pytest.mark.parametrize("seed", range(5))
def test_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=200)
    predicted = np.round(truth + rng.normal(size=200), 1)  # Rounding makes ties.
    is_positive, is_predicted, probabilities = truth > 0, predicted > 0.3, 1 / (1 + np.exp(-predicted))
    assert metrics.compute_rmse(truth, predicted) == pytest.approx(
        sklearn_metrics.root_mean_squared_error(truth, predicted)
    )
    assert metrics.compute_r_squared(truth, predicted) == pytest.approx(sklearn_metrics.r2_score(truth, predicted))
    assert metrics.compute_accuracy(is_positive, is_predicted) == pytest.approx(
        sklearn_metrics.accuracy_score(is_positive, is_predicted)
    )
    assert metrics.compute_precision(is_positive, is_predicted) == pytest.approx(
        sklearn_metrics.precision_score(is_positive, is_predicted)
    )
    assert metrics.compute_recall(is_positive, is_predicted) == pytest.approx(
        sklearn_metrics.recall_score(is_positive, is_predicted)
    )
    assert metrics.compute_auc(is_positive, predicted) == pytest.approx(
        sklearn_metrics.roc_auc_score(is_positive, predicted)
    )
    assert metrics.compute_log_loss(is_positive, probabilities) == pytest.approx(
        sklearn_metrics.log_loss(is_positive, probabilities)
    )
    assert metrics.compute_f1(is_positive, is_predicted) == pytest.approx(
        sklearn_metrics.f1_score(is_positive, is_predicted)
    )
    expected = sklearn_metrics.average_precision_score(is_positive, predicted)
    assert metrics.ThresholdCurve(is_positive, predicted).compute_average_precision() == pytest.approx(expected)
    classes, table = rng.integers(4, size=200), rng.dirichlet(np.ones(4), 200)
    assert metrics.compute_log_loss(classes, table) == pytest.approx(sklearn_metrics.log_loss(classes, table))
    predicted_classes = table.argmax(axis=1)
    assert (
        metrics.compute_confusion_matrix(classes, predicted_classes, 4)
        == sklearn_metrics.confusion_matrix(classes, predicted_classes)
    ).all()


@pytest.mark.parametrize("depth", [None, 3])
def test_ndcg_matches_scikit_learn_on_interleaved_queries(depth):
    rng = np.random.default_rng(0)
    relevance, predicted, queries = (rng.integers(4, size=300), rng.integers(9, size=300), rng.integers(12, size=300))
    relevance[queries == 0] = 0
    expected = [
        sklearn_metrics.ndcg_score([2.0 ** relevance[queries == q] - 1], [predicted[queries == q]], k=depth)
        for q in range(1, 12)
    ]
    assert metrics.compute_ndcg(relevance, predicted, queries, depth) == pytest.approx(np.mean(expected))


def test_undefined_metrics_are_nan():
    ones, none = np.ones(3), np.zeros(3, bool)
    assert math.isnan(metrics.compute_auc(none, ones))
    assert math.isnan(metrics.compute_precision(none, none))
    assert math.isnan(metrics.compute_r_squared(ones, ones))
    assert math.isnan(metrics.compute_ndcg(0 * ones, ones, ones))
    assert math.isnan(metrics.compute_rmse(ones[:0], ones[:0]))


def make_metric_functions(count=60, seed=0):
    """Return each metric as a function of row indices and weights."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=count)
    predicted = np.round(truth + rng.normal(size=count), 1)
    is_positive, is_predicted, queries = truth > 0.4, predicted > 0.3, rng.integers(6, size=count)
    classes, table = rng.integers(3, size=count), rng.dirichlet(np.ones(3), count)
    return {
        "rmse": lambda i, w: metrics.compute_rmse(truth[i], predicted[i], w),
        "r2": lambda i, w: metrics.compute_r_squared(truth[i], predicted[i], w),
        "accuracy": lambda i, w: metrics.compute_accuracy(is_positive[i], is_predicted[i], w),
        "precision": lambda i, w: metrics.compute_precision(is_positive[i], is_predicted[i], w),
        "recall": lambda i, w: metrics.compute_recall(is_positive[i], is_predicted[i], w),
        "f1": lambda i, w: metrics.compute_f1(is_positive[i], is_predicted[i], w),
        "log_loss": lambda i, w: metrics.compute_log_loss(classes[i], table[i], w),
        "auc": lambda i, w: metrics.compute_auc(is_positive[i], predicted[i], w),
        "average_precision": lambda i, w: metrics.ThresholdCurve(
            is_positive[i], predicted[i], w
        ).compute_average_precision(),
        "mean_auc": lambda i, w: metrics.compute_one_vs_rest(classes[i], table[i], w)[0],
        "ndcg": lambda i, w: metrics.compute_ndcg(classes[i], predicted[i], queries[i], None, w),
    }


@pytest.mark.parametrize("name", [name for name in make_metric_functions() if name != "ndcg"])
def test_integer_weights_equal_repeated_rows(name):
    metric, repeats = make_metric_functions()[name], np.random.default_rng(1).integers(0, 4, 60)
    assert metric(np.arange(60), repeats * 1.0) == pytest.approx(metric(np.repeat(np.arange(60), repeats), None))


@pytest.mark.parametrize("name", make_metric_functions())
def test_influences_are_derivatives(name):
    metric, rows, weights = make_metric_functions()[name], np.arange(60), np.random.default_rng(1).uniform(0.5, 2, 60)
    score = metric(rows, weights)
    changes = [(metric(rows, weights * (1 + 1e-6 * (rows == row))) - score) / 1e-6 for row in rows]
    np.testing.assert_allclose(score.influence, changes, atol=1e-6)


@pytest.mark.parametrize("name", ["rmse", "accuracy", "auc", "average_precision"])
def test_standard_error_matches_deviation_over_independent_samples(name):
    estimates = [make_metric_functions(400, seed)[name](slice(None), None) for seed in range(200)]
    assert np.mean([estimate.compute_standard_error() for estimate in estimates]) == pytest.approx(
        np.std(estimates), rel=0.15
    )


def test_grouped_duplicates_do_not_reduce_standard_error():
    metric, rows = make_metric_functions()["auc"], np.repeat(np.arange(60), 4)
    assert metric(rows, None).compute_standard_error(rows) == pytest.approx(
        metric(slice(None), None).compute_standard_error()
    )


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (0.947123, 0.00412, "0.947 ± 0.004"),
        (41208.3, 812.7, "41,200 ± 800"),
        (0.5, None, "0.500"),
        (0.99971, 0.00012, "1.00 ± 0.0001"),
        (2.0761, 0.1234, "2.08 ± 0.12"),
        (1.23456e-7, 0, "1.23e-07"),
    ],
)
def test_values_are_formatted_with_three_significant_digits(value, error, text):
    assert format_with_error(value, error) == text


def test_formatting_keeps_significant_digits_and_drops_rounding_error():
    assert format_metrics({"auc": 0.94712, "auc_se": 0.0123, "r2": -2e-16, "r2_se": 8e-15, "rmse": 41208.3}) == {
        "AUC": "0.947 ± 0.012",
        "RMSE": "41,200",
        "R²": "0",
    }
    assert [format_to_resolution(1_700_000_123.4, spread) for spread in (1e9, 900)] == [
        "1,700,000,000",
        "1,700,000,120",
    ]
