"""Baselines, warnings, thresholds and intervals."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from sklearn import linear_model, metrics
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from sofia_py.evaluation import diagnostics
from sofia_py.evaluation.assessment import LinearBaseline, choose_threshold
from sofia_py.evaluation.effects import compute_partial_dependence
from sofia_py.evaluation.scores import Outcomes
from sofia_py.fitting.fit import fit_model
from sofia_py.fitting.settings import FitSettings
from sofia_py.io.formats.npy import make_matrix_rows
from sofia_py.io.source import MemorySource
from sofia_py.linear.task import PredictionTask
from sofia_py.model.feature_ranges import FeatureRanges
from sofia_py.model.prediction import predict_values
from sofia_py.rows.columns import ModelColumns, Tile
from sofia_py.rows.matrix import as_sparse
from sofia_py.runtime.errors import SofiaError

THREE_COLUMNS = ModelColumns(np.arange(1, 4, dtype=np.uint32))


def make_rows(features, labels):
    return make_matrix_rows(np.ascontiguousarray(features, np.float32), labels)


def make_sine_rows(count, seed):
    """Return rows whose noise grows tenfold along the second column, with a gap from 2 to 4 in the first."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, [4, 1], (count, 2))
    x[:, 0] += 2 * (x[:, 0] > 2)
    return make_rows(x, 3 * np.sin(x[:, 0]) + (0.05 + 0.45 * x[:, 1]) * rng.normal(size=count))


@cache
def fit_sine_model():
    return fit_model(MemorySource(make_sine_rows(7000, 0)), FitSettings(k=60, gamma=0.5, scale="standard"))


def test_intervals_cover_low_and_high_noise_rows_equally():
    new = make_sine_rows(6000, 1)
    _, lower, upper = predict_values(fit_sine_model().model, Tile(new.features), 0.9).T
    covered, noise = (lower <= new.labels) & (new.labels <= upper), new.features[:, 1]
    assert covered.mean() == pytest.approx(0.9, abs=0.025)
    assert [covered[noise < 0.3].mean(), covered[noise > 0.7].mean()] == pytest.approx([0.9, 0.9], abs=0.06)


def test_intervals_widen_in_gaps_and_outside_training_range():
    points = np.array([[1, 0.2], [3, 0.2], [9, 0.2]], np.float32)
    inside, gap, beyond = np.diff(predict_values(fit_sine_model().model, Tile(points), 0.9)[:, 1:])[:, 0]
    assert 2 * inside < gap < beyond


def test_refit_narrows_intervals_by_expected_error_reduction():
    def measure_width_ratio(width):
        x = np.random.default_rng(0).normal(size=(400, width + 1))
        fitted = fit_model(
            MemorySource(make_rows(x[:, 1:], x.sum(axis=1))), FitSettings(encoder="none", stored_rows=True)
        )
        return fitted.model.intervals.scaled_errors[-1] / fitted.assessment.intervals.scaled_errors[-1]

    # Least squares on n rows of d columns has errors of √(n / (n − d)).
    assert measure_width_ratio(2) == pytest.approx(1, abs=0.005)
    assert (400 / 280 / (320 / 200)) ** 0.5 < measure_width_ratio(120) < 0.98  # A first-order estimate falls short.


def test_interval_level_needing_more_validation_rows_is_rejected():
    with pytest.raises(SofiaError, match="requires 19999 held-out rows, but the model has 1000"):
        fit_sine_model().model.intervals.get_error_quantiles(0.9999)


@pytest.mark.parametrize("layout", [np.asarray, as_sparse])
def test_rows_outside_the_training_range_are_counted(layout):
    model, points = fit_sine_model().model, np.array([[1, 0.5], [7, 0.5], [-1, 2]], np.float32)
    counts = model.feature_ranges.count_out_of_range(model.columns, layout(points))
    assert +counts == {"rows": 3, "outside": 2, "outside 0": 2, "outside 1": 1}


