"""The monotonic component: a step function of each constrained column, which no other component may use.

The effects are backfitted beside the main effects of the other columns, so that they do not absorb those. Isotonic
regression then projects them onto the constraint.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from sofia_py.evaluation.summary import MonotonicDescription
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.steps.crosses import compute_bin_hashes
from sofia_py.features.steps.tabular import GatherColumns
from sofia_py.fitting.additive.backfitting import Backfitter
from sofia_py.fitting.additive.component import EffectTable, average_bags, make_backfitter
from sofia_py.fitting.additive.crosses import Binning, FeatureCross, RankedColumn
from sofia_py.fitting.additive.selection import ForwardSelection
from sofia_py.fitting.component import Component, ComponentFeatures, Predictor
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.folds import Fold
from sofia_py.fitting.plan import AdditivePlan
from sofia_py.rows.matrix import Matrix, select_dense_columns
from sofia_py.runtime.jit.array_types import Doubles, FloatMatrix
from sofia_py.runtime.threads import map_in_order

_MIN_BAGS = 4  # Each has other cuts, so their mean is smoother.
_MIN_BIN_ROWS, _MAX_CUTS = 30, 200
_SWEEPS, _REFIT_SWEEPS = 12, 4


def fit_monotonic(
    data: TrainingData,
    unmasked: Matrix,
    directions: dict[int, int],
    plan: AdditivePlan,
    folds: Sequence[Fold],
) -> Component:
    """Return the component for `directions`, {column: ±1}. Its folds are `folds` with its scores as `base_scores`.

    `unmasked` is `data.matrix` with the values of those columns.
    """
    indices = np.array(sorted(directions))
    values, signs = select_dense_columns(unmasked, indices), [directions[index] for index in indices.tolist()]
    selection = GatherColumns.from_indices(indices, unmasked.shape[1])

    def fit_bag(fold_index: int, bag: int) -> tuple[list[EffectTable], list[EffectTable]]:
        rng = np.random.default_rng([plan.seed % 2**63, fold_index, bag])
        return _fit_bag(data, values, signs, plan, folds[fold_index], rng)

    def build_predictor(bags: Sequence[list[EffectTable]]) -> Predictor:
        step, effects, _ = average_bags(bags)
        head = replace(data.task, centre=0.0).build_head(effects, np.zeros(1))
        features = ComponentFeatures((FeatureMap(None, steps=(selection, step)),))
        return Predictor(features, head, MonotonicDescription(len(indices)))

    scored_folds, scores, refitted_bags = [], [], list[list[EffectTable]]()
    bag_count = -(-_MIN_BAGS // len(folds))
    for fold_index, fold in enumerate(folds):
        # A bag takes as much memory as one of the additive model.
        jobs = [(fold_index, bag) for bag in range(bag_count)]
        bags, refitted = zip(*map_in_order(lambda job: fit_bag(*job), jobs, plan.bag_count))
        base_scores = build_predictor(bags).compute_scores(unmasked)
        scored_folds.append(replace(fold, base_scores=base_scores))
        scores.append(base_scores[fold.rows])
        refitted_bags += refitted
    # No other component has these effects, so the prior mean of its weight is 1.
    refit = partial(build_predictor, refitted_bags)
    return Component("monotonic", scored_folds, np.vstack(scores), refit, has_intercept=False, weight_scale=2.0)


def attach_monotonic(components: Sequence[Component], monotonic: Component) -> list[Component]:
    """Return `components` with `monotonic` as their base, followed by it, for the folds that they completed."""
    first = components[0]
    dependents = [replace(item, base_component=item.base_component or monotonic.name) for item in components]
    return [*dependents, replace(monotonic, folds=first.folds, scores=monotonic.scores[: len(first.scores)])]


def _fit_bag(
    data: TrainingData, values: FloatMatrix, signs: list[int], plan: AdditivePlan, fold: Fold, rng: np.random.Generator
) -> tuple[list[EffectTable], list[EffectTable]]:
    """Return the effects of the columns of `values`, fitted without `fold` and then with it."""
    model, _, columns = make_backfitter(data, plan, fold)
    ForwardSelection(model, columns, rng).add_main_effects()
    constrained = [RankedColumn(index, column, False, data.weights > 0) for index, column in enumerate(values.T)]
    binnings, first_index = [_bin_column(column, rng) for column in constrained], len(model.crosses)
    ForwardSelection(model, constrained, rng).add_main_effects()
    crosses, tables = model.crosses[first_index:], []
    for weights, sweep_count in (data.hold_out_fold(fold).training_weights, _SWEEPS), (data.weights, _REFIT_SWEEPS):
        model.set_weights(weights)
        model.run_sweeps(sweep_count)
        effects = [_project_effects(model, crosses, binning, sign) for binning, sign in zip(binnings, signs)]
        tables.append(list(map(_export_effects, binnings, effects)))
    return tables[0], tables[1]


def _bin_column(column: RankedColumn, rng: np.random.Generator) -> Binning:
    """Return a binning with at least one cut, whose last bin is for missing values."""
    if column.non_missing_count > 1:
        return column.bin_by_quantile(int(np.clip(column.row_count // _MIN_BIN_ROWS, 1, _MAX_CUTS)), rng.random())
    bins = 2 * (column.ranks >= column.non_missing_count).astype(np.uint32)
    return Binning(column.column, np.array([np.finfo(np.float32).max]), bins, 3)


def _project_effects(model: Backfitter, crosses: Sequence[FeatureCross], binning: Binning, sign: int) -> Doubles:
    """Return each bin's monotonic effect: the nearest to the sum of its column's `crosses`, plus a constant."""
    from scipy.optimize import isotonic_regression

    row_effects, row_weights = np.zeros(len(binning.bins)), model.weights[:, 0]
    for cross in crosses:
        if cross.columns == binning.columns:
            row_effects += cross.effects[cross.bins, 0]
    row_effects -= np.average(row_effects, weights=row_weights)
    weights = np.bincount(binning.bins, row_weights, binning.bin_count)
    is_fitted = model.counter.count_samples(binning.bins, binning.bin_count) >= model.min_bin_samples
    sums = np.bincount(binning.bins, row_weights * row_effects, binning.bin_count)
    means = np.divide(sums, weights, out=np.zeros(binning.bin_count), where=is_fitted & (weights > 0))
    fitted = np.flatnonzero((is_fitted & (weights > 0))[:-1])
    if len(fitted):  # A bin of too few rows takes the effect of the next.
        steps = isotonic_regression(means[fitted], weights=weights[fitted], increasing=sign > 0).x
        means[:-1] = steps[np.searchsorted(fitted, np.arange(len(means) - 1)).clip(max=len(fitted) - 1)]
    # The stack takes its mean prediction from one other component, so these effects must not change that mean.
    others = model.scores[:, 0] - row_effects
    return means + model.loss.choose_offset(others + means[binning.bins], others, model.targets[:, 0], row_weights)


def _export_effects(binning: Binning, effects: Doubles) -> EffectTable:
    """Return a table that lists every bin, so that only a missing value gets the effect for other bins."""
    examples = np.append(binning.cuts, np.float32(np.inf))[:, None]  # A cut belongs to the bin below it.
    table = np.tile(examples, binning.column + 1)
    keys = compute_bin_hashes(table, np.array([binning.column]), binning.cuts, np.array([0, len(binning.cuts)]))[0]
    order, specs = np.argsort(keys), ((binning.column, binning.cuts.tobytes()),)
    return EffectTable(
        specs, keys[order], effects[np.append(order, -1), None].astype(np.float32), 1.0, np.ones_like(order)
    )
