"""The sparse RBM and sparse auto-encoder: one layer of sigmoid units that reconstructs its input, trained by Adam.

Rows are centred and scaled to a fixed variance, so one set of learning rates suits any data. That transform
is folded into the weights and biases after training.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sofia_py.dictionary.trainers.base import Trainer
from sofia_py.features.dictionary import Dictionary
from sofia_py.rows.matrix import Matrix, as_dense, compute_squared_norms
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import Array, FloatMatrix, Floats, f32
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.threads import map_in_order

RBM_SPARSITY_WEIGHT = AUTOENCODER_SPARSITY_WEIGHT = 5.0
_TILE_ROWS, _TILES_PER_BATCH = 128, 2
_WEIGHT_DECAY = 0.007
_RESEED_INTERVAL = 200  # Steps between reinitialisations of dead units.


class SigmoidLayer(NamedTuple):
    """Tied weights: hidden = sigmoid(W x + biases), and x is reconstructed as Wᵀ hidden + visible_biases."""

    weights: Array
    biases: Array
    visible_biases: Array

    def compute_hidden(self, rows: Array) -> Array:
        """Return the hidden activations, shape (n, k)."""
        values = rows @ self.weights.T
        values += self.biases
        values *= 0.5
        np.tanh(values, out=values)
        values *= 0.5
        values += 0.5
        return values

    def reconstruct_rows(self, hidden: Array) -> Array:
        """Return the reconstructed rows, shape (n, width)."""
        return hidden @ self.weights + self.visible_biases


class LayerGradient(NamedTuple):
    gradients: SigmoidLayer
    mean_activations: Array  # Per unit, over the rows.
    reconstruction_error: float  # The mean squared distance of a row from its reconstruction.


@dataclass(frozen=True)
class NetworkTrainer(Trainer):
    iterations: int = 2000
    activation: float | None = None  # Target mean activation of each unit.

    @abstractmethod
    def compute_gradient(
        self, layer: SigmoidLayer, rows: Array, running_mean: Array, target: float, seed: int
    ) -> LayerGradient:
        """Return the gradient on `rows`. `running_mean`, the units' recent mean activation, reduces its variance."""

    def estimate_memory(self, width: int) -> int:
        return 4 * (10 * self.k * width + 6 * _TILES_PER_BATCH * _TILE_ROWS * (self.k + width))

    def train_on_matrix(self, rows: Matrix, rng: np.random.Generator) -> Dictionary:
        k, width = self.k, rows.shape[1]
        target = self.activation or round(min(max(0.3 * min(width, 100) / k, 0.02), 0.2), 3)
        mean, scale = _fit_input_scaling(rows, rng)
        initial_bias = math.log(target / (1 - target))

        def draw_weights(count: int) -> FloatMatrix:
            return rng.standard_normal((count, width), np.float32) * f32(0.1 / math.sqrt(width))

        layer = SigmoidLayer(draw_weights(k), np.full(k, initial_bias, np.float32), np.zeros(width, np.float32))
        optimiser = _Adam(layer, (0.1 / math.sqrt(width), 0.1, 0.01))
        running_mean = np.full(k, target, np.float32)

        def compute_tile_gradient(draw: Array) -> LayerGradient:
            tile = (as_dense(rows[draw[1:] % len(rows)]) - mean) * scale
            return self.compute_gradient(layer, tile, running_mean, target, draw[0])

        def run_step(step_index: int) -> dict[str, float]:
            draws = rng.integers(2**62, size=(_TILES_PER_BATCH, 1 + _TILE_ROWS))  # Per tile: a seed, then its rows.
            tile_results = list(map_in_order(compute_tile_gradient, draws))
            rate_factor = min(1, (step_index + 1) / 20, 2 * (1 - step_index / self.iterations) + 0.02)
            optimiser.update_parameters([result.gradients for result in tile_results], rate_factor)
            activations = sum(result.mean_activations for result in tile_results) / f32(len(tile_results))
            running_mean[:] += 0.2 * (activations - running_mean)
            if (step_index + 1) % _RESEED_INTERVAL == 0 and step_index < 0.6 * self.iterations:
                squared_norms = compute_squared_norms(layer.weights)
                is_dead = (squared_norms < 0.01 * np.median(squared_norms)) | (running_mean < 0.01 * target)
                layer.weights[is_dead], layer.biases[is_dead] = draw_weights(is_dead.sum()), initial_bias
            error = sum(result.reconstruction_error for result in tile_results) / len(tile_results) / scale**2
            return {"reconstruction error": error, "mean activation": float(activations.mean())}

        results = self.run_steps(self.iterations, run_step)
        return replace(
            self.build_dictionary(layer.weights, activation=target, **results),
            gains=np.sqrt(compute_squared_norms(layer.weights)) * scale,
            biases=layer.biases - layer.weights @ (mean * scale),
        )


