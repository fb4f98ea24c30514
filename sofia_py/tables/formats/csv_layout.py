"""Read the lines of delimited text, and detect its layout: delimiter, titles, header, units row and footer."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import dropwhile, filterfalse, islice, pairwise
from typing import Any

from sofia_py.runtime.errors import LineError, SofiaError, mark_setting
from sofia_py.tables.cells import fold_name, is_missing, is_number, normalise_category, normalise_cell

MAX_LINE_CHARACTERS = 1 << 24
_BLOCK_CHARACTERS = 1 << 20
_FOOTER_LINE_COUNT = 20  # Block reads withhold this many final lines, which may be totals or notes.
_MAX_SAMPLED_COLUMNS = 200
_VECTOR_PATTERN = re.compile(r"\[[-+.,\deE ]*\]|\{[-+.,\deE ]*\}")
_SPACED_CELL = re.compile(r'(?P<quoted>"(?:[^"]|"")*"(?![^ \r\n]))|[^ \r\n]+')

CsvRow = list[str]


class LineReader:
    """Reads a text file by line or by block. `line_count` is the number of lines consumed."""

    def __init__(self, stream: Any, name: str, encoding: str) -> None:
        self.name, self.encoding, self.line_count = name, encoding, 0
        self._text, self._pending = io.TextIOWrapper(stream, encoding, newline=""), deque[str]()
        self.last_filled_line = 0  # The number of the last line that was read individually and is not blank.

    def __iter__(self) -> LineReader:
        return self

    def __next__(self) -> str:
        line = self._pending.popleft() if self._pending else self._read_line()
        if not line:
            raise StopIteration
        self.line_count += 1
        if line.strip(" \r\n"):
            self.last_filled_line = self.line_count
        if len(line) > MAX_LINE_CHARACTERS:
            raise LineError(
                self.name, self.line_count, f"the line length exceeds the limit of {MAX_LINE_CHARACTERS} characters"
            )
        return line

    def unread_lines(self, lines: Sequence[str]) -> None:
        """Push `lines` back, so that they are read again."""
        self._pending.extendleft(reversed(lines))
        self.line_count -= len(lines)

    def read_text_block(self) -> str:
        """Return a block of complete lines without updating `line_count`, or "" if only the final lines remain."""
        with self._translate_decode_errors():
            new_text = self._text.read(_BLOCK_CHARACTERS)
        last_line = self._read_line()
        text, self._pending = "".join([*self._pending, new_text, last_line]), deque()
        newline = "\n" if "\n" in text else "\r"
        end = len(text.rstrip(" \t\r\n,;|"))
        for _ in range(_FOOTER_LINE_COUNT):
            end = max(text.rfind(newline, 0, end), 0)
        quote_count = text.count('"', 0, end) if '"' in text else 0
        for _ in range(10 * _FOOTER_LINE_COUNT):  # Find a line end that is outside quotes.
            if quote_count % 2 == 0:
                break
            previous_end = max(text.rfind(newline, 0, end), 0)
            end, quote_count = previous_end, quote_count - text.count('"', previous_end, end)
        end += end > 0
        if len(new_text) == _BLOCK_CHARACTERS and (not end or len(text) - end > MAX_LINE_CHARACTERS // 2):
            end = len(text)  # Withholding lines this long would accumulate too much text.
        self._pending.extend(split_lines(text[end:]))
        return text[:end]

    def _read_line(self) -> str:
        with self._translate_decode_errors():
            return self._text.readline(MAX_LINE_CHARACTERS + 1)

    @contextmanager
    def _translate_decode_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:
            reason = (
                f"invalid {self.encoding} text; pass the file's {mark_setting('encoding')}, such as cp1252 or utf-16"
            )
            raise SofiaError(f"{self.name}: {reason}") from None


def split_lines(text: str) -> list[str]:
    """Return the lines of `text` with their terminators, splitting only at CR, LF and CRLF."""
    return io.StringIO(text, newline="").readlines()


def create_csv_reader(lines: Iterable[str], delimiter: str, strict: bool = True) -> Any:
    """Return a `csv.reader` that skips spaces after `delimiter`."""
    lines = map(_escape_literal_quotes, lines) if delimiter == " " else lines
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _escape_literal_quotes(line: str) -> str:
    """Return a space-separated line in which each quote that does not enclose a cell, as in a word, is escaped."""
    if '"' not in line:
        return line
    return _SPACED_CELL.sub(lambda match: match["quoted"] or '"' + match[0].replace('"', '""') + '"', line)


def is_empty_row(row: CsvRow) -> bool:
    """Return whether every cell is empty or whitespace."""
    return not any(map(str.strip, row))


def count_nonblank_cells(row: CsvRow) -> int:
    """Return the number of cells that contain more than whitespace."""
    return len(row) - list(map(str.strip, row)).count("")


def count_used_columns(rows: Iterable[CsvRow]) -> int:
    """Return the number of columns, excluding trailing columns that are blank in every row."""
    return max((next((j for j in range(len(row), 0, -1) if row[j - 1].strip()), 0) for row in rows), default=0)


def find_modal_width(rows: Sequence[CsvRow]) -> int:
    """Return the most frequent cell count of the non-comment rows, with a lower weight for widths under 3."""
    counts = Counter(len(row) for row in rows if not row[0].startswith("#")) or Counter(map(len, rows))
    return max(counts, key=lambda width: (counts[width] * min(width, 3), width), default=0)


def detect_delimiter(lines: Sequence[str], is_named_tsv: bool = False) -> str:
    """Return the delimiter that gives the most uniform row width and the most numbers. Space has lowest priority."""
    lines = [_VECTOR_PATTERN.sub("[]", line) for line in lines]  # Commas and spaces in a vector are not delimiters.

    def score_delimiter(delimiter: str) -> tuple[float, float]:
        rows: list[CsvRow] = []
        with suppress(csv.Error):
            rows.extend(islice(filterfalse(is_empty_row, create_csv_reader(lines, delimiter, strict=False)), 100))
        width = find_modal_width(rows)
        if width < 2:
            return 0, 0
        uniform_rows = [row for row in rows if len(row) == width]
        cells = [cell for row in uniform_rows[-10:] for cell in row[:_MAX_SAMPLED_COLUMNS] if cell]
        # With spaces as the delimiter, a cell with a colon may be the time part of a date.
        number_count = sum(is_number(cell) for cell in cells if delimiter != " " or ":" not in cell)
        return len(uniform_rows) / len(rows), number_count / max(len(cells), 1)

    if is_named_tsv and score_delimiter("\t")[0] > 0.5:
        return "\t"
    scores = {delimiter: sum(score_delimiter(delimiter)) for delimiter in "\t;,|"}
    best = max(scores, key=lambda delimiter: scores[delimiter])
    uniformity, number_fraction = score_delimiter(" ")
    if number_fraction > 0.5 and uniformity + number_fraction > scores[best] + 0.5:
        return " "
    return best if scores[best] > 0.5 else ","


def count_title_rows(rows: Sequence[CsvRow]) -> int:
    """Return the number of title rows above the table."""
    if len(rows) > 1 and _is_word2vec_header(rows[0], rows[1]):
        return 1
    width, numeric_indices = find_modal_width(rows), find_numeric_columns(rows)
    title_count = next((i for i, row in enumerate(rows) if not _is_title(row, width, numeric_indices)), 0)
    # Titles with several cells, such as names of column groups, are detected only by the header below them.
    half_width = max(map(count_nonblank_cells, rows)) / 2
    first_full = next(
        (i for i in range(title_count, len(rows)) if count_nonblank_cells(rows[i]) > half_width), title_count
    )
    number_count, word_count = _count_numbers_and_words(rows[first_full], numeric_indices)
    is_below_header = (
        title_count < first_full and _count_numbers_and_words(rows[first_full - 1], numeric_indices)[0] > 1
    )
    return first_full if word_count and not number_count and not is_below_header else title_count


def _is_word2vec_header(row: CsvRow, next_row: CsvRow) -> bool:
    """Return whether `row` has the word count and the vector length, and `next_row` a word and its vector."""
    length = count_nonblank_cells(next_row) - 1
    return length > 1 and len(row) == 2 and row[0].isdigit() and row[1] == str(length)


def _is_title(row: CsvRow, width: int, numeric_indices: set[int]) -> bool:
    if row[0].startswith(("#", "```")) and len(row) != width:
        return True
    text = normalise_cell(row[0])
    if count_nonblank_cells(row) > 1 or width < 2 or is_missing(text) or is_number(text):
        return False
    return len(row) == 1 or (width > 2 and (" " in text or 0 in numeric_indices))


def find_numeric_columns(rows: Sequence[CsvRow]) -> set[int]:
    """Return the indices of the mostly numeric columns in the last 20 rows, starting at the first row with a number."""
    sample = dropwhile(lambda row: not any(map(is_number, row[:_MAX_SAMPLED_COLUMNS])), (rows[1:] or rows)[-20:])
    balance = Counter[int]()
    for row in sample:
        for j, cell in enumerate(row[:_MAX_SAMPLED_COLUMNS]):
            balance[j] += 0 if is_missing(cell) else 1 if is_number(cell) else -1
    return {j for j in balance if balance[j] > 0}


def _count_numbers_and_words(row: CsvRow, numeric_indices: set[int]) -> tuple[int, int]:
    """Return the counts of numbers and of other non-missing cells that `row` has in the numeric columns."""
    cells = [row[j] for j in numeric_indices if j < len(row) and not is_missing(row[j])]
    number_count = sum(map(is_number, cells))
    return number_count, len(cells) - number_count


def detect_header(rows: Sequence[CsvRow], names: Iterable[str], categories: set[str] | None) -> bool | None:
    """Return whether the first row is a header, or None if that is ambiguous.

    `names` are the expected column names. `categories` are those of the schema, if there is one.
    """
    first, body = rows[0], rows[1:]
    expected = {fold_name(name) for name in names if name}
    named = [cell for cell in first if expected and fold_name(normalise_cell(cell)) in expected]
    if 2 * len(named) > len(expected):
        return True
    texts = {normalise_category(cell) for cell in first if not (is_missing(cell) or is_number(cell))}
    if categories is not None and texts <= categories:
        return False
    if texts.intersection(map(normalise_category, named)):
        return True
    number_count, word_count = _count_numbers_and_words(first, find_numeric_columns(rows))
    if word_count:
        others = [row for row in body if row[1:] != first[1:]]  # Concatenated files repeat their header.
        recurs = any(a == b and normalise_category(a) in texts for row in others for a, b in zip(row, first))
        return True if word_count > 2 * number_count and not recurs else None
    if categories is not None:
        return False
    if number_count:
        return None if _are_numbered_names(first, body) else False
    # In a table of text only, a header cell never recurs in its column, although other values repeat.
    columns = [(name, cells) for name, *cells in zip(*(r for r in rows if len(r) == len(first))) if name]
    if any(name in cells for name, cells in columns):
        return False
    repeats = any(2 * len(set(cells)) <= len(cells) for _, cells in columns)
    return not body or repeats or any(_is_name_of_long_cells(name, cells) for name, cells in columns) or None


def _is_name_of_long_cells(name: str, cells: Sequence[str]) -> bool:
    """Return whether `name` is one or two words and nearly all `cells`, such as documents, are much longer."""
    lengths = sorted(len(cell) for cell in cells if cell)
    is_short = (
        len(lengths) >= 5 and len(name) < lengths[len(lengths) // 20] and 3 * len(name) <= lengths[len(lengths) // 2]
    )
    return is_short and bool(re.fullmatch(r"\w+(?:[ .-]\w+)?", name.strip()))


def _are_numbered_names(first: CsvRow, body: Sequence[CsvRow]) -> bool:
    """Return whether `first` has consecutive years, or pandas' default names 0, 1, 2… above non-integer data."""
    cells = [cell.strip() for cell in first if is_number(cell)]
    if len(cells) < 2 or not all(re.fullmatch("[0-9]{1,4}", cell) for cell in cells):
        return False
    if any(int(b) - int(a) != 1 for a, b in pairwise(cells)):
        return False
    are_counts = all(re.fullmatch(r"[-+\d\s]*", cell) for row in body for cell in row if is_number(cell))
    return 1900 <= int(cells[0]) <= 2100 or (cells[0] == "0" and len(cells) > 2 and not are_counts)


