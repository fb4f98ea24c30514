"""The automatic method for dense rows: bisecting k-means, refined by Hartigan's method and by merges and splits.

A row is compared with about log k centres during bisection and a few dozen per round of reassignments, never all k.
With `balance`, the centres suit an inverted-file index: lists have similar sizes, and none is probed by every query.
"""

import math
from typing import Any

import numpy as np

from sofia_py.features.distances import find_nearest_centres
from sofia_py.kmeans.centres import project_centres
from sofia_py.kmeans.coreset import draw_coreset
from sofia_py.kmeans.dense.bisection import bisect_clusters, relocate_dense_centres
from sofia_py.kmeans.dense.hartigan import HartiganRefiner
from sofia_py.kmeans.dense.partition import DensePartition
from sofia_py.kmeans.dense.small_problems import MAX_SWAP_ONLY_CENTRES, SweepRefiner, is_small_problem, search_swaps
from sofia_py.kmeans.seeding import require_distinct_rows, seed_centres, select_distinct_weighted_rows
from sofia_py.kmeans.settings import KMeansSettings
from sofia_py.rows.matrix import as_dense
from sofia_py.runtime.jit.array_types import Doubles, FloatMatrix, Ints
from sofia_py.runtime.progress import track_progress

COARSE_CENTRE_COUNT, COARSE_ROW_COUNT = 64, 8192  # This many rows suffice to train the first centres.
WARM_START_DIVISOR, _WARM_START_ROWS_PER_CENTRE = 8, 32  # A warm start uses 1/8 of the rows, if that is 32 per centre.
MIN_NEIGHBOUR_CLUSTERS, _MAX_NEIGHBOUR_CLUSTERS = 16, 96  # More neighbours cost more than another iteration gains.
REASSIGNMENT_ROUNDS = 3  # After this many rounds, the neighbour lists are stale.
# Two iterations beat ten Lloyd steps. Small problems continue for a fraction of a second's multiplications.
MIN_REFINE_ITERATIONS, _MAX_ITERATIONS, _OPERATION_BUDGET = 2, 30, 5e8
_MAX_FAST_ITERATIONS = 3  # Negligible for a small problem, and they correct a split through a compact group.
# Thresholds in rows per centre. Below the first, `fast` beats hierarchical k-means with no iteration. Below the second,
# Lloyd steps stall early and one iteration beats them. From the third, a third iteration still gains 0.25%.
_MINIMAL_REFINEMENT_ROWS, _ONE_ITERATION_ROWS, _THREE_ITERATION_ROWS = 30, 40, 100
_TOLERANCE = 1e-4  # Training stops when an iteration gains at most this fraction of the objective.
# Iterations pass their limit while they gain the first fraction of the objective, or the second if there are far rows.
_LARGE_GAIN, _FAR_ROWS_GAIN = 0.15, 0.01
# A small problem has up to this many sweeps per iteration, and stops when relocations gain at most this fraction.
_SMALL_PROBLEM_SWEEPS, _SMALL_PROBLEM_TOLERANCE = 20, 1e-3
_MIN_WARM_START_ROWS = 768  # For a warm start that is a small problem.
# From this many rows, swaps on the warm start take a small part of the time, so that many times more may fail.
_LONG_INPUT_ROWS, _LONG_INPUT_SWAP_FACTOR = 24_000, 4
_FIRST_SPLIT_CLUSTERS = 8  # The first splits are corrected at this many clusters.
# With `balance`, merges and splits minimise objective × (1 + penalty × imbalance), where imbalance = k Σn² / N². The
# initial penalty suffices for embeddings. It doubles in every iteration in which the imbalance exceeds the target.
_INITIAL_SIZE_PENALTY, _TARGET_IMBALANCE = 0.1, 1.15
_MAX_EQUALIZATION_LOSS = 0.02  # Equalising the norms of the centres may raise the objective by this fraction.


