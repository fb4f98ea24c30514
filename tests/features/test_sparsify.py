import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from sofia_py.features.sparsify import (
    keep_smallest_distances,
    normalize_features,
    shrink_codes,
    sparsify_codes,
    split_dense_codes,
)
from sofia_py.rows.matrix import as_dense, as_sparse

VALUES = st.sampled_from([0, 1, -1, 0.5]) | st.floats(width=32, allow_nan=False, allow_infinity=False)
CODES = arrays(np.float32, st.tuples(st.integers(1, 3), st.integers(1, 200)), elements=VALUES)


@given(CODES, st.sampled_from([0, 0.5, 3]), st.none() | st.integers(1, 210), st.booleans(), st.booleans())
def test_sparsify_matches_stable_sort(codes, threshold, top_k, split, sparse):
    ranks = np.argsort(np.argsort(-np.abs(codes), axis=1, kind="stable"), axis=1)
    expected = np.where((np.abs(codes) >= threshold) & (ranks < (top_k or 999)), codes, 0)
    if split:
        expected = np.hstack([expected, -expected]).clip(0)
    actual = sparsify_codes(
        as_sparse(codes).filter_entries(codes.ravel() != 0) if sparse else codes, threshold, top_k, split
    )
    np.testing.assert_array_equal(as_dense(actual), expected)
    np.testing.assert_array_equal(actual.indices, expected.nonzero()[1])


@given(CODES, st.sampled_from([0, 0.5, 3]), st.none() | st.integers(1, 210), st.booleans())
def test_shrink_subtracts_cutoff(codes, threshold, top_k, split):
    descending = np.pad(-np.sort(-np.abs(codes), axis=1), ((0, 0), (0, 211)))
    cutoffs = np.maximum(descending[:, [top_k or -1]], threshold)
    expected = np.sign(codes) * (np.abs(codes) - cutoffs).clip(0)
    if split:
        expected = np.hstack([expected, -expected]).clip(0)
    actual = shrink_codes(codes, threshold, top_k, split)
    np.testing.assert_array_equal(as_dense(actual), expected)
    np.testing.assert_array_equal(actual.indices, expected.nonzero()[1])


@given(CODES.map(lambda codes: np.abs(codes).clip(0, 1e38)), st.sampled_from([0, 0.5]), st.integers(1, 210))
def test_smallest_distances_match_stable_sort(distances, threshold, top_k):
    ranks = np.argsort(np.argsort(distances, axis=1, kind="stable"), axis=1)
    expected = np.where((distances >= threshold) & (ranks < top_k), distances, 0)
    actual = keep_smallest_distances(distances, threshold, top_k)
    np.testing.assert_array_equal(as_dense(actual), expected)
    assert actual.values.all()


@given(CODES)
def test_normalize_features_handles_full_float32_range(codes):
    norms = np.linalg.norm(codes.astype(np.float64), axis=1, keepdims=True)
    expected = codes / np.where(norms > 0, norms, 1)
    np.testing.assert_allclose(as_dense(normalize_features(sparsify_codes(codes))), expected, rtol=1e-6, atol=1e-37)


@given(CODES)
def test_dense_split_matches_numpy_without_negative_zeros(codes):
    actual = split_dense_codes(codes)
    np.testing.assert_array_equal(actual, np.hstack([codes, -codes]).clip(0))
    assert not np.signbit(actual).any()
