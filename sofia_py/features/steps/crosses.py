"""The additive model's features: a one-hot encoding of the bin that a row falls in, for each feature cross.

A binning discretises one column. A cross combines binnings, and has a feature for each bin seen in training and one for
all other bins. A bin's key is the sum of one hash per binning, so a cross stores only its known bins.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sofia_py.features.steps.base import Step, validate_indices, validate_offsets
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import SparseMatrix, as_dense
from sofia_py.runtime.jit.array_types import FloatMatrix, Floats, IndexMatrix, Indices, Ints, f32, u32, u64
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.jit.intrinsics import float_to_bits

_SLOTS_PER_KEY = 3  # With this many, a lookup rarely skips more than one other key.


@dataclass(frozen=True)
class FeatureCrosses(Step):
    columns: Ints  # The column of each binning.
    cuts: Floats  # Ascending within a binning. With no cuts, each value is a bin. Missing values always have their own.
    cut_offsets: Ints = field(metadata={"key": "cut_bounds"})
    axes: Ints  # The binnings of each cross.
    axis_offsets: Ints = field(metadata={"key": "axis_bounds"})
    keys: Indices  # Ascending within a cross.
    key_offsets: Ints = field(metadata={"key": "key_bounds"})

    def get_output_width(self, input_width: int) -> int:
        cross_count = self.get_nonzeros_per_row()
        validate_offsets("cut_offsets", self.cut_offsets, len(self.columns), len(self.cuts))
        validate_offsets("axis_offsets", self.axis_offsets, cross_count, len(self.axes))
        validate_offsets("key_offsets", self.key_offsets, cross_count, len(self.keys))
        validate_indices("columns", self.columns, input_width)
        validate_indices("axes", self.axes, len(self.columns))
        return len(self.keys) + cross_count

    def get_nonzeros_per_row(self) -> int:
        return len(self.axis_offsets) - 1

    def transform(self, tile: Tile) -> Tile:
        row_count, cross_count = len(tile), self.get_nonzeros_per_row()
        hashes = compute_bin_hashes(as_dense(tile.matrix), self.columns, self.cuts, self.cut_offsets)
        row_keys = np.empty((cross_count, row_count), np.uint32)
        _sum_hashes(hashes, self.axes, self.axis_offsets, row_keys)
        features = np.empty((row_count, cross_count), np.uint32)
        _find_features(row_keys, self.keys, self.key_offsets, self._slot_offsets, features)
        indptr, ones = np.arange(row_count + 1) * cross_count, np.ones(features.size, np.float32)
        return Tile(SparseMatrix(indptr, features.ravel(), ones, len(self.keys) + cross_count))

    @cached_property
    def _slot_offsets(self) -> Indices:
        """The offset in `keys` of each slot. Hashes are uniform, so their range is divided into equal slots."""
        slot_offsets = np.zeros(_SLOTS_PER_KEY * len(self.keys) + 2, np.uint32)
        _count_slots(self.keys, self.key_offsets, slot_offsets)
        return np.cumsum(slot_offsets, out=slot_offsets)


def compute_bin_hashes(rows: FloatMatrix, columns: Ints, cuts: Floats, cut_offsets: Ints) -> IndexMatrix:
    """Return the hash of each row's bin in each binning: shape (binnings, rows)."""
    hashes = np.empty((len(columns), len(rows)), np.uint32)
    _hash_bins(np.ascontiguousarray(rows.T), columns, cuts, cut_offsets, hashes)
    return hashes


@kernel()
def _hash_bins(table: FloatMatrix, columns: Ints, cuts: Floats, cut_offsets: Ints, hashes: IndexMatrix) -> None:
    for binning in range(len(columns)):
        values, bins = table[columns[binning]], hashes[binning]
        binning_cuts = cuts[cut_offsets[binning] : cut_offsets[binning + 1]]
        if len(binning_cuts) > min(16, len(values) - 1):
            # Bisect for all rows together: a single binary search would compile to unpredictable branches.
            bins[:], span = 0, u64(len(binning_cuts))
            while span > u64(1):
                half = span >> u64(1)
                for i in range(len(values)):
                    bins[i] += half * u64(binning_cuts[bins[i] + half] < values[i])
                span -= half
            for i in range(len(values)):
                bins[i] += u32(binning_cuts[bins[i]] < values[i])
        else:  # Counting a few cuts vectorises, and is faster than a binary search.
            for i in range(len(values)):
                bins[i] = 0 if len(binning_cuts) else float_to_bits(values[i] + f32(0))
            for cut in binning_cuts:
                for i in range(len(values)):
                    bins[i] += u32(cut < values[i])
        salt = u32(u32(columns[binning] + 1) * u32(0x9E3779B9))
        for i in range(len(values)):  # MurmurHash3's finaliser.
            word = u32((bins[i] if values[i] == values[i] else u32(0xFFFFFFFF)) ^ salt)
            word = u32(u32(word ^ word >> u32(16)) * u32(0x85EBCA6B))
            word = u32(u32(word ^ word >> u32(13)) * u32(0xC2B2AE35))
            bins[i] = word ^ word >> u32(16)


@kernel()
def _count_slots(keys: Indices, key_offsets: Ints, counts: Indices) -> None:
    for cross in range(len(key_offsets) - 1):
        start = u64(_SLOTS_PER_KEY * key_offsets[cross])
        slot_count = u64(_SLOTS_PER_KEY * (key_offsets[cross + 1] - key_offsets[cross]))
        for key in keys[key_offsets[cross] : key_offsets[cross + 1]]:
            counts[start + (u64(key) * slot_count >> u64(32)) + u64(1)] += u32(1)


@kernel()
def _sum_hashes(hashes: IndexMatrix, axes: Ints, axis_offsets: Ints, sums: IndexMatrix) -> None:
    for cross in range(len(sums)):
        for i in range(sums.shape[1]):
            sums[cross, i] = 0
        for position in range(u64(axis_offsets[cross]), u64(axis_offsets[cross + 1])):
            binning = u64(axes[position])
            for i in range(sums.shape[1]):
                sums[cross, i] += hashes[binning, i]


@kernel()
def _find_features(
    sums: IndexMatrix, keys: Indices, key_offsets: Ints, slot_offsets: Indices, features: IndexMatrix
) -> None:
    """Find each key's feature. The branches are predictable, so cache misses overlap even for a single row."""
    for cross in range(len(sums)):
        start, stop = u64(key_offsets[cross]), u64(key_offsets[cross + 1])
        row_keys, last = sums[cross], stop - u64(1)
        if start == stop:
            features[:, cross] = stop + u64(cross)
            continue
        for i in range(len(row_keys)):
            key = row_keys[i]
            slot = u64(_SLOTS_PER_KEY) * start + (u64(key) * u64(_SLOTS_PER_KEY) * (stop - start) >> u64(32))
            position = min(u64(slot_offsets[slot]), last)
            position = min(position + u64(keys[position] < key), last)  # This step needs no branch.
            while (keys[position] < key) & (position < last):
                position += u64(1)
            features[i, cross] = (position if keys[position] == key else stop) + u64(cross)
