"""Validation folds: which rows are held out, and how candidates are compared on them.

Held-out rows should be as independent of the training rows as new rows are, so duplicates and groups are not split.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sofia_py.evaluation import limits
from sofia_py.evaluation.split import ValidationSplit
from sofia_py.fitting.backtests import get_unit_start_times, make_rolling_windows, select_backtest_rows
from sofia_py.fitting.settings import BacktestWindow
from sofia_py.linear.examples import get_max_batch_rows
from sofia_py.linear.head import fit_calibration
from sofia_py.linear.task import PredictionTask
from sofia_py.rows.block import Rows, are_class_labels
from sofia_py.rows.distinct import hash_rows
from sofia_py.runtime.errors import SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, Ints


@dataclass(frozen=True)
class Fold:
    """Rows that are held out together."""

    rows: Ints
    labels: Doubles
    weights: Doubles  # For scoring.
    excluded_rows: Ints | None = None  # For a backtest only: other rows that must not be trained on.
    all_labels: Doubles | None = None  # Overrides the labels of all rows for this fold, as after detrending.
    base_scores: DoubleMatrix | None = None  # For all rows. The additive model fits what these do not explain.

    @property
    def is_backtest(self) -> bool:
        return self.excluded_rows is not None

    @staticmethod
    def concatenate(folds: Sequence[Fold]) -> Fold:
        """Return one fold with the rows, labels and weights of `folds`, in order."""
        fields = zip(*((fold.rows, fold.labels, fold.weights) for fold in folds))
        return Fold(*map(np.concatenate, fields))

    def compute_errors(self, task: PredictionTask, scores: DoubleMatrix) -> Doubles:
        """Return each row's weighted loss; for classes, the Brier score, which is less noisy than accuracy."""
        if not task.loss.is_quadratic:
            losses = task.loss(task.standardise_scores(scores), task.compute_loss_targets(self.labels))[0]
            return self.weights * losses[:, 0]
        if not task.classes:
            return self.weights * np.square(task.transform_labels(self.labels) - scores[:, 0])
        classes, batch_size = task.to_class_indices(self.labels), get_max_batch_rows(task.output_count)
        calibration, errors = fit_calibration(scores, classes, self.weights), []
        for start in range(0, len(classes), batch_size):
            residuals = calibration.compute_probabilities(scores[start : start + batch_size])
            residuals[np.arange(len(residuals)), classes[start : start + batch_size]] -= 1
            errors.append(np.square(residuals).sum(axis=1))
        return self.weights * np.concatenate(errors)


def compute_excess_error(errors: Doubles, reference: Doubles, margin: float) -> float:
    """Return the mean of `errors - reference`, plus `margin` standard errors of that mean."""
    differences = errors - reference
    return float(differences.mean() + margin * differences.std() / math.sqrt(len(differences)))


