"""Squared distances between dense rows and dense centres, in four memory layouts for different shapes."""

from functools import cached_property
from typing import Any

import numpy as np

from sofia_py.features.distances.search import DenseCentresSearch, compute_recheck_threshold, find_nearest_in_row
from sofia_py.rows.matrix import compute_squared_norms
from sofia_py.runtime.jit.array_types import FloatMatrix, Floats, Ints, f32, i32, u64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import MASK_LANES, bits_to_float, count_trailing_zeros, float_to_bits
from sofia_py.runtime.jit.linalg import mask_at_most, multiply_panel
from sofia_py.runtime.jit.simd import (
    FLOAT32_LANES,
    PANEL_COLUMNS,
    add_squared_differences,
    allocate_padded_zeros,
    broadcast_like,
    broadcast_scalar,
    load_panel,
    load_vector,
    store_vector,
)

# A squared distance below this fraction of ‖x‖² is recomputed by subtraction. The others keep at least four digits.
_AUGMENTED_CANCELLATION_RATIO = 1e-3
_MAX_COORDINATE = 1e16  # Coordinates are clipped to this, so that a wide row's squared norm fits in float32.
DIRECT_GROUP_ROWS = 4  # Rows that share each load of the centres.


class DirectSearch(DenseCentresSearch):
    """For few columns: subtract and square, with the centres transposed so that SIMD lanes span centres."""

    scratch_rows = DIRECT_GROUP_ROWS

    def __init__(self, centres: FloatMatrix) -> None:
        super().__init__(centres)
        self.transposed = np.array(centres.T, order="C")

    def update_centres(self, centre_indices: Ints, centres: FloatMatrix) -> None:
        self.transposed[:, centre_indices] = centres.T

    def _compute_distances(self, rows: FloatMatrix, out: FloatMatrix, labels: Ints, min_distances: Floats) -> None:
        _compute_direct_distances(rows, np.arange(len(rows)), self.transposed, out, labels, min_distances)


@kernel(fastmath=True)
def _compute_direct_distances(
    rows: FloatMatrix, row_indices: Ints, transposed: FloatMatrix, out: FloatMatrix, labels: Ints, min_distances: Floats
) -> None:
    compute_dense_distances(rows, row_indices, transposed, out, labels, min_distances)


@inline
def compute_dense_distances(
    rows: FloatMatrix, row_indices: Ints, transposed: FloatMatrix, out: FloatMatrix, labels: Ints, min_distances: Floats
) -> None:
    """Compute distances for `row_indices`, as `CentreSearch` specifies. A short `out` has DIRECT_GROUP_ROWS rows."""
    for first in range(0, len(row_indices), DIRECT_GROUP_ROWS):
        group = row_indices[first : first + DIRECT_GROUP_ROWS]
        distances = out[first * (len(out) >= len(row_indices)) :]
        if len(group) == DIRECT_GROUP_ROWS and transposed.shape[1] >= PANEL_COLUMNS:
            _compute_group_distances(rows, group, transposed, distances)
        else:
            for i in range(len(group)):
                _compute_row_distances(rows[group[i]], transposed, distances[i])
        if len(labels):
            for i in range(len(group)):
                labels[first + i], min_distances[first + i] = find_nearest_in_row(distances[i])


@inline
def _compute_group_distances(rows: FloatMatrix, group: Ints, transposed: FloatMatrix, out: FloatMatrix) -> None:
    p, q, r, s = rows[group[0]], rows[group[1]], rows[group[2]], rows[group[3]]
    k = transposed.shape[1]
    for start in range(0, k, PANEL_COLUMNS):
        start = min(start, k - PANEL_COLUMNS)  # The last panel overlaps the previous one.
        a = b = c = d = broadcast_like(load_panel(out[0], 0), 0)
        for column in range(u64(len(p))):
            centres = load_panel(transposed[column], start)
            a, b = add_squared_differences(a, centres, p[column]), add_squared_differences(b, centres, q[column])
            c, d = add_squared_differences(c, centres, r[column]), add_squared_differences(d, centres, s[column])
        store_vector(out[0], start, a)
        store_vector(out[1], start, b)
        store_vector(out[2], start, c)
        store_vector(out[3], start, d)


