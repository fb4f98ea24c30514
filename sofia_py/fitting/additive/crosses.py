"""Quantile binnings, feature crosses of them, and the kernels that fit and score crosses.

One kernel call processes many crosses, which it receives as addresses. A call per cross would acquire the GIL thousands
of times a second, and stall the other threads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sofia_py.runtime.jit.array_types import (
    Array,
    DoubleMatrix,
    Doubles,
    FloatMatrix,
    Floats,
    Indices,
    IntMatrix,
    Ints,
    UInt64s,
    f32,
    u32,
    u64,
)
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import view_array_at
from sofia_py.runtime.jit.simd import add_scaled, load_four_lanes, store_vector

_RESOLUTION_GROWTH = 1.7  # The ratio of successive bin counts. With 2, their cuts would coincide.
_MIN_ROWS_PER_BIN = 8  # At the finest resolution.
_MAX_VALUE_FRACTION = 0.05  # Caps the mass of one value, or a frequent value would absorb most cuts.
_MAX_DISTINCT_FRACTION = 0.95  # A numeric column with fewer distinct values per row may hold category codes.
_CODES_PER_DOUBLING = 1.5  # The resolution of count encoding.
# Each row and output has four SIMD lanes of state and four of factors, so that one instruction processes it.
# Their products are the negative gradient, the Hessian, and the Hessian discounted for the score's variance.
RESIDUAL, VARIANCE = 0, 3  # The state is the working residual, 1, 1 and the score's posterior variance.
HESSIAN, DISCOUNTED_HESSIAN = 1, 2  # The factors are the Hessian, the Hessian, the discounted Hessian and 0.
# Additions to one bin form a dependency chain. With few bins, rows therefore cycle through this many accumulators.
_ACCUMULATORS = 8


@dataclass(frozen=True, eq=False)
class Binning:
    """The assignment of one column's values to bins."""

    column: int
    cuts: Floats  # If empty, each distinct value has a bin.
    bins: Indices  # Each row's bin index.
    bin_count: int
    is_category: bool = False

    @property
    def binnings(self) -> tuple[Binning, ...]:
        """With the properties below, lets a binning be used as a `FeatureCross` of one column."""
        return (self,)

    @cached_property
    def binning_set(self) -> frozenset[Binning]:
        return frozenset([self])

    @cached_property
    def columns(self) -> tuple[int, ...]:
        return (self.column,)

    @cached_property
    def bins_descriptor(self) -> tuple[int, int]:
        """The address of `bins` and the bin count, as the kernels take them."""
        return self.bins.ctypes.data, self.bin_count


class RankedColumn:
    """A column's sorted distinct values, and each row's index into them. NaN sorts last."""

    def __init__(
        self, column: int, values: Floats, is_category: bool, counted_rows: Array | slice = slice(None)
    ) -> None:
        """Only `counted_rows` determine the cuts, so that duplicate rows do not make their values frequent."""
        self.column, self.is_category = column, is_category
        self.values, ranks = np.unique(values, return_inverse=True)
        self.counts = np.bincount(ranks[counted_rows], minlength=len(self.values))
        self.ranks, self.row_count = ranks.astype(np.uint32), int(self.counts.sum())
        self.non_missing_count = len(self.values) - int(np.isnan(self.values[-1]))

    def make_binnings(self, rng: np.random.Generator) -> list[Binning]:
        """Return binnings from coarse to fine. Their cuts have random offsets, so that bags differ."""
        binnings, resolution = [], 2.0
        while not self.is_category and resolution < min(self.non_missing_count, self.row_count / _MIN_ROWS_PER_BIN):
            binnings.append(self.bin_by_quantile(round(resolution), rng.random()))
            resolution *= _RESOLUTION_GROWTH
        has_repeats = np.count_nonzero(self.counts) < _MAX_DISTINCT_FRACTION * self.row_count
        if len(self.values) > 1 and (has_repeats or not binnings):
            binnings.append(self.bin_by_value())
        return binnings

    def bin_by_value(self) -> Binning:
        """Return a binning with one bin per distinct value."""
        return Binning(self.column, np.empty(0, np.float32), self.ranks, len(self.values), self.is_category)

    def bin_by_quantile(self, cut_count: int, offset: float) -> Binning:
        """Return a binning with about `cut_count` quantile cuts. The column must have two distinct values."""
        mass = np.minimum(self.counts[: self.non_missing_count], _MAX_VALUE_FRACTION * self.row_count).cumsum()
        below: Ints = np.searchsorted(mass, (np.arange(cut_count) + offset) / cut_count * mass[-1])
        below = np.unique(np.minimum(below, self.non_missing_count - 2))
        low, high = self.values[below], self.values[below + 1]
        midpoints = low / 2 + high / 2
        cuts = np.where((low <= midpoints) & (midpoints < high), midpoints, low)
        bins = np.searchsorted(cuts, self.values).astype(np.uint32)
        bins[self.non_missing_count :] = len(cuts) + 1
        return Binning(self.column, cuts, bins[self.ranks], len(cuts) + 2)


