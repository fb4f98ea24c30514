"""Conversion between Arrow and NumPy arrays, and output of named columns as CSV, TSV or Parquet.

Conversions use the buffers directly, because pyarrow's own functions import pandas, which takes half a second.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sofia_py.rows.block import FILE_INDEX_SHIFT, Rows
from sofia_py.rows.schema import NUMBER, Schema
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import Array, Bytes, FloatMatrix, Indices

ArrowArray = Any  # pyarrow has no type annotations.

ColumnValues = Array | TextArray | Sequence[str]

_ROW_GROUP_BYTES = 1 << 24  # A Parquet row group of this size compresses and scans well.


def from_numpy(values: Array, valid: Array | None = None) -> ArrowArray:
    """Return `values` as an Arrow array, with nulls where the mask `valid` is False."""
    data = _pack_bitmap(values) if values.dtype == bool else pa.py_buffer(np.ascontiguousarray(values))
    buffers = [None if valid is None else _pack_bitmap(valid), data]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def to_numpy(cells: ArrowArray, dtype: Any, null_value: Any = None) -> Array:
    """Return `cells`, whose type must already be `dtype`, in NumPy. Nulls become `null_value` unless it is None."""
    if dtype is bool:
        values = _unpack_bitmap(cells, 1)
    else:
        values = np.frombuffer(cells.buffers()[1] or b"", dtype, cells.offset + len(cells))[cells.offset :]
    return (
        np.where(_unpack_bitmap(cells, 0), values, null_value)
        if cells.null_count and null_value is not None
        else values
    )


def from_texts(texts: TextArray, valid: Array | None = None) -> ArrowArray:
    """Return `texts` as an Arrow string array, with nulls where the mask `valid` is False."""
    buffers = [pa.py_buffer(array) for array in (texts.offsets.astype(np.int32), texts.data)]
    return pa.Array.from_buffers(pa.string(), len(texts), [None if valid is None else _pack_bitmap(valid), *buffers])


def get_string_buffers(cells: ArrowArray) -> tuple[Indices, Bytes]:
    """Return views `(offsets, data)`: cell i is `data[offsets[i] : offsets[i + 1]]`. A null's bytes are undefined."""
    _, offsets, data = cells.buffers()
    return np.frombuffer(offsets, np.uint32, len(cells) + 1, 4 * cells.offset), np.frombuffer(data or b"", np.uint8)


def get_string_bytes(cells: ArrowArray) -> Bytes:
    """Return a view of the concatenated bytes of all the strings."""
    offsets, data = get_string_buffers(cells)
    return data[offsets[0] : offsets[-1]]


def count_string_bytes(cells: ArrowArray) -> int:
    """Return the total byte count of all the strings."""
    offsets = memoryview(cells.buffers()[1])[4 * cells.offset : 4 * (cells.offset + len(cells) + 1)].cast("I")
    return offsets[-1] - offsets[0]


def to_texts(cells: ArrowArray) -> TextArray:
    """Return an Arrow string array as a `TextArray` that shares its data."""
    offsets = get_string_buffers(cells)[0].astype(np.int64)
    return TextArray(offsets - offsets[0], get_string_bytes(cells))


def make_string_array(texts: Sequence[str]) -> ArrowArray:
    """Return an Arrow string array. Characters that UTF-8 cannot encode are escaped."""
    return from_texts(TextArray.from_list([text.encode(errors="backslashreplace") for text in texts]))


def make_string_scalar(text: str) -> Any:
    return make_string_array([text])[0]


def mask_strings(cells: ArrowArray, valid: Array) -> ArrowArray:
    """Return the strings, with nulls where the mask `valid` is False."""
    offsets, data = get_string_buffers(cells)
    return pa.Array.from_buffers(
        pa.string(), len(cells), [_pack_bitmap(valid), pa.py_buffer(offsets), pa.py_buffer(data)]
    )


def _pack_bitmap(flags: Array) -> Any:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _unpack_bitmap(cells: ArrowArray, buffer_index: int) -> Array:
    bits = np.frombuffer(cells.buffers()[buffer_index] or b"", np.uint8)
    return np.unpackbits(bits, count=cells.offset + len(cells), bitorder="little")[cells.offset :].view(bool)


def format_row_columns(
    rows: Rows, columns: Mapping[str, ColumnValues], extension: str, precision: int | None = None
) -> Any:
    """Return `format_table` of the rows' ids, if any, and `columns`. A bad row keeps its id and has null results."""
    return _format_arrays(_build_row_arrays(rows, columns, extension, precision), extension, rows.starts_input)


@lru_cache(maxsize=2)
def get_feature_names(width: int) -> tuple[str, ...]:
    """Return the names of `width` feature columns, numbered from 1 as in libsvm."""
    return tuple(f"feature_{number}" for number in range(1, width + 1))


