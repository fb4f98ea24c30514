"""The automatic method on sparse rows, and sparse centres."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import normalize

from sofia_py.api.matrices import matrix_to_rows, to_scipy_csr
from sofia_py.features.dictionary import Dictionary
from sofia_py.features.encoders.distance import RbfEncoder
from sofia_py.kmeans import lloyd, methods
from sofia_py.kmeans.settings import KMeansSettings
from sofia_py.kmeans.sparse.means import compute_sparse_means
from sofia_py.kmeans.training import train_kmeans
from sofia_py.kmeans.training_rows import TrainingRows
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import SparseMatrix, as_dense, compute_squared_norms, stack_rows
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.threads import use_threads
from sofia_py.sklearn import SofiaKMeans
from tests.kmeans.helpers import make_rng


def make_documents(row_count=600, topic_count=6, topic_fraction=0.5, width=3000, seed=1):
    """Return unit-norm rows that draw `topic_fraction` of their words from their topic's vocabulary, and the topics."""
    vocabularies, rng = make_rng().integers(width, size=(topic_count, 40)), make_rng(seed)
    topic, shape = rng.integers(topic_count, size=row_count), (row_count, 20)
    words = vocabularies[topic[:, None], rng.integers(40, size=shape)]
    words = np.where(rng.random(shape) < topic_fraction, words, rng.integers(width, size=shape))
    coordinates = np.arange(row_count).repeat(20), words.ravel()
    return to_sparse_matrix(
        normalize(scipy.sparse.csr_array((np.ones(words.size), coordinates), (row_count, width)))
    ), topic


def to_sparse_matrix(matrix):
    return matrix_to_rows(scipy.sparse.csr_array(matrix), index_base=0).features


def assign_rows(dictionary, rows):
    return dictionary.find_nearest(Tile(rows))[0]


def compute_objective(dictionary, rows):
    return dictionary.find_nearest(Tile(rows))[1].mean(dtype=np.float64)


@pytest.mark.parametrize("spherical", [False, True])
@pytest.mark.parametrize("topics", [6, 60])
def test_centres_are_means_of_planted_topics(topics, spherical):
    """Sixty topics need the merges and splits."""
    rows, topic = make_documents(30 * topics, topics, topic_fraction=0.7)
    dictionary = train_kmeans(rows, KMeansSettings(topics, spherical=spherical), make_rng())
    labels = assign_rows(dictionary, rows)
    assert adjusted_rand_score(topic, labels) > 0.99
    means = np.array([as_dense(rows)[labels == j].mean(axis=0, dtype=np.float64) for j in range(topics)])
    assert isinstance(dictionary.vectors, SparseMatrix)
    np.testing.assert_allclose(dictionary.dense_vectors, normalize(means) if spherical else means, atol=1e-6)
    assert dictionary.counts.tolist() == np.bincount(labels).tolist()
    assert dictionary.training["objective"] == pytest.approx(compute_objective(dictionary, rows), rel=1e-4)


def test_weak_topics_beat_scikit_learn_without_collapse():
    rows, _ = make_documents(topic_fraction=0.15)
    dictionary = train_kmeans(rows, KMeansSettings(40), make_rng())
    assert dictionary.counts.max() < 60
    assert (
        compute_objective(dictionary, rows) < KMeans(40, random_state=0).fit(to_scipy_csr(rows, 0, 3000)).inertia_ / 600
    )


def test_large_column_offset_does_not_affect_clusters():
    rows, topic = make_documents()
    offset = to_sparse_matrix(np.column_stack([as_dense(rows), np.full(len(rows), 1e5)]))
    assert adjusted_rand_score(topic, assign_rows(train_kmeans(offset, KMeansSettings(6), make_rng()), offset)) > 0.99


@pytest.mark.parametrize("memory", [1 << 30, 1 << 23])
def test_objective_matches_scikit_learn_with_missing_timestamps(memory):
    stamps = (1.6e9 + 3e7 * make_rng().random(600)) * (np.arange(600) % 10 > 0)
    rows = to_sparse_matrix(np.column_stack([as_dense(make_documents()[0]), stamps]))
    dictionary = train_kmeans(replace(TrainingRows.from_matrix(rows), memory=memory), KMeansSettings(30), make_rng())
    assert compute_objective(dictionary, rows) < 1.3 * KMeans(30, random_state=0).fit(stamps[:, None]).inertia_ / 600


def test_integer_weights_equal_repeated_rows_across_thread_counts():
    rows, weights = make_documents()[0], make_rng().integers(4, size=600)
    with use_threads(3):
        repeated = train_kmeans(rows[np.arange(600).repeat(weights)], KMeansSettings(20), make_rng())
    weighted = train_kmeans(TrainingRows.from_matrix(rows, weights.astype(np.float64)), KMeansSettings(20), make_rng())
    assert repeated.dense_vectors.tobytes() == weighted.dense_vectors.tobytes()


