"""The interface of a stack's components: their features, held-out scores and refitted predictor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sofia_py.evaluation.summary import ComponentDescription
from sofia_py.features.dictionary import Dictionary
from sofia_py.features.encoders import ENCODERS
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.similarities import FusedSimilarities
from sofia_py.features.steps.base import Step
from sofia_py.fitting.folds import Fold
from sofia_py.fitting.labels import SampleWeights
from sofia_py.io.source import Source
from sofia_py.linear.examples import StreamedExamples, map_in_batches
from sofia_py.linear.head import LinearHead
from sofia_py.linear.iterative import LbfgsSolver
from sofia_py.linear.ridge import RidgeSolver
from sofia_py.rows.columns import ModelColumns, Tile
from sofia_py.rows.matrix import Matrix, as_dense
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, FloatMatrix


@dataclass(frozen=True)
class ComponentFeatures:
    """A weighted sum of feature maps with aligned centres, so that three kernels need no more weights than one."""

    maps: tuple[FeatureMap, ...]
    amplitudes: tuple[float, ...] = (1.0,)
    noise_variance: float | None = None  # The ridge penalty that metric learning estimated.
    shared_steps: tuple[Step, ...] = ()  # The steps that every map begins with.

    def __call__(self, matrix: Matrix) -> Matrix:
        """Return the features of `matrix`, with shape (rows, features)."""
        first_map = self.maps[0]
        if first_map.dictionary is None:
            return first_map.compute_codes(Tile(matrix))
        tile = FeatureMap(None, steps=self.shared_steps).apply_steps(Tile(matrix))
        shared_count = len(self.shared_steps)
        unshared_maps = [replace(feature_map, steps=feature_map.steps[shared_count:]) for feature_map in self.maps]
        if not all(self._similarities):
            return self._sum_weighted_codes([feature_map.transform_dense(tile) for feature_map in unshared_maps])
        return self.encode_coordinates(
            [as_dense(feature_map.apply_steps(tile).matrix) for feature_map in unshared_maps]
        )

    def copy_without_caches(self) -> ComponentFeatures:
        """Return a copy without cached centre layouts, which are too large to keep per fold and grid point."""
        maps = (replace(item, dictionary=item.dictionary and replace(item.dictionary)) for item in self.maps)
        return replace(self, maps=tuple(maps))

    def encode_coordinates(self, coordinates: Sequence[FloatMatrix]) -> FloatMatrix:
        """Return the (rows, centres) features, given the output of each map's steps."""
        if not all(self._similarities):
            encoders = [replace(feature_map, steps=()) for feature_map in self.maps]
            codes = [encoder.transform_dense(Tile(matrix)) for encoder, matrix in zip(encoders, coordinates)]
            return self._sum_weighted_codes(codes)
        features = np.zeros((len(coordinates[0]), self.centre_count), np.float32)
        for similarities, matrix, amplitude in zip(self._similarities, coordinates, self.amplitudes):
            assert similarities is not None
            similarities.add_features(matrix, amplitude, features)
        return features

    @cached_property
    def _similarities(self) -> list[FusedSimilarities | None]:
        return [FusedSimilarities.from_feature_map(feature_map) for feature_map in self.maps]

    def _sum_weighted_codes(self, codes: Sequence[Array]) -> Array:
        for matrix, amplitude in zip(codes, self.amplitudes):
            matrix *= amplitude
        for matrix in codes[1:]:
            np.add(codes[0], matrix, out=codes[0])
        return codes[0]

    @property
    def is_identity(self) -> bool:
        return self.maps[0].dictionary is None and not self.maps[0].steps

    @property
    def centre_count(self) -> int:
        return len(self.maps[0].dictionary or ())

    def describe_encoders(self) -> list[dict[str, Any]]:
        """Return each map's encoder name, amplitude and settings, for the summary."""
        return [
            {"encoder": ENCODERS.get_name(feature_map.encoder), "weight": amplitude} | vars(feature_map.encoder)
            for feature_map, amplitude in zip(self.maps, self.amplitudes)
            if feature_map.encoder is not None
        ]

    def truncate_centres(self, k: int) -> ComponentFeatures:
        """Return these features with only the first `k` centres, which are in random order."""
        if k >= self.centre_count or not self.centre_count:
            return self
        maps = (replace(item, dictionary=Dictionary(get_centres(item).dense_vectors[:k].copy())) for item in self.maps)
        return replace(self, maps=tuple(maps))

    def scale_gamma(self, factor: float) -> ComponentFeatures:
        """Return these features with each encoder's gamma multiplied by `factor`."""
        if factor == 1:
            return self
        maps = (replace(item, encoder=type(item.encoder)(item.encoder.gamma * factor)) for item in self.maps)  # type: ignore
        return replace(self, maps=tuple(maps))

    def to_inference_mode(self) -> ComponentFeatures:
        """Return the features for new rows, which need no out-of-fold encodings."""
        maps = (replace(item, steps=tuple(step.to_inference_step() for step in item.steps)) for item in self.maps)
        shared_steps = tuple(step.to_inference_step() for step in self.shared_steps)
        return replace(self, maps=tuple(maps), shared_steps=shared_steps)

    def prepend_steps(self, steps: tuple[Step, ...]) -> ComponentFeatures:
        """Return these features of the rows that `steps` give."""
        maps = tuple(replace(item, steps=steps + item.steps) for item in self.maps)
        return replace(self, maps=maps, shared_steps=steps + self.shared_steps)

    def expand_head(self, head: LinearHead) -> LinearHead:
        """Return the head on the concatenated maps that is equivalent to `head` on their weighted sum."""
        return replace(head, weights=np.vstack([head.weights * amplitude for amplitude in self.amplitudes]))