def has_units_row(rows: Sequence[CsvRow]) -> bool:
    """Return whether `rows[0]`, the row below the header, has units where the other rows have numbers."""
    numeric_indices = find_numeric_columns(rows)
    number_count, word_count = _count_numbers_and_words(rows[0], numeric_indices)
    dashes = sum(rows[0][j].strip() == "-" for j in numeric_indices if j < len(rows[0]))
    has_text = any(not is_missing(cell) for j, cell in enumerate(rows[0]) if j not in numeric_indices)
    # A row of data may have one word, such as "unknown", for every number.
    has_distinct_words = (
        len({rows[0][j] for j in numeric_indices if j < len(rows[0]) and not is_missing(rows[0][j])}) > 1
    )
    return not number_count and (has_distinct_words if has_text else word_count + dashes > 1)


def is_footer(row: CsvRow, above: Sequence[CsvRow], width: int) -> bool:
    """Return whether the final `row` may be a total or a note."""
    j, text = next((j, normalise_cell(cell)) for j, cell in enumerate(row) if cell.strip())
    if re.fullmatch(r"(?i)(grand )?(totals?|sum):?", text):
        return width > 1 and not any(other[j : j + 1] == [row[j]] for other in above)
    is_prose = text == "```" or (" " in text and not is_number(text))
    return is_prose and j == 0 and count_nonblank_cells(row) == 1 and width > 2
