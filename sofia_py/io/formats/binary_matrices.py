"""Readers of dense binary matrices: `.npy`, and the vector files of nearest-neighbour benchmarks.

A vector file's extension determines its dtype. TEXMEX's `.fvecs` and `.bvecs` store the width before each row.
Big-ANN's `.fbin` family starts with the row count and the width. Those fields are little-endian 32-bit integers.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from sofia_py.io.formats import npy
from sofia_py.io.formats.base import BLOCK_BYTES, SETTINGS_PREFIX, Block, DecodedBlock, InputFormat
from sofia_py.io.formats.diagnostics import describe_overflow
from sofia_py.io.formats.number_text import FLOAT32_MAX
from sofia_py.io.formats.precision import measure_matrix_ranges
from sofia_py.io.paths import VECTOR_DTYPES, get_extension
from sofia_py.io.read_options import ReadOptions
from sofia_py.io.temporary_files import open_seekable
from sofia_py.rows.block import FILE_INDEX_SHIFT
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import Array
from sofia_py.runtime.memory import reserve_job_memory

_MAX_VECTOR_WIDTH = 1 << 20  # A larger width indicates another format, such as text.


class DenseFormat(InputFormat):
    @abstractmethod
    def read_records(self, stream: Any, name: str) -> Iterator[Array]:
        """Yield the rows a block at a time, as records with the field `features` and optionally `label`."""

    def split_blocks(
        self, stream: Any, names: tuple[str, ...], file_index: int, options: ReadOptions
    ) -> Iterator[Block]:
        offset = 0
        for records in self.read_records(stream, names[file_index]):
            yield Block(names, file_index, offset, records, records.nbytes)
            offset += records.nbytes

    def decode_block(self, block: Block, options: ReadOptions) -> DecodedBlock:
        records = block.data
        stored = records["features"]
        labels = records["label"] if "label" in (records.dtype.names or ()) else None
        with np.errstate(over="ignore", invalid="ignore"):
            features = np.require(stored, np.float32, ["C", "A"])
            max_value = min(options.max_value, float(np.finfo(np.float32).max))
            is_bad, row_errors = np.zeros(len(records), bool), []
            if not (features.max() <= max_value and features.min() >= -max_value):
                is_invalid = ~(np.abs(features) <= max_value)
                is_bad = is_invalid.any(axis=1)
                for row in np.flatnonzero(is_bad)[: options.max_bad_rows + 1].tolist():
                    column = int(is_invalid[row].argmax())
                    row_errors.append((row + 1, describe_value_error(float(stored[row, column]), column, max_value)))
                features = np.where(is_bad[:, None], np.float32(0), features)
            if labels is not None:
                labels = labels.astype(np.float64)
                for row in np.flatnonzero((np.abs(labels) > FLOAT32_MAX) & ~is_bad).tolist():
                    row_errors.append((row + 1, f"label {labels[row]:g} is not a finite 32-bit number"))
                    is_bad[row] = True
                labels[is_bad] = np.nan
        rows = npy.make_matrix_rows(features, labels)
        positions = rows.positions * records.itemsize + block.position
        rows = replace(rows, positions=positions, is_placeholder=is_bad, file_names=block.names)
        rows = replace(rows, declared_width=stored.shape[1])
        valid_rows = stored[~is_bad] if row_errors else stored
        exact_ranges = measure_matrix_ranges(valid_rows) if options.validates_precision else {}
        return DecodedBlock(rows, len(rows), sorted(row_errors)[: options.max_bad_rows + 1], None, exact_ranges)


def describe_value_error(value: float, column: int, max_value: float) -> str:
    """Return the error message for an out-of-range value in the zero-based `column`."""
    return f"value {value:g} of feature {column + 1} {describe_overflow(value, max_value)}"


def reserve_block_rows(row_dtype: np.dtype[Any], row_count: int) -> int:
    """Reserve memory for a block, and return its row count: about 4 MB of rows, or up to 16 MB of wide ones."""
    row_bytes = row_dtype.itemsize
    block_rows = min(max(4 * BLOCK_BYTES // row_bytes, min(256, 16 * BLOCK_BYTES // row_bytes), 1), 1 << 16)
    # A block is in memory in its stored dtype, in float32, and once more in the next stage.
    reserve_job_memory("a block of rows", min(block_rows, row_count) * (row_bytes + 8 * row_dtype["features"].shape[0]))
    return block_rows


def read_counted_records(stream: Any, name: str, row_dtype: np.dtype[Any], row_count: int) -> Iterator[Array]:
    """Yield the rest of a file whose header declares `row_count` rows, a block at a time."""
    block_rows = reserve_block_rows(row_dtype, row_count)
    for start_row in range(0, row_count, block_rows):
        byte_count = min(block_rows, row_count - start_row) * row_dtype.itemsize
        if len(data := stream.read(byte_count)) < byte_count:
            raise make_truncation_error(name, row_count)
        yield np.frombuffer(data, row_dtype)
    check_end_of_file(stream, name, row_count)


def make_truncation_error(name: str, row_count: int) -> SofiaError:
    return SofiaError(f"{name}: truncated file: the header declares {row_count} rows, but fewer are present")


def check_end_of_file(stream: Any, name: str, row_count: int) -> None:
    """Raise `SofiaError` if data follows the `row_count` rows that the header declares, except a model's settings."""
    trailer = stream.read(len(SETTINGS_PREFIX))
    if trailer == SETTINGS_PREFIX:
        stream.readline()
        trailer = stream.read(1)
    if trailer:
        raise SofiaError(f"{name}: unexpected data after the {row_count} declared rows; pass one matrix per file")


