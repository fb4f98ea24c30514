"""Conformal prediction intervals: the distribution of validation errors, and a model of their scale per row."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sofia_py.evaluation import limits
from sofia_py.evaluation.diagnostics import assign_rank_bins, compute_bin_means, select_densest_columns
from sofia_py.evaluation.model_scores import ModelPredictions
from sofia_py.evaluation.split import Timeline, find_time_range
from sofia_py.model.intervals import ConformalIntervals, DateRange, DriftModel, NoiseFactor, NoiseModel, NoveltyModel
from sofia_py.model.model import StoredModel
from sofia_py.model.prediction import predict_values
from sofia_py.rows import MIN_GROUP_ROWS
from sofia_py.rows.columns import Tile
from sofia_py.rows.distinct import compute_group_means, compute_run_means
from sofia_py.rows.matrix import Matrix, as_dense, select_dense_columns
from sofia_py.rows.schema import DATE, DAY_OF_YEAR
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, IntMatrix, Ints

_MAX_NOISE_FACTORS = 4  # The error scale depends on at most this many columns.
_PRIOR_ROWS = 10  # Each bin's factor is shrunk towards 1 with this many pseudo-observations.
_MIN_VARIANCE_RATIO = 3  # A column is used if the between-bin variance is this multiple of its expectation.
_NOISE_FOLD_COUNT = 4
# Backtests may all miss the drift, so its variance is averaged with this fraction of the mean squared error.
_PRIOR_DRIFT_FRACTION = 0.8
# Scales per-row errors down: the drift prior counts part of them again, and the final model has more rows.
_ROW_ERROR_SCALE = 0.75
_MIN_DATE_EFFECT = 0.4  # Relative to the RMSE. Losing a smaller effect would raise the error by less than a tenth.
_DATE_MARGIN = 0.02  # Intervals hold this fraction of the training period beyond its ends.


def fit_intervals(
    training: Matrix,
    validation: Matrix,
    level_counts: Ints,
    labels: Doubles,
    predicted: Doubles,
    is_non_negative: bool,
    timeline: Timeline | None = None,
    power: float = 1.0,
) -> ConformalIntervals:
    """Return intervals calibrated on the `labels` and `predicted` values, shape (n,), of the `validation` rows.

    `training` is in random order. `timeline` describes the validation rows if they come from backtests.
    `power` is the exponent of the target transform.
    """
    bin_count = int(np.clip(len(predicted) // limits.ROWS_PER_INTERVAL_BIN, 2, limits.MAX_INTERVAL_BINS))
    columns, errors, drift = select_densest_columns(validation), labels - predicted, None
    if timeline:
        columns = np.setdiff1d(columns, timeline.time_columns.drifting_columns)  # The drift model covers these.
        errors, drift = _separate_drift(errors, predicted, timeline, power)
    if len(columns) > limits.MAX_INTERVAL_COLUMNS:
        subset = np.arange(0, len(predicted), -(-len(predicted) // limits.INTERVAL_RANKING_ROWS))
        subset_bins = assign_rank_bins(select_dense_columns(validation[subset], columns), bin_count)
        effects = _compute_main_effects(subset_bins, predicted[subset], bin_count)
        columns = np.sort(columns[np.argsort(-effects, kind="stable")[: limits.MAX_INTERVAL_COLUMNS]])
    table = np.column_stack([select_dense_columns(validation, columns), predicted])
    bins = assign_rank_bins(table, bin_count)
    reference = training[: MIN_GROUP_ROWS * limits.INTERVAL_REFERENCE_POINTS]
    reference_points = select_dense_columns(reference, columns).astype(np.float64)
    effects = _compute_main_effects(bins[:, :-1], predicted, bin_count)
    novelty = _fit_novelty_model(table[:, :-1], reference_points, effects, level_counts[columns] > 0)
    # Scales are predicted out of fold, because a row's error would otherwise inflate its scale.
    scales = np.empty(len(errors))
    fold_indices = np.random.default_rng(0).permutation(len(errors)) % _NOISE_FOLD_COUNT
    for fold in range(_NOISE_FOLD_COUNT):
        in_fold = fold_indices == fold
        noise = _fit_noise_model(table[~in_fold], bins[~in_fold], errors[~in_fold], bin_count)
        scales[in_fold] = noise.predict_scale(table[in_fold])
    scaled_errors = np.sort(errors / np.hypot(scales, novelty.predict_scale(table[:, :-1])))
    noise = _fit_noise_model(table, bins, errors, bin_count)
    return ConformalIntervals(columns, noise, novelty, scaled_errors, 0.0 if is_non_negative else None, drift)


def _separate_drift(errors: Doubles, values: Doubles, timeline: Timeline, power: float) -> tuple[Doubles, DriftModel]:
    """Return the per-row part of the backtest errors, and a model of the bias common to all rows of a backtest."""
    horizon = float(timeline.horizons.mean())
    drift = DriftModel(0.0, float(np.abs(values).mean()) or 1.0, max(1 - power, 0.0))
    time_column = timeline.time_columns.time_column
    if time_column is not None and horizon:
        drift = replace(drift, time_column=time_column, end_time=timeline.end_time, typical_horizon=horizon)
    relative_scales, folds = drift.compute_relative_scales(values), timeline.fold_indices
    errors = errors / relative_scales
    biases = (np.bincount(folds, errors) / np.maximum(np.bincount(folds), 1))[folds]
    variance = (np.mean(np.square(biases)) + _PRIOR_DRIFT_FRACTION * np.mean(np.square(errors))) / 2
    drift = replace(drift, standard_deviation=float(np.sqrt(variance)), bias=float(biases.mean()))
    return _ROW_ERROR_SCALE * (errors - biases) * relative_scales, drift


def rescale_intervals(
    intervals: ConformalIntervals, model: StoredModel, predictions: ModelPredictions, training_fraction: float
) -> ConformalIntervals:
    """Return `intervals`, calibrated on a fit to `training_fraction` of the rows, rescaled for a `model` of all rows.

    With d degrees of freedom, the squared error is 1 + d/n times the noise on new rows, and 1 − d/n times on training
    rows. So the validation errors before and after the refit give the fraction of the error that decreases as 1/n.
    """
    rows = predictions.sample[: limits.INTERVAL_REFIT_ROWS]
    indices = predictions.sample_indices[: limits.INTERVAL_REFIT_ROWS]
    before = predictions.head.scores_to_values(predictions.scores[indices])
    after = _predict_in_batches(model, rows.features)
    old_error, new_error = np.abs(rows.labels - before).sum(), np.abs(rows.labels - after).sum()
    reducible_fraction = (1 - (new_error / old_error) ** 2) / 2 if new_error < old_error else 0
    return replace(intervals, scaled_errors=intervals.scaled_errors * training_fraction ** (reducible_fraction / 2))


def find_date_ranges(model: StoredModel, samples: Sequence[Matrix], rmse: float) -> tuple[DateRange, ...]:
    """Return the period that `samples` span in each date column whose effect on `model` is large relative to `rmse`.

    The rows of each sample are in random order. Random validation does not measure the error outside such a period.
    """
    features, date_ranges = model.columns.features if model.columns.schema else [], []
    for index, feature in enumerate(features):
        column = feature.column
        if feature.cycle or not (column.unit == DATE or column.is_timestamp):
            continue
        rows = as_dense(samples[0][: limits.INTERVAL_REFIT_ROWS])
        # The day of the year can stand in for a trend, unlike the hour or the weekday.
        indices = [
            j for j, other in enumerate(features) if other.column == column and other.cycle in (None, DAY_OF_YEAR)
        ]
        shuffled = rows.copy()
        shuffled[:, indices] = np.roll(rows[:, indices], 1, axis=0)
        effect = np.std(_predict_in_batches(model, shuffled) - _predict_in_batches(model, rows)) / math.sqrt(2)
        if effect > _MIN_DATE_EFFECT * rmse:
            dates = np.concatenate([select_dense_columns(sample, np.array([index]))[:, 0] for sample in samples])
            start, end = find_time_range(dates)
            # The extremes are single rows' values, so their runs are averaged, and the margin makes up for that.
            dates = compute_run_means(np.sort(dates[(start <= dates) & (dates <= end)]))
            start, end = float(dates[0]), float(dates[-1])
            margin = (_DATE_MARGIN + MIN_GROUP_ROWS / len(dates)) * (end - start)
            date_ranges.append(DateRange(index, column.name, start - margin, end + margin))
    return tuple(date_ranges)


def _predict_in_batches(model: StoredModel, matrix: Matrix) -> Doubles:
    return np.concatenate([predict_values(model, tile) for tile in Tile(matrix).split_rows(model.scoring_rows)])[:, 0]


def _compute_main_effects(bins: IntMatrix, predicted: Doubles, bin_count: int) -> Doubles:
    """Return the standard deviation of the binned mean prediction along each column, shape (d,)."""
    means, counts = compute_bin_means(bins, predicted - predicted.mean(), bin_count + 1)
    return np.sqrt((counts * np.square(means)).sum(axis=1) / len(predicted))


def _fit_novelty_model(table: DoubleMatrix, points: DoubleMatrix, effects: Doubles, is_category: Array) -> NoveltyModel:
    finite_counts = np.maximum(np.isfinite(table).sum(axis=0), 1)
    centres = np.nansum(table, axis=0) / finite_counts
    deviations = np.sqrt(np.nansum(np.square(table - centres), axis=0) / finite_counts)
    slopes = effects / np.where(is_category | (deviations == 0), np.inf, deviations)
    novelty = NoveltyModel(centres, slopes, effects * is_category, points, 0.0)
    means = compute_group_means(novelty.compute_coordinates(points), limits.INTERVAL_REFERENCE_POINTS)
    novelty = replace(novelty, reference_points=means, points_are_means=True)
    return replace(novelty, radius=float(np.quantile(novelty.compute_nearest_distances(table), 0.99)))


def _fit_noise_model(table: DoubleMatrix, bins: IntMatrix, errors: Doubles, bin_count: int) -> NoiseModel:
    """Return a multiplicative model of the error scale, built greedily from the columns that explain most of it."""
    mean_error = float(np.abs(errors).sum() / max(len(errors), 1))
    if not mean_error:
        return NoiseModel(1e-300, ())
    ratios, factors = np.abs(errors) / mean_error, []
    for _ in range(_MAX_NOISE_FACTORS):
        # Clip the ratios, so that one outlier is not fitted as a trend.
        clipped = np.minimum(ratios, np.quantile(ratios, 0.99) or np.inf)
        means, counts = compute_bin_means(bins, clipped / clipped.mean() - 1, bin_count + 1)
        expected_variation = ((counts > 0).sum(axis=1) + 2) * (clipped / clipped.mean()).var()
        excess = (counts * np.square(means)).sum(axis=1) - _MIN_VARIANCE_RATIO * expected_variation
        column = int(excess.argmax())
        if excess[column] <= 0:
            break
        used_bins = np.flatnonzero(counts[column, :bin_count])
        knots = compute_bin_means(bins[:, [column]], np.nan_to_num(table[:, column]), bin_count + 1)[0][0, used_bins]
        log_factors = np.log1p(means[column] * counts[column] / (counts[column] + _PRIOR_ROWS))[[*used_bins, bin_count]]
        factors.append(NoiseFactor(column, knots, log_factors))
        ratios = ratios / np.exp(factors[-1].interpolate_log_factor(table[:, column]))
    return NoiseModel(mean_error * float(ratios.mean()), tuple(factors))
