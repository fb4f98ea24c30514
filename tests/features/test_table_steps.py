"""The steps of a default fit, compared with NumPy."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sofia_py.features.steps.crosses import FeatureCrosses, compute_bin_hashes
from sofia_py.features.steps.kriging import Kriging
from sofia_py.features.steps.tabular import GatherColumns
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.kernel.component import learn_encoding
from sofia_py.linear.task import PredictionTask
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import as_dense, lengths_to_offsets


def apply_step(step, rows):
    output = as_dense(step.transform(Tile(np.ascontiguousarray(rows, np.float32))).matrix)
    assert output.shape[1] == step.get_output_width(np.shape(rows)[1])
    return output


@pytest.mark.parametrize("cut_count", [1, 16, 17, 200])
def test_rows_share_feature_only_if_they_share_training_bin(cut_count):
    rng = np.random.default_rng(cut_count)
    cuts = np.sort(rng.normal(size=cut_count)).astype(np.float32)
    values = rng.choice([*cuts, *rng.normal(size=50), np.nan, 1e30, -1e30], 600)
    rows = np.column_stack([values, rng.choice([0.0, -0.0, 1, 7, np.nan], 600)]).astype(np.float32)
    arrays = np.array([0, 1]), cuts, np.array([0, cut_count, cut_count])
    keys = np.unique(compute_bin_hashes(rows[:100], *arrays).sum(axis=0, dtype=np.uint32))
    step = FeatureCrosses(*arrays, np.array([0, 1]), np.array([0, 2]), keys, np.array([0, len(keys)]))

    bins = np.column_stack([np.searchsorted(cuts, rows[:, 0]), rows[:, 1]])
    bins[np.isnan(rows)] = -1
    is_same_bin = (bins[:, None] == bins).all(axis=2)
    is_known, features = is_same_bin[:, :100].any(axis=1), apply_step(step, rows)
    assert (features.sum(axis=1) == 1).all()
    np.testing.assert_array_equal(features[:, -1], ~is_known)
    np.testing.assert_array_equal((features @ features.T)[is_known], is_same_bin[is_known])


@pytest.mark.parametrize("neighbours", [1, 7, 39])
def test_kriging_weights_match_local_kernel_ridge_regression(neighbours):
    rng = np.random.default_rng(0)
    references, rows = (rng.normal(size=(count, 3)).astype(np.float32) for count in (40 * neighbours, 30))
    noise_variances = rng.uniform(0.05, 1, len(references)).astype(np.float32)
    offsets = lengths_to_offsets(np.array([0, neighbours, 39 * neighbours]))
    step = Kriging(
        ((),), 2 * np.eye(3, dtype=np.float32), references, references[:3], offsets, noise_variances, neighbours
    )
    expected = np.zeros((len(rows), len(references)))
    for weights, distances in zip(expected, cdist(2 * rows, references)):
        nearest = np.argsort(distances)[:neighbours]
        system = np.exp(-cdist(references[nearest], references[nearest])) + np.diag(noise_variances[nearest])
        weights[nearest] = np.linalg.solve(system, np.exp(-distances[nearest]))
    np.testing.assert_allclose(apply_step(step, rows), expected, atol=2e-4)


def test_gather_collapses_one_hot_block_into_levels():
    step = GatherColumns(np.array([0, 1, 1, 1, -1]), np.array([0, 1, 2, 3, 0]))
    assert apply_step(step, [[2.5, 0, 0, 1, 9], [0, 1, 0, 0, 9], [-1, 0, 0, 0, 9]]).tolist() == [
        [2.5, 3],
        [0, 1],
        [-1, 0],
    ]


def fit_embedding(rows, labels, levels):
    rows = np.ascontiguousarray(rows, np.float32)
    return learn_encoding(TrainingData(PredictionTask(), rows, labels, np.ones(len(rows)), np.array(levels)))


def test_embedding_imputes_missing_values_and_one_hot_encodes_small_categories():
    step = fit_embedding([[1, 0], [5, 1], [np.nan, 2], [9, 2]], np.arange(4.0), [0, 3]).to_inference_step()
    assert apply_step(step, [[np.nan, 1], [7, -1]]).tolist() == [[5, 1, 0, 1, 0], [7, 0, 0, 0, 0]]


def test_target_encoding_is_out_of_fold_shrunken_mean():
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.normal(size=4000), rng.integers(0, 8, 4000), rng.integers(0, 2000, 4000)])
    noise = rng.normal(size=4000)
    step = fit_embedding(rows, rows[:, 1] + noise, [0, 8, 2000])
    assert abs(np.corrcoef(apply_step(step, rows)[:, 3], noise)[0, 1]) < 0.05
    levels = np.column_stack([np.zeros(9), [*range(8), -1], np.zeros(9)])
    np.testing.assert_allclose(apply_step(step.to_inference_step(), levels)[:, 1], [*np.arange(8) - 3.5, 0], atol=0.2)
