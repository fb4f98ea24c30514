"""Vector columns, whose cells are lists of numbers of one length, such as embeddings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from sofia_py.io.formats.diagnostics import describe_overflow
from sofia_py.rows.matrix import as_sparse
from sofia_py.rows.schema import EMPTY, FEATURE, MAX_VECTOR_LENGTH, VECTOR, Column, Schema
from sofia_py.runtime.errors import SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Array
from sofia_py.tables.cells import TEXT, quote_text
from sofia_py.tables.heuristics import make_abridged_vector_error
from sofia_py.tables.kinds.base import CellReader, ColumnKind, FormattedColumn
from sofia_py.tables.statistics import LOW_CARDINALITY, ColumnProfile
from sofia_py.tables.table import ChunkColumn
from sofia_py.tables.vectors import NO_VECTOR, cast_to_float32, is_abridged, split_vectors

_MIN_MODAL_LENGTH_FRACTION = 0.9  # Short lists with less uniform lengths are sets of codes.


class VectorKind(ColumnKind):
    """A column with one feature per vector element."""

    plural_name = "vectors"

    @staticmethod
    def infer_column(profile: ColumnProfile) -> Column | None:
        column, statistics, fill = profile.column, profile.statistics, profile.settings.fill or 0.0
        if (max_length := max([column.length, *statistics.vector_lengths])) > MAX_VECTOR_LENGTH:
            reason = f"has a vector of length {max_length}, but the limit is {MAX_VECTOR_LENGTH}"
            raise SofiaError(f"column {quote_text(column.name)} {reason}; save the vectors as a .npy matrix")
        if profile.is_declared:
            return replace(column, kind=VECTOR if column.length else EMPTY, fill_value=fill)
        lengths = statistics.vector_lengths
        has_text = column.role == FEATURE and TEXT in profile.type_counts
        if has_text and is_abridged(statistics.cell_types[TEXT].example[2]):
            raise make_abridged_vector_error(profile)
        if column.role != FEATURE or 2 * lengths.total() <= profile.type_counts.total():
            return None
        length, count = lengths.most_common(1)[0]
        # Cells are counted only for short lists, which may be ranges such as [0, 10] or sets of codes.
        if statistics.cell_counts is not None:
            are_ranges = length <= 2 and len(statistics.cell_counts) <= min(LOW_CARDINALITY, statistics.row_count / 2)
            if length == 1 or are_ranges or count < _MIN_MODAL_LENGTH_FRACTION * lengths.total():
                return None
        return replace(column, kind=VECTOR, length=length, fill_value=fill)

    @property
    def feature_count(self) -> int:
        return self.column.length

    def describe_column(self) -> str:
        return f"is {self.describe_feature_range('a vector')}: {self.feature_count} numbers"

    def parse_features(self, cells: ChunkColumn, max_value: float) -> list[Array]:
        lengths, entries = split_vectors(cells.cells, cells.cell_parser.missing)
        numbers, is_complete = cast_to_float32(entries), lengths == self.feature_count
        if is_complete.all():
            vectors = numbers.reshape(-1, self.feature_count)
        else:
            cells.reject_rows(~is_complete & (lengths != 0), lambda row: self._describe_error(lengths[row]))
            vectors = np.full((len(lengths), self.feature_count), np.nan, np.float32)
            vectors[is_complete] = numbers[is_complete.repeat(np.maximum(lengths, 0))].reshape(-1, self.feature_count)
        if not -max_value <= vectors.min(initial=0) <= vectors.max(initial=0) <= max_value:  # Also true for NaN.
            peaks = np.fmax.reduce(np.abs(vectors), axis=1)
            cells.reject_rows(
                peaks > max_value, lambda i: f"has a number that {describe_overflow(peaks[i], max_value)}"
            )
        return [vectors]

    def make_cell_reader(self, schema: Schema) -> CellReader:
        def read_cell(cell: Any) -> Sequence[float] | None:
            numbers = cell.tolist() if isinstance(cell, np.ndarray) else cell
            is_complete = type(numbers) is list and len(numbers) == self.feature_count
            return numbers if is_complete and set(map(type, numbers)) == {float} else None

        return read_cell

    def format_libsvm(self, cells: ChunkColumn) -> FormattedColumn:
        vectors = self.parse_features(cells, float(np.finfo(np.float32).max))[0]
        is_missing = np.isnan(vectors)
        features = as_sparse(np.nan_to_num(vectors, nan=self.column.fill_value, posinf=0, neginf=0))
        segment = self.format_sparse_features(features.filter_entries(features.values != 0))
        return FormattedColumn(segment, is_missing.sum(axis=1) > 0)

    def _describe_error(self, length: int) -> str:
        problem = "is not a list of numbers" if length == NO_VECTOR else f"has length {length}"
        flags = f"{mark_setting('drop')} or {mark_setting('max_bad_rows')} N"
        return f"{problem}, but the column's vectors have length {self.feature_count}; pass {flags}"
