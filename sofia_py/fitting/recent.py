"""Recency-weighted refits of the standard components, for forecasts.

They exclude the time columns, so they cannot carry the last period's shock forward. For a regression, their target is
the residual of the trend.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from sofia_py.evaluation.split import TimeColumns
from sofia_py.features.steps.tabular import GatherColumns
from sofia_py.fitting.backtests import compute_midranks
from sofia_py.fitting.budgets import TimeBudget
from sofia_py.fitting.component import Component
from sofia_py.fitting.data import ColumnGroups, TrainingData
from sofia_py.fitting.folds import Fold
from sofia_py.fitting.plan import AdditivePlan, KernelPlan
from sofia_py.linear.task import PredictionTask

_HALF_LIFE = 0.35  # A row's weight halves for each such fraction of the rows that is later.


def fit_recent_component[ComponentPlan: (KernelPlan, AdditivePlan)](
    fit: Callable[[TrainingData, ComponentPlan, Sequence[Fold], TimeBudget], Component],
    data: TrainingData,
    plan: ComponentPlan,
    time_columns: TimeColumns,
    trend: Component | None,
    folds: Sequence[Fold],
    time_budget: TimeBudget,
) -> Component:
    """Return the component that `fit` gives with recency weights, detrended labels and no time columns."""
    assert data.times is not None
    weights = data.weights * 0.5 ** ((1 - compute_midranks(data.times)) / _HALF_LIFE)
    # Rows outside the sample would lack these weights and targets, so only the sample is fitted.
    data = replace(data, weights=weights * np.count_nonzero(weights) / weights.sum(), input_weight=None)
    detrended_folds = folds
    if trend is not None:
        targets = data.task.transform_labels(data.labels)
        # Each backtest has its own trend, which has not seen the rows that it forecasts.
        fold_residuals = [targets - model.compute_scores(data.matrix)[:, 0] for model in trend.fold_predictors]
        residuals = targets - trend.refit().compute_scores(data.matrix)[:, 0]
        detrended_folds = [
            replace(fold, labels=labels[fold.rows], all_labels=labels) for fold, labels in zip(folds, fold_residuals)
        ]
        task = PredictionTask((), float(residuals.mean()), float(residuals.std()) or 1.0)
        data = replace(data, task=task, labels=residuals)
    plan = replace(plan, groups=_drop_drifting_columns(plan.groups, data, time_columns))
    component = fit(data, plan, detrended_folds, time_budget)
    name, completed_folds = f"recent {component.name}", folds[: len(component.folds)]
    return replace(component, name=name, folds=completed_folds, base_component=trend.name if trend else None)


def _drop_drifting_columns(groups: ColumnGroups, data: TrainingData, time_columns: TimeColumns) -> ColumnGroups:
    """Return `groups` without the columns that drift with time, unless there are no others."""
    group_indices = groups.get_group_indices(data.matrix.shape[1])
    retained = np.setdiff1d(np.arange(groups.width), group_indices[time_columns.drifting_columns])
    if len(retained) in (0, groups.width):
        return groups
    levels = None if groups.levels is None else groups.levels[retained]
    return ColumnGroups(len(retained), levels, (*groups.steps, GatherColumns.from_indices(retained, groups.width)))
