"""Orthogonal matching pursuit: repeatedly add the atom most correlated with the residual, and refit the weights.

This is Batch-OMP (Rubinstein, Zibulevsky and Elad, 2008), which never forms the residual. It is limited by reading the
Gram matrix, so atoms are first shortlisted in int16. The rounding error is bounded, so the best atom is always listed.
"""

import math

import numpy as np

from sofia_py.features.active_set import append_sorted_code, copy_values, estimate_noise_floor, find_candidates
from sofia_py.features.dictionary import INT16_SCALE, Dictionary
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import SparseMatrix, compute_squared_norms
from sofia_py.runtime.jit.array_types import (
    DoubleMatrix,
    FloatMatrix,
    Floats,
    Indices,
    IntMatrix,
    Ints,
    ShortMatrix,
    Shorts,
    f32,
    f64,
    i16,
    i32,
    u64,
)
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import count_trailing_zeros
from sofia_py.runtime.jit.simd import (
    FLOAT32_LANES,
    INT16_LANES,
    allocate_padded_zeros,
    broadcast_scalar,
    compute_abs_differences,
    load_vector,
    mask_lanes_above,
    select_maxima,
    store_vector,
    subtract_high_product,
)

_QUANTIZED_NORM = 16000  # A row's norm after scaling. No correlation exceeds it, and twice it fits an int16.
_MAX_CANDIDATES = 16  # Evaluating more candidates individually costs as much as evaluating every atom.
_MIN_REMAINDER = 1e-6  # A smaller squared distance from the active span is float32 rounding error.


def compute_omp_codes(dictionary: Dictionary, tile: Tile, nonzeros: int) -> SparseMatrix:
    """Return the OMP codes of the tile's rows, with at most `nonzeros` entries each: shape (rows, k)."""
    k, max_active = len(dictionary), min(nonzeros, *dictionary.vectors.shape)
    indptr = np.zeros(len(tile) + 1, np.int64)
    indices, values = np.empty(len(tile) * max_active, np.uint32), np.empty(len(tile) * max_active, np.float32)
    _solve_omp(
        dictionary.compute_products(tile),
        dictionary.gram if max_active > 1 else allocate_padded_zeros((0, k)),
        dictionary.int16_gram if max_active > 1 else allocate_padded_zeros((0, k), np.int16),
        compute_squared_norms(tile.matrix),
        indptr,
        indices,
        values,
        np.zeros((max_active, max_active + 2)),
        allocate_padded_zeros((3, k)),
        allocate_padded_zeros((3, k), np.int16),
        np.zeros((2, max(max_active, FLOAT32_LANES)), np.int64),
    )
    return SparseMatrix(indptr, indices[: indptr[-1]], values[: indptr[-1]], k)


@kernel()
def _solve_omp(
    products: FloatMatrix,
    gram: FloatMatrix,
    int16_gram: ShortMatrix,
    squared_norms: Floats,
    indptr: Ints,
    indices: Indices,
    values: Floats,
    factor: DoubleMatrix,
    floats: FloatMatrix,
    shorts: ShortMatrix,
    integers: IntMatrix,
) -> None:
    row_products, weights, magnitudes = floats[0], floats[1], floats[2]
    atoms, candidates = integers[0], integers[1]
    for row in range(len(products)):
        copy_values(products[row], row_products)
        n, row_norm = 0, math.sqrt(squared_norms[row])
        scale = _quantize_products(row_products, row_norm, shorts[0])
        while n < len(factor):
            count = 0
            if scale:
                count = _shortlist_atoms(int16_gram, atoms[:n], weights, scale, shorts, candidates[:_MAX_CANDIDATES])
            if count:
                _compute_correlations(row_products, gram, atoms[:n], weights, candidates[:count], magnitudes)
            else:
                scale = 0.0  # The residual only shrinks, so the int16 shortlist would fail again.
                find_candidates(row_products, gram, atoms[:n], weights, magnitudes, candidates)
            best = 0
            for i in range(1, count or FLOAT32_LANES):
                wins_tie = magnitudes[i] == magnitudes[best] and candidates[i] < candidates[best]
                if magnitudes[i] > magnitudes[best] or wins_tie:
                    best = i
            if not magnitudes[best] > estimate_noise_floor(row_norm, weights[:n]):
                break
            atoms[n] = candidates[best]
            if not _extend_cholesky(factor, gram, atoms, n, row_products[atoms[n]]):
                break  # The best atom adds nothing to the span, so no other can.
            n += 1
            _refit_weights(factor, n, weights)
        indptr[row + 1] = append_sorted_code(atoms[:n], weights, indices, values, indptr[row])


