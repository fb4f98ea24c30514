"""Parse a column of cells as numbers. Arrow and two kernels convert the common formats, and `CellParser` the rest.

The kernels exist because most cells have a few bytes, on which Arrow's kernels take five times as long.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sofia_py.io.formats import arrow
from sofia_py.io.formats.arrow import ArrowArray
from sofia_py.io.formats.number_text import (
    FLOAT32_MAX,
    INTEGER_POWERS_OF_TEN,
    MINUS,
    POWERS_OF_TEN,
    ZERO,
    decode_digits,
    get_byte,
    scan_digits,
)
from sofia_py.rows.schema import DATE, SECONDS_PER_DAY, TIME, Column
from sofia_py.runtime.jit.array_types import Array, Bytes, Doubles, Indices, UInt64s, f64, i64, u64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import load_word
from sofia_py.tables.cells import MISSING, TEXT, UNITLESS, CellParser, get_unit_factor, normalise_cell
from sofia_py.tables.times import DATE_LIKE_PATTERN, MONTHS, WEEKDAY_PREFIX_PATTERN, parse_compact_dates, parse_period

SCAN_NUMBER, SCAN_EMPTY, SCAN_OTHER = range(3)
_EXACT_DIGITS = 15  # An integer of up to this many digits, divided by a power of ten, gives the nearest double.
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15
_MAX_SCALAR_CELLS = 200  # Up to this many distinct cells, parsing each one is faster than vectorised passes.
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_POSSIBLE_VALUE_PATTERN = (
    rf"(?i)^(?:[^a-z]|{'|'.join(MONTHS)}|{WEEKDAY_PREFIX_PATTERN}|p(?:\d+d)?t\d|n[/.]?a|null|none|missing)"
)
_ISO_DATE = r"^\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?%s)%s$"
_ISO_DATE_BY_ZONE = {None: _ISO_DATE % ("", "?"), "UTC": _ISO_DATE % (r"(?:Z|[-+]\d\d:\d\d)", "")}
_parse_cell_cached = lru_cache(1 << 14)(CellParser.parse_cell)


def parse_short_numbers(cells: ArrowArray, mark: str) -> tuple[Doubles, Bytes]:
    """Return the value of each cell such as -12.5 (otherwise NaN), and its SCAN_ status. `mark` is the decimal mark."""
    numbers, statuses = np.empty(len(cells)), np.empty(len(cells), np.uint8)
    _scan_numbers(*_pad_string_buffers(cells), ord(mark), numbers, statuses)
    return numbers, statuses


@kernel()
def _scan_numbers(offsets: Indices, data: Bytes, mark: int, numbers: Doubles, statuses: Bytes) -> None:
    for i in range(len(numbers)):
        start, end = i64(offsets[i]), i64(offsets[i + 1])
        is_negative = get_byte(data, start) == MINUS
        first = start + is_negative
        integer_length = max(_count_digits(data, first, end), 0)
        digits, position, fraction_length = (
            decode_digits(data, first, integer_length) * (integer_length > 0),
            first + integer_length,
            0,
        )
        if position < end and get_byte(data, position) == mark:
            fraction_length = _count_digits(data, position + 1, end)
            digits = digits * INTEGER_POWERS_OF_TEN[u64(fraction_length)] + decode_digits(
                data, position + 1, fraction_length
            )
            position += fraction_length + (fraction_length > 0)
        is_number = (position == end) & (0 < integer_length + fraction_length <= _EXACT_DIGITS)
        value = f64(digits) / POWERS_OF_TEN[u64(fraction_length)] * (1 - 2 * is_negative)
        numbers[i] = value if is_number else np.nan
        statuses[i] = SCAN_NUMBER if is_number else SCAN_EMPTY if start == end else SCAN_OTHER


@inline
def _count_digits(data: Bytes, offset: int, end: int) -> int:
    """Return the number of digits at `offset`, up to eight. Cells have no separator, so `end` bounds the count."""
    return min(scan_digits(data, offset)[1], end - offset)


def _pad_string_buffers(cells: ArrowArray) -> tuple[Indices, Bytes]:
    """Return the cells' offsets and bytes, padded so that 8-byte loads may pass the end of the last cell."""
    offsets = arrow.get_string_buffers(cells)[0]
    return offsets - offsets[0], np.concatenate([arrow.get_string_bytes(cells), np.zeros(24, np.uint8)])


