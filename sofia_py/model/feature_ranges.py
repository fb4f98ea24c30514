"""The range of each column in training, and the rows that lie outside it."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sofia_py.features.steps.base import validate_indices, validate_shape
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.matrix import Matrix, SparseMatrix
from sofia_py.rows.schema import UNSEEN_LEVEL
from sofia_py.runtime.jit.array_types import Floats, Ints
from sofia_py.runtime.progress import log

_MAX_FEATURES = 1 << 16  # Higher indices are words or hashes, whose ranges are uninformative and would take memory.
_MARGIN_FRACTION = 0.05  # The tolerance as a fraction of the range. It is added again for each doubling of the columns.
_FLOAT32_MAX = np.finfo(np.float32).max
_REASON_DESCRIPTIONS = {
    "outside": "are far outside the training range",
    "new": "have a category unseen in training",
}


@dataclass(frozen=True)
class FeatureRanges:
    """Entry i is for feature index i while ranges are accumulated, and for column i once they are in a model."""

    low: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    high: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    # New rows are expected to exceed the ranges of these columns.
    time_columns: Ints = field(default_factory=lambda: np.empty(0, np.int64), metadata={"key": "moving"})

    @staticmethod
    def from_rows(rows: Rows) -> FeatureRanges:
        """Return the minimum and maximum of each feature index in `rows`, ignoring missing values."""
        matrix = rows.features
        if not isinstance(matrix, SparseMatrix):
            low, high = np.fmin.reduce(matrix, initial=_FLOAT32_MAX), np.fmax.reduce(matrix, initial=-_FLOAT32_MAX)
            return FeatureRanges(np.pad(low, (1, 0))[:_MAX_FEATURES], np.pad(high, (1, 0))[:_MAX_FEATURES])
        tracked = matrix if matrix.width <= _MAX_FEATURES else matrix.filter_entries(matrix.indices < _MAX_FEATURES)
        has_zeros = np.bincount(tracked.indices, minlength=1) < len(matrix)
        low = np.where(has_zeros, np.float32(0), _FLOAT32_MAX)
        high = -low
        np.minimum.at(low, tracked.indices, tracked.values)
        np.maximum.at(high, tracked.indices, tracked.values)
        return FeatureRanges(low, high)

    def __add__(self, other: FeatureRanges) -> FeatureRanges:
        if not len(self.low) or not len(other.low):
            return self if len(self.low) else other
        width = max(len(self.low), len(other.low))
        lows = [np.pad(low, (0, width - len(low))) for low in (self.low, other.low)]
        highs = [np.pad(high, (0, width - len(high))) for high in (self.high, other.high)]
        return FeatureRanges(np.minimum(*lows), np.maximum(*highs))

    def select_columns(self, columns: ModelColumns) -> FeatureRanges:
        """Return the ranges of a model's columns. Categorical columns are unbounded."""
        has_range = (columns.ids < len(self.low)) & (columns.level_counts == 0)
        low, high = self.low.take(columns.ids, mode="clip"), self.high.take(columns.ids, mode="clip")
        return FeatureRanges(np.where(has_range, low, -_FLOAT32_MAX), np.where(has_range, high, _FLOAT32_MAX))

    def validate_shapes(self, width: int) -> None:
        """Raise ValueError unless the arrays match `width` columns."""
        validate_shape("low", self.low, width)
        validate_shape("high", self.high, width)
        validate_indices("time_columns", self.time_columns, width)

    @cached_property
    def _limits(self) -> tuple[Floats, Floats]:
        """The ranges plus a margin, which grows with the column count because a normal row more often exceeds one."""
        low, high = self.low.astype(np.float64), self.high.astype(np.float64)
        margins = _MARGIN_FRACTION * np.log2(2 * max(len(low), 1)) * np.maximum(high - low, 0)
        margins[self.time_columns] = np.inf
        lower = (low - margins).clip(-_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32)
        upper = (high + margins).clip(-_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32)
        return lower, upper

    def count_out_of_range(self, columns: ModelColumns, matrix: Matrix) -> Counter[str]:
        """Return row counts: all "rows", those "outside" a range or with a "new" category, and per column ("new 3")."""
        low, high = self._limits
        if isinstance(matrix, SparseMatrix):
            is_outside = (matrix.values < low[matrix.indices]) | (matrix.values > high[matrix.indices])
            entries = {"outside": (matrix.get_row_indices()[is_outside], matrix.indices[is_outside])}
        else:
            entries = {
                "outside": np.nonzero((matrix < low) | (matrix > high)),
                "new": np.nonzero((matrix == UNSEEN_LEVEL) & (columns.level_counts > 0)),
            }
        counts = Counter(rows=len(matrix))
        for reason, (rows, column_indices) in entries.items():
            counts[reason] = len(np.unique(rows))
            for column, count in zip(*np.unique(column_indices, return_counts=True)):
                counts[f"{reason} {column}"] = int(count)
        return counts


def log_out_of_range(counts: Counter[str], columns: ModelColumns) -> None:
    """Log the counts from `count_out_of_range`, naming the three most affected columns."""
    for reason, description in _REASON_DESCRIPTIONS.items():
        column_indices = [int(key.split()[1]) for key, _ in counts.most_common() if key.startswith(f"{reason} ")]
        if column_indices:
            names = ", ".join(columns.get_printable_name(j) for j in column_indices[:3])
            ending = f" and {len(column_indices) - 3} more" if len(column_indices) > 3 else ""
            log.info("%d of %d rows %s, in %s%s", counts[reason], counts["rows"], description, names, ending)
