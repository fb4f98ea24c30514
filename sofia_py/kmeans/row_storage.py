"""Access from kernels to dense rows, which are stored as float32 or as float16."""

import numpy as np

from sofia_py.rows.matrix import is_float16, widen_float16
from sofia_py.runtime.jit.array_types import Array, FloatMatrix, Floats, Ints, ShortMatrix
from sofia_py.runtime.jit.decorators import inline
from sofia_py.runtime.jit.intrinsics import prefetch

RowStorage = tuple[FloatMatrix, ShortMatrix]  # The rows as float32 or as float16 bits. The other matrix is empty.

PREFETCH_DISTANCE = 4  # In rows. It covers about the memory latency.
_CACHE_LINE_BYTES = 64


def get_row_storage(rows: FloatMatrix) -> RowStorage:
    """Return float32 or float16 `rows` as the two arguments that kernels take."""
    no_floats, no_halves = np.empty((0, rows.shape[1]), np.float32), np.empty((0, rows.shape[1]), np.int16)
    return (no_floats, rows.view(np.int16)) if is_float16(rows) else (rows, no_halves)


@inline
def load_stored_row(rows: RowStorage, index: int, out: Floats) -> Floats:
    """Copy row `index` into `out` as float32, and return `out`."""
    if len(rows[0]):
        source = rows[0][index]
        for column in range(len(source)):
            out[column] = source[column]
    else:
        widen_float16(rows[1][index], out)
    return out


@inline
def prefetch_stored_row(rows: RowStorage, row_indices: Ints, position: int) -> None:
    """Prefetch row `row_indices[position]`. A cluster's rows are scattered, so hardware prefetching misses them."""
    if position < len(row_indices):
        if len(rows[0]):
            prefetch_vector(rows[0][row_indices[position]])
        else:
            prefetch_vector(rows[1][row_indices[position]])


@inline
def prefetch_vector(row: Array) -> None:
    """Prefetch every cache line of `row`."""
    for column in range(0, len(row), _CACHE_LINE_BYTES // row.itemsize):
        prefetch(row, column)
    prefetch(row, len(row) - 1)
