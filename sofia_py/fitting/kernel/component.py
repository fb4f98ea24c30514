"""The kernel component: a ridge head, penalised in the kernel's norm, on similarities to k-means centres."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from sofia_py.evaluation import limits
from sofia_py.evaluation.limits import MAX_ONE_HOT_LEVELS, MAX_TARGET_ENCODINGS
from sofia_py.features.dictionary import Dictionary, validate_dictionary_size
from sofia_py.features.encoders import ENCODERS
from sofia_py.features.encoders.base import Encoder, make_encoder
from sofia_py.features.encoders.distance import RbfEncoder
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.steps.base import Step
from sofia_py.features.steps.scaling import Standardize, compute_column_moments
from sofia_py.features.steps.tabular import RESERVED_SLOTS, TableEmbedding, assign_hash_folds, compute_level_slots
from sofia_py.fitting.additive.crosses import SampleCounter
from sofia_py.fitting.additive.selection import screen_columns
from sofia_py.fitting.anonymity import blend_rows
from sofia_py.fitting.budgets import TimeBudget
from sofia_py.fitting.component import Component, ComponentFeatures, get_centres
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.folds import Fold
from sofia_py.fitting.kernel.ard import FittedKernel, fit_rank_warp
from sofia_py.fitting.kernel.metric import JITTER, learn_kernels
from sofia_py.fitting.penalty_search import PenaltyTrial, make_solver, search_penalty
from sofia_py.fitting.plan import KernelPlan, MetricBudget
from sofia_py.fitting.settings import KERNEL_ENCODERS
from sofia_py.kmeans.settings import KMeansSettings
from sofia_py.kmeans.training import train_kmeans
from sofia_py.linear.examples import map_in_batches
from sofia_py.rows import MIN_GROUP_ROWS
from sofia_py.rows.columns import Tile
from sofia_py.rows.distinct import merge_duplicate_rows, sample_distinct_rows
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, as_sparse, lengths_to_offsets, stack_rows
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, Ints

_FOLD_COUNT = 5  # Target encoding is out-of-fold, so that a row's encoding does not depend on its label.
_PRIOR_ROWS = 10  # The prior weight, in rows, that shrinks a level's mean towards the overall mean.
_LLOYD_ITERATIONS = 3  # The centres only have to cover the rows.


def fit_kernel(data: TrainingData, plan: KernelPlan, folds: Sequence[Fold], time_budget: TimeBudget) -> Component:
    """Return the kernel component, with its penalty tuned on `folds`."""

    def learn_features(rows: TrainingData, deadline: float) -> ComponentFeatures:
        if len(folds) == 1 or not len(rows.held_out_rows):
            return learn_kernel_features(plan, rows, deadline)
        # These features only score one fold, so use the quick metric and no centres from the fold.
        quick_plan = replace(plan, metric_budget=MetricBudget(*limits.QUICK_METRIC_BUDGET))
        return learn_kernel_features(quick_plan, rows.select_training_rows(), deadline)

    return search_penalty(
        "centres", data, plan.head, learn_features, partial(make_kernel_trial, plan), folds, time_budget
    )


def learn_kernel_features(plan: KernelPlan, data: TrainingData, deadline: float) -> ComponentFeatures:
    """Return the features after learning encodings, kernels and centres, all without the held-out labels."""
    steps: tuple[Step, ...] = plan.groups.steps
    data = data.apply_steps(steps, plan.groups.levels)
    screening, data = screen_columns(data, plan.max_columns)
    steps += screening
    if data.levels is not None:
        steps += (learn_encoding(data.select_training_rows()),)
        data = data.apply_steps(steps[-1:])
    rng, noise = np.random.default_rng(plan.seed), None
    if plan.kernel_specs:
        selection, kernels, noise = learn_kernels(data.select_training_rows(), plan, rng, deadline)
        steps, data = steps + selection, data.apply_steps(selection)
    rows = data.matrix
    if data.unlabeled is not None:
        rows = stack_rows([rows, (as_sparse if isinstance(rows, SparseMatrix) else as_dense)(data.unlabeled)])
    if not plan.kernel_specs:
        kernels = [FittedKernel(_fit_scaling_steps(plan.head.scale, rows, data.may_store_rows))]
    dictionaries = _fit_centres(rows, kernels, plan.get_centre_count(rows.shape[1]), data.may_store_rows, rng)
    maps = tuple(
        FeatureMap(centres, _build_encoder(plan, kernel, centres), steps + kernel.steps)
        for kernel, centres in zip(kernels, dictionaries)
    )
    return ComponentFeatures(maps, tuple(kernel.amplitude for kernel in kernels), None if plan.gamma else noise, steps)


def make_kernel_trial(plan: KernelPlan, features: ComponentFeatures, data: TrainingData) -> PenaltyTrial:
    """Return a trial whose penalty is the kernel's norm, or an L2 penalty if the encoder is not a kernel."""
    if plan.encoder not in (None, *KERNEL_ENCODERS):
        return PenaltyTrial.from_features(plan.head, features, data)
    # A Gram matrix needs only one pass, so its features are computed batch by batch and not stored.
    stored = None if features.centre_count <= plan.head.max_gram_width else map_in_batches(data.matrix, features)
    solver = make_solver(plan.head, data, _compute_kernel_matrix(features), data.matrix if stored is None else stored)
    return PenaltyTrial(features, solver, 2 * (features.noise_variance or 0.5), stored)


