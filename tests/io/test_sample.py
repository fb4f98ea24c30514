"""Samples that are stored in float16."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from sofia_py.api.matrices import matrix_to_rows
from sofia_py.io.sample import ReservoirSampler
from sofia_py.rows.matrix import round_to_float16, to_float32
from sofia_py.sklearn import SofiaKMeans


def make_embeddings(count=2000, width=70):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(8, width))[np.arange(count) % 8] + rng.normal(size=(count, width))).astype("f4")


def draw_sample(matrix, budget, worker_count=1):
    blocks = list(matrix_to_rows(matrix).iter_batches(100))
    samplers = [ReservoirSampler(budget, 0, False, allow_float16=True) for _ in range(worker_count + 1)]
    reservoirs = [
        sampler.add_reservoirs(map(sampler.select_candidates, blocks[index::worker_count])).take_reservoir()
        for index, sampler in enumerate(samplers[1:])
    ]
    rows = samplers[0].add_reservoirs(reservoirs).build_sample("rows").rows
    return rows.features[np.argsort(rows.positions)], np.sort(rows.positions)


@pytest.mark.parametrize("width", [8, 62])
def test_float16_conversion_matches_numpy(width):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = values[np.isfinite(values)].reshape(-1, width)
    assert to_float32(values).tobytes() == values.astype(np.float32).tobytes()
    assert to_float32(values[-1:]).tolist() == values[-1:].tolist()
    assert round_to_float16(values.astype(np.float32), converted := np.empty_like(values)) == 0
    assert converted.tobytes() == values.tobytes()
    assert round_to_float16(np.float32([[1e6]]), converted[:1, :1].copy()) == 1e6 - 65504


@pytest.mark.parametrize("worker_count", [1, 3])
@pytest.mark.parametrize(("budget", "count"), [(400_000, 2000), (189_000, 1000)])
def test_float16_doubles_sample_size_for_any_worker_count(budget, count, worker_count):
    features, positions = draw_sample(rows := make_embeddings(), budget, worker_count)
    assert (features.dtype, len(features)) == (np.float16, count)
    assert positions.tolist() == draw_sample(rows, budget)[1].tolist()
    np.testing.assert_allclose(features, rows[positions], rtol=2**-11, atol=2**-24)


@pytest.mark.parametrize(
    ("rows", "budget"),
    [
        (make_embeddings(), 10**6),
        (make_embeddings() + 1000, 300_000),
        (make_embeddings() * 1e5, 300_000),
        (make_embeddings() * 1e-7, 300_000),
        (make_embeddings(width=20), 100_000),
    ],
    ids=["small", "offset", "large", "tiny", "narrow"],
)
def test_rows_stay_float32_when_rounding_is_unnecessary_or_lossy(rows, budget):
    features, positions = draw_sample(rows, budget)
    assert features.tobytes() == rows[positions].tobytes()


def test_late_lossy_block_disables_float16():
    rows = make_embeddings()
    rows[-100:] += 1e5
    features, positions = draw_sample(rows, 400_000)
    assert features.dtype == np.float32
    assert features.nbytes < 400_000
    assert features[positions >= 1900].tolist() == rows[positions[positions >= 1900]].tolist()


@pytest.mark.parametrize("settings", [{}, {"spherical": True}, {"fast": True}, {"balance": True}])
def test_float16_centres_are_close_to_float32_centres(settings):
    rows = make_embeddings()
    exact, rounded = (SofiaKMeans(8, memory=size, **settings).fit(rows) for size in (1 << 30, 1_200_000))
    assert rounded.model_._stored_model.get_single_dictionary().training["sampled rows"] == 2000
    assert 0 < cdist(exact.cluster_centers_, rounded.cluster_centers_).min(axis=1).max() < 1e-3
    assert rows.tobytes() == make_embeddings().tobytes()
