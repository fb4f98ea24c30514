"""`sofia-fit` and `sofia-predict` as a scikit-learn classifier and regressor, with custom cross-validation splits."""

from collections.abc import Sequence
from dataclasses import replace
from inspect import signature
from itertools import pairwise
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.model_selection import check_cv
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets

from sofia_py.api.arguments import ignore_float_errors, validate_optional_argument
from sofia_py.api.matrices import attach_labels, validate_sample_weight
from sofia_py.api.model import CLASS_NAMES_KEY, Model
from sofia_py.evaluation.effects import compute_importances, compute_score_correlations
from sofia_py.evaluation.limits import MAX_RANKED_COLUMNS
from sofia_py.fitting.fit import fit_model
from sofia_py.fitting.result import FitResult
from sofia_py.fitting.settings import CLASS_LOSSES, OBJECTIVE_LOSSES, BacktestWindow, FitSettings
from sofia_py.model.model import StoredModel
from sofia_py.model.prediction import require_head
from sofia_py.rows.block import MAX_CLASSES, Rows
from sofia_py.rows.distinct import hash_rows, mix_hashes
from sofia_py.runtime.errors import SettingError, SofiaError
from sofia_py.runtime.jit.array_types import Array, Doubles, Ints, UInt64s
from sofia_py.runtime.validation import NumberRange
from sofia_py.sklearn.base import DEFAULT_MEMORY_BYTES, SofiaEstimator

Splits = list[tuple[Ints, Ints]]  # The training and validation row indices of each fold.
_SETTING_NAMES = {"folds": "cv", "increasing": "monotonic_cst", "decreasing": "monotonic_cst"}
_UNCHECKED_PARAMETERS = "encoder", "class_weight", "tweedie_power", "quantile", "exposure", "monotonic_cst"


def list_splits(cv: Any, X: Any, labels: Array, groups: Any = None) -> Splits:
    """Return the row indices of each split of `cv`, a scikit-learn splitter or an iterable of splits."""
    splits = check_cv(cv).split(X, labels, groups)
    return [(np.asarray(training), np.asarray(validation)) for training, validation in splits]


def find_backtest_windows(splits: Splits) -> tuple[BacktestWindow, ...]:
    """Return the row ranges of `splits`, latest first, if they are like `TimeSeriesSplit`'s; otherwise return ()."""
    if not all(len(indices) and (np.diff(indices) == 1).all() for split in splits for indices in split):
        return ()
    windows = [BacktestWindow(train[0], train[-1] + 1, test[0], test[-1] + 1) for train, test in splits]
    windows.sort(key=lambda window: -window.validation_start)
    are_disjoint = all(earlier.validation_end <= later.validation_start for later, earlier in pairwise(windows))
    are_causal = all(window.training_end <= window.validation_start for window in windows)
    return tuple(windows) if are_disjoint and are_causal else ()


def compute_fold_indices(splits: Splits, row_count: int) -> Ints:
    """Return the index of the fold that holds out each row, of shape (row_count,)."""
    folds = [validation for _, validation in splits]
    if len(folds) < 2 or not np.array_equal(np.sort(row_indices := np.concatenate(folds)), np.arange(row_count)):
        raise SettingError("cv must hold out each row once in at least 2 folds, or be ordered like TimeSeriesSplit")
    return np.repeat(np.arange(len(folds)), list(map(len, folds)))[np.argsort(row_indices)]


def assign_folds(rows: Rows, folds: Ints) -> Rows:
    """Return `rows` with `folds` as groups. Duplicates are merged and sorted, so weights exactly equal repetition."""
    keys = mix_hashes(mix_hashes(hash_rows(rows.features) + folds.astype(np.uint64)) ^ rows.labels.view(np.uint64))
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    weights = np.bincount(inverse, rows.weights).astype(np.float64)
    retained = first_indices[weights > 0]
    merged_rows = attach_labels(rows[retained], rows.labels[retained])
    return replace(merged_rows, weights=weights[weights > 0], groups=folds[retained].astype(np.uint64))


