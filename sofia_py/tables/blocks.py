"""Passes over a table: decoding it into blocks of rows, as for libsvm input, and counting document frequencies."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow.compute as pc

from sofia_py.io.formats import arrow
from sofia_py.io.formats.base import Block, DecodedBlock, InputFormat
from sofia_py.io.read_options import ReadOptions
from sofia_py.rows.block import FILE_INDEX_SHIFT, Rows
from sofia_py.rows.ngrams import BUCKET_COUNT
from sofia_py.rows.schema import CATEGORY, DROPPED, FREE_TEXT, ID, NUMBER, Column, Schema
from sofia_py.rows.strings import Documents, TextArray
from sofia_py.rows.tf_idf import add_document_frequencies
from sofia_py.runtime.errors import mark_setting
from sofia_py.runtime.jit.array_types import Array, Doubles, FloatMatrix, IndexMatrix, Indices, Ints, UInt64s
from sofia_py.runtime.memory import reserve_job_memory
from sofia_py.runtime.progress import track_progress
from sofia_py.runtime.threads import map_in_order
from sofia_py.tables.binding import SchemaBinding
from sofia_py.tables.cells import TEXT, UNITLESS, normalise_category
from sofia_py.tables.formats import open_table
from sofia_py.tables.kinds import create_column_kinds
from sofia_py.tables.kinds.base import ColumnKind
from sofia_py.tables.settings import TableSettings
from sofia_py.tables.table import Chunk, ChunkColumn, Table
from sofia_py.tables.values import cast_to_text, factorise_cells, parse_column


@dataclass(frozen=True)
class TableFormat(InputFormat):
    """The input format of a table with a known schema."""

    schema: Schema
    is_labelled: bool = True  # Whether labels, weights, groups and times are read.
    is_inferred: bool = False  # Whether type inference has already logged each file's layout messages.
    is_libsvm: bool = False  # Whether the blocks are to be written as libsvm text, rather than decoded.
    # A model that was trained on a matrix has no fill value for a missing vector.
    rejects_missing_vectors: bool = False
    # A supervised fit ignores rows of weight 0, so their other cells need not be parsable.
    ignores_zero_weight_errors: bool = False

    def split_blocks(
        self, stream: Any, names: tuple[str, ...], file_index: int, read_options: ReadOptions
    ) -> Iterator[Block]:
        settings: Any = read_options
        if self.is_inferred:  # A key may occur in only some of the files.
            settings = replace(settings, json_keys=[column.name for column in self.schema.columns])
        return self.iter_table_blocks(open_table(stream, names[file_index], settings, self.schema), names, file_index)

    def iter_table_blocks(self, table: Table, names: tuple[str, ...], file_index: int) -> Iterator[Block]:
        """Yield one block per chunk. A block's offset is its first row index, which is the same in every format."""
        offset = 0
        if table.is_blank:
            table.add_message("the file is empty", is_warning=True)
        else:
            binding = SchemaBinding(table, self.schema, self.kinds, self.is_labelled)
            schema = self._add_id_column(binding)
            for chunk in binding.iter_chunks():
                messages = [] if self.is_inferred else list(table.messages)
                table.messages.clear()
                yield Block(
                    names, file_index, offset, (binding, schema, chunk), chunk.byte_count, log_messages=messages
                )
                offset += len(chunk)
        if table.messages and not self.is_inferred:
            yield Block(names, file_index, offset, None, log_messages=table.messages)

    def decode_block(self, block: Block, read_options: ReadOptions) -> DecodedBlock:
        binding, schema, chunk = block.data
        weights = None
        if binding.weight_index is not None:
            weights = _parse_weights(_get_table_column(binding, chunk, binding.weight_index))
        has_valid_weight = chunk.get_valid_mask()
        features = _parse_features(binding, chunk, read_options.max_value)
        if self.rejects_missing_vectors:
            cells = binding.get_column(chunk, binding.feature_indices[0])
            _reject_rows(cells, np.isnan(features.sum(axis=1)), "a complete vector, which this model requires")
        labels, label_texts = np.full(len(chunk), np.nan), arrow.make_string_scalar("?")
        if binding.label_index is not None:
            labels, label_texts = binding.kinds[binding.label_index].parse_labels(
                binding.get_column(chunk, binding.label_index)
            )
        times = None
        if binding.time_index is not None:
            times = _parse_times(_get_table_column(binding, chunk, binding.time_index), binding.schema)
        is_invalid = ~chunk.get_valid_mask()
        features[is_invalid] = 0
        label_texts = pc.if_else(arrow.from_numpy(is_invalid), arrow.make_string_scalar("?"), label_texts)
        if self.ignores_zero_weight_errors and weights is not None:
            is_ignored = is_invalid & has_valid_weight & (weights == 0)
            is_invalid &= ~is_ignored
            for line in chunk.line_numbers[is_ignored].tolist():
                del chunk.row_errors[line]
        if binding.id_index is not None:
            comments = binding.format_id_comments(chunk)
            label_texts = pc.binary_join_element_wise(label_texts, comments, arrow.make_string_scalar(""))
        rows = Rows(
            features,
            np.where(is_invalid, np.nan, labels),
            _copy_to_text_array(label_texts),
            np.arange(len(chunk)) + (block.file_index << FILE_INDEX_SHIFT | block.offset),
            chunk.line_numbers,
            is_invalid,
            block.names,
            weights=weights,
            schema=schema,
            groups=None if binding.group_index is None else _hash_groups(chunk.columns[binding.group_index]),
            times=times,
            documents=Documents(binding.read_documents(chunk)) if self.schema.text_columns else None,
            ids=None
            if binding.id_index is None
            else _copy_to_text_array(cast_to_text(chunk.columns[binding.id_index])),
        )
        return DecodedBlock(rows, 0, sorted(chunk.row_errors.items())[: read_options.max_bad_rows + 1])

    @cached_property
    def kinds(self) -> list[ColumnKind]:
        return create_column_kinds(self.schema, self.is_libsvm)

    def _add_id_column(self, binding: SchemaBinding) -> Schema:
        """Return the schema with the ID column of the settings. It is numeric only if it has an integer type."""
        if binding.id_index is None:
            return self.schema
        columns = [replace(column, role=DROPPED) if column.role == ID else column for column in self.schema.columns]
        kind = NUMBER if binding.id_index in binding.table.integer_indices else CATEGORY
        name = binding.table.column_names[binding.id_index] if binding.table.has_header else ID
        return replace(self.schema, columns=[*columns, Column(name, ID, kind)])


