"""Free text: ridge regression on tf-idf features, whose out-of-fold scores join the other columns.

For each output and fold it minimises Σ weight × (target − bias − x·w)² + penalty × |w|² over the other folds' rows,
by conjugate gradients on the dual. One model covers all text columns, and a column's score is its part of the sum.
"""

from dataclasses import dataclass, replace

import numpy as np

from sofia_py.evaluation.limits import MAX_PENALTY_OUTPUTS
from sofia_py.fitting.budgets import estimate_text_score_bytes, get_max_text_scores
from sofia_py.fitting.labels import SampleWeights
from sofia_py.fitting.settings import FitSettings
from sofia_py.io.sample import RowSample
from sofia_py.model.prediction import get_class_names
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.matrix import SparseMatrix
from sofia_py.rows.tf_idf import TEXT_FOLD_COUNT, TextScores, TfIdf, assign_text_folds, hash_row_contents
from sofia_py.runtime.errors import mark_setting
from sofia_py.runtime.jit.array_types import DoubleMatrix, Doubles, FloatMatrix, Floats, Indices, Ints, i64, u64
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.jit.simd import add_scaled, load_four_lanes, store_vector
from sofia_py.runtime.memory import reserve_job_memory
from sofia_py.runtime.progress import log
from sofia_py.runtime.threads import map_in_order

_PENALTIES = 16 / 2.5 ** np.arange(8)  # From the strongest down. Each solution is the next one's warm start.
# Shrinkage increases squared error, but calibration undoes it. Classification therefore uses a stronger penalty.
_CLASS_PENALTY_FACTOR = 2.5
_MIN_GAIN = 0.002  # A weaker penalty converges more slowly, so it must reduce the error by this fraction.
_TOLERANCE = 0.02  # The dual residual relative to the targets, which is far below their noise.
_MAX_ITERATIONS = 100
_MIN_DISTINCT_FRACTION = 0.3  # With fewer distinct rows, new rows will repeat training rows too.


