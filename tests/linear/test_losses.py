"""The regression losses, against finite differences and scikit-learn's metrics and linear models."""

import numpy as np
import pytest
from sklearn.linear_model import QuantileRegressor, TweedieRegressor
from sklearn.metrics import mean_pinball_loss, mean_tweedie_deviance

from sofia_py.linear.losses import QuantileLoss, TweedieLoss
from sofia_py.linear.objective import Objective
from sofia_py.sklearn import SofiaRegressor

POWERS = {"poisson": 1, "tweedie": 1.5, "gamma": 2}


def draw_labels(rng, loss, means):
    counts = rng.poisson(means)
    return {"poisson": counts, "tweedie": rng.gamma(2 * counts, 50), "gamma": rng.gamma(3, means)}[loss].astype(float)


@pytest.mark.parametrize("loss", [TweedieLoss(1), TweedieLoss(1.3), TweedieLoss(2), QuantileLoss(0.8, 0.5, 3)], ids=str)
def test_derivatives_match_finite_differences(loss):
    rng = np.random.default_rng(0)
    scores, targets = rng.normal(size=50), rng.exponential(size=50)
    centre, above, below = (loss(scores + step, targets) for step in (0, 1e-5, -1e-5))
    for order in 0, 1:
        assert (above[order] - below[order]) / 2e-5 == pytest.approx(centre[order + 1], abs=1e-6)


@pytest.mark.parametrize(("loss", "power"), POWERS.items())
def test_deviance_matches_scikit_learn(loss, power):
    rng = np.random.default_rng(0)
    labels, predicted = draw_labels(rng, loss, np.ones(100)), rng.exponential(size=100)
    actual = Objective(loss, power).compute_losses(labels, predicted).mean()
    assert actual == pytest.approx(mean_tweedie_deviance(labels, predicted, power=power))


@pytest.mark.parametrize("penalty", [1e-6, 0.5])
@pytest.mark.parametrize(("loss", "power"), POWERS.items())
def test_linear_model_matches_tweedie_regressor(loss, power, penalty):
    rng = np.random.default_rng(1)
    rows, weights = rng.normal(size=(2000, 3)), rng.integers(1, 4, 2000)
    labels = draw_labels(rng, loss, np.exp(rows @ [0.5, -0.3, 0]))
    model = SofiaRegressor(loss=loss, encoder="none", scale="none", penalty=penalty).fit(rows, labels, weights)
    # Our penalty is relative to the whole deviance, of labels with a mean of 1.
    alpha = penalty / 2 * labels.mean() ** (2 - power)
    expected = TweedieRegressor(power=power, alpha=alpha, link="log", tol=1e-8).fit(rows, labels, weights)
    assert model.predict(rows) == pytest.approx(expected.predict(rows), rel=0.03)


@pytest.mark.parametrize(("loss", "power"), POWERS.items())
@pytest.mark.parametrize("memory", [1 << 30, 1 << 17], ids=["in memory", "streamed"])
def test_exposure_matches_weighted_rates(loss, power, memory):
    rng = np.random.default_rng(2)
    rows, exposures = rng.normal(size=(6000, 2)), rng.uniform(0.1, 8, 6000)
    labels = draw_labels(rng, loss, exposures * np.exp(rows @ [0.5, -0.3] - 1))
    table = np.column_stack([exposures, rows])
    model = SofiaRegressor(loss=loss, exposure=0, encoder="none", penalty=1e-6, memory=memory).fit(table, labels)
    expected = TweedieRegressor(power=power, alpha=0, link="log", tol=1e-8)
    expected.fit(rows, labels / exposures, exposures ** (2 - power))
    assert model.predict(table) == pytest.approx(exposures * expected.predict(rows), rel=0.03)


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.9])
def test_linear_model_matches_quantile_regressor(quantile):
    rng = np.random.default_rng(3)
    rows = rng.uniform(size=(2000, 2))
    labels = 30 * rows[:, 0] + (1 + 4 * rows[:, 1]) * rng.exponential(size=2000)
    actual = SofiaRegressor(loss="quantile", quantile=quantile, encoder="none", penalty=1e-6).fit(rows, labels)
    expected = QuantileRegressor(quantile=quantile, alpha=0).fit(rows, labels)
    actual_loss, min_loss = (mean_pinball_loss(labels, fit.predict(rows), alpha=quantile) for fit in (actual, expected))
    assert actual_loss == pytest.approx(min_loss, rel=0.02)
    assert Objective("quantile", quantile).compute_losses(labels, expected.predict(rows)).mean() == pytest.approx(
        min_loss
    )
