"""The choice of a power for non-negative labels, and the link that undoes it."""

import math

import numpy as np
import pytest

from sofia_py.fitting.target_transform import fit_link, select_best_power
from sofia_py.linear.task import PredictionTask
from tests.fitting.fits import make_fold

LOGARITHM = PredictionTask(power=0.0)


@pytest.mark.parametrize(("large_label_bias", "is_selected"), [(1, True), (1.1, False)])
def test_power_with_lower_deviance_is_selected_unless_squared_error_increases(large_label_bias, is_selected):
    means = np.repeat([2.0, 100.0], 2000)
    labels, untransformed = means * np.random.default_rng(0).gamma(100, 0.01, 4000), PredictionTask(centre=51.0)
    predictions = {
        untransformed: np.where(means < 50, 4, means),
        LOGARITHM: np.where(means < 50, 1, large_label_bias) * means,
    }
    assert select_best_power(predictions, untransformed, make_fold(labels)) == (
        LOGARITHM if is_selected else untransformed
    )


def test_log_link_applies_lognormal_correction():
    scores, noise = np.random.default_rng(0).normal(0, [[0.3], [0.8]], (2, 20_000))
    labels = np.exp(scores + noise)
    link = fit_link(LOGARITHM, labels, make_fold(labels), scores)
    assert link.scale == pytest.approx(math.exp(0.8**2 / 2), rel=0.02)
    assert link.scores_to_values(np.array([1e4])) == pytest.approx(2 * labels.max() * link.scale)
