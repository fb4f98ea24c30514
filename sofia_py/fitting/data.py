"""The training data that components receive, and the detection of one-hot blocks among its columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sofia_py.evaluation.limits import MAX_METRIC_COLUMNS
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.steps.base import Step
from sofia_py.features.steps.tabular import GatherColumns, MaskColumns
from sofia_py.fitting.folds import Fold
from sofia_py.linear.examples import map_in_batches
from sofia_py.linear.task import PredictionTask
from sofia_py.rows import MIN_GROUP_ROWS
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns, Tile
from sofia_py.rows.matrix import Matrix, as_sparse, compute_nonzero_fractions
from sofia_py.runtime.jit.array_types import Array, Doubles, Ints

_MIN_LEVELS = 3
_MIN_DENSITY = 0.5  # The minimum non-zero fraction of a one-hot block, or of a numeric column among word counts.


@dataclass(frozen=True)
class TrainingData:
    """The rows that a fit is tuned on."""

    task: PredictionTask
    matrix: Matrix
    labels: Doubles
    weights: Doubles
    # Each column's category count, or 0 if numeric. Only tables have these, and missing values.
    levels: Ints | None = None
    held_out_rows: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # Excluded from training.
    unlabeled: Matrix | None = None  # Additional rows for k-means.
    may_store_rows: bool = True  # Whether the model may contain single rows or rare values.
    may_store_rare_categories: bool = True  # Whether a category of fewer than MIN_GROUP_ROWS rows may have an effect.
    group_ids: Ints | None = None  # Set if the rows come in many groups, and new rows will be of new groups.
    input_weight: float | None = None  # The total weight of the input, if these rows are only a sample of it.
    times: Doubles | None = None  # Set if the fit is validated by backtests.

    @staticmethod
    def from_rows(task: PredictionTask, columns: ModelColumns, rows: Rows) -> TrainingData:
        """Return the data with weights scaled to mean 1. `rows` must already be in `columns`."""
        weights = np.ones(len(rows)) if rows.weights is None else rows.weights / rows.weights.mean()
        return TrainingData(task, rows.features, rows.labels, weights, columns.level_counts if columns.schema else None)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: Ints) -> TrainingData:
        held_out_rows = np.flatnonzero(np.isin(indices, self.held_out_rows))
        return replace(
            self,
            matrix=self.matrix[indices],
            labels=self.labels[indices],
            weights=self.weights[indices],
            held_out_rows=held_out_rows,
            group_ids=None if self.group_ids is None else self.group_ids[indices],
            times=None if self.times is None else self.times[indices],
        )

    def hold_out_fold(self, fold: Fold) -> TrainingData:
        """Return the same rows, with those of `fold` marked as held out."""
        held_out_rows = fold.rows if fold.excluded_rows is None else np.concatenate([fold.rows, fold.excluded_rows])
        labels = self.labels if fold.all_labels is None else fold.all_labels
        return replace(self, held_out_rows=held_out_rows, labels=labels)

    @property
    def training_weights(self) -> Doubles:
        """The weights with 0 for held-out rows, which avoids copying the other rows."""
        weights = self.weights.copy()
        weights[self.held_out_rows] = 0
        return weights

    @property
    def min_bin_samples(self) -> int:
        """The number of independent samples that a bin or a category needs before it gets its own estimate."""
        return 1 if self.may_store_rows and self.group_ids is None else MIN_GROUP_ROWS

    @property
    def has_group_labels(self) -> bool:
        """Whether the rows of each group share one label, so that they add nothing to one random row of it."""
        if self.group_ids is None:
            return False
        group_labels = np.empty(self.group_ids.max() + 1)
        group_labels[self.group_ids] = self.labels
        return np.array_equal(group_labels[self.group_ids], self.labels)

    def mask_columns(self, steps: Sequence[MaskColumns]) -> TrainingData:
        """Return the data with the columns that `steps` name set to 0."""
        return self.apply_steps(steps, self.levels)

    def select_training_rows(self) -> TrainingData:
        """Return a copy of the rows that are not held out and have a non-zero weight."""
        return self[np.flatnonzero(self.training_weights)]

    def apply_steps(self, steps: Sequence[Step], levels: Ints | None = None) -> TrainingData:
        """Return the data transformed by `steps`. `levels` describes the output columns."""
        if not steps:
            return self

        def transform_batch(matrix: Matrix) -> Matrix:
            return FeatureMap(None, steps=tuple(steps)).compute_codes(Tile(matrix))

        unlabeled = None if self.unlabeled is None else map_in_batches(self.unlabeled, transform_batch)
        return replace(self, matrix=map_in_batches(self.matrix, transform_batch), levels=levels, unlabeled=unlabeled)


@dataclass(frozen=True)
class ColumnGroups:
    """A view of numbered features as a table, in which each one-hot block is one categorical column."""

    width: int
    levels: Ints | None = None  # See `TrainingData.levels`.
    steps: tuple[GatherColumns, ...] = ()  # These turn the rows into the table.
    is_complete: bool = True  # Whether every input column is mapped to the table.

    @staticmethod
    def from_data(data: TrainingData) -> ColumnGroups:
        """Return the groups, without reading labels. If there are too many for a metric, omit the sparse ones."""
        width = data.matrix.shape[1]
        if data.levels is not None or not width:
            return ColumnGroups(width, data.levels)
        densities = compute_nonzero_fractions(data.matrix)
        starts = _find_block_starts(data.matrix, densities)
        block_widths = np.diff(starts, append=width)
        is_retained = np.add.reduceat(densities, starts) >= _MIN_DENSITY * (len(starts) > MAX_METRIC_COLUMNS)
        if is_retained.sum() == width:
            return ColumnGroups(width)
        targets = np.repeat(np.where(is_retained, is_retained.cumsum() - 1, -1), block_widths)
        levels = (np.arange(width) - np.repeat(starts, block_widths) + 1) * np.repeat(block_widths > 1, block_widths)
        level_counts = np.where(block_widths > 1, block_widths + 1, 0)[is_retained]
        step = GatherColumns(targets, levels)
        table_levels = level_counts if level_counts.any() else None
        return ColumnGroups(len(level_counts), table_levels, (step,), bool(is_retained.all()))

    def get_group_indices(self, width: int) -> Ints:
        """Return the table column of each of the `width` input columns, or -1 if it is omitted."""
        return self.steps[0].targets if self.steps else np.arange(width)


def _find_block_starts(matrix: Matrix, densities: Array) -> Ints:
    """Return the first column of each block: a single column, or a run of mutually exclusive 0/1 columns."""
    width = len(densities)
    # `conflicts[j]` is the nearest earlier column that is ever non-zero in the same row as column j.
    conflicts, is_binary = np.full(width, -1), np.ones(width, bool)
    for start in range(0, len(matrix), 1024):
        rows = as_sparse(matrix[start : start + 1024])
        is_binary[rows.indices[(rows.values != 0) & (rows.values != 1)]] = False
        if not is_binary.any():
            return np.arange(width)
        rows = rows.filter_entries(rows.values != 0)
        adjacent = np.flatnonzero(np.diff(rows.get_row_indices()) == 0)
        np.maximum.at(conflicts, rows.indices[adjacent + 1], rows.indices[adjacent].astype(np.int64))
    conflicts[~(is_binary & np.roll(is_binary, 1))] = width
    run_starts = [0]
    for column, conflict in enumerate(conflicts.tolist()[1:], 1):
        if conflict >= run_starts[-1]:
            run_starts.append(column)
    block_widths = np.diff(run_starts, append=width)
    is_block = (block_widths >= _MIN_LEVELS) & (np.add.reduceat(densities, run_starts) >= _MIN_DENSITY)
    return np.union1d(run_starts, np.flatnonzero(np.repeat(~is_block, block_widths)))
