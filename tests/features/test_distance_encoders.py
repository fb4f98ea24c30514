"""The distance-based encoders, compared with float64 NumPy."""

import numpy as np
import pytest

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.encoders.base import make_encoder
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import as_dense, as_sparse

DEFINITIONS = {
    "squared-distance": lambda d: d**2,
    "rbf": lambda d: np.exp(-0.3 * d**2),
    "laplacian": lambda d: np.exp(-0.3 * d),
    "triangle": lambda d: np.maximum(0, d.mean(axis=1, keepdims=True) - d),
    "nearest": lambda d: np.eye(d.shape[1])[d.argmin(axis=1)],
}


@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("k", "width"), [(1, 1), (7, 5), (64, 12), (131, 13), (70, 50)])
def test_codes_match_formula(name, sparse, k, width):
    rng = np.random.default_rng(k)
    centres = rng.normal(size=(k, width)).astype(np.float32)
    rows = (rng.normal(size=(90, width)) * (rng.random((90, width)) < 0.6)).astype(np.float32)
    rows[0], rows[1] = 0, centres[-1]
    dictionary = Dictionary(centres)
    encoder = make_encoder(name, dictionary, gamma=0.3 if name in ("rbf", "laplacian") else None)
    tile = Tile(as_sparse(rows).filter_entries(rows.ravel() != 0) if sparse else rows)
    distances = np.linalg.norm(rows.astype(np.float64)[:, None] - centres, axis=2)
    codes = as_dense(encoder.encode_tile(dictionary, tile))
    np.testing.assert_allclose(codes, DEFINITIONS[name](distances), rtol=3e-5, atol=1e-5 * (name == "triangle"))


@pytest.mark.parametrize("name", ["rbf", "laplacian"])
@pytest.mark.parametrize(("gamma", "off_diagonal"), [(1e300, 0), (1e-300, 1)])
def test_extreme_gamma_produces_no_nan(name, gamma, off_diagonal):
    dictionary = Dictionary(np.array([[0], [1e15]], np.float32))
    codes = make_encoder(name, dictionary, gamma=gamma).encode_tile(dictionary, Tile(dictionary.vectors))
    np.testing.assert_array_equal(codes, [[1, off_diagonal], [off_diagonal, 1]])


def test_default_gamma_is_1_for_identical_centres():
    assert make_encoder("rbf", Dictionary(np.ones((3, 2), np.float32))).gamma == 1


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
@pytest.mark.parametrize(("k", "nonzeros"), [(2, 50), (7, 50), (131, 20)])
def test_local_codes_match_formula_at_any_scale(scale, k, nonzeros):
    rng = np.random.default_rng(k)
    centres, rows = rng.normal(size=(k, 5)), rng.normal(size=(90, 5))
    distances = np.square(rows[:, None] - centres).sum(axis=2)
    nearest, cutoff = np.sort(distances)[:, [0, min(nonzeros, k - 1)]].T[:, :, None]
    expected = np.maximum(np.exp(-3 * (distances - nearest) / (cutoff - nearest)) - np.exp(-3), 0)
    dictionary = Dictionary((scale * centres).astype(np.float32))
    encoder = make_encoder("local", dictionary, nonzeros=nonzeros)
    codes = encoder.encode_tile(dictionary, Tile((scale * rows).astype(np.float32)))
    codes.validate_fields()
    np.testing.assert_allclose(as_dense(codes), expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-4)


@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize("gamma", [1e-300, 3, 1e300])
def test_local_codes_have_unit_norm_for_equidistant_centres(k, gamma):
    dictionary = Dictionary(np.eye(k, dtype=np.float32))
    codes = make_encoder("local", dictionary, gamma=gamma).encode_tile(dictionary, Tile(np.zeros((1, k), np.float32)))
    assert np.linalg.norm(codes.values) == pytest.approx(1)
