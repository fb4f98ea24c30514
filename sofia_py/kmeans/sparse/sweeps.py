"""The automatic method for sparse rows: sweeps of Hartigan's method, alternating with merges and splits."""

from dataclasses import replace

import numpy as np

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.distances import find_nearest_centres
from sofia_py.features.distances.sparse import count_column_nonzeros
from sofia_py.kmeans.centres import pair_merges_with_splits, project_centres
from sofia_py.kmeans.seeding import require_distinct_rows, select_distinct_weighted_rows
from sofia_py.kmeans.settings import KMeansSettings
from sofia_py.kmeans.sparse.hartigan import SparsePartition
from sofia_py.kmeans.sparse.means import compute_sparse_means
from sofia_py.rows.matrix import SparseMatrix, as_sparse, group_by_label, stack_rows, sum_squares
from sofia_py.runtime.jit.array_types import Doubles, FloatMatrix, Floats, Indices, Ints, f32, f64, u64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.progress import track_progress
from sofia_py.runtime.threads import get_thread_count, map_in_order

# Training stops when a sweep gains less than this fraction of the explained or residual variance, whichever is less.
_TOLERANCE = 2e-3
_RESOLUTION = 1e-3  # Distances below this fraction of a squared norm lose most of their precision in float32.
_MAX_SWEEPS, _MAX_FAST_SWEEPS = 40, 2
_MIN_TASK_VALUES = 1 << 16
_SPLIT_SWEEPS = 2  # An approximate split suffices, because sweeps over all clusters follow.


def train_sparse_kmeans(
    rows: SparseMatrix, weights: Doubles | None, settings: KMeansSettings, rng: np.random.Generator, max_nonzeros: float
) -> tuple[SparseMatrix, Dictionary]:
    """Return the seeds and the trained centres, which have at most about `max_nonzeros` non-zeros.

    The training metadata omits the objective if it is below the resolution of float32 products.
    """
    k = settings.k
    indices, weights = select_distinct_weighted_rows(rows, weights, settings, rng)
    require_distinct_rows(k, len(indices))
    partition = SparsePartition(_centre_dense_columns(rows, indices, settings), indices, weights, k, settings.spherical)
    members = np.arange(len(indices))  # The rows are in random order, so the first k serve as seeds.
    partition.move_rows(members[:k], members[:k])
    partition.move_rows(members[k:])
    sweep_count = _run_sweeps(partition, members, settings, relocates=True)
    labels, objective = partition.labels, partition.objective
    is_resolved = objective > _RESOLUTION * partition.mean_squared_norm
    del partition
    centres = project_centres(compute_sparse_means(rows, indices, weights, labels, k, max_nonzeros), settings)
    metadata = {"seeding": "random", "steps": sweep_count} | ({"objective": objective} if is_resolved else {})
    return rows[indices[:k]], Dictionary(centres, counts=np.bincount(labels, weights, k), training=metadata)


