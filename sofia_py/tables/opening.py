"""Adapt a file source to read tables, if its files are tables.

pyarrow is slow to import, so it is imported only after a table is detected.
"""

from dataclasses import replace
from functools import partial

from sofia_py.io.source import FileSource
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.schema import ID
from sofia_py.runtime.errors import SettingError, SofiaError, mark_setting
from sofia_py.tables.formats import is_table
from sofia_py.tables.settings import InferenceOptions, TableSettings


def prepare_training_source(
    source: FileSource, is_supervised: bool = False, has_features: bool = True, stored_rows: bool | None = True
) -> FileSource:
    """Return `source` with a schema inferred from all its rows, if its files are tables."""
    settings = source.read_options
    if not isinstance(settings, TableSettings) or not (settings.implies_table or _is_table(source)):
        return source.with_read_options(replace(settings, validates_precision=has_features), None)
    if is_supervised and settings.label is None:
        raise SettingError(f"{source.name} is a table, so {mark_setting('label')} must name the column to predict")
    from sofia_py.tables.blocks import TableFormat
    from sofia_py.tables.inference import infer_schema

    source = source.with_pipe_spooling()
    options = InferenceOptions(is_model=True, is_supervised=is_supervised, stored_rows=stored_rows)
    schema = infer_schema(source, settings, options, has_features)
    if has_features and not schema.feature_columns:
        raise SofiaError(
            f"{source.name}: expected at least 1 feature column, but every column is dropped, empty or an ID"
        )
    table_format = TableFormat(schema, is_inferred=True, ignores_zero_weight_errors=is_supervised)
    return source.with_read_options(replace(settings, format=table_format), schema)


def prepare_model_source(source: FileSource, columns: ModelColumns, is_labelled: bool = True) -> FileSource:
    """Return `source` adapted to a model's `columns`, and to its schema if it was trained on a table."""
    schema, read_options = columns.schema, source.read_options
    settings = read_options if isinstance(read_options, TableSettings) else TableSettings(**vars(read_options))
    if schema is None:
        if vector_source := _prepare_vector_source(source, settings, columns, is_labelled):
            return vector_source
        if settings.get_column_references():
            names = ", ".join(settings.get_column_references())
            raise SettingError(f"cannot select column {names}: the model was not trained on a table")
        return source.with_read_options(read_options.adapt_to_model(columns), None)
    if schema.has_identity_features and not (settings.implies_table or settings.line_buffered or _is_table(source)):
        return source.with_read_options(read_options.adapt_to_model(columns), None)
    from sofia_py.tables.blocks import TableFormat
    from sofia_py.tables.matching import assign_label_column

    schema = assign_label_column(schema, settings.label) if is_labelled else schema
    return source.with_read_options(replace(settings, format=TableFormat(schema, is_labelled)), schema)


def _prepare_vector_source(
    source: FileSource, settings: TableSettings, columns: ModelColumns, is_labelled: bool
) -> FileSource | None:
    """Return a source of the table's only vector column, for a model trained on a matrix; None if there is none."""
    if not _is_table(source):
        return None
    from sofia_py.tables.blocks import TableFormat
    from sofia_py.tables.inference import infer_vector_schema

    source = source.with_pipe_spooling()
    length = columns.declared_width or columns.dimensionality - 1
    schema = next(source.map_files(partial(infer_vector_schema, settings, length), [0]))
    if schema is None:
        return None
    table_format = TableFormat(schema, is_labelled, rejects_missing_vectors=True)
    return source.with_read_options(replace(settings, format=table_format), schema)


def assign_id_column(source: FileSource, name: str) -> FileSource:
    """Return a table source that reads column `name` as the row IDs."""
    assert source.schema
    columns = [replace(column, role=ID) if column.name == name else column for column in source.schema.columns]
    schema = replace(source.schema, columns=columns)
    table_format = replace(source.read_options.format, schema=schema)
    return source.with_read_options(replace(source.read_options, format=table_format), schema)


def _is_table(source: FileSource) -> bool:
    return not source.read_options.line_buffered and next(source.map_files(is_table, [0], peek=True))
