"""The public `Model` class, which applies a stored model to in-memory data."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from sofia_py.api.arguments import (
    ignore_float_errors,
    rename_settings_in_errors,
    validate_argument,
    validate_index_base,
    validate_optional_argument,
    warn_at_caller,
)
from sofia_py.api.libsvm import FilePath
from sofia_py.api.matrices import is_frame, is_numeric_frame, is_records, matrix_to_rows, to_scipy_csr
from sofia_py.api.small_batches import SmallBatchReader
from sofia_py.features.encoders import ENCODERS
from sofia_py.io.source import MemorySource
from sofia_py.model import files
from sofia_py.model.model import StoredModel
from sofia_py.model.prediction import (
    compute_model_scores,
    get_class_names,
    predict_values,
    require_head,
    validate_prediction_options,
)
from sofia_py.model.records import from_record, to_record
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import as_sparse, stack_rows
from sofia_py.rows.schema import BOOLEAN_CATEGORIES
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import Array
from sofia_py.runtime.threads import limit_blas_threads, use_threads

CLASS_NAMES_KEY = "class names"  # The entry of `StoredModel.info` that lists the original label of each class.
_DTYPE_BY_ARROW_TYPE = {"float": "float32", "double": "float64"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_MAX_SMALL_BATCH_ROWS = 4096  # Less than a block of `MemorySource`, so the batch is the same as it would yield.
_MAX_DENSE_VALUES = 1 << 30  # A fitted model may have a million features, for its bins and reference rows.


@ignore_float_errors
def load_model(path: FilePath, *, zero_based: bool = False) -> Model:
    """Return the `Model` in an archive, or in a text, libsvm or `.npy` file of centres.

    The model takes matrices in which column j is feature j + 1, or feature j if `zero_based`.
    """
    path, index_base = os.fsdecode(path), validate_index_base(zero_based)
    stored_model = files.load_model(path)
    if 0 in stored_model.columns.ids[:1] and not zero_based:
        raise SofiaError(f"{path}: the model uses feature 0, which requires zero-based columns; pass zero_based=True")
    return Model(stored_model, index_base)


class Model:
    """A trained model, from `load_model` or an estimator's `model_`. It is immutable and thread-safe.

    `X` is an array, a sparse matrix or a data frame with n rows. A model that was trained on a table matches a
    frame's columns by name, and also accepts one row as a dict from column names to values, or a list of such dicts.
    Otherwise columns are matched by position.
    """

    def __init__(self, _stored_model: StoredModel, _index_base: int = 1, _threads: int | None = None, /) -> None:
        self._stored_model, self._index_base, self._threads = _stored_model, _index_base, _threads

    @property
    def n_features(self) -> int:
        """The number of input columns, up to the last one that the model uses."""
        columns = self._stored_model.columns
        return len(columns.schema.input_names) if columns.schema else columns.dimensionality - self._index_base

    @property
    def feature_names(self) -> list[str] | None:
        """The names of the input columns, or None unless the model was trained on a table with a header."""
        schema = self._stored_model.columns.schema
        return schema.input_names if schema and schema.has_header else None

    @property
    def classes(self) -> Array | None:
        """A classifier's labels, in the order of `predict_proba`'s columns. None for any other model."""
        head = self._stored_model.head
        if head is None or not head.classes:
            return None
        names = self._stored_model.info.get(CLASS_NAMES_KEY)
        if isinstance(names, list) and len(names) == len(head.classes):
            return np.array(names)
        columns = self._stored_model.columns
        label = columns.schema.label if columns.schema else None
        if not (label and label.categories):
            return head.typed_labels
        if label.categories == BOOLEAN_CATEGORIES:
            return head.typed_labels.astype(bool)
        return np.array(get_class_names(columns, head.classes)).astype(_DTYPE_BY_ARROW_TYPE.get(label.arrow_type, str))

    @ignore_float_errors
    def transform(self, X: Any, *, sparse_output: bool = False) -> Array | csr_array:
        """Return the float32 features that `sofia-map` writes, of shape (n, k), with feature j + 1 in column j.

        The result is a CSR array if `sparse_output`, which a mostly zero result of over 2³⁰ values requires.
        """
        stored_model = self._mapping_model
        is_mostly_zero = stored_model.working_width < stored_model.width
        if not (validate_argument("sparse_output", sparse_output) or is_mostly_zero):
            return self._map_to_array(X, stored_model.transform_dense, stored_model.batch_rows)
        rows = self._to_rows(X)
        if not sparse_output and len(rows) * stored_model.width > _MAX_DENSE_VALUES:
            problem = f"dense output of shape ({len(rows)}, {stored_model.width}) exceeds the limit"
            raise SofiaError(f"{problem} of {_MAX_DENSE_VALUES} values; pass sparse_output=True")
        with self._use_threads(rows, stored_model.batch_rows):
            batches = list(self._map_batches(rows, stored_model.transform_sparse, stored_model.batch_rows))
        features = to_scipy_csr(as_sparse(stack_rows(batches)), 0, stored_model.width)
        return features if sparse_output else features.toarray()

    @ignore_float_errors
    def predict(self, X: Any) -> Array:
        """Return the predicted values or class labels, of shape (n,), as `sofia-predict` does."""
        head, classes = require_head(self._stored_model), self._classes
        if classes is None:
            return head.scores_to_values(self._compute_scores(X))
        return classes[self._predict_class_indices(X)]

    def predict_interval(self, X: Any, level: float = 0.9) -> Array:
        """Return an array of shape (n, 2): the lower and upper bound of each row's prediction interval.

        `level` is the probability that an interval contains the true value, as in `sofia-predict --interval`.
        """
        with rename_settings_in_errors(interval="level"):
            validate_prediction_options(self._stored_model, "this model", level=level)
        return self._map_to_array(X, lambda tile: predict_values(self._stored_model, tile, level)[:, 1:])

    def predict_proba(self, X: Any) -> Array:
        """Return the class probabilities, of shape (n, len(classes)), with columns in the order of `classes`."""
        head = require_head(self._stored_model)
        if not head.classes:
            raise SofiaError("predict_proba requires a classifier, got a regression model")
        return self._map_to_array(X, lambda tile: head.scores_to_probabilities(self._score_tile(tile)))

    @ignore_float_errors
    def with_encoder(
        self,
        encoder: str | None = None,
        *,
        gamma: float | None = None,
        alpha: float | None = None,
        nonzeros: int | None = None,
        l1_penalty: float | None = None,
        threshold: float | None = None,
        top_k: int | None = None,
        split: bool | None = None,
        shrink: bool | None = None,
        unit_length: bool | None = None,
        keep_columns: bool | None = None,
        **flags: Any,
    ) -> Model:
        """Return a model that transforms as `sofia-map` does with these flags; `l1_penalty` is `--lambda`.

        The result cannot predict, because the linear head was trained on the original features.
        """
        for name in flags.keys() - ENCODERS.flags.keys():
            raise TypeError(f"with_encoder() got an unexpected keyword argument {name!r}")
        flags |= {"encoder": encoder, "threshold": threshold, "top_k": top_k, "split": split}
        flags |= {"shrink": shrink, "unit_length": unit_length, "keep_columns": keep_columns}
        flags |= {"gamma": gamma, "alpha": alpha, "nonzeros": nonzeros, "lambda_": l1_penalty}
        with rename_settings_in_errors(lambda_="l1_penalty"):
            settings = {name: validate_optional_argument(name, value) for name, value in flags.items()}
            stored_model = self._stored_model.configure_encoder(**settings)
        return Model(stored_model, self._index_base, self._threads)

    @ignore_float_errors
    def save(self, path: FilePath) -> None:
        """Write the model atomically as an archive that every tool reads, regardless of the extension of `path`."""
        files.save_model(self._stored_model, os.fsdecode(path))

    def __repr__(self) -> str:
        head = self._stored_model.head
        summary = "maps"
        if head is not None:
            summary = f"{len(head.classes)} classes" if head.classes else "regression"
        return f"<sofia_py.Model: {self.n_features} columns, {summary}>"

    def __getstate__(self) -> tuple[Any, ...]:
        """Return the contents of an archive, so that a pickle has no caches and names no internal class."""
        arrays: dict[str, Array] = {}
        return to_record(self._stored_model, "model", arrays), arrays, self._index_base, self._threads

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        record, arrays, self._index_base, self._threads = state
        arrays = {name: np.asarray(array) for name, array in arrays.items()}
        self._stored_model = from_record(record, StoredModel, arrays)

    @cached_property
    def _mapping_model(self) -> StoredModel:
        """The stored model, with the default encoder if it has none."""
        return self._stored_model.configure_encoder()

    @cached_property
    def _small_batch_reader(self) -> SmallBatchReader:
        return SmallBatchReader(self._stored_model.columns, self._index_base, self.n_features)

    @cached_property
    def _classes(self) -> Array | None:
        return self.classes

    @property
    def _training_width(self) -> int:
        """The number of columns in the training data, including any trailing all-zero columns."""
        return max(self.n_features, self._stored_model.dimensionality - self._index_base)

    def _compute_scores(self, X: Any) -> Array:
        require_head(self._stored_model)
        return self._map_to_array(X, self._score_tile)

    def _predict_class_indices(self, X: Any) -> Array:
        decision, head = self._stored_model.decision, require_head(self._stored_model)
        return self._map_to_array(X, lambda tile: decision.predict_classes(head, self._score_tile(tile)))

    def _score_tile(self, tile: Tile) -> Array:
        return compute_model_scores(self._stored_model, tile)

    def _use_threads(self, rows: Rows, batch_rows: int) -> AbstractContextManager[None]:
        """Return the context for `_map_batches`. Starting a thread takes longer than a small batch."""
        return limit_blas_threads() if _is_small_batch(rows, batch_rows) else use_threads(self._threads)

    def _map_batches(self, rows: Rows, function: Callable[[Tile], Any], batch_rows: int) -> Iterator[Any]:
        """Yield `function(tile)` for each batch. Empty input yields one result with no rows and the right width."""
        build_tile = self._stored_model.columns.build_tile
        if not len(rows):
            zero_row = matrix_to_rows(csr_array((1, 1)))
            return iter([function(build_tile(zero_row))[:0]])
        if _is_small_batch(rows, batch_rows):
            return iter([function(build_tile(rows))])
        return MemorySource(rows).map_batches(lambda batch: function(build_tile(batch)), batch_rows)

    @ignore_float_errors
    def _map_to_array(self, X: Any, function: Callable[[Tile], Array], batch_rows: int | None = None) -> Array:
        """Return `function`'s results for `X` in one array, filled batch by batch to halve the peak memory."""
        batch_rows = batch_rows or self._stored_model.scoring_rows
        if (tile := self._small_batch_reader.read_tile(X)) is not None and len(tile) <= batch_rows:
            return function(tile)
        rows, start, results = self._to_rows(X), 0, None
        with self._use_threads(rows, batch_rows):
            for batch_result in self._map_batches(rows, function, batch_rows):
                if results is None:
                    results = np.empty((len(rows), *batch_result.shape[1:]), batch_result.dtype)
                results[start : start + len(batch_result)] = batch_result
                start += len(batch_result)
        assert results is not None
        return results

    def _to_rows(self, X: Any) -> Rows:
        """Return `X` as `Rows`. A sparse matrix, like a file, may omit trailing columns; a dense array may not."""
        schema = self._stored_model.columns.schema
        if is_records(X) or (self.feature_names and isinstance(X, list) and not X):
            if not (schema and schema.has_header):
                raise SofiaError("X must be a matrix, not dict records, because the model's columns have no names")
            from sofia_py.api.frames import read_dict_records

            return read_dict_records(X, schema)
        if schema and (vector := schema.sole_vector_column) and not (is_frame(X) or _has_missing_values(X)):
            rows = matrix_to_rows(X)
            self._stored_model.columns.validate_width(np.shape(X)[1], f"X, as the vector column {vector.name}")
            return rows
        if not schema and is_frame(X) and not is_numeric_frame(X):
            from sofia_py.api.frames import read_vector_frame

            if (vector_rows := read_vector_frame(X, self.n_features)) is not None:
                X = vector_rows.features
        if schema and (is_frame(X) or not schema.has_identity_features or _has_missing_values(X)):
            from sofia_py.api.frames import read_frame_with_schema

            return read_frame_with_schema(X, schema)
        rows = matrix_to_rows(X, index_base=self._index_base)
        width = np.shape(X)[1]
        if width < self.n_features and not issparse(X):
            raise SofiaError(f"X has {width} columns, but the model uses {self.n_features}")
        training_width = self._training_width
        if width > training_width and _has_trailing_nonzeros(rows, training_width + self._index_base):
            if not issparse(X):
                self._stored_model.columns.validate_width(width + self._index_base - 1, "X")
            message = f"X has {width} columns, but the model has {training_width}; the model is padded with zeros"
            warn_at_caller(message)
        return rows


def _is_small_batch(rows: Rows, batch_rows: int) -> bool:
    return len(rows) <= min(batch_rows, _MAX_SMALL_BATCH_ROWS)


def _has_missing_values(X: Any) -> bool:
    """Return whether `X` is an array with a masked, NaN or non-numeric value."""
    if not isinstance(X, np.ndarray):
        return False
    return np.ma.is_masked(X) or X.dtype.kind not in "biuf" or bool(np.isnan(X.min(initial=0)))


def _has_trailing_nonzeros(rows: Rows, first_feature: int) -> bool:
    matrix = rows.to_sparse()
    return bool(matrix.values[matrix.indices >= first_feature].any())


Model.__module__ = "sofia_py"  # Pickles refer to the public import path.
