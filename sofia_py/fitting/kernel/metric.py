"""Metric learning: train a sum of ARD kernels with Adam, on the leave-one-out loss of batches of nearby rows."""

import math
import time

import numpy as np

from sofia_py.evaluation import limits
from sofia_py.features.steps.base import Step
from sofia_py.features.steps.tabular import GatherColumns
from sofia_py.fitting.backtests import assign_periods
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.kernel.ard import ArdKernels, FittedKernel, InputWarps
from sofia_py.fitting.kernel.leave_one_out import LeaveOneOutLoss
from sofia_py.fitting.plan import KernelPlan
from sofia_py.rows.matrix import as_dense
from sofia_py.runtime.jit.array_types import Array, Doubles, Floats
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.progress import track_progress
from sofia_py.runtime.threads import limit_blas_threads

_LEARNING_RATE = 0.08  # Most parameters are logarithms, and must be able to move by a few units in 150 steps.
JITTER = 1e-3  # float32 needs at least this much noise, relative to the kernels' total amplitude.
# This fraction of a batch is nearest neighbours, which resolve detail that random rows are too sparse for.
_NEIGHBOUR_FRACTION = 0.625
_REFERENCE_STEPS, _MAX_RATE_FACTOR = 150, 3  # Fewer steps than the reference raise Adam's rates, up to this factor.
_STEPS_PER_POOL = 25  # Neighbours are found in a metric that is at most this many steps old.


