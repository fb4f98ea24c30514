"""Read delimited text, about a megabyte at a time.

pyarrow parses regular blocks. The start and end of a file, and blocks that pyarrow would reject or misread, are
parsed row by row with the csv module.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from math import inf
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sofia_py.io.formats import arrow
from sofia_py.io.formats.arrow import ArrowArray
from sofia_py.io.formats.detection import diagnose_foreign_matrix
from sofia_py.io.paths import get_extension
from sofia_py.rows.schema import Schema
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import LineError, SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Array, Ints
from sofia_py.tables.cells import normalise_cell, quote_text
from sofia_py.tables.formats.csv_layout import (
    MAX_LINE_CHARACTERS,
    CsvRow,
    LineReader,
    count_nonblank_cells,
    count_title_rows,
    count_used_columns,
    create_csv_reader,
    detect_delimiter,
    detect_header,
    find_modal_width,
    has_units_row,
    is_empty_row,
    is_footer,
    split_lines,
)
from sofia_py.tables.settings import TableSettings
from sofia_py.tables.table import Chunk, Table, deduplicate_names

CsvRecord = tuple[int, CsvRow]  # The row's first line number, and its cells.

QUOTED_CELL_PATTERN = r'"(?:[^"]|"")*"'
_TAB_CELL = re.compile(rf' *{QUOTED_CELL_PATTERN}|(?! *")[^\t]*')
_TAB_ROW = re.compile(rf"(?:(?>{_TAB_CELL.pattern})\t)*(?>{_TAB_CELL.pattern})")
_MAX_CELL_LINES = 200  # A quoted cell of a tab-separated file may span this many lines.
_LAYOUT_LINE_COUNT = 200  # The number of initial lines used to detect the layout.
_QUOTED_TSV_CELL = re.compile(rf"(?<![^\t]){QUOTED_CELL_PATTERN}(?![^\t\r\n])")  # Between tabs.
_DELIMITER_FLAG, _BAD_ROWS_FLAG = mark_setting("delimiter"), mark_setting("max_bad_rows")


def read_csv_records(lines: LineReader, delimiter: str, tab_count: int, last_line: float = inf) -> Iterator[CsvRecord]:
    """Yield the rows up to the one that contains `last_line`. `tab_count` is the modal tab count per line."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    line = lines.line_count + 1
    try:
        for row in create_csv_reader(_requote_tsv_lines(lines, tab_count) if delimiter == "\t" else lines, delimiter):
            yield line, row or [""]
            if (line := lines.line_count + 1) > last_line:
                return
    except csv.Error as error:
        reason = f"malformed quoted cell ({normalise_cell(str(error))})"
        raise LineError(lines.name, line, f'{reason}; escape a quote inside a quoted cell as ""') from None


def _requote_tsv_lines(lines: LineReader, tab_count: int) -> Iterator[str]:
    """Yield TSV rows with literal quotes escaped. Most TSV is unquoted, so a quote must enclose a cell to count."""
    for line in lines:
        if '"' not in line:
            yield line
            continue
        row_lines = [line]
        while (
            not (is_closed := bool(_TAB_ROW.fullmatch("".join(row_lines).rstrip("\r\n"))))
            and len(row_lines) < _MAX_CELL_LINES
        ):
            if not (next_line := next(lines, "")):
                break
            row_lines.append(next_line)
            if sum(row_line.count("\t") == tab_count for row_line in row_lines) > 1:
                break
        row_text = "".join(row_lines)
        if is_closed and (line.count("\t") != tab_count or len(next(create_csv_reader([row_text], "\t"))) > tab_count):
            yield row_text
        else:
            lines.unread_lines(row_lines[1:])
            cells = line.rstrip("\r\n").split("\t")
            yield "\t".join(c if _TAB_CELL.fullmatch(c) else '"' + c.replace('"', '""') + '"' for c in cells)


