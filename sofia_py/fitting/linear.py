"""The linear component: a penalised head on the columns themselves, with a table's categories one-hot."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.steps.base import Step
from sofia_py.fitting.budgets import TimeBudget
from sofia_py.fitting.component import Component, ComponentFeatures
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.folds import Fold
from sofia_py.fitting.kernel.ard import fit_rank_warp
from sofia_py.fitting.penalty_search import PenaltyTrial, search_penalty
from sofia_py.fitting.plan import LinearPlan
from sofia_py.rows.matrix import Matrix, compute_nonzero_fractions
from sofia_py.runtime.jit.array_types import Array

_DENSE_FRACTION = 0.25  # A column that is non-zero in this fraction of the rows is a measurement, not a rare event.


def fit_linear_component(data: TrainingData, plan: LinearPlan, folds: Sequence[Fold], budget: TimeBudget) -> Component:
    """Return the linear component, with its penalty tuned on `folds`."""
    steps: tuple[Step, ...] = (plan.input_step,) if plan.input_step else ()
    if plan.head.scale == "rank":
        steps += (fit_rank_warp(data.apply_steps(steps).matrix, data.may_store_rows),)
    features = ComponentFeatures((FeatureMap(None, steps=steps),))
    get_penalties = partial(_compute_column_penalties, plan.head.scale)
    make_trial = partial(PenaltyTrial.from_features, plan.head, penalties=get_penalties)
    return search_penalty("columns", data, plan.head, features, make_trial, folds, budget)


def fit_baseline_component(
    data: TrainingData, plan: LinearPlan, folds: Sequence[Fold], budget: TimeBudget
) -> Component:
    """Return the linear component as a last candidate. Its response to outliers is unbounded, so it must gain more."""
    return replace(fit_linear_component(data, plan, folds, budget), min_gain=0.02)


def _compute_column_penalties(scale: str, features: Matrix, variances: Array) -> Array:
    """Return each weight's penalty. Penalising by the variance standardises a column without making it dense.

    The automatic scale shrinks large columns, but enlarges small ones only in proportion to their density. A rare word
    would otherwise weigh as much as a frequent one.
    """
    powers: Array | float = 1 if scale == "standard" else 0
    if scale == "auto":
        powers = np.where(variances > 1, 1, np.minimum(compute_nonzero_fractions(features) / _DENSE_FRACTION, 1))
    return np.where(variances > 1e-60, variances, 1) ** powers
