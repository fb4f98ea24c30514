"""Local kriging: a row's features are the weights of its nearest reference points in Laplacian kernel ridge regression.

The reference points are stored in inverted lists, one per k-means centre. Only the nearest lists are searched, so the
cost of a row grows with the square root of the number of points.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sofia_py.features.distances.dense import compute_panel_distances, pack_point_panels
from sofia_py.features.distances.search import allocate_fold_buffer, find_nearest_in_row, select_top_k
from sofia_py.features.steps.base import Step, apply_steps, validate_offsets, validate_shape
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense
from sofia_py.runtime.jit.array_types import (
    DoubleMatrix,
    FloatMatrix,
    Floats,
    IndexMatrix,
    Indices,
    Ints,
    f32,
    f64,
    u32,
    u64,
)
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.linalg import exp2
from sofia_py.runtime.jit.simd import (
    CACHE_LINE_LANES,
    FLOAT32_LANES,
    add_scaled,
    add_squared_differences,
    allocate_padded_zeros,
    broadcast_like,
    load_cache_line,
    store_vector,
)

_MAX_NEIGHBOURS = 1024
_LOG2_E = math.log2(math.e)

KernelViews = tuple[tuple[Step, ...], ...]


@dataclass(frozen=True)
class Kriging(Step):
    views: KernelViews  # Each kernel's steps. Their outputs are concatenated and multiplied by the projection.
    projection: FloatMatrix
    reference_points: FloatMatrix = field(metadata={"key": "anchors"})  # Grouped by inverted list.
    centres: FloatMatrix  # One for each list.
    list_offsets: Ints = field(metadata={"key": "bounds"})
    noise_variances: Floats = field(metadata={"key": "noises"})  # Per point, relative to the kernel's amplitude.
    neighbour_count: int = field(metadata={"key": "neighbours"})
    candidates_per_neighbour: int = field(default=40, metadata={"key": "candidates"})  # How many the search scans.

    def get_output_width(self, input_width: int) -> int:
        widths = [input_width] * len(self.views)
        for view_index, steps in enumerate(self.views):
            for step in steps:
                widths[view_index] = step.get_output_width(widths[view_index])
        if not self.views:
            raise ValueError("views must have at least one entry, got none")
        point_count, point_width = self.reference_points.shape
        validate_shape("projection", self.projection, sum(widths), point_width)
        validate_shape("centres", self.centres, len(self.centres), point_width)
        validate_shape("noise_variances", self.noise_variances, point_count)
        validate_offsets("list_offsets", self.list_offsets, len(self.centres), point_count)
        for name, count, limit in (
            ("neighbour_count", self.neighbour_count, min(point_count, _MAX_NEIGHBOURS)),
            ("candidates_per_neighbour", self.candidates_per_neighbour, _MAX_NEIGHBOURS),
        ):
            if not 0 < count <= limit:
                raise ValueError(f"{name} must be from 1 to {limit}, got {count}")
        return point_count

    def get_nonzeros_per_row(self) -> int:
        return self.neighbour_count

    def transform(self, tile: Tile) -> Tile:
        points, count = project_rows(self.views, self.projection, tile.matrix), self.neighbour_count
        neighbours = self.find_neighbours(points)
        coordinates = allocate_padded_zeros((count + 1, CACHE_LINE_LANES * points.shape[1]))
        system = allocate_padded_zeros((count + 1, CACHE_LINE_LANES * (count + 1)))
        weights = np.empty(neighbours.shape, np.float32)
        _compute_weights(points, self.reference_points, self.noise_variances, neighbours, coordinates, system, weights)
        indptr = np.arange(len(points) + 1) * count
        return Tile(SparseMatrix(indptr, neighbours.ravel(), weights.ravel(), len(self.reference_points)))

    def find_neighbours(self, points: FloatMatrix) -> IndexMatrix:
        """Return the indices of each point's nearest reference points, ascending: shape (points, neighbour_count)."""
        count = self.neighbour_count
        min_candidates = self.candidates_per_neighbour * count
        capacity = min_candidates + np.diff(self.list_offsets).max()
        centre_distances, point_distances = (np.empty(FLOAT32_LANES * len(panels), "f4") for panels in self._panels)
        candidates = np.empty(capacity, np.uint32), np.empty(capacity, np.float32)
        scratch = centre_distances, point_distances, *candidates, allocate_fold_buffer(count), np.empty(count, np.int64)
        neighbours = np.empty((len(points), count), np.uint32)
        _search_lists(points, *self._panels, self.list_offsets, min_candidates, *scratch, neighbours)
        neighbours.sort()
        return neighbours

    @cached_property
    def _panels(self) -> tuple[FloatMatrix, FloatMatrix]:
        return pack_point_panels(self.centres), pack_point_panels(self.reference_points)


