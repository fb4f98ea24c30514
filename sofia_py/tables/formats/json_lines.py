"""Read JSON lines: one object per line, whose keys are the columns. The json module is the fallback for pyarrow."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from sofia_py.io.formats import arrow
from sofia_py.io.formats.arrow import ArrowArray
from sofia_py.io.paths import parse_hive_partitions
from sofia_py.rows.schema import FEATURE, LABEL, Schema
from sofia_py.runtime.errors import LineError, SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Ints
from sofia_py.tables.cells import format_text_list, normalise_cell
from sofia_py.tables.formats import open_file_table
from sofia_py.tables.formats.arrow import is_vector_type, normalise_arrow_column
from sofia_py.tables.formats.csv_layout import LineReader
from sofia_py.tables.settings import TableSettings
from sofia_py.tables.table import Chunk, RowErrors, Table, deduplicate_names
from sofia_py.tables.vectors import find_modal_vector_length

_BLOCK_CHARACTERS = 1 << 22  # Unless the settings list the keys, the first block determines the columns.
_NESTED_OBJECT, _KEY = re.compile(r'"\s*:[\s\[]*\{'), re.compile(r'"([^"]*)"\s*:')


class VaryingKeysError(SofiaError):
    """The first rows do not determine the columns, so `list_json_keys` must read every file."""


class _JsonBlock(NamedTuple):
    columns: dict[str, ArrowArray]
    lines: Ints
    row_errors: RowErrors


class JsonLinesTable(Table):
    """A JSON lines file."""

    def __init__(self, stream: Any, name: str, settings: TableSettings, known_schema: Schema | None) -> None:
        super().__init__(name, settings, known_schema)
        self._lines, self._text_fields = LineReader(stream, name, settings.encoding), dict[str, Any]()
        self.locale_detector.decimal = settings.decimal or "."
        self._first_block = first = self._read_block()
        self._keys = list(first.columns) if first else []
        if first and not self._keys and first.row_errors:
            raise LineError(name, *next(iter(first.row_errors.items())))
        names = {*deduplicate_names(self._keys), *map(normalise_cell, parse_hive_partitions(name))}
        if first:
            self._keys += [key for key in settings.json_keys if key not in names]
            names.update(settings.json_keys)
        known_columns = known_schema.columns if known_schema and self._keys else []
        absent = [c for c in known_columns if c.role in (FEATURE, LABEL) and c.name not in names]
        if settings.rejects_new_keys and (absent or not names.issuperset(settings.get_column_names())):
            raise VaryingKeysError
        self._unseen_features = set[str]()  # The model's features that no row has had so far.
        if not self._has_ended:  # A row may omit a key that has no value.
            self._keys += [column.name for column in absent]
            self._unseen_features = {column.name for column in absent if column.role == FEATURE}
        self.column_names = deduplicate_names(self._keys)
        self.used_column_count, self.is_blank = len(self.column_names), not self.column_names
        types = [first.columns.get(key, pa.nulls(0)).type for key in self._keys] if first else []
        self.integer_indices = [j for j, arrow_type in enumerate(types) if arrow_type == pa.int64()]

    def get_vector_length(self, index: int) -> int | None:
        cells = self._first_block.columns.get(self._keys[index]) if self._first_block else None
        return (find_modal_vector_length(cells) or None) if cells is not None and is_vector_type(cells.type) else None

    def iter_blocks(self) -> Iterator[_JsonBlock]:
        """Yield the parsed blocks of the file."""
        return chain([self._first_block] if self._first_block else [], iter(self._read_block, None))

    def iter_raw_chunks(self, used_indices: Sequence[int]) -> Iterator[Chunk]:
        known_names = {column.name for column in self.known_schema.columns} if self.known_schema else self.column_names
        for block in self.iter_blocks():
            names = set(deduplicate_names(list(block.columns)))
            if self.settings.rejects_new_keys and not names.issubset(known_names):
                raise VaryingKeysError
            self._unseen_features -= names
            cells_by_name = {normalise_cell(key): cells for key, cells in block.columns.items()} | block.columns
            columns = [pa.nulls(len(block.lines))] * len(self.column_names)
            for j in used_indices:
                cells = cells_by_name.get(self._keys[j], columns[j])
                if cells.type != pa.null():
                    cells = normalise_arrow_column(cells, self.name, self.column_names[j])
                columns[j] = cells
            yield Chunk(columns, block.lines, block.row_errors)
        if self._unseen_features and not self.settings.line_buffered:
            keys = format_text_list(sorted(self._unseen_features))
            raise SofiaError(f"{self.name}: no row has the key {keys}; use null for a missing value")

    def _read_block(self) -> _JsonBlock | None:
        texts, lines, size = list[str](), list[int](), 0
        self._has_ended = False
        for text in self._lines:
            if self._lines.line_count > self.settings.skip_lines and (text := text.lstrip("\ufeff")).strip():
                texts.append(text)
                lines.append(self._lines.line_count)
                if (size := size + len(text)) > _BLOCK_CHARACTERS or self.settings.line_buffered:
                    break
        else:
            self._has_ended = True
        if not texts:
            return None
        columns = self._parse_with_arrow(_join_json_lines(texts).encode(errors="backslashreplace"), len(texts))
        return _parse_with_python(texts, lines) if columns is None else _JsonBlock(columns, np.array(lines), {})

    def _parse_with_arrow(self, data: bytes, row_count: int) -> dict[str, ArrowArray] | None:
        """Return the columns, or None if a line is not an object, a key changes type, or an integer overflows."""
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                pyarrow.json.ParseOptions(explicit_schema=pa.schema(self._text_fields) if self._text_fields else None),
            )
            table.validate(full=True)
        except pa.ArrowException:
            return None
        columns = {name: cells.combine_chunks() for name, cells in zip(table.column_names, table.columns)}
        floats = (cells for cells in columns.values() if cells.type == pa.float64())
        if len(table) != row_count or any((pc.max(pc.abs(cells)).as_py() or 0) >= 2**63 for cells in floats):
            return None
        # Arrow converts date strings to timestamps, which loses their zone and format, so parse them again as text.
        if dates := [name for name, cells in columns.items() if pa.types.is_timestamp(cells.type)]:
            self._text_fields |= dict.fromkeys(dates, pa.string())
            reparsed = self._parse_with_arrow(data, row_count)
            return reparsed and {name: reparsed[name] for name in columns}
        return columns


def list_json_keys(settings: TableSettings, stream: Any, name: str) -> list[str]:
    """Return every key of a JSON lines file as a column name, in order of first occurrence."""
    table = open_file_table(stream, name, settings, None)
    blocks = table.iter_blocks() if isinstance(table, JsonLinesTable) else ()
    return list(dict.fromkeys(key for block in blocks for key in deduplicate_names(list(block.columns))))


def _join_json_lines(texts: list[str]) -> str:
    """Return the lines as one text. Nested objects with varying keys are emptied, as Arrow makes a column per key."""
    text = "".join(texts)
    may_be_nested = text.count("{") > len(texts) and _NESTED_OBJECT.search(text)
    if not may_be_nested or len(set(_KEY.findall(text))) * len(texts) <= len(text):
        return text
    return "\n".join(map(_empty_nested_objects, texts))


def _empty_nested_objects(line: str) -> str:
    try:
        row = json.loads(line)
        for key, value in row.items():
            if isinstance(value, dict):
                row[key] = {}
            elif isinstance(value, list):
                row[key] = [{} if isinstance(element, dict) else element for element in value]
    except ValueError, AttributeError, RecursionError:
        return line
    return json.dumps(row)


def _parse_with_python(texts: list[str], lines: list[int]) -> _JsonBlock:
    """Parse each line with the json module, and convert every value to text as in a CSV file."""
    rows, row_errors = list[dict[str, Any]](), RowErrors()
    for text, line in zip(texts, lines):
        try:
            row = json.loads(text)
        except ValueError, RecursionError:
            row = None
        if not isinstance(row, dict):
            row_errors[line] = (
                f"the line is not a valid JSON object; correct it, or pass {mark_setting('max_bad_rows')} N"
            )
        rows.append(row if isinstance(row, dict) else {})
    keys = dict.fromkeys(chain.from_iterable(rows))
    columns = {key: arrow.make_string_array([_to_cell_text(row.get(key)) for row in rows]) for key in keys}
    return _JsonBlock(columns, np.array(lines), row_errors)


def _to_cell_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
