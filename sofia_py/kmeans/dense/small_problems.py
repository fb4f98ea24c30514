"""Hartigan's method for small problems: sweeps that compare every row with every centre, and a search by swaps.

With few centres, that is cheaper than keeping lists of neighbours. A kernel call runs many sweeps on one thread.
"""

import numpy as np

from sofia_py.features.distances.dense import compute_lane_distances, compute_squared_distance
from sofia_py.kmeans.dense.hartigan import FAR_DISTANCE_RATIO, try_move
from sofia_py.kmeans.dense.partition import DensePartition
from sofia_py.runtime.jit.array_types import DoubleMatrix, Doubles, FloatMatrix, Floats, Ints, f32, i64, u64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.simd import FLOAT32_LANES, broadcast_scalar, load_vector, store_vector, update_minima

# Limits on the multiplications per sweep and per row, and on the values in a copy of the rows.
_MAX_SWEEP_OPERATIONS, _MAX_ROW_OPERATIONS, _MAX_VALUES = 2e8, 8192, 1 << 22
_MAX_SWAP_CENTRES = 64  # With more centres, one swap changes the objective too little to repay its sweeps.
MAX_SWAP_ONLY_CENTRES = 12  # With so few centres, swaps find what merges and splits would.
_TOLERANCE = 3e-4  # Sweeps stop when one gains at most this fraction of the objective.
_SWAP_SWEEPS = 20
_SWAP_CENTRE_BUDGET, _MAX_FAILED_SWAPS = 64, 8  # The search ends after this budget / k consecutive failed swaps.
_MAX_SWAPS = 48
_NEW_OPTIMUM_GAIN = 3e-3  # A swap that gains a smaller fraction has only converged further, and counts as failed.


def is_small_problem(row_count: int, width: int, k: int) -> bool:
    """Return whether `SweepRefiner` is the faster refiner for `row_count` rows of `width` columns in `k` clusters."""
    row_operations = k * (width + 4)
    is_cheap_row = k <= _MAX_SWAP_CENTRES or row_operations <= _MAX_ROW_OPERATIONS
    return is_cheap_row and row_count * row_operations <= _MAX_SWEEP_OPERATIONS and row_count * width <= _MAX_VALUES


class SweepRefiner:
    """Runs sweeps in which each row may move to its nearest other centre. It has `HartiganRefiner`'s interface."""

    def __init__(self, partition: DensePartition, spherical: bool) -> None:
        self.partition, self.spherical = partition, spherical
        self.merge_partners, self.merge_costs = np.arange(partition.k), np.zeros(partition.k)
        self.distances = np.zeros(len(partition.labels), np.float32)  # Squared, from each row to its centre.
        self.initial_objective = self.objective = 0.0
        self.has_converged = True

    def run_rounds(self, round_count: int) -> float:
        """Run up to `round_count` sweeps from `partition.labels`, and return the decrease in the objective."""
        partition, k = self.partition, self.partition.k
        rows, panels = partition.packed_rows
        centres, counts = np.empty((k, rows.shape[1]), np.float32), np.zeros(k, np.int64)
        clusters = partition.padded_means, partition.cluster_weights, counts, centres
        scratch, totals = np.zeros((k + 3, FLOAT32_LANES), np.float32), np.zeros(2)
        inputs = rows, panels, partition.weights, self.spherical, round_count
        self.has_converged = _run_sweeps(*inputs, partition.labels, *clusters, scratch, self.distances, totals) > 0
        _find_merge_partners(centres, partition.cluster_weights, self.merge_partners, self.merge_costs)
        self.objective, gain = totals.tolist()
        self.initial_objective = self.objective + gain
        return gain

    @property
    def far_objective(self) -> float:
        """The objective of the rows that are far from their centres."""
        is_far = self.distances > FAR_DISTANCE_RATIO * self.objective / self.partition.cluster_weights.sum()
        return float(self.partition.weights[is_far] @ self.distances[is_far])

    def should_relocate(self) -> bool:
        """Return whether merges and splits may gain. With few centres, only far rows that swaps missed can."""
        return self.partition.k > MAX_SWAP_ONLY_CENTRES or 2 * self.far_objective > float(self.merge_costs.min())


