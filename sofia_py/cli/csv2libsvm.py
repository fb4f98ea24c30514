"""The csv2libsvm command."""

import os
from contextlib import ExitStack
from typing import Any

import click

from sofia_py.cli import options
from sofia_py.cli.input_options import LAYOUT_FLAGS, make_table_option
from sofia_py.cli.options import make_float_type, make_integer_type
from sofia_py.cli.tool import define_command, require_input
from sofia_py.runtime.errors import SettingError
from sofia_py.tables.settings import InferenceOptions, TableSettings


@define_command(
    "csv2libsvm",
    example="""csv2libsvm train.csv --label price --id sku --schema columns.json -o train.libsvm
    csv2libsvm test.csv --schema columns.json -o test.libsvm""",
)
@options.inputs_argument
@options.output_option
@options.combine_decorators(*(make_table_option(name) for name in ("label", "id", "drop", "categorical")))
@click.option("--schema", "schema_path", metavar="FILE", help="Read the schema from FILE, or write it if FILE is new.")
@click.option(
    "--fill", type=make_float_type(-1e38, 1e38), metavar="V", help="Value for missing numbers. [default: column mean]"
)
@options.combine_decorators(
    *(make_table_option(name, is_brief=False) for name in ("text", "merge_spellings", "list_columns", *LAYOUT_FLAGS))
)
@click.option(
    "--skip-lines", type=make_integer_type(0), default=0, metavar="N", help="Skip the first N lines of each file."
)
@click.option(
    "--max-bad-rows", type=make_integer_type(0), default=0, metavar="N", help="Report and skip up to N bad rows."
)
@click.option("--line-buffered", is_flag=True, help="Write each row as it arrives. Requires an existing --schema.")
def main(inputs: tuple[str, ...], output: str, schema_path: str | None, **flags: Any) -> None:
    """Convert CSV or Parquet to libsvm rows: numbers are copied, categories are one-hot and text is tf-idf.

    A COLUMN is a name, or a position from 1 (-1 is the last); COLUMNS may list several, with commas. The
    header, delimiter and decimal mark are detected in each file unless they are specified.
    """
    from sofia_py.io.file_source import LocalFileSource
    from sofia_py.io.paths import check_output_paths, open_output
    from sofia_py.tables import convert
    from sofia_py.tables.inference import infer_schema
    from sofia_py.tables.matching import validate_schema_flags

    require_input(*inputs)
    check_output_paths(inputs or "-", [output, schema_path])
    settings, schema = TableSettings(**flags), None
    if schema_path == "-":
        raise SettingError("--schema must be a file path, got -")
    if schema_path and _has_content(schema_path):
        schema = convert.load_schema(schema_path)
        validate_schema_flags(schema, settings, schema_path)
    elif settings.line_buffered:
        raise SettingError("--line-buffered requires an existing --schema file, as type inference reads all rows first")

    source = LocalFileSource(inputs, settings, spool_pipes=schema is None)
    with ExitStack() as outputs:
        schema_file = outputs.enter_context(open_output(schema_path)) if schema_path and not schema else None
        output_file = outputs.enter_context(open_output(output))
        if schema is None:
            schema = infer_schema(source, settings, InferenceOptions())
        if schema_file:
            schema_file.write(convert.serialise_schema(schema))
        if recorded_path := convert.get_recorded_schema_path(output):
            if not schema_path:
                convert.validate_recorded_schemas(schema, recorded_path)
            if os.path.exists(recorded_path) or (not schema_path and convert.depends_on_rows(schema)):
                outputs.enter_context(open_output(recorded_path)).write(convert.serialise_schema(schema))
        for text in convert.convert_to_libsvm(source, schema, settings, is_inferred=source.spool_pipes):
            output_file.write(text)
            if settings.line_buffered:
                output_file.flush()


def _has_content(path: str) -> bool:
    """Return whether `path` exists and is not an empty regular file, such as mktemp creates."""
    return os.path.getsize(path) > 0 if os.path.isfile(path) else os.path.exists(path)
