"""Searches in inverted lists: a radius search for duplicate rows, and an approximate nearest-centre search."""

from dataclasses import dataclass

import numpy as np

from sofia_py.features.distances.quantised import (
    SCREEN_BATCH_ROWS,
    QuantizedPanels,
    ScreenedSearch,
    compute_lower_bounds,
    multiply_quantized_panels,
    refine_candidates,
    supports_int8,
)
from sofia_py.features.distances.search import allocate_top_k, get_worst_distance, unpack_top_k
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, group_by_label, lengths_to_offsets
from sofia_py.runtime.jit.array_types import (
    Array,
    Bytes,
    FloatMatrix,
    Floats,
    Indices,
    Int32Matrix,
    IntMatrix,
    Ints,
    ShortMatrix,
    f32,
    u64,
)
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import MASK_LANES, count_trailing_zeros, mask_lanes_at_most, prefetch
from sofia_py.runtime.jit.simd import (
    PANEL_COLUMNS,
    PANEL_ROWS,
    add_squared_differences,
    allocate_padded_zeros,
    broadcast_scalar,
    load_vector,
    store_vector,
)
from sofia_py.runtime.threads import map_in_order

NO_ROW = 2**62  # The row index that means no match.

_CHECK_COLUMNS = 16  # Most pairs exceed the radius within a few columns, so partial sums are checked this often.
_HALF_LANES = MASK_LANES // 2  # The floats in one SIMD vector.
# Queries are scattered in memory, so the first columns of an upcoming query are prefetched.
_PREFETCH_DISTANCE, _PREFETCH_COLUMNS = 2, 96
_TASK_COUNT = 32  # The number of tasks that threads share.
# An empty top-k entry must compare as a finite distance, so that any centre replaces it.
_EMPTY_DISTANCE_BITS = int(np.float32(3e38).view(np.int32))


@dataclass(frozen=True)
class InvertedLists:
    """Rows grouped by cluster, in input order within each cluster."""

    matrix: Matrix
    row_indices: Ints  # Each row's position in the whole input.
    offsets: Ints  # Cluster j has the rows from `offsets[j]` up to `offsets[j + 1]`.

    def filter_rows(self, is_retained: Array) -> InvertedLists:
        """Return the lists with only the rows where the boolean array `is_retained` is true."""
        selected = np.flatnonzero(is_retained)
        matrix = self.matrix if is_retained.all() else self.matrix[selected]
        return InvertedLists(matrix, self.row_indices[selected], lengths_to_offsets(is_retained)[self.offsets])


def find_earliest_in_radius(
    lists: InvertedLists, queries: InvertedLists, probes: IntMatrix, squared_radius: float
) -> Ints:
    """Return, for each query, the index of the earliest preceding row within `squared_radius`, or NO_ROW.

    `probes` has one row per query, with the clusters to search, padded with -1.
    """
    earliest = np.full(len(probes), NO_ROW)
    if isinstance(lists.matrix, SparseMatrix):
        rows = *_get_csr_arrays(lists), lists.offsets, np.ones(len(lists.row_indices), np.uint8)
        arguments = *rows, *_get_csr_arrays(queries), probes, squared_radius, False, earliest
        chunks = np.array_split(np.arange(len(probes)), _TASK_COUNT)
        list(map_in_order(lambda chunk: _search_pairs(chunk, *arguments), chunks))
        return earliest

    # Group the (query, cluster) pairs by cluster.
    pair_queries = np.nonzero(probes >= 0)[0]
    clusters = probes[probes >= 0]
    pair_queries = pair_queries[np.argsort(clusters.astype(np.min_scalar_type(len(lists.offsets))), kind="stable")]
    pair_offsets = lengths_to_offsets(np.bincount(clusters, minlength=len(lists.offsets) - 1))
    matches = np.full(len(pair_queries), NO_ROW)

    list_rows, query_rows = as_dense(lists.matrix), as_dense(queries.matrix)

    def search_clusters(chunk: Ints) -> None:
        scratch = np.zeros(lists.matrix.shape[1] * MASK_LANES, np.float32), np.empty(MASK_LANES, np.float32)
        query_arrays = query_rows, queries.row_indices, pair_offsets, pair_queries
        _search_panels(
            chunk, list_rows, lists.row_indices, lists.offsets, *query_arrays, squared_radius, *scratch, matches
        )

    list(map_in_order(search_clusters, np.array_split(np.flatnonzero(np.diff(pair_offsets)), _TASK_COUNT)))
    matched = np.flatnonzero(matches != NO_ROW)
    np.minimum.at(earliest, pair_queries[matched], matches[matched])
    return earliest


def find_earliest_retained(
    lists: InvertedLists, selected: Ints, probes: IntMatrix, squared_radius: float, is_retained: Array
) -> Ints:
    """Return the earliest retained row within `squared_radius` of each `selected` row of `lists`, or NO_ROW.

    The rows are processed in order. One with no match is itself marked in `is_retained`.
    """
    earliest, rows = np.full(len(probes), NO_ROW), _get_csr_arrays(lists)
    _search_pairs(
        selected, *rows, lists.offsets, is_retained.view(np.uint8), *rows, probes, squared_radius, True, earliest
    )
    return earliest[selected]


