"""Pooled image features, computed a tile of patches at a time, and the output of patches and features."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from sofia_py.features.sparsify import sparsify_codes
from sofia_py.images.batch import ImageBatch
from sofia_py.images.patches import PatchDescriptor, PixelDescriptor, SiftDescriptor
from sofia_py.images.pooling import FusedSoftThreshold, PoolAccumulator, PoolingSettings
from sofia_py.io.formats.libsvm_writer import WRITER_BYTES_PER_FEATURE, format_rows
from sofia_py.io.formats.npy import NpyWriter, make_labelled_records, make_matrix_rows
from sofia_py.io.paths import get_extension, open_output
from sofia_py.model.model import StoredModel
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import as_sparse
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import SettingError, SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Array, Doubles, FloatMatrix, Ints
from sofia_py.runtime.memory import reserve_job_memory, reserve_memory
from sofia_py.runtime.progress import track_progress
from sofia_py.runtime.threads import map_in_order

OutputBlock = tuple[Doubles, TextArray, FloatMatrix]  # Labels, annotations and feature rows.
MAX_IMAGE_FEATURES = 1 << 22
_TILE_VALUES = 1 << 21  # A tile of patches, or of their codes, has at most this many values.
_JOB_VALUES = 1 << 18  # One job produces about this many feature values.
_CHUNK_PATCHES = 1 << 14  # A float32 sum over this many patches is still accurate.
_FUSED_VALUES = 1 << 19  # The number of patch values per call of the fused kernel.


def write_image_rows[Job](
    path: str, build_block: Callable[[Job], OutputBlock], jobs: Iterable[Job], precision: int, keep_zeros: bool = False
) -> None:
    """Build and format each job's rows on threads, and write them in order as libsvm text or `.npy` records."""
    is_npy = get_extension(path) == "npy"

    def format_job(job: Job) -> tuple[int, Array]:
        labels, annotations, rows = build_block(job)
        if is_npy:
            return len(rows), make_labelled_records(labels, rows)
        sparse_rows = as_sparse(rows) if keep_zeros else sparsify_codes(rows)
        return len(rows), format_rows(annotations, sparse_rows, precision=precision)

    with open_output(path, seekable=is_npy) as out, track_progress("writing", unit="row") as advance:
        writer = None
        for row_count, data in map_in_order(format_job, jobs):
            writer = writer or (NpyWriter(out, data.dtype) if is_npy else out)
            writer.write(data)
            advance(row_count)
        if writer is None:
            raise SofiaError("expected at least one image in the input, got 0")
        if is_npy:
            writer.update_header()


def get_descriptor_width(model: StoredModel) -> int:
    """Return the number of values per patch that `model` expects."""
    return max(model.columns.dimensionality, model.dimensionality) - 1


