"""Bind the columns of a schema to the columns of one table."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sofia_py.io.formats import arrow
from sofia_py.io.formats.arrow import ArrowArray
from sofia_py.rows.schema import EMPTY, FEATURE, ID, LABEL, Column, Schema
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import SettingError
from sofia_py.tables.cells import CURRENCIES, UNITLESS, quote_text
from sofia_py.tables.kinds.base import ColumnKind
from sofia_py.tables.matching import match_schema_columns, resolve_column
from sofia_py.tables.table import Chunk, ChunkColumn, Table
from sofia_py.tables.values import cast_to_text, parse_column


class SchemaBinding:
    """Maps a schema's columns, and their `kinds`, to the column indices of a table."""

    def __init__(self, table: Table, schema: Schema, kinds: list[ColumnKind], is_labelled: bool = True) -> None:
        self.table, self.schema, self.kinds = table, schema, kinds
        self.table_indices = match_schema_columns(table, schema, is_labelled)
        names = [column.name for column in schema.columns]
        # `feature_indices` and `label_index` index the schema's columns. The other indices are the table's.
        self.feature_indices = [j for j, c in enumerate(schema.columns) if c.role == FEATURE and c.kind != EMPTY]
        label = next((j for j, column in enumerate(schema.columns) if column.role == LABEL), None)
        has_label = label is not None and is_labelled and self.table_indices[label] is not None
        self.label_index = label if has_label else None
        self.id_index = self._find_id_index()
        self.weight_index, self.group_index, self.time_index = (
            self.table_indices[names.index(name)] if name is not None and is_labelled else None
            for name in (schema.weight, schema.group, schema.time)
        )

    def iter_chunks(self) -> Iterator[Chunk]:
        """Yield the table's chunks, with cells and parsers for the bound columns."""
        kinds = {
            self._get_table_index(j): self.kinds[j] for j in [*self.feature_indices, self.label_index] if j is not None
        }
        numeric = {index: Column("") for index in (self.weight_index, self.time_index) if index is not None}
        numeric |= {index: kind.column for index, kind in kinds.items() if kind.has_numbers}
        used_indices = {*kinds, *numeric, *(index for index in (self.id_index, self.group_index) if index is not None)}
        for chunk in self.table.iter_chunks(sorted(used_indices), numeric):
            for index, kind in kinds.items():
                self._adopt_currency(kind, chunk, index)
            yield chunk

    def get_column(self, chunk: Chunk, schema_index: int) -> ChunkColumn:
        """Return the column of `chunk` that is bound to the schema's column `schema_index`."""
        return ChunkColumn(chunk, self._get_table_index(schema_index), self.schema.columns[schema_index].name)

    def read_documents(self, chunk: Chunk) -> tuple[TextArray, ...]:
        """Return the cells of each free-text column of `chunk`."""
        if not self.schema.text_columns:
            return ()
        documents = (self.kinds[j].read_documents(self.get_column(chunk, j)) for j in self.feature_indices)
        return tuple(texts for texts in documents if texts is not None)

    def format_id_comments(self, chunk: Chunk) -> ArrowArray:
        """Return each row's ID as a single-line libsvm comment, ` # id`."""
        assert self.id_index is not None
        ids = cast_to_text(chunk.columns[self.id_index])
        has_special_bytes = (arrow.get_string_bytes(ids) - 33 > 93).any()  # Spaces, controls or non-ASCII.
        if has_special_bytes or not np.diff(arrow.get_string_buffers(ids)[0]).all():
            return arrow.make_string_array([" ".join([" #", *cell.split()]) for cell in ids.to_pylist()])
        return pc.binary_replace_slice(ids, 0, 0, " # ")

    def _get_table_index(self, schema_index: int) -> int:
        index = self.table_indices[schema_index]
        assert index is not None
        return index

    def _adopt_currency(self, kind: ColumnKind, chunk: Chunk, index: int) -> None:
        """Let a column that was unitless in training adopt one currency. A second currency is a row error."""
        cells = chunk.columns[index]
        if not kind.has_numbers or kind.column.unit != UNITLESS or cells.type != pa.string():
            return
        if index in chunk.numeric_columns:
            return
        data = arrow.get_string_bytes(cells).tobytes()
        if not data.isascii() or b"$" in data:
            cell_types = parse_column(cells, chunk.cell_parsers[index]).cell_types
            if unit := next((cell_type for cell_type in cell_types if cell_type in CURRENCIES), None):
                kind.column = replace(kind.column, unit=unit)
                name = quote_text(kind.column.name)
                self.table.add_message(f"column {name} has currency {unit}, but had no unit in training")

    def _find_id_index(self) -> int | None:
        """Return the table index of the ID column. Models do not use it, so it need not be in the schema."""
        reference, columns = self.table.settings.id, self.schema.columns
        if reference is None:
            return next((index for index, column in zip(self.table_indices, columns) if column.role == ID), None)
        with suppress(SettingError):
            j = resolve_column("id", reference, [column.name for column in columns], self.schema.effective_column_count)
            if columns[j].role == ID:
                return self.table_indices[j]
        return resolve_column("id", reference, self.table.column_names, self.table.used_column_count)
