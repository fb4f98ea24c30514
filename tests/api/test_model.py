"""The public `Model` class."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from sofia_py import Model, SofiaError, load_model, read_libsvm

CENTRES = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
X = np.random.default_rng(1).normal(size=(50, 4))


@pytest.fixture
def model(tmp_path):
    np.savetxt(tmp_path / "centres.txt", np.column_stack([np.zeros(6), CENTRES]))
    return load_model(tmp_path / "centres.txt")


def test_transform_matches_cpp_tool(golden_directory):
    model = load_model(golden_directory / "centers.txt")
    rows, _ = read_libsvm(golden_directory / "rows.libsvm")
    for name, options in [("", {}), ("_sparsity_2", {"top_k": 2}), ("_threshold_0.01", {"threshold": 0.01})]:
        expected, _ = read_libsvm(golden_directory / f"rbf_0.5{name}.libsvm", n_features=6)
        mapped = model.with_encoder("rbf", gamma=0.5, **options).transform(rows)
        assert_allclose(mapped, expected.toarray(), rtol=1e-3, atol=1e-6)


def test_shrink_and_unit_length_match_numpy(model):
    rows = CENTRES + 0.1
    values = np.exp(-0.01 * cdist(rows, CENTRES, "sqeuclidean"))
    shrunk = np.maximum(values - np.sort(values)[:, [-3]], 0)
    mapped = model.with_encoder(gamma=0.01, top_k=2, shrink=True, unit_length=True).transform(rows)
    assert_allclose(mapped, shrunk / np.linalg.norm(shrunk, axis=1, keepdims=True), atol=1e-4)


@pytest.mark.parametrize(
    "convert_matrix", [np.array, np.asfortranarray, np.ndarray.tolist, pd.DataFrame, scipy.sparse.csc_matrix]
)
def test_transform_accepts_dense_sparse_and_frame_input(model, convert_matrix):
    mapped = model.with_encoder("squared-distance").transform(convert_matrix(X))
    assert mapped.dtype == np.float32
    assert_allclose(mapped, cdist(X, CENTRES, "sqeuclidean"), rtol=1e-5)


def test_transform_preserves_row_order_across_batches(model):
    rows = np.random.default_rng(2).normal(size=(40_000, 4))
    expected, model = np.exp(-0.1 * cdist(rows, CENTRES, "sqeuclidean")), model.with_encoder(gamma=0.1)
    assert_allclose(model.transform(rows), expected, rtol=1e-4)
    assert_allclose(model.transform(rows, sparse_output=True).toarray(), expected, rtol=1e-4)


@pytest.mark.parametrize("encoder", [None, "triangle", "nearest", "soft-threshold", "omp", "sparse-coding"])
def test_sparse_output_equals_dense_output(model, encoder):
    model = model.with_encoder(encoder)
    dense, sparse = model.transform(X), model.transform(X, sparse_output=True)
    sparse.check_format()
    assert dense.any() and sparse.has_canonical_format
    assert_array_equal(sparse.toarray(), dense)
    assert model.transform(X[:0]).shape == (0, dense.shape[1])
    assert model.transform(X[:0], sparse_output=True).shape == (0, dense.shape[1])


def test_model_with_feature_0_requires_zero_based(tmp_path):
    np.savetxt(tmp_path / "centres.txt", CENTRES)
    with pytest.raises(SofiaError, match=r"uses feature 0.*zero_based=True"):
        load_model(tmp_path / "centres.txt")
    model = load_model(tmp_path / "centres.txt", zero_based=True).with_encoder("squared-distance")
    assert model.n_features == 4
    for rows in X, scipy.sparse.csr_array(X):
        mapped = pickle.loads(pickle.dumps(model)).transform(rows)
        assert_allclose(mapped, cdist(X, CENTRES, "sqeuclidean"), rtol=1e-5)


def test_width_mismatch_pads_warns_or_raises(model):
    model, padded = model.with_encoder("squared-distance"), np.column_stack([X, np.zeros(50)])
    with pytest.raises(SofiaError, match="X has 3 columns, but the model uses 4"):
        model.transform(X[:, :3])
    with warnings.catch_warnings(action="error"):
        narrow = model.transform(scipy.sparse.csr_array(X[:, :3]))
        assert_allclose(narrow, model.transform(X * [1, 1, 1, 0]), rtol=1e-5)
        assert_allclose(model.transform(padded), model.transform(X), rtol=1e-5)
    padded[:, 4] = 2
    with pytest.warns(UserWarning, match="X has 5 columns, but the model has 4"):
        assert_allclose(model.transform(scipy.sparse.csr_array(padded)), model.transform(X) + 4, rtol=1e-5)
    with pytest.raises(SofiaError, match="the matrix has 5 columns, but the model has 4"):
        model.transform(padded)


def test_save_and_pickle_preserve_encoder(model, tmp_path):
    model = model.with_encoder("omp", nonzeros=np.int64(2), split=False)
    expected = model.transform(X)
    assert (np.count_nonzero(expected, axis=1) == 2).all()
    model.save(tmp_path / "model")
    pickled = pickle.dumps(model)
    assert b"sofia_py." not in pickled
    for copy in load_model(tmp_path / "model"), pickle.loads(pickled):
        assert isinstance(copy, Model)
        assert_array_equal(copy.transform(X), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.predict(X), "has no linear head"),
        (lambda model: model.predict_proba(X), "has no linear head"),
        (lambda model: model.transform(X * 1e16), r"X\[0, 0\].*1e\+15"),
        (lambda model: model.with_encoder("cosine"), "encoder must be one of rbf"),
        (lambda model: model.with_encoder(gamma=np.nan), "gamma must be a number > 0"),
        (lambda model: model.with_encoder(top_k=2.5), "top_k must be an integer"),
        (lambda model: model.with_encoder("rbf", l1_penalty=1), "^l1_penalty does not apply"),
    ],
)
def test_invalid_calls_raise_sofia_error(model, call, message):
    with pytest.raises(SofiaError, match=message):
        call(model)


def test_model_exposes_only_documented_members(model):
    public = {name for name in dir(model) if not name.startswith("_")}
    assert public == {
        "feature_names",
        "classes",
        "n_features",
        "predict",
        "predict_interval",
        "predict_proba",
        "save",
        "transform",
        "with_encoder",
    }
    assert model.classes is None