def factorise_strings(cells: ArrowArray) -> tuple[Indices, Indices]:
    """Return the row of each distinct string's first occurrence, and each row's index among those strings."""
    first_rows, codes = np.empty((2, len(cells)), np.uint32)
    slots, hashes = np.zeros(2 << len(cells).bit_length(), np.uint32), np.empty(len(cells), np.uint64)
    return first_rows[: _assign_codes(*_pad_string_buffers(cells), slots, hashes, first_rows, codes)], codes


@kernel()
def _assign_codes(
    offsets: Indices, data: Bytes, slots: Indices, hashes: UInt64s, first_rows: Indices, codes: Indices
) -> int:
    """Return the distinct count. `slots` is a hash table of codes + 1. Hashes of up to seven bytes never collide."""
    count, mask = 0, u64(len(slots) - 1)
    for i in range(len(codes)):
        start, size = i64(offsets[i]), i64(offsets[i + 1]) - i64(offsets[i])
        hash_value = (_load_partial_word(data, start, min(size, 7)) | u64(min(size, 8)) << u64(56)) * u64(
            _HASH_MULTIPLIER
        )
        for offset in range(7, size, 7):
            hash_value = (
                hash_value ^ hash_value >> u64(29) ^ _load_partial_word(data, start + offset, min(size - offset, 7))
            ) * u64(_HASH_MULTIPLIER)
        slot = (hash_value ^ hash_value >> u64(20)) >> u64(36) & mask
        while slots[slot]:
            code = u64(slots[slot]) - u64(1)
            if hashes[code] == hash_value and _is_equal_text(offsets, data, u64(first_rows[code]), start, size):
                break
            slot = slot + u64(1) & mask
        if not slots[slot]:
            slots[slot], hashes[count], first_rows[count] = count + 1, hash_value, i
            count += 1
        codes[i] = slots[slot] - 1
    return count


@inline
def _is_equal_text(offsets: Indices, data: Bytes, row: int, start: int, size: int) -> bool:
    other = i64(offsets[row])
    differences = u64(i64(offsets[row + u64(1)]) - other != size)
    if size > 7 and not differences:
        for offset in range(0, size - 8, 8):
            differences |= load_word(data, start + offset) ^ load_word(data, other + offset)
        differences |= load_word(data, start + size - 8) ^ load_word(data, other + size - 8)
    return not differences


@inline
def _load_partial_word(data: Bytes, start: int, count: int) -> int:
    """Return the `count` bytes at `start` as an integer. `count` is less than eight."""
    return load_word(data, start) & (u64(1) << u64(8 * count)) - u64(1)


