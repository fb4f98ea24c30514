"""The prediction task: its loss, and the targets that are fitted in place of the labels."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sofia_py.linear.head import LOG_LINK, LinearHead, apply_power_transform
from sofia_py.linear.losses import LOSSES, SQUARED_LOSS, Loss
from sofia_py.linear.objective import Exposure, Objective
from sofia_py.rows.matrix import Matrix
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, Ints

_MIN_LOG_SHIFT = 1e-3  # Relative to the mean label.


@dataclass(frozen=True)
class PredictionTask:
    """A classification or regression task, with the transform from labels to the targets that are fitted."""

    classes: tuple[str, ...] = ()  # As written in the training file, ascending. Empty for regression.
    centre: float = 0.0  # Regression is fitted to (label ** power − centre) / scale.
    scale: float = 1.0
    power: float = 1.0
    objective: Objective | None = None  # None for classes, and for a mean by least squares.
    loss: Loss = SQUARED_LOSS  # The loss of a regression. Under a log link, `centre` is the log of the mean rate.
    zero_fraction: float = 0.0  # Under a log link, the fraction of labels that are 0.
    exposure: Exposure | None = None
    mean_exposure: float = 1.0

    @property
    def output_count(self) -> int:
        return len(self.classes) if len(self.classes) > 2 else 1

    @cached_property
    def labels(self) -> Doubles:
        return np.array([float(name) for name in self.classes])

    def to_class_indices(self, labels: Doubles) -> Ints:
        """Return the class index of each label, shape (rows,)."""
        return np.searchsorted(self.labels, labels)

    def transform_labels(self, labels: Doubles) -> Doubles:
        """Return `labels` after the power transform."""
        return apply_power_transform(labels, self.power)

    def compute_targets(self, labels: Doubles, outputs: slice = slice(None)) -> DoubleMatrix:
        """Return targets of shape (rows, outputs): the scaled label, or ±1 for one class against the rest.

        Features are learned from these by least squares, whatever the loss. For a log link they are shifted logarithms.
        """
        if self.loss.has_log_link:
            return np.log(self.compute_loss_targets(labels) + max(self.zero_fraction, _MIN_LOG_SHIFT))
        if not self.classes:
            return (self.transform_labels(labels)[:, None] - self.centre) / self.scale
        return np.where(labels[:, None] == self.labels[-self.output_count :][outputs], 1.0, -1.0)

    def compute_loss_targets(self, labels: Doubles, outputs: slice = slice(None)) -> DoubleMatrix:
        """Return the targets that the loss takes, shape (rows, outputs). Under a log link their mean is 1."""
        return (
            labels[:, None] / np.exp(self.centre) if self.loss.has_log_link else self.compute_targets(labels, outputs)
        )

    def standardise_scores(self, scores: Array) -> Array:
        """Return a head's `scores` in the units that the loss takes."""
        return (scores - self.centre) / self.scale

    def get_loss(self, name: str) -> Loss:
        """Return the loss that a plan calls `name`."""
        return LOSSES.get(name, self.loss)

    def adapt_loss(self, labels: Doubles, scores: Doubles, row_count: int) -> PredictionTask:
        """Return the task with its loss adapted to a pilot model's `scores` for `labels`, both of shape (rows,)."""
        residuals = self.compute_targets(labels)[:, 0] - self.standardise_scores(scores)
        return replace(self, loss=self.loss.adapt_to_residuals(residuals, row_count))

    def compute_rates(self, matrix: Matrix, labels: Doubles) -> tuple[Doubles, Doubles]:
        """Return the labels per unit of exposure, and the weight factors that make their deviance that of `labels`."""
        if self.exposure is None or self.objective is None:
            return labels, np.ones(len(labels))
        exposures = self.exposure.extract_values(matrix)
        return labels / exposures, (exposures / self.mean_exposure) ** (2 - self.objective.parameter)

    def build_head(self, weights: Array, biases: Array) -> LinearHead:
        """Return the head that predicts transformed labels, from `weights` and `biases` fitted to the targets."""
        scaled = np.ascontiguousarray(weights if self.scale == 1 else weights * self.scale, np.float32)
        link = LOG_LINK if self.loss.has_log_link else None
        return LinearHead(scaled, biases * self.scale + self.centre, self.classes, None, link, self.objective)
