"""Evaluation of a model against a constant and a linear baseline, on validation rows and on test rows.

`evaluate_validation` runs where the tuning sample is, which may be a cluster, so its result is kept small.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from sofia_py.evaluation.diagnostics import detect_better_baseline, detect_drift, detect_label_leakage
from sofia_py.evaluation.intervals import fit_intervals
from sofia_py.evaluation.limits import (
    BASELINE_BATCH_BYTES,
    BASELINE_ROWS,
    BASELINE_ROWS_PER_LEVEL,
    MAX_BASELINE_SCORES,
    SMALL_CLASS_ROWS,
)
from sofia_py.evaluation.metrics import MetricEstimate, ThresholdCurve
from sofia_py.evaluation.model_scores import ModelPredictions, draw_sample_indices, predict_test_rows
from sofia_py.evaluation.scores import Outcomes, extract_ground_truth, format_rounded
from sofia_py.evaluation.split import TimeColumns, Timeline, ValidationSplit
from sofia_py.evaluation.summary import BaselineComparison, ValidationSummary
from sofia_py.evaluation.threshold_objective import parse_threshold_objective
from sofia_py.io.source import Source
from sofia_py.linear.examples import InMemoryExamples
from sofia_py.linear.head import LinearHead, fit_calibration
from sofia_py.linear.iterative import LbfgsSolver
from sofia_py.linear.losses import compute_weighted_quantile
from sofia_py.linear.objective import Exposure
from sofia_py.linear.task import PredictionTask
from sofia_py.model.intervals import ConformalIntervals
from sofia_py.model.model import DecisionRule, StoredModel
from sofia_py.model.prediction import get_class_names
from sofia_py.rows.block import Rows, choose_positive_class
from sofia_py.rows.columns import ModelColumns, Tile
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, as_sparse, stack_columns
from sofia_py.runtime.errors import SofiaError, mark_setting, quote_token
from sofia_py.runtime.jit.array_types import DoubleMatrix, Doubles, Ints
from sofia_py.runtime.memory import choose_copy_row_count
from sofia_py.runtime.progress import log


def choose_threshold(outcomes: Outcomes, aim: str, is_required: bool = True) -> float:
    """Return the probability threshold that maximises F1, recall at a minimum precision, or the reverse.

    An unreachable precision raises `SofiaError` if `is_required`, and is otherwise replaced by the maximum.
    """
    assert outcomes.true_classes is not None
    assert outcomes.probabilities is not None
    curve = ThresholdCurve(outcomes.true_classes, outcomes.probabilities, outcomes.weights)
    precisions, recalls = curve.compute_precisions(), curve.compute_recalls()
    if np.isnan(recalls).any():
        raise SofiaError(f"{mark_setting('aim')} requires validation rows of the positive class, got none")
    metric, minimum = parse_threshold_objective(aim)
    if metric == "f1":
        objective = precisions * recalls / np.maximum(precisions + recalls, 1e-300)
    elif metric == "recall":
        objective = np.where(recalls >= minimum - 1e-12, precisions, -1)
    else:
        # The few highest scores may reach any precision by chance, which new rows would not repeat.
        min_recall = min(SMALL_CLASS_ROWS / np.count_nonzero(outcomes.true_classes), 0.5)
        precisions = np.where(recalls >= min_recall - 1e-12, precisions, -1)
        if is_required and precisions.max() < minimum - 1e-12:
            raise SofiaError(
                f"{mark_setting('aim')} {aim} is unreachable: the maximum precision on the held-out rows is "
                f"{format_rounded(precisions.max())}; specify a lower value, or f1"
            )
        objective = np.where(precisions >= min(minimum, precisions.max()) - 1e-12, recalls, -1)
    best_index = int(objective.argmax())
    return float(np.append(curve.thresholds, 0)[best_index : best_index + 2].mean())  # Midway to the next score.


def get_sample_weights(rows: Rows) -> Doubles:
    """Return the row weights, shape (n,), or ones if they are absent or all zero."""
    return np.ones(len(rows)) if rows.weights is None or not rows.weights.any() else rows.weights


def compute_constant_scores(task: PredictionTask, rows: Rows) -> Doubles:
    """Return the best constant's score per output: under the task's loss, or log class frequencies or log-odds."""
    weights = get_sample_weights(rows)
    if task.objective:
        rates, factors = task.compute_rates(rows.features, rows.labels)
        if task.objective.is_quantile:
            return np.array([compute_weighted_quantile(rates, task.objective.parameter, weights)])
        return np.array([math.log(np.average(rates, weights=weights * factors) or math.exp(task.centre))])
    if not task.classes:
        return np.array([rows.labels @ weights / weights.sum()])
    class_weights = np.bincount(task.to_class_indices(rows.labels), weights, len(task.classes))
    log_weights = np.log(np.maximum(class_weights, weights.mean() / 2))
    return log_weights if len(log_weights) > 2 else np.diff(log_weights)


def _choose_batch_rows(matrix: Matrix) -> int:
    return choose_copy_row_count(matrix.nbytes / max(len(matrix), 1), BASELINE_BATCH_BYTES)


@dataclass(frozen=True)
class LinearBaseline:
    """Ridge or logistic regression on standardised numeric and one-hot columns. Sparse rows are only scaled."""

    level_counts: Ints
    means: Doubles
    scales: Doubles
    head: LinearHead | None = None

    @staticmethod
    def fit(task: PredictionTask, rows: Rows, order: Ints, level_counts: Ints) -> LinearBaseline:
        """Return a baseline fitted to the first rows of `order`, which holds row indices in random order."""
        row_count = max(BASELINE_ROWS, BASELINE_ROWS_PER_LEVEL * int(level_counts.max(initial=0)))
        row_count = min(row_count, MAX_BASELINE_SCORES // task.output_count, _choose_batch_rows(rows.features))
        rows = rows[order[:row_count]]
        matrix, task = rows.features, adapt_loss_to_linear_fit(task, rows, np.arange(len(rows)), level_counts)
        if isinstance(matrix, SparseMatrix):
            means, deviations = np.zeros(matrix.width), np.zeros(matrix.width, np.float32)
            np.maximum.at(deviations, matrix.indices, np.abs(matrix.values))
        else:
            is_finite = np.isfinite(matrix)
            finite_counts = np.maximum(is_finite.sum(axis=0), 1)
            means = matrix.sum(axis=0, dtype=np.float64, where=is_finite) / finite_counts
            deviations = np.sqrt(((matrix - means) ** 2).sum(axis=0, where=is_finite) / finite_counts)
        baseline = LinearBaseline(level_counts, means, 1 / np.where(deviations > 1e-30, deviations, np.inf))
        features, weights = baseline._transform_features(matrix), get_sample_weights(rows)
        labels, factors = task.compute_rates(matrix, rows.labels)
        loss = "logistic" if task.classes else task.loss.name
        solver = LbfgsSolver(task, np.ones(features.shape[1]), loss, features)
        # A weight counts as a number of repetitions of its row.
        solver.set_examples(InMemoryExamples(features, labels, factors * weights / min(weights.mean(), 1)))
        solver.start_trial(math.inf)
        penalty = 1 if task.classes else 2  # Equivalent to scikit-learn's defaults.
        return replace(baseline, head=solver.solve_heads(penalty, [])[0])

    def compute_scores(self, matrix: Matrix) -> DoubleMatrix:
        """Return the raw scores of `matrix`, shape (n, outputs)."""
        assert self.head is not None
        tiles = Tile(matrix).split_rows(_choose_batch_rows(matrix))
        return np.vstack([self.head.compute_scores(self._transform_features(tile.matrix)) for tile in tiles])

    def _transform_features(self, matrix: Matrix) -> Matrix:
        if isinstance(matrix, SparseMatrix) and not self.means.any():
            return replace(matrix, values=matrix.values * self.scales[matrix.indices].astype(np.float32))
        dense, is_numeric = as_dense(matrix), self.level_counts == 0
        numeric = dense - self.means
        numeric *= self.scales  # In place, because wide rows use much memory.
        numeric = numeric.clip(-1e15, 1e15, out=numeric).astype(np.float32)
        numeric = np.ascontiguousarray(np.nan_to_num(numeric, copy=False).compress(is_numeric, axis=1))
        if is_numeric.all():
            return numeric
        widths = self.level_counts[~is_numeric] + 1  # Index 0 is for missing values and unseen levels.
        indices = np.nan_to_num(dense[:, ~is_numeric], nan=-1).astype(np.int64) + widths.cumsum() - widths + 1
        indptr, ones = np.arange(len(dense) + 1) * len(widths), np.ones(indices.size, np.float32)
        one_hot = SparseMatrix(indptr, indices.ravel().astype(np.uint32), ones, int(widths.sum()))
        return stack_columns([as_sparse(numeric), one_hot])


def adapt_loss_to_linear_fit(task: PredictionTask, rows: Rows, order: Ints, level_counts: Ints) -> PredictionTask:
    """Return the task with its loss adapted to the residuals of a least-squares fit to the rows of `order`."""
    if not task.loss.needs_residuals:
        return task
    pilot = LinearBaseline.fit(PredictionTask((), task.centre, task.scale), rows, order, level_counts)
    sample = rows[order[: min(BASELINE_ROWS, _choose_batch_rows(rows.features))]]
    return task.adapt_loss(sample.labels, pilot.compute_scores(sample.features)[:, 0], len(order))


@dataclass(frozen=True)
class Baseline:
    head: LinearHead  # Converts scores to values and probabilities.
    decision: DecisionRule
    linear: LinearBaseline | None = None  # If None, the head's biases are the scores.
    exposure: Exposure | None = None

    def compute_scores(self, matrix: Matrix) -> DoubleMatrix:
        """Return the raw scores of `matrix`, shape (n, outputs)."""
        scores = self.linear.compute_scores(matrix) if self.linear else np.tile(self.head.biases, (len(matrix), 1))
        return scores + self.exposure.compute_offsets(matrix) if self.exposure else scores


@dataclass(frozen=True)
class FitEvaluation:
    validation_predictions: ModelPredictions
    training_sample: Rows  # A sample of the training rows, in the model's columns and in random order.
    intervals: ConformalIntervals | None
    baselines: dict[str, Baseline]
    validation: ValidationSummary
    warnings: list[str]
    task: PredictionTask
    has_all_rows: bool  # Whether `training_sample` contains every training row.
    time_columns: TimeColumns | None
    timeline: Timeline | None

    def refit_baselines(self, level_counts: Ints) -> dict[str, Baseline]:
        """Return the baselines refitted with the validation rows, unless these are few among many random rows."""
        if not self.has_all_rows and not self.timeline:
            return self.baselines
        task, rows, baselines = self.task, self.training_sample, dict(self.baselines)
        head = replace(baselines["constant"].head, biases=compute_constant_scores(task, rows))
        baselines["constant"] = replace(baselines["constant"], head=head)
        if "linear" in baselines:
            linear = LinearBaseline.fit(task, rows, np.arange(len(rows)), level_counts)
            baselines["linear"] = replace(baselines["linear"], linear=linear)
        return baselines


def evaluate_validation(
    task: PredictionTask,
    columns: ModelColumns,
    rows: Rows,
    split: ValidationSplit,
    head: LinearHead,
    scores: DoubleMatrix,
    positive: str | None = None,
    aim: str | None = None,
    is_linear: bool = False,
    is_balanced: bool = False,
) -> FitEvaluation:
    """Return the metrics, baselines, threshold, intervals and warnings for out-of-fold `scores`.

    `rows` are in the model's `columns`. `scores` has shape (validation rows, outputs), in the order of `split.folds`.
    `head` only converts scores to values or probabilities. If `is_linear`, the model is its own linear baseline.
    `is_balanced` means that its probabilities are those of equally frequent classes, so that log loss cannot judge it.
    """
    validation_indices = np.concatenate(split.folds)
    order = np.random.default_rng(0).permutation(split.training_row_count)
    truth = replace(extract_ground_truth(rows), groups=split.group_ids)[validation_indices]
    class_names = get_class_names(columns, task.classes)
    class_counts = np.bincount(task.to_class_indices(rows.labels), minlength=2)
    decision = DecisionRule(choose_positive_class(class_names, class_counts, positive))
    sample_indices = draw_sample_indices(rows, validation_indices)
    sample = rows[validation_indices[sample_indices]]
    predictions = _tune_threshold(ModelPredictions(head, decision, truth, scores, sample, sample_indices), aim)

    baselines, references = {}, {}
    for name in ["constant"] if is_linear else ["constant", "linear"]:
        baseline, baseline_scores = _cross_validate_baseline(task, columns, rows, order, split, name == "linear")
        reference = replace(predictions, head=baseline.head, decision=decision, scores=baseline_scores)
        reference = _tune_threshold(reference, aim if name == "linear" else None, is_required=False)
        baselines[name] = replace(baseline, decision=reference.decision)
        references[name] = reference.outcomes
    comparison = compare_with_baselines(predictions.outcomes, references, is_balanced)
    del reference, references

    timeline = Timeline.from_split(rows, split)
    training_sample, intervals = _sample_rows(rows, order), None
    if not task.classes:
        reference_indices = order[~np.isin(order, split.folds[0 if timeline else -1])]
        weighted_indices = np.flatnonzero(get_sample_weights(sample))
        weighted_rows = sample[weighted_indices]
        intervals = fit_intervals(
            rows.features[reference_indices[: len(training_sample)]],
            weighted_rows.features,
            columns.level_counts,
            weighted_rows.labels,
            head.scores_to_values(scores)[sample_indices][weighted_indices],
            is_non_negative=bool(rows.labels.min() >= 0),
            timeline=timeline and timeline[sample_indices[weighted_indices]],
            power=head.link.power if head.link else 1,
        )
    distinct_indices = order[np.sort(np.unique(split.record_ids[order], return_index=True)[1])]
    warnings = list(detect_label_leakage(_sample_rows(rows, distinct_indices), columns, bool(task.classes)))
    warnings += split.warnings
    if not is_balanced:
        warnings += detect_better_baseline(comparison.model, comparison.linear)
    if task.classes and not np.ptp(truth.labels):
        warnings.append("the held-out rows are all of one class, so their scores say little")
    elif len(class_names) == 2 and (counts := np.bincount(predictions.true_classes)).min() < SMALL_CLASS_ROWS:
        name = quote_token(class_names[counts.argmin()].encode())
        warnings.append(f"the class {name} has only {counts.min()} of the held-out rows, so their scores say little")
    for warning in warnings:
        log.warning("%s", warning)
    validation = ValidationSummary(
        split_kind=split.kind,
        fold_count=len(split.folds),
        scores=comparison,
        label_name=columns.schema.label.name if columns.schema and columns.schema.label else None,
        positive_class=class_names[decision.positive_index] if len(class_names) == 2 else None,
        threshold_objective=aim,
        threshold=predictions.decision.threshold,
        backtests=timeline.summarise_backtests(predictions, columns) if timeline and split.kind == "time" else (),
    )
    has_all_rows = len(training_sample) == len(order)
    return FitEvaluation(
        predictions,
        training_sample,
        intervals,
        baselines,
        validation,
        warnings,
        task,
        has_all_rows,
        split.time_columns,
        timeline,
    )


def evaluate_test(
    model: StoredModel, evaluation: FitEvaluation, source: Source, row_count: int, memory: int
) -> tuple[ModelPredictions, BaselineComparison, list[str]]:
    """Return the predictions for the `row_count` test rows of `source`, their metrics, and any drift warnings."""
    baselines = evaluation.refit_baselines(model.columns.level_counts)
    scorers = [baseline.compute_scores for baseline in baselines.values()]
    predictions, baseline_scores = predict_test_rows(model, source, row_count, memory, scorers)
    references = {
        name: replace(predictions, head=baseline.head, decision=baseline.decision, scores=scores).outcomes
        for (name, baseline), scores in zip(baselines.items(), baseline_scores)
    }
    prefers_auc = evaluation.validation.scores.verdict_metric == "auc"
    comparison = compare_with_baselines(predictions.outcomes, references, prefers_auc)
    training_sample, time_columns = evaluation.training_sample, evaluation.time_columns
    warnings = list(detect_drift(training_sample, predictions.sample, model.columns, source.name, time_columns))
    for warning in warnings:
        log.warning("%s", warning)
    return predictions, comparison, warnings


def compare_with_baselines(model: Outcomes, baselines: dict[str, Outcomes], prefers_auc: bool) -> BaselineComparison:
    """Return the metrics of `model` and of its "constant" and any "linear" baseline, which predict the same rows."""
    model_metrics = model.compute_metrics()
    metrics = {"linear": model_metrics} | {name: outcomes.compute_metrics() for name, outcomes in baselines.items()}
    key = "log_loss" if model.predicted_values is None else "rmse"
    if model.objective:
        key = model.objective.metric_key
    if prefers_auc and "auc" in model_metrics:
        key = "auc"
    influence, groups, errors = model.estimate_metric(key).influence, model.group_indices, {}
    for name, outcomes in baselines.items():
        difference = MetricEstimate(0, influence - outcomes.estimate_metric(key).influence)
        errors[name] = difference.compute_standard_error(groups)
    return BaselineComparison(model_metrics, metrics["linear"], metrics["constant"], key, errors)


def _sample_rows(rows: Rows, indices: Ints) -> Rows:
    return rows[indices[np.sort(draw_sample_indices(rows, indices))]]


def _tune_threshold(predictions: ModelPredictions, aim: str | None, is_required: bool = True) -> ModelPredictions:
    if aim is None:
        return predictions
    threshold = choose_threshold(predictions.outcomes, aim, is_required)
    return replace(predictions, decision=replace(predictions.decision, threshold=threshold))


def _cross_validate_baseline(
    task: PredictionTask, columns: ModelColumns, rows: Rows, order: Ints, split: ValidationSplit, is_linear: bool
) -> tuple[Baseline, DoubleMatrix]:
    """Return the last fold's baseline, and the out-of-fold scores of all folds."""
    # Rows without features are cheap to index.
    labels_only = rows if task.exposure else replace(rows, features=np.empty((len(rows), 0), np.float32))
    fold_scores = []
    training_indices = [order[~np.isin(order, split.get_withheld_rows(i))] for i in range(len(split.folds))]
    common_indices = training_indices[-1] if split.excluded_rows or len(training_indices) == 1 else order
    for fold, training in zip(split.folds, training_indices):
        # Random folds and classification backtests use one constant: per-fold constants would rank the rows.
        constant_indices = training if split.excluded_rows and not task.classes else common_indices
        biases = compute_constant_scores(task, labels_only[constant_indices])
        constant = replace(task.build_head(np.empty((0, task.output_count)), biases), biases=biases)
        linear = LinearBaseline.fit(task, rows, training, columns.level_counts) if is_linear else None
        baseline = Baseline(constant, DecisionRule(), linear, task.exposure)
        fold_scores.append(baseline.compute_scores(rows.features[fold]))
    scores = np.vstack(fold_scores)
    if is_linear and task.classes:
        classes = task.to_class_indices(rows.labels[np.concatenate(split.folds)])
        baseline = replace(baseline, head=replace(constant, calibration=fit_calibration(scores, classes)))
    return baseline, scores
