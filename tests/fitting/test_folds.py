"""The assignment of rows to validation folds."""

from dataclasses import replace

import numpy as np
import pytest

from sofia_py.fitting.folds import assign_record_ids, split_rows
from sofia_py.fitting.labels import select_tuning_rows
from sofia_py.io.formats.npy import make_matrix_rows
from sofia_py.linear.task import PredictionTask
from sofia_py.runtime.errors import SofiaError

RNG = np.random.default_rng(0)


def make_rows(features, labels=None, **fields):
    labels = RNG.integers(2, size=len(features)) if labels is None else labels
    return replace(make_matrix_rows(np.ascontiguousarray(features, np.float32), labels), **fields)


def make_folds(rows, folds=None):
    return split_rows(rows, folds, np.random.default_rng(0)).folds


def is_disjoint(keys, fold):
    return not np.isin(keys[fold], np.delete(keys, fold)).any()


def test_holdout_fold_is_stratified_by_class():
    labels = RNG.permutation(np.arange(14_000) < 14)
    (fold,) = make_folds(make_rows(RNG.normal(size=(14_000, 2)), labels))
    assert (len(fold), labels[fold].sum()) == (2000, 2)


@pytest.mark.parametrize("count", [300, 3000])
def test_duplicates_are_not_split_across_folds(count):
    originals, record_ids = make_rows(RNG.normal(size=(count // 3, 3))), RNG.permutation(count) // 3
    assert all(is_disjoint(record_ids, fold) for fold in make_folds(originals[record_ids]))


@pytest.mark.parametrize("noise", [0, 1])
def test_coincidentally_equal_rows_are_not_duplicates(noise):
    grid = RNG.integers(4, size=(2000, 2))
    assert assign_record_ids(make_rows(grid, grid.sum(axis=1) + noise * RNG.normal(size=2000))).max() == 1999


@pytest.mark.parametrize(("groups", "fold_count"), [(3, 3), (200, 5), (2000, 1)])
def test_groups_are_not_split_across_folds(groups, fold_count):
    keys = RNG.integers(groups, size=2000).astype(np.uint64)
    folds = make_folds(make_rows(RNG.normal(size=(2000, 2)), groups=keys))
    assert len(folds) == fold_count
    assert all(is_disjoint(keys, fold) and 200 < len(fold) < 800 for fold in folds)


def test_single_group_raises_error():
    with pytest.raises(SofiaError, match="at least 2 groups"):
        make_folds(make_rows(RNG.normal(size=(9, 2)), groups=np.ones(9, np.uint64)))


def test_rare_class_stays_in_tuning_rows_and_in_holdout_fold():
    labels = np.append(np.arange(39_994) % 2, [2] * 6)
    rows, task = make_rows(RNG.normal(size=(40_000, 2)), labels), PredictionTask(("0", "1", "2"))
    for seed in range(5):
        sample = select_tuning_rows(rows, task, 2000 + seed, np.random.default_rng(seed))
        (fold,) = make_folds(sample)
        assert (len(sample), np.sum(sample.labels == 2), np.sum(sample.labels[fold] == 2)) == (2000 + seed, 6, 1)
