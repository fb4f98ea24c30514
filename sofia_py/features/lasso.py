"""The lasso: minimise ‖Ds − x‖² + λ‖s‖₁ by an active-set method that stops at the optimality conditions.

At the optimum every active atom has a correlation of ±λ/2 with the residual, and no other atom exceeds that. An atom
that exceeds it enters: its weight grows while the others change to keep their correlations, and any weight that reaches
zero leaves (the dual method of Goldfarb and Idnani, 1983). Scanning all k atoms dominates the cost, so each scan fills
a small pool of candidates, from which several enter.
"""

import math

import numpy as np

from sofia_py.features.active_set import append_sorted_code, copy_values, estimate_noise_floor, find_candidates
from sofia_py.features.dictionary import Dictionary
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import SparseMatrix, compute_squared_norms
from sofia_py.runtime.jit.array_types import (
    DoubleMatrix,
    Doubles,
    FloatMatrix,
    Floats,
    Indices,
    IntMatrix,
    Ints,
    f32,
    f64,
    u64,
)
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.simd import (
    FLOAT32_LANES,
    FLOAT64_LANES,
    add_scaled,
    allocate_padded_zeros,
    broadcast_scalar,
    load_vector,
    store_vector,
)

# An atom enters only with this fraction of the maximum excess correlation. One with less tends to leave again.
_MIN_EXCESS_FRACTION = 0.15
_MIN_REMAINDER = 1e-7  # Replaces a dependent atom's zero: its step is then so long that another atom leaves.


def compute_lasso_codes(dictionary: Dictionary, tile: Tile, lambda_: float) -> SparseMatrix:
    """Return the lasso codes of the tile's rows for the penalty `lambda_`: shape (rows, k)."""
    k, width = dictionary.vectors.shape
    max_active = min(k, width + 8)  # Rounding can make the active set slightly larger than the rank.
    indptr = np.zeros(len(tile) + 1, np.int64)
    indices, values = np.empty(len(tile) * max_active, np.uint32), np.empty(len(tile) * max_active, np.float32)
    _solve_lasso(
        dictionary.compute_products(tile),
        dictionary.gram,
        compute_squared_norms(tile.matrix),
        lambda_ / 2,
        indptr,
        indices,
        values,
        allocate_padded_zeros((max_active, max_active), np.float64),
        allocate_padded_zeros((max_active, FLOAT32_LANES)),
        allocate_padded_zeros((5, max_active), np.float64),
        allocate_padded_zeros((4, k)),
        np.zeros((2, max(max_active, FLOAT32_LANES)), np.int64),
    )
    return SparseMatrix(indptr, indices[: indptr[-1]], values[: indptr[-1]], k)


def diagnose_penalty(dictionary: Dictionary, tile: Tile, lambda_: float) -> str | None:
    """Return a warning if `lambda_` gives most of the rows an all-zero code, else None."""
    median = dictionary.compute_typical_product(tile) or math.inf
    if 2 * median > lambda_:
        return None
    return f"with lambda {lambda_:.3g} most rows have an all-zero code; try a lambda near {median / 3:.2g}"


@kernel()
def _solve_lasso(
    products: FloatMatrix,
    gram: FloatMatrix,
    squared_norms: Floats,
    half_penalty: float,
    indptr: Ints,
    indices: Indices,
    values: Floats,
    inverse: DoubleMatrix,  # The inverse of the active atoms' Gram matrix.
    pool_gram: FloatMatrix,  # The Gram entries of the active atoms and the pool.
    doubles: DoubleMatrix,
    floats: FloatMatrix,
    integers: IntMatrix,
) -> None:
    row_products, weights32, pool_products, correlations = floats[0], floats[1], floats[2], floats[3]
    atoms, pool, weights = integers[0], integers[1], doubles[0]
    for row in range(len(products)):
        copy_values(products[row], row_products)
        n = 0
        for _ in range(100 + 20 * len(inverse)):  # Reached only if rounding causes a cycle.
            excess = find_candidates(row_products, gram, atoms[:n], weights32, correlations, pool) - half_penalty
            noise = estimate_noise_floor(math.sqrt(squared_norms[row]), weights32[:n])
            if not excess > noise:
                break
            _gather_pool(row_products, pool, pool_products)
            for i in range(n):
                _gather_pool(gram[atoms[i]], pool, pool_gram[i])
            entry_threshold = half_penalty + max(noise, _MIN_EXCESS_FRACTION * excess)
            added_count = 0
            while added_count < FLOAT32_LANES and n < len(inverse):
                lane = _find_best_lane(pool_products, pool_gram, weights32[:n], correlations)
                atom = pool[lane]
                if not abs(correlations[lane]) > entry_threshold or _contains_atom(atoms[:n], atom):
                    break
                product, squared_norm = row_products[atom], gram[atom, atom]
                n = _add_atom(lane, product, squared_norm, half_penalty, n, atoms, inverse, pool_gram, doubles)
                atoms[n - 1] = atom
                _gather_pool(gram[atom], pool, pool_gram[n - 1])
                copy_values(weights[:n], weights32)
                added_count += 1
            if not added_count:
                break
        indptr[row + 1] = append_sorted_code(atoms[:n], weights32, indices, values, indptr[row])


