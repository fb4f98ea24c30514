"""Column statistics, accumulated one chunk at a time in bounded memory, and the profile derived from them."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import mul

import numpy as np
import pyarrow as pa

from sofia_py.io.formats import arrow
from sofia_py.rows.schema import DATE, FEATURE, LAP_TIME, NUMBER, SECONDS_PER_DAY, TIME, Column
from sofia_py.runtime.jit.array_types import Doubles
from sofia_py.tables.cells import (
    LONG_CELL_BYTES,
    MISSING,
    SHORT_TIME,
    TEXT,
    UNITLESS,
    CellParser,
    get_unit_factor,
    normalise_category,
)
from sofia_py.tables.settings import InferenceOptions, TableSettings
from sofia_py.tables.table import Chunk
from sofia_py.tables.times import (
    SECONDS_PER_UNIT,
    are_compact_periods,
    are_month_starts,
    is_season,
    parse_compact_dates,
    parse_period,
)
from sofia_py.tables.values import ParsedColumn, factorise_cells, is_fractional_type
from sofia_py.tables.vectors import may_hold_vectors, split_vectors

LOW_CARDINALITY = 32  # The maximum size of a small set of values. Cell types beyond this many count as TEXT.
MAX_ID_DUPLICATE_FRACTION = 0.05  # The fraction of an ID column's rows that may repeat: too few to learn from.
_MIN_DEPENDENCE_Z_SCORE = 4  # For independent labels, xi has a standard deviation of at most about 1 / sqrt(n).
_MAX_COUNTED_NUMBERS = 1 << 10  # A mostly numeric chunk's cells are counted only up to this many distinct values.
_MAX_STORED_INTEGERS = 1 << 17  # The number of initial integers that are stored to detect duplicates.
_MAX_COUNTED_BYTES = 1 << 23  # The approximate limit on stored long cells, which are documents.
_MAX_SHORT_LIST_LENGTH = 8  # Lists up to this mean length may be categories rather than vectors.
# In csv2libsvm each category is a feature, and more than this is an error.
MAX_CATEGORIES, MAX_DECLARED_CATEGORIES = 10_000, 1_000_000
MAX_LEVELS = 1 << 15  # A model keeps the most frequent categories. The rest have too few rows to learn from.


def get_max_distinct_cells(options: InferenceOptions) -> int:
    """Return the maximum number of distinct cells to count per column."""
    return 4 * MAX_LEVELS if options.is_model else MAX_DECLARED_CATEGORIES + 1


@dataclass
class CellTypeStatistics:
    """Statistics of the cells of one type, such as dates or amounts in euros."""

    example: tuple[str, int, str]  # The file name, line number and text of the first cell.
    count: int
    total: float = 0.0
    low: float = np.inf
    high: float = -np.inf

    def __add__(self, other: CellTypeStatistics) -> CellTypeStatistics:
        low, high = min(self.low, other.low), max(self.high, other.high)
        return CellTypeStatistics(self.example, self.count + other.count, self.total + other.total, low, high)


@dataclass
class ColumnStatistics:
    """Mergeable statistics of one column."""

    cell_types: dict[str, CellTypeStatistics] = field(default_factory=dict)
    cell_counts: Counter[str] | None = field(default_factory=Counter)  # None unless counted in every chunk.
    is_pruned: bool = False  # Whether rare cells were removed from `cell_counts`.
    is_integral: bool = True
    has_integer_type: bool = True  # Integers stored as floats, or written as 3.0, are measurements.
    is_zero_padded: bool = False  # Whether a number has a leading zero.
    min_positive: float = np.inf  # Left at 0 if no number is large enough for it to matter.
    compact_dates: CellTypeStatistics | None = None  # The numbers as days, if all are dates such as 20240222.
    may_be_periods: bool = True  # Whether all numbers may be weeks or quarters, such as 202152 or 20214.
    label_dependence: float = 0.0  # For unique integers: how well they determine the first chunk's labels, up to 1.
    step_seconds: int = SECONDS_PER_DAY  # All dates are multiples of this.
    integers: Doubles | None = field(default_factory=lambda: np.empty(0))  # Sorted; None if many repeat.
    is_monthly: bool = True  # Whether every date is the first of a month.
    has_unknown_zone: bool = False
    vector_lengths: Counter[int] = field(default_factory=Counter)
    text_bytes: int = 0  # The total size of the string cells.
    arrow_type: str = ""  # Arrow's name for the cells' type.

    @property
    def row_count(self) -> int:
        return sum(part.count for part in self.cell_types.values())

    def merge_statistics(self, other: ColumnStatistics, max_distinct_cells: int) -> None:
        """Add `other` in place, and prune `cell_counts` if it exceeds `max_distinct_cells` or its byte limit."""
        self.is_monthly = self.is_monthly and other.is_monthly
        self.may_be_periods = self.may_be_periods and other.may_be_periods
        self.label_dependence = self.label_dependence if self.cell_types else other.label_dependence
        self.has_unknown_zone = self.has_unknown_zone or other.has_unknown_zone
        self.vector_lengths.update(other.vector_lengths)
        self.text_bytes += other.text_bytes
        self.arrow_type = other.arrow_type if self.arrow_type in ("", other.arrow_type) else "string"
        if UNITLESS in other.cell_types:
            merged = self.compact_dates and other.compact_dates and self.compact_dates + other.compact_dates
            self.compact_dates = merged if UNITLESS in self.cell_types else other.compact_dates
        for cell_type, part in other.cell_types.items():
            is_new_unit = cell_type not in self.cell_types and cell_type not in (UNITLESS, MISSING)
            if is_new_unit and len(self.cell_types) > LOW_CARDINALITY:
                cell_type = TEXT
            self.cell_types[cell_type] = self.cell_types[cell_type] + part if cell_type in self.cell_types else part
        self.is_integral = self.is_integral and other.is_integral
        self.step_seconds = min(self.step_seconds, other.step_seconds)
        self.has_integer_type = self.has_integer_type and other.has_integer_type
        self.min_positive = min(self.min_positive, other.min_positive)
        self.is_zero_padded = self.is_zero_padded or other.is_zero_padded
        self.is_pruned = self.is_pruned or other.is_pruned
        if self.integers is None or other.integers is None:
            self.integers = None
        elif len(self.integers) < _MAX_STORED_INTEGERS:
            self.integers = _sort_if_unique(np.concatenate([self.integers, other.integers]))
        if self.cell_counts is None or other.cell_counts is None:
            self.cell_counts = None
            return
        self.cell_counts.update(other.cell_counts)
        if len(self.cell_counts) > max_distinct_cells:
            self.cell_counts = Counter(dict(self.cell_counts.most_common(max_distinct_cells // 2)))
            self.is_pruned = True
        elif self.text_bytes > max(_MAX_COUNTED_BYTES, LONG_CELL_BYTES * self.row_count):
            max_count = _MAX_COUNTED_BYTES * self.row_count // self.text_bytes + 1
            if len(self.cell_counts) > max_count:
                self.cell_counts = Counter(dict(self.cell_counts.most_common(max_count // 2 + 1)))
                self.is_pruned = True


def compute_column_statistics(chunk: Chunk, index: int, file_name: str, is_text: bool) -> ColumnStatistics:
    """Return the statistics of column `index` of a non-empty chunk. With `is_text`, only count its cells."""
    result, cells = ColumnStatistics(), chunk.columns[index]

    def get_example(row: int) -> tuple[str, int, str]:
        return file_name, int(chunk.line_numbers[row]), chunk.get_cell_text(index, row)

    result.arrow_type, result.has_unknown_zone = str(cells.type), chunk.cell_parsers[index].has_unknown_zone
    result.text_bytes = arrow.count_string_bytes(cells) if cells.type == pa.string() else 0
    if not (is_text or index in chunk.numeric_columns) and may_hold_vectors(cells):
        lengths, entries = split_vectors(cells, chunk.cell_parsers[index].missing)
        result.vector_lengths = Counter(lengths[lengths > 0].tolist())
        vector_count, nonblank_count = result.vector_lengths.total(), int(np.count_nonzero(lengths))
        if len(entries) > _MAX_SHORT_LIST_LENGTH * vector_count > 0 and 2 * vector_count > nonblank_count:
            result.cell_types[TEXT] = CellTypeStatistics(get_example(int(lengths.argmax())), nonblank_count)
            result.cell_counts = None
            return result
    if is_text or result.text_bytes > LONG_CELL_BYTES * len(chunk):
        result.cell_types[TEXT] = CellTypeStatistics(get_example(0), len(chunk))
        texts, codes = factorise_cells(cells)
    else:
        values = chunk.parse_column(index)
        for cell_type, mask in sorted(values.get_type_masks(), key=lambda item: item[1].argmax()):
            numbers = values.numbers if np.count_nonzero(mask) == len(mask) else values.numbers[mask]
            result.cell_types[cell_type] = _summarise_numbers(get_example(int(mask.argmax())), numbers)
            if cell_type == DATE:
                _add_date_statistics(result, numbers)
            elif cell_type == UNITLESS:
                _add_number_statistics(result, numbers, values, cells)
        is_mostly_text = TEXT in result.cell_types and 2 * result.cell_types[TEXT].count > len(chunk)
        is_countable = values.factorised and (is_mostly_text or len(values.factorised[0]) <= _MAX_COUNTED_NUMBERS)
        if list(result.cell_types) != [MISSING] and not is_countable:
            result.cell_counts = None
            return result
        texts, codes = values.factorised or factorise_cells(cells)
    result.cell_counts = Counter(dict(zip(texts.to_pylist(), np.bincount(codes).tolist())))
    return result


def measure_label_dependence(chunk: Chunk, index: int, label_index: int) -> float:
    """Return Chatterjee's xi of the labels on column `index`: 1 for a smooth function, or 0 if insignificant."""
    numbers = chunk.parse_column(index).numbers
    labels = chunk.parse_column(label_index).numbers
    if np.isnan(labels).all():
        labels = factorise_cells(chunk.columns[label_index])[1]
    ordered, labels = np.sort(labels), labels[np.argsort(numbers)]
    ranks, lower_counts = np.searchsorted(ordered, labels, "right"), np.searchsorted(ordered, labels)
    scale = 2.0 * (lower_counts * (len(labels) - lower_counts)).sum()
    xi = float(1 - len(labels) * np.abs(np.diff(ranks)).sum() / scale) if scale else 0.0
    return xi if xi * math.sqrt(len(labels)) > _MIN_DEPENDENCE_Z_SCORE else 0.0


