"""Rules of type inference: float32 offsets and date cycles; codes, ranges and IDs; errors for ambiguous columns.

A wrong inference is silent, so each rule requires positive evidence. Any one flag that an error offers resolves it.
"""

import math
import re
import shlex
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from sofia_py.io.formats.number_text import FLOAT32_MAX
from sofia_py.rows.block import MAX_CLASSES
from sofia_py.rows.schema import (
    CATEGORY,
    DATE,
    DAY_OF_YEAR,
    FEATURE,
    HOUR,
    LABEL,
    SECONDS_PER_DAY,
    TIME,
    WEEKDAY,
    Column,
)
from sofia_py.runtime.errors import LineError, mark_setting
from sofia_py.tables.cells import (
    CURRENCIES,
    MISSING,
    SHORT_TIME,
    TEXT,
    UNITLESS,
    get_unit_factor,
    normalise_category,
    quote_text,
)
from sofia_py.tables.settings import InferenceOptions
from sofia_py.tables.statistics import (
    LOW_CARDINALITY,
    MAX_CATEGORIES,
    MAX_DECLARED_CATEGORIES,
    MAX_ID_DUPLICATE_FRACTION,
    ColumnProfile,
    ColumnStatistics,
    get_max_distinct_cells,
)
from sofia_py.tables.times import DATE_LIKE_PATTERN, suggest_date_formats

TIMESTAMP_BOUNDS = 3e8, 1e9, 4e9  # Seconds since 1970: 1979, 2001 and 2096.
ID_NAME_PATTERN = re.compile(
    r"(?:^|[\W_])(?i:id|key|no|nr|nbr|num|number|index|row|uid|ref|sku|serial|code)\W*$|[a-z](?:Id|No|Number)$|ID$"
)
_TIME_NAME_PATTERN = re.compile(r"(?i)stamp|epoch|unix|created|updated|(?:^|[\W_])(?:time|date|datetime|ts|at)$")
MIN_ID_ROWS = 50  # Fewer rows may all differ by chance.
_MAX_ID_DEPENDENCE = 0.95  # Above this, the column may only number the rows of a file that is sorted by label.
_NULL_MARKER_PATTERN = re.compile(r"(?i)#?n/?a|n\.a\.|<na>|nan|null|\\N")  # None and - are common class names.
_RANGE_PATTERN = re.compile(
    r"(?i)(?:[<>≤≥]=?|(?:under|over|below|above|up to|less|more|gt|lt)(?: than)?) ?\W?\d.*"
    r"|\W?[\d.,]+ ?(?:\+|plus|(?:or|and) \w+|(?:[-–~]|to) ?\W?\d).*"
)
# An initial I or O may be a mistyped digit, and a final K or M is a multiplier.
_CODE_PATTERN = re.compile(r"(?![IO]\d)[A-Z]+-?\d.*|\d{3,}[A-HJLNP-Z][A-Z]?")
_CLOCK_PATTERN = re.compile(r"(?:[01]\d|2[0-4])[0-5]\d(?:[0-5]\d)?")
_MAX_HINT_VALUES = 4  # The maximum number of --missing values in a hint.
_SCIENTIFIC_PATTERN = re.compile(r"[-+]?[0-9]+\.?[0-9]*[eE][-+]?[0-9]+")
# A number with either decimal mark, but not a code such as 1.2.3 or 10.0.0.1.
_NUMBER_LIKE_PATTERN = re.compile(
    r"[-+]?\d+(?:(?:,\d{2,3}|'\d{3})*(?:\.\d*)?|(?:\.\d{3}|'\d{3})*(?:,\d*)?)(?:[eE][-+]?\d+)?"
)


def detect_timestamp_scale(name: str, low: float, high: float, by_name: bool) -> float:
    """Return the ticks per second if the range [low, high] looks like Unix timestamps, and otherwise 0."""
    is_named = by_name and _TIME_NAME_PATTERN.search(name)
    # A range of over ten years, or an ID-like name, is insufficient evidence of timestamps.
    if low == high or ID_NAME_PATTERN.search(name) or not (is_named or high - low < high / 4):
        return 0
    first, last = TIMESTAMP_BOUNDS[0 if is_named else 1], TIMESTAMP_BOUNDS[2]
    return next((1000.0**p for p in range(4) if first <= low / 1000**p <= high / 1000**p < last), 0)