def _copy_to_text_array(cells: arrow.ArrowArray) -> TextArray:
    """Return a writable copy of `cells`. Kernels require writable arrays, and Arrow's are read-only."""
    texts = arrow.to_texts(cells)
    return replace(texts, data=texts.data.copy())


def _parse_features(binding: SchemaBinding, chunk: Chunk, max_value: float) -> FloatMatrix:
    """Return the values of `Schema.features` as a (row_count, feature_count) matrix, with the cycles last."""
    features, cycles = list[Array](), list[Array]()
    for j in binding.feature_indices:
        kind = binding.kinds[j]
        parsed = kind.parse_features(binding.get_column(chunk, j), max_value)
        feature_count = len(parsed) - len(kind.column.cycles)
        features += parsed[:feature_count]
        cycles += parsed[feature_count:]
    # Single columns are stacked as rows and then transposed, which is faster than writing each with a stride.
    parts = [np.empty((len(chunk), 0), np.float32)]
    for ndim, group in groupby(features + cycles, np.ndim):
        arrays = list(group)
        parts += arrays if ndim == 2 else [np.array(arrays, np.float32).T]
    return np.concatenate(parts, axis=1, out=np.empty((len(chunk), len(binding.schema.features)), np.float32))


def _get_table_column(binding: SchemaBinding, chunk: Chunk, index: int) -> ChunkColumn:
    return ChunkColumn(chunk, index, binding.table.column_names[index])