def get_centres(feature_map: FeatureMap) -> Dictionary:
    """Return the dictionary of a map that must have one."""
    assert feature_map.dictionary is not None
    return feature_map.dictionary


@dataclass(frozen=True)
class Predictor:
    """A fitted component: feature maps, and a linear head on them."""

    features: ComponentFeatures
    head: LinearHead
    description: ComponentDescription | None = None
    solver: RidgeSolver | LbfgsSolver | None = None  # Set until the head is fitted to the rows outside the sample.
    total_penalty: float = 0.0  # The solver's penalty, relative to the loss summed over all rows.

    def compute_scores(self, matrix: Matrix) -> DoubleMatrix:
        """Return the scores of `matrix`, with shape (rows, outputs)."""
        return np.asarray(map_in_batches(matrix, lambda rows: self.head.compute_scores(self.features(rows))))

    @property
    def is_multipass(self) -> bool:
        return self.solver is not None and self.solver.makes_passes

    def refit_on_source(self, source: Source, columns: ModelColumns, weights: SampleWeights) -> Predictor:
        """Return the predictor with its head fitted to every row of `source`, or itself if it has no solver."""
        if self.solver is None:
            return self
        mapper = None if self.features.is_identity else self.features
        self.solver.set_examples(StreamedExamples(source, weights.total_weight, columns, weights, mapper, weights.task))
        head = self.solver.solve_heads(self.total_penalty, [len(self.head.weights)])[0]
        self.solver.clear_examples()
        return replace(self, head=head, solver=None)


@dataclass(frozen=True)
class Component:
    """A candidate member of the stack, with its out-of-fold scores."""

    name: str  # Its key under "terms" in the JSON summary.
    folds: Sequence[Fold]  # The folds that were completed within the time budget.
    scores: DoubleMatrix  # Shape (rows of `folds` in order, outputs).
    refit: Callable[[], Predictor]  # Fits the component to the entire sample.
    fold_predictors: Sequence[Predictor] = ()  # The predictors that gave `scores`, if another component needs them.
    base_component: str | None = None  # The component whose residuals this one predicts, and so depends on.
    # The fraction by which it must reduce the stack's held-out error. By default any positive weight is enough,
    # since there are often too few held-out rows to show a real gain.
    min_gain: float = -1
    has_intercept: bool = True  # A stack needs at least one component that has one.
    weight_scale: float = 1.0  # Multiplies the prior of its stacking weight, which otherwise has a mean of 0.5.
