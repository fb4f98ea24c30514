"""Conformal prediction intervals: quantiles of held-out errors, scaled by each row's expected error."""

import math
from dataclasses import dataclass, field

import numpy as np

from sofia_py.features.steps.base import validate_indices, validate_shape
from sofia_py.rows.matrix import Matrix, select_dense_columns
from sofia_py.rows.schema import UNSEEN_LEVEL
from sofia_py.runtime.errors import SofiaError, mark_setting, quote_token
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, Ints

_MIN_RELATIVE_VALUE = 0.05  # For drift, a prediction counts as at least this fraction of the typical value.


@dataclass(frozen=True)
class NoiseFactor:
    """A piecewise linear multiplier of the expected error, as a function of one column or of the prediction."""

    # An index into the intervals' columns. One past the last means the prediction.
    column_index: int = field(metadata={"key": "place"})
    knots: Doubles
    log_factors: Doubles = field(metadata={"key": "logs"})  # One per knot, then one for a missing value.

    def interpolate_log_factor(self, values: Array) -> Doubles:
        """Return the logarithm of the multiplier at each of `values`."""
        return np.where(np.isnan(values), self.log_factors[-1], np.interp(values, self.knots, self.log_factors[:-1]))


@dataclass(frozen=True)
class NoiseModel:
    """The expected absolute error of rows that resemble the training rows."""

    mean_error: float = field(metadata={"key": "size"})
    factors: tuple[NoiseFactor, ...]

    def predict_scale(self, table: DoubleMatrix) -> Doubles:
        """Return each row's expected error: shape (rows,). The last column of `table` is the prediction."""
        log_scales = np.zeros(len(table))
        for factor in self.factors:
            log_scales += factor.interpolate_log_factor(table[:, factor.column_index])
        return self.mean_error * np.exp(log_scales)


@dataclass(frozen=True)
class NoveltyModel:
    """The distance of a row from the training rows. Each column is weighted by its effect on the prediction."""

    centres: Doubles
    column_scales: Doubles = field(metadata={"key": "slopes"})  # The scale of each column, which is 0 for a category.
    unseen_distances: Doubles = field(metadata={"key": "jumps"})  # Added by an unseen category; 0 for a number.
    reference_points: DoubleMatrix = field(metadata={"key": "anchors"})
    radius: float = field(metadata={"key": "reach"})  # Nearly every held-out row was this close to a reference point.
    # Whether each reference point is a mean of several rows. In format 2 each is a single row.
    points_are_means: bool = field(default=False, metadata={"key": "are_means"})

    def compute_coordinates(self, table: DoubleMatrix) -> DoubleMatrix:
        """Return the centred and scaled rows, with 0 for missing values: shape (rows, columns)."""
        return np.nan_to_num((table - self.centres) * self.column_scales)

    def compute_nearest_distances(self, table: DoubleMatrix) -> Doubles:
        """Return each row's distance to its nearest reference point: shape (rows,)."""
        rows = self.compute_coordinates(table)
        nearest = (np.square(self.reference_points).sum(axis=1) - 2 * rows @ self.reference_points.T).min(axis=1)
        return np.sqrt(np.maximum(nearest + np.square(rows).sum(axis=1), 0))

    def predict_scale(self, table: DoubleMatrix) -> Doubles:
        """Return each row's additional error from extrapolation and unseen categories: shape (rows,)."""
        excess = np.maximum(self.compute_nearest_distances(table) - self.radius, 0)
        return np.sqrt(np.square(excess) + (table == UNSEEN_LEVEL) @ np.square(self.unseen_distances))


@dataclass(frozen=True)
class DriftModel:
    """The error in the level of future rows. Half its variance is a one-period shock, and half a random walk."""

    standard_deviation: float = field(metadata={"key": "size"})  # At `typical_horizon` and `typical_value`.
    typical_value: float = field(metadata={"key": "usual_value"})
    exponent: float  # Drift grows as this power of the prediction, since it applies to the transformed target.
    time_column: int | None = field(default=None, metadata={"key": "column"})
    end_time: float = field(default=0.0, metadata={"key": "end"})  # The time column's last value in training.
    typical_horizon: float = field(default=1.0, metadata={"key": "usual_horizon"})
    # The error common to all backtests, as when the model lags a steady trend. It grows with the horizon.
    bias: float = field(default=0.0, metadata={"key": "lag"})

    def compute_relative_scales(self, values: Doubles) -> Doubles:
        """Return the drift at each predicted value, relative to the drift at `typical_value`."""
        return np.maximum(values / self.typical_value, _MIN_RELATIVE_VALUE) ** self.exponent

    def predict_scale(self, matrix: Matrix, values: Doubles) -> Doubles:
        """Return the standard deviation of each row's drift, in the label's units: shape (rows,)."""
        horizons = np.ones(len(values))
        if self.time_column is not None:
            times = select_dense_columns(matrix, np.array([self.time_column]))[:, 0].astype(np.float64)
            horizons = np.fmax(times - self.end_time, 0) / self.typical_horizon
        deviations = np.hypot(self.standard_deviation * np.sqrt((1 + horizons) / 2), self.bias * horizons)
        return deviations * self.compute_relative_scales(values)

    def is_valid(self, width: int) -> bool:
        """Return whether the parameters are in range for a model of `width` columns."""
        has_column = self.time_column is None or 0 <= self.time_column < width
        return has_column and self.typical_value > 0 and self.typical_horizon > 0 and 0 <= self.exponent <= 1


