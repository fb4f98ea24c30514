"""Read data frames and dicts as rows. They use the same code as CSV and Parquet, and so give the same results."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from sofia_py.api.arguments import warn_at_caller
from sofia_py.api.matrices import get_column_names, is_frame
from sofia_py.io.formats.npy import make_matrix_rows
from sofia_py.io.formats.precision import MIN_COARSE_MAGNITUDE, measure_matrix_ranges, validate_float32_resolution
from sofia_py.io.parse_errors import ParseErrorTracker, process_block
from sofia_py.io.source import MemorySource
from sofia_py.rows.block import Rows
from sofia_py.rows.matrix import as_dense
from sofia_py.rows.schema import CATEGORY, DROPPED, FEATURE, FREE_TEXT, LABEL, Column, Schema
from sofia_py.rows.strings import Documents, TextArray
from sofia_py.runtime.errors import LineError, SofiaError
from sofia_py.runtime.jit.array_types import Array, Doubles
from sofia_py.runtime.threads import map_in_order
from sofia_py.tables.blocks import TableFormat
from sofia_py.tables.cells import (
    fold_name,
    format_text_list,
    normalise_category,
    normalise_cell,
    quote_text,
    to_builtin_value,
)
from sofia_py.tables.formats.arrow import FrameTable, to_arrow_table
from sofia_py.tables.inference import infer_schema, infer_vector_schema
from sofia_py.tables.settings import InferenceOptions, TableSettings
from sofia_py.tables.table import deduplicate_names
from sofia_py.tables.values import is_numeric

_SOURCE_NAME = "X"


@dataclass(frozen=True)
class _FrameSource:
    """A `TableFiles` source that supplies an Arrow table to type inference."""

    table: Any
    names = input_paths = (_SOURCE_NAME,)

    def map_files(self, function: Callable[[Any, str], Any], files: Iterable[int]) -> list[Any]:
        return [function(self.table, _SOURCE_NAME) for _ in files]


def read_training_frame(
    X: Any, is_labelled: bool, stored_rows: bool | None = True, weights: Doubles | None = None
) -> Rows:
    """Return the rows of frame `X`, with a schema inferred from the rows of non-zero weight.

    Without labels, an all-numeric frame is not transformed, so that centres have the frame's columns.
    """
    names = get_column_names(X)
    settings = TableSettings(header=names is not None)
    table = to_arrow_table(X, names or _make_positional_names(X))
    with _translate_errors():
        if not is_labelled and all(is_numeric(cells) or cells.type == pa.bool_() for cells in table.columns):
            weighted = table if weights is None or weights.all() else table.filter(weights > 0)
            columns = list(map(_infer_numeric_column, deduplicate_names(table.column_names), weighted.columns))
            rows = _read_table(table, Schema(columns, names is not None, ","), settings)
            for j in np.flatnonzero((np.abs(as_dense(rows.features)) >= MIN_COARSE_MAGNITUDE).any(axis=0)).tolist():
                numbers = weighted[j].cast(pa.float64(), safe=False).fill_null(0).to_numpy()
                for exact_range in measure_matrix_ranges(np.nan_to_num(numbers)[:, None]).values():
                    validate_float32_resolution({j + 1: exact_range}, _SOURCE_NAME)
            return rows
        if weights is not None:  # Append the weights as a column, and remove it from the schema afterwards.
            settings = replace(settings, weight=deduplicate_names([*table.column_names, "weight"])[-1])
            table = table.append_column(settings.weight, pa.array(weights))
        options = InferenceOptions(is_model=True, is_supervised=is_labelled, stored_rows=stored_rows)
        schema = infer_schema(_FrameSource(table), settings, options)
        if not schema.feature_columns:
            raise SofiaError(f"{_SOURCE_NAME}: expected at least 1 feature column, but every column is empty or an ID")
        frame_columns = schema.columns[: X.shape[1]]
        if id_names := [column.name for column in frame_columns if column.role == DROPPED and column.kind != FREE_TEXT]:
            message = f"dropped as ID columns (one distinct value per row): {format_text_list(id_names)}"
            warn_at_caller(f"{message}; convert a column to a float or categorical dtype to keep it")
        rows = _read_table(table, schema, settings, ignores_zero_weight=is_labelled)
        return replace(rows, schema=replace(schema, columns=frame_columns, weight=None))


def read_frame_with_schema(X: Any, schema: Schema) -> Rows:
    """Return the rows of `X` under `schema`. Match a frame's columns by name, and a matrix's by position."""
    names = get_column_names(X) if schema.has_header else None
    if not is_frame(X):
        if scipy.sparse.issparse(X):
            X = X.toarray()
        elif not isinstance(X, np.ndarray):
            X = np.array(X, object)
        if X.ndim != 2:
            raise SofiaError(f"X must be 2-dimensional with one row per example, got shape {X.shape}")
        X = np.where(X.mask, None, X.data) if np.ma.is_masked(X) else np.asarray(X)
    names = names or _select_names_by_count(schema, X.shape[1])
    with _translate_errors():
        if isinstance(X, np.ndarray) and X.dtype == object:
            return _read_object_matrix(X, names, schema)
        return _read_table(to_arrow_table(X, names), schema, TableSettings(), by_name=True)


def read_dict_records(X: Any, schema: Schema) -> Rows:
    """Return the rows of a dict or a list of dicts. Every dict must have a key for each feature column."""
    records = [X] if isinstance(X, Mapping) else X
    for row, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise SofiaError(f"{_SOURCE_NAME}, row {row}: expected a dict like the first row, got {record!r:.40}")
    names = list(dict.fromkeys(name for record in records or [schema.input_names] for name in record))
    feature_names = {fold_name(column.name) for column in schema.columns if column.role == FEATURE}
    cells = np.empty((len(records), len(names)), object)
    for j, name in enumerate(names):
        if fold_name(normalise_cell(str(name))) in feature_names:
            for row, record in enumerate(records):
                if name not in record:
                    reason = f"missing required column {quote_text(str(name))}; use None for a missing value"
                    raise SofiaError(f"{_SOURCE_NAME}, row {row}: {reason}")
        cells[:, j] = np.fromiter((to_builtin_value(record.get(name)) for record in records), object, len(records))
    if not names:
        raise SofiaError(f"{_SOURCE_NAME}: the dict has no columns; expected {format_text_list(schema.input_names)}")
    with _translate_errors():
        return _read_object_matrix(cells, list(map(str, names)), schema)


def _read_object_matrix(cells: Array, names: list[str], schema: Schema) -> Rows:
    """Return the rows of a matrix of Python values. Rows are grouped by their types, since an Arrow column has one."""
    mixed_columns = [column for column in cells.T if len(set(map(type, column)) - {NoneType}) > 1]
    if not mixed_columns:
        return _read_table(to_arrow_table(cells, names), schema, TableSettings(), by_name=True)
    groups = defaultdict[tuple[type, ...], list[int]](list)
    for row, values in enumerate(zip(*mixed_columns)):
        groups[tuple(float if type(value) in (int, NoneType) else type(value) for value in values)].append(row)
    parts = []
    for rows in groups.values():
        try:
            parts.append(_read_table(to_arrow_table(cells[rows], names), schema, TableSettings(), by_name=True))
        except LineError as error:
            raise LineError(error.file_name, rows[error.line_number - 1] + 1, error.reason) from None
    return Rows.concatenate(parts)[np.argsort(np.concatenate(list(groups.values())))]


def read_vector_frame(X: Any, length: int) -> Rows | None:
    """Return the rows of the frame's only vector column, for a model trained on a matrix; None if there is none."""
    table, settings = to_arrow_table(X, get_column_names(X) or _make_positional_names(X)), TableSettings()
    with _translate_errors():
        schema = infer_vector_schema(settings, length, table, _SOURCE_NAME)
        return _read_table(table, schema, settings) if schema else None