@dataclass(frozen=True)
class RbmTrainer(NetworkTrainer):
    """A restricted Boltzmann machine with Gaussian visible units, trained by one-step contrastive divergence.

    A penalty moves the hidden biases towards the target mean activation (Lee, Ekanadham and Ng, 2008).
    """

    def compute_gradient(
        self, layer: SigmoidLayer, rows: Array, running_mean: Array, target: float, seed: int
    ) -> LayerGradient:
        hidden = layer.compute_hidden(rows)
        states = np.random.default_rng(seed).random(hidden.size, np.float32).reshape(hidden.shape)
        reconstructed = layer.reconstruct_rows(np.less(states, hidden, out=states))
        reconstructed_hidden = layer.compute_hidden(reconstructed)
        activations, errors = hidden.mean(axis=0), reconstructed - rows
        weights = reconstructed_hidden.T @ (reconstructed / len(rows))
        weights -= hidden.T @ (rows / len(rows))
        sparsity_gradient = RBM_SPARSITY_WEIGHT * ((running_mean + activations) / 2 - target)
        biases = reconstructed_hidden.mean(axis=0) - activations + sparsity_gradient
        error = float(np.vdot(errors, errors)) / len(rows)
        return LayerGradient(SigmoidLayer(weights, biases, errors.mean(axis=0)), activations, error)


@dataclass(frozen=True)
class AutoencoderTrainer(NetworkTrainer):
    """Minimises the mean of ½‖x − reconstruction‖², plus β Σⱼ KL(target ‖ mean activation of unit j)."""

    def compute_gradient(
        self, layer: SigmoidLayer, rows: Array, running_mean: Array, target: float, seed: int
    ) -> LayerGradient:
        hidden = layer.compute_hidden(rows)
        errors = layer.reconstruct_rows(hidden) - rows
        activations = hidden.mean(axis=0)
        smoothed_mean = np.clip((running_mean + activations) / 2, 1e-4, 1 - 1e-4)
        hidden_gradient = errors @ layer.weights.T
        hidden_gradient += AUTOENCODER_SPARSITY_WEIGHT * ((1 - target) / (1 - smoothed_mean) - target / smoothed_mean)
        hidden_gradient *= hidden
        hidden_gradient *= 1 - hidden
        weights = hidden_gradient.T @ (rows / len(rows))
        weights += hidden.T @ (errors / len(rows))
        error = float(np.vdot(errors, errors)) / len(rows)
        return LayerGradient(
            SigmoidLayer(weights, hidden_gradient.mean(axis=0), errors.mean(axis=0)), activations, error
        )


def _fit_input_scaling(rows: Matrix, rng: np.random.Generator) -> tuple[Floats, float]:
    """Return the mean row, and the factor that scales the total variance to 4 × min(width, 100)."""
    width = rows.shape[1]
    sample = as_dense(rows[rng.permutation(len(rows))[: max(2, 2**21 // width)]])
    variance = float(sample.var(axis=0, dtype=np.float64).sum())
    if variance < 1e-60:
        raise SofiaError(f"rbm and autoencoder require rows with non-zero variance, got {variance:.3g}")
    return sample.mean(axis=0, dtype=np.float64).astype(np.float32), 2 * math.sqrt(min(width, 100) / variance)


class _Adam:
    """Adam with one step size per unit, so that training is invariant to rotations of the columns."""

    def __init__(self, layer: SigmoidLayer, rates: tuple[float, float, float]) -> None:
        self.parameters = [array.reshape(len(array), -1) for array in layer]
        self.momenta = [np.zeros_like(array) for array in self.parameters]
        self.second_moments = [np.zeros(len(array), np.float32) for array in layer]
        self.rates, self.step_count = rates, 0

    def update_parameters(self, gradients: list[SigmoidLayer], rate_factor: float) -> None:
        """Descend along the mean of the gradients, with weight decay."""
        self.step_count += 1
        for i, (first, *others) in enumerate(zip(*gradients)):
            for other in others:
                first += other
            values, decay = self.parameters[i], _WEIGHT_DECAY * len(gradients) if i == 0 else 0.0
            rate = rate_factor * self.rates[i] * math.sqrt(1 - 0.99**self.step_count)
            _apply_adam_update(
                values, first.reshape(values.shape), self.momenta[i], self.second_moments[i], rate, decay
            )


@kernel(fastmath=True)
def _apply_adam_update(
    values: FloatMatrix, gradients: FloatMatrix, momenta: FloatMatrix, second_moments: Floats, rate: float, decay: float
) -> None:
    for i in range(len(values)):
        squared_norm = f32(0)
        for j in range(values.shape[1]):
            gradient = gradients[i, j] + f32(decay) * values[i, j]
            momenta[i, j] += f32(0.1) * (gradient - momenta[i, j])
            squared_norm += gradient * gradient
        second_moments[i] += 0.01 * (squared_norm / values.shape[1] - second_moments[i])
        step = f32(rate / (math.sqrt(second_moments[i]) + 1e-8))
        for j in range(values.shape[1]):
            values[i, j] -= step * momenta[i, j]