@pytest.mark.parametrize("layout", [np.asarray, as_sparse])
def test_partial_dependence_recovers_true_function(layout):
    (actual,) = compute_partial_dependence(
        fit_sine_model().model, layout(fit_sine_model().assessment.training_sample.features), [0]
    )
    np.testing.assert_allclose(actual.mean_predictions[:, 0], 3 * np.sin(actual.grid_values), atol=0.15)


def test_baseline_metrics_match_scikit_learn():
    fitted, old, new = fit_sine_model(), make_sine_rows(7000, 0), make_sine_rows(1000, 1)
    summary = fitted.add_test_scores(MemorySource(new), 1000, 1 << 30).summary.to_json_dict()
    linear = linear_model.Ridge().fit(old.features, old.labels).predict(new.features)
    actual = {name: scores["rmse"] for name, scores in summary["baselines"]["test"].items()}
    expected = {
        "linear": metrics.root_mean_squared_error(new.labels, linear),
        "constant": np.mean((new.labels - old.labels.mean()) ** 2) ** 0.5,
    }
    assert actual == pytest.approx(expected, rel=0.001)
    assert summary["warnings"] == []


def test_linear_baseline_handles_categories_and_missing_values():
    rng = np.random.default_rng(0)
    x = np.column_stack([1000 * rng.normal(size=2000), rng.integers(-1, 5, 2000)])
    labels = x[:, 0] / 1000 + 2 * (x[:, 1] % 2) - 1 + rng.logistic(size=2000) > 0
    encoded = np.hstack([StandardScaler().fit_transform(x[:, :1]), OneHotEncoder().fit_transform(x[:, 1:]).toarray()])
    expected = linear_model.LogisticRegression().fit(encoded, labels).decision_function(encoded)
    x[x[:, 1] < 0, 1] = np.nan
    rows = make_rows(x, labels)
    baseline = LinearBaseline.fit(PredictionTask(("0", "1")), rows, np.arange(2000), np.array([0, 5]))
    actual = baseline.compute_scores(rows.features)
    np.testing.assert_allclose(actual[:, 0], expected, atol=0.2)


@pytest.mark.parametrize("are_classes", [False, True])
def test_leakage_detection_reports_leak_but_not_strong_predictor(are_classes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 3))
    values = x[:, 0] + 0.3 * rng.normal(size=3000)
    labels = values > 2 if are_classes else values
    assert not list(diagnostics.detect_label_leakage(make_rows(x, labels), THREE_COLUMNS, are_classes))
    x[:, 2] = np.where(labels, x[:, 2], np.nan) if are_classes else np.exp(-values) * (1 + 0.01 * x[:, 1])
    assert [
        text[:16] for text in diagnostics.detect_label_leakage(make_rows(x, labels), THREE_COLUMNS, are_classes)
    ] == ["feature 3 almost"]


def test_drift_detection_reports_shift_but_not_small_sample():
    rng = np.random.default_rng(0)
    old, new = (rng.normal(size=(count, 4)) for count in (2000, 300))

    def get_drift_warnings(new):
        return list(
            diagnostics.detect_drift(
                make_rows(old[:, 1:], old[:, 0]), make_rows(new[:, 1:], new[:, 0]), THREE_COLUMNS, "new"
            )
        )

    assert get_drift_warnings(new) == get_drift_warnings(new[:10]) == []
    assert get_drift_warnings(np.add(new, [1, 0, 2, 0])) == [
        "the rows of new differ in distribution from the training rows, in feature 2, the label"
    ]


