"""A sum of kernels with automatic relevance determination (ARD), and its gradients.

Each kernel has a scale and an input warp (an increasing, piecewise linear function) per column, and optionally a matrix
that mixes the columns. Arrays have a leading kernel axis, since NumPy's overhead dominates on a small batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sofia_py.evaluation.limits import MAX_MIXED_COLUMNS, SKETCH_ROWS
from sofia_py.features.distances.dense import (
    allocate_augmented_panels,
    augment_rows,
    compute_augmented_distances,
    store_augmented_centre,
)
from sofia_py.features.steps.base import Step
from sofia_py.features.steps.metric import InputWarp, LearnedMetric
from sofia_py.features.steps.scaling import compute_column_moments
from sofia_py.fitting.anonymity import smooth_rare_values
from sofia_py.fitting.kernel.leave_one_out import allocate_padded, mirror_lower_triangle
from sofia_py.fitting.plan import KernelSpec
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import Matrix, as_dense
from sofia_py.runtime.jit.array_types import Array, FloatMatrix, Floats, Ints, f32, i32, u64
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.jit.linalg import exp2
from sofia_py.runtime.jit.simd import PANEL_ROWS

# The quantiles of the knots. Those at 1% and 99% let a warp flatten outliers.
_QUANTILES = np.concatenate([[0, 0.01], np.arange(1, 12) / 12, [0.99, 1]])
_LOG2_E = math.log2(math.e)
# A column is irrelevant if it adds under a quarter of the average to the distances. Such columns are dropped only
# if they are the majority, since a few weak columns help on average.
_MIN_RELEVANCE, _MAX_RETAINED_FRACTION = 0.25, 0.5
_TILE_ROWS = 2 * PANEL_ROWS  # Their distances stay in the first-level cache until they are used.


class InputWarps:
    """The initial input warps, for a `scale` of "none", "standard", "rank" or "learned".

    A learned warp starts halfway between standardising and ranking.
    """

    def __init__(self, rows: FloatMatrix, scale: str, may_store_rows: bool = True) -> None:
        self.is_linear, self.is_learned = scale in ("none", "standard"), scale == "learned"
        quantiles = np.array([0, 1]) if self.is_linear else _QUANTILES
        # The extra knot lets each column's maximum start a segment.
        self.knots = np.empty((rows.shape[1], len(quantiles) + 1), np.float32)
        values = np.empty(self.knots.shape)
        for j in range(rows.shape[1]):
            column = np.sort(rows[:, j]).astype(np.float64)
            # Otherwise the last knots of all columns could reveal one extreme row.
            column = column if may_store_rows else smooth_rare_values(column)
            knots = np.unique(column[np.rint(quantiles * (len(column) - 1)).astype(int)])
            padding = np.minimum(np.arange(len(quantiles) + 1), len(knots) - 1)
            self.knots[j], values[j] = knots[padding], _compute_initial_warp(column, knots, scale)[padding]
        self.increments = np.diff(values).astype(np.float32)
        segment_indices = np.cumsum(np.diff(self.knots, prepend=self.knots[:, :1]) > 0, axis=1).astype(np.float32)
        # A value's position is the index of its segment, plus its fractional offset within it.
        self.positions = as_dense(InputWarp(self.knots, segment_indices).transform(Tile(rows)).matrix)
        # Gamma is relative to the total variance of the warped columns.
        warped = apply_warps(self.increments[None], self.positions[:SKETCH_ROWS])[0]
        self.variance = float(warped.var(0, np.float64).sum()) or 1.0


def _compute_initial_warp(column: Array, knots: Array, scale: str) -> Array:
    def standardise_values(values: Array) -> Array:
        return values / (np.interp(column, knots, values).std() or 1)

    if scale in ("none", "standard"):
        return knots if scale == "none" else standardise_values(knots)
    ranks = standardise_values(np.searchsorted(column, knots) + np.searchsorted(column, knots, "right"))
    if scale == "rank":
        return ranks
    # Standardising would make a rare indicator dominate every distance that it is part of.
    return np.array([0, 2]) if len(knots) == 2 else standardise_values(ranks + standardise_values(knots))


def _compute_segment_starts(increments: FloatMatrix) -> FloatMatrix:
    """Return each warp's value at each segment's start, offset to 0 in the middle for float32 precision."""
    starts = np.cumsum(increments, axis=-1) - increments
    return starts - starts[..., [(increments.shape[-1] - 1) // 2]]


def apply_warps(increments: Array, positions: FloatMatrix) -> Array:
    """Return the warped rows, of shape (kernels, rows, columns), for `increments` of (kernels, columns, segments)."""
    warped = np.empty((len(increments), *positions.shape), np.float32)
    for starts, kernel_increments, out in zip(_compute_segment_starts(increments), increments, warped):
        _warp_rows(positions, np.ascontiguousarray(starts), kernel_increments, out)
    return warped


@kernel()
def _warp_rows(positions: FloatMatrix, starts: FloatMatrix, increments: FloatMatrix, out: FloatMatrix) -> None:
    for i in range(len(positions)):
        for j in range(positions.shape[1]):
            segment = u64(i32(positions[i, j]))
            out[i, j] = starts[j, segment] + (positions[i, j] - f32(i32(segment))) * increments[j, segment]


def compute_increment_gradients(row_gradients: Array, positions: FloatMatrix, segment_count: int) -> Array:
    """Backpropagate zero-sum `row_gradients` through `apply_warps`. Return shape (kernels, columns, segments)."""
    gradients = np.zeros((len(row_gradients), positions.shape[1], segment_count), np.float32)
    for kernel_gradients, out in zip(row_gradients, gradients):
        _accumulate_gradients(positions, kernel_gradients, np.zeros_like(out), out)
    return gradients


@kernel()
def _accumulate_gradients(
    positions: FloatMatrix, gradients: FloatMatrix, segment_sums: FloatMatrix, out: FloatMatrix
) -> None:
    """An increment raises the rows of its own segment partly, and those of later segments fully."""
    for i in range(len(positions)):
        for j in range(positions.shape[1]):
            segment = u64(i32(positions[i, j]))
            segment_sums[j, segment] += gradients[i, j]
            out[j, segment] += (positions[i, j] - f32(i32(segment))) * gradients[i, j]
    for j in range(len(out)):
        suffix_sum = f32(0)
        for next_segment in range(out.shape[1] - 1, 0, -1):
            suffix_sum += segment_sums[j, next_segment]
            out[j, next_segment - 1] += suffix_sum


def fit_rank_warp(rows: Matrix, may_store_rows: bool) -> InputWarp:
    """Return a step that maps each column to its approximate rank, scaled to variance 1."""
    warps = InputWarps(as_dense(rows[:: -(-len(rows) // SKETCH_ROWS)]), "rank", may_store_rows)
    return InputWarp(warps.knots, compute_knot_values(warps.increments))


def compute_knot_values(increments: FloatMatrix) -> FloatMatrix:
    """Return each warp's value at its knots, with shape (columns, knots)."""
    starts = _compute_segment_starts(increments)
    return np.column_stack([starts, starts[:, -1]])


