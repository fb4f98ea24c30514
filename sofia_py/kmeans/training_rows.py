"""Training input: rows in memory, which may be a sample of a larger source."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.steps.base import Step
from sofia_py.io.source import Source, ValueHandle
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_float32
from sofia_py.runtime.jit.array_types import Array, Doubles, Floats, Ints
from sofia_py.runtime.memory import DEFAULT_MEMORY_BYTES
from sofia_py.runtime.threads import map_in_order

TileFunction = Callable[[Tile, Doubles | None], Any]  # Takes a tile and its row weights.

_MIN_TILE_COUNT = 16
# Narrow rows get longer tiles, which outweigh the overhead of a task, if that leaves enough for the threads.
_TILE_ROWS, _MIN_TILE_VALUES, _MAX_TILE_VALUES = 2048, 1 << 17, 1 << 22


@dataclass(frozen=True)
class TrainingRows:
    """The in-memory sample and, optionally, the full input with its preprocessing, which passes then read instead."""

    matrix: ValueHandle
    row_count: int  # Rows in the full input.
    weights: Doubles | None = None  # One per row of `matrix`.
    full_source: Source | None = None
    preprocess: Callable[[Rows], Tile] | None = None
    batch_rows: int | None = None
    memory: int = DEFAULT_MEMORY_BYTES  # Memory limit of the run, in bytes.
    steps: tuple[Step, ...] = ()  # The preprocessing that `matrix` has had.

    @staticmethod
    def from_matrix(matrix: Matrix, weights: Doubles | None = None) -> TrainingRows:
        return TrainingRows(ValueHandle(matrix), len(matrix), weights)

    @property
    def sample_fraction(self) -> float:
        """The fraction of the input rows that are in memory."""
        return self.matrix.apply_function(len) / self.row_count

    @property
    def sample_total_weight(self) -> float:
        return self.matrix.apply_function(len) if self.weights is None else float(self.weights.sum())

    def subsample_rows(self, max_rows: int) -> TrainingRows:
        """Return at most `max_rows` random in-memory rows, without `full_source`."""
        sample_count = self.matrix.apply_function(len)
        if sample_count <= max_rows:
            return TrainingRows(self.matrix, sample_count, self.weights, memory=self.memory)
        eligible = np.arange(sample_count) if self.weights is None else np.flatnonzero(self.weights)
        indices = np.sort(np.random.default_rng(0).permutation(eligible)[:max_rows])
        weights = None if self.weights is None else self.weights[indices]
        return TrainingRows(self.matrix.map_value(itemgetter(indices)), len(indices), weights, memory=self.memory)

    def draw_coreset(self, max_rows: int, rng: np.random.Generator) -> TrainingRows:
        """Return at most `max_rows` in-memory rows, drawn by importance and reweighted, without `full_source`."""
        sample_count = self.matrix.apply_function(len)
        if sample_count <= max_rows:
            return TrainingRows(self.matrix, self.row_count, self.weights, memory=self.memory)
        # Spawn a generator, because one that is sent to a Dask worker does not advance in this process.
        indices, weights = self.matrix.apply_function(partial(_draw_coreset, self.weights, max_rows, rng.spawn(1)[0]))
        weights = weights * (len(indices) / sample_count)  # Callers divide weights by `sample_fraction`.
        return TrainingRows(self.matrix.map_value(itemgetter(indices)), self.row_count, weights, memory=self.memory)

    def sum_over_tiles(self, function: TileFunction, create_zero: Callable[[], Any]) -> Any:
        """Return `create_zero()` plus the sum of `function(tile, weights)` over all rows."""
        if self.full_source and self.preprocess:
            return self.full_source.sum_batches(
                partial(_apply_to_preprocessed, function, self.preprocess), create_zero, self.batch_rows
            )
        return self.matrix.apply_function(partial(_sum_matrix_tiles, function, create_zero, self.weights))

    def compute_objective(self, dictionary: Dictionary) -> float:
        """Return the weighted sum of squared distances from each row to its nearest centre."""
        return self.sum_over_tiles(partial(_compute_tile_objective, dictionary), float)


def compute_weighted_sum(values: Floats, weights: Doubles | None) -> float:
    """Return the float64 sum of `values`, weighted by `weights` if not None."""
    return float(values.sum(dtype=np.float64) if weights is None else weights @ values)


def create_row_sampler(row_count: int, weights: Doubles | None) -> Callable[[np.random.Generator, Any], Array]:
    """Return a function `(rng, shape)` that draws row indices in proportion to `weights`."""
    if weights is None:
        return lambda rng, shape: rng.integers(row_count, size=shape)
    cumulative = weights.cumsum()
    if cumulative[-1] < 2**53 and not (weights % 1).any():  # Integer weights draw exactly as repeated rows would.
        return lambda rng, shape: cumulative.searchsorted(rng.integers(int(cumulative[-1]), size=shape), "right")
    return lambda rng, shape: cumulative.searchsorted((1 - rng.random(shape)) * cumulative[-1])


def _draw_coreset(
    weights: Doubles | None, max_rows: int, rng: np.random.Generator, matrix: Matrix
) -> tuple[Ints, Doubles]:
    from sofia_py.kmeans.coreset import draw_coreset

    if weights is None:
        return draw_coreset(matrix, np.arange(len(matrix)), np.ones(len(matrix)), max_rows, rng)
    return draw_coreset(matrix, np.flatnonzero(weights), weights[weights > 0], max_rows, rng)


def _sum_matrix_tiles(
    function: TileFunction, create_zero: Callable[[], Any], weights: Doubles | None, matrix: Matrix
) -> Any:
    tile_rows = _TILE_ROWS
    if not isinstance(matrix, SparseMatrix):
        width = max(matrix.shape[1], 8)
        tile_rows = max(tile_rows, min(_MIN_TILE_VALUES // width, len(matrix) // _MIN_TILE_COUNT))
        tile_rows = min(tile_rows, 1 + _MAX_TILE_VALUES // width)

    def process_tile(start: int) -> Any:
        span = slice(start, start + tile_rows)
        return function(Tile(as_float32(matrix[span])), None if weights is None else weights[span])

    total = create_zero()
    for result in map_in_order(process_tile, range(0, len(matrix), tile_rows)):
        total += result
    return total


def _apply_to_preprocessed(function: TileFunction, preprocess: Callable[[Rows], Tile], rows: Rows) -> Any:
    return function(preprocess(rows), rows.weights)


def _compute_tile_objective(dictionary: Dictionary, tile: Tile, weights: Doubles | None) -> float:
    return compute_weighted_sum(dictionary.assign_rows(tile)[1], weights)
