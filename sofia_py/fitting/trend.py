"""The trend component: the change of the target over time, adjusted for the other columns, and its forecast.

The overall trend is fitted jointly with a simple additive model of the other columns, so that seasonality or a changing
mix of rows is not mistaken for a trend. Each series of a panel then gets a shrunken trend of its residuals.

A trend is a structural time-series model, fitted as a Gaussian process on knots: a constant + a damped trend + a random
walk + one-period shocks. Forecasts omit the shocks, so that one unusual period is not carried forward. A short history
cannot determine the variances, so forecasts are averaged over them, weighted by marginal likelihood. Time is scaled to
0 at the first knot and 1 at the last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from sofia_py.evaluation import limits
from sofia_py.evaluation.limits import MAX_LIKELIHOOD_SERIES
from sofia_py.evaluation.split import TimeColumns, find_time_range
from sofia_py.evaluation.summary import TrendDescription
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.steps.tabular import GatherColumns
from sofia_py.features.steps.trend import Trend, compute_series_keys, find_series_indices, locate_segments
from sofia_py.fitting.additive.selection import screen_columns
from sofia_py.fitting.budgets import TimeBudget
from sofia_py.fitting.component import Component, ComponentFeatures, Predictor
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.folds import Fold
from sofia_py.rows.distinct import anonymise_rare_values
from sofia_py.rows.matrix import as_dense
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, Ints

_DAMPING_TIME = 0.5  # A slope decays to 1/e in this fraction of the training span.
# These variances are relative to the shocks'.
_CONSTANT_VARIANCE, _TREND_VARIANCES, _WALK_VARIANCES = 1e3, (0, 1e1, 1e2, 1e3, 1e4, 1e5), (0, 1, 10, 100)
_PRIOR_ODDS = 0.1  # The odds of each non-zero variance against 0: a change counts as a shock until it persists.
_SHOCK_VARIANCES = 2.0 ** np.arange(-24, 16)  # Candidates, relative to the noise variance of a row.
_MIN_POSTERIOR_RATIO = 0.01  # Variances that are this much less likely than the best are omitted from the average.
_FORECAST_KNOTS = 1 + np.geomspace(1 / 32, 3, 14)  # In training spans. The slope has decayed by the last.
_MACKAY_ITERATIONS, _MIN_PENALTY = 8, 1e-6
_MIN_PANEL_FRACTION = 0.8  # A panel has this fraction of its rows in series that occur in half of the periods.


@dataclass(frozen=True)
class SeriesStatistics:
    """Sufficient statistics for several series' values at the knots, for a design matrix H and targets y."""

    precisions: Array  # HᵀH, with shape (series, knots, knots).
    sums: DoubleMatrix  # Hᵀy, with shape (series, knots).
    sums_of_squares: Doubles  # yᵀy for each series.
    row_counts: Doubles

    def __getitem__(self, index: slice) -> SeriesStatistics:
        return SeriesStatistics(
            self.precisions[index], self.sums[index], self.sums_of_squares[index], self.row_counts[index]
        )


def fit_trend(data: TrainingData, time_columns: TimeColumns, folds: Sequence[Fold], budget: TimeBudget) -> Component:
    """Return the trend component, with one predictor per backtest."""
    predictors = [_fit_trend_predictor(data.hold_out_fold(fold).select_training_rows(), time_columns) for fold in folds]
    scores = np.vstack([predictor.compute_scores(data.matrix[fold.rows]) for predictor, fold in zip(predictors, folds)])
    final_predictor = _fit_trend_predictor(data.select_training_rows(), time_columns)
    return Component("trend", folds, scores, lambda: final_predictor, predictors)