@dataclass(frozen=True)
class FittedKernel:
    """The steps into a kernel's coordinates, and its similarity function there."""

    steps: tuple[Step, ...]
    encoder: str = "rbf"
    gamma: float | None = None
    amplitude: float = 1.0


@dataclass(frozen=True)
class ForwardCache:
    """The intermediate results of `forward` that `backward` needs."""

    positions: FloatMatrix
    increments: Array
    scaled: Array
    embedded: Array  # Centred to a mean row of 0.
    similarities: Array  # This and the next are lower triangles.
    decay_rates: Array  # The negative derivatives of the similarities with respect to the squared distance.


class ArdKernels:
    """Similarity is amplitude · exp(−d²), or exp(−d), for distance d between rows of (warps × scales) @ mixing."""

    def __init__(self, specs: Sequence[KernelSpec], warps: InputWarps) -> None:
        self.specs, self.warps, width = specs, warps, len(warps.increments)
        self.mixing_indices = [j for j, spec in enumerate(specs) if spec.has_mixing and width <= MAX_MIXED_COLUMNS]
        scales = [math.log(spec.inverse_length_scale / math.sqrt(warps.variance)) for spec in specs]
        # The mixing is added to the identity matrix, and the other parameters are logarithms.
        self.parameters = {
            "amplitude": np.full(len(specs), -0.7, np.float32),
            "scales": np.array(scales, np.float32)[:, None].repeat(width, axis=1),
        }
        if warps.is_learned:
            self.parameters["increments"] = np.zeros((len(specs), *warps.increments.shape), np.float32)
        if self.mixing_indices:
            self.parameters["mixing"] = np.zeros((len(self.mixing_indices), width, width), np.float32)

    @property
    def amplitudes(self) -> Array:
        return np.exp(self.parameters["amplitude"])

    def embed_rows(self, positions: FloatMatrix) -> tuple[Array, Array, Array]:
        """Return the scaled increments, and the (kernels, rows, columns) coordinates before and after the mixing."""
        increments = self._compute_increments() * np.exp(self.parameters["scales"])[..., None]
        embedded = scaled = apply_warps(increments, positions)
        if self.mixing_indices:
            embedded = scaled.copy()
            embedded[self.mixing_indices] += scaled[self.mixing_indices] @ self.parameters["mixing"]
        return increments, scaled, embedded

    def forward(self, positions: FloatMatrix, system: FloatMatrix) -> ForwardCache:
        """Add the batch's similarities to the lower triangle of `system`, and return the cache for `backward`."""
        row_count, width = positions.shape
        increments, scaled, embedded = self.embed_rows(positions)
        similarities, decay_rates = np.empty((2, len(self.specs), row_count, row_count), np.float32)
        embedded = embedded - (np.full(row_count, 1 / row_count, np.float32) @ embedded)[:, None]
        augmented, origin = np.empty((row_count, width + 2), np.float32), np.zeros(width, np.float32)
        scratch = origin, augmented, allocate_augmented_panels(row_count, width), allocate_padded(_TILE_ROWS, row_count)
        for j, (spec, amplitude) in enumerate(zip(self.specs, self.amplitudes.tolist())):
            results = similarities[j], decay_rates[j], system
            _compute_similarities(embedded[j], amplitude, spec.encoder == "laplacian", *scratch, *results)
        return ForwardCache(positions, increments, scaled, embedded, similarities, decay_rates)

    def backward(self, cache: ForwardCache, similarity_gradient: FloatMatrix) -> dict[str, Array]:
        """Return each parameter's gradient, given the symmetric gradient of the similarities. Overwrites `cache`."""
        sums, totals = np.empty(cache.embedded.shape[:2], np.float32), np.empty(len(self.specs))
        for j, rates in enumerate(cache.decay_rates):
            totals[j] = _apply_chain_rule(similarity_gradient, cache.similarities[j], rates, sums[j])
        gradients = {"amplitude": totals}
        row_gradient = cache.decay_rates @ cache.embedded
        row_gradient -= cache.embedded * sums[..., None]
        row_gradient *= 4
        if self.mixing_indices:
            mixed_gradient = row_gradient[self.mixing_indices]
            gradients["mixing"] = cache.scaled[self.mixing_indices].mT @ mixed_gradient
            row_gradient[self.mixing_indices] += mixed_gradient @ self.parameters["mixing"].mT
        # The gradient with respect to the logarithm of each scaled increment.
        segment_count = cache.increments.shape[2]
        log_gradient = compute_increment_gradients(row_gradient, cache.positions, segment_count) * cache.increments
        gradients["scales"] = log_gradient.sum(axis=2)
        if "increments" in self.parameters:
            gradients["increments"] = (
                log_gradient - _normalise_increments(cache.increments) * gradients["scales"][..., None]
            )
        return gradients

    def drop_irrelevant_columns(self) -> tuple[Ints, float]:
        """Return the indices of the retained columns, and the amplitude that moves from the kernels to the noise.

        The prior keeps an irrelevant column's scale above 0. Hundreds of them separate all rows slightly, like noise.
        """
        unchanged = np.arange(len(self.warps.knots)), 0.0
        if self.mixing_indices:
            return unchanged
        variances = self._compute_variances()
        relevance, old_amplitude = self.amplitudes @ variances, self.amplitudes.sum()
        is_relevant = relevance >= _MIN_RELEVANCE * relevance.mean()
        if is_relevant.mean() > _MAX_RETAINED_FRACTION:
            return unchanged
        squares = 2 * variances[:, ~is_relevant].sum(axis=1)
        self.parameters["amplitude"] -= squares ** [1 if spec.encoder == "rbf" else 0.5 for spec in self.specs]
        return np.flatnonzero(is_relevant), float(old_amplitude - self.amplitudes.sum())

    def export_kernels(self, columns: Ints | slice = slice(None)) -> list[FittedKernel]:
        """Return the kernels on `columns`. Their steps preserve the total variance, and gamma absorbs the scale."""
        warps, kernels, amplitudes = self.warps, [], self.amplitudes.astype(np.float64)
        total_variances = self._compute_variances().sum(axis=1)
        knots = warps.knots[columns]  # An archive stores a shared array once.
        mixings = dict(zip(self.mixing_indices, self.parameters.get("mixing", ())))
        for j, (spec, increments) in enumerate(zip(self.specs, self._compute_increments())):
            squared_gamma = float(total_variances[j]) / warps.variance or 1.0
            scales = np.exp(self.parameters["scales"][j]) / np.float32(math.sqrt(squared_gamma))
            mixing = mixings[j] + np.eye(len(scales), dtype=np.float32) if j in mixings else None
            steps: tuple[Step, ...]
            if warps.is_linear:
                lows, spans = warps.knots[:, 0], np.ptp(warps.knots, axis=1)
                slopes = np.divide(increments[:, 0], spans, out=np.zeros_like(spans), where=spans > 0)
                means = lows + spans * warps.positions.mean(axis=0)
                steps = (LearnedMetric(means[columns], (scales * slopes)[columns], mixing),)
            else:
                steps = (
                    InputWarp(knots, compute_knot_values(increments[columns])),
                    LearnedMetric(np.zeros_like(scales[columns]), scales[columns], mixing),
                )
            gamma = squared_gamma if spec.encoder == "rbf" else math.sqrt(squared_gamma)
            kernels.append(FittedKernel(steps, spec.encoder, gamma, float(amplitudes[j] / amplitudes.sum())))
        return kernels

    def _compute_variances(self) -> Array:
        """Return the variances of the coordinates, with shape (kernels, columns)."""
        embedded = self.embed_rows(self.warps.positions[:SKETCH_ROWS])[2]
        return np.array([compute_column_moments(rows).variance for rows in embedded])

    def _compute_increments(self) -> Array:
        """Return the current increments. Learning redistributes them among segments, and preserves their sum."""
        increments = self.warps.increments
        if "increments" not in self.parameters:
            return np.broadcast_to(increments, (len(self.specs), *increments.shape))
        fractions = _normalise_increments(increments * np.exp(self.parameters["increments"]))
        return fractions * increments.sum(axis=1)[:, None]


