"""Fits to in-memory rows: accuracy, explicit settings and edge cases."""

from functools import cache

import numpy as np
import pytest
from sklearn import datasets, metrics
from sklearn.ensemble import RandomForestRegressor

from sofia_py.evaluation.effects import compute_importances
from sofia_py.evaluation.model_scores import predict_test_rows
from sofia_py.features.encoders import ENCODERS
from sofia_py.fitting.fit import fit_model
from sofia_py.fitting.labels import LabelStatistics
from sofia_py.fitting.settings import FitSettings
from sofia_py.io.source import MemorySource
from sofia_py.runtime.errors import SofiaError
from tests.fitting.fits import PicklingSource, fit_arrays, make_source, score_result


def get_importances(result):
    importances = compute_importances(result.model, result.assessment.training_sample.features, thorough=True)
    return np.array([importances[column] for column in sorted(importances)])


def render_page(result):
    return result.add_importances(thorough=True).render_report("rows")


def make_rings(count, seed=0):
    """Return two classes that are not linearly separable."""
    return datasets.make_circles(count, noise=0.08, factor=0.4, random_state=seed)


@cache
def fit_friedman():
    """Return the fit, rows and labels. Five of the twenty columns are informative, and the noise is 1."""
    rows, labels = datasets.make_friedman1(2200, 20, noise=1, random_state=0)
    return fit_arrays(rows[:1200], labels[:1200]), rows, labels


def test_fit_approaches_noise_level_and_beats_random_forest():
    result, rows, labels = fit_friedman()
    forest = RandomForestRegressor(30, random_state=0).fit(rows[:1200], labels[:1200])
    rmse = score_result(result, rows[1200:], labels[1200:])["rmse"]
    assert rmse < 1.15 < metrics.root_mean_squared_error(labels[1200:], forest.predict(rows[1200:]))
    assert result.model.info["validation"]["rmse"] == pytest.approx(rmse, rel=0.15)


def test_importance_identifies_informative_columns():
    values = get_importances(fit_friedman()[0])
    assert values[:5].min() > 3 * values[5:].max()
    assert values[3] == pytest.approx(10 / 12**0.5 / 4.88, rel=0.15)  # The term 10 x₄, against the total.


def test_linear_importances_are_proportional_to_term_scales():
    rows = np.random.default_rng(0).normal(size=(3000, 3))
    values = get_importances(fit_arrays(rows * [1, 100, 1], rows @ [3.0, 4, 0], encoder="none"))
    np.testing.assert_allclose(values, [0.6, 0.8, 0], atol=0.02)


def test_validation_score_is_not_inflated_on_pure_noise():
    rng = np.random.default_rng(0)
    validation = fit_arrays(rng.normal(size=(200, 30)), rng.normal(size=200)).model.info["validation"]
    assert (validation["folds"], validation["rows"]) == (5, 200)
    assert -0.25 < validation["r2"] < 0.05


def test_fit_is_robust_to_skewed_columns_and_large_offsets():
    def distort_rows(rows):
        return np.column_stack([np.exp(8 * rows[:, 0]), 1e5 + 10 * rows[:, 1], np.full(len(rows), 7)])

    (rows, labels), (test_rows, truth) = make_rings(400), make_rings(400, 1)
    assert (
        score_result(fit_arrays(distort_rows(rows), labels, folds=2), distort_rows(test_rows), truth)["accuracy"] > 0.98
    )


@pytest.mark.parametrize(
    "settings",
    [
        *({"encoder": name} for name in ("rbf", "laplacian", "triangle", "nearest", "soft-threshold")),
        *({"loss": name} for name in ("squared-hinge", "logistic")),
        *({"scale": name} for name in ("none", "standard", "rank")),
        {"gamma": 2.5},
        {"penalty": 0.001},
    ],
    ids=str,
)
@pytest.mark.usefixtures("low_effort_fit")
def test_explicit_setting_is_used(settings):
    result = fit_arrays(*make_rings(120), k=20, folds=2, **settings)
    info = result.model.info | result.model.info["maps"][0]
    assert {name: info[name] for name in settings} == settings
    assert info["k"] == 20
    assert score_result(result, *make_rings(300, 1))["accuracy"] > 0.93


@pytest.mark.parametrize("encoder", [*ENCODERS.names, "none"])
@pytest.mark.usefixtures("low_effort_fit")
def test_every_encoder_fits_and_reports(encoder):
    rows, labels = datasets.make_blobs(90, 4, centers=3, random_state=1)
    result = fit_arrays(rows, labels, encoder=encoder, folds=2, time_budget=1e-9)
    assert score_result(result, rows, labels)["accuracy"] > 0.9
    assert "Confusion matrix" in render_page(result)


