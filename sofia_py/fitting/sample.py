"""Draw the tuning sample with its weights and folds."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from sofia_py.evaluation.limits import MIN_COUNTED_GROUPS, MIN_MEAN_GROUP_ROWS
from sofia_py.evaluation.split import ValidationSplit
from sofia_py.fitting.backtests import detect_time_columns
from sofia_py.fitting.budgets import get_max_held_out_rows
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.folds import Fold, split_rows
from sofia_py.fitting.labels import SampleWeights, merge_duplicate_weights, select_tuning_rows
from sofia_py.fitting.settings import FitSettings
from sofia_py.io.sample import RowSample
from sofia_py.linear.task import PredictionTask
from sofia_py.rows.block import Rows, require_labels
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.matrix import SparseMatrix
from sofia_py.runtime.errors import SofiaError, mark_setting
from sofia_py.runtime.progress import log


class TuningSample(NamedTuple):
    rows: Rows
    split: ValidationSplit
    folds: Sequence[Fold]
    data: TrainingData  # The same rows, as the components receive them.
    weights: SampleWeights  # Scaled like `data.weights`.


def select_model_columns(sample: RowSample) -> Rows:
    """Return the sample's rows in the model's columns. Sampling has already dropped rows of weight 0."""
    rows = replace(sample.rows, features=sample.columns.build_tile(sample.rows).matrix, documents=None)
    if len(rows) < 2:
        raise SofiaError(f"tuning requires at least 2 sampled rows, got {len(rows)}; increase {mark_setting('memory')}")
    return rows


def draw_tuning_sample(
    sample: RowSample,
    rows: Rows,
    weights: SampleWeights,
    max_rows: int,
    settings: FitSettings,
    unlabeled: RowSample | None = None,
    validation: RowSample | None = None,
) -> TuningSample:
    """Return up to `max_rows` of `rows`, which come from `select_model_columns`, split into validation folds."""
    rng, columns, is_complete = np.random.default_rng(settings.seed), sample.columns, sample.is_complete
    if len(rows) > max_rows:
        log.info("tuning on %d of the %d rows", max_rows, sample.row_count)
        rows, is_complete = select_tuning_rows(rows, weights.task, max_rows, rng), False
    training_row_count = len(rows)
    if validation is not None:
        validation_rows, capacity = validation.rows, get_max_held_out_rows(settings.memory, weights.task.output_count)
        if len(validation_rows) > capacity:
            log.info(f"{mark_setting('memory')} limits validation to %d of %d rows", capacity, len(validation_rows))
            validation_rows = validation_rows[np.sort(rng.choice(len(validation_rows), capacity, replace=False))]
        rows = _append_validation_rows(weights.task, columns, rows, validation_rows)
    split = split_rows(rows, settings.folds, rng, len(rows) - training_row_count, settings.windows)
    if rows.times is not None:
        split = replace(split, time_columns=detect_time_columns(rows, columns))

    # Priors are expressed in rows, so scale the weights to a mean of 1.
    training_weights = merge_duplicate_weights(weights(rows), rows.labels, split)
    scale = np.count_nonzero(training_weights) / training_weights.sum()
    weights = weights.scale_by(scale)
    group_count = split.group_ids.max() + 1
    has_many_groups = rows.groups is not None and MIN_COUNTED_GROUPS <= group_count <= len(rows) / MIN_MEAN_GROUP_ROWS
    data = replace(
        TrainingData.from_rows(weights.task, columns, rows),
        weights=training_weights * scale,
        may_store_rows=bool(settings.stored_rows),
        may_store_rare_categories=settings.stored_rows is not False,
        group_ids=split.group_ids if has_many_groups else None,
        input_weight=None if is_complete else weights.total_weight,
        times=rows.times if split.excluded_rows else None,
    )
    if unlabeled is not None:
        indices = rng.permutation(len(unlabeled.rows))[:max_rows]
        data = replace(data, unlabeled=columns.build_tile(unlabeled.rows[indices]).matrix)
    scoring_weights = weights(rows)
    folds = [
        Fold(
            fold_rows, rows.labels[fold_rows], scoring_weights[fold_rows] / (scoring_weights.mean() or 1), excluded_rows
        )
        for fold_rows, excluded_rows in zip_longest(split.folds, split.excluded_rows)
    ]
    return TuningSample(rows, split, folds, data, weights)


def _append_validation_rows(task: PredictionTask, columns: ModelColumns, rows: Rows, validation: Rows) -> Rows:
    """Return `rows`, which are already in `columns`, followed by the rows of a validation file."""
    require_labels(validation)
    if task.classes and not (is_seen := np.isin(validation.labels, task.labels)).all():
        file_name = validation.file_names[0]
        if not is_seen.any():
            raise SofiaError(f"{file_name}: none of the {len(is_seen)} validation labels is a training class")
        log.warning("%s: skipped %d validation rows whose label is not a training class", file_name, (~is_seen).sum())
        validation = validation[np.flatnonzero(is_seen)]
    matrix = columns.build_tile(validation, dense=not isinstance(rows.features, SparseMatrix)).matrix
    return Rows.concatenate([rows, replace(validation, features=matrix)])
