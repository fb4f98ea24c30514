"""The fused similarities, compared with float64 NumPy."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sofia_py.features.encoders.distance import LaplacianEncoder, RbfEncoder
from sofia_py.features.similarities import FusedSimilarities


@pytest.mark.parametrize(("encoder", "power"), [(RbfEncoder(0.3), 2), (LaplacianEncoder(0.3), 1)])
@pytest.mark.parametrize(("count", "k"), [(1, 1), (17, 32), (35, 300)])
def test_features_and_scores_match_numpy_for_any_batch_size(encoder, power, count, k):
    rng = np.random.default_rng(0)
    rows, centres, weights = (rng.normal(size=size).astype("f4") for size in ((count, 5), (k, 5), (3, k)))
    expected, similarities = np.exp(-0.3 * cdist(rows, centres) ** power), FusedSimilarities(centres, encoder)
    features, scores, single_row_scores = np.ones((count, k), "f4"), np.ones((count, 3)), np.ones((count, 3))
    similarities.add_features(rows, 2.0, features)
    np.testing.assert_allclose(features, 1 + 2 * expected, atol=1e-5)
    similarities.add_scores(rows, weights, scores)
    np.testing.assert_allclose(scores, 1 + expected @ weights.T, atol=1e-5)
    for row in range(count):
        similarities.add_scores(rows[row : row + 1], weights, single_row_scores[row : row + 1])
    np.testing.assert_array_equal(single_row_scores, scores)


@pytest.mark.parametrize("offset", [0, 1000])
def test_small_distances_stay_accurate_with_outlier_centre(offset):
    rng = np.random.default_rng(0)
    centres = (offset + 5 * rng.normal(size=(70, 40))).astype("f4")
    centres[3] = 1e30
    rows = np.vstack([centres[4:], centres[4:] + 1e-3, np.full((1, 40), -3e38)]).astype("f4")
    features = np.zeros((len(rows), 70), "f4")
    FusedSimilarities(centres, LaplacianEncoder(0.3)).add_features(rows, 1.0, features)
    np.testing.assert_allclose(features, np.exp(-0.3 * cdist(rows, centres)), atol=1e-5)
