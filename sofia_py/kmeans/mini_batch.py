"""Mini-batch k-means: assign a batch of random rows, then move each centre to the mean of all rows assigned so far."""

from collections.abc import Callable

import numpy as np

from sofia_py.features.distances import MAX_DIRECT_COLUMNS, create_dense_search
from sofia_py.features.distances.dense import DIRECT_GROUP_ROWS, DirectSearch, compute_dense_distances
from sofia_py.features.distances.sparse import SparseRowsSearch, compute_sparse_distances
from sofia_py.kmeans.centres import AssignedBatch, ClusterSums, project_centres
from sofia_py.kmeans.settings import DEFAULT_MINI_BATCH_SIZE, MAX_KMEANS_STEPS, KMeansSettings
from sofia_py.kmeans.training_rows import create_row_sampler
from sofia_py.rows.matrix import Matrix, SparseMatrix
from sofia_py.runtime.jit.array_types import (
    DoubleMatrix,
    Doubles,
    FloatMatrix,
    Floats,
    Indices,
    IntMatrix,
    Ints,
    f32,
    f64,
)
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.progress import track_progress
from sofia_py.runtime.threads import map_in_order

_TOLERANCE = 3e-3  # Training stops when doubling the steps moves the centres by this fraction of the objective.
_OPERATIONS_PER_CALL = 2e8  # Multiplications between progress reports and checks for Ctrl-C.
_CHUNK_ROWS, _CHUNK_BYTES = 512, 8 << 20  # A batch is copied and assigned in chunks of at most about this size.
_EPSILON = 1e-30  # Keeps a zero centre at zero under normalisation.
_MIN_SEARCH_OPERATIONS = 1.5e6  # With fewer multiplications per step, Python's overhead outweighs a faster search.

# Takes row indices of shape (steps, batch_size), and returns the sum of those rows' squared distances.
StepFunction = Callable[[IntMatrix], float]