def add_label_column(source: MemorySource, name: Any, classes: Sequence[str]) -> MemorySource:
    """Return `source` with a label column in its schema, so that the tools can match it and print its classes."""
    assert source.schema
    names = source.schema.input_names
    if not source.schema.has_header:
        name = str(len(names) + 1)
    elif not (isinstance(name, str) and name):
        name = LABEL
    label = Column(deduplicate_names([*names, name])[-1], LABEL)
    if classes:
        categories = list(map(normalise_category, classes))
        label = replace(label, kind=CATEGORY, categories=categories, original_categories=list(classes))
    schema = replace(source.schema, columns=[*source.schema.columns, label])
    return MemorySource(replace(source.rows, schema=schema), source.name)


def _infer_numeric_column(name: str, cells: Any) -> Column:
    numbers = cells.cast(pa.float64(), safe=False)
    finite = numbers.filter(pc.is_finite(numbers))
    return Column(name, fill_value=pc.mean(finite).as_py() or 0.0, has_missing=len(finite) < len(cells))


def _make_positional_names(X: Any) -> list[str]:
    return [str(j + 1) for j in range(X.shape[1])]


def _select_names_by_count(schema: Schema, column_count: int) -> list[str]:
    features = [column.name for column in schema.columns if column.role == FEATURE]
    for names in schema.input_names, features, [column.name for column in schema.columns]:
        if len(names) == column_count:
            return names
    expected = f"{len(schema.input_names)}: {format_text_list(schema.input_names)}"
    raise SofiaError(f"X has {column_count} columns, but the model has {expected}")


def _read_table(
    table: Any, schema: Schema, settings: TableSettings, by_name: bool = False, ignores_zero_weight: bool = False
) -> Rows:
    named_schema = replace(schema, has_header=schema.has_header or by_name)
    table_format = TableFormat(
        named_schema, is_labelled=settings.weight is not None, ignores_zero_weight_errors=ignores_zero_weight
    )
    blocks = table_format.iter_table_blocks(FrameTable(table, _SOURCE_NAME, settings, schema), (_SOURCE_NAME,), 0)
    error_tracker, row_blocks = ParseErrorTracker(0), []
    results = map_in_order(
        lambda block: process_block(settings, lambda decoded: decoded.rows, (table_format, block)), blocks
    )
    for status, rows in results:
        error_tracker.record_block(status)
        if rows is not None:
            row_blocks.append(rows)
    if row_blocks:
        return replace(Rows.concatenate(row_blocks), schema=schema)
    rows = make_matrix_rows(np.empty((0, len(schema.features)), np.float32), None)
    if schema.text_columns:
        rows = replace(rows, documents=Documents((TextArray.from_list([]),) * len(schema.text_columns)))
    return replace(rows, schema=schema)


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Rewrite table errors for a frame: number rows from 0, and replace hints that name command-line flags."""
    try:
        yield
    except SofiaError as error:
        row_message = isinstance(error, LineError) and f"{_SOURCE_NAME}, row {error.line_number - 1}: {error.reason}"
        hint = "; correct the value, convert the column to the intended dtype, or drop the column"
        raise SofiaError(re.sub(r"; (remove it, or )?pass [^;]*$", hint, row_message or error.message)) from None
