"""Seeded inputs of the cases: arrays, fitted models and files, each created on first use."""

import gzip
from compression import zstd
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.datasets import dump_svmlight_file

from bench.ratios import peers
from sofia_py.sklearn import SofiaDictionary, SofiaRegressor

# The ranges of the row count, the column count and k, which are drawn log-uniformly.
SHAPE_RANGES = {
    "tiny": [(100, 300), (4, 16), (10, 20)],
    "middling": [(3000, 8000), (16, 64), (50, 300)],
    "large": [(40_000, 80_000), (32, 128), (300, 1000)],
}
_MIN_ROWS, _MIN_ROWS_PER_CENTRE, _GROUP_COUNT = 100, 5, 30


def draw_shape(size, seed, row_divisor=1):
    """Return `(row_count, column_count, k)` for a key of SHAPE_RANGES. `row_divisor` shortens a slow case's input."""
    rng = np.random.default_rng([seed, list(SHAPE_RANGES).index(size)])
    row_count, column_count, k = (round(np.exp(rng.uniform(*np.log(bounds)))) for bounds in SHAPE_RANGES[size])
    row_count = max(row_count // row_divisor, _MIN_ROWS)
    return row_count, column_count, min(k, row_count // _MIN_ROWS_PER_CENTRE)


@dataclass(frozen=True)
class Workload:
    directory: Path
    seed: int
    row_count: int
    column_count: int
    k: int

    @cached_property
    def X(self):
        """Rows from overlapping Gaussian groups: float32, shape (row_count, column_count)."""
        rng = np.random.default_rng(self.seed)
        means = rng.standard_normal((_GROUP_COUNT, self.column_count), np.float32)
        noise = rng.standard_normal((self.row_count, self.column_count), np.float32)
        return (means[rng.integers(_GROUP_COUNT, size=self.row_count)] + noise) / np.float32(2**0.5)

    @cached_property
    def y(self):
        """A noisy non-linear function of four columns."""
        noise = np.random.default_rng(self.seed + 1).normal(0, 0.3, self.row_count)
        return np.sin(2 * self.X[:, 0]) + self.X[:, 1] * self.X[:, 2] + self.X[:, 3] + noise

    @cached_property
    def classes(self):
        return np.where(self.y > np.median(self.y), 1, -1)

    @cached_property
    def centres(self):
        return np.random.default_rng(self.seed + 2).standard_normal((self.k, self.column_count), np.float32)

    @cached_property
    def regressor(self):
        return SofiaRegressor().fit(self.X, self.y)

    @cached_property
    def booster(self):
        return peers.fit_lightgbm(self.X, self.y, "regression")

    def get_path(self, name):
        """Return the path of the file `name`, a key of FILE_WRITERS, after writing it if it does not exist."""
        path = self.directory / name
        if not path.exists():
            FILE_WRITERS[name](self, path)
        return path

    def build_frame(self):
        return pl.from_numpy(self.X).with_columns(y=self.y)

    def read_libsvm_bytes(self):
        return self.get_path("rows.libsvm").read_bytes()

    def fit_table_model(self):
        """Return a `Model` of `k` sampled rows that reads tables, which a bare matrix of centres does not."""
        return SofiaDictionary(self.k, method="samples").fit(self.build_frame().drop("y")).model_

    def draw_images(self):
        """Return `row_count` colour images of 16 × 16 pixels."""
        return np.random.default_rng(self.seed).integers(0, 256, (self.row_count, 16, 16, 3), np.uint8)

    def draw_patch_atoms(self):
        """Return `k` atoms for colour patches of 6 × 6 pixels."""
        return np.random.default_rng(self.seed).standard_normal((self.k, 6 * 6 * 3), np.float32)


def _write_libsvm(X, y, path):
    dump_svmlight_file(X.astype(float).round(5), y.round(5), str(path), zero_based=False)


FILE_WRITERS = {
    "rows.npy": lambda data, path: np.save(path, data.X),
    "rows.csv": lambda data, path: data.build_frame().write_csv(path),
    "rows.parquet": lambda data, path: data.build_frame().write_parquet(path),
    "rows.jsonl": lambda data, path: data.build_frame().write_ndjson(path),
    "rows.libsvm": lambda data, path: _write_libsvm(data.X, data.classes, path),
    "rows.libsvm.gz": lambda data, path: path.write_bytes(gzip.compress(data.read_libsvm_bytes(), 1)),
    "rows.libsvm.zst": lambda data, path: path.write_bytes(zstd.compress(data.read_libsvm_bytes())),
    "truth.csv": lambda data, path: pl.DataFrame({"y": data.y}).write_csv(path),
    "predictions.txt": lambda data, path: np.savetxt(path, data.X[:, 3], "%.6g"),
    "centres.npy": lambda data, path: np.save(path, data.centres),
    "table.npz": lambda data, path: data.fit_table_model().save(path),
    "images.npy": lambda data, path: np.save(path, data.draw_images()),
    "atoms.npy": lambda data, path: np.save(path, data.draw_patch_atoms()),
    "regressor.npz": lambda data, path: data.regressor.model_.save(path),
    "booster.txt": lambda data, path: data.booster.save_model(path),
}
