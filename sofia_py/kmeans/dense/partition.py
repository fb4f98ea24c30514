"""A partition of dense rows into clusters, with the mean of each cluster."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from sofia_py.features.distances.dense import pack_point_panels
from sofia_py.kmeans.row_storage import PREFETCH_DISTANCE, get_row_storage, load_stored_row, prefetch_stored_row
from sofia_py.rows.matrix import as_dense, group_by_label
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, FloatMatrix, Floats, Ints, ShortMatrix
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.jit.simd import FLOAT32_LANES, allocate_padded_zeros
from sofia_py.runtime.threads import get_thread_count, map_in_order

_MIN_TASK_ROWS = 8192  # Fewer rows do not justify a task on another thread.
_TASKS_PER_THREAD = 8


class DensePartition:
    """An assignment of `rows[row_indices]` to clusters. `weights` and `labels` are aligned with `row_indices`.

    There is capacity for `max_k` clusters, of which the first `k` exist. None of those is ever empty.
    """

    def __init__(self, rows: FloatMatrix, row_indices: Ints, weights: Doubles, labels: Ints, max_k: int) -> None:
        """`means` and `cluster_weights` are invalid until `recompute_means` is called."""
        self.rows, self.row_indices, self.weights = rows, row_indices, weights
        self.storage, width = get_row_storage(rows), rows.shape[1]
        compact_labels = np.cumsum(np.bincount(labels) > 0) - 1  # Renumber to skip empty clusters.
        self.labels, self.k = compact_labels[labels], int(compact_labels[-1]) + 1
        # Rows are zero-padded to a multiple of the SIMD width, so that kernel loops have no scalar remainder.
        self._allocate_zeros: Callable[..., Array] = allocate_padded_zeros if width > FLOAT32_LANES // 2 else np.zeros
        self.padded_means = self._allocate_zeros((max_k, self.allocate_scratch(0).shape[1]), np.float64)
        self.means, self.cluster_weights = self.padded_means[:, :width], np.zeros(max_k)
        # Merges and splits minimise the objective + size_penalty × k × the sum of squared cluster weights.
        self.size_penalty = 0.0

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of `rows[row_indices]`."""
        return len(self.row_indices), self.rows.shape[1]

    def recompute_means(self, clusters: Ints | None = None) -> None:
        """Recompute the means and total weights of `clusters`, or of all clusters."""
        self._run_cluster_kernel(_compute_means, clusters, self.cluster_weights)

    @cached_property
    def packed_rows(self) -> tuple[FloatMatrix, FloatMatrix]:
        """Float32 copies of `rows[row_indices]`: as a matrix, and as panels. Only small problems can afford them."""
        rows = as_dense(self.rows.take(self.row_indices, axis=0))
        return rows, pack_point_panels(rows)

    def compute_objective(self) -> float:
        """Return the weighted sum of squared distances from the rows to their cluster means."""
        objectives = np.empty(self.k)
        self._run_cluster_kernel(_compute_objectives, None, objectives)
        return float(objectives.sum())

    def _run_cluster_kernel(self, function: Callable[..., None], clusters: Ints | None, out: Doubles) -> None:
        members, offsets = self.group_members()
        rows = *self.storage, self.row_indices[members], self.weights[members], offsets
        clusters = np.arange(self.k) if clusters is None else clusters
        self.run_in_parallel(
            lambda chunk: function(*rows, chunk, self.allocate_scratch(1)[0], self.padded_means, out), clusters
        )

    def allocate_scratch(self, row_count: int) -> FloatMatrix:
        """Return float32 zeros of shape (row_count, padded width)."""
        return self._allocate_zeros((row_count, self.rows.shape[1]), np.float32)

    def get_centres(self) -> FloatMatrix:
        """Return a float32 copy of the means, shape (k, width)."""
        return self.means[: self.k].astype(np.float32)

    def group_members(self) -> tuple[Ints, Ints]:
        """Return indices into `row_indices` sorted by cluster, and the k + 1 offsets of the clusters in them."""
        return group_by_label(self.labels, self.k)

    def run_in_parallel(self, function: Callable[[Ints], None], clusters: Ints) -> None:
        """Call `function` with chunks of `clusters`, on the thread pool."""
        task_count = len(clusters) * len(self.labels) // (self.k * _MIN_TASK_ROWS)
        task_count = min(task_count, _TASKS_PER_THREAD * get_thread_count())  # No result depends on the chunks.
        if min(task_count, len(clusters)) <= 1:
            function(clusters)
        else:
            list(map_in_order(function, np.array_split(clusters, min(task_count, len(clusters)))))


@kernel(fastmath=True)
def _compute_means(
    floats: FloatMatrix,
    halves: ShortMatrix,
    row_indices: Ints,
    weights: Doubles,
    offsets: Ints,
    clusters: Ints,
    scratch: Floats,
    means: DoubleMatrix,
    sizes: Doubles,
) -> None:
    for j in clusters:
        mean, sizes[j] = means[j], 0
        for column in range(len(mean)):
            mean[column] = 0
        for i in range(offsets[j], offsets[j + 1]):
            prefetch_stored_row((floats, halves), row_indices, i + PREFETCH_DISTANCE)
            row, weight = load_stored_row((floats, halves), row_indices[i], scratch), weights[i]
            sizes[j] += weight
            for column in range(len(row)):
                mean[column] += weight * row[column]
        size = sizes[j]
        for column in range(len(mean)):
            mean[column] /= size


@kernel(fastmath=True)
def _compute_objectives(
    floats: FloatMatrix,
    halves: ShortMatrix,
    row_indices: Ints,
    weights: Doubles,
    offsets: Ints,
    clusters: Ints,
    scratch: Floats,
    means: DoubleMatrix,
    objectives: Doubles,
) -> None:
    for j in clusters:
        mean, objectives[j] = means[j], 0
        for i in range(offsets[j], offsets[j + 1]):
            prefetch_stored_row((floats, halves), row_indices, i + PREFETCH_DISTANCE)
            row, squared_distance = load_stored_row((floats, halves), row_indices[i], scratch), 0.0
            for column in range(len(row)):
                squared_distance += (row[column] - mean[column]) ** 2
            objectives[j] += weights[i] * squared_distance
