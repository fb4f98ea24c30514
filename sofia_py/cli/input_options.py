"""Table flags shared by the tools, and creation of a local or Dask input source."""

import io
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import click

from sofia_py.cli.tool import Decorator
from sofia_py.io.read_options import ReadOptions

if TYPE_CHECKING:
    from sofia_py.io.dask.workers import DaskWorkers
    from sofia_py.io.source import FileSource
    from sofia_py.rows.columns import ModelColumns

# Help for the flags that select a single column.
COLUMN_FLAG_HELP = {
    "label": "Label column of a table: a name, or a position from 1.",
    "id": "Column of a table that identifies each row in the output.",
    "weight": "Column of a table that contains row weights.",
    "group": "Column whose values group rows; a group is held out together.",
    "time": "Time column: fit for later rows, and validate by backtests.",
}
TRAINING_TABLE_FLAGS = "label", "id", "drop", "categorical", "text", "keep", "merge_spellings", "list_columns"
LAYOUT_FLAGS = "missing", "header", "footer", "delimiter", "decimal", "date_format", "encoding", "pad_rows"


def _parse_delimiter(_: Any, __: Any, value: str | None) -> str | None:
    aliases = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}
    delimiter = value and aliases.get(value.lower(), value)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise click.BadParameter(f"expected a single character, 'tab' or 'space', got {value!r}.")
    return delimiter


def _validate_encoding(_: Any, __: Any, name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise click.BadParameter(f"expected a text encoding such as utf-8, utf-16 or cp1252, got {name!r}.") from None
    return name


COLUMN_LIST_OPTION: dict[str, Any] = {"metavar": "COLUMNS", "multiple": True}
_OPTION_ARGUMENTS: dict[str, dict[str, Any]] = {
    **{name: {"metavar": "COLUMN", "help": text} for name, text in COLUMN_FLAG_HELP.items()},
    "drop": {**COLUMN_LIST_OPTION, "help": "Columns to exclude, such as a,b,7."},
    "categorical": {**COLUMN_LIST_OPTION, "help": "Columns to read as categories, even if they contain numbers."},
    "text": {**COLUMN_LIST_OPTION, "help": "Columns to read as free text."},
    "keep": {**COLUMN_LIST_OPTION, "help": "Columns to keep as features, even if they are detected as IDs."},
    "merge_spellings": {"is_flag": True, "help": "Merge categories such as Old Town, OLD TOWN and old_town."},
    "list_columns": {"is_flag": True, "help": "Print the inferred type of each column."},
    "missing": {"metavar": "TEXT", "multiple": True, "help": "Additional text that denotes a missing value."},
    "header": {"default": None, "help": "Whether the first row is a header. [default: detected]"},
    "footer": {"default": None, "help": "Whether a final total or note is skipped, or is a row of data."},
    "delimiter": {
        "callback": _parse_delimiter,
        "metavar": "CHAR",
        "help": "A character, tab or space. [default: detected]",
    },
    "decimal": {"type": click.Choice([".", ","]), "help": "Decimal mark. [default: detected]"},
    "date_format": {"metavar": "[COLUMN=]FORMAT", "multiple": True, "help": "Date format, such as %d/%m/%y."},
    "encoding": {
        "default": "utf-8",
        "callback": _validate_encoding,
        "metavar": "NAME",
        "help": "Encoding. [default: utf-8]",
    },
    "pad_rows": {"is_flag": True, "help": "Pad short rows with missing values."},
}
_ADVANCED_FLAGS = "text", "keep", "merge_spellings", "list_columns", *LAYOUT_FLAGS


def make_table_option(name: str, is_brief: bool = True) -> Decorator:
    """Return the click option for table setting `name`. With `is_brief`, --help omits advanced flags' details."""
    flag = f"--{name}/--no-{name}" if name in ("header", "footer") else "--" + name.replace("_", "-")
    return click.option(flag, name, hidden=is_brief and name in _ADVANCED_FLAGS, **_OPTION_ARGUMENTS[name])


def open_source(
    paths: Sequence[str],
    read_options: ReadOptions,
    scheduler: str | None,
    multi_pass: bool = False,
    columns: ModelColumns | None = None,
    is_labelled: bool = True,
    is_supervised: bool = False,
    has_features: bool = True,
    stored_rows: bool | None = True,
) -> FileSource:
    """Return a source for `paths`. With `multi_pass`, pipes are spooled so that they can be read repeatedly.

    Tables are matched to a model's `columns` if those are given. Otherwise their schema is inferred.
    """
    from sofia_py.tables import opening

    source = create_source(paths, read_options, scheduler, multi_pass)
    if columns is None:
        return opening.prepare_training_source(source, is_supervised, has_features, stored_rows)
    return opening.prepare_model_source(source, columns, is_labelled)


def create_source(
    paths: Sequence[str], read_options: ReadOptions, scheduler: str | None, multi_pass: bool = False
) -> FileSource:
    """Return an unread source, on Dask if `scheduler` is set. `tables.opening` adapts it to read tables."""
    if scheduler is None:
        from sofia_py.io.file_source import LocalFileSource

        return LocalFileSource(paths, read_options, multi_pass)
    from sofia_py.io.dask.source import DaskFileSource

    return DaskFileSource(_connect_workers(scheduler), paths, read_options)


@cache
def _connect_workers(address: str) -> DaskWorkers:
    from sofia_py.io.dask.workers import connect_to_cluster

    return click.get_current_context().with_resource(connect_to_cluster(address))
