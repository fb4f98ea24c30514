"""Every search method, on numerically difficult inputs."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sofia_py.features.distances.dense import DirectSearch, ProductSearch
from sofia_py.features.distances.quantised import ScreenedSearch
from sofia_py.features.distances.sparse import SparseRowsSearch
from sofia_py.rows.matrix import as_sparse

SHAPES = {
    "standard normal": lambda x: x,
    "far from the origin": lambda x: x + 100_000,
    "columns of very different scale": lambda x: x * np.logspace(-6, 9, x.shape[1]),
    "two distant clusters": lambda x: x + 30_000 * (np.arange(len(x)) % 2)[:, None],
    "near the largest value": lambda x: x.clip(-1, 1) * 1e15,
    "tiny": lambda x: x * 1e-12,
    "duplicates and zeros": lambda x: (x > 1.5) * 1.0,
}


@pytest.fixture(params=[DirectSearch, ProductSearch, ScreenedSearch, SparseRowsSearch])
def run_search(request):
    def search_centres(rows, centres):
        search = request.param(centres)
        rows = as_sparse(rows).filter_entries(rows.ravel() != 0) if request.param is SparseRowsSearch else rows
        return search.compute_squared_distances(rows), *search.find_nearest(rows)

    return search_centres


@pytest.mark.parametrize("shape", SHAPES)
def test_distances_and_labels_match_float64(run_search, shape):
    points = SHAPES[shape](np.random.default_rng(0).normal(size=(400, 15))).astype(np.float32)
    rows, centres = points[:330], points[300:]
    expected = ((rows.astype(np.float64)[:, None] - centres) ** 2).sum(axis=2)
    distances, labels, min_distances = run_search(rows, centres)
    np.testing.assert_allclose(distances, expected, rtol=2e-4)
    np.testing.assert_allclose(min_distances, expected.min(axis=1), rtol=1e-5)
    np.testing.assert_array_equal(labels, expected.argmin(axis=1))


def test_distance_between_adjacent_large_integers_is_exact(run_search):
    points = np.array([[100_000], [100_001], [0]], np.float32)
    assert run_search(points[:1], points)[0][0, :2].tolist() == [0, 1]


@pytest.mark.parametrize("width", [1, 14, 301])
def test_screening_resolves_ties_below_int16_precision(width):
    rng = np.random.default_rng(width)
    cluster_means = rng.normal(size=(5, width))
    centres, rows = (
        (cluster_means.repeat(n, 0) + 1e-4 * rng.normal(size=(5 * n, width))).astype("f4") for n in (27, 11)
    )
    search, centre_indices = ScreenedSearch(centres[::-1].copy()), np.arange(len(centres))
    search.find_nearest(rows)
    search.update_centres(centre_indices, centres)
    expected = ((rows.astype(np.float64)[:, None] - centres) ** 2).sum(axis=2)
    np.testing.assert_array_equal(search.find_nearest(rows)[0], expected.argmin(axis=1))


@pytest.mark.parametrize("method", [DirectSearch, ProductSearch, ScreenedSearch, SparseRowsSearch])
@pytest.mark.parametrize(("k", "count"), [(5, 9), (70, 2), (700, 40)])
def test_k_nearest_are_sorted_with_ties_by_lowest_index(method, k, count):
    points = np.random.default_rng(0).integers(3, size=(k + 50, 30)).astype(np.float32)
    points[-3:] = points[0]
    rows, centres = points[:50], points[50:]
    expected = ((rows[:, None] - centres) ** 2).sum(axis=2)
    labels, min_distances = method(centres).find_k_nearest(
        as_sparse(rows) if method is SparseRowsSearch else rows, count
    )
    np.testing.assert_allclose(min_distances, np.sort(expected)[:, :count], rtol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(expected, labels, axis=1), min_distances, rtol=1e-5)
    assert labels[0, :2].tolist() == [k - 3, k - 2]


@pytest.mark.parametrize("width", [24, 301, 2000])
@pytest.mark.parametrize("shape", [*SHAPES, "spikes"])
def test_int8_screening_finds_exact_nearest_centre(shape, width):
    points = np.random.default_rng(0).normal(size=(400, width))
    points = (points**9 if shape == "spikes" else SHAPES[shape](points)).astype(np.float32)
    rows, centres = points[:130], points[100:]
    search, expected = ScreenedSearch(centres[::-1].copy()), cdist(rows, centres, "sqeuclidean")
    search.find_nearest(rows[:0])
    search.update_centres(np.arange(300), centres)
    assert search.panels.is_int8
    for _ in range(2):  # If int8 excludes too few centres, the second search uses int16.
        labels, min_distances = search.find_nearest(rows)
        np.testing.assert_allclose(min_distances, expected.min(axis=1), rtol=1e-5)
        np.testing.assert_allclose(expected[np.arange(130), labels], min_distances, rtol=1e-5)
