"""The linear model on top of a model's features, with its probability calibration and inverse link."""

from dataclasses import dataclass, field

import numpy as np

from sofia_py.linear.objective import Objective
from sofia_py.rows.matrix import Matrix, multiply_matrix
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, FloatMatrix, Ints

LINK_POWERS = 1.0, 0.5, 0.0, 1.5  # 0 stands for the logarithm.
_KNOTS = np.array([-1, -0.6, 0, 0.6, 1])  # In units of the scores' root mean square.
_SMOOTHNESS_PENALTY = 0.5  # The penalty on a change of slope, relative to the summed log loss.
_MIN_SLOPE = 0.01
_MAX_CALIBRATION_SCORES = 1 << 18  # Enough to estimate six slopes.


@dataclass(frozen=True)
class InverseLink:
    """The inverse of the target transform: value = scale × score ** (1 / power), which is never negative."""

    power: float = 1.0
    scale: float = 1.0  # Corrects the bias in the mean that inverting a power causes.
    max_score: float = field(default=1e300, metadata={"key": "highest"})  # Clips scores, so that exp stays bounded.
    min_value: float = 0.0  # The deviance of a predicted mean of 0 is infinite.

    def validate_fields(self) -> None:
        if self.power not in LINK_POWERS or self.scale <= 0:
            raise ValueError(f"link power must be in {LINK_POWERS} and scale positive, got {self.power}, {self.scale}")

    def scores_to_values(self, scores: Doubles) -> Doubles:
        """Return the predicted values for `scores`, both of shape (rows,)."""
        scores = np.minimum(scores, self.max_score)
        values = self.scale * (np.maximum(scores, 0) ** (1 / self.power) if self.power else np.exp(scores))
        return np.maximum(values, self.min_value)


LOG_LINK = InverseLink(0.0, max_score=200.0, min_value=1e-100)  # Its bounds only keep the metrics finite.


def apply_power_transform(labels: Doubles, power: float) -> Doubles:
    """Return `labels ** power`, or their logarithm if `power` is 0."""
    return labels if power == 1 else labels**power if power else np.log(labels)


@dataclass(frozen=True)
class Calibration:
    """Probabilities as the softmax of a piecewise linear function of the scores, which is 0 at 0.

    All classes share one increasing function, so calibration never changes the predicted class.
    """

    knots: Doubles = field(metadata={"key": "bends"})
    slopes: Doubles  # Before, between and after the knots.

    def validate_fields(self) -> None:
        if len(self.slopes) != len(self.knots) + 1:
            raise ValueError(f"calibration must have {len(self.knots) + 1} slopes, got {len(self.slopes)}")

    def compute_probabilities(self, scores: Array) -> DoubleMatrix:
        """Return probabilities of shape (rows, classes) for `scores` of shape (rows, outputs)."""
        return softmax(_compute_segment_lengths(scores, self.knots) @ self.slopes)


