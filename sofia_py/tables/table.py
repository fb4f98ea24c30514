"""The `Table` base class, the chunks of rows that it yields, and detection of its decimal mark and date formats."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import batched, groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sofia_py.io.formats import arrow
from sofia_py.io.formats.arrow import ArrowArray
from sofia_py.rows.schema import Column, Schema
from sofia_py.runtime.errors import LineError, mark_setting
from sofia_py.runtime.jit.array_types import Array, Ints
from sofia_py.runtime.memory import reserve_job_memory
from sofia_py.tables.cells import (
    LONG_CELL_BYTES,
    CellParser,
    count_decimal_marks,
    fold_name,
    is_missing,
    normalise_cell,
    quote_text,
)
from sofia_py.tables.settings import TableSettings
from sofia_py.tables.times import YEAR_LAST_PATTERN, detect_day_first, select_date_formats
from sofia_py.tables.values import ParsedColumn, cast_to_text, is_list_type, parse_column, parse_numeric_columns

RowErrors = dict[int, str]  # The error message for each invalid line number.

_SAMPLE_SIZE = 200  # This many distinct cells suffice to detect a column's format.
_DECIMAL_FLAG = mark_setting("decimal")
# Chunks have a fixed row count, so that every file format gives the same blocks and so the same rounding. This many
# cells amortise the per-column calls, and only very long rows reach the byte limit.
_CHUNK_CELLS, _MAX_CHUNK_BYTES = 1 << 20, 1 << 25
_CHUNK_ROW_RANGE = 1 << 10, 1 << 15
_JOINT_COLUMN_COUNT = 64
_BYTES_PER_PARSED_VALUE = 12  # A value is stored in its column, in the stacked columns and in its row.


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a table, stored by column."""

    columns: list[ArrowArray]
    line_numbers: Ints
    row_errors: RowErrors = field(default_factory=dict)  # An invalid row stays in the chunk, without values.
    cell_parsers: dict[int, CellParser] = field(default_factory=dict)  # By column index.

    def __len__(self) -> int:
        return len(self.line_numbers)

    def __getitem__(self, row_slice: slice) -> Chunk:
        lines = self.line_numbers[row_slice]
        if len(lines) == len(self):
            return Chunk(self.columns, lines, dict(self.row_errors))
        errors = self.row_errors.items() if len(lines) else ()
        row_errors = {line: reason for line, reason in errors if lines[0] <= line <= lines[-1]}
        return Chunk([cells[row_slice] for cells in self.columns], lines, row_errors)

    @staticmethod
    def concatenate(parts: Sequence[Chunk]) -> Chunk:
        """Return one chunk with the rows of all `parts`, in order."""
        if len(parts) == 1:
            return parts[0]
        columns = [_concatenate_cells(arrays) for arrays in zip(*(part.columns for part in parts))]
        row_errors = {line: reason for part in parts for line, reason in part.row_errors.items()}
        return Chunk(columns, np.concatenate([part.line_numbers for part in parts]), row_errors)

    @cached_property
    def byte_count(self) -> int:
        """The approximate size in bytes. Arrow's exact `nbytes` is slow."""
        byte_count = 4 * len(self) * len(self.columns)
        for cells in self.columns:
            if cells.type == pa.string():
                byte_count += arrow.count_string_bytes(cells)
            elif is_list_type(cells.type):
                byte_count += cells.nbytes
        return byte_count

    def filter_rows(self, mask: Array) -> Chunk:
        """Return the rows where the boolean `mask` is true."""
        if mask.all():
            return self
        arrow_mask = arrow.from_numpy(mask)
        columns = [cells.filter(arrow_mask) for cells in self.columns]
        return replace(self, columns=columns, line_numbers=self.line_numbers[mask])

    def get_valid_mask(self) -> Array:
        """Return a boolean mask of the rows without errors."""
        return ~np.isin(self.line_numbers, list(self.row_errors)) if self.row_errors else np.ones(len(self), bool)

    def get_nonzero_weight_mask(self, weight_index: int | None) -> Array:
        """Return a boolean mask of the rows whose weight is not 0; all true if `weight_index` is None."""
        if weight_index is None:
            return np.ones(len(self), bool)
        return self.parse_column(weight_index).numbers != 0

    def get_cell_text(self, column: int, row: int) -> str:
        """Return one cell as it would appear in a CSV file."""
        cells = self.columns[column]
        return cells[row].as_py() or "" if cells.type == pa.string() else cast_to_text(cells.slice(row, 1))[0].as_py()

    def parse_column(self, index: int) -> ParsedColumn:
        """Return the number and cell type of each cell of column `index`."""
        return self.numeric_columns.get(index) or parse_column(self.columns[index], self.cell_parsers[index])

    @cached_property
    def numeric_columns(self) -> dict[int, ParsedColumn]:
        """A wide chunk's text columns of ordinary numbers, by index. They are too short to amortise a call each."""
        parsed = dict[int, ParsedColumn]()
        if len(self.cell_parsers) > max(len(self), _JOINT_COLUMN_COUNT):
            text_indices = [j for j in self.cell_parsers if self.columns[j].type == pa.string()]
            for parser, indices in groupby(text_indices, self.cell_parsers.__getitem__):
                for batch in batched(indices, _JOINT_COLUMN_COUNT, strict=False):
                    parsed.update(zip(batch, parse_numeric_columns([self.columns[j] for j in batch], parser)))
        return parsed


