"""Reading and writing libsvm files as matrices and labels, at once or block by block."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise, repeat, starmap
from numbers import Integral
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from sofia_py.api.arguments import (
    ignore_float_errors,
    validate_argument,
    validate_index_base,
    validate_optional_argument,
)
from sofia_py.api.matrices import matrix_to_rows, to_scipy_csr
from sofia_py.io.file_source import LocalFileSource
from sofia_py.io.formats.libsvm_writer import format_rows
from sofia_py.io.formats.number_text import FLOAT32_MAX, FULL_PRECISION
from sofia_py.io.formats.precision import MIN_COARSE_MAGNITUDE
from sofia_py.io.paths import open_output
from sofia_py.io.read_options import ReadOptions
from sofia_py.rows.block import Rows
from sofia_py.rows.matrix import SparseMatrix, as_sparse, get_values, stack_rows
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import quote_token
from sofia_py.runtime.jit.array_types import Array, Bytes, Doubles
from sofia_py.runtime.threads import map_in_order, use_threads

FilePath = str | os.PathLike[str]

_VALUES_PER_BATCH = 1 << 16  # The approximate number of values that one thread formats at a time.


def read_libsvm(
    path: FilePath, *, n_features: int | None = None, zero_based: bool = False, skip_lines: int = 0
) -> tuple[csr_array, Array]:
    """Return a file's contents as `X, y`: a float32 CSR array of shape (n, n_features), and float64 labels (n,).

    Column j is feature j + 1, or feature j if `zero_based`. By default, `n_features` just fits the highest index.
    A missing label is NaN. `qid`, comments and the first `skip_lines` lines are ignored.
    """
    index_base = validate_index_base(zero_based)
    n_features = validate_optional_argument("n_features", n_features)
    with use_threads():
        blocks = list(_open_source(path, skip_lines).map_batches(partial(_split_block, index_base, n_features)))
    empty_block = as_sparse(np.empty((0, 0), np.float32)), np.empty(0)
    matrices, labels = zip(*(blocks or [empty_block]))
    matrix = as_sparse(stack_rows(matrices))
    width = n_features or max(matrix.width - index_base, 0)
    return to_scipy_csr(matrix, index_base, width), np.concatenate(labels)


def read_libsvm_blocks(
    path: FilePath, *, n_features: int | None = None, zero_based: bool = False, skip_lines: int = 0
) -> Iterator[tuple[csr_array, Array]]:
    """Yield `X, y`, as `read_libsvm` returns them, for each block of about one megabyte of text.

    Without `n_features`, each block is just wide enough for the highest index read so far.
    """
    index_base = validate_index_base(zero_based)
    n_features = validate_optional_argument("n_features", n_features)
    source = _open_source(path, skip_lines)

    # No thread pool here: its BLAS thread limit would also apply to the caller's code between blocks.
    def iter_blocks(width: int) -> Iterator[tuple[csr_array, Array]]:
        for matrix, labels in source.map_batches(partial(_split_block, index_base, n_features)):
            width = max(width, matrix.width - index_base)
            yield to_scipy_csr(matrix, index_base, width), labels

    return iter_blocks(n_features or 0)


def write_libsvm(
    path: FilePath, X: Any, y: Any = None, *, zero_based: bool = False, precision: int = FULL_PRECISION
) -> None:
    """Write `X`, an array, sparse matrix or data frame of shape (n, d), and numeric labels `y` of shape (n,).

    Column j is feature j + 1, or feature j if `zero_based`. Zeros are omitted, and a NaN or absent label is `?`.
    Values have `precision` significant digits; the default preserves every float32, and every digit of a wider type if
    float32 would round a value above 2²⁰. The file is replaced atomically.
    """
    with use_threads():
        write_libsvm_blocks(path, [(X, y)], zero_based=zero_based, precision=precision)


def write_libsvm_blocks(
    path: FilePath, blocks: Iterable[tuple[Any, Any]], *, zero_based: bool = False, precision: int = FULL_PRECISION
) -> None:
    """Write each pair `X, y` of `blocks` as `write_libsvm` does, consuming one pair at a time."""
    index_base = validate_index_base(zero_based)
    precision = validate_argument("precision", precision)
    with open_output(os.fsdecode(path)) as output_file:
        for X, y in blocks:
            rows = ignore_float_errors(matrix_to_rows)(X, y, index_base, FLOAT32_MAX)
            if precision == FULL_PRECISION and _needs_exact_digits(X, rows):
                output_file.writelines(_format_exact_lines(X, y, index_base))
                continue
            block_bytes = rows.features.nbytes + 8 * len(rows) + 1
            batch_rows = max(1, 8 * _VALUES_PER_BATCH * len(rows) // block_bytes)
            for text in map_in_order(partial(_format_batch, precision), rows.iter_batches(batch_rows)):
                output_file.write(text)


def _open_source(path: FilePath, skip_lines: int) -> LocalFileSource:
    skip_lines = validate_argument("skip_lines", skip_lines)
    read_options = ReadOptions(skip_lines, max_value=FLOAT32_MAX, restore_libsvm_indices=True)
    return LocalFileSource([os.fsdecode(path)], read_options)


@ignore_float_errors
def _split_block(index_base: int, n_features: int | None, rows: Rows) -> tuple[SparseMatrix, Doubles]:
    """Return a block's features and labels. Raise SofiaError if a matrix and a vector cannot represent them."""
    matrix = rows.to_sparse()
    if index_base and not matrix.indices.all():
        row = matrix.get_row_indices()[matrix.indices.argmin()]
        raise rows.make_line_error(row, "feature 0 is out of range with zero_based=False; pass zero_based=True")
    if n_features is not None and matrix.indices.max(initial=0).item() >= n_features + index_base:
        entry = (matrix.indices >= n_features + index_base).argmax()
        message = f"feature {matrix.indices[entry]} is out of range for n_features={n_features}"
        raise rows.make_line_error(matrix.get_row_indices()[entry], message)
    unlabeled = np.flatnonzero(np.isnan(rows.labels))
    first_label_bytes = rows.annotations.data[rows.annotations.offsets[unlabeled]]
    for row in unlabeled[first_label_bytes != ord("?")][:1]:
        raise rows.make_line_error(row, f"expected one numeric label, got {quote_token(rows.get_label_text(row))}")
    return matrix, rows.labels