def search_swaps(partition: DensePartition, spherical: bool, rng: np.random.Generator, budget_factor: int = 1) -> None:
    """Move one centre at a time to a random row, run sweeps, and retain the result if the objective is lower.

    Unlike a merge and a split, a swap may raise the objective at first, so it escapes more local optima.
    """
    if partition.k > _MAX_SWAP_CENTRES:
        return
    best = SweepRefiner(partition, spherical)
    best.run_rounds(_SWAP_SWEEPS)
    best_labels, failure_count = partition.labels.copy(), 0
    max_failures = 0 if partition.k == 1 else min(budget_factor * _SWAP_CENTRE_BUDGET // partition.k, _MAX_FAILED_SWAPS)
    for removal_draw, row_draw in rng.random((_MAX_SWAPS, 2)).tolist():
        if not best.objective or failure_count >= max_failures:
            break
        removed = _draw_index(1 / (best.merge_costs + 1e-9 * best.objective), removal_draw)
        label_map = np.arange(partition.k)
        label_map[removed] = best.merge_partners[removed]
        partition.labels[:] = label_map[best_labels]
        partition.labels[_draw_index(partition.weights * best.distances, row_draw)] = removed
        failure_count += 1
        if np.bincount(partition.labels, minlength=partition.k).all():
            trial = SweepRefiner(partition, spherical)
            trial.run_rounds(_SWAP_SWEEPS)
            if trial.objective < (1 - _TOLERANCE) * best.objective:
                if trial.objective < (1 - _NEW_OPTIMUM_GAIN) * best.objective:
                    failure_count = 0
                best, best_labels = trial, partition.labels.copy()
    partition.labels[:] = best_labels
    best.run_rounds(0)  # This restores the means.


def _draw_index(weights: Doubles, uniform: float) -> int:
    """Return an index in proportion to `weights`, given a `uniform` draw from [0, 1)."""
    cumulative = weights.cumsum()
    return int(cumulative.searchsorted((1 - uniform) * cumulative[-1]))


@kernel(fastmath=True)
def _run_sweeps(
    rows: FloatMatrix,
    panels: FloatMatrix,
    weights: Doubles,
    spherical: bool,
    max_sweeps: int,
    labels: Ints,
    means: DoubleMatrix,
    sizes: Doubles,
    counts: Ints,
    centres: FloatMatrix,
    scratch: FloatMatrix,
    distances: Floats,
    totals: Doubles,
) -> int:
    """Write the final objective and the gain to `totals`. Return 1 if the sweeps converged, and otherwise 0."""
    k = len(centres)
    _compute_means(rows, weights, labels, means[:k], sizes, counts)
    for j in range(k):
        _store_centre(means[j], spherical, centres[j])
    own_labels, other_distances, other_labels = scratch[k], scratch[k + 1], scratch[k + 2]
    for _ in range(max_sweeps):
        objective = sweep_gain = 0.0
        for panel_index in range(len(panels)):
            start = u64(panel_index * FLOAT32_LANES)
            lane_count = u64(min(FLOAT32_LANES, len(rows) - panel_index * FLOAT32_LANES))
            for lane in range(lane_count):
                own_labels[lane] = np.int32(labels[start + lane])
            excluded = load_vector(own_labels, 0)
            minima, nearest = broadcast_scalar(f32(3.4e38)), excluded
            for j in range(k):
                centre_distances = compute_lane_distances(panels[panel_index], centres[j])
                store_vector(scratch[j], 0, centre_distances)
                minima, nearest = update_minima(minima, nearest, centre_distances, f32(j), excluded)
            store_vector(other_distances, 0, minima)
            store_vector(other_labels, 0, nearest)
            for lane in range(lane_count):
                i = start + lane
                weight, old, new = weights[i], u64(labels[i]), u64(i64(other_labels[lane]))
                distances[i] = distance = scratch[old, lane]
                objective += weight * distance
                # Hartigan's rule without its divisions. The distances predate the moves of this panel's other rows.
                cost = other_distances[lane] * sizes[new] * (sizes[old] - weight)
                if cost < distance * sizes[old] * (sizes[new] + weight) and new != old:
                    gain = try_move(rows[i], weight, old, new, spherical, (means, sizes, counts))
                    if gain > 0:
                        labels[i], sweep_gain = new, sweep_gain + gain
                        _store_centre(means[old], spherical, centres[old])
                        _store_centre(means[new], spherical, centres[new])
        totals[0], totals[1] = objective, totals[1] + sweep_gain
        if sweep_gain <= _TOLERANCE * objective:
            return 1
    return 0


@inline
def _compute_means(
    rows: FloatMatrix, weights: Doubles, labels: Ints, means: DoubleMatrix, sizes: Doubles, counts: Ints
) -> None:
    for j in range(len(means)):
        sizes[j] = 0
        for column in range(means.shape[1]):
            means[j, column] = 0
    for i in range(len(rows)):
        row, mean, weight = rows[i], means[labels[i]], weights[i]
        sizes[labels[i]] += weight
        counts[labels[i]] += 1
        for column in range(len(row)):
            mean[column] += weight * row[column]
    for j in range(len(means)):
        for column in range(means.shape[1]):
            means[j, column] /= sizes[j]


@inline
def _store_centre(mean: Doubles, spherical: bool, centre: Floats) -> None:
    """Write `mean` to `centre` in float32, scaled to unit norm if `spherical`."""
    scale = 1.0
    if spherical:
        squared_norm = 1e-300
        for column in range(len(centre)):
            squared_norm += mean[column] ** 2
        scale = 1 / np.sqrt(squared_norm)
    for column in range(len(centre)):
        centre[column] = scale * mean[column]


@kernel(fastmath=True)
def _find_merge_partners(centres: FloatMatrix, sizes: Doubles, partners: Ints, costs: Doubles) -> None:
    """For each cluster, write the other cluster with the lowest merge cost (Ward's criterion), and that cost."""
    for j in range(len(centres)):
        costs[j] = 1e300
        for other in range(len(centres)):
            distance = compute_squared_distance(centres[j], centres[other])
            cost = distance * sizes[j] * (sizes[other] / (sizes[j] + sizes[other]))
            if cost < costs[j] and other != j:
                partners[j], costs[j] = other, cost
