"""Metrics with standard errors.

Each function takes the ground truth first, and returns NaN if the metric is undefined. Arrays have shape (n,) unless
stated otherwise. A row of weight 2 counts as two rows.
"""

import math

import numpy as np

from sofia_py.runtime.jit.array_types import Array, Doubles, Ints

SampleWeights = Doubles | None

_MIN_PROBABILITY = 1e-15


class MetricEstimate(float):
    """A metric's value with each row's influence: the derivative with respect to the logarithm of the row's weight."""

    influence: Doubles

    def __new__(cls, value: float, influence: Doubles) -> MetricEstimate:
        estimate = super().__new__(cls, value)
        estimate.influence = influence
        return estimate

    def compute_standard_error(self, groups: Ints | None = None) -> float:
        """Return the infinitesimal jackknife estimate, over `groups` (an index per row) if given. NaN for one group."""
        influences = self.influence if groups is None else np.bincount(groups, self.influence)
        return math.sqrt(influences @ influences * _divide_or_nan(len(influences), len(influences) - 1))


def compute_mean(values: Array, weights: SampleWeights = None) -> MetricEstimate:
    """Return the weighted mean of `values`."""
    return _divide_sums(values, np.broadcast_to(True, len(values)), weights)


def compute_rmse(truth: Array, predicted: Array, weights: SampleWeights = None) -> MetricEstimate:
    """Return the root mean squared error, in the units of `truth`."""
    squared = compute_mean(np.square(np.subtract(truth, predicted, dtype=np.float64)), weights)
    root = math.sqrt(squared)
    return MetricEstimate(root, squared.influence / (2 * root or 1))


def compute_r_squared(truth: Array, predicted: Array, weights: SampleWeights = None) -> MetricEstimate:
    """Return 1 − mean squared error / variance of `truth`."""
    errors = np.square(np.subtract(truth, predicted, dtype=np.float64))
    shifted = truth - truth[:1]  # Constant labels then have a variance of exactly 0, regardless of rounding.
    unexplained = _divide_sums(errors, np.square(shifted - float(compute_mean(shifted, weights))), weights)
    return MetricEstimate(1 - unexplained, -unexplained.influence)


def compute_accuracy(truth: Array, predicted: Array, weights: SampleWeights = None) -> MetricEstimate:
    """Return the fraction of rows where `predicted` equals `truth`."""
    return compute_mean(truth == predicted, weights)


def compute_precision(is_positive: Array, is_predicted: Array, weights: SampleWeights = None) -> MetricEstimate:
    """Return the fraction of predicted positives that are positive. Both arrays are boolean."""
    return _divide_sums(is_positive & is_predicted, is_predicted, weights)


def compute_recall(is_positive: Array, is_predicted: Array, weights: SampleWeights = None) -> MetricEstimate:
    """Return the fraction of positives that are predicted positive. Both arrays are boolean."""
    return _divide_sums(is_positive & is_predicted, is_positive, weights)


def compute_f1(is_positive: Array, is_predicted: Array, weights: SampleWeights = None) -> MetricEstimate:
    """Return the harmonic mean of precision and recall. Both arrays are boolean."""
    return _divide_sums(is_positive & is_predicted, np.add(is_positive, is_predicted, dtype=np.float32) / 2, weights)


def compute_log_loss(classes: Array, probabilities: Array, weights: SampleWeights = None) -> MetricEstimate:
    """Return the mean of −ln p(true class), for zero-based `classes`. A class with no column has probability 0.

    `probabilities` has shape (n, classes), or shape (n,) for the probability of class 1 of two.
    """
    if probabilities.ndim == 1:
        likelihoods = np.where(classes == 1, probabilities, 1 - probabilities)
    else:
        count = probabilities.shape[1]
        likelihoods = probabilities[np.arange(len(classes)), np.minimum(classes, count - 1)] * (classes < count)
    return compute_mean(-np.log(np.maximum(likelihoods, _MIN_PROBABILITY, dtype=np.float64)), weights)