@dataclass(frozen=True)
class ParsedColumn:
    """The number and cell type of each cell of a column."""

    numbers: Doubles  # NaN where a cell has none.
    cell_types: list[str]
    type_codes: Array  # Each cell's index in `cell_types`, where 0 is UNITLESS and 1 is MISSING.
    digits: ArrowArray = None  # The original text of the numbers, if they were text.
    factorised: tuple[ArrowArray, Array] | None = None  # The result of `factorise_cells`, if it was computed.
    may_have_leading_zero: bool = True  # False if the result of `has_leading_zero` is already known to be False.

    def has_leading_zero(self) -> bool:
        """Return whether a unitless number was written with a leading zero, as in 007."""
        if not self.may_have_leading_zero:
            return False
        offsets, data = arrow.get_string_buffers(self.digits)
        rows = np.flatnonzero((data.take(offsets[:-1], mode="clip") == ZERO) & (np.diff(offsets) > 1))
        starts = offsets[rows[self.type_codes[rows] == 0]]
        return bool((data[starts + 1] - ZERO < 10).any())

    def get_type_masks(self) -> list[tuple[str, Array]]:
        """Return each cell type that occurs, with a boolean mask of its cells."""
        if not np.count_nonzero(self.type_codes):
            return [(UNITLESS, self.type_codes == 0)]
        masks = ((cell_type, self.type_codes == code) for code, cell_type in enumerate(self.cell_types))
        return [(cell_type, mask) for cell_type, mask in masks if np.count_nonzero(mask)]

    def parse_periods(self) -> ParsedColumn:
        """Return the column with each period, such as 2018-01, parsed as its start date."""
        if self.factorised is None:
            return self
        texts, indices = self.factorised
        is_candidate = arrow.to_numpy(pc.match_substring_regex(texts, r"^.{0,12}\d{4}.{0,20}$"), bool)
        date_code = self.cell_types.index(DATE) if DATE in self.cell_types else 1
        is_candidate[indices[self.type_codes == date_code]] = False
        starts = np.full(len(texts), np.nan)
        candidates = texts.filter(arrow.from_numpy(is_candidate)).to_pylist()
        starts[is_candidate] = [parse_period(normalise_cell(text)) for text in candidates]
        cell_types = _list_cell_types(*self.cell_types, DATE)
        is_period = ~np.isnan(starts[indices]) & (self.type_codes != 1)
        numbers = np.where(is_period, starts[indices], self.numbers)
        return ParsedColumn(numbers, cell_types, np.where(is_period, cell_types.index(DATE), self.type_codes))

    def convert_to_unit(self, column: Column) -> tuple[Doubles, Array]:
        """Return the numbers in `column.unit`, and a mask of incompatible cells. Those and missing values are NaN."""
        if column.unit == DATE and self.factorised and self.cell_types != _list_cell_types(DATE):
            return self.parse_periods().convert_to_unit(column)
        factors = np.array([get_unit_factor(cell_type, column.unit) for cell_type in self.cell_types], float)
        numbers = self.numbers if factors[0] == 1 and len(factors) == 2 else self.numbers * factors[self.type_codes]
        if column.has_compact_dates:
            numbers = np.where(self.type_codes == 0, parse_compact_dates(self.numbers), numbers)
        return numbers, np.isnan(numbers) & (self.type_codes != 1)


def _list_cell_types(*others: str) -> list[str]:
    return list(dict.fromkeys([UNITLESS, MISSING, *others]))


def cast_to_text(cells: ArrowArray) -> ArrowArray:
    """Return `cells` as the strings of a CSV file, whatever their Arrow type. A missing value is empty."""
    if cells.type == pa.string():
        texts = cells
    elif pa.types.is_floating(cells.type):
        texts = _format_floats(cells)
    elif pa.types.is_timestamp(cells.type):  # Arrow writes as many decimals as the unit has.
        texts = pc.replace_substring_regex(cells.cast(pa.string()), r"(?:(\.\d*[1-9])|\.)0*(Z?)$", r"\1\2")
        texts = pc.replace_substring_regex(texts, " 00:00:00$", "")
    elif is_list_type(cells.type):
        inner = pc.binary_join(cells.cast(pa.list_(pa.string())), arrow.make_string_scalar(", "))
        opening, closing, separator = map(arrow.make_string_scalar, ("[", "]", ""))
        texts = pc.binary_join_element_wise(opening, inner, closing, separator)
    else:
        texts = cells.cast(pa.string())
    return pc.coalesce(texts, arrow.make_string_scalar("")) if texts.null_count else texts


def _format_floats(cells: ArrowArray) -> ArrowArray:
    """Return floats as text. Integers get all their digits, not an exponent, as long codes are often floats."""
    numbers = _cast_to_float64(cells)
    texts = arrow.mask_strings(cells.cast(pa.string()), ~np.isnan(numbers))
    is_long = (np.abs(numbers) >= 1e9) & (np.abs(numbers) < 2.0**63) & (numbers == np.rint(numbers))
    if not is_long.any():
        return texts
    digits = arrow.from_numpy(np.where(is_long, numbers, 0).astype(np.int64)).cast(pa.string())
    return pc.if_else(arrow.from_numpy(is_long), digits, texts)


