"""Squared distances from sparse rows to dense centres, and from any rows to sparse centres by an inverted index."""

from typing import NamedTuple

import numpy as np

from sofia_py.features.distances.search import (
    CANCELLATION_RATIO,
    CentreSearch,
    DenseCentresSearch,
    compute_recheck_threshold,
    find_nearest_in_row,
)
from sofia_py.rows.matrix import (
    Matrix,
    SparseMatrix,
    as_sparse,
    compute_squared_norms,
    lengths_to_offsets,
    multiply_row,
    sum_squares,
)
from sofia_py.runtime.jit.array_types import Array, Doubles, FloatMatrix, Floats, Indices, Ints, f32, f64, i64, u32, u64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import MASK_LANES, count_trailing_zeros, prefetch
from sofia_py.runtime.jit.linalg import find_minimum, mask_at_most
from sofia_py.runtime.jit.simd import FLOAT32_LANES, add_scaled, allocate_padded_zeros, load_vector, store_vector

# One posting costs as much time as this many table values, in cache and out of cache.
_CACHED_VALUES_PER_POSTING, _UNCACHED_VALUES_PER_POSTING = 16, 4
_CACHE_BYTES = 8 << 20
_PREFETCH_STREAMS = 8  # The hardware prefetcher tracks about this many rows of the table at a time.
IN_POSTINGS = 2**32 - 1


class SparseRowsSearch(DenseCentresSearch):
    """Each non-zero selects a row of the transposed centres, so the cost is independent of the width.

    Centre j is `transposed[:, j] * scales[j]`, so that training can update it by writing few values.
    """

    def __init__(self, centres: FloatMatrix) -> None:
        super().__init__(centres)
        self.transposed = np.array(centres.T, order="C")
        self.squared_norms = np.einsum("ij,ij->i", centres, centres, dtype=np.float64)  # Before scaling.
        self.scales = np.ones(self.k)

    def update_centres(self, centre_indices: Ints, centres: FloatMatrix) -> None:
        self.transposed[:, centre_indices] = centres.T
        self.squared_norms[centre_indices] = np.einsum("ij,ij->i", centres, centres, dtype=np.float64)

    def _compute_distances(self, rows: SparseMatrix, out: FloatMatrix, labels: Ints, min_distances: Floats) -> None:
        centres = self.transposed, self.squared_norms, self.scales
        _compute_transposed_distances(rows.indptr, rows.indices, rows.values, *centres, out, labels, min_distances)


@kernel(fastmath=True)
def _compute_transposed_distances(
    indptr: Ints,
    indices: Indices,
    values: Floats,
    transposed: FloatMatrix,
    squared_norms: Doubles,
    scales: Doubles,
    out: FloatMatrix,
    labels: Ints,
    min_distances: Floats,
) -> None:
    for i in range(len(indptr) - 1):
        start, stop = indptr[i], indptr[i + 1]
        distances = out[min(i, len(out) - 1)]
        row_columns, row_values = indices[start:stop], values[start:stop]
        best = compute_sparse_distances(row_columns, row_values, transposed, squared_norms, scales, distances)
        if len(labels):
            labels[i], min_distances[i] = best, distances[best]


@inline
def compute_sparse_distances(
    indices: Indices, values: Floats, transposed: FloatMatrix, squared_norms: Doubles, scales: Doubles, out: Floats
) -> int:
    """Write one sparse row's squared distances into `out`, and return the index of the nearest centre."""
    multiply_row(indices, values, transposed, out)
    row_squared_norm = sum_squares(values)
    for j in range(len(out)):
        out[j] = abs(row_squared_norm + scales[j] * (scales[j] * squared_norms[j] - 2 * out[j]))
    threshold = compute_recheck_threshold(find_minimum(out), row_squared_norm)
    best, best_distance = 0, f32(3e38)
    for start in range(0, len(out), MASK_LANES):
        recheck_mask = mask_at_most(out, start, threshold)
        while recheck_mask:
            j = start + count_trailing_zeros(recheck_mask)
            recheck_mask &= recheck_mask - u64(1)
            partial_distance = partial_norm = 0.0
            for entry in range(len(indices)):
                coordinate = f64(transposed[indices[entry], j])
                partial_distance += (values[entry] - coordinate * scales[j]) ** 2
                partial_norm += coordinate * coordinate
            remainder = squared_norms[j] - partial_norm  # The centre's other columns. A rounding residue is ignored.
            out[j] = (
                partial_distance + remainder * scales[j] ** 2 if remainder > 1e-14 * partial_norm else partial_distance
            )
            if out[j] < best_distance:
                best, best_distance = j, out[j]
    return best


