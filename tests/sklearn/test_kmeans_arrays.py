"""`SofiaKMeans` on float arrays, which bypass the general conversion to blocks of rows."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sofia_py import SofiaError
from sofia_py.sklearn import SofiaKMeans

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("width", "k"), [(1, 1), (3, 8), (16, 200), (64, 20), (70, 5), (20, 300)])
@pytest.mark.parametrize("row_count", [1, 33, 70_001])
def test_predict_and_score_match_float64_search(width, k, row_count):
    estimator = SofiaKMeans(k, threads=3).fit(RNG.normal(size=(600, width)))
    rows = np.asfortranarray(RNG.normal(size=(row_count, width)))
    checked = rows[-500:]
    distances = cdist(checked, estimator.cluster_centers_, "sqeuclidean")
    actual = distances[np.arange(len(checked)), estimator.predict(rows)[-500:]]
    np.testing.assert_allclose(actual, distances.min(axis=1), rtol=1e-5)
    assert estimator.score(checked) == pytest.approx(-distances.min(axis=1).sum(), rel=1e-5)


@pytest.mark.parametrize("method", ["fit", "predict", "partial_fit"])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (-np.inf, "infinity"), (1e39, r"X\[99999, 1\]")])
def test_invalid_value_is_reported(method, value, message):
    estimator, rows = SofiaKMeans(2).fit(RNG.normal(size=(20, 2))), np.ones((100_000, 2))
    rows[-1, 1] = value
    with pytest.raises((ValueError, SofiaError), match=message):
        getattr(estimator, method)(rows)


@pytest.mark.parametrize("spherical", [False, True])
@pytest.mark.parametrize("row_count", [1, 100, 5000])
def test_partial_fit_of_array_equals_that_of_integers(spherical, row_count):
    """An integer array takes the general path."""
    old_rows, new_rows = RNG.integers(1, 50, (300, 4)), RNG.integers(1, 60, (row_count, 4))
    direct, general = (
        SofiaKMeans(5, spherical=spherical, decay=0.5).fit(old_rows).partial_fit(rows)
        for rows in (new_rows.astype(np.float64), new_rows)
    )
    np.testing.assert_array_equal(direct.cluster_centers_, general.cluster_centers_)
    np.testing.assert_array_equal(direct.labels_, general.labels_)
    assert direct.inertia_ == pytest.approx(general.inertia_)


def test_small_update_gives_exact_weighted_means():
    estimator = SofiaKMeans(2).fit(np.array([[0.0], [2], [100], [102]])).partial_fit(np.array([[4.0]]))
    assert sorted(estimator.cluster_centers_[:, 0]) == [2, 101]