def set_offset_and_cycles(
    column: Column, statistics: ColumnStatistics, low: float, high: float, options: InferenceOptions
) -> Column:
    """Return `column` with its date cycles, and with an offset if float32 would merge distinct values."""
    if options.is_model and column.unit == UNITLESS and low in (0, -1) and 2**24 < statistics.min_positive < high:
        low = statistics.min_positive  # 0 and -1 are sentinels for "never".
    span, magnitude = high - low, max(abs(low), abs(high))
    if column.unit == UNITLESS and (scale := detect_timestamp_scale(column.name, low, high, options.is_model)):
        column = replace(column, is_timestamp=True, scale=scale, offset=float(low // scale * scale))
        days, has_hours = span / scale / SECONDS_PER_DAY, True
    else:
        days, has_hours = span * (column.unit == DATE), statistics.step_seconds < SECONDS_PER_DAY
        is_integral = statistics.is_integral and column.unit == UNITLESS
        if column.unit == DATE:
            step = statistics.step_seconds / SECONDS_PER_DAY
        else:
            step = 1 if is_integral else min(1, span / 1e4)
        if not options.is_model:  # An offset ties libsvm rows to their schema, so require a larger benefit.
            step = max(step, span / 1e3) if column.unit == DATE else np.inf
        if 0 < span < magnitude / 16 and np.spacing(np.float32(magnitude)) > step:
            column = replace(column, offset=low if options.is_model and span < 1 else float(np.floor(low)))
    # The minimum is the value of a single row, so round the offset to avoid storing it.
    if column.offset and not options.stored_rows:
        grid = column.scale * 2.0 ** math.ceil(math.log2(span / column.scale / 4))
        column = replace(column, offset=float(column.offset // grid * grid))
    # A cycle is informative only if the data spans at least one period.
    has_weekdays = days >= 7 and (column.is_timestamp or not statistics.is_monthly)
    is_informative = {HOUR: has_hours and days >= 1, WEEKDAY: has_weekdays, DAY_OF_YEAR: days >= 366}
    cycles = [cycle for cycle in is_informative if is_informative[cycle]]
    return replace(column, cycles=cycles) if options.is_supervised else column


def needs_recount(profile: ColumnProfile) -> bool:
    """Return whether the column may be categorical although the first pass did not count its distinct cells."""
    unit, statistics = profile.unit, profile.statistics
    is_code_like = unit == UNITLESS and (statistics.is_zero_padded or has_oversized_integers(profile))
    may_be_codes = unit is None or is_code_like
    are_vectors = profile.column.role == FEATURE and 2 * statistics.vector_lengths.total() > profile.type_counts.total()
    return statistics.cell_counts is None and bool(profile.type_counts) and may_be_codes and not are_vectors


def is_categorical(profile: ColumnProfile) -> bool:
    """Return whether a column that is not all numeric is categorical, rather than numeric with unparsable cells."""
    type_counts = profile.type_counts
    numeric_count = sum(type_counts[cell_type] for cell_type in (UNITLESS, DATE, "%", *CURRENCIES))
    return (
        (len(profile.value_counts) <= LOW_CARDINALITY and 2 * numeric_count < type_counts.total())
        or (not numeric_count and 2 * type_counts[TEXT] > type_counts.total())
        or _is_mostly_text(profile)
        or (numeric_count == type_counts[UNITLESS] and _has_codes_or_ranges(profile))
    )


def _has_codes_or_ranges(profile: ColumnProfile) -> bool:
    """Return whether the non-numeric cells show that the column's numbers are also codes or ranges."""
    values, value_types = profile.value_counts, profile.value_types
    numbers = [value for value in values if value_types[value] == UNITLESS]
    unparsable = {value: values[value] for value in values if value_types[value] not in (UNITLESS, MISSING)}
    text_count, row_count, units = (
        sum(unparsable.values()),
        values.total(),
        {value_types[value] for value in unparsable},
    )
    are_integers = 2 * sum(bool(re.search(r"[.,]\d*[1-9]", number)) for number in numbers) <= len(numbers)
    has_repeats = 2 * len(values) <= row_count

    def matches_majority(pattern: re.Pattern[str] | str) -> bool:
        return 2 * sum(unparsable[value] for value in unparsable if re.fullmatch(pattern, value)) > text_count

    # 20, 30, 40, 50plus. Among many numbers, a lone >100 is an unparsable value.
    max_numbers = 4 * LOW_CARDINALITY if text_count > 1 else LOW_CARDINALITY
    if are_integers and len(numbers) <= max_numbers and matches_majority(_RANGE_PATTERN):
        return True
    if has_repeats and len(numbers) <= 12 and text_count >= max(2, row_count / 20):
        return True  # 2, 4, more
    if has_repeats and len(numbers) <= LOW_CARDINALITY and are_integers and text_count >= max(5, row_count / 100):
        return True  # 1 to 22, X, Y
    if len(unparsable) > 2 and len(units) <= 2 and TEXT not in units and not matches_majority(_CODE_PATTERN):
        return False  # 70, 72 kg, 81 kg
    if (
        3 * len(values) <= row_count
        and sum(unparsable[value] for value in unparsable if _CODE_PATTERN.fullmatch(value)) > 1
    ):
        return True  # 428, 250.1, V57
    # A few alphanumeric cells are more likely typing errors or an instrument's error codes.
    is_common = text_count >= max(2, row_count / 10) or (text_count >= 5 and (has_repeats or len(unparsable) >= 5))
    has_prefixes = len(unparsable) > 1 and has_repeats and matches_majority(_CODE_PATTERN)
    is_text = 2 * text_count > row_count and not units & {TIME, SHORT_TIME}
    is_text_or_code = is_text or matches_majority(r"(?=.*\d).*[^\W\d_].*")
    return is_common and (are_integers or has_prefixes) and is_text_or_code


def _is_mostly_text(profile: ColumnProfile) -> bool:
    """Return whether at least 90% of the cells, and most of the distinct values, are text."""
    if 10 * profile.type_counts[TEXT] < 9 * profile.type_counts.total():
        return False
    return 2 * sum(cell_type == TEXT for cell_type in profile.value_types.values()) > len(profile.value_counts)


def has_zero_padded_codes(profile: ColumnProfile) -> bool:
    """Return whether leading zeros indicate codes (007, 038.9), rather than times (0930) or fixed-width numbers."""
    values = [value for value, cell_type in profile.value_types.items() if cell_type == UNITLESS]
    if not profile.statistics.is_integral:
        return len({len(value.partition(".")[2]) for value in values if re.match(r"0\d", value)}) > 1
    return not (
        len(values) > 4 * LOW_CARDINALITY and all(map(_CLOCK_PATTERN.fullmatch, values)) and _spans_full_day(values)
    )


def _spans_full_day(clocks: list[str]) -> bool:
    """Return whether HHMM values cover a day. Codes such as 0102 for month and day, or chapter and section, do not."""
    hours, minutes = ({int(clock[start : start + 2]) for clock in clocks} for start in (0, 2))
    return max(hours) > 12 and max(minutes) >= 45


def has_oversized_integers(profile: ColumnProfile) -> bool:
    """Return whether a model's column has integers too large to use as numbers, such as card numbers."""
    if not (profile.options.is_model and profile.unit == UNITLESS):
        return False
    unitless = profile.statistics.cell_types[UNITLESS]
    if profile.column.role == LABEL:  # float64 merges such classes. Before a recount, `value_counts` is empty.
        is_inexact = profile.statistics.has_integer_type and max(-unitless.low, unitless.high) >= 2**53
        return is_inexact and len(profile.value_counts) <= min(MAX_CLASSES, unitless.count / 2)
    is_large = profile.statistics.has_integer_type and max(-unitless.low, unitless.high) > profile.settings.max_value
    return is_large and not detect_timestamp_scale(profile.column.name, unitless.low, unitless.high, by_name=True)


def has_compact_dates(statistics: ColumnStatistics) -> bool:
    """Return whether all numbers are dates such as 20240222, or at least two distinct months such as 202402."""
    if not statistics.compact_dates:
        return False
    unitless = statistics.cell_types[UNITLESS]
    return unitless.low > 1e7 or unitless.low < unitless.high < 1e6


def validate_time_column(column: Column, statistics: ColumnStatistics) -> None:
    """Raise `LineError` if the time column has numbers such as 202152, which jump at the end of each year."""
    unitless = statistics.cell_types.get(UNITLESS)
    if not (unitless and column.unit == UNITLESS and statistics.may_be_periods):
        return
    if f"{unitless.low:.0f}"[:4] != f"{unitless.high:.0f}"[:4]:
        name, line, cell = unitless.example
        reason = f"{quote_text(cell)} in column {quote_text(column.name)} looks like a year and a week or quarter"
        raise LineError(name, line, f"{reason}; write such periods as 2021-W52 or 2021Q4")


def is_id_column(profile: ColumnProfile) -> bool:
    """Return whether nearly unique integers are IDs that do not predict the label.

    Raise `LineError` if they look like IDs and determine the label, which may be a leak.
    """
    integers, unitless = profile.statistics.integers, profile.statistics.cell_types[UNITLESS]
    span = unitless.high - unitless.low + 1
    if integers is None or unitless.count < MIN_ID_ROWS or span < (1 - MAX_ID_DUPLICATE_FRACTION) * unitless.count:
        return False
    if MISSING in profile.statistics.cell_types:
        return False
    duplicate_count, expected_duplicates = np.count_nonzero(np.diff(integers) == 0), len(integers) ** 2 / (2 * span)
    are_years = unitless.low >= 1500 and unitless.high <= 2200
    # Amounts of nine or more digits seldom all have the same digit count.
    are_serials = unitless.low >= 1e8 and len(f"{unitless.low:.0f}") == len(f"{unitless.high:.0f}")
    may_be_timestamps = any(
        TIMESTAMP_BOUNDS[0] < unitless.low / 1000**p < unitless.high / 1000**p < 2**31 for p in range(4)
    )
    is_unique_by_design = expected_duplicates > 10 * (1 + duplicate_count) and not are_years
    is_row_number = is_unique_by_design and unitless.low in (0, 1) and span == unitless.count
    is_serial = are_serials and not may_be_timestamps and 4 * span > unitless.low
    if not (is_row_number or is_serial or ID_NAME_PATTERN.search(profile.column.name)):
        # A supervised fit learns whether the column matters. In clustering it would dominate the distances.
        return bool(is_unique_by_design) and not profile.options.is_supervised
    if profile.statistics.label_dependence > _MAX_ID_DEPENDENCE:
        name, line, _ = unitless.example
        flags = (
            f"{mark_setting('keep')} to learn from it, or {mark_setting('id')} or {mark_setting('drop')} to exclude it"
        )
        reason = f"column {quote_text(profile.column.name)} looks like an ID, but determines the label; pass {flags}"
        raise LineError(name, line, reason)
    return not profile.statistics.label_dependence


def reject_missing_classes(profile: ColumnProfile, categories: list[str]) -> None:
    """Raise `LineError` if a class of an undeclared label column is a marker such as NA."""
    for marker in filter(_NULL_MARKER_PATTERN.fullmatch, categories):
        part = profile.statistics.cell_types.get(MISSING) or profile.statistics.cell_types[TEXT]
        column, flag = quote_text(profile.column.name), f"{mark_setting('missing')} {shlex.quote(marker)}"
        hint = "remove those rows" if profile.options.is_supervised else f"pass {flag}"
        reason = f"{quote_text(marker)} in column {column} may be a missing label or a class"
        raise LineError(*part.example[:2], f"{reason}; {hint}, or pass {mark_setting('categorical')} {column}")


def make_unparsable_cell_error(profile: ColumnProfile) -> LineError:
    """Return the error for the first cell type that is incompatible with the column's dominant unit."""
    type_counts, unit = profile.type_counts, profile.dominant_unit
    invalid_type = next(
        cell_type for cell_type in type_counts if cell_type == TEXT or not get_unit_factor(cell_type, unit)
    )
    valid_type = next(cell_type for cell_type in type_counts if get_unit_factor(cell_type, unit))
    _, line, valid_cell = profile.statistics.cell_types[valid_type].example
    reason = f"is not a number like {quote_text(valid_cell)} on line {line}"
    return _make_cell_error(profile, invalid_type, reason, _format_skip_hint(profile))


def make_abridged_vector_error(profile: ColumnProfile) -> LineError:
    """Return the error for a vector that NumPy printed with an ellipsis."""
    return _make_cell_error(profile, TEXT, "is a vector abbreviated with '...'; save it as a list", "")


def validate_category_count(profile: ColumnProfile, may_be_other: Callable[[ColumnProfile], bool]) -> None:
    """Raise `LineError` as soon as there are too many categories, rather than after the full pass.

    `may_be_other` returns whether the column may still be inferred as another kind.
    """
    column, statistics, type_counts = profile.column, profile.statistics, profile.type_counts
    limit = MAX_DECLARED_CATEGORIES if column.kind == CATEGORY or statistics.is_zero_padded else MAX_CATEGORIES
    if (profile.options.is_model and column.role == FEATURE) or 2 * type_counts[TEXT] <= type_counts.total():
        return
    if not (statistics.is_pruned or len(statistics.cell_counts or ()) > limit) or may_be_other(profile):
        return
    if statistics.is_pruned or len(profile.value_counts) > limit:
        reject_malformed_values(profile)
        hint = f"{mark_setting('id')}, {mark_setting('text')}"
        if column.role != FEATURE:
            hint = f"another {mark_setting('label')}"
        limit = min(limit, get_max_distinct_cells(profile.options))
        raise _make_cell_error(profile, TEXT, f"is one of more than {limit} distinct values", hint)


def reject_malformed_values(profile: ColumnProfile) -> None:
    """Raise `LineError` if the column has unparsable dates or numbers, which must not become categories."""
    if TEXT not in profile.type_counts or profile.column.kind == CATEGORY:
        return
    example, values = normalise_category(profile.statistics.cell_types[TEXT].example[2]), profile.value_counts

    def matches_majority(pattern: re.Pattern[str]) -> bool:
        return bool(pattern.fullmatch(example)) and 2 * sum(map(bool, map(pattern.fullmatch, values))) >= len(values)

    if matches_majority(DATE_LIKE_PATTERN):
        if not (formats := suggest_date_formats(example, list(values)[:300])):
            raise _make_cell_error(profile, TEXT, "is not a valid date", _format_skip_hint(profile))
        hint = " or ".join(f"{mark_setting('date_format')} {shlex.quote(date_format)}" for date_format in formats)
        if profile.cell_parser.date_formats:
            hint += " as well"
        raise _make_cell_error(profile, TEXT, "is a date in an ambiguous or unknown format", hint)
    if matches_majority(_NUMBER_LIKE_PATTERN):
        if _SCIENTIFIC_PATTERN.fullmatch(example) and abs(float(example)) > FLOAT32_MAX:
            reason = "is too large for a 32-bit number; convert the column to a larger unit"
            raise _make_cell_error(profile, TEXT, reason, _format_skip_hint(profile))
        other_parser = replace(profile.cell_parser, decimal="." if profile.cell_parser.decimal == "," else ",")
        is_parsable = all(other_parser.parse_cell(value)[1] != TEXT for value in values)
        hint = f"{mark_setting('decimal')} {other_parser.decimal}" if is_parsable else _format_skip_hint(profile)
        raise _make_cell_error(profile, TEXT, "is not a 32-bit number with this file's decimal mark", hint)


def _format_skip_hint(profile: ColumnProfile) -> str:
    """Return the flags that skip all unparsable values, or "" if there are too many."""
    unparsable = profile.unparsable_counts
    if _can_list_in_hint(unparsable):
        return " ".join(f"{mark_setting('missing')} {shlex.quote(value)}" for value in unparsable)
    if 0 < 2 * unparsable.total() <= profile.type_counts.total():
        return f"{mark_setting('max_bad_rows')} {unparsable.total()}"
    return ""


def _can_list_in_hint(texts: Collection[str]) -> bool:
    return 0 < len(texts) <= _MAX_HINT_VALUES and all(text.isprintable() and len(text) < 40 for text in texts)


def _make_cell_error(profile: ColumnProfile, cell_type: str, reason: str, hint: str) -> LineError:
    (name, line, cell), column = profile.statistics.cell_types[cell_type].example, profile.column
    hints = [hint] if hint else []
    if column.kind != CATEGORY:
        hints.append(mark_setting("categorical"))
    if column.role == FEATURE:
        hints.append(mark_setting("drop"))
    flags = " or ".join(filter(None, [", ".join(hints[:-1]), hints[-1]]))
    return LineError(name, line, f"{quote_text(cell)} in column {quote_text(column.name)} {reason}; pass {flags}")
