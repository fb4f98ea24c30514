"""Tune a feature map for Vowpal Wabbit, and build VW's flags. The head emulates VW, so test scores predict VW's."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sofia_py.dictionary.defaults import MAX_KEPT_COLUMNS, fit_column_steps
from sofia_py.evaluation.assessment import FitEvaluation, evaluate_validation
from sofia_py.evaluation.summary import ComponentSummary, HeadDescription
from sofia_py.features.encoders import ENCODERS
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.preprocessing import get_one_hot_width
from sofia_py.features.steps.base import Step
from sofia_py.features.steps.tabular import GatherColumns, OneHot
from sofia_py.fitting.anonymity import anonymise_model, anonymise_rare_features, smooth_rare_values
from sofia_py.fitting.budgets import check_fit_memory
from sofia_py.fitting.component import get_centres
from sofia_py.fitting.data import ColumnGroups, TrainingData
from sofia_py.fitting.folds import split_rows
from sofia_py.fitting.for_vw.learner import OnlineLearner, train_learners
from sofia_py.fitting.for_vw.search import FEATURE_THRESHOLD, VwFold, VwHillClimber
from sofia_py.fitting.kernel.component import learn_kernel_features
from sofia_py.fitting.labels import SampleWeights, scan_labels
from sofia_py.fitting.plan import KERNEL_SPECS, KernelPlan, MetricBudget, make_fit_plan
from sofia_py.fitting.result import FitResult
from sofia_py.fitting.sample import select_model_columns
from sofia_py.fitting.settings import FitSettings
from sofia_py.fitting.text import add_text_scores
from sofia_py.io.formats.vw_writer import DEFAULT_BITS, MAX_INFERRED_CLASSES, count_hash_bits
from sofia_py.io.sample import RowSample
from sofia_py.io.source import Source
from sofia_py.linear.examples import map_in_batches
from sofia_py.linear.head import fit_calibration
from sofia_py.linear.task import PredictionTask
from sofia_py.model.model import StoredModel
from sofia_py.rows.columns import ModelColumns, Tile
from sofia_py.rows.matrix import as_sparse, compute_nonzero_fractions, select_dense_columns
from sofia_py.runtime.errors import SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Doubles
from sofia_py.runtime.progress import log

_OUTPUT_RESOLUTION = 1e-6  # VW prints predictions with six decimals.
_MAX_LABEL_STD = 1e15  # VW sums squared errors in float32, which overflows for much larger labels.
_MAX_ROUNDING_FRACTION = 0.2  # A rounding step above this fraction of the RMSE noticeably increases it.
_FEATURE_BYTES = 32  # The memory per mapped value, which is held twice while rows are concatenated.
_ROW_BYTES = 1 << 14  # The memory per tuning row, with 300 features.
_MAX_SEARCH_ROWS = 12_000  # Candidates are trained on at most this many rows.
_MIN_ROWS_WITHOUT_REFIT, _SEARCH_METRIC_BUDGET = 10_000, MetricBudget(max_steps=100, batch_size=256)
_MIN_ROWS_PER_LEVEL = 200
_SCALING_ROWS = 2048  # Enough to estimate each column's quantiles.
_MIN_SINGLE_FOLD_ROWS = 2800
_TARGET_SCORE_COUNT = 1200  # Enough held-out scores to compare candidates. Small inputs need several folds.
_FOLD_COUNT = 5


def fit_for_vw(source: Source, settings: FitSettings, unlabeled: Source | None = None) -> FitResult:
    """Return sparse feature maps tuned for VW, with the flags to train VW on them."""
    settings.validate()
    labels, task = scan_labels(source, settings)
    extra_samples = [] if unlabeled is None else [unlabeled.draw_sample_handle(settings.memory // 6, settings.seed)]
    sample_weights = labels.make_sample_weights(task, settings)
    # VW accepts a weight for class -1 only on some processors, so weights are relative to the first class.
    sample_weights = sample_weights.scale_by(1 / (sample_weights.class_factors[0] or 1))
    tune = partial(_tune_feature_map, sample_weights, settings, get_vw_label_style(task, source.name))
    sample = source.draw_sample_handle(settings.memory // 3, settings.seed)
    model, description, vw_settings, evaluation = sample.apply_function(tune, *extra_samples)
    del sample
    result = FitResult.from_assessment(
        model, [ComponentSummary("centres", 1.0, description)], evaluation, labels, vw_settings
    )
    return result.replace_model(anonymise_model(result.model, settings.stored_rows))


def _tune_feature_map(
    sample_weights: SampleWeights,
    settings: FitSettings,
    label_style: dict[str, Any],
    sample: RowSample,
    unlabeled: RowSample | None = None,
) -> tuple[StoredModel, HeadDescription, dict[str, Any], FitEvaluation]:
    """Return the model, its description, the settings for VW's commands and the evaluation. May run on a worker."""
    start, budget = time.monotonic(), math.inf if settings.time_budget is None else settings.time_budget
    task, rng = sample_weights.task, np.random.default_rng(settings.seed)
    sample = anonymise_rare_features(sample, settings.stored_rows)
    check_fit_memory(settings, sample.columns, task.output_count, sample.row_count)
    # The model keeps the text's folds, so that mapping the training rows for VW gives out-of-fold scores.
    sample = add_text_scores(sample, sample_weights, settings)
    if not len(sample.columns):
        raise SofiaError(f"{mark_setting('for_vw')} requires at least 1 feature column, got 0")
    rows = select_model_columns(sample)
    weights = sample_weights(rows)
    data = TrainingData.from_rows(task, sample.columns, replace(rows, weights=weights))
    data = replace(data, may_store_rows=bool(settings.stored_rows))
    is_ordered = _has_label_autocorrelation(data)
    plan, tuning_row_count = _plan_kernels(settings, data, sample)
    tuning_row_count = min(tuning_row_count, max(settings.memory // _ROW_BYTES // (settings.folds or 1), 100))
    indices = rng.permutation(len(data))[:tuning_row_count]
    ordered_data, data, rows = data, data[indices], rows[indices]
    if len(data) < sample.row_count:
        log.info("tuning on %d of the %d rows", len(data), sample.row_count)
    if unlabeled is not None:
        indices = rng.permutation(len(unlabeled.rows))[:tuning_row_count]
        data = replace(data, unlabeled=sample.columns.build_tile(unlabeled.rows[indices]).matrix)

    # Choose the map and VW's settings on held-out rows.
    is_small = rows.times is None and len(rows) < _MIN_SINGLE_FOLD_ROWS
    split = split_rows(rows, settings.folds or (_FOLD_COUNT if is_small else None), rng)
    fold_count = settings.folds or math.ceil(_TARGET_SCORE_COUNT / len(split.folds[0]) / task.output_count)
    validation_folds = split.folds[:fold_count]
    # On many rows, one random fold hardly changes the features. Otherwise a fold's features only serve the search.
    is_refitted = len(validation_folds) > 1 or rows.times is not None or len(rows) < _MIN_ROWS_WITHOUT_REFIT
    fold_plan = replace(plan, metric_budget=_SEARCH_METRIC_BUDGET) if is_refitted else plan
    column_map, folds = _fit_column_map(sample.columns, data), []
    for index, fold_rows in enumerate(validation_folds):
        training = replace(data, held_out_rows=split.get_withheld_rows(index)).select_training_rows()
        deadline = start + 0.3 * budget * (index + 1) / len(validation_folds)
        features = learn_kernel_features(fold_plan, training, deadline)
        training = training[np.arange(min(len(training), _MAX_SEARCH_ROWS))]
        folds.append(VwFold.from_rows(features, column_map, training, data[fold_rows]))
    is_logistic = bool(task.classes) and settings.loss != "squared"
    overrides = {"gamma_multiplier": settings.gamma, "centre_fraction": settings.k}
    fixed_fields = {name: 1 for name, value in overrides.items() if value}
    search = VwHillClimber(folds, is_logistic, start + 0.7 * budget)
    candidate, (_, passes, scores) = search.find_best_candidate(plan.encoder is None, **fixed_fields)
    features = folds[0].training_encoder.features
    del search, folds

    # Build the best maps, and train the emulator as VW will be trained.
    if is_refitted:
        features = learn_kernel_features(plan, data, start + 0.9 * budget)
    max_rows = settings.memory // (_FEATURE_BYTES * candidate.nonzeros)
    final_data = _select_vw_rows(ordered_data, is_ordered, max_rows, rng)
    if len(final_data) < sample.row_count:
        log.info(
            f"{mark_setting('memory')} limits the emulated VW model to %d of %d rows", len(final_data), sample.row_count
        )
    kernel_maps = candidate.build_kernel_maps(features)
    column_maps = [column_map] if column_map and candidate.has_columns else []
    model = StoredModel(sample.columns, (*kernel_maps, *column_maps))
    mapped_rows = as_sparse(map_in_batches(final_data.matrix, lambda batch: model.transform_sparse(Tile(batch))))
    learner = OnlineLearner(mapped_rows, final_data, is_logistic, candidate.learning_rate)
    train_learners([learner], passes)
    head, true_labels = learner.to_head(), data.labels[np.concatenate(validation_folds)]
    if not task.classes:
        errors = true_labels - head.scores_to_values(scores)
        check_vw_precision(ordered_data.labels, float(np.sqrt(np.mean(np.square(errors)))))
    elif not is_logistic:  # VW gives no probabilities with squared loss, so calibrate the scores here.
        head = replace(head, calibration=fit_calibration(scores, task.to_class_indices(true_labels)))
    # VW receives unscaled sample weights, whereas the emulator's had a mean of 1.
    learning_rate = learner.learning_rate / math.sqrt(weights.mean())
    maps = [
        {"encoder": ENCODERS.get_name(item.encoder), **vars(item.encoder)}
        | {"top_k": candidate.nonzeros // len(features.maps), "unit_length": candidate.is_local}
        for item in kernel_maps
    ]
    loss = "logistic" if is_logistic else "squared"
    description = HeadDescription(plan.head.scale, len(get_centres(kernel_maps[0])), maps, loss, penalty=0.0)
    vw_settings = {
        "libsvm2vw": label_style,
        "shuffle": is_ordered,
        "flags": build_vw_flags(sample_weights, len(head.weights), is_logistic, learning_rate, passes),
    }
    split = replace(split, folds=validation_folds)
    evaluation = evaluate_validation(
        task,
        sample.columns,
        rows,
        split,
        head,
        scores,
        settings.positive,
        settings.aim,
        is_balanced=bool(settings.class_weight),
    )
    return replace(model, head=head), description, vw_settings, evaluation


def _plan_kernels(settings: FitSettings, data: TrainingData, sample: RowSample) -> tuple[KernelPlan, int]:
    """Return the plan of the kernels, and the number of tuning rows. An explicit encoder or gamma gives one kernel."""
    single_kernel_settings = replace(settings, encoder=settings.encoder or "rbf")
    plan = make_fit_plan(single_kernel_settings, data, sample.columns, sample.row_count)
    kernel = plan.kernel
    assert kernel is not None
    if kernel.kernel_specs and not (settings.encoder or settings.gamma):
        kernel = replace(kernel, encoder=None, kernel_specs=KERNEL_SPECS)
        groups = ColumnGroups.from_data(data)
        # VW is trained on encodings that include each row's own label, which only a frequent level can tolerate.
        has_frequent_levels = groups.levels is None or groups.levels.max() * _MIN_ROWS_PER_LEVEL <= len(data)
        if groups.is_complete and has_frequent_levels:
            kernel = replace(kernel, groups=groups, max_columns=groups.width)
    return kernel, plan.tuning_row_count


def _fit_column_map(columns: ModelColumns, data: TrainingData) -> FeatureMap | None:
    """Return the map to the scaled, one-hot encoded columns, or None if they are too many to append."""
    if get_one_hot_width(columns) > MAX_KEPT_COLUMNS:
        return None
    steps: list[Step] = [one_hot] if (one_hot := OneHot.from_columns(columns)) else []
    matrix = data.apply_steps(steps).matrix
    # A rare column's weight would reveal the labels of its rows, and a knot the value of one row.
    frequent = np.flatnonzero(np.rint(compute_nonzero_fractions(matrix) * len(matrix)) >= data.min_bin_samples)
    rows = select_dense_columns(matrix[:_SCALING_ROWS], frequent)
    for column in () if data.may_store_rows else np.flatnonzero(~np.isin(rows, (0, 1)).all(axis=0)):
        rows[:, column] = smooth_rare_values(np.sort(rows[:, column]))
    if not (scaling := fit_column_steps(rows, None, compresses_tails=True)):
        return None
    selection = GatherColumns.from_indices(frequent, matrix.shape[1])
    return FeatureMap(None, steps=(*steps, selection, *scaling), threshold=FEATURE_THRESHOLD)


def _select_vw_rows(data: TrainingData, is_shuffled: bool, max_rows: int, rng: np.random.Generator) -> TrainingData:
    """Return a subsample in the order in which VW will read it, since online learning depends on the order."""
    indices = rng.permutation(len(data))[: max(max_rows, 100)]
    return data[indices if is_shuffled else np.sort(indices)]


def _has_label_autocorrelation(data: TrainingData) -> bool:
    """Return whether consecutive labels are significantly correlated, which biases online learning to the last rows."""
    targets = data.task.compute_targets(data.labels)
    targets -= targets.mean(axis=0)
    return bool((targets[1:] * targets[:-1]).sum() > (0.1 + 4 / len(data) ** 0.5) * np.square(targets).sum())


def _count_oaa_classes(task: PredictionTask) -> int:
    """Return the K of VW's `--oaa K`, including unused class numbers; or 0 for a binary or regression task."""
    if not task.classes or task.labels.tolist() in ([0, 1], [-1, 1]):
        return 0
    return int(task.labels[-1] - task.labels[0]) + 1


def get_vw_label_style(task: PredictionTask, source_name: str) -> dict[str, Any]:
    """Return the label options of `libsvm2vw` that number the classes as VW requires."""
    if not task.classes:
        return {}
    if (task.labels % 1).any() or _count_oaa_classes(task) > MAX_INFERRED_CLASSES or abs(task.labels[0]) >= 2**31:
        raise SofiaError(
            f"{source_name}: VW requires small integer class labels, got {task.labels[0]:g} to {task.labels[-1]:g}; "
            "relabel them as 0 and 1, or as 1, 2, 3 and so on"
        )
    if not _count_oaa_classes(task):
        return {"labels": "binary"}
    return {"labels": "multiclass", "first_label": int(task.labels[0])}


def check_vw_precision(labels: Doubles, rmse: float) -> None:
    """Raise SofiaError if VW's float32 labels or printed predictions are too imprecise for a model with this `rmse`."""
    label_std = float(labels.std())
    if not label_std:
        return
    max_step = _MAX_ROUNDING_FRACTION * max(rmse, 1e-3 * label_std)
    median, step = float(np.median(labels)), float(np.spacing(np.float32(np.abs(labels).max())))
    if step > max_step and abs(median) > label_std:
        problem = f"stores labels as float32, with a resolution of {step:.3g} at this magnitude"
        hint = f"subtract {round(median, -math.floor(math.log10(label_std))):.15g} from the labels"
    elif max_step < _OUTPUT_RESOLUTION or label_std > _MAX_LABEL_STD:
        problem = (
            "prints only six decimals" if label_std < 1 else "overflows float32 when it squares errors of this size"
        )
        hint = f"multiply the labels by 1e{-round(math.log10(label_std))}"
    else:
        return
    raise SofiaError(f"VW {problem}, so it cannot reach the RMSE of {rmse:.3g}; {hint} and fit again")


def build_vw_flags(
    weights: SampleWeights, width: int, is_logistic: bool, learning_rate: float, passes: int
) -> list[str]:
    """Return VW's training flags. `weights` must give the first class a factor of 1, since VW gets none for it."""
    task = weights.task
    flags = f"--adaptive --invariant -l {learning_rate * task.scale:.3g}"  # These disable --normalized.
    if passes > 1:
        flags += f" --passes {passes} -c -k --holdout_off"
    if not task.classes:
        flags += f" --constant={task.centre:.9g}"
    if task.loss.has_log_link:
        flags += " --loss_function poisson --link poisson"
    elif task.objective:
        flags += f" --loss_function quantile --quantile_tau {task.objective.parameter:g}"
    if is_logistic:
        flags += " --loss_function logistic"
    if class_count := _count_oaa_classes(task):
        flags += f" --oaa {class_count}"
    numbers = task.labels - task.labels[0] + 1 if class_count else [-1, 1]
    for number, factor in zip(numbers[1:], weights.class_factors[1:]):
        flags += f" --classweight {number:.0f}:{factor:.4g}"
    if (bits := count_hash_bits(width, class_count)) > DEFAULT_BITS:
        flags += f" -b {bits}"
    return flags.split()
