"""Steps that turn a table's categories, missing values and text into numeric columns."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from sofia_py.features.steps.base import Step, validate_indices, validate_offsets, validate_shape
from sofia_py.rows.columns import ModelColumns, Tile
from sofia_py.rows.distinct import hash_rows
from sofia_py.rows.matrix import SparseMatrix, as_dense, as_sparse, lengths_to_offsets, stack_columns
from sofia_py.rows.schema import DAY_OF_YEAR, HOUR, WEEKDAY, Column
from sofia_py.rows.strings import Documents
from sofia_py.rows.tf_idf import TfIdf
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import FloatMatrix, Floats, Indices, Ints
from sofia_py.runtime.jit.decorators import kernel

_CYCLE_MIDPOINTS = {HOUR: 12, WEEKDAY: 3, DAY_OF_YEAR: 183}
RESERVED_SLOTS = 2  # A category's levels follow two slots: one for missing values, and one for unseen levels.


@dataclass(frozen=True)
class OneHot(Step):
    """One-hot encode categories, and impute missing numbers with the mean. Missing or unseen categories are all 0."""

    levels: Ints  # Each column's number of categories, or 0 for a numeric column.
    fill_values: Floats = field(metadata={"key": "fills"})

    @staticmethod
    def from_columns(columns: ModelColumns) -> OneHot | None:
        """Return the step for a table's columns, or None if `columns` has no schema."""
        if columns.schema is None:
            return None
        fill_values = [
            _CYCLE_MIDPOINTS[feature.cycle] if feature.cycle else feature.column.fill_value
            for feature in columns.features
        ]
        return OneHot(columns.level_counts, np.array(fill_values, np.float32))

    @cached_property
    def offsets(self) -> Ints:
        """Input column j becomes the output columns from `offsets[j]` up to `offsets[j + 1]`."""
        return lengths_to_offsets(np.maximum(self.levels, 1))

    def get_feature_names(self, columns: ModelColumns) -> list[str]:
        """Return the name of each output column, such as "age" or "colour=red"."""
        names = []
        for feature in columns.features:
            names += [f"{feature.name}={category}" for category in feature.column.categories] or [feature.name]
        return names

    def get_output_width(self, input_width: int) -> int:
        validate_shape("levels", self.levels, input_width)
        validate_shape("fill_values", self.fill_values, input_width)
        validate_indices("levels", self.levels, 2**24)
        return int(self.offsets[-1])

    def transform(self, tile: Tile) -> Tile:
        """Return dense rows, or sparse rows if the categories make most values zero."""
        rows, is_category, width = as_dense(tile.matrix), self.levels > 0, int(self.offsets[-1])
        values = np.where(np.isnan(rows), self.fill_values, rows)
        if not is_category.any():
            return replace(tile, matrix=values)
        is_valid_level = is_category & (rows >= 0) & (rows < self.levels)
        # A block of a wide table has millions of values, so work in place and in 32 bits.
        indices = np.where(is_valid_level, rows, 0).astype(np.uint32)
        indices += self.offsets[:-1].astype(np.uint32)
        np.copyto(values, is_valid_level, where=is_category)
        is_nonzero = values != 0
        matrix = SparseMatrix(
            lengths_to_offsets(is_nonzero.sum(axis=1)), indices[is_nonzero], values[is_nonzero], width
        )
        return replace(tile, matrix=as_dense(matrix) if width <= max(16, 4 * len(self.levels)) else matrix)


@dataclass(frozen=True)
class GatherColumns(Step):
    """Select columns into a dense matrix, collapsing each one-hot block into one column of levels."""

    targets: Ints  # The output column of each input column, or -1 to drop it.
    levels: Ints  # The 1-based level that each input column represents, or 0 if its value is copied.

    @staticmethod
    def from_indices(column_indices: Ints, width: int) -> GatherColumns:
        """Return the step that selects `column_indices` out of `width` columns."""
        targets = np.full(width, -1)
        targets[column_indices] = np.arange(len(column_indices))
        return GatherColumns(targets, np.zeros_like(targets))

    @cached_property
    def output_width(self) -> int:
        return int(self.targets.max(initial=-1)) + 1

    def get_output_width(self, input_width: int) -> int:
        validate_shape("targets", self.targets, input_width)
        validate_shape("levels", self.levels, input_width)
        validate_indices("targets", self.targets[self.targets >= 0], input_width)
        return self.output_width

    def transform(self, tile: Tile) -> Tile:
        rows = as_sparse(tile.matrix)
        table = np.zeros((len(rows), self.output_width), np.float32)
        _gather_columns(rows.indptr, rows.indices, rows.values, self.targets, self.levels, table)
        return Tile(table)


@kernel()
def _gather_columns(
    indptr: Ints, indices: Indices, values: Floats, targets: Ints, levels: Ints, table: FloatMatrix
) -> None:
    for i in range(len(table)):
        for entry in range(indptr[i], indptr[i + 1]):
            column = indices[entry]
            if targets[column] >= 0 and values[entry] != 0:
                table[i, targets[column]] = levels[column] if levels[column] else values[entry]


@dataclass(frozen=True)
class MaskColumns(Step):
    """Set some columns to 0, so that later steps do not depend on them and the other columns keep their indices."""

    columns: Ints

    def get_output_width(self, input_width: int) -> int:
        validate_indices("columns", self.columns, input_width)
        return input_width

    def transform(self, tile: Tile) -> Tile:
        if isinstance(tile.matrix, SparseMatrix):
            return replace(tile, matrix=tile.matrix.filter_entries(~np.isin(tile.matrix.indices, self.columns)))
        matrix = tile.matrix.copy()
        matrix[:, self.columns] = 0
        return replace(tile, matrix=matrix)