def _fit_trend_predictor(data: TrainingData, time_columns: TimeColumns) -> Predictor:
    assert time_columns.time_column is not None
    if len(data) > limits.MAX_TREND_ROWS:
        data = data[np.sort(np.random.default_rng(0).permutation(len(data))[: limits.MAX_TREND_ROWS])]
    rows, targets = as_dense(data.matrix), data.task.compute_targets(data.labels)[:, 0]
    levels = np.zeros(rows.shape[1], np.int64) if data.levels is None else data.levels
    mean = np.average(targets, weights=data.weights)

    # The trend is linear between knots. `knot_times` and `times` are in training spans from the first knot.
    row_times = rows[:, time_columns.time_column].astype(np.float64)
    row_times[row_times < find_time_range(row_times)[0]] = np.nan  # A placeholder must not stretch the span.
    if not data.may_store_rows:
        row_times = anonymise_rare_values(row_times[~np.isnan(row_times)])
    knots = _choose_knots(row_times, limits.TREND_KNOTS)
    knot_times = (knots - knots[0]) / np.ptp(knots)
    times = np.append(knot_times, _FORECAST_KNOTS)
    segments, fractions = locate_segments(rows[:, time_columns.time_column], knots)

    # Adjust for the columns that do not drift with time. Their categories may identify the series of a panel.
    stationary = np.setdiff1d(range(len(levels)), time_columns.drifting_columns)
    stationary_data = data.apply_steps([GatherColumns.from_indices(stationary, len(levels))], levels[stationary])
    covariates = _build_covariates(screen_columns(stationary_data, limits.MAX_TREND_COLUMNS)[1])
    basis, targets = _build_hat_basis(segments, fractions, len(knots)), targets - mean
    stationary_levels = levels * np.isin(range(len(levels)), stationary)
    categories, strides, keys = _detect_panel(rows, stationary_levels, segments + (fractions > 0.5), len(knots))
    series = find_series_indices(compute_series_keys(rows[:, categories], strides), keys)

    values, residuals = _fit_overall_trend(covariates, basis, targets, data.weights, times)
    if len(keys):
        get_statistics = partial(_summarise_series, series, len(keys), segments, fractions, len(knots), data.weights)
        # The per-series trends were noise to the overall fit, so backfit it once without them.
        trends = np.pad(smooth_series(get_statistics(residuals), knot_times, knot_times)[0], ((0, 1), (0, 0)))
        row_trends = (1 - fractions) * trends[series, segments] + fractions * trends[series, segments + 1]
        overall, residuals = _fit_overall_trend(covariates, basis, targets - row_trends, data.weights, times)
        trends = smooth_series(get_statistics(residuals + row_trends), knot_times, times)[0]
        values = np.vstack([overall + trends, overall])
    all_knots = np.append(knots, knots[0] + np.ptp(knots) * _FORECAST_KNOTS)
    step = Trend(time_columns.time_column, all_knots, categories, strides, keys, values.astype(np.float32))
    head = data.task.build_head(np.ones((1, 1)), np.array([mean]))
    return Predictor(ComponentFeatures((FeatureMap(None, steps=(step,)),)), head, TrendDescription(len(keys)))


def _choose_knots(values: Array, max_count: int) -> Doubles:
    """Return at least two knots: the distinct values or, if there are more than `max_count`, quantiles."""
    present = values[~np.isnan(values)].astype(np.float64)
    knots = np.unique(present)
    if len(knots) > max_count:  # Skip quantile 0, so that one wrong date cannot stretch the span.
        knots = np.unique(np.quantile(present, np.linspace(0.002, 1, max_count), method="nearest"))
    return knots if len(knots) > 1 else knots.sum() + np.array([0, 1 + abs(knots.sum())])


def _build_hat_basis(segments: Ints, fractions: Doubles, width: int) -> Any:
    """Return the sparse (rows, width) design matrix of linear interpolation between knots."""
    from scipy.sparse import csr_array

    values = np.column_stack([1 - fractions, fractions]).ravel()
    indices = np.column_stack([segments, segments + 1]).ravel()
    return csr_array((values, indices, 2 * np.arange(len(segments) + 1)), (len(segments), width))


