"""A trend feature: a piecewise linear function of a row's time, with one function per series of a panel."""

from dataclasses import dataclass, field

import numpy as np

from sofia_py.features.steps.base import Step, validate_indices, validate_shape
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import as_dense
from sofia_py.runtime.jit.array_types import Array, Doubles, FloatMatrix, Ints


@dataclass(frozen=True)
class Trend(Step):
    """The knots extend past the training rows until the damped forecast converges. Beyond them it is constant."""

    time_column: int = field(metadata={"key": "column"})
    knots: Doubles
    category_columns: Ints = field(metadata={"key": "categories"})  # Their levels together identify a series.
    strides: Ints  # These combine the levels into a key; see `compute_series_keys`.
    keys: Ints  # The keys of the known series, ascending.
    values: FloatMatrix  # Shape (series + 1, knots). The last row is for unknown series.

    def get_output_width(self, input_width: int) -> int:
        validate_indices("trend columns", np.append(self.category_columns, self.time_column), input_width)
        validate_shape("strides", self.strides, len(self.category_columns))
        validate_shape("values", self.values, len(self.keys) + 1, len(self.knots))
        if len(self.knots) < 2 or not (np.diff(self.knots) > 0).all():
            raise ValueError(f"knots must be two or more strictly increasing values, got {self.knots.tolist()}")
        return 1

    def transform(self, tile: Tile) -> Tile:
        rows = as_dense(tile.matrix)
        series = find_series_indices(compute_series_keys(rows[:, self.category_columns], self.strides), self.keys)
        left, fraction = locate_segments(rows[:, self.time_column], self.knots)
        values = (1 - fraction) * self.values[series, left] + fraction * self.values[series, left + 1]
        return Tile(values.astype(np.float32)[:, None])


def locate_segments(values: Array, knots: Doubles) -> tuple[Ints, Doubles]:
    """Return the index of the knot before each value, and the fraction towards the next. NaN maps to the middle."""
    positions = np.nan_to_num(np.interp(values, knots, np.arange(len(knots))), nan=(len(knots) - 1) / 2)
    left = np.minimum(positions.astype(np.int64), len(knots) - 2)
    return left, positions - left


def compute_series_keys(levels: FloatMatrix, strides: Ints) -> Ints:
    """Return one key per row of `levels`. A missing level is digit 0, an unseen one 1, and known ones start at 2."""
    return (np.nan_to_num(levels, nan=-2).clip(-2, 2**24).astype(np.int64) + 2) @ strides


def find_series_indices(row_keys: Ints, keys: Ints) -> Ints:
    """Return the index of each row's key in the sorted `keys`, or `len(keys)` if it is absent."""
    indices = np.searchsorted(keys, row_keys)
    return np.where(np.append(keys, -1)[indices] == row_keys, indices, len(keys))
