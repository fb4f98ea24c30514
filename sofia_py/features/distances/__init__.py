"""Squared distances from rows to centres, by the fastest method for their shape and sparsity."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sofia_py.features.distances.dense import DirectSearch, ProductSearch
from sofia_py.features.distances.search import CentreSearch, DenseCentresSearch
from sofia_py.rows.matrix import Matrix, SparseMatrix
from sofia_py.runtime.jit.array_types import FloatMatrix, Floats, IntMatrix, Ints
from sofia_py.runtime.jit.cpu import CPU_FEATURES
from sofia_py.runtime.threads import map_in_order

MAX_DIRECT_COLUMNS = 12
_MIN_SCREENING_CENTRES = 48
_MAX_ROW_PANEL_CENTRES, _MAX_ROW_PANEL_COLUMNS, _MAX_ROW_PANEL_VALUES = 256, 64, 4096
_MIN_TASK_ROWS, _TASK_OPERATIONS, _TASK_VALUES = 1024, 1 << 24, 1 << 21


def create_search(centres: Matrix, sparse_rows: bool) -> CentreSearch:
    """Return a search over `centres`. Methods are imported lazily, or a first run would precompile all of them."""
    if isinstance(centres, SparseMatrix):
        from sofia_py.features.distances.sparse import SparseCentresSearch

        return SparseCentresSearch(centres)
    return create_dense_search(centres, sparse_rows)


def create_dense_search(centres: FloatMatrix, sparse_rows: bool, is_approximate: bool = False) -> DenseCentresSearch:
    """Return a search over dense `centres`, which can be updated in place."""
    if sparse_rows:
        from sofia_py.features.distances.sparse import SparseRowsSearch

        return SparseRowsSearch(centres)
    if centres.shape[1] <= MAX_DIRECT_COLUMNS:
        return DirectSearch(centres)
    from sofia_py.features.distances.quantised import ScreenedSearch

    return ScreenedSearch(centres, is_approximate) if should_use_screening(centres) else ProductSearch(centres)


def create_nearest_search(centres: Matrix, sparse_rows: bool) -> CentreSearch:
    """Return the fastest search for `find_nearest`. Its distances may differ from `create_search`'s in the last bit."""
    if sparse_rows or isinstance(centres, SparseMatrix) or not should_use_row_panels(*centres.shape):
        return create_search(centres, sparse_rows)
    from sofia_py.features.distances.row_panels import RowPanelSearch

    return RowPanelSearch(centres)


def should_use_row_panels(k: int, width: int) -> bool:
    """Return whether SIMD lanes should span rows, because `k` centres of `width` columns are too few to fill them."""
    return 0 < width <= _MAX_ROW_PANEL_COLUMNS and k <= min(_MAX_ROW_PANEL_CENTRES, _MAX_ROW_PANEL_VALUES // width)


def should_use_screening(centres: FloatMatrix) -> bool:
    """Return whether screening by quantized products is the fastest way to search `centres`."""
    is_large = len(centres) >= _MIN_SCREENING_CENTRES and centres.shape[1] > MAX_DIRECT_COLUMNS
    return is_large and bool(CPU_FEATURES.get("avx2"))


def find_nearest_centres(rows: Matrix, centres: Matrix) -> tuple[Ints, Floats]:
    """Return the index of each row's nearest centre and its squared distance, computed on the thread pool."""
    search = create_nearest_search(centres, isinstance(rows, SparseMatrix))
    return _search_in_parallel(search.find_nearest, rows, len(centres))


def find_approximate_neighbours(points: FloatMatrix, count: int) -> IntMatrix:
    """Return the indices of each point's approximate nearest neighbours among `points`: shape (points, count)."""
    search = create_dense_search(points, sparse_rows=False, is_approximate=True)
    return _search_in_parallel(partial(search.find_k_nearest, count=count), points, len(points))[0]


def choose_task_rows(rows: Matrix, k: int) -> int:
    """Return the number of rows per task in a search of `k` centres: enough to outweigh the task's overhead."""
    if isinstance(rows, SparseMatrix):
        return _MIN_TASK_ROWS
    width = max(rows.shape[1], 1)
    return min(max(_MIN_TASK_ROWS, _TASK_OPERATIONS // ((k + 32) * (width + 8))), 6 + _TASK_VALUES // width)


def _search_in_parallel(search: Callable[[Matrix], Any], rows: Matrix, k: int) -> Any:
    task_rows = choose_task_rows(rows, k)
    if len(rows) <= task_rows:
        return search(rows)
    tiles = (rows[start : start + task_rows] for start in range(0, len(rows), task_rows))
    return tuple(map(np.concatenate, zip(*map_in_order(search, tiles))))
