"""Centres for an inverted-file index, and the approximate search among many centres."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.distances import should_use_screening
from sofia_py.features.distances.inverted_lists import ProbedSearch
from sofia_py.kmeans.settings import KMeansSettings
from sofia_py.kmeans.training import enable_approximate_search, train_kmeans
from sofia_py.rows.columns import Tile
from sofia_py.runtime.errors import SettingError
from tests.kmeans.helpers import compute_objective, make_embeddings, make_rng


def make_imbalanced_rows(row_count, width):
    """Return rows of which half form one compact group, which gets few centres without `balance`."""
    rows = make_embeddings(row_count, width)
    rows[::2] = rows[0] + 0.2 * make_rng().normal(size=rows[::2].shape) / width**0.5
    return rows


def compute_imbalance(rows, centres):
    sizes = np.bincount(cdist(rows, centres).argmin(axis=1))
    return len(centres) * (sizes @ sizes) / len(rows) ** 2


@pytest.mark.parametrize(("width", "spherical"), [(3, False), (48, False), (48, True)])
def test_balance_equalises_cluster_sizes(width, spherical):
    rows = make_imbalanced_rows(6000, width)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True) ** spherical
    unbalanced, balanced = (
        train_kmeans(rows, KMeansSettings(40, spherical=spherical, balance=balance), make_rng())
        for balance in (False, True)
    )
    assert compute_imbalance(rows, balanced.vectors) <= 1.2 < 1.5 < compute_imbalance(rows, unbalanced.vectors)


def test_balance_equalises_centre_norms_at_small_loss():
    rows = make_embeddings(6000, 48)
    centres = train_kmeans(rows, KMeansSettings(30, balance=True), make_rng()).vectors
    labels = cdist(rows, centres).argmin(axis=1)
    means = np.array([rows[labels == j].mean(axis=0) for j in range(30)])
    centre_norm_std, mean_norm_std = (
        np.linalg.norm(vectors - rows.mean(axis=0), axis=1).std() for vectors in (centres, means)
    )
    assert centre_norm_std < 0.5 * mean_norm_std
    assert compute_objective(rows, centres) < 1.025 * compute_objective(rows, means)


def test_balance_rejects_unsupported_settings():
    with pytest.raises(SettingError, match="automatic method"):
        KMeansSettings(2, iterations=5, balance=True)
    with pytest.raises(SettingError, match="cannot update"):
        train_kmeans(rows := make_embeddings(50, 4), KMeansSettings(2, balance=True), make_rng(), Dictionary(rows[:2]))


@pytest.mark.parametrize("width", [13, 41])
@pytest.mark.parametrize(("probes", "count"), [(1, 1), (4, 3), (9, 1), (2, 5)])
def test_probed_search_is_exact_within_probed_lists(width, probes, count):
    rows, centres = np.split(make_embeddings(800, width), [100])
    lists = centres[:9]
    distances = cdist(rows, centres, "sqeuclidean")
    if count <= probes:
        ranks = cdist(rows, lists).argsort(axis=1).argsort(axis=1)
        distances[ranks[:, cdist(centres, lists).argmin(axis=1)] >= probes] = np.inf
    labels, actual = ProbedSearch(centres, lists, probes).find_k_nearest(rows, count)
    np.testing.assert_allclose(actual, np.sort(distances)[:, :count], rtol=1e-5)
    np.testing.assert_allclose(actual, np.take_along_axis(distances, labels, axis=1), rtol=1e-5)


def test_approximate_search_objective_is_near_exact():
    rows, centres = np.split(make_embeddings(5000, 32), [500])
    probed = enable_approximate_search(Dictionary(centres))
    assert isinstance(probed._dense_search, ProbedSearch) == should_use_screening(centres)
    assert probed.find_nearest(Tile(rows))[1].mean() == pytest.approx(compute_objective(rows, centres), rel=5e-3)