@pytest.mark.usefixtures("low_effort_fit")
def test_metrics_match_scikit_learn():
    rows, labels = datasets.make_blobs(500, centers=3, cluster_std=3, random_state=0)
    model = fit_arrays(rows[:200], labels[:200], folds=2).model
    predictions = predict_test_rows(model, make_source(rows[200:], labels[200:]), 300)[0]
    probabilities, truth = predictions.head.scores_to_probabilities(predictions.scores), labels[200:]
    assert {name: x for name, x in predictions.compute_metrics().items() if not name.endswith("_se")} == pytest.approx(
        {
            "rows": 300,
            "accuracy": metrics.accuracy_score(truth, probabilities.argmax(axis=1)),
            "auc": metrics.roc_auc_score(truth, probabilities, multi_class="ovr"),
            "average_precision": metrics.average_precision_score(truth, probabilities),
            "log_loss": metrics.log_loss(truth, probabilities),
        }
    )


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("kind", [MemorySource, PicklingSource])
def test_streamed_head_matches_in_memory_head(kind, loss):
    rows, labels = datasets.make_classification(6000, 8, flip_y=0.3, random_state=0)
    settings = {"encoder": "none", "scale": "none", "penalty": 0.01, "loss": loss}
    streamed = fit_model(kind(make_source(rows, labels).rows), FitSettings(memory=50_000, **settings))
    assert streamed.model.info["validation"]["rows"] < 300
    np.testing.assert_allclose(streamed.head.weights, fit_arrays(rows, labels, **settings).head.weights, atol=0.01)


@pytest.mark.parametrize("loss", ["squared", "squared-hinge"])
@pytest.mark.usefixtures("low_effort_fit")
def test_kernel_fit_streams_rows_through_pickling_source(loss):
    result = fit_model(
        PicklingSource(make_source(*make_rings(4000)).rows), FitSettings(memory=40_000, k=20, folds=2, loss=loss)
    )
    assert result.model.info["validation"]["rows"] < 400
    assert score_result(result, *make_rings(500, 1))["accuracy"] > 0.99


@pytest.mark.usefixtures("low_effort_fit")
def test_unlabeled_rows_are_used_for_centres():
    rows, labels = make_rings(30)
    result = fit_model(make_source(rows, labels), FitSettings(k=100, folds=2), make_source(make_rings(500, 1)[0]))
    assert (result.model.info["k"], result.model.info["rows"]) == (100, 30)
    assert score_result(result, *make_rings(300, 2))["accuracy"] > 0.9


def test_expired_time_budget_still_returns_model():
    assert score_result(fit_arrays(*make_rings(2000), time_budget=1e-9), *make_rings(300, 1))["accuracy"] > 0.95


@pytest.mark.usefixtures("low_effort_fit")
def test_rare_classes_are_preserved():
    rows, labels = make_rings(200)
    rows[:3], labels[:3] = [[9, 9], [9, 9.1], [-9, 9]], [5, 5, 7]
    result = fit_arrays(rows, labels)
    assert result.head.classes == ("0", "1", "5", "7")
    assert score_result(result, rows, labels)["accuracy"] > 0.99


@pytest.mark.parametrize("encoder", [None, "none"])
@pytest.mark.parametrize(
    ("rows", "labels"),
    [
        ([[0], [1]], [0, 1]),
        ([[0], [1], [2]], [0.5, 1.5, 2.7]),
        ([[1, 1]] * 6, [0, 1, 1, 1, 1, 1]),
        ([[0, 0]] * 5, [0.1, 0.2, 0.3, 0.4, 0.5]),
        ([[1e15], [-1e15], [1e-30], [0], [3]], [1e30, -1e30, 0.5, 1, 2]),
        ([[1e-30], [2e-30], [3e-30], [4e-30]], [1e-20, 2e-20, 3e-20, 4e-20]),
        (np.eye(4, 300), [1, 2, 1, 2]),
    ],
    ids=["two rows", "three", "constant", "zeros", "huge", "tiny", "wide"],
)
@pytest.mark.usefixtures("low_effort_fit")
def test_degenerate_data_scores_no_worse_than_constant(rows, labels, encoder):
    result, labels = fit_arrays(rows, labels, encoder=encoder), np.array(labels)
    scores = score_result(result, rows, labels)
    if "rmse" in scores:
        assert scores["rmse"] <= 1.001 * labels.std()
    else:
        assert scores["accuracy"] >= np.bincount(labels).max() / len(labels)
    page = render_page(result)
    assert "nan" not in page.replace("Importance", "")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([0.5, 2.5] * 5, 2),
        ([1, 2, 3, 7] * 5, 4),
        (list(range(1, 27)) * 9, 26),
        (np.random.default_rng(0).binomial(60, 0.5, 3000), 0),
        ([1, 2, 3, 4, 5], 0),
        ([0.5, 1, 1.5] * 9, 0),
    ],
)
def test_task_is_inferred_from_labels(labels, classes):
    statistics = make_source(np.zeros((len(labels), 1)), labels).sum_batches(
        LabelStatistics.from_rows, LabelStatistics, 7
    )
    assert len(statistics.infer_task(FitSettings(), "rows").classes) == classes
    assert (statistics.moments.mean, statistics.moments.variance) == pytest.approx((np.mean(labels), np.var(labels)))


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        ([1], {}, "at least 2 rows, got 1"),
        ([3, 3, 3], {}, "every row has the label 3"),
        ([1, np.nan, 2], {}, "rows:2: the row has no label"),
        (range(1001), {"task": "classify"}, "limit of 1000 classes"),
        ([1, 2], {"task": "regress", "loss": "logistic"}, "requires classification"),
        ([1, 2], {"encoder": "none", "k": 3}, "k does not apply"),
        ([1, 2], {"encoder": "triangle", "gamma": 1}, "gamma does not apply"),
        ([1, 2], {"encoder": "rfb"}, "encoder must be one of"),
        (range(900), {"k": 900, "memory": 1 << 20}, "k 900 requires memory"),
    ],
)
def test_invalid_input_raises_descriptive_error(labels, settings, message):
    with pytest.raises(SofiaError, match=message):
        fit_arrays(np.arange(len(labels))[:, None], labels, **settings)