@dataclass(eq=False)
class FeatureCross:
    """A term of the additive model, with one bin per combination of the bins of `binnings`."""

    binnings: tuple[Binning, ...]
    bins: Indices  # Each row's bin index.
    effects: FloatMatrix  # Shape (bins, outputs).
    penalty: float  # Multiplies each squared effect, and equals the precision of their prior.
    degrees_of_freedom: float = 1.0
    variance: float = 0.0  # The variance of its effect over the rows.
    # Count encoding: an effect of the number of other rows in a row's bin, which is often as informative as the bin.
    count_effect: FeatureCross | None = None

    @cached_property
    def active_mask(self) -> Floats:
        """1 for each effect that is fitted, and 0 for each that stays at zero: shape (bins, outputs)."""
        return np.ones_like(self.effects)

    @cached_property
    def buffer_descriptor(self) -> tuple[int, int, int, int]:
        """The addresses of `bins`, `effects` and `active_mask`, and `effects.size`. No array may be replaced later."""
        return self.bins.ctypes.data, self.effects.ctypes.data, self.active_mask.ctypes.data, self.effects.size

    @cached_property
    def binning_set(self) -> frozenset[Binning]:
        return frozenset(self.binnings)

    @cached_property
    def columns(self) -> tuple[int, ...]:
        return tuple(binning.column for binning in self.binnings)

    @cached_property
    def bins_descriptor(self) -> tuple[int, int]:
        """The address of `bins` and the bin count, as the kernels take them."""
        return self.bins.ctypes.data, len(self.effects)


class SampleCounter:
    """Counts the independent samples in each bin: the training rows, or their distinct groups."""

    def __init__(self, training_mask: Array, group_ids: Ints | None = None) -> None:
        self.rows, self.group_ids = np.flatnonzero(training_mask), group_ids
        self.rows_per_sample = 1.0
        if group_ids is not None:
            self.rows = self.rows[np.argsort(group_ids[self.rows], kind="stable")]
            self.rows_per_sample = len(self.rows) / max(len(np.unique(group_ids[self.rows])), 1)

    def count_samples(self, bins: Array, bin_count: int) -> Ints:
        """Return the number of samples in each bin, shape (bin_count,), given the bin index of every row."""
        if self.group_ids is None:
            return np.bincount(bins[self.rows], minlength=bin_count)
        counts, last_groups = np.zeros(bin_count, np.int64), np.full(bin_count, -1)
        _count_groups(bins.astype(np.uint32, copy=False), self.rows, self.group_ids, last_groups, counts)
        return counts


@kernel()
def _count_groups(bins: Indices, rows: Ints, group_ids: Ints, last_groups: Ints, counts: Ints) -> None:
    """Count the distinct groups in each bin. `rows` must be sorted by group."""
    for row in rows:
        counts[bins[row]] += last_groups[bins[row]] != group_ids[row]
        last_groups[bins[row]] = group_ids[row]


def encode_counts(counts: Array) -> Indices:
    """Return each count's code on a logarithmic scale."""
    return (_CODES_PER_DOUBLING * np.log2(counts + 1, dtype=np.float32)).astype(np.uint32)


class CrossScorer:
    """Scores candidate crosses, reusing its buffers."""

    def __init__(self, row_count: int, min_bin_rows: float = 1) -> None:
        """A bin of fewer than `min_bin_rows` rows adds no gain."""
        self.min_bin_rows = float(min_bin_rows)
        self.hash_table, self.bins = np.empty(2 << row_count.bit_length(), np.uint64), np.empty(row_count, np.uint32)

    def score_pairs(
        self, pairs: Sequence[tuple[FeatureCross | Binning, Binning]], moments: Floats, penalty: float, sums: Floats
    ) -> tuple[Doubles, int]:
        """Return each pair's gain, and a bound on the last pair's bin indices, which remain in `self.bins`."""
        descriptors = [first.bins_descriptor + second.bins_descriptor for first, second in pairs]
        factors = np.array(descriptors, np.int64).reshape(-1, 4)
        gains = np.empty(len(pairs))
        return gains, _score_crosses(
            factors, moments, penalty, self.min_bin_rows, self.hash_table, self.bins, sums, gains
        )