def _summarise_numbers(example: tuple[str, int, str], numbers: Doubles) -> CellTypeStatistics:
    low, high = numbers.item(numbers.argmin()), numbers.item(numbers.argmax())
    return CellTypeStatistics(example, len(numbers), float(np.add.reduce(numbers)), low, high)


def _add_date_statistics(result: ColumnStatistics, days: Doubles) -> None:
    seconds = np.rint(days * SECONDS_PER_DAY)
    step = next((step for step in (SECONDS_PER_DAY, 3600, 60) if _are_integral(seconds / step)), 1)
    result.step_seconds = min(result.step_seconds, step)
    result.is_monthly = result.is_monthly and are_month_starts(days)


def _are_integral(numbers: Doubles) -> bool:
    return bool(numbers[0] % 1 == 0) and not np.count_nonzero(numbers != np.rint(numbers))


def _add_number_statistics(
    result: ColumnStatistics, numbers: Doubles, values: ParsedColumn, cells: arrow.ArrowArray
) -> None:
    unitless, is_text = result.cell_types[UNITLESS], cells.type == pa.string()
    result.is_integral = result.has_integer_type = _are_integral(numbers)
    if result.is_integral:
        text = arrow.get_string_bytes(values.digits).tobytes() if is_text else b""
        has_point = b"." in text or (unitless.high > 1e15 and b"e" in text.lower())
        result.has_integer_type = not (has_point or is_fractional_type(cells.type))
    span = unitless.high - unitless.low + 1
    may_be_unique = result.has_integer_type and span >= (1 - MAX_ID_DUPLICATE_FRACTION) * len(numbers)
    may_be_unique = may_be_unique and _sort_if_unique(numbers[:512]) is not None
    result.integers = _sort_if_unique(numbers) if may_be_unique else None
    result.min_positive = unitless.low if unitless.low > 0 else 0 if unitless.high > 0 else np.inf
    if unitless.low <= 0 and unitless.high > 2**24:
        result.min_positive = float(numbers[numbers > 0].min())
    result.may_be_periods = result.is_integral and 19e3 < unitless.low < 22e4 and are_compact_periods(numbers)
    may_be_dates = result.is_integral and unitless.low > 19e4 and not np.isnan(parse_compact_dates(numbers[:8])).any()
    if may_be_dates and not np.isnan(days := parse_compact_dates(numbers)).any():
        result.compact_dates = _summarise_numbers(unitless.example, days)
        _add_date_statistics(result, days)
    if is_text and (result.has_integer_type or not result.is_integral):
        result.is_zero_padded = values.has_leading_zero()