def factorise_cells(cells: ArrowArray) -> tuple[ArrowArray, Array]:
    """Return the distinct cells as text, and each cell's index among them."""
    if cells.type == pa.string() or is_list_type(cells.type):
        first_rows, indices = factorise_strings(cells := cast_to_text(cells))
        return cells.take(arrow.from_numpy(first_rows)), indices
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    return cast_to_text(encoded.dictionary), arrow.to_numpy(encoded.indices, np.int32)


def is_numeric(cells: ArrowArray) -> bool:
    """Return whether `cells` has an integer, floating-point or decimal type."""
    return pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) or pa.types.is_decimal(cells.type)


def is_fractional_type(arrow_type: Any) -> bool:
    """Return whether `arrow_type` can store non-integer numbers."""
    return pa.types.is_floating(arrow_type) or (pa.types.is_decimal(arrow_type) and arrow_type.scale > 0)


def is_list_type(arrow_type: Any) -> bool:
    """Return whether `arrow_type` is a list, large list or fixed-size list."""
    return pa.types.is_list(arrow_type) or pa.types.is_large_list(arrow_type) or pa.types.is_fixed_size_list(arrow_type)


def parse_column(cells: ArrowArray, parser: CellParser) -> ParsedColumn:
    """Return the number and cell type of each of `cells`."""
    if pa.types.is_temporal(cells.type):
        return _parse_temporal(cells)
    if is_numeric(cells) and not parser.date_formats:
        numbers = _cast_to_float64(cells)
        is_padded = pa.types.is_decimal(cells.type) and is_fractional_type(cells.type)  # As in 1.500000.
        return _classify_numbers(numbers, parser, arrow.from_numpy(numbers) if is_padded else None)
    cells = cast_to_text(cells)
    if not parser.date_formats and (values := _parse_simple_numbers(cells, parser) or _parse_iso_dates(cells, parser)):
        return values
    texts, indices = factorise_cells(cells)
    values = _parse_distinct_cells(texts, parser)
    digits = cells if np.isnan(values.numbers).all() else values.digits.take(arrow.from_numpy(indices))
    return ParsedColumn(
        values.numbers[indices], values.cell_types, values.type_codes[indices], digits, (texts, indices)
    )


def parse_numeric_columns(columns: list[ArrowArray], parser: CellParser) -> list[ParsedColumn]:
    """Return equally long text columns parsed in one pass, or [] unless all have only ordinary or missing numbers."""
    joined = pa.concat_arrays(columns)
    if parser.date_formats or joined.null_count or not (values := _parse_simple_numbers(joined, parser)):
        return []
    shape, has_leading_zero = (len(columns), -1), values.has_leading_zero()
    if parser.decimal == ",":
        columns = [values.digits.slice(j * len(cells), len(cells)) for j, cells in enumerate(columns)]
    return [
        ParsedColumn(numbers, values.cell_types, type_codes, digits, None, has_leading_zero)
        for numbers, type_codes, digits in zip(values.numbers.reshape(shape), values.type_codes.reshape(shape), columns)
    ]


def _cast_to_float64(cells: ArrowArray) -> Doubles:
    if pa.types.is_decimal(cells.type):  # Arrow's direct cast can differ in the last bit.
        cells = cells.cast(pa.string())
    return arrow.to_numpy(cells.cast(pa.float64(), safe=False), np.float64, np.nan)


def _parse_temporal(cells: ArrowArray) -> ParsedColumn:
    is_date = pa.types.is_date(cells.type) or pa.types.is_timestamp(cells.type)
    cells = cells.cast(pa.timestamp("ms")) if pa.types.is_date(cells.type) else cells
    ticks = cells.view(pa.int64() if cells.type.bit_width == 64 else pa.int32())
    ticks, per_second = arrow.to_numpy(ticks.cast(pa.int64()), np.int64), _TICKS_PER_SECOND[cells.type.unit]
    integer_seconds = ticks // per_second  # NumPy's divmod is far slower.
    is_missing = arrow.to_numpy(cells.is_null(), bool)
    seconds = np.where(is_missing, np.nan, integer_seconds + (ticks - integer_seconds * per_second) / per_second)
    numbers = seconds / SECONDS_PER_DAY if is_date else seconds
    return ParsedColumn(numbers, _list_cell_types(DATE if is_date else TIME), 2 - is_missing.view(np.uint8))


