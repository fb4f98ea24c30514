"""Concatenation of Arrow string columns into lines of text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sofia_py.io.formats import arrow
from sofia_py.io.formats.arrow import ArrowArray
from sofia_py.io.formats.number_text import NEWLINE
from sofia_py.runtime.jit.array_types import Array, Bytes, Indices, Int32Matrix, IntMatrix, i64, u64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import load_word, store_word

NO_TEXT, FALLBACK_TEXT = -1, -2
_WORD_BYTES = 8


@dataclass(frozen=True)
class LineSegment:
    """One column's part of each line: the prefix and one of `texts`, or the fallback, or nothing."""

    texts: ArrowArray
    text_indices: Array  # For each line: an index into `texts`, FALLBACK_TEXT or NO_TEXT.
    prefix: str = ""
    fallback: str = ""


def join_lines(segments: Sequence[LineSegment], mask: Array) -> Bytes:
    """Return the concatenated segments and a newline for each line where `mask` is True."""
    offset_arrays, buffers, layout_rows = list[Array](), list[Array](), []
    first_index = pool_size = 0
    for segment in segments:
        offsets, texts = arrow.get_string_buffers(segment.texts)
        constants = np.frombuffer((segment.prefix + segment.fallback).encode(), np.uint8)
        fallback_start = pool_size + len(segment.prefix.encode())
        texts_start = pool_size + len(constants)
        layout_rows.append([first_index, texts_start - int(offsets[0]), pool_size, fallback_start, texts_start])
        offset_arrays.append(offsets)
        buffers += [constants, texts[offsets[0] : offsets[-1]]]
        first_index, pool_size = first_index + len(offsets), texts_start + len(buffers[-1])
    pool = np.concatenate([*buffers, np.zeros(_WORD_BYTES, np.uint8)])
    offsets, layout = np.concatenate(offset_arrays), np.array(layout_rows)
    text_indices = np.array([segment.text_indices for segment in segments], np.int32)
    out = np.empty(_measure_segments(offsets, layout, text_indices) + len(mask) + _WORD_BYTES, np.uint8)
    return out[: _join_segments(offsets, pool, layout, text_indices, mask.view(np.uint8), out)]


@kernel()
def _measure_segments(offsets: Indices, layout: IntMatrix, text_indices: Int32Matrix) -> int:
    """Return an upper bound on the total bytes of the segments."""
    byte_count = 0
    for j in range(len(text_indices)):
        byte_count += (layout[j, 4] - layout[j, 2]) * text_indices.shape[1]
        for i in range(text_indices.shape[1]):
            if text_indices[j, i] >= 0:
                index = u64(layout[j, 0] + text_indices[j, i])
                byte_count += i64(offsets[index + u64(1)]) - i64(offsets[index])
    return byte_count


@kernel()
def _join_segments(
    offsets: Indices, pool: Bytes, layout: IntMatrix, indices: Int32Matrix, mask: Bytes, out: Bytes
) -> int:
    """Row j of `layout` has segment j's first index in `offsets`, its shift in `pool`, and its constants' offsets."""
    cursor = 0
    for i in range(len(mask)):
        if not mask[i]:
            continue
        for j in range(len(indices)):
            if indices[j, i] >= 0:
                index, shift = u64(layout[j, 0] + indices[j, i]), layout[j, 1]
                cursor = _copy_words(out, cursor, pool, layout[j, 2], layout[j, 3])
                cursor = _copy_words(
                    out, cursor, pool, shift + i64(offsets[index]), shift + i64(offsets[index + u64(1)])
                )
            elif indices[j, i] == FALLBACK_TEXT:
                cursor = _copy_words(out, cursor, pool, layout[j, 3], layout[j, 4])
        out[u64(cursor)] = NEWLINE
        cursor += 1
    return cursor


@inline
def _copy_words(out: Bytes, cursor: int, pool: Bytes, start: int, end: int) -> int:
    """Copy 64-bit words, which may overwrite up to one word past the end. Return the offset after the copy."""
    store_word(out, cursor, load_word(pool, start))
    copied = _WORD_BYTES
    while copied < end - start:
        store_word(out, cursor + copied, load_word(pool, start + copied))
        copied += _WORD_BYTES
    return cursor + end - start
