"""The stored model: its columns, its feature maps, and an optional linear head that scores their features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.encoders import ENCODERS
from sofia_py.features.encoders.base import make_encoder
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.similarities import FusedSimilarities
from sofia_py.features.steps.base import Step, validate_indices
from sofia_py.features.steps.scaling import UnitRows
from sofia_py.linear.head import LinearHead, scores_to_classes
from sofia_py.linear.objective import Exposure
from sofia_py.model.feature_ranges import FeatureRanges
from sofia_py.model.intervals import ConformalIntervals
from sofia_py.rows.columns import ModelColumns, Tile
from sofia_py.rows.matrix import Matrix, SparseMatrix, multiply_matrix, normalise_rows, stack_columns
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import DoubleMatrix, FloatMatrix, Floats, Indices, Ints, f64, u64
from sofia_py.runtime.jit.decorators import kernel

_MAX_KERNEL_OUTPUTS = 4  # With more, BLAS multiplies dense features by the weights faster.
_BATCH_VALUES = 1 << 19
# A batch may have up to 16 times as many values to reach these row counts, which amortise its fixed costs.
_MIN_MAPPING_ROWS, _MIN_SCORING_ROWS = 128, 1024
_VALUES_PER_SCORE = 8  # Temporary values between a score and its formatted probability.


@dataclass(frozen=True)
class DecisionRule:
    """How a classifier's scores select a class."""

    positive_index: int = field(default=1, metadata={"key": "positive"})  # The positive class, if there are two.
    threshold: float | None = None  # The minimum probability to predict it. None selects the most probable class.

    def validate_classes(self, head: LinearHead) -> None:
        """Raise ValueError unless the rule applies to the classes of `head`."""
        if self.positive_index not in (0, 1):
            raise ValueError(f"positive_index must be 0 or 1, got {self.positive_index}")
        if self.threshold is not None and len(head.classes) != 2:
            raise ValueError(f"threshold requires 2 classes, got {len(head.classes)}")

    def predict_classes(self, head: LinearHead, scores: DoubleMatrix) -> Ints:
        """Return each row's index into `head.classes`: shape (rows,)."""
        if self.threshold is None:
            return scores_to_classes(scores)
        is_positive = head.scores_to_probabilities(scores)[:, self.positive_index] >= self.threshold
        return np.where(is_positive, self.positive_index, 1 - self.positive_index)


@dataclass(frozen=True)
class StoredModel:
    columns: ModelColumns
    maps: tuple[FeatureMap, ...]
    head: LinearHead | None = None
    dimensionality: int = 0  # The minimum width of a text model file.
    info: dict[str, Any] = field(default_factory=dict)  # Human-readable training information.
    decision: DecisionRule = field(default_factory=DecisionRule)
    intervals: ConformalIntervals | None = None
    feature_ranges: FeatureRanges | None = field(default=None, metadata={"key": "extent"})  # Of the training rows.
    # Each stored vector, and each category and word that is stored by name, derives from at least this many rows.
    min_source_rows: int = field(default=1, metadata={"key": "least_rows"})
    has_rare_hashes: bool = False  # Whether rarer categories and words are stored as hashes, instead of omitted.
    exposure: Exposure | None = None  # Its logarithm is added to the head's scores.

    @cached_property
    def terms(self) -> list[ScoreTerm]:
        return list(_build_score_terms(self.maps, len(self.columns), self.head.weights)) if self.head else []

    @cached_property
    def width(self) -> int:
        """The number of features."""
        return sum(feature_map.get_output_width(len(self.columns)) for feature_map in self.maps)

    @cached_property
    def working_width(self) -> int:
        """The peak number of values per row during mapping. A short row can expand to many kilobytes."""
        widths = (
            3 * (feature_map.get_nonzeros_per_row() or 0) or feature_map.get_output_width(len(self.columns))
            for feature_map in self.maps
        )
        return self._get_peak_width(sum(widths))

    @property
    def batch_rows(self) -> int:
        """The number of rows to map at a time."""
        return _choose_batch_rows(self.working_width, _MIN_MAPPING_ROWS)

    @cached_property
    def scoring_width(self) -> int:
        """The peak number of values per row during scoring, which does not store similarities."""
        return self._get_peak_width(sum(term.working_width for term in self.terms))

    def _get_peak_width(self, feature_count: int) -> int:
        dense_width = max(feature_map.get_max_dense_width(len(self.columns)) for feature_map in self.maps)
        return max(feature_count, dense_width, _VALUES_PER_SCORE * len(self.head.biases) if self.head else 0, 1)

    @property
    def scoring_rows(self) -> int:
        """The number of rows to predict at a time."""
        return _choose_batch_rows(self.scoring_width, _MIN_SCORING_ROWS)

    def estimate_layout_bytes(self, is_sparse: bool = False) -> int:
        """Return the peak bytes of all dictionaries when mapping dense or sparse rows."""
        return sum(feature_map.estimate_layout_bytes(is_sparse) for feature_map in self.maps)

    def validate_shapes(self) -> None:
        """Raise ValueError unless all shapes are consistent, so that no kernel can index out of bounds."""
        self.columns.validate_fields()
        if not self.maps:
            raise ValueError("maps must contain at least one feature map, got none")
        width = self.width
        for component in self.intervals, self.feature_ranges:
            if component is not None:
                component.validate_shapes(len(self.columns))
        if self.exposure is not None:
            validate_indices("exposure", np.array([self.exposure.column]), len(self.columns))
        if self.head is not None:
            self.head.validate_fields(width)
            self.decision.validate_classes(self.head)
            if any(feature_map.dictionary is not None and feature_map.encoder is None for feature_map in self.maps):
                raise ValueError("a dictionary has no encoder, which a model with a head requires")

    def get_single_dictionary(self) -> Dictionary:
        """Return the model's dictionary. Raise SofiaError unless it has one feature map, with a dictionary."""
        dictionary = self.maps[0].dictionary
        if len(self.maps) > 1 or dictionary is None:
            raise SofiaError("the model is not a single dictionary; use it with sofia-map or sofia-predict")
        return dictionary

    def to_spherical(self) -> StoredModel:
        """Return the model with its centres and its input rows scaled to unit norm."""
        dictionary, steps = self.get_single_dictionary(), self.maps[0].steps
        if dictionary.is_spherical:
            return self
        spherical = replace(
            dictionary, vectors=normalise_rows(dictionary.vectors), training=dictionary.training | {"spherical": True}
        )
        if UnitRows() not in steps[-1:]:
            steps += (UnitRows(),)
        return replace(self, maps=(replace(self.maps[0], dictionary=spherical, steps=steps),))

    def transform_sparse(self, tile: Tile) -> SparseMatrix:
        """Return the features as a sparse matrix of shape (rows, width)."""
        return stack_columns([feature_map.transform_sparse(tile) for feature_map in self.maps])

    def transform_dense(self, tile: Tile) -> FloatMatrix:
        """Return the features as a dense matrix of shape (rows, width)."""
        matrices = [feature_map.transform_dense(tile) for feature_map in self.maps]
        return matrices[0] if len(matrices) == 1 else np.concatenate(matrices, axis=1)

    def configure_encoder(self, encoder: str | None = None, **settings: Any) -> StoredModel:
        """Return the model with an encoder for every dictionary. Settings that are not None override the stored ones.

        Any override removes the head, which was fitted to different features.
        """
        flags = {name: value for name, value in settings.items() if value is not None}
        pruning = {option.name: flags.pop(option.name) for option in fields(FeatureMap) if option.name in flags}
        bases = (_resolve_default_mapping(feature_map, encoder, {*flags, *pruning}) for feature_map in self.maps)
        maps = tuple(replace(_configure_map_encoder(feature_map, encoder, flags), **pruning) for feature_map in bases)
        return replace(self, maps=maps, head=None if encoder or flags or pruning else self.head)


def _choose_batch_rows(width: int, min_rows: int) -> int:
    return max(_BATCH_VALUES // width, min(min_rows, 16 * _BATCH_VALUES // width), 1)


def _resolve_default_mapping(feature_map: FeatureMap, encoder: str | None, settings: set[str]) -> FeatureMap:
    """Return the map with its default mapping; or with no encoder, if `encoder` or `settings` select a formula."""
    if (default := feature_map.default_encoder) is None:
        return feature_map
    if encoder or settings & {"gamma", "threshold", "top_k"}:
        return replace(feature_map, encoder=None, keep_columns=False, default_encoder=None)
    feature_map = replace(feature_map, encoder=default, keep_columns=bool(feature_map.column_steps))
    return replace(feature_map, default_encoder=None) if settings - {"split"} else feature_map


def _configure_map_encoder(feature_map: FeatureMap, name: str | None, flags: dict[str, Any]) -> FeatureMap:
    dictionary, stored = feature_map.dictionary, feature_map.encoder
    if dictionary is None:
        return feature_map
    if stored is not None and name in (None, ENCODERS.get_name(stored)):
        if not flags:
            return feature_map
        name = ENCODERS.get_name(stored)
    name = name or ("rbf" if dictionary.method == "kmeans" else "natural")
    return replace(feature_map, encoder=make_encoder(name, dictionary, **flags))


class ScoreTerm:
    """One feature map and its weights, prepared for scoring. Leading steps shared with the previous map are skipped."""

    def __init__(self, feature_map: FeatureMap, weights: FloatMatrix, shared_count: int) -> None:
        self.shared_step_count, self.steps, self.weights = shared_count, feature_map.steps[shared_count:], weights
        self.encoding_map = encoding = replace(feature_map, steps=())
        self.encode = (
            encoding.transform_dense if encoding.splits_by_sign or encoding.is_pruned else encoding.compute_codes
        )
        self.similarities = FusedSimilarities.from_feature_map(feature_map)
        # The peak number of values per row during scoring.
        self.working_width = 3 * (feature_map.get_nonzeros_per_row() or 0) or len(weights)
        if self.similarities:
            self.working_width = len(feature_map.steps) * len(self.similarities.origin)

    def add_scores(self, step_outputs: list[Matrix], scores: DoubleMatrix) -> None:
        """Add this map's contribution to `scores`, of shape (rows, outputs).

        `step_outputs` holds the input rows and the output of each step of the previous map. It is updated for this map.
        """
        del step_outputs[self.shared_step_count + 1 :]
        for step in self.steps:
            step_outputs.append(step.transform(Tile(step_outputs[-1])).matrix)
        rows = step_outputs[-1]
        has_encoding = self.encoding_map.dictionary is not None or self.encoding_map.is_pruned
        if self.similarities and not isinstance(rows, SparseMatrix):
            self.similarities.add_scores(rows, self._transposed_weights, scores)
        elif isinstance(rows, SparseMatrix) and not has_encoding:
            _add_sparse_scores(rows.indptr, rows.indices, rows.values, self.weights, scores)
        else:
            self._add_encoded_scores(rows, scores)

    def _add_encoded_scores(self, rows: Matrix, scores: DoubleMatrix) -> None:
        features = self.encode(Tile(rows))
        if isinstance(features, SparseMatrix) or scores.shape[1] > _MAX_KERNEL_OUTPUTS:
            scores += multiply_matrix(features, self.weights)
        else:
            _add_dense_scores(features, self._transposed_weights, scores)

    @cached_property
    def _transposed_weights(self) -> FloatMatrix:
        return np.ascontiguousarray(self.weights.T)


def _build_score_terms(maps: Sequence[FeatureMap], input_width: int, weights: FloatMatrix) -> Iterator[ScoreTerm]:
    start, previous_steps = 0, tuple[Step, ...]()
    for feature_map in maps:
        width = feature_map.get_output_width(input_width)
        shared_step_count = sum(takewhile(bool, map(_is_same_step, previous_steps, feature_map.steps)))
        yield ScoreTerm(feature_map, weights[start : start + width], shared_step_count)
        start, previous_steps = start + width, feature_map.steps


def _is_same_step(first: Step, second: Step) -> bool:
    """Return whether two steps hold the same array objects, which an archive stores only once."""
    return type(first) is type(second) and all(
        getattr(first, field.name) is getattr(second, field.name) for field in fields(first)
    )


@kernel(fastmath=True)
def _add_dense_scores(features: FloatMatrix, weights: FloatMatrix, scores: DoubleMatrix) -> None:
    """Add `features` @ `weights`.T to `scores`. Unlike with BLAS, a row's score does not depend on the other rows."""
    for i in range(len(features)):
        for output in range(len(weights)):
            total = 0.0
            for j in range(features.shape[1]):
                total += f64(features[i, j]) * weights[output, j]
            scores[i, output] += total


@kernel(fastmath=True)
def _add_sparse_scores(
    indptr: Ints, indices: Indices, values: Floats, weights: FloatMatrix, scores: DoubleMatrix
) -> None:
    for i in range(len(scores)):
        row_scores, entries = scores[i], range(u64(indptr[i]), u64(indptr[i + 1]))
        if len(row_scores) == 1:
            total = 0.0
            for entry in entries:
                total += f64(values[entry]) * weights[indices[entry], 0]
            row_scores[0] += total
        else:
            for entry in entries:
                value, feature_weights = f64(values[entry]), weights[indices[entry]]
                for output in range(len(row_scores)):
                    row_scores[output] += value * feature_weights[output]
