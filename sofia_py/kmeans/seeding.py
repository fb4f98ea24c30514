"""Seeding: selection of distinct rows as initial centres."""

import math
from collections.abc import Callable

import numpy as np

from sofia_py.features.distances import MAX_DIRECT_COLUMNS, create_search
from sofia_py.features.distances.dense import compute_dense_distances
from sofia_py.kmeans.settings import KMeansSettings
from sofia_py.rows.distinct import merge_duplicate_rows, sample_distinct_rows
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, compute_squared_norms
from sofia_py.runtime.errors import SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import DoubleMatrix, Doubles, FloatMatrix, Floats, Ints, f32
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.progress import track_progress

_MAX_OPERATIONS = 4e9  # Above this many multiplications, seeding uses a random subset of the rows.
_MIN_ROWS_PER_CENTRE = 8  # Lower bound on the size of that subset.
_CENTRES_PER_CALL = 128  # Progress is reported, and Ctrl-C handled, between kernel calls.
_GROUP_ROWS = 128  # Rows per subtotal of the weights, so that a draw need not scan every row.


def seed_centres(
    rows: Matrix,
    settings: KMeansSettings,
    rng: np.random.Generator,
    initial_centres: FloatMatrix,
    weights: Doubles | None = None,
) -> FloatMatrix:
    """Return `initial_centres`, which may be empty, extended with distinct rows to shape (k, width)."""
    k = settings.k
    if weights is not None and not weights.all():
        rows, weights = rows[np.flatnonzero(weights)], weights[weights > 0]
    if settings.seeding == "random":
        indices = sample_distinct_rows(rows, k - len(initial_centres), rng, initial_centres, weights)
        centres = np.concatenate([initial_centres, as_dense(rows[indices])])
    else:
        row_cost = 4 * len(rows.values) / len(rows) if isinstance(rows, SparseMatrix) else rows.shape[1]
        max_rows = max(_MIN_ROWS_PER_CENTRE * k, int(_MAX_OPERATIONS / (k * _count_trials(k) * (row_cost + 8))))
        centres = initial_centres
        if max_rows < len(rows):
            subset = np.sort(rng.choice(len(rows), max_rows, replace=False))
            subset_weights = None if weights is None else weights[subset]
            centres = _extend_centres(rows[subset], subset_weights, initial_centres, settings, rng)
        centres = _extend_centres(rows, weights, centres, settings, rng)
    require_distinct_rows(k, len(centres))
    return centres


def select_distinct_weighted_rows(
    rows: Matrix, weights: Doubles | None, settings: KMeansSettings, rng: np.random.Generator
) -> tuple[Ints, Doubles]:
    """Return the indices of the distinct rows, in random order, and the total weight of each."""
    indices, weights = merge_duplicate_rows(rows, weights, rng)
    if settings.spherical:  # A zero row is equidistant from all centres.
        is_nonzero = compute_squared_norms(rows)[indices] > 0
        return indices[is_nonzero], weights[is_nonzero]
    return indices, weights


class TooFewRowsError(SofiaError):
    """Raised when there are fewer than k distinct rows."""

    def __init__(self, k: int, distinct_count: int) -> None:
        super().__init__(k, distinct_count)
        self.k, self.distinct_count = k, distinct_count

    @property
    def message(self) -> str:
        return f"{mark_setting('k')} must be at most the number of distinct rows ({self.distinct_count}), got {self.k}"


def require_distinct_rows(k: int, distinct_count: int) -> None:
    """Raise `TooFewRowsError` if `distinct_count` is less than `k`."""
    if distinct_count < k:
        raise TooFewRowsError(k, distinct_count)


def _count_trials(k: int) -> int:
    return 2 + int(math.log(k))