def learn_kernels(
    data: TrainingData, plan: KernelPlan, rng: np.random.Generator, deadline: float
) -> tuple[tuple[Step, ...], list[FittedKernel], float]:
    """Return the steps that drop irrelevant columns, the kernels, and the noise variance per unit of amplitude."""
    periods = assign_periods(data.times)
    if periods is None and data.group_ids is not None:
        # Leave out entire groups. A batch of neighbours must span many, so keep only a few rows of each.
        max_rows = max(limits.METRIC_ROWS_PER_GROUP * len(np.unique(data.group_ids)), limits.SKETCH_ROWS)
        data = data[np.sort(rng.permutation(len(data))[:max_rows])]
        periods = data.group_ids
    row_count, width = data.matrix.shape
    warps = InputWarps(as_dense(data.matrix), plan.head.scale, data.may_store_rows)
    objective = LeaveOneOutLoss(data.task, data.labels, periods)
    kernels = ArdKernels(plan.kernel_specs, warps)
    shared = {"noise": np.full(1, -2, np.float32), "sharpness": np.full(1, 0.5, np.float32)}
    optimiser = Adam(kernels.parameters | shared, width)
    useful_steps = max(row_count // limits.ROWS_PER_METRIC_STEP, limits.MIN_METRIC_STEPS)
    step_count = min(useful_steps, plan.metric_budget.max_steps) if row_count > 3 else 0
    batch_size = min(row_count, plan.metric_budget.batch_size)
    start = time.monotonic()
    with limit_blas_threads(), track_progress("learning the metric", step_count) as advance:
        for step_index in range(step_count):
            progress = max(step_index / step_count, (time.monotonic() - start) / max(deadline - start, 1e-9))
            if progress >= 1:
                break
            if step_index % _STEPS_PER_POOL == 0:
                sampler = _BatchSampler(kernels, row_count, batch_size, rng)
            loss, gradients = compute_batch_gradients(kernels, shared, objective, sampler.sample_batch())
            # The learning rate warms up, and decays over the second half.
            schedule = min(1, (step_index + 1) / 5, 2 - 2 * progress)
            rate_factor = min(math.sqrt(_REFERENCE_STEPS / step_count), _MAX_RATE_FACTOR) * schedule
            likelihood_weight = min(row_count, limits.MAX_METRIC_LIKELIHOOD_ROWS) / batch_size
            optimiser.apply_gradients(gradients, likelihood_weight, rate_factor)
            advance(loss=loss / batch_size)
    columns, dropped_amplitude = np.arange(width), 0.0
    if len(plan.kernel_specs) > 1:
        columns, dropped_amplitude = kernels.drop_irrelevant_columns()
    noise = (math.exp(shared["noise"][0]) + dropped_amplitude) / float(kernels.amplitudes.sum()) + JITTER
    selection = (GatherColumns.from_indices(columns, width),) if len(columns) < width else ()
    return selection, kernels.export_kernels(columns), noise


def compute_batch_gradients(
    kernels: ArdKernels, shared: dict[str, Array], objective: LeaveOneOutLoss, batch: Array
) -> tuple[float, dict[str, Array]]:
    """Return the loss of the rows in `batch`, and its gradients for the kernels' and the `shared` parameters."""
    noise, sharpness = (math.exp(shared[name][0]) for name in ("noise", "sharpness"))
    # The small constant keeps subnormal numbers, which are slow, out of the factorisation.
    system = np.full((len(batch), len(batch)), 1e-6, np.float32)
    cache = kernels.forward(kernels.warps.positions[batch], system)
    system.flat[:: len(batch) + 1] += noise + JITTER * kernels.amplitudes.sum()
    loss, system_gradient, sharpness_gradient = objective.compute_gradients(system, batch, sharpness)
    gradients, diagonal_gradient = kernels.backward(cache, system_gradient), float(np.trace(system_gradient))
    gradients["amplitude"] += diagonal_gradient * JITTER * kernels.amplitudes
    gradients |= {"noise": np.array([diagonal_gradient * noise]), "sharpness": np.array([sharpness_gradient])}
    return loss, gradients


class _BatchSampler:
    """Samples a random row's nearest neighbours, in the metric at construction time, plus some random rows."""

    def __init__(self, kernels: ArdKernels, row_count: int, batch_size: int, rng: np.random.Generator) -> None:
        self.batch_size, self.rng, positions = batch_size, rng, kernels.warps.positions
        self.pool = rng.permutation(row_count)[: max(batch_size, limits.METRIC_POOL_VALUES // positions.shape[1])]
        embedded = kernels.embed_rows(positions[self.pool])[2]
        self.rows = np.hstack([rows * root for rows, root in zip(embedded, np.sqrt(kernels.amplitudes))])
        self.squared_norms = np.einsum("ij,ij->i", self.rows, self.rows)

    def sample_batch(self) -> Array:
        distances = self.squared_norms - 2 * (self.rows @ self.rows[self.rng.integers(len(self.pool))])
        random_rows = self.rng.choice(len(self.pool), int(self.batch_size * (1 - _NEIGHBOUR_FRACTION)), replace=False)
        distances[random_rows] = -np.inf
        return self.pool[np.argpartition(distances, self.batch_size - 1)[: self.batch_size]]


class Adam:
    """Adam (Kingma and Ba), with Gaussian priors at the initial values; for the scales, at their kernel's mean."""

    def __init__(self, parameters: dict[str, Array], width: int) -> None:
        self.parameters, self.step_count = parameters, 0
        self.initial_values = {name: values.flatten() for name, values in parameters.items()}
        self.first_moments = {name: np.zeros(values.size) for name, values in parameters.items()}
        self.second_moments = {name: np.zeros(values.size) for name, values in parameters.items()}
        self.learning_rates = {"increments": 0.06, "mixing": 0.02 * math.sqrt(8 / width)}
        # The mixing has width² entries, so each gets a lower learning rate and a tighter prior.
        self.prior_precisions = {
            "amplitude": 3,
            "noise": 3,
            "sharpness": 0,
            "scales": 4,
            "increments": 12,
            "mixing": 20 * width,
        }

    def apply_gradients(self, gradients: dict[str, Array], weight: float, rate_factor: float) -> None:
        """Update the parameters. `weight` scales the gradients against the priors, and `rate_factor` the rates."""
        self.step_count += 1
        for name, values in self.parameters.items():
            is_scale = name == "scales"
            prior_means = values.mean(axis=1).repeat(values.shape[1]) if is_scale else self.initial_values[name]
            gradient = np.multiply(gradients[name], weight, dtype=np.float64).ravel()
            prior = prior_means, self.prior_precisions[name]
            moments = self.first_moments[name], self.second_moments[name]
            rate = rate_factor * self.learning_rates.get(name, _LEARNING_RATE)
            _apply_adam_step(values.reshape(-1), gradient, *prior, *moments, rate, self.step_count)


@kernel(fastmath=True)
def _apply_adam_step(
    values: Floats,
    gradients: Doubles,
    prior_means: Floats,
    prior_precision: float,
    means: Doubles,
    squares: Doubles,
    rate: float,
    step_count: int,
) -> None:
    mean_bias, square_bias = 1 - 0.9**step_count, 1 - 0.99**step_count
    for j in range(len(values)):
        gradient = gradients[j] + prior_precision * (values[j] - prior_means[j])
        means[j] += 0.1 * (gradient - means[j])
        squares[j] += 0.01 * (gradient * gradient - squares[j])
        values[j] -= rate * means[j] / mean_bias / (np.sqrt(squares[j] / square_bias) + 1e-6)
