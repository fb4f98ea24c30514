"""Helpers that fit and score in-memory rows."""

import pickle

import numpy as np

from sofia_py.evaluation.model_scores import predict_test_rows
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.fit import fit_model
from sofia_py.fitting.folds import Fold
from sofia_py.fitting.plan import make_fit_plan
from sofia_py.fitting.settings import FitSettings
from sofia_py.io.formats.npy import make_matrix_rows
from sofia_py.io.source import MemorySource, ValueHandle
from sofia_py.linear.task import PredictionTask
from sofia_py.rows.columns import ModelColumns


def make_data(rows, labels, levels=None, **fields):
    """Return `TrainingData` for a regression with unit weights."""
    matrix, levels = np.ascontiguousarray(rows, np.float32), None if levels is None else np.array(levels)
    return TrainingData(PredictionTask(), matrix, labels, np.ones(len(matrix)), levels, **fields)


def make_fold(labels, rows=None):
    """Return a fold with unit weights that holds out `rows` of `labels`; by default, all."""
    rows = np.arange(len(labels)) if rows is None else rows
    return Fold(rows, labels[rows], np.ones(len(rows)))


def make_default_plan(data, row_count=None):
    return make_fit_plan(FitSettings(), data, ModelColumns.from_schema(None), row_count or len(data))


def make_source(rows, labels=None):
    return MemorySource(make_matrix_rows(np.ascontiguousarray(rows, np.float32), labels))


def fit_arrays(rows, labels, **settings):
    return fit_model(make_source(rows, labels), FitSettings(**settings))


def score_result(result, rows, labels):
    return predict_test_rows(result.model, make_source(rows, labels), len(labels))[0].compute_metrics()


class PicklingSource(MemorySource):
    """Pickles functions and results, and merges partial sums, as a cluster does."""

    def sum_batches(self, function, zero, batch_rows=None):
        function, zero = pickle.loads(pickle.dumps((function, zero)))
        total = zero()
        for half in self.rows.iter_batches(len(self.rows) // 2):
            total += pickle.loads(pickle.dumps(MemorySource(half).sum_batches(function, zero, batch_rows)))
        return total

    def draw_sample_handle(self, memory, seed, **options):
        return PicklingSampleHandle(self.draw_sample(memory, seed, **options))


class PicklingSampleHandle(ValueHandle):
    def apply_function(self, function, *others):
        return pickle.loads(pickle.dumps(super().apply_function(pickle.loads(pickle.dumps(function)), *others)))
