"""Read Parquet. Its metadata is at the end, so a pipe or a compressed file is first copied to a temporary file."""

import io
from base64 import b64decode
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryFile
from typing import Any

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from sofia_py.io.temporary_files import PipeSpool, use_temporary_directory
from sofia_py.rows.schema import Schema
from sofia_py.runtime.errors import SofiaError, escape_unprintable
from sofia_py.runtime.memory import get_memory_limit, reserve_memory
from sofia_py.tables.formats.arrow import ArrowTable
from sofia_py.tables.settings import TableSettings

_BATCH_BYTES, _MAX_BATCH_ROWS = 1 << 22, 1 << 15
_SAMPLE_ROWS = 64
# Arrow's column reader stores a dictionary and a page, both compressed and not. Each is up to about 1 MB.
_READER_BYTES, _READER_COPIES = 3 << 20, 2
_MIN_READER_BUDGET = 32 << 20


class ParquetTable(ArrowTable):
    """A Parquet file, read one row group at a time within the memory limit."""

    def __init__(self, stream: Any, name: str, settings: TableSettings, known_schema: Schema | None) -> None:
        is_seekable = type(stream) is io.BufferedReader and stream.seekable()
        with _translate_errors(name):
            self._file = ParquetFile(
                stream if is_seekable else PipeSpool(stream, name).spool_all(),
                buffer_size=1 << 16,  # Per column.
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # Nanoseconds end in 2262, and 9999-12-31 is common.
            )
            super().__init__(fields := self._file.schema_arrow, name, settings, known_schema)
        # Parquet has a column for each leaf of a nested field.
        self._leaves, leaf_count = list[range](), 0
        for field in fields:
            start = leaf_count
            leaf_count += _count_leaves(field.type)
            self._leaves.append(range(start, leaf_count))
        physical_types = (self._file.schema.column(self._leaves[j][0]).physical_type for j in self._field_indices)
        self.unknown_zone_indices = [j for j, name in enumerate(physical_types) if name == "INT96"]

    def _get_categorical_names(self, fields: Any) -> set[str]:
        names = super()._get_categorical_names(fields)
        with suppress(ValueError, LookupError, TypeError, OSError):
            original = pa.ipc.read_schema(pa.py_buffer(b64decode(self._file.metadata.metadata[b"ARROW:schema"])))
            names |= {field.name for field in original if pa.types.is_dictionary(field.type)}
        return names

    def iter_record_batches(self, columns: list[int]) -> Iterator[Any]:
        with _translate_errors(self.name):
            for group in range(self._file.num_row_groups):  # A single reader would retain every row group.
                if row_count := self._file.metadata.row_group(group).num_rows:
                    yield from self._read_row_group(group, row_count, columns)

    def _read_row_group(self, group: int, row_count: int, columns: list[int]) -> Iterator[Any]:
        metadata = self._file.metadata.row_group(group)
        leaves = [[metadata.column(leaf) for leaf in self._leaves[j]] for j in columns]
        sizes = [sum(max(leaf.total_uncompressed_size, 4 * leaf.num_values) for leaf in column) for column in leaves]
        row_bytes = max(sum(sizes) // row_count, 1)
        # Long repeated text is small in the file, so measure its decoded size on the first rows.
        text_indices = [j for j, column in zip(columns, leaves) if column and column[0].physical_type == "BYTE_ARRAY"]
        if text_indices and row_count > _SAMPLE_ROWS:
            row_bytes += next(self._read_batches(group, text_indices, _SAMPLE_ROWS)).nbytes // _SAMPLE_ROWS
        batch_rows = max(min(_BATCH_BYTES // row_bytes, _MAX_BATCH_ROWS), 1)
        reader_bytes = [min(_READER_BYTES, _READER_COPIES * size) for size in sizes]
        byte_budget = max(0.8 * get_memory_limit(), _MIN_READER_BUDGET)
        reserve_memory("Parquet column buffers", int(min(sum(reader_bytes), byte_budget)))
        if sum(reader_bytes) <= byte_budget:
            return self._read_batches(group, columns, batch_rows)
        return self._read_via_temporary_files(group, columns, batch_rows, max(int(byte_budget // max(reader_bytes)), 1))

    def _read_batches(self, group: int, columns: list[int], batch_rows: int) -> Iterator[Any]:
        leaves = [leaf for j in columns for leaf in self._leaves[j]]  # By index, as names may repeat.
        with _translate_errors(self.name):
            for batch in self._file.reader.iter_batches(batch_rows, [group], leaves, use_threads=False):
                batch.validate(full=True)
                yield batch

    def _read_via_temporary_files(self, group: int, columns: list[int], batch_rows: int, step: int) -> Iterator[Any]:
        """Copy `step` columns at a time to temporary files and join those, if not all columns can be open at once."""
        with use_temporary_directory(f"a copy of {self.name}") as directory, ExitStack() as files:
            readers = []
            for start in range(0, len(columns), step):
                file, writer = files.enter_context(TemporaryFile(dir=directory)), None
                for batch in self._read_batches(group, columns[start : start + step], batch_rows):
                    writer = writer or pa.ipc.new_stream(file, batch.schema)
                    writer.write_batch(batch)
                if writer:
                    writer.close()
                file.seek(0)
                readers.append(pa.ipc.open_stream(file))
            for parts in zip(*readers, strict=True):
                arrays = [cells for part in parts for cells in part.columns]
                yield pa.RecordBatch.from_arrays(arrays, [*map(str, columns)])


def _count_leaves(arrow_type: Any) -> int:
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    return sum(_count_leaves(arrow_type.field(j).type) for j in range(arrow_type.num_fields)) or 1


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        reason = escape_unprintable(" ".join(str(error).split())[:100])
        raise SofiaError(f"{name}: corrupt or truncated Parquet file ({reason})") from None