def _concatenate_cells(parts: Sequence[ArrowArray]) -> ArrowArray:
    """Return `parts` as one array; as text if their types differ, which can happen in JSON lines."""
    types = {cells.type for cells in parts} - {pa.null()}
    if len(types) > 1:
        return pa.concat_arrays([cast_to_text(cells) for cells in parts])
    common_type = types.pop() if types else pa.null()
    return pa.concat_arrays([cells if cells.type == common_type else cells.cast(common_type) for cells in parts])


@dataclass(frozen=True)
class ChunkColumn:
    """One column of a chunk. Parsing it adds the unparsable rows to the chunk's `row_errors`."""

    chunk: Chunk
    index: int
    name: str

    @property
    def cells(self) -> ArrowArray:
        return self.chunk.columns[self.index]

    @property
    def cell_parser(self) -> CellParser:
        return self.chunk.cell_parsers[self.index]

    def get_cell_text(self, row: int) -> str:
        """Return the cell of `row` as text."""
        return self.chunk.get_cell_text(self.index, row)

    def reject_rows(self, is_invalid: Array, describe_error: Callable[[int], str]) -> None:
        """Record an error for each row where `is_invalid`. `describe_error(row)` returns the end of its message."""
        for row in np.flatnonzero(is_invalid).tolist():
            if (line := int(self.chunk.line_numbers[row])) not in self.chunk.row_errors:
                cell = quote_text(self.get_cell_text(row))
                self.chunk.row_errors[line] = f"{cell} in column {quote_text(self.name)} {describe_error(row)}"


