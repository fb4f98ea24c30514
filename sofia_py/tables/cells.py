"""Parse a single cell, given as text or as a Python value, into a number, date, time, missing value or text."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from sofia_py.io.formats.number_text import FLOAT32_MAX
from sofia_py.rows.schema import DATE, LAP_TIME, SECONDS_PER_DAY, TIME
from sofia_py.runtime.errors import quote_token
from sofia_py.tables.times import DATE_LIKE_PATTERN, SECONDS_PER_UNIT, detect_day_first, parse_date, parse_time

# A cell type is one of these, DATE, TIME, or the unit next to the number. Units never contain parentheses.
UNITLESS, TEXT, MISSING = "", "(text)", "(missing)"
SHORT_TIME = "(short time)"  # 12:30, read as hours and minutes.
LONG_CELL_BYTES = 100  # Columns with a greater mean cell size are not parsed as numbers or dates.
CURRENCIES = frozenset("$€£¥₹₩₽₺")

_MISSING_PATTERN = re.compile(
    r"(?i)|[?.–—]|-+|n/?a|n\.a\.|<na>|-?nan|nat|null|none|missing|\\N|#(n/a|div/0!|value!|ref!|num!|null!|name\?)"
)
# A decimal number, or an identifier that is not a duration such as PT90M.
_SIMPLE_CELL_PATTERN = re.compile(r"(?ai)(?P<number>-?\d{1,20}(?:\.\d+)?)|(?!p\d*d?t)[a-z_]\w*")
_ASCII_TRANSLATION = {0x2212: "-", 0x2019: "'", 0: "", 0x200B: "", 0xFEFF: ""} | {
    wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)
}
_SYMBOLS = "".join(sorted(CURRENCIES))
# How spreadsheets display 0.
_ACCOUNTING_ZERO = re.compile(rf"([{_SYMBOLS}]) ?[-–—]|[-–—] ?([{_SYMBOLS}])")
_QUANTITY = re.compile(
    rf"(?P<before>[-+( {_SYMBOLS}]{{0,5}})(?P<digits>[.,]?[0-9](?:[0-9.,']| (?=[0-9]))*)(?P<power>[eE][-+]?[0-9]+)?"
    rf"(?P<after>-|\)? ?(?:[%{_SYMBOLS}]|°?[^\W\d_²³¹⁰-⁹¼-¾][^\d\s()+-]{{0,7}}|°)?\)?)"
)
_DIGITS_BY_MARK = {
    mark: re.compile(
        rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[{group} '][0-9]{{3}})+|[1-9][0-9]?(?:{group}[0-9]{{2}})+{group}[0-9]{{3}})"
        rf"(?:[{mark}][0-9]*)?"
    )
    for mark, group in ((".", ","), (",", r"\."))
}


def normalise_cell(cell: str) -> str:
    """Return `cell` on one line in NFC form, without padding or invisible characters."""
    if cell.isascii() and cell.isalnum():
        return cell
    return " ".join(unicodedata.normalize("NFC", cell.translate(_ASCII_TRANSLATION)).split())


def normalise_category(cell: str) -> str:
    """Return the normalised cell, with true and false in lower case."""
    text = normalise_cell(cell)
    return text.lower() if text.lower() in ("true", "false") else text


def fold_name(text: str) -> str:
    """Return `text` case-folded, without spaces, underscores, inner hyphens or a final full stop."""
    return re.sub(r"[\s_]|(?<=\w)-(?=\w)|\.$", "", text.casefold())


def quote_text(text: str) -> str:
    """Return `text` quoted and truncated for a message."""
    return quote_token(text.encode(errors="backslashreplace"))


def is_missing(cell: str) -> bool:
    """Return whether `cell` is a standard missing-value marker, such as NA."""
    return bool(_MISSING_PATTERN.fullmatch(normalise_cell(cell)))


def format_text_list(texts: Sequence[str], max_count: int = 12) -> str:
    """Return the first `max_count` texts, quoted and comma-separated, and the number of omitted ones."""
    listed = ", ".join(map(quote_text, texts[:max_count]))
    return f"{listed} and {len(texts) - max_count} more" if len(texts) > max_count else listed


@lru_cache(1 << 12)
def is_number(cell: str) -> bool:
    """Return whether `cell` is a number or a date, with either decimal mark."""
    if match := _SIMPLE_CELL_PATTERN.fullmatch(cell):  # Layout detection tests thousands of cells.
        return bool(match["number"])
    if any(CellParser(mark).parse_cell(cell)[1] not in (TEXT, MISSING) for mark in ".,"):
        return True
    return bool(DATE_LIKE_PATTERN.fullmatch(cell.strip()))


def count_decimal_marks(cells: Iterable[str]) -> tuple[Counter[str], list[str]]:
    """Return the number of cells that are valid only with each decimal mark, and the ambiguous cells, such as 1,234."""
    mark_counts, ambiguous = Counter[str](), []
    for cell in cells:
        if ("." in cell or "," in cell) and (match := _QUANTITY.fullmatch(normalise_cell(cell))):
            marks = [mark for mark in ".," if _DIGITS_BY_MARK[mark].fullmatch(match["digits"])]
            if len(marks) == 1 and match["digits"][-1].isdigit():
                mark_counts[marks[0]] += 1
            elif len(marks) == 2 and re.search("[.,]", match["digits"]):
                ambiguous.append(cell)
    return mark_counts, ambiguous


@dataclass(frozen=True)
class CellParser:
    """Parses cells with the number and date conventions of one column of one file."""

    decimal: str = "."
    missing: frozenset[str] = frozenset()  # In addition to the standard missing-value markers.
    date_formats: tuple[str, ...] = ()
    day_first: bool | None = None
    has_unknown_zone: bool = False  # Whether the storage type omits whether times are in UTC or local.

    def parse_cell(self, cell: str) -> tuple[str, str]:
        """Return the cell's number as libsvm text ("" if it has none), and its cell type."""
        text = normalise_cell(cell)
        if text in self.missing or _MISSING_PATTERN.fullmatch(text):
            return "", MISSING
        if (days := parse_date(text, self.date_formats, self.day_first)) is not None:
            return f"{days:.17g}", DATE
        if zero := _ACCOUNTING_ZERO.fullmatch(text):
            return "0", zero[1] or zero[2]
        number, unit = self._parse_quantity(text)
        if unit == TEXT and (time := parse_time(text)):
            return f"{time[0]:.17g}", SHORT_TIME if time[1] else TIME
        return ("", MISSING) if number and float(number) in self.missing_codes else (number, unit)

    @cached_property
    def missing_codes(self) -> set[float]:
        return {float(number) for number, unit in map(self._parse_quantity, self.missing) if unit == UNITLESS}

    def _parse_quantity(self, text: str) -> tuple[str, str]:
        match = _QUANTITY.fullmatch(text)
        if not match or not _DIGITS_BY_MARK[self.decimal].fullmatch(match["digits"]):
            return "", TEXT
        number = re.sub(f"[^0-9{self.decimal}]", "", match["digits"]).replace(",", ".") + (match["power"] or "")
        affixes = match["before"] + match["after"]
        sign = {"": "", "+": "+", "-": "-", "()": "-"}.get(re.sub(r"[^-+()]", "", affixes))
        if sign is None or float(number) > FLOAT32_MAX:
            return "", TEXT
        return sign + number, re.sub(r"[-+() ]", "", affixes)


