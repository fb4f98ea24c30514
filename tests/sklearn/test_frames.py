"""Data frames in the estimators and in `Model`."""

import pickle
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse

from sofia_py import SofiaError, load_model
from sofia_py.sklearn import SofiaClassifier, SofiaDictionary, SofiaKMeans, SofiaRegressor

LINEAR_PARAMETERS = {"encoder": "none", "penalty": 1e-9}


@pytest.fixture(scope="module")
def flats():
    """Return a frame with every column type, and labels that are linear in its columns."""
    rng, count = np.random.default_rng(0), 300
    zone, lift = rng.integers(0, 3, count), rng.random(count) < 0.5
    area, days = rng.normal(80, 10, count).round(1), rng.integers(0, 5, count)
    X = pd.DataFrame(
        {
            "zone": pd.Categorical.from_codes(zone, ["west", "east", "north"]),
            "town": rng.choice(["São Rio", "Bonn", None], count),
            "area": area,
            "floor": pd.array(rng.choice([1, 2, 3, None], count), "Int64"),
            "lift": lift,
            "listed": pd.Timestamp("2024-02-20") + pd.to_timedelta(days, "D"),
            "wait": pd.to_timedelta(rng.integers(0, 9000, count), "s"),
        }
    )
    return X, pd.Series(area + np.array([0, 5, -7])[zone] + 3 * lift + 2 * days, name="price")


@pytest.fixture(scope="module")
def regressor(flats):
    return SofiaRegressor(**LINEAR_PARAMETERS).fit(*flats)


@pytest.mark.parametrize("convert_frame", [pl.from_pandas, pa.table, pd.DataFrame.convert_dtypes])
def test_frame_libraries_give_identical_models(flats, regressor, convert_frame):
    X, y = flats
    expected = regressor.predict(X)
    np.testing.assert_allclose(expected, y, atol=0.05)
    np.testing.assert_array_equal(regressor.predict(convert_frame(X)), expected)
    other = SofiaRegressor(**LINEAR_PARAMETERS).fit(convert_frame(X), pl.Series("price", y))
    np.testing.assert_array_equal(other.predict(X), expected)
    assert list(other.feature_names_in_) == other.model_.feature_names == list(X)
    assert other.n_features_in_ == other.model_.n_features == 7


def test_columns_match_by_name_and_categories_by_value(flats, regressor):
    X, model = flats[0], pickle.loads(pickle.dumps(regressor.model_))
    expected = regressor.predict(X)
    recoded = X.assign(zone=X.zone.cat.reorder_categories(["north", "west", "east"]), extra=1)
    np.testing.assert_array_equal(model.predict(recoded.iloc[:, ::-1]), expected)
    np.testing.assert_array_equal(model.predict(X.astype(object).where(X.notna(), None).to_numpy()), expected)
    assert model.predict(X[:0]).shape == (0,)
    assert np.isfinite(model.predict(X.assign(zone="new", area=None))).all()


@pytest.mark.parametrize(
    ("modify_frame", "message"),
    [
        (lambda X: X.drop(columns="area"), 'required column "area"'),
        (lambda X: X.assign(area=X.town), r'X, row \d+: ".*" in column "area" is not a finite .*; correct the value'),
        (lambda X: X.assign(zone=X.zone.cat.codes), 'column "zone" is a number, but the training data had categories'),
        (lambda X: X.assign(listed=X.area), 'column "listed" is not a date'),
        (lambda X: X.assign(area=X.listed), 'column "area" is not a finite'),
        (lambda X: X.assign(area=np.inf), 'X, row 0: "inf" in column "area"'),
        (lambda X: X.assign(area=[[1]] * len(X)), 'column "area" is not a finite'),
        (lambda X: np.zeros((2, 3)), "X has 3 columns, but the model has 7"),
    ],
)
def test_missing_column_or_changed_type_is_named_in_error(flats, regressor, modify_frame, message):
    with pytest.raises(SofiaError, match=message):
        regressor.model_.predict(modify_frame(flats[0]))


def test_id_column_is_dropped_unless_float():
    X = pd.DataFrame({"row": np.arange(100), "x": np.random.default_rng(0).random(100)})
    with pytest.warns(UserWarning, match='ID columns.*"row".*float') as caught:
        assert SofiaRegressor(**LINEAR_PARAMETERS).fit(X, X.row).score(X, X.row) < 0.2
    assert caught[0].filename == __file__
    assert SofiaRegressor(**LINEAR_PARAMETERS).fit(X.astype(float), X.row).score(X, X.row) > 0.999