class LocaleDetector:
    """Detects a file's decimal mark and each column's date format. The first conclusive cells fix them."""

    def __init__(self, name: str, settings: TableSettings, known_schema: Schema | None) -> None:
        self.name, self.settings, self.known_schema = name, settings, known_schema
        self.missing = frozenset(
            map(normalise_cell, (*(known_schema.missing if known_schema else ()), *settings.missing))
        )
        self.decimal = settings.decimal
        self.day_first: dict[int, bool] = {}  # Both dicts are keyed by column index.
        self.date_formats: dict[int, list[str]] = {}

    def create_cell_parsers(
        self, chunk: Chunk, used_indices: Sequence[int], numeric: dict[int, Column], delimiter: str
    ) -> dict[int, CellParser]:
        """Return a parser for each used column. `numeric` has the columns that may contain numbers or dates."""
        self._detect_date_formats(chunk, numeric)
        self._detect_decimal_mark(chunk, numeric, delimiter)
        decimal, formats = self.decimal or ".", self.date_formats
        create_parser = cache(partial(CellParser, decimal, self.missing))  # Most columns share one.
        return {j: create_parser(tuple(formats.get(j, ())), self.day_first.get(j)) for j in used_indices}

    def _detect_date_formats(self, chunk: Chunk, numeric: dict[int, Column]) -> None:
        """Fix each column's format from its first dates. If ambiguous, use other columns or the known schema."""
        ambiguous, may_have_dates = [], _may_have_year_last_dates(chunk, numeric)
        for j, column in numeric.items():
            cells, formats = chunk.columns[j], self._get_candidate_formats(j, column)
            if not (formats or may_have_dates):
                continue
            if j in self.day_first or j in self.date_formats or pa.types.is_temporal(cells.type):
                continue
            samples = _sample_distinct_matches(cast_to_text(cells), r"\d") if formats else []
            if texts := [normalise_cell(cell) for cell in samples if not is_missing(cell)]:
                best = select_date_formats(formats, texts)[:1]
                is_sufficient = best and all(
                    select_date_formats(best, [t]) or not select_date_formats(formats, [t]) for t in texts
                )
                # The column may contain something else, such as numbers.
                is_not_date = not best and not any(map(YEAR_LAST_PATTERN.fullmatch, texts))
                self.date_formats[j] = [] if is_not_date else best if is_sufficient else formats
            elif cells.type == pa.string() and YEAR_LAST_PATTERN.fullmatch(_find_first_long_cell(cells)):
                if (day_first := detect_day_first(pc.unique(cells).to_pylist())) is None:
                    ambiguous.append(j)
                else:
                    self.day_first[j] = day_first
        for j in ambiguous:
            schema_day_first = self.known_schema.day_first if self.known_schema else None
            candidates = [numeric[j].day_first, self.get_common_day_first(), schema_day_first]
            if (day_first := next((candidate for candidate in candidates if candidate is not None), None)) is not None:
                self.day_first[j] = day_first

    def get_common_day_first(self) -> bool | None:
        """Return whether the day precedes the month, or None unless all conclusive columns agree."""
        orders = set(self.day_first.values())
        return orders.pop() if len(orders) == 1 else None

    def _get_candidate_formats(self, j: int, column: Column) -> list[str]:
        stored = column.date_formats or [*filter(None, [self.known_schema.date_format if self.known_schema else None])]
        if not self.settings.date_format:
            return stored
        entries = [re.findall(r"(?s)^(?:([^=]*)=(?=.*%))?(.*)", entry)[0] for entry in self.settings.date_format]
        specific = [
            entry for name, entry in entries if name and fold_name(name) in (fold_name(column.name), str(j + 1))
        ]
        general = [entry for name, entry in entries if not name]
        return specific or (stored if set(general) >= set(stored) > set() else general or stored)

    def _detect_decimal_mark(self, chunk: Chunk, numeric: dict[int, Column], delimiter: str) -> None:
        """Fix the decimal mark from the first chunk that determines it."""
        if self.decimal is not None:
            return
        texts = {j: cells for j in numeric if (cells := chunk.columns[j]).type == pa.string()}
        columns = [j for j, cells in texts.items() if arrow.count_string_bytes(cells) <= LONG_CELL_BYTES * len(cells)]
        # If no cell can have a decimal comma, the first column with a decimal point is conclusive.
        head = chunk[: 5 * _SAMPLE_SIZE]
        excludes_comma = columns and not _may_have_decimal_comma(head, columns)
        if excludes_comma and any(count_decimal_marks(_sample_cells_with_marks(head, [j]))[0] for j in columns):
            self.decimal = "."
            return
        for rows in head, chunk:  # The first rows are nearly always conclusive.
            cells = _sample_cells_with_marks(rows, columns)
            mark_counts, ambiguous = count_decimal_marks(cells)
            if mark_counts:
                break
        if mark_counts:
            self.decimal = max(".,", key=lambda mark: mark_counts[mark])
        elif ambiguous and (schema := self.known_schema) and schema.decimal and schema.delimiter == delimiter:
            self.decimal = schema.decimal
        elif cell := next((cell for cell in ambiguous if "," in cell or delimiter == ";"), None):
            line = int(chunk.line_numbers[chunk.columns[cells[cell]].to_pylist().index(cell)])
            flags = f"{_DECIMAL_FLAG} . or {_DECIMAL_FLAG} ,"
            reason = f"{quote_text(cell)} may have a decimal or a thousands separator; pass {flags}"
            raise LineError(self.name, line, reason)
        elif ambiguous:
            self.decimal = "."


def _may_have_year_last_dates(chunk: Chunk, indices: Iterable[int]) -> bool:
    """Return False if a short chunk has no date such as 1/2/2024. One search is faster than a call for each column."""
    texts = [cells for j in indices if (cells := chunk.columns[j]).type == pa.string()]
    if not texts or len(chunk) > _SAMPLE_SIZE:
        return bool(texts)
    return bool(pc.any(pc.match_substring_regex(pa.concat_arrays(texts), r"[-/.]\d\d?[-/.]\d{4}|[^ -~]")).as_py())


def _may_have_decimal_comma(chunk: Chunk, columns: list[int]) -> bool:
    """Return whether a cell has a comma, or two points as in 1.234.567."""
    cells = pa.concat_arrays([chunk.columns[j] for j in columns])
    return bool(pc.any(pc.match_substring_regex(cells, r"[,\x{ff0c}\x{ff0e}]|\..*\.")).as_py())


def _sample_cells_with_marks(chunk: Chunk, columns: list[int]) -> dict[str, int]:
    """Return a sample of the cells that have a point or a comma, each mapped to its column index."""
    return {
        cell: j
        for j in columns[::-1]
        if any(mark in arrow.get_string_bytes(chunk.columns[j]).tobytes() for mark in (b".", b","))
        # Sample ambiguous cells such as 1,234 separately, so that they cannot displace conclusive ones.
        for pattern in (
            r"^\D*[1-9]\d{0,2}[.,]\d{3}\D*$",
            r"[.,](?:\d\d?|\d{4,})(?:\D|$)|[.,].*[.,]|(?:^\D*0?|\d{4}|\d[ ']\d{3})[.,]\d",
        )
        for cell in _sample_distinct_matches(chunk.columns[j], pattern)
    }


