"""Dense and sparse float32 matrices, the operations common to both, and float16 conversion.

float16 rows take half the memory and bandwidth. On a CPU without a conversion instruction, integer operations and a
multiplication convert them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from sofia_py.runtime.jit.array_types import (
    Array,
    Doubles,
    FloatMatrix,
    Floats,
    Indices,
    Ints,
    Shorts,
    f32,
    f64,
    i32,
    u64,
)
from sofia_py.runtime.jit.cpu import HAS_FLOAT16_CONVERSION
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import bits_to_float, float_to_bits
from sofia_py.runtime.jit.simd import FLOAT32_LANES, load_float16, store_vector

_EXPONENT_REBIAS = 2.0**112  # The exponents of float32 and float16 are biased by 127 and 15.
_FLOAT16_MAX = 65504.0


@dataclass(frozen=True)
class SparseMatrix:
    """Compressed sparse rows with ascending indices. `indptr` starts at 0."""

    indptr: Ints
    indices: Indices
    values: Floats
    width: int

    def __len__(self) -> int:
        return len(self.indptr) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.width

    @property
    def nbytes(self) -> int:
        return self.indptr.nbytes + self.indices.nbytes + self.values.nbytes

    def __getitem__(self, selection: slice | Ints) -> SparseMatrix:
        """Return a view of a slice of rows, or a copy of the rows at the given indices."""
        indptr, entries = select_ragged(self.indptr, selection)
        return SparseMatrix(indptr, self.indices[entries], self.values[entries], self.width)

    def filter_entries(self, mask: Array) -> SparseMatrix:
        """Return a matrix with only the stored entries where `mask` is true."""
        if mask.all():
            return self
        return SparseMatrix(lengths_to_offsets(mask)[self.indptr], self.indices[mask], self.values[mask], self.width)

    def validate_fields(self) -> None:
        """Raise ValueError unless the arrays form a valid CSR matrix. Kernels do not check them."""
        offsets, entry_count = self.indptr, len(self.values)
        is_monotonic = len(offsets) and offsets[0] == 0 and (np.diff(offsets) >= 0).all()
        if not (is_monotonic and offsets[-1] == entry_count == len(self.indices)):
            raise ValueError(f"indptr must ascend from 0 to {entry_count}, the length of both indices and values")
        descents = np.flatnonzero(self.indices[1:] <= self.indices[:-1]) + 1
        if not np.isin(descents, offsets).all() or (entry_count and self.indices.max() >= self.width):
            raise ValueError(f"indices must be strictly ascending within each row, and less than width {self.width}")

    def get_row_indices(self) -> Ints:
        """Return the row index of each stored entry."""
        return np.repeat(np.arange(len(self)), np.diff(self.indptr))


Matrix = FloatMatrix | SparseMatrix


def get_values(matrix: Matrix) -> Array:
    """Return the stored values of a dense or sparse matrix, without copying."""
    return matrix.values if isinstance(matrix, SparseMatrix) else matrix


def replace_values[AnyMatrix: Matrix](matrix: AnyMatrix, values: Array) -> AnyMatrix:
    """Return a matrix with the structure of `matrix` and the stored `values`."""
    return cast(AnyMatrix, replace(matrix, values=values) if isinstance(matrix, SparseMatrix) else values)


def compute_squared_norms_float64(matrix: Matrix) -> Doubles:
    """Return each row's squared norm, shape (rows,), in float64, which neither overflows nor underflows."""
    if isinstance(matrix, SparseMatrix):
        return np.bincount(matrix.get_row_indices(), np.square(matrix.values, dtype=np.float64), len(matrix))
    return np.einsum("ij,ij->i", matrix, matrix, dtype=np.float64)


def normalise_rows[AnyMatrix: Matrix](matrix: AnyMatrix) -> AnyMatrix:
    """Return the rows scaled to unit norm. A zero row stays zero."""
    values, norms = get_values(matrix), np.sqrt(compute_squared_norms_float64(matrix))
    norms = norms.repeat(np.diff(matrix.indptr)) if isinstance(matrix, SparseMatrix) else norms[:, None]
    scaled = np.empty(values.shape, np.float32)  # Without `out`, the quotients would all be held as float64.
    return replace_values(matrix, np.divide(values, np.where(norms > 0, norms, 1), out=scaled))


def select_ragged(offsets: Ints, selection: slice | Ints) -> tuple[Ints, slice | Ints]:
    """Return the offsets of the selected rows of a ragged array, and the indices of their entries."""
    if isinstance(selection, slice):
        start, stop, _ = selection.indices(len(offsets) - 1)
        return offsets[start : stop + 1] - offsets[start], slice(offsets[start], offsets[stop])
    starts = offsets[selection]
    lengths = offsets[selection + 1] - starts
    new_offsets = lengths_to_offsets(lengths)
    entries = np.repeat(starts - new_offsets[:-1], lengths)
    entries += np.arange(new_offsets[-1])
    return new_offsets, entries