@inline
def _compute_correlations(
    products: Floats, gram: FloatMatrix, atoms: Ints, weights: Floats, candidates: Ints, magnitudes: Floats
) -> None:
    """Write the magnitude of each candidate's correlation with the residual into `magnitudes`."""
    for j in range(len(candidates)):
        total = f64(products[candidates[j]])
        for i in range(len(atoms)):
            total -= f64(weights[i]) * gram[atoms[i], candidates[j]]
        magnitudes[j] = abs(total)


@inline
def _extend_cholesky(factor: DoubleMatrix, gram: FloatMatrix, atoms: Ints, n: int, product: float) -> bool:
    """Add a row for `atoms[n]` to the Cholesky factor L of the active Gram matrix. Return False if it is dependent.

    The diagonal stores reciprocals, and the last column stores L⁻¹ times the row's products with the active atoms.
    """
    new_row, remainder, projection = factor[n], 1.0, f64(product)
    for i in range(n):
        total = f64(gram[atoms[i], atoms[n]])
        for j in range(i):
            total -= factor[i, j] * new_row[j]
        new_row[i] = total * factor[i, i]
        remainder -= new_row[i] * new_row[i]
        projection -= new_row[i] * factor[i, -1]
    if remainder < _MIN_REMAINDER:
        return False
    new_row[n] = 1 / math.sqrt(remainder)
    new_row[-1] = projection * new_row[n]
    return True


@inline
def _refit_weights(factor: DoubleMatrix, n: int, weights: Floats) -> None:
    """Solve least squares by back substitution. The float64 weights are stored in the second-to-last column."""
    for i in range(n - 1, -1, -1):
        total = factor[i, -1]
        for j in range(i + 1, n):
            total -= factor[j, i] * factor[j, -2]
        weights[i] = factor[i, -2] = total * factor[i, i]


@inline
def _quantize_products(products: Floats, row_norm: float, quantized: Shorts) -> float:
    """Scale a row's products with the atoms to integers. Return the scale, or 0 for a zero row."""
    scale = f32(_QUANTIZED_NORM / row_norm if row_norm > 1e-15 else 0)  # Below 1e-15, its square underflows.
    for j in range(len(products)):
        quantized[j] = i32(scale * products[j])
    return scale


@inline
def _shortlist_atoms(
    gram: ShortMatrix, atoms: Ints, weights: Floats, scale: float, shorts: ShortMatrix, candidates: Ints
) -> int:
    """Write the atoms that may be best into `candidates`, ascending. Return their count, or 0 if they do not fit.

    The first row of `shorts` has the quantized products, and the other two are scratch space.
    """
    products, factors, magnitudes = shorts[0], shorts[1], shorts[2]
    for i in range(len(atoms)):
        if not abs(scale * weights[i]) <= _QUANTIZED_NORM:
            return 0
        factors[i] = round(2**16 / INT16_SCALE * scale * weights[i])
    maxima = broadcast_scalar(i16(0))
    for start in range(0, len(products), INT16_LANES):
        total = load_vector(products, start)
        for i in range(len(atoms)):
            gram_values = load_vector(gram[u64(atoms[i])], start)
            total = subtract_high_product(total, gram_values, factors[i])  # Partial sums may wrap around.
        total = compute_abs_differences(total, i16(len(atoms) // 2))  # Each term was rounded down.
        maxima = select_maxima(maxima, total)
        store_vector(magnitudes, start, total)
    store_vector(factors, 0, maxima)
    maximum = i16(0)
    for lane in range(INT16_LANES):
        maximum = max(maximum, factors[lane])
    # A magnitude's error is below 1 from its product, 0.5 from the centring, and per term 0.5 from its own
    # rounding and 0.25 from each factor's. The maximum may have the same error in the other direction.
    threshold, count = maximum - 5 - 2 * len(atoms), 0
    if threshold < len(atoms):  # The padding zeros would pass as atoms.
        return 0
    for start in range(0, len(magnitudes), INT16_LANES):
        mask = mask_lanes_above(load_vector(magnitudes, start), threshold)
        while mask:
            if count == len(candidates):
                return 0
            candidates[count] = start + count_trailing_zeros(mask)
            mask, count = mask & (mask - u64(1)), count + 1
    return count