def add_text_scores(sample: RowSample, weights: SampleWeights, settings: FitSettings) -> RowSample:
    """Return the sample with additional columns: one out-of-fold score per text column and output."""
    schema, task = sample.columns.schema, weights.task
    if schema is None or not schema.text_columns:
        return sample
    vectorisers = list(map(TfIdf.from_column, schema.text_columns))
    rows = _subsample_rows(sample, vectorisers, settings)
    assert rows.documents is not None
    by_content = len(np.unique(hash_row_contents(rows))) >= _MIN_DISTINCT_FRACTION * len(rows)
    batches = [list(tf_idf.iter_feature_batches(texts)) for tf_idf, texts in zip(vectorisers, rows.documents.columns)]
    ridge = _DualRidge(batches, weights(rows) / (weights(rows).mean() or 1), assign_text_folds(rows, by_content))

    names = get_class_names(sample.columns, task.classes) if len(task.classes) > 2 else ["score"]
    max_scores = get_max_text_scores(schema.text_columns, settings.memory)
    if len(names) > max_scores:  # Each class then gets a random code.
        codes = np.random.default_rng(settings.seed).choice(np.array([-1, 1], np.float32), (len(names), max_scores))
        names, targets = [f"score {j + 1}" for j in range(max_scores)], codes[task.to_class_indices(rows.labels)]
    else:
        targets = task.compute_targets(rows.labels)
    targets = (targets - ridge.normalised_weights @ targets).T  # type: ignore[assignment]

    reserve_job_memory("the weight matrix of a text score", estimate_text_score_bytes(schema.text_columns))
    penalty, duals = ridge.choose_penalty(targets[:: -(-len(targets) // MAX_PENALTY_OUTPUTS)])
    penalty *= _CLASS_PENALTY_FACTOR if task.classes else 1
    starts = duals if len(duals) == len(targets) else [None] * len(targets)
    lane_count = len(targets) * TEXT_FOLD_COUNT
    text_scores = TextScores(
        tuple(np.empty((tf_idf.width, lane_count), np.float32) for tf_idf in vectorisers),
        tuple(np.empty(lane_count, np.float32) for _ in vectorisers),
        tuple(names),
        TEXT_FOLD_COUNT,
        by_content,
    )
    solutions = map_in_order(lambda job: ridge.compute_primal(ridge.solve_dual(*job, penalty)), zip(targets, starts))
    for index, solution in enumerate(solutions):  # Concatenating at the end would double the memory.
        lanes = slice(index * TEXT_FOLD_COUNT, (index + 1) * TEXT_FOLD_COUNT)
        for all_weights, all_biases, coefficients in zip(text_scores.weights, text_scores.biases, solution):
            all_weights[:, lanes], all_biases[lanes] = coefficients
    return replace(sample, columns=ModelColumns.from_schema(schema, text_scores))


def _subsample_rows(sample: RowSample, vectorisers: list[TfIdf], settings: FitSettings) -> Rows:
    """Return as many of the sample's rows as fit in memory with their tf-idf features and the solver's vectors."""
    rows, rng = sample.rows, np.random.default_rng(settings.seed)
    sketch = rows[np.arange(0, len(rows), -(-len(rows) // 200))].documents
    assert sketch is not None
    feature_bytes = sum(tf_idf(texts).nbytes / len(texts) for tf_idf, texts in zip(vectorisers, sketch.columns))
    max_rows = max(int(settings.memory / 2.5 / (64 * TEXT_FOLD_COUNT + feature_bytes)), 100)
    if max_rows < len(rows):
        rows = rows[np.sort(rng.choice(len(rows), max_rows, replace=False))]
    if len(rows) < sample.row_count:
        log.info(
            f"text is learned from %d of %d rows, limited by {mark_setting('memory')}", len(rows), sample.row_count
        )
    return rows


@dataclass(frozen=True)
class _DualRidge:
    """Ridge regression for all folds at once. Duals and scores have shape (documents, folds)."""

    batches: list[list[SparseMatrix]]  # For each text column, the features of consecutive batches of rows.
    weights: Doubles
    folds: Ints

    @property
    def normalised_weights(self) -> Doubles:
        return self.weights / (self.weights.sum() or 1)

    def choose_penalty(self, targets: DoubleMatrix) -> tuple[float, list[DoubleMatrix | None]]:
        """Return the penalty with the lowest out-of-fold error, and each target's duals for it."""
        duals: list[DoubleMatrix | None] = [None] * len(targets)
        best_penalty, best_error = float(_PENALTIES[0]), np.inf
        for penalty in _PENALTIES.tolist():
            solutions = list(map_in_order(lambda job: self.solve_dual(*job, penalty), zip(targets, duals)))  # noqa: B023
            scores = [self._multiply_gram(dual)[np.arange(len(self.folds)), self.folds] for dual in solutions]
            error = np.square(targets - scores).sum(axis=0) @ self.weights
            if not error < (1 - _MIN_GAIN) * best_error:
                break
            best_penalty, best_error, duals = penalty, error, list(solutions)
        return best_penalty, duals

    def solve_dual(self, target: Doubles, start: DoubleMatrix | None, penalty: float) -> DoubleMatrix:
        """Return S·a, where (S·K·S + penalty) a = S·target, and S holds the square roots of the training weights."""
        root_weights = np.sqrt(self.weights)[:, None] * (self.folds[:, None] != np.arange(TEXT_FOLD_COUNT))

        def multiply_system(vectors: DoubleMatrix) -> DoubleMatrix:
            return root_weights * self._multiply_gram(root_weights * vectors) + penalty * vectors

        residual = root_weights * target[:, None]
        threshold, solution = _TOLERANCE**2 * np.square(residual).sum(), np.zeros_like(root_weights)
        if start is not None:
            residual -= multiply_system(np.divide(start, root_weights, out=solution, where=root_weights > 0))
        direction, squares = residual.copy(), np.square(residual).sum(axis=0)
        for _ in range(_MAX_ITERATIONS):
            if squares.sum() <= threshold:
                break
            product = multiply_system(direction)
            step = squares / np.maximum((direction * product).sum(axis=0), 1e-300)
            solution += step * direction
            residual -= step * product
            old_squares, squares = squares, np.square(residual).sum(axis=0)
            direction = residual + squares / np.maximum(old_squares, 1e-300) * direction
        return root_weights * solution

    def compute_primal(self, duals: DoubleMatrix) -> list[tuple[FloatMatrix, Floats]]:
        """Return each text column's (features, folds) weights, and the biases that centre its scores."""
        coefficients = []
        for batches in self.batches:
            weights = self._compute_weights(batches, duals)
            means = self.normalised_weights @ _compute_scores(batches, weights)
            coefficients.append((weights, -means.astype(np.float32)))
        return coefficients

    def _multiply_gram(self, duals: DoubleMatrix) -> DoubleMatrix:
        """Return K·duals, where K is the Gram matrix of the centred rows."""
        column_scores = [_compute_scores(batches, self._compute_weights(batches, duals)) for batches in self.batches]
        scores = np.sum(column_scores, axis=0, dtype=np.float64)
        return scores - self.normalised_weights @ scores

    def _compute_weights(self, batches: list[SparseMatrix], duals: DoubleMatrix) -> FloatMatrix:
        centred = (duals - np.outer(self.normalised_weights, duals.sum(axis=0))).astype(np.float32)
        weights, start = np.zeros((batches[0].width, TEXT_FOLD_COUNT), np.float32), 0
        for batch in batches:
            _add_rows(batch.indptr, batch.indices, batch.values, centred[start:].ravel(), weights.ravel())
            start += len(batch)
        return weights


def _compute_scores(batches: list[SparseMatrix], weights: FloatMatrix) -> FloatMatrix:
    scores, start = np.zeros((sum(map(len, batches)), TEXT_FOLD_COUNT), np.float32), 0
    for batch in batches:
        _add_products(batch.indptr, batch.indices, batch.values, weights.ravel(), scores[start:].ravel())
        start += len(batch)
    return scores


# These two kernels hold the eight folds in two vectors of four lanes.
@kernel()
def _add_rows(indptr: Ints, indices: Indices, values: Floats, duals: Floats, weights: Floats) -> None:
    for i in range(len(indptr) - 1):
        low, high = load_four_lanes(duals, TEXT_FOLD_COUNT * i), load_four_lanes(duals, TEXT_FOLD_COUNT * i + 4)
        for entry in range(u64(indptr[i]), u64(indptr[i + 1])):
            offset, value = TEXT_FOLD_COUNT * i64(indices[entry]), values[entry]
            store_vector(weights, offset, add_scaled(load_four_lanes(weights, offset), low, value))
            store_vector(weights, offset + 4, add_scaled(load_four_lanes(weights, offset + 4), high, value))


@kernel()
def _add_products(indptr: Ints, indices: Indices, values: Floats, weights: Floats, scores: Floats) -> None:
    for i in range(len(indptr) - 1):
        low, high = load_four_lanes(scores, TEXT_FOLD_COUNT * i), load_four_lanes(scores, TEXT_FOLD_COUNT * i + 4)
        for entry in range(u64(indptr[i]), u64(indptr[i + 1])):
            offset, value = TEXT_FOLD_COUNT * i64(indices[entry]), values[entry]
            low = add_scaled(low, load_four_lanes(weights, offset), value)
            high = add_scaled(high, load_four_lanes(weights, offset + 4), value)
        store_vector(scores, TEXT_FOLD_COUNT * i, low)
        store_vector(scores, TEXT_FOLD_COUNT * i + 4, high)