@ignore_float_errors
def _format_batch(precision: int, rows: Rows) -> Bytes:
    matrix, annotations, labels = rows.to_sparse(), rows.annotations, rows.labels
    if ((labels % 1 > 0) | (np.abs(labels) >= 10**FULL_PRECISION)).any():
        annotations = TextArray.from_list([_format_number(label) for label in labels.tolist()])
    return format_rows(annotations, matrix.filter_entries(matrix.values != 0), 0, precision)


def _needs_exact_digits(X: Any, rows: Rows) -> bool:
    """Return whether `rows`, the float32 copy of `X`, would be written with a large value or label rounded."""
    if (np.abs(rows.labels) >= 2**53).any():
        return True
    values = get_values(rows.features)
    if max(values.max(initial=0), -values.min(initial=0)) < MIN_COARSE_MAGNITUDE:
        return False
    original = csr_array(X).data if issparse(X) else np.asarray(X)
    if original.dtype == np.float32:
        return False
    large = original[np.abs(original) >= MIN_COARSE_MAGNITUDE]
    return bool(((large.astype(np.float32) != large) | (np.abs(large) >= 10**FULL_PRECISION)).any())


def _format_exact_lines(X: Any, y: Any, index_base: int) -> Iterator[bytes]:
    """Yield a line for each row, with every digit of each number."""
    rows: Iterable[Iterable[tuple[int, Any]]]
    if issparse(X):
        matrix = csr_array(X, copy=True)
        matrix.sum_duplicates()
        row_slices = starmap(slice, pairwise(matrix.indptr))
        rows = (zip(matrix.indices[row].tolist(), matrix.data[row].tolist()) for row in row_slices)
    else:  # A frame's integer columns would be rounded beside float columns, unless the values are objects.
        rows = (enumerate(row.tolist()) for row in np.asarray(X.astype(object) if hasattr(X, "iloc") else X))
    for label, entries in zip(repeat(np.nan) if y is None else np.ravel(y).tolist(), rows):
        features = (b" %d:%s" % (j + index_base, _format_number(value)) for j, value in entries if value)
        yield b"".join([_format_number(label), *features, b"\n"])


def _format_number(number: Any) -> bytes:
    """Return the shortest text that preserves an integer or a float64, or `?` for NaN."""
    text = str(int(number)) if isinstance(number, Integral) else repr(float(number))
    return text.removesuffix(".0").replace("nan", "?").encode()
