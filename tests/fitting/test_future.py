"""Fits with `--time`: backtests, the trend, stacking weights and intervals."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from sofia_py.evaluation.split import TimeColumns
from sofia_py.fitting.backtests import detect_time_columns
from sofia_py.fitting.component import Component
from sofia_py.fitting.fit import fit_model
from sofia_py.fitting.folds import split_rows
from sofia_py.fitting.recent import fit_recent_component
from sofia_py.fitting.settings import FitSettings
from sofia_py.fitting.stacking import fit_backtested_stack
from sofia_py.fitting.trend import SeriesStatistics, compute_log_likelihoods, fit_trend
from sofia_py.io.source import MemorySource
from sofia_py.linear.task import PredictionTask
from sofia_py.model.prediction import predict_values
from sofia_py.rows.columns import ModelColumns, Tile
from sofia_py.runtime.errors import SofiaError
from tests.fitting.fits import PicklingSource, make_data, make_default_plan, make_fold, make_source

FIRST_IS_TIME = TimeColumns(np.array([0]), 0)


def make_timed_rows(features, labels, times=None):
    """Return rows whose times are `times`; by default, the first column."""
    rows = make_source(features, labels).rows
    return replace(rows, times=np.asarray(rows.features[:, 0] if times is None else times, float))


def split_by_time(times, folds=None, **fields):
    rng = np.random.default_rng(0)
    return split_rows(
        replace(make_timed_rows(rng.normal(size=(len(times), 2)), np.zeros(len(times)), times), **fields), folds, rng
    )


@pytest.mark.parametrize(("folds", "count", "size"), [(None, 3, 1000 / 7), (2, 2, 1000 / 7), (6, 6, 100)])
def test_backtests_train_on_earlier_rows_and_keep_ties_together(folds, count, size):
    times = np.random.default_rng(0).integers(60, size=1000)
    split = split_by_time(times, folds)
    assert (split.kind, len(split.folds), split.warnings) == ("time", count, ())
    assert times[split.folds[0]].max() == times.max()
    for index, fold in enumerate(split.folds):
        assert np.delete(times, split.get_withheld_rows(index)).max() == times[fold].min() - 1
        assert len(fold) == pytest.approx(size, abs=15)


def test_groups_are_backtested_by_start_time():
    groups = np.arange(700) // 7
    split = split_by_time(groups + np.arange(700) % 7 * 10, groups=groups.astype(np.uint64))
    assert [np.ptp(groups[fold]) + 1 for fold in split.folds] == [len(fold) / 7 for fold in split.folds]


@pytest.mark.parametrize(
    "times", [np.ones(600), np.arange(600) > 2, np.arange(15)], ids=["one period", "three early rows", "few rows"]
)
def test_history_without_backtest_is_rejected(times):
    with pytest.raises(SofiaError, match="time requires a backtest"):
        split_by_time(times)


def test_short_history_produces_warning():
    split = split_by_time(np.arange(600) > 300)
    assert split.kind == "time" and "1 of 3 backtests" in split.warnings[0]


def test_time_correlated_columns_are_detected():
    rng = np.random.default_rng(0)
    days = rng.permutation(1000)
    table = [days // 365, -days, 3 * days + 7, days % 365 // 31, rng.normal(size=1000), days + rng.normal(0, 400, 1000)]
    time_columns = detect_time_columns(
        make_timed_rows(np.column_stack(table), days, days), ModelColumns(np.arange(1, 7, dtype=np.uint32))
    )
    assert (time_columns.drifting_columns.tolist(), time_columns.time_column) == ([0, 1, 2], 2)


def test_marginal_likelihood_matches_gaussian_formula():
    rng = np.random.default_rng(0)
    design, targets = rng.random((30, 5)), rng.normal(size=30)
    covariance = np.eye(5) + 2
    statistics = SeriesStatistics(
        (design.T @ design)[None], (targets @ design)[None], (targets**2).sum(keepdims=True), np.array([30])
    )
    marginal = np.eye(30) + design @ covariance @ design.T
    expected = -30 * np.log(targets @ np.linalg.solve(marginal, targets)) - np.linalg.slogdet(marginal)[1]
    assert compute_log_likelihoods(statistics, covariance / 3, np.array([3.0])) == pytest.approx(expected / 2)


def forecast_trend(table, labels, future_rows, levels=None):
    data = make_data(np.column_stack(table), labels, levels)
    trend = fit_trend(data, FIRST_IS_TIME, [make_fold(labels, np.arange(1))], None).refit()
    return trend.compute_scores(np.array(future_rows, np.float32))[:, 0]


def test_trend_is_extrapolated_with_damping():
    days = np.arange(1000.0)
    now, soon, far, farther = forecast_trend(
        [days], days + np.random.default_rng(0).normal(0, 20, 1000), [[999], [1099], [5e3], [1e9]]
    )
    assert now == pytest.approx(999, abs=10)
    assert 60 < soon - now < 100 and 300 < far - now < 600 and farther == far


@pytest.mark.parametrize(("is_persistent", "lower", "upper"), [(False, -0.1, 0.35), (True, 0.65, 1.2)])
def test_last_change_is_extrapolated_only_if_earlier_changes_persisted(is_persistent, lower, upper):
    rng, years, carried = np.random.default_rng(0), np.arange(1200) // 100, []
    for changes in rng.normal(size=(12, 12)):
        labels = (changes.cumsum() if is_persistent else changes)[years] + rng.normal(0, 0.3, 1200)
        low, high = (forecast_trend([years], labels + last * (years == 11), [[12]])[0] for last in (-1, 1))
        carried.append((high - low) / 2)
    assert lower < np.mean(carried) < upper


def test_seasonality_is_not_fitted_as_trend():
    days = np.arange(820.0)  # It ends at the top of a rise.
    labels = 10 * np.sin(days * 2 * np.pi / 365) + np.random.default_rng(0).normal(size=820)
    assert np.ptp(forecast_trend([days, days % 365], labels, [[400, 0], [819, 0], [1000, 0]])) < 1


def test_trend_within_one_year_is_not_fitted_as_seasonality():
    days = np.arange(340.0)
    labels = days / 10 + np.random.default_rng(0).normal(size=340)
    assert np.diff(forecast_trend([days, days], labels, [[0, 0], [339, 339]])) == pytest.approx(34, abs=2)


def test_series_have_separate_trends_and_unseen_series_use_overall_trend():
    days, shops, products = np.indices((60, 4, 2)).reshape(3, -1)
    slopes = np.array([[1, -1], [-1, 1], [0, 0], [0, 0]])
    labels = days * (0.5 + slopes[shops, products]) + np.random.default_rng(0).normal(size=480)
    future_rows = [
        [day, shop, product] for shop, product in ((0, 0), (0, 1), (2, 0), (-1, 0), (np.nan, 1)) for day in (59, 61)
    ]
    forecast_slopes = np.diff(forecast_trend([days, shops, products], labels, future_rows, [0, 4, 2]))[::2] / 2
    assert forecast_slopes == pytest.approx([1.5, -0.5, 0.5, 0.5, 0.5], abs=0.3)


def test_recent_component_drops_time_column_and_upweights_late_rows():
    rows = np.column_stack([np.arange(100), np.arange(100) % 3]).astype(np.float32)
    data, received = make_data(rows, np.zeros(100), times=np.arange(100.0)), []

    def record_data(data, plan, folds, time_budget):
        received.append(data.apply_steps(plan.groups.steps))
        return Component("cells", folds, None, None)

    fit_recent_component(record_data, data, make_default_plan(data).additive, FIRST_IS_TIME, None, [], None)
    np.testing.assert_array_equal(received[0].matrix, rows[:, 1:])
    assert received[0].weights[35] / received[0].weights[0] == pytest.approx(2)


@pytest.mark.parametrize(("bias", "low", "high"), [(0.4, 0.35, 0.5), (10, 0, 0.02)])
def test_backtest_weights_stay_near_equal_unless_component_is_much_worse(bias, low, high):
    labels = np.random.default_rng(0).normal(size=50_000)
    fold = make_fold(labels)
    components = [
        Component(name, [fold], np.full((50_000, 1), score), None) for name, score in (("good", 0), ("biased", bias))
    ]
    weights = fit_backtested_stack(PredictionTask(), components, fold).weights
    assert low <= weights.get("biased", 0) < high and sum(weights.values()) == pytest.approx(1)


def make_sales(days, seed):
    rng = np.random.default_rng(seed)
    prices = rng.uniform(-2, 2, len(days))
    return np.column_stack([days, prices]), days / 50 + 2 * np.sin(2 * prices) - 5 + rng.normal(0, 0.3, len(days))


@cache
def fit_growing_sales():
    return fit_model(PicklingSource(make_timed_rows(*make_sales(np.arange(500.0), 0))), FitSettings(memory=4 << 20))


def test_forecast_follows_growth_with_calibrated_widening_intervals():
    rows, labels = make_sales(np.arange(500.0, 600).repeat(5), 1)
    values, lower, upper = predict_values(fit_growing_sales().model, Tile(rows.astype(np.float32)), 0.9).T
    assert np.sqrt(np.mean((values - labels) ** 2)) < 0.6  # A flat forecast would have 1.2, and a linear one 1.4.
    assert 0.8 < np.mean((lower <= labels) & (labels <= upper)) < 0.99
    near, far = np.diff(
        predict_values(fit_growing_sales().model, Tile(np.array([[500, 0], [900, 0]], np.float32)), 0.9)[:, 1:]
    )
    assert far > 1.3 * near


def test_summary_and_report_list_all_backtests():
    summary = fit_growing_sales().summary.to_json_dict()
    assert [(backtest["start"], backtest["end"]) for backtest in summary["backtests"]] == [
        ("287", "357"),
        ("358", "428"),
        ("429", "499"),
    ]
    assert np.mean([backtest["mae"] for backtest in summary["backtests"]]) == pytest.approx(
        summary["validation"]["mae"]
    )
    page = fit_growing_sales().render_report("sales")
    assert all(text in page for text in ("Actual and predicted over time", "Error by horizon", "429 to 499"))


def test_future_times_are_not_reported_out_of_range():
    model = fit_growing_sales().model
    counts = model.feature_ranges.count_out_of_range(model.columns, np.array([[5000, 0], [5000, 9]], np.float32))
    assert +counts == {"rows": 2, "outside": 1, "outside 1": 1}


@pytest.mark.usefixtures("low_effort_fit")
def test_backtests_do_not_leak_future_labels():
    rows, labels = make_sales(np.arange(280.0), 0)
    shifted, settings = np.append(labels[:240], labels[240:][::-1]), FitSettings(k=30, stored_rows=True)
    first, second = (
        fit_model(MemorySource(make_timed_rows(rows, variant)), settings).summary.validation.backtests
        for variant in (labels, shifted)
    )
    assert first[0].scores["rmse"] == pytest.approx(second[0].scores["rmse"], rel=0.01)
    assert second[2].scores["rmse"] > 2 * first[2].scores["rmse"]


def test_constant_baseline_excludes_backtest_rows():
    days = np.arange(700.0)
    scores = fit_model(
        MemorySource(make_timed_rows(days[:, None], days)), FitSettings(encoder="none")
    ).summary.validation.scores.constant
    errors = [days[start : start + 100] - days[:start].mean() for start in (400, 500, 600)]
    assert scores["rmse"] == pytest.approx(np.mean(np.square(errors)) ** 0.5)