@dataclass(frozen=True)
class TableEmbedding(Step):
    """Map a table's rows to points: impute and flag missing numbers, and replace each level with its encodings.

    A row's target encoding must not depend on its own label. So in training `encodings` has one row per fold, and the
    hash of a row selects its fold.
    """

    numeric_columns: Ints = field(metadata={"key": "numbers"})  # Copied, with imputation.
    fill_values: Floats = field(metadata={"key": "fills"})
    indicator_columns: Ints = field(metadata={"key": "flagged"})  # These get a missing-value indicator.
    category_columns: Ints = field(metadata={"key": "categories"})  # The input column of each further output.
    slot_offsets: Ints = field(metadata={"key": "bounds"})  # Of each category column's slots in a row of `encodings`.
    encodings: FloatMatrix = field(metadata={"key": "positions"})

    def get_output_width(self, input_width: int) -> int:
        source_columns = np.concatenate([self.numeric_columns, self.indicator_columns, self.category_columns])
        validate_indices("source columns", source_columns, input_width)
        fold_count, slot_count = self.encodings.shape
        validate_shape("encodings", self.encodings, max(fold_count, 1), slot_count)
        validate_offsets("slot_offsets", self.slot_offsets, len(self.category_columns), slot_count, RESERVED_SLOTS)
        validate_shape("fill_values", self.fill_values, len(self.numeric_columns))
        return len(source_columns)

    def transform(self, tile: Tile) -> Tile:
        rows = as_dense(tile.matrix)
        width = len(self.numeric_columns) + len(self.indicator_columns) + len(self.category_columns)
        points = np.empty((len(rows), width), np.float32)
        _impute_numbers(rows, self.numeric_columns, self.fill_values, self.indicator_columns, points)
        fold_count = len(self.encodings)
        folds = assign_hash_folds(rows, fold_count) if fold_count > 1 else np.zeros(len(rows), np.int64)
        _encode_categories(rows, self.category_columns, self.slot_offsets, self.encodings, folds, points)
        return Tile(points)

    def to_inference_step(self) -> TableEmbedding:
        return self._inference_step

    @cached_property
    def _inference_step(self) -> TableEmbedding:
        """Cached, so that the feature maps which share this step also share its inference step."""
        return replace(self, encodings=self.encodings.mean(axis=0, keepdims=True))


@kernel()
def _impute_numbers(
    rows: FloatMatrix, numeric_columns: Ints, fill_values: Floats, indicator_columns: Ints, points: FloatMatrix
) -> None:
    for i in range(len(rows)):
        for j in range(len(numeric_columns)):
            value = rows[i, numeric_columns[j]]
            points[i, j] = value if value == value else fill_values[j]
        for j in range(len(indicator_columns)):
            points[i, len(numeric_columns) + j] = rows[i, indicator_columns[j]] != rows[i, indicator_columns[j]]


@kernel()
def _encode_categories(
    rows: FloatMatrix, category_columns: Ints, offsets: Ints, encodings: FloatMatrix, folds: Ints, points: FloatMatrix
) -> None:
    """Fill the last columns of `points` with encodings, looked up by the slots of `compute_level_slots`."""
    first = points.shape[1] - len(category_columns)
    for i in range(len(rows)):
        for j in range(len(category_columns)):
            level = rows[i, category_columns[j]]
            is_valid_level = 0 <= level < offsets[j + 1] - offsets[j] - RESERVED_SLOTS
            slot = int(level) + RESERVED_SLOTS if is_valid_level else int(level == level)
            points[i, first + j] = encodings[folds[i], offsets[j] + slot]


def compute_level_slots(levels: FloatMatrix | Floats, slot_counts: Ints | int) -> Ints:
    """Return each level's slot: 0 if missing, 1 if unseen, else the level plus RESERVED_SLOTS."""
    is_valid_level = (levels >= 0) & (levels < slot_counts - RESERVED_SLOTS)
    return np.where(is_valid_level, levels + RESERVED_SLOTS, ~np.isnan(levels)).astype(np.int64)


def assign_hash_folds(rows: FloatMatrix, fold_count: int) -> Ints:
    """Return a fold index for each row, from the hash of its values: shape (rows,)."""
    return (hash_rows(rows) % np.uint64(fold_count)).astype(np.int64)


@dataclass(frozen=True)
class AppendText(Step):
    """Append the tf-idf features of a table's text columns to its preprocessed columns."""

    columns: tuple[Column, ...]
    words: tuple[str, ...]  # For each feature: its word or word pair, if several documents have that.

    @staticmethod
    def from_documents(columns: list[Column], documents: Documents) -> AppendText:
        """Return the step for text `columns`, with feature names taken from `documents`."""
        words: list[str] = []
        for column, texts in zip(columns, documents.columns):
            words += TfIdf.from_column(column).find_feature_names(texts)
        return AppendText(tuple(columns), tuple(words))

    def get_output_width(self, input_width: int) -> int:
        text_width = sum(TfIdf.from_column(column).width for column in self.columns)
        if len(self.words) != text_width:
            raise ValueError(f"words must have length {text_width}, got {len(self.words)}")
        return input_width + len(self.words)

    def transform(self, tile: Tile) -> Tile:
        if tile.documents is None or len(tile.documents.columns) != len(self.columns):
            count = 0 if tile.documents is None else len(tile.documents.columns)
            raise SofiaError(
                f"the model is corrupt: its tf-idf step expects {len(self.columns)} text columns, got {count}"
            )
        matrices = [TfIdf.from_column(column)(texts) for column, texts in zip(self.columns, tile.documents.columns)]
        if tile.matrix.shape[1]:
            matrices.insert(0, as_sparse(tile.matrix))
        return Tile(stack_columns(matrices))
