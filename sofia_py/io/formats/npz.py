"""NumPy's `.npz` archives, read without pickle.

A model archive holds arrays and JSON metadata with a format version. An input archive holds one matrix: dense, from
`numpy.savez`, or sparse, from `scipy.sparse.save_npz`.
"""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np

from sofia_py.io.formats.base import BLOCK_BYTES, Block, DecodedBlock
from sofia_py.io.formats.binary_matrices import NpyFormat, describe_value_error
from sofia_py.io.formats.libsvm_parser import MAX_FEATURE_INDEX
from sofia_py.io.formats.npy import NpyHeader, make_matrix_rows, read_npy_header
from sofia_py.io.read_options import ReadOptions
from sofia_py.io.temporary_files import open_seekable
from sofia_py.rows.matrix import SparseMatrix
from sofia_py.runtime.errors import SofiaError, quote_token
from sofia_py.runtime.jit.array_types import Array
from sofia_py.runtime.memory import reserve_memory

ARCHIVE_FORMAT, ARCHIVE_VERSION = "sofia-py model", 4
MAX_ARCHIVE_BYTES = 8 << 30

# The number of stored values in a block of sparse rows. Each row counts as a few more.
_BLOCK_VALUES = BLOCK_BYTES // 4
_OVERHEAD_VALUES_PER_ROW = 4


def pack_archive(metadata: dict[str, Any], arrays: dict[str, Array]) -> memoryview:
    """Return the bytes of a model archive."""
    text = json.dumps({"format": ARCHIVE_FORMAT, "version": ARCHIVE_VERSION} | metadata, allow_nan=False)
    members: dict[str, Any] = {"metadata": np.frombuffer(text.encode(), np.uint8)} | arrays
    _check_archive_size(sum(array.nbytes for array in members.values()), "")
    archive = io.BytesIO()  # zipfile writes different bytes to a pipe than to a file, so write to memory.
    np.savez(archive, **members)
    return archive.getbuffer()


def _check_archive_size(byte_count: int, prefix: str) -> None:
    if byte_count > MAX_ARCHIVE_BYTES:
        raise SofiaError(f"{prefix}a model of {byte_count} bytes exceeds the limit of {MAX_ARCHIVE_BYTES}")


