"""Preconditioned L-BFGS on several convex problems at once, so that one pass over the data serves them all."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from sofia_py.runtime.jit.array_types import Array

LBFGS_HISTORY_LENGTH = 12
_SUFFICIENT_DECREASE = 1e-4  # Armijo's constant.
_MIN_STEP_LENGTH = 1e-6  # A problem whose steps fail down to this fraction of their length has stalled.
_NEGLIGIBLE_GAIN = 1e-9  # Separable classes have an objective near 0, so a relative tolerance is never met.


class LbfgsIterate(NamedTuple):
    """The objective at some weights. Each field has a row, or an element, for each problem."""

    weights: Array
    value: Array
    gradient: Array
    curvature: Array  # The loss's mean second derivative, which the preconditioner needs.


def minimise_lbfgs(
    evaluate: Callable[[Array], LbfgsIterate],
    precondition: Callable[[Array, Array], Array],
    start: Array,
    tolerance: float,
) -> Iterator[tuple[LbfgsIterate, bool]]:
    """Yield, after each evaluation, the best iterate and whether every problem has converged.

    A problem has converged when the expected decrease of a full step is below `tolerance` times its value. The
    iteration ends when every problem has converged or stalled.

    `precondition(vectors, curvature)` applies approximate inverse Hessians. There is no line search: a problem whose
    step fails keeps its weights, records the curvature from that step, and takes a shorter one.
    """
    best = evaluate(start)
    history: deque[tuple[Array, Array, Array]] = deque(maxlen=LBFGS_HISTORY_LENGTH)
    step_length, scale = np.ones(len(start)), np.ones(len(start))
    while True:
        step = _compute_direction(best, history, scale, precondition)
        slope = _dot_rows(step, best.gradient)
        has_converged = np.abs(slope) <= tolerance * best.value + _NEGLIGIBLE_GAIN
        yield best, bool(has_converged.all())
        if (has_converged | (step_length < _MIN_STEP_LENGTH)).all():
            return
        _scale_rows(step, step_length)
        trial = evaluate(best.weights + step)
        gradient_change = trial.gradient - best.gradient
        curvature = _dot_rows(step, gradient_change)
        has_curvature = curvature > 1e-20
        rho = np.divide(1, curvature, out=np.zeros_like(curvature), where=has_curvature)
        history.append((step, gradient_change, rho))
        squared_change = _dot_rows(gradient_change, precondition(gradient_change, best.curvature))
        np.divide(curvature, squared_change, out=scale, where=has_curvature)
        failed = ~(trial.value <= best.value + _SUFFICIENT_DECREASE * step_length * slope)
        for new, old in zip(trial, best):
            new[failed] = old[failed]
        best, step_length = trial, np.where(failed, step_length / 3, np.minimum(1, 3 * step_length))


def _compute_direction(
    iterate: LbfgsIterate,
    history: deque[tuple[Array, Array, Array]],
    scale: Array,
    precondition: Callable[[Array, Array], Array],
) -> Array:
    """Return the search directions, by the two-loop recursion (Nocedal, 1980)."""
    vectors, alphas = -iterate.gradient, []
    for step, gradient_change, rho in reversed(history):
        alphas.append(rho * _dot_rows(step, vectors))
        _add_scaled_rows(vectors, -alphas[-1], gradient_change)
    vectors = precondition(vectors, iterate.curvature)
    _scale_rows(vectors, scale)
    for step, gradient_change, rho in history:
        _add_scaled_rows(vectors, alphas.pop() - rho * _dot_rows(gradient_change, vectors), step)
    return vectors


def _dot_rows(left: Array, right: Array) -> Array:
    return np.vecdot(left, right).astype(np.float64)


def _scale_rows(vectors: Array, factors: Array) -> None:
    vectors *= factors.astype(vectors.dtype)[:, None]


def _add_scaled_rows(vectors: Array, factors: Array, others: Array) -> None:
    for vector, factor, other in zip(vectors, factors.tolist(), others):  # A row at a time stays in cache.
        vector += factor * other
