"""The additive model, compared with NumPy and scikit-learn."""

import math
import time
from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

from sofia_py.fitting.additive.backfitting import Backfitter
from sofia_py.fitting.additive.component import EffectTable, average_bags, export_effects, fit_additive
from sofia_py.fitting.additive.crosses import Binning, CrossScorer, RankedColumn, SampleCounter
from sofia_py.fitting.additive.selection import ForwardSelection, SelectionLimits
from sofia_py.fitting.budgets import TimeBudget
from sofia_py.fitting.folds import Fold
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import multiply_matrix
from tests.fitting.fits import make_data, make_default_plan, make_fold


def make_binning(bins, column=0):
    return Binning(column, np.empty(0, np.float32), bins.astype(np.uint32), int(bins.max()) + 1)


@pytest.mark.parametrize("size", [3, 30, 3000], ids=["by arithmetic", "by a table", "by hashing"])
def test_crossed_bins_identify_distinct_pairs(size):
    left, right = np.random.default_rng(0).integers(0, size, (2, 400)).repeat(2, axis=1)
    scorer, (moments, sums) = CrossScorer(800), np.zeros((2, 4 * 800), np.float32)
    bound = scorer.score_pairs([(make_binning(left), make_binning(right))], moments, 1.0, sums)[1]
    bins = scorer.bins
    assert bins.max() < bound
    np.testing.assert_array_equal(bins[:, None] == bins, (left[:, None] == left) & (right[:, None] == right))


@pytest.mark.parametrize("is_logistic", [False, True])
def test_sweeps_converge_to_penalised_optimum(is_logistic):
    rng = np.random.default_rng(0)
    codes, weights = rng.integers(0, 5, (2, 2000)), rng.integers(0, 3, 2000).astype(float)
    labels = codes[0] / 2 - (codes[1] == 2) - 1 + rng.normal(size=2000)
    model = Backfitter(labels[:, None], is_logistic, weights)
    for bins in codes:
        model.add_cross((make_binning(bins),), bins.astype(np.uint32), 5, 50.0)
    for _ in range(150):
        model.linearise_loss()
        for cross in model.intercept, *model.crosses:
            model.update_crosses([cross], adapt_penalties=False)
    indicators = np.hstack([np.eye(5)[bins] for bins in codes])
    if is_logistic:
        reference = LogisticRegression(alpha=50, tol=1e-8).fit(indicators, labels > 0, weights)
        expected = reference.decision_function(indicators)
    else:
        expected = Ridge(50 * model.noise_variance).fit(indicators, labels, weights).predict(indicators)
    np.testing.assert_allclose(model.scores[:, 0], expected, atol=2e-3)


def test_penalty_converges_to_inverse_effect_variance():
    rng = np.random.default_rng(0)
    useful, irrelevant = rng.integers(0, 100, (2, 20_000))
    effects = rng.normal(0, 0.2, 100)
    model = Backfitter((effects[useful] + rng.normal(0, 0.7, 20_000))[:, None], False, np.ones(20_000))
    crosses = [
        model.add_cross((make_binning(bins),), bins.astype(np.uint32), 100, 1.0) for bins in (useful, irrelevant)
    ]
    model.run_sweeps(20)
    assert (crosses[0].penalty, model.noise_variance) == pytest.approx((1 / effects.var(), 0.49), rel=0.1)
    assert crosses[1].penalty > 50 * crosses[0].penalty


@pytest.mark.parametrize("outputs", [1, 3])
def test_selection_finds_cross_and_export_reproduces_scores(outputs):
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.normal(size=(3000, 2)), rng.integers(0, 6, 3000), rng.integers(0, 900, 3000)])
    rows[::9, 0] = np.nan
    truth = np.where((rows[:, 0] > 0.3) ^ (rows[:, 2] % 2 == 1), 1.0, -1.0)
    targets = truth[:, None] + rng.normal(0, 0.3, (3000, outputs))
    rows, held_out = rows.astype(np.float32), np.arange(2500, 3000)
    model = Backfitter(targets, False, (np.arange(3000) < 2500).astype(float))
    columns = [RankedColumn(j, rows[:, j], j > 1) for j in range(4)]
    fold = make_fold(truth, held_out)
    ForwardSelection(model, columns, rng).select_crosses(fold, SelectionLimits(10, 1 << 30, 12), math.inf)
    assert np.mean((model.scores[held_out, 0] - truth[held_out]) ** 2) < 0.08

    step, effects, _ = average_bags([export_effects(model, rows)] * 2)
    scores = multiply_matrix(step.transform(Tile(rows[held_out])).matrix, effects)
    np.testing.assert_allclose(scores, model.scores[held_out], atol=1e-4)


