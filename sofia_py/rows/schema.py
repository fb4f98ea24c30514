"""The schema of a table: each column's type and the features that it yields. Models and schema files store it."""

import math
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from itertools import chain

import numpy as np

ROLES = FEATURE, LABEL, ID, DROPPED = "feature", "label", "id", "dropped"
KINDS = NUMBER, CATEGORY, EMPTY, VECTOR, FREE_TEXT = "number", "category", "empty", "vector", "text"
NGRAM_KINDS = WORDS, PAIRS, CHARACTERS = "words", "pairs", "characters"
# Pseudo-units, whose brackets distinguish them from any unit in the input. DATE is in days since 1970, and the other
# two are in seconds: 12:30 is hours and minutes in a TIME column, and minutes and seconds in a LAP_TIME column.
DATE, TIME, LAP_TIME = "(date)", "(time)", "(lap)"
CYCLES = HOUR, WEEKDAY, DAY_OF_YEAR = "hour", "weekday", "day of year"
UNSEEN_LEVEL = -1  # The level of a category that the column does not list.
SECONDS_PER_DAY = 86400
MAX_VECTOR_LENGTH = 1 << 20
BOOLEAN_CATEGORIES = ["false", "true"]  # Their levels equal their numeric values.

_WEEKDAYS = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"


@dataclass(frozen=True)
class Column:
    """One column of a table: its role, its type and the parameters for parsing it."""

    name: str
    role: str = FEATURE
    kind: str = NUMBER
    unit: str = ""
    fill_value: float = field(default=0.0, metadata={"key": "fill"})  # Replaces missing values where NaN is invalid.
    categories: list[str] = field(default_factory=list)
    offset: float = 0.0  # A number's feature is (value - offset) / scale, which a float32 holds better.
    scale: float = 1.0
    is_timestamp: bool = field(default=False, metadata={"key": "is_stamp"})  # value / scale is seconds since 1970.
    has_compact_dates: bool = field(default=False, metadata={"key": "is_compact"})  # Dates may be written 20240222.
    date_formats: list[str] = field(default_factory=list)
    day_first: bool | None = None
    cycles: list[str] = field(default_factory=list)
    has_missing: bool = field(default=True, metadata={"key": "has_gaps"})
    # A label's categories as written in the input, and their Arrow type if they were not text.
    original_categories: list[str] = field(default_factory=list, metadata={"key": "spellings"})
    arrow_type: str = field(default="", metadata={"key": "storage"})
    has_time_zone: bool | None = field(default=None, metadata={"key": "has_zone"})  # None without times of day.
    length: int = 0  # The length of a vector, or the mean byte count of a text.
    ngrams: list[str] = field(default_factory=list)  # The kinds of n-gram that are counted in a text.
    idf: str = field(default="", repr=False)  # A text's inverse document frequencies, encoded by `attach_idf`.
    hashed_count: int = 0  # This many of the last categories are rare, and are stored as their `hash_category`.

    @property
    def features(self) -> list[Feature]:
        """The column's features, excluding its cycles. Free text is stored separately, in `Rows.documents`."""
        if self.role != FEATURE or self.kind == EMPTY or (self.kind == FREE_TEXT and not self.categories):
            return []
        return [Feature(self, suffix=f"[{j}]") for j in range(self.length)] if self.kind == VECTOR else [Feature(self)]

    @property
    def is_time(self) -> bool:
        """Whether the column holds dates, times or durations."""
        return self.is_timestamp or self.unit in (DATE, TIME, LAP_TIME)

    @property
    def first_class_label(self) -> int:
        """The label of the first class: 0 for two classes and 1 for more, as other tools expect."""
        return int(len(self.categories) > 2)

    def is_valid(self) -> bool:
        """Return whether the fields have valid types and values."""
        lists = self.categories, self.cycles, self.original_categories, self.date_formats, self.ngrams
        numbers = self.fill_value, self.offset, self.scale
        return (
            (self.role in ROLES and self.kind in KINDS and all(isinstance(value, list) for value in lists))
            and all(isinstance(text, str) for text in chain([self.name, self.unit, self.arrow_type, self.idf], *lists))
            and all(type(value) in (int, float) and abs(value) <= float(np.finfo("f4").max) for value in numbers)
            and (self.scale > 0 and all(cycle in CYCLES for cycle in self.cycles))
            and (self.kind == NUMBER or not self.cycles)
            and (type(self.length) is int and (self.kind == VECTOR) <= self.length <= MAX_VECTOR_LENGTH)
            and (self.role != LABEL or self.kind in (NUMBER, CATEGORY))
            and (type(self.hashed_count) is int and 0 <= self.hashed_count <= len(self.categories))
            and len(self.original_categories) in (0, len(self.categories))
        )


