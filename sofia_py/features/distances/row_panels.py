"""Nearest-centre search for few centres. Rows are transposed into panels, so that SIMD lanes span rows."""

import numpy as np

from sofia_py.features.distances.dense import DirectSearch, compute_lane_distances
from sofia_py.rows.matrix import Matrix, as_dense
from sofia_py.runtime.jit.array_types import FloatMatrix, Floats, Ints, f32, i64, u64
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.jit.simd import (
    FLOAT32_LANES,
    broadcast_scalar,
    store_vector,
    update_minima,
)


class RowPanelSearch(DirectSearch):
    """A `DirectSearch` whose `find_nearest` processes FLOAT32_LANES rows at a time."""

    def find_nearest(self, rows: Matrix) -> tuple[Ints, Floats]:
        labels, min_distances = np.empty(len(rows), np.int64), np.empty(len(rows), np.float32)
        scratch = np.zeros((2, max(self.width, 2) * FLOAT32_LANES), np.float32)
        _find_nearest(as_dense(self._validate_rows(rows)), self.transposed, scratch, labels, min_distances)
        return labels, min_distances


@kernel(fastmath=True)
def _find_nearest(
    rows: FloatMatrix, transposed: FloatMatrix, scratch: FloatMatrix, labels: Ints, min_distances: Floats
) -> None:
    panel, results = scratch[0], scratch[1]
    for start in range(0, len(rows), FLOAT32_LANES):
        group = rows[start : start + FLOAT32_LANES]
        for column in range(u64(rows.shape[1])):
            for lane in range(u64(len(group))):
                panel[column * u64(FLOAT32_LANES) + lane] = group[lane, column]
        minima, nearest, none = broadcast_scalar(f32(3.4e38)), broadcast_scalar(f32(0)), broadcast_scalar(f32(-1))
        for j in range(transposed.shape[1]):
            distances = compute_lane_distances(panel, transposed[:, j])
            minima, nearest = update_minima(minima, nearest, distances, f32(j), none)
        store_vector(results, 0, minima)
        store_vector(results, FLOAT32_LANES, nearest)
        group_labels, group_distances = labels[start:], min_distances[start:]
        for lane in range(u64(len(group))):
            group_distances[lane], group_labels[lane] = results[lane], i64(results[u64(FLOAT32_LANES) + lane])
