"""What keeps single training rows out of a model: blended vectors, smoothed order statistics and coarse ranges.

The additive model's rare bins are handled in `additive/backfitting.py`, and rare categories by the table readers.
"""

from dataclasses import replace

import numpy as np

from sofia_py.fitting.labels import LabelStatistics
from sofia_py.io.sample import RowSample
from sofia_py.linear.task import PredictionTask
from sofia_py.model.feature_ranges import FeatureRanges
from sofia_py.model.model import StoredModel
from sofia_py.rows import MIN_GROUP_ROWS
from sofia_py.rows.distinct import compute_run_means, hash_rows
from sofia_py.rows.matrix import Matrix, as_dense, compute_nonzero_fractions
from sofia_py.rows.schema import Schema
from sofia_py.runtime.errors import SofiaError, mark_setting, quote_token
from sofia_py.runtime.jit.array_types import Array, Doubles, FloatMatrix, IntMatrix

_RANGE_STEPS = 8  # A stored range is rounded outwards, to a grid with at least this many steps across it.


def blend_rows(rows: Matrix, members: IntMatrix) -> FloatMatrix:
    """Return a convex combination of the `rows` that each row of `members` indexes: shape (len(members), columns).

    Blends may overlap, so known weights would make them a solvable linear system. Each coordinate therefore has its own
    random weights, within a factor of two. They are seeded by the rows, because the fit's seed is no secret.
    """
    rng = np.random.default_rng(hash_rows(rows).sum())
    sums, totals = np.zeros((2, len(members), rows.shape[1]), np.float32)
    for indices in members.T:
        weights = (1 + rng.random(sums.shape, np.float32)) / np.float32(2 * members.shape[1])
        sums += weights * as_dense(rows[indices])
        totals += weights
    return sums / totals


def smooth_order_statistics(ascending: Array, has_tails: bool = False) -> Doubles:
    """Return estimates of `ascending`, in ascending order, that depend only on the means of runs of MIN_GROUP_ROWS.

    They interpolate those means, and extrapolate them at both ends. One run gives a ramp of its mean and variance.
    With `has_tails`, they are linear in the logit of the rank, so that extreme quantiles are not underestimated.
    """
    values, ranks = ascending.astype(np.float64), np.arange(len(ascending), dtype=np.float64)
    if has_tails:
        ranks = np.log((ranks + 0.5) / (len(ranks) - ranks - 0.5))
    if len(values) < 2 * MIN_GROUP_ROWS:
        return values.mean() + values.std() * (ranks - ranks.mean()) / (ranks.std() or 1)
    run_ranks, run_starts = np.unique(compute_run_means(ranks), return_index=True)
    means = np.maximum.accumulate(compute_run_means(values)[run_starts])  # Rounding must not break the order.
    slopes = np.diff(means) / np.diff(run_ranks)
    below, above = np.minimum(ranks - run_ranks[0], 0), np.maximum(ranks - run_ranks[-1], 0)
    return np.interp(ranks, run_ranks, means) + slopes[0] * below + slopes[-1] * above


def smooth_rare_values(ascending: Array) -> Doubles:
    """Return `ascending` with the values of fewer than MIN_GROUP_ROWS rows smoothed, and rounded to float32."""
    counts = np.unique(ascending, return_counts=True)[1]
    smoothed = _round_to_float32(smooth_order_statistics(ascending))
    return np.sort(np.where((counts >= MIN_GROUP_ROWS).repeat(counts), ascending, smoothed)).astype(np.float64)


def _round_to_float32(values: Array) -> Array:
    max_value = np.finfo(np.float32).max
    return values.clip(-max_value, max_value).astype(np.float32)


def validate_class_sizes(
    task: PredictionTask, labels: LabelStatistics, schema: Schema | None, source_name: str
) -> None:
    """Raise `SofiaError` if a class is too small to store. Dropping it like a rare category would change the task."""
    prefix = f"{source_name}: {mark_setting('no_stored_rows')} requires at least {MIN_GROUP_ROWS} rows"
    if labels.row_count < 2 * MIN_GROUP_ROWS:
        raise SofiaError(f"{prefix} each for training and validation, got {labels.row_count} in total")
    counts = {label: count for label, (count, _) in (labels.distinct_labels or {}).items()}
    names = (schema and schema.class_names) or dict(zip(task.labels.tolist(), task.classes))
    for label, text in names.items():
        if (count := counts.get(label, 0)) < MIN_GROUP_ROWS:
            raise SofiaError(f"{prefix} per class, but {quote_token(text.encode())} has {count}; merge or remove it")


def anonymise_rare_features(sample: RowSample, stored_rows: bool | None) -> RowSample:
    """Return `sample` without the names of rare VW features; if `stored_rows` is False, without any rare feature.

    Such features are often words. Table readers treat rare categories and words themselves.
    """
    columns = sample.columns
    if stored_rows or columns.schema or not len(columns) or (stored_rows is None and columns.vocabulary is None):
        return sample
    counts = np.rint(compute_nonzero_fractions(columns.build_tile(sample.rows).matrix) * len(sample.rows))
    ids, vocabulary = columns.ids[counts >= MIN_GROUP_ROWS], columns.vocabulary
    columns = replace(columns, vocabulary=vocabulary and vocabulary.select_ids(ids))
    return replace(sample, columns=columns if stored_rows is None else replace(columns, ids=ids))


def anonymise_model(model: StoredModel, stored_rows: bool | None) -> StoredModel:
    """Return `model` with smoothed held-out errors and coarse ranges; if `stored_rows` is False, with no ranges."""
    if stored_rows:
        return model
    intervals, ranges, is_default = model.intervals, model.feature_ranges, stored_rows is None
    if intervals:
        intervals = replace(intervals, scaled_errors=smooth_order_statistics(intervals.scaled_errors, has_tails=True))
    return replace(
        model,
        intervals=intervals,
        feature_ranges=_round_ranges(ranges) if ranges and is_default else None,
        min_source_rows=MIN_GROUP_ROWS,
        has_rare_hashes=is_default,
    )


def _round_ranges(ranges: FeatureRanges) -> FeatureRanges:
    """Return `ranges` rounded strictly outwards, since each bound is the value of one row."""
    low, high = ranges.low.astype(np.float64), ranges.high.astype(np.float64)
    has_span = high > low
    steps = 2 ** np.floor(np.log2(np.where(has_span, high - low, 1) / _RANGE_STEPS))
    low, high = np.where(has_span, [np.ceil(low / steps - 1) * steps, np.floor(high / steps + 1) * steps], [low, high])
    low[ranges.low == 0] = 0  # A natural bound, which keeps the note on negative values.
    return replace(ranges, low=_round_to_float32(low), high=_round_to_float32(high))