@dataclass(frozen=True)
class DateRange:
    """The period of a date column in which errors were measured, for a model that depends on the date."""

    column: int
    name: str
    start: float
    end: float

    def validate_rows(self, matrix: Matrix, level: float) -> None:
        """Raise SofiaError if so many rows are outside the period that intervals at `level` would not hold."""
        dates = select_dense_columns(matrix, np.array([self.column]))[:, 0]
        outside_count = np.count_nonzero((dates < self.start) | (dates > self.end))
        if outside_count > len(dates) * (1 - level) / 2:
            raise SofiaError(
                f"{mark_setting('interval')} {level:g} holds only within the training period, but {outside_count} of "
                f"{len(dates)} rows have {quote_token(self.name.encode())} outside it; fit the model with that column "
                f"as {mark_setting('time')}, or omit {mark_setting('interval')}"
            )


@dataclass(frozen=True)
class ConformalIntervals:
    columns: Ints  # The model's columns that the scale depends on, ascending.
    noise: NoiseModel
    novelty: NoveltyModel
    scaled_errors: Doubles = field(metadata={"key": "errors"})  # Held-out (label − prediction) / scale, ascending.
    lower_limit: float | None = field(default=None, metadata={"key": "least"})  # 0 if no label was negative.
    drift: DriftModel | None = None  # Set only in a model that predicts future rows.
    date_ranges: tuple[DateRange, ...] = ()  # Only in a model without `drift`.

    def validate_shapes(self, width: int) -> None:
        """Raise ValueError unless the arrays are consistent with each other and with `width` columns."""
        count, novelty = len(self.columns), self.novelty
        validate_shape("centres", novelty.centres, count)
        validate_shape("column_scales", novelty.column_scales, count)
        validate_shape("unseen_distances", novelty.unseen_distances, count)
        validate_shape("reference_points", novelty.reference_points, max(len(novelty.reference_points), 1), count)
        if self.drift is not None and not self.drift.is_valid(width):
            raise ValueError(f"drift parameters are out of range for {width} columns: {self.drift}")
        if not (np.diff(self.columns, prepend=-1, append=width) > 0).all():
            raise ValueError(f"columns must be increasing indices below {width}, got {self.columns.tolist()}")
        validate_indices("date_ranges", np.array([item.column for item in self.date_ranges], np.int64), width)
        for factor in self.noise.factors:
            if not 0 <= factor.column_index <= count:
                raise ValueError(f"column_index must be from 0 to {count}, got {factor.column_index}")
            validate_shape("knots", factor.knots, max(len(factor.knots), 1))
            validate_shape("log_factors", factor.log_factors, len(factor.knots) + 1)

    def get_error_quantiles(self, level: float) -> tuple[float, float]:
        """Return the lower and upper bounds that contain a new row's scaled error with probability at least `level`."""
        rank = math.floor((len(self.scaled_errors) + 1) * (1 - level) / 2 + 1e-9)
        if rank < 1:
            raise SofiaError(
                f"{mark_setting('interval')} {level:g} requires {math.ceil(2 / (1 - level) - 1 - 1e-6)} held-out rows, "
                f"but the model has {len(self.scaled_errors)}; lower the level, or fit with more rows or folds"
            )
        return min(self.scaled_errors[rank - 1], 0), max(self.scaled_errors[-rank], 0)

    def predict_bounds(self, matrix: Matrix, values: Doubles, level: float) -> DoubleMatrix:
        """Return the lower and upper bound around each predicted value, with coverage `level`: shape (rows, 2)."""
        for date_range in self.date_ranges:
            date_range.validate_rows(matrix, level)
        table = select_dense_columns(matrix, self.columns).astype(np.float64)
        noise_scales = self.noise.predict_scale(np.column_stack([table, values]))
        scales = np.hypot(noise_scales, self.novelty.predict_scale(table))
        offsets = scales[:, None] * self.get_error_quantiles(level)
        if self.drift:
            from statistics import NormalDist

            shifts = NormalDist().inv_cdf((1 + level) / 2) * self.drift.predict_scale(matrix, values)
            offsets = np.hypot(offsets, shifts[:, None]) * [-1, 1]
        bounds = values[:, None] + offsets
        return bounds if self.lower_limit is None else np.maximum(bounds, np.minimum(values, self.lower_limit)[:, None])
