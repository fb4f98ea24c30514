"""The additive component: the mean of several GAMs (bags), each with random bins and candidate crosses.

It models thresholds, spikes, missing values and high-cardinality categories. The stored model is a step that maps a row
to its bins, and one weight per bin.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sofia_py.evaluation import limits as sizes
from sofia_py.evaluation.summary import AdditiveDescription
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.steps.crosses import FeatureCrosses, compute_bin_hashes
from sofia_py.fitting.additive.backfitting import Backfitter
from sofia_py.fitting.additive.crosses import RankedColumn, encode_counts
from sofia_py.fitting.additive.selection import ForwardSelection, SelectionLimits, select_best_columns
from sofia_py.fitting.budgets import TimeBudget
from sofia_py.fitting.component import Component, ComponentFeatures, Predictor
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.folds import Fold
from sofia_py.fitting.plan import AdditivePlan
from sofia_py.linear.examples import map_in_batches
from sofia_py.linear.iterative import LbfgsSolver
from sofia_py.rows.matrix import as_dense, lengths_to_offsets
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, FloatMatrix, Floats, Indices, Ints
from sofia_py.runtime.progress import track_progress
from sofia_py.runtime.threads import map_in_order

_REFIT_SWEEPS = 3  # Run on each bag after the held-out rows are added.
# Pruning drops this fraction of the total importance. Ten times as much raises the loss by up to 1%.
_PRUNED_IMPORTANCE = 1e-5
_MAX_PASSES = 12  # The streamed fit is warm-started from the sample's effects, so it needs few.


def fit_additive(data: TrainingData, plan: AdditivePlan, folds: Sequence[Fold], time_budget: TimeBudget) -> Component:
    """Return the additive component. The bags are divided among the folds and fitted in parallel."""
    bags_per_fold = -(-plan.bag_count // len(folds))
    jobs = [(fold_index, bag) for fold_index in range(len(folds)) for bag in range(bags_per_fold)]
    effect_bytes = sizes.STREAMED_EFFECT_BYTES if plan.is_streamed else sizes.EFFECT_BYTES
    # The loss on one row of each held-out group is too noisy to stop on.
    limits = SelectionLimits(sizes.MAX_ADDITIVE_ROUNDS, plan.memory // len(jobs), effect_bytes, not plan.samples_groups)

    def run_job(job: tuple[int, int]) -> tuple[DoubleMatrix, list[EffectTable]]:
        fold, rng = folds[job[0]], np.random.default_rng([plan.seed % 2**63, *job])
        deadline = time_budget.get_deadline((jobs.index(job) + 1) / len(jobs))
        return _fit_bag(data, plan, fold, limits, rng, deadline)

    # Whatever its memory limit, a bag holds a bin index and a hash per row and binning.
    bag_bytes = 8 * len(data) * sizes.BINNINGS_PER_COLUMN * min(plan.groups.width, sizes.MAX_ADDITIVE_COLUMNS)
    scores, bags = [], []
    with track_progress("fitting the additive model", len(jobs)) as advance:
        for fold_scores, effects in map_in_order(run_job, jobs, max(2 * plan.memory // bag_bytes, 1)):
            scores.append(fold_scores)
            bags.append(effects)
            advance()
    means = [np.mean(scores[start : start + bags_per_fold], axis=0) for start in range(0, len(jobs), bags_per_fold)]
    return Component("cells", folds, np.vstack(means), lambda: _build_predictor(bags, data, plan))


def fit_group_additive(
    data: TrainingData, plan: AdditivePlan, folds: Sequence[Fold], time_budget: TimeBudget
) -> Component:
    """Return the additive component in which each bag has one random row of each group.

    Penalties and crosses are chosen as if rows were independent. Where a group's rows share their noise, that fits the
    noise, and stops before it finds the effects that new groups share.
    """
    assert data.group_ids is not None
    score_count = (int(data.group_ids.max()) + 1) * data.task.output_count
    bag_count = min(max(sizes.MAX_ADDITIVE_SCORES // score_count, 1), sizes.MAX_GROUP_BAGS)
    plan = replace(plan, bag_count=bag_count, is_streamed=False, samples_groups=True)
    return replace(fit_additive(data, plan, folds, time_budget), name="group cells")


def _sample_groups(data: TrainingData, fold: Fold, rng: np.random.Generator) -> tuple[TrainingData, Fold]:
    """Return one row of each group, drawn by weight and given the group's total weight, and the fold among them."""
    assert data.group_ids is not None
    # A group may have both training rows and rows of a validation file, so each role is sampled separately.
    roles, scoring_weights = np.zeros(len(data), np.int64), np.zeros(len(data))
    roles[data.hold_out_fold(fold).held_out_rows] = 1
    roles[fold.rows], scoring_weights[fold.rows] = 2, fold.weights
    keys = 3 * data.group_ids + roles
    order = np.lexsort((rng.exponential(size=len(data)) / np.maximum(data.weights, 1e-30), keys))
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    indices, weights = order[starts], np.add.reduceat(data.weights[order], starts)
    sample = replace(data[indices], weights=weights * np.count_nonzero(weights) / weights.sum())
    rows, excluded_rows = np.flatnonzero(roles[indices] == 2), np.flatnonzero(roles[indices] == 1)
    return sample, Fold(rows, sample.labels[rows], np.add.reduceat(scoring_weights[order], starts)[rows], excluded_rows)