@pytest.mark.parametrize("aim", ["f1", "precision=0.8", "recall=0.9"])
def test_threshold_maximises_objective(aim):
    rng = np.random.default_rng(0)
    probabilities = rng.beta(0.3, 2, 1000).round(3)
    positive = rng.random(1000) < probabilities
    is_predicted = probabilities >= choose_threshold(
        Outcomes(positive, true_classes=positive, probabilities=probabilities), aim
    )
    p, r, _ = metrics.precision_recall_curve(positive, probabilities)
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(positive, is_predicted, average="binary")
    actual, best = {
        "f1": ((f1, True), np.max(2 * p * r / np.maximum(p + r, 1e-9))),
        "precision=0.8": ((recall, precision >= 0.8), r[p >= 0.8].max()),
        "recall=0.9": ((precision, recall >= 0.9), p[r >= 0.9].max()),
    }[aim]
    assert actual == (pytest.approx(best), True)


def test_validation_file_is_scored_but_excluded_from_training():
    x = np.random.default_rng(0).normal(size=(400, 1))
    training, rows = MemorySource(make_rows(x[:300], x[:300, 0])), MemorySource(make_rows(x[300:], x[300:, 0] + 10))
    result = fit_model(training, FitSettings(encoder="none"), validation=rows)
    assert result.model.info["validation"]["rows"] == 100
    assert result.model.info["validation"]["rmse"] == pytest.approx(10, rel=0.02)
    assert result.head.biases[0] == pytest.approx(0, abs=0.05)


def test_test_rows_exceeding_memory_limit_are_sampled():
    new = MemorySource(make_sine_rows(100_000, 1))
    actual = fit_sine_model().add_test_scores(new, 100_000, 0).summary.test.model
    assert 50_000 < actual["rows"] < 80_000
    assert actual["rmse"] == pytest.approx(0.304, rel=0.03)


def test_typical_rows_of_wide_table_are_not_out_of_range():
    old, new = np.random.default_rng(0).normal(size=(2, 500, 100)).astype(np.float32)
    columns = ModelColumns(np.arange(1, 101, dtype=np.uint32))
    ranges = FeatureRanges.from_rows(make_rows(old, np.zeros(500))).select_columns(columns)
    assert ((new < old.min(axis=0)) | (new > old.max(axis=0))).any(axis=1).mean() > 0.25
    new[0, 7] = 9
    assert +ranges.count_out_of_range(columns, new) == {"rows": 500, "outside": 1, "outside 7": 1}


def test_significantly_better_linear_baseline_triggers_warning():
    x = np.random.default_rng(0).normal(size=(300, 6))
    (warning,) = fit_model(MemorySource(make_rows(x, x.sum(axis=1))), FitSettings(k=2)).summary.warnings
    assert warning.startswith("the linear baseline's RMSE")


def test_single_class_validation_warns_and_zero_weights_are_rejected():
    days = np.arange(200.0)
    early = replace(make_rows(days[:, None], days < 5), times=days)
    assert "all of one class" in fit_model(MemorySource(early), FitSettings(encoder="none")).model.info["warnings"][0]
    with pytest.raises(SofiaError, match="weight of zero"):
        fit_model(MemorySource(replace(early, weights=0 * days)), FitSettings(encoder="none"))


def test_rare_class_is_cross_validated_and_very_rare_class_warns():
    x = np.random.default_rng(0).normal(size=(1500, 1))
    rare, rarer = (
        fit_model(
            MemorySource(make_rows(x, x[:, 0] > np.sort(x[:, 0])[-count - 1])), FitSettings(encoder="none")
        ).model.info
        for count in (40, 6)
    )
    assert (rare["validation"]["rows"], rare["warnings"]) == (1500, [])
    assert 'the class "1" has only 6 of the held-out rows' in rarer["warnings"][0]


def test_partial_dependence_measures_interaction_strength():
    x = np.random.default_rng(0).uniform(-1, 1, (1000, 3))
    rows = make_rows(x, x[:, 0] + x[:, 1] * x[:, 2])
    model = fit_model(MemorySource(rows), FitSettings(k=60, gamma=0.1, scale="standard")).model
    additive, interacting = compute_partial_dependence(model, rows.features, [0, 1])
    assert additive.interaction_strength < 0.2 and interacting.interaction_strength > 3
