"""Selection of the k-means method, and of the number of in-memory rows that it trains on."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter

import numpy as np

from sofia_py.features.dictionary import Dictionary, validate_dictionary_size
from sofia_py.kmeans import lloyd, mini_batch
from sofia_py.kmeans.centres import project_centres
from sofia_py.kmeans.seeding import seed_centres
from sofia_py.kmeans.settings import KMeansSettings
from sofia_py.kmeans.training_rows import TrainingRows
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, as_float32, as_sparse, get_values
from sofia_py.runtime.errors import SettingError, mark_setting
from sofia_py.runtime.stored_keys import get_stored_values

# A method returns its seeds and its trained centres.
KMeansMethod = Callable[[TrainingRows, KMeansSettings, np.random.Generator], tuple[Matrix, Dictionary]]

# Above four times this many rows, training on a coreset and Lloyd passes over all rows are faster, and as good.
_CORESET_ROWS, _CORESET_ROWS_PER_CENTRE = 25_000, 250
_MAX_UPDATE_ROWS_PER_CENTRE = 200  # With more rows, mini-batches update a model before Lloyd steps would.
# Sparse rows are densified for training if the matrix is this small and has at least this density.
_MAX_DENSE_VALUES, _MIN_DENSITY = 1 << 24, 0.02
# Bytes of the memory limit per non-zero of sparse centres. A pass over the input allocates about 50 per non-zero.
_BYTES_PER_NONZERO = 128
# A sweep of this many multiplications takes about a second. Additional rows gain more from a Lloyd pass, unless
# that would leave too few rows per centre.
_SWEEP_OPERATIONS, _MIN_SWEEP_ROWS_PER_CENTRE = 1e10, 50
# Training rows with `fast`. Refining these gains more per second than reading additional rows.
_FAST_ROWS, _FAST_ROWS_PER_CENTRE = 20_000, 40


def choose_kmeans_method(
    rows: TrainingRows, settings: KMeansSettings, start: Dictionary | None
) -> tuple[KMeansMethod, int]:
    """Return the training function for this problem, and the maximum number of in-memory rows to call it with."""
    (row_count, width), k = rows.matrix.apply_function(attrgetter("shape")), settings.k
    has_sparse_centres = start is not None and isinstance(start.vectors, SparseMatrix)
    is_sparse = has_sparse_centres or rows.matrix.apply_function(partial(_should_stay_sparse, k, rows.memory))
    if settings.balance and (start is not None or (is_sparse and row_count * width > _MAX_DENSE_VALUES)):
        raise SettingError(f"{mark_setting('balance')} cannot update an existing model or use large sparse input")
    if is_sparse and settings.is_automatic and not settings.balance:
        if start is not None:
            return partial(_train_sparse_hartigan, start), row_count
        return _train_sparse_with_fallback, rows.matrix.apply_function(partial(get_sweep_row_limit, k))
    validate_dictionary_size(k, width)
    is_short = rows.row_count <= _MAX_UPDATE_ROWS_PER_CENTRE * k
    if start is not None and len(start) == k and settings.is_automatic and is_short and width:
        return partial(_update_by_lloyd_steps, start), row_count
    if start is not None or not settings.is_automatic or not width:
        return partial(_train_from_seeds, start), row_count
    if settings.fast:
        return _train_top_down, max(_FAST_ROWS, _FAST_ROWS_PER_CENTRE * k)
    coreset_rows = max(_CORESET_ROWS, _CORESET_ROWS_PER_CENTRE * k)
    return _train_top_down, row_count if settings.balance or row_count <= 4 * coreset_rows else coreset_rows


def _get_max_dense_values(memory: int) -> int:
    """Return the maximum number of values in a dense copy of sparse rows or of their centres."""
    return min(_MAX_DENSE_VALUES, memory // 64)


def _should_stay_sparse(k: int, memory: int, rows: Matrix) -> bool:
    if not isinstance(rows, SparseMatrix):
        return False
    is_large = max(len(rows), k) * rows.width > _get_max_dense_values(memory)
    return is_large or len(rows.values) < _MIN_DENSITY * len(rows) * rows.width


def _densify_rows(rows: Matrix) -> Matrix:
    """Return `rows` as a dense matrix. Unlike `as_dense`, leave float16 rows unconverted."""
    return as_dense(rows) if isinstance(rows, SparseMatrix) else rows


def get_sweep_row_limit(k: int, rows: Matrix) -> int:
    """Return the maximum number of sparse rows to train `k` centres on."""
    return max(_MIN_SWEEP_ROWS_PER_CENTRE * k, int(_SWEEP_OPERATIONS / (k * (1 + get_values(rows).size / len(rows)))))


def _train_top_down(
    rows: TrainingRows, settings: KMeansSettings, rng: np.random.Generator
) -> tuple[Matrix, Dictionary]:
    from sofia_py.kmeans.dense.top_down import train_bisecting

    has_full_passes = settings.rereads_input and not settings.fast and rows.sample_fraction < 1
    # Spawn a generator, because one that is sent to a Dask worker does not advance in this process.
    train = partial(train_bisecting, rows.weights, settings, rng.spawn(1)[0], has_full_passes)
    seeds, centres, counts, metadata = rows.matrix.map_value(_densify_rows).apply_function(train)
    metadata = get_stored_values(settings) | {"seeding": "bisecting", "optimiser": "hartigan"} | metadata
    return seeds, Dictionary(centres, counts=counts / rows.sample_fraction, training=metadata)


def _train_sparse_with_fallback(
    rows: TrainingRows, settings: KMeansSettings, rng: np.random.Generator
) -> tuple[Matrix, Dictionary]:
    """Train the sparse method. If it loses precision (a huge column with gaps), also try a dense one that fits."""
    sparse_result = _train_sparse_hartigan(None, rows, settings, rng)
    row_count, width = rows.matrix.apply_function(attrgetter("shape"))
    max_values = _get_max_dense_values(rows.memory)
    if sparse_result[1].training_record.objective is not None or not 0 < settings.k * width <= max_values:
        return sparse_result
    train_dense = _train_top_down if row_count * width <= max_values else partial(_train_from_seeds, None)
    return min(sparse_result, train_dense(rows, settings, rng), key=lambda result: rows.compute_objective(result[1]))


def _train_sparse_hartigan(
    start: Dictionary | None, rows: TrainingRows, settings: KMeansSettings, rng: np.random.Generator
) -> tuple[Matrix, Dictionary]:
    from sofia_py.kmeans.sparse import sweeps

    weights = np.ones(rows.matrix.apply_function(len)) if rows.weights is None else rows.weights
    weights = weights / rows.sample_fraction  # Scale to the full input, as the counts of existing centres are.
    train = sweeps.train_sparse_kmeans if start is None else partial(sweeps.update_sparse_kmeans, start=start)
    max_nonzeros = rows.memory // _BYTES_PER_NONZERO
    train = partial(train, weights=weights, settings=settings, rng=rng.spawn(1)[0], max_nonzeros=max_nonzeros)
    seeds, result = rows.matrix.map_value(as_sparse).apply_function(train)
    metadata = get_stored_values(settings) | {"optimiser": "hartigan"} | result.training
    # Dense centres are faster to search, so use them if they take less than twice the memory.
    prefers_dense = result.vectors.nbytes > 2 * math.prod(result.vectors.shape)
    return seeds, replace(result, vectors=result.dense_vectors if prefers_dense else result.vectors, training=metadata)


def _update_by_lloyd_steps(
    start: Dictionary, rows: TrainingRows, settings: KMeansSettings, _: np.random.Generator
) -> tuple[Matrix, Dictionary]:
    centres = project_centres(start.dense_vectors.copy(), settings)
    counts = np.zeros(len(start)) if start.counts is None else start.counts * settings.decay
    result = lloyd.update_centres(rows, centres, counts, settings)
    metadata = get_stored_values(settings) | {"optimiser": "batch_kmeans"} | result.training
    return centres, replace(result, training=metadata)


def _train_from_seeds(
    start: Dictionary | None, rows: TrainingRows, settings: KMeansSettings, rng: np.random.Generator
) -> tuple[Matrix, Dictionary]:
    settings = settings.resolve_defaults()
    matrix, counts = rows.matrix.map_value(as_float32), np.zeros(settings.k)
    width = matrix.apply_function(attrgetter("shape"))[1]
    existing = np.empty((0, width), np.float32) if start is None else start.dense_vectors
    if start is not None and start.counts is not None:
        counts[: len(existing)] = start.counts * settings.decay
    seeding_rng, rng = rng.spawn(2)
    seed = partial(seed_centres, settings=settings, rng=seeding_rng, initial_centres=existing, weights=rows.weights)
    seeds = matrix.apply_function(seed)
    centres = project_centres(seeds.copy(), settings)
    if settings.optimiser == "batch_kmeans":
        centres, counts, steps = lloyd.train_lloyd(rows, centres, counts, len(existing), settings, rng)
    else:
        total_weight = rows.sample_total_weight / rows.sample_fraction
        train = partial(mini_batch.train_mini_batch, total_weight, centres, counts, settings, rng, weights=rows.weights)
        centres, counts, steps = matrix.apply_function(train)
    return seeds, Dictionary(centres, counts=counts, training=get_stored_values(settings) | {"steps": steps})
