"""Conversion between NumPy or SciPy matrices and `Rows`. Column j is feature j + `index_base`, which is 1 or 0."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from sofia_py.io.formats.diagnostics import describe_overflow
from sofia_py.io.formats.npy import make_matrix_rows
from sofia_py.io.formats.number_text import FLOAT32_MAX
from sofia_py.io.read_options import MAX_FEATURE_VALUE
from sofia_py.rows.block import Rows
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_sparse
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import Array, Doubles

_MAX_FEATURES = 2**32


def is_frame(X: Any) -> bool:
    """Return whether `X` is a data frame from pandas, Polars, Arrow or a compatible library."""
    return hasattr(X, "columns") and (hasattr(X, "iloc") or hasattr(X, "__arrow_c_stream__"))


def is_records(X: Any) -> bool:
    """Return whether `X` is one row as a dict from column names to values, or a list of such rows."""
    return isinstance(X[0] if isinstance(X, list | tuple) and X else X, Mapping)


def get_column_names(X: Any) -> list[str] | None:
    """Return a data frame's column names, or None for a matrix or a frame whose columns are only numbered."""
    if not is_frame(X):
        return None
    names = X.column_names if hasattr(type(X), "column_names") else X.columns
    return list(map(str, names)) if any(isinstance(name, str) for name in names) else None


def is_numeric_frame(frame: Any) -> bool:
    """Return whether `frame` is a pandas frame with only numeric columns. This avoids importing Arrow."""
    return hasattr(frame, "iloc") and all(dtype.kind in "biuf" for dtype in frame.dtypes)


def needs_schema(X: Any) -> bool:
    """Return whether `X` is a data frame with column names, text, categories, dates or missing values."""
    if not is_frame(X) or not hasattr(X, "iloc"):
        return is_frame(X)
    if hasattr(X, "sparse") or not X.shape[1]:
        return False
    return bool(get_column_names(X) or not is_numeric_frame(X) or X.isna().any(axis=None))


def matrix_to_rows(X: Any, y: Any = None, index_base: int = 1, max_value: float = MAX_FEATURE_VALUE) -> Rows:
    """Validate `X` (n, d) and `y` (n,), and return them as `Rows`. A contiguous float32 array is not copied."""
    matrix = X if scipy.sparse.issparse(X) else _to_numeric_array(X, "X")
    if matrix.ndim != 2:
        raise SofiaError(f"X must be a matrix of shape (n_rows, n_columns), got shape {matrix.shape}")
    if matrix.shape[1] + index_base > _MAX_FEATURES:
        raise SofiaError(f"X must have at most {_MAX_FEATURES - index_base} columns, got {matrix.shape[1]}")
    features: Matrix
    if scipy.sparse.issparse(matrix):
        features = _convert_scipy_matrix(matrix, index_base, max_value)
    else:
        features = _to_float32(matrix, max_value, lambda flat_index: divmod(flat_index, matrix.shape[1]))
        if index_base != 1 or not matrix.shape[1]:
            features = as_sparse(features, index_base)
    return make_matrix_rows(features, None if y is None else _validate_labels(y, len(features)))


def attach_labels(rows: Rows, y: Any) -> Rows:
    """Return `rows` with the labels `y` of shape (n,), or unchanged if `y` is None."""
    if y is None:
        return rows
    labelled_rows = make_matrix_rows(rows.features, _validate_labels(y, len(rows)))
    return replace(labelled_rows, schema=rows.schema, documents=rows.documents)


def validate_sample_weight(sample_weight: Any, row_count: int) -> Doubles | None:
    """Return float64 weights of shape (row_count,), or None if there are none. A scalar applies to every row."""
    if sample_weight is None:
        return None
    weights = _to_numeric_array(sample_weight, "sample_weight").astype(np.float64)
    if weights.shape not in ((), (row_count,)):
        raise SofiaError(f"sample_weight must be a scalar or have shape ({row_count},), got shape {weights.shape}")
    weights = np.full(row_count, weights)
    for row in np.flatnonzero(~((weights >= 0) & (weights <= FLOAT32_MAX)))[:1]:
        raise SofiaError(f"sample_weight[{row}] must be non-negative and finite as float32, got {weights[row]:g}")
    return weights


def to_scipy_csr(matrix: SparseMatrix, index_base: int, width: int) -> scipy.sparse.csr_array:
    """Return a CSR array of shape (n, width), with int32 indices if they fit, as much of scikit-learn requires."""
    dtype = np.int32 if max(width + index_base, len(matrix.values)) < 2**31 else np.int64
    indices: Array = matrix.indices.astype(dtype)
    indices -= index_base
    return scipy.sparse.csr_array((matrix.values, indices, matrix.indptr.astype(dtype)), (len(matrix), width))


def _to_numeric_array(values: Any, name: str) -> Array:
    if np.ma.is_masked(values):
        raise SofiaError(f"{name} must have no masked values; replace them with {name}.filled(value)")
    try:
        array = np.asarray(values)
        array = array.astype(np.float64) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise SofiaError(f"{name} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise SofiaError(f"{name} must be an array of numbers, got dtype {array.dtype.name}")
    return array


def _convert_scipy_matrix(matrix: Any, index_base: int, max_value: float) -> SparseMatrix:
    matrix = scipy.sparse.csr_array(matrix)
    try:
        matrix.check_format()  # Kernels do not check bounds.
    except ValueError as error:
        raise SofiaError(f"X is not a valid sparse matrix: {error}") from None
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    values = _to_float32(
        _to_numeric_array(matrix.data, "X"),
        max_value,
        lambda flat_index: (np.searchsorted(matrix.indptr, flat_index, "right") - 1, matrix.indices[flat_index]),
    )
    indices = matrix.indices.astype(np.uint32)
    indices += np.uint32(index_base)
    return SparseMatrix(matrix.indptr.astype(np.int64), indices, values, matrix.shape[1] + index_base)


def _to_float32(array: Array, max_value: float, get_position: Any) -> Array:
    """Return `array` as float32. If a value exceeds `max_value`, report its (row, column) from `get_position`."""
    with np.errstate(over="ignore", under="ignore"):
        values = np.require(array, np.float32, ["C", "A", "E"])
    limit = min(max_value, float(np.finfo(np.float32).max))
    if not (values.max(initial=0) <= limit and values.min(initial=0) >= -limit):
        flat_index = int((np.abs(values) <= limit).argmin())
        row, column = get_position(flat_index)
        value = float(array.flat[flat_index])
        raise SofiaError(f"X[{row}, {column}]: value {value:g} {describe_overflow(value, limit)}")
    return values


def _validate_labels(y: Any, row_count: int) -> Doubles:
    labels = _to_numeric_array(y, "y").astype(np.float64)
    if labels.shape not in ((row_count,), (row_count, 1)):
        raise SofiaError(f"y must have shape ({row_count},), one label per row of X, got shape {labels.shape}")
    labels = labels.reshape(row_count)
    for row in np.flatnonzero(np.abs(labels) > FLOAT32_MAX)[:1]:
        raise SofiaError(f"y[{row}] must be finite as float32, got {labels[row]:g}")
    return labels
