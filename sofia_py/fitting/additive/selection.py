"""Univariate screening of columns, and forward selection of the feature crosses that explain the residuals."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from sofia_py.evaluation.limits import MAX_SCREENING_ROWS
from sofia_py.features.steps.base import Step
from sofia_py.features.steps.tabular import GatherColumns
from sofia_py.fitting.additive.backfitting import Backfitter
from sofia_py.fitting.additive.crosses import Binning, CrossScorer, FeatureCross, RankedColumn, compute_gain
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.folds import Fold
from sofia_py.rows.matrix import as_dense
from sofia_py.runtime.jit.array_types import Array, Doubles, FloatMatrix, Floats, IndexMatrix, Ints
from sofia_py.runtime.jit.decorators import kernel

_CUT_COUNT, _PRIOR_ROWS = 6, 10  # For screening, which only needs a rough ranking.
_BATCH_COLUMNS = 256  # Screening copies and sorts this many at a time.
# Results barely change when any one of these is halved or doubled.
_INITIAL_SWEEPS, _SWEEPS_PER_ROUND = 8, 2
_CANDIDATE_COUNT, _MAX_ADDED, _MIN_GAIN = 250, 15, 0.2  # Per round. The gain is in log-likelihood.
_MAX_CROSS_ORDER, _NEW_PAIR_FRACTION, _MEAN_RESOLUTION = 6, 0.3, 3
_COARSE_RESOLUTION = 1  # This resolution has three cuts.
_INITIAL_PENALTY, _SCORING_PENALTY = 30, 10  # In units of rows with a residual of 0.
# Early stopping: this many rounds must reduce the held-out loss by this fraction.
_EARLY_STOPPING_ROUNDS, _MIN_IMPROVEMENT = 3, 1e-3

CrossCandidate = tuple[FeatureCross | Binning, Binning]


def screen_columns(data: TrainingData, max_columns: int) -> tuple[tuple[Step, ...], TrainingData]:
    """Return the steps (none or one) that keep the best `max_columns` columns, and the data after them."""
    if data.matrix.shape[1] <= max_columns:
        return (), data
    selected = select_best_columns(data, max_columns)
    step = GatherColumns.from_indices(selected, data.matrix.shape[1])
    return (step,), data.apply_steps([step], None if data.levels is None else data.levels[selected])


def select_best_columns(data: TrainingData, max_columns: int) -> Ints:
    """Return the ascending indices of the `max_columns` columns that best predict the label when binned alone."""
    if data.matrix.shape[1] <= max_columns:
        return np.arange(data.matrix.shape[1])
    training_rows = np.flatnonzero(data.training_weights)
    stride = -(-len(training_rows) // MAX_SCREENING_ROWS)
    data = replace(data, held_out_rows=data.held_out_rows[:0])[training_rows[::stride]]
    model = Backfitter(data.task.compute_targets(data.labels), bool(data.task.classes), data.weights)
    model.linearise_loss()
    rows = as_dense(data.matrix)
    moments, gains = model.compute_moments(), np.empty(rows.shape[1])
    for start in range(0, rows.shape[1], _BATCH_COLUMNS):
        batch = slice(start, start + _BATCH_COLUMNS)
        bins = _compute_coarse_bins(rows[:, batch].T.copy(), None if data.levels is None else data.levels[batch])
        _score_columns(bins, moments, _PRIOR_ROWS * model.mean_hessian, model.bin_sums, gains[batch])
        gains[batch][np.ptp(bins, axis=1) == 0] = -np.inf
    return np.sort(np.argsort(-gains, kind="stable")[:max_columns])


@kernel(fastmath=True)
def _score_columns(columns: IndexMatrix, moments: Floats, penalty: float, sums: Floats, gains: Doubles) -> None:
    for index in range(len(columns)):
        bin_count = 0
        for bin_index in columns[index]:
            bin_count = max(bin_count, bin_index + 1)
        gains[index] = compute_gain(columns[index], bin_count, moments, penalty, 1.0, sums)


def _compute_coarse_bins(columns: FloatMatrix, levels: Ints | None) -> IndexMatrix:
    """Return bins of shape (columns, rows), cut at quantiles. A value at a cut may be frequent, so it gets a bin."""
    is_missing = np.isnan(columns)
    cut_indices = (~is_missing).sum(axis=1, keepdims=True) * np.arange(1, _CUT_COUNT + 1) // (_CUT_COUNT + 1)
    bins = is_missing * np.uint32(2 * _CUT_COUNT + 1)
    for cut in np.take_along_axis(np.sort(columns), cut_indices, axis=1).T:
        bins += columns > cut[:, None]
        bins += columns >= cut[:, None]
    for column in () if levels is None else np.flatnonzero(levels):
        bins[column] = np.unique(columns[column], return_inverse=True)[1]
    return bins


@dataclass(frozen=True)
class SelectionLimits:
    max_rounds: int
    max_bytes: int
    bytes_per_effect: int  # The memory of one effect in the final fit.
    stops_early: bool = True


class ForwardSelection:
    """Adds every binning of every column to a model, and then rounds of the best-scoring crosses."""

    def __init__(self, model: Backfitter, columns: Sequence[RankedColumn], rng: np.random.Generator) -> None:
        self.backfitter, self.rng = model, rng
        self.scorer = CrossScorer(len(model.scores), model.min_bin_samples * model.counter.rows_per_sample)
        self.binnings = {ranked.column: binnings for ranked in columns if (binnings := ranked.make_binnings(rng))}
        self.selected: set[frozenset[Binning]] = set()

    def add_main_effects(self) -> None:
        """Add every binning of every column, with zero effects."""
        for binning in (binning for binnings in self.binnings.values() for binning in binnings):
            penalty = _INITIAL_PENALTY * math.sqrt(1 + binning.bin_count / 10)
            self.backfitter.add_cross((binning,), binning.bins, binning.bin_count, penalty)

    def select_crosses(self, fold: Fold, limits: SelectionLimits, deadline: float) -> None:
        """Add crosses until the loss on `fold` stops falling, or a limit or the deadline is reached."""
        model = self.backfitter
        self.add_main_effects()
        model.run_sweeps(_INITIAL_SWEEPS)
        model.prune_crosses()
        losses = [fold.weights @ model.compute_losses(fold.rows)]
        while len(losses) <= limits.max_rounds and len(self.binnings) > 1:
            if time.monotonic() > deadline or model.estimate_bytes(limits.bytes_per_effect) > limits.max_bytes:
                break
            self._add_best_crosses(self._list_all_pairs() if len(losses) == 1 else self._sample_candidates())
            model.run_sweeps(_SWEEPS_PER_ROUND)
            model.prune_crosses()
            losses.append(fold.weights @ model.compute_losses(fold.rows))
            best_earlier_loss = min(losses[:-_EARLY_STOPPING_ROUNDS], default=math.inf)
            has_stalled = min(losses[-_EARLY_STOPPING_ROUNDS:]) > (1 - _MIN_IMPROVEMENT) * best_earlier_loss
            if has_stalled and limits.stops_early:
                break

    def _add_best_crosses(self, candidates: Sequence[CrossCandidate]) -> None:
        model = self.backfitter
        model.linearise_loss()
        moments, penalty = model.compute_moments(), _SCORING_PENALTY * model.mean_hessian
        gains, added_count = self.scorer.score_pairs(candidates, moments, penalty, model.bin_sums)[0], 0
        for index in np.argsort(-gains, kind="stable")[: min(2 * _MAX_ADDED, (gains >= _MIN_GAIN).sum())]:
            # Rescore it, since the crosses just added may explain the same residuals.
            (gain,), bin_count = self.scorer.score_pairs([candidates[index]], moments, penalty, model.bin_sums)
            if gain >= _MIN_GAIN:
                parent, binning = candidates[index]
                binnings = (*parent.binnings, binning)
                initial_penalty = _INITIAL_PENALTY * model.mean_hessian
                model.update_crosses([model.add_cross(binnings, self.scorer.bins.copy(), bin_count, initial_penalty)])
                self.selected.add(frozenset(binnings))
                moments, added_count = model.compute_moments(), added_count + 1
            if added_count == _MAX_ADDED:
                break

    def _list_all_pairs(self) -> list[CrossCandidate]:
        """Return every pair of coarsely binned columns, to find interactions that have no marginal effect."""
        coarse = [binnings[min(_COARSE_RESOLUTION, len(binnings) - 1)] for binnings in self.binnings.values()]
        return list(combinations(coarse, 2))

    def _sample_candidates(self) -> list[CrossCandidate]:
        """Return random candidates, biased towards high-variance crosses and columns, which interact most often."""
        parents = [cross for cross in self.backfitter.crosses if len(cross.binnings) < _MAX_CROSS_ORDER]
        variances = dict.fromkeys(self.binnings, 0.0)
        for cross in self.backfitter.crosses:
            for binning in cross.binnings:
                variances[binning.column] += cross.variance
        columns = list(self.binnings.values())
        selected = self._sample_indices(np.array(list(variances.values())), 2 * _CANDIDATE_COUNT)
        resolutions = self.rng.exponential(_MEAN_RESOLUTION, len(selected)).astype(int).tolist()
        binnings = [columns[j][min(resolution, len(columns[j]) - 1)] for j, resolution in zip(selected, resolutions)]
        left_terms: list[FeatureCross | Binning] = list(binnings[_CANDIDATE_COUNT:])
        if parents:
            drawn = self._sample_indices(np.array([cross.variance for cross in parents]), _CANDIDATE_COUNT)
            new_count = int(_NEW_PAIR_FRACTION * _CANDIDATE_COUNT)
            left_terms[new_count:] = [parents[j] for j in drawn[new_count:]]
        candidates = {
            left.binning_set | binning.binning_set: (left, binning)
            for left, binning in zip(left_terms, binnings)
            if binning.column not in left.columns
        }
        return [candidate for key, candidate in candidates.items() if key not in self.selected]

    def _sample_indices(self, variances: Array, count: int) -> list[int]:
        weights = np.sqrt(variances + 1e-3 * variances.mean() + 1e-30)
        return np.searchsorted(np.cumsum(weights)[:-1], self.rng.random(count) * weights.sum(), "right").tolist()
