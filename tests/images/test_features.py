import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import orthogonal_mp

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.steps.scaling import NormalizeRows, Whiten
from sofia_py.images.batch import ImageBatch
from sofia_py.images.features import ImageFeatureExtractor
from sofia_py.images.patches import PixelDescriptor, SiftDescriptor
from sofia_py.images.pooling import PoolingSettings
from sofia_py.model.model import StoredModel
from sofia_py.rows.columns import ModelColumns
from sofia_py.runtime.errors import SettingError, SofiaError


def make_model(width, k, whiten=True, **flags):
    rng = np.random.default_rng(0)
    mean, matrix = rng.normal(0, 0.2, width), rng.normal(0, width**-0.5, (width, width))
    steps = (NormalizeRows(), Whiten(mean.astype("f4"), matrix.astype("f4"))) if whiten else ()
    feature_map = FeatureMap(Dictionary(rng.standard_normal((k, width), "f4")), steps=steps)
    return StoredModel(ModelColumns(np.arange(1, width + 1, dtype="u4")), (feature_map,)).configure_encoder(**flags)


def make_random_pixels(*shape):
    return np.random.default_rng(1).integers(0, 256, shape, np.uint8)


def extract_features(extractor, pixels):
    return np.concatenate(
        [extractor(job) for job in extractor.split_into_jobs([ImageBatch.from_arrays(pixels, None, "test")])]
    )


def split_by_sign(codes):
    return np.maximum(np.hstack([codes, -codes]), 0)


def soft_threshold(rows, centres, alpha=0.25):
    products = rows @ normalise_rows(centres).T
    return np.sign(products) * np.maximum(abs(products) - alpha, 0)


def normalise_rows(centres):
    return centres / np.linalg.norm(centres, axis=1, keepdims=True)


def compute_distances(rows, centres):
    return np.linalg.norm(rows[:, None] - centres, axis=2)


def keep_top_k(codes, count):
    return np.where(abs(codes) >= np.sort(abs(codes))[:, [-count]], codes, 0)


def compute_expected_features(model, pixels, encode, size, stride=1, grids=(2,), pool=np.mean):
    """Return the pooled features from a reference implementation in float64."""
    feature_map, features = model.maps[0], []
    for image in pixels.astype(float):
        tops, lefts = (range(0, length - size + 1, stride) for length in image.shape[:2])
        rows = np.array([image[t : t + size, u : u + size].ravel() for t in tops for u in lefts])
        if feature_map.steps:
            rows = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 10)
            rows = (rows - feature_map.steps[1].mean) @ feature_map.steps[1].matrix
        codes = encode(rows, feature_map.dictionary.vectors.astype(float)).reshape(len(tops), len(lefts), -1)
        for grid in grids:
            row_bounds, column_bounds = (np.ceil(np.arange(grid + 1) * n / grid).astype(int) for n in codes.shape[:2])
            for (a, b), (c, d) in itertools.product(itertools.pairwise(row_bounds), itertools.pairwise(column_bounds)):
                cell = codes[a:b, c:d]
                features.append(pool(cell, axis=(0, 1)) if cell.size else np.zeros(codes.shape[2]))
    return np.reshape(features, (len(pixels), -1))


SOFT = {"encoder": "soft-threshold"}
ENCODERS = {
    "fused": (SOFT, lambda x, c: split_by_sign(soft_threshold(x, c))),
    "unsplit": (SOFT | {"split": False}, soft_threshold),
    "top-k": (SOFT | {"top_k": 3}, lambda x, c: split_by_sign(keep_top_k(soft_threshold(x, c), 3))),
    "nonzeros": (
        SOFT | {"nonzeros": 4},
        lambda x, c: split_by_sign(soft_threshold(x, c, np.sort(abs(x @ normalise_rows(c).T))[:, [-5]])),
    ),
    "omp": (
        {"encoder": "omp", "nonzeros": 3},
        lambda x, c: split_by_sign(orthogonal_mp(normalise_rows(c).T, x.T, n_nonzero_coefs=3).T),
    ),
    "triangle": (
        {"encoder": "triangle"},
        lambda x, c: np.maximum(compute_distances(x, c).mean(1, keepdims=True) - compute_distances(x, c), 0),
    ),
    "nearest": ({"encoder": "nearest"}, lambda x, c: np.eye(len(c))[compute_distances(x, c).argmin(1)]),
}


@pytest.mark.parametrize("pool", [np.mean, np.max])
@pytest.mark.parametrize("name", ENCODERS)
def test_pooling_matches_numpy_for_every_encoder(name, pool):
    flags, encode = ENCODERS[name]
    model, pixels = make_model(27, 37, **flags), make_random_pixels(3, 12, 15, 3)
    actual = extract_features(ImageFeatureExtractor(model, PoolingSettings((1, 2, 4), pool is np.max)), pixels)
    np.testing.assert_allclose(
        actual, compute_expected_features(model, pixels, encode, 3, 1, (1, 2, 4), pool), atol=2e-5
    )