def train_mini_batch(
    total_weight: float,
    centres: FloatMatrix,
    old_counts: Doubles,
    settings: KMeansSettings,
    rng: np.random.Generator,
    rows: Matrix,
    weights: Doubles | None = None,
) -> tuple[FloatMatrix, Doubles, int]:
    """Return the centres, shape (k, width), the weight of the input that each represents, and the number of steps.

    Rows are drawn in proportion to `weights`. `total_weight` is the weight (or row count) of the full input.
    A row that is drawn ten times is still one row, so `old_counts` is scaled up with the number of draws.
    """
    batch_size = 1 if settings.optimiser == "sgd_kmeans" else settings.batch_size or DEFAULT_MINI_BATCH_SIZE
    k, width = centres.shape
    max_steps = MAX_KMEANS_STEPS if settings.iterations is None else settings.iterations
    row_cost = len(rows.values) / len(rows) if isinstance(rows, SparseMatrix) and not settings.l1_radius else width
    steps_per_call = max(1, int(_OPERATIONS_PER_CALL / (batch_size * (k + 64) * (row_cost + 8))))
    totals = ClusterSums.create_zeros(k, width)
    totals.add_centres(centres, np.ones(k))
    seeds, step_count, draw_rows = centres, 0, create_row_sampler(len(rows), weights)
    with track_progress("k-means", settings.iterations) as advance:
        while step_count < max_steps:
            round_steps = max_steps
            if settings.iterations is None:  # Start with 20 draws per centre, then double the total every round.
                round_steps = min(max_steps - step_count, max(step_count, -(-20 * k // batch_size)))
            if old_counts.any():
                totals.add_centres(seeds, old_counts * (round_steps * batch_size / total_weight))
            run_steps, objective = _create_step_function(rows, totals, batch_size, settings), 0.0
            for start in range(0, round_steps, steps_per_call):
                draws = draw_rows(rng, (min(steps_per_call, round_steps - start), batch_size))
                call_objective = run_steps(draws)
                objective += call_objective
                advance(len(draws), objective=call_objective / draws.size * total_weight)
            step_count += round_steps
            old_centres, centres = centres, _compute_centres(totals, settings)
            shift = centres - old_centres
            mean_squared_shift = np.einsum("ij,ij->i", shift, shift) @ totals.weights / totals.weights.sum()
            if mean_squared_shift <= _TOLERANCE * objective / (round_steps * batch_size):
                break
    counts = (totals.weights - 1).clip(0) * total_weight / (step_count * batch_size) if step_count else old_counts
    return centres, counts, step_count


def _compute_centres(totals: ClusterSums, settings: KMeansSettings) -> FloatMatrix:
    """Return the current centres. Steps keep the sums within the L1 ball, but not on the sphere."""
    return project_centres(totals.compute_means(), settings) if settings.spherical else totals.compute_means()


def _create_step_function(rows: Matrix, totals: ClusterSums, batch_size: int, settings: KMeansSettings) -> StepFunction:
    """Return a function that runs steps: many per kernel call if small, or one at a time if large or projected."""
    k, width = totals.sums.shape
    scratch = np.empty(batch_size, np.int64), np.empty(k, np.float32)
    if settings.l1_radius is None and batch_size < 2 * _CHUNK_ROWS:
        if isinstance(rows, SparseMatrix):
            sparse_search = SparseRowsSearch(totals.sums.astype(np.float32))
            scales = (sparse_search.squared_norms + _EPSILON) ** -0.5 if settings.spherical else 1 / totals.weights
            layout = sparse_search.transposed, sparse_search.squared_norms, scales
            source = rows.indptr, rows.indices, rows.values
            return lambda draws: _run_sparse_steps(
                *source, draws, totals.sums, totals.weights, *layout, *scratch, settings.spherical
            )
        is_small_step = batch_size < 8 or batch_size * (k + 64) * width < _MIN_SEARCH_OPERATIONS
        if not settings.spherical and (width <= MAX_DIRECT_COLUMNS or is_small_step):
            transposed = DirectSearch(totals.compute_means()).transposed
            buffers = np.empty((DIRECT_GROUP_ROWS, k), np.float32), scratch[0], np.empty(batch_size, np.float32)
            return lambda draws: _run_dense_steps(rows, draws, totals.sums, totals.weights, transposed, *buffers)
    search = create_dense_search(_compute_centres(totals, settings), isinstance(rows, SparseMatrix))
    chunk_count = min(max(batch_size // _CHUNK_ROWS, batch_size * rows.nbytes // len(rows) // _CHUNK_BYTES), batch_size)

    def assign_rows(drawn: Ints) -> AssignedBatch:
        batch = rows[drawn]
        labels, squared_distances = search.find_nearest(batch)
        return AssignedBatch(batch, labels, float(squared_distances.sum(dtype=np.float64)))

    def run_steps(draws: IntMatrix) -> float:
        nonlocal totals
        totals.objective = 0.0
        for drawn in draws:
            is_visited = np.zeros(k, bool)
            chunks = np.array_split(drawn, chunk_count) if chunk_count > 1 else None
            for assigned in map_in_order(assign_rows, chunks) if chunks else [assign_rows(drawn)]:
                totals += assigned
                is_visited[assigned.labels] = True
            clusters = np.flatnonzero(is_visited)
            centres = project_centres(totals.compute_means(clusters), settings)
            if settings.l1_radius is not None:
                totals.sums[clusters] = centres * totals.weights[clusters, None]
            search.update_centres(clusters, centres)
        return totals.objective

    return run_steps


@kernel(fastmath=True)
def _run_dense_steps(
    rows: FloatMatrix,
    draws: IntMatrix,
    sums: DoubleMatrix,
    weights: Doubles,
    transposed: FloatMatrix,
    distances: FloatMatrix,
    labels: Ints,
    min_distances: Floats,
) -> float:
    objective = 0.0
    for drawn in draws:
        compute_dense_distances(rows, drawn, transposed, distances, labels, min_distances)
        for i in range(len(drawn)):
            row, centre = rows[drawn[i]], labels[i]
            objective += min_distances[i]
            weights[centre] += 1
            for column in range(len(row)):
                sums[centre, column] += row[column]
                transposed[column, centre] = sums[centre, column] / weights[centre]
    return objective


@kernel(fastmath=True)
def _run_sparse_steps(
    indptr: Ints,
    indices: Indices,
    values: Floats,
    draws: IntMatrix,
    sums: DoubleMatrix,
    weights: Doubles,
    transposed: FloatMatrix,
    squared_norms: Doubles,
    scales: Doubles,
    labels: Ints,
    distances: Floats,
    spherical: bool,
) -> float:
    """`transposed` holds the sums and `scales` turns them into centres, so a step touches only its rows' non-zeros."""
    objective = 0.0
    for drawn in draws:
        for i in range(len(drawn)):
            start, stop = indptr[drawn[i]], indptr[drawn[i] + 1]
            labels[i] = compute_sparse_distances(
                indices[start:stop], values[start:stop], transposed, squared_norms, scales, distances
            )
            objective += distances[labels[i]]
        for i in range(len(drawn)):
            centre, growth = labels[i], 0.0
            for entry in range(indptr[drawn[i]], indptr[drawn[i] + 1]):
                column = indices[entry]
                sums[centre, column] += values[entry]
                old, new = transposed[column, centre], f32(sums[centre, column])
                transposed[column, centre] = new
                growth += (f64(new) - old) * (f64(new) + old)
            weights[centre] += 1
            squared_norms[centre] += growth
            scales[centre] = 1 / (np.sqrt(abs(squared_norms[centre]) + _EPSILON) if spherical else weights[centre])
    return objective
