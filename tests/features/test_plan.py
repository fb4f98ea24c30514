import numpy as np
import pytest
from scipy.linalg import fractional_matrix_power
from sklearn.preprocessing import StandardScaler, normalize

from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.preprocessing import PreprocessingPlan
from sofia_py.features.steps.scaling import Moments, compute_column_moments
from sofia_py.io.formats.npy import make_matrix_rows
from sofia_py.io.source import MemorySource
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.matrix import SparseMatrix, as_dense, as_sparse

parametrize_layout = pytest.mark.parametrize("dense", [True, False])


def make_correlated_rows(count=40_000, width=6):
    """Return enough rows for several batches, whose means differ."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((count, width)) * np.geomspace(0.05, 20, width) @ rng.normal(size=(width, width))
    return (rows + np.linspace(0, 9, count)[:, None]).astype(np.float32).astype(np.float64)


def preprocess_rows(matrix, dense=True, **flags):
    rows = make_matrix_rows(np.asarray(matrix, np.float32), np.zeros(len(matrix)))
    columns = ModelColumns(np.arange(1, len(matrix[0]) + 1, dtype=np.uint32))
    steps = PreprocessingPlan(**flags).fit(MemorySource(rows), columns)
    return FeatureMap(None, steps=steps).apply_steps(columns.build_tile(rows, dense)).matrix


def normalize_contrast(rows, epsilon):
    return (rows - rows.mean(axis=1, keepdims=True)) / np.sqrt(rows.var(axis=1, keepdims=True) + epsilon)


def whiten_rows(rows, epsilon):
    covariance = np.cov(rows.T, bias=True) + epsilon * np.eye(rows.shape[1])
    return (rows - rows.mean(axis=0)) @ fractional_matrix_power(covariance, -0.5)


@parametrize_layout
@pytest.mark.parametrize("epsilon", [1e-5, 0.1, 10])
def test_whitened_rows_have_expected_covariance(dense, epsilon):
    rows = make_correlated_rows()
    variances, axes = np.linalg.eigh(np.cov(rows.T, bias=True))
    actual = preprocess_rows(rows, dense, whiten=True, whiten_epsilon=epsilon).astype(np.float64)
    expected = axes * (variances / (variances + epsilon)) @ axes.T
    np.testing.assert_allclose(np.cov(actual.T, bias=True), expected, atol=1e-4)
    np.testing.assert_allclose(actual, whiten_rows(rows, epsilon), atol=1e-3)


@parametrize_layout
def test_standardize_matches_sklearn_on_constant_and_offset_columns(dense):
    rows = make_correlated_rows()
    rows[:, 0], rows[:, 1] = np.float32(0.1), 10**7 + np.arange(len(rows)) % 3
    expected = StandardScaler().fit_transform(rows)
    np.testing.assert_allclose(preprocess_rows(rows, dense, standardize=True), expected, atol=1e-5)


@parametrize_layout
def test_normalize_rows_matches_formula(dense):
    rows = make_correlated_rows(100)
    np.testing.assert_allclose(
        preprocess_rows(rows, dense, normalize_rows=True), normalize_contrast(rows, 10), atol=1e-5
    )


def test_constant_row_normalizes_to_zero_without_epsilon():
    assert not preprocess_rows([[0.1] * 7, [0] * 7], normalize_rows=True, normalize_epsilon=0).any()


@parametrize_layout
def test_unit_rows_matches_sklearn_and_preserves_layout(dense):
    rows = make_correlated_rows(100)
    rows[3] = 0
    tiny = rows.copy()
    tiny[4] *= 1e-30
    actual = preprocess_rows(tiny, dense, unit_rows=True)
    assert isinstance(actual, SparseMatrix) != dense
    np.testing.assert_allclose(as_dense(actual), normalize(rows), atol=1e-6)


def test_step_is_fitted_to_output_of_previous_step():
    rows = make_correlated_rows()
    expected = normalize(whiten_rows(normalize_contrast(StandardScaler().fit_transform(rows), 0.5), 0.1))
    flags = dict.fromkeys(["standardize", "normalize_rows", "whiten", "unit_rows"], True)
    np.testing.assert_allclose(preprocess_rows(rows, normalize_epsilon=0.5, **flags), expected, atol=1e-4)


@parametrize_layout
def test_column_moments_match_numpy(dense):
    rows = make_correlated_rows(400_000).astype(np.float32)
    rows[rows < 5], rows[:, 0] = 0, 0.1
    moments = compute_column_moments(rows if dense else as_sparse(rows).filter_entries(rows.ravel() != 0))
    np.testing.assert_allclose(moments.mean, rows.mean(axis=0, dtype=np.float64))
    np.testing.assert_allclose(moments.variance, rows.var(axis=0, dtype=np.float64))
    halves = Moments.from_values(rows[:99, 1]) + Moments.from_values(rows[99:, 1])
    assert halves.variance == pytest.approx(moments.variance[1])