def apply_views(views: KernelViews, rows: Matrix) -> list[FloatMatrix]:
    """Return the dense output of each view's steps, each of shape (rows, view width)."""
    return [as_dense(apply_steps(steps, Tile(rows)).matrix) for steps in views]


def project_rows(views: KernelViews, projection: FloatMatrix, rows: Matrix) -> FloatMatrix:
    """Return the concatenated view outputs multiplied by `projection`: shape (rows, projection columns)."""
    points, start = np.empty((len(rows), projection.shape[1]), np.float32), 0
    sums = np.empty(points.shape)
    for view_output in apply_views(views, rows):
        _add_projection(view_output, projection[start:], start > 0, sums, points)
        start += view_output.shape[1]
    return points


@kernel()
def _add_projection(
    rows: FloatMatrix, projection: FloatMatrix, accumulate: bool, sums: DoubleMatrix, points: FloatMatrix
) -> None:
    for i in range(len(rows)):
        row_sums = sums[i]
        for j in range(len(row_sums)):
            row_sums[j] = row_sums[j] if accumulate else 0
        for column in range(rows.shape[1]):
            value, coefficients = f64(rows[i, column]), projection[column]
            for j in range(len(row_sums)):
                row_sums[j] += value * coefficients[j]
        for j in range(len(row_sums)):
            points[i, j] = row_sums[j]


@kernel(fastmath=True)
def _search_lists(
    points: FloatMatrix,
    centre_panels: FloatMatrix,
    reference_panels: FloatMatrix,
    list_offsets: Ints,
    min_candidates: int,
    centre_distances: Floats,
    reference_distances: Floats,
    candidate_indices: Indices,
    distances: Floats,
    fold_buffer: Floats,
    top_k: Ints,
    neighbours: IndexMatrix,
) -> None:
    """Scan lists in order of distance until they yield `min_candidates` points, then select the nearest points."""
    list_count = len(list_offsets) - 1
    for i in range(len(points)):
        compute_panel_distances(points[i], centre_panels, 0, len(centre_panels), centre_distances)
        candidate_count = 0
        for _ in range(list_count):
            if candidate_count >= min_candidates:
                break
            nearest_list = find_nearest_in_row(centre_distances[:list_count])[0]
            centre_distances[nearest_list] = f32(3e38)
            start, stop = list_offsets[nearest_list], list_offsets[nearest_list + 1]
            first_panel, stop_panel = start // FLOAT32_LANES, -(-stop // FLOAT32_LANES)
            compute_panel_distances(points[i], reference_panels, first_panel, stop_panel, reference_distances)
            for j in range(u64(stop - start)):
                distances[u64(candidate_count) + j] = reference_distances[u64(start) + j]
                candidate_indices[u64(candidate_count) + j] = u32(start) + u32(j)
            candidate_count += stop - start
        is_full = select_top_k(distances[:candidate_count], fold_buffer, top_k)
        for j in range(len(top_k)):  # Too few are selected only if the distances overflowed.
            neighbours[i, j] = candidate_indices[u32(top_k[j])] if is_full else j


