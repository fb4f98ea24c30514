"""The pipeline of `sofia-fit`: tune components on a sample, stack them, and refit to every row."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sofia_py.evaluation.assessment import FitEvaluation, adapt_loss_to_linear_fit, evaluate_validation
from sofia_py.evaluation.split import TimeColumns
from sofia_py.evaluation.summary import ComponentSummary
from sofia_py.fitting.additive.component import fit_additive, fit_group_additive
from sofia_py.fitting.additive.monotonic import attach_monotonic, fit_monotonic
from sofia_py.fitting.anonymity import anonymise_model, anonymise_rare_features, validate_class_sizes
from sofia_py.fitting.backtests import validate_latest_time
from sofia_py.fitting.budgets import ComponentScheduler, TimeBudget, check_fit_memory
from sofia_py.fitting.component import Component, Predictor
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.folds import Fold, estimate_max_folds
from sofia_py.fitting.kernel.component import fit_kernel
from sofia_py.fitting.labels import LabelStatistics, SampleWeights, choose_task, scan_labels
from sofia_py.fitting.linear import fit_baseline_component, fit_linear_component
from sofia_py.fitting.neighbours import fit_neighbours
from sofia_py.fitting.plan import FitPlan, log_fixed_choices, make_fit_plan
from sofia_py.fitting.recent import fit_recent_component
from sofia_py.fitting.result import FitResult
from sofia_py.fitting.roles import attach_exposure, convert_to_rates, find_monotonic_columns, make_column_mask
from sofia_py.fitting.sample import (
    draw_tuning_sample,
    select_model_columns,
)
from sofia_py.fitting.settings import FitSettings
from sofia_py.fitting.stacking import Stack, build_stacked_model, fit_backtested_stack, fit_stack
from sofia_py.fitting.target_transform import choose_power, fit_final_link, make_pilot_fold, remove_backtest_bias
from sofia_py.fitting.text import add_text_scores
from sofia_py.fitting.trend import fit_trend
from sofia_py.io.formats.npy import make_matrix_rows
from sofia_py.io.sample import RowSample
from sofia_py.io.source import CachedSource, Source
from sofia_py.linear.head import fit_calibration
from sofia_py.linear.task import PredictionTask
from sofia_py.model.prediction import get_class_names
from sofia_py.rows.block import choose_positive_class
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.matrix import Matrix
from sofia_py.rows.strings import Documents
from sofia_py.runtime.jit.array_types import Array
from sofia_py.runtime.memory import release_memory_if_low


@dataclass(frozen=True)
class TuningResult:
    """The result of tuning, which a cluster worker may have to send back."""

    columns: ModelColumns
    weights: SampleWeights  # The predictors' penalties are relative to these.
    stack: Stack
    predictors: dict[str, Predictor]  # For the components in `stack`, by name.
    assessment: FitEvaluation
    documents: Documents | None  # A subsample of the text, from which the report takes words.


def fit_model(
    source: Source, settings: FitSettings, unlabeled: Source | None = None, validation: Source | None = None
) -> FitResult:
    """Return a model fitted to `source`, which must allow several passes. `validation` replaces the holdout split."""
    settings.validate(has_validation=bool(validation))
    start = time.monotonic()
    labels, task = scan_labels(source, settings)
    log_fixed_choices(settings)
    if settings.stored_rows is False:
        validate_class_sizes(task, labels, source.schema, source.name)

    extra_sources = {"unlabeled": unlabeled, "validation": validation}
    extras = {role: extra for role, extra in extra_sources.items() if extra}
    samples = [extra.draw_sample_handle(settings.memory // 3, settings.seed) for extra in extras.values()]
    tune = partial(tune_model, task, labels, settings.deduct_elapsed_time(time.monotonic() - start), list(extras))
    priorities = labels.get_sample_priorities(task, settings.memory)
    sample = source.draw_sample_handle(settings.memory, settings.seed, priorities=priorities)
    tuned = sample.apply_function(tune, *samples)
    del sample, samples
    release_memory_if_low()

    # If the sample was a subset of the input, refit the heads to all rows.
    if any(predictor.is_multipass for predictor in tuned.predictors.values()):
        source = _cache_source(source, tuned.columns, labels, settings.memory // 2)
    predictors = {
        name: predictor.refit_on_source(source, tuned.columns, tuned.weights)
        for name, predictor in tuned.predictors.items()
    }
    result = _build_result(replace(tuned, predictors=predictors), labels)
    return result.replace_model(anonymise_model(result.model, settings.stored_rows))


def tune_model(
    task: PredictionTask,
    labels: LabelStatistics,
    settings: FitSettings,
    roles: Sequence[str],
    sample: RowSample,
    *extra_samples: RowSample,
) -> TuningResult:
    """Return the tuned stack for `sample`. `roles` labels each extra sample as "unlabeled" or "validation"."""
    time_budget = TimeBudget(time.monotonic(), settings.time_budget)
    weights = labels.make_sample_weights(task, settings)

    sample = anonymise_rare_features(sample, settings.stored_rows)
    input_bytes = int(sample.rows.estimate_row_bytes().sum()) * sample.row_count / max(len(sample.rows), 1)
    max_folds = settings.folds or estimate_max_folds(sample.rows)
    check_fit_memory(settings, sample.columns, task.output_count, sample.row_count, max_folds, input_bytes)

    # Convert free text to columns: the out-of-fold scores of a linear model.
    sample = add_text_scores(sample, weights, settings)
    columns = sample.columns

    # Plan the components, and draw the tuning rows and their validation folds.
    rows = select_model_columns(sample)
    row_count = len(rows) if sample.is_complete else labels.row_count
    if settings.exposure is not None:
        task = attach_exposure(task, settings.exposure, columns, rows)
        weights = replace(weights, task=task)
    directions = find_monotonic_columns(settings, columns, task)
    mask = make_column_mask(task, directions)
    plan = make_fit_plan(settings, TrainingData.from_rows(task, columns, rows).mask_columns(mask), columns, row_count)
    rows, split, folds, data, weights = draw_tuning_sample(
        sample, rows, weights, plan.tuning_row_count, settings, **dict(zip(roles, extra_samples))
    )
    if split.time_columns:
        validate_latest_time(rows, columns, split.time_columns, labels.feature_ranges)
    if task.objective:
        task.objective.validate_labels(rows.labels.min(), "the validation rows")
    data, folds = convert_to_rates(data, folds)
    data = data.mask_columns(mask)

    # Fit a non-negative target under the power transform that is best for a pilot model.
    min_label = min(labels.min_label, rows.labels.min())
    pilot = None if task.classes or task.loss.has_log_link else plan.pilot
    if pilot:
        pilot_data, pilot_fold = replace(data, matrix=rows.features, times=None), make_pilot_fold(data, folds[0])
        task = choose_power(pilot_data, pilot, pilot_fold, time_budget.get_deadline(0.05), min_label)
    else:
        order = np.random.default_rng(settings.seed).permutation(split.training_row_count)
        task = adapt_loss_to_linear_fit(task, rows, order, columns.level_counts)
    data = replace(data, task=task)

    # Fit the components without each fold, stack their held-out scores, and refit those that the stack keeps.
    scheduler, monotonic = ComponentScheduler(folds, time_budget, plan.is_stack), None
    if directions and plan.additive:
        class_counts = np.bincount(task.to_class_indices(rows.labels), minlength=2)
        # A score is the log-odds of the second class, whereas the constraint is on the positive one.
        if not choose_positive_class(get_class_names(columns, task.classes), class_counts, settings.positive):
            directions = {column: -direction for column, direction in directions.items()}
        monotonic = fit_monotonic(data, rows.features, directions, plan.additive, folds)
        scheduler.folds = monotonic.folds
        # Rows outside the sample would lack the monotonic scores.
        plan = replace(plan, additive=replace(plan.additive, is_streamed=False))
    if split.time_columns and split.excluded_rows and plan.is_stack:
        components = fit_forecast_components(plan, data, scheduler, split.time_columns)
        stack_components = fit_backtested_stack
    else:
        components, stack_components = fit_components(plan, data, scheduler), fit_stack
    folds = components[0].folds
    if monotonic:
        components = attach_monotonic(components, monotonic)
    held_out = Fold.concatenate(folds)
    stack = stack_components(task, components, held_out)
    scores = stack.combine_scores(components)
    predictors = {component.name: component.refit() for component in components if component.name in stack.weights}
    for name in predictors.keys() - {"monotonic"} if mask else ():
        predictors[name] = replace(predictors[name], features=predictors[name].features.prepend_steps(mask))
    if task.exposure:
        scores = scores + task.exposure.compute_offsets(rows.features)[held_out.rows]
    del components
    release_memory_if_low()

    # Fit the mapping from scores to probabilities or values, and evaluate it on the held-out rows.
    head = task.build_head(np.empty((0, task.output_count)), np.zeros(task.output_count))
    if task.classes:
        head = replace(
            head, calibration=fit_calibration(scores, task.to_class_indices(held_out.labels), held_out.weights)
        )
    elif pilot and min_label >= 0:
        unbiased_scores = remove_backtest_bias(task, folds, scores[:, 0])
        head = replace(head, link=fit_final_link(task, data.labels, held_out, unbiased_scores))
    split, is_linear = replace(split, folds=[fold.rows for fold in folds]), list(predictors) == ["columns"]
    evaluation = evaluate_validation(
        weights.task,
        columns,
        rows,
        split,
        head,
        scores,
        settings.positive,
        settings.aim,
        is_linear,
        bool(settings.class_weight),
    )
    documents = sample.rows.documents and sample.rows.documents.subsample_rows()
    return TuningResult(columns, weights, stack, predictors, evaluation, documents)


def fit_components(plan: FitPlan, data: TrainingData, scheduler: ComponentScheduler) -> list[Component]:
    """Return the components of `plan` that were fitted within the time budget."""
    if data.group_ids is not None:
        plan = plan.to_grouped_plan(data.has_group_labels)
    # Metric learning is serial, so the bags of the additive model run concurrently with it.
    additive = None
    if plan.additive and not data.has_group_labels:
        additive = scheduler.submit_component(fit_additive, data, plan.additive, in_parallel=plan.is_concurrent)
    if plan.linear:
        scheduler.run_component(fit_linear_component, data, plan.linear)
    if plan.kernel:
        kernel = scheduler.run_component(fit_kernel, data, plan.kernel)
        if kernel and plan.has_neighbours:
            scheduler.run_component(fit_neighbours, data, kernel, plan.kernel.seed)
    if additive:
        scheduler.run_component(additive)
    if plan.additive and data.group_ids is not None:
        scheduler.run_component(fit_group_additive, data, plan.additive)
    if plan.baseline:
        scheduler.run_component(fit_baseline_component, data, plan.baseline)
    return scheduler.components


def fit_forecast_components(
    plan: FitPlan, data: TrainingData, scheduler: ComponentScheduler, time_columns: TimeColumns
) -> list[Component]:
    """Return the standard components, followed by a trend and by components without the time columns."""
    plan = plan.to_forecast_plan()
    fit_components(plan, data, scheduler)
    has_trend = time_columns.time_column is not None and not data.task.classes
    # A trend is a least-squares fit, and would not be the only base of the other components.
    has_trend &= data.task.loss.is_quadratic and scheduler.folds[0].base_scores is None
    trend = scheduler.run_component(fit_trend, data, time_columns) if has_trend else None
    if plan.kernel:
        scheduler.run_component(fit_recent_component, fit_kernel, data, plan.kernel, time_columns, trend)
    if plan.additive:
        additive_plan = replace(plan.additive, is_streamed=False)
        scheduler.run_component(fit_recent_component, fit_additive, data, additive_plan, time_columns, trend)
    return scheduler.components


def _cache_source(source: Source, columns: ModelColumns, labels: LabelStatistics, max_bytes: int) -> Source:
    """Return `source` cached if it fits `max_bytes`, so that rows are parsed and their text is scored only once."""
    if columns.text_scores is None or source.is_distributed:
        return source.cache_blocks() if labels.byte_count < max_bytes else source
    if labels.row_count * (4 * len(columns) + 64) < max_bytes:
        return CachedSource(list(source.map_batches(columns.append_text_scores)))
    return source


def _build_result(tuned: TuningResult, labels: LabelStatistics) -> FitResult:
    text_scores = tuned.columns.text_scores and tuned.columns.text_scores.average_folds()
    columns = replace(tuned.columns, text_scores=text_scores)
    model = build_stacked_model(columns, tuned.stack, tuned.predictors, tuned.assessment.validation_predictions.head)
    model = replace(model, exposure=tuned.weights.task.exposure)
    components = [
        ComponentSummary(name, tuned.stack.weights[name], predictor.description)
        for name, predictor in tuned.predictors.items()
    ]
    return replace(FitResult.from_assessment(model, components, tuned.assessment, labels), documents=tuned.documents)


def fit_linear_head(matrix: Matrix, labels: Array, **options: Any) -> FitResult:
    """Return a linear model fitted to a float32 matrix, which is not copied. `options` are `FitSettings` fields.

    For example, `loss="squared-hinge"` fits an L2-SVM.
    """
    settings = FitSettings(encoder="none", **options)
    settings.validate()
    rows = make_matrix_rows(matrix, labels)
    first_id = int(isinstance(matrix, np.ndarray))  # A dense column j is feature j + 1.
    columns = ModelColumns(np.arange(first_id, first_id + matrix.shape[1], dtype=np.uint32))
    statistics = LabelStatistics.from_rows(rows)
    task = choose_task(statistics, settings, "the matrix")
    return _build_result(tune_model(task, statistics, settings, (), RowSample(rows, len(rows), columns)), statistics)
