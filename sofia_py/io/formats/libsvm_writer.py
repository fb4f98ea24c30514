"""Formatting of rows as libsvm text, and appending of features to existing lines."""

from functools import lru_cache

import numpy as np

from sofia_py.io.formats.number_text import (
    COLON,
    DEFAULT_PRECISION,
    HASH,
    MAX_NUMBER_BYTES,
    NEWLINE,
    RETURN,
    SPACE,
    WRITE_PADDING_BYTES,
    is_blank,
    round_decimal,
    write_byte,
    write_decimal,
    write_integer,
)
from sofia_py.rows.matrix import SparseMatrix
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.jit.array_types import Array, Bytes, Floats, Indices, Ints, UInt64s, f64, i64, u64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import copy_bytes, count_leading_zeros, load_word, store_word

MAX_FEATURE_BYTES = len(" 4294967295:") + MAX_NUMBER_BYTES
WRITER_BYTES_PER_FEATURE = 40  # Memory in bytes to write one feature: its entry, its rounded value and its text.


def format_rows(
    annotations: TextArray, features: SparseMatrix, first_index: int = 1, precision: int = DEFAULT_PRECISION
) -> Bytes:
    """Return a line for each row: its label, its features and its comment. Column 0 gets the index `first_index`."""
    rounded = np.empty(len(features.values), np.int64)
    _round_values(features.values, precision, rounded)
    # The prefix of an index below a million fits in one 64-bit word.
    prefix_count = min(1 << features.width.bit_length(), 1 << 17, max(10**6 - first_index, 0))
    prefixes = _get_index_prefixes(first_index, prefix_count)
    out = np.empty(
        len(annotations.data) + len(annotations) + MAX_FEATURE_BYTES * len(rounded) + WRITE_PADDING_BYTES, np.uint8
    )
    rows = annotations.offsets, annotations.data, features.indptr, features.indices, rounded
    return out[: _format_rows(*rows, prefixes, first_index, precision, out)]


@lru_cache(maxsize=8)
def _get_index_prefixes(first_index: int, count: int) -> UInt64s:
    """Return the prefix ` 123:` of each of `count` columns, as a 64-bit word that one store writes."""
    prefixes = np.empty(count, np.uint64)
    _write_index_prefixes(first_index, prefixes, np.zeros(WRITE_PADDING_BYTES, np.uint8))
    return prefixes


@kernel()
def _write_index_prefixes(first_index: int, prefixes: UInt64s, scratch: Bytes) -> None:
    for column in range(len(prefixes)):
        write_index(scratch, 0, first_index + column)
        prefixes[column] = load_word(scratch, 0)


@inline
def write_index(out: Bytes, cursor: int, index: int) -> int:
    """Write ` INDEX:`, and return the offset after it."""
    return write_byte(out, write_integer(out, write_byte(out, cursor, SPACE), index), COLON)


@kernel()
def _round_values(values: Floats, precision: int, rounded: Ints) -> None:
    """Round in a separate loop, because a CPU overlaps two short dependency chains better than one long chain."""
    for entry in range(len(values)):
        rounded[entry] = round_decimal(f64(values[entry]), precision)


@kernel()
def _format_rows(
    annotation_offsets: Ints,
    annotations: Bytes,
    indptr: Ints,
    indices: Indices,
    rounded: Ints,
    prefixes: UInt64s,
    first_index: int,
    precision: int,
    out: Bytes,
) -> int:
    cursor = 0
    for i in range(len(indptr) - 1):
        source, end = annotation_offsets[i], annotation_offsets[i + 1]
        while source < end and not (annotations[source] == SPACE and annotations[source + 1] == HASH):
            cursor, source = write_byte(out, cursor, annotations[source]), source + 1
        for entry in range(u64(indptr[i]), u64(indptr[i + 1])):
            column = indices[entry]
            if column < len(prefixes):
                prefix = prefixes[column]
                store_word(out, cursor, prefix)
                cursor += 8 - (count_leading_zeros(prefix) >> 3)
            else:
                cursor = write_index(out, cursor, first_index + i64(column))
            cursor = write_decimal(out, cursor, rounded[entry], precision)
        cursor = write_byte(out, copy_bytes(out, cursor, annotations, source, end - source), NEWLINE)
    return cursor


def split_lines(text: Bytes) -> TextArray:
    """Return the lines of `text`, each with its newline."""
    return TextArray(np.append(0, np.flatnonzero(text == NEWLINE) + 1), text)


def append_to_lines(originals: TextArray, additions: Bytes, mask: Array, has_comments: bool) -> Bytes:
    """Return the lines, each with the next line of `additions` inserted before any comment where `mask` is True."""
    out = np.empty(len(originals.data) + len(additions), np.uint8)
    lines = originals.offsets, originals.data, mask.view(np.uint8), has_comments
    return out[: _insert_additions(*lines, split_lines(additions).offsets, additions, out)]


@kernel()
def _insert_additions(
    line_offsets: Ints,
    text: Bytes,
    mask: Bytes,
    has_comments: bool,
    addition_offsets: Ints,
    additions: Bytes,
    out: Bytes,
) -> int:
    cursor = addition_index = 0
    for i in range(len(mask)):
        start, split = line_offsets[i], line_offsets[i + 1]
        if mask[i]:
            while split > start and (text[split - 1] == NEWLINE or text[split - 1] == RETURN):
                split -= 1
            for position in range(start, split if has_comments else start):
                if text[position] == HASH:
                    split = position - (position > start and is_blank(text[position - 1]))
                    break
        cursor = copy_bytes(out, cursor, text, start, split - start)
        if mask[i]:
            addition_start, addition_index = addition_offsets[addition_index], addition_index + 1
            cursor = copy_bytes(
                out, cursor, additions, addition_start, addition_offsets[addition_index] - 1 - addition_start
            )
        cursor = copy_bytes(out, cursor, text, split, line_offsets[i + 1] - split)
    return cursor
