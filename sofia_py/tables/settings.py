"""Settings for reading a table and inferring its schema."""

from collections.abc import Sequence
from dataclasses import dataclass

from sofia_py.io.read_options import ReadOptions
from sofia_py.rows import MIN_GROUP_ROWS


@dataclass(frozen=True)
class TableSettings(ReadOptions):
    """The table flags. A setting that is None is detected from the file."""

    # Columns, by name or position.
    label: str | None = None
    id: str | None = None
    weight: str | None = None
    group: str | None = None
    time: str | None = None
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    categorical: Sequence[str] = ()
    text: Sequence[str] = ()
    # Values.
    missing: Sequence[str] = ()
    merge_spellings: bool = False
    fill: float | None = None
    decimal: str | None = None
    date_format: Sequence[str] = ()  # Each is FORMAT or COLUMN=FORMAT.
    # The file.
    encoding: str = "utf-8"
    delimiter: str | None = None
    header: bool | None = None
    footer: bool | None = None  # If None, a last row that may be either a footer or data is an error.
    pad_rows: bool = False
    skips_empty_rows: bool = False  # Whether a row such as `,,` is skipped, by a tool that writes no row for it.
    list_columns: bool = False
    partitions: Sequence[str] = ()  # The keys of a directory's Hive partitions, which are read as columns.
    json_keys: Sequence[str] = ()  # Columns of JSON lines, even if a file's first rows lack them.
    rejects_new_keys: bool = False  # Whether JSON lines whose keys vary raise `VaryingKeysError`.

    def get_column_references(self) -> list[str]:
        """Return the column names and positions in all settings. Only a table has any."""
        single = self.label, self.id, self.weight, self.group, self.time
        return [*(name for name in single if name is not None), *self.drop, *self.keep, *self.categorical, *self.text]

    def get_column_names(self) -> list[str]:
        """Return the column references that are names, which a header must contain."""
        return [name for name in self.get_column_references() if any(map(str.isalpha, name))]

    @property
    def implies_table(self) -> bool:
        has_layout = self.delimiter or self.header is not None or self.encoding != "utf-8"
        return bool(self.get_column_references() or has_layout)


@dataclass(frozen=True)
class InferenceOptions:
    """Options of type inference that depend on how the columns will be used."""

    is_model: bool = False  # A model drops ID columns and rare categories, which libsvm text keeps.
    # A supervised fit can weight many features, so dates then get cycles and text gets character n-grams.
    is_supervised: bool = False
    # For categories and words of fewer than MIN_GROUP_ROWS rows: True keeps them, None hashes them, False drops them.
    stored_rows: bool | None = True

    @property
    def min_rows(self) -> int:
        """The minimum number of rows in which a category or word must occur."""
        return MIN_GROUP_ROWS if self.stored_rows is False else 1
