"""The default fit: the contribution of each component, and their stacking."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import root_mean_squared_error

from sofia_py.evaluation.model_scores import predict_test_rows
from sofia_py.evaluation.summary import describe_fit
from sofia_py.fitting import target_transform
from sofia_py.fitting.additive.selection import select_best_columns
from sofia_py.fitting.component import Component
from sofia_py.fitting.data import ColumnGroups
from sofia_py.fitting.fit import fit_model
from sofia_py.fitting.settings import FitSettings
from sofia_py.fitting.stacking import fit_stack
from sofia_py.io.source import MemorySource
from sofia_py.linear.task import PredictionTask
from sofia_py.runtime.threads import use_threads
from tests.fitting.fits import (
    PicklingSource,
    fit_arrays,
    make_data,
    make_default_plan,
    make_fold,
    make_source,
    score_result,
)

SMALL_MEMORY = 8 << 20  # Limits the number of centres, which keeps the fit fast.


def predict_rows(result, rows):
    predictions = predict_test_rows(result.model, make_source(rows, np.zeros(len(rows))), len(rows))[0]
    return (
        result.head.scores_to_probabilities(predictions.scores)
        if result.head.classes
        else result.head.scores_to_values(predictions.scores)
    )


def stack_scores(task, tables, labels, base_component=None):
    fold = make_fold(labels)
    components = [Component(j, [fold], scores[:, None], None) for j, scores in enumerate(tables)]
    return fit_stack(task, [*components[:-1], replace(components[-1], base_component=base_component)], fold)


def test_stack_recovers_coefficients_and_drops_useless_components():
    first, second, irrelevant, noise = np.random.default_rng(0).normal(size=(4, 5000))
    labels = 0.8 * first + 0.3 * second + noise / 2
    weights = stack_scores(PredictionTask(), [first, -noise, irrelevant, second], labels).weights
    assert weights == pytest.approx({0: 0.8, 3: 0.3}, abs=0.03)


def test_base_component_is_retained_with_its_correction():
    irrelevant, useful, noise = np.random.default_rng(0).normal(size=(3, 5000))
    assert set(stack_scores(PredictionTask(), [irrelevant, useful], useful + noise).weights) == {1}
    assert set(stack_scores(PredictionTask(), [irrelevant, useful], useful + noise, base_component=0).weights) == {0, 1}


def test_classification_weights_are_in_log_odds():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 8000))
    labels = 2 * first + second - 1 + rng.logistic(size=8000) > 0
    stack = stack_scores(PredictionTask(("0", "1")), [first, second], labels.astype(float))
    assert [*stack.weights.values(), *stack.offsets] == pytest.approx([2, 1, -1], abs=0.12)


@pytest.mark.parametrize("seed", range(5))
def test_similar_classifiers_are_both_retained_on_small_sample(seed):
    rng = np.random.default_rng(seed)
    truth, errors = rng.normal(size=400), rng.normal(0, 0.35, (2, 400))
    labels = 3 * truth + rng.logistic(size=400) > 0
    assert set(stack_scores(PredictionTask(("0", "1")), truth + errors, labels.astype(float)).weights) == {0, 1}


def make_mixed_effects(count, seed=0):
    """Return rows and labels with a smooth effect of three columns, irregular effects of four, and noise of 0.2."""
    rng = np.random.default_rng(seed)
    waves, codes = rng.normal(size=(count, 3)), rng.integers(0, 30, (count, 4))
    jagged = np.random.default_rng(9).normal(size=(4, 30))[range(4), codes].sum(axis=1)
    return np.hstack([waves, codes]), 2 * np.sin(waves.sum(axis=1)) + jagged / 2 + rng.normal(0, 0.2, count)


@cache
def fit_mixed_effects():
    with use_threads(1):
        return fit_arrays(*make_mixed_effects(1500), memory=SMALL_MEMORY)


@pytest.mark.slow
def test_stack_beats_boosting_and_kernel_component():
    training, (rows, labels) = make_mixed_effects(1500), make_mixed_effects(1000, 1)
    boosted = root_mean_squared_error(labels, HistGradientBoostingRegressor().fit(*training).predict(rows))
    alone = score_result(fit_arrays(*training, k=fit_mixed_effects().model.info["k"]), rows, labels)["rmse"]
    assert {"centres", "cells"} <= set(fit_mixed_effects().model.info["terms"])
    assert score_result(fit_mixed_effects(), rows, labels)["rmse"] < 0.9 * min(alone, boosted)


def test_weights_are_independent_of_thread_count():
    with use_threads(3):
        again = fit_arrays(*make_mixed_effects(1500), memory=SMALL_MEMORY)
    np.testing.assert_array_equal(again.head.weights, fit_mixed_effects().head.weights)


def test_neighbours_capture_detail_missed_by_centres():
    rows = np.random.default_rng(0).random((5000, 3))
    labels = np.sin(25 * rows @ [0.6, 0.8, 0]) * np.cos(9 * rows @ [0.7, -0.5, 0.5])
    result = fit_arrays(rows[:4000], labels[:4000], memory=12 << 20)
    assert result.model.info["terms"]["neighbours"] > 0.5
    assert score_result(result, rows[4000:], labels[4000:])["r2"] > 0.93


@pytest.mark.parametrize("is_class", [pytest.param(False, marks=pytest.mark.slow), True])
def test_streamed_rows_improve_stack_through_pickling_source(is_class):
    (rows, labels), (test_rows, truth) = make_mixed_effects(12_000), make_mixed_effects(2000, 1)
    labels, truth = (values > 0 if is_class else values for values in (labels, truth))
    result = fit_model(PicklingSource(make_source(rows, labels).rows), FitSettings(memory=4 << 20))
    score, validation = "log_loss" if is_class else "rmse", result.model.info["validation"]
    assert validation["rows"] < len(rows) / 10 and "cells" in result.model.info["terms"]
    assert score_result(result, test_rows, truth)[score] < 0.9 * validation[score]


def test_skewed_labels_select_power_transform():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3500, 3))
    means = np.exp(5 + rows @ [1.5, 0.7, 0])
    result = fit_arrays(rows[:1500], means[:1500] * rng.gamma(10, 0.1, 1500), memory=SMALL_MEMORY)
    ratios = predict_rows(result, rows[1500:]) / means[1500:]
    assert describe_fit(result.summary)["label"] in ("fitted as its logarithm", "fitted as its square root")
    assert np.median(np.abs(np.log(ratios + 1e-9))) < 0.2


@pytest.mark.usefixtures("low_effort_fit")
def test_target_transform_preserves_mean_of_noisy_labels(monkeypatch):
    # With this much noise the selected power is random, so force the logarithm, which biases the mean most.
    monkeypatch.setattr(target_transform, "select_best_power", lambda tasks, *_: min(tasks, key=lambda t: t.power))
    rng = np.random.default_rng(0)
    rows = rng.uniform(-1, 1, (3000, 1))
    labels = np.exp(3 * rows[:, 0] + rng.normal(size=3000))
    result = fit_arrays(rows, labels, memory=SMALL_MEMORY)
    assert result.summary.power < 1
    assert predict_rows(result, rows).mean() == pytest.approx(labels.mean(), rel=0.12)


@pytest.mark.usefixtures("low_effort_fit")
def test_stack_matches_linear_baseline_on_linear_data():
    rng = np.random.default_rng(0)
    rows = rng.standard_t(3, (200, 30))
    summary = fit_arrays(rows, rows.sum(axis=1) + rng.normal(size=200), memory=SMALL_MEMORY, folds=2).summary
    assert summary.validation.scores.model["rmse"] < 1.05 * summary.validation.scores.linear["rmse"]


@pytest.mark.usefixtures("low_effort_fit")
def test_count_predictions_are_non_negative():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(1200, 3))
    result = fit_arrays(rows, rng.poisson(np.exp(2 * rows[:, 0] - 2)), task="regress", memory=SMALL_MEMORY)
    values = predict_rows(result, 3 * rng.normal(size=(2000, 3)))
    assert values.min() >= 0 and values.max() > 10


@pytest.mark.usefixtures("low_effort_fit")
def test_duplicate_rows_do_not_inflate_validation_score():
    rng = np.random.default_rng(0)
    rows, labels = np.tile(rng.normal(size=(400, 4)), (3, 1)), np.tile(rng.integers(0, 2, 400), 3)
    assert fit_arrays(rows, labels, memory=SMALL_MEMORY).model.info["validation"]["accuracy"] < 0.65


@pytest.mark.parametrize("is_repeated", [False, True])
@pytest.mark.usefixtures("low_effort_fit")
def test_weights_and_repeats_shift_predictions_to_weighted_mean(is_repeated):
    rng = np.random.default_rng(0)
    rows, noise = rng.normal(size=(1200, 2)), rng.normal(size=1200)
    labels, weights = np.sin(rows[:, 0]) + noise, np.where(noise > 0, 4, 1)
    training = replace(make_source(rows, labels).rows, weights=weights.astype(float))
    if is_repeated:
        training = make_source(rows.repeat(weights, axis=0), labels.repeat(weights)).rows
    test_rows = rng.normal(size=(500, 2))
    shifts = predict_rows(fit_model(MemorySource(training), FitSettings(memory=SMALL_MEMORY)), test_rows) - np.sin(
        test_rows[:, 0]
    )
    assert shifts.mean() == pytest.approx(np.average(noise, weights=weights), abs=0.07)


@pytest.mark.usefixtures("low_effort_fit")
def test_balanced_class_weight_gives_equal_probabilities_on_noise():
    rng = np.random.default_rng(0)
    rows, labels = rng.normal(size=(6000, 2)), rng.random(6000) < 0.1
    probabilities = [
        predict_rows(fit_arrays(rows, labels, class_weight=mode, memory=SMALL_MEMORY), rng.normal(size=(300, 2)))[:, 1]
        for mode in (None, "balanced")
    ]
    assert np.mean(probabilities, axis=1) == pytest.approx([0.1, 0.5], abs=0.05)


@pytest.mark.usefixtures("low_effort_fit")
def test_validation_file_is_scored_but_not_trained_on():
    (rows, labels), (test_rows, truth) = make_mixed_effects(400), make_mixed_effects(300, 1)
    test_rows[:, 3] += 500
    result = fit_model(
        make_source(rows, labels), FitSettings(memory=SMALL_MEMORY), validation=make_source(test_rows, truth + 100)
    )
    assert result.model.info["validation"]["rows"] == 300
    assert result.model.info["validation"]["rmse"] > 90
    assert predict_rows(result, test_rows).max() < 10


def test_one_hot_blocks_become_categories_but_independent_flags_do_not():
    rng = np.random.default_rng(0)
    first, second = rng.integers(0, 4, 500), rng.integers(0, 30, 500)
    rows = np.column_stack([rng.normal(size=500), np.eye(4)[first], np.eye(30)[second], rng.random((500, 3)) < 0.5])
    data = make_data(rows, np.zeros(500))
    groups = ColumnGroups.from_data(data)
    table = data.apply_steps(groups.steps, groups.levels)
    assert table.levels.tolist() == [0, 5, 31, 0, 0, 0]
    np.testing.assert_array_equal(table.matrix[:, 1:3], np.column_stack([first, second]) + 1)


def test_screening_selects_columns_with_nonlinear_effects():
    rows = np.random.default_rng(0).normal(size=(1000, 60))
    assert select_best_columns(make_data(rows, rows[:, 7] ** 2 + np.abs(rows[:, 41])), 2).tolist() == [7, 41]


def test_underdetermined_input_is_screened_and_gets_linear_component():
    rows = np.random.default_rng(0).normal(size=(200, 600))
    data = make_data(rows, rows[:, 0])
    plans = [make_default_plan(data, row_count) for row_count in (200, 2000)]
    assert [(bool(plan.linear), plan.kernel.max_columns) for plan in plans] == [(True, 64), (False, 600)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["one-hot", "words", "noise"])
def test_accuracy_is_robust_to_thousands_of_irrelevant_columns(kind):
    rng = np.random.default_rng(0)
    measured, count = rng.uniform(-2, 2, (3400, 2)), 1400 if kind == "noise" else 3400
    irrelevant = {
        "one-hot": lambda: np.eye(4000, dtype=bool)[rng.integers(0, 4000, count)],
        "words": lambda: rng.random((count, 2200), np.float32) < 0.003,
        "noise": lambda: rng.random((count, 2100), np.float32),
    }[kind]()
    rows = np.column_stack([(measured[:count] * [2e4, 1]).astype(np.float32), irrelevant])
    labels = np.sin(2 * measured[:count, 0]) * (measured[:count, 1] + 1) + measured[:count, 1]
    result = fit_arrays(rows[300:], labels[300:], memory=100 << 20)
    assert score_result(result, rows[:300], labels[:300])["r2"] > 0.9


@pytest.mark.usefixtures("low_effort_fit")
def test_timestamp_column_does_not_dominate_sparse_features():
    rng = np.random.default_rng(0)
    labels, rows = rng.integers(0, 2, 1500), (rng.random((1500, 2500)) < 0.004).astype(np.float32)
    rows[np.arange(1500)[:, None], rng.integers(0, 30, (1500, 3)) + 30 * labels[:, None]] = 1
    rows[:, -1] = rng.uniform(1.6e9, 1.7e9, 1500)
    assert score_result(fit_arrays(rows[300:], labels[300:]), rows[:300], labels[:300])["accuracy"] > 0.97


@pytest.mark.usefixtures("low_effort_fit")
def test_multiclass_stack_gives_calibrated_probabilities():
    rows, labels = datasets.make_blobs(1800, 3, centers=12, cluster_std=1.5, random_state=0)
    probabilities = predict_rows(fit_arrays(rows[:1200], labels[:1200], memory=SMALL_MEMORY), rows[1200:])
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert probabilities.max(axis=1).mean() == pytest.approx(
        np.mean(probabilities.argmax(axis=1) == labels[1200:]), abs=0.04
    )


def test_weak_component_is_dropped_only_by_min_gain():
    first, second, noise = np.random.default_rng(0).normal(size=(3, 5000))
    fold = make_fold(first + 0.02 * second + noise)
    base, weak = (Component(name, [fold], scores[:, None], None) for name, scores in (("a", first), ("b", second)))
    assert set(fit_stack(PredictionTask(), [base, weak], fold).weights) == {"a", "b"}
    assert set(fit_stack(PredictionTask(), [base, replace(weak, min_gain=0.01)], fold).weights) == {"a"}
