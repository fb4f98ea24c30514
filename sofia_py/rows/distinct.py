"""Unique feature ids, row hashing and deduplication, and microaggregation of rows for models that store none."""

import numpy as np

from sofia_py.rows import MIN_GROUP_ROWS
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, as_sparse
from sofia_py.runtime.jit.array_types import (
    Array,
    Doubles,
    FloatMatrix,
    Floats,
    Indices,
    Int32Matrix,
    Ints,
    UInt64s,
    u32,
    u64,
)
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import float_to_bits
from sofia_py.runtime.threads import map_in_order

_HASH_BATCH_BYTES = 1 << 17  # Small enough to stay in cache.


def find_unique_ids(ids: Indices) -> Indices:
    """Return the ascending unique `ids`. Sorting is several times as fast as `np.unique` on 32-bit integers."""
    ordered = np.sort(ids)
    return np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])


class IdSet:
    """A growing set of ids. New ids are buffered until they outnumber the old, to avoid sorting for each block."""

    def __init__(self) -> None:
        self._parts: list[Indices] = [np.empty(0, np.uint32)]
        self._pending_count = 0

    def add_ids(self, ids: Indices) -> None:
        if len(ids):
            self._parts.append(ids)
            self._pending_count += len(ids)
            if self._pending_count > len(self._parts[0]):
                self.to_array()

    def to_array(self) -> Indices:
        """Return the ascending unique ids added so far."""
        self._parts, self._pending_count = [find_unique_ids(np.concatenate(self._parts))], 0
        return self._parts[0]


def sample_distinct_rows(
    matrix: Matrix,
    max_count: int,
    rng: np.random.Generator,
    excluded: FloatMatrix | None = None,
    weights: Doubles | None = None,
) -> Ints:
    """Return, in random order, the indices of up to `max_count` rows that differ from each other and `excluded`.

    With `weights`, which must be positive, each successive row is drawn in proportion to its weight.
    """
    seen, indices = set[bytes](), list[int]()
    if excluded is not None:
        comparable = as_sparse(excluded) if isinstance(matrix, SparseMatrix) else excluded
        seen.update(_encode_row(comparable[row : row + 1]) for row in range(len(excluded)))
    order = rng.permutation(len(matrix)) if weights is None else np.argsort(rng.exponential(1 / weights))
    for row in order:
        if len(indices) == max_count:
            break
        if (key := _encode_row(matrix[row : row + 1])) not in seen:
            seen.add(key)
            indices.append(row)
    return np.array(indices, np.int64)


