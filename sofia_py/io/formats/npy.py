"""NumPy's `.npy` matrices: two-dimensional, or structured with the fields `label` and `features`."""

import io
import math
import warnings
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from sofia_py.io.formats.number_text import (
    FULL_PRECISION,
    MAX_NUMBER_BYTES,
    QUESTION_MARK,
    WRITE_PADDING_BYTES,
    write_byte,
    write_number,
)
from sofia_py.rows.block import Rows
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import Array, Bytes, Doubles, FloatMatrix, Ints
from sofia_py.runtime.jit.decorators import kernel

NPY_MAGIC = b"\x93NUMPY"
_MAX_COLUMNS = (1 << 27) - 1


@dataclass(frozen=True)
class NpyHeader:
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[Any]


def read_npy_header(stream: IO[bytes], name: str) -> NpyHeader:
    """Read and return the header. Raise `SofiaError` if it is corrupt, or if the data needs pickle."""
    try:
        with warnings.catch_warnings(action="ignore"):
            major, _ = np.lib.format.read_magic(stream)
            read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
            header = NpyHeader(*read(stream))
    except Exception:  # The header is a Python literal, and a corrupt one raises many types of exception.
        raise SofiaError(f"{name}: the .npy header is corrupt or truncated") from None
    if header.dtype.hasobject or min(header.shape, default=0) < 0:
        raise SofiaError(f"{name}: expected a numeric array, got dtype {header.dtype} and shape {header.shape}")
    return header


def read_trailer(file: IO[bytes], name: str) -> bytes:
    """Return the line that follows the array in a seekable file, or b"". The file's position is restored."""
    start, header = file.tell(), read_npy_header(file, name)
    array_end = file.tell() + math.prod(header.shape) * header.dtype.itemsize
    file.seek(min(array_end, file.seek(0, io.SEEK_END)))
    trailer = file.readline()
    file.seek(start)
    return trailer


def get_row_dtype(header: NpyHeader, name: str) -> np.dtype[Any]:
    """Return the structured dtype of one row, with the field `features` and optionally `label`."""
    dtype, shape = header.dtype, header.shape
    if len(shape) == 2 and shape[1] and dtype.kind in "biuf":
        if shape[1] > _MAX_COLUMNS:
            raise SofiaError(f"{name}: {shape[1]} columns exceed the limit of {_MAX_COLUMNS}")
        return np.dtype([("features", dtype, shape[1:])])
    if len(shape) == 1 and sorted(dtype.names or ()) == ["features", "label"]:
        label, features = dtype["label"], dtype["features"]
        if label.kind in "biuf" and features.base.kind in "biuf" and features.ndim == 1 and features.itemsize:
            return dtype
    expected = "a 2-D numeric matrix or records of label and features"
    raise SofiaError(f"{name}: expected {expected}, got dtype {dtype} and shape {shape}")


def make_matrix_rows(features: Any, labels: Array | None = None) -> Rows:
    """Return `Rows` for `features`, shape (n, d), and optional `labels`, shape (n,), which are formatted as text."""
    row_count = len(features)
    labels = np.full(row_count, np.nan) if labels is None else np.ascontiguousarray(labels, np.float64)
    offsets = np.zeros(row_count + 1, np.int64)
    text = np.empty(MAX_NUMBER_BYTES * row_count + WRITE_PADDING_BYTES, np.uint8)
    _write_labels(labels, offsets, text)
    row_indices = np.arange(row_count)
    annotations = TextArray(offsets, text[: offsets[-1]].copy())
    return Rows(features, labels, annotations, row_indices, row_indices + 1, np.zeros(row_count, bool))


@kernel()
def _write_labels(labels: Doubles, offsets: Ints, text: Bytes) -> None:
    for i in range(len(labels)):
        if labels[i] == labels[i]:
            offsets[i + 1] = write_number(text, offsets[i], labels[i], FULL_PRECISION)
        else:
            offsets[i + 1] = write_byte(text, offsets[i], QUESTION_MARK)


def make_labelled_records(labels: Array, features: FloatMatrix) -> Array:
    """Return n records with the float32 fields `label` and `features`."""
    records = np.empty(len(features), make_labelled_dtype(features.shape[1]))
    records["label"], records["features"] = labels, features
    return records


def make_labelled_dtype(width: int) -> np.dtype[Any]:
    return np.dtype([("label", np.float32), ("features", np.float32, (width,))])


def write_array(out: IO[bytes], array: Array) -> None:
    """Write a `.npy` file. Unlike `np.save`, this works on pipes and compressed files."""
    np.lib.format.write_array_header_1_0(out, np.lib.format.header_data_from_array_1_0(array))
    out.write(array.reshape(-1).view(np.uint8).data)


class NpyWriter:
    """Appends rows to a seekable `.npy` file. Call `update_header` at the end to store the row count."""

    def __init__(self, out: IO[bytes], dtype: Any, row_shape: tuple[int, ...] = ()) -> None:
        self.out, self.dtype, self.row_shape, self.row_count = out, np.dtype(dtype), row_shape, 0
        self.header_offset = out.tell()
        out.write(self._format_header())

    def write(self, rows: Array) -> None:
        self.out.write(rows.reshape(-1).view(np.uint8).data)
        self.row_count += len(rows)

    def flush(self) -> None:
        self.out.flush()

    def update_header(self) -> None:
        self.out.seek(self.header_offset)
        self.out.write(self._format_header())  # NumPy pads a header so that the first axis can grow in place.
        self.out.seek(0, io.SEEK_END)

    def _format_header(self) -> bytes:
        header = io.BytesIO()
        descr = np.lib.format.dtype_to_descr(self.dtype)
        fields = {"descr": descr, "fortran_order": False, "shape": (self.row_count, *self.row_shape)}
        np.lib.format.write_array_header_1_0(header, fields)
        return header.getvalue()