def _sample_distinct_matches(cells: ArrowArray, pattern: str) -> list[str]:
    distinct = pc.unique(cells)
    return distinct.filter(pc.match_substring_regex(distinct, pattern))[:_SAMPLE_SIZE].to_pylist()


def _find_first_long_cell(cells: ArrowArray) -> str:
    """Return the first cell that is long enough to be a date. This avoids scanning other columns."""
    offsets = arrow.get_string_buffers(cells)[0]
    is_long = offsets[1:] - offsets[:-1] >= len("1/2/2024")
    row = int(is_long.argmax())
    return normalise_cell(cells[row].as_py() or "") if is_long[row] else ""


class Table(ABC):
    """The base class of table formats: column names, and rows in chunks."""

    column_names: list[str]  # One for each column. Without a header, they are positions from 1.
    used_column_count: int  # Excludes trailing empty columns.
    has_header, is_blank, delimiter = True, False, ","
    categorical_indices: Sequence[int] = ()  # The columns that the file declares as categorical.
    integer_indices: Sequence[int] = ()  # The columns whose type fits in an int64.
    unknown_zone_indices: Sequence[int] = ()  # The timestamp columns whose type cannot store a time zone.

    def __init__(self, name: str, settings: TableSettings, known_schema: Schema | None) -> None:
        self.name, self.settings, self.known_schema = name, settings, known_schema
        self.messages: list[tuple[bool, str]] = []  # Pairs of (is_warning, text) for the user.
        self.locale_detector = LocaleDetector(name, settings, known_schema)

    @abstractmethod
    def iter_raw_chunks(self, used_indices: Sequence[int]) -> Iterator[Chunk]:
        """Yield the rows in chunks of any length. Only the columns at `used_indices` need to have their cells."""

    def get_vector_length(self, index: int) -> int | None:
        """Return the modal length of a column of numeric lists (0 if it has no values), or None for other types."""
        return None

    def has_row_names(self) -> bool:
        """Return whether the first column has only row names, as pandas and R write them."""
        return False

    def add_message(self, message: str, is_warning: bool = False, line: int | None = None) -> None:
        """Queue a log message, prefixed with the file name and `line`."""
        location = f"{self.name}:{line}" if line else self.name
        self.messages.append((is_warning, f"{location}: {message}"))

    def iter_chunks(self, used_indices: Sequence[int], numeric: dict[int, Column]) -> Iterator[Chunk]:
        """Yield fixed-size chunks with cell parsers. `numeric` has the columns that may contain numbers or dates."""
        for chunk in self._resize_chunks(self.iter_raw_chunks(used_indices)):
            reserve_job_memory(
                "a block of rows", chunk.byte_count + _BYTES_PER_PARSED_VALUE * len(chunk) * len(used_indices)
            )
            parsers = self.locale_detector.create_cell_parsers(chunk, used_indices, numeric, self.delimiter)
            for j in parsers.keys() & self.unknown_zone_indices:
                parsers[j] = replace(parsers[j], has_unknown_zone=True)
            yield replace(chunk, cell_parsers=parsers)

    def _resize_chunks(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        target_rows = int(np.clip(_CHUNK_CELLS // max(len(self.column_names), 1), *_CHUNK_ROW_RANGE))
        if (
            total_length := sum(column.length for column in self.known_schema.feature_columns)
            if self.known_schema
            else 0
        ):
            target_rows = min(target_rows, max(_CHUNK_CELLS // total_length, 1))
        pending, row_count, byte_count = list[Chunk](), 0, 0
        for chunk in chunks:
            while row_count + len(chunk) >= target_rows:
                yield Chunk.concatenate([*pending, chunk[: target_rows - row_count]])
                chunk = chunk[target_rows - row_count :]
                pending, row_count, byte_count = [], 0, 0
            if len(chunk):
                pending.append(chunk)
                row_count, byte_count = row_count + len(chunk), byte_count + chunk.byte_count
            if pending and (byte_count > _MAX_CHUNK_BYTES or self.settings.line_buffered):
                yield Chunk.concatenate(pending)
                pending, row_count, byte_count = [], 0, 0
        if pending:
            yield Chunk.concatenate(pending)


def deduplicate_names(header: Sequence[str]) -> list[str]:
    """Return the normalised names, with a count appended to each duplicate: `x`, `x (2)`."""
    names, counts = dict[str, None](), dict[str, int]()
    for cell in header:
        name = base = normalise_cell(cell)
        while name in names:
            counts[base] = counts.get(base, 1) + 1
            name = f"{base} ({counts[base]})"
        names[name] = None
    return list(names)
