"""Fits under a memory limit: errors for what cannot be subsampled, and smaller copies of the rest."""

import re

import numpy as np
import pytest

from sofia_py.features.steps import scaling
from sofia_py.fitting.budgets import check_fit_memory, count_linear_tuning_rows
from sofia_py.fitting.settings import FitSettings
from sofia_py.linear.examples import map_in_batches
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.matrix import as_sparse
from sofia_py.runtime import memory
from sofia_py.runtime.errors import SettingError


@pytest.mark.parametrize(
    "width, outputs, k, message",
    [
        (10**6, 1, None, "a model of 1000000 columns requires"),
        (20_000, 300, None, "a model of 20000 columns and 300 classes requires"),
        (20_000, 300, 2000, "k 2000 requires"),
        (20_000, 1, 100, "k 100 requires"),
        (10, 1, 3000, "k 3000 requires"),
    ],
)
def test_memory_error_reports_minimum_sufficient_limit(width, outputs, k, message):
    def check_limit(megabytes):
        columns = ModelColumns(np.arange(width, dtype=np.uint32))
        check_fit_memory(FitSettings(k=k, memory=megabytes << 20), columns, outputs, 5000)

    with pytest.raises(SettingError, match=message) as error:
        check_limit(64)
    check_limit(needed := int(re.search(r"(\d+)M", str(error.value))[1]))
    with pytest.raises(SettingError):
        check_limit(needed - 1)


def test_small_input_leaves_more_memory_for_wide_centres():
    settings, columns = FitSettings(k=1000), ModelColumns(np.arange(47_000, dtype=np.uint32))
    check_fit_memory(settings, columns, 1, 3000, 1, 2 << 20)  # Such a fit peaks at 1,174 MB, within the bound.
    for folds, input_bytes in (5, 2 << 20), (1, 1 << 30):
        with pytest.raises(SettingError, match="k 1000 requires"):
            check_fit_memory(settings, columns, 1, 3000, folds, input_bytes)


def test_linear_tuning_rows_decrease_with_class_count():
    settings, columns = FitSettings(memory=64 << 20), ModelColumns.from_schema(None)
    assert count_linear_tuning_rows(settings, columns, 10, 10**6) == 10**6
    assert 10_000 < count_linear_tuning_rows(settings, columns, 1000, 10**6) < 20_000
    assert count_linear_tuning_rows(FitSettings(memory=64 << 20, folds=5), columns, 1000, 10**6) < 3000


def test_wide_rows_are_copied_in_small_batches():
    rows = np.zeros((40, 250_000), np.float32)
    assert map_in_batches(rows, lambda batch: np.full((len(batch), 1), len(batch))).max() < 10
    assert memory.choose_copy_row_count(1 << 20, 16 << 20) == 100
    with memory.limit_memory(64 << 20):
        assert memory.choose_copy_row_count(1 << 20, 16 << 20) == 16


@pytest.mark.parametrize("weights", [None, np.arange(50.0) % 3])
def test_sparse_moments_accumulate_across_batches(monkeypatch, weights):
    monkeypatch.setattr(scaling, "_TILE_VALUES", 20)
    rows = np.random.default_rng(0).normal(size=(50, 6)).clip(0).astype(np.float32)
    rows[:, 0] = 0.1
    moments = scaling.compute_column_moments(as_sparse(rows), weights)
    expected = np.cov(rows.T, aweights=weights, bias=True).diagonal()
    np.testing.assert_allclose(moments.variance[1:], expected[1:])
    assert moments.variance[0] == 0
