"""The base class of column kinds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sofia_py.io.formats import arrow
from sofia_py.io.formats.arrow import ArrowArray
from sofia_py.io.formats.libsvm_writer import format_rows
from sofia_py.io.formats.line_segments import LineSegment
from sofia_py.io.formats.number_text import FULL_PRECISION
from sofia_py.rows.matrix import SparseMatrix
from sofia_py.rows.schema import Column, Schema
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.jit.array_types import Array, Doubles
from sofia_py.tables.statistics import ColumnProfile
from sofia_py.tables.table import ChunkColumn

CellReader = Callable[[Any], Sequence[float] | None]


@dataclass(frozen=True)
class FormattedColumn:
    """A column of a chunk as libsvm text, with masks of the cells that had no value to write."""

    segment: LineSegment
    is_missing: Array
    is_unseen: Array | None = None  # Marks the categories that are not in the schema.


@dataclass
class ColumnKind(ABC):
    """A schema column, with the code that infers, parses and formats it."""

    column: Column
    first_feature: int = 0  # The ID of its first feature in libsvm rows, or 0 if a model reads it.

    plural_name: ClassVar[str]  # The name of this kind in log messages.
    missing_value_message: ClassVar[str] = "filled in"  # Describes how libsvm rows encode missing values.
    has_numbers: ClassVar[bool] = False  # Whether a file's decimal mark and date formats apply.

    @staticmethod
    @abstractmethod
    def infer_column(profile: ColumnProfile) -> Column | None:
        """Return the schema column if the profiled cells are of this kind, and otherwise None."""

    @property
    def feature_count(self) -> int:
        """The number of features in libsvm rows."""
        return 1

    @abstractmethod
    def describe_column(self) -> str:
        """Return a description that follows the column's name in a sentence."""

    def describe_feature_range(self, default: str) -> str:
        """Return "features M to N" for libsvm output, and otherwise `default`."""
        last_feature = self.first_feature + self.feature_count - 1
        return f"features {self.first_feature} to {last_feature}" if self.first_feature else default

    @abstractmethod
    def parse_features(self, cells: ChunkColumn, max_value: float) -> list[Array]:
        """Return the values of `Column.features` and then of its cycles, with NaN for a missing value.

        Each array has shape (row_count,) or (row_count, k). A magnitude above `max_value` is a row error.
        """

    def make_cell_reader(self, schema: Schema) -> CellReader:
        """Return a function like `parse_features` for one Python value, without Arrow. It returns None if unsure."""
        return lambda cell: None

    @abstractmethod
    def format_libsvm(self, cells: ChunkColumn) -> FormattedColumn:
        """Return the cells as libsvm features."""

    def format_sparse_features(self, features: SparseMatrix, precision: int = FULL_PRECISION) -> LineSegment:
        """Return each row of `features` as libsvm text, numbered from `first_feature`."""
        no_labels = TextArray(np.zeros(len(features) + 1, np.int64), np.empty(0, np.uint8))
        text = format_rows(no_labels, features, self.first_feature, precision)
        ends = np.flatnonzero(is_end := text == ord("\n"))
        lines = TextArray(np.append(0, ends - np.arange(len(ends))), text[~is_end])
        return LineSegment(arrow.from_texts(lines), np.arange(len(features), dtype=np.int32))

    def read_documents(self, cells: ChunkColumn) -> TextArray | None:
        """Return the cells as documents, or None if this kind is not free text."""
        return None

    def parse_labels(self, cells: ChunkColumn) -> tuple[Doubles, ArrowArray]:
        """Return the labels, with shape (row_count,), and their text in libsvm rows."""
        raise NotImplementedError(f"label {self.column.name!r} must be numeric or categorical, got {self.plural_name}")