def softmax(logits: Array) -> Array:
    """Return the softmax of each row of `logits`."""
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def fit_calibration(scores: Array, classes: Ints, weights: Doubles | None = None) -> Calibration:
    """Return a calibration fitted to held-out `scores`, shape (rows, outputs), and their true class indices."""
    stride = -(-scores.size // _MAX_CALIBRATION_SCORES)
    scores, weights = scores[::stride], (np.ones(len(scores)) if weights is None else weights)[::stride]
    score_scale, slope_count = float(np.sqrt(np.mean(np.square(scores)))) or 1.0, len(_KNOTS) + 1
    differences = np.diff(np.eye(slope_count), axis=0)
    prior = _SMOOTHNESS_PENALTY * differences.T @ differences + 1e-3 * np.eye(slope_count)
    segments = _compute_segment_lengths(scores / score_scale, _KNOTS)
    slopes = fit_softmax(segments, classes[::stride], weights, prior, np.ones(slope_count), np.array(_MIN_SLOPE))
    return Calibration(_KNOTS * score_scale, slopes / score_scale)


def fit_softmax(
    features: Array, classes: Ints, weights: Doubles, prior: DoubleMatrix, initial_slopes: Doubles, min_slopes: Doubles
) -> Doubles:
    """Return the slopes >= `min_slopes` of a softmax regression on `features`, shape (rows, outputs, slopes).

    The solver is a projected Newton's method, and the penalty is slopesᵀ · `prior` · slopes / 2.
    """
    if features.shape[1] == 1:
        features = np.concatenate([np.zeros_like(features), features], axis=1)
    row_count, class_count, slope_count = features.shape
    # As in Platt's method, smoothed targets keep the slopes finite when the classes are separable.
    targets = np.full((row_count, class_count), 1 / (row_count + 2) / (class_count - 1))
    targets[np.arange(row_count), classes] = 1 - 1 / (row_count + 2)
    row_weights = weights[:, None] / (weights.mean() or 1)
    targets *= row_weights

    def evaluate_objective(slopes: Array) -> tuple[Array, Array]:
        probabilities = softmax(features @ slopes)
        return slopes @ prior @ slopes / 2 - np.vdot(targets, np.log(probabilities + 1e-300)), probabilities

    flat_features, slopes = features.reshape(-1, slope_count), initial_slopes
    value, probabilities = evaluate_objective(slopes)
    for _ in range(30):
        weighted_probabilities = (row_weights * probabilities).ravel()
        gradient = (weighted_probabilities - targets.ravel()) @ flat_features + prior @ slopes
        means = np.einsum("ic,ics->is", probabilities, features)
        hessian = (flat_features.T * weighted_probabilities) @ flat_features - (row_weights * means).T @ means + prior
        is_free, step = (slopes > min_slopes) | (gradient < 0), np.zeros(slope_count)
        step[is_free] = np.linalg.solve(hessian[np.ix_(is_free, is_free)], gradient[is_free])
        if gradient @ step < 1e-3:
            break
        for step_length in 0.5 ** np.arange(12):
            trial = np.maximum(slopes - step_length * step, min_slopes)
            if (result := evaluate_objective(trial))[0] < value:
                slopes, (value, probabilities) = trial, result
                break
    return slopes


def _compute_segment_lengths(scores: Array, knots: Doubles) -> Array:
    """Return the signed overlap of [0, score] with each segment, shape (rows, classes, segments)."""
    if scores.shape[1] == 1:
        scores = np.column_stack([np.zeros(len(scores)), scores])
    low, high = np.append(-np.inf, knots), np.append(knots, np.inf)
    return np.clip(scores[:, :, None], low, high) - np.clip(0, low, high)


@dataclass(frozen=True)
class LinearHead:
    """A linear classifier or regressor."""

    weights: FloatMatrix  # Shape (features, outputs): one output, or one for each of three or more classes.
    biases: Doubles
    classes: tuple[str, ...] = ()  # As written in the training file, ascending. Empty for regression.
    calibration: Calibration | None = None
    link: InverseLink | None = None
    objective: Objective | None = None

    def validate_fields(self, width: int) -> None:
        """Raise ValueError unless the fields are consistent with each other and with `width` features."""
        output_count = len(self.classes) if len(self.classes) > 2 else 1
        if self.weights.shape != (width, output_count) or len(self.biases) != output_count:
            shapes = f"{(width, output_count)} and {(output_count,)}, got {self.weights.shape} and {self.biases.shape}"
            raise ValueError(f"head weights and biases must have shapes {shapes}")
        if len(self.classes) == 1 or not (np.isfinite(self.labels).all() and (np.diff(self.labels) > 0).all()):
            raise ValueError(f"classes must be two or more ascending finite numbers, got {self.classes!r:.60}")
        for part in self.calibration, self.link, self.objective:
            if part is not None:
                part.validate_fields()

    @property
    def labels(self) -> Doubles:
        return np.array([float(name) for name in self.classes])

    @property
    def typed_labels(self) -> Array:
        """The class labels, as int64 if they are all integers."""
        labels = self.labels
        return labels if (labels % 1).any() or np.abs(labels).max() > 2**53 else labels.astype(np.int64)

    def compute_scores(self, features: Matrix) -> DoubleMatrix:
        """Return the scores of `features`, shape (rows, outputs)."""
        return multiply_matrix(features, self.weights) + self.biases

    def predict(self, features: Matrix) -> Doubles:
        """Return each row's predicted value or class label, shape (rows,)."""
        scores = self.compute_scores(features)
        return self.labels[scores_to_classes(scores)] if self.classes else self.scores_to_values(scores)

    def scores_to_values(self, scores: DoubleMatrix) -> Doubles:
        """Return the regression predictions for `scores`, shape (rows,)."""
        return self.link.scores_to_values(scores[:, 0]) if self.link else scores[:, 0]

    def scores_to_probabilities(self, scores: DoubleMatrix) -> DoubleMatrix:
        """Return the class probabilities for `scores`, shape (rows, classes)."""
        return (self.calibration or Calibration(np.zeros(1), np.ones(2))).compute_probabilities(scores)


def scores_to_classes(scores: Array) -> Ints:
    """Return the predicted class index of each row of `scores`, shape (rows,)."""
    return scores.argmax(axis=1) if scores.shape[1] > 1 else (scores[:, 0] > 0).astype(np.int64)
