"""Lloyd's algorithm: assign every row, then move each centre to the mean of its rows."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np

from sofia_py.features.dictionary import Dictionary
from sofia_py.kmeans.centres import AssignedBatch, ClusterSums, project_centres
from sofia_py.kmeans.far_rows import FarRows, RowGroup, count_far_rows
from sofia_py.kmeans.seeding import seed_centres
from sofia_py.kmeans.settings import MAX_KMEANS_STEPS, KMeansSettings
from sofia_py.kmeans.training_rows import TrainingRows, compute_weighted_sum
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import (
    Matrix,
    SparseMatrix,
    as_dense,
    as_sparse,
    compute_squared_norms,
    get_values,
    replace_values,
)
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import Doubles, FloatMatrix
from sofia_py.runtime.progress import track_progress

_TOLERANCE = 1e-5  # `train_lloyd` stops when a step gains at most this fraction of the objective.
_PASS_TOLERANCE = 2.5e-3  # Refinements and updates stop sooner, because they start near an optimum.
# Before each later step, a centre advances by this fraction of its last displacement, as it usually would anyway.
# A fraction below 1 cannot undo the gain of that displacement.
_MOMENTA = 0.5, 0.8
_MAX_UPDATE_STEPS = 100


@dataclass(frozen=True)
class LloydStep:
    old_centres: Matrix
    new_centres: Matrix
    counts: Doubles
    objective: float  # The objective of `old_centres`.
    far_rows: FarRows = field(default_factory=FarRows)  # The rows farthest from `old_centres`, if requested.


@dataclass
class _PassTotals:
    sums: Any  # `ClusterSums` or `SupportSums`, or the `AssignedBatch` of one tile.
    far_rows: FarRows

    def __iadd__(self, other: _PassTotals) -> _PassTotals:
        self.sums += other.sums
        self.far_rows += other.far_rows
        return self


def train_lloyd(
    rows: TrainingRows,
    seeds: FloatMatrix,
    old_counts: Doubles,
    existing_count: int,
    settings: KMeansSettings,
    rng: np.random.Generator,
) -> tuple[FloatMatrix, Doubles, int]:
    """Return the centres, shape (k, width), their counts and the number of steps.

    The first `existing_count` centres are never reseeded.
    """
    max_steps = MAX_KMEANS_STEPS if settings.iterations is None else settings.iterations
    last_step, step_count = LloydStep(seeds, seeds, old_counts, np.inf), 0
    reseed_empty = partial(_reseed_empty_clusters, rows, existing_count, settings, rng)
    with track_progress("k-means", settings.iterations) as advance:
        for step in _iter_steps(rows, last_step, settings, repeat(0.0, max_steps), last_step, reseed_empty):
            gain = last_step.objective - step.objective
            last_step, step_count = step, step_count + 1
            advance(objective=step.objective)
            has_converged = settings.iterations is None and gain <= _TOLERANCE * step.objective
            if has_converged or np.array_equal(get_values(step.old_centres), get_values(step.new_centres)):
                break
    return as_dense(last_step.new_centres), last_step.counts, step_count


def run_first_pass(rows: TrainingRows, dictionary: Dictionary, k: int) -> LloydStep:
    """Return one step over the full input, with as many of the farthest rows as suit training `k` centres."""
    return _run_step(rows, dictionary.vectors, far_row_count=count_far_rows(rows, k))


def refine_on_full_input(
    rows: TrainingRows, dictionary: Dictionary, first_step: LloydStep, settings: KMeansSettings
) -> Dictionary:
    """Return `dictionary`, which has converged on a sample, after `first_step` and up to two more Lloyd steps."""
    project_centres(first_step.new_centres, settings)
    # Few text rows change cluster after the first step, which removes the sampling noise.
    momenta = () if isinstance(dictionary.vectors, SparseMatrix) else _MOMENTA
    steps = chain([first_step], _iter_steps(rows, first_step, settings, momenta))
    step, objective, pass_count = _run_until_converged(steps, "refining", 1 + len(momenta))
    metadata = {"passes": pass_count, "objective": objective / step.counts.sum()}
    return replace(dictionary, vectors=step.new_centres, counts=step.counts, training=dictionary.training | metadata)


def update_centres(rows: TrainingRows, centres: FloatMatrix, counts: Doubles, settings: KMeansSettings) -> Dictionary:
    """Return `centres` after Lloyd steps on `rows`, in which each old centre acts as a row weighted by its count."""
    prior = LloydStep(centres, centres, counts, np.inf)
    steps = _iter_steps(rows, prior, settings, repeat(0.0, _MAX_UPDATE_STEPS), prior)
    step, objective, step_count = _run_until_converged(steps, "k-means")
    total_weight = rows.sample_total_weight / rows.sample_fraction
    metadata = {"steps": step_count, "objective": max(objective, 0.0) / total_weight}
    return Dictionary(step.new_centres, counts=step.counts, training=metadata)


def _run_until_converged(
    steps: Iterator[LloydStep], label: str, max_steps: int | None = None
) -> tuple[LloydStep, float, int]:
    """Return the first step that gains little, or the last one; the objective after it; and the number of steps."""
    with track_progress(label, max_steps, "pass") as advance:
        for step_count, step in enumerate(steps, 1):  # noqa: B007
            gain = step.counts @ compute_squared_norms(_compute_displacement(step.old_centres, step.new_centres))
            advance(objective=step.objective - gain)
            if gain <= _PASS_TOLERANCE * step.objective:
                break
    return step, float(step.objective - gain), step_count


def _iter_steps(
    rows: TrainingRows,
    step: LloydStep,
    settings: KMeansSettings,
    momenta: Iterable[float],
    prior: LloydStep | None = None,
    reseed_empty: Callable[[Matrix, Doubles], None] = lambda *_: None,
) -> Iterator[LloydStep]:
    """Yield the steps after `step`, one per momentum. Every mean includes `prior`'s centre, weighted by its count."""
    for momentum in momenta:
        centres = step.new_centres
        if momentum:
            extrapolated = get_values(_compute_displacement(step.old_centres, centres)) * np.float32(momentum)
            extrapolated += get_values(centres)
            centres = project_centres(replace_values(centres, extrapolated), settings)
        step = _run_step(rows, centres, prior)
        reseed_empty(step.new_centres, step.counts)
        project_centres(step.new_centres, settings)
        yield step