def make_backfitter(
    data: TrainingData, plan: AdditivePlan, fold: Fold
) -> tuple[Backfitter, FloatMatrix, list[RankedColumn]]:
    """Return a model without crosses that holds out `fold`, the table that it bins, and that table's best columns."""
    task, table = data.task, data.hold_out_fold(fold).apply_steps(plan.groups.steps, plan.groups.levels)
    rows, levels = as_dense(table.matrix), table.levels
    columns = [
        RankedColumn(column, rows[:, column], levels is not None and levels[column] > 0, data.weights > 0)
        for column in select_best_columns(table, sizes.MAX_ADDITIVE_COLUMNS)
    ]
    targets = task.compute_loss_targets(table.labels)
    min_level_samples = 1 if data.may_store_rare_categories and data.group_ids is None else data.min_bin_samples
    model = Backfitter(
        targets,
        bool(task.classes),
        table.training_weights,
        not plan.is_streamed,
        data.min_bin_samples,
        min_level_samples,
        data.group_ids,
        task.loss,
    )
    return model, rows, columns


def _fit_bag(
    data: TrainingData,
    plan: AdditivePlan,
    fold: Fold,
    limits: SelectionLimits,
    rng: np.random.Generator,
    deadline: float,
) -> tuple[DoubleMatrix, list[EffectTable]]:
    """Return the fold's out-of-fold scores, and the effects after refitting with the fold included."""
    held_out_matrix = data.matrix[fold.rows] if plan.samples_groups else None
    if plan.samples_groups:
        data, fold = _sample_groups(data, fold, rng)
    task, (model, rows, columns) = data.task, make_backfitter(data, plan, fold)
    if fold.base_scores is not None:
        model.scores += (fold.base_scores / task.scale).astype(np.float32)
    ForwardSelection(model, columns, rng).select_crosses(fold, limits, deadline)
    if held_out_matrix is None:
        scores = model.compute_scores(fold.rows) * task.scale + task.centre
    else:
        scores = _build_predictor([export_effects(model, rows)], data, plan).compute_scores(held_out_matrix)
    # Rows of a validation file are never trained on, so their scores must be those of the stored model.
    if data.weights[data.hold_out_fold(fold).held_out_rows].any() or fold.all_labels is not None:
        model.set_targets(task.compute_loss_targets(data.labels))
        model.set_weights(data.weights)
        model.run_sweeps(_REFIT_SWEEPS)
    return scores, export_effects(model, rows)


