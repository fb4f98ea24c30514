"""The text model format of the C++ tools: one vector per line, with every value from column 0 on."""

from collections.abc import Iterable, Iterator

import numpy as np

from sofia_py.io.formats.detection import diagnose_container
from sofia_py.io.formats.number_text import (
    FLOAT32_MAX,
    FULL_PRECISION,
    MAX_NUMBER_BYTES,
    NEWLINE,
    SPACE,
    WRITE_PADDING_BYTES,
    ZERO,
    get_byte,
    is_blank,
    pad_text,
    scan_number,
    skip_blanks,
    write_byte,
    write_number,
)
from sofia_py.rows.matrix import SparseMatrix, as_sparse, stack_rows
from sofia_py.runtime.errors import LineError, SofiaError, quote_token
from sofia_py.runtime.jit.array_types import Bytes, FloatMatrix, Floats, Indices, f64
from sofia_py.runtime.jit.decorators import kernel

MAX_TEXT_MODEL_VALUES = 1 << 28
MAX_TEXT_MODEL_COLUMNS = 10**8  # A much wider line would be too long to read back.


def check_text_model_size(vector_count: int, dimensionality: int, hint: str) -> None:
    """Raise `SofiaError`, with `hint`, if `vector_count` vectors of `dimensionality` values are too large as text."""
    if vector_count * dimensionality > MAX_TEXT_MODEL_VALUES:
        shape = f"{vector_count} × {dimensionality}"
        raise SofiaError(f"a text model of {shape} values exceeds the limit of {MAX_TEXT_MODEL_VALUES}; {hint}")
    if dimensionality > MAX_TEXT_MODEL_COLUMNS:
        raise SofiaError(
            f"a text model of {dimensionality} columns exceeds the limit of {MAX_TEXT_MODEL_COLUMNS}; {hint}"
        )


def format_vectors(vectors: FloatMatrix, ids: Indices, dimensionality: int) -> Iterator[Bytes]:
    """Yield a line for each row of `vectors`, shape (k, len(ids)), whose column j is feature `ids[j]`."""
    for vector in vectors:
        out = np.empty(2 * dimensionality + MAX_NUMBER_BYTES * len(ids) + WRITE_PADDING_BYTES, np.uint8)
        yield out[: _format_vector(vector, ids, dimensionality, out)]


@kernel()
def _format_vector(vector: Floats, ids: Indices, dimensionality: int, out: Bytes) -> int:
    offset = column = 0
    for feature in range(dimensionality):
        if column < len(ids) and ids[column] == feature:
            offset, column = write_number(out, offset, f64(vector[column]), FULL_PRECISION), column + 1
        else:
            offset = write_byte(out, offset, ZERO)
        offset = write_byte(out, offset, SPACE if feature + 1 < dimensionality else NEWLINE)
    return offset


def parse_vectors(lines: Iterable[bytes], name: str) -> SparseMatrix:
    """Return the lines as a sparse matrix with one row per line."""
    return as_sparse(stack_rows(list(iter_vectors(lines, name))))


def iter_vectors(lines: Iterable[bytes], name: str) -> Iterator[SparseMatrix]:
    """Yield each line as a sparse matrix of one row."""
    first_width = 0
    for line_number, line in enumerate(lines, 1):
        line = line.removeprefix(b"\xef\xbb\xbf").partition(b"#")[0].strip()
        if not line:
            continue
        vector = np.empty(len(line) // 2 + 1, np.float32)
        width = _parse_vector(pad_text(line), vector)
        if width < 0:
            token = quote_token((line[~width : ~width + 64].split() or [b"\r"])[0])
            reason = f"{token} is not a finite number: the file is corrupt or not a model"
            raise LineError(name, line_number, diagnose_container(line) or reason)
        first_width = first_width or width
        if width != first_width:
            reason = f"expected {first_width} values, got {width}: the model is corrupt or truncated"
            raise LineError(name, line_number, reason)
        ids = np.flatnonzero(vector[:width])
        yield SparseMatrix(np.array([0, len(ids)]), ids.astype(np.uint32), vector[ids], width)
    if not first_width:
        raise SofiaError(f"{name}: the model file is empty")


@kernel()
def _parse_vector(text: Bytes, vector: Floats) -> int:
    """Return the number of values, or `~offset` of an invalid one."""
    offset = count = 0
    while get_byte(text, offset) != NEWLINE:
        value, end, _ = scan_number(text, offset)
        next_byte = get_byte(text, end)
        if end == offset or abs(value) > FLOAT32_MAX or not (is_blank(next_byte) or next_byte == NEWLINE):
            return ~offset
        vector[count] = value
        offset, count = skip_blanks(text, end), count + 1
    return count