def encode_groups(groups: Any, row_count: int) -> UInt64s:
    """Return an integer for each row's group, of shape (row_count,)."""
    if (groups := np.asarray(groups)).shape != (row_count,):
        raise SettingError(f"groups must have shape ({row_count},), got {groups.shape}")
    return np.unique(groups.astype(str) if groups.dtype == object else groups, return_inverse=True)[1].astype(np.uint64)


def compute_feature_importances(result: FitResult, width: int) -> Doubles:
    """Return importances of shape (width,) that sum to 1. A date includes its cycles; an unused column has 0."""
    columns, totals = result.model.columns, np.zeros(width)
    index_by_name = {name: j for j, name in enumerate(columns.schema.input_names)} if columns.schema else None
    rows = result.assessment.training_sample.features
    if len(columns) > MAX_RANKED_COLUMNS:
        importances = dict(enumerate(compute_score_correlations(result.model, rows).tolist()))
    else:
        importances = compute_importances(result.model, rows, force=True)
    for column, importance in importances.items():
        index = index_by_name[columns.features[column].column.name] if index_by_name else columns.ids[column] - 1
        totals[index] += importance
    return totals / (totals.sum() or 1)


class _SupervisedEstimator(SofiaEstimator):
    def __init__(
        self,
        *,
        k: int | None = None,
        gamma: float | None = None,
        encoder: str | None = None,
        loss: str | None = None,
        penalty: float | None = None,
        scale: str | None = None,
        cv: Any = None,
        stored_rows: bool | None = None,
        time_budget: float | None = None,
        memory: int = DEFAULT_MEMORY_BYTES,
        threads: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.k = k
        self.gamma = gamma
        self.encoder = encoder
        self.loss = loss
        self.penalty = penalty
        self.scale = scale
        self.cv = cv
        self.stored_rows = stored_rows
        self.time_budget = time_budget
        self.memory = memory
        self.threads = threads
        self.random_state = random_state

    def _train_model(
        self,
        X: Any,
        labels: Array,
        weights: Any,
        groups: Any,
        label_name: Any,
        class_names: Sequence[str] = (),
        **task_settings: Any,
    ) -> StoredModel:
        """Return the fitted model. `class_names` are the original classes if `labels` are codes for them."""
        group_ids = None if groups is None else encode_groups(groups, len(labels))
        splits = None if self.cv is None or np.isscalar(self.cv) else list_splits(self.cv, X, labels, groups)
        windows = find_backtest_windows(splits or [])
        folds = None if splits is None or windows else compute_fold_indices(splits, len(labels))
        parameters = self._validate_parameters(*_UNCHECKED_PARAMETERS, *([] if splits is None else ["cv"]))
        fold_count = parameters.cv
        if splits is not None:
            fold_count = len(splits) if len(splits) > 1 else None
        is_regression = task_settings["task"] == "regress"
        if parameters.loss in (CLASS_LOSSES if is_regression else OBJECTIVE_LOSSES):
            other_estimator = "SofiaClassifier" if is_regression else "SofiaRegressor"
            raise SettingError(f"loss must suit the task, got {parameters.loss!r}, which is for {other_estimator}")
        settings = FitSettings(
            **task_settings,
            encoder="none"
            if parameters.encoder == "none"
            else validate_optional_argument("encoder", parameters.encoder),
            k=parameters.k,
            gamma=parameters.gamma,
            loss=parameters.loss,
            penalty=parameters.penalty,
            scale=parameters.scale,
            folds=fold_count,
            windows=windows,
            time_budget=parameters.time_budget,
            memory=parameters.memory,
            seed=parameters.random_state,
            stored_rows=parameters.stored_rows,
        )
        with self._open_training_source(X, labels, None, weights, settings.stored_rows, **_SETTING_NAMES) as source:
            if group_ids is not None:
                source.rows = replace(source.rows, groups=group_ids)
            if windows:
                source.rows = replace(source.rows, times=np.arange(len(labels), dtype=np.float64))
            if folds is not None:
                source.rows = assign_folds(source.rows, folds)
            if source.schema:
                from sofia_py.api.frames import add_label_column

                source = add_label_column(source, label_name, class_names)
            result = fit_model(source, settings)
            self.feature_importances_ = compute_feature_importances(result, self.n_features_in_)
            return result.model


class SofiaRegressor(RegressorMixin, _SupervisedEstimator):
    """A regressor whose parameters are the flags of `sofia-fit`. Parameters that are None are tuned.

    `exposure` is a column's name or index. `monotonic_cst` has 1 (increasing), -1 or 0 for each column, or is a dict of
    them by column name or index. Fitting sets `model_` and `feature_importances_`.
    """

    def __init__(
        self,
        *,
        k: int | None = None,
        gamma: float | None = None,
        encoder: str | None = None,
        loss: str | None = None,
        tweedie_power: float | None = None,
        quantile: float | None = None,
        exposure: str | int | None = None,
        monotonic_cst: Any = None,
        penalty: float | None = None,
        scale: str | None = None,
        cv: Any = None,
        stored_rows: bool | None = None,
        time_budget: float | None = None,
        memory: int = DEFAULT_MEMORY_BYTES,
        threads: int | None = None,
        random_state: Any = 0,
    ) -> None:
        shared = {name: value for name, value in locals().items() if name in signature(_SupervisedEstimator).parameters}
        super().__init__(**shared)
        self.tweedie_power = tweedie_power
        self.quantile = quantile
        self.exposure = exposure
        self.monotonic_cst = monotonic_cst

    @ignore_float_errors
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Tune and train on `X` of shape (n, d) and numeric `y` of shape (n,), and return the estimator.

        Rows with equal `groups`, of shape (n,), are held out together. A `cv` splitter receives them.
        """
        label_name = getattr(y, "name", None)
        X, labels = self._validate_fit_input(X, y, y_numeric=True, ensure_min_samples=2)
        weights = validate_sample_weight(sample_weight, len(labels))
        settings: dict[str, Any] = {"task": "regress", "tweedie_power": self.tweedie_power, "quantile": self.quantile}
        if self.exposure is not None:
            settings["exposure"] = self._get_column_reference("exposure", self.exposure)
        self._set_trained_model(
            self._train_model(X, labels, weights, groups, label_name, **settings, **self._parse_constraints())
        )
        return self

    def predict(self, X: Any) -> Array:
        """Return the predicted values, of shape (n,)."""
        X = self._validate_predict_input(X)
        return self.model_.predict(X)

    def predict_interval(self, X: Any, level: float = 0.9) -> Array:
        """Return the lower and upper bounds, of shape (n, 2), that contain the label with probability `level`."""
        X = self._validate_predict_input(X)
        return self.model_.predict_interval(X, level)

    def _get_column_reference(self, parameter: str, column: Any) -> str:
        """Return a column's name or zero-based index as `FitSettings` takes it."""
        names = list(getattr(self, "feature_names_in_", ()))
        if isinstance(column, str) and column in names:
            return column
        if column not in NumberRange(0, self.n_features_in_ - 1, is_integer=True):
            expected = f"a column name of X or an index below {self.n_features_in_}"
            raise SettingError(f"{parameter} must refer to {expected}, got {column!r:.40}")
        return names[column] if names else str(column + 1)

    def _parse_constraints(self) -> dict[str, Any]:
        """Return the `increasing` and `decreasing` settings for `monotonic_cst`."""
        constraints = {} if self.monotonic_cst is None else self.monotonic_cst
        if not isinstance(constraints, dict):
            if (shape := np.shape(constraints)) != (self.n_features_in_,):
                raise SettingError(f"monotonic_cst must be a dict or have shape ({self.n_features_in_},), got {shape}")
            constraints = dict(enumerate(constraints))
        settings: dict[str, Any] = {"increasing": (), "decreasing": ()}
        for column, sign in constraints.items():
            reference = self._get_column_reference("monotonic_cst", column)
            if sign not in (-1, 0, 1):
                raise SettingError(f"monotonic_cst must hold -1, 0 or 1, got {sign!r:.40}")
            if sign:
                settings["increasing" if sign > 0 else "decreasing"] += (reference,)
        return settings

    def _set_model(self, model: Model) -> None:
        if require_head(model._stored_model).classes:
            raise SofiaError("model must be a regression model, got a classifier; use SofiaClassifier")
        self.model_ = model


class SofiaClassifier(ClassifierMixin, _SupervisedEstimator):
    """A classifier whose parameters are the flags of `sofia-fit`. Parameters that are None are tuned.

    Fitting sets `classes_`, `model_` and `feature_importances_`.
    """

    def __init__(
        self,
        *,
        k: int | None = None,
        gamma: float | None = None,
        encoder: str | None = None,
        loss: str | None = None,
        penalty: float | None = None,
        scale: str | None = None,
        class_weight: str | dict[Any, float] | None = None,
        cv: Any = None,
        stored_rows: bool | None = None,
        time_budget: float | None = None,
        memory: int = DEFAULT_MEMORY_BYTES,
        threads: int | None = None,
        random_state: Any = 0,
    ) -> None:
        shared = {name: value for name, value in locals().items() if name in signature(_SupervisedEstimator).parameters}
        super().__init__(**shared)
        self.class_weight = class_weight

    @ignore_float_errors
    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Tune and train on `X` of shape (n, d) and numeric or string `y` of shape (n,), and return the estimator.

        Rows with equal `groups`, of shape (n,), are held out together. A `cv` splitter receives them.
        """
        label_name = getattr(y, "name", None)
        X, y = self._validate_fit_input(X, y, ensure_min_samples=2)
        check_classification_targets(y)
        weights = validate_sample_weight(sample_weight, len(y))
        task_settings: dict[str, Any] = {"task": "classify", "class_weight": self.class_weight}
        if isinstance(self.class_weight, dict):
            class_weights = compute_sample_weight(task_settings.pop("class_weight"), y)
            weights = validate_sample_weight(class_weights * (1 if weights is None else weights), len(y))
        # A label that occurs only in zero-weight rows is not a class. The fit ignores those rows and their codes.
        classes = np.unique(y[weights > 0] if weights is not None and weights.any() else y)
        class_codes = np.searchsorted(classes, y).clip(max=len(classes) - 1)
        if not 2 <= len(classes) <= MAX_CLASSES:
            count = "1 class" if len(classes) == 1 else f"{len(classes)} classes"
            raise SofiaError(f"y must have from 2 to {MAX_CLASSES} classes, got {count}")
        if classes.dtype.kind in "iuf" and np.abs(classes.astype(np.float64)).max() < 2**53:
            stored_model = self._train_model(X, y, weights, groups, label_name, **task_settings)
        else:
            # Use the class codes of csv2libsvm: 0 and 1 for two classes, and from 1 for more.
            if len(classes) > 2:
                class_codes += 1
            stored_model = self._train_model(
                X, class_codes, weights, groups, label_name, list(map(str, classes)), **task_settings
            )
            names = classes.tolist() if classes.dtype.kind in "biuf" else classes.astype(str).tolist()
            stored_model = replace(stored_model, info=stored_model.info | {CLASS_NAMES_KEY: names})
        self._set_trained_model(stored_model)
        self.classes_ = classes
        return self

    def predict(self, X: Any) -> Array:
        """Return the predicted class labels, of shape (n,)."""
        X = self._validate_predict_input(X)
        return self.classes_[self.model_._predict_class_indices(X)]

    def predict_proba(self, X: Any) -> Array:
        """Return the calibrated probabilities, of shape (n, len(classes_)), in the order of `classes_`."""
        X = self._validate_predict_input(X)
        return self.model_.predict_proba(X)

    def decision_function(self, X: Any) -> Array:
        """Return scores of shape (n, len(classes_)); for two classes, of shape (n,) and positive for the second."""
        X = self._validate_predict_input(X)
        scores = self.model_._compute_scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def _set_model(self, model: Model) -> None:
        require_head(model._stored_model)
        if model.classes is None:
            raise SofiaError("model must be a classifier, got a regression model; use SofiaRegressor")
        self.model_, self.classes_ = model, model.classes
