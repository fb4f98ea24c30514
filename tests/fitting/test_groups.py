"""Fits to rows in many groups, whose new rows are of new groups."""

from dataclasses import replace

import numpy as np
import pytest

from sofia_py.fitting.fit import fit_model
from sofia_py.fitting.settings import FitSettings
from sofia_py.io.formats.npy import make_matrix_rows
from sofia_py.io.source import MemorySource
from tests.fitting.fits import score_result


def make_groups(seed, within_group_effect):
    """Return rows, labels and groups. Three columns and noise of standard deviation 1 are constant in a group."""
    rng, groups = np.random.default_rng(seed), np.arange(600).repeat(10)
    rows = np.column_stack([rng.normal(size=(600, 3))[groups], rng.normal(size=len(groups))])
    labels = 2 * (rows[:, 0] > 0) + rows[:, 1] + within_group_effect * np.sin(2 * rows[:, 3])
    return rows.astype(np.float32), labels + rng.normal(size=600)[groups], groups


@pytest.mark.parametrize("within_group_effect", [0, 1])
def test_noise_shared_by_a_group_is_not_fitted(within_group_effect):
    rows, labels, groups = make_groups(0, within_group_effect)
    source = MemorySource(replace(make_matrix_rows(rows, labels), groups=groups.astype(np.uint64)))
    result = fit_model(source, FitSettings(task="regress"))
    assert score_result(result, *make_groups(1, within_group_effect)[:2])["rmse"] < 1.1
    assert "group cells" in [component.name for component in result.summary.components]