@inline
def _gather_pool(row: Floats, pool: Ints, out: Floats) -> None:
    for lane in range(FLOAT32_LANES):
        out[lane] = row[u64(pool[lane])]


@inline
def _contains_atom(atoms: Ints, atom: int) -> bool:
    count = 0
    for i in range(len(atoms)):
        count += atoms[i] == atom
    return count > 0


@inline
def _find_best_lane(products: Floats, pool_gram: FloatMatrix, weights: Floats, correlations: Floats) -> int:
    """Update the pool's correlations, and return the lane with the largest magnitude."""
    vector = load_vector(products, 0)
    for i in range(len(weights)):
        vector = add_scaled(vector, load_vector(pool_gram[i], 0), -weights[i])
    store_vector(correlations, 0, vector)
    best_lane, max_magnitude = 0, f32(0)
    for lane in range(FLOAT32_LANES):
        if abs(correlations[lane]) > max_magnitude:
            best_lane, max_magnitude = lane, abs(correlations[lane])
    return best_lane


@inline
def _add_atom(
    lane: int,
    product: float,
    squared_norm: float,
    half_penalty: float,
    n: int,
    atoms: Ints,
    inverse: DoubleMatrix,
    pool_gram: FloatMatrix,
    doubles: DoubleMatrix,
) -> int:
    """Append the pool atom in `lane` to the `n` active atoms, removing any that reach zero. Return the new count."""
    weights, signs, direction, column = doubles[0], doubles[1], doubles[2], doubles[3]
    for i in range(n):
        column[i] = pool_gram[i, u64(lane)]
    for start in range(0, n, FLOAT64_LANES):
        total = broadcast_scalar(0.0)
        for i in range(n):
            total = add_scaled(total, load_vector(inverse[i], start), column[i])
        store_vector(direction, start, total)
    correlation, remainder = (
        f64(product),
        f64(squared_norm),
    )  # `remainder` is the squared distance from the active span.
    for i in range(n):
        correlation -= column[i] * weights[i]
        remainder -= column[i] * direction[i]

    sign, excess, weight = math.copysign(1.0, correlation), abs(correlation) - half_penalty, 0.0
    while True:
        remainder = max(remainder, _MIN_REMAINDER)
        step, leaving = excess / remainder, -1
        for i in range(n):
            shrink_rate = sign * signs[i] * direction[i]
            if signs[i] * weights[i] < step * shrink_rate and shrink_rate > 0:
                step, leaving = signs[i] * weights[i] / shrink_rate, i
        for i in range(n):
            weights[i] -= sign * step * direction[i]
        weight += sign * step
        excess -= step * remainder
        if leaving < 0:
            break
        n -= 1
        remainder += _remove_atom(leaving, n, atoms, inverse, pool_gram, doubles)

    scale = 1 / remainder
    _add_outer_product(inverse, direction, scale, n)
    for i in range(n):
        inverse[n, i] = inverse[i, n] = -scale * direction[i]
    inverse[n, n], weights[n], signs[n] = scale, weight, sign
    return n + 1


@inline
def _remove_atom(
    leaving: int, last: int, atoms: Ints, inverse: DoubleMatrix, pool_gram: FloatMatrix, doubles: DoubleMatrix
) -> float:
    """Overwrite the `leaving` atom with the `last` one. Return the increase in the entering atom's remainder."""
    direction, column = doubles[2], doubles[4]
    pivot, component = inverse[leaving, leaving], direction[leaving]
    for i in range(last + 1):
        column[i] = inverse[leaving, i]
        direction[i] -= component / pivot * column[i]
        inverse[leaving, i] = inverse[last, i]
    for i in range(last):
        inverse[i, leaving] = inverse[i, last]
    for quantity in range(len(doubles)):
        doubles[quantity, leaving] = doubles[quantity, last]
    atoms[leaving] = atoms[last]
    store_vector(pool_gram[leaving], 0, load_vector(pool_gram[last], 0))
    _add_outer_product(inverse, column, -1 / pivot, last)
    return component * component / pivot


@inline
def _add_outer_product(matrix: DoubleMatrix, vector: Doubles, scale: float, n: int) -> None:
    """Add scale × vector vectorᵀ to the leading n × n block. The next few columns get values that are never read."""
    for start in range(0, n, FLOAT64_LANES):
        chunk = load_vector(vector, start)
        for i in range(n):
            store_vector(matrix[i], start, add_scaled(load_vector(matrix[i], start), chunk, scale * vector[i]))
