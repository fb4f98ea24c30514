"""Hill climbing over the settings of the feature maps and VW's learning rate, scored by the emulated learner."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from sofia_py.features.encoders.distance import LocalEncoder, RbfEncoder
from sofia_py.features.feature_map import FeatureMap
from sofia_py.fitting.component import ComponentFeatures, get_centres
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.for_vw.learner import OnlineLearner, train_learners
from sofia_py.linear.examples import map_in_batches
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_sparse
from sofia_py.runtime.jit.array_types import DoubleMatrix, FloatMatrix, IndexMatrix
from sofia_py.runtime.progress import track_progress
from sofia_py.runtime.threads import map_in_order

MAX_NONZEROS = 300  # Of all kernels together. VW's time grows with this, and more gain little.
_INITIAL_NONZEROS = 90
_PASS_COUNTS = 1, 2, 4, 8, 15, 30, 60, 100
_MIN_PASSES = 2
# A trial makes no more passes than fit this many weight updates: while comparing maps, and for the selected map.
_MAX_SEARCH_UPDATES, _MAX_FINAL_UPDATES = 1e7, 8e7
FEATURE_THRESHOLD = 1e-9  # The squared gradients of much smaller features underflow in VW, which then skips the row.
_MAX_COLUMN_NONZEROS = 128  # The search ignores the rest of an unusually long row.
_BATCH_ROWS = 512
# The values that each field of a candidate may take.
_GRIDS: dict[str, tuple[Any, ...]] = {
    "gamma_multiplier": (0.25, 0.5, 1, 2, 4, 8, 16),
    "learning_rate": (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30),
    "nonzeros": (30, _INITIAL_NONZEROS, MAX_NONZEROS),
    "centre_fraction": (0.0625, 0.25, 1),
    "has_columns": (False, True),
    "has_all_kernels": (False, True),
}
# The fields to tune from each starting point, and then those to tune from the best result.
_STAGES = (
    ("learning_rate", "gamma_multiplier"),
    ("has_all_kernels", "has_columns", "nonzeros", "centre_fraction", "gamma_multiplier"),
)


class VwCandidate(NamedTuple):
    """The settings of the maps, and VW's learning rate."""

    is_local: bool  # Whether each row has its own bandwidth, instead of the kernels' gammas.
    learning_rate: float = 1
    gamma_multiplier: float = 1
    nonzeros: int = _INITIAL_NONZEROS
    centre_fraction: float = 1
    has_columns: bool = False
    has_all_kernels: bool = True  # Otherwise only the first, which is the smoothest.

    def build_kernel_maps(self, features: ComponentFeatures) -> list[FeatureMap]:
        """Return a map for each kernel as `sofia-map` will apply it, without out-of-fold encodings."""
        features = features.to_inference_mode().truncate_centres(
            math.ceil(self.centre_fraction * features.centre_count)
        )
        top_k = self.nonzeros // len(features.maps)
        if not self.has_all_kernels:
            features = replace(features, maps=features.maps[:1])
        if self.is_local:
            encoder = LocalEncoder(top_k, LocalEncoder.gamma * self.gamma_multiplier)
            return [replace(feature_map, encoder=encoder) for feature_map in features.maps]
        maps = features.scale_gamma(self.gamma_multiplier).maps
        return [replace(feature_map, threshold=FEATURE_THRESHOLD, top_k=top_k, shrink=True) for feature_map in maps]


class VwTrialResult(NamedTuple):
    loss: float  # The mean of the loss that VW minimises, on the held-out rows.
    passes: int
    scores: DoubleMatrix


