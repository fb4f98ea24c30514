"""The scikit-learn estimators on matrices."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.datasets import load_iris, make_blobs, make_circles
from sklearn.exceptions import ConvergenceWarning
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, ShuffleSplit, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sofia_py import SofiaError, load_model
from sofia_py.dictionary.trainers import TRAINERS
from sofia_py.sklearn import SofiaClassifier, SofiaDictionary, SofiaKMeans, SofiaRegressor

X, y = make_blobs(300, 5, centers=3, random_state=0)
ESTIMATORS = [SofiaKMeans(3), SofiaDictionary(whiten=True), SofiaClassifier(cv=2), SofiaRegressor(cv=2)]


def compute_output(estimator, rows):
    methods = ("transform", "predict_proba", "predict")
    return next(getattr(estimator, name) for name in methods if hasattr(estimator, name))(rows)


def test_kmeans_matches_scikit_learn():
    actual, reference = SofiaKMeans(3, opt_type="batch_kmeans").fit(X), KMeans(3, n_init=3, random_state=0).fit(X)
    order = reference.predict(actual.cluster_centers_.astype(float))
    assert_allclose(actual.cluster_centers_, reference.cluster_centers_[order], atol=1e-5)
    assert_array_equal(order[actual.labels_], reference.labels_)
    assert_allclose(actual.transform(X), reference.transform(X)[:, order], rtol=1e-4)
    assert_allclose([actual.inertia_, actual.score(X[:9])], [reference.inertia_, reference.score(X[:9])], rtol=1e-5)


def test_cluster_centers_include_all_zero_columns():
    rows = np.insert(X, [0, 2, 5], 0, axis=1)
    fitted = SofiaKMeans(3).fit(scipy.sparse.csr_array(rows))
    assert_allclose(fitted.cluster_centers_, np.insert(SofiaKMeans(3).fit(X).cluster_centers_, [0, 2, 5], 0, 1))
    assert_allclose(fitted.transform(rows + 1), cdist(rows + 1, fitted.cluster_centers_), rtol=1e-5)


def test_wide_hashed_matrix_is_not_densified():
    rows = scipy.sparse.csr_array((np.ones(4), [0, 2**32 - 2] * 2, np.arange(5)), (4, 2**32 - 1))
    labels = SofiaKMeans(2).fit_predict(rows)
    assert labels[0] == labels[2] != labels[1] == labels[3]


@pytest.mark.parametrize(("decay", "centre"), [(1, 2.5), (0, 10)])
def test_partial_fit_decays_previous_rows(decay, centre):
    kmeans = SofiaKMeans(1, opt_type="batch_kmeans", decay=decay)
    kmeans.partial_fit(np.zeros((30, 1))).partial_fit(np.full((10, 1), 10))
    assert_allclose(kmeans.cluster_centers_, [[centre]])


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_results_are_independent_of_input_type_and_threads(estimator):
    rows = X.astype(np.float32)
    expected = compute_output(clone(estimator).fit(rows, y), rows)
    assert_array_equal(rows, X.astype(np.float32))
    for converted_rows, threads in (pd.DataFrame(X, columns=list("abcde")), 1), (scipy.sparse.coo_array(X), 3):
        fitted = clone(estimator).set_params(threads=threads).fit(converted_rows, pd.Series(y))
        assert_array_equal(compute_output(pickle.loads(pickle.dumps(fitted)), converted_rows), expected)


@pytest.mark.parametrize("method", TRAINERS.names)
def test_trainer_produces_nonnegative_features(method):
    steps = {} if method in ("random", "samples") else {"iterations": 10}
    features = SofiaDictionary(7, method=method, standardize=True, **steps).fit_transform(X)
    assert features.shape == (300, 7 if method == "kmeans" else 14)
    assert features.min() >= 0 and features.any()


def test_random_state_determines_centres():
    def fit_centres(seed):
        return SofiaKMeans(20, random_state=seed).fit(X).cluster_centers_.tolist()

    assert fit_centres(1) == fit_centres(np.int64(1)) != fit_centres(2)
    assert fit_centres(np.random.RandomState(0)) == fit_centres(np.random.RandomState(0))
    assert fit_centres(None) != fit_centres(None)


@pytest.mark.parametrize(
    "classes",
    [["setosa", "naïve #1:2", ""], ["10", "9", "1e1"], [True, False, False], [-7, 0, 2**40], [2**60 + 1, 2**60, 3]],
)
def test_class_labels_round_trip_through_saved_model(classes, tmp_path):
    labels = np.array(classes)[y]
    fitted = SofiaClassifier(encoder="none").fit(X, labels)
    fitted.model_.save(tmp_path / "model")
    for predictor in fitted, SofiaClassifier.from_model(tmp_path / "model"), load_model(tmp_path / "model"):
        predicted = predictor.predict(X)
        assert predicted.dtype == labels.dtype and predicted.tolist() == labels.tolist()
        assert_array_equal(np.unique(labels)[predictor.predict_proba(X).argmax(axis=1)], labels)


def test_classifier_accepts_categorical_labels():
    iris = load_iris(as_frame=True)
    names = pd.Series(iris.target_names[iris.target], dtype="category")
    assert SofiaClassifier(cv=2).fit(iris.data[::2], names[::2]).score(iris.data[1::2], names[1::2]) > 0.9


def test_parallel_grid_search_tunes_pipeline():
    rows, labels = make_circles(200, noise=0.05, factor=0.5, random_state=0)
    pipeline = make_pipeline(StandardScaler(), SofiaDictionary(20, sparse_output=True), LogisticRegression())
    grid = {"sofiadictionary__gamma": np.array([1e-9, 2, 1e9]), "sofiadictionary__top_k": np.array([20])}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(rows, labels)
    assert search.best_params_["sofiadictionary__gamma"] == 2 and search.best_score_ > 0.95


@pytest.mark.parametrize("estimator_class", [SofiaClassifier, SofiaRegressor])
def test_grid_search_tunes_predictor(estimator_class):
    rows, labels = make_circles(120, noise=0.05, factor=0.5, random_state=0)
    search = GridSearchCV(estimator_class(cv=2), {"encoder": ["none", "rbf"]}, cv=2, error_score="raise").fit(
        rows, labels
    )
    assert search.best_params_ == {"encoder": "rbf"} and search.best_score_ > 0.8


def test_loaded_model_works_in_frozen_estimator():
    trained = SofiaDictionary(10).fit(X)
    frozen = FrozenEstimator(SofiaDictionary.from_model(trained.model_))
    pipeline = make_pipeline(frozen, LogisticRegression()).fit(X[:60], y[:60])
    assert_array_equal(pipeline[0].transform(X), trained.transform(X))
    assert pipeline.score(X, y) > 0.95


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (SofiaKMeans(0), "n_clusters must be an integer"),
        (SofiaKMeans(None), "n_clusters must be an integer"),
        (SofiaKMeans(301), "n_clusters must be at most 300 for 300 rows, got 301"),
        (SofiaKMeans(init_type="k-means++"), "init_type must be one of"),
        (SofiaKMeans(random_state=-1), "random_state must be"),
        (SofiaDictionary(train_nonzeros=2), "^train_nonzeros does not apply to method kmeans"),
        (SofiaDictionary(nonzeros=2, gamma=1), "^nonzeros does not apply to the rbf"),
        (SofiaDictionary(whiten="no"), "whiten must be True or False"),
        (SofiaClassifier(encoder="none", k=3), "^k does not apply to encoder none"),
        (SofiaClassifier(encoder="linear"), "encoder must be one of"),
        (SofiaClassifier(cv=1), "cv must be an integer >= 2"),
        (SofiaRegressor(loss="logistic"), "for SofiaClassifier"),
    ],
    ids=str,
)
def test_invalid_parameter_is_named_in_error(estimator, message):
    with pytest.raises(SofiaError, match=message):
        estimator.fit(X, y)


def test_from_model_rejects_wrong_model_type():
    centres = SofiaKMeans(3).fit(X).model_
    values, classes = (
        estimator_class(encoder="none").fit(X, y).model_ for estimator_class in (SofiaRegressor, SofiaClassifier)
    )
    for estimator_class, model, message in [
        (SofiaClassifier, centres, "has no linear head"),
        (SofiaClassifier, values, "use SofiaRegressor"),
        (SofiaRegressor, classes, "use SofiaClassifier"),
        (SofiaKMeans, values, "not a single dictionary"),
    ]:
        with pytest.raises(SofiaError, match=message):
            estimator_class.from_model(model)
    with pytest.raises(SofiaError, match="requires a classifier"):
        values.predict_proba(X)


def test_insufficient_distinct_rows_warn_and_repeat_centres():
    with pytest.warns(ConvergenceWarning, match="exceeds the 2 distinct rows"):
        fitted = SofiaKMeans(3).fit([[0.0], [5.0], [5.0], [7.0]], sample_weight=[1, 2, 1, 0])
    assert sorted(fitted.cluster_centers_[:2, 0]) == [0, 5]
    assert (len(fitted.cluster_centers_), fitted.labels_.max(), fitted.inertia_) == (3, 1, 0)


def test_sample_and_class_weights_match_scikit_learn():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 1))
    y, weights = X[:, 0] + rng.logistic(size=2000) > 2.5, rng.integers(4, size=2000)
    for options in {"class_weight": "balanced"}, {"class_weight": {True: 5}}:
        actual = SofiaClassifier(encoder="none", loss="logistic", penalty=1e-4, **options).fit(X, y, weights)
        reference = LogisticRegression(**options).fit(X, y, weights)
        assert np.mean(actual.predict(X) != reference.predict(X)) < 0.02 < 0.1 < actual.predict(X).mean()
    actual = SofiaRegressor(encoder="none").fit(X, 10 * (weights > 1), weights)
    assert actual.predict(X).mean() == pytest.approx(np.average(10 * (weights > 1), weights=weights), abs=0.05)


def test_cv_splitter_defines_validation_folds():
    x = np.repeat([[0.0], [1.0]], 20, axis=0) + np.linspace(0, 0.01, 40)[:, None]
    fitted = SofiaRegressor(encoder="none", penalty=1e6, cv=KFold(2)).fit(x, x[:, 0])
    assert fitted.model_._stored_model.info["validation"]["rmse"] == pytest.approx(1, abs=0.02)
    with pytest.raises(ValueError, match="hold out each row once"):
        SofiaRegressor(cv=ShuffleSplit(random_state=0)).fit(x, x[:, 0])


def test_time_series_split_defines_backtests():
    days = np.arange(200.0)
    cv = TimeSeriesSplit(4, test_size=20, gap=5)
    fitted = SofiaRegressor(encoder="none", cv=cv).fit(days[:, None], days**2)
    info = fitted.model_._stored_model.info
    assert [(int(backtest["start"]), backtest["rows"]) for backtest in info["backtests"]] == [
        (test[0], len(test)) for _, test in cv.split(days)
    ]
    errors = [days[test] ** 2 - np.mean(days[train] ** 2) for train, test in cv.split(days)]
    assert info["baselines"]["validation"]["constant"]["rmse"] == pytest.approx(np.mean(np.square(errors)) ** 0.5)
