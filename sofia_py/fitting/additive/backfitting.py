"""Backfitting: fit the effects of one feature cross at a time, with empirical Bayes penalties.

Regression uses the task's loss, and classification the one-vs-rest logistic loss. A sweep takes one Newton step per
cross and moves its penalty to MacKay's fixed point: degrees of freedom / sum of squared effects. Crosses overlap, so a
row contributes fewer degrees of freedom as the variance of its score grows.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from sofia_py.fitting.additive.crosses import (
    DISCOUNTED_HESSIAN,
    HESSIAN,
    RESIDUAL,
    VARIANCE,
    Binning,
    FeatureCross,
    SampleCounter,
    apply_newton_steps,
    encode_counts,
    fill_moments,
)
from sofia_py.linear.losses import SQUARED_LOSS, Loss
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, FloatMatrix, Floats, Indices, Ints

_MIN_BINS_PER_ROW = 0.01  # For count encoding. With fewer bins per row, nearly every bin has a high count.
_LARGE_BIN_ROWS = 100  # Counts are also uninformative if most rows are in bins of this size.
_MIN_DOF = 0.02  # A cross with fewer degrees of freedom has no effect, and is pruned.
_MIN_CLASS_PENALTY = 1.0  # With less, the effect of a bin that holds one class would grow without bound.
_CLASS_INFLATION = 2  # Laplace's approximation understates the variance of a class score by about this factor.
_MIN_NOISE_VARIANCE = 1e-6  # Relative to the variance of the labels.


class Backfitter:
    """The state of one additive model during training: its crosses, and the score of every row."""

    def __init__(
        self,
        targets: DoubleMatrix,
        is_logistic: bool,
        weights: Doubles,
        use_count_encoding: bool = True,
        min_bin_samples: int = 1,
        min_level_samples: int = 1,
        group_ids: Ints | None = None,
        loss: Loss = SQUARED_LOSS,
    ) -> None:
        """`targets` has shape (rows, outputs), and holds standardised values or ±1.

        `use_count_encoding` adds a count effect to high-cardinality crosses. A bin with fewer than
        `min_bin_samples` samples has no effect, nor has a level of one categorical column with fewer than
        `min_level_samples`. A sample is a row or, with `group_ids`, a group.
        """
        self.min_bin_samples, self.min_level_samples, self.group_ids = min_bin_samples, min_level_samples, group_ids
        self.count_encoding_threshold = _MIN_BINS_PER_ROW * len(targets) if use_count_encoding else math.inf
        self.is_logistic, self.noise_variance, self.mean_hessian = is_logistic, 1.0, 1.0
        self.loss = loss  # For a regression, whose `noise_variance` is the dispersion of a quasi-likelihood.
        self.set_targets(targets)
        self.scores = np.zeros_like(self.targets)
        self.state, self.factors = np.zeros((2, *targets.shape, 4), np.float32)
        self.state[..., [HESSIAN, DISCOUNTED_HESSIAN]] = 1
        self.bin_sums, self.bin_steps = np.empty((2, 4 * (targets.size + 64 * targets.shape[1])), np.float32)
        self.crosses = list[FeatureCross]()
        self.intercept = self._make_cross((), np.zeros(len(targets), np.uint32), 1, 1e-3)
        self.set_weights(weights)
        means = (weights @ self.targets + is_logistic / 2) / (weights.sum() + is_logistic)
        if not loss.has_log_link:  # Otherwise the targets have a mean of about 1, whose score is 0.
            self._shift_effects(self.intercept, np.log(means / (1 - means))[None] if is_logistic else means[None])

    def set_targets(self, targets: DoubleMatrix) -> None:
        """Replace the targets, of shape (rows, outputs)."""
        self.targets = (targets > 0 if self.is_logistic else targets).astype(np.float32)

    def set_weights(self, weights: Doubles) -> None:
        """Replace the row weights and recount the bins. Rows of weight 0 are scored but do not affect the fit."""
        self.weights, self.training_mask = weights.astype(np.float32)[:, None], weights > 0
        self.training_row_count = int(self.training_mask.sum())
        self.counter = SampleCounter(self.training_mask, self.group_ids)
        for cross in self.crosses:
            counts = self._activate_bins(cross)
            if cross.count_effect:
                effects = cross.count_effect.effects.copy()
                self._shift_effects(cross.count_effect, -effects)
                cross.count_effect.bins[:] = self._encode_bin_counts(cross, counts)
                self._shift_effects(cross.count_effect, effects)

    def add_cross(self, binnings: tuple[Binning, ...], bins: Indices, bin_count: int, penalty: float) -> FeatureCross:
        """Add and return a cross with zero effects. `bins` holds each row's bin index, below `bin_count`."""
        self.crosses.append(cross := self._make_cross(binnings, bins, bin_count, penalty))
        counts = self._activate_bins(cross)
        has_many_bins = bin_count > self.count_encoding_threshold
        if has_many_bins and 2 * np.count_nonzero(counts.take(bins) < _LARGE_BIN_ROWS) > len(bins):
            code_count = int(encode_counts(np.array(len(bins)))) + 1
            cross.count_effect = self._make_cross((), self._encode_bin_counts(cross, counts), code_count, penalty)
        return cross

    def get_min_samples(self, cross: FeatureCross) -> int:
        """Return the number of samples that a bin of `cross` needs to have an effect."""
        is_category = len(cross.binnings) == 1 and cross.binnings[0].is_category
        return self.min_level_samples if is_category else self.min_bin_samples

    def run_sweeps(self, sweep_count: int = 1) -> None:
        """Update the intercept and every cross `sweep_count` times."""
        for _ in range(sweep_count):
            self.linearise_loss()
            self.state[..., VARIANCE] = 0
            self.update_crosses([self.intercept, *self._iter_crosses()])

    def linearise_loss(self) -> None:
        """Compute the gradient and Hessian of the loss at the current scores."""
        variances = self.state[..., VARIANCE]
        if self.is_logistic:
            probabilities = (1 + np.tanh(self.scores / 2)) / 2
            errors, hessians = self.targets - probabilities, probabilities * (1 - probabilities)
            # A confidently wrong row has a Hessian near 0, so an undamped step would diverge.
            damped, inflation = np.maximum(hessians, np.abs(errors) / 2), _CLASS_INFLATION
            residuals = errors / (damped + 1e-30)
            hessians, damped = self.weights * hessians, self.weights * damped
        else:
            errors, hessians, damped = self.loss.linearise(self.scores, self.targets)
            residuals, inflation = errors / damped, 1
            variance_ratios = self.weights * hessians * variances / self.noise_variance
            dof = float((self.training_mask[:, None] * hessians / (1 + variance_ratios)).sum()) or 1.0
            self.noise_variance = max(float((self.weights * errors**2).sum()) / dof, _MIN_NOISE_VARIANCE)
            hessians, damped = (self.weights * terms / self.noise_variance for terms in (hessians, damped))
        self.state[..., RESIDUAL] = residuals
        self.factors[..., RESIDUAL] = self.factors[..., HESSIAN] = damped
        self.factors[..., DISCOUNTED_HESSIAN] = hessians / (1 + inflation * variances * hessians)
        self.mean_hessian = float(hessians.sum()) / (self.training_row_count * self.scores.shape[1]) + 1e-9

    def update_crosses(self, crosses: Sequence[FeatureCross], adapt_penalties: bool = True) -> None:
        """Take one Newton step per cross, in order. `adapt_penalties` updates all penalties but the intercept's."""
        descriptors = np.array([cross.buffer_descriptor for cross in crosses])
        penalties = np.array([cross.penalty for cross in crosses], np.float64)
        old_residuals, totals = self.state[..., RESIDUAL].copy(), np.empty((len(crosses), 4))
        lanes = self.state.reshape(-1), self.factors.reshape(-1), self.bin_sums, self.bin_steps
        apply_newton_steps(descriptors, penalties, self.intercept.bins, *lanes, totals)
        self.scores += old_residuals - self.state[..., RESIDUAL]
        min_penalty = _MIN_CLASS_PENALTY if self.is_logistic else 1e-2
        for cross, (dof, sum_of_squares, weighted_squares, hessian) in zip(crosses, totals.tolist()):
            cross.degrees_of_freedom, cross.variance = dof, weighted_squares / (hessian or 1)
            if adapt_penalties and cross is not self.intercept:
                cross.penalty = min(max(dof / (sum_of_squares + 1e-30), min_penalty), 1e12)

    def compute_moments(self) -> Floats:
        """Return the flat (rows, outputs, 4) moments that candidate crosses are scored on; see `fill_moments`."""
        moments = np.empty(self.state.size, np.float32)
        fill_moments(self.state.reshape(-1), self.factors.reshape(-1), moments)
        return moments

    def prune_crosses(self) -> None:
        """Remove the crosses whose effects have been shrunk to about zero."""
        for cross in list(self.crosses):
            if cross.count_effect and cross.count_effect.degrees_of_freedom < _MIN_DOF:
                self._shift_effects(cross.count_effect, -cross.count_effect.effects)
                cross.count_effect = None
            if not cross.count_effect and cross.degrees_of_freedom < _MIN_DOF:
                self._shift_effects(cross, -cross.effects)
                self.crosses.remove(cross)

    def compute_scores(self, rows: Array) -> DoubleMatrix:
        """Return the sum of the effects for each row index in `rows`, with shape (rows, outputs).

        `self.scores` is unfit for validation: its rounding error depends on the label, and would rank equal rows.
        """
        scores = np.zeros((len(rows), self.scores.shape[1]))
        for cross in self.intercept, *self._iter_crosses():
            scores += cross.effects.take(cross.bins[rows], axis=0)
        return scores

    def compute_losses(self, rows: Array) -> Array:
        """Return the unweighted loss of each row index in `rows`, summed over the outputs."""
        scores, targets = self.scores[rows], self.targets[rows]
        losses = np.logaddexp(0, scores) - targets * scores if self.is_logistic else self.loss(scores, targets)[0]
        return losses.sum(axis=1)

    def estimate_bytes(self, effect_bytes: int) -> int:
        """Return the memory of all bin indices and effects, at `effect_bytes` per effect."""
        return sum(cross.bins.nbytes + effect_bytes * cross.effects.size for cross in self._iter_crosses())

    def _iter_crosses(self) -> Iterator[FeatureCross]:
        return (term for cross in self.crosses for term in (cross.count_effect, cross) if term)

    def _make_cross(self, binnings: tuple[Binning, ...], bins: Indices, bin_count: int, penalty: float) -> FeatureCross:
        return FeatureCross(binnings, bins, np.zeros((bin_count, self.scores.shape[1]), np.float32), penalty, math.inf)

    def _activate_bins(self, cross: FeatureCross) -> Ints:
        """Let only the bins with enough samples be fitted. Return each bin's number of samples."""
        counts = self.counter.count_samples(cross.bins, len(cross.effects))
        cross.active_mask[:] = counts[:, None] >= self.get_min_samples(cross)
        return counts

    def _encode_bin_counts(self, cross: FeatureCross, counts: Ints) -> Indices:
        """Return the code of the number of other samples in each row's bin, which is 0 if they are too few to store."""
        other_counts = counts.take(cross.bins) - self.training_mask
        return encode_counts(other_counts * (other_counts >= self.get_min_samples(cross)))

    def _shift_effects(self, cross: FeatureCross, change: FloatMatrix) -> None:
        self.scores += change.take(cross.bins, axis=0)
        cross.effects += change
