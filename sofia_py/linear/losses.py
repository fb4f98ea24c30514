"""The losses that heads, the additive model and the stack minimise, as functions of a score and a target."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from sofia_py.runtime.jit.array_types import Array, Doubles

LossTerms = tuple[Array, Array, Array]  # The value, gradient and Hessian, each with the shape of the scores.

_MAX_LOG_RATE = 30.0  # Relative to the mean label. A trial step may go further, and must not overflow float32.
_MAX_LOG_STEP = 2.0
_MIN_RESIDUAL_SCALE = 1e-4  # Relative to the standard deviation of the labels.


class Loss(ABC):
    name: ClassVar[str]
    is_quadratic: ClassVar[bool] = False  # Whether least squares minimises it.
    has_log_link: ClassVar[bool] = False  # Whether a score is the logarithm of the prediction.
    tolerance_factor: ClassVar[float] = 1.0  # Multiplies an iterative solver's tolerance, except in a trial.
    needs_residuals: ClassVar[bool] = False  # Whether `adapt_to_residuals` changes it.

    @abstractmethod
    def __call__(self, scores: Array, targets: Array) -> LossTerms:
        """Return the loss of each score, and its first two derivatives in the score."""

    def linearise(self, scores: Array, targets: Array) -> tuple[Array, Array, Array]:
        """Return half of the negative gradient, of the Hessian, and of a damped Hessian that bounds Newton steps.

        For the squared loss these are the residual, 1 and 1.
        """
        _, gradients, hessians = self(scores, targets)
        errors, hessians = gradients / -2, hessians / 2
        return errors, hessians, np.maximum(hessians, np.abs(errors) / self._get_max_steps(scores, targets) + 1e-30)

    def adapt_to_residuals(self, residuals: Doubles, row_count: int) -> Self:
        """Return the loss for a fit to `row_count` rows, given the `residuals` of a least-squares pilot model."""
        return self

    def choose_offset(self, scores: Doubles, reference: Doubles, targets: Doubles, weights: Doubles) -> float:
        """Return the constant to add to a stack's held-out `scores`.

        A mean is taken from the `reference` scores of one component, which estimated it from more rows.
        """
        return float(np.average(reference - scores, weights=weights))

    def _get_max_steps(self, scores: Array, targets: Array) -> Array | float:
        return math.inf


@dataclass(frozen=True)
class SquaredLoss(Loss):
    """(s − y)²."""

    name = "squared"
    is_quadratic = True

    def __call__(self, scores: Array, targets: Array) -> LossTerms:
        residuals = scores - targets
        return residuals**2, 2 * residuals, np.full_like(scores, 2)


@dataclass(frozen=True)
class SquaredHingeLoss(Loss):
    """max(0, 1 − ys)², the L2-SVM loss."""

    name = "squared-hinge"

    def __call__(self, scores: Array, targets: Array) -> LossTerms:
        violations = np.maximum(0, 1 - targets * scores)
        return violations**2, -2 * targets * violations, 2.0 * (violations > 0)


@dataclass(frozen=True)
class LogisticLoss(Loss):
    """ln(1 + exp(−ys))."""

    name = "logistic"

    def __call__(self, scores: Array, targets: Array) -> LossTerms:
        values = np.logaddexp(0, -targets * scores)
        error_probability = -np.expm1(-values)
        return values, -targets * error_probability, error_probability * (1 - error_probability)


@dataclass(frozen=True)
class TweedieLoss(Loss):
    """The Tweedie deviance of the mean exp(s). A `power` of 1 is Poisson's, and of 2 the gamma deviance."""

    power: float
    name = "tweedie"
    has_log_link = True
    tolerance_factor = 0.01  # Most of a deviance is noise: a rate that is 2% off may raise it by only 1e-4.

    def __call__(self, scores: Array, targets: Array) -> LossTerms:
        means = np.exp(np.clip(scores, -_MAX_LOG_RATE, _MAX_LOG_RATE))
        factors = 2 * means ** (1 - self.power)
        hessians = factors * ((2 - self.power) * means + (self.power - 1) * targets)
        return compute_tweedie_deviances(targets, means, self.power), factors * (means - targets), hessians

    def choose_offset(self, scores: Doubles, reference: Doubles, targets: Doubles, weights: Doubles) -> float:
        means = np.exp(np.clip([reference, scores], -_MAX_LOG_RATE, _MAX_LOG_RATE)) @ weights
        return math.log(means[0] / means[1])

    def _get_max_steps(self, scores: Array, targets: Array) -> float:
        return _MAX_LOG_STEP


@dataclass(frozen=True)
class QuantileLoss(Loss):
    """The pinball loss, convolved with a logistic density of scale `bandwidth` so that it has a Hessian."""

    quantile: float
    bandwidth: float = 0.05
    amplitude: float = 1.0  # Makes the mean Hessian about 2, so that penalties mean what they do for the squared loss.
    name = "quantile"
    needs_residuals = True

    def __call__(self, scores: Array, targets: Array) -> LossTerms:
        excess = (scores - targets) / self.bandwidth
        # The probability that the smoothed target is below the score.
        probabilities = (1 + np.tanh(excess / 2)) / 2
        values = self.amplitude * self.bandwidth * (np.logaddexp(0, excess) - self.quantile * excess)
        hessians = self.amplitude / self.bandwidth * probabilities * (1 - probabilities)
        return values, self.amplitude * (probabilities - self.quantile), hessians

    def adapt_to_residuals(self, residuals: Doubles, row_count: int) -> Self:
        """Smoothing reduces the variance and adds a bias, so the bandwidth shrinks as the rows increase."""
        scale = max(float(np.median(np.abs(residuals - np.median(residuals)))), _MIN_RESIDUAL_SCALE)
        loss = replace(self, bandwidth=scale * row_count**-0.25, amplitude=1.0)
        hessians = loss(np.quantile(residuals, [self.quantile], method="nearest"), residuals)[2]
        return replace(loss, amplitude=2 / float(hessians.mean()))

    def choose_offset(self, scores: Doubles, reference: Doubles, targets: Doubles, weights: Doubles) -> float:
        """Return the quantile of the held-out residuals, since those of training rows are too small."""
        return compute_weighted_quantile(targets - scores, self.quantile, weights)

    def _get_max_steps(self, scores: Array, targets: Array) -> Array:
        return np.abs(scores - targets) + 2 * self.bandwidth


SQUARED_LOSS = SquaredLoss()
LOSSES = {loss.name: loss for loss in (SQUARED_LOSS, SquaredHingeLoss(), LogisticLoss())}  # Those without parameters.


def compute_tweedie_deviances(labels: Array, means: Array, power: float) -> Array:
    """Return each row's deviance, for a `power` from 1 to 2. It is infinite for a positive label with a mean of 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        if power == 1:
            halves = labels * np.log(labels / means) - labels + means
        elif power == 2:
            halves = np.log(means / labels) + labels / means - 1
        else:
            halves = (labels ** (2 - power) / (1 - power) + means ** (2 - power)) / (2 - power)
            halves -= labels * means ** (1 - power) / (1 - power)
        return 2 * np.where(labels > 0, halves, means ** (2 - power) / (2 - power or 1))


def compute_weighted_quantile(values: Doubles, quantile: float, weights: Doubles) -> float:
    """Return the value that minimises the weighted pinball loss."""
    return float(np.quantile(values, quantile, weights=weights, method="inverted_cdf"))
