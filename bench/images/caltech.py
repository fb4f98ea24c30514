"""Caltech-101: dense SIFT, max pooling over a spatial pyramid, and five splits of 30 training images per class."""

from functools import partial

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from bench.harness import format_table, get_data_directory
from bench.images.recipe import sample_per_class
from sofia_py.fitting.fit import fit_linear_head

K, SPLITS, TRAINING_IMAGES = 1024, 5, 30
SIFT = "--descriptor sift --max-side 300"
METHODS = {"RP": "samples", "SC": "sparse-coding --lambda 0.15"}
ROWS = {  # The dictionary, the encoder, and the paper's accuracy.
    "RP-SC": ("RP", "sparse-coding --lambda 0.15", 72.6),
    "SC-T": ("SC", "soft-threshold --alpha 0.5", 67.7),
    "SC-T20": ("SC", "soft-threshold --nonzeros 20", 70.1),
}


def add_arguments(parser):
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="ROW", help=" ".join(ROWS))


def run_experiment(cache, rows):
    lines = []
    for row in rows:
        scores = cache.cache_json(row, partial(_measure_accuracies, cache, row))
        name, encoder, paper = ROWS[row]
        lines.append([name, f"`{encoder}`", f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}", paper])
    print(format_table(["Dictionary", "Encoder", "Test", "Paper"], lines))


def _measure_accuracies(cache, row):
    (name, encoder, _), images = ROWS[row], get_data_directory("SOFIA_CALTECH101")
    patches = cache.cache_command_output("sift.npy", "sofia-images", "patches", images, *SIFT.split())
    dictionary = cache.cache_command_output(
        f"{name}.npz", "sofia-dict", patches, *f"--k {K} --method {METHODS[name]}".split()
    )
    flags = f"{SIFT} --pool max --grid 1,2,4 --encoder {encoder}"
    with cache.open_features(row, dictionary, [images], flags) as records:
        cosines, labels = _compute_cosines(records["features"]), np.array(records["label"])
        return [_compute_mean_class_accuracy(cosines, labels, seed) for seed in range(SPLITS)]


def _compute_cosines(features):
    products = features @ features.T
    lengths = np.sqrt(products.diagonal())
    return products / np.outer(lengths, lengths)


def _compute_mean_class_accuracy(cosines, labels, seed):
    """Return the mean per-class accuracy, in percent, of an L2-SVM on unit-length features.

    Its weights lie in the span of the training rows, so it is fitted in that basis: 3,060 columns instead of 43,008.
    """
    train = sample_per_class(labels, TRAINING_IMAGES, seed)
    test = np.setdiff1d(np.arange(len(labels)), train)
    # The small diagonal term is for duplicate images.
    factor = cholesky(cosines[np.ix_(train, train)] + 1e-5 * np.eye(len(train)), lower=True)
    factor = np.ascontiguousarray(factor, np.float32)
    head = fit_linear_head(factor, labels[train], loss="squared-hinge", scale="none").head
    rows = solve_triangular(factor, cosines[np.ix_(train, test)], lower=True).T
    is_correct = head.predict(np.ascontiguousarray(rows)) == labels[test]
    return 100 * float(np.mean([is_correct[labels[test] == c].mean() for c in np.unique(labels)]))
