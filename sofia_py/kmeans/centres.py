"""Operations shared by the k-means methods: cluster sums, projection of centres, and costs of moves and merges."""

import math
from dataclasses import dataclass

import numpy as np

from sofia_py.kmeans.settings import KMeansSettings
from sofia_py.rows.matrix import Matrix, SparseMatrix, get_values, normalise_rows
from sofia_py.runtime.jit.array_types import (
    DoubleMatrix,
    Doubles,
    FloatMatrix,
    Floats,
    Indices,
    IntMatrix,
    Ints,
    f32,
    f64,
    u64,
)
from sofia_py.runtime.jit.decorators import inline, kernel


@dataclass(frozen=True)
class AssignedBatch:
    """Rows with the index of each row's nearest centre, and their weighted sum of squared distances."""

    rows: Matrix
    labels: Ints
    objective: float
    weights: Doubles | None = None


@dataclass
class ClusterSums:
    """Per-cluster row sums, shape (k, width), and total weights, shape (k,), in float64."""

    sums: DoubleMatrix
    weights: Doubles
    objective: float = 0.0

    @staticmethod
    def create_zeros(k: int, width: int) -> ClusterSums:
        return ClusterSums(np.zeros((k, width)), np.zeros(k))

    def __iadd__(self, other: AssignedBatch | ClusterSums) -> ClusterSums:
        if isinstance(other, ClusterSums):
            self.sums += other.sums
            self.weights += other.weights
        else:
            rows, weights = other.rows, np.ones(len(other.labels)) if other.weights is None else other.weights
            if isinstance(rows, SparseMatrix):
                _add_sparse_rows(rows.indptr, rows.indices, rows.values, weights, other.labels, self.sums, self.weights)
            else:
                _add_dense_rows(rows, weights, other.labels, self.sums, self.weights)
        self.objective += other.objective
        return self

    def add_centres(self, centres: FloatMatrix, weights: Doubles) -> None:
        """Add centre j to cluster j as a row of weight `weights[j]`."""
        _add_dense_rows(centres, weights, np.arange(len(centres)), self.sums, self.weights)

    def compute_means(self, clusters: Ints | slice = slice(None)) -> FloatMatrix:
        """Return the float32 means of `clusters`, shape (n, width)."""
        sums = self.sums[clusters]
        return np.divide(sums, self.weights[clusters, None], out=np.empty(sums.shape, np.float32))


@kernel()
def _add_dense_rows(rows: FloatMatrix, weights: Doubles, labels: Ints, sums: DoubleMatrix, sizes: Doubles) -> None:
    for i in range(len(rows)):
        row, total, weight = rows[i], sums[labels[i]], weights[i]
        for column in range(len(row)):
            total[column] += weight * row[column]
        sizes[labels[i]] += weight


@kernel()
def _add_sparse_rows(
    indptr: Ints, indices: Indices, values: Floats, weights: Doubles, labels: Ints, sums: DoubleMatrix, sizes: Doubles
) -> None:
    for i in range(len(labels)):
        total = sums[labels[i]]
        for entry in range(u64(indptr[i]), u64(indptr[i + 1])):
            total[indices[entry]] += weights[i] * values[entry]
        sizes[labels[i]] += weights[i]


def project_centres[AnyMatrix: Matrix](centres: AnyMatrix, settings: KMeansSettings) -> AnyMatrix:
    """Project `centres` in place onto the unit sphere or the L1 ball, as `settings` requires, and return them."""
    if settings.spherical:
        get_values(centres)[:] = get_values(normalise_rows(centres))
    if settings.l1_radius is not None:
        assert not isinstance(centres, SparseMatrix)  # Only the automatic method has sparse centres.
        _project_onto_l1_ball(centres, settings.l1_radius, settings.l1_epsilon, np.empty(centres.shape[1], np.float32))
    return centres


@kernel(fastmath=True)
def _project_onto_l1_ball(centres: FloatMatrix, radius: float, epsilon: float, magnitudes: Floats) -> None:
    """Project each centre whose L1 norm exceeds `radius` × (1 + `epsilon`), by Michelot's method."""
    for centre in centres:
        count, total = 0, 0.0
        for value in centre:
            magnitudes[count] = abs(value)
            count, total = count + (value != 0), total + abs(value)
        if total <= radius * (1 + epsilon):
            continue
        previous_count, shrinkage = 0, 0.0
        while count != previous_count and count:  # Drop the values that the shrinkage zeroes, until none is dropped.
            shrinkage = (total - radius) / count
            previous_count, count, total = count, 0, 0.0
            for j in range(previous_count):
                if magnitudes[j] > shrinkage:
                    magnitudes[count], count, total = magnitudes[j], count + 1, total + magnitudes[j]
        for j in range(len(centre)):
            centre[j] = f32(math.copysign(max(abs(f64(centre[j])) - shrinkage, 0.0), centre[j]))


@inline
def compute_hartigan_cost(
    squared_distance: float, size: float, squared_norm: float, weight: float, spherical: bool
) -> float:
    """Return the increase in the objective, per unit of `weight`, when a row joins a cluster and the mean is updated.

    A negative `weight` gives the decrease when the row leaves. `size` is the cluster's total weight,
    `squared_distance` is from the row to the mean, and `squared_norm` is that of the mean.
    """
    if not spherical:
        return squared_distance * (size / (size + weight))
    # The objective is 2 × total weight − 2 × ‖sum of rows‖, here in units of `size`.
    fraction = weight / size
    growth = f32(1) + squared_norm - squared_distance + fraction
    norm_sum = math.sqrt(squared_norm) + math.sqrt(max(squared_norm + fraction * growth, f32(0)))
    return max(f32(2) - f32(2) * growth / (norm_sum + f32(1e-30)), f32(0))


def pair_merges_with_splits(costs: Doubles, partners: Ints, gains: Doubles) -> IntMatrix:
    """Pair the cheapest merges with the best splits, while the split's gain exceeds the merge's cost.

    Return shape (3, n): the clusters to merge, their partners, and the clusters to split. No cluster occurs twice.
    """
    used, moves = set[int](), []
    split_order = iter(np.argsort(-gains, kind="stable").tolist())
    for merged in np.argsort(costs, kind="stable").tolist():
        if used.isdisjoint(pair := {merged, partners[merged]}):
            used |= pair
            split = next((cluster for cluster in split_order if cluster not in used), None)
            if split is None or gains[split] <= costs[merged]:
                break
            used.add(split)
            moves.append((merged, partners[merged], split))
    return np.array(moves, np.int64).reshape(-1, 3).T
