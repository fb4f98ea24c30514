"""Data generators and reference computations for the k-means tests."""

import numpy as np
from scipy.spatial.distance import cdist


def make_rng(seed=0):
    return np.random.default_rng(seed)


def make_embeddings(row_count, width):
    """Return float32 rows on the unit sphere, in 30 diffuse groups."""
    rng = make_rng(1)
    rows = rng.normal(size=(30, width))[rng.integers(30, size=row_count)]
    rows += rng.normal(size=(row_count, width)) * rng.uniform(0.9, 1.6, (row_count, 1))
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float32)


def compute_objective(rows, centres):
    """Return the mean squared distance from each row to its nearest centre."""
    return cdist(rows, centres, "sqeuclidean").min(axis=1).mean()