@dataclass(frozen=True)
class CachedEncoder:
    """Encodes fixed rows under many candidates. It searches for each row's nearest centres only once."""

    features: ComponentFeatures
    column_map: FeatureMap | None
    matrix: Matrix
    _neighbours: dict[float, list[tuple[IndexMatrix, FloatMatrix]]] = field(default_factory=dict)

    def encode_rows(self, candidate: VwCandidate) -> SparseMatrix:
        """Return the features. Rows are padded with zeros to one length, and their indices are not sorted."""
        maps = candidate.build_kernel_maps(self.features)
        if candidate.centre_fraction not in self._neighbours:
            all_maps = candidate._replace(has_all_kernels=True).build_kernel_maps(self.features)
            count = MAX_NONZEROS // len(all_maps) + 1
            self._neighbours[candidate.centre_fraction] = [self._find_neighbours(item, count) for item in all_maps]
        blocks, width = [], 0
        for feature_map, (centres, distances) in zip(maps, self._neighbours[candidate.centre_fraction]):
            values = _encode_distances(feature_map, distances)
            blocks.append((centres[:, : values.shape[1]] + np.uint32(width), values))
            width += len(get_centres(feature_map))
        if candidate.has_columns and self.column_map:
            indices, values = _pad_rows(self._columns)
            blocks.append((indices + np.uint32(width), values))
            width += self._columns.width
        indices, values = map(np.hstack, zip(*blocks))
        return SparseMatrix(np.arange(len(values) + 1) * values.shape[1], indices.ravel(), values.ravel(), width)

    @cached_property
    def _columns(self) -> SparseMatrix:
        column_map = self.column_map
        assert column_map is not None
        return as_sparse(map_in_batches(self.matrix, lambda batch: column_map.transform_sparse(Tile(batch))))

    def _find_neighbours(self, feature_map: FeatureMap, count: int) -> tuple[IndexMatrix, FloatMatrix]:
        def search_batch(start: int) -> tuple[IndexMatrix, FloatMatrix]:
            tile = feature_map.apply_steps(Tile(self.matrix[start : start + _BATCH_ROWS]))
            centres, distances = get_centres(feature_map).find_k_nearest(tile, count)
            return centres.astype(np.uint32), distances

        centres, distances = zip(*map_in_order(search_batch, range(0, len(self.matrix), _BATCH_ROWS)))
        return np.vstack(centres), np.vstack(distances)


def _encode_distances(feature_map: FeatureMap, distances: FloatMatrix) -> FloatMatrix:
    """Return the map's features of the nearest centres, given their ascending squared `distances`."""
    encoder, top_k = feature_map.encoder, feature_map.top_k
    if isinstance(encoder, LocalEncoder):
        return encoder.encode_nearest_distances(distances)
    assert isinstance(encoder, RbfEncoder) and top_k
    codes = encoder.encode_squared_distances(distances[:, : top_k + 1].copy())
    cutoffs = codes[:, top_k:].max(axis=1, keepdims=True, initial=FEATURE_THRESHOLD)
    return np.maximum(codes[:, :top_k] - cutoffs, 0)


def _pad_rows(matrix: SparseMatrix) -> tuple[IndexMatrix, FloatMatrix]:
    """Return the indices and values of each row, padded with zeros: shapes (rows, the longest row's length)."""
    length = min(int(np.diff(matrix.indptr).max()), _MAX_COLUMN_NONZEROS)
    entries = matrix.indptr[:-1, None] + np.arange(length)
    is_stored = entries < matrix.indptr[1:, None]
    return matrix.indices.take(entries, mode="clip"), matrix.values.take(entries, mode="clip") * is_stored


@dataclass(frozen=True)
class VwFold:
    training: TrainingData  # In random order.
    validation: TrainingData
    training_encoder: CachedEncoder
    validation_encoder: CachedEncoder

    @staticmethod
    def from_rows(
        features: ComponentFeatures, column_map: FeatureMap | None, training: TrainingData, validation: TrainingData
    ) -> VwFold:
        """Return the fold. `features` must be learned without `validation`: a centre is unlike a new row."""
        make_encoder = partial(CachedEncoder, features, column_map)
        return VwFold(training, validation, make_encoder(training.matrix), make_encoder(validation.matrix))