def test_k_may_equal_distinct_row_count():
    distinct = make_documents(50)[0]
    rows = distinct[make_rng().integers(50, size=2000)]
    assert sorted(train_kmeans(rows, KMeansSettings(50), make_rng()).dense_vectors.tolist()) == sorted(
        as_dense(distinct).tolist()
    )
    with pytest.raises(SofiaError, match=r"distinct rows \(50\), got 51"):
        train_kmeans(rows, KMeansSettings(51), make_rng())


def test_restarts_lower_objective_and_k_search_finds_topic_count():
    rows = make_documents(topic_fraction=0.8)[0]
    objectives = [
        compute_objective(train_kmeans(rows, KMeansSettings(40, restarts=n), make_rng()), rows) for n in (1, 5, 20)
    ]
    assert objectives == sorted(objectives, reverse=True)
    assert objectives[-1] < objectives[0]
    assert len(train_kmeans(rows, KMeansSettings(8, min_k=4), make_rng())) == 6


def test_update_returns_means_of_old_and_new_rows():
    old, (new, topic) = make_documents(topic_fraction=0.8)[0], make_documents(200, topic_fraction=0.8, seed=2)
    new = new[np.flatnonzero(topic)]  # One centre gets no new row.
    start = train_kmeans(old, KMeansSettings(6), make_rng())
    dictionary = train_kmeans(new, KMeansSettings(6), make_rng(), start)
    all_rows = stack_rows([old, new])
    labels = assign_rows(start, all_rows)
    means = [as_dense(all_rows)[labels == j].mean(axis=0) for j in range(6)]
    np.testing.assert_allclose(dictionary.dense_vectors, means, atol=1e-6)
    assert dictionary.counts.tolist() == np.bincount(labels).tolist()
    decayed = train_kmeans(new, KMeansSettings(6, decay=0), make_rng(), start)
    (empty_cluster,) = np.flatnonzero(decayed.counts == 0)
    assert decayed.dense_vectors[empty_cluster].tolist() == start.dense_vectors[empty_cluster].tolist()


def test_update_assigns_new_topics_to_added_centres():
    rows, topic = make_documents(topic_fraction=0.8)
    start = train_kmeans(rows[np.flatnonzero(topic < 5)], KMeansSettings(5), make_rng())
    assert (
        adjusted_rand_score(topic, assign_rows(train_kmeans(rows, KMeansSettings(6), make_rng(), start), rows)) > 0.99
    )


def test_full_input_pass_equals_lloyd_step():
    rows = make_documents(topic_fraction=0.8)[0]
    start = train_kmeans(rows[:200], KMeansSettings(6), make_rng())
    all_rows = TrainingRows.from_matrix(rows)
    first_step = lloyd.run_first_pass(all_rows, start, 6)
    dictionary = lloyd.refine_on_full_input(all_rows, start, first_step, KMeansSettings(6))
    labels = assign_rows(start, rows)
    means = np.array([as_dense(rows)[labels == j].mean(axis=0) for j in range(6)])
    np.testing.assert_allclose(dictionary.dense_vectors, means * (start.dense_vectors != 0), atol=1e-6)
    assert dictionary.counts.tolist() == np.bincount(labels).tolist()


def test_truncated_centres_retain_top_values():
    rows, topic = make_documents()
    exact, truncated = (
        compute_sparse_means(rows, np.arange(600), np.ones(600), topic, 6, max_nonzeros)
        for max_nonzeros in (np.inf, 900)
    )
    assert 850 < len(truncated.values) <= 906
    for exact_centre, truncated_centre in zip(as_dense(exact), as_dense(truncated)):
        assert (truncated_centre == exact_centre)[truncated_centre != 0].all()
        assert exact_centre[truncated_centre == 0].max() <= truncated_centre[truncated_centre != 0].min()


@pytest.mark.parametrize("k", [1, 31, 32, 100])
@pytest.mark.parametrize("layout", [as_dense, lambda rows: rows])
def test_sparse_centre_distances_match_numpy(k, layout):
    rows = make_documents(150, width=400)[0]
    rows = replace(rows, values=rows.values * make_rng().normal(size=len(rows.values)).astype(np.float32))
    dictionary, exact = Dictionary(rows[:k]), as_dense(rows).astype(np.float64)
    distances = dictionary.compute_squared_distances(Tile(layout(rows)))
    np.testing.assert_allclose(distances, cdist(exact, exact[:k], "sqeuclidean"), rtol=1e-5)
    assert assign_rows(dictionary, layout(rows)).tolist() == distances.argmin(axis=1).tolist()
    np.testing.assert_allclose(
        dictionary.compute_products(Tile(layout(rows))), exact @ normalize(exact[:k]).T, atol=1e-6
    )
    assert dictionary.variance == pytest.approx(exact[:k].var(axis=0).sum())