@inline
def _compute_row_distances(row: Floats, transposed: FloatMatrix, out: Floats) -> None:
    for j in range(len(out)):
        out[j] = f32(0)
    unrolled_width = len(row) & -4
    for column in range(0, unrolled_width, 4):
        a, b, c, d = (transposed[column], transposed[column + 1], transposed[column + 2], transposed[column + 3])
        p, q, r, s = row[column], row[column + 1], row[column + 2], row[column + 3]
        for j in range(len(out)):
            w, x, y, z = a[j] - p, b[j] - q, c[j] - r, d[j] - s
            out[j] += w * w + x * x + y * y + z * z
    for column in range(unrolled_width, len(row)):
        a, p = transposed[column], row[column]
        for j in range(len(out)):
            out[j] += (a[j] - p) * (a[j] - p)


class ProductSearch(DenseCentresSearch):
    """For many columns: ‖x‖² − 2x·c + ‖c‖² by BLAS, relative to the centres' mean, finalized while in cache."""

    def __init__(self, centres: FloatMatrix) -> None:
        super().__init__(centres)
        self.centres = centres.copy()
        self.origin = centres.mean(axis=0, dtype=np.float64).astype(np.float32)
        self.scratch_rows = min(max(256, (1 << 19) // self.k), max(1, (1 << 24) // self.k))

    def update_centres(self, centre_indices: Ints, centres: FloatMatrix) -> None:
        self.centres[centre_indices] = centres
        if "_centre_terms" in vars(self):
            doubled, centre_squared_norms = self._centre_terms
            doubled[centre_indices], centre_squared_norms[centre_indices] = self._compute_centre_terms(centres)

    @cached_property
    def _centre_terms(self) -> tuple[FloatMatrix, Floats]:
        return self._compute_centre_terms(self.centres)

    def _compute_centre_terms(self, centres: FloatMatrix) -> tuple[FloatMatrix, Floats]:
        """Return −2c and ‖c‖² for each centre c, relative to the origin."""
        doubled = (self.origin - centres) * np.float32(2)
        return doubled, compute_squared_norms(doubled) / np.float32(4)

    def _compute_distances(self, rows: FloatMatrix, out: FloatMatrix, labels: Ints, min_distances: Floats) -> None:
        doubled, centre_squared_norms = self._centre_terms
        for start in range(0, len(rows), max(1, len(out))):
            batch = slice(start, start + len(out))
            tile = rows[batch]
            products = np.matmul(tile - self.origin, doubled.T, out=out[: len(tile)])
            _finalize_distances(
                tile, self.origin, self.centres, centre_squared_norms, products, labels[batch], min_distances[batch]
            )


@kernel(fastmath=True)
def _finalize_distances(
    rows: FloatMatrix,
    origin: Floats,
    centres: FloatMatrix,
    centre_squared_norms: Floats,
    out: FloatMatrix,
    labels: Ints,
    min_distances: Floats,
) -> None:
    """Add the squared norms to the products in `out`, and recompute the distances affected by cancellation."""
    for i in range(len(rows)):
        row, distances = rows[i], out[i]
        squared_norm = compute_squared_distance(row, origin)
        min_bits = i32(2**31 - 1)
        for j in range(len(distances)):
            distances[j] = distance = abs(distances[j] + centre_squared_norms[j] + squared_norm)
            min_bits = min(min_bits, float_to_bits(distance))
        threshold = compute_recheck_threshold(bits_to_float(min_bits), squared_norm)
        best, best_distance = 0, f32(3e38)
        for start in range(0, len(distances), MASK_LANES):
            recheck_mask = mask_at_most(distances, start, threshold)
            while recheck_mask:
                j = start + count_trailing_zeros(recheck_mask)
                recheck_mask &= recheck_mask - u64(1)
                distances[j] = distance = compute_squared_distance(row, centres[j])
                if distance < best_distance:
                    best, best_distance = j, distance
        if len(labels):
            labels[i], min_distances[i] = best, best_distance


@inline
def compute_squared_distance(a: Floats, b: Floats) -> float:
    """Return ‖a − b‖², summed in float32."""
    total = f32(0)
    for j in range(len(a)):
        total += (a[j] - b[j]) * (a[j] - b[j])
    return total


def allocate_augmented_panels(count: int, width: int) -> FloatMatrix:
    """Return zeroed panels for `count` augmented centres. A panel has `width` + 2 rows, and one centre per column."""
    panel_count = -(-count // PANEL_COLUMNS)
    return allocate_padded_zeros((panel_count * (width + 2) * PANEL_COLUMNS,)).reshape(-1, PANEL_COLUMNS)


def pack_augmented_centres(centres: FloatMatrix, origin: Floats) -> FloatMatrix:
    """Return panels of the centres, relative to `origin`, for `compute_augmented_distances`."""
    panels = allocate_augmented_panels(*centres.shape)
    _fill_augmented_panels(np.ascontiguousarray(centres), origin, np.empty((1, len(origin) + 2), np.float32), panels)
    return panels


@kernel(fastmath=True)
def _fill_augmented_panels(centres: FloatMatrix, origin: Floats, augmented: FloatMatrix, panels: FloatMatrix) -> None:
    for i in range(len(centres)):
        augment_rows(centres[i : i + 1], origin, augmented)
        store_augmented_centre(augmented[0], i, panels)


@inline
def augment_rows(rows: FloatMatrix, origin: Floats, augmented: FloatMatrix) -> None:
    """Write (x, ‖x‖², 1) for x = row − `origin`. The error grows with ‖x‖², so `origin` should be among the centres."""
    for i in range(len(rows)):
        row, out, squared_norm = rows[i], augmented[i], f32(0)
        for j in range(len(origin)):
            out[j] = value = min(max(row[j] - origin[j], f32(-_MAX_COORDINATE)), f32(_MAX_COORDINATE))
            squared_norm += value * value
        out[len(origin)], out[len(origin) + 1] = squared_norm, f32(1)


@inline
def store_augmented_centre(augmented: Floats, centre_index: int, panels: FloatMatrix) -> None:
    """Store the augmented row (c, ‖c‖², 1) in `panels` as the centre (−2c, 1, ‖c‖²)."""
    panel = panels[centre_index // PANEL_COLUMNS * len(augmented) :]
    lane, width = u64(centre_index % PANEL_COLUMNS), len(augmented) - 2
    for j in range(width):
        panel[j, lane] = f32(-2) * augmented[j]
    panel[width, lane], panel[width + 1, lane] = f32(1), augmented[width]


@inline
def compute_augmented_distances(augmented: FloatMatrix, panels: FloatMatrix, count: int, out: FloatMatrix) -> None:
    """Write the squared distances from each augmented row to the first `count` centres into the same row of `out`.

    ‖x − c‖² is (x, ‖x‖², 1) · (−2c, 1, ‖c‖²): one matrix product, with half the operations of subtracting and squaring.
    """
    width = augmented.shape[1]
    for start in range(0, count, PANEL_COLUMNS):
        multiply_panel(augmented, panels[start // PANEL_COLUMNS * width :], 0, out, start, False)
    for i in range(len(augmented)):
        row, distances = augmented[i], out[i][:count]
        for start in range(0, count, MASK_LANES):
            recheck_mask = mask_at_most(distances, start, f32(_AUGMENTED_CANCELLATION_RATIO) * row[width - 2])
            while recheck_mask:
                centre_index = u64(start + count_trailing_zeros(recheck_mask))
                recheck_mask &= recheck_mask - u64(1)
                panel = panels[centre_index // u64(PANEL_COLUMNS) * u64(width) :]
                lane, total = centre_index % u64(PANEL_COLUMNS), f32(0)
                for j in range(width - 2):
                    difference = row[j] + f32(0.5) * panel[j, lane]
                    total += difference * difference
                distances[centre_index] = total


def pack_point_panels(points: FloatMatrix) -> FloatMatrix:
    """Return zero-padded panels of FLOAT32_LANES points: their first coordinates, then their second, and so on."""
    panels = allocate_padded_zeros((-(-len(points) // FLOAT32_LANES), points.shape[1] * FLOAT32_LANES))
    _fill_point_panels(np.ascontiguousarray(points), panels)
    return panels


@kernel()
def _fill_point_panels(points: FloatMatrix, panels: FloatMatrix) -> None:
    for i in range(len(points)):
        point, lanes = points[i], panels[i // FLOAT32_LANES][i % FLOAT32_LANES :]
        for column in range(len(point)):
            lanes[u64(column * FLOAT32_LANES)] = point[column]


@inline
def compute_panel_distances(point: Floats, panels: FloatMatrix, first: int, stop: int, out: Floats) -> None:
    """Write the squared distances to the points of panels `first` to `stop` - 1 into `out`, by point index."""
    for panel_index in range(first, stop):
        store_vector(out, panel_index * FLOAT32_LANES, compute_lane_distances(panels[panel_index], point))


@inline
def compute_lane_distances(panel: Floats, point: Floats) -> Any:
    """Return a SIMD vector of the squared distances from `point` to the points of one panel."""
    total = broadcast_scalar(f32(0))
    for column in range(len(point)):
        total = add_squared_differences(total, load_vector(panel, column * FLOAT32_LANES), point[column])
    return total