def parse_csv_with_arrow(text: str, delimiter: str, width: int) -> tuple[list[ArrowArray], Ints] | None:
    """Return the columns and each row's line count, or None unless all rows have `width` well-quoted cells."""
    if not delimiter.isascii() or text[0] == "\ufeff":
        return None
    if delimiter == " " and any(part in "\n" + text for part in ('"', "  ", "\n ", "\r ")):
        return None
    data = text.encode(errors="backslashreplace")
    if (has_quotes := b'"' in data) and not _is_well_quoted(data, delimiter):
        return None
    # The text is copied to Arrow's own memory, which its threads can free without Python.
    memoryview(buffer := pa.allocate_buffer(len(data))).cast("B")[:] = data
    names = list(map(str, range(width)))
    pa.enable_signal_handlers(False)
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(buffer),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=has_quotes, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
            # Arrow allocates the size of the text for each column and then shrinks it. In the system heap that leaves a
            # 1 MB hole per column, and later arrays spread across the holes.
            pa.mimalloc_memory_pool() if "mimalloc" in pa.supported_memory_backends() else None,
        )
    except pa.ArrowInvalid:
        return None
    columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
    line_counts = np.ones(len(table), np.int64)
    if has_quotes and data.count(b"\n") != len(table):
        line_counts += sum(arrow.to_numpy(pc.count_substring_regex(cells, r"\r\n?|\n"), np.int32) for cells in columns)
    return columns, line_counts


def _is_well_quoted(data: bytes, delimiter: str) -> bool:
    """Return whether all quotes are well formed. pyarrow would ignore a stray quote, and keep one after a space."""
    escaped = rf"\x{ord(delimiter):02x}"
    quoted = r'"(?:[^"\t\r\n]|"")*"' if delimiter == "\t" else QUOTED_CELL_PATTERN
    cell = rf'(?:{quoted}| *(?:[^" \r\n{escaped}][^\r\n{escaped}]*)?)'
    binary = arrow.from_texts(TextArray.from_list([data])).view(pa.binary())
    return pc.match_substring_regex(binary, rf"\A(?:{cell}[\r\n{escaped}])*{cell}\z")[0].as_py()


def find_equal_rows(chunk: Chunk, expected: CsvRow) -> Ints:
    """Return the indices of the rows whose cells equal `expected`, ignoring leading spaces."""
    # Compare only the remaining candidate rows. The first byte eliminates most of them.
    rows = np.arange(len(chunk))
    for cells, text in reversed(list(zip(chunk.columns, expected))):
        if not len(rows := rows[_may_start_with(cells, rows, text.encode())]):
            break
        trimmed = pc.utf8_ltrim(cells.take(arrow.from_numpy(rows)), " \t\xa0\ufeff")
        rows = rows[arrow.to_numpy(pc.equal(trimmed, arrow.make_string_scalar(text)), bool)]
    return rows


def _may_start_with(cells: ArrowArray, rows: Ints, text: bytes) -> Array:
    """Return a mask of the `rows` whose cell is empty, or starts with the first byte of `text` or possible padding."""
    offsets, data = arrow.get_string_buffers(cells)
    starts = offsets[rows]
    first_bytes = data.take(starts, mode="clip") if len(data) else np.zeros(len(rows), np.uint8)
    return (offsets[rows + 1] == starts) | (first_bytes - 33 > 94) | (first_bytes == (text or b" ")[0])