@pytest.mark.parametrize("overrides", [{"indices": [0, 9]}, {"indices": [1, 1]}, {"indptr": [0, 3]}, {"values": [1]}])
def test_corrupt_sparse_centres_are_rejected(overrides):
    centres = to_sparse_matrix([[1.0, 2.0, 0.0]])
    Dictionary(centres).validate_shapes(3)
    damaged = {name: np.array(values, getattr(centres, name).dtype) for name, values in overrides.items()}
    with pytest.raises(ValueError, match=r"(indices|indptr) must"):
        Dictionary(replace(centres, **damaged)).validate_shapes(3)


def test_memory_scales_with_nonzeros_for_hashed_columns(tmp_path):
    """Dense centres would take 10 MB, and a sample of the rows is all that fits."""
    rows, topic = make_documents(6000, 100, topic_fraction=0.8, width=1 << 20)
    matrix = to_scipy_csr(rows, 0, rows.width)
    fitted = SofiaKMeans(100, spherical=True, memory=1 << 21, random_state=0).fit(matrix)
    dictionary = fitted.model_._stored_model.get_single_dictionary()
    assert dictionary.training["sampled rows"] < 6000 == dictionary.counts.sum()
    np.testing.assert_allclose(compute_squared_norms(dictionary.vectors), 1, rtol=1e-5)
    assert adjusted_rand_score(topic, fitted.labels_) > 0.9
    fitted.model_.save(tmp_path / "model.npz")
    assert (tmp_path / "model.npz").stat().st_size < 1 << 19
    assert SofiaKMeans.from_model(tmp_path / "model.npz").predict(matrix).tolist() == fitted.labels_.tolist()


@pytest.mark.parametrize(
    ("rows", "settings", "warning"),
    [
        (make_rng().normal(size=(500, 2)), {}, None),
        (make_rng().normal(size=(500, 2)) * 1e-24, {}, "too small for squared distances"),
        (np.append(make_rng().normal(size=500), 1e3 * np.arange(1, 9))[:, None], {}, "has 98% of the rows"),
        (
            np.append(make_rng().integers(3, size=500), 1e3 * np.arange(1, 7))[:, None],
            {},
            "6 of the 9 clusters are nearly",
        ),
        (to_scipy_csr(make_documents(topic_fraction=0)[0], 0, 3000), {"iterations": 50}, "try the automatic method"),
    ],
)
def test_cluster_collapse_logs_warning(rows, settings, warning, caplog):
    with caplog.at_level(logging.WARNING):
        SofiaKMeans(9, random_state=0, **settings).fit(rows)
    assert warning in caplog.text if warning else not caplog.text


def test_default_gamma_scales_with_distance_to_centres():
    rows = make_documents(topic_fraction=0.15)[0]
    dictionary = train_kmeans(rows, KMeansSettings(6), make_rng())
    codes = RbfEncoder.from_flags(dictionary).encode_tile(dictionary, Tile(rows))
    assert np.median(codes.max(axis=1)) == pytest.approx(np.exp(-3), rel=0.1)


def test_counts_include_rows_outside_sweep_sample(monkeypatch):
    monkeypatch.setattr(methods, "_SWEEP_OPERATIONS", 0)
    rows, topic = make_documents(topic_fraction=0.8)
    dictionary = train_kmeans(rows, KMeansSettings(6), make_rng())
    assert dictionary.training["passes"]
    assert sorted(dictionary.counts) == sorted(np.bincount(topic))


@pytest.mark.parametrize("spherical", [False, True])
def test_parallel_sweeps_match_serial_objective_on_any_thread_count(monkeypatch, spherical):
    rows, settings = make_documents()[0], KMeansSettings(100, spherical=spherical)
    serial, results = train_kmeans(rows, settings, make_rng()), []
    monkeypatch.setattr("sofia_py.kmeans.sparse.hartigan._MIN_TASK_OPERATIONS", 1)
    monkeypatch.setattr("sofia_py.kmeans.sparse.sweeps._MIN_TASK_VALUES", 1)
    for thread_count in 1, 3:
        with use_threads(thread_count):
            results.append(train_kmeans(rows, settings, make_rng()))
    assert results[0].dense_vectors.tobytes() == results[1].dense_vectors.tobytes()
    assert results[0].training["objective"] == pytest.approx(compute_objective(results[0], rows), rel=1e-3)
    assert results[0].training["objective"] == pytest.approx(serial.training["objective"], rel=0.01)
