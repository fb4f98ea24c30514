"""Kernel helpers shared by OMP and the lasso. An active set is the atoms that a code uses, with their weights."""

from sofia_py.runtime.jit.array_types import Doubles, FloatMatrix, Floats, Indices, Ints, f32, f64, i64, u64
from sofia_py.runtime.jit.decorators import inline
from sofia_py.runtime.jit.simd import (
    FLOAT32_LANES,
    add_scaled,
    broadcast_scalar,
    load_vector,
    store_vector,
    update_abs_maxima,
)

_RELATIVE_ROUNDING_ERROR = 1e-6  # Of a correlation summed in float32, relative to the size of its terms.


@inline
def find_candidates(
    products: Floats, gram: FloatMatrix, atoms: Ints, weights: Floats, magnitudes: Floats, candidates: Ints
) -> float:
    """Store the atom most correlated with the residual in each SIMD lane, and the magnitude of its correlation.

    The correlations are `products - weights @ gram[atoms]`. Return the maximum magnitude.
    """
    maxima = offsets = broadcast_scalar(f32(0))
    for start in range(0, len(products), 2 * FLOAT32_LANES):
        # Two SIMD vectors share the cost of each row lookup.
        second_start = min(start + FLOAT32_LANES, len(products) - FLOAT32_LANES)
        first, second = load_vector(products, start), load_vector(products, second_start)
        for i in range(len(atoms)):
            row, weight = gram[u64(atoms[i])], -weights[i]
            first = add_scaled(first, load_vector(row, start), weight)
            second = add_scaled(second, load_vector(row, second_start), weight)
        maxima, offsets = update_abs_maxima(maxima, offsets, first, start)
        maxima, offsets = update_abs_maxima(maxima, offsets, second, second_start)
    store_vector(magnitudes, 0, offsets)
    for lane in range(FLOAT32_LANES):
        candidates[lane] = i64(magnitudes[lane]) + lane
    store_vector(magnitudes, 0, maxima)
    max_magnitude = f32(0)
    for lane in range(FLOAT32_LANES):
        max_magnitude = max(max_magnitude, magnitudes[lane])
    return max_magnitude


@inline
def estimate_noise_floor(row_norm: float, weights: Floats) -> float:
    """Return the rounding error of a correlation, for a row of norm `row_norm` and a code with these weights."""
    total = f64(row_norm)
    for i in range(len(weights)):
        total += abs(weights[i])
    return _RELATIVE_ROUNDING_ERROR * total


@inline
def copy_values(source: Floats | Doubles, target: Floats) -> None:
    """Copy `source` to the start of `target`."""
    for i in range(len(source)):
        target[i] = source[i]


@inline
def append_sorted_code(atoms: Ints, weights: Floats, indices: Indices, values: Floats, start: int) -> int:
    """Write a sparse code at offset `start`, sorted by atom, and return its end offset."""
    for i in range(len(atoms)):
        position = start
        for j in range(len(atoms)):
            position += atoms[j] < atoms[i]
        indices[position], values[position] = atoms[i], weights[i]
    return start + len(atoms)
