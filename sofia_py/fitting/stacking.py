"""Stacking: a weighted sum of the components, with non-negative weights that are fitted to their held-out scores."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sofia_py.evaluation.limits import MAX_CLASS_OFFSETS, MAX_STACKING_SCORES
from sofia_py.fitting.component import Component, Predictor
from sofia_py.fitting.folds import Fold
from sofia_py.linear.head import LinearHead, fit_softmax
from sofia_py.linear.task import PredictionTask
from sofia_py.model.model import StoredModel
from sofia_py.rows.columns import ModelColumns
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles

_WEIGHT_PRECISION = 16  # The prior of a regression's stacking weight is 0.5 ± 0.25.
_REWEIGHTING_STEPS = 40
_LOGIT_PRECISION = 0.25  # For classes, a weight or an offset is within a few units of 0.
# Errors within a period are correlated, so backtests carry far less information than their row count suggests.
# Shrinkage towards equal weights thus does not decay: moving a weight by 1 costs this fraction of the loss.
_BACKTEST_SHRINKAGE, _CLASS_BACKTEST_SHRINKAGE = 0.5, 0.15


@dataclass(frozen=True)
class Stack:
    weights: dict[str, float]  # For the retained components, by name.
    offsets: Doubles

    def combine_scores(self, components: Sequence[Component]) -> DoubleMatrix:
        """Return the weighted sum of the components' held-out scores, with shape (rows, outputs)."""
        terms = (self.weights[member.name] * member.scores for member in components if member.name in self.weights)
        return sum(terms) + self.offsets


def fit_stack(task: PredictionTask, components: Sequence[Component], held_out: Fold) -> Stack:
    """Return the stack after backward elimination: a component needs a non-zero weight and its `min_gain` to stay."""

    def fit_weights(members: Sequence[Component]) -> Stack:
        if len(members) == 1 and (task.loss.is_quadratic or len(components) == 1):
            return Stack({members[0].name: 1.0}, np.zeros(task.output_count))
        scales = np.array([member.weight_scale for member in members])
        scores = np.stack([member.scores for member in members], axis=2)
        scores *= scales
        solve = _fit_class_weights if task.classes else _fit_regression_weights
        if not task.loss.is_quadratic:
            solve = _fit_loss_weights
        weights, offsets = solve(task, scores, held_out)
        return Stack({member.name: weight for member, weight in zip(members, (weights * scales).tolist())}, offsets)

    members, best = components, fit_weights(components)
    if len(members) == 1:
        return best
    error = held_out.compute_errors(task, best.combine_scores(members)).mean()
    for component in components[::-1]:
        if len(members) == 1 or any(member.base_component == component.name for member in members):
            continue
        remaining = [member for member in members if member is not component]
        if not any(member.has_intercept for member in remaining):
            continue
        reduced = fit_weights(remaining)
        reduced_error = held_out.compute_errors(task, reduced.combine_scores(remaining)).mean()
        if not best.weights[component.name] or error >= (1 - component.min_gain) * reduced_error:
            members, best, error = remaining, reduced, reduced_error
    return best


def fit_backtested_stack(task: PredictionTask, components: Sequence[Component], held_out: Fold) -> Stack:
    """Return a weighted mean, shrunk towards equal weights, as a few backtests are too noisy for elimination.

    A component that has a `base_component` counts as the sum of the two.
    """
    base_names = {member.base_component for member in components}
    bases = {member.name: member.scores for member in components if member.name in base_names}
    candidates = [member for member in components if member.name not in bases]
    if len(candidates) == 1 and not bases:
        return fit_stack(task, candidates, held_out)
    scores = np.stack([member.scores + bases.get(member.base_component or "", 0) for member in candidates], axis=2)
    solve = _fit_shrunk_class_weights if task.classes else _fit_shrunk_weights
    solution, offsets = solve(task, scores, held_out)
    weights: Counter[str] = Counter()
    for component, weight in zip(candidates, solution.tolist()):
        if weight:
            weights.update(dict.fromkeys(filter(None, (component.base_component, component.name)), weight))
    return Stack(dict(weights), offsets) if weights else fit_stack(task, components[:1], held_out)


def _fit_shrunk_weights(task: PredictionTask, scores: Array, held_out: Fold) -> tuple[Doubles, Doubles]:
    """Return weights that sum to 1, and a zero offset, since a backtest's bias need not recur."""
    errors = (scores[:, 0] - task.transform_labels(held_out.labels)[:, None]) / task.scale
    if not task.loss.is_quadratic:  # Use deviance residuals, whose squares are the losses.
        targets = task.compute_loss_targets(held_out.labels)
        losses, gradients, _ = task.loss(task.standardise_scores(scores[:, 0]), targets)
        errors = np.sign(gradients) * np.sqrt(np.maximum(losses, 0))
    products = (errors.T * held_out.weights) @ errors / (held_out.weights.sum() or 1)
    # For a fixed sum, a ridge penalty shrinks the weights towards equality.
    prior = _BACKTEST_SHRINKAGE * products.diagonal().min() + 1e-12 * products.max() + 1e-300
    weights = _solve_non_negative(products + prior * np.eye(len(products)), np.ones(len(products)))
    return weights / weights.sum(), np.zeros(1)


