"""Tables of Arrow record batches (data frames and .npy matrices), and normalisation of Arrow's storage types."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sofia_py.io.formats import arrow
from sofia_py.io.formats.arrow import ArrowArray
from sofia_py.io.formats.binary_matrices import NpyFormat
from sofia_py.rows.schema import DATE, FEATURE, Schema
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Array
from sofia_py.tables.cells import quote_text
from sofia_py.tables.settings import TableSettings
from sofia_py.tables.table import Chunk, Table, deduplicate_names
from sofia_py.tables.times import convert_period_ordinals
from sofia_py.tables.values import is_list_type, is_numeric
from sofia_py.tables.vectors import convert_spark_vectors, find_modal_vector_length, is_spark_vector_type

_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_INDEX_NAME = re.compile(r"__index_level_\d+__|__null_dask_index__")  # An unnamed pandas or Dask index.
_BATCH_ROWS = 1 << 15
_SPARK_BATCH_ROWS = 256  # Sparse vectors are far larger once they are dense.


def normalise_arrow_column(cells: ArrowArray, table_name: str, column_name: str) -> ArrowArray:
    """Return `cells` as numbers, booleans, times, vectors or text, so that results depend only on the values."""
    try:
        return _normalise_type(cells)
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        reason = f"column {quote_text(column_name)} has unsupported type {quote_text(str(cells.type))}"
        hint = f"expected numbers, vectors, text or times; pass it to {mark_setting('drop')}"
        raise SofiaError(f"{table_name}: {reason}, {hint}") from None
    except SofiaError as error:
        raise SofiaError(f"{table_name}: column {quote_text(column_name)} {error.message}") from None


def _normalise_type(cells: ArrowArray) -> ArrowArray:
    arrow_type = cells.type
    if arrow_type in (pa.string(), pa.float64(), pa.int64(), pa.bool_()):
        return cells
    if isinstance(arrow_type, pa.BaseExtensionType):
        if arrow_type.extension_name == "arrow.uuid":
            return _format_uuids(cells.storage)
        if arrow_type.extension_name == "arrow.bool8":
            return cells.storage.cast(pa.bool_())
        return _normalise_type(cells.storage)
    if is_spark_vector_type(arrow_type):
        return convert_spark_vectors(cells)
    if pa.types.is_dictionary(arrow_type):  # Categories are matched by value, never by code.
        return _normalise_type(cells.dictionary).take(cells.indices)
    if pa.types.is_float16(arrow_type):
        return cells.cast(pa.string()).cast(pa.float64())
    if pa.types.is_timestamp(arrow_type) and arrow_type.tz:  # Arrow stores UTC; the zone may be unknown here.
        return cells.view(pa.timestamp(arrow_type.unit, "UTC"))
    is_time = pa.types.is_temporal(arrow_type) and not pa.types.is_interval(arrow_type)
    if is_vector_type(arrow_type) or is_numeric(cells) or is_time:
        return cells
    if arrow_type == pa.binary(16):  # Some writers store UUIDs without the extension type.
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.string())
        return _format_uuids(cells)
    return cells.cast(pa.string())


def is_vector_type(arrow_type: Any) -> bool:
    """Return whether `arrow_type` is a list of numbers."""
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    predicates = pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_null
    return is_list_type(arrow_type) and any(predicate(arrow_type.value_type) for predicate in predicates)


def _format_uuids(cells: ArrowArray) -> ArrowArray:
    data = np.frombuffer(cells.buffers()[1] or b"", np.uint8, 16 * len(cells), 16 * cells.offset).reshape(-1, 16)
    digits = _HEX_DIGITS[np.stack([data >> 4, data & 15], axis=2).reshape(-1, 32)]
    text = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1).ravel()
    return arrow.from_texts(TextArray(36 * np.arange(len(cells) + 1), text), arrow.to_numpy(cells.is_valid(), bool))


def get_period_frequency(field: Any) -> str | None:
    """Return the frequency of a pandas period field, or None. Arrow registers that type only if pandas is imported."""
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        with suppress(ValueError, LookupError, TypeError):
            return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return field.type.freq if getattr(field.type, "extension_name", "") == "pandas.period" else None


def convert_period_column(ordinals: ArrowArray, frequency: str) -> ArrowArray:
    """Return the start timestamps of pandas period `ordinals`, or `ordinals` if `frequency` is unsupported."""
    is_valid = arrow.to_numpy(pc.is_valid(ordinals), bool)
    starts = convert_period_ordinals(arrow.to_numpy(ordinals, np.int64, 0), frequency)
    if starts is None:
        return ordinals
    return arrow.from_numpy(starts.view(np.int64), is_valid).view(pa.from_numpy_dtype(starts.dtype))


class ArrowTable(Table):
    """A table with typed columns, described by the Arrow schema `fields`. Line numbers are row numbers from 1."""

    def __init__(self, fields: Any, name: str, settings: TableSettings, known_schema: Schema | None) -> None:
        super().__init__(name, settings, known_schema)
        known_columns = {column.name: column for column in known_schema.columns} if known_schema else {}
        self._field_indices = [
            j for j, field in enumerate(fields) if not _INDEX_NAME.fullmatch(field.name) or field.name in known_columns
        ]
        self._fields = [fields[j] for j in self._field_indices]
        self.column_names = deduplicate_names([field.name for field in self._fields])
        declared = self._get_categorical_names(fields)
        self.categorical_indices = [
            j for j, field in enumerate(self._fields) if pa.types.is_dictionary(field.type) or field.name in declared
        ]
        self.integer_indices = [j for j, field in enumerate(self._fields) if pa.types.is_signed_integer(field.type)]
        self.used_column_count, self.is_blank = len(self.column_names), not self.column_names
        # Models of format 2 read a file's periods as their integer ordinals.
        ordinal_names = {
            name
            for name, column in known_columns.items()
            if column.role == FEATURE and column.unit != DATE and all(map(str.isdigit, column.categories))
        }
        self._period_frequencies = {
            j: get_period_frequency(field)
            for j, field in enumerate(self._fields)
            if self.column_names[j] not in ordinal_names
        }

    def _get_categorical_names(self, fields: Any) -> set[str]:
        """Return the columns that metadata declares as categorical. Parquet stores integer categories as integers."""
        with suppress(ValueError, LookupError, TypeError):
            columns = fields.pandas_metadata["columns"]
            return {column["field_name"] for column in columns if column["pandas_type"] == "categorical"}
        return set()

    @abstractmethod
    def iter_record_batches(self, columns: list[int]) -> Iterator[Any]:
        """Yield record batches of the fields at indices `columns`, in that order."""

    def get_vector_length(self, index: int) -> int | None:
        if not (is_vector_type(self._fields[index].type) or is_spark_vector_type(self._fields[index].type)):
            return None
        lengths = (find_modal_vector_length(chunk.columns[index]) for chunk in self.iter_raw_chunks([index]))
        return next(filter(None, lengths), 0)

    def iter_raw_chunks(self, used_indices: Sequence[int]) -> Iterator[Chunk]:
        row_count, used_indices = 0, sorted(used_indices)
        batches = self.iter_record_batches([self._field_indices[j] for j in used_indices])
        if any(is_spark_vector_type(self._fields[j].type) for j in used_indices):
            step = _SPARK_BATCH_ROWS
            batches = (batch[start : start + step] for batch in batches for start in range(0, len(batch), step))
        for batch in batches:
            columns = [pa.nulls(len(batch))] * len(self.column_names)
            for j, cells in zip(used_indices, batch.columns):
                columns[j] = normalise_arrow_column(cells, self.name, self.column_names[j])
                if frequency := self._period_frequencies.get(j):
                    columns[j] = convert_period_column(columns[j], frequency)
            yield Chunk(columns, np.arange(row_count + 1, row_count + len(batch) + 1))
            row_count += len(batch)


class FrameTable(ArrowTable):
    """A data frame from pandas or from a library with Arrow's C interface, such as Polars."""

    def __init__(self, table: Any, name: str, settings: TableSettings, known_schema: Schema | None) -> None:
        super().__init__(table.schema, name, settings, known_schema)
        self._table, self.has_header = table, settings.header is not False

    def iter_record_batches(self, columns: list[int]) -> Iterator[Any]:
        return iter(self._table.select(columns).to_batches(_BATCH_ROWS))


