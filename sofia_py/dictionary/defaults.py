"""The defaults that a model derives from its training rows: column scaling, the mapping, and encoder thresholds."""

from dataclasses import replace
from functools import partial

import numpy as np

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.encoders.distance import LocalEncoder
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.steps.base import Step
from sofia_py.features.steps.column_scaling import ColumnHistograms, ScaleColumns
from sofia_py.features.steps.tabular import OneHot
from sofia_py.io.sample import RowSample
from sofia_py.io.source import ValueHandle
from sofia_py.kmeans.training_rows import TrainingRows
from sofia_py.rows.columns import ModelColumns, Tile
from sofia_py.rows.matrix import Matrix, as_float32, get_values
from sofia_py.runtime.errors import mark_setting
from sofia_py.runtime.jit.array_types import Doubles, Ints
from sofia_py.runtime.progress import log

_MAX_ROWS, _MAX_VALUES = 1 << 13, 1 << 17  # The size of the subsample that statistics are estimated from.
_MIN_ROWS = 16
# With fewer centres the clusters are the result, and scaling is linear so that a centre is the mean of its rows.
_MIN_CENTRES_FOR_COMPRESSION = 100
_MAX_KEPT_NONZEROS, MAX_KEPT_COLUMNS = 64, 2048  # Up to these sizes, the default mapping includes the columns.
_MAX_PRODUCT_VECTORS = 256


def fit_automatic_scaling(sample: ValueHandle, columns: ModelColumns, k: int) -> ScaleColumns | None:
    """Return the step that scales columns in clearly different units for `k` centres, or None if they have one unit."""
    if columns.declared_width or not len(columns):  # A matrix file holds vectors.
        return None
    scaling = sample.apply_function(partial(_fit_scaling_to_sample, columns, k >= _MIN_CENTRES_FOR_COMPRESSION))
    if scaling:
        message = f"the columns' units differ, so %d of them are scaled; {mark_setting('no_auto_scale')} disables this"
        log.info(message, len(scaling.columns))
    return scaling


def _fit_scaling_to_sample(columns: ModelColumns, compresses_tails: bool, sample: RowSample) -> ScaleColumns | None:
    rows = sample.rows[_choose_row_indices(sample.rows.features)]
    tile = columns.build_tile(rows, dense=bool(columns.schema))
    vector_columns = np.array([column for group in columns.groups.values() for column in group], np.int64)
    if one_hot := OneHot.from_columns(columns):
        tile, vector_columns = one_hot.transform(tile), one_hot.offsets[vector_columns]
    histograms = ColumnHistograms.from_rows(tile.matrix, rows.weights, vector_columns)
    has_unit_features = bool(columns.schema and (columns.schema.text_columns or len(vector_columns)))
    return histograms.fit_scaling(compresses_tails) if histograms.have_different_units(has_unit_features) else None


def add_default_mapping(feature_map: FeatureMap, rows: TrainingRows, may_keep_columns: bool) -> FeatureMap:
    """Return the map with the local encoder as its default, followed by the columns of `rows` if they are few."""
    column_steps = (
        rows.matrix.apply_function(partial(fit_column_steps, weights=rows.weights)) if may_keep_columns else ()
    )
    return replace(feature_map, default_encoder=LocalEncoder(), column_steps=column_steps)


def fit_column_steps(matrix: Matrix, weights: Doubles | None, compresses_tails: bool = False) -> tuple[Step, ...]:
    """Return the steps that centre and scale the columns for a linear model, or () if there are too many to append."""
    if not 0 < matrix.shape[1] <= MAX_KEPT_COLUMNS:
        return ()
    indices = _choose_row_indices(matrix)
    rows = as_float32(matrix[indices])
    if np.count_nonzero(get_values(rows)) > _MAX_KEPT_NONZEROS * len(rows):
        return ()
    histograms = ColumnHistograms.from_rows(rows, None if weights is None else weights[indices], np.empty(0, np.int64))
    return (histograms.fit_scaling(compresses_tails),)


def estimate_typical_product(rows: TrainingRows, dictionary: Dictionary) -> float | None:
    """Return a lower bound on `compute_typical_product` to 2 digits, from a subset of the rows and vectors."""
    vectors = dictionary.vectors[_choose_row_indices(dictionary.vectors, _MAX_PRODUCT_VECTORS, min_rows=1)]
    product = rows.matrix.apply_function(partial(_compute_typical_product, Dictionary(vectors)))
    return product and float(f"{product:.2g}")


def _compute_typical_product(dictionary: Dictionary, matrix: Matrix) -> float | None:
    rows = matrix[_choose_row_indices(matrix, _MAX_PRODUCT_VECTORS, min_rows=1)]
    return dictionary.compute_typical_product(Tile(as_float32(rows)))


def _choose_row_indices(matrix: Matrix, max_rows: int = _MAX_ROWS, min_rows: int = _MIN_ROWS) -> Ints:
    """Return the ascending indices of a reproducible random subsample of bounded size."""
    rows_within_limit = _MAX_VALUES * len(matrix) // max(get_values(matrix).size, 1)
    count = min(max(rows_within_limit, min_rows), max_rows, len(matrix))
    return np.sort(np.random.default_rng(0).choice(len(matrix), count, replace=False))