def train_bisecting(
    weights: Doubles | None,
    settings: KMeansSettings,
    rng: np.random.Generator,
    has_full_passes: bool,
    rows: FloatMatrix,
) -> tuple[FloatMatrix, FloatMatrix, Doubles, dict[str, Any]]:
    """Return the centres before and after refinement, shape (k, width), the cluster weights and training metadata."""
    k, spherical = settings.k, settings.spherical
    indices, weights = select_distinct_weighted_rows(rows, weights, settings, rng)
    require_distinct_rows(k, len(indices))
    partition = _build_partition(rows, indices, weights, settings, rng)
    if partition.k < k:  # Some rows are too similar for a split to separate them.
        centres = seed_centres(as_dense(rows), settings, rng, partition.get_centres())
        partition = DensePartition(rows, indices, weights, find_nearest_centres(rows, centres)[0][indices], k)
        require_distinct_rows(k, partition.k)
        partition.recompute_means()
    seeds = project_centres(partition.get_centres(), settings)
    iteration_limit = choose_iteration_limit(partition, settings, has_full_passes)
    iterations = _refine_partition(partition, settings, iteration_limit, rng)
    objective = _compute_final_objective(partition, settings)
    if settings.balance and not spherical:  # Spherical centres already have equal norms.
        return seeds, equalize_centre_norms(partition, objective), partition.cluster_weights, {"steps": iterations}
    metadata = {"steps": iterations, "objective": objective / weights.sum()}
    return seeds, project_centres(partition.get_centres(), settings), partition.cluster_weights, metadata


