"""Nearest-centre search screened by int8 or int16 products, which x86 computes 4 or 2 times as fast as float32.

Rows and centres are scaled and rounded. The rounding error bounds the error of a product, which gives a lower bound on
each distance. Only the centres that this bound does not exclude get a direct distance, so the result is exact.
"""

import math

import numpy as np

from sofia_py.features.distances.dense import ProductSearch, compute_squared_distance
from sofia_py.features.distances.search import (
    allocate_fold_buffer,
    allocate_top_k,
    bound_kth_smallest,
    get_worst_distance,
    insert_neighbour,
    unpack_top_k,
)
from sofia_py.rows.matrix import Matrix, as_dense
from sofia_py.runtime.jit.array_types import (
    Array,
    FloatMatrix,
    Floats,
    Int32Matrix,
    IntMatrix,
    Ints,
    ShortMatrix,
    Shorts,
    f32,
    f64,
    i32,
    u64,
)
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import MASK_LANES, bits_to_float, count_trailing_zeros, float_to_bits
from sofia_py.runtime.jit.linalg import mask_at_most
from sofia_py.runtime.jit.simd import (
    PANEL_COLUMNS,
    PANEL_ROWS,
    add_byte_products,
    add_pair_products,
    allocate_padded_zeros,
    broadcast_like,
    load_panel,
    store_vector,
)

INT16_NORM = 30_000  # Each value then fits an int16, and each product an int32.
SCREEN_BATCH_ROWS = 4 * PANEL_ROWS  # This many rows use a panel while it is in cache.
# Indices of a quantized vector's statistics. Its error is relative to its norm.
_SQUARED_NORM, _UNIT, _ERROR, _SUM = range(4)
_INT8_NORM = 181  # A product then fits an int16.
# Outside these limits, products are not the bottleneck, or int8 bounds exclude no centre.
_MIN_INT8_CENTRES, _INT8_WIDTHS = 256, range(24, 4096)
_MAX_INT8_CANDIDATE_FRACTION = 0.05  # Refining this fraction of the centres costs as much as int8 saves.
_MIN_APPROXIMATE_FRACTION = 0.05  # An approximate search accepts a bound above this fraction of a row's squared norm.


def supports_int8(width: int) -> bool:
    """Return whether int8 screening is effective for rows of `width` columns."""
    return width in _INT8_WIDTHS


class ScreenedSearch(ProductSearch):
    def __init__(self, centres: FloatMatrix, is_approximate: bool = False) -> None:
        """With `is_approximate`, accept an int16 bound as the distance where it is accurate to about 1%."""
        super().__init__(centres)
        self.is_approximate = is_approximate
        self.panels: QuantizedPanels | None = None

    def find_nearest(self, rows: Matrix) -> tuple[Ints, Floats]:
        labels, distances = self.find_k_nearest(rows, 1)
        return labels[:, 0], distances[:, 0]

    def find_k_nearest(self, rows: Matrix, count: int) -> tuple[IntMatrix, FloatMatrix]:
        rows, count = as_dense(self._validate_rows(rows)), min(count, self.k)
        top_k = allocate_top_k(len(rows), count)
        if self.panels is None:
            is_int8 = count == 1 and self.k >= _MIN_INT8_CENTRES and supports_int8(self.width)
            self.panels = QuantizedPanels(self.centres, self.origin, is_int8)
        quantized = self.panels
        # The padding prevents cache set conflicts between rows of products.
        products = allocate_padded_zeros((SCREEN_BATCH_ROWS, len(quantized.panels) * PANEL_COLUMNS + 1), np.int32)
        scratch = products, products.view(np.int16), np.empty(self.k, np.float32), allocate_fold_buffer(count)
        pairs, row_stats = quantized.quantize_rows(rows)
        centre_arrays = self.centres, np.arange(self.k), quantized.panels, quantized.stats, quantized.max_relative_error
        modes = quantized.is_int8, self.is_approximate
        refined_count = _screen_centres(rows, pairs, row_stats, *centre_arrays, *modes, *scratch, top_k)
        if quantized.is_int8 and refined_count > len(rows) * (count + _MAX_INT8_CANDIDATE_FRACTION * self.k):
            self.panels = QuantizedPanels(self.centres, self.origin, is_int8=False)
        return unpack_top_k(top_k)

    def update_centres(self, centre_indices: Ints, centres: FloatMatrix) -> None:
        super().update_centres(centre_indices, centres)
        if self.panels:
            self.panels.set_centres(centre_indices, centres)