def lengths_to_offsets(lengths: Array) -> Ints:
    """Return 0 followed by the cumulative sum of `lengths`, shape (len(lengths) + 1,)."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def group_by_label(labels: Ints, k: int) -> tuple[Ints, Ints]:
    """Return the indices of `labels` sorted by label, and the k + 1 offsets of the labels' groups among them."""
    offsets, members = lengths_to_offsets(np.bincount(labels, minlength=k)), np.empty_like(labels)
    _fill_groups(labels, offsets.copy(), members)
    return members, offsets


@kernel()
def _fill_groups(labels: Ints, ends: Ints, members: Ints) -> None:
    for i in range(len(labels)):
        members[ends[labels[i]]] = i
        ends[labels[i]] += 1


def concatenate_offsets(parts: Sequence[Ints]) -> Ints:
    """Return the offsets of the concatenation of ragged arrays whose offsets are `parts`."""
    return lengths_to_offsets(np.concatenate([np.diff(part) for part in parts]))


def stack_rows(parts: Sequence[Matrix]) -> Matrix:
    """Return the vertical concatenation of `parts`, which must be all dense or all sparse."""
    if len(parts) == 1:
        return parts[0]
    if not isinstance(parts[0], SparseMatrix):
        return np.concatenate([get_values(part) for part in parts])
    sparse = [as_sparse(part) for part in parts]
    return SparseMatrix(
        concatenate_offsets([part.indptr for part in sparse]),
        np.concatenate([part.indices for part in sparse]),
        np.concatenate([part.values for part in sparse]),
        max(part.width for part in sparse),
    )


def stack_columns(parts: Sequence[SparseMatrix]) -> SparseMatrix:
    """Return the horizontal concatenation of `parts`, which must have equal row counts."""
    if len(parts) == 1:
        return parts[0]
    indptr = np.sum([part.indptr for part in parts], axis=0)
    indices, values = np.empty(indptr[-1], np.uint32), np.empty(indptr[-1], np.float32)
    next_entries, width = indptr[:-1].copy(), 0
    for part in parts:
        lengths = np.diff(part.indptr)
        targets = np.repeat(next_entries - part.indptr[:-1], lengths) + np.arange(len(part.values))
        indices[targets], values[targets] = part.indices + np.uint32(width), part.values
        next_entries, width = next_entries + lengths, width + part.width
    return SparseMatrix(indptr, indices, values, width)


def as_sparse(matrix: Matrix, first_index: int = 0) -> SparseMatrix:
    """Return a sparse `matrix` unchanged. For a dense one, store every value, with indices from `first_index`."""
    if isinstance(matrix, SparseMatrix):
        return matrix
    (row_count, width), matrix = matrix.shape, as_dense(matrix)
    indices = np.tile(np.arange(first_index, first_index + width, dtype=np.uint32), row_count)
    return SparseMatrix(np.arange(row_count + 1) * width, indices, matrix.ravel(), first_index + width)


def as_float32[AnyMatrix: Matrix](matrix: AnyMatrix) -> AnyMatrix:
    """Return `matrix` in float32. Only a k-means sample can be float16; any other matrix is returned unchanged."""
    if get_values(matrix).dtype != np.float16:
        return matrix
    return replace_values(matrix, to_float32(get_values(matrix)))


def as_dense(matrix: Matrix) -> FloatMatrix:
    """Return `matrix` as a dense float32 array of shape (rows, columns)."""
    if not isinstance(matrix, SparseMatrix):
        return as_float32(matrix)
    dense = np.zeros(matrix.shape, np.float32)
    _scatter_entries(matrix.indptr, matrix.indices, matrix.values, dense)
    return dense


def select_dense_columns(matrix: Matrix, columns: Ints) -> FloatMatrix:
    """Return the ascending `columns` of `matrix` as a dense array of shape (rows, len(columns))."""
    if not isinstance(matrix, SparseMatrix):
        return matrix.take(columns, axis=1)
    selected = matrix.filter_entries(np.isin(matrix.indices, columns))
    new_indices = np.searchsorted(columns, selected.indices).astype(np.uint32)
    return as_dense(SparseMatrix(selected.indptr, new_indices, selected.values, len(columns)))


@kernel()
def _scatter_entries(indptr: Ints, indices: Indices, values: Floats, dense: FloatMatrix) -> None:
    for i in range(len(dense)):
        for entry in range(u64(indptr[i]), u64(indptr[i + 1])):
            dense[i, indices[entry]] = values[entry]


def compute_nonzero_fractions(matrix: Matrix) -> Array:
    """Return the fraction of rows in which each column is non-zero, shape (columns,)."""
    if isinstance(matrix, SparseMatrix):
        return np.bincount(matrix.indices[matrix.values != 0], minlength=matrix.width) / len(matrix)
    counts = (np.count_nonzero(matrix[start : start + 256], axis=0) for start in range(0, len(matrix), 256))
    return sum(counts, np.zeros(matrix.shape[1])) / len(matrix)


