"""An emulator of Vowpal Wabbit's learner.

The learner is AdaGrad with importance-aware steps (Karampatziakis and Langford, 2011), which VW runs for `--adaptive
--invariant`. VW's default also divides each feature by its running maximum. A kernel feature is tiny for most rows, so
it would get a huge weight until a nearby row arrives; the generated commands therefore disable that.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sofia_py.fitting.data import TrainingData
from sofia_py.linear.head import Calibration, InverseLink, LinearHead
from sofia_py.rows.matrix import SparseMatrix, compute_squared_norms
from sofia_py.runtime.jit.array_types import Doubles, Floats, Indices, Ints, f32, f64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.threads import map_in_order

_MAX_LOGIT = 50.0  # VW clips a logistic score here.
_NO_LOSS_MARGIN = 24 * math.log(2)  # Past this margin a float32 log loss is 0, and VW skips the row.
_SQUARED, _LOGISTIC, _POISSON, _QUANTILE = range(4)  # The losses, as the kernel takes them.
_INITIAL_SQUARE = 1e-37  # Initialises each sum of squared gradients, so that no step divides by 0.


class OnlineLearner:
    """A linear model per output. `learning_rate` is for rows of norm 1 and labels of standard deviation 1."""

    def __init__(self, features: SparseMatrix, data: TrainingData, is_logistic: bool, learning_rate: float) -> None:
        task = self.task = data.task
        self.rows, self.importances, self.is_logistic = features, data.weights, is_logistic
        self.loss_code, self.quantile = _LOGISTIC if is_logistic else _SQUARED, 0.0
        if task.objective:
            self.loss_code = _QUANTILE if task.objective.is_quantile else _POISSON
            self.quantile = task.objective.parameter
        mean_squared_norm = np.average(compute_squared_norms(features), weights=data.weights)
        self.learning_rate = learning_rate / math.sqrt(1 + mean_squared_norm)
        self.targets = np.ascontiguousarray(task.compute_loss_targets(data.labels).T)
        self.label_range = data.labels.min(), data.labels.max()
        self.pass_counts = [0] * task.output_count
        self.weights = np.zeros((task.output_count, features.width + 1), np.float32)  # The bias is last.
        self.squared_gradient_sums = np.full_like(self.weights, _INITIAL_SQUARE)
        # Scores are clipped. A regression's range starts as just the label 0, and grows to hold each label.
        zero = -task.centre / task.scale
        score_range = [-_MAX_LOGIT, _MAX_LOGIT] if self.loss_code in (_LOGISTIC, _POISSON) else [zero, zero]
        self.score_ranges = np.tile(score_range, (task.output_count, 1))

    def train_output(self, output: int, passes: int) -> None:
        """Continue training the model of `output` until it has made `passes` passes in total."""
        rows, steps = self.rows, np.empty(self.rows.width, np.float32)
        inputs = (
            rows.indptr,
            rows.indices,
            rows.values,
            self.importances,
            self.loss_code,
            self.quantile,
            self.learning_rate,
        )
        state = self.score_ranges[output], self.weights[output], self.squared_gradient_sums[output]
        while self.pass_counts[output] < passes:
            _run_pass(*inputs, self.targets[output], *state, steps)
            self.pass_counts[output] += 1

    def to_head(self) -> LinearHead:
        """Return a head that gives the values or probabilities that VW would."""
        head = self.task.build_head(self.weights[:, :-1].T, self.weights[:, -1].astype(np.float64))
        if self.is_logistic and self.task.output_count > 1:
            return replace(head, calibration=_make_oaa_calibration())
        if self.loss_code in (_SQUARED, _QUANTILE) and not self.task.classes and self.label_range[0] >= 0:
            return replace(head, link=InverseLink(max_score=float(self.label_range[1])))
        return head


def _make_oaa_calibration() -> Calibration:
    """Return VW's one-against-all normalisation of sigmoids, expressed as a softmax of log-sigmoids."""
    knots = np.array([-6, -4, -3, -2.25, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2.25, 3, 4, 6, _MAX_LOGIT])
    slopes = np.diff(-np.logaddexp(0, -knots)) / np.diff(knots)
    return Calibration(knots[:-1], np.append(1.0, slopes))


def train_learners(learners: Sequence[OnlineLearner], passes: int) -> None:
    """Train all outputs in parallel, until each learner has made `passes` passes in total."""
    jobs = [(learner, output) for learner in learners for output in range(len(learner.targets))]
    list(map_in_order(lambda job: job[0].train_output(job[1], passes), jobs))


@kernel(fastmath=True)
def _run_pass(
    indptr: Ints,
    indices: Indices,
    values: Floats,
    importances: Doubles,
    loss: int,
    quantile: float,
    learning_rate: float,
    targets: Doubles,
    score_range: Doubles,
    weights: Floats,
    squares: Floats,
    steps: Floats,
) -> None:
    for i in range(len(targets)):
        columns, row, target = indices[indptr[i] : indptr[i + 1]], values[indptr[i] : indptr[i + 1]], targets[i]
        total = weights[-1]
        for j in range(len(row)):
            total += weights[columns[j]] * row[j]
        score_range[0], score_range[1] = min(score_range[0], target), max(score_range[1], target)
        score = min(max(f64(total), score_range[0]), score_range[1])
        gradient = _compute_gradient(score, target, loss, quantile)
        square = f32(importances[i] * gradient * gradient)
        if square == 0 or (loss == _LOGISTIC and target * score > _NO_LOSS_MARGIN):
            continue
        for j in range(len(row)):
            steps[j] = squares[columns[j]] = squares[columns[j]] + square * row[j] * row[j]
        squares[-1] += square
        # The sensitivity is the change in score when every weight takes its step.
        sensitivity = bias_step = f32(1) / np.sqrt(squares[-1])
        for j in range(len(row)):
            steps[j] = row[j] / np.sqrt(steps[j])
            sensitivity += steps[j] * row[j]
        duration = importances[i] * learning_rate * sensitivity
        step_size = f32(_integrate_gradient(score, target, loss, quantile, duration) / sensitivity)
        weights[-1] += step_size * bias_step
        for j in range(len(row)):
            weights[columns[j]] += step_size * steps[j]


@inline
def _compute_gradient(score: float, target: float, loss: int, quantile: float) -> float:
    """Return the derivative of VW's loss in the score, up to its sign."""
    if loss == _QUANTILE:
        return (score > target) * (1 - quantile) - (score < target) * quantile
    if loss == _POISSON:
        return math.exp(score) - target
    return 1 / (1 + math.exp(target * score)) if loss == _LOGISTIC else 2 * (score - target)


@inline
def _integrate_gradient(score: float, target: float, loss: int, quantile: float, duration: float) -> float:
    """Return the change in score from following the loss's gradient flow for `duration`, which never overshoots."""
    if loss == _QUANTILE:
        return min(max(target - score, (quantile - 1) * duration), quantile * duration)
    if loss == _POISSON:  # The mean follows a logistic curve towards the target.
        decay = math.exp(-target * duration)
        return -math.log(decay + math.exp(score) * ((1 - decay) / target if target else duration))
    if loss == _SQUARED:
        return (target - score) * (1 - math.exp(-2 * duration))
    odds = math.exp(target * score)
    # The margin's gain solves gain + odds (e^gain − 1) = duration. Newton's method converges from above.
    gain = min(math.log(1 + duration / odds), duration)
    for _ in range(4):
        new_odds = odds * math.exp(gain)
        gain -= (gain + new_odds - odds - duration) / (1 + new_odds)
    return target * gain
