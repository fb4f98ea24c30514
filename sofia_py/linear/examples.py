"""Training examples for a solver, in memory or streamed, and the pass that sums a function over their batches."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from sofia_py.features.steps.scaling import get_dense_tile_rows
from sofia_py.io.source import Source
from sofia_py.linear.task import PredictionTask
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.matrix import Matrix, SparseMatrix, stack_rows
from sofia_py.runtime.jit.array_types import Doubles
from sofia_py.runtime.threads import map_in_order

BatchFunction = Callable[[Matrix, Doubles, Doubles], Any]
FeatureMapper = Callable[[Matrix], Matrix]

MAPPED_BATCH_ROWS = 1024  # The size of a batch whose features are computed as they are needed.
_BATCH_VALUES = 1 << 21
_BATCH_SCORES = 1 << 17  # A loss makes a dozen copies of a batch's scores.


class Examples(Protocol):
    @property
    def total_weight(self) -> float:
        """The total weight of the rows."""

    def sum_batches(self, function: BatchFunction, make_total: Callable[[], Any], output_count: int) -> Any:
        """Return `make_total()` plus each batch's `function(features, labels, weights)`, or None if its weight is 0."""


@dataclass(frozen=True)
class InMemoryExamples:
    """Examples whose features are `mapper(matrix)`, computed per batch, or `matrix` itself."""

    matrix: Matrix
    labels: Doubles
    weights: Doubles
    mapper: FeatureMapper | None = None

    @property
    def total_weight(self) -> float:
        return float(self.weights.sum())

    def sum_batches(self, function: BatchFunction, make_total: Callable[[], Any], output_count: int) -> Any:
        total = make_total()
        if self.mapper is None:
            batches: list[Any] = split_into_slices(self.matrix, get_max_batch_rows(output_count))
        else:
            row_indices = np.flatnonzero(self.weights)
            batch_rows = _get_mapped_batch_rows(self.matrix, min(MAPPED_BATCH_ROWS, get_max_batch_rows(output_count)))
            batches = [row_indices[start : start + batch_rows] for start in range(0, len(row_indices), batch_rows)]
        for result in map_in_order(partial(self._apply_to_batch, function), batches):
            total += result
        return total

    def _apply_to_batch(self, function: BatchFunction, batch: Any) -> Any:
        return function(self.compute_features(batch), self.labels[batch], self.weights[batch])

    def compute_features(self, batch: Any) -> Matrix:
        """Return the features of the rows that `batch`, a slice or an index array, selects."""
        return self.mapper(self.matrix[batch]) if self.mapper else self.matrix[batch]


@dataclass(frozen=True)
class StreamedExamples:
    """Examples that are read from `source` on every pass."""

    source: Source
    total_weight: float
    columns: ModelColumns
    get_weights: Callable[[Rows], Doubles]
    mapper: FeatureMapper | None = None
    task: PredictionTask = field(default_factory=PredictionTask)  # Converts the labels to rates.

    def sum_batches(self, function: BatchFunction, make_total: Callable[[], Any], output_count: int) -> Any:
        batch_function = partial(_apply_to_rows, function, self.columns, self.get_weights, self.mapper, self.task)
        max_rows = get_max_batch_rows(output_count)
        if self.mapper:  # Each step of a map copies the batch.
            max_rows = min(max_rows, MAPPED_BATCH_ROWS, max(get_dense_tile_rows(len(self.columns)), 256))
        return self.source.sum_batches(batch_function, make_total, max_rows)


def _apply_to_rows(
    function: BatchFunction,
    columns: ModelColumns,
    get_weights: Callable[[Rows], Doubles],
    mapper: FeatureMapper | None,
    task: PredictionTask,
    rows: Rows,
) -> Any:
    weighted_rows = rows.drop_zero_weights()
    if not len(weighted_rows):
        return None
    matrix = columns.build_tile(weighted_rows).matrix
    labels, factors = task.compute_rates(matrix, weighted_rows.labels)
    return function(mapper(matrix) if mapper else matrix, labels, get_weights(weighted_rows) * factors)


def get_max_batch_rows(output_count: int) -> int:
    """Return the maximum row count of a batch with `output_count` scores per row."""
    return min(_BATCH_SCORES // output_count, 1 << 14)


def split_into_slices(matrix: Matrix, max_rows: int) -> list[slice]:
    """Return slices of at most `max_rows` consecutive rows, each large enough to amortise a thread's overhead."""
    value_count = len(matrix.values) if isinstance(matrix, SparseMatrix) else matrix.size
    batch_rows = min(max(256, _BATCH_VALUES * len(matrix) // max(value_count, 1)), max_rows)
    return [slice(start, start + batch_rows) for start in range(0, len(matrix), batch_rows)]


def map_in_batches(matrix: Matrix, mapper: Callable[[Any], Matrix]) -> Matrix:
    """Return `mapper(matrix)`, computed in batches on the thread pool."""
    # Small batches contend for the GIL. But a 1-D array holds row indices, and those rows may be wide.
    batch_rows = _get_mapped_batch_rows(matrix, MAPPED_BATCH_ROWS if len(matrix.shape) > 1 else MAPPED_BATCH_ROWS // 4)
    starts = range(0, len(matrix), batch_rows)
    return stack_rows(list(map_in_order(lambda start: mapper(matrix[start : start + batch_rows]), starts)))


def _get_mapped_batch_rows(matrix: Matrix, max_rows: int) -> int:
    """Return the row count of a mapped batch. Each step copies the batch, so wide rows get a smaller count."""
    return min(max_rows, 1 + 4 * _BATCH_VALUES * len(matrix) // max(matrix.nbytes, 1))
