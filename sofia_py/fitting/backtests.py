"""Rolling-origin backtests: each trains on the rows before its origin, and validates on the interval after it."""

from collections.abc import Sequence

import numpy as np

from sofia_py.evaluation import limits
from sofia_py.evaluation.split import TimeColumns, find_time_range
from sofia_py.fitting.settings import BacktestWindow
from sofia_py.model.feature_ranges import FeatureRanges
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.matrix import SparseMatrix, select_dense_columns
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import Array, Doubles, Ints

# Rank correlations with time, relative to the maximum for a column with the same ties.
_DRIFT_CORRELATION = 0.9  # Above this, as for a price index, most later values will lie outside the training range.
_COUNTER_CORRELATION = 0.995  # Above this, a column is a time counter and can substitute for the time column.


def get_unit_start_times(times: Doubles, units: Ints) -> Doubles:
    """Return the earliest time in each row's unit, so that no group is split. A missing time counts as -inf."""
    starts = np.full(units.max() + 1, np.inf)
    np.minimum.at(starts, units, np.nan_to_num(times, nan=-np.inf))
    return starts[units]


def make_rolling_windows(times: Doubles, max_count: int) -> list[BacktestWindow]:
    """Return up to `max_count` adjacent windows, latest first. Rows with equal times are never separated."""
    distinct_times, counts = np.unique(times, return_counts=True)
    rows_before = counts.cumsum() - counts
    fraction = min(1 / limits.HOLDOUT_STRIDE, limits.MAX_BACKTESTED_FRACTION / max_count)
    target_rows = min(fraction * len(times), limits.MAX_HELD_OUT_ROWS)
    min_training_rows = max(limits.MIN_BACKTEST_TRAINING_ROWS, limits.MIN_BACKTEST_TRAINING_FRACTION * len(times))
    windows: list[BacktestWindow] = []
    end, rows_before_end = np.inf, len(times)
    while len(windows) < max_count:
        origins = np.flatnonzero((rows_before >= min_training_rows) & (distinct_times < end))
        if not len(origins):
            break
        origin = origins[np.abs(np.log((rows_before_end - rows_before[origins]) / target_rows)).argmin()]
        windows.append(BacktestWindow(-np.inf, distinct_times[origin], distinct_times[origin], end))
        end, rows_before_end = distinct_times[origin], rows_before[origin]
    return windows


def select_backtest_rows(times: Doubles, windows: Sequence[BacktestWindow]) -> tuple[list[Ints], list[Ints]]:
    """Return the validation and the excluded row indices of each window that has training and validation rows."""
    validation_rows, excluded_rows = [], []
    for window in windows:
        is_training = (window.training_start <= times) & (times < window.training_end)
        is_validation = (window.validation_start <= times) & (times < window.validation_end)
        if is_training.any() and is_validation.any():
            validation_rows.append(np.flatnonzero(is_validation))
            excluded_rows.append(np.flatnonzero(~is_training & ~is_validation))
    return validation_rows, excluded_rows


def assign_periods(times: Doubles | None) -> Ints | None:
    """Return each row's period index, or None if there are no times or only one period."""
    if times is None:
        return None
    periods = (compute_midranks(times) * limits.METRIC_PERIODS).astype(np.int64)
    return periods if np.ptp(periods) else None


def detect_time_columns(rows: Rows, columns: ModelColumns) -> TimeColumns:
    """Return the time column and the columns that drift with it, such as a row number or a year."""
    assert rows.times is not None
    if isinstance(rows.features, SparseMatrix):
        return TimeColumns(np.empty(0, np.int64), None)
    sketch = rows[np.arange(0, len(rows), -(-len(rows) // limits.SKETCH_ROWS))]
    assert sketch.times is not None
    table, is_numeric = select_dense_columns(sketch.features, np.arange(len(columns))), columns.level_counts == 0
    correlations = np.array([_compute_rank_correlation(column, sketch.times) for column in table.T]) * is_numeric
    declared = None
    for j, feature in enumerate(columns.features if columns.schema else ()):
        if columns.schema and feature.column.name == columns.schema.time and not feature.cycle:
            correlations[j] = 1
            declared = j if is_numeric[j] else None
    counters = np.flatnonzero((correlations > _COUNTER_CORRELATION) & is_numeric).tolist()
    finest = max(counters, key=lambda j: len(np.unique(table[:, j])), default=None)
    if finest is not None and len(np.unique(table[:, finest])) < 3:  # A binary flag is not a time axis.
        finest = None
    return TimeColumns(
        np.flatnonzero(np.abs(correlations) > _DRIFT_CORRELATION), finest if declared is None else declared
    )


def validate_latest_time(rows: Rows, columns: ModelColumns, time_columns: TimeColumns, ranges: FeatureRanges) -> None:
    """Raise `SofiaError` if the latest time is an outlier, since forecasts start from it.

    `rows` are a sample in the model's `columns`, and `ranges` are those of the entire input.
    """
    column = time_columns.time_column
    if column is None or columns.schema is None:
        return
    max_time = float(ranges.select_columns(columns).high[column])
    start, end = find_time_range(np.append(time_columns.get_times(rows), max_time))
    if end < max_time < np.finfo(np.float32).max:  # An untracked column has an unbounded range.
        start_text, end_text, outlier = (columns.format_value(column, time, 6) for time in (start, end, max_time))
        raise SofiaError(
            f"time column {columns.get_printable_name(column)} has the outlier {outlier}, expected a time near "
            f"{start_text} to {end_text}; correct or remove the rows after {end_text}"
        )


def _compute_rank_correlation(values: Array, times: Doubles) -> float:
    is_present = ~np.isnan(values)
    if is_present.mean() < 0.5:
        return 0.0
    first, second = compute_midranks(values[is_present]) - 0.5, compute_midranks(times[is_present]) - 0.5
    return float(first @ second / (np.sort(first) @ np.sort(second) or np.inf))


def compute_midranks(values: Array) -> Doubles:
    """Return each value's rank, scaled to (0, 1). Ties get their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ((counts.cumsum() - counts / 2) / len(values))[inverse]
