"""Importance sampling of rows. A uniform sample misses the rare far rows, which can dominate the objective.

A row's importance has a constant term and a term in its squared distance from the mean, as in a lightweight coreset
(Bachem, Lucic and Krause, 2018). Priority sampling then gives a fixed number of rows, with unbiased weights.
"""

import numpy as np

from sofia_py.features.distances.dense import compute_squared_distance
from sofia_py.kmeans.row_storage import get_row_storage, load_stored_row
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, compute_squared_norms
from sofia_py.runtime.jit.array_types import Doubles, FloatMatrix, Floats, Ints, ShortMatrix
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.threads import map_in_order

_MEAN_ROWS, _TASK_VALUES = 512, 1 << 20  # Any point among the typical rows serves as the mean.


def draw_coreset(
    rows: Matrix, indices: Ints, weights: Doubles, max_rows: int, rng: np.random.Generator
) -> tuple[Ints, Doubles]:
    """Return up to `max_rows` of `indices`, in their order, and new weights with the same sum. `weights` are > 0."""
    if len(indices) <= max_rows:
        return indices, weights
    distances = _compute_distances_from_mean(rows, indices)[indices]
    # The constant term omits the farthest rows. Otherwise one outlier would make the other rows equally important.
    typical_count = len(indices) - max_rows // 4
    constant = np.partition(distances, typical_count - 1)[:typical_count].mean(dtype=np.float64)
    importances = weights * (distances + np.float64(constant or 1e-45))
    keys = rng.random(len(indices)) / importances
    threshold = np.partition(keys, max_rows)[max_rows]
    selected = np.flatnonzero(keys < threshold)
    new_weights = weights[selected] / np.minimum(threshold * importances[selected], 1)
    # Rows that were certain to be drawn retain their weights.
    is_uncertain = new_weights > weights[selected]
    if is_uncertain.any():
        remainder = weights.sum() - new_weights[~is_uncertain].sum()
        new_weights[is_uncertain] *= max(remainder / new_weights[is_uncertain].sum(), 0.5)
    return indices[selected], new_weights


def _compute_distances_from_mean(rows: Matrix, indices: Ints) -> Floats:
    """Return every row's squared distance from about the mean of `rows[indices]`, or from 0 if `rows` is sparse."""
    if isinstance(rows, SparseMatrix):
        return compute_squared_norms(rows)
    task_rows = 1 + _TASK_VALUES // max(rows.shape[1], 1)
    sample = as_dense(rows.take(indices[:: 1 + len(indices) // min(_MEAN_ROWS, task_rows)], axis=0))
    mean, distances = sample.mean(axis=0, dtype=np.float64).astype(np.float32), np.empty(len(rows), np.float32)

    def process_chunk(start: int) -> None:
        chunk = slice(start, start + task_rows)
        _fill_distances(*get_row_storage(rows[chunk]), mean, np.empty_like(mean), distances[chunk])

    list(map_in_order(process_chunk, range(0, len(rows), task_rows)))
    return distances


@kernel(fastmath=True)
def _fill_distances(floats: FloatMatrix, halves: ShortMatrix, point: Floats, scratch: Floats, out: Floats) -> None:
    for i in range(len(out)):
        row = floats[i] if len(floats) else load_stored_row((floats, halves), i, scratch)
        out[i] = compute_squared_distance(row, point)
