import numpy as np
import pytest
from scipy.stats import chisquare

from sofia_py.images.batch import ImageBatch
from sofia_py.images.patches import PixelDescriptor, sample_patches
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.threads import use_threads


def make_indexed_images(sides):
    """Return images with distinct pixel values, so that a patch's first value identifies its position."""
    return [
        ImageBatch.from_arrays(n * 10_000 + np.arange(side * side).reshape(1, side, side, 1), np.array([n]), "test")
        for n, side in enumerate(sides)
    ]


def test_patches_are_exact_distinct_and_uniform_across_image_sizes():
    sides = np.tile([12, 40, 22], 20)
    patches, labels = sample_patches(make_indexed_images(sides), PixelDescriptor(3), 3000, seed=0)
    image, position = np.divmod(patches[:, 0].astype(int), 10_000)
    assert len(np.unique(patches[:, 0])) == len(patches) == 3000 and (labels == image).all()
    offsets = np.repeat(np.arange(3), 3) * sides[image, None] + np.tile(np.arange(3), 3)
    assert (patches == patches[:, :1] + offsets).all() and (position % sides[image] < sides[image] - 2).all()
    probabilities = (sides - 2) ** 2 / ((sides - 2) ** 2).sum()
    assert chisquare(np.bincount(image, minlength=60), 3000 * probabilities).pvalue > 0.01
    assert chisquare(np.bincount(position[sides[image] == 40] // 40)).pvalue > 0.01
    assert abs(np.corrcoef(image, np.arange(3000))[0, 1]) < 0.06


def test_sample_depends_on_seed_but_not_thread_count():
    def draw_sample(seed, count):
        with use_threads(count):
            return sample_patches(make_indexed_images([30] * 40), PixelDescriptor(2), 100, seed)[0]

    assert (draw_sample(0, 1) == draw_sample(0, 3)).all() and (draw_sample(0, 1) != draw_sample(1, 1)).any()


def test_count_above_available_patches_returns_all():
    assert sorted(sample_patches(make_indexed_images([3]), PixelDescriptor(2), 10**9, 0)[0][:, 0]) == [0, 1, 3, 4]


def test_mixed_channel_counts_and_oversized_samples_are_rejected():
    colour = ImageBatch.from_arrays(np.zeros((1, 5, 5, 3)), None, "colour")
    with pytest.raises(SofiaError, match="colour: expected 1 channels, as in the previous images, got 3"):
        sample_patches([*make_indexed_images([5]), colour], PixelDescriptor(2), 5, 0)
    with pytest.raises(SofiaError, match="exceed the limit"):
        sample_patches(
            [ImageBatch.from_arrays(np.zeros((1, 900, 900, 1), "u1"), None, "big")], PixelDescriptor(400), 10**5, 0
        )