def _run_step(rows: TrainingRows, centres: Matrix, prior: LloydStep | None = None, far_row_count: int = 0) -> LloydStep:
    assign_tile = partial(_assign_tile, Dictionary(centres))
    nonzeros = len(centres.values) if isinstance(centres, SparseMatrix) else None
    totals = rows.sum_over_tiles(assign_tile, partial(_create_zero_totals, centres.shape, nonzeros, far_row_count))
    sums, counts = totals.sums, totals.sums.weights
    if isinstance(centres, SparseMatrix):
        return LloydStep(centres, sums.compute_means(centres), counts, sums.objective, totals.far_rows)
    if prior and prior.counts.any():
        sums.add_centres(prior.new_centres, prior.counts)
    counts = counts.copy()
    if not counts.all():  # A cluster with no rows keeps its centre.
        sums.add_centres(centres, (counts == 0).astype(np.float64))
    return LloydStep(centres, sums.compute_means(), counts, sums.objective, totals.far_rows)


def _create_zero_totals(shape: tuple[int, int], nonzeros: int | None, far_row_count: int) -> _PassTotals:
    """Return empty totals for centres of `shape`, which are sparse unless `nonzeros` is None."""
    if nonzeros is None:
        return _PassTotals(ClusterSums.create_zeros(*shape), FarRows(far_row_count))
    from sofia_py.kmeans.sparse.means import SupportSums

    return _PassTotals(SupportSums.create_zeros(shape[0], nonzeros), FarRows(far_row_count))


def _assign_tile(dictionary: Dictionary, tile: Tile, weights: Doubles | None) -> _PassTotals:
    labels, squared_distances = dictionary.assign_rows(tile)
    assigned = AssignedBatch(tile.matrix, labels, compute_weighted_sum(squared_distances, weights), weights)
    far_rows = FarRows(len(labels), [RowGroup(tile.matrix, weights, labels, squared_distances)])
    if not isinstance(dictionary.vectors, SparseMatrix):
        return _PassTotals(assigned, far_rows)
    from sofia_py.kmeans.sparse.means import restrict_to_support

    restricted = restrict_to_support(replace(assigned, rows=as_sparse(tile.matrix)), dictionary.vectors)
    return _PassTotals(restricted, far_rows)


def _compute_displacement(old_centres: Matrix, new_centres: Matrix) -> Matrix:
    return replace_values(new_centres, get_values(new_centres) - get_values(old_centres))


def _reseed_empty_clusters(
    rows: TrainingRows,
    existing_count: int,
    settings: KMeansSettings,
    rng: np.random.Generator,
    centres: Matrix,
    counts: Doubles,
) -> None:
    """Replace the centres of empty clusters in place, by k-means++."""
    is_empty, centres = counts == 0, as_dense(centres)
    is_empty[:existing_count] = False
    if is_empty.any():
        settings, retained = replace(settings, seeding="kmeans_pp"), centres[~is_empty]
        seed = partial(seed_centres, settings=settings, initial_centres=retained, weights=rows.weights)
        with suppress(SofiaError):  # Raised if every row of the sample is already a centre.
            centres[is_empty] = rows.matrix.apply_function(partial(seed, rng=rng.spawn(1)[0]))[len(retained) :]