def get_unit_factor(cell_type: str, unit: str) -> float | None:
    """Return the factor that converts a number of `cell_type` to `unit`, or None if they are incompatible."""
    if unit in (TIME, LAP_TIME):
        return {TIME: 1, SHORT_TIME: 1 if unit == TIME else 1 / 60, **SECONDS_PER_UNIT}.get(cell_type)
    # An amount of money may omit its currency symbol.
    return 1 if cell_type == unit or (cell_type == UNITLESS and unit in CURRENCIES) else None


def to_builtin_value(cell: Any) -> Any:
    """Return a Python, NumPy or pandas scalar as a built-in value, with None for every kind of null."""
    if isinstance(cell, np.datetime64 | np.timedelta64):
        cell = cell.astype(f"{cell.dtype.kind}8[us]")  # With nanoseconds, item() would return an int.
    if isinstance(cell, np.generic):
        cell = cell.item()
    is_null = type(cell).__name__ in ("NAType", "NaTType") or (type(cell) is float and cell != cell)
    return None if is_null else cell


def parse_scalar(cell: Any, parser: CellParser) -> tuple[float, str]:
    """Return the number (or NaN) and cell type of a built-in value. A value that is ambiguous alone has type TEXT."""
    if type(cell) in (int, float, bool) and not parser.date_formats and abs(cell) <= FLOAT32_MAX:
        return (math.nan, MISSING) if cell in parser.missing_codes else (float(cell), UNITLESS)
    if isinstance(cell, date):
        timestamp = cell if isinstance(cell, datetime) else datetime(cell.year, cell.month, cell.day)
        return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp() / SECONDS_PER_DAY, DATE
    if type(cell) is not str:
        return math.nan, MISSING if cell is None else TEXT
    mark_counts, ambiguous = count_decimal_marks([cell])
    if ambiguous:
        return math.nan, TEXT
    day_first = detect_day_first([cell])
    if mark_counts[","] or day_first is not None:
        parser = replace(parser, decimal="," if mark_counts[","] else ".", day_first=day_first)
    number, cell_type = parser.parse_cell(cell)
    return float(number or "nan"), cell_type