def split_rows(
    rows: Rows,
    fold_count: int | None,
    rng: np.random.Generator,
    validation_row_count: int = 0,
    windows: Sequence[BacktestWindow] = (),
) -> ValidationSplit:
    """Return the folds: the last `validation_row_count` rows if any, else backtests if rows have times, else random."""
    row_count, record_ids, queries = len(rows), assign_record_ids(rows), rows.hash_queries()
    kind = "random" if record_ids.max() + 1 == row_count else "copies"
    units = record_ids  # Rows of one unit go to the same fold.
    if rows.groups is not None:
        kind, units = "group", _factorise_keys(rows.groups)
    elif queries.any():
        kind, units = "query", _factorise_keys(np.where(queries, queries, record_ids.astype(np.uint64)))
    elif rows.times is None and (entities := _assign_entities(rows)) is not None:
        kind, units = "group", _merge_partitions(entities, record_ids)
    if validation_row_count:
        excluded_rows = [] if rows.times is None else [np.empty(0, np.int64)]  # With times, the file is one backtest.
        start = row_count - validation_row_count
        return ValidationSplit("file", [np.arange(start, row_count)], units, record_ids, start, excluded_rows)
    if not units.any():
        if rows.groups is not None:
            raise SofiaError(f"validation requires at least 2 groups, got 1 group for all {row_count} rows")
        kind, units = "random", np.arange(row_count)
    if rows.times is not None:
        times = get_unit_start_times(rows.times, units if kind != "copies" else np.arange(row_count))
        backtest_count = fold_count or limits.DEFAULT_BACKTEST_COUNT
        folds, excluded_rows = select_backtest_rows(times, windows or make_rolling_windows(times, backtest_count))
        subject = "groups that begin early" if kind == "group" else "early rows or periods"
        if not folds:
            alternative = ""
            if rows.groups is not None:
                alternative = f"{mark_setting('group')} to predict later rows of the same groups, or "
            raise SofiaError(
                f"{mark_setting('time')} requires a backtest, but the {row_count} rows have too few {subject}; "
                f"omit {alternative}{mark_setting('time')} to validate on rows of the same period"
            )
        warnings: tuple[str, ...] = ()
        if len(folds) < (fold_count or 2):
            shortfall = f"{len(folds)} of {backtest_count} backtests"
            warnings = (f"too few {subject}: the choices and intervals rest on only {shortfall}",)
        return ValidationSplit("time", folds, units, record_ids, row_count, excluded_rows, warnings=warnings)
    if fold_count is None and not _needs_cross_validation(rows.labels, units):
        sample_count = int(units.max()) + 1 if kind == "group" else row_count  # A group's rows are not independent.
        stride = max(limits.HOLDOUT_STRIDE, sample_count // limits.MAX_HELD_OUT_ROWS)
        is_held_out = _assign_stratified_folds(rows.labels, units, stride, rng) == stride // 2
        folds = [np.flatnonzero(_add_absent_classes(is_held_out, rows.labels, units))]
    else:
        fold_indices = _assign_stratified_folds(rows.labels, units, fold_count or limits.DEFAULT_FOLD_COUNT, rng)
        folds = [np.flatnonzero(fold_indices == index) for index in np.unique(fold_indices)]
    return ValidationSplit(kind, folds, units, record_ids, row_count)


def estimate_max_folds(rows: Rows) -> int:
    """Return an upper bound on the fold count that `split_rows` chooses, without finding groups."""
    is_iid = rows.groups is None and rows.times is None and not rows.hash_queries().any()
    is_iid = is_iid and _assign_entities(rows) is None
    is_small = len(rows) <= limits.MAX_RARE_CLASS_FOLD_ROWS
    units = assign_record_ids(rows) if is_small else np.arange(len(rows))
    is_holdout = is_iid and not _needs_cross_validation(rows.labels, units)
    return 1 if is_holdout else limits.DEFAULT_FOLD_COUNT


def _needs_cross_validation(labels: Array, units: Ints) -> bool:
    if units.max() < limits.MIN_HOLDOUT_SPLIT_GROUPS:
        return True
    label_counts = np.unique(labels, return_counts=True)[1]
    is_regression = len(label_counts) > limits.MAX_CLASS_LIKE_LABELS
    has_rare_class = len(label_counts) == 2 and label_counts.min() < limits.RARE_CLASS_ROWS
    # The rows of one unit are not independent, so it is the units that must be enough.
    min_units = limits.MIN_REGRESSION_SPLIT_ROWS if is_regression else limits.MIN_HOLDOUT_SPLIT_ROWS
    return bool(has_rare_class or units.max() + 1 < min_units) and len(labels) <= limits.MAX_RARE_CLASS_FOLD_ROWS


def assign_record_ids(rows: Rows) -> Ints:
    """Return an id for each row, which duplicates of one record share.

    Rows of low-cardinality columns can be equal by coincidence. New rows will then equal them too, so they are not
    duplicates. This is assumed if very many rows are identical, or if most rows repeat with different labels.
    """
    row_count, ids = len(rows), _factorise_keys(hash_rows(rows.features))
    if 2 * ids.max() < row_count:
        order = np.argsort(ids, kind="stable")
        label_differs = (np.diff(rows.labels[order]) != 0)[np.diff(ids[order]) == 0]
        random_mismatch_rate = np.mean(np.random.default_rng(0).permutation(rows.labels) != rows.labels)
        if label_differs.sum() / max(row_count - ids.max() - 1, 1) > random_mismatch_rate / 4:
            return np.arange(row_count)
    is_common = np.bincount(ids)[ids] > max(10, row_count // 50)
    return _factorise_keys(np.where(is_common, row_count + np.arange(row_count), ids))


def _assign_entities(rows: Rows) -> Ints | None:
    """Return an index for each row that rows with the same ID cell share, or None unless a table's IDs repeat."""
    if rows.schema is None or rows.ids is None:
        return None
    from sofia_py.tables.cells import is_missing

    _, first_rows, entities, counts = np.unique_all(rows.ids.compute_hashes())
    is_shared = counts > 1
    for entity in np.flatnonzero(is_shared):
        is_shared[entity] = not is_missing(rows.ids.get_bytes(first_rows[entity]).decode(errors="replace"))
    if not is_shared.any():
        return None
    return np.where(is_shared[entities], first_rows[entities], np.arange(len(rows)))


def _merge_partitions(first: Ints, second: Ints) -> Ints:
    """Return a unit for each row, such that rows with an equal index in `first` or in `second` have the same unit."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    row_count = len(first)
    graph = coo_array((np.ones(row_count), (first, row_count + second)), (2 * row_count, 2 * row_count))
    return _factorise_keys(connected_components(graph, directed=False)[1][first])


def _factorise_keys(keys: Array) -> Ints:
    """Return an id for each key, numbered from 0 in order of first occurrence."""
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_rows))[inverse]


def _add_absent_classes(is_held_out: Array, labels: Doubles, units: Ints) -> Array:
    """Return the mask with one more unit for each class that it lacks, so that tuning cannot ignore a rare class."""
    classes, counts = np.unique(labels, return_counts=True)
    if not are_class_labels(classes, counts):
        return is_held_out
    for label in np.setdiff1d(classes, labels[is_held_out]):
        class_units = np.unique(units[labels == label])
        if len(class_units) >= limits.DEFAULT_FOLD_COUNT:  # A smaller class needs every unit for training.
            is_held_out = is_held_out | (units == class_units[0])
    return is_held_out


def _assign_stratified_folds(labels: Array, units: Ints, fold_count: int, rng: np.random.Generator) -> Ints:
    """Return each row's fold index. Units are sorted by size and label, and then assigned round-robin."""
    unit_sizes, first_rows = np.bincount(units), np.unique(units, return_index=True)[1]
    order = np.lexsort((rng.random(len(unit_sizes)), labels[first_rows], np.log2(unit_sizes).astype(int)))
    return (np.argsort(order) % fold_count)[units]
