"""Fashion-MNIST: the CIFAR-10 pipeline unchanged, compared with the same L2-SVM on raw pixels."""

import numpy as np

from bench.harness import format_table, get_data_directory
from bench.images.recipe import evaluate_soft_threshold, evaluate_svm, format_result_cells
from sofia_py.images.sources import read_images


def add_arguments(parser):
    parser.add_argument("--k", type=int, default=800, help="Number of atoms. [default: %(default)s]")


def run_experiment(cache, k):
    data = get_data_directory("SOFIA_FASHION_MNIST")
    train, test = ([data / f"{part}-images-idx3-ubyte.gz"] for part in ("train", "t10k"))
    results = {
        "Pixels": cache.cache_json("pixels", lambda: evaluate_svm(_load_pixels(train), _load_pixels(test))),
        f"OMP-1/T, k = {k}": evaluate_soft_threshold(cache, train, test, "OMP-1", k),
    }
    lines = [[name, *format_result_cells(result)] for name, result in results.items()]
    print(format_table(["Features", "Penalty", "Validation", "Test"], lines))


def _load_pixels(paths):
    batches = list(read_images(list(map(str, paths))))
    return {
        "features": np.concatenate([batch.pixels.reshape(len(batch), -1) for batch in batches], dtype=np.float32),
        "label": np.concatenate([batch.labels for batch in batches]),
    }
