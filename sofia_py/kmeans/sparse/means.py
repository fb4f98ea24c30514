"""Cluster means of sparse rows, as sparse centres."""

import math
from dataclasses import dataclass, replace

import numpy as np

from sofia_py.kmeans.centres import AssignedBatch
from sofia_py.rows.matrix import SparseMatrix, group_by_label
from sofia_py.runtime.jit.array_types import Doubles, Floats, Indices, Ints, UInt64s, f32, u64
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.jit.intrinsics import bits_to_float, count_trailing_zeros, float_to_bits
from sofia_py.runtime.jit.linalg import find_top_k_threshold

_MIN_SUBNORMAL = float(np.finfo(np.float32).smallest_subnormal)


def compute_sparse_means(
    rows: SparseMatrix, row_indices: Ints, weights: Doubles, labels: Ints, k: int, max_nonzeros: float
) -> SparseMatrix:
    """Return the means, shape (k, width). If they could exceed `max_nonzeros` in total, keep their largest values."""
    members, offsets = group_by_label(labels, k)
    entry_counts = np.bincount(labels, np.diff(rows.indptr)[row_indices], k)
    limits = np.minimum(entry_counts, rows.width).astype(np.int64)
    if limits.sum() > max_nonzeros:
        # Allocate half of the non-zeros equally, so that a small cluster loses little, and half by size.
        quotas = 1 + max_nonzeros / 2 * (1 / k + entry_counts / entry_counts.sum())
        limits = np.minimum(limits, quotas).astype(np.int64)
    indptr, capacity = np.zeros(k + 1, np.int64), limits.sum() + min(int(entry_counts.max()), rows.width)
    indices, values = np.empty(capacity, np.uint32), np.empty(capacity, np.float32)
    scratch = np.zeros(rows.width), np.zeros(math.ceil(rows.width / 64), np.uint64)
    clusters = row_indices[members], weights[members], offsets, limits
    _compute_truncated_means(rows.indptr, rows.indices, rows.values, *clusters, *scratch, indptr, indices, values)
    return SparseMatrix(indptr, indices[: indptr[-1]], values[: indptr[-1]], rows.width)


@kernel()
def _compute_truncated_means(
    indptr: Ints,
    indices: Indices,
    values: Floats,
    row_indices: Ints,
    weights: Doubles,
    offsets: Ints,
    limits: Ints,
    sums: Doubles,
    column_mask: UInt64s,
    new_indptr: Ints,
    new_indices: Indices,
    new_values: Floats,
) -> None:
    """`column_mask` has one bit per column, so scanning it yields a centre's entries in sorted order."""
    for j in range(len(limits)):
        size, start, stop = 0.0, new_indptr[j], new_indptr[j]
        for i in range(offsets[j], offsets[j + 1]):
            size += weights[i]
            for entry in range(u64(indptr[row_indices[i]]), u64(indptr[row_indices[i] + 1])):
                column = u64(indices[entry])
                sums[column] += weights[i] * values[entry]
                column_mask[column >> u64(6)] |= u64(1) << (column & u64(63))
        for word in range(len(column_mask)):
            bits, column_mask[word] = column_mask[word], 0
            while bits:
                column, bits = u64(64 * word + count_trailing_zeros(bits)), bits & (bits - u64(1))
                new_indices[stop], new_values[stop] = column, sums[column] / size
                sums[column], stop = 0, stop + 1
        threshold, retained_count = find_top_k_threshold(new_values[start:stop], limits[j], f32(_MIN_SUBNORMAL))
        ties = limits[j] - retained_count  # Values just below the threshold tie; the first ones are kept.
        tie_value = bits_to_float(float_to_bits(threshold) - 1)
        for entry in range(start, stop):
            magnitude = abs(new_values[entry])
            if magnitude >= threshold or (ties > 0 and magnitude == tie_value and tie_value > 0):
                new_indices[start], new_values[start] = new_indices[entry], new_values[entry]
                start, ties = start + 1, ties - (magnitude < threshold)
        new_indptr[j + 1] = start


def restrict_to_support(assigned: AssignedBatch, centres: SparseMatrix) -> AssignedBatch:
    """Return `assigned` with columns replaced by positions in `centres.values`, dropping entries that have none."""
    rows = assigned.rows
    assert isinstance(rows, SparseMatrix)
    positions = np.empty_like(rows.indices)
    _find_support_positions(rows.indptr, rows.indices, assigned.labels, centres.indptr, centres.indices, positions)
    reindexed = SparseMatrix(rows.indptr, positions, rows.values, len(centres.values))
    return replace(assigned, rows=reindexed.filter_entries(positions < len(centres.values)))


@kernel()
def _find_support_positions(
    indptr: Ints, indices: Indices, labels: Ints, centre_indptr: Ints, centre_indices: Indices, positions: Indices
) -> None:
    for i, j in enumerate(labels):
        columns, row_positions = indices[indptr[i] : indptr[i + 1]], positions[indptr[i] : indptr[i + 1]]
        count = centre_indptr[j + 1] - centre_indptr[j]
        for entry in range(len(row_positions)):
            row_positions[entry] = centre_indptr[j]
        while count > 1:  # Run a row's binary searches in lockstep, so that their cache misses overlap.
            half = u64(count >> 1)
            for entry in range(len(row_positions)):
                row_positions[entry] += half * u64(centre_indices[row_positions[entry] + half] <= columns[entry])
            count -= count >> 1
        for entry in range(len(row_positions)):
            if not count or centre_indices[row_positions[entry]] != columns[entry]:
                row_positions[entry] = len(centre_indices)


@dataclass
class SupportSums:
    """`ClusterSums` restricted to each centre's existing columns, so that its size is known in advance."""

    sums: Doubles  # Aligned with the values of the centres.
    weights: Doubles
    objective: float = 0.0

    @staticmethod
    def create_zeros(k: int, nonzeros: int) -> SupportSums:
        return SupportSums(np.zeros(nonzeros), np.zeros(k))

    def __iadd__(self, other: AssignedBatch | SupportSums) -> SupportSums:
        if isinstance(other, SupportSums):
            self.sums += other.sums
            self.weights += other.weights
        else:
            rows, weights = other.rows, np.ones(len(other.labels)) if other.weights is None else other.weights
            assert isinstance(rows, SparseMatrix)
            np.add.at(self.sums, rows.indices, rows.values * weights.repeat(np.diff(rows.indptr)))
            np.add.at(self.weights, other.labels, weights)
        self.objective += other.objective
        return self

    def compute_means(self, centres: SparseMatrix) -> SparseMatrix:
        """Return the means, with the sparsity pattern of `centres`. An empty cluster keeps its centre."""
        weights = self.weights.repeat(np.diff(centres.indptr))
        return replace(centres, values=np.divide(self.sums, weights, centres.values.copy(), where=weights > 0))
