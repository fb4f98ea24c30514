"""Run time as a function of rows, columns and k, and at the threshold between two distance methods."""

from functools import partial

import numpy as np

from bench.harness import compare_timings, format_table
from sofia_py.features.dictionary import Dictionary
from sofia_py.features.distances import MAX_DIRECT_COLUMNS
from sofia_py.features.feature_map import FeatureMap
from sofia_py.io.formats.npy import make_matrix_rows
from sofia_py.io.source import MemorySource
from sofia_py.kmeans.settings import KMeansSettings
from sofia_py.kmeans.training import train_kmeans
from sofia_py.model.mapping import MappingJob
from sofia_py.model.model import StoredModel
from sofia_py.rows.columns import ModelColumns
from sofia_py.runtime.threads import use_threads

BASE_SHAPE = {"rows": 20_000, "columns": 8, "k": 500}


def make_jobs(rows, columns, k):
    matrix = np.random.default_rng(0).standard_normal((rows, columns), np.float32)
    initial_centres = Dictionary(matrix[:k].copy())
    model = StoredModel(ModelColumns(np.arange(1, columns + 1, dtype=np.uint32)), (FeatureMap(initial_centres),))
    mapping = MappingJob(model.configure_encoder(top_k=20))

    def run_kmeans(**settings):
        train_kmeans(matrix, KMeansSettings(k, **settings), np.random.default_rng(0), initial_centres)

    return {
        "Mapping, top 20": lambda: list(MemorySource(make_matrix_rows(matrix)).map_batches(mapping, model.batch_rows)),
        "500 mini-batches": partial(run_kmeans, iterations=500),
        "3 Lloyd steps": partial(run_kmeans, optimiser="batch_kmeans", iterations=3),
    }


def measure_seconds(**changes):
    return {name: timing.seconds for name, timing in compare_timings(make_jobs(**BASE_SHAPE | changes), 5).items()}


def format_ratio_row(label, after, before):
    return [label, *(f"{after[name] / before[name]:.1f} ×" for name in before)]


if __name__ == "__main__":
    with use_threads(1):
        base_seconds = measure_seconds()
        lines = [
            format_ratio_row(f"{factor} × {name}", measure_seconds(**{name: factor * size}), base_seconds)
            for name, size in BASE_SHAPE.items()
            for factor in (2, 10)
        ]
        label = f"{MAX_DIRECT_COLUMNS + 1} columns against {MAX_DIRECT_COLUMNS}, the threshold for BLAS"
        lines.append(
            format_ratio_row(
                label, measure_seconds(columns=MAX_DIRECT_COLUMNS + 1), measure_seconds(columns=MAX_DIRECT_COLUMNS)
            )
        )
    print(format_table(["Time for", *base_seconds], lines))