def update_sparse_kmeans(
    rows: SparseMatrix,
    weights: Doubles,
    settings: KMeansSettings,
    rng: np.random.Generator,
    max_nonzeros: float,
    start: Dictionary,
) -> tuple[SparseMatrix, Dictionary]:
    """Return the centres of `start` and the updated centres. Each old centre acts as a fixed row weighted by count."""
    k, old_k, old_centres = settings.k, len(start), as_sparse(start.vectors)
    old_centres = old_centres.filter_entries(old_centres.values != 0)
    indices, weights = select_distinct_weighted_rows(rows, weights, settings, rng)
    labels, distances = (values[indices] for values in find_nearest_centres(rows, start.vectors))
    novel_count = int(np.count_nonzero(distances))
    require_distinct_rows(k, old_k + novel_count)
    if k > old_k:  # Distribute the rows farthest from the old centres among the new clusters.
        moved_count = min(max(k - old_k, len(indices) * (k - old_k) // k), novel_count)
        farthest = np.sort(np.argsort(-distances, kind="stable")[:moved_count])
        labels[farthest] = old_k + np.arange(moved_count) % (k - old_k)
    counts = np.zeros(old_k) if start.counts is None else start.counts * settings.decay
    # A centre with neither old nor new rows must still keep its position.
    is_empty = (counts == 0) & (np.bincount(labels, minlength=k)[:old_k] == 0)
    fixed = np.flatnonzero(is_empty | (counts > 0))
    stacked = as_sparse(stack_rows([old_centres, rows]))
    indices, labels = np.append(fixed, old_k + indices), np.append(fixed, labels)
    weights = np.append(np.where(is_empty, weights.sum() / k, counts)[fixed], weights)
    partition = SparsePartition(
        _centre_dense_columns(stacked, indices, settings), indices, weights, k, settings.spherical
    )
    partition.move_rows(np.arange(len(indices)), labels)
    sweep_count = _run_sweeps(partition, np.arange(len(fixed), len(indices)), settings, relocates=False)
    labels = partition.labels
    del partition
    centres = project_centres(compute_sparse_means(stacked, indices, weights, labels, k, max_nonzeros), settings)
    weights[: len(fixed)] = counts[fixed]
    return old_centres, Dictionary(centres, counts=np.bincount(labels, weights, k), training={"steps": sweep_count})


def _run_sweeps(partition: SparsePartition, members: Ints, settings: KMeansSettings, relocates: bool) -> int:
    """Sweep over `members` until convergence, and return the number of sweeps."""
    max_sweeps = _MAX_FAST_SWEEPS if settings.fast else _MAX_SWEEPS
    if partition.k == 1:
        max_sweeps = 0
    with track_progress("k-means", unit="sweep") as advance:
        for sweep in range(1, max_sweeps + 1):
            old_objective = partition.objective
            partition.move_rows(members)
            if relocates:
                relocates = relocate_sparse_centres(partition)
            objective = partition.objective
            advance(objective=objective)
            if old_objective - objective <= _TOLERANCE * min(partition.variance - objective, objective):
                return sweep
    return max_sweeps


def _centre_dense_columns(rows: SparseMatrix, indices: Ints, settings: KMeansSettings) -> SparseMatrix:
    """Subtract an offset from columns present in every row, such as a timestamp, to preserve float32 precision."""
    is_full = count_column_nonzeros(rows, indices) == len(indices)
    if settings.spherical or not is_full.any():
        return rows
    offsets, first_row = np.zeros(rows.width, np.float32), rows[indices[:1]]
    offsets[first_row.indices] = first_row.values * is_full[first_row.indices]
    return replace(rows, values=rows.values - offsets[rows.indices])


def relocate_sparse_centres(partition: SparsePartition) -> bool:
    """Dissolve some clusters and split as many others, which row moves cannot do. Return whether any was split.

    The cost of dissolving a cluster is the sum of its rows' margins from the last sweep.
    """
    labels, matrix = partition.labels, partition.rows
    members, offsets = group_by_label(labels, partition.k)
    costs = np.bincount(labels, partition.weights * partition.margins, partition.k)
    partners = partition.second_nearest[members[offsets[:-1]]]
    gains, sides = np.zeros(partition.k), np.zeros(len(labels), np.int64)
    rows = matrix.indptr, matrix.indices, matrix.values, partition.row_indices, partition.weights

    def split_chunk(clusters: Ints) -> None:
        chunk = slice(clusters[0], clusters[-1] + 1)
        sums = np.zeros((matrix.width, 2), np.float32)
        _find_splits(*rows, members, offsets[chunk.start :], sums, sides, gains[chunk])

    # Each task has sums as wide as the rows, which must cost less than its non-zeros do.
    task_count = min(partition.k, get_thread_count(), 1 + len(matrix.values) // (2 * matrix.width + _MIN_TASK_VALUES))
    list(map_in_order(split_chunk, np.array_split(np.arange(partition.k), task_count)))
    dissolved, _, split = pair_merges_with_splits(costs, partners, gains)
    label_map = np.full(partition.k, -1)
    label_map[split] = dissolved
    split_rows = np.flatnonzero((label_map[labels] >= 0) & (sides == 1))
    unassigned_rows = np.flatnonzero(np.isin(labels, dissolved))
    partition.move_rows(unassigned_rows, partition.k)
    partition.move_rows(split_rows, label_map[labels[split_rows]])
    partition.move_rows(unassigned_rows)
    return bool(len(split))


@kernel(fastmath=True)
def _find_splits(
    indptr: Ints,
    indices: Indices,
    values: Floats,
    row_indices: Ints,
    weights: Doubles,
    members: Ints,
    offsets: Ints,
    sums: FloatMatrix,
    sides: Ints,
    gains: Doubles,
) -> None:
    """Run Hartigan's method with k = 2 in each cluster. `sums` has one column per side, and is reset to 0."""
    for j in range(len(gains)):
        cluster_members = members[offsets[j] : offsets[j + 1]]
        if len(cluster_members) < 2:
            continue
        # Each side's weight and the squared norm of its sum, and the dot product of the two sums.
        size = other_size = square = other_square = cross_product = 0.0
        first_count = 0  # Rows on side 0.
        for sweep in range(_SPLIT_SWEEPS):
            for i, member in enumerate(cluster_members):
                start, stop = indptr[row_indices[member]], indptr[row_indices[member] + 1]
                columns, row, weight = indices[start:stop], values[start:stop], weights[member]
                squared_norm = sum_squares(row)
                product, other_product = _compute_side_products(columns, row, sums)
                # The gain of an assigned row is computed as if it had been removed first.
                was_first, was_second = f64(sweep > 0 and sides[member] == 0), f64(sweep > 0 and sides[member] == 1)
                if (was_first and first_count == 1) or (was_second and first_count == len(cluster_members) - 1):
                    continue
                gain = _compute_side_gain(size, square, product, weight, squared_norm, was_first)
                other_gain = _compute_side_gain(
                    other_size, other_square, other_product, weight, squared_norm, was_second
                )
                sides[member] = i if sweep == 0 and i < 2 else other_gain > gain
                change, other_change = weight * (1 - sides[member] - was_first), weight * (sides[member] - was_second)
                if change or other_change:
                    first_count += int(1 - sides[member] - was_first)
                    size, other_size = size + change, other_size + other_change
                    square += change * (2 * product + change * squared_norm)
                    other_square += other_change * (2 * other_product + other_change * squared_norm)
                    cross_product += change * other_product + other_change * (product + change * squared_norm)
                    for entry in range(u64(len(row))):
                        sums[columns[entry], 0] += f32(change) * row[entry]
                        sums[columns[entry], 1] += f32(other_change) * row[entry]
        if size > 0 and other_size > 0:
            merged_term = (square + 2 * cross_product + other_square) / (size + other_size)
            gains[j] = square / size + other_square / other_size - merged_term
        for member in cluster_members:
            for entry in range(u64(indptr[row_indices[member]]), u64(indptr[row_indices[member] + 1])):
                sums[indices[entry], 0] = sums[indices[entry], 1] = 0


@inline
def _compute_side_products(columns: Indices, row: Floats, sums: FloatMatrix) -> tuple[float, float]:
    first = second = f32(0)
    for entry in range(u64(len(row))):
        first += row[entry] * sums[columns[entry], 0]
        second += row[entry] * sums[columns[entry], 1]
    return first, second


@inline
def _compute_side_gain(
    size: float, square: float, product: float, weight: float, squared_norm: float, is_member: float
) -> float:
    """Return a side's ‖sum‖² / weight with the row, minus that without the row."""
    change = weight * (1 - 2 * is_member)
    after = (square + change * (2 * product + change * squared_norm)) / max(size + change, 1e-300)
    return (after - square / max(size, 1e-300)) * (1 - 2 * is_member)