class InvertedIndex(NamedTuple):
    """The clusters that use each column, for multiplying a sparse row by all clusters. Kernels take it as `*index`.

    A frequent column is a row of a dense table, with a value per cluster, which one SIMD loop adds to all products.
    A rare column has a posting list of the rows that use it. So memory is proportional to the non-zeros.
    Posting p belongs to the cluster `labels[posting_rows[p]]`.
    """

    slots: Indices  # For each column: its row of the table, or IN_POSTINGS.
    table: FloatMatrix  # The clusters' sums. Each row has at least one padding value.
    offsets: Ints  # Of each column's postings.
    posting_rows: Indices
    posting_values: Floats
    labels: Indices  # The label k marks a row that is in no cluster.

    @staticmethod
    def from_rows(rows: SparseMatrix, row_indices: Ints, weights: Doubles, labels: Ints, k: int) -> InvertedIndex:
        """Return the index of each cluster's weighted sum of rows. `weights` and `labels` align with `row_indices`."""
        counts = count_column_nonzeros(rows, row_indices)
        frequent = np.flatnonzero(counts * _CACHED_VALUES_PER_POSTING > k)
        cache_capacity = _CACHE_BYTES // (4 * (k + FLOAT32_LANES))
        capacity = max(cache_capacity, int((counts[frequent] * _UNCACHED_VALUES_PER_POSTING > k).sum()))
        if len(frequent) > capacity:
            frequent = frequent[np.argsort(-counts[frequent], kind="stable")[:capacity]]
        slots = np.full(rows.width, IN_POSTINGS, np.uint32)
        slots[frequent], counts[frequent] = np.arange(len(frequent)), 0
        offsets = lengths_to_offsets(counts)
        posting_arrays = np.empty(offsets[-1], np.uint32), np.empty(offsets[-1], np.float32)
        table = allocate_padded_zeros((len(frequent), k + 1))
        index = InvertedIndex(slots, table, offsets, *posting_arrays, labels.astype(np.uint32))
        _fill_index(
            rows.indptr, rows.indices, rows.values, row_indices, weights, *index._replace(offsets=offsets.copy())
        )
        return index

    def allocate_scratch(self, rows: SparseMatrix) -> tuple[Floats, Indices, Floats]:
        """Return the scratch arrays that `multiply_row_by_index` needs for any row of `rows`."""
        max_nonzeros = int(np.diff(rows.indptr).max(initial=0))
        entries = np.empty(2 * max_nonzeros + 2, np.uint32), np.empty(2 * max_nonzeros + 2, np.float32)
        return allocate_padded_zeros(self.table.shape[1:]), *entries


def count_column_nonzeros(rows: SparseMatrix, row_indices: Ints) -> Ints:
    """Return how many of the rows at `row_indices` use each column: shape (width,)."""
    counts = np.zeros(rows.width, np.int64)
    _count_nonzeros(rows.indptr, rows.indices, row_indices, counts)
    return counts


@kernel()
def _count_nonzeros(indptr: Ints, indices: Indices, row_indices: Ints, counts: Ints) -> None:
    for row in row_indices:
        for entry in range(u64(indptr[row]), u64(indptr[row + 1])):
            counts[indices[entry]] += 1


@kernel(fastmath=True)
def _fill_index(
    indptr: Ints,
    indices: Indices,
    values: Floats,
    row_indices: Ints,
    weights: Doubles,
    slots: Indices,
    table: FloatMatrix,
    ends: Ints,
    posting_rows: Indices,
    posting_values: Floats,
    labels: Indices,
) -> None:
    for i, row in enumerate(row_indices):
        for entry in range(u64(indptr[row]), u64(indptr[row + 1])):
            column, value = indices[entry], f32(weights[i]) * values[entry]
            if slots[column] == IN_POSTINGS:
                posting_rows[u64(ends[column])], posting_values[u64(ends[column])] = i, value
                ends[column] += 1
            else:
                table[slots[column], labels[i]] += value


@inline
def multiply_row_by_index(
    indices: Indices, values: Floats, index: tuple[Array, ...], scratch: tuple[Floats, Indices, Floats]
) -> int:
    """Write a row's dot product with each cluster's sum into the first array of `scratch`.

    Return how many of the row's entries are in the table. The other two arrays start with their slots and values.
    """
    slots, table, offsets, posting_rows, posting_values, labels = index
    products, positions, factors = scratch
    # Each entry is written to both halves of the scratch, because a branch here would be mispredicted.
    frequent, rare = u64(0), u64(len(positions) >> 1)
    for entry in range(u64(len(indices))):
        slot = slots[indices[entry]]
        positions[frequent], factors[frequent] = slot, values[entry]
        positions[rare], factors[rare] = indices[entry], values[entry]
        frequent, rare = frequent + u64(slot != IN_POSTINGS), rare + u64(slot == IN_POSTINGS)
    for entry in range(u64(len(positions) >> 1), rare):  # Prefetch postings while the table is summed.
        first = offsets[positions[entry]]
        if first < len(posting_rows):
            prefetch(posting_rows, first)
            prefetch(posting_values, first)
    for j in range(len(products)):
        products[j] = 0
    for start in range(0, i64(frequent), _PREFETCH_STREAMS):
        _add_table_rows(table, positions[:frequent][start : start + _PREFETCH_STREAMS], factors[start:], products)
    for entry in range(u64(len(positions) >> 1), rare):
        column, factor = positions[entry], factors[entry]
        for posting in range(u64(offsets[column]), u64(offsets[column + u32(1)])):
            products[labels[posting_rows[posting]]] += factor * posting_values[posting]
    return frequent