def compute_squared_norms(matrix: Matrix) -> Floats:
    """Return each row's squared norm in float32, shape (rows,)."""
    if not isinstance(matrix, SparseMatrix):
        return np.einsum("ij,ij->i", matrix, matrix, dtype=np.float32)
    norms = np.empty(len(matrix), np.float32)
    _fill_squared_norms(matrix.indptr, matrix.values, norms)
    return norms


@kernel(fastmath=True)
def _fill_squared_norms(indptr: Ints, values: Floats, norms: Floats) -> None:
    for i in range(len(norms)):
        norms[i] = sum_squares(values[indptr[i] : indptr[i + 1]])


@inline
def sum_squares(values: Floats) -> float:
    """Return the sum of the squares of `values`, in float64."""
    total = 0.0
    for j in range(len(values)):
        total += f64(values[j]) * f64(values[j])
    return total


def multiply_matrix(matrix: Matrix, weights: FloatMatrix) -> FloatMatrix:
    """Return `matrix @ weights`, shape (rows, outputs), for `weights` of shape (width, outputs)."""
    if not isinstance(matrix, SparseMatrix):
        return matrix @ weights
    if matrix.width > len(weights):
        raise ValueError(f"weights must have at least {matrix.width} rows, got {len(weights)}")
    products = np.empty((len(matrix), weights.shape[1]), np.float32)
    _multiply_sparse(matrix.indptr, matrix.indices, matrix.values, weights, products)
    return products


@kernel(fastmath=True)
def _multiply_sparse(indptr: Ints, indices: Indices, values: Floats, weights: FloatMatrix, out: FloatMatrix) -> None:
    for i in range(len(out)):
        start, stop = indptr[i], indptr[i + 1]
        multiply_row(indices[start:stop], values[start:stop], weights, out[i])


@inline
def multiply_row(indices: Indices, values: Floats, weights: FloatMatrix, out: Floats) -> None:
    """Set `out` to the product of a sparse row and `weights`, adding four entries per pass over `out`."""
    for j in range(len(out)):
        out[j] = f32(0)
    unrolled_count = len(indices) & -4
    for e in range(0, unrolled_count, 4):
        a, b = weights[indices[e]], weights[indices[e + 1]]
        c, d = weights[indices[e + 2]], weights[indices[e + 3]]
        p, q, r, s = values[e], values[e + 1], values[e + 2], values[e + 3]
        for j in range(len(out)):
            out[j] += p * a[j] + q * b[j] + r * c[j] + s * d[j]
    for e in range(unrolled_count, len(indices)):
        a, p = weights[indices[e]], values[e]
        for j in range(len(out)):
            out[j] += p * a[j]


def is_float16(matrix: object) -> bool:
    """Return whether `matrix` is a dense float16 array."""
    return isinstance(matrix, np.ndarray) and matrix.dtype == np.float16


def to_float32(halves: Array) -> FloatMatrix:
    """Return a float32 copy of the float16 array `halves`."""
    floats = np.empty(halves.shape, np.float32)
    _convert_to_float32(np.ascontiguousarray(halves).view(np.int16).reshape(-1), floats.reshape(-1))
    return floats


def round_to_float16(floats: FloatMatrix, halves: Array) -> float:
    """Round `floats` into the float16 array `halves`, and return the maximum absolute error."""
    return _convert_to_float16(floats.reshape(-1), halves.view(np.int16).reshape(-1))


@kernel()
def _convert_to_float32(halves: Shorts, floats: Floats) -> None:
    widen_float16(halves, floats)


@inline
def widen_float16(halves: Shorts, floats: Floats) -> None:
    """Write the float16 values whose bits are in `halves` to `floats`."""
    if HAS_FLOAT16_CONVERSION and len(halves) >= FLOAT32_LANES:
        for start in range(0, len(halves), FLOAT32_LANES):
            start = min(start, len(halves) - FLOAT32_LANES)  # The last vector overlaps the one before.
            store_vector(floats, start, load_float16(halves, start))
    else:
        for j in range(len(halves)):
            floats[j] = _decode_float16(halves[j])


@inline
def _decode_float16(half: int) -> float:
    """Return the float32 for the float16 bits `half`. The mask clears the sign extension, except for the top bit."""
    return bits_to_float(i32(half) << i32(13) & i32(-0x70002000)) * f32(_EXPONENT_REBIAS)


@kernel()
def _convert_to_float16(floats: Floats, halves: Shorts) -> float:
    error = i32(0)
    for j in range(len(floats)):
        magnitude = float_to_bits(min(abs(floats[j]), f32(_FLOAT16_MAX)) * f32(1 / _EXPONENT_REBIAS))
        half = i32(magnitude + i32(0x1000)) >> i32(13) | float_to_bits(floats[j]) >> i32(16) & i32(-0x8000)
        halves[j], error = half, max(error, float_to_bits(abs(floats[j] - _decode_float16(half))))
    return bits_to_float(error)
