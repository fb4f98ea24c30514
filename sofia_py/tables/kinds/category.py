"""Categorical columns. A cell's level is its index in the column's sorted categories."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow.compute as pc

from sofia_py.io.formats import arrow
from sofia_py.io.formats.arrow import ArrowArray
from sofia_py.io.formats.line_segments import LineSegment
from sofia_py.rows import MIN_GROUP_ROWS
from sofia_py.rows.schema import (
    BOOLEAN_CATEGORIES,
    CATEGORY,
    DATE,
    DROPPED,
    EMPTY,
    FEATURE,
    LABEL,
    UNSEEN_LEVEL,
    Column,
    Schema,
)
from sofia_py.runtime.jit.array_types import Array, Doubles
from sofia_py.tables.cells import (
    UNITLESS,
    fold_name,
    format_text_list,
    is_missing,
    is_number,
    normalise_category,
    normalise_cell,
    to_builtin_value,
)
from sofia_py.tables.heuristics import MIN_ID_ROWS, is_categorical, reject_malformed_values, reject_missing_classes
from sofia_py.tables.kinds.base import CellReader, ColumnKind, FormattedColumn
from sofia_py.tables.matching import NameIndex
from sofia_py.tables.statistics import MAX_CATEGORIES, MAX_ID_DUPLICATE_FRACTION, MAX_LEVELS, ColumnProfile
from sofia_py.tables.table import ChunkColumn
from sofia_py.tables.times import parse_date, parse_period
from sofia_py.tables.values import factorise_cells, is_numeric

_MISSING_LEVEL = -2
_DIGITS_TO_LETTERS = str.maketrans("0123456789", "ghijklmnop")
_LABEL_TYPES = {"bool", "float", "double", "date32[day]"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_MIN_EXPONENT_FLOAT = 1e10  # Arrow formats floats of this magnitude or more with an exponent.


class CategoryKind(ColumnKind):
    """A categorical column: one level for a model, or one-hot features in libsvm rows."""

    plural_name = "categories"
    missing_value_message = "written as all zeros"

    @staticmethod
    def infer_column(profile: ColumnProfile) -> Column | None:
        if not profile.is_declared and profile.unit is None:
            reject_malformed_values(profile)
            if not is_categorical(profile):
                return None
        column, statistics, values = profile.column, profile.statistics, profile.value_counts.copy()
        cells = statistics.cell_counts or Counter()
        is_label, is_model = column.role == LABEL, profile.options.is_model
        blank_count = values.pop("", 0) + (values.pop("?", 0) if is_label else 0)
        has_missing = values.total() < cells.total()
        row_count = statistics.row_count - blank_count
        duplicate_count = sum(count for count in values.values() if count > 1)
        is_id = row_count >= MIN_ID_ROWS and duplicate_count <= MAX_ID_DUPLICATE_FRACTION * row_count
        is_too_many = profile.unit == UNITLESS and len(values) > MAX_CATEGORIES and column.role == FEATURE
        if not profile.is_declared and is_id and (profile.may_drop or is_too_many):
            return replace(column, role=DROPPED)
        categories = select_categories(values, profile, is_capped=is_model and not is_label)
        if is_label and not profile.is_declared and (profile.options.is_supervised or not is_model):
            reject_missing_classes(profile, categories)
        if not categories and is_model and not is_label:
            return replace(column, kind=EMPTY)
        column = replace(column, kind=CATEGORY, categories=categories, has_missing=has_missing)
        if is_label and is_model:
            original_texts = {normalise_category(cell): cell.strip() for cell, _ in cells.most_common()[::-1]}
            arrow_type = statistics.arrow_type if statistics.arrow_type in _LABEL_TYPES else ""
            column = replace(
                column, original_categories=[original_texts[text] for text in categories], arrow_type=arrow_type
            )
        return hash_rare_categories(column, values, profile)

    @property
    def feature_count(self) -> int:
        return len(self.column.categories)

    def describe_column(self) -> str:
        return f"is {self.describe_feature_range('a category')}: {format_text_list(self.column.categories, 6)}"

    def parse_features(self, cells: ChunkColumn, max_value: float) -> list[Array]:
        levels = self._parse_levels(cells)
        self._reject_numbers(cells, levels)
        return [np.where(levels == _MISSING_LEVEL, np.nan, levels)]

    def make_cell_reader(self, schema: Schema) -> CellReader:
        missing = frozenset(map(normalise_cell, schema.missing))
        exact_levels = {text: (level,) for text, level in self._name_index.exact.items() if text not in missing}
        allows_numbers = any(any(map(str.isdigit, text)) for text in self.column.categories)

        def read_cell(cell: Any) -> Sequence[float] | None:
            if type(cell) is str and cell in exact_levels:
                return exact_levels[cell]
            if (cell := to_builtin_value(cell)) is None:
                return (math.nan if self._null_level is None else self._null_level,)
            is_integral = type(cell) in (int, float) and abs(cell) < _MIN_EXPONENT_FLOAT and cell % 1 == 0
            if not (is_integral or type(cell) in (str, bool)):
                return exact_levels.get(repr(cell)) if type(cell) is float else None
            text = normalise_category(str(int(cell) if is_integral else cell))
            level = self._match_level(text, missing, is_integral)
            if level == UNSEEN_LEVEL and not allows_numbers and is_number(text):
                return None
            return (math.nan if level == _MISSING_LEVEL else level,)

        return read_cell

    def format_libsvm(self, cells: ChunkColumn) -> FormattedColumn:
        """Return one-hot features. A missing or unseen category has a negative level, and so sets no feature."""
        levels = self._parse_levels(cells)
        return FormattedColumn(
            LineSegment(self._one_hot_texts, levels), levels == _MISSING_LEVEL, levels == UNSEEN_LEVEL
        )

    def parse_labels(self, cells: ChunkColumn) -> tuple[Doubles, ArrowArray]:
        """Return the class numbers and their text. An unseen class gets the number after the last class."""
        levels, count = self._parse_levels(cells), len(self.column.categories)
        levels = np.where(levels == UNSEEN_LEVEL, count, np.where(levels == _MISSING_LEVEL, count + 1, levels))
        labels = np.where(levels > count, np.nan, levels + self.column.first_class_label)
        return labels, self._class_texts.take(arrow.from_numpy(levels))

    def _parse_levels(self, column: ChunkColumn) -> Array:
        cells, missing = column.cells, column.cell_parser.missing
        texts, indices = factorise_cells(cells)
        levels = arrow.to_numpy(pc.index_in(texts, self._category_array), np.int32, UNSEEN_LEVEL).copy()
        if declared := [level for text in missing if (level := self._name_index.exact.get(text)) is not None]:
            levels[np.isin(levels, declared)] = _MISSING_LEVEL
        for unmatched in np.flatnonzero(levels == UNSEEN_LEVEL).tolist():
            levels[unmatched] = self._match_level(
                normalise_category(texts[unmatched].as_py()), missing, is_numeric(cells)
            )
        row_levels = levels.take(indices)
        if cells.null_count and self._null_level is not None:
            row_levels = np.where(arrow.to_numpy(cells.is_null(), bool), self._null_level, row_levels)
        return row_levels

    def _match_level(self, text: str, missing: frozenset[str], is_numeric_type: bool) -> int:
        """Return the level of a cell that does not exactly equal any category."""
        if not text or text in missing or (text == "?" and self.column.role == LABEL):
            return _MISSING_LEVEL
        # pandas writes integers with .0 if a column has a missing value, and reads 007 as 7.
        for variant in text, text.removesuffix(".0"), text + ".0":
            if (level := self._name_index.find_index(variant)) is not None:
                return level
        if self.column.categories == BOOLEAN_CATEGORIES and text.removesuffix(".0") in ("0", "1"):
            return int(text[0])
        if is_numeric_type and (level := self._unpadded_index.find_index(_strip_zero_padding(text))) is not None:
            return level
        if (value := _parse_canonical_value(text)) is not None and value in self._level_by_value:
            return self._level_by_value[value]
        if self.column.hashed_count and (level := self._name_index.exact.get(hash_category(text))) is not None:
            return level
        # A model treats an unseen category such as NA as a missing value.
        return _MISSING_LEVEL if not self.first_feature and is_missing(text) else UNSEEN_LEVEL

    def _reject_numbers(self, column: ChunkColumn, levels: Array) -> None:
        """Reject the rows if all values are numbers or dates, although the training categories have no digits."""
        is_unseen, categories = levels == UNSEEN_LEVEL, self.column.categories
        if is_unseen.any() and levels.max() == UNSEEN_LEVEL:
            unseen = factorise_cells(column.cells.filter(arrow.from_numpy(is_unseen)))[0][:100].to_pylist()
            if all(map(is_number, unseen)) and not any(any(map(str.isdigit, text)) for text in categories):
                reason = f"is a number, but the training data had categories: {format_text_list(categories, 3)}"
                column.reject_rows(is_unseen, lambda _: reason)

    @cached_property
    def _category_array(self) -> ArrowArray:
        return arrow.make_string_array(self.column.categories)

    @cached_property
    def _one_hot_texts(self) -> ArrowArray:
        return arrow.make_string_array([f" {self.first_feature + level}:1" for level in range(self.feature_count)])

    @cached_property
    def _class_texts(self) -> ArrowArray:
        numbers = range(self.column.first_class_label, self.column.first_class_label + len(self.column.categories) + 1)
        return arrow.make_string_array([*map(str, numbers), "?"])

    @cached_property
    def _name_index(self) -> NameIndex:
        return NameIndex(self.column.categories)

    @cached_property
    def _unpadded_index(self) -> NameIndex:
        return NameIndex([*map(_strip_zero_padding, self.column.categories)])

    @cached_property
    def _level_by_value(self) -> dict[tuple[str, float] | None, int]:
        return {_parse_canonical_value(text): level for level, text in enumerate(self.column.categories)}

    @cached_property
    def _null_level(self) -> int | None:
        """The level of a null, as pandas reads NA: the only NA-like category, if training had no missing value."""
        levels = [level for level, text in enumerate(self.column.categories) if len(text) < 9 and is_missing(text)]
        return levels[0] if len(levels) == 1 and not self.column.has_missing else None


def _strip_zero_padding(number: str) -> str:
    """Return `number` without the zeros that typed storage discards, as in 007 and 1.50."""
    return re.sub(r"^0+(?=\d)|\.0*$|(\.\d*[1-9])0+$", r"\1", number)


def _parse_canonical_value(text: str) -> tuple[str, float] | None:
    """Return the cell type and number of a date or a long code, whose text depends on its storage type."""
    if re.fullmatch(r"-?(?:[1-9](?:\.\d+)?e\+\d\d|[1-9]\d{9,14})", text):
        return UNITLESS, float(text)
    if not re.match(r"\d{4}-\d\d|\d{4}Q", text):
        return None
    days = parse_date(text, (), None)
    return DATE, parse_period(text) if days is None else days


def hash_category(text: str) -> str:
    """Return a name for `text` made of a 64-bit hash, which its spelling variants and storage types share.

    The name has digits only if `text` has, since readers reject numbers in a column whose categories have no digits.
    """
    canonical = _parse_canonical_value(text) or _strip_zero_padding(fold_name(text))
    digest = hashlib.blake2b(str(canonical).encode(errors="backslashreplace"), digest_size=8).hexdigest()
    return f"#{digest if any(map(str.isdigit, str(canonical))) else digest.translate(_DIGITS_TO_LETTERS)}"


def hash_rare_categories(column: Column, counts: Counter[str], profile: ColumnProfile) -> Column:
    """Return `column` with hashes for its rare categories, if the options ask for that.

    The hashes come last and are sorted, since a position among the names would reveal a prefix.
    """
    if profile.options.stored_rows is not None or column.role == LABEL:
        return column
    rare = {text for text in column.categories if counts[text] < MIN_GROUP_ROWS and not is_missing(text)}
    rare.difference_update(BOOLEAN_CATEGORIES)
    names, hashes = [text for text in column.categories if text not in rare], sorted(set(map(hash_category, rare)))
    return replace(column, categories=names + hashes, hashed_count=len(hashes))


def select_categories(values: Counter[str], profile: ColumnProfile, is_capped: bool) -> list[str]:
    """Return the sorted categories. With `is_capped`, keep the `MAX_LEVELS` most frequent that have `min_rows` rows."""
    texts = sorted(text for text, count in values.items() if not is_capped or count >= profile.options.min_rows)
    if is_capped and len(texts) > MAX_LEVELS:
        texts = sorted(sorted(texts, key=values.__getitem__, reverse=True)[:MAX_LEVELS])
    if profile.settings.merge_spellings:
        texts = sorted({fold_name(text): text for text in reversed(texts)}.values())
    return texts
