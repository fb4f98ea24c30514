"""Training of a dictionary model from a source: draw a sample, check memory, fit the preprocessing, train."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from sofia_py.dictionary.defaults import add_default_mapping, estimate_typical_product, fit_automatic_scaling
from sofia_py.dictionary.trainers.base import Trainer
from sofia_py.features.dictionary import Dictionary, reindex_columns
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.preprocessing import PreprocessingPlan, get_one_hot_width
from sofia_py.features.steps.base import Step
from sofia_py.features.steps.column_scaling import ScaleColumns
from sofia_py.features.steps.scaling import Standardize, UnitRows, compute_column_moments, get_dense_tile_rows
from sofia_py.features.steps.tabular import AppendText, OneHot
from sofia_py.io.sample import RowSample
from sofia_py.io.source import MemorySource, Source, ValueHandle
from sofia_py.kmeans.methods import get_sweep_row_limit
from sofia_py.kmeans.training_rows import TrainingRows
from sofia_py.model.model import StoredModel
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns, Tile
from sofia_py.rows.distinct import find_unique_ids
from sofia_py.rows.matrix import (
    Matrix,
    SparseMatrix,
    as_dense,
    as_float32,
    get_values,
    is_float16,
    round_to_float16,
    stack_rows,
)
from sofia_py.rows.schema import Column
from sofia_py.rows.strings import merge_vocabularies
from sofia_py.rows.tf_idf import TfIdf
from sofia_py.runtime.errors import MemoryLimitError, SofiaError, format_memory_requirement, mark_setting, quote_token
from sofia_py.runtime.jit.array_types import Doubles, Ints
from sofia_py.runtime.progress import log
from sofia_py.runtime.threads import map_in_order

_MIN_SAMPLE_ROWS = 10_000  # A sample is not reduced below this size to fit densified rows in memory.
_DOMINANT_VARIANCE_FRACTION = 0.9  # A column with this fraction of the variance determines the clusters alone.


def train_dictionary_model(
    source: Source,
    trainer: Trainer,
    plan: PreprocessingPlan,
    memory: int,
    seed: int,
    start: StoredModel | None = None,
    check_columns: Callable[[ModelColumns], None] = lambda _: None,
    on_stage: Callable[[str, TrainingRows, Dictionary], None] = lambda *_: None,
    may_keep_columns: bool = True,
) -> StoredModel:
    """Return a model with a trained dictionary, continuing from `start` if it is not None.

    `on_stage` receives the dictionary after "initialization" and after "training".
    If `plan` or `trainer` makes passes, `source` must support rereading.
    Unless `may_keep_columns`, the default mapping omits the columns, whose statistics cost more than a small fit.
    """
    # Any step other than rescaling rows could amplify float16 rounding errors.
    allows_float16 = trainer.accepts_float16 and start is None and not plan.densifying_flag
    rng, sample = np.random.default_rng(seed), source.draw_sample_handle(memory, seed, allows_float16)
    columns, row_count, is_complete = sample.apply_function(attrgetter("columns", "row_count", "is_complete"))
    if start is not None:
        start.columns.validate_width(columns.declared_width, source.name)
        columns, feature_map = _extend_model_columns(start, columns)
    elif len(columns) < trainer.min_columns and not get_text_columns(columns):
        raise SofiaError(f"{source.name}: the rows have no features, expected at least {trainer.min_columns}")
    elif not len(columns) and get_text_columns(columns) and (spherical_trainer := trainer.get_spherical_variant()):
        # Cluster pure text by angle. By distance, the centre of smallest norm would attract most documents.
        trainer, plan = spherical_trainer, replace(plan, unit_rows=True)
    dense = sample.apply_function(partial(should_store_dense, columns))
    is_sparse = bool(get_text_columns(columns)) or not (dense or plan.densifying_flag)
    is_sparse |= start is not None and isinstance(start.get_single_dictionary().vectors, SparseMatrix)
    max_vectors = row_count + (len(start.get_single_dictionary()) if start else 0)
    columns = resolve_training_columns(columns, max_vectors, trainer, plan, memory, is_sparse, dense)
    check_columns(columns)
    weights = sample.apply_function(attrgetter("rows.weights"))

    # Fit the preprocessing, and apply it to as many rows as then fit.
    sample_count = sample.apply_function(_count_sample_rows)
    dense = sample.apply_function(partial(should_store_dense, columns))
    indices: Ints | slice = slice(None)
    if is_sparse and trainer.subsamples_sparse_rows and not (start or columns.schema):
        indices = sample.apply_function(partial(select_sweep_rows, trainer.k, seed))
    elif not sample.apply_function(is_float16_sample):
        indices = select_rows_within_memory(sample_count, columns, dense, plan, memory, rng)
    scaling = None
    if start is None:
        if trainer.has_automatic_defaults and plan.auto_scale and not plan.has_steps:
            scaling = fit_automatic_scaling(sample, columns, trainer.k)
        steps = _fit_preprocessing(plan, columns, sample, None if is_complete else source, scaling)
        feature_map = FeatureMap(None, steps=steps)
    if plan.normalize_rows and len(columns):
        warn_if_low_contrast(sample, columns, feature_map.steps, plan)
    preprocess = partial(preprocess_rows, columns, feature_map)
    matrix = sample.map_value(partial(build_training_matrix, preprocess, indices, dense or bool(columns.schema)))
    del sample

    full_source = source if source.is_distributed or matrix.apply_function(len) < row_count else None
    matrix_weights = None if weights is None else weights[indices]
    rows = TrainingRows(
        matrix, row_count, matrix_weights, full_source, preprocess, memory=memory, steps=feature_map.steps
    )
    if columns.schema and plan.auto_scale and not (plan.has_steps or start or scaling):
        warn_if_column_dominates(rows, columns)
    dictionary = trainer.fit(rows, rng, feature_map.dictionary, partial(on_stage, "initialization", rows))
    on_stage("training", rows, dictionary)
    metadata = dictionary.training | {"rows": row_count, "sampled rows": matrix.apply_function(len), "seed": seed}
    if typical_product := estimate_typical_product(rows, dictionary):
        metadata["typical product"] = typical_product
    feature_map = replace(feature_map, dictionary=replace(dictionary, training=metadata))
    if trainer.has_automatic_defaults and start is None:
        feature_map = add_default_mapping(feature_map, rows, may_keep_columns)
    # A sparse matrix may leave its last columns unused, but a model file in another format must include them.
    declared = columns.declared_width + 1 if columns.declared_width >= columns.dimensionality else 0
    return StoredModel(columns, (feature_map,), dimensionality=start.dimensionality if start else declared)


def _extend_model_columns(model: StoredModel, columns: ModelColumns) -> tuple[ModelColumns, FeatureMap]:
    """Return the union of the columns, and the model's map with zeros in new ones, unless its steps fix the columns."""
    dictionary, feature_map = model.get_single_dictionary(), model.maps[0]
    if feature_map.steps not in ((), (UnitRows(),)):
        return model.columns, feature_map
    ids = find_unique_ids(np.concatenate([model.columns.ids, columns.ids]))
    vectors = reindex_columns(dictionary.vectors, model.columns.ids, ids)
    vocabularies = [source.vocabulary for source in (model.columns, columns) if source.vocabulary]
    columns = replace(
        columns, ids=ids, schema=None, vocabulary=merge_vocabularies(vocabularies) if vocabularies else None
    )
    positions = np.searchsorted(ids, model.columns.ids)
    column_steps = tuple(
        replace(step, columns=positions[step.columns]) if isinstance(step, ScaleColumns) else step
        for step in feature_map.column_steps
    )
    return columns, replace(feature_map, dictionary=replace(dictionary, vectors=vectors), column_steps=column_steps)


