"""The steps of a learned distance metric: an input warp per column, and a linear transformation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sofia_py.features.steps.base import Step, validate_shape
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import as_dense
from sofia_py.runtime.jit.array_types import DoubleMatrix, Doubles, FloatMatrix, Floats, f32
from sofia_py.runtime.jit.decorators import kernel

_MAX_FINITE = 3e38  # Clipping to this avoids infinity × 0, which is NaN.


@dataclass(frozen=True)
class InputWarp(Step):
    """Apply a piecewise linear function to each column. It is constant beyond the first and last knots."""

    knots: FloatMatrix  # Shape (columns, knots), ascending. A column with fewer knots repeats its last.
    values: FloatMatrix  # The output value at each knot.

    densifies = True

    def get_output_width(self, input_width: int) -> int:
        validate_shape("knots", self.knots, input_width, max(self.knots.shape[1], 1))
        validate_shape("values", self.values, *self.knots.shape)
        return input_width

    def transform(self, tile: Tile) -> Tile:
        rows = as_dense(tile.matrix)
        warped = np.empty_like(rows)
        _interpolate_columns(rows, *self._segments, warped)
        return Tile(warped)

    @cached_property
    def _segments(self) -> tuple[FloatMatrix, FloatMatrix, FloatMatrix]:
        """The knots, their values and the slopes that follow them, each of shape (knots, columns)."""
        spans = np.diff(self.knots.astype(np.float64), append=self.knots[:, -1:])
        rises = np.diff(self.values.astype(np.float64), append=self.values[:, -1:])
        slopes = np.divide(rises, spans, out=np.zeros_like(spans), where=spans > 0).clip(-_MAX_FINITE, _MAX_FINITE)
        knots, values, slopes = (
            np.ascontiguousarray(array.T, np.float32) for array in (self.knots, self.values, slopes)
        )
        return knots, values, slopes


@kernel()
def _interpolate_columns(
    rows: FloatMatrix, knots: FloatMatrix, values: FloatMatrix, slopes: FloatMatrix, out: FloatMatrix
) -> None:
    """Evaluate every segment, which vectorises across columns and is faster than a binary search."""
    for i in range(len(rows)):
        row, warped = rows[i], out[i]
        for j in range(len(row)):
            warped[j] = values[0, j]
        for segment in range(len(knots)):
            knot, value, slope = knots[segment], values[segment], slopes[segment]
            for j in range(len(row)):
                offset = min(row[j] - knot[j], f32(_MAX_FINITE))
                interpolated, previous = value[j] + offset * slope[j], warped[j]
                warped[j] = interpolated if offset >= 0 else previous


@dataclass(frozen=True)
class LearnedMetric(Step):
    """Compute ((x − means) × scales) @ mixing, so that Euclidean distances equal those of the learned metric."""

    means: Floats
    scales: Floats
    mixing: FloatMatrix | None = None

    densifies = True

    def get_output_width(self, input_width: int) -> int:
        validate_shape("means", self.means, input_width)
        validate_shape("scales", self.scales, input_width)
        if self.mixing is not None:
            validate_shape("mixing", self.mixing, input_width, input_width)
        return input_width

    def transform(self, tile: Tile) -> Tile:
        rows = as_dense(tile.matrix)
        transformed = np.empty_like(rows)
        _apply_metric(rows, self.means, self.scales, self._mixing, np.empty(len(self._mixing)), transformed)
        return Tile(transformed)

    @cached_property
    def _mixing(self) -> DoubleMatrix:
        return np.empty((0, 0)) if self.mixing is None else np.ascontiguousarray(self.mixing, np.float64)


@kernel()
def _apply_metric(
    rows: FloatMatrix, means: Floats, scales: Floats, mixing: DoubleMatrix, sums: Doubles, transformed: FloatMatrix
) -> None:
    for i in range(len(rows)):
        for j in range(len(means)):
            transformed[i, j] = (rows[i, j] - means[j]) * scales[j]
        for j in range(len(sums)):
            sums[j] = 0
        for column in range(len(sums)):
            value, coefficients = transformed[i, column], mixing[column]
            for j in range(len(sums)):
                sums[j] += value * coefficients[j]
        for j in range(len(sums)):
            transformed[i, j] = sums[j]
