"""Automatic column scaling: detecting columns in different units, and a step that brings them to one scale."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sofia_py.features.steps.base import Step, validate_indices, validate_offsets, validate_shape
from sofia_py.io.read_options import MAX_FEATURE_VALUE
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, as_sparse, lengths_to_offsets
from sofia_py.runtime.jit.array_types import Array, Doubles, FloatMatrix, Floats, Indices, Ints, f32, f64
from sofia_py.runtime.jit.decorators import inline, kernel

_QUANTILE_LEVELS = np.linspace(0, 1, 17)
_KNOT_LEVELS = 0, 0.01, 0.03, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.97, 0.99, 1
_SMALL_SPREAD_QUANTILE = 0.1
_MIN_VARYING_FRACTION = 0.4
_MIN_SPREAD_RATIO = 8
# The spreads of word counts and of principal components diverge as columns are added, although they have one unit.
_SPREAD_RATIO_PER_COLUMN = 0.25
_STDS_PER_UNIT = 1.5  # The step of an indicator column, which is 1, equals this many standard deviations of a number.


@dataclass(frozen=True)
class ScaleColumns(Step):
    """Apply an increasing, piecewise linear function to some columns, extrapolating beyond its first and last knots."""

    columns: Ints  # Ascending.
    offsets: Ints  # Of each column's entries in `knots` and `values`.
    knots: Doubles
    values: Doubles  # The output at each knot.

    def get_output_width(self, input_width: int) -> int:
        validate_indices("columns", self.columns, input_width)
        validate_offsets("offsets", self.offsets, len(self.columns), len(self.knots), min_length=2)
        validate_shape("values", self.values, len(self.knots))
        if (np.diff(self.columns) <= 0).any():
            raise ValueError("columns must be strictly ascending")
        for name, array in ("knots", self.knots), ("values", self.values):
            if (np.delete(np.diff(array), self.offsets[1:-1] - 1) <= 0).any():
                raise ValueError(f"each column's {name} must be strictly ascending")
        return input_width

    def transform(self, tile: Tile) -> Tile:
        """Return the scaled rows. Sparse rows stay sparse, apart from the columns in which 0 is not mapped to 0."""
        function = self.columns, self.offsets, self.knots, self.values
        rows = tile.matrix
        if not isinstance(rows, SparseMatrix):
            scaled = as_dense(rows).copy()
            _scale_dense_rows(scaled, *function)
            return replace(tile, matrix=scaled)
        capacity = len(rows.values) + len(rows) * np.count_nonzero(self._images_of_zero) + 1
        indptr, indices, values = np.zeros_like(rows.indptr), np.empty(capacity, np.uint32), np.empty(capacity, "f4")
        entries = rows.indptr, rows.indices, rows.values
        _scale_sparse_rows(*entries, *function, self._images_of_zero, indptr, indices, values)
        return replace(tile, matrix=SparseMatrix(indptr, indices[: indptr[-1]], values[: indptr[-1]], rows.width))

    def inverse_transform(self, rows: Matrix) -> Matrix:
        """Return scaled `rows` in the original units."""
        return replace(self, knots=self.values, values=self.knots).transform(Tile(rows)).matrix

    @cached_property
    def _images_of_zero(self) -> Floats:
        """The output for the input 0 in each of `columns`."""
        zeros = np.zeros((1, len(self.columns)), np.float32)
        _scale_dense_rows(zeros, np.arange(len(self.columns)), self.offsets, self.knots, self.values)
        return zeros[0]


@inline
def _interpolate_value(value: float, start: int, stop: int, knots: Doubles, values: Doubles) -> float:
    if value == knots[stop - 1]:  # Exact, so that a median of 0 is mapped to 0.
        return f32(values[stop - 1])
    segment = start
    for knot in range(start + 1, stop - 1):
        segment += knots[knot] <= value
    slope = (values[segment + 1] - values[segment]) / (knots[segment + 1] - knots[segment])
    result = values[segment] + (f64(value) - knots[segment]) * slope
    return f32(max(-MAX_FEATURE_VALUE, min(MAX_FEATURE_VALUE, result)))


@kernel()
def _scale_dense_rows(rows: FloatMatrix, columns: Ints, offsets: Ints, knots: Doubles, values: Doubles) -> None:
    for i in range(len(rows)):
        for j in range(len(columns)):
            rows[i, columns[j]] = _interpolate_value(rows[i, columns[j]], offsets[j], offsets[j + 1], knots, values)


@kernel()
def _scale_sparse_rows(
    indptr: Ints,
    indices: Indices,
    entries: Floats,
    columns: Ints,
    offsets: Ints,
    knots: Doubles,
    values: Doubles,
    images_of_zero: Floats,
    new_indptr: Ints,
    new_indices: Indices,
    new_entries: Floats,
) -> None:
    """Merge each row's entries with `columns`, and write the results that are not 0."""
    count = 0
    for i in range(len(indptr) - 1):
        entry, stop, j = indptr[i], indptr[i + 1], 0
        while entry < stop or j < len(columns):
            if j == len(columns) or (entry < stop and indices[entry] < columns[j]):
                new_indices[count], new_entries[count] = indices[entry], entries[entry]
                entry += 1
            elif entry < stop and indices[entry] == columns[j]:
                new_indices[count] = columns[j]
                new_entries[count] = _interpolate_value(entries[entry], offsets[j], offsets[j + 1], knots, values)
                entry, j = entry + 1, j + 1
            else:
                new_indices[count], new_entries[count] = columns[j], images_of_zero[j]
                j += 1
            count += new_entries[count] != 0
        new_indptr[i + 1] = count


