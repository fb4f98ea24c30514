"""The encoders that use atoms, compared with scikit-learn and float64 NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_matrix
from scipy.special import expit
from sklearn.decomposition import sparse_encode
from sklearn.linear_model import orthogonal_mp

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.encoders.base import make_encoder
from sofia_py.features.encoders.signed import OmpEncoder, SoftThresholdEncoder, SparseCodingEncoder
from sofia_py.features.feature_map import FeatureMap
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import SparseMatrix, as_dense
from sofia_py.runtime.errors import SettingError, SofiaError

SHAPES = [(5, 12), (32, 16), (33, 20), (300, 40)]  # (atoms, columns), below and above the SIMD width.


def make_dense_tile(rows):
    return Tile(np.asarray(rows, np.float32))


def make_sparse_tile(rows):
    csr = csr_matrix(np.asarray(rows, np.float32))
    return Tile(SparseMatrix(csr.indptr.astype(np.int64), csr.indices.astype(np.uint32), csr.data, csr.shape[1]))


parametrize_layout = pytest.mark.parametrize("layout", [make_dense_tile, make_sparse_tile])


def make_problem(k, width, count=41, seed=0):
    """Return vectors of different norms, the same at unit norm, and rows that are nearly half zeros."""
    rng = np.random.default_rng(seed)
    vectors = (rng.standard_normal((k, width)) * rng.uniform(0.1, 10, (k, 1))).astype(np.float32)
    rows = (rng.standard_normal((count, width)) * (rng.random((count, width)) < 0.6)).astype(np.float32)
    return vectors, scale_to_unit_norm(vectors), rows.astype(np.float64)


def scale_to_unit_norm(vectors):
    norms = np.linalg.norm(np.asarray(vectors, np.float64), axis=1, keepdims=True)
    return vectors / np.where(norms > 0, norms, 1)


def encode_rows(encoder, vectors, rows, layout=make_dense_tile):
    codes = encoder.encode_tile(Dictionary(np.asarray(vectors, np.float32)), layout(rows))
    if isinstance(codes, SparseMatrix):
        assert (np.diff(codes.get_row_indices() * codes.width + codes.indices) > 0).all()
        assert (codes.indices < len(vectors)).all()
    return as_dense(codes).astype(np.float64)


def assert_optimal(codes, atoms, rows, penalty, tolerance=1e-4):
    """Assert that the error's gradient cancels the penalty's on active atoms, and is within it on the others."""
    gradients = 2 * (rows - codes @ atoms) @ atoms.T
    slack = tolerance * (np.linalg.norm(rows, axis=1) + abs(codes).sum(axis=1))[:, None]
    assert (np.where(codes != 0, abs(gradients - penalty * np.sign(codes)), abs(gradients) - penalty) <= slack).all()


def make_degenerate_problem(seed, k, width):
    """Return a problem of small integers, which produce ties and zero, repeated, opposite and dependent atoms."""
    rng = np.random.default_rng(seed)
    vectors, rows = rng.integers(-1, 2, (k, width)), rng.integers(-3, 4, (9, width))
    return vectors, scale_to_unit_norm(vectors), rows.astype(np.float64)


@parametrize_layout
@pytest.mark.parametrize(("k", "width"), SHAPES)
@pytest.mark.parametrize("nonzeros", [1, 2, 5])
def test_omp_matches_sklearn(layout, k, width, nonzeros):
    vectors, atoms, rows = make_problem(k, width)
    expected = orthogonal_mp(atoms.T, rows.T, n_nonzero_coefs=nonzeros).T
    np.testing.assert_allclose(encode_rows(OmpEncoder(nonzeros), vectors, rows, layout), expected, atol=1e-4)


@parametrize_layout
def test_omp_matches_float64_residual_pursuit(layout):
    vectors, atoms, rows = make_problem(200, 60)
    expected = np.zeros((len(rows), len(atoms)))
    for row, code in zip(rows, expected):
        selected = []
        for _ in range(20):
            selected.append(abs(atoms @ (row - code @ atoms)).argmax())
            code[selected] = np.linalg.lstsq(atoms[selected].T, row)[0]
    np.testing.assert_allclose(encode_rows(OmpEncoder(20), vectors, rows, layout), expected, atol=1e-4)


@pytest.mark.parametrize("copy_count", [4, 40])
def test_omp_selects_best_atom_below_int16_precision(copy_count):
    vectors, _, rows = make_problem(600 // copy_count, 50, count=150)
    vectors = np.repeat(scale_to_unit_norm(vectors), copy_count, axis=0) + np.random.default_rng(1).normal(
        0, 2e-5, (600, 50)
    )
    atoms, previous_codes = scale_to_unit_norm(vectors.astype(np.float32)), np.zeros((len(rows), 600))
    for nonzeros in range(1, 9):
        codes = encode_rows(OmpEncoder(nonzeros), vectors, rows)
        magnitudes = abs((rows - previous_codes @ atoms) @ atoms.T) / np.linalg.norm(rows, axis=1, keepdims=True)
        np.testing.assert_allclose(magnitudes[(codes != 0) & (previous_codes == 0)], magnitudes.max(axis=1), atol=1e-6)
        previous_codes = codes


@parametrize_layout
def test_omp_stops_at_zero_residual(layout):
    vectors, atoms, _ = make_problem(50, 30)
    true_codes = np.zeros((4, 50))
    true_codes[0, 7], true_codes[2, [1, 40]], true_codes[3, [0, 9, 49]] = -2, (3, 1), (1, -2, 4)
    codes = encode_rows(OmpEncoder(10), vectors, true_codes @ atoms, layout)
    np.testing.assert_array_equal(codes != 0, true_codes != 0)
    np.testing.assert_allclose(codes, true_codes, atol=1e-5)


def test_omp_breaks_ties_by_lowest_index_and_skips_zero_atoms():
    vectors = np.zeros((70, 2))
    vectors[[31, 33, 63]], vectors[[5, 37]] = (1, 0), (0, -1)
    assert np.flatnonzero(encode_rows(OmpEncoder(1), vectors, [[1, 1]])).tolist() == [5]
    assert np.flatnonzero(encode_rows(OmpEncoder(10**9), vectors, [[2, 1]])).tolist() == [5, 31]


@settings(max_examples=200)
@given(st.integers(0, 10**6), st.integers(1, 70), st.integers(1, 8))
def test_unlimited_omp_projects_onto_span(seed, k, width):
    vectors, atoms, rows = make_degenerate_problem(seed, k, width)
    codes = encode_rows(OmpEncoder(1000), vectors, rows)
    assert (np.count_nonzero(codes, axis=1) <= np.linalg.matrix_rank(atoms)).all()
    np.testing.assert_allclose(codes @ atoms, rows @ np.linalg.pinv(atoms, 1e-9) @ atoms, atol=2e-3)


@pytest.mark.parametrize("encoder", [OmpEncoder(6), SparseCodingEncoder(0.5)])
def test_code_is_independent_of_other_rows(encoder):
    vectors, atoms, rows = make_problem(70, 20, count=9)
    rows[1], rows[4] = 0, 3 * atoms[5]
    single_row_codes = np.concatenate([encode_rows(encoder, vectors, [row], make_sparse_tile) for row in rows])
    np.testing.assert_array_equal(encode_rows(encoder, vectors, rows, make_sparse_tile), single_row_codes)


@parametrize_layout
@pytest.mark.parametrize(("k", "width"), SHAPES)
@pytest.mark.parametrize("penalty", [0.01, 0.3, 1, 4])
def test_sparse_codes_satisfy_optimality_conditions(layout, k, width, penalty):
    vectors, atoms, rows = make_problem(k, width)
    assert_optimal(encode_rows(SparseCodingEncoder(penalty), vectors, rows, layout), atoms, rows, penalty, 1e-5)


@parametrize_layout
def test_sparse_codes_match_sklearn_at_half_penalty(layout):
    vectors, atoms, rows = make_problem(100, 30)
    expected = sparse_encode(rows, atoms, algorithm="lasso_lars", alpha=0.5)
    assert np.count_nonzero(expected) > 5 * len(rows)
    np.testing.assert_allclose(encode_rows(SparseCodingEncoder(1.0), vectors, rows, layout), expected, atol=1e-3)


@settings(max_examples=300)
@given(st.integers(0, 10**6), st.integers(1, 100), st.integers(1, 8), st.sampled_from([1e-3, 0.1, 1, 2]))
def test_sparse_codes_are_optimal_with_dependent_atoms(seed, k, width, penalty):
    vectors, atoms, rows = make_degenerate_problem(seed, k, width)
    assert_optimal(encode_rows(SparseCodingEncoder(penalty), vectors, rows), atoms, rows, penalty)


@pytest.mark.parametrize("offset", [3, 30, 1000])
@pytest.mark.parametrize("penalty", [0.01, 1])
def test_sparse_codes_are_optimal_with_nearly_parallel_atoms(offset, penalty):
    """Uncentred data produces such atoms."""
    points = (np.random.default_rng(0).standard_normal((260, 20)) + offset).astype(np.float32)
    vectors, rows = points[:200], points[200:].astype(np.float64)
    assert_optimal(encode_rows(SparseCodingEncoder(penalty), vectors, rows), scale_to_unit_norm(vectors), rows, penalty)


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_codes_scale_linearly_with_rows(scale):
    vectors, _, rows = make_problem(60, 20)
    for unscaled, scaled in (OmpEncoder(5), OmpEncoder(5)), (SparseCodingEncoder(1.0), SparseCodingEncoder(scale)):
        expected = encode_rows(unscaled, vectors, rows)
        np.testing.assert_allclose(encode_rows(scaled, vectors, rows * scale) / scale, expected, atol=1e-5)


@parametrize_layout
@pytest.mark.parametrize(("k", "width"), SHAPES)
@pytest.mark.parametrize("alpha", [0, 0.25, 1.5])
def test_soft_threshold_matches_sklearn_and_numpy(layout, k, width, alpha):
    vectors, atoms, rows = make_problem(k, width)
    expected = sparse_encode(rows, atoms, algorithm="threshold", alpha=alpha)
    np.testing.assert_allclose(encode_rows(SoftThresholdEncoder(alpha), vectors, rows, layout), expected, atol=1e-5)

    feature_map, products = FeatureMap(Dictionary(vectors), SoftThresholdEncoder(alpha)), rows @ atoms.T
    split = np.maximum(0, np.hstack([products, -products]) - alpha)
    np.testing.assert_allclose(as_dense(feature_map.transform_sparse(layout(rows))), split, atol=1e-5)
    np.testing.assert_allclose(feature_map.transform_dense(layout(rows)), split, atol=1e-5)


@parametrize_layout
@pytest.mark.parametrize(("k", "width"), SHAPES)
@pytest.mark.parametrize("nonzeros", [1, 4, 5, 32, 1000])
def test_soft_threshold_returns_requested_nonzero_count(layout, k, width, nonzeros):
    vectors, atoms, rows = make_problem(k, width)
    products = rows @ atoms.T
    alpha = -np.sort(-abs(products))[:, [nonzeros]] if nonzeros < k else 0
    codes = encode_rows(SoftThresholdEncoder(nonzeros=nonzeros), vectors, rows, layout)
    np.testing.assert_allclose(codes, np.sign(products) * np.maximum(abs(products) - alpha, 0), atol=1e-5)
    assert (np.count_nonzero(codes, axis=1) == min(nonzeros, k)).all()


def test_soft_threshold_drops_all_ties_at_threshold():
    codes = encode_rows(SoftThresholdEncoder(nonzeros=2), np.eye(4), [[5, -2, 2, 1], [0, 0, 0, 0], [0, -3, 0, 0]])
    assert codes.tolist() == [[3, 0, 0, 0], [0, 0, 0, 0], [0, -3, 0, 0]]


def test_soft_threshold_rejects_alpha_with_nonzeros():
    with pytest.raises(SettingError, match="not both"):
        make_encoder("soft-threshold", Dictionary(np.eye(2, dtype=np.float32)), alpha=1.0, nonzeros=1)


@parametrize_layout
def test_natural_encoder_applies_sigmoid_to_both_signs(layout):
    vectors, atoms, rows = make_problem(33, 20)
    gains, biases = np.geomspace(0.1, 500, 33, dtype=np.float32), np.linspace(-4, 1, 33, dtype=np.float32)
    dictionary, inputs = Dictionary(vectors, "rbm", gains=gains, biases=biases), rows @ atoms.T * gains
    codes = make_encoder("natural", dictionary).encode_tile(dictionary, layout(rows))
    np.testing.assert_allclose(codes, expit(np.hstack([inputs + biases, biases - inputs])), atol=1e-4)


@pytest.mark.parametrize(
    ("method", "training", "expected"),
    [
        ("random", {}, SoftThresholdEncoder(0.0)),
        ("samples", {}, SoftThresholdEncoder(0.0)),
        ("omp", {"nonzeros": 3}, OmpEncoder(3)),
        ("sparse-coding", {"lambda": 0.2}, SparseCodingEncoder(0.2)),
    ],
)
def test_natural_encoder_resolves_to_training_encoder(method, training, expected):
    dictionary = Dictionary(np.eye(2, dtype=np.float32), method, training=training)
    assert make_encoder("natural", dictionary) == expected


@pytest.mark.parametrize(
    ("method", "training"),
    [
        *(("omp", {"nonzeros": value}) for value in (0, 1.5, np.nan, True, "2", [])),
        *(("sparse-coding", {"lambda": value}) for value in (0, np.nan, np.inf, 10**400, "2", [])),
    ],
)
def test_natural_encoder_rejects_invalid_training_metadata(method, training):
    dictionary = Dictionary(np.eye(2, dtype=np.float32), method, training=training)
    with pytest.raises(SofiaError, match=f"the {method} encoder cannot be used with this model"):
        make_encoder("natural", dictionary)
