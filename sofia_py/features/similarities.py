"""RBF and Laplacian similarities of dense rows to centres, fused with the operation that consumes them.

Small tiles of rows and centres keep the similarities in cache. A row's result does not depend on the other rows.
"""

from typing import Any

import numpy as np

from sofia_py.features.distances.dense import augment_rows, compute_augmented_distances, pack_augmented_centres
from sofia_py.features.encoders.distance import LaplacianEncoder, RbfEncoder, apply_decay
from sofia_py.features.feature_map import FeatureMap
from sofia_py.runtime.jit.array_types import DoubleMatrix, FloatMatrix, Floats, f32, f64
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.jit.simd import PANEL_COLUMNS, PANEL_ROWS, allocate_padded_zeros

_TILE_ROWS, _TILE_CENTRES = 3 * PANEL_ROWS, 256  # A tile then fills about half of a small L1 cache.
_ORIGIN_SAMPLE_SIZE = 101  # The origin is the median of at most this many centres.
_NO_FEATURES, _NO_SCORES = np.empty((0, 0), np.float32), np.empty((0, 0))


class FusedSimilarities:
    def __init__(self, centres: FloatMatrix, encoder: RbfEncoder) -> None:
        sample = np.sort(centres[:: -(-len(centres) // _ORIGIN_SAMPLE_SIZE)], axis=0)
        self.origin = sample[len(sample) // 2].copy()  # The median is robust to outlying centres.
        self.panels, self.k = pack_augmented_centres(centres, self.origin), len(centres)
        self.rate, self.is_laplacian = encoder.get_exp2_rate(), type(encoder) is LaplacianEncoder

    @staticmethod
    def from_feature_map(feature_map: FeatureMap) -> FusedSimilarities | None:
        """Return the fused form of a map, or None unless it has unpruned similarities and a densifying step."""
        dictionary, encoder = feature_map.dictionary, feature_map.encoder
        is_dense = any(step.densifies for step in feature_map.steps)
        if dictionary is None or not isinstance(encoder, RbfEncoder) or feature_map.is_pruned or not is_dense:
            return None
        return FusedSimilarities(dictionary.dense_vectors, encoder)

    def add_features(self, rows: FloatMatrix, amplitude: float, features: FloatMatrix) -> None:
        """Add `amplitude` × the similarities to `features`, of shape (rows, k)."""
        self._accumulate_outputs(rows, amplitude, features, _NO_FEATURES, _NO_SCORES)

    def add_scores(self, rows: FloatMatrix, weights: FloatMatrix, scores: DoubleMatrix) -> None:
        """Add similarities @ `weights`.T to `scores`. Shapes: `weights` (outputs, k), `scores` (rows, outputs)."""
        self._accumulate_outputs(rows, 0.0, _NO_FEATURES, weights, scores)

    def _accumulate_outputs(self, rows: FloatMatrix, *outputs: Any) -> None:
        count = min(len(rows), _TILE_ROWS)
        scratch = np.empty((count, len(self.origin) + 2), np.float32), allocate_padded_zeros((count, _TILE_CENTRES))
        centres = self.origin, self.panels, self.k
        _accumulate_similarities(rows, *centres, self.rate, self.is_laplacian, *scratch, *outputs)


@kernel(fastmath=True)
def _accumulate_similarities(
    rows: FloatMatrix,
    origin: Floats,
    panels: FloatMatrix,
    k: int,
    rate: float,
    is_laplacian: bool,
    augmented: FloatMatrix,
    tile: FloatMatrix,
    amplitude: float,
    features: FloatMatrix,
    weights: FloatMatrix,
    scores: DoubleMatrix,
) -> None:
    """Add to `features` or to `scores`. Either `features` is empty, or `weights` and `scores` are."""
    for first_row in range(0, len(rows), _TILE_ROWS):
        tile_rows = rows[first_row : first_row + _TILE_ROWS]
        augment_rows(tile_rows, origin, augmented)
        for first_centre in range(0, k, _TILE_CENTRES):
            count = min(_TILE_CENTRES, k - first_centre)
            tile_panels = panels[first_centre // PANEL_COLUMNS * augmented.shape[1] :]
            compute_augmented_distances(augmented[: len(tile_rows)], tile_panels, count, tile)
            for i in range(len(tile_rows)):
                codes = tile[i][:count]
                apply_decay(codes, rate, is_laplacian)
                if len(features):
                    out = features[first_row + i][first_centre:]
                    for j in range(count):
                        out[j] += f32(amplitude) * codes[j]
                for output in range(len(weights)):
                    tile_weights, total = weights[output][first_centre:], 0.0
                    for j in range(count):
                        total += f64(codes[j] * tile_weights[j])  # Large weights cancel, so sum in float64.
                    scores[first_row + i, output] += total