def _sort_if_unique(numbers: Doubles) -> Doubles | None:
    """Return `numbers` sorted, or None if too many are duplicates for an ID column."""
    duplicate_count = np.count_nonzero(np.diff(ordered := np.sort(numbers)) == 0)
    return ordered if 2 * duplicate_count <= MAX_ID_DUPLICATE_FRACTION * len(numbers) else None


@dataclass(frozen=True)
class ColumnProfile:
    """The input to type inference for one column: its statistics, and properties derived from them."""

    column: Column  # Has only the declared properties.
    statistics: ColumnStatistics
    cell_parser: CellParser
    settings: TableSettings
    options: InferenceOptions
    may_drop: bool = False  # Whether to drop the column if it is an ID column.

    @property
    def is_declared(self) -> bool:
        """Whether a flag or the file's column type determines the kind."""
        return self.column.kind != NUMBER

    @cached_property
    def type_counts(self) -> Counter[str]:
        """The number of non-missing cells of each cell type."""
        return Counter(
            {cell_type: part.count for cell_type, part in self.statistics.cell_types.items() if cell_type != MISSING}
        )

    @cached_property
    def value_counts(self) -> Counter[str]:
        """The count of each normalised value. Empty if the cells were not counted."""
        values = Counter[str]()
        for cell, count in (self.statistics.cell_counts or {}).items():
            if (text := normalise_category(cell)) not in self.cell_parser.missing:
                values[text] += count
        return values

    @cached_property
    def value_types(self) -> dict[str, str]:
        return {value: self.cell_parser.parse_cell(value)[1] for value in self.value_counts}

    @cached_property
    def dominant_unit(self) -> str:
        """The unit that is compatible with the most cells, or TEXT if no cell has a number."""
        counts, cells = self.type_counts, self.statistics.cell_counts
        has_mixed_time_units = len(counts) > 1 and counts.keys() <= SECONDS_PER_UNIT.keys()
        if has_mixed_time_units and (cells is None or len(cells) > LOW_CARDINALITY):
            return TIME  # 40 s, 3 min, 2 h. With low cardinality, such values are categories.
        # If the first field of 12:30 exceeds 24 but not 60, it is more likely minutes than hours.
        is_lap = SHORT_TIME in counts and SECONDS_PER_DAY < self.statistics.cell_types[SHORT_TIME].high < 60 * 3600
        units = [
            (LAP_TIME if is_lap else TIME) if cell_type in (TIME, SHORT_TIME) else cell_type for cell_type in counts
        ]
        return max(units, key=lambda unit: self.count_cells_in_unit(unit) * (unit != TEXT), default=TEXT)

    @cached_property
    def unit(self) -> str | None:
        """The dominant unit, or None if it is TEXT or more cells are unparsable than `max_bad_rows` allows."""
        count = self.count_cells_in_unit(self.dominant_unit)
        is_allowed = self.type_counts.total() - count <= min(self.settings.max_bad_rows, count)
        return self.dominant_unit if self.dominant_unit != TEXT and is_allowed else None

    def to_period_profile(self) -> ColumnProfile | None:
        """Return a profile of dates if the cells are periods such as 2018-01, possibly with dates; otherwise None."""
        statistics, max_invalid = self.statistics, min(self.settings.max_bad_rows, self.type_counts.total() // 2)
        if statistics.text_bytes > LONG_CELL_BYTES * statistics.row_count or self.type_counts[UNITLESS] > max_invalid:
            return None
        if self.column.role != FEATURE or statistics.is_pruned or self.unit == DATE or not statistics.cell_counts:
            return None
        starts, counts, invalid_count = list[float](), list[int](), 0
        for value, count in self.value_counts.items():
            number, cell_type = self.cell_parser.parse_cell(value)
            if cell_type == MISSING:
                continue
            start = float(number) if cell_type == DATE else parse_period(value)
            if not math.isnan(start):
                starts.append(start)
                counts.append(count)
            elif (invalid_count := invalid_count + count) > max_invalid:
                return None
        if not starts or all(is_season(value) or self.value_types[value] == MISSING for value in self.value_counts):
            return None
        example = next(part.example for cell_type, part in statistics.cell_types.items() if cell_type != MISSING)
        dates = CellTypeStatistics(example, sum(counts), math.fsum(map(mul, starts, counts)), min(starts), max(starts))
        cell_types = {DATE: dates}
        if MISSING in statistics.cell_types:
            cell_types[MISSING] = statistics.cell_types[MISSING]
        is_monthly = are_month_starts(np.array(starts))
        return replace(self, statistics=ColumnStatistics(cell_types, None, is_monthly=is_monthly))

    def count_cells_in_unit(self, unit: str) -> int:
        """Return the number of cells that can be converted to `unit`."""
        return sum(count for cell_type, count in self.type_counts.items() if get_unit_factor(cell_type, unit))

    @cached_property
    def unparsable_counts(self) -> Counter[str]:
        """The count of each value that is neither missing nor convertible to the dominant unit."""
        counts = Counter[str]()
        for value, cell_type in self.value_types.items():
            if cell_type == TEXT or not (cell_type == MISSING or get_unit_factor(cell_type, self.dominant_unit)):
                counts[value] = self.value_counts[value]
        return counts
