"""Descriptors of square image patches (pixels or SIFT), and single-pass reservoir sampling of patches."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sofia_py.images.batch import ImageBatch
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import Array, Doubles, FloatMatrix, Ints
from sofia_py.runtime.memory import reserve_memory
from sofia_py.runtime.progress import log, track_progress
from sofia_py.runtime.threads import map_in_order

_MAX_SAMPLE_VALUES = 1 << 30
_JOB_VALUES = 1 << 20
_MAX_EXTRA_KEYS = 1 << 20  # The maximum number of keys per batch beyond those that could be retained.


@dataclass(frozen=True)
class PatchDescriptor(ABC):
    size: int  # The side length of a patch, in pixels.

    @abstractmethod
    def get_width(self, images: ImageBatch) -> int:
        """Return the number of values in one descriptor."""

    @abstractmethod
    def compute_descriptors(self, pixels: Array, image: Ints, top: Ints, left: Ints) -> FloatMatrix:
        """Return descriptors, shape (n, width), for n patches given by ascending `image` index and top left corner."""

    def get_dtype(self, images: ImageBatch) -> np.dtype[Any]:
        """Return the narrowest dtype that represents the descriptors of `images` exactly."""
        return np.dtype(np.float32)

    def count_positions(self, images: ImageBatch, stride: int = 1) -> tuple[int, int, int]:
        """Return the number of images, and the vertical and horizontal number of patch positions in each."""
        image_count, height, width, _ = images.pixels.shape
        if min(height, width) < self.size:
            raise SofiaError(
                f"{images.name}: an image of {height}×{width} is smaller than a patch of {self.size}×{self.size}"
            )
        return image_count, (height - self.size) // stride + 1, (width - self.size) // stride + 1


class PixelDescriptor(PatchDescriptor):
    """The pixels of a patch in row-major order, with interleaved channels."""

    @staticmethod
    def from_width(width: int, images: ImageBatch) -> PixelDescriptor:
        """Return the descriptor whose patches of `images` have `width` values, rounding the side length down."""
        return PixelDescriptor(max(math.isqrt(width // images.pixels.shape[3]), 1))

    def get_width(self, images: ImageBatch) -> int:
        return self.size**2 * images.pixels.shape[3]

    def get_dtype(self, images: ImageBatch) -> np.dtype[Any]:
        return images.pixels.dtype if images.pixels.dtype == np.uint8 else super().get_dtype(images)

    def compute_descriptors(self, pixels: Array, image: Ints, top: Ints, left: Ints) -> FloatMatrix:
        image_count, height, width, channels = pixels.shape
        shape = image_count, height - self.size + 1, width - self.size + 1, self.size, self.size * channels
        pixels = np.ascontiguousarray(pixels)
        windows = np.ndarray(shape, pixels.dtype, pixels, 0, (*pixels.strides[:3], pixels.strides[1], pixels.itemsize))
        return np.ascontiguousarray(windows[image, top, left].reshape(len(top), -1), np.float32)


class SiftDescriptor(PatchDescriptor):
    """OpenCV's upright descriptor of the grey image, 4×4 spatial bins by 8 directions, at unit length."""

    def get_width(self, images: ImageBatch) -> int:
        pixels = images.pixels
        if pixels.shape[3] not in (1, 3):
            raise SofiaError(f"{images.name}: SIFT requires 1 or 3 channels, got {pixels.shape[3]}")
        if pixels.dtype != np.uint8 and not (pixels.min() >= 0 and pixels.max() <= 255):
            raise SofiaError(f"{images.name}: SIFT pixels must be 0 to 255, got {pixels.min():g} to {pixels.max():g}")
        return 128

    def compute_descriptors(self, pixels: Array, image: Ints, top: Ints, left: Ints) -> FloatMatrix:
        starts = np.flatnonzero(np.diff(image, prepend=-1))
        slices = map(slice, starts, [*starts[1:], None])
        return np.concatenate([self._describe_image(pixels[image[part][0]], top[part], left[part]) for part in slices])

    def _describe_image(self, pixels: Array, top: Ints, left: Ints) -> FloatMatrix:
        import cv2

        cv2.setNumThreads(0)
        scale = 255 if pixels.dtype.kind in "bf" and pixels.max() <= 1 else 1
        margin = self.size // 4 + 8  # SIFT's outer bins and blur extend this many pixels beyond the patch.
        first_row = max(top.min() - margin, 0)
        band = pixels[first_row : top.max() + self.size + margin]
        band = np.ascontiguousarray(band if band.dtype == np.uint8 else np.rint(band * float(scale)), np.uint8)
        # OpenCV makes a cell 1.5 times as wide as the key point's size.
        centres = np.column_stack([left, top - first_row]) + self.size // 2
        points = [cv2.KeyPoint(x, y, self.size / 6, 0) for x, y in centres.tolist()]
        sift = cv2.SIFT.create(nOctaveLayers=1, sigma=1.0)
        return np.asarray(sift.compute(band, points)[1], np.float32) / np.float32(512)