class CsvTable(Table):
    """A delimited text file, whose delimiter, header, titles and footers are detected."""

    def __init__(self, stream: Any, name: str, settings: TableSettings, known_schema: Schema | None) -> None:
        super().__init__(name, settings, known_schema)
        if stream.peek(4)[:4] in (b"PK\3\4", b"\xd0\xcf\x11\xe0"):
            raise SofiaError(f"{name}: workbooks and zip archives are not supported; save the sheet as CSV")
        if stream.peek(6)[:6] == b"ARROW1":
            raise SofiaError(f"{name}: Feather files are not supported; save the table as Parquet")
        self._lines = LineReader(stream, name, settings.encoding)
        self._header: CsvRow | None = None
        self._find_delimiter()
        records, head = list[CsvRecord](), list[CsvRecord]()  # The layout is detected from the non-empty rows, `head`.
        for record in self._read_records():
            records.append(record)
            if not is_empty_row(record[1]):
                head.append(record)
            if len(head) == (1 if settings.line_buffered else _LAYOUT_LINE_COUNT):
                break
        self._head = self._consume_header(head) if head else []
        self.has_header, self.is_blank = self._header is not None, not head
        last_skipped_line = max((line for line, _ in head[: len(head) - len(self._head)]), default=0)
        self._first_records = [record for record in records if record[0] > last_skipped_line]
        rows = [row for _, row in self._head]
        self._width = find_modal_width(rows)
        if self._header is None:
            self.column_names = [str(j + 1) for j in range(self._width)]
            self.used_column_count = min(self._width, count_used_columns(rows))
        else:
            self.used_column_count = min(len(self._header), count_used_columns([self._header, *rows]))
            names = [self._header[0].removeprefix("# "), *self._header[1:]]
            self.column_names = deduplicate_names(names[: self.used_column_count])
        self._width = max(self._width, len(self.column_names))

    def has_row_names(self) -> bool:
        cells = [row[0] for _, row in self._head]
        is_unique = len(set(cells)) == len(cells) and not re.search(r"\d[.,]\d", " ".join(cells))
        return self.column_names[0] in ("", "Unnamed: 0") and is_unique

    def iter_raw_chunks(self, used_indices: Sequence[int]) -> Iterator[Chunk]:
        records, lines = self._first_records, self._lines
        if self.settings.line_buffered:
            yield from (self._build_chunk([record]) for record in chain(records, self._read_records()))
            return
        while text := lines.read_text_block():
            if records:
                yield self._build_chunk(records)
            records = []
            if (chunk := self._parse_with_arrow(text)) is None:
                block_lines = split_lines(text)
                lines.line_count += len(block_lines)
                last_block_line = lines.line_count
                lines.unread_lines(block_lines)
                records = list(self._read_records(last_line=last_block_line))
            else:
                yield chunk
        records += self._read_records()
        yield self._build_chunk(self._drop_footer(records))

    def _drop_footer(self, records: list[CsvRecord]) -> list[CsvRecord]:
        """Return the file's final `records` without trailing blank lines, totals and notes."""
        records = [record for record in records if record[0] <= self._lines.last_filled_line]
        filled = [*(dict(self._head) | {line: row for line, row in records if not is_empty_row(row)}).items()]
        while self.settings.footer is not False and len(filled) > 1 and records and filled[-1][0] >= records[0][0]:
            line, row = filled.pop()
            if not is_footer(row, [above for _, above in filled], self.used_column_count):
                break
            cell = quote_text(next(filter(str.strip, row)))
            if self.settings.footer is None and (len(row) > 1 or self.settings.pad_rows):
                flags = f"{mark_setting('footer')} to skip it, or {mark_setting('no_footer')} to read it"
                raise LineError(self.name, line, f"the row {cell} may be a footer or data; pass {flags}")
            self.add_message(f"skipped the footer row {cell}", line=line)
            records = [record for record in records if record[0] <= filled[-1][0]]
        return records

    def _parse_with_arrow(self, text: str) -> Chunk | None:
        if len(text) > MAX_LINE_CHARACTERS or not (parsed := parse_csv_with_arrow(text, self.delimiter, self._width)):
            return None
        (columns, line_counts), column_count = parsed, len(self.column_names)
        if any(len(arrow.get_string_bytes(cells)) for cells in columns[column_count:]):
            return None
        line_offsets = line_counts.cumsum() - line_counts
        chunk = Chunk(columns[:column_count], self._lines.line_count + 1 + line_offsets)
        self._lines.line_count += int(line_counts.sum())
        is_retained = np.ones(len(chunk), bool)
        if self._header:  # Concatenated files repeat their header.
            is_retained[find_equal_rows(chunk, self._header)] = False
        if len(empty_rows := find_equal_rows(chunk, [""] * column_count)):
            lines = split_lines(text)
            is_retained[empty_rows] = [
                self._is_data_row(lines[i].split(self.delimiter)) for i in line_offsets[empty_rows]
            ]
        return chunk.filter_rows(is_retained)

    def _is_data_row(self, empty_row: CsvRow) -> bool:
        """Return whether a row without values is one of missing values, as `,,` is, rather than a blank line."""
        return len(empty_row) >= self.used_column_count and not self.settings.skips_empty_rows

    def _find_delimiter(self) -> None:
        for _ in islice(self._lines, self.settings.skip_lines):
            pass
        sample, sample_size = list[str](), 0
        for line in self._lines:
            sample.append(line if sample else line.removeprefix("\ufeff") or "\n")
            sample_size += len(line)
            is_sample_full = len(sample) >= _LAYOUT_LINE_COUNT or sample_size > MAX_LINE_CHARACTERS // 16
            if is_sample_full or (self.settings.line_buffered and line.strip()):
                break
        if reason := _describe_unsupported_format("".join(sample)):
            raise SofiaError(f"{self.name}: {reason}")
        if sep_line := sample and re.fullmatch(r'(?i)"?sep=([^"\r\n])"?[,;\s]*', sample[0]):
            sample[0] = "\n"
        self.delimiter = self.settings.delimiter or (
            sep_line[1] if sep_line else detect_delimiter(sample, get_extension(self.name) == "tsv")
        )
        if not self.settings.delimiter and re.fullmatch(r"\w+\s+(-?\d+,\d+\s+)+", "".join(sample) + "\n"):
            hints = f"pass {_DELIMITER_FLAG} , or {_DELIMITER_FLAG} ';'"
            raise SofiaError(f"{self.name}: ambiguous delimiter: two columns, or one with decimal commas; {hints}")
        tab_counts = [_QUOTED_TSV_CELL.sub("", line).count("\t") for line in sample if "\t" in line]
        self._tab_count = max(tab_counts, key=tab_counts.count, default=0)
        self._lines.unread_lines(sample)

    def _read_records(self, last_line: float = np.inf) -> Iterator[CsvRecord]:
        return read_csv_records(self._lines, self.delimiter, self._tab_count, last_line)

    def _consume_header(self, head: list[CsvRecord]) -> list[CsvRecord]:
        """Detect the header, and return the records that follow it, skipping titles and a row of units."""
        rows = [row for _, row in head]
        if self.delimiter == " " and rows[0][0] == "#" and len(rows[0]) == find_modal_width(rows) + 1:
            del rows[0][0]  # numpy.savetxt writes the header as a comment.
        if title_count := count_title_rows(rows):
            title = quote_text(next(filter(str.strip, rows[0])))
            self.add_message(f"skipped the title {title}; the table starts on line {head[title_count][0]}")
            head, rows = head[title_count:], rows[title_count:]
        has_header = self.settings.header
        if has_header is None:
            known_schema = self.known_schema
            names = [column.name for column in known_schema.columns if known_schema.has_header] if known_schema else []
            categories = (
                {text for column in known_schema.columns for text in column.categories} if known_schema else None
            )
            has_header = detect_header(rows, names or self.settings.get_column_names(), categories)
        if has_header is None:
            flags = f"{mark_setting('header')} or {mark_setting('no_header')}"
            raise LineError(self.name, head[0][0], f"cannot determine whether this row is a header; pass {flags}")
        if not has_header:
            return head
        self._header = rows[0]
        if len(rows) > 2 and rows[1] != rows[0] and has_units_row(rows[1:]):
            self.add_message("skipped a row of units below the header", is_warning=True, line=head[1][0])
            return head[2:]
        return head[1:]

    def _build_chunk(self, records: list[CsvRecord]) -> Chunk:
        width, header = len(self.column_names), self._header
        lines, rows, row_errors = [], [], {}
        for line, row in records:
            if is_empty_row(row) and not self._is_data_row(row):
                continue
            if header and row[-1] == header[-1] and [row[0].lstrip("\ufeff"), *row[1:]] == header:
                continue  # A repeated header in concatenated files.
            if len(row) != width:
                if row[0].startswith("# ") and len(row) < self.used_column_count:
                    continue
                if reason := self._describe_width_error(row):
                    row_errors[line], row = reason, []
                row = (row + [""] * width)[:width]
            lines.append(line)
            rows.append(row)
        cells = arrow.make_string_array(list(chain.from_iterable(zip(*rows))))
        columns = [cells.slice(j * len(rows), len(rows)) for j in range(width)]
        return Chunk(columns, np.array(lines, np.int64), row_errors)

    def _describe_width_error(self, row: CsvRow) -> str | None:
        reason = f"expected {self.used_column_count} cells in the row, got {len(row)}"
        if count_nonblank_cells(row[len(self.column_names) :]):
            return f"{reason}; quote cells that contain the delimiter, or pass {_DELIMITER_FLAG} or {_BAD_ROWS_FLAG} N"
        if len(row) < self.used_column_count and not self.settings.pad_rows:
            return f"{reason}; pass {mark_setting('pad_rows')} to pad short rows, or {_BAD_ROWS_FLAG} N to skip them"
        return None


def _describe_unsupported_format(sample: str) -> str | None:
    if reason := diagnose_foreign_matrix(sample.encode(errors="replace")):
        return reason
    if sample.count("\0") > len(sample) / 3:
        return f"found binary data or UTF-16 text; for UTF-16, pass {mark_setting('encoding')} utf-16-le or utf-16-be"
    if re.match(r'\s*(?:\[\s*)?\{\s*"', sample):
        return "expected JSON lines with one object per line, got a single JSON document"
    if re.match(r"\s*[-+.\d?]+( qid:\S+)?( \d+:[-+.\deE]+){2}", sample):
        return "expected a table, got libsvm text"
    return None
