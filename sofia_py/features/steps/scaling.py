"""Steps that standardise, whiten or normalise rows, and the column moments that they are fitted to."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sofia_py.features.steps.base import Step, scale_unseen_norms, validate_shape
from sofia_py.io.read_options import MAX_FEATURE_VALUE
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, compute_squared_norms_float64
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, FloatMatrix, Floats, f64
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.threads import map_in_order
from sofia_py.runtime.validation import NON_NEGATIVE, declare_flag, validate_flags

_TILE_VALUES = 1 << 20
_MIN_RELATIVE_VARIANCE = 1e-24  # A smaller one is rounding error: distinct float32 values differ by more.


@dataclass(frozen=True)
class Moments:
    count: float = 0  # The number of rows, or their total weight.
    mean: Doubles | Any = 0.0
    scatter: Array | Any = 0.0  # The centred sum of squares of each column, or the matrix of products.

    @staticmethod
    def from_values(values: Array | SparseMatrix, covariance: bool = False, weights: Doubles | None = None) -> Moments:
        """Return the moments of a vector, or of each column of a matrix. A constant column's variance is exactly 0."""
        count = len(values) if weights is None else weights.sum()
        if not count:
            return Moments()
        if isinstance(values, SparseMatrix) and not covariance:
            return _compute_sparse_moments(values, weights, count)
        rows = as_dense(values).astype(np.float64)
        if weights is None:
            mean = rows.mean(axis=0)
            rows -= mean
        else:
            origin = rows[weights.argmax()].copy()
            rows -= origin  # A constant column becomes exactly 0.
            mean = weights @ rows / count
            rows -= mean
            rows = (rows.T * np.sqrt(weights)).T
            mean = mean + origin
        return Moments(count, mean, rows.T @ rows if covariance else np.einsum("i...,i...->...", rows, rows))

    @property
    def variance(self) -> Array | Any:
        """Each column's variance, or the covariance matrix."""
        return self.scatter / self.count

    def __add__(self, other: Moments) -> Moments:
        """Merge centred sums, which stays accurate however far the rows are from the origin."""
        if not (self.count and other.count):
            return self if self.count else other
        count, shift = self.count + other.count, other.mean - self.mean
        scatter = np.outer(shift, shift) if self.scatter.ndim == 2 else shift * shift
        scatter *= self.count * other.count / count
        scatter += self.scatter
        scatter += other.scatter
        return Moments(count, self.mean + shift * (other.count / count), scatter)