def sample_patches(
    batches: Iterable[ImageBatch], descriptor: PatchDescriptor, count: int, seed: int
) -> tuple[Array, Doubles]:
    """Return at most `count` distinct patches in random order, shape (n, width), and their labels, shape (n,).

    Each patch gets a random key, and the lowest keys are retained. The dtype is float32, or uint8 for uint8 pixels.
    """
    reservoir = _Reservoir(descriptor, count, np.random.default_rng(seed))

    def extract_patches(job: tuple[ImageBatch, Ints, Doubles]) -> tuple[Array, ...]:
        images, indices, keys = job
        image, top, left = np.unravel_index(indices, descriptor.count_positions(images))
        patches = descriptor.compute_descriptors(images.pixels, image, top, left)
        return keys, patches.astype(descriptor.get_dtype(images), copy=False), images.labels[image]

    parts: list[tuple[Array, ...]] = []
    candidate_count = 0
    for part in map_in_order(extract_patches, reservoir.iter_jobs(batches)):
        parts.append(part)
        candidate_count += len(part[0])
        if candidate_count > 1.25 * count:
            for i, (keys, *arrays) in enumerate(parts):
                parts[i] = tuple(array[keys <= reservoir.max_key] for array in (keys, *arrays))
            candidate_count = sum(len(keys) for keys, *_ in parts)
    if not parts:
        raise SofiaError("expected at least one image in the input, got 0")
    if candidate_count < count:
        log.info("%d patches were requested, but the images contain only %d", count, candidate_count)
    return _gather_by_key(parts, min(count, candidate_count))


def _gather_by_key(parts: list[tuple[Array, ...]], count: int) -> tuple[Array, Doubles]:
    """Return the `count` patches with the lowest keys, and their labels. Each patch is copied only once."""
    keys, patches, labels = zip(*parts)
    order = np.argsort(np.concatenate(keys), kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    rows = np.empty((count, patches[0].shape[1]), np.result_type(*{part.dtype for part in patches}))
    for part, part_ranks in zip(patches, np.split(ranks, np.cumsum(list(map(len, keys))))):
        rows[part_ranks[part_ranks < count]] = part[part_ranks < count]
    return rows, np.concatenate(labels)[order[:count]]


class _Reservoir:
    """Draws random keys only for the patches that can still be among the `count` lowest."""

    def __init__(self, descriptor: PatchDescriptor, count: int, rng: np.random.Generator) -> None:
        self.descriptor, self.count, self.rng = descriptor, count, rng
        self.max_key, self.width = 1.0, 0
        self.keys: list[Doubles] = []
        self.key_count = 0

    def iter_jobs(self, batches: Iterable[ImageBatch]) -> Iterator[tuple[ImageBatch, Ints, Doubles]]:
        with track_progress("sampling", unit="image") as advance:
            for images in batches:
                patch_count = math.prod(self.descriptor.count_positions(images))
                self._validate_and_reserve(images, patch_count)
                keys = self._draw_keys(patch_count)
                if len(keys):
                    indices = np.sort(self.rng.choice(patch_count, len(keys), replace=False))
                    keys, job_size = self.rng.permutation(keys), max(_JOB_VALUES // self.width, 1)
                    images = replace(images, pixels=np.ascontiguousarray(images.pixels))
                    for start in range(0, len(keys), job_size):
                        yield images, indices[start : start + job_size], keys[start : start + job_size]
                advance(len(images))

    def _draw_keys(self, patch_count: int) -> Doubles:
        # Far more than `count` keys are expected below this bound, so in practice there are always enough.
        self.max_key = min(self.max_key, (1.1 * self.count + _MAX_EXTRA_KEYS) / patch_count)
        keys = self.max_key * self.rng.random(self.rng.binomial(patch_count, self.max_key))
        self.keys.append(keys)
        self.key_count += len(keys)
        if self.key_count > 1.1 * self.count:
            lowest = np.partition(np.concatenate(self.keys), self.count - 1)[: self.count].copy()
            self.keys, self.key_count, self.max_key = [lowest], self.count, lowest[-1]
        return keys[keys <= self.max_key]

    def _validate_and_reserve(self, images: ImageBatch, patch_count: int) -> None:
        width = self.descriptor.get_width(images)
        if self.width not in (0, width):
            channels, expected = images.pixels.shape[3], self.width // self.descriptor.size**2
            raise SofiaError(f"{images.name}: expected {expected} channels, as in the previous images, got {channels}")
        self.width = width
        sample_size = min(self.count, self.key_count + patch_count)
        if sample_size * width > _MAX_SAMPLE_VALUES:
            raise SofiaError(f"{self.count} patches of {width} values exceed the limit of {_MAX_SAMPLE_VALUES} values")
        # A patch is stored as a candidate and in the sample, with its key. To choose positions, NumPy shuffles
        # up to 50 for each one that it returns.
        patch_bytes = 5 * width * self.descriptor.get_dtype(images).itemsize // 2 + 100
        shuffle_bytes = 8 * min(patch_count, 50 * self.count) + 24 * min(patch_count, _MAX_EXTRA_KEYS)
        final_bytes = self.count * patch_bytes + shuffle_bytes
        reserve_memory("the sample of patches", sample_size * patch_bytes + shuffle_bytes, final_byte_count=final_bytes)
