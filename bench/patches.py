"""Normalised and whitened 6×6 patches of CIFAR-10, computed with NumPy alone."""

import numpy as np

from bench.harness import get_data_directory


def sample_whitened_patches(count):
    """Return `count` random patches as float32, shape (count, 108)."""
    records = np.fromfile(get_data_directory("SOFIA_CIFAR10") / "data_batch_1.bin", np.uint8).reshape(-1, 3073)
    windows = np.lib.stride_tricks.sliding_window_view(records[:, 1:].reshape(-1, 3, 32, 32), (6, 6), (2, 3))
    image, top, left = np.random.default_rng(0).integers([len(records), 27, 27], size=(count, 3)).T
    patches = windows[image, :, top, left].reshape(count, -1).astype(np.float64)
    patches = (patches - patches.mean(1, keepdims=True)) / np.sqrt(patches.var(1, keepdims=True) + 10)
    patches -= patches.mean(0)
    variances, axes = np.linalg.eigh(patches.T @ patches / count)
    return (patches @ (axes / np.sqrt(variances + 0.1) @ axes.T)).astype(np.float32)