@inline
def _add_table_rows(table: FloatMatrix, slots: Indices, factors: Floats, out: Floats) -> None:
    """Add scaled table rows to `out`, keeping two SIMD vectors of sums in registers."""
    for start in range(0, len(out), 2 * FLOAT32_LANES):
        second_start = min(start + FLOAT32_LANES, len(out) - FLOAT32_LANES)  # An odd last vector is summed twice.
        first, second = load_vector(out, start), load_vector(out, second_start)
        for entry in range(u64(len(slots))):
            row = table[slots[entry]]
            first = add_scaled(first, load_vector(row, start), factors[entry])
            second = add_scaled(second, load_vector(row, second_start), factors[entry])
        store_vector(out, start, first)
        store_vector(out, second_start, second)


class SparseCentresSearch(CentreSearch):
    """For sparse centres: ‖x‖² − 2x·c + ‖c‖², with the products from an inverted index."""

    def __init__(self, centres: SparseMatrix) -> None:
        super().__init__(centres)
        self.centres, self.squared_norms = centres, compute_squared_norms(centres)
        indices = np.arange(self.k)
        self.index = InvertedIndex.from_rows(centres, indices, np.ones(self.k), indices, self.k)

    def compute_products(self, rows: Matrix) -> FloatMatrix:
        """Return the dot product of each row with each centre: shape (rows, k)."""
        rows, out = as_sparse(self._validate_rows(rows)), np.empty((len(rows), self.k), np.float32)
        _multiply_rows(rows.indptr, rows.indices, rows.values, *self.index, *self.index.allocate_scratch(rows), out)
        return out

    def _compute_distances(self, rows: Matrix, out: FloatMatrix, labels: Ints, min_distances: Floats) -> None:
        rows, centres = as_sparse(rows), self.centres
        row_arrays = rows.indptr, rows.indices, rows.values
        centre_arrays = centres.indptr, centres.indices, centres.values, self.squared_norms
        scratch = self.index.allocate_scratch(rows)
        _compute_indexed_distances(*row_arrays, *centre_arrays, *self.index, *scratch, out, labels, min_distances)


@kernel(fastmath=True)
def _multiply_rows(
    indptr: Ints,
    indices: Indices,
    values: Floats,
    slots: Indices,
    table: FloatMatrix,
    offsets: Ints,
    posting_rows: Indices,
    posting_values: Floats,
    clusters: Indices,
    products: Floats,
    positions: Indices,
    factors: Floats,
    out: FloatMatrix,
) -> None:
    index = slots, table, offsets, posting_rows, posting_values, clusters
    scratch = products, positions, factors
    for i, row in enumerate(out):
        multiply_row_by_index(indices[indptr[i] : indptr[i + 1]], values[indptr[i] : indptr[i + 1]], index, scratch)
        for j in range(len(row)):
            row[j] = products[j]


@kernel(fastmath=True)
def _compute_indexed_distances(
    indptr: Ints,
    indices: Indices,
    values: Floats,
    centre_indptr: Ints,
    centre_indices: Indices,
    centre_values: Floats,
    squared_norms: Floats,
    slots: Indices,
    table: FloatMatrix,
    offsets: Ints,
    posting_rows: Indices,
    posting_values: Floats,
    clusters: Indices,
    products: Floats,
    positions: Indices,
    factors: Floats,
    out: FloatMatrix,
    labels: Ints,
    min_distances: Floats,
) -> None:
    index = slots, table, offsets, posting_rows, posting_values, clusters
    scratch = products, positions, factors
    for i in range(len(indptr) - 1):
        row = indices[indptr[i] : indptr[i + 1]], values[indptr[i] : indptr[i + 1]]
        multiply_row_by_index(row[0], row[1], index, scratch)
        distances, row_squared_norm = out[min(i, len(out) - 1)], f32(sum_squares(row[1]))
        for j in range(len(distances)):
            distances[j] = abs(row_squared_norm + (squared_norms[j] - f32(2) * products[j]))
        best, distance = find_nearest_in_row(distances)
        if distance < CANCELLATION_RATIO * row_squared_norm:
            for j in range(len(distances)):
                if distances[j] < CANCELLATION_RATIO * row_squared_norm:
                    start, stop = centre_indptr[j], centre_indptr[j + 1]
                    distances[j] = _compute_merged_distance(
                        row, (centre_indices[start:stop], centre_values[start:stop])
                    )
            best, distance = find_nearest_in_row(distances)
        if len(labels):
            labels[i], min_distances[i] = best, distance


@inline
def _compute_merged_distance(row: tuple[Indices, Floats], centre: tuple[Indices, Floats]) -> float:
    """Return the squared distance between two sparse vectors, by merging their entries."""
    total, position = 0.0, 0
    for entry in range(len(centre[0])):
        while position < len(row[0]) and row[0][position] < centre[0][entry]:
            total, position = total + f64(row[1][position]) ** 2, position + 1
        difference = f64(centre[1][entry])
        if position < len(row[0]) and row[0][position] == centre[0][entry]:
            difference, position = difference - row[1][position], position + 1
        total += difference * difference
    return total + sum_squares(row[1][position:])