def _build_predictor(bags: Sequence[list[EffectTable]], data: TrainingData, plan: AdditivePlan) -> Predictor:
    step, effects, penalties = average_bags(bags, None if data.may_store_rows else sizes.MAX_ADDITIVE_VALUES)
    features = ComponentFeatures((FeatureMap(None, steps=(*plan.groups.steps, step)),))
    task, solver = data.task, None
    if plan.is_streamed:
        row_count = max(sizes.PRECONDITIONER_VALUES // step.get_nonzeros_per_row(), 1)
        subsample = map_in_batches(data.matrix[np.arange(0, len(data), -(-len(data) // row_count))], features)
        solver = LbfgsSolver(
            task, penalties, "logistic" if task.classes else task.loss.name, subsample, 2 * plan.memory
        )
        solver = solver.set_initial_weights(effects, _MAX_PASSES)
    description = AdditiveDescription(step.get_nonzeros_per_row(), len(effects))
    return Predictor(features, task.build_head(effects, np.zeros(task.output_count)), description, solver, 1.0)


@dataclass(frozen=True)
class EffectTable:
    """A fitted cross, without its training rows."""

    binnings: tuple[tuple[int, bytes], ...]  # (column index, bytes of the cuts) for each crossed column.
    keys: Indices
    effects: FloatMatrix  # Shape (keys + 1, outputs). The last row is for all other bins.
    penalty: float  # Relative to the loss summed over the rows.
    sample_counts: Ints  # One for each key.

    def compute_importances(self) -> Doubles:
        """Return, for each key, the summed squared change of the training scores if its bin were not stored."""
        return self.sample_counts * np.square(self.effects[:-1] - self.effects[-1], dtype=np.float64).sum(axis=1)

    def select_bins(self, mask: Array) -> EffectTable:
        """Return the table with only the keys that `mask` selects."""
        effects = self.effects[np.append(mask, True)]
        return replace(self, keys=self.keys[mask], effects=effects, sample_counts=self.sample_counts[mask])


def export_effects(model: Backfitter, rows: FloatMatrix) -> list[EffectTable]:
    """Return an effect table for the intercept and for each cross. `rows` is the matrix that was binned."""
    binnings = list(dict.fromkeys(binning for cross in model.crosses for binning in cross.binnings))
    specs = {binning: (binning.column, binning.cuts.tobytes()) for binning in binnings}
    hashes = dict(zip(binnings, compute_bin_hashes(rows, *_pack_binnings(list(specs.values())))))
    # The intercept is a cross without binnings, whose only bin has no key.
    tables = [EffectTable((), np.empty(0, np.uint32), model.intercept.effects, 1.0, np.empty(0, np.int64))]
    training_rows = np.flatnonzero(model.training_mask)
    penalty_scale = 1 if model.is_logistic else 2 * model.noise_variance  # Converts to the summed loss.
    for cross in model.crosses:
        counts, example_rows = (
            model.counter.count_samples(cross.bins, len(cross.effects)),
            np.zeros(len(cross.effects), np.int64),
        )
        example_rows[cross.bins[training_rows]] = training_rows
        bins = np.flatnonzero(counts >= model.get_min_samples(cross))
        keys = np.sum([hashes[binning][example_rows[bins]] for binning in cross.binnings], axis=0, dtype=np.uint32)
        keys, first_indices = np.unique(keys, return_index=True)
        effects = cross.effects[np.append(bins[first_indices], -1)]
        effects[-1] = 0
        if cross.count_effect:
            effects += cross.count_effect.effects[encode_counts(np.append(counts[bins[first_indices]], 0))]
        cross_specs = tuple(sorted(specs[binning] for binning in cross.binnings))
        tables.append(
            EffectTable(cross_specs, keys, effects, cross.penalty * penalty_scale, counts[bins[first_indices]])
        )
    return tables


def average_bags(
    bags: Sequence[list[EffectTable]], max_values: int | None = None
) -> tuple[FeatureCrosses, FloatMatrix, Doubles]:
    """Return the mean of the bags: its step, its weights of shape (bins, outputs), and each bin's penalty.

    With `max_values`, the least important bins are dropped, so that at most about that many keys and weights remain.
    """
    merged: dict[tuple[tuple[tuple[int, bytes], ...], bytes], EffectTable] = {}
    for table in (table for tables in bags for table in tables):
        # Bags may keep different bins of the same cross.
        key = table.binnings, table.keys.tobytes()
        merged[key] = replace(table, effects=table.effects + merged[key].effects) if key in merged else table
    tables, crosses = list(merged.values()), [binnings for binnings, _ in merged]
    if max_values is not None:
        tables = _prune_bins(tables, max_values)
    distinct_binnings = sorted({binning for binnings in crosses for binning in binnings})
    binning_indices = {binning: index for index, binning in enumerate(distinct_binnings)}
    step = FeatureCrosses(
        *_pack_binnings(distinct_binnings),
        np.array([binning_indices[binning] for binnings in crosses for binning in binnings], np.int64),
        lengths_to_offsets(np.array([len(binnings) for binnings in crosses])),
        np.concatenate([table.keys for table in tables]),
        lengths_to_offsets(np.array([len(table.keys) for table in tables])),
    )
    penalties = np.concatenate([np.full(len(table.effects), table.penalty) for table in tables])
    return step, np.concatenate([table.effects for table in tables]) / np.float32(len(bags)), penalties


def _prune_bins(tables: list[EffectTable], max_values: int) -> list[EffectTable]:
    """Return `tables` without the bins that barely change the scores, or that exceed `max_values`."""
    importances = [table.compute_importances() for table in tables]
    ascending = np.sort(np.concatenate(importances))
    negligible_count = np.searchsorted(ascending.cumsum(), _PRUNED_IMPORTANCE * ascending.sum())
    pruned_count = int(max(negligible_count, len(ascending) - max_values / (1 + tables[0].effects.shape[1])))
    threshold = ascending[pruned_count - 1] if pruned_count else -1
    return [table.select_bins(values > threshold) for table, values in zip(tables, importances)]


def _pack_binnings(binnings: Sequence[tuple[int, bytes]]) -> tuple[Ints, Floats, Ints]:
    cuts = np.frombuffer(b"".join(cuts for _, cuts in binnings), np.float32).copy()
    columns = np.array([column for column, _ in binnings], np.int64)
    return columns, cuts, lengths_to_offsets(np.array([len(cuts) // 4 for _, cuts in binnings], np.int64))
