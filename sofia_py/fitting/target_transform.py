"""The target transform: a power of non-negative labels that is fitted instead of them, and its inverse link."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sofia_py.evaluation.limits import DEFAULT_FOLD_COUNT, MAX_HELD_OUT_ROWS, PILOT_ROWS
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.folds import Fold, compute_excess_error
from sofia_py.fitting.kernel.component import learn_kernel_features, make_kernel_trial
from sofia_py.fitting.plan import KernelPlan
from sofia_py.linear.head import LINK_POWERS, InverseLink, apply_power_transform
from sofia_py.linear.task import PredictionTask
from sofia_py.runtime.jit.array_types import DoubleMatrix, Doubles

_MIN_PREDICTION = 0.01  # Relative to the mean label. The deviance of a prediction of 0 is infinite.
_MAX_SCALE = 1e25  # Transformed labels whose scale is further from 1 might not fit the float32 weights.


@dataclass(frozen=True)
class _MultiPowerTask(PredictionTask):
    """A regression with an output for each of the tasks, so that one Gram matrix serves them all."""

    tasks: tuple[PredictionTask, ...] = ()

    @property
    def output_count(self) -> int:
        return len(self.tasks)

    def compute_targets(self, labels: Doubles, outputs: slice = slice(None)) -> DoubleMatrix:
        return np.hstack([task.compute_targets(labels) for task in self.tasks[outputs]])


def choose_power(
    data: TrainingData, pilot: KernelPlan, fold: Fold, deadline: float, min_label: float
) -> PredictionTask:
    """Return the task whose power gives a pilot model the best predictions on `fold`, with its loss adapted."""
    has_powers = min_label >= 0 and data.task.centre > 0
    if not (has_powers or data.task.loss.needs_residuals):
        return data.task
    labels, held_out_matrix = data.labels, data.matrix[fold.rows]
    training = np.flatnonzero(data.hold_out_fold(fold).training_weights)
    data = data[np.sort(np.random.default_rng(pilot.seed).permutation(training)[:PILOT_ROWS])]
    features, tasks = learn_kernel_features(pilot, data, deadline), []
    for power in LINK_POWERS:
        if power == 1:
            tasks.append(data.task)
        elif has_powers and (power or min_label > 0):  # A power of 0 is the logarithm.
            targets = apply_power_transform(labels, power)
            tasks.append(
                replace(data.task, centre=float(targets.mean()), scale=float(targets.std()) or 1.0, power=power)
            )
    tasks = [task for task in tasks if task.power == 1 or 1 / _MAX_SCALE < task.scale < _MAX_SCALE]
    data = replace(data, task=_MultiPowerTask(tasks=tuple(tasks)))
    trial = make_kernel_trial(pilot, features, data)
    standardised = trial.fit_sample(data, trial.base_penalty, 1).compute_scores(held_out_matrix)
    scores = {task: column * task.scale + task.centre for task, column in zip(tasks, standardised.T)}
    predictions = {task: fit_link(task, labels, fold, scores[task]).scores_to_values(scores[task]) for task in tasks}
    best = select_best_power(predictions, tasks[0], fold) if has_powers else tasks[0]
    return best.adapt_loss(fold.labels, scores[best], len(labels))


def select_best_power(predictions: dict[PredictionTask, Doubles], base: PredictionTask, fold: Fold) -> PredictionTask:
    """Return the task with the lowest Tweedie deviance, among those whose squared error is not clearly above `base`'s.

    The mean minimises both, but the deviance (p = 1.5) has less variance under a heavy tail.
    """
    squared_errors, deviances, labels = {}, {}, fold.labels / base.centre
    for task, values in predictions.items():
        roots = np.sqrt(np.maximum(values / base.centre, _MIN_PREDICTION))
        squared_errors[task] = fold.weights * (values / base.centre - labels) ** 2
        deviances[task] = fold.weights * (roots + labels / roots)
    eligible = [
        task for task in squared_errors if compute_excess_error(squared_errors[task], squared_errors[base], -1) <= 0
    ]
    return min(eligible, key=lambda task: compute_excess_error(deviances[task], deviances[base], 1), default=base)


def remove_backtest_bias(task: PredictionTask, folds: Sequence[Fold], scores: Doubles) -> Doubles:
    """Return `scores` with each backtest's mean error removed, since it does not generalise to later rows."""
    fold_scores = np.split(scores, np.cumsum([len(fold.rows) for fold in folds[:-1]], dtype=np.int64))
    for index, fold in enumerate(folds):
        if fold.is_backtest and fold.weights.any():
            residuals = task.transform_labels(fold.labels) - fold_scores[index]
            fold_scores[index] = fold_scores[index] + np.average(residuals, weights=fold.weights)
    return np.concatenate(fold_scores)


def make_pilot_fold(data: TrainingData, fold: Fold) -> Fold:
    """Return `fold`, or random rows if it is a backtest, whose best power would depend on one period's level."""
    if not fold.is_backtest:
        return fold
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(data.weights))
    rows = np.sort(shuffled[: -(-len(shuffled) // DEFAULT_FOLD_COUNT)][:MAX_HELD_OUT_ROWS])
    return Fold(rows, data.labels[rows], data.weights[rows])


def fit_final_link(task: PredictionTask, labels: Doubles, held_out: Fold, scores: Doubles) -> InverseLink:
    """Return the model's link for non-negative labels. A quantile has no bias to remove, and a mean is never 0."""
    link = fit_link(task, labels, held_out, scores)
    if task.objective:
        return replace(link, scale=1.0)
    if not labels.any():
        return link
    # The minimum label belongs to one row, so it is rounded down to a power of 2.
    min_value = 2 ** np.floor(np.log2(min(_MIN_PREDICTION * labels.mean(), labels[labels > 0].min())))
    return replace(link, min_value=float(min_value))


def fit_link(task: PredictionTask, labels: Doubles, held_out: Fold, scores: Doubles) -> InverseLink:
    """Return the inverse of the power, scaled so that held-out predictions sum to their labels, to remove its bias."""
    if task.power == 1:
        return InverseLink()
    link = InverseLink(task.power, 1.0, float(task.transform_labels(2 * labels.max(keepdims=True))[0]))
    predicted, actual = held_out.weights @ link.scores_to_values(scores), held_out.weights @ held_out.labels
    return replace(link, scale=float(actual / predicted)) if predicted > 0 and actual > 0 else link