def _get_csr_arrays(lists: InvertedLists) -> tuple[Ints, Indices, Floats, Ints]:
    """Return `indptr`, `indices`, `values` and `row_indices`. For dense rows, `indices` is empty."""
    matrix = lists.matrix
    if isinstance(matrix, SparseMatrix):
        return matrix.indptr, matrix.indices, matrix.values, lists.row_indices
    return np.arange(len(matrix) + 1) * matrix.shape[1], np.empty(0, np.uint32), matrix.ravel(), lists.row_indices


@kernel(fastmath=True)
def _search_panels(
    clusters: Ints,
    rows: FloatMatrix,
    row_indices: Ints,
    offsets: Ints,
    queries: FloatMatrix,
    query_row_indices: Ints,
    pair_offsets: Ints,
    pair_queries: Ints,
    squared_radius: float,
    panel: Floats,
    sums: Floats,
    matches: Ints,
) -> None:
    """Compare each query with MASK_LANES rows at once. `panel` holds them by column, and is filled on demand."""
    width = rows.shape[1]
    for cluster in clusters:
        for first in range(offsets[cluster], offsets[cluster + 1], MASK_LANES):
            count, packed_columns = min(MASK_LANES, offsets[cluster + 1] - first), 0
            lane_mask = ~u64(0) >> u64(MASK_LANES - count)
            for pair in range(pair_offsets[cluster], pair_offsets[cluster + 1]):
                upcoming_query = queries[pair_queries[min(pair + _PREFETCH_DISTANCE, len(pair_queries) - 1)]]
                for column in range(0, min(packed_columns, _PREFETCH_COLUMNS), _CHECK_COLUMNS):
                    prefetch(upcoming_query, column)
                query, query_row_index = queries[pair_queries[pair]], query_row_indices[pair_queries[pair]]
                if matches[pair] != NO_ROW or row_indices[first] >= query_row_index:
                    continue
                low = high = broadcast_scalar(f32(0))
                match_mask, summed_columns = lane_mask, 0
                while match_mask and summed_columns < width:
                    stop = min(summed_columns + _CHECK_COLUMNS, width)
                    if packed_columns < stop:
                        for lane in range(count):
                            for column in range(packed_columns, stop):
                                panel[u64(column * MASK_LANES + lane)] = rows[u64(first + lane), u64(column)]
                        packed_columns = stop
                    for column in range(summed_columns, stop):
                        value = query[u64(column)]
                        offset = column * MASK_LANES
                        low = add_squared_differences(low, load_vector(panel, offset), value)
                        high = add_squared_differences(high, load_vector(panel, offset + _HALF_LANES), value)
                    store_vector(sums, 0, low)
                    store_vector(sums, _HALF_LANES, high)
                    match_mask, summed_columns = lane_mask & mask_lanes_at_most(sums, 0, f32(squared_radius)), stop
                    if match_mask and row_indices[first + count_trailing_zeros(match_mask)] >= query_row_index:
                        match_mask = u64(0)
                if match_mask:
                    matches[pair] = row_indices[first + count_trailing_zeros(match_mask)]


@kernel(fastmath=True)
def _search_pairs(
    selected: Ints,
    indptr: Ints,
    indices: Indices,
    values: Floats,
    row_indices: Ints,
    offsets: Ints,
    is_retained: Bytes,
    query_indptr: Ints,
    query_indices: Indices,
    query_values: Floats,
    query_row_indices: Ints,
    probes: IntMatrix,
    squared_radius: float,
    update_retained: bool,
    earliest: Ints,
) -> None:
    for query in selected:
        start, stop, best = query_indptr[query], query_indptr[query + 1], query_row_indices[query]
        entry_indices, entry_values = query_indices[start:stop], query_values[start:stop]
        for cluster in probes[query]:
            row = offsets[cluster]
            while cluster >= 0 and row < offsets[cluster + 1] and row_indices[row] < best:
                start, stop = indptr[row], indptr[row + 1]
                if is_retained[row] and _is_within_radius(
                    entry_indices, entry_values, indices[start:stop], values[start:stop], squared_radius
                ):
                    best = earliest[query] = row_indices[row]
                row += 1
        if update_retained:
            is_retained[query] = earliest[query] == NO_ROW


@inline
def _is_within_radius(
    indices: Indices, values: Floats, other_indices: Indices, other_values: Floats, squared_radius: float
) -> bool:
    total, i, j = f32(0), 0, 0
    if len(indices) < len(values):  # The rows are dense.
        while total <= f32(squared_radius) and i < len(values):
            for column in range(u64(i), u64(min(i + 2 * _CHECK_COLUMNS, len(values)))):
                total += (values[column] - other_values[column]) * (values[column] - other_values[column])
            i += 2 * _CHECK_COLUMNS
        return total <= f32(squared_radius)
    while total <= f32(squared_radius) and (i < len(values) or j < len(other_values)):
        advance_i = j == len(other_values) or (i < len(values) and indices[i] <= other_indices[j])
        advance_j = i == len(values) or (j < len(other_values) and other_indices[j] <= indices[i])
        difference = (values[i] if advance_i else f32(0)) - (other_values[j] if advance_j else f32(0))
        total += difference * difference
        i, j = i + advance_i, j + advance_j
    return total <= f32(squared_radius)


