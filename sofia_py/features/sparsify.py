"""Sparsifying codes: thresholding, top-k selection, splitting by sign, and normalising the result."""

import math
from dataclasses import replace

import numpy as np

from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense
from sofia_py.runtime.jit.array_types import Array, FloatMatrix, Floats, Indices, Ints, f32, f64, i32, u64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import MASK_LANES, bits_to_float, count_trailing_zeros, float_to_bits
from sofia_py.runtime.jit.linalg import find_top_k_threshold, mask_abs_at_least

_MIN_POSITIVE = float(np.finfo(np.float32).smallest_subnormal)
_MAX_FLOAT_BITS = np.finfo(np.float32).max.view(np.int32)


def sparsify_codes(
    codes: Matrix, threshold: float = 0.0, top_k: int | None = None, split: bool = False
) -> SparseMatrix:
    """Return each row's `top_k` largest non-zero codes with magnitude at least `threshold`. Ties go to the lower index.

    With `split`, a negative code j becomes the positive feature width + j, so the result is twice as wide.
    """
    row_count, width = codes.shape
    max_nonzeros = min(top_k or width, width)
    if isinstance(codes, SparseMatrix) and not (threshold or top_k):
        nonzero_codes = codes.filter_entries(codes.values != 0)
        return _split_by_sign(nonzero_codes) if split else nonzero_codes
    indptr = np.zeros(row_count + 1, np.int64)
    capacity = (row_count + 1) * max_nonzeros + 1
    indices, values = np.empty(capacity, np.uint32), np.empty(capacity, np.float32)
    _sparsify_rows(
        as_dense(codes), min(max(threshold, _MIN_POSITIVE), 3e38), max_nonzeros, split, indptr, indices, values
    )
    return SparseMatrix(indptr, indices[: indptr[-1]], values[: indptr[-1]], 2 * width if split else width)


def shrink_codes(codes: Matrix, threshold: float = 0.0, top_k: int | None = None, split: bool = False) -> SparseMatrix:
    """Return `sparsify_codes` with each magnitude reduced by `threshold`, or by the largest that `top_k` drops.

    A code then reaches 0 as it leaves the top k, so the features are continuous functions of the row.
    """
    max_nonzeros = top_k or codes.shape[1]
    retained = sparsify_codes(as_dense(codes), threshold, max_nonzeros + 1, split)
    entry_count = _shrink_rows(retained.indptr, retained.indices, retained.values, min(threshold, 3e38), max_nonzeros)
    return SparseMatrix(retained.indptr, retained.indices[:entry_count], retained.values[:entry_count], retained.width)


def keep_smallest_distances(distances: Matrix, threshold: float, top_k: int) -> SparseMatrix:
    """Return each row's `top_k` smallest distances, without 0 or any below `threshold`. Ties go to the lower index."""

    def reverse_order(values: Array) -> Array:
        """Reverse the order of non-negative floats, which sort like their bits. The function is its own inverse."""
        return (_MAX_FLOAT_BITS - np.abs(values).view(np.int32)).view(np.float32)

    retained = sparsify_codes(reverse_order(as_dense(distances)), top_k=top_k)
    values = reverse_order(retained.values)
    return replace(retained, values=values).filter_entries(values >= min(max(threshold, _MIN_POSITIVE), 3e38))


def split_dense_codes(codes: FloatMatrix) -> FloatMatrix:
    """Return the positive parts of `codes`, then the magnitudes of the negative parts: shape (rows, 2 × width)."""
    features = np.empty((len(codes), 2 * codes.shape[1]), np.float32)
    _split_dense_rows(np.ascontiguousarray(codes), features)
    return features


@kernel()
def _split_dense_rows(codes: FloatMatrix, features: FloatMatrix) -> None:
    for i in range(len(codes)):
        row, positive, negative = codes[i], features[i], features[i][codes.shape[1] :]
        for j in range(len(row)):
            positive[j] = f32(0) if row[j] <= 0 else row[j]
            negative[j] = f32(0) if row[j] >= 0 else -row[j]


def normalize_features(features: SparseMatrix) -> SparseMatrix:
    """Return the features with each non-zero row scaled to unit norm."""
    values = np.empty_like(features.values)
    _normalize_rows(features.indptr, features.values, values)
    return replace(features, values=values)