@kernel(fastmath=True)
def _compute_weights(
    points: FloatMatrix,
    reference_points: FloatMatrix,
    noise_variances: Floats,
    neighbours: IndexMatrix,
    coordinates: FloatMatrix,
    system: FloatMatrix,
    weights: FloatMatrix,
) -> None:
    """Solve the systems of CACHE_LINE_LANES rows at once, one per SIMD lane, so that triangular loops waste no lane.

    Each entry of `coordinates` and `system` is one cache line. Their last row is the point; the others, its neighbours.
    """
    count = neighbours.shape[1]
    for first_row in range(0, len(points), CACHE_LINE_LANES):
        lane_count = min(CACHE_LINE_LANES, len(points) - first_row)
        for j in range(count + 1):
            for lane in range(lane_count):
                point = reference_points[neighbours[first_row + lane, j]] if j < count else points[first_row + lane]
                for column in range(u64(len(point))):
                    coordinates[j, column * u64(CACHE_LINE_LANES) + u64(lane)] = point[column]
            _fill_similarities(coordinates, points.shape[1], j, system[j])
            for lane in range(CACHE_LINE_LANES if j < count else 0):
                neighbour = neighbours[first_row + min(lane, lane_count - 1), j]
                system[j, j * CACHE_LINE_LANES + lane] = 1 + noise_variances[neighbour]
        _solve_cholesky(system)
        for lane in range(lane_count):
            for j in range(count):
                weights[first_row + lane, j] = system[count, j * CACHE_LINE_LANES + lane]


@inline
def _fill_similarities(coordinates: FloatMatrix, width: int, row: int, out: Floats) -> None:
    """Write the similarities of one row of `coordinates` to all earlier rows into `out`."""
    point = coordinates[row]
    for j in range(0, row, 2):
        first, second = coordinates[j], coordinates[j + 1]
        a = b = broadcast_like(load_cache_line(point, 0), 0)
        for offset in range(0, width * CACHE_LINE_LANES, CACHE_LINE_LANES):
            values = load_cache_line(point, offset)
            a = add_squared_differences(a, values, load_cache_line(first, offset))
            b = add_squared_differences(b, values, load_cache_line(second, offset))
        store_vector(out, j * CACHE_LINE_LANES, a)
        store_vector(out, (j + 1) * CACHE_LINE_LANES, b)
    for j in range(row * CACHE_LINE_LANES):
        out[j] = exp2(f32(-_LOG2_E) * np.sqrt(out[j]))


@inline
def _solve_cholesky(system: FloatMatrix) -> None:
    """Solve by Cholesky factorisation of the lower triangle. The last row is the right-hand side, then the solution."""
    count, zero = len(system) - 1, broadcast_like(load_cache_line(system[0], 0), 0)
    for pivot in range(count):
        pivot_row, end = system[pivot], pivot * CACHE_LINE_LANES
        for j in range(pivot, count + 1, 2):
            first, second, a, b = system[j], system[min(j + 1, count)], zero, zero
            for offset in range(0, end, CACHE_LINE_LANES):
                values = load_cache_line(pivot_row, offset)
                a = add_scaled(a, values, load_cache_line(first, offset))
                b = add_scaled(b, values, load_cache_line(second, offset))
            a, b = add_scaled(load_cache_line(first, end), a, -1), add_scaled(load_cache_line(second, end), b, -1)
            store_vector(first, end, a)
            store_vector(second, end, b)
        diagonal = pivot_row[end : end + CACHE_LINE_LANES]  # Stores the reciprocal of the factor's diagonal.
        for lane in range(CACHE_LINE_LANES):
            diagonal[lane] = f32(1) / np.sqrt(max(diagonal[lane], f32(1e-6)))
        for j in range(pivot + 1, count + 1):
            scaled = add_scaled(zero, load_cache_line(system[j], end), load_cache_line(diagonal, 0))
            store_vector(system[j], end, scaled)
    solution = system[count]
    for pivot in range(count - 1, -1, -1):
        pivot_row, end = system[pivot], pivot * CACHE_LINE_LANES
        value = add_scaled(zero, load_cache_line(solution, end), load_cache_line(pivot_row, end))
        store_vector(solution, end, value)
        negated = add_scaled(zero, value, -1)
        for offset in range(0, end, CACHE_LINE_LANES):
            updated = add_scaled(load_cache_line(solution, offset), load_cache_line(pivot_row, offset), negated)
            store_vector(solution, offset, updated)
