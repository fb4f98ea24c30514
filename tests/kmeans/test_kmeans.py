"""Seeding, Lloyd steps, mini-batches and the L1 projection."""

import numpy as np
import pytest
from scipy.optimize import brentq
from sklearn.cluster import KMeans

from sofia_py.features.dictionary import Dictionary
from sofia_py.kmeans import mini_batch
from sofia_py.kmeans.centres import project_centres
from sofia_py.kmeans.seeding import seed_centres
from sofia_py.kmeans.settings import MAX_KMEANS_STEPS, OPTIMISERS, SEEDING_METHODS, KMeansSettings
from sofia_py.kmeans.training import train_kmeans
from sofia_py.rows.matrix import as_sparse
from sofia_py.runtime.errors import SofiaError
from tests.kmeans.helpers import make_rng


@pytest.fixture(params=["dense", "sparse"])
def layout(request):
    def convert_rows(rows):
        rows = np.array(rows, np.float32)
        return rows if request.param == "dense" else as_sparse(rows).filter_entries(rows.ravel() != 0)

    return convert_rows


def make_noise(count, width):
    return make_rng(1).normal(size=(count, width)).astype(np.float32)


@pytest.mark.parametrize("width", [4, 30])
def test_lloyd_matches_scikit_learn(layout, width):
    rows = make_noise(3000, width)
    settings = KMeansSettings(9, optimiser="batch_kmeans", iterations=5)
    actual = train_kmeans(layout(rows), settings, make_rng(), Dictionary(rows[:9]))
    expected = KMeans(9, init=rows[:9], max_iter=5, tol=0).fit(rows.astype(np.float64))
    np.testing.assert_allclose(actual.vectors, expected.cluster_centers_, atol=1e-5)
    assert actual.counts.sum() == 3000


@pytest.mark.parametrize(("width", "batch_size"), [(4, 1), (4, 30), (30, 30), (30, 1100)])
def test_mini_batch_steps_match_reference_implementation(layout, width, batch_size):
    rows, steps = make_noise(500, width), 12
    expected, counts = rows[:5].astype(np.float64), np.ones(5)
    for drawn in make_rng().integers(500, size=(steps, batch_size)):
        for row, j in zip(rows[drawn], ((rows[drawn][:, None] - expected) ** 2).sum(axis=2).argmin(axis=1)):
            counts[j] += 1
            expected[j] += (row - expected[j]) / counts[j]
    settings = KMeansSettings(5, iterations=steps, batch_size=batch_size)
    centres = mini_batch.train_mini_batch(500, rows[:5].copy(), np.zeros(5), settings, make_rng(), layout(rows))[0]
    np.testing.assert_allclose(centres, expected, atol=1e-5)


@pytest.mark.parametrize("optimiser", OPTIMISERS)
@pytest.mark.parametrize("offset", [0, 100_000])
def test_training_converges_to_planted_centres(layout, optimiser, offset):
    planted = 20 * np.eye(14)[:6] + offset
    dictionary = train_kmeans(
        layout(planted.repeat(300, axis=0) + make_noise(1800, 14)), KMeansSettings(6, optimiser=optimiser), make_rng()
    )
    assert np.abs(dictionary.vectors[np.argsort(dictionary.vectors.argmax(axis=1))] - planted).max() < 0.4
    assert dictionary.training["steps"] < MAX_KMEANS_STEPS


@pytest.mark.parametrize("seeding", SEEDING_METHODS)
@pytest.mark.parametrize("width", [2, 20])
def test_seeds_are_distinct_rows(layout, seeding, width):
    distinct = np.vstack([make_noise(6, width) + 1000, np.zeros(width)]).astype(np.float32)
    rows, no_centres = layout(distinct.repeat([3000, 1, 1, 1, 1, 1, 50], axis=0)), distinct[:0]
    centres = seed_centres(rows, KMeansSettings(7, seeding, sample_size=10), make_rng(), no_centres)
    assert sorted(centres.tolist()) == sorted(distinct.tolist())
    with pytest.raises(SofiaError, match=r"distinct rows \(7\), got 8"):
        seed_centres(rows, KMeansSettings(8, seeding), make_rng(), no_centres)


def test_empty_cluster_is_reseeded(monkeypatch):
    rows = np.array([[0], [1], [10], [11]], np.float32)
    monkeypatch.setattr("sofia_py.kmeans.methods.seed_centres", lambda *_, **__: rows[[0, 3, 3]] * 9 - 40)
    dictionary = train_kmeans(rows, KMeansSettings(3, optimiser="batch_kmeans"), make_rng())
    assert sorted(dictionary.counts) == [1, 1, 2]


@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_update_preserves_indices_and_unassigned_centres(layout, optimiser):
    start = Dictionary(np.array([[500, 500], [1, 0]], np.float32))
    dictionary = train_kmeans(
        layout([[2, 0], [-50, 0]] * 50), KMeansSettings(3, optimiser=optimiser), make_rng(), start
    )
    np.testing.assert_allclose(dictionary.vectors, [[500, 500], [2, 0], [-50, 0]], atol=0.05)


def test_l1_projection_matches_soft_thresholding():
    centres = make_noise(20, 40)
    for before, after in zip(centres, project_centres(centres.copy(), KMeansSettings(20, l1_radius=3))):
        shrinkage = brentq(lambda t, magnitudes: (magnitudes - t).clip(0).sum() - 3, 0, 9, (np.abs(before),))
        np.testing.assert_allclose(after, np.sign(before) * (np.abs(before) - shrinkage).clip(0), atol=1e-6)


@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_trained_centres_stay_within_l1_ball(layout, optimiser):
    settings = KMeansSettings(4, optimiser=optimiser, iterations=30, l1_radius=0.5, l1_epsilon=0.1)
    l1_norms = np.abs(train_kmeans(layout(make_noise(200, 20) + 1), settings, make_rng()).vectors).sum(axis=1)
    assert 0.4 < l1_norms.min() <= l1_norms.max() <= 0.55 + 1e-6


def test_random_seeds_are_drawn_by_weight():
    rows, weights = np.arange(4, dtype=np.float32)[:, None], np.array([6, 3, 1, 1e-9])
    draws = [
        seed_centres(rows, KMeansSettings(1, "random"), make_rng(n), rows[:0], weights).item() for n in range(1000)
    ]
    assert np.bincount(np.int64(draws), minlength=4) / 1000 == pytest.approx([0.6, 0.3, 0.1, 0], abs=0.05)