@dataclass(frozen=True)
class ImageFeatureExtractor:
    model: StoredModel  # Its encoder must be configured.
    pooling: PoolingSettings = PoolingSettings()  # noqa: RUF009 - It is frozen.
    descriptor: PatchDescriptor | None = None  # None means pixel patches of the size that the model expects.
    stride: int = 1

    def __post_init__(self) -> None:
        dictionary = self.model.get_single_dictionary()
        if self.width > MAX_IMAGE_FEATURES:
            raise SettingError(f"{self.width} features per image exceed the limit of {MAX_IMAGE_FEATURES}")
        reserve_memory("the model", 2 * dictionary.vectors.nbytes + self.model.estimate_layout_bytes())

    @property
    def width(self) -> int:
        return self.pooling.region_count * self.model.width

    @property
    def channel_count(self) -> int:
        """1 for grey or 3 for colour. The model's width decides it, since no square is three times another."""
        width = get_descriptor_width(self.model)
        return 1 if isinstance(self.descriptor, SiftDescriptor) or math.isqrt(width) ** 2 == width else 3

    def split_into_jobs(self, batches: Iterable[ImageBatch]) -> Iterator[ImageBatch]:
        """Yield small batches whose boundaries do not depend on the thread count."""
        for images in batches:
            _, y_count, x_count = self._resolve_descriptor(images).count_positions(images, self.stride)
            job_size = max(min(_CHUNK_PATCHES // (y_count * x_count), _JOB_VALUES // self.width), 1)
            reserve_job_memory("pooling", self._estimate_job_bytes(job_size, y_count, x_count))
            for start in range(0, len(images), job_size):
                yield images[start : start + job_size]

    def __call__(self, images: ImageBatch) -> FloatMatrix:
        """Return the features, shape (images, width): the pooled codes of each region in order."""
        patch_count = math.prod(self._resolve_descriptor(images).count_positions(images, self.stride))
        images = replace(images, pixels=np.ascontiguousarray(images.pixels))
        starts = range(0, patch_count, _CHUNK_PATCHES)
        chunks = (np.arange(start, min(start + _CHUNK_PATCHES, patch_count)) for start in starts)
        accumulators = (self._pool_patches(images, chunk) for chunk in chunks)
        return reduce(PoolAccumulator.merge_from, accumulators).compute_features()

    def _estimate_job_bytes(self, image_count: int, y_count: int, x_count: int) -> int:
        """Return a job's memory: four float32 copies of a tile and of the pools, and the formatted features."""
        max_cells = sum(self.pooling.grids) - len(self.pooling.grids) + 1
        pool_values = image_count * min(max_cells, y_count) * min(max_cells, x_count) * self.model.width
        return 16 * (_TILE_VALUES + pool_values) + WRITER_BYTES_PER_FEATURE * image_count * self.width

    def _pool_patches(self, images: ImageBatch, patch_indices: Ints) -> PoolAccumulator:
        """Return the pooled codes of the patches of `images` with the flat indices `patch_indices`."""
        feature_map, descriptor = self.model.maps[0], self._resolve_descriptor(images)
        positions, width = descriptor.count_positions(images, self.stride), descriptor.get_width(images)
        pools = PoolAccumulator(self.pooling, positions, self.model.width, feature_map.splits_by_sign)

        def iter_tiles(max_rows: int) -> Iterator[tuple[Ints, Tile]]:
            for indices in np.array_split(patch_indices, -(-len(patch_indices) // max(max_rows, 1))):
                image, row, column = np.unravel_index(indices, positions)
                patches = descriptor.compute_descriptors(images.pixels, image, row * self.stride, column * self.stride)
                tile = self.model.columns.build_tile(make_matrix_rows(patches), dense=True)
                yield pools.get_cell_indices(image, row, column), tile

        if self._fused_encoder:
            fused_tiles = iter_tiles(_FUSED_VALUES // width)
            pools.values = self._fused_encoder.encode_and_pool(fused_tiles, len(pools.values), self.pooling.use_max)
        else:
            unsplit = replace(feature_map, split=False)
            encode = unsplit.transform_sparse if feature_map.is_pruned else unsplit.compute_codes
            for cells, tile in iter_tiles(_TILE_VALUES // max(width, self.model.width)):
                pools.add_codes(cells, encode(tile))
        return pools

    @cached_property
    def _fused_encoder(self) -> FusedSoftThreshold | None:
        return FusedSoftThreshold.from_feature_map(self.model.maps[0])

    def _resolve_descriptor(self, images: ImageBatch) -> PatchDescriptor:
        expected_width = get_descriptor_width(self.model)
        descriptor = self.descriptor or PixelDescriptor.from_width(expected_width, images)
        if (width := descriptor.get_width(images)) != expected_width:
            size, channels = descriptor.size, images.pixels.shape[3]
            raise SofiaError(
                f"{images.name}: a patch of {size}×{size}×{channels} has {width} values, but the model expects "
                f"{expected_width}; train it on patches of these images, "
                f"with the same {mark_setting('descriptor')} and {mark_setting('size')}"
            )
        return descriptor
