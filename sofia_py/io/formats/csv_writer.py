"""Formatting of a float32 matrix as the trailing cells of CSV or TSV lines."""

import numpy as np

from sofia_py.io.formats.number_text import (
    FULL_PRECISION,
    MAX_NUMBER_BYTES,
    MINUS,
    NEWLINE,
    WRITE_PADDING_BYTES,
    ZERO,
    round_decimal,
    round_to_shortest,
    write_byte,
    write_decimal,
)
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.jit.array_types import Bytes, FloatMatrix, Ints, f64, u64
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.jit.intrinsics import copy_bytes, store_word

_INFINITY_TEXT, _EMPTY_QUOTES = int.from_bytes(b"inf", "little"), int.from_bytes(b'""', "little")


def format_matrix_lines(prefixes: TextArray, matrix: FloatMatrix, delimiter: str, precision: int | None) -> Bytes:
    """Return a line for each row of `matrix`: its prefix, then its values separated by `delimiter`. NaN is empty.

    A value has `precision` significant digits or, if that is None, enough to be read back exactly.
    """
    max_bytes = len(prefixes.data) + len(matrix) + (MAX_NUMBER_BYTES + 1) * matrix.size
    out, rounded = np.empty(max_bytes + WRITE_PADDING_BYTES, np.uint8), np.empty(matrix.shape[1], np.int64)
    lines = prefixes.offsets, prefixes.data, np.ascontiguousarray(matrix)
    return out[: _format_lines(*lines, ord(delimiter), precision or 0, rounded, out)]


@kernel()
def _format_lines(
    offsets: Ints, prefixes: Bytes, matrix: FloatMatrix, delimiter: int, precision: int, rounded: Ints, out: Bytes
) -> int:
    """Return the number of bytes written. A `precision` of 0 selects round-trip digits."""
    cursor = 0
    for i in range(len(matrix)):
        row, line_start = matrix[i], cursor
        # Round in a separate loop, because a CPU overlaps two short dependency chains better than one long chain.
        if precision:
            for j in range(len(row)):
                rounded[j] = round_decimal(f64(row[j]), precision)
        else:
            for j in range(len(row)):
                rounded[j] = round_to_shortest(row[j])
        cursor = copy_bytes(out, cursor, prefixes, offsets[i], offsets[i + 1] - offsets[i])
        for j in range(len(row)):
            if j:
                cursor = write_byte(out, cursor, delimiter)
            if row[j] == 0:
                cursor = write_byte(out, cursor, ZERO)
            elif abs(row[j]) < np.inf:
                cursor = write_decimal(out, cursor, rounded[j], precision or FULL_PRECISION)
            elif row[j] == row[j]:
                cursor = write_byte(out, cursor, MINUS) - (row[j] > 0)
                store_word(out, cursor, u64(_INFINITY_TEXT))
                cursor += 3
        if cursor == line_start:  # Readers skip a blank line.
            store_word(out, cursor, u64(_EMPTY_QUOTES))
            cursor += 2
        cursor = write_byte(out, cursor, NEWLINE)
    return cursor
