"""The automatic method on dense rows, with weights, spherical centres, restarts and selection of k."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.metrics import silhouette_score

from sofia_py.features.distances import find_approximate_neighbours
from sofia_py.kmeans.settings import OPTIMISERS, KMeansSettings
from sofia_py.kmeans.training import compute_silhouette, train_kmeans
from sofia_py.kmeans.training_rows import TrainingRows
from sofia_py.rows.matrix import as_sparse
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.threads import use_threads
from tests.features.test_search import SHAPES
from tests.kmeans.helpers import compute_objective, make_embeddings, make_rng


@pytest.mark.parametrize(("width", "k"), [(2, 40), (9, 300), (101, 20), pytest.param(101, 300, marks=pytest.mark.slow)])
def test_objective_beats_scikit_learn_with_no_empty_cluster(width, k):
    rows = make_embeddings(4000, width) if width > 2 else make_rng().normal(size=(4000, 2)).astype(np.float32)
    dictionary = train_kmeans(rows, KMeansSettings(k), make_rng())
    assert compute_objective(rows, dictionary.vectors) < KMeans(k, random_state=0).fit(rows).inertia_ / len(rows)
    assert dictionary.training["objective"] == pytest.approx(compute_objective(rows, dictionary.vectors), rel=0.01)
    assert dictionary.counts.min() >= 1
    assert dictionary.counts.sum() == len(rows)


def test_fast_objective_is_within_15_percent():
    rows = make_embeddings(4000, 40)
    fast, full = (
        compute_objective(rows, train_kmeans(rows, KMeansSettings(300, fast=is_fast), make_rng()).vectors)
        for is_fast in (1, 0)
    )
    assert full < fast < 1.15 * full


@pytest.mark.parametrize("shape", SHAPES)
def test_objective_matches_scikit_learn_at_extreme_scales(shape):
    rows = SHAPES[shape](make_rng().normal(size=(600, 15))).astype(np.float32)
    exact = rows.astype(np.float64)
    sklearn_centres = KMeans(20, random_state=0).fit(exact).cluster_centers_
    assert compute_objective(
        exact, train_kmeans(rows, KMeansSettings(20), make_rng()).vectors
    ) < 1.02 * compute_objective(exact, sklearn_centres)


@pytest.mark.parametrize("width", [1, 20])
def test_k_may_equal_distinct_row_count(width):
    distinct = make_rng().normal(size=(300, width)).astype(np.float32)
    distinct[1] = np.nextafter(distinct[0], 9)
    rows = distinct.repeat(make_rng().integers(1, 5, 300), axis=0)
    assert sorted(train_kmeans(rows, KMeansSettings(300), make_rng()).vectors.tolist()) == sorted(distinct.tolist())
    with pytest.raises(SofiaError, match=r"distinct rows \(300\), got 301"):
        train_kmeans(rows, KMeansSettings(301), make_rng())


def test_centres_are_independent_of_thread_count():
    rows, results = make_embeddings(20_000, 24), []
    for thread_count in 1, 3:
        with use_threads(thread_count):
            results.append(train_kmeans(rows, KMeansSettings(400), make_rng()).vectors)
    np.testing.assert_array_equal(*results)


def test_integer_weights_equal_repeated_rows():
    rows, weights = make_embeddings(500, 20), make_rng().integers(0, 4, 500)
    repeated = train_kmeans(rows.repeat(weights, axis=0), KMeansSettings(12), make_rng())
    weighted = train_kmeans(TrainingRows.from_matrix(rows, weights.astype(np.float64)), KMeansSettings(12), make_rng())
    np.testing.assert_array_equal(weighted.vectors, repeated.vectors)
    np.testing.assert_array_equal(weighted.counts, repeated.counts)


@pytest.mark.parametrize("layout", [np.asarray, as_sparse])
@pytest.mark.parametrize("optimiser", ["auto", *OPTIMISERS])
def test_centres_are_weighted_means_ignoring_zero_weights(layout, optimiser):
    rows, weights = np.float32([[0], [1], [100], [101], [9000]]), np.array([0.3, 0.1, 0.1, 0.9, 0])
    settings = KMeansSettings(2, optimiser=optimiser, iterations=None if optimiser == "auto" else 20_000)
    dictionary = train_kmeans(TrainingRows.from_matrix(layout(rows), weights), settings, make_rng())
    np.testing.assert_allclose(np.sort(dictionary.vectors[:, 0]), [0.25, 100.9], atol=0.02)


@pytest.mark.parametrize("layout", [np.asarray, as_sparse])
@pytest.mark.parametrize("optimiser", ["auto", *OPTIMISERS])
def test_spherical_centres_are_normalised_means(layout, optimiser):
    rows = make_embeddings(2000, 16)
    centres = train_kmeans(layout(rows), KMeansSettings(8, optimiser=optimiser, spherical=True), make_rng()).vectors
    np.testing.assert_allclose(np.linalg.norm(centres, axis=1), 1, atol=1e-6)
    sums = np.eye(8)[:, (rows @ centres.T).argmax(axis=1)] @ rows
    assert ((sums * centres).sum(axis=1) / np.linalg.norm(sums, axis=1)).min() > 0.98


def test_more_restarts_lower_objective():
    rows = make_embeddings(1000, 8)
    runs = (KMeansSettings(30, "random", iterations=3, restarts=count) for count in (1, 2, 5, 20))
    objectives = [compute_objective(rows, train_kmeans(rows, settings, make_rng()).vectors) for settings in runs]
    assert objectives == sorted(objectives, reverse=True)
    assert objectives[-1] < objectives[0]


def test_silhouette_matches_scikit_learn():
    rows, labels = make_embeddings(300, 5), np.append(make_rng().integers(4, size=299) * 2, 9)
    assert compute_silhouette(cdist(rows, rows), labels) == pytest.approx(silhouette_score(rows, labels))


@pytest.mark.parametrize(("planted", "max_k"), [(5, 9), (37, 90)])
def test_k_search_selects_planted_cluster_count(planted, max_k):
    rows = make_blobs(20 * planted, 12, centers=planted, random_state=0)[0].astype(np.float32)
    dictionary = train_kmeans(rows, KMeansSettings(max_k, min_k=2), make_rng())
    assert len(dictionary) == planted
    assert {2, planted - 1, planted + 1, max_k} <= {candidate["k"] for candidate in dictionary.training["sizes"]}


def test_k_search_is_limited_to_distinct_row_count():
    rows = np.float32([[0], [5], [9]] * 10)
    assert [
        candidate["k"] for candidate in train_kmeans(rows, KMeansSettings(20, min_k=2), make_rng()).training["sizes"]
    ] == [2, 3]


def test_k_search_ignores_outlier_clusters():
    rows = make_blobs(1000, 6, centers=4, random_state=0)[0].astype(np.float32)
    rows[:3] += 500
    dictionary = train_kmeans(rows, KMeansSettings(8, min_k=2), make_rng())
    assert sorted(dictionary.counts) == pytest.approx([3, 250, 250, 250, 250], abs=3)


@pytest.mark.parametrize("width", [3, 40])
def test_objective_matches_scikit_learn_on_heavy_tails(width):
    rows = (make_embeddings(3000, width) * np.abs(make_rng().standard_cauchy((3000, 1)))).astype(np.float32)
    sklearn_centres = KMeans(200, random_state=0).fit(rows.astype(np.float64)).cluster_centers_
    assert compute_objective(
        rows, train_kmeans(rows, KMeansSettings(200), make_rng()).vectors
    ) < 1.02 * compute_objective(rows, sklearn_centres)


@pytest.mark.parametrize("spread", [1, 1e-3])
def test_approximate_neighbour_distances_match_exact_ones(spread):
    points = (make_rng().normal(size=(4, 30)).repeat(50, axis=0) + spread * make_embeddings(200, 30)).astype(np.float32)
    squared_distances = cdist(points, points, "sqeuclidean")
    actual = np.take_along_axis(squared_distances, find_approximate_neighbours(points, 10), axis=1)
    np.testing.assert_allclose(actual, np.sort(squared_distances)[:, :10], rtol=0.01)


def test_moves_applied_in_parallel_are_independent_of_thread_count(monkeypatch):
    monkeypatch.setattr("sofia_py.kmeans.dense.hartigan._MIN_PARALLEL_MOVE_VALUES", 1)
    rows, results = make_embeddings(5000, 40), []
    for thread_count in 1, 3:
        with use_threads(thread_count):
            results.append(train_kmeans(rows, KMeansSettings(300), make_rng()))
    np.testing.assert_array_equal(results[0].vectors, results[1].vectors)
    assert results[0].training["objective"] == pytest.approx(compute_objective(rows, results[0].vectors), rel=0.01)