def format_feature_table(
    rows: Rows, columns: Mapping[str, ColumnValues], features: FloatMatrix, extension: str, precision: int | None
) -> Any:
    """Return `format_row_columns` of `columns`, followed by `features`, of shape (rows, k), rounded to `precision`."""
    from sofia_py.io.formats.csv_writer import format_matrix_lines

    names = get_feature_names(features.shape[1])
    arrays = _build_row_arrays(rows, columns, extension, reserved_names=names)
    if extension == "parquet":
        # One list column, which the sink expands for each row group: k arrays for each batch would be slow.
        vectors = pa.FixedSizeListArray.from_arrays(_to_arrow(round_column(features.ravel(), precision)), len(names))
        return _format_arrays(arrays | {names[0]: vectors}, extension, header=False)
    delimiter = _get_delimiter(extension)
    empty_cells = from_texts(TextArray(np.zeros(len(rows) + 1, np.int64), np.empty(0, np.uint8)))
    prefixes = to_texts(_join_csv_cells([*arrays.values(), empty_cells], delimiter) if arrays else empty_cells)
    lines = format_matrix_lines(prefixes, features, delimiter, precision)
    return _format_csv_header([*arrays, *names], delimiter) + lines.data if rows.starts_input else lines


def _build_row_arrays(
    rows: Rows,
    columns: Mapping[str, ColumnValues],
    extension: str,
    precision: int | None = None,
    reserved_names: Sequence[str] = (),
) -> dict[str, ArrowArray]:
    arrays = {name: _to_arrow(round_column(values, precision), rows.is_placeholder) for name, values in columns.items()}
    label = rows.schema.label if rows.schema else None
    if extension == "parquet" and label and label.arrow_type and "prediction" in arrays:
        with suppress(ValueError, pa.ArrowException):  # Classes keep the type that the training labels had.
            arrays["prediction"] = arrays["prediction"].cast(pa.type_for_alias(label.arrow_type))
    if rows.ids is not None:
        name = rows.schema.id.name if rows.schema and rows.schema.id else "id"
        name = f"{name} (id)" if name in arrays or name in reserved_names else name
        arrays = {name: make_id_array(rows.ids, rows.schema, extension)} | arrays
    return arrays


def make_id_array(ids: TextArray, schema: Schema | None, extension: str, valid: Array | None = None) -> ArrowArray:
    """Return the ids as strings or, for Parquet, as integers if the input had integers."""
    if extension == "parquet" and schema and schema.id and schema.id.kind == NUMBER:
        return from_texts(ids, ids.lengths > 0).cast(pa.int64())
    return from_texts(ids, valid)


def add_default_ids(rows: Rows) -> tuple[Rows, dict[str, ArrowArray]]:
    """Return the rows with `FILE:ROW` for each missing id, and the extra columns `file` and `row`.

    Rows count from 0 in each file. A table with an id column gets neither column, and integer ids are unchanged.
    """
    file_name = make_string_scalar(rows.file_names[rows.positions[0] >> FILE_INDEX_SHIFT])
    row_indices = from_numpy(rows.first_row_index + np.arange(len(rows)))
    id_column = rows.schema.id if rows.schema else None
    if id_column and id_column.kind == NUMBER:
        return rows, {}
    ids = to_texts(pc.binary_join_element_wise(file_name, row_indices.cast(pa.string()), make_string_scalar(":")))
    if rows.ids is not None:
        ids = TextArray.join_elementwise(rows.ids, ids.apply_mask(rows.ids.lengths == 0))
    return replace(rows, ids=ids), {} if id_column else {"file": pa.repeat(file_name, len(rows)), "row": row_indices}


def round_column(values: ColumnValues, precision: int | None) -> ColumnValues:
    """Return floats rounded to `precision` significant digits, and other values unchanged."""
    if precision is None or not isinstance(values, np.ndarray) or values.dtype.kind != "f":
        return values
    return np.array([float(f"{value:.{precision}g}") for value in values.tolist()])


def format_table(
    columns: Mapping[str, ColumnValues], extension: str, header: bool, null_mask: Array | None = None
) -> Any:
    """Return one block as a Parquet record batch, or as CSV or TSV bytes with round-trip precision.

    NaN is written as null, and so is every cell of the rows where `null_mask` is True.
    """
    return _format_arrays({name: _to_arrow(values, null_mask) for name, values in columns.items()}, extension, header)


def write_table(columns: Mapping[str, ColumnValues], file: Any, extension: str) -> None:
    """Write a complete table to `file`, in the format of `extension`."""
    with open_parquet_sink(file) if extension == "parquet" else nullcontext(file) as sink:
        sink.write(format_table(columns, extension, header=True))


def _format_arrays(columns: dict[str, ArrowArray], extension: str, header: bool) -> Any:
    arrays = list(columns.values())
    if extension == "parquet":
        return pa.RecordBatch.from_arrays(arrays, list(columns))
    delimiter = _get_delimiter(extension)
    lines = _join_csv_cells(arrays, delimiter)
    lines = pc.binary_join_element_wise(lines, make_string_scalar(""), make_string_scalar("\n"))
    return (_format_csv_header(list(columns), delimiter) if header else b"") + get_string_bytes(lines).data


