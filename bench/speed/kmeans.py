"""k-means in process, on rows that are already in memory."""

from functools import partial

import faiss
import numpy as np
from scipy.sparse import csr_matrix
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.metrics import pairwise_distances_argmin_min

from bench.harness import compare_timings, is_peer_installed, measure_sgemm_flops
from bench.patches import sample_whitened_patches
from bench.speed.case import CaseResult, check_agreement
from sofia_py.features.dictionary import Dictionary
from sofia_py.io.file_source import LocalFileSource
from sofia_py.kmeans.settings import KMeansSettings
from sofia_py.kmeans.training import train_kmeans
from sofia_py.runtime.threads import use_threads


def measure_mini_batch(inputs):
    rows = _load_matrix(inputs.kin8nm)
    yield _compare_with_scikit_learn("k-means++ and 500 mini-batches, kin8nm, k = 1000", rows, rows, 1000, 10)


def measure_sparse_mini_batch(inputs):
    rows = _load_matrix(inputs.sparse_text)
    scipy_rows = csr_matrix((rows.values, rows.indices.astype(np.int32), rows.indptr.astype(np.int32)), rows.shape)
    yield _compare_with_scikit_learn("The same on sparse text, k = 100", rows, scipy_rows, 100, 3)


def measure_lloyd(inputs):
    rows, k, steps = sample_whitened_patches(100_000), 1000, 10
    initial_centres = rows[np.random.default_rng(0).choice(len(rows), k, replace=False)]

    def train_faiss():
        trainer = faiss.Kmeans(rows.shape[1], k, niter=steps, max_points_per_centroid=len(rows))
        trainer.train(rows, init_centroids=initial_centres)
        return trainer.centroids

    def train_superkmeans():
        from superkmeans import SuperKMeans

        no_sampling = {"sampling_fraction": 1.0, "max_points_per_cluster": len(rows), "early_termination": False}
        return SuperKMeans(k, rows.shape[1], hierarchical=False, iters=steps, **no_sampling).train(rows)

    settings = KMeansSettings(k, optimiser="batch_kmeans", iterations=steps)
    timings = compare_timings(
        {
            "sofia": partial(_train_sofia, rows, settings, Dictionary(initial_centres)),
            "scikit-learn": lambda: KMeans(k, init=initial_centres, max_iter=steps, tol=0).fit(rows).cluster_centers_,
            "faiss": train_faiss,
        }
        | ({"SuperKMeans": train_superkmeans} if is_peer_installed("superkmeans") else {})
    )
    sofia = timings.pop("sofia")
    name = min(timings, key=lambda name: timings[name].seconds)
    excess = _compute_objective(rows, sofia.result) / _compute_objective(rows, timings[name].result) - 1
    check_agreement(excess < 0.005, "Lloyd's objective")
    sgemm_fraction = 2 * rows.size * k * steps / sofia.seconds / measure_sgemm_flops()
    others = ", ".join(f"{other} {timings[other].seconds:.2f} s" for other in timings if other != name)
    note = f"objective {excess:+.2%}; {sgemm_fraction:.0%} of sgemm; {others}"
    yield CaseResult("Ten Lloyd steps, 100,000 × 108, k = 1000", sofia, name, timings[name], 1.25, note)


def _load_matrix(path):
    sample = LocalFileSource([str(path)]).draw_sample(1 << 30, 0)
    return sample.columns.build_tile(sample.rows).matrix


def _train_sofia(rows, settings, initial_centres=None, seed=0):
    with use_threads():
        return train_kmeans(rows, settings, np.random.default_rng(seed), initial_centres).vectors


def _compare_with_scikit_learn(case, rows, peer_rows, k, min_ratio):
    row_count = peer_rows.shape[0]
    settings = {"n_init": 1, "batch_size": 100, "random_state": 0, "compute_labels": False}

    def train_with_fit():
        epochs = round(500 * 100 / row_count)
        return MiniBatchKMeans(k, max_iter=epochs, max_no_improvement=None, **settings).fit(peer_rows).cluster_centers_

    def train_with_partial_fit():
        rng, trainer = np.random.default_rng(0), MiniBatchKMeans(k, **settings)
        trainer.partial_fit(peer_rows[rng.permutation(row_count)[: 3 * k]])
        for _ in range(499):
            trainer.partial_fit(peer_rows[rng.integers(row_count, size=100)])
        return trainer.cluster_centers_

    sofia = partial(_train_sofia, rows, KMeansSettings(k, iterations=500))
    timings = compare_timings({"sofia": sofia, "fit": train_with_fit, "partial_fit": train_with_partial_fit}, 7)
    name = min(["fit", "partial_fit"], key=lambda name: timings[name].seconds)
    excess = (
        _compute_objective(peer_rows, timings["sofia"].result) / _compute_objective(peer_rows, timings[name].result) - 1
    )
    check_agreement(excess < 0.01, f"the mini-batch objective is {excess:+.1%}")
    return CaseResult(
        case, timings["sofia"], f"`MiniBatchKMeans.{name}`", timings[name], min_ratio, f"objective {excess:+.1%}"
    )


def _compute_objective(rows, centres):
    return (pairwise_distances_argmin_min(rows, centres)[1].astype(np.float64) ** 2).sum()
