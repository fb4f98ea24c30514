"""Sparse coding against the soft threshold on CIFAR-10, as the number of labelled images decreases."""

from functools import partial

import numpy as np

from bench.harness import format_table
from bench.images.cifar import get_batch_paths, write_image_subset
from bench.images.recipe import SOFT_THRESHOLD, evaluate_svm, sample_per_class, train_pixel_dictionary

ENCODERS = {"SC": "--encoder sparse-coding --lambda 1", "T": SOFT_THRESHOLD}
LABELS_PER_CLASS = 5, 10, 20, 50, 100, 200
SAMPLE_COUNT, POOL_IMAGES, TEST_IMAGES = 5, 4000, 4000


def add_arguments(parser):
    parser.add_argument("--k", type=int, default=800, help="Number of atoms. [default: %(default)s]")


def run_experiment(cache, k):
    coding, threshold = (
        np.array(cache.cache_json(f"SC-k{k}-{name}", partial(_measure_accuracies, cache, k, name))) for name in ENCODERS
    )
    lines = [
        [
            count,
            f"{sc.mean():.1f}",
            f"{t.mean():.1f}",
            f"{np.mean(sc - t):+.1f} ± {_compute_standard_error(sc - t):.1f}",
        ]
        for count, sc, t in zip(LABELS_PER_CLASS, coding, threshold)
    ]
    print(format_table(["Labels per class", "SC/SC", "SC/T", "Difference"], lines))


def _measure_accuracies(cache, k, name):
    """Return the test accuracy per label count and random sample. Both encoders get the same samples."""
    train_images, test_images = get_batch_paths()
    dictionary = train_pixel_dictionary(cache, train_images, "SC", k)

    def open_subset_features(images, count):
        subset = write_image_subset(cache, images, count)
        return cache.open_features(f"SC-k{k}-{name}-{subset.stem}", dictionary, [subset], ENCODERS[name])

    with (
        open_subset_features(train_images, POOL_IMAGES) as pool,
        open_subset_features(test_images, TEST_IMAGES) as test,
    ):
        return [
            [
                evaluate_svm(pool[sample_per_class(pool["label"], count, seed)], test)["test"]
                for seed in range(SAMPLE_COUNT)
            ]
            for count in LABELS_PER_CLASS
        ]


def _compute_standard_error(values):
    return values.std(ddof=1) / np.sqrt(len(values))