def test_mixed_interval_and_period_columns_are_read_as_text():
    rng = np.random.default_rng(0)
    mixed, x = rng.integers(0, 3, 200), rng.random(200)
    X = pd.DataFrame({"mixed": np.array([2, 4, "more"], object)[mixed], "band": pd.cut(x, [0, 0.5, 1])})
    X["month"] = pd.period_range("2020-01", periods=2, freq="M")[mixed % 2]
    y = mixed**2 + (x > 0.5)
    for frame in X, X.set_axis(range(3), axis=1):
        np.testing.assert_allclose(SofiaRegressor(**LINEAR_PARAMETERS).fit(frame, y).predict(frame), y, atol=0.01)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("estimator_class", [SofiaKMeans, SofiaDictionary])
def test_numeric_frame_is_equivalent_to_matrix(estimator_class):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"row": np.arange(90), "x": rng.random(90), "flag": rng.random(90) < 0.5})
    matrix = X.to_numpy(float)
    frame_estimator, matrix_estimator = estimator_class(3).fit(X), estimator_class(3).fit(matrix)
    for rows in X, pl.from_pandas(X), matrix, scipy.sparse.csr_array(matrix):
        np.testing.assert_allclose(
            frame_estimator.transform(rows), matrix_estimator.transform(matrix), rtol=1e-5, atol=1e-4
        )
    assert np.isfinite(frame_estimator.transform(X.assign(x=np.nan))).all()


def test_kmeans_accepts_categories_and_missing_values():
    X = pd.DataFrame({"zone": ["a", "b"] * 20, "x": [0.0, 9.0] * 19 + [0.0, None]})
    clusters = SofiaKMeans(2).fit(X).partial_fit(X)
    assert clusters.predict(X[:2]).tolist() in ([0, 1], [1, 0])
    centres = clusters.cluster_centers_[clusters.predict(X[:1])[0]]
    np.testing.assert_allclose(centres, [1, 0, 0], atol=0.3)
    assert list(clusters.get_feature_names_out()) == ["sofiakmeans0", "sofiakmeans1"]


@pytest.mark.parametrize("as_frame", [False, True])
@pytest.mark.parametrize("estimator_class", [SofiaKMeans, SofiaDictionary, SofiaClassifier, SofiaRegressor])
def test_from_model_restores_input_features(estimator_class, as_frame, tmp_path):
    matrix = np.random.default_rng(0).random((40, 6)) * [1, 1, 1, 1, 1, 0]
    X = pd.DataFrame(matrix, columns=list("abcdef")) if as_frame else matrix
    fitted = estimator_class(**LINEAR_PARAMETERS) if "loss" in estimator_class().get_params() else estimator_class(3)
    fitted.fit(X, np.arange(40) % 2).model_.save(tmp_path / "model")
    loaded = estimator_class.from_model(load_model(tmp_path / "model"))
    assert loaded.n_features_in_ == 6
    assert list(getattr(loaded, "feature_names_in_", [])) == list("abcdef" if as_frame else "")
    method_name = "predict" if hasattr(fitted, "predict") else "transform"
    reordered = X.iloc[:, ::-1] if as_frame else X
    np.testing.assert_array_equal(getattr(loaded, method_name)(reordered), getattr(fitted, method_name)(X))


def test_set_params_changes_threads_after_fit():
    X, thread_ids = np.random.default_rng(0).random((40_000, 4), np.float32), set()
    clusters = SofiaKMeans(50, threads=3).fit(X[:500]).set_params(threads=1)
    threading.setprofile(lambda *_: thread_ids.add(threading.get_ident()))
    try:
        clusters.transform(X)
        assert len(thread_ids) <= 1
        clusters.set_params(threads=3).transform(X)
        assert len(thread_ids) > 1
    finally:
        threading.setprofile(None)


def test_wide_transform_requires_sparse_output_above_limit(monkeypatch):
    directory = Path(__file__).parents[1] / "cli" / "released" / "2"
    X, mapper = pd.read_csv(directory / "orders.csv"), SofiaDictionary.from_model(directory / "blend.npz")
    dense, stored_model = mapper.transform(X), mapper.model_._stored_model
    assert dense.shape == (len(X), len(mapper.get_feature_names_out()))
    scores = dense.astype(float) @ stored_model.head.weights + stored_model.head.biases
    np.testing.assert_allclose(stored_model.head.scores_to_values(scores), mapper.model_.predict(X), rtol=1e-5)
    monkeypatch.setattr("sofia_py.api.model._MAX_DENSE_VALUES", dense.size - 1)
    with pytest.raises(SofiaError, match="pass sparse_output=True"):
        mapper.transform(X)
    np.testing.assert_array_equal(mapper.set_params(sparse_output=True).transform(X).toarray(), dense)