@inline
def _clear_sums(sums: Floats, sum_count: int, row_count: int, width: int) -> int:
    """Zero `sum_count` sums. Return the spacing between their accumulators, or 0 if there is only one."""
    spacing = sum_count if width == 4 and 2 * _ACCUMULATORS * sum_count <= row_count else 0
    for j in range(sum_count + (_ACCUMULATORS - 1) * spacing):
        sums[j] = f32(0)
    return spacing


@inline
def _reduce_accumulators(sums: Floats, spacing: int) -> None:
    for start in range(spacing, _ACCUMULATORS * spacing, max(spacing, 1)):
        accumulator = sums[start:]
        for j in range(spacing):
            sums[j] += accumulator[j]


@kernel(fastmath=True)
def apply_newton_steps(
    crosses: IntMatrix,
    penalties: Doubles,
    zero_bins: Indices,
    state: Floats,
    factors: Floats,
    sums: Floats,
    steps: Floats,
    totals: DoubleMatrix,
) -> None:
    """Take one Newton step per row of `crosses`, which holds `FeatureCross.buffer_descriptor`s.

    Each cross's row of `totals` receives its degrees of freedom, Σ effect², Σ Hessian · effect² and Σ Hessian. One pass
    over the rows applies a cross's steps and accumulates the next one's sums. `zero_bins` pads both ends.
    """
    row_count, width, previous_bins = len(zero_bins), len(state) // len(zero_bins), zero_bins
    steps[:width] = 0
    for index in range(len(crosses)):
        bins = view_array_at(crosses[index, 0], row_count, zero_bins)
        effects = view_array_at(crosses[index, 1], crosses[index, 3], sums)
        active_mask = view_array_at(crosses[index, 2], crosses[index, 3], sums)
        spacing = _clear_sums(sums, 4 * len(effects), row_count, width)
        _apply_steps(previous_bins, steps, state, factors, bins, spacing, sums)
        _reduce_accumulators(sums, spacing)
        _update_effects(sums, f32(penalties[index]), effects, active_mask, steps, totals[index])
        previous_bins = bins
    _apply_steps(previous_bins, steps, state, factors, zero_bins, _clear_sums(sums, width, row_count, width), sums)


@inline
def _apply_steps(
    previous_bins: Indices, steps: Floats, state: Floats, factors: Floats, bins: Indices, spacing: int, sums: Floats
) -> None:
    width = len(state) // len(bins)
    if width == 4:
        for i in range(len(bins)):
            _update_lanes(
                steps,
                4 * previous_bins[i],
                state,
                factors,
                4 * i,
                sums,
                4 * bins[i] + (i & _ACCUMULATORS - 1) * spacing,
            )
    else:
        for i in range(len(bins)):
            step, offset = width * previous_bins[i], width * bins[i]
            for lane in range(0, width, 4):
                _update_lanes(steps, step + lane, state, factors, width * i + lane, sums, offset + lane)


@inline
def _update_lanes(
    steps: Floats, step: int, state: Floats, factors: Floats, row: int, sums: Floats, offset: int
) -> None:
    lanes = add_scaled(load_four_lanes(state, row), load_four_lanes(steps, step), f32(1))
    store_vector(state, row, lanes)
    store_vector(sums, offset, add_scaled(load_four_lanes(sums, offset), lanes, load_four_lanes(factors, row)))


@inline
def _update_effects(
    sums: Floats, penalty: float, effects: Floats, active_mask: Floats, steps: Floats, totals: Doubles
) -> None:
    dof = squares = weighted_squares = hessian_sum = f32(0)
    for j in range(len(effects)):
        gradient, hessian, discounted_hessian = sums[4 * j], sums[4 * j + 1], sums[4 * j + 2]
        step = active_mask[j] * (gradient - penalty * effects[j]) / (hessian + penalty)
        variance = active_mask[j] / (discounted_hessian + penalty)
        effects[j] = effect = effects[j] + step
        steps[4 * j], steps[4 * j + 1], steps[4 * j + 2], steps[4 * j + 3] = -step, f32(0), f32(0), variance
        dof += discounted_hessian * variance
        squares += effect * effect
        weighted_squares += hessian * effect * effect
        hessian_sum += hessian
    totals[0], totals[1], totals[2], totals[3] = dof, squares, weighted_squares, hessian_sum


