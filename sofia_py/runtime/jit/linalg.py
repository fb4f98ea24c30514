"""Inline helpers for kernels: vectorisable operations on one float32 row, and a matrix product.

Unlike in BLAS, a row's product does not depend on the neighbouring rows.
"""

import numpy as np

from sofia_py.runtime.jit.array_types import Array, FloatMatrix, Floats, f32, i32, u64
from sofia_py.runtime.jit.decorators import inline
from sofia_py.runtime.jit.intrinsics import (
    MASK_LANES,
    bits_to_float,
    count_ones,
    count_trailing_zeros,
    float_to_bits,
    mask_lanes_abs_at_least,
    mask_lanes_at_most,
)
from sofia_py.runtime.jit.simd import PANEL_ROWS, add_scaled, broadcast_like, load_panel, store_vector


@inline
def exp2(power: float) -> float:
    """Return 2 ** power for power < 128, to float32 accuracy; 0 where the result would be subnormal."""
    clamped = max(f32(power), f32(-127))
    exponent = np.rint(clamped)
    x = clamped - exponent
    # Taylor's series of 2 ** x on [-0.5, 0.5], with the seventh term folded into the lower ones.
    series = f32(1.3400432e-3) + x * f32(1.5465312e-4)
    series = f32(5.5503272e-2) + x * (f32(9.6180568e-3) + x * series)
    series = f32(1) + x * (f32(0.69314720) + x * (f32(0.24022651) + x * series))
    return series * bits_to_float((i32(exponent) + i32(127)) << i32(23)) if clamped > f32(-126) else f32(0)


@inline
def mask_at_most(row: Floats, start: int, bound: float) -> int:
    """Return a mask with bit i set where `row[start + i] <= bound`, for up to MASK_LANES values."""
    if start + MASK_LANES <= len(row):
        return mask_lanes_at_most(row, start, bound)
    if len(row) >= MASK_LANES:
        return mask_lanes_at_most(row, len(row) - MASK_LANES, bound) >> u64(start + MASK_LANES - len(row))
    mask = u64(0)
    for j in range(len(row)):
        mask |= u64(row[j] <= bound) << u64(j)
    return mask


@inline
def mask_abs_at_least(row: Floats, start: int, bound: float) -> int:
    """Return a mask with bit i set where `abs(row[start + i]) >= bound`, for up to MASK_LANES values."""
    if start + MASK_LANES <= len(row):
        return mask_lanes_abs_at_least(row, start, bound)
    if len(row) >= MASK_LANES:
        return mask_lanes_abs_at_least(row, len(row) - MASK_LANES, bound) >> u64(start + MASK_LANES - len(row))
    mask = u64(0)
    for j in range(len(row)):
        mask |= u64(abs(row[j]) >= bound) << u64(j)
    return mask


@inline
def find_first_at_most(row: Floats, bound: float) -> int:
    """Return the index of the first value that is at most `bound`, or 0 if there is none."""
    for start in range(0, len(row), MASK_LANES):
        mask = mask_at_most(row, start, bound)
        if mask:
            return start + count_trailing_zeros(mask)
    return 0


@inline
def find_minimum(row: Floats) -> float:
    """Return the minimum of non-negative values. Comparing their bits needs no NaN handling, so it vectorises."""
    min_bits = i32(2**31 - 1)
    for j in range(len(row)):
        min_bits = min(min_bits, float_to_bits(row[j]))
    return bits_to_float(min_bits)


@inline
def count_abs_at_least(row: Floats, bound: float) -> int:
    """Return the number of values whose magnitude is at least `bound`."""
    count = 0
    for start in range(0, len(row), MASK_LANES):
        count += count_ones(mask_abs_at_least(row, start, bound))
    return count


@inline
def find_top_k_threshold(row: Floats, k: int, min_threshold: float) -> tuple[float, int]:
    """Return a threshold >= `min_threshold` that selects the `k` largest magnitudes, and the count that it selects.

    The threshold is found by bisection. If the count is below `k` and the threshold is above `min_threshold`, the
    remaining values are tied at the next lower float.
    """
    count = count_abs_at_least(row, min_threshold)
    if count <= k:
        return f32(min_threshold), count
    max_bits = i32(0)
    for j in range(len(row)):
        max_bits = max(max_bits, i32(float_to_bits(row[j]) & i32(2**31 - 1)))
    low, high, count = float_to_bits(min_threshold) + 0, max_bits + 1, 0
    while count < k and high - low > 1:
        middle = max((low + high) >> 1, high - (4 << 23))  # The threshold is usually near the maximum.
        middle_count = count_abs_at_least(row, bits_to_float(middle))
        if middle_count > k:
            low = middle
        else:
            high, count = middle, middle_count
    return bits_to_float(high), count


@inline
def multiply_panel(
    left: Array, right: FloatMatrix, right_start: int, out: FloatMatrix, out_start: int, accumulate: bool
) -> None:
    """Multiply `left` by PANEL_COLUMNS columns of `right` from `right_start`, into those of `out` from `out_start`.

    `left` may be a transposed view. With `accumulate`, the product is added to `out`.
    """
    last = len(left) - 1
    for i in range(0, len(left), PANEL_ROWS):
        # A short last group repeats its final row.
        j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        n, p = min(i + 4, last), min(i + 5, last)
        a = b = c = d = e = f = broadcast_like(load_panel(out[i], out_start), 0)
        if accumulate:
            a, b = load_panel(out[i], out_start), load_panel(out[j], out_start)
            c, d = load_panel(out[k], out_start), load_panel(out[m], out_start)
            e, f = load_panel(out[n], out_start), load_panel(out[p], out_start)
        u, v, w, x, y, z = left[i], left[j], left[k], left[m], left[n], left[p]
        for t in range(u64(len(u))):
            lanes = load_panel(right[t], right_start)
            a, b, c = add_scaled(a, lanes, u[t]), add_scaled(b, lanes, v[t]), add_scaled(c, lanes, w[t])
            d, e, f = add_scaled(d, lanes, x[t]), add_scaled(e, lanes, y[t]), add_scaled(f, lanes, z[t])
        store_vector(out[i], out_start, a)
        store_vector(out[j], out_start, b)
        store_vector(out[k], out_start, c)
        store_vector(out[m], out_start, d)
        store_vector(out[n], out_start, e)
        store_vector(out[p], out_start, f)
