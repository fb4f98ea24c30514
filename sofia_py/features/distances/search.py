"""The interface of a nearest-centre search, and top-k selection on distances.

A top-k entry is one int64: the bits of a float32 distance above a centre index. Entries sort by distance, then index.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from sofia_py.rows.matrix import Matrix, as_float32
from sofia_py.runtime.jit.array_types import FloatMatrix, Floats, IntMatrix, Ints, f32, i64, u64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import MASK_LANES, bits_to_float, count_ones, count_trailing_zeros, float_to_bits
from sofia_py.runtime.jit.linalg import find_first_at_most, find_minimum, mask_at_most

_INFINITY_BITS = 0x7F800000
# A squared distance below this fraction of ‖x‖² loses too many digits to cancellation in ‖x‖² − 2x·c + ‖c‖².
CANCELLATION_RATIO = 1e-2
_NO_LABELS, _NO_DISTANCES = np.empty(0, np.int64), np.empty(0, np.float32)


class CentreSearch(ABC):
    """Centres in the memory layout of one search method."""

    scratch_rows = 1

    def __init__(self, centres: Matrix) -> None:
        self.k: int = centres.shape[0]
        self.width: int = centres.shape[1]

    def compute_squared_distances(self, rows: Matrix) -> FloatMatrix:
        """Return the squared distance from each row to each centre: shape (rows, k)."""
        distances = np.empty((len(rows), self.k), np.float32)
        self._compute_distances(self._validate_rows(rows), distances, _NO_LABELS, _NO_DISTANCES)
        return distances

    def find_nearest(self, rows: Matrix) -> tuple[Ints, Floats]:
        """Return each row's nearest centre (the lowest index on ties) and its squared distance: shapes (rows,)."""
        labels, min_distances = np.empty(len(rows), np.int64), np.empty(len(rows), np.float32)
        scratch = np.empty((max(1, min(self.scratch_rows, len(rows))), self.k), np.float32)
        self._compute_distances(self._validate_rows(rows), scratch, labels, min_distances)
        return labels, min_distances

    def find_k_nearest(self, rows: Matrix, count: int) -> tuple[IntMatrix, FloatMatrix]:
        """Return the indices and squared distances of the nearest centres, in order: shapes (rows, min(count, k))."""
        if count == 1:
            labels, min_distances = self.find_nearest(rows)
            return labels[:, None], min_distances[:, None]
        count = min(count, self.k)
        batch_rows = min(max(256, (1 << 19) // self.k), 1 + (1 << 22) // self.k)
        top_k = allocate_top_k(len(rows), count)
        for start in range(0, len(rows), batch_rows):
            batch = slice(start, start + batch_rows)
            distances = self.compute_squared_distances(rows[batch])
            _select_top_k_per_row(distances, allocate_fold_buffer(count), top_k[batch])
        top_k.sort()
        return unpack_top_k(top_k)

    def _validate_rows(self, rows: Matrix) -> Matrix:
        if rows.shape[1] != self.width:
            raise ValueError(f"rows must have {self.width} columns to match the centres, got {rows.shape[1]}")
        return as_float32(rows)

    @abstractmethod
    def _compute_distances(self, rows: Any, out: FloatMatrix, labels: Ints, min_distances: Floats) -> None:
        """Fill `out`, reusing its rows if it has fewer than `rows`. Fill `labels` and `min_distances` unless empty."""


class DenseCentresSearch(CentreSearch):
    @abstractmethod
    def update_centres(self, centre_indices: Ints, centres: FloatMatrix) -> None:
        """Replace the centres at `centre_indices` with the rows of `centres`."""


@inline
def find_nearest_in_row(distances: Floats) -> tuple[int, float]:
    """Return the index of the first minimum of `distances`, and its value."""
    minimum = find_minimum(distances)
    return find_first_at_most(distances, minimum), minimum


@inline
def compute_recheck_threshold(minimum: float, squared_norm: float) -> float:
    """Return the threshold up to which distances from ‖x‖² − 2x·c + ‖c‖² must be recomputed by subtraction.

    That sum has an error of about 1e-6 ‖x‖²: too much for a small distance, or for breaking near ties.
    """
    return max(f32(CANCELLATION_RATIO) * f32(squared_norm), minimum + f32(4e-6) * (minimum + f32(squared_norm)))


def allocate_top_k(row_count: int, count: int, distance_bits: int = _INFINITY_BITS + 1) -> IntMatrix:
    """Return empty top-k entries of shape (row_count, count), whose distance has the given float32 bits."""
    return np.full((row_count, count), distance_bits << 32)


def unpack_top_k(top_k: IntMatrix) -> tuple[IntMatrix, FloatMatrix]:
    """Return the centre indices and the distances of top-k entries, both with the shape of `top_k`."""
    return top_k & 2**32 - 1, (top_k >> 32).astype(np.int32).view(np.float32)


def allocate_fold_buffer(count: int) -> Floats:
    """Return scratch space for `bound_kth_smallest`: four slots per selected value, so that few share a slot."""
    return np.empty(MASK_LANES * -(-4 * count // MASK_LANES), np.float32)


@inline
def select_top_k(distances: Floats, fold_buffer: Floats, entries: Ints) -> bool:
    """Fill `entries` with the smallest distances and their indices, unsorted. Return whether all were filled.

    Keeping dozens of entries sorted would take a quarter of the time of a kriging search.
    """
    upper_bound = bound_kth_smallest(distances, len(entries), fold_buffer)
    entry_count, max_entry = 0, 0
    for start in range(0, len(distances), MASK_LANES):
        candidate_mask = mask_at_most(distances, start, upper_bound)
        while candidate_mask:
            index = start + count_trailing_zeros(candidate_mask)
            candidate_mask &= candidate_mask - u64(1)
            entry = i64(float_to_bits(distances[index])) << 32 | index
            if entry_count < len(entries):
                entries[entry_count] = entry
                entry_count += 1
                max_entry = max(max_entry, entry)
            elif entry < max_entry:
                evicted, max_entry = max_entry, 0
                for j in range(len(entries)):
                    entries[j] = entry if entries[j] == evicted else entries[j]
                    max_entry = max(max_entry, entries[j])
    return entry_count == len(entries)


@kernel()
def _select_top_k_per_row(distances: FloatMatrix, fold_buffer: Floats, top_k: IntMatrix) -> None:
    for i in range(len(distances)):
        select_top_k(distances[i], fold_buffer, top_k[i])


@inline
def bound_kth_smallest(row: Floats, count: int, fold_buffer: Floats) -> float:
    """Return a tight upper bound on the `count`-th smallest value of `row`, which must be non-negative."""
    fold_buffer = fold_buffer[: len(row)]
    for j in range(len(fold_buffer)):
        fold_buffer[j] = row[j]
    for start in range(len(fold_buffer), len(row), len(fold_buffer)):
        chunk = row[start : start + len(fold_buffer)]
        for j in range(len(chunk)):
            fold_buffer[j] = bits_to_float(min(float_to_bits(fold_buffer[j]), float_to_bits(chunk[j])))
    low, high = float_to_bits(find_minimum(fold_buffer)) - 1, _INFINITY_BITS
    while high - low > 1:
        middle, match_count = (low + high) >> 1, 0
        for start in range(0, len(fold_buffer), MASK_LANES):
            match_count += count_ones(mask_at_most(fold_buffer, start, bits_to_float(middle)))
        if match_count == count:
            return bits_to_float(middle)
        low, high = (middle, high) if match_count < count else (low, middle)
    return bits_to_float(high)


@inline
def insert_neighbour(entries: Ints, centre: int, distance: float) -> None:
    """Insert a centre into sorted top-k `entries`, evicting the last entry, unless that is nearer."""
    entry, position = i64(float_to_bits(distance)) << 32 | centre, u64(len(entries) - 1)
    if entry < entries[position]:
        while position and entries[position - u64(1)] > entry:
            entries[position] = entries[position - u64(1)]
            position -= u64(1)
        entries[position] = entry


@inline
def get_worst_distance(entries: Ints) -> float:
    """Return the distance of the last of the sorted top-k `entries`."""
    return bits_to_float(entries[len(entries) - 1] >> 32)