def to_arrow_table(frame: Any, names: list[str]) -> Any:
    """Return a frame or NumPy matrix as an Arrow table. Unlike pandas, accept mixed types and duplicate names."""
    if isinstance(frame, np.ndarray):
        return pa.table([_to_arrow_array(column) for column in frame.T], names)
    if hasattr(frame, "iloc"):
        return pa.table([_to_arrow_array(column) for _, column in frame.items()], names)
    try:
        return pa.table(frame).rename_columns(names)
    except pa.ArrowInvalid:  # Polars has types that Arrow lacks, such as Int128.
        return pa.table([_import_series(frame[name]) for name in frame.columns], names)


def _import_series(series: Any) -> Any:
    with suppress(pa.ArrowInvalid):
        return pa.chunked_array(series)
    return pa.array([None if cell is None else str(cell) for cell in series], pa.string())


def _to_arrow_array(column: Any) -> Any:
    dtype_name = str(column.dtype)
    if dtype_name.startswith(("Sparse", "period")):
        column = np.asarray(column) if dtype_name.startswith("Sparse") else column.dt.to_timestamp()
    try:
        cells = pa.array(column, from_pandas=True)
        if not getattr(getattr(cells.type, "value_type", cells.type), "extension_name", "").startswith("pandas."):
            return cells
    except pa.ArrowException, OverflowError, UnicodeError:
        pass
    # Convert mixed numbers and strings, or objects such as intervals, to text as in a CSV file.
    missing_mask = column.isna() if hasattr(column, "isna") else [cell is None or str(cell) == "nan" for cell in column]
    texts = [
        None if is_missing else str(cell).encode(errors="replace") for cell, is_missing in zip(column, missing_mask)
    ]
    cells = pa.array(texts, pa.string())
    return cells.dictionary_encode() if dtype_name == "category" else cells


class NpyTable(ArrowTable):
    """A .npy matrix as a table without a header. Its labels, if any, are the last column."""

    has_header = False

    def __init__(self, stream: Any, name: str, settings: TableSettings, known_schema: Schema | None) -> None:
        batches = (_to_record_batch(block.data) for block in NpyFormat().split_blocks(stream, (name,), 0, settings))
        first = next(batches, None)
        super().__init__(first.schema if first else pa.schema([]), name, settings, known_schema)
        self._batches, self.locale_detector.decimal = chain([first], batches), "."

    def iter_record_batches(self, columns: list[int]) -> Iterator[Any]:
        return (batch.select(columns) for batch in self._batches if batch is not None)


def _to_record_batch(records: Array) -> Any:
    """Return `records` as a batch of strings, since csv2libsvm writes numbers with NumPy's digits."""
    fields = [field for field in ("features", "label") if field in (records.dtype.names or ())]
    columns: Iterator[Array] = (values for field in fields for values in records[field].reshape(len(records), -1).T)
    texts = [arrow.make_string_array((column + 0).astype(str).tolist()) for column in columns]
    return pa.RecordBatch.from_arrays(texts, [str(j + 1) for j in range(len(texts))])
