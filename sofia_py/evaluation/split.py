"""The validation split of the tuning sample, and the times and forecast horizons of backtest rows."""

import math
from dataclasses import dataclass, field

import numpy as np

from sofia_py.evaluation.model_scores import ModelPredictions
from sofia_py.evaluation.summary import BacktestSummary
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.matrix import select_dense_columns
from sofia_py.runtime.jit.array_types import Array, Doubles, Ints

# Up to this fraction of the distinct times at each end are outliers, if they lie beyond a gap of this many spans.
_MAX_GAP_SPANS, _MAX_OUTLIER_FRACTION = 2, 0.1
_MIN_DISTINCT_TIMES = 5  # Fewer do not define a span.


def find_time_range(times: Array) -> tuple[float, float]:
    """Return the earliest and the latest of `times`, without NaN and outliers such as the placeholder 9999-12-31."""
    distinct = np.unique(times[~np.isnan(times)]).astype(np.float64)
    if len(distinct) < _MIN_DISTINCT_TIMES:
        return float(distinct.min(initial=np.inf)), float(distinct.max(initial=-np.inf))
    margin = math.ceil(_MAX_OUTLIER_FRACTION * len(distinct))
    gaps = np.flatnonzero(np.diff(distinct) > _MAX_GAP_SPANS * np.ptp(distinct[margin:-margin]))
    first = gaps[gaps < margin].max(initial=-1) + 1
    last = gaps[gaps >= margin].min(initial=len(distinct) - 1)
    return float(distinct[first]), float(distinct[last])


@dataclass(frozen=True)
class TimeColumns:
    """The model columns that increase with time, so that later rows fall outside their training range."""

    drifting_columns: Ints
    time_column: int | None  # The column that gives a new row's time, if any.

    def get_times(self, rows: Rows) -> Doubles:
        """Return each row's time, shape (n,), in the units of `time_column` if any. `rows` are in model columns."""
        if self.time_column is None:
            return np.arange(len(rows), dtype=np.float64) if rows.times is None else rows.times
        return select_dense_columns(rows.features, np.array([self.time_column]))[:, 0].astype(np.float64)


@dataclass(frozen=True)
class ValidationSplit:
    kind: str  # As in the JSON summary: "random", "copies" (duplicates), "group", "query", "time" or "file".
    folds: list[Ints]  # The row indices of each fold. Backtests are ordered latest first.
    group_ids: Ints  # Rows with the same ID are on the same side of every split.
    record_ids: Ints  # Duplicate rows have the same ID.
    training_row_count: int  # Any rows after these come from a validation file.
    # Per backtest, the rows that it neither trains on nor scores, such as later ones.
    excluded_rows: list[Ints] = field(default_factory=list)
    time_columns: TimeColumns | None = None  # Set if the model is to predict later rows.
    warnings: tuple[str, ...] = ()

    def get_withheld_rows(self, fold_index: int) -> Ints:
        """Return the indices of the rows that must be excluded from training for one fold."""
        return np.concatenate([self.folds[fold_index], *self.excluded_rows[fold_index : fold_index + 1]])


@dataclass(frozen=True)
class Timeline:
    """The times of the validation rows, in fold order and in the units of `TimeColumns.get_times`."""

    time_columns: TimeColumns
    end_time: float  # The time of the last training row.
    times: Doubles
    horizons: Doubles  # Each row's time minus that of the last training row of its backtest.
    fold_indices: Ints

    @staticmethod
    def from_split(rows: Rows, split: ValidationSplit) -> Timeline | None:
        """Return the timeline of `split`, or None if it has no backtests."""
        if split.time_columns is None or not split.excluded_rows:
            return None
        times = split.time_columns.get_times(rows)
        training_times = np.nan_to_num(times[: split.training_row_count], nan=np.nanmin(times))
        horizons = []
        for fold_index, fold in enumerate(split.folds):
            is_training = ~np.isin(np.arange(len(training_times)), split.get_withheld_rows(fold_index))
            origin = training_times[is_training].max()
            horizons.append(np.fmax(times[fold] - origin, 0))
        validation_times, fold_sizes = times[np.concatenate(split.folds)], list(map(len, horizons))
        folds = np.repeat(np.arange(len(fold_sizes)), fold_sizes)
        end_time = float(training_times.max())
        return Timeline(split.time_columns, end_time, validation_times, np.concatenate(horizons), folds)

    def __getitem__(self, indices: Ints) -> Timeline:
        times, horizons, fold_indices = self.times[indices], self.horizons[indices], self.fold_indices[indices]
        return Timeline(self.time_columns, self.end_time, times, horizons, fold_indices)

    def summarise_backtests(self, predictions: ModelPredictions, columns: ModelColumns) -> tuple[BacktestSummary, ...]:
        """Return the period and metrics of each backtest, earliest first."""

        time_column = self.time_columns.time_column

        def format_time(time: float) -> str:
            return f"{time:.12g}" if time_column is None else columns.format_value(time_column, time, 6)

        summaries = []
        for fold_index in np.unique(self.fold_indices)[::-1]:
            indices = np.flatnonzero(self.fold_indices == fold_index)
            start, end = (
                format_time(np.fmin.reduce(self.times[indices])),
                format_time(np.fmax.reduce(self.times[indices])),
            )
            summaries.append(BacktestSummary(start, end, predictions.outcomes[indices].compute_metrics()))
        return tuple(summaries)
