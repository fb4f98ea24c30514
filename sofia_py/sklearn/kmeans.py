"""`sofia-kmeans` as a scikit-learn clusterer."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from sklearn.base import ClusterMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from sofia_py.api.arguments import ignore_float_errors, rename_settings_in_errors, warn_at_caller
from sofia_py.api.matrices import validate_sample_weight
from sofia_py.api.model import Model
from sofia_py.dictionary.trainers.kmeans import KMeansTrainer
from sofia_py.dictionary.training import train_dictionary_model
from sofia_py.features.dictionary import Dictionary, validate_dictionary_size
from sofia_py.features.distances import choose_task_rows, should_use_row_panels
from sofia_py.features.preprocessing import PreprocessingPlan
from sofia_py.io.read_options import MAX_FEATURE_VALUE
from sofia_py.kmeans.seeding import TooFewRowsError
from sofia_py.kmeans.settings import AUTO
from sofia_py.kmeans.training_rows import TrainingRows, compute_weighted_sum
from sofia_py.model.model import StoredModel
from sofia_py.model.settings_line import get_unscaled_centres
from sofia_py.rows.columns import Tile
from sofia_py.runtime.jit.array_types import Array, Doubles, FloatMatrix, Floats, Ints
from sofia_py.runtime.threads import map_in_order, use_threads
from sofia_py.sklearn.base import DEFAULT_MEMORY_BYTES, SofiaTransformer, is_float_matrix

_ROW_OVERHEAD_BYTES = 64  # An upper bound on what a sample holds per row, besides its values.
_MAX_SERIAL_BLAS_OPERATIONS = 1 << 18  # OpenBLAS uses one thread for a matrix product of this size.


class SofiaKMeans(ClusterMixin, SofiaTransformer):
    """k-means. The parameters are the flags of `sofia-kmeans`, with `n_clusters` for `--k`.

    Fitting sets `cluster_centers_`, `labels_`, `inertia_` and `model_`.
    """

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init_type: str = AUTO,
        opt_type: str = AUTO,
        iterations: int | None = None,
        mini_batch_size: int | None = None,
        l1_lambda: float | None = None,
        l1_epsilon: float = 0.0,
        decay: float = 1.0,
        spherical: bool = False,
        restarts: int = 1,
        fast: bool = False,
        balance: bool = False,
        memory: int = DEFAULT_MEMORY_BYTES,
        threads: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.init_type = init_type
        self.opt_type = opt_type
        self.iterations = iterations
        self.mini_batch_size = mini_batch_size
        self.l1_lambda = l1_lambda
        self.l1_epsilon = l1_epsilon
        self.decay = decay
        self.spherical = spherical
        self.restarts = restarts
        self.fast = fast
        self.balance = balance
        self.memory = memory
        self.threads = threads
        self.random_state = random_state

    @ignore_float_errors
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train new centres, and return the estimator. A row of weight 2 counts as two rows."""
        if is_float_matrix(X) and (matrix := _try_convert_to_float32(X)) is not None:
            return self._train_centres(validate_data(self, matrix, skip_check_array=True), sample_weight, None)
        return self._train_centres(self._validate_fit_input(X), sample_weight, None)

    @ignore_float_errors
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Update the centres as `--model_in` does, and return the estimator. `decay` scales the old rows' weight."""
        if self._is_model_matrix(X) and self._try_direct_update(X, sample_weight):
            return self
        start = getattr(self, "model_", None)
        return self._train_centres(
            self._validate_fit_input(X, reset=start is None or self._is_from_model), sample_weight, start
        )

    @ignore_float_errors
    def predict(self, X: Any) -> Array:
        """Return the index of each row's nearest centre, shape (n,)."""
        return self._assign_rows(X)[0]

    def transform(self, X: Any) -> Array:
        """Return the Euclidean distance from each row to each centre, shape (n, n_clusters)."""
        X, stored = self._validate_predict_input(X), self.model_._stored_model
        dictionary, preprocess = stored.get_single_dictionary(), stored.maps[0].apply_steps
        return self.model_._map_to_array(
            X, lambda tile: np.sqrt(dictionary.compute_squared_distances(preprocess(tile)))
        )

    @ignore_float_errors
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negated weighted sum of squared distances to the nearest centre."""
        squared_distances = self._assign_rows(X)[1]
        return -compute_weighted_sum(squared_distances, validate_sample_weight(sample_weight, len(squared_distances)))

    @property
    def cluster_centers_(self) -> Array:
        """The centres, shape (n_clusters, n_features). Built on access, as the model stores only the used columns."""
        check_is_fitted(self)
        model, vectors = self.model_, Dictionary(get_unscaled_centres(self.model_._stored_model)).dense_vectors
        if model._stored_model.columns.schema:  # A table's centres have a column for each category.
            return vectors.copy()
        width = max(self.n_features_in_, model.n_features)
        validate_dictionary_size(len(vectors), width)
        centres = np.zeros((len(vectors), width), np.float32)
        centres[:, model._stored_model.columns.ids - model._index_base] = vectors
        return centres

    def _create_trainer(self, parameters: SimpleNamespace) -> KMeansTrainer:
        return KMeansTrainer(
            k=parameters.n_clusters,
            seeding=parameters.init_type,
            optimiser=parameters.opt_type,
            iterations=parameters.iterations,
            batch_size=parameters.mini_batch_size,
            l1_radius=parameters.l1_lambda,
            l1_epsilon=parameters.l1_epsilon,
            decay=parameters.decay,
            spherical=parameters.spherical,
            restarts=parameters.restarts,
            fast=parameters.fast,
            balance=parameters.balance,
        )

    def _train_centres(self, X: Any, sample_weight: Any, start: Model | None) -> Self:
        parameters, index_base = self._validate_parameters(), start._index_base if start else 1
        trainer, weights = self._create_trainer(parameters), validate_sample_weight(sample_weight, X.shape[0])
        with self._open_training_source(X, None, start, weights, k="n_clusters") as source:
            initial_model = start._stored_model if start else None
            if initial_model and parameters.spherical:
                initial_model = initial_model.to_spherical()
            plan = PreprocessingPlan(auto_scale=False, unit_rows=parameters.spherical)
            memory, seed = parameters.memory, parameters.random_state
            train = partial(
                train_dictionary_model,
                source,
                plan=plan,
                memory=memory,
                seed=seed,
                start=initial_model,
                may_keep_columns=False,
            )
            try:
                stored = train(trainer)
            except TooFewRowsError as error:
                if not error.distinct_count:
                    raise
                message = f"n_clusters={trainer.k} exceeds the {error.distinct_count} distinct rows, so centres repeat"
                warn_at_caller(message, ConvergenceWarning)
                stored = _repeat_centres(train(replace(trainer, k=error.distinct_count)), trainer.k)
        self._set_trained_model(stored, index_base)
        self._set_labels(X, weights)
        return self

    def _try_direct_update(self, X: Array, sample_weight: Any) -> bool:
        """Update the centres without blocks or a sample, and return True, if `X` needs no more than that."""
        parameters, stored = self._validate_parameters(), self.model_._stored_model
        start, weights = stored.get_single_dictionary(), validate_sample_weight(sample_weight, len(X))
        is_same_problem = (parameters.n_clusters, parameters.spherical) == (len(start), start.is_spherical)
        fits_memory = 3 * len(X) * (4 * X.shape[1] + _ROW_OVERHEAD_BYTES) <= parameters.memory
        if not (is_same_problem and fits_memory and start.counts is not None and (weights is None or weights.all())):
            return False
        matrix = _try_convert_to_float32(X)
        if matrix is None:
            return False
        with self._use_threads_for(matrix), rename_settings_in_errors(k="n_clusters"):
            preprocessed = stored.maps[0].apply_steps(Tile(matrix)).matrix
            rows = replace(TrainingRows.from_matrix(preprocessed, weights), memory=parameters.memory)
            rng = np.random.default_rng(parameters.random_state)
            dictionary = self._create_trainer(parameters).fit(rows, rng, start, lambda _: None)
        dictionary.training.update({"rows": len(X), "sampled rows": len(X), "seed": parameters.random_state})
        stored = replace(stored, maps=(replace(stored.maps[0], dictionary=dictionary),))
        self._set_trained_model(stored, self.model_._index_base)
        self._set_labels(matrix, weights)
        return True

    def _set_labels(self, X: Any, weights: Doubles | None) -> None:
        self.labels_, squared_distances = self._assign_rows(X, is_validated=True)
        self.inertia_ = compute_weighted_sum(squared_distances, weights)

    @classmethod
    def from_model(cls, model: Any) -> Self:
        """Return a fitted estimator for a `Model` or model file, with `n_clusters` set to its number of centres."""
        estimator = super().from_model(model)
        return estimator.set_params(
            n_clusters=estimator._n_features_out,
            spherical=estimator.model_._stored_model.get_single_dictionary().is_spherical,
        )

    def _set_model(self, model: Model) -> None:
        self._n_features_out = len(model._stored_model.get_single_dictionary())
        self.model_ = model

    def _is_model_matrix(self, X: Any) -> bool:
        """Return whether `X` is a float array whose columns are exactly those of the fitted model."""
        if not (is_float_matrix(X) and hasattr(self, "model_")) or hasattr(self, "feature_names_in_"):
            return False
        columns = self.model_._stored_model.columns
        return not columns.schema and X.shape[1] == len(columns) == self.model_.n_features == self.n_features_in_

    def _use_threads_for(self, X: Array) -> AbstractContextManager[None]:
        """Return a context with the thread pool, unless `X` makes one task, which takes less time than the set-up."""
        k, width = self._n_features_out, X.shape[1]
        is_one_task = len(X) <= choose_task_rows(X, k)
        uses_blas = not should_use_row_panels(k, width) and X.size * k > _MAX_SERIAL_BLAS_OPERATIONS
        return nullcontext() if is_one_task and not uses_blas else use_threads(self.threads)

    def _assign_rows(self, X: Any, is_validated: bool = False) -> tuple[Array, Array]:
        """Return each row's nearest centre as int32, and its squared distance, both of shape (n,)."""
        if self._is_model_matrix(X) and (assignments := self._try_direct_assignment(X)):
            return assignments
        X = X if is_validated else self._validate_predict_input(X)
        assign_tile = partial(_assign_tile, self.model_._stored_model)
        labels, squared_distances = self.model_._map_to_array(X, lambda tile: np.column_stack(assign_tile(tile))).T
        return labels.astype(np.int32), squared_distances

    def _try_direct_assignment(self, X: Array) -> tuple[Array, Array] | None:
        """Convert, check and assign each chunk of `X` while it is in cache. Return None if a value is out of range."""
        labels, squared_distances = np.empty(len(X), np.int32), np.empty(len(X), np.float32)
        task_rows = choose_task_rows(X, self._n_features_out)

        def assign_chunk(start: int) -> bool:
            chunk = slice(start, start + task_rows)
            matrix = _try_convert_to_float32(X[chunk])
            if matrix is not None:
                labels[chunk], squared_distances[chunk] = _assign_tile(self.model_._stored_model, Tile(matrix))
            return matrix is not None

        with self._use_threads_for(X):
            is_valid = all(map_in_order(assign_chunk, range(0, len(X), task_rows)))
        return (labels, squared_distances) if is_valid else None


def _try_convert_to_float32(X: Array) -> FloatMatrix | None:
    """Return `X` as contiguous float32, or None if a value is out of range, which the general path then reports."""
    matrix = np.require(X, np.float32, ["C", "A"])
    return matrix if matrix.min() >= -MAX_FEATURE_VALUE and matrix.max() <= MAX_FEATURE_VALUE else None


def _assign_tile(model: StoredModel, tile: Tile) -> tuple[Ints, Floats]:
    return model.get_single_dictionary().assign_rows(model.maps[0].apply_steps(tile))


def _repeat_centres(model: StoredModel, k: int) -> StoredModel:
    """Repeat centres until there are k, as scikit-learn's clusterers do. No row is assigned to a repeat."""
    dictionary = model.get_single_dictionary()
    counts = None if dictionary.counts is None else np.pad(dictionary.counts, (0, k - len(dictionary)))
    repeated = replace(dictionary, vectors=dictionary.vectors[np.arange(k) % len(dictionary)], counts=counts)
    return replace(model, maps=(replace(model.maps[0], dictionary=repeated),))