class NpyFormat(DenseFormat):
    def read_records(self, stream: Any, name: str) -> Iterator[Array]:
        header = npy.read_npy_header(stream, name)
        row_dtype = npy.get_row_dtype(header, name)
        if header.fortran_order and len(header.shape) == 2:
            with open_seekable(stream, name) as file:
                yield from _read_fortran_records(file, name, header, row_dtype)
        else:
            yield from read_counted_records(stream, name, row_dtype, header.shape[0])


def _read_fortran_records(file: Any, name: str, header: npy.NpyHeader, row_dtype: np.dtype[Any]) -> Iterator[Array]:
    """Yield the blocks of a matrix in Fortran order, as pandas writes. Each block needs a slice of every column."""
    (row_count, width), itemsize, data_offset = header.shape, header.dtype.itemsize, file.tell()
    block_rows = reserve_block_rows(row_dtype, row_count)
    for start_row in range(0, row_count, block_rows):
        length, slices = min(block_rows, row_count - start_row), []
        for column in range(width):
            file.seek(min(data_offset + (column * row_count + start_row) * itemsize, 1 << FILE_INDEX_SHIFT - 1))
            slices.append(file.read(length * itemsize))
            if len(slices[-1]) < length * itemsize:
                raise make_truncation_error(name, row_count)
        columns = np.frombuffer(b"".join(slices), header.dtype).reshape(width, length)
        yield np.frombuffer(columns.T.tobytes(), row_dtype)
    check_end_of_file(file, name, row_count)


class VecsFormat(DenseFormat):
    def read_records(self, stream: Any, name: str) -> Iterator[Array]:
        if not (prefix := stream.read(4)):
            return
        width = int.from_bytes(prefix, "little")
        row_dtype, row_count = _make_vector_dtype(name, width), 0
        stored_dtype = np.dtype([("width", "<u4"), ("features", row_dtype["features"])])
        block_bytes = reserve_block_rows(row_dtype, 2**62) * stored_dtype.itemsize
        while data := prefix + stream.read(block_bytes - len(prefix)):
            rows, prefix = np.frombuffer(data, stored_dtype, len(data) // stored_dtype.itemsize), b""
            for row in np.flatnonzero(rows["width"] != width)[:1].tolist():
                row_width = rows["width"][row]
                raise SofiaError(f"{name}: row {row_count + row + 1} has width {row_width}, expected {width}")
            row_count += len(rows)
            if len(data) % stored_dtype.itemsize:
                raise SofiaError(f"{name}: truncated file: row {row_count + 1} is incomplete")
            yield np.frombuffer(rows["features"].tobytes(), row_dtype)


class BinFormat(DenseFormat):
    def read_records(self, stream: Any, name: str) -> Iterator[Array]:
        row_count, width = (int.from_bytes(stream.read(4), "little") for _ in range(2))
        return read_counted_records(stream, name, _make_vector_dtype(name, width), row_count)


def _make_vector_dtype(name: str, width: int) -> np.dtype[Any]:
    if not 0 < width <= _MAX_VECTOR_WIDTH:
        reason = f"width must be from 1 to {_MAX_VECTOR_WIDTH}, got {width}"
        raise SofiaError(f"{name}: invalid .{get_extension(name)} file: {reason}")
    return np.dtype([("features", VECTOR_DTYPES[get_extension(name)], (width,))])
