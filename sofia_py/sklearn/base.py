"""The estimators' base classes: input validation, training sources and fitted state."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from inspect import signature
from numbers import Integral
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, validate_data

from sofia_py.api.arguments import (
    ignore_float_errors,
    rename_settings_in_errors,
    validate_argument,
    validate_optional_argument,
)
from sofia_py.api.libsvm import FilePath
from sofia_py.api.matrices import attach_labels, is_frame, matrix_to_rows, needs_schema
from sofia_py.api.model import Model, load_model
from sofia_py.io.formats.precision import measure_matrix_ranges, validate_float32_resolution
from sofia_py.io.source import MemorySource
from sofia_py.model.model import StoredModel
from sofia_py.runtime.jit.array_types import Doubles
from sofia_py.runtime.threads import use_threads

DEFAULT_MEMORY_BYTES = 1 << 30
# Validation keeps float64, so that an error can quote a value that overflows float32.
_MATRIX_CHECKS: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}


@cache
def _get_parameter_defaults(estimator_type: type) -> dict[str, Any]:
    """Return the default of each parameter, by name. Inspecting a signature takes longer than a small update."""
    return {name: parameter.default for name, parameter in sorted(signature(estimator_type).parameters.items())}


def is_float_matrix(X: Any) -> bool:
    """Return whether `X` is a non-empty 2-D NumPy array of float32 or float64, and not of a subclass."""
    return type(X) is np.ndarray and X.ndim == 2 and X.dtype in (np.float32, np.float64) and X.size > 0


class SofiaEstimator(BaseEstimator):
    """An estimator whose fitted state is a `Model`."""

    model_: Model
    random_state: Any
    threads: int | None
    _is_from_model = False  # An estimator from `from_model` accepts any input that its model accepts.

    @classmethod
    @ignore_float_errors
    def from_model(cls, model: Model | FilePath) -> Self:
        """Return a fitted estimator that wraps a `Model` or a model file.

        Its parameters are the defaults, and matter only if it is fitted again.
        """
        estimator = cls()
        model = model if isinstance(model, Model) else load_model(model)
        estimator._set_model(model)
        estimator._is_from_model, estimator.n_features_in_ = True, model._training_width
        if model.feature_names:
            estimator.feature_names_in_ = np.array(model.feature_names, object)
        return estimator

    def set_params(self, **params: Any) -> Self:
        """Set parameters and return the estimator. `threads` takes effect at once, and the others at the next fit."""
        super().set_params(**params)
        if "threads" in params and hasattr(self, "model_"):
            thread_count = validate_optional_argument("threads", self.threads)
            self.model_ = Model(self.model_._stored_model, self.model_._index_base, thread_count)
        return self

    def _set_model(self, model: Model) -> None:
        """Set the fitted attributes, or raise SofiaError if `model` is of the wrong type for this estimator."""
        self.model_ = model

    def _set_trained_model(self, stored_model: StoredModel, index_base: int = 1) -> None:
        if stored_model.columns.schema is None:
            stored_model = replace(stored_model, dimensionality=self.n_features_in_ + index_base)
        self._is_from_model = False
        self._set_model(Model(stored_model, index_base, self.threads))

    def _validate_parameters(self, *unchecked_names: str) -> SimpleNamespace:
        """Return the parameters, validated except for `unchecked_names`. None is allowed only as a default."""
        estimator_type: type = type(self)
        defaults = _get_parameter_defaults(estimator_type)
        settings = {name: getattr(self, name) for name in defaults}
        if not isinstance(self.random_state, Integral):
            settings["random_state"] = check_random_state(self.random_state).randint(2**31 - 1)
        for name, value in settings.items():
            if name not in unchecked_names and not (value is None and defaults[name] is None):
                settings[name] = validate_argument(name, value)
        return SimpleNamespace(**settings)

    def _validate_fit_input(self, X: Any, y: Any = "no_validation", **checks: Any) -> Any:
        """Return `X`, or `X, y`, validated as by scikit-learn, except that a data frame keeps its column types."""
        if not needs_schema(X):
            return validate_data(self, X, y, **_MATRIX_CHECKS, **checks)
        validate_data(self, X, y, skip_check_array=True, reset=checks.pop("reset", True))
        placeholder = np.zeros((X.shape[0], min(X.shape[1], 1)))
        if isinstance(y, str) and y == "no_validation":
            check_array(placeholder, estimator=self, **checks)
            return X
        return X, check_X_y(placeholder, y, estimator=self, **checks)[1]

    @ignore_float_errors
    def _validate_predict_input(self, X: Any) -> Any:
        check_is_fitted(self)
        has_schema = self.model_._stored_model.columns.schema is not None
        if self._is_from_model:
            return X if has_schema else check_array(X, estimator=self, **_MATRIX_CHECKS)
        if has_schema and not is_frame(X):
            return validate_data(self, X, reset=False, accept_sparse="csr", dtype=None, ensure_all_finite=False)
        return validate_data(self, X, reset=False, skip_check_array=has_schema, **_MATRIX_CHECKS)

    @contextmanager
    def _open_training_source(
        self,
        X: Any,
        y: Any = None,
        initial_model: Model | None = None,
        weights: Doubles | None = None,
        stored_rows: bool | None = True,
        /,
        **argument_names: str,
    ) -> Iterator[MemorySource]:
        """Yield a source of the training rows, in the columns of any `initial_model`, with the thread pool active."""
        with use_threads(self.threads), rename_settings_in_errors(**argument_names):
            if initial_model and initial_model._stored_model.columns.schema:
                rows = initial_model._to_rows(X)
            elif is_frame(X) and not initial_model:
                from sofia_py.api.frames import read_training_frame

                rows = attach_labels(read_training_frame(X, y is not None, stored_rows, weights), y)
            else:
                rows = matrix_to_rows(X, y, initial_model._index_base if initial_model else 1)
                if isinstance(X, np.ndarray):
                    validate_float32_resolution(measure_matrix_ranges(X), "X")
            yield MemorySource(replace(rows, weights=weights), "X")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class SofiaTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, SofiaEstimator):
    """An estimator that transforms rows into float32 features."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
