"""Permutation importance and partial dependence: modify one column of a row sample, and predict again."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sofia_py.evaluation.limits import (
    MAX_RANKED_COLUMNS,
    MAX_SHUFFLED_ROWS,
    MIN_SHUFFLED_ROWS,
    QUICK_IMPORTANCE_ROWS,
    THOROUGH_IMPORTANCE_ROWS,
)
from sofia_py.features.steps.scaling import compute_column_moments
from sofia_py.model.model import StoredModel
from sofia_py.model.prediction import compute_model_scores, require_head
from sofia_py.rows import MIN_GROUP_ROWS
from sofia_py.rows.columns import Tile
from sofia_py.rows.distinct import compute_run_means
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, as_sparse, lengths_to_offsets, select_dense_columns
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, Floats, Ints
from sofia_py.runtime.progress import track_progress
from sofia_py.runtime.threads import map_in_order

_CURVE_ROWS, _CURVE_POINTS, _CURVE_LEVELS = 200, 25, 12


def compute_importances(
    model: StoredModel, matrix: Matrix, thorough: bool = False, force: bool = False
) -> dict[int, float]:
    """Return {column index: importance} in descending order, for rows of `matrix` that are in random order.

    Importance is the RMS change in the scores when a column is shuffled, relative to shuffling entire rows.
    A vector or text column is shuffled as a unit, and is keyed by its first index.
    The result is empty if there are too many columns to shuffle quickly, unless `force` is set.
    """
    width, head, groups = len(model.columns), require_head(model), model.columns.groups
    if not groups and len(model.maps) == 1 and model.maps[0].encoder is None and model.width == width:
        features = model.maps[0].compute_codes(Tile(matrix))
        changes = compute_column_moments(features).variance * np.square(head.weights, dtype=np.float64).sum(axis=1)
        return _rank_columns(changes / (head.compute_scores(features[:MAX_SHUFFLED_ROWS]).var(axis=0).sum() or 1))
    candidates = np.setdiff1d(np.arange(width), [j for members in groups.values() for j in members[1:]]).tolist()
    prediction_count = THOROUGH_IMPORTANCE_ROWS if thorough else QUICK_IMPORTANCE_ROWS
    row_count = min(prediction_count // max(len(candidates), 1), MAX_SHUFFLED_ROWS)
    if row_count < MIN_SHUFFLED_ROWS and not force:
        return {}
    rows = matrix[: max(row_count, MIN_SHUFFLED_ROWS)]
    scores = _compute_scores(model, rows)

    def measure_score_change(column: int) -> float:
        if column in groups:
            shuffled: Matrix = (dense := as_dense(rows).copy())
            dense[:, groups[column]] = np.roll(dense[:, groups[column]], 1, axis=0)
        else:
            shuffled = _replace_column(rows, column, np.roll(extract_column(rows, column), 1))
        return float(np.square(_compute_scores(model, shuffled) - scores).sum())

    changes = np.zeros(len(candidates))
    with track_progress("shuffling columns", len(candidates)) as advance:
        for j, score_change in enumerate(map_in_order(measure_score_change, candidates)):
            changes[j] = score_change
            advance()
    importances = _rank_columns(changes / (np.square(np.roll(scores, 1, axis=0) - scores).sum() or 1))
    return {candidates[j]: value for j, value in importances.items()}


def compute_score_correlations(model: StoredModel, matrix: Matrix) -> Doubles:
    """Return each column's absolute correlation with the scores, shape (d,), as a cheap substitute for importance.

    The two are equal for a linear model of independent columns.
    """
    rows, scores = as_sparse(matrix), _compute_scores(model, matrix)
    scores -= scores.mean(axis=0)
    values, row_indices = np.nan_to_num(rows.values), rows.get_row_indices()
    squares = sum(np.bincount(rows.indices, values * output[row_indices], rows.width) ** 2 for output in scores.T)
    scale = compute_column_moments(replace(rows, values=values)).scatter * np.square(scores).sum()
    return np.sqrt(np.divide(squares, scale, out=np.zeros(rows.width), where=scale > 0))


def _rank_columns(squared_importances: Doubles) -> dict[int, float]:
    order = np.argsort(-squared_importances, kind="stable")[:MAX_RANKED_COLUMNS]
    return dict(zip(order.tolist(), np.sqrt(squared_importances[order]).tolist()))


@dataclass(frozen=True)
class PartialDependence:
    """The mean prediction when one column is set to the same value in every row."""

    column: int
    grid_values: Floats  # Ascending values, or the most frequent levels. NaN comes last.
    mean_predictions: DoubleMatrix  # Per grid value: the predicted value, or each class's probability.
    # The RMS deviation in shape of the per-row curves from the mean curve, relative to that curve's variation.
    interaction_strength: float


def compute_partial_dependence(model: StoredModel, matrix: Matrix, columns: list[int]) -> Iterator[PartialDependence]:
    """Yield the partial dependence of the model on each of `columns`, for rows of `matrix` in random order."""
    head, rows = require_head(model), _select_representative_rows(model, matrix[: 10 * _CURVE_ROWS])

    def predict_with_value(column: int, point: float) -> Array:
        scores = _compute_scores(model, _replace_column(rows, column, np.full(len(rows), point, np.float32)))
        return head.scores_to_probabilities(scores) if head.classes else head.scores_to_values(scores)[:, None]

    for column in columns:
        values = extract_column(matrix, column)
        points = _choose_grid_values(values, bool(model.columns.level_counts[column]))
        if not len(points):
            continue
        curves = np.array(list(map_in_order(partial(predict_with_value, column), points)))
        means = curves.mean(axis=1)
        curves -= means[:, None]
        interaction = np.sqrt(curves.var(axis=0).mean() / (means.var(axis=0).mean() or np.inf))
        yield PartialDependence(column, points, means, float(interaction))


def _choose_grid_values(values: Floats, is_category: bool) -> Floats:
    """Return `PartialDependence.grid_values` for a column. Each is common to, or a mean of, `MIN_GROUP_ROWS` rows."""
    present = values[~np.isnan(values)]
    points, counts = np.unique(present, return_counts=True)
    is_common = counts >= MIN_GROUP_ROWS
    if is_category:
        points = points[is_common][np.argsort(-counts[is_common], kind="stable")[:_CURVE_LEVELS]]
    else:
        rare = np.repeat(points[~is_common], counts[~is_common])
        rare_means = compute_run_means(rare) if len(rare) >= MIN_GROUP_ROWS else rare[:0]
        smoothed = np.append(np.repeat(points[is_common], counts[is_common]), rare_means)
        points = np.unique(smoothed)
        if len(points) > _CURVE_POINTS:
            row_quantiles = np.unique(np.quantile(smoothed, np.linspace(0.01, 0.99, _CURVE_POINTS), method="nearest"))
            # If one value dominates the column, its effect shows only among the other distinct values.
            fractions = np.linspace(0, 0.99, _CURVE_POINTS - len(row_quantiles))
            tail_values = np.quantile(points, fractions, method="nearest")
            points = row_quantiles if 2 * len(row_quantiles) > _CURVE_POINTS else np.union1d(row_quantiles, tail_values)
    return np.append(points, [np.nan] if len(values) - len(present) >= MIN_GROUP_ROWS else []).astype(np.float32)


def _select_representative_rows(model: StoredModel, matrix: Matrix) -> Matrix:
    """Return rows evenly spaced in order of prediction. A random sample of that size might miss a rare class."""
    scores = _compute_scores(model, matrix)
    order = np.lexsort((scores.max(axis=1), scores.argmax(axis=1)))
    row_count = min(_CURVE_ROWS, len(order))
    return matrix[order[(2 * np.arange(row_count) + 1) * len(order) // (2 * row_count)]]


def extract_column(matrix: Matrix, column: int) -> Floats:
    """Return one column of `matrix` as a dense array, shape (n,)."""
    return select_dense_columns(matrix, np.array([column]))[:, 0]


def _compute_scores(model: StoredModel, matrix: Matrix) -> DoubleMatrix:
    return np.vstack([compute_model_scores(model, tile) for tile in Tile(matrix).split_rows(model.scoring_rows)])


def _replace_column(matrix: Matrix, column: int, values: Floats) -> Matrix:
    if not isinstance(matrix, SparseMatrix):
        changed = matrix.copy()
        changed[:, column] = values
        return changed
    remainder = matrix.filter_entries(matrix.indices != column)
    offsets: Ints = remainder.indptr[:-1] + np.diff(lengths_to_offsets(remainder.indices < column)[remainder.indptr])
    indices, entries = np.insert(remainder.indices, offsets, column), np.insert(remainder.values, offsets, values)
    return SparseMatrix(remainder.indptr + np.arange(len(remainder) + 1), indices, entries, matrix.width)