def _count_sample_rows(sample: RowSample) -> int:
    return len(sample.rows)


def get_text_columns(columns: ModelColumns) -> list[Column]:
    """Return the free-text columns of a table, or [] if there is no schema."""
    return columns.schema.text_columns if columns.schema else []


def should_store_dense(columns: ModelColumns, sample: RowSample) -> bool:
    """Return whether the training matrix should be dense."""
    rows = sample.rows.features
    if one_hot := OneHot.from_columns(columns):
        return not isinstance(one_hot.transform(columns.build_tile(sample.rows[:1])).matrix, SparseMatrix)
    return not isinstance(rows, SparseMatrix) or columns.is_dense_faster(len(rows), len(rows.values))


def is_float16_sample(sample: RowSample) -> bool:
    return is_float16(sample.rows.features)


def resolve_training_columns(
    columns: ModelColumns,
    row_count: int,
    trainer: Trainer,
    plan: PreprocessingPlan,
    memory: int,
    is_sparse: bool,
    dense: bool,
) -> ModelColumns:
    """Return the model's columns. Raise `MemoryLimitError` if training on them would exceed `memory` bytes."""
    first_id = int(columns.ids.min(initial=1))
    # A row's mean must include the pixels that are 0 in every training row.
    fills_gaps = plan.normalize_rows and not (columns.schema or columns.vocabulary)
    width = columns.dimensionality - first_id if fills_gaps else get_one_hot_width(columns)
    text_width = sum(TfIdf.from_column(column).width for column in get_text_columns(columns))
    errors = [
        _catch_memory_error(plan.check_memory, width, memory),
        _catch_memory_error(check_densified_memory, row_count, width, bool(text_width), dense, plan, memory),
        _catch_memory_error(trainer.check_memory, row_count, width + text_width, memory, is_sparse),
    ]
    if any(errors):  # Report the largest requirement, so that meeting it satisfies all of them.
        raise max(filter(None, errors), key=attrgetter("required_bytes"))
    return replace(columns, ids=np.arange(first_id, first_id + width, dtype=np.uint32)) if fills_gaps else columns