@kernel(fastmath=True)
def _normalize_rows(indptr: Ints, values: Floats, out: Floats) -> None:
    for i in range(len(indptr) - 1):
        row, scaled, total = values[indptr[i] : indptr[i + 1]], out[indptr[i] :], 0.0
        for j in range(len(row)):
            total += f64(row[j]) * f64(row[j])  # The squares of a distant row's RBF values underflow float32.
        scale = 1 / math.sqrt(max(total, 1e-300))
        for j in range(len(row)):
            scaled[j] = row[j] * scale


@kernel()
def _shrink_rows(indptr: Ints, indices: Indices, values: Floats, threshold: float, max_nonzeros: int) -> int:
    """Shrink rows of up to `max_nonzeros` + 1 entries in place. Return the number of remaining entries."""
    entry_count, start = u64(0), 0
    for i in range(1, len(indptr)):
        stop, cutoff = indptr[i], f32(threshold)
        if stop - start > max_nonzeros:
            min_bits = i32(2**31 - 1)
            for entry in range(u64(start), u64(stop)):
                min_bits = min(min_bits, i32(float_to_bits(values[entry]) & i32(2**31 - 1)))
            cutoff = bits_to_float(min_bits)
        for entry in range(u64(start), u64(stop)):
            value = values[entry] - max(-cutoff, min(cutoff, values[entry]))
            indices[entry_count], values[entry_count] = indices[entry], value
            entry_count += u64(value != 0)
        indptr[i], start = entry_count, stop
    return indptr[-1]


def _split_by_sign(codes: SparseMatrix) -> SparseMatrix:
    entry_count = len(codes.values)
    indices, values = np.empty(2 * entry_count + 1, np.uint32), np.empty(2 * entry_count + 1, np.float32)
    _split_rows(codes.indptr, codes.indices, codes.values, codes.width, indices, values)
    return SparseMatrix(codes.indptr, indices[:entry_count], values[:entry_count], 2 * codes.width)


@kernel()
def _split_rows(indptr: Ints, atoms: Indices, codes: Floats, width: int, indices: Indices, values: Floats) -> None:
    for i in range(len(indptr) - 1):
        for entry in range(u64(indptr[i]), u64(indptr[i + 1])):
            indices[entry], values[entry] = atoms[entry], codes[entry]
        _split_row(indices, values, indptr[i], indptr[i + 1], width)


@kernel()
def _sparsify_rows(
    codes: FloatMatrix, threshold: float, max_nonzeros: int, split: bool, indptr: Ints, indices: Indices, values: Floats
) -> None:
    entry_count = u64(0)
    for i in range(len(codes)):
        row, cutoff, tie_count = codes[i], f32(threshold), 0
        if max_nonzeros < len(row):
            cutoff, selected_count = find_top_k_threshold(row, max_nonzeros, cutoff)
            tie_count = max_nonzeros - selected_count if cutoff > f32(threshold) else 0
        for start in range(0, len(row), MASK_LANES):
            mask = mask_abs_at_least(row, start, cutoff)
            if tie_count:
                tie_mask = mask_abs_at_least(row, start, bits_to_float(float_to_bits(cutoff) - 1)) & ~mask
                while tie_count and tie_mask:
                    mask |= tie_mask & (u64(0) - tie_mask)  # The lowest set bit.
                    tie_mask &= tie_mask - u64(1)
                    tie_count -= 1
            while mask:
                j = u64(start + count_trailing_zeros(mask))
                indices[entry_count], values[entry_count] = j, row[j]
                mask &= mask - u64(1)
                entry_count += u64(1)
        indptr[i + 1] = entry_count
        if split:
            _split_row(indices, values, indptr[i], indptr[i + 1], len(row))


@inline
def _split_row(indices: Indices, values: Floats, start: int, stop: int, width: int) -> None:
    """Move a row's negative entries after its positive ones, using the free space after the row."""
    front, back = u64(start), u64(stop)
    for entry in range(u64(start), u64(stop)):
        index, value = indices[entry], values[entry]
        indices[front], values[front] = index, value
        indices[back], values[back] = index + width, -value
        front, back = front + u64(value > 0), back + u64(not value > 0)
    for entry in range(u64(stop), back):
        indices[front], values[front] = indices[entry], values[entry]
        front += u64(1)
