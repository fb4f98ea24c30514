"""The k-means driver: selection of k, restarts, passes over the full input, and checks of the result."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial

import numpy as np

from sofia_py.features.dictionary import Dictionary, KCandidate
from sofia_py.features.distances import CentreSearch, create_search, find_nearest_centres, should_use_screening
from sofia_py.features.steps.base import Step
from sofia_py.features.steps.column_scaling import ScaleColumns
from sofia_py.features.steps.scaling import Standardize, Whiten
from sofia_py.kmeans import lloyd
from sofia_py.kmeans.far_rows import add_far_rows
from sofia_py.kmeans.methods import KMeansMethod, choose_kmeans_method
from sofia_py.kmeans.seeding import TooFewRowsError, require_distinct_rows
from sofia_py.kmeans.settings import KMeansSettings, format_method_settings
from sofia_py.kmeans.training_rows import TrainingRows, compute_weighted_sum, create_row_sampler
from sofia_py.model.model import StoredModel
from sofia_py.rows.distinct import sample_distinct_rows
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_float32, get_values
from sofia_py.runtime.errors import SettingError, SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Doubles, FloatMatrix, Ints
from sofia_py.runtime.progress import track_progress

_PILOT_CENTRE_COUNT = 8
# Training is repeated with the farthest rows if they add this fraction to the objective that the sample predicts.
_MAX_FAR_ROW_EXCESS = 0.03
_K_SEARCH_ROWS, _K_SEARCH_ROWS_PER_CENTRE = 10_000, 30  # Enough rows to compare values of k.
_K_VALUES_PER_ROUND = 20  # A longer range is searched in rounds, each between the neighbours of the best k so far.
_SILHOUETTE_ROWS = 2000  # Their mean silhouette is accurate to about 0.005, and their distances take 16 MB.
# A cluster below both these fractions, of all rows and of the mean cluster size, is excluded from the silhouette.
# Otherwise separating a few outliers from all other rows would score best.
_OUTLIER_FRACTION, _OUTLIER_FRACTION_OF_MEAN = 0.01, 0.1
_CHUNK_VALUES = 1 << 21  # Pairwise distances are computed for chunks of rows with this many values.
_NEARLY_EMPTY_FRACTION = 0.1  # A cluster is nearly empty below this fraction of the mean size.
_MIN_VARIANCE = 1e-34  # Squared distances underflow in float32 from about 1e-38.
_WIDE_RANGE = 1e-10  # Two centres this far apart imply a variance above the minimum.
_MIN_PROBED_CENTRES = 4096  # With fewer centres, an exact search is nearly as fast.
_LISTS_PER_SQRT_K, _PROBE_COUNT = 2, 16  # On word vectors, this raises the objective by about 0.15%.


def train_kmeans(
    rows: TrainingRows | Matrix,
    settings: KMeansSettings,
    rng: np.random.Generator,
    start: Dictionary | None = None,
    on_seeded: Callable[[Dictionary], None] = lambda _: None,
) -> Dictionary:
    """Return k trained centres. With `start`, continue from its centres, which keep their indices."""
    if not isinstance(rows, TrainingRows):
        rows = TrainingRows.from_matrix(rows)
    if settings.min_k:
        candidates = _evaluate_k_on_subsample(rows, settings.min_k, settings, rng)
        best_settings = replace(settings, k=select_best_k(candidates), min_k=None)
        dictionary = train_kmeans(rows, best_settings, rng, start, on_seeded)
        return replace(dictionary, training=dictionary.training | {"sizes": candidates})
    row_count, k = rows.matrix.apply_function(len), settings.k
    existing_count = 0 if start is None else len(start)
    if existing_count > k:
        raise SettingError(f"{mark_setting('k')} must be at least the model's {existing_count} centres, got {k}")
    if k > existing_count + row_count:
        message = f"{mark_setting('k')} must be at most {existing_count + row_count} for {row_count} rows, got {k}"
        if row_count < rows.row_count:
            message += f"; raise {mark_setting('memory')} to sample more rows"
        raise SofiaError(message)
    method, max_rows = choose_kmeans_method(rows, settings, start)
    train = partial(_train_best_of_restarts, method, settings, rng)
    if start is None and settings.is_automatic and not settings.balance:
        seeds, best = _train_on_coreset(train, rows, max_rows, settings, rng)
    else:
        seeds, best = train(rows)
    on_seeded(Dictionary(seeds))
    return best


def _train_best_of_restarts(
    method: KMeansMethod, settings: KMeansSettings, rng: np.random.Generator, rows: TrainingRows
) -> tuple[Matrix, Dictionary]:
    attempts = (method(rows, settings, rng) for _ in range(settings.restarts))
    if settings.restarts == 1:
        return next(attempts)
    in_memory = replace(rows, full_source=None)
    return min(attempts, key=lambda result: in_memory.compute_objective(result[1]))


def _train_on_coreset(
    train: Callable[[TrainingRows], tuple[Matrix, Dictionary]],
    rows: TrainingRows,
    max_rows: int,
    settings: KMeansSettings,
    rng: np.random.Generator,
) -> tuple[Matrix, Dictionary]:
    """Return the seeds and the centres from at most about `max_rows` rows, refined on all rows unless `fast`."""
    coreset = rows.draw_coreset(max_rows, rng)
    is_dense = not rows.matrix.apply_function(_is_sparse)
    if settings.fast and is_dense and rows.sample_fraction < 1:
        # A few centres suffice to find the far rows that did not fit in memory, and their pass only reads the input.
        pilot = Dictionary(coreset.subsample_rows(_PILOT_CENTRE_COUNT).matrix.apply_function(as_float32))
        step = lloyd.run_first_pass(rows, pilot, settings.k)
        coreset = add_far_rows(coreset, step.far_rows, step.old_centres, step.counts, rng)
    try:
        seeds, dictionary = train(coreset)
    except TooFewRowsError:
        if max_rows >= rows.matrix.apply_function(len):
            raise
        return _train_on_coreset(train, rows, rows.row_count, settings, rng)  # The coreset lacks rare distinct rows.
    if settings.fast or coreset.sample_fraction == 1:
        return seeds, dictionary
    step = lloyd.run_first_pass(rows, dictionary, settings.k)
    unexpected_objective = step.objective - (dictionary.training_record.objective or 0) * step.counts.sum()
    if min(unexpected_objective, step.far_rows.compute_excess()) > _MAX_FAR_ROW_EXCESS * step.objective:
        seeds, dictionary = train(add_far_rows(coreset, step.far_rows, step.old_centres, step.counts, rng))
        step = lloyd.run_first_pass(rows, dictionary, settings.k)
    return seeds, lloyd.refine_on_full_input(rows, dictionary, step, settings)


def _is_sparse(matrix: Matrix) -> bool:
    return isinstance(matrix, SparseMatrix)


def _evaluate_k_on_subsample(
    rows: TrainingRows, min_k: int, settings: KMeansSettings, rng: np.random.Generator
) -> list[KCandidate]:
    sample = rows.draw_coreset(max(_K_SEARCH_ROWS, _K_SEARCH_ROWS_PER_CENTRE * settings.k), rng)
    child_rng = rng.spawn(1)[0]
    train = partial(_train_with_k, settings, child_rng)
    return sample.matrix.apply_function(partial(evaluate_k_range, min_k, settings.k, train, child_rng, sample.weights))


def _train_with_k(
    settings: KMeansSettings, rng: np.random.Generator, matrix: Matrix, weights: Doubles | None, k: int
) -> Dictionary:
    return train_kmeans(TrainingRows.from_matrix(matrix, weights), replace(settings, k=k, min_k=None), rng)


def evaluate_k_range(
    min_k: int,
    max_k: int,
    train: Callable[[Matrix, Doubles | None, int], Dictionary],
    rng: np.random.Generator,
    weights: Doubles | None,
    rows: Matrix,
) -> list[KCandidate]:
    """Return the scores of values of k in ascending order, omitting those above the number of distinct rows."""
    rows = as_float32(rows)
    max_k = len(sample_distinct_rows(rows if weights is None else rows[np.flatnonzero(weights)], max_k, rng))
    require_distinct_rows(min_k, max_k)
    scored_rows = rng.permutation(len(rows))[:_SILHOUETTE_ROWS]
    if weights is not None:
        scored_rows = create_row_sampler(len(rows), weights)(rng, _SILHOUETTE_ROWS)
    distances = _compute_pairwise_distances(rows[scored_rows])
    candidates: dict[int, KCandidate] = {}
    with track_progress("comparing values of k", unit="value") as advance:
        while pending := sorted(_choose_k_values(min_k, max_k) - candidates.keys()):
            for k in pending:
                labels, squared_distances = find_nearest_centres(rows, train(rows, weights, k).vectors)
                totals = np.bincount(labels, weights, k)
                objective = compute_weighted_sum(squared_distances, weights) / totals.sum()
                fractions = totals / totals.sum()
                mask = fractions[labels[scored_rows]] >= min(_OUTLIER_FRACTION, _OUTLIER_FRACTION_OF_MEAN / k)
                score = compute_silhouette(
                    distances if mask.all() else distances[np.ix_(mask, mask)], labels[scored_rows][mask]
                )
                candidates[k] = KCandidate(k=k, objective=objective, silhouette=score, smallest=fractions.min())
                advance()
            best_k = select_best_k(list(candidates.values()))
            min_k = max((k for k in candidates if k < best_k), default=best_k)
            max_k = min((k for k in candidates if k > best_k), default=best_k)
    return [candidates[k] for k in sorted(candidates)]


def _choose_k_values(min_k: int, max_k: int) -> set[int]:
    if max_k - min_k < _K_VALUES_PER_ROUND:
        return set(range(min_k, max_k + 1))
    return set(np.geomspace(min_k, max_k, _K_VALUES_PER_ROUND).round().astype(int).tolist())


def select_best_k(candidates: list[KCandidate]) -> int:
    """Return the k with the highest silhouette. Ties go to the smaller k."""
    return max(candidates, key=lambda candidate: (candidate["silhouette"], -candidate["k"]))["k"]


def _compute_pairwise_distances(rows: Matrix) -> FloatMatrix:
    chunk_rows = len(rows) if isinstance(rows, SparseMatrix) else 1 + _CHUNK_VALUES // max(rows.shape[1], 1)
    searches = (create_search(rows[i : i + chunk_rows], sparse_rows=False) for i in range(0, len(rows), chunk_rows))
    return np.sqrt(np.hstack([search.compute_squared_distances(rows) for search in searches]))


def compute_silhouette(distances: FloatMatrix, labels: Ints) -> float:
    """Return the mean silhouette (Rousseeuw, 1987), given pairwise `distances` of shape (n, n).

    A row's silhouette is (b − a) / max(a, b), where a is its mean distance to the rest of its cluster and b to the
    next nearest cluster, or 0 in a singleton cluster. Unlike the objective, it does not always improve with k.
    """
    _, labels, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return 0.0
    sums = np.eye(len(counts), dtype=np.float32)[:, labels] @ distances
    assigned = labels, np.arange(len(labels))
    within = sums[assigned] / np.maximum(counts[labels] - 1, 1)
    sums[assigned] = np.inf
    between = (sums / counts[:, None]).min(axis=0)
    return float(np.mean((between - within) / np.maximum(within, between).clip(1e-300) * (counts[labels] > 1)))


def diagnose_collapse(dictionary: Dictionary, settings: KMeansSettings, steps: tuple[Step, ...]) -> str | None:
    """Return a warning if one cluster has most of the rows or most clusters are nearly empty, and otherwise None.

    It suggests nothing that `settings` or the preprocessing `steps` already do.
    """
    is_scaled = any(isinstance(step, Standardize | Whiten | ScaleColumns) for step in steps)
    k, counts = len(dictionary), dictionary.counts
    # The variance takes a fifth of the time of a small update, so a range of values rules most inputs out first.
    values = get_values(dictionary.vectors)
    has_wide_column = values.ndim == 2 and values.size and np.abs(values[0] - values[-1]).max() > _WIDE_RANGE
    if not has_wide_column and 0 < dictionary.variance < _MIN_VARIANCE:
        hint = "rescale the input" if is_scaled else f"try {mark_setting('standardize')}, or rescale the input"
        return (
            f"the variance ({dictionary.variance:.3g}) is too small for squared distances in float32, so all rows may "
            f"be assigned to one cluster; {hint}"
        )
    if k == 1 or counts is None or not counts.any():
        return None
    fractions = counts / counts.sum()
    max_fraction, nearly_empty_count = fractions.max(), np.count_nonzero(fractions * k <= _NEARLY_EMPTY_FRACTION)
    # With small k, one cluster may legitimately have half of the rows, so it must also far exceed the others.
    if max_fraction > 0.5 and (1 - max_fraction) / (k - 1) < _NEARLY_EMPTY_FRACTION * max_fraction:
        problem = f"one of the {k} clusters has {max_fraction:.0%} of the rows"
    elif nearly_empty_count > k / 2:
        problem = f"{nearly_empty_count} of the {k} clusters are nearly empty"
    else:
        return None
    hints = [] if settings.is_automatic else [f"the automatic method (omit {format_method_settings()})"]
    if not (settings.spherical or is_scaled):
        hints += [
            f"{mark_setting('spherical')} for text",
            f"{mark_setting('standardize')} for columns with different scales",
        ]
    alternatives = f"{', '.join(hints)}, or " if hints else ""
    return f"{problem}; try {alternatives}removing outliers and duplicates"


def enable_approximate_search(dictionary: Dictionary) -> Dictionary:
    """Return the same centres with an approximate search that takes O(√k) time per row, if that is faster."""
    vectors = dictionary.vectors
    if isinstance(vectors, SparseMatrix) or len(vectors) < _MIN_PROBED_CENTRES or not should_use_screening(vectors):
        return dictionary
    return _ProbedDictionary(**{field.name: getattr(dictionary, field.name) for field in fields(dictionary)})


def to_approximate_model(model: StoredModel) -> StoredModel:
    """Return a k-means model whose dictionary has `enable_approximate_search` applied."""
    dictionary = enable_approximate_search(model.get_single_dictionary())
    return replace(model, maps=(replace(model.maps[0], dictionary=dictionary),))


@dataclass(frozen=True)
class _ProbedDictionary(Dictionary):
    @cached_property
    def _dense_search(self) -> CentreSearch:
        from sofia_py.features.distances.inverted_lists import ProbedSearch

        rng = np.random.default_rng(0)
        list_count = len(sample_distinct_rows(self.dense_vectors, round(_LISTS_PER_SQRT_K * math.sqrt(len(self))), rng))
        lists = train_kmeans(self.dense_vectors, KMeansSettings(list_count, balance=True), rng)
        return ProbedSearch(self.dense_vectors, lists.dense_vectors, _PROBE_COUNT)