def hash_rows(matrix: Matrix) -> UInt64s:
    """Return a 64-bit hash of each row, shape (rows,). Equal rows have equal hashes."""
    hashes = np.empty(len(matrix), np.uint64)
    batch_rows = max(1, _HASH_BATCH_BYTES * len(matrix) // max(matrix.nbytes, 1))
    for start in range(0, len(matrix), batch_rows):
        rows = as_sparse(matrix[start : start + batch_rows])
        entry_hashes = mix_hashes(rows.indices.astype(np.uint64) << np.uint64(32) | rows.values.view(np.uint32))
        sums = np.concatenate([np.zeros(1, np.uint64), (entry_hashes * (rows.values != 0)).cumsum()])
        hashes[start : start + batch_rows] = np.diff(sums[rows.indptr])
    return hashes


def mix_hashes(words: UInt64s) -> UInt64s:
    """Return the SplitMix64 finaliser of `words`, which is a bijection."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)


def _encode_row(row: Matrix) -> bytes:
    if isinstance(row, SparseMatrix):
        return row.indices[row.values != 0].tobytes() + row.values[row.values != 0].tobytes()
    return (row + 0).tobytes()  # Adding 0 turns -0 into 0.


def merge_duplicate_rows(matrix: Matrix, weights: Doubles | None, rng: np.random.Generator) -> tuple[Ints, Doubles]:
    """Return the index of one row per group of duplicates, and the group's total weight. Omit groups of weight 0.

    The groups are ordered by a random hash, so the result does not depend on the row order, or on whether rows are
    repeated or weighted.
    """
    hashes = np.empty(len(matrix), np.uint64)
    keys = rng.integers(2**64, size=matrix.shape[1], dtype=np.uint64)
    if isinstance(matrix, SparseMatrix):
        _hash_sparse_rows(matrix.indptr, matrix.indices, matrix.values, keys, hashes)
    else:
        batch_rows = 1 + _HASH_BATCH_BYTES * 8 // max(matrix[:1].nbytes, 1)

        def hash_batch(start: int) -> None:
            batch = slice(start, start + batch_rows)
            _hash_dense(as_dense(matrix[batch]).view(np.int32), keys, hashes[batch])

        list(map_in_order(hash_batch, range(0, len(matrix), batch_rows)))
    order = np.argsort(hashes)
    hashes = hashes[order]
    is_first = np.append(True, hashes[1:] != hashes[:-1])
    group_indices = np.cumsum(is_first) - 1
    totals = np.bincount(group_indices, None if weights is None else weights[order]).astype(np.float64)
    return order[is_first][totals > 0], totals[totals > 0]


@kernel()
def _hash_dense(rows: Int32Matrix, keys: UInt64s, hashes: UInt64s) -> None:
    for i in range(len(rows)):
        total = u64(0)
        for j in range(len(keys)):
            bits = u64(u32(rows[i, j])) if rows[i, j] != -(2**31) else u64(0)  # -0 is 0.
            total += _scramble_word(bits ^ keys[j])
        hashes[i] = total


@kernel()
def _hash_sparse_rows(indptr: Ints, indices: Indices, values: Floats, keys: UInt64s, hashes: UInt64s) -> None:
    for i in range(len(hashes)):
        total = u64(0)
        for entry in range(u64(indptr[i]), u64(indptr[i + 1])):
            if values[entry] != 0:
                total += _scramble_word(u64(u32(float_to_bits(values[entry]))) ^ keys[indices[entry]])
        hashes[i] = total


@inline
def _scramble_word(word: int) -> int:
    word *= u64(0xBF58476D1CE4E5B9)
    return (word ^ word >> u64(32)) * u64(0x94D049BB133111EB)


def compute_group_means(points: Array, max_count: int) -> Array:
    """Return the means of up to `max_count` compact groups of equal size, shape (groups, columns).

    A group has at least MIN_GROUP_ROWS rows, if `points` has that many. This is microaggregation, by recursive
    bisection along the direction of greatest spread.
    """
    group_count = min(max_count, len(points) // MIN_GROUP_ROWS)
    mean = points.mean(axis=0, dtype=np.float64).astype(points.dtype)
    if group_count <= 1:
        return mean[None]
    centred = points - mean
    farthest = centred[np.einsum("ij,ij->i", centred, centred).argmax()]
    direction = np.sign(centred @ farthest) @ centred  # One step of a power iteration.
    order, split = np.argsort(centred @ direction, kind="stable"), len(points) * (group_count // 2) // group_count
    del centred, farthest
    lower = compute_group_means(points[order[:split]], group_count // 2)
    upper = compute_group_means(points[order[split:]], group_count - group_count // 2)
    return np.vstack([lower, upper])


def anonymise_rare_values(values: Array) -> Array:
    """Return `values` sorted, with those that occur under MIN_GROUP_ROWS times replaced by a local mean."""
    distinct, counts = np.unique(values, return_counts=True)
    ascending = distinct.repeat(counts)
    return np.where((counts >= MIN_GROUP_ROWS).repeat(counts), ascending, compute_run_means(ascending))


def compute_run_means(ascending: Array) -> Array:
    """Return `ascending` with each value replaced by the mean of its run of at least MIN_GROUP_ROWS values."""
    runs = np.arange(len(ascending)) * max(len(ascending) // MIN_GROUP_ROWS, 1) // max(len(ascending), 1)
    return (np.bincount(runs, ascending) / np.bincount(runs))[runs]