@dataclass(frozen=True)
class ColumnHistograms:
    """The distinct values of each column that is not entirely 0, with the total weight of their rows."""

    columns: Ints
    offsets: Ints  # Of each column's entries in `values` and `weights`.
    values: Doubles  # Ascending within a column.
    weights: Doubles

    @staticmethod
    def from_rows(rows: Matrix, row_weights: Doubles | None, excluded_columns: Ints) -> ColumnHistograms:
        """Return the histograms of `rows`, without `excluded_columns`."""
        sparse = as_sparse(rows)
        sparse = sparse.filter_entries((sparse.values != 0) & ~np.isin(sparse.indices, excluded_columns))
        row_weights = np.ones(len(rows)) if row_weights is None else row_weights
        entry_weights = row_weights[sparse.get_row_indices()]
        columns, positions, counts = np.unique(sparse.indices, return_inverse=True, return_counts=True)
        # One more entry represents all the zeros of a column.
        with_zeros = np.flatnonzero(counts < len(rows))
        zero_weights = (row_weights.sum() - np.bincount(positions, entry_weights, len(columns)))[with_zeros].clip(0)
        distinct_values, ranks = np.unique(np.pad(sparse.values, (0, len(with_zeros))), return_inverse=True)
        keys, groups = np.unique(np.append(positions, with_zeros) << 32 | ranks, return_inverse=True)
        return ColumnHistograms(
            columns.astype(np.int64),
            lengths_to_offsets(np.bincount(keys >> 32, minlength=len(columns))),
            distinct_values[keys & 2**32 - 1].astype(np.float64),
            np.bincount(groups, np.append(entry_weights, zero_weights), len(keys)).astype(np.float64),
        )

    def compute_spreads(self) -> Doubles:
        """Return the range that each column's distinct values would have at their median density: shape (columns,).

        Unlike the standard deviation, this ignores outliers, gaps between clusters, and how often a value is 0.
        """
        if not len(self.columns):
            return np.empty(0)
        positions = self.offsets[:-1, None] + (np.diff(self.offsets) - 1)[:, None] * _QUANTILE_LEVELS
        quantiles = np.interp(positions, np.arange(len(self.values)), self.values)
        return np.median(np.diff(quantiles), axis=1) * (len(_QUANTILE_LEVELS) - 1)

    def have_different_units(self, has_unit_features: bool = False) -> bool:
        """Return whether the largest spread far exceeds the small ones, or 1 if there are text or vector features."""
        spreads, value_counts = self.compute_spreads(), np.diff(self.offsets)
        starts = self.offsets[:-1]
        total_weights, mode_weights = np.add.reduceat(self.weights, starts), np.maximum.reduceat(self.weights, starts)
        varying_fractions = 1 - mode_weights / total_weights
        small_spreads = [1.0 if has_unit_features else np.inf]
        # Indicator columns may far outnumber the numeric ones, so the two groups are compared separately.
        for group in value_counts == 2, value_counts > 2:
            if (weights := varying_fractions[group]).any():
                spread = np.quantile(spreads[group], _SMALL_SPREAD_QUANTILE, method="inverted_cdf", weights=weights)
                # Columns that rarely vary, like an image's corners, are weak evidence of a smaller unit.
                small_spreads.append(spread / min(weights.sum() / _MIN_VARYING_FRACTION, 1))
        min_ratio = max(_MIN_SPREAD_RATIO, _SPREAD_RATIO_PER_COLUMN * np.count_nonzero(value_counts > 2))
        return bool(spreads.max(initial=0) > min_ratio * min(small_spreads))

    def fit_scaling(self, compresses_tails: bool) -> ScaleColumns:
        """Return the step that moves each column's median to 0 and equalises the spreads. Indicators are unchanged."""
        lows, highs = self.values[self.offsets[:-1]], self.values[self.offsets[1:] - 1]
        selected = np.flatnonzero((np.diff(self.offsets) != 2) | (lows != 0) | (highs != 1))
        spans = (slice(self.offsets[j], self.offsets[j + 1]) for j in selected)
        functions = [_fit_column_function(self.values[span], self.weights[span], compresses_tails) for span in spans]
        offsets = lengths_to_offsets(np.array([function.shape[1] for function in functions], np.int64))
        knots, values = np.hstack([np.empty((2, 0)), *functions])
        return ScaleColumns(self.columns[selected], offsets, knots, values)


def _fit_column_function(values: Doubles, weights: Doubles, compresses_tails: bool) -> Array:
    """Return the knots and outputs, shape (2, knots), for a column with these distinct `values` and row `weights`."""
    if len(values) == 1:
        return np.array([[values[0], values[0] + abs(values[0])], [0, 1]])
    fractions = weights / weights.sum()
    quantiles = values[np.searchsorted(fractions.cumsum(), _KNOT_LEVELS).clip(max=len(values) - 1)]
    median = quantiles[len(quantiles) // 2]
    knots = np.unique([values[0], *(quantiles if compresses_tails else [median]), values[-1]])
    outputs = knots - median
    if compresses_tails:
        outputs = np.arcsinh(outputs / (fractions @ np.abs(values - median)))
    scaled = np.interp(values, knots, outputs)
    std = np.sqrt(fractions @ np.square(scaled - fractions @ scaled))
    # Dividing a nearly constant column by its standard deviation would turn its few other rows into outliers.
    typical_deviation = np.sqrt(fractions @ np.square(scaled) / (fractions @ (scaled != 0)))
    # Rounding can give two knots one output, if both are tiny relative to the median.
    outputs, indices = np.unique(outputs / max(_STDS_PER_UNIT * std, typical_deviation), return_index=True)
    return np.array([knots[indices], outputs])