def _catch_memory_error(check: Callable[..., None], *arguments: Any) -> MemoryLimitError | None:
    try:
        check(*arguments)
    except MemoryLimitError as error:
        return error
    return None


def check_densified_memory(
    row_count: int, width: int, has_text: bool, dense: bool, plan: PreprocessingPlan, memory: int
) -> None:
    """Raise `MemoryLimitError` if `plan` densifies sparse rows and too few of them would then fit."""
    min_rows = min(row_count, _MIN_SAMPLE_ROWS)
    required_bytes = 3 * _get_dense_row_bytes(width, has_text) * min_rows
    if plan.densifying_flag and not dense and required_bytes > memory:
        raise MemoryLimitError(
            f"{plan.densifying_flag} makes these sparse rows dense: {min_rows} rows of {width} columns "
            f"require {format_memory_requirement(required_bytes)}; {mark_setting('unit_rows')} keeps rows sparse",
            required_bytes,
        )


def _get_dense_row_bytes(width: int, has_text: bool) -> int:
    """Return the bytes of a dense row. Next to text features, each value also has an index."""
    return max(width, 1) * (8 if has_text else 4)


def select_sweep_rows(k: int, seed: int, sample: RowSample) -> Ints | slice:
    """Return the indices of the sparse rows that k-means will use. Dropping the rest frees memory for the centres."""
    row_count, max_rows = len(sample.rows), get_sweep_row_limit(k, sample.rows.features)
    if row_count <= max_rows:
        return slice(None)
    return np.sort(np.random.default_rng(seed).choice(row_count, max_rows, replace=False))


def select_rows_within_memory(
    row_count: int, columns: ModelColumns, dense: bool, plan: PreprocessingPlan, memory: int, rng: np.random.Generator
) -> Ints | slice:
    """Return the indices of as many rows as fit in a third of `memory` bytes, if they will be dense."""
    flag, width = None if dense else plan.densifying_flag, get_one_hot_width(columns)
    row_bytes = _get_dense_row_bytes(width, bool(get_text_columns(columns)))
    max_rows = memory // 3 // row_bytes
    reason = f"{flag} makes these sparse rows dense" if flag else "the rows are stored dense"
    if dense and not max_rows:
        min_rows = min(row_count, _MIN_SAMPLE_ROWS)
        requirement = format_memory_requirement(3 * row_bytes * min_rows)
        raise SofiaError(f"{reason}: {min_rows} rows of {width} columns require {requirement}")
    if max_rows < row_count and (dense or flag):
        log.info(f"%s, so {mark_setting('memory')} limits training to a uniform sample of %d", reason, max_rows)
        return np.sort(rng.choice(row_count, max_rows, replace=False))
    if flag:
        log.info("%s: %d × %d values take %dM", reason, row_count, width, -(-row_count * row_bytes >> 20))
    return slice(None)


def _fit_preprocessing(
    plan: PreprocessingPlan,
    columns: ModelColumns,
    sample: ValueHandle,
    full_source: Source | None,
    scaling: Step | None,
) -> tuple[Step, ...]:
    """Fit the preprocessing steps to `full_source`, or to `sample` if it is None."""
    text_step = sample.apply_function(_fit_text_step) if get_text_columns(columns) else None
    if full_source:
        return plan.fit(full_source, columns, text_step, scaling)
    return sample.apply_function(partial(_fit_steps_to_sample, plan, columns, text_step, scaling))


def _fit_steps_to_sample(
    plan: PreprocessingPlan, columns: ModelColumns, text: Step | None, scaling: Step | None, sample: RowSample
) -> tuple[Step, ...]:
    return plan.fit(MemorySource(sample.rows), columns, text, scaling)