def _to_arrow(values: ColumnValues, null_mask: Array | None = None) -> ArrowArray:
    if isinstance(values, pa.Array):
        return values
    valid = np.ones(len(values), bool) if null_mask is None else ~null_mask
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        valid &= values == values
        return from_numpy(values, None if valid.all() else valid)
    texts = from_texts(values) if isinstance(values, TextArray) else make_string_array(list(values))
    return mask_strings(texts, valid)


def _get_delimiter(extension: str) -> str:
    return "\t" if extension == "tsv" else ","


def _format_csv_header(names: Sequence[str], delimiter: str) -> bytes:
    cells = _format_csv_cells(make_string_array(names), delimiter, is_only_column=len(names) == 1)
    return f"{delimiter.join(cells.to_pylist())}\n".encode()


def _join_csv_cells(arrays: list[ArrowArray], delimiter: str) -> ArrowArray:
    """Return each row as a CSV line without a newline. pyarrow's writer would quote every string."""
    cells = [_format_csv_cells(array, delimiter, is_only_column=len(arrays) == 1) for array in arrays]
    return pc.binary_join_element_wise(*cells, make_string_scalar(delimiter))


def _format_csv_cells(array: ArrowArray, delimiter: str, is_only_column: bool) -> ArrowArray:
    """Return the cells as strings, quoted where necessary. An empty cell of the only column would be a blank line."""
    empty, quote = make_string_scalar(""), make_string_scalar('"')
    texts = pc.coalesce(array.cast(pa.string()), empty)
    if array.type != pa.string() and not is_only_column:
        return texts
    quoted = pc.binary_join_element_wise(quote, pc.replace_substring(texts, '"', '""'), quote, empty)
    pattern = f'["\r\n{delimiter}]' + ("|^$" if is_only_column else "")
    return pc.if_else(pc.match_substring_regex(texts, pattern), quoted, texts)


def _expand_feature_vectors(table: Any) -> Any:
    """Return `table` with a column for each feature, if its last column is the vectors of `format_feature_table`."""
    if not table.num_columns or not pa.types.is_fixed_size_list(vector_type := table.schema.types[-1]):
        return table
    dtype = np.float32 if vector_type.value_type == pa.float32() else np.float64
    columns, start = np.empty((vector_type.list_size, len(table)), dtype), 0
    for chunk in table.columns[-1].chunks:
        columns[:, start : start + len(chunk)] = to_numpy(chunk.values, dtype, np.nan).reshape(-1, len(columns)).T
        start += len(chunk)
    names = [*table.column_names[:-1], *get_feature_names(len(columns))]
    return pa.Table.from_arrays([*table.columns[:-1], *map(_to_arrow, columns)], names)


class _ParquetSink:
    """Writes the record batches of `format_table` as Parquet, and other data, such as libsvm text, unchanged."""

    def __init__(self, file: Any) -> None:
        self.file, self.batches, self.is_text = file, list[Any](), False
        self.pending_bytes = 0
        self.encoded = io.BytesIO()  # The writer makes two small writes for each column, and `file` is unbuffered.
        self.writer: Any = None
        self.schema: Any = None

    def write(self, batch: Any) -> None:
        if not isinstance(batch, pa.RecordBatch):
            self.is_text = True
            return self.file.write(batch)
        self.schema = self.schema or batch.schema
        if batch.schema != self.schema:
            raise SofiaError("a Parquet id column must have one type, got both integers and strings; use a .csv output")
        self.batches.append(batch)
        self.pending_bytes += batch.get_total_buffer_size()
        if self.pending_bytes > _ROW_GROUP_BYTES:
            self.write_row_group()

    def flush(self) -> None:
        self.file.flush()

    def write_row_group(self, is_last: bool = False) -> None:
        from pyarrow.parquet import ParquetWriter

        table = _expand_feature_vectors(pa.Table.from_batches(self.batches, self.schema or pa.schema([])))
        if self.writer is None:
            # Floats seldom repeat, so a dictionary of them takes five times as long to write, and more space.
            dictionary_columns = [field.name for field in table.schema if not pa.types.is_floating(field.type)]
            self.writer = ParquetWriter(self.encoded, table.schema, use_dictionary=dictionary_columns)
        if self.batches:
            self.batches, self.pending_bytes = [], 0
            self.writer.write_table(table)
        if is_last:
            self.writer.close()
        self.file.write(self.encoded.getvalue())
        self.encoded.seek(0)
        self.encoded.truncate()


@contextmanager
def open_parquet_sink(file: Any) -> Iterator[Any]:
    """Yield a sink that writes record batches to `file` as Parquet."""
    sink = _ParquetSink(file)
    try:
        yield sink
        if not sink.is_text:
            sink.write_row_group(is_last=True)
    finally:
        if sink.writer is not None:  # An open writer would write to a closed buffer when it is collected.
            sink.writer.close()