def _build_partition(
    rows: FloatMatrix, indices: Ints, weights: Doubles, settings: KMeansSettings, rng: np.random.Generator
) -> DensePartition:
    """Return a partition of `rows[indices]`, which are in random order, into k clusters."""
    k, shape = settings.k, (len(indices), rows.shape[1])
    if uses_sweeps(*shape, settings) and not uses_warm_start(*shape, settings):
        return _bisect_from_one_cluster(rows, indices, weights, k, settings)
    centres = _train_initial_centres(rows, indices, weights, settings, rng)
    labels, distances = (values[indices] for values in find_nearest_centres(rows, centres))
    partition = DensePartition(rows, indices, weights, labels, k)
    if settings.balance:
        update_size_penalty(partition, float(weights @ distances))
    # Reassignments among few clusters are cheap, and correct the earlier splits.
    if k // 4 > max(partition.k, COARSE_CENTRE_COUNT):
        bisect_clusters(partition, k // 4)
        is_minimal = uses_minimal_refinement(len(indices), settings)
        neighbour_count = choose_neighbour_count(partition) // (2 if is_minimal else 1)
        HartiganRefiner(partition, neighbour_count, settings.spherical).run_rounds(1 if is_minimal else 2)
    if partition.k < k:
        bisect_clusters(partition, k)
    else:
        _recompute_means(partition, settings)
    return partition


def _recompute_means(partition: DensePartition, settings: KMeansSettings) -> None:
    if uses_sweeps(*partition.shape, settings):  # Its packed rows need no grouping by cluster.
        SweepRefiner(partition, settings.spherical).run_rounds(0)
    else:
        partition.recompute_means()


def _train_initial_centres(
    rows: FloatMatrix, indices: Ints, weights: Doubles, settings: KMeansSettings, rng: np.random.Generator
) -> FloatMatrix:
    """Return centres trained on a coreset: all k as a warm start if there are many rows, or else a few coarse ones."""
    k = settings.k
    if row_count := count_warm_start_rows(len(indices), rows.shape[1], settings):
        is_long = len(indices) >= _LONG_INPUT_ROWS
        indices, weights = draw_coreset(rows, indices, weights, row_count, rng)
        initial = _build_partition(rows.take(indices, axis=0), np.arange(len(indices)), weights, settings, rng)
        iterations = max(MIN_REFINE_ITERATIONS, count_budgeted_iterations(initial, settings))
        _refine_partition(initial, settings, iterations, rng)
        if is_long and uses_sweeps(*initial.shape, settings):
            search_swaps(initial, settings.spherical, rng, _LONG_INPUT_SWAP_FACTOR)
        return initial.get_centres()
    row_count = COARSE_ROW_COUNT // (2 if uses_minimal_refinement(len(indices), settings) else 1)
    indices, weights = draw_coreset(rows, indices, weights, row_count, rng)
    initial = _bisect_from_one_cluster(rows, indices, weights, min(k, COARSE_CENTRE_COUNT), settings)
    HartiganRefiner(initial, MIN_NEIGHBOUR_CLUSTERS, settings.spherical).run_rounds(REASSIGNMENT_ROUNDS)
    return initial.get_centres()


def _bisect_from_one_cluster(
    rows: FloatMatrix, indices: Ints, weights: Doubles, k: int, settings: KMeansSettings
) -> DensePartition:
    """Return `rows[indices]` in up to `k` clusters, after correcting the first splits by reassignments."""
    partition = DensePartition(rows, indices, weights, np.zeros_like(indices), k)
    if k > 2 * _FIRST_SPLIT_CLUSTERS:
        bisect_clusters(partition, _FIRST_SPLIT_CLUSTERS)
        _create_refiner(partition, settings).run_rounds(REASSIGNMENT_ROUNDS)
    bisect_clusters(partition, k)
    return partition


def _create_refiner(partition: DensePartition, settings: KMeansSettings) -> HartiganRefiner | SweepRefiner:
    if uses_sweeps(*partition.shape, settings):
        return SweepRefiner(partition, settings.spherical)
    return HartiganRefiner(partition, choose_neighbour_count(partition), settings.spherical)


def _refine_partition(
    partition: DensePartition, settings: KMeansSettings, max_iterations: int, rng: np.random.Generator
) -> int:
    """Alternate row reassignments with centre relocations, and return the number of iterations."""
    if not max_iterations:
        return 0
    is_warm = uses_warm_start(*partition.shape, settings)
    round_count, tolerance = REASSIGNMENT_ROUNDS - int(is_warm), _TOLERANCE
    if is_small := uses_sweeps(*partition.shape, settings):
        round_count, tolerance = _SMALL_PROBLEM_SWEEPS, _SMALL_PROBLEM_TOLERANCE
    if uses_minimal_refinement(len(partition.labels), settings):
        round_count = 1
    if is_small and not is_warm and partition.k <= MAX_SWAP_ONLY_CENTRES:
        search_swaps(partition, settings.spherical, rng)
        return 1
    relocation_gain: float | None = None
    with track_progress("k-means", max_iterations, "iteration") as advance:
        for iteration in range(1, _MAX_ITERATIONS + 1):
            refiner = _create_refiner(partition, settings)
            gain = refiner.run_rounds(round_count)
            has_reached_limit = iteration >= max_iterations and (
                settings.fast or not _is_far_from_optimum(refiner, gain, relocation_gain)
            )
            if has_reached_limit or iteration == _MAX_ITERATIONS:
                break
            if settings.balance:
                update_size_penalty(partition, refiner.initial_objective)
            relocation_gain = 0.0
            if refiner.should_relocate():
                relocation_gain = relocate_dense_centres(partition, refiner.merge_partners)
            advance(objective=refiner.initial_objective - gain - relocation_gain)
            if relocation_gain + (0 if refiner.has_converged else gain) <= tolerance * refiner.initial_objective:
                break
    if is_small and not is_warm:
        search_swaps(partition, settings.spherical, rng)
    return iteration


def _is_far_from_optimum(refiner: HartiganRefiner | SweepRefiner, gain: float, relocation_gain: float | None) -> bool:
    """Return whether the last iteration gained much, or far rows may yet gain from centres of their own."""
    objective = refiner.initial_objective
    if gain + (relocation_gain or 0) > _LARGE_GAIN * objective:
        return True
    threshold = _FAR_ROWS_GAIN * objective
    return refiner.far_objective > threshold and (relocation_gain is None or relocation_gain > threshold)


def _compute_final_objective(partition: DensePartition, settings: KMeansSettings) -> float:
    _recompute_means(partition, settings)  # Incremental updates leave rounding errors where a mean should be 0.
    if settings.spherical:
        return 2 * float(partition.cluster_weights @ (1 - np.linalg.norm(partition.means, axis=1)))
    return partition.compute_objective()


def uses_minimal_refinement(row_count: int, settings: KMeansSettings) -> bool:
    """Return whether even the reassignments before reaching k clusters are reduced."""
    return settings.fast and row_count < _MINIMAL_REFINEMENT_ROWS * settings.k


def uses_sweeps(row_count: int, width: int, settings: KMeansSettings) -> bool:
    """Return whether rows are reassigned by `SweepRefiner`. With `balance` it would undo too much of the balancing."""
    return not settings.balance and is_small_problem(row_count, width, settings.k)


def count_warm_start_rows(row_count: int, width: int, settings: KMeansSettings) -> int:
    """Return the size of the coreset that all k centres are trained on first, or 0 if there are too few rows."""
    k, fraction = settings.k, row_count // WARM_START_DIVISOR
    small_count = max(fraction, _MIN_WARM_START_ROWS, _WARM_START_ROWS_PER_CENTRE * k)
    if 2 * small_count <= row_count and uses_sweeps(small_count, width, settings):
        return small_count
    return fraction if fraction >= max(_WARM_START_ROWS_PER_CENTRE * k, COARSE_ROW_COUNT) else 0


def uses_warm_start(row_count: int, width: int, settings: KMeansSettings) -> bool:
    """Return whether all k centres are trained on a coreset first."""
    return count_warm_start_rows(row_count, width, settings) > 0


def choose_iteration_limit(partition: DensePartition, settings: KMeansSettings, has_full_passes: bool) -> int:
    """Return the maximum number of iterations at k clusters. Later passes over the full input replace one."""
    row_count, k, budgeted = len(partition.labels), partition.k, count_budgeted_iterations(partition, settings)
    if settings.fast:
        was_refined = uses_minimal_refinement(row_count, settings) and k // 4 > COARSE_CENTRE_COUNT
        return max(int(not was_refined), min(budgeted, _MAX_FAST_ITERATIONS))
    if uses_warm_start(*partition.shape, settings) or row_count < _ONE_ITERATION_ROWS * k:
        return max(1, budgeted)
    if settings.balance:  # Cluster sizes are balanced between iterations.
        return max(MIN_REFINE_ITERATIONS, budgeted)
    iterations = MIN_REFINE_ITERATIONS + int(row_count >= _THREE_ITERATION_ROWS * k)
    return max(iterations - int(has_full_passes), budgeted)


def count_budgeted_iterations(partition: DensePartition, settings: KMeansSettings) -> int:
    """Return the number of iterations that fit in `_OPERATION_BUDGET`."""
    if uses_sweeps(*partition.shape, settings):
        return _MAX_ITERATIONS
    operations = len(partition.labels) * (partition.rows.shape[1] + 64) * (choose_neighbour_count(partition) + 16)
    return min(int(_OPERATION_BUDGET / operations), _MAX_ITERATIONS)


def choose_neighbour_count(partition: DensePartition) -> int:
    """Return the number of clusters that a row may move to. In low dimensions few clusters are adjacent."""
    estimate = min(2 * math.sqrt(partition.k), 3 * partition.rows.shape[1], _MAX_NEIGHBOUR_CLUSTERS)
    return MIN_NEIGHBOUR_CLUSTERS * max(1, round(estimate / MIN_NEIGHBOUR_CLUSTERS))


def update_size_penalty(partition: DensePartition, objective: float) -> None:
    """Initialise `partition.size_penalty`, or double it if the imbalance is still above the target."""
    total_weight, sizes = partition.weights.sum(), partition.cluster_weights
    if not partition.size_penalty:
        partition.size_penalty = _INITIAL_SIZE_PENALTY * objective / total_weight**2
    elif partition.k * (sizes @ sizes) > _TARGET_IMBALANCE * total_weight**2:
        partition.size_penalty *= 2


def equalize_centre_norms(partition: DensePartition, objective: float) -> FloatMatrix:
    """Return the centres, shape (k, width), moved towards an equal distance from the mean of all rows.

    In high dimensions the centre of a diffuse cluster is near that mean, so nearly every query probes it (a hub).
    In low dimensions a small move exhausts the permitted loss, and the centres barely change.
    """
    sizes = partition.cluster_weights
    offsets = partition.means - np.average(partition.means, axis=0, weights=sizes)
    norms = np.linalg.norm(offsets, axis=1)
    shifts = np.average(norms, weights=sizes) - norms
    loss, max_loss = float(sizes @ shifts**2), _MAX_EQUALIZATION_LOSS * objective
    fraction = math.sqrt(max_loss / loss) if loss > max_loss else 1.0
    scales = fraction * shifts / np.where(norms, norms, 1)
    return (partition.means + offsets * scales[:, None]).astype(np.float32)