def _reject_rows(column: ChunkColumn, is_invalid: Array, expected: str) -> None:
    column.reject_rows(is_invalid, lambda _: f"is not {expected}; correct it, or pass {mark_setting('max_bad_rows')} N")


def _parse_weights(column: ChunkColumn) -> Doubles:
    weights = parse_column(column.cells, column.cell_parser).numbers
    _reject_rows(column, ~(weights >= 0), "a weight: a non-negative 32-bit number")
    return np.where(weights >= 0, weights, 0)


def _parse_times(column: ChunkColumn, schema: Schema) -> Doubles:
    """Return each row's time as a number. Other text, such as 2024T2, is ordered by year and then period number."""
    schema_column = next(candidate for candidate in schema.columns if candidate.name == schema.time)
    values = parse_column(column.cells, column.cell_parser)
    times = (
        values.convert_to_unit(schema_column)[0]
        if schema_column.unit != UNITLESS
        else values.parse_periods().numbers.copy()
    )
    if TEXT in values.cell_types and np.isnan(times).any():
        parts = pc.extract_regex(cast_to_text(column.cells), r"^\s*(?P<year>\d{4})[-/ ]?[A-Za-z]?(?P<part>\d\d?)\s*$")
        year, part = (arrow.to_numpy(field.cast("float64"), np.float64, np.nan) for field in parts.flatten())
        times = np.where(np.isnan(year), times, 100 * year + part)
    _reject_rows(column, np.isnan(times), "a date, a time or a number")
    return np.nan_to_num(times)


def _hash_groups(cells: arrow.ArrowArray) -> UInt64s:
    """Return a 64-bit hash of each row's group name."""
    texts, indices = factorise_cells(cells)
    names = (normalise_category(text).removesuffix(".0").encode() for text in texts.to_pylist())
    return np.frombuffer(b"".join(hashlib.blake2b(name, digest_size=8).digest() for name in names), np.uint64)[indices]


@dataclass(frozen=True)
class DocumentFrequencyPass:
    """Counts the documents of one file that contain each n-gram, for the idf. Picklable, to run on a cluster."""

    schema: Schema
    settings: TableSettings

    def sum_frequencies(self, results: Iterable[tuple[Ints, Indices]]) -> IndexMatrix:
        """Return the sum of the per-file results, with shape (text column count, BUCKET_COUNT)."""
        total = np.zeros((len(self.schema.text_columns), BUCKET_COUNT), np.uint32)
        for indices, frequencies in results:
            total.ravel()[indices] += frequencies
        return total

    def __call__(self, stream: Any, name: str) -> tuple[Ints, Indices]:
        """Return the flat indices and values of the non-zero frequencies. A cluster stores these for every file."""
        total = self._count_frequencies(stream, name).ravel()
        return np.flatnonzero(total), total[total > 0]

    def _count_frequencies(self, stream: Any, name: str) -> IndexMatrix:
        columns = [
            column if column.kind == FREE_TEXT else replace(column, role=DROPPED) for column in self.schema.columns
        ]
        schema = replace(self.schema, columns=columns, group=None, time=None)
        shape = len(schema.text_columns), BUCKET_COUNT
        table = open_table(stream, name, replace(self.settings, id=None), self.schema)
        total = np.zeros(shape, np.uint32)
        if table.is_blank:
            return total
        reserve_job_memory("n-gram counts", total.nbytes)
        binding = SchemaBinding(table, schema, create_column_kinds(schema))

        def count_chunk(chunk: Chunk) -> tuple[int, IndexMatrix]:
            frequencies = np.zeros(shape, np.uint32)
            documents = binding.read_documents(chunk.filter_rows(chunk.get_nonzero_weight_mask(binding.weight_index)))
            for column_frequencies, column, texts in zip(frequencies, schema.text_columns, documents):
                add_document_frequencies(column_frequencies, texts, column.ngrams)
            return len(chunk), frequencies

        with track_progress("counting words", unit="row") as advance:
            for row_count, frequencies in map_in_order(count_chunk, binding.iter_chunks()):
                total += frequencies
                advance(row_count)
        return total
