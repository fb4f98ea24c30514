"""The neighbours component: the kernel component's residuals, kriged from each row's nearest training rows.

It captures detail that the centres are too few for, so the model's capacity grows with the row count. Unless rows may
be stored, its reference points are blends of rows, and their residuals are fitted by least squares.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sofia_py.evaluation import limits
from sofia_py.evaluation.summary import NeighboursDescription
from sofia_py.features.dictionary import Dictionary
from sofia_py.features.encoders.distance import LaplacianEncoder
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.steps.kriging import Kriging, apply_views, project_rows
from sofia_py.fitting.anonymity import blend_rows
from sofia_py.fitting.budgets import TimeBudget
from sofia_py.fitting.component import Component, ComponentFeatures, Predictor
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.folds import Fold
from sofia_py.kmeans.settings import KMeansSettings
from sofia_py.kmeans.training import train_kmeans
from sofia_py.linear.examples import map_in_batches
from sofia_py.linear.head import LinearHead
from sofia_py.rows import MIN_GROUP_ROWS
from sofia_py.rows.columns import Tile
from sofia_py.rows.distinct import sample_distinct_rows
from sofia_py.rows.matrix import SparseMatrix, as_dense, as_sparse, lengths_to_offsets, multiply_matrix
from sofia_py.runtime.jit.array_types import Array, FloatMatrix, Floats, Indices, IntMatrix, Ints
from sofia_py.runtime.jit.decorators import kernel as jit_kernel

_LLOYD_ITERATIONS = 3  # The inverted lists only speed up the search, so approximate centres are enough.
# This component takes megabytes and doubles the prediction time, so it must show a gain.
_MIN_GAIN = 1e-3
_TARGET_WEIGHT = 0.5  # The weight of the targets' distance, against the rows' distance, in choosing a blend's rows.
_MIN_RELATIVE_ERROR = 0.1  # A row seeds a blend in proportion to its squared residual, plus this fraction of the mean.
# The least-squares fit: its penalty, in rows, towards each blend's mean residual, and its conjugate gradient steps.
_PENALTY, _SOLVER_STEPS = 0.3, 10


def fit_neighbours(
    data: TrainingData, kernel: Component, seed: int, folds: Sequence[Fold], time_budget: TimeBudget
) -> Component:
    """Return the component that corrects the residuals of `kernel`."""
    scores = []
    for fold, predictor in zip(folds, kernel.fold_predictors):
        kriging = _fit_kriging(predictor, data.hold_out_fold(fold).select_training_rows(), seed)
        scores.append(kriging.compute_scores(data.matrix[fold.rows]))
        del kriging  # It holds every training row.

    def refit_component() -> Predictor:
        return _fit_kriging(kernel.refit(), data.select_training_rows(), seed)

    return Component(
        "neighbours", folds, np.vstack(scores), refit_component, base_component=kernel.name, min_gain=_MIN_GAIN
    )


def _fit_kriging(kernel: Predictor, data: TrainingData, seed: int) -> Predictor:
    features, rng = kernel.features.to_inference_mode(), np.random.default_rng(seed)

    # The Laplacian kernels set the range of a residual. Concatenate their coordinates, and reduce them by PCA.
    laplacians = [
        (feature_map.steps[len(features.shared_steps) :], feature_map.encoder.gamma, amplitude)
        for feature_map, amplitude in zip(features.maps, features.amplitudes)
        if isinstance(feature_map.encoder, LaplacianEncoder)
    ]
    metrics = tuple(steps for steps, _, _ in laplacians)
    total_amplitude = sum(amplitude for _, _, amplitude in laplacians)
    rows = data.apply_steps(features.shared_steps).matrix
    sketch = np.hstack(apply_views(metrics, rows[np.sort(rng.permutation(len(rows))[: limits.SKETCH_ROWS])]))
    inverse_lengths = [gamma * weight / total_amplitude * math.sqrt(len(laplacians)) for _, gamma, weight in laplacians]
    scales = np.repeat(inverse_lengths, sketch.shape[1] // len(metrics))
    variances, directions = np.linalg.eigh(np.atleast_2d(np.cov((sketch * scales).T, bias=True)))
    rank = min(max((variances > 1e-8 * variances[-1]).sum(), 1), limits.MAX_NEIGHBOUR_DIMENSIONS)
    projection = np.ascontiguousarray(scales[:, None] * directions[:, -rank:], np.float32)
    points = as_dense(map_in_batches(rows, lambda batch: project_rows(metrics, projection, batch)))

    task = data.task
    targets = task.compute_targets(data.labels)
    # Take one Newton step from the kernel's scores: a weighted least-squares fit to the working residuals.
    scores = task.standardise_scores(kernel.compute_scores(data.matrix))
    errors, _, hessians = task.loss.linearise(scores, task.compute_loss_targets(data.labels))
    residuals, data = (errors / hessians).astype(np.float32), replace(data, weights=data.weights * hessians[:, 0])
    noises = np.minimum((features.noise_variance or 1) / total_amplitude / data.weights, 1e6).astype(np.float32)
    step, order = _index_points(points, noises, rng)
    if data.may_store_rows:
        values = residuals[order]
    else:
        members = order[_choose_blends(step, targets[order], residuals[order], rng)]
        step, order = _index_points(blend_rows(points, members), noises[members].mean(axis=1), rng)
        values = _fit_values(step, points, residuals, data.weights, residuals[members[order]].mean(axis=1))
    head = LinearHead((values * task.scale).astype(np.float32), np.zeros(task.output_count), task.classes)
    feature_map = FeatureMap(None, steps=(*features.shared_steps, replace(step, views=metrics, projection=projection)))
    return Predictor(ComponentFeatures((feature_map,)), head, NeighboursDescription(len(values)))


def _index_points(points: FloatMatrix, noises: Floats, rng: np.random.Generator) -> tuple[Kriging, Ints]:
    """Return a step that krigs from `points` in √points inverted lists, and the order in which it stores them."""
    initial_centres = Dictionary(points[sample_distinct_rows(points, math.isqrt(len(points)), rng)])
    settings = KMeansSettings(len(initial_centres), optimiser="batch_kmeans", iterations=_LLOYD_ITERATIONS)
    centres = train_kmeans(points, settings, rng, initial_centres)
    list_indices = centres.find_nearest(Tile(points))[0]
    order = np.argsort(list_indices, kind="stable")
    offsets = lengths_to_offsets(np.bincount(list_indices, minlength=len(initial_centres)))
    search_sizes = min(limits.NEIGHBOUR_COUNT, len(points)), limits.CANDIDATES_PER_NEIGHBOUR
    identity = np.eye(points.shape[1], dtype=np.float32)
    return Kriging(((),), identity, points[order], centres.dense_vectors, offsets, noises[order], *search_sizes), order


def _choose_blends(step: Kriging, targets: Array, residuals: FloatMatrix, rng: np.random.Generator) -> IntMatrix:
    """Return the reference points that each blend combines, as indices of shape (blends, MIN_GROUP_ROWS).

    Blends are densest where the kernel is most wrong. Each takes those neighbours of a seed row that are nearest to it
    in both position and target, so that few blends straddle a class boundary.
    """
    points, errors = step.reference_points, np.square(residuals, dtype=np.float64).sum(axis=1)
    count = min(
        math.ceil(limits.BLENDS_PER_ROW * len(points)), limits.MAX_BLEND_VALUES // (points.shape[1] + targets.shape[1])
    )
    priorities = rng.exponential(size=len(points)) / (errors + _MIN_RELATIVE_ERROR * errors.mean() + 1e-300)
    seeds = np.sort(np.argsort(priorities, kind="stable")[:count])
    neighbours = step.find_neighbours(points[seeds]).astype(np.int64)

    def compute_relative_distances(vectors: Array) -> Array:
        distances = np.column_stack(
            [np.square(vectors[column] - vectors[seeds]).sum(axis=1) for column in neighbours.T]
        )
        return distances / (distances.mean(axis=1, keepdims=True) + 1e-30)

    distances = compute_relative_distances(points) + _TARGET_WEIGHT * compute_relative_distances(targets)
    return np.take_along_axis(neighbours, np.argsort(distances, axis=1, kind="stable")[:, :MIN_GROUP_ROWS], axis=1)


def _fit_values(
    step: Kriging, points: FloatMatrix, residuals: FloatMatrix, weights: Array, means: FloatMatrix
) -> Array:
    """Return the values at the reference points that best krig `residuals` at `points`, shrunk towards `means`."""
    features = as_sparse(map_in_batches(points, lambda batch: step.transform(Tile(batch)).matrix))
    values, row_weights = means.copy(), weights.astype(np.float32)[:, None]
    gradient = _multiply_transposed(features, row_weights * (residuals - multiply_matrix(features, values)))
    direction, squares = gradient.copy(), np.square(gradient).sum(axis=0)
    for _ in range(_SOLVER_STEPS):
        product = _multiply_transposed(features, row_weights * multiply_matrix(features, direction))
        product += _PENALTY * direction
        step_sizes = squares / np.maximum((direction * product).sum(axis=0), 1e-30)
        values += step_sizes * direction
        gradient -= step_sizes * product
        old_squares, squares = squares, np.square(gradient).sum(axis=0)
        direction = gradient + squares / np.maximum(old_squares, 1e-30) * direction
    return values


def _multiply_transposed(matrix: SparseMatrix, vectors: FloatMatrix) -> FloatMatrix:
    """Return matrixᵀ @ vectors, with shape (matrix columns, vector columns)."""
    products = np.zeros((matrix.width, vectors.shape[1]), np.float32)
    _add_transposed_products(matrix.indptr, matrix.indices, matrix.values, vectors, products)
    return products


@jit_kernel()
def _add_transposed_products(
    indptr: Ints, indices: Indices, values: Floats, vectors: FloatMatrix, out: FloatMatrix
) -> None:
    for i in range(len(vectors)):
        for entry in range(indptr[i], indptr[i + 1]):
            for j in range(vectors.shape[1]):
                out[indices[entry], j] += values[entry] * vectors[i, j]