def _fit_shrunk_class_weights(task: PredictionTask, scores: Array, held_out: Fold) -> tuple[Doubles, Doubles]:
    """Return weights and offsets, after scaling each component to log odds so that the weights are comparable."""
    count = scores.shape[2]
    scales = np.array([_fit_class_weights(task, scores[..., [j]], held_out)[0][0] for j in range(count)])
    weights, offsets = _fit_class_weights(task, scores * scales, held_out, _CLASS_BACKTEST_SHRINKAGE)
    return weights * scales, offsets


def _solve_non_negative(system: DoubleMatrix, right_side: Doubles) -> Doubles:
    """Solve the system, fixing the most negative unknown at 0 until none is negative."""
    weights, is_free = np.zeros(len(right_side)), np.ones(len(right_side), bool)
    while is_free.any():
        weights[:] = 0
        weights[is_free] = np.linalg.solve(system[np.ix_(is_free, is_free)], right_side[is_free])
        if weights.min() >= 0:
            break
        is_free[weights.argmin()] = False
    return np.maximum(weights, 0)


def _fit_regression_weights(task: PredictionTask, scores: Array, held_out: Fold) -> tuple[Doubles, Doubles]:
    """Fit non-negative ridge regression. Keep the first component's mean, which was estimated from more rows."""
    means, root_weights = held_out.weights @ scores[:, 0] / held_out.weights.sum(), np.sqrt(held_out.weights)
    columns = (scores[:, 0] - means) * root_weights[:, None] / task.scale
    targets = (task.transform_labels(held_out.labels) - means[0]) * root_weights / task.scale
    noise = np.mean(np.square(targets - columns @ np.linalg.lstsq(columns, targets)[0])) + 1e-12
    prior = _WEIGHT_PRECISION * noise
    weights = _solve_non_negative(columns.T @ columns + prior * np.eye(len(means)), columns.T @ targets + prior / 2)
    return weights, np.array([means[0] - weights @ means])


def _fit_loss_weights(task: PredictionTask, scores: Array, held_out: Fold) -> tuple[Doubles, Doubles]:
    """Fit non-negative weights under the task's loss, by iteratively reweighted least squares."""
    columns, targets = task.standardise_scores(scores[:, 0]), task.compute_loss_targets(held_out.labels)[:, 0]
    count, row_weights = columns.shape[1], held_out.weights
    weights, combined = np.ones(1), columns[:, 0]
    for _ in range(_REWEIGHTING_STEPS if count > 1 else 0):
        errors, hessians, damped = task.loss.linearise(combined, targets)
        working_targets, working_weights = combined + errors / damped, row_weights * damped
        centred = columns - np.average(columns, axis=0, weights=working_weights)
        prior = _WEIGHT_PRECISION * (row_weights @ errors**2) / (row_weights @ hessians + 1e-12) + 1e-12
        weighted = centred.T * working_weights
        weights = _solve_non_negative(
            weighted @ centred + prior * np.eye(count), weighted @ working_targets + prior / 2
        )
        combined = centred @ weights + np.average(working_targets, weights=working_weights)
    offset = task.loss.choose_offset(columns @ weights, columns[:, 0], targets, row_weights)
    return weights, np.array([offset * task.scale + task.centre * (1 - weights.sum())])


def _fit_class_weights(
    task: PredictionTask, scores: Array, held_out: Fold, shrinkage: float = 0
) -> tuple[Doubles, Doubles]:
    """Fit softmax regression, with a non-negative weight per component and an offset per class."""
    stride, count = -(-scores[..., 0].size // MAX_STACKING_SCORES), scores.shape[2]
    scores = scores[::stride]
    offset_count = task.output_count if task.output_count <= MAX_CLASS_OFFSETS else 0
    identity = np.eye(task.output_count, offset_count)
    indicators = np.broadcast_to(identity, (len(scores), *identity.shape))
    prior = _LOGIT_PRECISION * np.eye(count + offset_count)
    prior[:count, :count] += shrinkage * len(scores) * (np.eye(count) - 1 / count)
    solution = fit_softmax(
        np.concatenate([scores, indicators], axis=2),
        task.to_class_indices(held_out.labels)[::stride],
        held_out.weights[::stride],
        prior,
        np.repeat([0.5, 0], [count, offset_count]),
        np.repeat([0, -np.inf], [count, offset_count]),
    )
    return solution[:count], solution[count:] if offset_count else np.zeros(task.output_count)


def build_stacked_model(
    columns: ModelColumns, stack: Stack, predictors: dict[str, Predictor], output: LinearHead
) -> StoredModel:
    """Return a model of all the predictors' feature maps, under one head with the link or calibration of `output`."""
    heads = [
        (predictor.features.expand_head(predictor.head), stack.weights[name]) for name, predictor in predictors.items()
    ]
    for head, weight in heads:  # These are copies already.
        np.multiply(head.weights, np.float32(weight), out=head.weights)
    weights = np.vstack([head.weights for head, _ in heads])
    biases = sum(weight * head.biases for head, weight in heads) + stack.offsets
    if not (np.isfinite(weights).all() and np.isfinite(biases).all()):
        raise SofiaError("the model's weights overflow float32; rescale the labels and columns to magnitudes near 1")
    features = [predictor.features.to_inference_mode() for predictor in predictors.values()]
    maps = tuple(feature_map for component in features for feature_map in component.maps)
    return StoredModel(columns, maps, replace(output, weights=weights, biases=biases))
