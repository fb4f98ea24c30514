"""Numeric columns in a single unit, including dates (days) and times (seconds); and columns with no values."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sofia_py.io.formats import arrow
from sofia_py.io.formats.arrow import ArrowArray
from sofia_py.io.formats.diagnostics import describe_overflow
from sofia_py.io.formats.line_segments import FALLBACK_TEXT, NO_TEXT, LineSegment
from sofia_py.io.formats.number_text import FLOAT32_MAX
from sofia_py.rows.schema import DATE, DROPPED, EMPTY, FEATURE, LAP_TIME, NUMBER, SECONDS_PER_DAY, TIME, Column, Schema
from sofia_py.runtime.errors import mark_setting
from sofia_py.runtime.jit.array_types import Array, Doubles
from sofia_py.tables.cells import (
    MISSING,
    UNITLESS,
    CellParser,
    get_unit_factor,
    normalise_cell,
    parse_scalar,
    quote_text,
    to_builtin_value,
)
from sofia_py.tables.heuristics import (
    has_compact_dates,
    has_oversized_integers,
    has_zero_padded_codes,
    is_id_column,
    set_offset_and_cycles,
)
from sofia_py.tables.kinds.base import CellReader, ColumnKind, FormattedColumn
from sofia_py.tables.statistics import CellTypeStatistics, ColumnProfile
from sofia_py.tables.table import ChunkColumn
from sofia_py.tables.times import (
    DATE_LIKE_PATTERN,
    ZONED_CLOCK_PATTERN,
    compute_cycle_feature,
    has_time_zone,
    parse_compact_dates,
    suggest_date_formats,
)
from sofia_py.tables.values import ParsedColumn, cast_to_text, factorise_cells, format_number_cells, parse_column

_MAX_HINT_CELLS = 300
_UNIT_DESCRIPTIONS = {DATE: "days since 1970", TIME: "seconds", LAP_TIME: "seconds, from minutes:seconds"}


class NumberKind(ColumnKind):
    """A column of numbers, dates, times or durations."""

    plural_name = "numbers"
    has_numbers = True

    @staticmethod
    def infer_column(profile: ColumnProfile) -> Column | None:
        profile = profile.to_period_profile() or profile
        statistics, column, unit = profile.statistics, profile.column, profile.unit
        if unit is None or has_oversized_integers(profile):
            return None
        if unit == UNITLESS and statistics.is_zero_padded and has_zero_padded_codes(profile):
            return None
        is_compact = has_compact_dates(statistics) and column.role == FEATURE and unit in (UNITLESS, DATE)
        cell_types = statistics.cell_types
        if is_compact and statistics.compact_dates:
            cell_types, unit = (
                {DATE: sum([cell_types[DATE]] if DATE in cell_types else [], statistics.compact_dates)},
                DATE,
            )
        first, *others = (
            CellTypeStatistics(part.example, part.count, part.total * factor, part.low * factor, part.high * factor)
            for cell_type, part in cell_types.items()
            if (factor := get_unit_factor(cell_type, unit))
        )
        merged = sum(others, first)
        column = replace(column, unit=unit, has_compact_dates=is_compact, has_missing=MISSING in statistics.cell_types)
        if (
            unit == DATE
            and statistics.step_seconds < SECONDS_PER_DAY
            and not (is_compact or statistics.has_unknown_zone)
        ):
            column = replace(column, has_time_zone=bool(has_time_zone(merged.example[2])))
        if column.role == FEATURE:
            column = set_offset_and_cycles(column, statistics, merged.low, merged.high, profile.options)
            if profile.may_drop and unit == UNITLESS and not column.is_timestamp and is_id_column(profile):
                return replace(profile.column, role=DROPPED)
        fill_setting = profile.settings.fill
        fill = merged.total / merged.count if fill_setting is None else fill_setting
        fill = (fill - column.offset) / column.scale
        return replace(column, fill_value=float(f"{fill:.9g}") if fill_setting is None else fill)

    def describe_column(self) -> str:
        column, first = self.column, self.first_feature
        unit = _UNIT_DESCRIPTIONS.get(column.unit) or (column.unit and quote_text(column.unit))
        parts = [f"is feature {first}" if first else "is a number"]
        if unit:
            parts.append(f"in {unit}")
        if column.offset:
            parts.append(f"minus {column.offset:.15g}")
        if column.scale != 1:
            parts.append(f"divided by {column.scale:.15g}")
        if column.has_missing:
            parts.append(f"with missing values as {column.fill_value:.9g}" if first else "with missing values")
        if column.cycles:
            parts.append(f"with its {' and '.join(column.cycles)}")
        return ", ".join(parts)

    def parse_features(self, cells: ChunkColumn, max_value: float) -> list[Array]:
        column, numbers = self.column, self._parse_numbers(cells)[0]
        values = (numbers - column.offset) / column.scale
        cells.reject_rows(np.abs(values) > max_value, lambda row: describe_overflow(values[row], max_value))
        return [np.clip(values, -max_value, max_value), *self._compute_cycles(numbers)]

    def make_cell_reader(self, schema: Schema) -> CellReader:
        column, missing = self.column, frozenset(map(normalise_cell, schema.missing))
        formats = tuple(column.date_formats or filter(None, [schema.date_format]))
        parser = CellParser(".", missing, formats, column.day_first)
        offset, scale = column.offset, column.scale
        needs_parsing = column.cycles or column.has_compact_dates or formats or missing
        has_fast_path = get_unit_factor(UNITLESS, column.unit) and not needs_parsing

        def read_cell(cell: Any) -> Sequence[float] | None:
            if has_fast_path and type(cell) in (float, int) and abs(cell) <= FLOAT32_MAX:
                return ((cell - offset) / scale,)
            if column.has_time_zone is not None and has_time_zone(str(cell)) not in (None, column.has_time_zone):
                return None
            number, cell_type = parse_scalar(to_builtin_value(cell), parser)
            if column.has_compact_dates and cell_type == UNITLESS:
                number, cell_type = float(parse_compact_dates(np.array([number]))[0]), DATE
            number *= get_unit_factor(cell_type, column.unit) or math.nan
            if math.isnan(number) and cell_type != MISSING:
                return None
            return [(number - offset) / scale, *(cycle[0] for cycle in self._compute_cycles(np.array([number])))]

        return read_cell

    def _compute_cycles(self, numbers: Doubles) -> list[Doubles]:
        column = self.column
        if not column.cycles:
            return []
        seconds = numbers / column.scale if column.is_timestamp else np.rint(numbers * SECONDS_PER_DAY)
        return [compute_cycle_feature(name, seconds) for name in column.cycles]

    def format_libsvm(self, cells: ChunkColumn) -> FormattedColumn:
        """Return the cells as one feature. Numbers keep their original digits unless there is an offset or scale."""
        column, chunk = self.column, cells.chunk
        error_count = len(chunk.row_errors)
        numbers, digits = self._parse_numbers(cells)
        is_missing = np.isnan(numbers)
        if column.offset or column.scale != 1:
            numbers, digits = np.round((numbers - column.offset) / column.scale, 9), None
        text_indices = np.arange(len(chunk), dtype=np.int32)
        np.putmask(text_indices, numbers == 0, NO_TEXT)
        text_indices[is_missing] = FALLBACK_TEXT
        prefix = f" {self.first_feature}:"
        fill_text = f"{prefix}{column.fill_value:.9g}" if column.fill_value else ""
        segment = LineSegment(format_number_cells(numbers, digits), text_indices, prefix, fill_text)
        if len(chunk.row_errors) > error_count:
            is_missing &= chunk.get_valid_mask()
        return FormattedColumn(segment, is_missing)

    def parse_labels(self, cells: ChunkColumn) -> tuple[Doubles, ArrowArray]:
        labels, digits = self._parse_numbers(cells)
        texts = arrow.mask_strings(format_number_cells(labels, digits), ~np.isnan(labels))
        return labels, pc.coalesce(texts, arrow.make_string_scalar("?"))

    def _parse_numbers(self, column: ChunkColumn) -> tuple[Doubles, ArrowArray]:
        """Return the numbers in the column's unit (NaN if absent), and their original digits if still valid."""
        if (cells := column.cells).type == pa.bool_():
            values = parse_column(cells := cells.cast(pa.int8()), column.cell_parser)
        else:
            values = column.chunk.parse_column(column.index)
        numbers, is_unparsable = values.convert_to_unit(self.column)
        if np.count_nonzero(is_unparsable):
            formats = (
                _suggest_formats(cells.filter(arrow.from_numpy(is_unparsable))) if self.column.unit == DATE else []
            )
            column.reject_rows(
                is_unparsable,
                lambda row: self._describe_error(
                    column.get_cell_text(row), values.cell_types[values.type_codes[row]], formats
                ),
            )
        if self.column.has_time_zone is not None and not column.cell_parser.has_unknown_zone:
            self._reject_zone_mismatches(column, values)
        if self.column.unit in _UNIT_DESCRIPTIONS:
            return numbers, None
        return numbers, values.digits if values.digits is not None else cells

    def _reject_zone_mismatches(self, column: ChunkColumn, values: ParsedColumn) -> None:
        """Reject the times that have a zone if the training data had none, and the reverse. Their hours would shift."""
        is_date, expected = ~np.isnan(values.numbers), self.column.has_time_zone
        if pa.types.is_timestamp(column.cells.type):
            is_mismatch = is_date & (bool(column.cells.type.tz) != expected)
        else:
            texts, indices = values.factorised or (cast_to_text(column.cells), slice(None))
            has_zone = arrow.to_numpy(pc.match_substring_regex(texts, ZONED_CLOCK_PATTERN), bool)
            has_clock = arrow.to_numpy(pc.match_substring(texts, ":"), bool)
            is_mismatch = is_date & (has_clock & (has_zone != expected))[indices]
        if expected:
            reason = "has no time zone, but the first training row had one; add its offset, such as +09:00 or Z"
        else:
            reason = "has a time zone, but the first training row had none; write it as a local time without the zone"
        column.reject_rows(is_mismatch, lambda _: reason)

    def _describe_error(self, cell: str, cell_type: str, formats: list[str]) -> str:
        unit, skip_hint = self.column.unit, f"{mark_setting('max_bad_rows')} N"
        if unit == UNITLESS and not cell_type.startswith("(") and cell_type != UNITLESS:
            return f"has a unit, but the column is unitless; remove it, or pass {skip_hint}"
        descriptions = {DATE: "a date", TIME: "a time", LAP_TIME: "a time", UNITLESS: "a finite 32-bit number"}
        hints = [f"{mark_setting('missing')} TEXT"]
        if unit == DATE and DATE_LIKE_PATTERN.fullmatch(cell.strip()):
            hints = [f"{mark_setting('date_format')} '{date_format}'" for date_format in formats] or hints
        elif not unit.startswith("(") and not cell.strip("-+0123456789.,' ") and cell.strip("0123456789"):
            hints = [mark_setting("decimal"), *hints]
        expected = descriptions.get(unit, f"a number in {quote_text(unit)}")
        return f"is not {expected}; pass {', '.join(hints)} or {skip_hint}"


def _suggest_formats(cells: ArrowArray) -> list[str]:
    """Return formats for the unparsable `cells`. The search is slow, so it runs once for all of them."""
    texts = map(str.strip, factorise_cells(cells)[0][:_MAX_HINT_CELLS].to_pylist())
    dates = list(filter(DATE_LIKE_PATTERN.fullmatch, texts))
    return suggest_date_formats(dates[0], dates[1:]) if dates else []


class EmptyKind(NumberKind):
    """A column that had no values in training. It is never read, but keeps its feature ID in libsvm rows."""

    plural_name = ""

    @staticmethod
    def infer_column(profile: ColumnProfile) -> Column | None:
        if profile.type_counts:
            return None
        kind = EMPTY if profile.column.role == FEATURE else NUMBER
        return replace(profile.column, kind=kind, fill_value=profile.settings.fill or 0)

    def describe_column(self) -> str:
        return "has no values"