@dataclass(frozen=True)
class Feature:
    """One feature of a table: a column, an element of a vector or text column, or a cycle of a date."""

    column: Column
    cycle: str | None = None
    suffix: str = ""  # Appended to the column's name, as in embedding[3].

    @property
    def name(self) -> str:
        return self.column.name + self.suffix + (f" ({self.cycle})" if self.cycle else "")

    def to_column_units(self, feature: float) -> float:
        """Return the feature value `feature` in the units of its column."""
        return float(feature) if self.cycle else float(feature) * self.column.scale + self.column.offset

    def format_value(self, feature: float, digits: int = 3) -> str:
        """Return the feature value `feature` as a category, a date, a time, or a number with its unit."""
        column, value = self.column, self.to_column_units(feature)
        if math.isnan(value):
            return "(missing)"
        if column.kind == CATEGORY:
            return column.categories[round(value)] if 0 <= round(value) < len(column.categories) else "(other)"
        if self.cycle == WEEKDAY:
            return _WEEKDAYS[round(value) % 7]
        if self.cycle == HOUR:
            return _format_clock_time(round(value * 60) * 60)[:-3]
        if self.cycle == DAY_OF_YEAR:
            return f"{datetime(2000, 1, 1) + timedelta(round(value - 1) % 366):%d %b}"
        if column.unit in (TIME, LAP_TIME):
            return _format_clock_time(value)
        seconds = value * SECONDS_PER_DAY if column.unit == DATE else value / column.scale
        if (column.unit == DATE or column.is_timestamp) and abs(seconds) < 1e12:
            return str(np.datetime64(round(seconds), "s")).removesuffix("T00:00:00").replace("T", " ")
        number = f"{value:.{digits}g}"
        if (column.offset or abs(value) >= 10**digits - 0.5) and abs(value) < 1e15:
            # Count significant digits after those of the offset.
            decimals = max(0, digits - 1 - math.floor(math.log10(abs(feature) or 1)))
            number = f"{value:.{decimals}f}"
        return f"{number} {column.unit}".rstrip() if column.unit != DATE else number


def _format_clock_time(seconds: float) -> str:
    minutes, second = divmod(round(abs(seconds)), 60)
    return f"{'-' if seconds < 0 else ''}{minutes // 60:02}:{minutes % 60:02}:{second:02}"


@dataclass(frozen=True)
class Schema:
    """The columns of a table, and the options for parsing it."""

    columns: list[Column]
    has_header: bool
    delimiter: str
    decimal: str | None = None
    missing: list[str] = field(default_factory=list)
    date_format: str | None = None  # For every column; only version 1 sets it.
    day_first: bool | None = None
    # The columns that give each row's weight, group and time.
    weight: str | None = None
    group: str | None = None
    time: str | None = None

    @cached_property
    def features(self) -> list[Feature]:
        """The table's features: those of its columns in order, followed by the cycles."""
        column_features = [feature for column in self.feature_columns for feature in column.features]
        return column_features + [Feature(column, cycle) for column in self.feature_columns for cycle in column.cycles]

    @cached_property
    def feature_columns(self) -> list[Column]:
        """The non-empty columns that are used as features."""
        return [column for column in self.columns if column.role == FEATURE and column.kind != EMPTY]

    @cached_property
    def text_columns(self) -> list[Column]:
        """The free text columns, which are stored in `Rows.documents`."""
        return [column for column in self.feature_columns if column.kind == FREE_TEXT]

    @property
    def sole_vector_column(self) -> Column | None:
        """The only feature column, if it is a vector. A matrix can then replace the table."""
        return self.feature_columns[0] if [column.kind for column in self.feature_columns] == [VECTOR] else None

    @property
    def label(self) -> Column | None:
        return next((column for column in self.columns if column.role == LABEL), None)

    @property
    def class_names(self) -> dict[float, str]:
        """The class name of each label, as written in the input. Empty for numeric labels."""
        label = self.label
        return dict(enumerate(label.original_categories or label.categories, label.first_class_label)) if label else {}

    @property
    def id(self) -> Column | None:
        return next((column for column in self.columns if column.role == ID), None)

    @property
    def input_names(self) -> list[str]:
        """The names of all columns but the label."""
        return [column.name for column in self.columns if column.role != LABEL]

    @property
    def has_identity_features(self) -> bool:
        """Whether the features equal the columns' numbers, so that libsvm rows or a matrix can replace the table."""
        if self.sole_vector_column or self.text_columns:
            return not self.text_columns
        return len(self.features) == len(self.input_names) and not any(
            feature.cycle
            or feature.suffix
            or feature.column.offset
            or feature.column.unit
            or feature.column.categories not in ([], BOOLEAN_CATEGORIES)
            for feature in self.features
        )

    @property
    def effective_column_count(self) -> int:
        """The column count, excluding the unnamed, empty columns that trailing delimiters create."""
        column_numbers = [j + 1 for j, column in enumerate(self.columns) if self.has_header or column.kind != EMPTY]
        return max(column_numbers, default=0)

    def drop_features(self) -> Schema:
        """Return a copy in which every feature column is dropped."""
        return replace(self, columns=[replace(c, role=DROPPED) if c.role == FEATURE else c for c in self.columns])

    def is_valid(self) -> bool:
        """Return whether the fields and all columns have valid types and values."""
        roles, names = [column.role for column in self.columns], [column.name for column in self.columns]
        return (
            all(column.is_valid() for column in self.columns)
            and (roles.count(LABEL) < 2 and roles.count(ID) < 2 and self.decimal in (None, ".", ","))
            and (isinstance(self.missing, list) and self.day_first in (None, True, False))
            and all(isinstance(text, str) for text in [*self.missing, self.date_format or ""])
            and all(name is None or name in names for name in (self.weight, self.group, self.time))
        )