class VwHillClimber:
    """A memoised coordinate search over `_GRIDS` for the candidate with the lowest held-out loss."""

    def __init__(self, folds: Sequence[VwFold], is_logistic: bool, deadline: float) -> None:
        self.folds, self.is_logistic, self.deadline = folds, is_logistic, deadline
        self.results: dict[VwCandidate, VwTrialResult] = {}
        self.scores_per_pass = sum(len(fold.training) for fold in folds) * folds[0].training.task.output_count
        # The limit is the same for every candidate, so that their losses are comparable.
        self.max_passes = _MAX_SEARCH_UPDATES / (self.scores_per_pass * _INITIAL_NONZEROS)

    def find_best_candidate(self, allows_local: bool, **fixed: Any) -> tuple[VwCandidate, VwTrialResult]:
        """Return the best candidate with the `fixed` fields, and its result."""
        first_fields, second_fields = ([name for name in names if name not in fixed] for names in _STAGES)
        starts = [VwCandidate(is_local=True, learning_rate=0.3)] if allows_local else []
        starts.append(VwCandidate(is_local=False, gamma_multiplier=2))
        with track_progress("tuning for VW", unit="map") as self.advance:
            optima = [self._tune_fields(start._replace(**fixed), first_fields) for start in starts]
            best = self._tune_fields(min(optima, key=self._get_loss), second_fields)
            if time.monotonic() < self.deadline:
                self.results, self.max_passes = {}, _MAX_FINAL_UPDATES / (self.scores_per_pass * best.nonzeros)
                best = self._tune_fields(best, ["learning_rate"])
        return best, self.results[best]

    def _tune_fields(self, candidate: VwCandidate, names: Sequence[str]) -> VwCandidate:
        """Return the candidate after moving each named field down or up its grid while the loss improves."""
        for name in names:
            grid = _GRIDS[name]
            index = grid.index(getattr(candidate, name))
            for values in grid[:index][::-1], grid[index + 1 :]:
                for value in values:
                    neighbour = candidate._replace(**{name: value})
                    if not self._get_loss(candidate) > self._get_loss(neighbour):
                        break
                    candidate = neighbour
                if getattr(candidate, name) != grid[index]:
                    break
        return candidate

    def _get_loss(self, candidate: VwCandidate) -> float:
        if candidate not in self.results:
            if self.results and time.monotonic() > self.deadline:
                return math.inf
            self.results[candidate] = self._evaluate_candidate(candidate)
            self.advance()
        return self.results[candidate].loss

    def _evaluate_candidate(self, candidate: VwCandidate) -> VwTrialResult:
        """Return the best result over increasing pass counts, stopping when the held-out loss no longer falls."""
        learners = [
            OnlineLearner(
                fold.training_encoder.encode_rows(candidate), fold.training, self.is_logistic, candidate.learning_rate
            )
            for fold in self.folds
        ]
        fold_rows = [fold.validation_encoder.encode_rows(candidate) for fold in self.folds]
        results: list[VwTrialResult] = []
        for passes in (count for count in _PASS_COUNTS if count <= max(self.max_passes, _MIN_PASSES)):
            train_learners(learners, passes)
            scores = np.vstack([learner.to_head().compute_scores(rows) for learner, rows in zip(learners, fold_rows)])
            result = VwTrialResult(self._compute_mean_loss(scores), passes, scores)
            if results and not result.loss < results[-1].loss:
                break
            results.append(result)
        return results[-1]

    def _compute_mean_loss(self, scores: DoubleMatrix) -> float:
        task = self.folds[0].validation.task
        targets = task.compute_loss_targets(np.concatenate([fold.validation.labels for fold in self.folds]))
        scores = (scores - task.centre) / task.scale
        losses = np.logaddexp(0, -targets * scores) if self.is_logistic else np.square(targets - scores)
        if task.objective:
            losses = task.objective.compute_losses(targets, np.exp(scores) if task.loss.has_log_link else scores)
        weights = np.concatenate([fold.validation.weights for fold in self.folds])
        return float(np.average(losses.sum(axis=1), weights=weights))