class ThresholdCurve:
    """The weights of the positive and negative rows at each distinct score. `thresholds` is in descending order."""

    def __init__(self, is_positive: Array, scores: Array, weights: SampleWeights = None) -> None:
        ascending, self._threshold_indices = np.unique(scores, return_inverse=True)
        np.subtract(len(ascending) - 1, self._threshold_indices, out=self._threshold_indices)
        self.thresholds, self._is_positive, self._weights = ascending[::-1], is_positive, weights
        self._negative_weights = np.bincount(self._threshold_indices, _apply_weights(~is_positive, weights))
        self._positive_weights = np.bincount(self._threshold_indices, _apply_weights(is_positive, weights))
        self._negative_total = self._negative_weights.sum() or math.nan
        self._positive_total = self._positive_weights.sum() or math.nan

    def compute_recalls(self) -> Doubles:
        """Return the recall at each threshold, where a score at or above it predicts the positive class."""
        return self._positive_weights.cumsum() / self._positive_total

    def compute_false_positive_rates(self) -> Doubles:
        """Return the false positive rate at each threshold."""
        return self._negative_weights.cumsum() / self._negative_total

    def compute_precisions(self) -> Doubles:
        """Return the precision at each threshold."""
        return self._positive_weights.cumsum() / self._sum_predicted_positive()

    def compute_auc(self) -> MetricEstimate:
        """Return the probability that a positive row scores above a negative one, counting a tie as half."""
        negatives_below = 1 - (self._negative_weights.cumsum() - self._negative_weights / 2) / self._negative_total
        value = self._positive_weights @ negatives_below / self._positive_total
        positives_above = (self._positive_weights.cumsum() - self._positive_weights / 2) / self._positive_total
        for fractions, total in (positives_above, self._negative_total), (negatives_below, self._positive_total):
            fractions -= value
            fractions /= total
        return self._build_estimate(float(value), positives_above, negatives_below)

    def compute_average_precision(self) -> MetricEstimate:
        """Return the mean, over the positive rows, of the precision at each row's score."""
        precisions = self.compute_precisions()
        value = math.nan
        if self._negative_total > 0:
            value = float(self._positive_weights @ precisions / self._positive_total)
        # A row counts in the precision at its own threshold, and at every lower one.
        contributions = (self._positive_weights / self._sum_predicted_positive())[::-1]
        negative_slopes = (contributions * precisions[::-1]).cumsum()[::-1]
        positive_slopes = np.cumsum(contributions, out=contributions)[::-1]
        positive_slopes += precisions - negative_slopes - value
        positive_slopes /= self._positive_total
        negative_slopes /= -self._positive_total
        return self._build_estimate(value, negative_slopes, positive_slopes)

    def _sum_predicted_positive(self) -> Doubles:
        return np.maximum((self._positive_weights + self._negative_weights).cumsum(), np.finfo(float).tiny)

    def _build_estimate(self, value: float, negative_slopes: Doubles, positive_slopes: Doubles) -> MetricEstimate:
        """Return an estimate, given the derivatives by the weight of a negative and a positive row per threshold."""
        derivatives = negative_slopes[self._threshold_indices]
        derivatives[self._is_positive] = positive_slopes[self._threshold_indices[self._is_positive]]
        return MetricEstimate(value, _apply_weights(derivatives, self._weights))


def compute_auc(is_positive: Array, scores: Array, weights: SampleWeights = None) -> MetricEstimate:
    """Return the area under the ROC curve."""
    return ThresholdCurve(is_positive, scores, weights).compute_auc()


def compute_one_vs_rest(
    classes: Ints, probabilities: Array, weights: SampleWeights = None
) -> tuple[MetricEstimate, MetricEstimate]:
    """Return the one-vs-rest AUC and average precision of `probabilities`, shape (n, classes), macro-averaged."""
    present = np.flatnonzero(np.bincount(classes, weights))
    values, influences = np.zeros(2), np.zeros((2, len(classes)))
    for class_index in present:
        column = probabilities[:, class_index] if class_index < probabilities.shape[1] else np.zeros(len(classes))
        curve = ThresholdCurve(classes == class_index, column, weights)
        for i, estimate in enumerate((curve.compute_auc(), curve.compute_average_precision())):
            values[i] += estimate / len(present)
            influences[i] += estimate.influence / len(present)
    return MetricEstimate(values[0], influences[0]), MetricEstimate(values[1], influences[1])


def compute_confusion_matrix(classes: Ints, predicted: Ints, class_count: int) -> Array:
    """Return row counts indexed by [true class, predicted class], shape (class_count, class_count)."""
    return np.bincount(classes * class_count + predicted, minlength=class_count**2).reshape(class_count, class_count)


def compute_ndcg(
    relevance: Array, scores: Array, queries: Array, depth: int | None = None, weights: SampleWeights = None
) -> MetricEstimate:
    """Return the normalised discounted cumulative gain of the top `depth` rows, averaged over queries.

    A row's gain is 2^relevance − 1, or 0 if that is negative. Rows with tied scores get their mean gain.
    A query with no relevant row is excluded. A query's weight is the mean weight of its rows.
    """
    if not len(relevance):
        return compute_mean(relevance)
    query = np.unique(queries, return_inverse=True)[1]
    relevance = np.maximum(relevance, 0, dtype=np.float64)
    max_relevance = np.zeros(query.max() + 1)
    np.maximum.at(max_relevance, query, relevance)
    gains = np.exp2(relevance - max_relevance[query]) - np.exp2(-max_relevance[query])  # Scaled to avoid overflow.
    actual, ideal = (_sum_discounted_gains(gains, key, query, depth) for key in (scores, gains))
    row_weights = (ideal > 0) / np.bincount(query)
    return compute_mean((actual / np.where(ideal > 0, ideal, 1))[query], _apply_weights(row_weights[query], weights))


def _sum_discounted_gains(gains: Array, scores: Array, query: Ints, depth: int | None) -> Array:
    order = np.lexsort((-np.asarray(scores, np.float64), query))
    gains, scores, query = gains[order], scores[order], query[order]
    ranks = np.arange(len(query)) - np.searchsorted(query, query)
    tie_indices = np.append(0, (query[1:] != query[:-1]) | (scores[1:] != scores[:-1])).cumsum()
    mean_gains = (np.bincount(tie_indices, gains) / np.bincount(tie_indices))[tie_indices]
    return np.bincount(query, mean_gains * (ranks < (depth or len(query))) / np.log2(ranks + 2))


def _divide_sums(numerators: Array, denominators: Array, weights: SampleWeights) -> MetricEstimate:
    """Return the quotient of two weighted sums."""
    numerators, denominators = _apply_weights(numerators, weights), _apply_weights(denominators, weights)
    total = float(denominators.sum(dtype=np.float64))
    value = _divide_or_nan(float(numerators.sum(dtype=np.float64)), total)
    influence = np.multiply(denominators, -value, dtype=np.float64)
    influence += numerators
    influence /= total or math.nan
    return MetricEstimate(value, influence)


def _apply_weights(values: Array, weights: SampleWeights) -> Array:
    return values if weights is None else values * weights


def _divide_or_nan(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan
