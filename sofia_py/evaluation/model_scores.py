"""A model's predictions for labelled rows, and their metrics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from sofia_py.evaluation.scores import Outcomes, extract_ground_truth
from sofia_py.io.sample import compute_random_keys
from sofia_py.io.source import Source
from sofia_py.linear.head import LinearHead
from sofia_py.model.model import DecisionRule, StoredModel
from sofia_py.model.prediction import compute_model_scores, require_head
from sofia_py.rows.block import Rows, require_labels
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_sparse
from sofia_py.runtime.errors import SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import DoubleMatrix, Ints
from sofia_py.runtime.memory import choose_copy_row_count
from sofia_py.runtime.progress import log

_MAX_SAMPLE_ROWS, _MAX_SAMPLE_BYTES = 10_000, 1 << 24  # A sample must be cheap to return from a cluster.
_ROW_BYTES, _SCORE_BYTES = 200, 64  # Bytes per row and per score, including the baselines.
_SCORES_PER_CHUNK = 1 << 18  # Calibration temporarily needs about 150 bytes per score.


@dataclass(frozen=True)
class ModelPredictions:
    head: LinearHead
    decision: DecisionRule
    truth: Outcomes
    scores: DoubleMatrix
    sample: Rows  # A sample of the rows, in the model's columns and in random order.
    sample_indices: Ints  # The index in `scores` of each row of `sample`.

    @cached_property
    def true_classes(self) -> Ints:
        """Each row's true class index, shape (n,). A label unknown to the head gets the class count."""
        class_labels, labels = self.head.labels, self.truth.labels
        return np.where(np.isin(labels, class_labels), np.searchsorted(class_labels, labels), len(class_labels))

    @cached_property
    def outcomes(self) -> Outcomes:
        head, positive = self.head, self.decision.positive_index
        if not head.classes:
            return replace(self.truth, predicted_values=head.scores_to_values(self.scores), objective=head.objective)
        chunks = np.array_split(self.scores, -(-self.scores.size // _SCORES_PER_CHUNK))
        probabilities = np.vstack(list(map(head.scores_to_probabilities, chunks)))
        predicted = self.decision.predict_classes(head, self.scores)
        if len(head.classes) > 2 or (self.true_classes == 2).any():
            classes = self.true_classes
            return replace(self.truth, true_classes=classes, predicted_classes=predicted, probabilities=probabilities)
        return replace(
            self.truth,
            true_classes=self.true_classes == positive,
            predicted_classes=predicted == positive,
            margins=self.scores[:, 0] * (2 * positive - 1),
            probabilities=probabilities[:, positive],
        )

    def compute_metrics(self) -> dict[str, Any]:
        """Return every applicable metric with its standard error, as `Outcomes.compute_metrics` does."""
        return self.outcomes.compute_metrics()


def draw_sample_indices(rows: Rows, candidates: Ints) -> Ints:
    """Return random indices into `candidates`, for as many of `rows` as fit the size limit of a sample."""
    sample_size = _choose_sample_size(rows.features.nbytes / len(rows))
    return np.random.default_rng(0).permutation(len(candidates))[:sample_size]


def _choose_sample_size(row_bytes: float) -> int:
    return min(choose_copy_row_count(row_bytes, _MAX_SAMPLE_BYTES), _MAX_SAMPLE_ROWS)


def validate_test_source(source: Source) -> int:
    """Return the number of test rows with non-zero weight. Call it before training, to report invalid rows early."""
    if not (row_count := source.sum_batches(_count_labelled_rows, int)):
        raise SofiaError(f"{source.name}: expected at least one test row with a non-zero weight, got 0")
    return row_count


def _count_labelled_rows(rows: Rows) -> int:
    rows = rows.drop_zero_weights()
    require_labels(rows)
    return len(rows)


def predict_test_rows(
    model: StoredModel,
    source: Source,
    row_count: int,
    memory: int = 1 << 30,
    baselines: Sequence[Callable[[Matrix], DoubleMatrix]] = (),
) -> tuple[ModelPredictions, list[DoubleMatrix]]:
    """Return the model's predictions for `source`, and each baseline's scores, shape (n, outputs), for the same rows.

    If the scores of all `row_count` rows exceed `memory` bytes, a random subset is scored.
    """
    head = require_head(model)
    fraction = max(memory, 1 << 24) / (row_count * (_ROW_BYTES + _SCORE_BYTES * len(head.biases)))
    score_batch = partial(_score_batch, model, baselines, row_count, fraction)
    parts: list[Any] = source.sum_batches(score_batch, list, model.scoring_rows)
    _, truths, score_lists, samples, sample_masks = zip(*sorted(parts, key=lambda part: part[0]))
    truth = Outcomes.from_parts(truths)
    if head.objective:
        head.objective.validate_labels(truth.labels.min(), source.name)
    scores, *baseline_scores = map(np.vstack, zip(*score_lists))
    if fraction < 1:
        log.info(
            f"{mark_setting('memory')} limits scoring to a random sample of %d of the %d test rows",
            len(scores),
            row_count,
        )
    if any(isinstance(sample.features, SparseMatrix) for sample in samples):  # Blocks may differ in layout.
        samples = tuple(replace(sample, features=as_sparse(sample.features)) for sample in samples)
    sample_indices = np.flatnonzero(np.concatenate(sample_masks))
    order = np.random.default_rng(0).permutation(len(sample_indices))
    sample = Rows.concatenate(samples)[order]
    predictions = ModelPredictions(head, model.decision, truth, scores, sample, sample_indices[order])
    if head.classes and len(unknown := truth.labels[predictions.true_classes == len(head.classes)]):
        log.warning(
            "%s: %d rows have a label absent from the training data%s; they count as errors",
            source.name,
            len(unknown),
            "" if model.columns.class_names else f", such as {unknown[0]:g}",
        )
    return predictions, baseline_scores


def _score_batch(
    model: StoredModel, baselines: Sequence[Callable[[Matrix], DoubleMatrix]], count: int, fraction: float, rows: Rows
) -> list[Any]:
    rows = rows.drop_zero_weights()
    require_labels(rows)
    keys = compute_random_keys(rows, 0, by_query=True) / 2.0**64
    rows = rows[np.flatnonzero(keys <= fraction)]
    if not len(rows):
        return []
    tile = model.columns.build_tile(rows)
    if model.exposure:
        model.exposure.extract_values(tile.matrix, rows)
    scores = [compute_model_scores(model, tile), *(baseline(tile.matrix) for baseline in baselines)]
    sample_fraction = _choose_sample_size(tile.matrix.nbytes / len(rows)) / count / min(fraction, 1)
    is_sampled = compute_random_keys(rows, 1) / 2.0**64 <= sample_fraction
    sample = replace(rows, features=tile.matrix)[np.flatnonzero(is_sampled)]
    return [(int(rows.positions[0]), extract_ground_truth(rows), scores, sample, is_sampled)]
