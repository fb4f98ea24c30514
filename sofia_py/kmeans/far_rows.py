"""Importance sampling beyond memory: a pass collects the rows farthest from the centres, and they join the sample.

The result is a stratified sample. It has every row beyond a threshold distance, and a weighted sample of the others.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from sofia_py.features.distances import find_nearest_centres
from sofia_py.kmeans.training_rows import TrainingRows
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, as_float32, as_sparse, stack_rows
from sofia_py.runtime.jit.array_types import Doubles, Floats, Ints

_MIN_FAR_ROWS, _FAR_ROWS_PER_CENTRE = 4096, 4
_FAR_ROWS_MEMORY_DIVISOR, _SAMPLE_MEMORY_DIVISOR = 64, 12  # Each is copied, beside a sample of a third of the memory.


@dataclass(frozen=True)
class RowGroup:
    """Rows with their weights, their nearest centres and the squared distances to those."""

    matrix: Matrix
    weights: Doubles | None
    labels: Ints
    distances: Floats

    def select_beyond(self, threshold: float) -> RowGroup:
        """Return the rows of positive weight whose squared distance exceeds `threshold`, with explicit weights."""
        indices = np.flatnonzero(self.distances > threshold)
        weights = np.ones(len(indices)) if self.weights is None else self.weights[indices]
        indices = indices[weights > 0]
        return RowGroup(self.matrix[indices], weights[weights > 0], self.labels[indices], self.distances[indices])


@dataclass
class FarRows:
    """All the rows whose squared distance exceeds `threshold`, which rises so that there are at most `max_count`."""

    max_count: int = 0
    groups: list[RowGroup] = field(default_factory=list)
    threshold: float = 0.0
    row_count: int = 0

    def __iadd__(self, other: FarRows) -> FarRows:
        if self.max_count:
            self.threshold = max(self.threshold, other.threshold)
            self._append_groups(other.groups)
            if self.row_count > 2 * self.max_count:
                self.prune_groups()
        return self

    def _append_groups(self, groups: list[RowGroup]) -> None:
        for group in groups:
            distances = group.distances if group.weights is None else group.distances[group.weights > 0]
            distances = distances[distances > self.threshold]
            self._increase_threshold(distances)  # Otherwise all the rows of the first group would be copied.
            if len(distances):
                self.groups.append(group.select_beyond(self.threshold))
                self.row_count += len(self.groups[-1].labels)

    def _increase_threshold(self, distances: Floats) -> None:
        if len(distances) > self.max_count:
            self.threshold = max(self.threshold, np.partition(distances, -self.max_count - 1)[-self.max_count - 1])

    def prune_groups(self) -> None:
        """Raise `threshold` until at most `max_count` rows exceed it. The result is independent of earlier prunings."""
        if self.groups:
            self._increase_threshold(self.concatenate_field("distances"))
        groups, self.groups, self.row_count = self.groups, [], 0
        self._append_groups(groups)

    def compute_excess(self) -> float:
        """Return the weighted sum of the amounts by which the squared distances exceed the threshold."""
        self.prune_groups()
        if not self.groups:
            return 0.0
        weights, distances = self.concatenate_field("weights"), self.concatenate_field("distances")
        return float(weights @ (distances - self.threshold))

    def concatenate_field(self, name: str) -> Doubles:
        """Return the field `name` of all groups, shape (row_count,)."""
        return np.concatenate([getattr(group, name) for group in self.groups])


def count_far_rows(rows: TrainingRows, k: int) -> int:
    """Return how many far rows to collect for training `k` centres."""
    max_rows = 1 + rows.memory // _FAR_ROWS_MEMORY_DIVISOR // rows.matrix.apply_function(_estimate_row_bytes)
    return min(max(_MIN_FAR_ROWS, _FAR_ROWS_PER_CENTRE * k), max_rows, 1 + rows.row_count // 200)


def add_far_rows(
    sample: TrainingRows, far_rows: FarRows, centres: Matrix, counts: Doubles, rng: np.random.Generator
) -> TrainingRows:
    """Return `far_rows` and the other rows of `sample`, weighted so that the clusters of `centres` have `counts`."""
    far_rows.prune_groups()
    if not far_rows.groups:
        return sample
    max_rows = sample.memory // _SAMPLE_MEMORY_DIVISOR // sample.matrix.apply_function(_estimate_row_bytes)
    sample = sample.draw_coreset(max(max_rows, sample.matrix.apply_function(len) // 4, 2 * len(centres)), rng)
    labels, distances = sample.matrix.apply_function(partial(find_nearest_centres, centres=centres))
    near_rows = np.flatnonzero(distances <= far_rows.threshold)
    labels, weights = labels[near_rows], np.ones(len(near_rows))
    if sample.weights is not None:
        weights = sample.weights[near_rows]
    far_weights = far_rows.concatenate_field("weights")
    near_counts = (counts - np.bincount(far_rows.concatenate_field("labels"), far_weights, len(counts))).clip(0)
    weights = weights * (near_counts / np.bincount(labels, weights, len(counts)).clip(1e-300))[labels]
    weights = np.append(weights, far_weights)
    matrix = sample.matrix.map_value(partial(_stack_rows, near_rows, [group.matrix for group in far_rows.groups]))
    return replace(sample, matrix=matrix, weights=weights * (len(weights) / sample.row_count))


def _stack_rows(indices: Ints, far_matrices: list[Matrix], matrix: Matrix) -> Matrix:
    parts = [as_float32(matrix[indices]), *far_matrices]
    return stack_rows([as_sparse(part) if isinstance(matrix, SparseMatrix) else as_dense(part) for part in parts])


def _estimate_row_bytes(matrix: Matrix) -> int:
    """Return the mean bytes of a float32 row, with its weight, label and distance."""
    return 20 + (matrix.nbytes // len(matrix) if isinstance(matrix, SparseMatrix) else 4 * matrix.shape[1])