@kernel()
def fill_moments(state: Floats, factors: Floats, moments: Floats) -> None:
    """Write four lanes per row and output: the negative gradient, the Hessian, the squared gradient and a count."""
    for j in range(len(state) // 4):
        gradient, hessian = state[4 * j] * factors[4 * j], factors[4 * j]
        moments[4 * j], moments[4 * j + 1] = gradient, hessian
        moments[4 * j + 2], moments[4 * j + 3] = gradient * gradient, f32(hessian > 0)


@inline
def compute_gain(
    bins: Indices, bin_count: int, moments: Floats, penalty: float, min_rows: float, sums: Floats
) -> float:
    """Return the leave-one-out log-likelihood gain of shifting each row by the shrunken mean residual of its bin."""
    width = len(moments) // len(bins)
    spacing = _clear_sums(sums, bin_count * width, len(bins), width)
    if width == 4:
        for i in range(len(bins)):
            offset = 4 * bins[i] + (i & _ACCUMULATORS - 1) * spacing
            store_vector(
                sums, offset, add_scaled(load_four_lanes(sums, offset), load_four_lanes(moments, 4 * i), f32(1))
            )
    else:
        for i in range(len(bins)):
            for lane in range(0, width, 4):
                offset = width * bins[i] + lane
                lanes = load_four_lanes(moments, width * i + lane)
                store_vector(sums, offset, add_scaled(load_four_lanes(sums, offset), lanes, f32(1)))
    _reduce_accumulators(sums, spacing)
    linear = quadratic = f32(0)
    for j in range(bin_count * width // 4):
        gradient, hessian, squares, count = sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]
        row_hessian = hessian / max(count, f32(1))
        shrinkage = f32(count >= f32(min_rows)) / (hessian - row_hessian + f32(penalty))
        linear += (gradient * gradient - squares) * shrinkage
        quadratic += row_hessian * shrinkage * shrinkage * ((count - f32(2)) * gradient * gradient + squares)
    return linear * abs(linear) / (2.0 * quadratic) if quadratic > f32(1e-3) else 0.0


@kernel(fastmath=True)
def _score_crosses(
    factors: IntMatrix,
    moments: Floats,
    penalty: float,
    min_rows: float,
    table: UInt64s,
    bins: Indices,
    sums: Floats,
    gains: Doubles,
) -> int:
    bin_count = 0
    for index in range(len(factors)):
        left = view_array_at(factors[index, 0], len(bins), bins)
        right = view_array_at(factors[index, 2], len(bins), bins)
        bin_count = _cross_bins(left, factors[index, 1], right, factors[index, 3], table, bins)
        gains[index] = compute_gain(bins, bin_count, moments, penalty, min_rows, sums)
    return bin_count


@inline
def _cross_bins(left: Indices, left_count: int, right: Indices, right_count: int, table: UInt64s, out: Indices) -> int:
    """Write the crossed bins and return their count. If most would be empty, number them by first occurrence."""
    if 2 * left_count * right_count <= len(out):
        for i in range(len(out)):
            out[i] = left[i] * u32(right_count) + right[i]
        return left_count * right_count
    is_direct, count = left_count * right_count <= len(table), 0
    # An occupied slot holds 1 + the bin's first row in its high half, and the bin index in its low half.
    for slot in range(min(len(table), left_count * right_count)):
        table[slot] = 0
    mask = u64(len(table) - 1)
    for i in range(len(out)):
        slot = u64(left[i]) * u64(right_count) + u64(right[i])
        if not is_direct:
            slot = slot * u64(0x9E3779B97F4A7C15) >> u64(32) & mask
            while table[slot]:
                first_row = (table[slot] >> u64(32)) - u64(1)
                if (left[first_row] == left[i]) & (right[first_row] == right[i]):
                    break
                slot = slot + u64(1) & mask
        is_new = table[slot] == 0
        table[slot] = u64(i + 1) << u64(32) | u64(count) if is_new else table[slot]
        out[i] = u32(table[slot])
        count += is_new
    return count