def compute_held_out_error(rows, labels, truth, levels, **changes):
    """Return the mean squared error on every fourth row, of the additive component with the default plan."""
    data = make_data(rows, labels, levels)
    plan = replace(make_default_plan(data).additive, **changes)
    held_out = np.arange(0, len(rows), 4)
    component = fit_additive(data, plan, [make_fold(labels, held_out)], TimeBudget(time.monotonic(), None))
    return np.mean((component.scores[:, 0] - truth[held_out]) ** 2)


def test_count_encoding_separates_rare_and_frequent_levels():
    """Each level has too few rows, and too much noise, for its mean label to be informative."""
    rng = np.random.default_rng(0)
    counts = np.repeat([1, 8], [2000, 250])
    levels = rng.permutation(np.arange(len(counts)).repeat(counts))
    truth = np.where(counts[levels] > 1, 0.5, -0.5)
    assert compute_held_out_error(levels[:, None], truth + rng.normal(size=4000), truth, [len(counts)]) < 0.03


def test_bagging_reduces_error():
    rng = np.random.default_rng(0)
    rows = rng.uniform(-1, 1, (1200, 2))
    truth = np.sin(4 * rows[:, 0] * rows[:, 1])
    arguments = rows, truth + rng.normal(0, 0.2, 1200), truth, [0, 0]
    assert compute_held_out_error(*arguments) < 0.85 * compute_held_out_error(*arguments, bag_count=1)


@pytest.mark.parametrize("values", [[1, np.nextafter(np.float32(1), 2)], [-3e38, 3e38], [0, 0, 0, 5, np.nan]])
def test_quantile_cut_separates_adjacent_and_extreme_values(values):
    values = np.array(values, np.float32)
    assert len(np.unique(RankedColumn(0, values, False).bin_by_quantile(2, 0.5).bins)) == len(np.unique(values))


def test_sample_counter_counts_distinct_training_groups():
    rng = np.random.default_rng(0)
    bins, group_ids, mask = rng.integers(20, size=300), rng.integers(30, size=300), rng.random(300) < 0.7
    expected = [len(set(group_ids[mask & (bins == index)])) for index in range(21)]
    assert SampleCounter(mask, group_ids).count_samples(bins, 21).tolist() == expected


def test_first_round_finds_an_interaction_without_main_effects():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, 60)).astype(np.float32)
    labels = (rows[:, :10].sum(axis=1) + 2 * rows[:, 40] * rows[:, 50]) / 4
    model = Backfitter(labels[:, None], False, (np.arange(3000) >= 500) * 1.0)
    columns = [RankedColumn(j, rows[:, j], False) for j in range(60)]
    held_out = Fold(np.arange(500), labels[:500], np.ones(500))
    ForwardSelection(model, columns, rng).select_crosses(held_out, SelectionLimits(1, 1 << 30, 12), math.inf)
    assert any(set(cross.columns) == {40, 50} for cross in model.crosses)


def test_averaging_keeps_the_most_important_bins_within_max_values():
    effects, counts = np.float32([[0.5], [3], [1], [2], [1]]), np.array([100, 5, 1000, 5])
    table = EffectTable(((0, b""),), np.arange(4, dtype=np.uint32), effects, 1.0, counts)
    assert average_bags([[table]])[0].keys.tolist() == [0, 1, 2, 3]
    assert average_bags([[table]], max_values=100)[0].keys.tolist() == [0, 1, 3]  # Bin 2 equals the other bins.
    step, weights, _ = average_bags([[table]], max_values=4)
    assert step.keys.tolist() == [0, 1] and weights[:, 0].tolist() == [0.5, 3, 1]