def _normalise_increments(increments: Array) -> Array:
    return increments / np.maximum(increments.sum(axis=-1, keepdims=True), 1e-30)


@kernel(fastmath=True)
def _compute_similarities(
    rows: FloatMatrix,
    amplitude: float,
    is_laplacian: bool,
    origin: Floats,
    augmented: FloatMatrix,
    panels: FloatMatrix,
    squares: FloatMatrix,
    similarities: FloatMatrix,
    decay_rates: FloatMatrix,
    system: FloatMatrix,
) -> None:
    """Fill the lower triangles of the last three arguments. `augmented`, `panels` and `squares` are scratch space."""
    augment_rows(rows, origin, augmented)
    for i in range(len(rows)):
        store_augmented_centre(augmented[i], i, panels)
    for i in range(len(rows)):
        if i % _TILE_ROWS == 0:
            end = min(i + _TILE_ROWS, len(rows))
            compute_augmented_distances(augmented[i : i + _TILE_ROWS], panels, end, squares)
        square, similarity, rate, total = squares[i % _TILE_ROWS], similarities[i], decay_rates[i], system[i]
        if is_laplacian:
            for j in range(i + 1):
                distance = np.sqrt(square[j])
                similarity[j] = value = f32(amplitude) * exp2(f32(-_LOG2_E) * distance)
                # The constant rounds off the cusp, where the derivative is infinite.
                rate[j] = value / (f32(2) * distance + f32(0.01))
        else:
            for j in range(i + 1):
                similarity[j] = rate[j] = f32(amplitude) * exp2(f32(-_LOG2_E) * square[j])
        for j in range(i + 1):
            total[j] += similarity[j]
        rate[i] = 0


@kernel(fastmath=True)
def _apply_chain_rule(gradient: FloatMatrix, similarities: FloatMatrix, rates: FloatMatrix, sums: Floats) -> float:
    """Multiply `rates` by `gradient`, mirror them and sum their rows. Return the gradient of the log amplitude."""
    total = 0.0
    for i in range(len(rates)):
        upstream, similarity, rate, product, row_sum = gradient[i], similarities[i], rates[i], f32(0), f32(0)
        for j in range(i):
            rate[j] = value = rate[j] * upstream[j]
            product += similarity[j] * upstream[j]
            row_sum += value
            sums[j] += value
        sums[i], total = row_sum, total + 2 * product + similarity[i] * upstream[i]
    mirror_lower_triangle(rates)
    return total