@settings(max_examples=60)
@given(
    size=st.integers(1, 5),
    margins=st.tuples(st.integers(0, 9), st.integers(0, 9)),
    channels=st.integers(1, 4),
    stride=st.integers(1, 4),
    k=st.integers(1, 70),
    grids=st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple),
    pool=st.sampled_from([np.mean, np.max]),
    whiten=st.booleans(),
    name=st.sampled_from(["fused", "unsplit"]),
)
def test_any_geometry_matches_numpy(size, margins, channels, stride, k, grids, pool, whiten, name):
    flags, encode = ENCODERS[name]
    model = make_model(size * size * channels, k, whiten, **flags)
    pixels = make_random_pixels(2, size + margins[0], size + margins[1], channels) / 64
    actual = extract_features(
        ImageFeatureExtractor(model, PoolingSettings(grids, pool is np.max), stride=stride), pixels
    )
    np.testing.assert_allclose(
        actual, compute_expected_features(model, pixels, encode, size, stride, grids, pool), atol=2e-5
    )


@pytest.mark.parametrize("pool", [np.mean, np.max])
@pytest.mark.parametrize("shape", [(2, 96, 96, 2), (1, 150, 140, 2)], ids=["norb", "several chunks"])
def test_two_channel_images_on_five_by_five_grid_match_numpy(shape, pool):
    model, pixels = make_model(72, 40, **SOFT), make_random_pixels(*shape)
    actual = extract_features(ImageFeatureExtractor(model, PoolingSettings((5,), pool is np.max)), pixels)
    assert actual.shape == (len(pixels), 25 * 80)
    np.testing.assert_allclose(
        actual, compute_expected_features(model, pixels, ENCODERS["fused"][1], 6, 1, (5,), pool), atol=2e-5
    )


def test_column_absent_from_model_contributes_to_distances():
    full_model, pixels = make_model(9, 5, False, encoder="triangle"), make_random_pixels(2, 6, 6, 1) / 255
    vectors = full_model.maps[0].dictionary.vectors
    vectors[:, 4] = 0
    reduced_map = replace(full_model.maps[0], dictionary=Dictionary(np.delete(vectors, 4, axis=1)))
    model = StoredModel(ModelColumns(np.delete(full_model.columns.ids, 4)), (reduced_map,))
    expected = compute_expected_features(full_model, pixels, ENCODERS["triangle"][1], 3)
    np.testing.assert_allclose(extract_features(ImageFeatureExtractor(model), pixels), expected, atol=2e-5)


def test_incompatible_patch_and_feature_sizes_are_rejected():
    model = make_model(108, 4, **SOFT)
    with pytest.raises(SofiaError, match="has 100 values, but the model expects 108"):
        extract_features(ImageFeatureExtractor(model), make_random_pixels(1, 32, 32, 1))
    with pytest.raises(SofiaError, match="has 75 values"):
        extract_features(ImageFeatureExtractor(model, descriptor=PixelDescriptor(5)), make_random_pixels(1, 32, 32, 3))
    with pytest.raises(SofiaError, match="test: an image of 5×32 is smaller than a patch of 6×6"):
        extract_features(ImageFeatureExtractor(model), make_random_pixels(1, 5, 32, 3))
    with pytest.raises(SettingError, match="exceed the limit"):
        ImageFeatureExtractor(model, PoolingSettings((999,)))


def compute_sift(pixels, top, left):
    return SiftDescriptor(16).compute_descriptors(pixels, np.zeros(len(top), int), np.array(top), np.array(left))


def test_sift_localises_edge_position_and_orientation():
    pixels = np.zeros((1, 64, 64, 1), np.uint8)
    pixels[:, :, 26:] = 200  # In the first column of cells of a patch at 24.
    cells = compute_sift(pixels, [24], [24]).reshape(4, 4, 8)
    assert np.linalg.norm(cells) == pytest.approx(1, abs=0.01)
    assert cells[:, 0, 0].min() > 0.3 and not cells[:, :, 1:].any() and not cells[:, 2:].any()
    assert compute_sift(pixels.transpose(0, 2, 1, 3), [24], [24]).reshape(4, 4, 8)[0].sum() == pytest.approx(
        cells[:, 0].sum(), abs=0.01
    )


def test_sift_does_not_depend_on_the_other_patches_or_the_scale():
    pixels = make_random_pixels(1, 120, 50, 3)
    together = compute_sift(pixels, [0, 50, 104], [0, 20, 34])
    np.testing.assert_allclose(compute_sift(pixels, [50], [20])[0], together[1], atol=1 / 512)
    np.testing.assert_array_equal(compute_sift(pixels / 255, [0, 50, 104], [0, 20, 34]), together)
    with pytest.raises(SofiaError, match="1 or 3 channels"):
        SiftDescriptor(16).get_width(ImageBatch.from_arrays(make_random_pixels(1, 20, 20, 2), None, "test"))
    with pytest.raises(SofiaError, match="must be 0 to 255, got -9"):
        SiftDescriptor(16).get_width(ImageBatch.from_arrays(pixels - 9.0, None, "test"))
