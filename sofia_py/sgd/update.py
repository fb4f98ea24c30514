"""The step samplers, which choose rows from labels and queries, and the update that every learner shares.

The update is w ← cw + dx, where x is a row or the difference of two, and the learner chooses c and d. w is stored as
scale × vector, with its squared norm, so that a step touches only the non-zeros of x. When the scale gets too small it
is multiplied in, which visits only a list of the non-zero ("active") weights. Weights that no step updates soon
underflow and leave that list.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from sofia_py.rows.matrix import SparseMatrix
from sofia_py.runtime.errors import SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Array, Bytes, Doubles, Floats, Indices, Ints, UInt64s, u64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.sgd.settings import HINGE, LOGISTIC, PASSIVE_AGGRESSIVE, PERCEPTRON, SQUARED, SgdSettings
from sofia_py.sgd.weights import count_hashed_terms, write_cross_terms

NO_ROW = -1
BYTES_PER_WEIGHT = 48  # Includes the copies made when saving.
BYTES_PER_TERM = 24  # Covers both rows of a pair.

_MIN_DECAY, _MIN_SCALE = 1e-7, 1e-200
_MAX_GROWTH = 1e4  # A c above 1 magnifies the error in the running norm, which is recomputed past this growth.
_PARALLEL_TOLERANCE = 1e-9  # The squared sine below which ROMMA treats x as parallel to w.

# A sampler takes an iteration count. It returns each step's row, and the row to subtract from it or NO_ROW.
StepSampler = Callable[[Generator, int], tuple[Ints, Ints]]


def make_step_sampler(
    labels: Doubles, queries: UInt64s, settings: SgdSettings, name: str, weights: Doubles | None = None
) -> StepSampler:
    """Return the sampler for `settings.loop`, which draws rows in proportion to any `weights`.

    Raise SofiaError if `labels` do not suit the loop.
    """
    weights = weights if weights is not None and np.ptp(weights) else None
    sample_rows = partial(_sample_rows, _RowSampler(np.arange(len(labels)), weights))
    if settings.is_ranking:
        if weights is not None:
            raise SofiaError(f"{name}: {mark_setting('loop')} {settings.loop} requires equal row weights; remove them")
        ranking = _RankPairSampler(labels, queries)
        if not len(ranking.pairable_rows):
            raise SofiaError(f"{name}: no pair to rank: expected two rows with the same qid and different labels")
        is_per_query = settings.loop == "query-norm-rank"
        sample_pairs: StepSampler = ranking.sample_by_query if is_per_query else ranking.sample_by_row
    else:
        min_label, max_label = labels.min(), labels.max()
        if min_label == max_label:
            raise SofiaError(f"{name}: one class only: every label is {min_label:g}; expected 2 classes")
        if (min_label > 0 or max_label <= 0) and not (settings.is_regression and settings.loop == "stochastic"):
            raise SofiaError(
                f"{name}: one class only: labels range from {min_label:g} to {max_label:g}, and those above 0 are "
                f"positive; relabel them -1 and 1, or use {mark_setting('loop')} rank"
            )
        positives, negatives = (_RowSampler(np.flatnonzero(mask), weights) for mask in (labels > 0, labels <= 0))
        sample_pairs = partial(_sample_opposite_pairs, positives, negatives)
    if settings.loop == "balanced-stochastic":
        return partial(_sample_alternating_rows, sample_pairs)
    if settings.loop.startswith("combined"):
        return partial(_sample_mixture, sample_pairs, sample_rows, settings.rank_step_probability)
    return sample_rows if settings.loop == "stochastic" else sample_pairs


class _RowSampler:
    """A sampler of `row_indices`: uniform, or in proportion to their entries in `weights`."""

    def __init__(self, row_indices: Ints, weights: Doubles | None) -> None:
        self.row_indices = row_indices
        self.cumulative_weights = None if weights is None else weights[row_indices].cumsum()

    def draw_rows(self, rng: Generator, count: int) -> Ints:
        """Return `count` row indices, drawn with replacement."""
        if self.cumulative_weights is None:
            return rng.choice(self.row_indices, count)
        offsets = rng.random(count) * self.cumulative_weights[-1]
        return self.row_indices[np.searchsorted(self.cumulative_weights, offsets)]


def _sample_rows(rows: _RowSampler, rng: Generator, count: int) -> tuple[Ints, Ints]:
    return rows.draw_rows(rng, count), np.full(count, NO_ROW)


def _sample_opposite_pairs(
    positives: _RowSampler, negatives: _RowSampler, rng: Generator, count: int
) -> tuple[Ints, Ints]:
    return positives.draw_rows(rng, count), negatives.draw_rows(rng, count)


def _sample_alternating_rows(sample_pairs: StepSampler, rng: Generator, count: int) -> tuple[Ints, Ints]:
    """Return two steps per iteration, one on each row of a pair."""
    return np.column_stack(sample_pairs(rng, count)).ravel(), np.full(2 * count, NO_ROW)


def _sample_mixture(
    sample_pairs: StepSampler, sample_rows: StepSampler, pair_probability: float, rng: Generator, count: int
) -> tuple[Ints, Ints]:
    is_pair = rng.random(count) < pair_probability
    first_rows, second_rows = np.where(is_pair, sample_pairs(rng, count), sample_rows(rng, count))
    return first_rows, second_rows


class _RankPairSampler:
    """A sampler of pairs to rank, over rows sorted by query and then by label.

    A level is a run of rows with one query and one label. A row's partners are in its query's other levels.
    """

    def __init__(self, labels: Doubles, queries: UInt64s) -> None:
        self.order = np.lexsort((labels, queries))
        labels, queries = labels[self.order], queries[self.order]
        starts_query = np.append(True, queries[1:] != queries[:-1])
        starts_level = starts_query | np.append(True, labels[1:] != labels[:-1])
        self.level = starts_level.cumsum() - 1
        self.level_start, self.level_size = _find_runs(starts_level)
        query = starts_query.cumsum()[self.level_start] - 1
        self.query_start, self.query_size = (array[query] for array in _find_runs(starts_query))
        has_partners = self.level_size < self.query_size
        self.pairable_rows = np.flatnonzero(has_partners[self.level])
        self.lowest_levels = np.flatnonzero(has_partners & (self.level_start == self.query_start))

    def sample_by_row(self, rng: Generator, count: int) -> tuple[Ints, Ints]:
        """Return `count` pairs whose first rows are uniform over the rows that have a partner."""
        return self._sample_partners(rng, rng.choice(self.pairable_rows, count))

    def sample_by_query(self, rng: Generator, count: int) -> tuple[Ints, Ints]:
        """Return `count` pairs whose queries are uniform over the queries that have a pair."""
        level = rng.choice(self.lowest_levels, count)
        return self._sample_partners(rng, self.query_start[level] + rng.integers(self.query_size[level]))

    def _sample_partners(self, rng: Generator, sorted_indices: Ints) -> tuple[Ints, Ints]:
        level = self.level[sorted_indices]
        partners = self.query_start[level] + rng.integers(self.query_size[level] - self.level_size[level])
        partners += self.level_size[level] * (partners >= self.level_start[level])
        return self.order[sorted_indices], self.order[partners]


def _find_runs(is_start: Array) -> tuple[Ints, Ints]:
    starts = np.flatnonzero(is_start)
    return starts, np.diff(starts, append=len(is_start))


def count_row_terms(matrix: SparseMatrix, hashed: bool) -> Ints:
    """Return the number of weights that each row touches, including the bias, shape (rows,)."""
    lengths = np.diff(matrix.indptr)
    return 1 + (count_hashed_terms(lengths) if hashed else lengths)


class SgdLearner:
    """The state of training on `matrix`. Weight 0 is the bias, so column 0 of the matrix must be empty."""

    def __init__(
        self, matrix: SparseMatrix, initial_weights: Floats, settings: SgdSettings, bias: bool, hashed: bool
    ) -> None:
        if not hashed and matrix.width > len(initial_weights):
            raise ValueError(f"initial_weights must have length >= {matrix.width}, got {len(initial_weights)}")
        self.matrix, self.settings, self.bias, self.hashed = matrix, settings, bias, hashed
        self._vector, self._sums = initial_weights.astype(np.float64), np.zeros(len(initial_weights))
        self._state = np.array([1, self._vector @ self._vector, 1])  # Scale, squared norm, growth.
        self._is_active = (initial_weights != 0).view(np.uint8)
        self._active = np.empty(len(initial_weights) + 1, np.uint32)
        self._active_count = int(np.count_nonzero(initial_weights))
        self._active[: self._active_count] = np.flatnonzero(initial_weights)
        capacity = 2 * count_row_terms(matrix, hashed).max()
        self._slots, self._terms = np.empty(capacity, np.uint32), np.empty(capacity)

    def get_weights(self) -> Doubles:
        """Return the current weights, with the bias first."""
        return self._state[0] * self._vector

    def get_squared_norm(self) -> float:
        """Return the running value of ‖w‖²."""
        return float(self._state[1])

    def run_steps(self, first_rows: Ints, second_rows: Ints, targets: Doubles, rates: Doubles) -> None:
        """Run one update per element of `first_rows`, subtracting `second_rows` where it is not NO_ROW."""
        matrix, settings = self.matrix, self.settings
        bound = settings.perceptron_margin_size if settings.update_rule == PERCEPTRON else settings.passive_aggressive_c
        rows = matrix.indptr, matrix.indices, matrix.values, self.bias, self.hashed
        rule_parameters = settings.update_rule, settings.lambda_, bound, settings.projection_radius
        scratch = self._slots, self._terms, self._sums
        weight_state = self._vector, self._state, self._is_active, self._active, self._active_count
        steps = first_rows, second_rows, targets, rates
        arguments: list[Any] = [*rows, *steps, *rule_parameters, *weight_state, *scratch]
        self._active_count = _run_steps(*arguments)


@kernel()
def _run_steps(
    indptr: Ints,
    indices: Indices,
    values: Floats,
    bias: bool,
    hashed: bool,
    first_rows: Ints,
    second_rows: Ints,
    targets: Doubles,
    rates: Doubles,
    rule: int,
    lambda_: float,
    bound: float,
    radius: float,
    vector: Doubles,
    state: Doubles,
    is_active: Bytes,
    active: Indices,
    active_count: int,
    slots: Indices,
    terms: Doubles,
    sums: Doubles,
) -> int:
    scale, ww, growth = state[0], state[1], state[2]
    for step in range(len(first_rows)):
        is_pair = second_rows[step] != NO_ROW
        slots[0], terms[0], term_count = 0, bias != 0 and not is_pair, 1
        for side in range(1 + is_pair):
            row, sign = (second_rows[step], -1.0) if side else (first_rows[step], 1.0)
            ids, row_values = indices[indptr[row] : indptr[row + 1]], values[indptr[row] : indptr[row + 1]]
            if hashed:
                term_count = write_cross_terms(ids, row_values, sign, len(vector), slots, terms, term_count)
            else:
                term_count = _write_row_terms(ids, row_values, sign, slots, terms, term_count)
        if is_pair or hashed:
            _merge_duplicate_slots(slots, terms, term_count, sums)

        vx = xx = 0.0
        for j in range(term_count):
            vx, xx = vx + vector[slots[j]] * terms[j], xx + terms[j] * terms[j]
        c, d = _compute_coefficients(rule, targets[step], scale * vx, xx, ww, rates[step], lambda_, bound)

        scale, ww, growth = scale * c, ww * c * c, growth * max(c, 1.0)
        if scale < _MIN_SCALE or growth > _MAX_GROWTH:
            ww, active_count = _fold_scale(vector, scale, is_active, active, active_count)
            scale = growth = 1.0
        if d != 0:
            ww += _add_terms(vector, scale, d, slots, terms, term_count)
            for j in range(term_count if active_count < len(vector) else 0):
                active[u64(active_count)] = slots[j]
                active_count, is_active[slots[j]] = active_count + (is_active[slots[j]] == 0), 1
        if ww > radius * radius:
            scale, ww = scale * radius / math.sqrt(ww), radius * radius
    state[0], state[1], state[2] = scale, ww, growth
    return active_count


@inline
def _compute_coefficients(
    rule: int, y: float, p: float, xx: float, ww: float, rate: float, lambda_: float, bound: float
) -> tuple[float, float]:
    """Return c and d, given the target y, p = w·x, and the squared norms of x and w."""
    decay = max(1 - rate * lambda_, _MIN_DECAY)
    if rule == HINGE:
        return decay, rate * y if y * p < 1 else 0.0
    if rule == LOGISTIC:
        return decay, rate * y / (1 + math.exp(y * p))
    if rule == SQUARED:
        return decay, rate * (y - p)
    if rule == PERCEPTRON:
        return 1.0, rate * y if y * p <= bound else 0.0
    if y * p >= 1 or xx == 0:
        return 1.0, 0.0
    if rule == PASSIVE_AGGRESSIVE:
        return 1.0, y * min(bound, (1 - y * p) / xx)
    if ww == 0:
        return 1.0, y
    delta = xx * ww - p * p
    if delta <= _PARALLEL_TOLERANCE * xx * ww or xx * ww < y * p:
        return 1.0, 0.0
    return (xx * ww - y * p) / delta, ww * (y - p) / delta


@inline
def _write_row_terms(indices: Indices, values: Floats, sign: float, slots: Indices, terms: Doubles, offset: int) -> int:
    for j in range(len(indices)):
        slots[u64(offset + j)], terms[u64(offset + j)] = indices[j], sign * values[j]
    return offset + len(indices)


@inline
def _merge_duplicate_slots(slots: Indices, terms: Doubles, count: int, sums: Doubles) -> None:
    """Move the sum of each slot's terms into its first term, and zero the others. `sums` is zero before and after."""
    for j in range(count):
        sums[slots[j]] += terms[j]
    for j in range(count):
        terms[j], sums[slots[j]] = sums[slots[j]], 0.0


@inline
def _fold_scale(vector: Doubles, scale: float, is_active: Bytes, active: Indices, count: int) -> tuple[float, int]:
    """Multiply `scale` into `vector`. Return the squared norm and the number of weights that remain active."""
    ww, active_count = 0.0, 0
    for j in range(count):
        slot = active[j]
        weight = scale * vector[slot]
        vector[slot], is_active[slot], active[active_count] = weight, weight != 0, slot
        ww, active_count = ww + weight * weight, active_count + (weight != 0)
    return ww, active_count


@inline
def _add_terms(vector: Doubles, scale: float, d: float, slots: Indices, terms: Doubles, count: int) -> float:
    """Add dx to w, and return the change in its squared norm."""
    norm_change, unscaled = 0.0, d / scale
    for j in range(count):
        old, change = vector[slots[j]], d * terms[j]
        vector[slots[j]] = old + unscaled * terms[j]
        norm_change += change * (2 * scale * old + change)
    return norm_change