def _fit_scaling_steps(scale: str, rows: Matrix, may_store_rows: bool) -> tuple[Step, ...]:
    if scale == "standard":
        return (Standardize.fit(compute_column_moments(rows)),)
    return (fit_rank_warp(rows, may_store_rows),) if scale == "rank" else ()


def _build_encoder(plan: KernelPlan, kernel: FittedKernel, centres: Dictionary) -> Encoder:
    name = plan.encoder or kernel.encoder
    if name not in KERNEL_ENCODERS:
        return make_encoder(name, centres)
    gamma = RbfEncoder.compute_default_gamma(centres) / 6  # This is 1 / the centres' mean squared distance.
    return ENCODERS[name](plan.gamma or kernel.gamma or (gamma if name == "rbf" else math.sqrt(gamma)))


def _fit_centres(
    matrix: Matrix, kernels: Sequence[FittedKernel], k: int, may_store_rows: bool, rng: np.random.Generator
) -> list[Dictionary]:
    """Return each kernel's centres, from k-means in their joint coordinates; or the distinct rows, if at most `k`.

    A k-means cluster may have a single row, so without `may_store_rows` each centre becomes a blend of the distinct
    rows nearest to it.
    """
    distinct_rows = sample_distinct_rows(matrix, k + 1, rng)
    validate_dictionary_size(min(k, len(distinct_rows)), matrix.shape[1] * len(kernels))
    scales = [_compute_kernel_weight(kernel) if len(kernels) > 1 else 1.0 for kernel in kernels]

    def embed_rows(rows: Matrix) -> Matrix:
        blocks = [FeatureMap(None, steps=kernel.steps).compute_codes(Tile(rows)) for kernel in kernels]
        return (
            blocks[0]
            if len(blocks) == 1
            else np.hstack([as_dense(block) * scale for block, scale in zip(blocks, scales)])
        )

    def sample_rows(count: int) -> Matrix:
        return map_in_batches(matrix[np.sort(rng.permutation(len(matrix))[:count])], embed_rows)

    vectors = as_dense(embed_rows(matrix[distinct_rows[:k]]))
    pool: Matrix = vectors
    if len(distinct_rows) > k:
        pool = sample_rows(max(limits.KMEANS_ROWS_PER_CENTRE * k, limits.MIN_KMEANS_ROWS))
        settings = KMeansSettings(k, optimiser="batch_kmeans", iterations=_LLOYD_ITERATIONS)
        vectors = train_kmeans(pool, settings, rng, Dictionary(vectors)).dense_vectors
    if not may_store_rows:
        pool = pool[merge_duplicate_rows(pool, None, rng)[0]]
        if len(pool) < MIN_GROUP_ROWS:  # The sample may have missed the rare rows among many duplicates.
            pool = embed_rows(matrix[sample_distinct_rows(matrix, MIN_GROUP_ROWS, rng)])
        blend_size = max(len(pool) // len(vectors), MIN_GROUP_ROWS)
        vectors = blend_rows(pool, Dictionary(pool).find_k_nearest(Tile(vectors), blend_size)[0])
    return [Dictionary(block / scale) for block, scale in zip(np.hsplit(vectors, len(kernels)), scales)]


def _compute_kernel_weight(kernel: FittedKernel) -> float:
    """Return the sensitivity of the summed similarity to this kernel's coordinates, which weights them in k-means."""
    assert kernel.gamma
    return math.sqrt(kernel.amplitude * (kernel.gamma if kernel.encoder == "rbf" else kernel.gamma**2))


def _compute_kernel_matrix(features: ComponentFeatures) -> Array:
    """Return the (centres, centres) similarities, with jitter on the diagonal."""
    centres = [get_centres(feature_map).dense_vectors for feature_map in features.maps]

    def compute_rows(indices: Array) -> Array:
        return features.encode_coordinates([vectors[indices] for vectors in centres])

    similarities = as_dense(map_in_batches(np.arange(features.centre_count), compute_rows))
    similarities.flat[:: features.centre_count + 1] += JITTER
    return similarities


def learn_encoding(data: TrainingData) -> TableEmbedding:
    """Return the step that imputes medians and encodes categories. `data` must contain only training rows."""
    assert data.levels is not None
    rows, numeric_columns = as_dense(data.matrix), np.flatnonzero(data.levels == 0)
    targets, folds = data.task.compute_targets(data.labels), assign_hash_folds(rows, _FOLD_COUNT)
    targets -= np.average(targets, axis=0, weights=data.weights)
    counter = SampleCounter(data.weights > 0, data.group_ids)
    categories, encodings = [], [np.empty((_FOLD_COUNT, 0))]
    for column in np.flatnonzero(data.levels):
        slot_count = data.levels[column] + RESERVED_SLOTS
        slots = compute_level_slots(rows[:, column], slot_count)
        # The target encoding of a rare level could be inverted to its labels, so it gets that of an unseen level.
        is_rare = counter.count_samples(slots, slot_count) < data.min_bin_samples
        encoding = _encode_levels(slots, slot_count, folds, targets * ~is_rare[slots, None], data.weights)
        categories += [column] * len(encoding)
        encodings += list(encoding)
    ascending = np.sort(rows.T[numeric_columns])  # Missing values sort last.
    present_counts = np.count_nonzero(~np.isnan(ascending), axis=1)
    return TableEmbedding(
        numeric_columns,
        np.nan_to_num(ascending[np.arange(len(numeric_columns)), (present_counts - 1) // 2]),  # The lower medians.
        numeric_columns[present_counts < len(rows)],
        np.array(categories, np.int64),
        lengths_to_offsets(np.array([encoding_table.shape[1] for encoding_table in encodings[1:]], np.int64)),
        np.ascontiguousarray(np.hstack(encodings), np.float32),
    )


def _encode_levels(levels: Ints, slot_count: int, folds: Ints, targets: DoubleMatrix, weights: Doubles) -> Array:
    """Return one-hot indicators, or target encodings and a log count, with shape (coordinates, folds, slots)."""
    observed = np.unique(levels)
    if len(observed) <= MAX_ONE_HOT_LEVELS:
        encoded = observed[1:] if len(observed) == 2 else observed
        indicators = np.arange(slot_count) == encoded[:, None]
        return np.repeat(indicators[:, None], _FOLD_COUNT, axis=1)

    def sum_out_of_fold(values: Doubles) -> Array:
        sums = np.bincount(folds * slot_count + levels, values, _FOLD_COUNT * slot_count).reshape(
            _FOLD_COUNT, slot_count
        )
        return sums.sum(axis=0) - sums

    counts = np.maximum(sum_out_of_fold(weights), 0)
    if targets.shape[1] > MAX_TARGET_ENCODINGS:
        sums = np.array([np.bincount(levels, weights * target, slot_count) for target in targets.T])
        sums = sums / np.sqrt(counts.mean(axis=0) + _PRIOR_ROWS)
        targets = targets @ np.linalg.eigh(sums @ sums.T)[1][:, -MAX_TARGET_ENCODINGS:]
    means = [sum_out_of_fold(weights * target) / (counts + _PRIOR_ROWS) for target in targets.T]
    return np.array([*means, np.log1p(counts)])