def _classify_numbers(numbers: Doubles, parser: CellParser, digits: ArrowArray = None) -> ParsedColumn:
    for code in parser.missing_codes:
        numbers = np.where(numbers == code, np.nan, numbers)
    is_missing, too_large = np.isnan(numbers), np.abs(numbers) > FLOAT32_MAX
    if not too_large.any():
        return ParsedColumn(numbers, _list_cell_types(), is_missing.view(np.uint8), digits)
    cell_type = MISSING if {"inf", "-inf"} & parser.missing and np.isinf(numbers[too_large]).all() else TEXT
    codes = np.where(too_large, _list_cell_types(cell_type).index(cell_type), is_missing)
    return ParsedColumn(np.where(too_large, np.nan, numbers), _list_cell_types(cell_type), codes, digits)


def _parse_simple_numbers(cells: ArrowArray, parser: CellParser) -> ParsedColumn | None:
    """Fast path for a column of ordinary numbers and missing values. Return None for any other column."""
    if not len(cells) or _parse_cell_cached(parser, cells[0].as_py())[1] not in (UNITLESS, MISSING):
        return None
    numbers, statuses = parse_short_numbers(cells, parser.decimal)
    digits = cells
    if parser.decimal == ",":
        digits = pc.replace_substring(cells, ",", ".")
    if statuses.max(initial=0) == SCAN_OTHER:
        other_rows, (offsets, data) = np.flatnonzero(statuses == SCAN_OTHER), arrow.get_string_buffers(cells)
        is_long = data[offsets[other_rows + 1] - 1] - ZERO < 10  # A final digit suggests a long number.
        if not is_long.all():
            # Most text columns fail on the first few cells.
            for text_rows in other_rows[~is_long][:8], other_rows[~is_long]:
                texts = factorise_cells(cells.take(arrow.from_numpy(text_rows)))[0]
                if any(_parse_cell_cached(parser, text.as_py())[1] != MISSING for text in texts):
                    return None
        if is_long.any():
            if parser.decimal == "," and b"." in arrow.get_string_bytes(cells).tobytes():
                return None
            try:
                long_rows = other_rows[is_long]
                _cast_to_float64(digits.take(arrow.from_numpy(long_rows[:8])))  # Fail early: many failures are slow.
                numbers[long_rows] = _cast_to_float64(digits.take(arrow.from_numpy(long_rows)))
            except pa.ArrowInvalid:
                return None
    return _classify_numbers(numbers, parser, digits)


def _parse_iso_dates(cells: ArrowArray, parser: CellParser) -> ParsedColumn | None:
    """Fast path for ISO dates and empty cells, all with a zone or all without. Return None for other columns."""
    is_filled = np.diff(arrow.get_string_buffers(cells)[0]) > 0
    first = len(cells) and cells[int(is_filled.argmax())].as_py()
    for zone, pattern in _ISO_DATE_BY_ZONE.items():
        if first and re.match(pattern, first) and not any(map(DATE_LIKE_PATTERN.fullmatch, parser.missing)):
            with suppress(pa.ArrowInvalid):
                return _parse_temporal(arrow.mask_strings(cells, is_filled).cast(pa.timestamp("us", zone)))
    return None


def _parse_distinct_cells(texts: ArrowArray, parser: CellParser) -> ParsedColumn:
    numbers, codes = np.full(len(texts), np.nan), np.full(len(texts), -1, np.int32)
    code_by_type, digits = {cell_type: code for code, cell_type in enumerate(_list_cell_types())}, texts
    if len(texts) > _MAX_SCALAR_CELLS and not parser.date_formats:
        digits = _parse_common_formats(pc.utf8_trim_whitespace(texts), parser, numbers, codes, code_by_type)
    if len(rows := np.flatnonzero(codes < 0)):
        results = [_parse_cell_cached(parser, cell) for cell in texts.take(arrow.from_numpy(rows)).to_pylist()]
        numbers[rows] = [float(number or "nan") for number, _ in results]
        is_unparsed = codes < 0
        codes[rows] = [code_by_type.setdefault(cell_type, len(code_by_type)) for _, cell_type in results]
        number_texts = arrow.make_string_array([number for number, _ in results])
        digits = pc.replace_with_mask(digits, arrow.from_numpy(is_unparsed), number_texts)
    return ParsedColumn(numbers, list(code_by_type), codes, digits)