def _extend_centres(
    rows: Matrix, weights: Doubles | None, centres: FloatMatrix, settings: KMeansSettings, rng: np.random.Generator
) -> FloatMatrix:
    """Append distinct rows to `centres`, drawn by squared distance from the nearest centre, up to k."""
    if len(centres) >= settings.k:
        return centres
    min_distances = np.full(len(rows), np.finfo(np.float32).max / _GROUP_ROWS / 2, np.float32)
    if len(centres):
        min_distances = create_search(centres, isinstance(rows, SparseMatrix)).find_nearest(rows)[1]
    scales = np.ones(len(rows), np.float32) if weights is None else (weights / weights.max()).astype(np.float32)
    min_distances *= scales
    subtotals = np.empty(-(-len(rows) // _GROUP_ROWS))
    _accept_best_candidate(min_distances[None], min_distances, subtotals)
    compute_distances, selected = _create_distance_function(rows), list[int]()
    is_narrow = not isinstance(rows, SparseMatrix) and rows.shape[1] <= MAX_DIRECT_COLUMNS and weights is None

    def select_one_centre() -> Ints:
        candidates = _propose_candidates(
            min_distances, subtotals, settings, rng, is_first=not (len(centres) or selected)
        )
        if not len(candidates):
            return candidates
        distances = compute_distances(candidates)
        if weights is not None:
            distances *= scales
        return candidates[[_accept_best_candidate(distances, min_distances, subtotals)]]

    def select_many_centres(count: int) -> Ints:
        """Select `count` centres in one kernel call, as Python's overhead would be a third of the time."""
        uniforms, indices = rng.random((count, _count_trials(settings.k))), np.empty(count, np.int64)
        scratch = np.empty(uniforms.shape[1], np.int64), np.empty((uniforms.shape[1], len(rows)), np.float32)
        dense = as_dense(rows)
        return indices[: _select_centres(dense, dense.T.copy(), uniforms, min_distances, subtotals, *scratch, indices)]

    with track_progress("seeding", settings.k - len(centres), "centre") as advance:
        while remaining := settings.k - len(centres) - len(selected):
            uses_kernel = is_narrow and selected and not settings.seeding.startswith("sampling")
            added = select_many_centres(min(remaining, _CENTRES_PER_CALL)) if uses_kernel else select_one_centre()
            if not len(added):
                break
            selected += added.tolist()
            advance(len(added))
    return np.concatenate([centres, as_dense(rows[np.array(selected, np.int64)])])


def _create_distance_function(rows: Matrix) -> Callable[[Ints], FloatMatrix]:
    """Return a function from m row indices to the squared distances from those rows to all n rows, shape (m, n)."""
    if not isinstance(rows, SparseMatrix):
        search = create_search(rows, sparse_rows=False)
        return lambda indices: search.compute_squared_distances(rows.take(indices, axis=0))
    # A lookup table avoids a sort, whose arrays would take five times the memory of the rows.
    column_map = np.zeros(rows.width, np.uint32)
    column_map[rows.indices] = 1
    used_columns = np.flatnonzero(column_map)
    column_map[used_columns] = np.arange(len(used_columns))
    compact = SparseMatrix(rows.indptr, column_map[rows.indices], rows.values, len(used_columns))
    return lambda indices: (
        create_search(as_dense(compact[indices]), sparse_rows=True).compute_squared_distances(compact).T.copy()
    )


def _propose_candidates(
    min_distances: Floats, subtotals: Doubles, settings: KMeansSettings, rng: np.random.Generator, is_first: bool
) -> Ints:
    """Return the indices of the candidate rows for the next centre."""
    if settings.seeding.startswith("sampling") and not is_first:
        sampled = rng.integers(len(min_distances), size=settings.sample_size)
        weights = min_distances[sampled].astype(np.float64)
        if weights.any():
            takes_farthest = settings.seeding == "sampling_farthest"
            index = int(weights.argmax() if takes_farthest else rng.choice(len(sampled), p=weights / weights.sum()))
            return sampled[index : index + 1]
    candidates = np.empty(1 if is_first else _count_trials(settings.k), np.int64)
    return candidates[: _draw_weighted_indices(min_distances, subtotals, rng.random(len(candidates)), candidates)]


@kernel(fastmath=True)
def _select_centres(
    rows: FloatMatrix,
    transposed: FloatMatrix,
    uniforms: DoubleMatrix,
    min_distances: Floats,
    subtotals: Doubles,
    candidates: Ints,
    distances: FloatMatrix,
    selected: Ints,
) -> int:
    for i in range(len(selected)):
        if not _draw_weighted_indices(min_distances, subtotals, uniforms[i], candidates):
            return i
        compute_dense_distances(rows, candidates, transposed, distances, selected[:0], min_distances[:0])
        selected[i] = candidates[_accept_best_candidate(distances, min_distances, subtotals)]
    return len(selected)


@kernel()
def _draw_weighted_indices(weights: Floats, subtotals: Doubles, uniforms: Doubles, drawn: Ints) -> int:
    """Fill `drawn` with indices in proportion to `weights`, never of weight 0. Return the number drawn."""
    total = 0.0
    for group in range(len(subtotals)):
        total += subtotals[group]
    if total == 0:
        return 0
    for draw in range(len(drawn)):
        remainder, start = uniforms[draw] * total, 0
        for group in range(len(subtotals)):
            if subtotals[group] > 0:
                start = group * _GROUP_ROWS
                if remainder < subtotals[group]:
                    break
                remainder -= subtotals[group]
        for row in range(start, min(start + _GROUP_ROWS, len(weights))):
            if weights[row] > 0:
                drawn[draw], remainder = row, remainder - weights[row]
                if remainder < 0:
                    break
    return len(drawn)


@kernel(fastmath=True)
def _accept_best_candidate(distances: FloatMatrix, min_distances: Floats, subtotals: Doubles) -> int:
    """Update `min_distances` and `subtotals` for the candidate that minimises their sum, and return its index."""
    best, min_total = 0, 1e300
    for candidate in range(len(distances)):
        total = 0.0
        for start in range(0, len(min_distances), 8 * _GROUP_ROWS):
            old, new = (
                min_distances[start : start + 8 * _GROUP_ROWS],
                distances[candidate][start : start + 8 * _GROUP_ROWS],
            )
            subtotal = f32(0)
            for row in range(len(old)):
                subtotal += min(old[row], new[row])
            total += subtotal
        if total < min_total:
            best, min_total = candidate, total
    for group in range(len(subtotals)):
        start = group * _GROUP_ROWS
        old, new = min_distances[start : start + _GROUP_ROWS], distances[best][start : start + _GROUP_ROWS]
        subtotal = f32(0)
        for row in range(len(old)):
            old[row] = min(old[row], new[row])
            subtotal += old[row]
        subtotals[group] = subtotal
    return best
