"""Hartigan's method on dense rows: move a row if that lowers the objective after both means are updated.

Lloyd steps ignore a row's own contribution to its centre, so they stall early with many columns and small clusters.
Here a row considers only the neighbours of its centre. Threads propose moves against fixed centres, and then verify and
apply them in a fixed order for each cluster, so every move gains and the result is independent of the thread count.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from sofia_py.features.distances import find_approximate_neighbours, find_nearest_centres
from sofia_py.features.distances.quantised import INT16_NORM, multiply_quantized_panels, quantize_difference
from sofia_py.features.distances.search import find_nearest_in_row
from sofia_py.kmeans.centres import compute_hartigan_cost
from sofia_py.kmeans.dense.partition import DensePartition
from sofia_py.kmeans.row_storage import (
    PREFETCH_DISTANCE,
    load_stored_row,
    prefetch_stored_row,
    prefetch_vector,
)
from sofia_py.rows.matrix import as_dense, compute_squared_norms, group_by_label, lengths_to_offsets
from sofia_py.runtime.jit.array_types import (
    Array,
    DoubleMatrix,
    Doubles,
    FloatMatrix,
    Floats,
    Int32Matrix,
    IntMatrix,
    Ints,
    ShortMatrix,
    f32,
    u64,
)
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import bits_to_float, float_to_bits, prefetch
from sofia_py.runtime.jit.simd import PANEL_COLUMNS, PANEL_ROWS, allocate_padded_zeros
from sofia_py.runtime.threads import get_thread_count, map_in_order

_MAX_COST_RATIO = 1.01  # Moves up to this cost / gain ratio are verified, because centres shift during a round.
_LATER_NEIGHBOUR_COUNT = 32  # After the first round, nearly all moves are to this many of a cluster's neighbours.
_ACTIVE_FRACTION = 0.35  # After the first round, nearly all moves are among this fraction of the rows.
_MIN_REMAINING_FRACTION = 1e-9  # A move must leave this fraction of the cluster's weight, or rounding would dominate.
FAR_DISTANCE_RATIO = 10  # A far row's squared distance is over this multiple of the mean.
_MOVE_GROUP_COUNT, _MIN_PARALLEL_MOVE_VALUES = 16, 1 << 21  # A power of 2. Half as many threads can apply moves.
_TRIAL_ROWS, _TRIAL_VALUES = 128, 1 << 20  # Size of the sample that selects distance or angle for neighbours.


class HartiganRefiner:
    """Runs rounds of row reassignments, among the neighbours that each cluster has at construction."""

    has_converged = False  # The neighbour lists become stale before the rows stop moving.

    def __init__(self, partition: DensePartition, neighbour_count: int, spherical: bool) -> None:
        self.partition, self.spherical = partition, spherical
        self.neighbours = find_neighbour_clusters(partition, neighbour_count)
        self.merge_partners = np.arange(partition.k)  # For each cluster, the neighbour with the lowest merge cost.
        self.targets = np.zeros_like(partition.labels)
        # For each row: the squared distance to its centre, and the cost of its best move / the gain of leaving.
        self.distances, self.cost_ratios = np.zeros((2, len(partition.labels)), np.float32)
        self.initial_objective = self.far_objective = 0.0  # The objective before any move, and that of the far rows.

    def run_rounds(self, round_count: int) -> float:
        """Run `round_count` rounds of reassignments, and return the decrease in the objective."""
        partition, gain = self.partition, 0.0
        for round_index in range(round_count if partition.k > 1 else 0):
            members, offsets = partition.group_members()
            counts = np.diff(offsets)
            if round_index:
                sampled_ratios = np.sort(self.cost_ratios[:: 1 + len(members) // 4096])
                is_active = self.cost_ratios[members] <= sampled_ratios[int(_ACTIVE_FRACTION * len(sampled_ratios))]
                members, offsets = members[is_active], lengths_to_offsets(is_active)[offsets]
            best_ratios = self._propose_moves(members, offsets)
            if round_index + 1 < round_count and self.neighbours.shape[1] > _LATER_NEIGHBOUR_COUNT:
                best_neighbours = np.argsort(best_ratios, kind="stable")[:, :_LATER_NEIGHBOUR_COUNT]
                self.neighbours = np.take_along_axis(self.neighbours, best_neighbours, axis=1)
            self.initial_objective = self.initial_objective or float(partition.weights @ self.distances)
            if not round_index:
                self._propose_far_row_moves()
            gain += self._apply_moves(members[self.cost_ratios[members] < _MAX_COST_RATIO], counts)
        return gain

    def _apply_moves(self, moving: Ints, counts: Ints) -> float:
        """Verify and apply the proposed moves of the rows `moving`. Return the decrease in the objective."""
        partition = self.partition
        is_parallel = len(moving) * partition.rows.shape[1] >= _MIN_PARALLEL_MOVE_VALUES
        group_count = _MOVE_GROUP_COUNT if is_parallel else 1
        # Clusters form groups. Stage a XOR b has the moves between groups a and b, so its pairs of groups are disjoint.
        first, second = (labels[moving] * group_count // partition.k for labels in (partition.labels, self.targets))
        order, offsets = group_by_label((first ^ second) * group_count + np.minimum(first, second), group_count**2)
        moving = moving[order]
        labels, gains = (
            partition.labels[moving],
            np.zeros(len(moving)),
        )  # Gathered here to save the kernel cache misses.
        moves = partition.weights[moving], partition.row_indices[moving], self.targets[moving], labels, gains
        clusters = self.spherical, partition.padded_means, partition.cluster_weights, counts

        def apply_chunk(bounds: tuple[int, int]) -> None:
            chunk = (array[slice(*bounds)] for array in moves)
            arguments: tuple[Any, ...] = *partition.storage, partition.allocate_scratch(1)[0], *chunk, *clusters
            _apply_moves(*arguments)

        for start in range(0, group_count**2, group_count):
            pair_offsets = np.unique(offsets[start : start + group_count + 1]).tolist()
            stride = -(-max(len(pair_offsets) - 1, 1) // get_thread_count())
            list(map_in_order(apply_chunk, pairwise([*pair_offsets[:-1:stride], pair_offsets[-1]])))
        partition.labels[moving] = labels
        return float(gains.sum())

    def should_relocate(self) -> bool:
        """Return whether merges and splits may gain, which this refiner cannot rule out."""
        return True

    def _propose_far_row_moves(self) -> None:
        """Compare the rows that are far from their centres with all centres. Theirs may not be among the neighbours."""
        partition = self.partition
        mean_distance = self.initial_objective / partition.cluster_weights[: partition.k].sum()
        far_rows = np.flatnonzero(self.distances > FAR_DISTANCE_RATIO * mean_distance)
        self.far_objective = float(partition.weights[far_rows] @ self.distances[far_rows])
        if len(far_rows) and self.neighbours.shape[1] < partition.k - 1:
            nearest = find_nearest_centres(partition.rows[partition.row_indices[far_rows]], partition.get_centres())[0]
            is_moved = nearest != partition.labels[far_rows]
            self.targets[far_rows[is_moved]], self.cost_ratios[far_rows[is_moved]] = nearest[is_moved], 0

    def _propose_moves(self, members: Ints, offsets: Ints) -> FloatMatrix:
        """Find each row's best move. Return the minimum cost ratio per cluster and neighbour, shape (k, neighbours)."""
        partition = self.partition
        centres = partition.allocate_scratch(partition.k)
        centres[:] = partition.padded_means[: partition.k]
        grouped_rows = *partition.storage, partition.row_indices[members], partition.weights, members, offsets
        clusters = centres, partition.cluster_weights, compute_squared_norms(centres), self.neighbours, self.spherical
        neighbour_count, pair_count = self.neighbours.shape[1], -(-partition.rows.shape[1] // 2)
        best_ratios = np.full(self.neighbours.shape, 1e9, np.float32)
        outputs = self.merge_partners, self.targets, self.distances, self.cost_ratios, best_ratios

        def process_chunk(chunk: Ints) -> None:
            directions = allocate_padded_zeros((PANEL_ROWS, centres.shape[1]), np.int16)
            panels = allocate_padded_zeros((-(-neighbour_count // PANEL_COLUMNS), pair_count * PANEL_COLUMNS), np.int32)
            products = allocate_padded_zeros((PANEL_ROWS, len(panels) * PANEL_COLUMNS), np.int32)
            floats = np.empty((5, max(neighbour_count, PANEL_ROWS)), np.float32)
            scratch = directions, directions.view(np.int32), panels, products, floats, partition.allocate_scratch(1)[0]
            _propose_moves(*grouped_rows, chunk, *clusters, *scratch, *outputs)

        partition.run_in_parallel(process_chunk, np.arange(partition.k))
        return best_ratios


def find_neighbour_clusters(partition: DensePartition, count: int) -> IntMatrix:
    """Return up to `count` neighbours of each cluster, shape (k, n), by distance or by angle about the mean centre.

    In high dimensions, centres near the mean are close to all others, and displace those with a similar direction.
    """
    centres, k = partition.get_centres(), partition.k
    if count >= k - 1:
        return (np.arange(k)[:, None] + np.arange(1, k)) % k
    origin = partition.means[:k].mean(axis=0).astype(np.float32)
    centres -= origin
    directions = centres / np.sqrt(compute_squared_norms(centres) + np.float32(1e-30))[:, None]
    trial_rows = min(_TRIAL_ROWS, 1 + _TRIAL_VALUES // centres.shape[1])
    labels = partition.labels[:trial_rows]
    sample = as_dense(partition.rows[partition.row_indices[:trial_rows]]) - origin
    second_nearest = _score_points(sample, centres, labels).argmin(axis=1)

    def compute_mean_log_rank(points: FloatMatrix) -> float:
        """Return the mean log rank of each row's second nearest centre among the neighbours of its nearest."""
        scores = _score_points(points[labels], points, labels)
        return np.log1p((scores < scores[np.arange(len(labels)), second_nearest, None]).sum(axis=1)).mean()

    points = min(centres, directions, key=compute_mean_log_rank)
    neighbours = find_approximate_neighbours(points, count + 1)
    is_self = neighbours == np.arange(k)[:, None]
    is_self[:, -1] |= ~is_self.any(axis=1)  # Duplicate points have displaced the cluster itself.
    return neighbours[~is_self].reshape(k, count)


def _score_points(rows: FloatMatrix, points: FloatMatrix, labels: IntMatrix) -> FloatMatrix:
    """Return scores that rank `points` by distance from each row, with the point `labels[i]` last for row i."""
    scores = compute_squared_norms(points) - 2 * rows @ points.T
    scores[np.arange(len(labels)), labels] = np.inf
    return scores


@kernel(fastmath=True)
def _propose_moves(
    floats: FloatMatrix,
    halves: ShortMatrix,
    row_indices: Ints,
    weights: Doubles,
    members: Ints,
    offsets: Ints,
    clusters: Ints,
    centres: FloatMatrix,
    sizes: Doubles,
    squared_norms: Floats,
    neighbours: IntMatrix,
    spherical: bool,
    directions: ShortMatrix,
    pairs: Int32Matrix,
    panels: Int32Matrix,
    products: Int32Matrix,
    scratch: FloatMatrix,
    row: Floats,
    partners: Ints,
    targets: Ints,
    distances: Floats,
    ratios: Floats,
    best_ratios: FloatMatrix,
) -> None:
    """Rows and neighbours are quantised relative to the cluster's centre, so 16 bits suffice at any cluster radius."""
    rows, neighbour_count, pair_count = (floats, halves), neighbours.shape[1], (floats.shape[1] + 1) >> 1
    separations, neighbour_sizes, neighbour_norms = scratch[0], scratch[1], scratch[2]
    costs, radii = scratch[3][:neighbour_count], scratch[4]
    for j in clusters:
        if offsets[j] == offsets[j + 1]:
            continue
        for n, other in enumerate(neighbours[j]):
            prefetch_vector(centres[neighbours[j, min(n + 2, neighbour_count - 1)]])
            separations[n] = quantize_difference(centres[other], centres[j], directions[0])
            neighbour_sizes[n], neighbour_norms[n] = sizes[other], squared_norms[other]
            costs[n] = separations[n] * separations[n] * sizes[other] / (sizes[other] + sizes[j])
            panel = panels[n // PANEL_COLUMNS][n % PANEL_COLUMNS :]
            for pair in range(u64(pair_count)):
                panel[pair * u64(PANEL_COLUMNS)] = pairs[0, pair]
        partners[j] = neighbours[j, find_nearest_in_row(costs)[0]]
        for start in range(offsets[j], offsets[j + 1], PANEL_ROWS):
            group = members[start : min(start + PANEL_ROWS, offsets[j + 1])]
            for i in range(len(group)):
                prefetch_stored_row(rows, row_indices, start + PANEL_ROWS + i)
                for values in distances, ratios:
                    prefetch(values, group[i])
                prefetch(weights, group[i])
                prefetch(targets, group[i])
                loaded_row = load_stored_row(rows, row_indices[start + i], row)
                radii[i] = quantize_difference(loaded_row, centres[j], directions[i])
            multiply_quantized_panels(pairs, panels, products, pair_count, False)
            for i, member in enumerate(group):
                distance, factor = radii[i] * radii[i], f32(-2 / INT16_NORM**2) * radii[i]
                weight = weights[member]
                if spherical:  # LLVM vectorises the loop only if this branch is outside it.
                    _compute_move_costs(distance, factor, f32(weight), products[i], scratch, costs, True)
                else:
                    _compute_move_costs(distance, factor, f32(weight), products[i], scratch, costs, False)
                best, min_cost = find_nearest_in_row(costs)
                targets[member], distances[member], ratios[member] = neighbours[j, best], distance, 1e9
                if sizes[j] - weight > _MIN_REMAINING_FRACTION * sizes[j]:
                    gain = compute_hartigan_cost(distance, sizes[j], squared_norms[j], -weight, spherical)
                    ratios[member] = min(min_cost / (gain + 1e-300), 1e9)
                    min_ratios, scale = best_ratios[j], f32(1 / (gain + 1e-30))
                    for n in range(neighbour_count):
                        min_ratios[n] = bits_to_float(
                            min(float_to_bits(min_ratios[n]), float_to_bits(costs[n] * scale))
                        )


@inline
def _compute_move_costs(
    centre_distance: float,
    factor: float,
    weight: float,
    products: Array,
    neighbours: FloatMatrix,
    costs: Floats,
    spherical: bool,
) -> None:
    """Write to `costs` the cost of moving one row to each neighbour."""
    separations, sizes, squared_norms = neighbours[0], neighbours[1], neighbours[2]
    for n in range(len(costs)):
        distance = abs(centre_distance + separations[n] * (separations[n] + factor * f32(products[n])))
        costs[n] = compute_hartigan_cost(distance, sizes[n], squared_norms[n], weight, spherical)


@kernel(fastmath=True)
def _apply_moves(
    floats: FloatMatrix,
    halves: ShortMatrix,
    scratch: Floats,
    weights: Doubles,
    row_indices: Ints,
    targets: Ints,
    labels: Ints,
    gains: Doubles,
    spherical: bool,
    means: DoubleMatrix,
    sizes: Doubles,
    counts: Ints,
) -> None:
    """Apply, in order, the proposed moves that still lower the objective, and write each decrease to `gains`."""
    rows = floats, halves
    for i in range(len(row_indices)):
        prefetch_stored_row(rows, row_indices, i + PREFETCH_DISTANCE)
        row = load_stored_row(rows, row_indices[i], scratch)
        gains[i] = try_move(row, weights[i], labels[i], targets[i], spherical, (means, sizes, counts))
        if gains[i] > 0:
            labels[i] = targets[i]


@inline
def try_move(
    row: Floats, weight: float, old: int, new: int, spherical: bool, clusters: tuple[DoubleMatrix, Doubles, Ints]
) -> float:
    """Move `row` from cluster `old` to `new` if that lowers the objective. Return the decrease, or else 0."""
    means, sizes, counts = clusters
    if counts[old] == 1 or sizes[old] - weight <= _MIN_REMAINING_FRACTION * sizes[old]:
        return 0.0
    source, target = means[old], means[new]
    gain = _compute_exact_cost(row, source, sizes[old], -weight, spherical)
    gain -= _compute_exact_cost(row, target, sizes[new], weight, spherical)
    if gain <= 0:
        return 0.0
    sizes[old], sizes[new] = sizes[old] - weight, sizes[new] + weight
    counts[old], counts[new] = counts[old] - 1, counts[new] + 1
    source_rate, target_rate = weight / sizes[old], weight / sizes[new]
    for column in range(len(row)):
        source[column] -= source_rate * (row[column] - source[column])
        target[column] += target_rate * (row[column] - target[column])
    return weight * gain


@inline
def _compute_exact_cost(row: Floats, mean: Doubles, size: float, weight: float, spherical: bool) -> float:
    distance = squared_norm = 0.0
    for column in range(len(row)):
        distance += (row[column] - mean[column]) ** 2
    for column in range(len(row) * spherical):
        squared_norm += mean[column] ** 2
    return compute_hartigan_cost(distance, size, squared_norm, weight, spherical)