def _parse_common_formats(
    texts: ArrowArray, parser: CellParser, numbers: Doubles, codes: Array, code_by_type: dict[str, int]
) -> ArrowArray:
    """Fill `numbers` and `codes` for words, ISO dates and times, and the modal unit. Return the numbers' digits."""

    def match_pattern(pattern: str) -> Array:
        return arrow.to_numpy(pc.match_substring_regex(texts, pattern), bool)

    def assign_cells(mask: Array, cell_type: str, values: Doubles | float) -> None:
        if mask.any():
            numbers[mask], codes[mask] = values, code_by_type.setdefault(cell_type, len(code_by_type))

    assign_cells(~match_pattern(_POSSIBLE_VALUE_PATTERN + "|^$"), TEXT, np.nan)
    samples = [_parse_cell_cached(parser, texts[row * len(texts) // 5].as_py())[1] for row in range(5)]
    modal_type, digits = max(samples, key=samples.count), texts
    if modal_type == DATE:
        for zone, pattern in _ISO_DATE_BY_ZONE.items():
            mask = match_pattern(pattern)
            with suppress(pa.ArrowInvalid):
                timestamps = texts.filter(arrow.from_numpy(mask)).cast(pa.timestamp("us", zone))
                assign_cells(mask, DATE, _parse_temporal(timestamps).numbers)
    elif modal_type == TIME:
        mask = match_pattern(r"^\d\d:[0-5]\d:[0-5]\d$")
        clocks = arrow.get_string_bytes(texts.filter(arrow.from_numpy(mask))).reshape(-1, 8) - ZERO
        assign_cells(mask, TIME, clocks @ np.array([36000, 3600, 0, 600, 60, 0, 10, 1]))
    elif not modal_type.startswith("("):
        mark, unit = parser.decimal, re.escape(modal_type)
        group = "." if mark == "," else ","
        number = rf"(?:\d{{1,15}}|[1-9]\d{{0,2}}(?:[{group}]\d{{3}}){{1,4}})(?:[{mark}]\d+)?"
        prefixed = f"|{unit}{number}" if modal_type in "$€£¥" else ""
        mask = match_pattern(f"^-?(?:{number} ?{unit}{prefixed})$")
        digits = pc.utf8_trim(pc.replace_substring(texts, modal_type, "") if modal_type else texts, " ")
        digits = pc.replace_substring(pc.replace_substring(digits, group, ""), mark, ".")
        assign_cells(mask, modal_type, _cast_to_float64(digits.filter(arrow.from_numpy(mask))))
    if parser.missing:
        is_listed = pc.is_in(texts, arrow.make_string_array(list(parser.missing)))
        codes[arrow.to_numpy(is_listed, bool) | np.isin(numbers, list(parser.missing_codes))] = -1
    return digits


def format_number_cells(numbers: Doubles, digits: ArrowArray) -> ArrowArray:
    """Return `numbers` as text: `digits` if given, or ten significant digits, which resolve a date's seconds."""
    if digits is not None:
        return digits if digits.type == pa.string() else digits.cast(pa.string())
    # Integers give the same text faster through an integer cast.
    bounded = np.where(np.abs(numbers) < 1e10, numbers, np.isfinite(numbers) / 2)
    if (bounded == (integers := bounded.astype(np.int64))).all():
        return arrow.from_numpy(integers).cast(pa.string())
    with np.errstate(all="ignore"):
        scales = 10.0 ** np.clip(9 - np.floor(np.log10(np.abs(numbers))), 0, 22)
    rounded = np.rint(scaled := numbers * scales)
    ties = np.flatnonzero(np.abs(scaled - rounded) == 0.5)  # Rounding in the product may have caused these.
    rounded /= scales
    rounded[ties] = [float(f"{number:.10g}") for number in numbers[ties].tolist()]
    return arrow.from_numpy(rounded).cast(pa.string())
