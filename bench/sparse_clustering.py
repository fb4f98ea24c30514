"""Compare k-means on sparse text with scikit-learn, on one thread. Arguments: `corpora`, `million` or both."""

import os
import sys
from functools import partial
from multiprocessing import Process
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.metrics import normalized_mutual_info_score
from threadpoolctl import threadpool_limits

from bench.harness import compare_timings, format_table, get_data_directory, measure_run
from sofia_py import write_libsvm
from sofia_py.sklearn import SofiaKMeans

CORPORA, K_VALUES, SEEDS = ("ag_news", "banking77", "bbc_news"), (50, 300), range(3)
MIN_SPEEDUP = 15
PEER_TIMEOUT_FACTOR = 1.25  # On a million rows, the peer is stopped at this multiple of sofia's time.


def compute_explained_variance(rows, labels):
    """Return the fraction of the variance that is between clusters."""
    members = scipy.sparse.csr_array((np.ones(len(labels)), (labels, np.arange(len(labels)))))
    sums, sizes = members @ rows, members.sum(axis=1).clip(1)
    common = np.square(sums.sum(axis=0)).sum() / len(labels)
    return (sums.power(2).sum(axis=1) @ (1 / sizes) - common) / (rows.power(2).sum(dtype=float) - common)


def compare_estimators(rows, topics, k):
    """Return the median seconds, explained variance and NMI for SofiaKMeans, KMeans and MiniBatchKMeans."""
    estimator_types = partial(SofiaKMeans, threads=1), KMeans, MiniBatchKMeans
    metrics = []
    for seed in SEEDS:
        fits = {
            estimator_type: partial(estimator_type(k, random_state=seed).fit, rows)
            for estimator_type in estimator_types
        }
        runs = [(run.seconds, run.result.labels_) for run in compare_timings(fits, max_repeat_seconds=0.5).values()]
        scores = [
            (compute_explained_variance(rows, labels), normalized_mutual_info_score(topics, labels))
            for _, labels in runs
        ]
        metrics.append([(seconds, *score) for (seconds, _), score in zip(runs, scores)])
    return np.median(metrics, axis=0).T


def benchmark_corpora():
    lines, speedups, failures = [], [], []
    for name in CORPORA:
        documents = pd.read_csv(get_data_directory("SOFIA_DATA") / "corpora" / f"{name}.csv.xz")
        vectorizer = TfidfVectorizer(sublinear_tf=True, stop_words="english", dtype=np.float32)
        rows = scipy.sparse.csr_array(vectorizer.fit_transform(documents.text)).sorted_indices()
        for k in K_VALUES:
            seconds, explained, agreements = compare_estimators(rows, documents.topic, k)
            speedups.append(seconds[1] / seconds[0])
            metrics = zip((seconds, explained, agreements), (".3f", ".1%", ".2f"))
            cells = (" / ".join(format(value, spec) for value in values) for values, spec in metrics)
            lines.append([name, k, f"**{speedups[-1]:.1f} ×**", *cells])
            if explained[0] < explained[1]:
                failures.append(f"{name}, k = {k}: KMeans explains more variance")
    print(format_table(["Corpus", "k", "Speed", "Seconds", "Variance explained", "NMI with the topics"], lines))
    print(f"The median speed is {median(speedups):.1f} × that of KMeans.")
    if median(speedups) < MIN_SPEEDUP:
        failures.append(f"the median speed-up is below {MIN_SPEEDUP} ×")
    return failures


def make_hashed_documents(count, topics=2000, length=86, width=1 << 20):
    """Return tf-idf rows and topics. Words follow Zipf's law, and a third are from the topic's 500."""
    rng = np.random.default_rng(0)

    def draw_zipf_ranks(size, shape):
        return (10 * (size / 10 + 1) ** rng.random(shape, np.float32) - 10).astype(np.int32).clip(0, size - 1)

    topic, vocabularies = rng.integers(topics, size=count), draw_zipf_ranks(width, (topics, 500))
    words = draw_zipf_ranks(width, (count, length))
    words[:, : length // 3] = vocabularies[topic[:, None], draw_zipf_ranks(500, (count, length // 3))]
    columns = rng.permutation(width).astype(np.int32)[words.ravel()]
    indptr = np.arange(count + 1, dtype=np.int32) * length
    counts = scipy.sparse.csr_array((np.ones(words.size, np.float32), columns, indptr), (count, width))
    counts.sum_duplicates()
    return scipy.sparse.csr_array(TfidfTransformer(sublinear_tf=True).fit_transform(counts)), topic


def benchmark_million_rows():
    rows, topics = make_hashed_documents(1_000_000)
    write_libsvm("rows.libsvm", rows, topics)
    training = measure_run("cat rows.libsvm | sofia-kmeans --k 1000 --threads 1 --random_seed 1 --model_out model.npz")
    mapping = measure_run("cat rows.libsvm | sofia-map model.npz --top-k 20 --threads 1 > /dev/null")
    sofia_seconds = training.seconds + mapping.seconds
    peer = Process(target=MiniBatchKMeans(100, random_state=0).fit, args=[rows], daemon=True)
    seconds = measure_run(lambda: peer.start() or peer.join(PEER_TIMEOUT_FACTOR * sofia_seconds)).seconds
    lines = [
        ["`sofia-kmeans --k 1000`", f"{training.seconds:.0f}", f"{training.megabytes:.0f}"],
        ["`sofia-map --top-k 20`", f"{mapping.seconds:.0f}", f"{mapping.megabytes:.0f}"],
        ["`MiniBatchKMeans`, k = 100", f"unfinished after {seconds:.0f}" if peer.is_alive() else f"{seconds:.0f}", ""],
    ]
    peer.terminate()
    print(format_table([f"{rows.nnz / len(topics):.0f} non-zeros a row", "Seconds", "Peak, MB"], lines))
    return ["MiniBatchKMeans is faster"] if sofia_seconds > seconds else []


if __name__ == "__main__":
    benchmarks = {"corpora": benchmark_corpora, "million": benchmark_million_rows}
    with TemporaryDirectory() as directory, threadpool_limits(1):
        os.chdir(directory)
        sys.exit("\n".join(failure for name in sys.argv[1:] or benchmarks for failure in benchmarks[name]()) or None)
