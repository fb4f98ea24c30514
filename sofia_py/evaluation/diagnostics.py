"""Diagnostics of a fit (label leakage, a better baseline, an optimistic split, drift), and their column statistics."""

import math
import shlex
from collections.abc import Iterator

import numpy as np

from sofia_py.evaluation.limits import MAX_CHECKED_COLUMNS, MAX_CHECKED_VALUES, MIN_CHECKED_ROWS, MIN_GROUP_LIKE_LEVELS
from sofia_py.evaluation.scores import METRIC_NAMES, format_rounded
from sofia_py.evaluation.split import TimeColumns
from sofia_py.evaluation.summary import MetricValues
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.matrix import Matrix, SparseMatrix, select_dense_columns
from sofia_py.rows.schema import DATE, DAY_OF_YEAR
from sofia_py.runtime.errors import escape_unprintable, mark_setting
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, IntMatrix, Ints

# A column that explains this fraction of the label variation is a leak. Valid columns explain more in a regression.
_CLASSIFICATION_LEAK_FRACTION, _REGRESSION_LEAK_FRACTION = 0.9, 0.98
_MIN_DRIFT_DISTANCE = 0.2  # The Kolmogorov-Smirnov distance of a shift by half a standard deviation.
_DRIFT_FALSE_POSITIVE_RATE = 1e-3  # The probability of a false drift warning, over all columns.
# The baseline is better if the model's error exceeds this multiple of its error plus two standard errors.
_MAX_ERROR_RATIO = 1.1
_DOMINANT_IMPORTANCE = 0.3  # A column with this permutation importance dominates the model.