def unpack_archive(file: IO[bytes], name: str) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the metadata and the arrays of a model archive. Raise `SofiaError` if it is invalid."""
    try:
        with zipfile.ZipFile(file) as archive:
            if "metadata.npy" not in archive.namelist():
                raise SofiaError(f"{name}: the zip archive is not a sofia-py model")
            byte_count = sum(member.file_size for member in archive.infolist())
            _check_archive_size(byte_count, f"{name}: ")
            # Nearest-centre search needs more copies of the centres, in other layouts.
            reserve_memory("the model", byte_count, final_byte_count=5 * byte_count)
            arrays = {path.removesuffix(".npy"): _parse_array(archive.read(path), name) for path in archive.namelist()}
        metadata = json.loads(arrays.pop("metadata").tobytes(), parse_int=_parse_integer)
        is_model, version = metadata.get("format") == ARCHIVE_FORMAT, int(metadata.get("version", 0))
    except SofiaError, MemoryError:
        raise
    except Exception as error:  # zipfile, json and NumPy each raise their own exceptions for corrupt data.
        raise SofiaError(f"{name}: the model is corrupt or truncated ({type(error).__name__})") from None
    if not is_model:
        raise SofiaError(f"{name}: the zip archive is not a sofia-py model")
    check_format_version(version, name)
    return metadata, arrays


def check_format_version(version: int, name: str) -> None:
    """Raise SofiaError if the model file `name` has a format `version` that this release cannot read."""
    if version > ARCHIVE_VERSION:
        raise SofiaError(
            f"{name}: the model has format version {version}, newer than {ARCHIVE_VERSION}; upgrade sofia-py"
        )


def _parse_integer(text: str) -> int:
    number = int(text)
    float(number)  # An integer that overflows a float must fail here, not in the middle of a run.
    return number


def _parse_array(data: bytes, name: str) -> Array:
    stream = io.BytesIO(data)
    header = read_npy_header(stream, name)
    flat = np.frombuffer(data, header.dtype, math.prod(header.shape), stream.tell())
    return np.require(flat.reshape(header.shape, order="F" if header.fortran_order else "C"), requirements=["C", "A"])


class NpzFormat(NpyFormat):
    def split_blocks(
        self, stream: Any, names: tuple[str, ...], file_index: int, options: ReadOptions
    ) -> Iterator[Block]:
        name = names[file_index]
        try:
            with open_seekable(stream, name) as zip_file, zipfile.ZipFile(zip_file) as archive:
                members = archive.namelist()
                if {"format.npy", "shape.npy", "data.npy"} <= set(members):
                    yield from _iter_sparse_blocks(archive, zip_file, names, file_index)
                    return
                matrix_member = _find_matrix_member(archive, name)
                if others := [member for member in members if member != matrix_member]:
                    selected, ignored = _format_member_names([matrix_member]), _format_member_names(others)
                    message = f"{name}: reading the matrix {selected}, and ignoring {ignored}"
                    yield Block(names, file_index, 0, None, log_messages=[(False, message)])
                with archive.open(matrix_member) as member:
                    yield from super().split_blocks(member, names, file_index, options)
        except SofiaError:
            raise
        except (zipfile.BadZipFile, zlib.error, ValueError, TypeError, LookupError, RuntimeError) as error:
            raise SofiaError(f"{name}: the zip archive is corrupt or truncated ({error!s:.100})") from None

    def decode_block(self, block: Block, options: ReadOptions) -> DecodedBlock:
        if isinstance(block.data, np.ndarray):
            return super().decode_block(block, options)
        matrix = block.data
        matrix.sum_duplicates()  # This also sorts each row's indices.
        row_count, width = matrix.shape
        max_value = min(options.max_value, float(np.finfo(np.float32).max))
        with np.errstate(over="ignore"):
            values = matrix.data.astype(np.float32)
        features = SparseMatrix(matrix.indptr.astype(np.int64), matrix.indices.astype(np.uint32) + 1, values, width + 1)
        row_indices = features.get_row_indices()
        invalid_entries = np.flatnonzero(~(np.abs(values) <= max_value))
        bad_rows, first_indices = np.unique(row_indices[invalid_entries], return_index=True)
        row_errors = []
        for entry in invalid_entries[first_indices][: options.max_bad_rows + 1]:
            reason = describe_value_error(float(matrix.data[entry]), int(matrix.indices[entry]), max_value)
            row_errors.append((int(row_indices[entry]) + 1, reason))
        is_bad = np.isin(np.arange(row_count), bad_rows)
        rows = make_matrix_rows(features.filter_entries(~is_bad[row_indices]))
        positions = rows.positions + block.position
        rows = replace(rows, positions=positions, is_placeholder=is_bad, file_names=block.names, declared_width=width)
        return DecodedBlock(rows, row_count, row_errors)


def _find_matrix_member(archive: zipfile.ZipFile, name: str) -> str:
    members = archive.namelist()
    if "metadata.npy" in members and any(member.startswith("model.") for member in members):
        raise SofiaError(f"{name}: expected a data matrix, got a sofia-py model archive")
    if not members or not all(member.endswith(".npy") for member in members):
        raise SofiaError(f"{name}: expected a NumPy .npz file, got another zip archive, such as a spreadsheet")
    matrices = [member for member in members if len(members) == 1 or _is_matrix(archive, member, name)]
    if len(matrices) != 1:
        contents = f"{len(matrices)} matrices among its arrays {_format_member_names(members)}"
        raise SofiaError(f"{name}: expected one matrix, got {contents}; save it in a separate file")
    return matrices[0]


def _is_matrix(archive: zipfile.ZipFile, member: str, name: str) -> bool:
    with archive.open(member) as stream:
        try:
            return len(read_npy_header(stream, name).shape) == 2
        except SofiaError:  # Ids are often an array of Python objects.
            return False


def _format_member_names(members: list[str]) -> str:
    quoted = [quote_token(member.removesuffix(".npy").encode()) for member in members[:8]]
    return ", ".join(quoted) + (", …" if len(members) > 8 else "")


def _iter_sparse_blocks(
    archive: zipfile.ZipFile, zip_file: Any, names: tuple[str, ...], file_index: int
) -> Iterator[Block]:
    """Yield blocks of CSR rows. CSR is streamed, and other layouts are loaded entirely to locate their rows."""
    from scipy import sparse

    name = names[file_index]

    def load_array(key: str) -> Array:
        reserve_memory("a sparse matrix", archive.getinfo(f"{key}.npy").file_size)
        with archive.open(f"{key}.npy") as member:
            header = read_npy_header(member, name)
            return _read_values(member, header, int(np.prod(header.shape)))

    row_count, width = load_array("shape").tolist()
    if width >= MAX_FEATURE_INDEX:
        raise SofiaError(f"{name}: {width} columns exceed the limit of {MAX_FEATURE_INDEX - 1}")
    if load_array("format").astype(bytes).item() != b"csr":
        reserve_memory("a sparse matrix", 3 * sum(member.file_size for member in archive.infolist()) + 8 * row_count)
        zip_file.seek(0)
        matrix = sparse.load_npz(zip_file)
        if hasattr(matrix, "check_format"):
            matrix.check_format()
        matrix = _require_real_dtype(matrix.tocsr())
        for start, stop in _get_block_ranges(matrix.indptr):
            yield Block(
                names, file_index, start, matrix[start:stop], 8 * int(matrix.indptr[stop] - matrix.indptr[start])
            )
        return
    indptr = load_array("indptr").astype(np.int64)
    if len(indptr) != row_count + 1 or indptr[0] or (np.diff(indptr) < 0).any():
        raise ValueError("indptr must be non-decreasing from 0, with one entry per row plus one")
    with archive.open("data.npy") as values, archive.open("indices.npy") as indices:
        members = [(member, read_npy_header(member, name)) for member in (values, indices)]
        for start, stop in _get_block_ranges(indptr):
            entry_count = int(indptr[stop] - indptr[start])
            data, columns = (_read_values(member, header, entry_count) for member, header in members)
            rows = sparse.csr_array((data, columns, indptr[start : stop + 1] - indptr[start]), (stop - start, width))
            rows.check_format()
            yield Block(names, file_index, start, _require_real_dtype(rows), data.nbytes + columns.nbytes)


def _read_values(member: Any, header: NpyHeader, count: int) -> Array:
    return np.frombuffer(member.read(count * header.dtype.itemsize), header.dtype, count).copy()


def _require_real_dtype(matrix: Any) -> Any:
    if matrix.dtype.kind not in "biuf":
        raise TypeError(f"expected a real dtype, got {matrix.dtype}")
    return matrix


def _get_block_ranges(indptr: Array) -> Iterator[tuple[int, int]]:
    """Return the start and stop row of each block."""
    blocks = (indptr[:-1] + _OVERHEAD_VALUES_PER_ROW * np.arange(len(indptr) - 1)) // _BLOCK_VALUES
    starts = np.flatnonzero(np.diff(blocks, prepend=-1)).tolist()
    return zip(starts, [*starts[1:], len(indptr) - 1])