class QuantizedPanels:
    """Quantized centres. A row of `panels` has several centres' first pairs of values, then their second, and so on."""

    def __init__(self, centres: FloatMatrix, origin: Floats, is_int8: bool) -> None:
        self.origin, self.is_int8, self.lane_count = origin, is_int8, PANEL_COLUMNS * (1 + is_int8)
        k, width = centres.shape
        self.panels = allocate_padded_zeros((-(-k // self.lane_count), -(-width // 2) * PANEL_COLUMNS), np.int32)
        self.stats = np.empty((4, k), np.float32)
        self.set_centres(np.arange(k), centres)

    @property
    def max_relative_error(self) -> float:
        """The maximum rounding error of a centre, relative to its norm."""
        return self.stats[_ERROR].max()

    def set_centres(self, centre_indices: Ints, centres: FloatMatrix) -> None:
        """Quantize `centres` and store them at `centre_indices`."""
        directions, self.stats[:, centre_indices] = self._quantize_vectors(centres, 127)
        pairs = (directions + 128).astype(np.uint8).view(np.int16) if self.is_int8 else directions.view(np.int32)
        by_pair = self.panels.view(pairs.dtype).reshape(len(self.panels), -1, self.lane_count)
        by_pair[centre_indices // self.lane_count, : pairs.shape[1], centre_indices % self.lane_count] = pairs[
            : len(centre_indices)
        ]

    def quantize_rows(self, rows: FloatMatrix) -> tuple[Int32Matrix, FloatMatrix]:
        """Return the rows' packed pairs, padded to a multiple of PANEL_ROWS rows, and statistics of shape (4, rows)."""
        directions, stats = self._quantize_vectors(rows, 64)  # Two products with a byte then do not saturate.
        if self.is_int8:
            return (directions.astype(np.int8).view(np.uint16) * np.uint32(0x10001)).view(np.int32), stats
        return directions.view(np.int32), stats

    def _quantize_vectors(self, vectors: FloatMatrix, max_int8: int) -> tuple[ShortMatrix, FloatMatrix]:
        count, width = vectors.shape
        directions = np.zeros((count + -count % PANEL_ROWS, width + width % 2), np.int16)
        stats = np.empty((4, count), np.float32)
        # Rounding lengthens a vector by at most √width / 2.
        max_norm = _INT8_NORM - math.sqrt(width) / 2 if self.is_int8 else INT16_NORM
        _fill_quantized(vectors, self.origin, max_norm, max_int8 if self.is_int8 else INT16_NORM, directions, stats)
        return directions, stats


@kernel(fastmath=True)
def _fill_quantized(
    vectors: FloatMatrix, origin: Floats, max_norm: float, max_value: float, directions: ShortMatrix, stats: FloatMatrix
) -> None:
    for i in range(len(vectors)):
        vector, direction, max_bits = vectors[i], directions[i], i32(0)
        for j in range(len(vector)):
            max_bits = max(max_bits, float_to_bits(abs(vector[j] - origin[j])))
        norm = compute_distance(vector, origin)
        unit = max(norm / max_norm, bits_to_float(max_bits) / max_value, 1e-35)
        scale, error, total = f32(1 / unit), f32(0), f32(0)
        for j in range(len(vector)):
            exact = (vector[j] - origin[j]) * scale
            rounded = np.rint(exact)
            direction[j] = i32(rounded)
            error += (exact - rounded) * (exact - rounded)
            total += rounded
        stats[_SQUARED_NORM, i], stats[_UNIT, i], stats[_SUM, i] = norm * norm, unit, total
        stats[_ERROR, i] = math.sqrt(error) * unit / max(norm, 1e-30)


@kernel(fastmath=True)
def _screen_centres(
    rows: FloatMatrix,
    pairs: Int32Matrix,
    row_stats: FloatMatrix,
    centres: FloatMatrix,
    centre_indices: Ints,
    panels: Int32Matrix,
    centre_stats: FloatMatrix,
    centre_error: float,
    is_int8: bool,
    is_approximate: bool,
    products: Int32Matrix,
    int16_products: ShortMatrix,
    bounds: Floats,
    fold_buffer: Floats,
    top_k: IntMatrix,
) -> int:
    """Fill `top_k`, and return the number of candidates that were refined."""
    refined_count = 0
    for first in range(0, len(rows), SCREEN_BATCH_ROWS):
        batch_pairs = pairs[first : first + SCREEN_BATCH_ROWS]
        if is_int8:
            multiply_quantized_panels(batch_pairs, panels, products, pairs.shape[1], True)
        else:
            multiply_quantized_panels(batch_pairs, panels, products, pairs.shape[1], False)
        for i in range(first, min(first + SCREEN_BATCH_ROWS, len(rows))):
            row_products = products[i - first], int16_products[i - first]
            min_bound = compute_lower_bounds(row_products, is_int8, row_stats, i, centre_stats, 0, centre_error, bounds)
            upper_bound = min_bound if top_k.shape[1] == 1 else bound_kth_smallest(bounds, top_k.shape[1], fold_buffer)
            approximate_above = 3.4e38
            if is_approximate and not is_int8:
                approximate_above = _MIN_APPROXIMATE_FRACTION * row_stats[_SQUARED_NORM, i]
            refined_count += refine_candidates(
                rows[i], centres, centre_indices, bounds, upper_bound, approximate_above, top_k[i]
            )
    return refined_count


@inline
def compute_lower_bounds(
    products: tuple[Array, Array],
    is_int8: bool,
    row_stats: FloatMatrix,
    i: int,
    centre_stats: FloatMatrix,
    start: int,
    centre_error: float,
    bounds: Floats,
) -> float:
    """Write lower bounds on row i's squared distances to the centres from `start` on, and return their minimum."""
    # A cosine's error is at most both errors plus their product, plus float32 rounding. And 2ab ≤ a² + b².
    safety_factor = f32(2 - (1 + row_stats[_ERROR, i]) * (1 + centre_error) - 1e-5)
    terms = safety_factor * row_stats[_SQUARED_NORM, i], safety_factor, f32(-2) * row_stats[_UNIT, i]
    squared_norms, units = centre_stats[_SQUARED_NORM][start:], centre_stats[_UNIT][start:]
    if is_int8:  # Centres are offset by 128 to make them unsigned.
        return _fill_lower_bounds(products[1], i32(row_stats[_SUM, i]) << 7, terms, squared_norms, units, bounds)
    return _fill_lower_bounds(products[0], 0, terms, squared_norms, units, bounds)


@inline
def _fill_lower_bounds(
    products: Array,
    offset: int,
    terms: tuple[float, float, float],
    squared_norms: Floats,
    units: Floats,
    bounds: Floats,
) -> float:
    row_term, safety_factor, factor = terms
    min_bits = i32(2**31 - 1)
    for j in range(len(bounds)):
        product = f32(products.dtype.type(products[j] - offset))
        bounds[j] = bound = max(row_term + safety_factor * squared_norms[j] + factor * product * units[j], f32(0))
        min_bits = min(min_bits, float_to_bits(bound))
    return bits_to_float(min_bits)


@inline
def refine_candidates(
    row: Floats,
    centres: FloatMatrix,
    centre_indices: Ints,
    bounds: Floats,
    upper_bound: float,
    approximate_above: float,
    entries: Ints,
) -> int:
    """Insert candidate centres into the top-k `entries`, and return how many were tried.

    The first pass takes bounds up to `upper_bound`; the second, any bound that does not exceed the worst entry.
    """
    refined_count = 0
    for is_full in (False, True):
        for start in range(0, len(bounds), MASK_LANES):
            candidate_mask = mask_at_most(bounds, start, get_worst_distance(entries) if is_full else upper_bound)
            while candidate_mask:
                j = start + count_trailing_zeros(candidate_mask)
                candidate_mask &= candidate_mask - u64(1)
                centre = centre_indices[j]
                is_accepted = bounds[j] > approximate_above
                distance = bounds[j] if is_accepted else compute_squared_distance(row, centres[centre])
                insert_neighbour(entries, centre, distance)
                bounds[j] = f32(3.4e38)
                refined_count += 1
    return refined_count


@inline
def compute_distance(vector: Floats, origin: Floats) -> float:
    """Return the Euclidean distance between `vector` and `origin`."""
    float32_sum = f32(0)
    for j in range(len(vector)):
        float32_sum += (vector[j] - origin[j]) * (vector[j] - origin[j])
    square = f64(float32_sum)
    if not 1e-30 < square < 1e37:  # Too close to float32 underflow or overflow.
        square = 0.0
        for j in range(len(vector)):
            square += f64(vector[j] - origin[j]) ** 2
    return math.sqrt(square)


@inline
def quantize_difference(vector: Floats, origin: Floats, direction: Shorts) -> float:
    """Write `vector` − `origin`, scaled to INT16_NORM and rounded, into `direction`. Return its unscaled norm."""
    norm = compute_distance(vector, origin)
    scale = f32(INT16_NORM / max(norm, 1e-30))
    for j in range(len(vector)):
        direction[j] = i32(np.rint((vector[j] - origin[j]) * scale))
    return norm


@inline
def multiply_quantized_panels(
    pairs: Int32Matrix, panels: Int32Matrix, products: Int32Matrix, count: int, is_int8: bool
) -> None:
    """Write the dot product of each direction in `pairs` with each direction in `panels` into `products`.

    Each int32 packs two values, and `count` of them form a direction. `pairs` has a multiple of PANEL_ROWS directions.
    A panel interleaves the pairs of PANEL_COLUMNS directions. With `is_int8`, each int32 of a panel or a product
    covers two directions, and each int32 of `pairs` repeats its pair.
    """
    for panel_index in range(len(panels)):
        panel = panels[panel_index]
        for i in range(0, len(pairs), PANEL_ROWS):
            u, v, w, x, y, z = pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3], pairs[i + 4], pairs[i + 5]
            a = b = c = d = e = f = broadcast_like(load_panel(panel, 0), 0)
            for j in range(u64(count)):
                panel_values = load_panel(panel, j * u64(PANEL_COLUMNS))
                if is_int8:
                    a, b = add_byte_products(a, panel_values, u[j]), add_byte_products(b, panel_values, v[j])
                    c, d = add_byte_products(c, panel_values, w[j]), add_byte_products(d, panel_values, x[j])
                    e, f = add_byte_products(e, panel_values, y[j]), add_byte_products(f, panel_values, z[j])
                else:
                    a, b = add_pair_products(a, panel_values, u[j]), add_pair_products(b, panel_values, v[j])
                    c, d = add_pair_products(c, panel_values, w[j]), add_pair_products(d, panel_values, x[j])
                    e, f = add_pair_products(e, panel_values, y[j]), add_pair_products(f, panel_values, z[j])
            store_vector(products[i], panel_index * PANEL_COLUMNS, a)
            store_vector(products[i + 1], panel_index * PANEL_COLUMNS, b)
            store_vector(products[i + 2], panel_index * PANEL_COLUMNS, c)
            store_vector(products[i + 3], panel_index * PANEL_COLUMNS, d)
            store_vector(products[i + 4], panel_index * PANEL_COLUMNS, e)
            store_vector(products[i + 5], panel_index * PANEL_COLUMNS, f)
