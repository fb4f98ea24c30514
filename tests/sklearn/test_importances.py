"""`feature_importances_` has one entry for each column of X."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.feature_selection import SelectFromModel

from sofia_py.sklearn import SofiaClassifier, SofiaRegressor

RNG = np.random.default_rng(0)


def test_importances_follow_frame_column_order():
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.integers(900, size=300), "D")
    X = pd.DataFrame({"empty": np.nan, "noise": RNG.random(300), "day": days, "town": RNG.choice(["a", "b"], 300)})
    fitted = SofiaRegressor(k=60, cv=2).fit(X, days.day_of_week + 2.0 * (X.town == "a"))
    np.testing.assert_allclose(fitted.feature_importances_, [0, 0, 2 / 3, 1 / 3], atol=0.08)
    assert fitted.feature_importances_.sum() == pytest.approx(1)


def test_linear_importances_are_proportional_to_scaled_coefficients():
    X = RNG.normal(size=(2000, 4)) * [1, 10, 0, 1]
    fitted = SofiaRegressor(encoder="none").fit(X, X @ [3, 0.1, 0, 0])
    np.testing.assert_allclose(fitted.feature_importances_, [0.75, 0.25, 0, 0], atol=0.02)


@pytest.mark.parametrize(("width", "settings"), [(200, {"k": 10}), (3000, {"encoder": "none"})])
def test_select_from_model_works_on_wide_input(width, settings):
    X, y = RNG.normal(size=(200, width)) * (RNG.random((200, width)) < 0.02), RNG.integers(2, size=200)
    X[:, 7] = 5 * y
    selector = SelectFromModel(SofiaClassifier(**settings, cv=2), threshold=0, max_features=1)
    assert selector.fit(scipy.sparse.csr_array(X), y).get_support(indices=True).tolist() == [7]
