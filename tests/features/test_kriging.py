"""Kriging weights, compared with a float64 solution."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sofia_py.features.steps.kriging import Kriging
from sofia_py.features.steps.scaling import UnitRows
from sofia_py.rows.columns import Tile


@pytest.mark.parametrize("count", [2, 31, 32, 39, 70])
def test_weights_solve_system_of_nearest_reference_points(count):
    rng = np.random.default_rng(0)
    rows, projection, references = (rng.normal(size=size).astype("f4") for size in ((37, 2), (4, 3), (77, 3)))
    noise_variances, offsets = rng.uniform(0.05, 0.2, 77).astype("f4"), np.array([0, 33, 33, 77])
    step = Kriging(((), (UnitRows(),)), projection, references, references[:3], offsets, noise_variances, count)
    actual = step.transform(Tile(rows)).matrix
    points = np.hstack([rows, rows / np.linalg.norm(rows, axis=1, keepdims=True)]) @ projection
    for row, distances in enumerate(cdist(points, references)):
        nearest = np.sort(np.argsort(distances)[:count])
        system = np.exp(-cdist(references[nearest], references[nearest])) + np.diag(noise_variances[nearest])
        assert actual[row : row + 1].indices.tolist() == nearest.tolist()
        expected = np.linalg.solve(system, np.exp(-distances[nearest]))
        np.testing.assert_allclose(actual[row : row + 1].values, expected, atol=1e-4)


def test_distance_ties_select_lowest_indices():
    references = np.array([3, 1, 2, 2, 0, 2, 2, 5], "f4")[:, None]
    step = Kriging(((),), np.ones((1, 1), "f4"), references, references[:1], np.array([0, 8]), np.ones(8, "f4"), 4)
    assert step.transform(Tile(np.zeros((1, 1), "f4"))).matrix.indices.tolist() == [1, 2, 3, 4]