def _build_covariates(data: TrainingData) -> list[Any]:
    """Return a design block per column: a linear spline if numeric, else indicators of the most frequent levels."""
    blocks = []
    for j, column in enumerate(as_dense(data.matrix).T):
        if data.levels is not None and data.levels[j]:
            _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
            ranks = np.argsort(np.argsort(-counts, kind="stable"))[inverse].clip(max=limits.MAX_TREND_LEVELS)
            blocks.append(_build_hat_basis(ranks, np.zeros(len(ranks)), int(ranks.max()) + 2))
        else:
            max_knots = min(limits.COVARIATE_KNOTS, 2 + len(column) // limits.ROWS_PER_COVARIATE_KNOT)
            knots = _choose_knots(column, max_knots)
            blocks.append(_build_hat_basis(*locate_segments(column, knots), len(knots)))
    return blocks


def _fit_overall_trend(
    covariates: list[Any], basis: Any, targets: Doubles, weights: Doubles, times: Doubles
) -> tuple[Array, Doubles]:
    """Return the trend at `times`, which begin with the knots, and each row's residual.

    The covariates' ridge coefficients are integrated out, which leaves the statistics for the values at the knots.
    """
    from scipy.sparse import csr_array, hstack

    design = hstack([*covariates, basis, csr_array(targets[:, None])], format="csr")
    gram, knot_count = (design.T @ design.multiply(weights[:, None])).toarray(), basis.shape[1]
    head, tail = slice(0, len(gram) - knot_count - 1), slice(len(gram) - knot_count - 1, None)
    blocks = np.arange(len(covariates)).repeat(np.array([block.shape[1] for block in covariates], np.int64))
    penalties = _estimate_penalties(gram, blocks, times[:knot_count], len(targets))
    coefficients = np.linalg.solve(gram[head, head] + np.diag(penalties), gram[head, tail])
    schur = gram[tail, tail] - gram[tail, head] @ coefficients
    row_counts = np.array([len(targets)])
    statistics = SeriesStatistics(schur[None, :-1, :-1], schur[None, :-1, -1], schur[-1:, -1], row_counts)
    trend, with_shocks = smooth_series(statistics, times[:knot_count], times)
    combination = np.append(-with_shocks[0], 1)
    return trend, design @ np.append(-coefficients @ combination, combination)


def _estimate_penalties(gram: DoubleMatrix, blocks: Ints, knots: Doubles, row_count: int) -> Doubles:
    """Return ridge penalties, one value per block, by MacKay's empirical Bayes with a linear term in time.

    A column that only mimics that term, as the day of the year does within one year, is then shrunk to zero.
    """
    from scipy.linalg import block_diag

    basis = block_diag(np.eye(len(blocks)), np.vander(knots, 2), 1)
    gram, penalties = basis.T @ gram @ basis, np.ones(len(blocks))
    products, sums, squares = gram[:-1, :-1], gram[:-1, -1], gram[-1, -1]
    for _ in range(_MACKAY_ITERATIONS):
        diagonal = np.append(penalties, [_MIN_PENALTY] * 2)
        inverse = np.linalg.inv(products + np.diag(diagonal))
        weights, dof = inverse @ sums, 1 - diagonal * inverse.diagonal()
        noise = max(squares - 2 * weights @ sums + weights @ products @ weights, 0) / max(row_count - dof.sum(), 1)
        ratios = np.bincount(blocks, dof[:-2]) / (np.bincount(blocks, weights[:-2] ** 2) + 1e-300)
        penalties = np.clip(noise * np.minimum(ratios, 1e100), _MIN_PENALTY, 1 / _MIN_PENALTY)[blocks]
    return penalties


def _detect_panel(rows: Array, levels: Ints, periods: Ints, period_count: int) -> tuple[Ints, Ints, Ints]:
    """Return the categorical columns that identify a series, their strides, and the series' keys.

    Columns are added in order of decreasing cardinality, as long as most rows remain in persistent series.
    """
    categories, strides, keys, stride = list[int](), list[int](), np.empty(0, np.int64), 1
    for column in np.argsort(-levels, kind="stable")[: np.count_nonzero(levels)].tolist():
        if stride * (int(levels[column]) + 2) > 2**62:
            break
        row_keys = compute_series_keys(rows[:, [*categories, column]], np.array([*strides, stride]))
        distinct_keys, series, counts = np.unique(row_keys, return_inverse=True, return_counts=True)
        period_counts = np.bincount(np.unique(series * period_count + periods) // period_count)
        persistent = np.flatnonzero(period_counts >= max(period_count / 2, limits.MIN_SERIES_PERIODS))
        if counts[persistent].sum() >= _MIN_PANEL_FRACTION * len(rows) and len(persistent) > max(len(keys), 1):
            by_size = persistent[np.argsort(-counts[persistent], kind="stable")]
            keys = np.sort(distinct_keys[by_size[: limits.MAX_SERIES]])
            categories, strides = [*categories, column], [*strides, stride]
            stride *= int(levels[column]) + 2
    return np.array(categories, np.int64), np.array(strides, np.int64), keys


def _summarise_series(
    series: Ints, count: int, segments: Ints, fractions: Doubles, width: int, weights: Doubles, residuals: Doubles
) -> SeriesStatistics:
    """Return the statistics of `count` series. Rows outside every series have the index `count`, and are ignored."""
    precisions, sums = np.zeros((count + 1, width, width)), np.zeros((count + 1, width))
    basis = (segments, 1 - fractions), (segments + 1, fractions)
    for knot, fraction in basis:
        np.add.at(sums, (series, knot), weights * fraction * residuals)
        for other_knot, other_fraction in basis:
            np.add.at(precisions, (series, knot, other_knot), weights * fraction * other_fraction)
    squares, counts = (np.bincount(series, values, count + 1) for values in (weights * residuals**2, None))
    return SeriesStatistics(precisions, sums, squares, counts)[:count]


def smooth_series(statistics: SeriesStatistics, knots: Doubles, times: Doubles) -> tuple[DoubleMatrix, DoubleMatrix]:
    """Return the posterior means without shocks, of shape (series, times), and with them, of shape (series, knots)."""
    ratios = np.array(list(product([_CONSTANT_VARIANCE], _TREND_VARIANCES, _WALK_VARIANCES)))
    log_priors = np.log(_PRIOR_ODDS) * np.count_nonzero(ratios, axis=1)
    covariances = np.tensordot(ratios, _compute_covariances(knots, knots), 1) + np.eye(len(knots))
    subset = statistics[:: -(-len(statistics.sums) // MAX_LIKELIHOOD_SERIES)]
    likelihoods = np.array([compute_log_likelihoods(subset, matrix, _SHOCK_VARIANCES) for matrix in covariances])
    log_posteriors = likelihoods.max(axis=1) + log_priors
    weights = np.exp(log_posteriors - log_posteriors.max())
    weights[weights < _MIN_POSTERIOR_RATIO] = 0

    cross_covariances = _compute_covariances(knots, times)
    persistent, with_shocks = np.zeros((len(statistics.sums), len(times))), np.zeros(statistics.sums.shape)
    for j in np.flatnonzero(weights):
        scale = _SHOCK_VARIANCES[likelihoods[j].argmax()]
        systems = np.eye(len(knots)) + statistics.precisions @ covariances[j] * scale
        duals = np.linalg.solve(systems, statistics.sums[..., None])[..., 0] * scale * weights[j] / weights.sum()
        persistent += duals @ np.tensordot(ratios[j], cross_covariances, 1)
        with_shocks += duals @ covariances[j]
    return persistent, with_shocks


def _compute_covariances(first: Doubles, second: Doubles) -> Array:
    """Return the covariances of a constant, an integrated Ornstein-Uhlenbeck slope and a random walk."""
    s, t = first[:, None] / _DAMPING_TIME, second[None] / _DAMPING_TIME
    trend = 2 * np.minimum(s, t) - 1 + np.exp(-s) + np.exp(-t) - np.exp(-np.abs(s - t))
    return np.array([np.ones_like(trend), _DAMPING_TIME**2 * trend, _DAMPING_TIME * np.minimum(s, t)])


def compute_log_likelihoods(statistics: SeriesStatistics, covariance: DoubleMatrix, scales: Doubles) -> Doubles:
    """Return the log marginal likelihood, up to a constant, of `covariance` times each of `scales`.

    The noise variance is profiled out. One eigendecomposition serves all scales.
    """
    cholesky = np.linalg.cholesky(covariance)
    eigenvalues, vectors = np.linalg.eigh(cholesky.T @ statistics.precisions @ cholesky)
    squares = np.square(np.einsum("sk,skj->sj", statistics.sums @ cholesky, vectors)).ravel()
    factors, total = 1 + scales[:, None] * eigenvalues.clip(0).ravel(), statistics.sums_of_squares.sum()
    unexplained = np.maximum(total - scales * (squares / factors).sum(axis=1), max(1e-9 * total, 1e-300))
    return -(statistics.row_counts.sum() * np.log(unexplained) + np.log(factors).sum(axis=1)) / 2