def select_densest_columns(matrix: Matrix) -> Ints:
    """Return the ascending indices of about `MAX_CHECKED_COLUMNS` columns at most: the densest, or evenly spaced."""
    if not isinstance(matrix, SparseMatrix):
        return np.arange(0, matrix.shape[1], -(-matrix.shape[1] // MAX_CHECKED_COLUMNS) or 1)
    columns, counts = np.unique(matrix.indices, return_counts=True)
    return np.sort(columns[np.argsort(-counts, kind="stable")[:MAX_CHECKED_COLUMNS]]).astype(np.int64)


def assign_rank_bins(table: Array, bin_count: int) -> IntMatrix:
    """Return each value's quantile bin in its column, shape (n, d). Ties get one bin, and NaN gets `bin_count`."""
    bins = np.empty(table.shape, np.int64)
    for j, column in enumerate(table.T):
        values, inverse, value_counts = np.unique(column, return_inverse=True, return_counts=True)
        value_bins = (value_counts.cumsum() - value_counts / 2) * bin_count // len(column)
        bins[:, j] = np.where(np.isnan(values), bin_count, value_bins)[inverse]
    return bins


def compute_bin_means(bins: IntMatrix, values: Doubles, bin_count: int) -> tuple[DoubleMatrix, IntMatrix]:
    """Return the mean of `values` and the row count in each bin of each column, both of shape (d, bin_count)."""
    width = bins.shape[1]
    flat_indices = (bins + bin_count * np.arange(width)).ravel()
    row_counts = np.bincount(flat_indices, minlength=width * bin_count).reshape(width, bin_count)
    sums = np.bincount(flat_indices, np.repeat(values, width), width * bin_count).reshape(width, bin_count)
    return sums / np.maximum(row_counts, 1), row_counts


def detect_better_baseline(model: MetricValues, linear: MetricValues) -> Iterator[str]:
    """Yield a warning if the `linear` baseline's error is significantly lower than that of the `model`."""
    key = next((key for key in ("deviance", "pinball", "rmse") if key in model), "log_loss")
    if key in model and key in linear and model[key] > _MAX_ERROR_RATIO * linear[key] + 2 * linear.get(f"{key}_se", 0):
        yield (
            f"the linear baseline's {METRIC_NAMES[key]} of {format_rounded(linear[key])} "
            f"is lower than the model's {format_rounded(model[key])} on the held-out rows"
        )


def detect_optimistic_split(columns: ModelColumns, importances: dict[int, float]) -> Iterator[str]:
    """Yield notes, for a random split, on the most important date column and high-cardinality categorical column."""
    dominant = [columns.get_feature(j) for j, importance in importances.items() if importance >= _DOMINANT_IMPORTANCE]
    dates = [
        feature.column
        for feature in dominant
        if (feature.column.unit == DATE or feature.column.is_timestamp) and feature.cycle in (None, DAY_OF_YEAR)
    ]
    groups = [feature.column for feature in dominant if len(feature.column.categories) >= MIN_GROUP_LIKE_LEVELS]
    for candidates, noun, adjective, flag in (dates, "dates", "later", "time"), (groups, "groups", "new", "group"):
        for column in candidates[:1]:
            name = escape_unprintable(column.name)
            yield (
                f"the model depends on {name}, so its validation applies only to rows of the same {noun}; "
                f"to predict for {adjective} {noun}, fit with {mark_setting(flag)} {shlex.quote(name)}"
            )


def detect_label_leakage(rows: Rows, columns: ModelColumns, are_classes: bool) -> Iterator[str]:
    """Yield a warning for up to three columns whose sort order also orders the labels.

    `rows` must be in random order, with no duplicates.
    """
    column_indices = select_densest_columns(rows.features)
    if len(columns) < 2 or len(rows) < MIN_CHECKED_ROWS or not len(column_indices):
        return
    rows = rows[: MAX_CHECKED_VALUES // len(column_indices)]
    labels = rows.labels if are_classes else np.searchsorted(np.sort(rows.labels), rows.labels)

    def measure_label_variation(order: Array) -> float:
        differences = np.diff(labels[order])
        return float(np.count_nonzero(differences) if are_classes else differences @ differences)

    table = select_dense_columns(rows.features, column_indices)
    variations = np.array([measure_label_variation(np.argsort(column)) for column in table.T])
    leak_fraction = _CLASSIFICATION_LEAK_FRACTION if are_classes else _REGRESSION_LEAK_FRACTION
    threshold = measure_label_variation(np.arange(len(rows))) * (1 - leak_fraction)
    for j in np.argsort(variations, kind="stable")[: min(3, np.count_nonzero(variations < threshold))]:
        yield (
            f"{columns.get_printable_name(column_indices[j])} almost determines the label (possible target leakage); "
            "drop it unless it is available at prediction time"
        )


def detect_drift(
    training: Rows, new_rows: Rows, columns: ModelColumns, name: str, time_columns: TimeColumns | None = None
) -> Iterator[str]:
    """Yield a warning if a column or the label is distributed differently in `new_rows`, whose source is `name`.

    Both sets of rows must be in random order. Time columns and a date's cycles are skipped, as their drift is expected.
    """
    indices = select_densest_columns(training.features)
    indices = indices if time_columns is None else np.setdiff1d(indices, time_columns.drifting_columns)
    if columns.schema and len(indices):
        indices = indices[[columns.features[j].column.name != columns.schema.time for j in indices]]
    max_rows = MAX_CHECKED_VALUES // (len(indices) + 1)
    training_table, new_table = (
        np.column_stack([select_dense_columns(rows.features, indices), rows.labels])
        for rows in (training[:max_rows], new_rows[:max_rows])
    )
    distances = np.array([_compute_ks_distance(*pair) for pair in zip(training_table.T, new_table.T)])
    inverse_size = 1 / len(training_table) + 1 / len(new_table)
    critical_distance = math.sqrt(math.log(2 * len(distances) / _DRIFT_FALSE_POSITIVE_RATE) / 2 * inverse_size)
    drifted_count = np.count_nonzero(distances > max(_MIN_DRIFT_DISTANCE, critical_distance))
    names = [
        columns.get_printable_name(indices[j]) if j < len(indices) else "the label"
        for j in np.argsort(-distances, kind="stable")[: min(drifted_count, 3)]
    ]
    if names:
        suffix = f" and {drifted_count - 3} more" if drifted_count > 3 else ""
        yield f"the rows of {name} differ in distribution from the training rows, in {', '.join(names)}{suffix}"


def _compute_ks_distance(first: Doubles, second: Doubles) -> float:
    """Return the Kolmogorov-Smirnov distance. NaN sorts last, so the fraction of missing values counts too."""
    first, second = np.sort(first), np.sort(second)
    points = np.concatenate([first, second])
    cdfs = [np.searchsorted(sample, points, "right") / len(sample) for sample in (first, second)]
    return float(np.abs(cdfs[0] - cdfs[1]).max())