def _fit_text_step(sample: RowSample) -> AppendText:
    assert sample.rows.documents
    return AppendText.from_documents(get_text_columns(sample.columns), sample.rows.documents.subsample_rows())


def preprocess_rows(columns: ModelColumns, feature_map: FeatureMap, rows: Rows, dense: bool | None = None) -> Tile:
    """Return `rows` in the model's columns, after the steps of `feature_map`."""
    return feature_map.apply_steps(columns.build_tile(rows, dense))


def build_training_matrix(
    preprocess: Callable[..., Tile], indices: Ints | slice, dense: bool, sample: RowSample
) -> Matrix:
    """Return the preprocessed rows `indices` of `sample` as one matrix."""
    rows = sample.rows[indices]
    if is_float16_sample(sample):
        return _preprocess_in_place(preprocess, rows)
    first_row = rows[:1]
    first_output = preprocess(first_row, dense).matrix
    if first_output is first_row.features:  # Preprocessing is the identity, so no copy is needed.
        return rows.features
    if isinstance(first_output, SparseMatrix):
        nonzeros = max(len(first_output.values), int(rows.estimate_row_bytes().mean()) // 8)
        batch_rows = min(get_dense_tile_rows(nonzeros), 1 << 14)
    else:
        batch_rows = get_dense_tile_rows(first_output.shape[1])
    tiles = map_in_order(partial(preprocess, dense=dense), rows.iter_batches(batch_rows))
    return stack_rows([tile.matrix for tile in tiles])


def _preprocess_in_place(preprocess: Callable[..., Tile], rows: Rows) -> Matrix:
    """Preprocess float16 rows in place. They are the sample's own copy, and preprocessing can only rescale them."""

    def rescale_batch(batch: Rows) -> bool:
        floats = replace(batch, features=as_float32(batch.features))
        scaled = preprocess(floats, dense=True).matrix
        if scaled is not floats.features:
            round_to_float16(as_dense(scaled), get_values(batch.features))
        return scaled is not floats.features

    batches = rows.iter_batches(get_dense_tile_rows(rows.features.shape[1]))
    if rescale_batch(next(batches)):
        list(map_in_order(rescale_batch, batches))
    return rows.features


def warn_if_low_contrast(
    sample: ValueHandle, columns: ModelColumns, steps: tuple[Step, ...], plan: PreprocessingPlan
) -> None:
    """Log a warning if `normalize_epsilon` is more than twice the mean variance within a row."""
    preceding_steps = tuple(step for step in steps if isinstance(step, OneHot | Standardize))
    variance = sample.apply_function(partial(_compute_mean_row_variance, preceding_steps, columns))
    if 0 < variance < plan.normalize_epsilon / 2:
        log.warning(
            f"{mark_setting('normalize_epsilon')} %.3g dominates the row variance %.3g; try %.1g",
            *(plan.normalize_epsilon, variance, variance / 100),
        )


def _compute_mean_row_variance(steps: tuple[Step, ...], columns: ModelColumns, sample: RowSample) -> float:
    max_rows = min(1000, get_dense_tile_rows(get_one_hot_width(columns)))
    stride = -(-len(sample.rows) // max_rows)
    rows = sample.rows[np.arange(0, len(sample.rows), stride)]
    return as_dense(preprocess_rows(columns, FeatureMap(None, steps=steps), rows).matrix).var(1, np.float64).mean()


def warn_if_column_dominates(rows: TrainingRows, columns: ModelColumns) -> None:
    """Log a warning if one column has nearly all the variance, as a table's columns rarely share a unit."""
    variances = rows.subsample_rows(1000).matrix.apply_function(_compute_column_variances)
    max_variance = variances[: get_one_hot_width(columns)].max(initial=0)
    has_several_columns = len(columns) + len(get_text_columns(columns)) > 1
    if has_several_columns and max_variance > _DOMINANT_VARIANCE_FRACTION * variances.sum():
        column_ends = np.maximum(columns.level_counts, 1).cumsum()
        name = columns.names[np.searchsorted(column_ends, variances.argmax(), "right")]
        log.warning(
            f"column %s has %.0f%% of the variance and dominates distances; use {mark_setting('standardize')}",
            *(quote_token(name.encode()), 100 * variances.max() / variances.sum()),
        )


def _compute_column_variances(matrix: Matrix) -> Doubles:
    return compute_column_moments(matrix).variance
