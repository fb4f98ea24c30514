"""Bisection of dense clusters: to increase k, or to relocate a centre by a merge and a split."""

import math

import numpy as np

from sofia_py.kmeans.centres import pair_merges_with_splits
from sofia_py.kmeans.dense.partition import DensePartition
from sofia_py.kmeans.row_storage import (
    PREFETCH_DISTANCE,
    RowStorage,
    load_stored_row,
    prefetch_stored_row,
)
from sofia_py.runtime.jit.array_types import Doubles, FloatMatrix, Floats, IntMatrix, Ints, ShortMatrix, f32, f64
from sofia_py.runtime.jit.decorators import inline, kernel

_MAX_AXIS_ROWS, _POWER_ITERATIONS = 128, 3  # An approximate axis suffices, because reassignments follow.
_MAX_AXIS_VALUES = 1 << 21  # Very wide rows estimate the axis from fewer rows, as every thread copies them.
_OUTLIER_RATIO = 6.0  # An outlier's squared distance is at least this multiple of the cluster's mean.


class SplitCandidates:
    """For each cluster, the rows that a split would remove, and a lower bound on the gain in the objective."""

    def __init__(self, partition: DensePartition) -> None:
        self.partition = partition
        members, offsets = partition.group_members()
        k, max_k = partition.k, len(partition.cluster_weights)
        self.member_indices = members
        self.grouped_rows = *partition.storage, partition.row_indices[members], partition.weights[members], members
        # Each cluster's range in the grouped rows. The rows from its split offset onwards would form a new cluster.
        self.spans = np.zeros((3, max_k), np.int64)
        self.starts, self.split_offsets, self.stops = self.spans
        self.starts[:k], self.stops[:k] = offsets[:-1], offsets[1:]
        self.gains, self.projections = np.zeros(max_k), np.empty(len(members), np.float32)
        self.find_splits(np.arange(k))

    def find_splits(self, clusters: Ints) -> None:
        """Update `split_offsets` and `gains` for `clusters`."""
        partition = self.partition
        axis_rows = min(_MAX_AXIS_ROWS, 2 + _MAX_AXIS_VALUES // partition.rows.shape[1])
        penalty = partition.size_penalty * partition.k

        def process_chunk(chunk: Ints) -> None:
            scratch = partition.allocate_scratch(4 + axis_rows)
            _find_splits(*self.grouped_rows, self.spans, chunk, penalty, scratch, self.projections, self.gains)

        partition.run_in_parallel(process_chunk, clusters)

    def apply_splits(self, clusters: Ints, new_clusters: Ints) -> None:
        """Split `clusters`, labelling the removed rows with `new_clusters`. The means are not updated."""
        self.starts[new_clusters], self.stops[new_clusters] = self.split_offsets[clusters], self.stops[clusters]
        self.stops[clusters] = self.split_offsets[clusters]
        for j in new_clusters.tolist():
            self.partition.labels[self.member_indices[self.starts[j] : self.stops[j]]] = j


def bisect_clusters(partition: DensePartition, k: int) -> None:
    """Repeatedly split the half of the clusters with the highest gains, until there are `k` or none can be split."""
    if partition.k < k:
        splits = SplitCandidates(partition)
        while split_count := min(k - partition.k, math.ceil(np.count_nonzero(splits.gains) / 2)):
            best = np.argsort(-splits.gains, kind="stable")[:split_count]
            new_clusters = np.arange(split_count) + partition.k
            partition.k += split_count
            splits.apply_splits(best, new_clusters)
            if partition.k < k:
                splits.find_splits(np.append(best, new_clusters))
    partition.recompute_means()


def relocate_dense_centres(partition: DensePartition, partners: Ints) -> float:
    """Merge clusters into their `partners` and split as many others. Return the decrease in the objective."""
    splits = SplitCandidates(partition)
    sizes, differences = partition.cluster_weights, partition.means[partners]
    differences -= partition.means
    size_products = sizes * sizes[partners]
    ward_costs = np.einsum("ij,ij->i", differences, differences) * size_products / (sizes + sizes[partners])
    costs = ward_costs + 2 * partition.size_penalty * partition.k * size_products
    merged, targets, split = pair_merges_with_splits(costs, partners, splits.gains)
    label_map = np.arange(partition.k)
    label_map[merged] = targets
    partition.labels[:] = label_map[partition.labels]
    splits.apply_splits(split, merged)
    partition.recompute_means(np.concatenate([targets, split, merged]))
    return float(splits.gains[split].sum() - costs[merged].sum())


@kernel(fastmath=True)
def _find_splits(
    floats: FloatMatrix,
    halves: ShortMatrix,
    row_indices: Ints,
    weights: Doubles,
    members: Ints,
    spans: IntMatrix,
    clusters: Ints,
    penalty: float,
    scratch: FloatMatrix,
    projections: Floats,
    gains: Doubles,
) -> None:
    rows, centre, axis = (floats, halves), scratch[0], scratch[1]
    for j in clusters:
        start, stop = spans[0, j], spans[2, j]
        cluster = row_indices[start:stop], weights[start:stop], members[start:stop], projections[start:stop]
        _find_principal_axis(rows, cluster[0][: len(scratch) - 4], cluster[1], scratch)
        farthest, max_distance, total = 0, 0.0, 0.0
        for i in range(start, stop):
            prefetch_stored_row(rows, row_indices, i + PREFETCH_DISTANCE)
            projections[i], squared_distance = _project_row(
                load_stored_row(rows, row_indices[i], scratch[2]), centre, axis
            )
            total += squared_distance
            if squared_distance > max_distance:
                farthest, max_distance = row_indices[i], squared_distance
        retained_count, gains[j] = _try_split(cluster, 0.0, penalty, 0, 0.0)
        # The rows that estimate the axis may miss an outlier, so also try a split in the direction of one.
        if max_distance * (stop - start) >= _OUTLIER_RATIO * total > 0:
            _project_towards_outlier(rows, farthest, cluster[0], cluster[3], scratch)
            retained_count, gains[j] = _try_split(
                cluster, math.sqrt(max_distance) / 2, penalty, retained_count, gains[j]
            )
        spans[1, j] = start + retained_count


@inline
def _try_split(
    cluster: tuple[Ints, Doubles, Ints, Floats], threshold: float, penalty: float, retained_count: int, best_gain: float
) -> tuple[int, float]:
    """If a split of the projections beats `best_gain`, put its retained rows first. Return their count and the gain."""
    row_indices, weights, members, projections = cluster
    threshold, gain = _optimise_threshold(projections, weights, threshold, penalty)
    if gain <= best_gain:
        return retained_count, best_gain
    count = 0
    for i in range(len(row_indices)):
        if projections[i] <= threshold:
            row_indices[i], row_indices[count] = row_indices[count], row_indices[i]
            weights[i], weights[count] = weights[count], weights[i]
            members[i], members[count] = members[count], members[i]
            count += 1
    return count, gain


@inline
def _project_towards_outlier(
    rows: RowStorage, outlier: int, row_indices: Ints, projections: Floats, scratch: FloatMatrix
) -> None:
    """Set the axis to the direction from the centre to row `outlier`, and recompute `projections`."""
    centre, axis, row = scratch[0], scratch[1], load_stored_row(rows, outlier, scratch[2])
    for column in range(len(axis)):
        axis[column] = row[column] - centre[column]
    _normalize_vector(axis, axis)
    for i in range(len(row_indices)):
        prefetch_stored_row(rows, row_indices, i + PREFETCH_DISTANCE)
        projections[i] = _project_row(load_stored_row(rows, row_indices[i], scratch[2]), centre, axis)[0]


@inline
def _find_principal_axis(rows: RowStorage, row_indices: Ints, weights: Doubles, scratch: FloatMatrix) -> None:
    """Write the mean of the rows to `scratch[0]`, and their first principal axis (power method) to `scratch[1]`."""
    centre, axis, accumulator, offsets = scratch[0], scratch[1], scratch[3], scratch[4:][: len(row_indices)]
    first_row, total_weight = load_stored_row(rows, row_indices[0], scratch[2]), 0.0
    for column in range(len(centre)):
        centre[column], accumulator[column] = first_row[column], 0
    for i, offset in enumerate(offsets):  # Offsets from the first row preserve precision in float32.
        prefetch_stored_row(rows, row_indices, i + PREFETCH_DISTANCE)
        row, relative_weight = load_stored_row(rows, row_indices[i], scratch[2]), f32(weights[i] / weights[0])
        total_weight += relative_weight
        for column in range(len(row)):
            offset[column] = row[column] - centre[column]
            accumulator[column] += relative_weight * offset[column]
    shift = scratch[2]
    for column in range(len(centre)):
        shift[column], axis[column] = accumulator[column] / total_weight, offsets[len(offsets) - 1, column]
        centre[column] += shift[column]
    _normalize_vector(axis, axis)
    for _ in range(_POWER_ITERATIONS):
        for column in range(len(accumulator)):
            accumulator[column] = 0
        for i, offset in enumerate(offsets):
            projection = f32(weights[i] / weights[0] * _project_row(offset, shift, axis)[0])
            for column in range(len(offset)):
                accumulator[column] += projection * (offset[column] - shift[column])
        _normalize_vector(accumulator, axis)


@inline
def _project_row(row: Floats, centre: Floats, axis: Floats) -> tuple[float, float]:
    """Return the projection of `row - centre` on `axis`, and its squared norm."""
    projection = squared_norm = f32(0)
    for column in range(len(row)):
        difference = row[column] - centre[column]
        projection += difference * axis[column]
        squared_norm += difference * difference
    return projection, squared_norm


@inline
def _normalize_vector(vector: Floats, out: Floats) -> None:
    squared_norm = 0.0
    for column in range(len(vector)):
        squared_norm += f64(vector[column]) ** 2
    if squared_norm > 0:
        scale = 1 / math.sqrt(squared_norm)
        for column in range(len(vector)):
            out[column] = vector[column] * scale


@inline
def _optimise_threshold(projections: Floats, weights: Doubles, threshold: float, penalty: float) -> tuple[float, float]:
    """Run three steps of one-dimensional 2-means from `threshold`. Return the final threshold and its gain."""
    used_threshold = gain = 0.0
    for _ in range(3):
        low = high = low_sum = high_sum = 0.0
        for i in range(len(projections)):
            upper, lower = weights[i] * (projections[i] > threshold), weights[i] * (projections[i] <= threshold)
            low, high = low + lower, high + upper
            low_sum, high_sum = low_sum + lower * projections[i], high_sum + upper * projections[i]
        if low == 0 or high == 0:
            break
        used_threshold, threshold = threshold, (low_sum / low + high_sum / high) / 2
        gain = (high_sum / high - low_sum / low) ** 2 * low * high / (low + high) + 2 * penalty * low * high
    return used_threshold, gain