def _compute_sparse_moments(rows: SparseMatrix, weights: Doubles | None, count: float) -> Moments:
    """Process the rows in batches, because the temporary arrays are several times the size of the entries."""
    batch_rows = max(max(_TILE_VALUES, rows.width) * len(rows) // max(len(rows.values), 1), 1)

    def sum_by_column(term: Callable[[SparseMatrix, Doubles], Array]) -> Doubles:
        total = np.zeros(rows.width)
        for start in range(0, len(rows), batch_rows):
            batch = rows[start : start + batch_rows]
            entry_weights = np.ones(len(batch.values)) if weights is None else weights[start:][batch.get_row_indices()]
            total += np.bincount(batch.indices, term(batch, entry_weights), rows.width)
        return total

    mean = sum_by_column(lambda batch, weight: weight * batch.values) / count
    squares = sum_by_column(lambda batch, weight: weight * np.square(batch.values - mean[batch.indices]))
    weighted_row_count = count if weights is None else np.count_nonzero(weights)
    is_full = sum_by_column(lambda _, weight: weight > 0) == weighted_row_count
    zero_weights = np.where(is_full, 0, count - sum_by_column(lambda _, weight: weight)).clip(0)
    scatter = squares + zero_weights * mean**2
    return Moments(count, mean, np.where(scatter > _MIN_RELATIVE_VARIANCE * count * mean**2, scatter, 0))


def compute_column_moments(matrix: Matrix, weights: Doubles | None = None) -> Moments:
    """Return the column moments of an in-memory matrix, computed on the thread pool without copying it whole."""
    batch_rows = len(matrix) if isinstance(matrix, SparseMatrix) else get_dense_tile_rows(matrix.shape[1])

    def compute_batch_moments(start: int) -> Moments:
        batch = slice(start, start + batch_rows)
        return Moments.from_values(matrix[batch], weights=None if weights is None else weights[batch])

    return sum(map_in_order(compute_batch_moments, range(0, len(matrix), batch_rows)), Moments())


def get_dense_tile_rows(width: int) -> int:
    """Return how many rows of `width` columns to densify at a time."""
    return max(1, _TILE_VALUES // max(width, 1))


@dataclass(frozen=True)
class Standardize(Step):
    """Centre each column and scale it to variance 1. A constant column is only centred."""

    mean: Doubles
    scale: Doubles  # 1 / the standard deviation.

    densifies = True

    @staticmethod
    def fit(moments: Moments) -> Standardize:
        """Return the step for columns with these moments."""
        return Standardize(moments.mean, np.where(moments.variance > 0, moments.variance, 1) ** -0.5)

    def get_output_width(self, input_width: int) -> int:
        validate_shape("mean", self.mean, input_width)
        validate_shape("scale", self.scale, input_width)
        return input_width

    def transform(self, tile: Tile) -> Tile:
        out = np.empty(tile.matrix.shape, np.float32)
        _standardize_rows(as_dense(tile.matrix), self.mean, self.scale, out)
        return replace(tile, matrix=out)

    def inverse_transform(self, rows: DoubleMatrix) -> DoubleMatrix:
        """Return standardised `rows` in the original units."""
        return rows / self.scale + self.mean


@kernel(fastmath=True)
def _standardize_rows(rows: FloatMatrix, mean: Doubles, scale: Doubles, out: FloatMatrix) -> None:
    for i in range(len(rows)):
        for j in range(len(mean)):
            out[i, j] = max(-MAX_FEATURE_VALUE, min(MAX_FEATURE_VALUE, (rows[i, j] - mean[j]) * scale[j]))


@dataclass(frozen=True)
class NormalizeRows(Step):
    """Subtract each row's mean and divide by √(variance + ε): brightness and contrast normalisation for patches."""

    epsilon: float = declare_flag(NON_NEGATIVE, 10.0)

    densifies = True

    def get_output_width(self, input_width: int) -> int:
        validate_flags(self)
        return input_width

    def transform(self, tile: Tile) -> Tile:
        out, scales = np.empty(tile.matrix.shape, np.float32), np.empty(len(tile))
        _normalize_rows(as_dense(tile.matrix), self.epsilon, out, scales)
        return Tile(out, scale_unseen_norms(tile, scales), tile.unseen_ids, tile.documents)


@kernel(fastmath=True)
def _normalize_rows(rows: FloatMatrix, epsilon: float, out: FloatMatrix, scales: Doubles) -> None:
    width = rows.shape[1]
    for i in range(len(rows)):
        total = squares = 0.0
        for j in range(width):
            offset = f64(rows[i, j]) - f64(rows[i, 0])  # A constant row then has a variance of exactly 0.
            total += offset
            squares += offset * offset
        mean = total / width
        variance = squares / width - mean * mean + epsilon
        scale = scales[i] = 1 / math.sqrt(variance) if variance > 0 else 0.0
        for j in range(width):
            out[i, j] = (f64(rows[i, j]) - f64(rows[i, 0]) - mean) * scale


@dataclass(frozen=True)
class Whiten(Step):
    """ZCA whitening: centre, then multiply by U (Λ + ε)^-½ Uᵀ, where U Λ Uᵀ is the covariance."""

    mean: Floats
    matrix: FloatMatrix
    epsilon: float = 0.1

    densifies = True

    @staticmethod
    def fit(moments: Moments, epsilon: float = 0.1) -> Whiten:
        """Return the step for columns with these moments, which must include the covariance."""
        variances, axes = np.linalg.eigh(moments.variance)
        matrix = axes / np.sqrt(np.maximum(variances, 0) + epsilon) @ axes.T
        return Whiten(moments.mean.astype(np.float32), matrix.astype(np.float32), epsilon)

    def get_output_width(self, input_width: int) -> int:
        validate_shape("mean", self.mean, input_width)
        validate_shape("matrix", self.matrix, input_width, input_width)
        if not 0 < self.epsilon < math.inf:
            raise ValueError(f"epsilon must be positive and finite, got {self.epsilon}")
        return input_width

    def transform(self, tile: Tile) -> Tile:
        whitened = (as_dense(tile.matrix) - self.mean) @ self.matrix
        return Tile(whitened, scale_unseen_norms(tile, self.epsilon**-0.5), tile.unseen_ids, tile.documents)

    def inverse_transform(self, rows: DoubleMatrix) -> DoubleMatrix:
        """Return whitened `rows` in the original coordinates."""
        return rows @ np.linalg.pinv(self.matrix.astype(np.float64), hermitian=True) + self.mean


@dataclass(frozen=True)
class UnitRows(Step):
    """Scale each row to unit norm, for cosine similarity. Sparse rows stay sparse, and a zero row stays zero."""

    def transform(self, tile: Tile) -> Tile:
        rows = tile.matrix
        squared_norms = compute_squared_norms_float64(rows)
        if tile.unseen_squared_norms is not None:
            squared_norms = squared_norms + tile.unseen_squared_norms
        scales = np.where(squared_norms > 0, squared_norms, 1) ** -0.5
        scaled: Matrix
        if isinstance(rows, SparseMatrix):
            scaled = replace(rows, values=(rows.values * scales[rows.get_row_indices()]).astype(np.float32))
        else:
            scaled = (rows * scales[:, None]).astype(np.float32)
        return Tile(scaled, scale_unseen_norms(tile, scales), tile.unseen_ids)