class ProbedSearch(ScreenedSearch):
    """Approximate search: each row probes only its nearest lists of centres. Within those the result is exact."""

    def __init__(self, centres: FloatMatrix, list_centres: FloatMatrix, probes: int) -> None:
        super().__init__(centres)
        labels = ScreenedSearch(list_centres).find_nearest(centres)[0]
        nonempty, labels = np.unique(labels, return_inverse=True)
        self.coarse_search = ScreenedSearch(list_centres[nonempty], is_approximate=True)
        self.probe_count = min(probes, len(nonempty))
        members, offsets = group_by_label(labels, len(nonempty))
        # Each list starts a new panel. The unused lanes of its last panel are never read.
        is_int8, self.list_sizes = supports_int8(self.width), np.diff(offsets)
        lane_count = PANEL_COLUMNS * (1 + is_int8)
        self.panel_offsets = lengths_to_offsets(-(-self.list_sizes // lane_count))
        self.centre_indices = np.zeros(self.panel_offsets[-1] * lane_count, np.int64)
        list_shifts = self.panel_offsets[:-1] * lane_count - offsets[:-1]
        self.centre_indices[np.arange(self.k) + np.repeat(list_shifts, self.list_sizes)] = members
        self.list_panels = QuantizedPanels(centres[self.centre_indices], self.origin, is_int8)

    def find_k_nearest(self, rows: Matrix, count: int) -> tuple[IntMatrix, FloatMatrix]:
        if count > self.probe_count:  # The probed lists might hold too few centres.
            return super().find_k_nearest(rows, count)
        rows, quantized = as_dense(self._validate_rows(rows)), self.list_panels
        probed_lists = self.coarse_search.find_k_nearest(rows, self.probe_count)[0]
        probe_order, probe_offsets = group_by_label(probed_lists.ravel(), len(self.list_sizes))
        probe_rows = probe_order // self.probe_count
        pairs, row_stats = quantized.quantize_rows(rows)
        max_list_width = np.diff(self.panel_offsets).max() * PANEL_COLUMNS
        products = allocate_padded_zeros((SCREEN_BATCH_ROWS, max_list_width + 1), np.int32)
        gathered = np.zeros((SCREEN_BATCH_ROWS, pairs.shape[1]), np.int32)
        scratch = gathered, products, products.view(np.int16), np.empty(self.list_sizes.max(), np.float32)
        list_arrays = self.centres, self.centre_indices, self.panel_offsets, self.list_sizes
        panel_arrays = quantized.panels, quantized.stats, quantized.max_relative_error, quantized.is_int8
        top_k = allocate_top_k(len(rows), count, _EMPTY_DISTANCE_BITS)
        _probe_lists(rows, pairs, row_stats, probe_rows, probe_offsets, *list_arrays, *panel_arrays, *scratch, top_k)
        return unpack_top_k(top_k)


@kernel(fastmath=True)
def _probe_lists(
    rows: FloatMatrix,
    pairs: Int32Matrix,
    row_stats: FloatMatrix,
    probe_rows: Ints,
    probe_offsets: Ints,
    centres: FloatMatrix,
    centre_indices: Ints,
    panel_offsets: Ints,
    list_sizes: Ints,
    panels: Int32Matrix,
    centre_stats: FloatMatrix,
    centre_error: float,
    is_int8: bool,
    gathered: Int32Matrix,
    products: Int32Matrix,
    int16_products: ShortMatrix,
    bound_buffer: Floats,
    top_k: IntMatrix,
) -> None:
    """Process one list at a time, so that its panels stay in cache for all the rows that probe it."""
    for j in range(len(list_sizes)):
        list_panels, bounds = panels[panel_offsets[j] : panel_offsets[j + 1]], bound_buffer[: list_sizes[j]]
        start = panel_offsets[j] * PANEL_COLUMNS * (1 + is_int8)
        for first in range(probe_offsets[j], probe_offsets[j + 1], SCREEN_BATCH_ROWS):
            batch = probe_rows[first : min(first + SCREEN_BATCH_ROWS, probe_offsets[j + 1])]
            for position, i in enumerate(batch):
                source, target = pairs[i], gathered[position]
                for column in range(len(source)):
                    target[column] = source[column]
            padded = gathered[: len(batch) + -len(batch) % PANEL_ROWS]
            if is_int8:
                multiply_quantized_panels(padded, list_panels, products, pairs.shape[1], True)
            else:
                multiply_quantized_panels(padded, list_panels, products, pairs.shape[1], False)
            for position, i in enumerate(batch):
                row_products = products[position], int16_products[position]
                min_bound = compute_lower_bounds(
                    row_products, is_int8, row_stats, i, centre_stats, start, centre_error, bounds
                )
                if min_bound <= get_worst_distance(top_k[i]):
                    refine_candidates(rows[i], centres, centre_indices[start:], bounds, min_bound, 3.4e38, top_k[i])
