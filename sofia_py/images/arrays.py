"""Readers for image arrays: NumPy's `.npy` and `.npz`, CIFAR binary batches, and IDX (the format of MNIST)."""

import math
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, repeat
from typing import IO

import numpy as np

from sofia_py.images.batch import ImageBatch, validate_image_shape
from sofia_py.io.formats.npy import NpyHeader, read_npy_header
from sofia_py.runtime.errors import SofiaError, mark_setting, quote_token
from sofia_py.runtime.jit.array_types import Array
from sofia_py.runtime.memory import reserve_job_memory
from sofia_py.runtime.progress import log

_BATCH_BYTES = 1 << 20
_CIFAR_PIXEL_BYTES = 3 * 32 * 32
_CIFAR_BATCH_IMAGES = 256
# The class count of each label byte: CIFAR-10's, and CIFAR-100's coarse and fine labels.
_CIFAR_CLASS_COUNTS = ((10,), (20, 100))
IDX_MAGIC_BYTES = 4
_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@dataclass(frozen=True)
class ArrayStream:
    """An array whose header has been read, and whose values come next in the stream."""

    stream: IO[bytes]
    header: NpyHeader
    name: str

    @property
    def is_image_array(self) -> bool:
        return len(self.header.shape) in (3, 4) and self.header.dtype.kind in "biuf"

    def is_label_array_for(self, images: ArrayStream) -> bool:
        """Return whether this array has one number for each of `images`."""
        image_count = images.header.shape[0]
        return self.header.shape in ((image_count,), (image_count, 1)) and self.header.dtype.kind in "biuf"

    def read_chunks(self, chunk_length: int) -> Iterator[Array]:
        """Yield the array in chunks of `chunk_length` along its first axis."""
        (item_count, *shape), dtype = self.header.shape, self.header.dtype
        item_bytes = math.prod(shape) * dtype.itemsize
        for start in range(0, item_count, chunk_length):
            byte_count = min(chunk_length, item_count - start) * item_bytes
            if len(data := self.stream.read(byte_count)) < byte_count:
                raise SofiaError(
                    f"{self.name}: truncated file: the header declares {item_count} items, "
                    f"but only {start + len(data) // item_bytes} are present"
                )
            yield np.frombuffer(data, dtype).reshape(-1, *shape)
        if self.stream.read(1):
            raise SofiaError(f"{self.name}: unexpected data after {item_count} items; pass each file separately")


def read_image_array(images: ArrayStream, labels: ArrayStream | None = None) -> Iterator[ImageBatch]:
    """Yield batches from an array of shape (n, height, width[, channels]) or (n, channels, height, width)."""
    header, name = images.header, images.name
    if not images.is_image_array:
        raise SofiaError(
            f"{name}: expected a numeric array of images × height × width [× channels], got {header.dtype} "
            f"of shape {header.shape}; for one image per row, set {mark_setting('shape')}"
        )
    if header.fortran_order:
        raise SofiaError(f"{name}: expected C order, got Fortran order; save np.ascontiguousarray(images)")
    if labels is not None and not labels.is_label_array_for(images):
        raise SofiaError(
            f"{labels.name}: expected {header.shape[0]} numeric labels, one per image, "
            f"got {labels.header.dtype} of shape {labels.header.shape}"
        )
    shape = (*header.shape[1:], 1)[:3]
    channels_first = shape[0] <= 4 < min(shape[1:])
    if channels_first:
        log.info("%s: reading shape %s as images × channels × height × width", name, header.shape)
    validate_image_shape(name, *((*shape[1:], shape[0]) if channels_first else shape))
    image_bytes = math.prod(shape) * header.dtype.itemsize
    # Three images are in memory: the previous one, the next one, and a copy with interleaved channels.
    reserve_job_memory("an image", 3 * image_bytes)
    batch_size = max(_BATCH_BYTES // image_bytes, 1)
    label_chunks = repeat(None) if labels is None else (chunk.ravel() for chunk in labels.read_chunks(batch_size))
    for start, chunk, chunk_labels in zip(count(0, batch_size), images.read_chunks(batch_size), label_chunks):
        pixels = chunk.reshape(-1, *shape)
        pixels = np.moveaxis(pixels, 1, 3) if channels_first else pixels
        yield ImageBatch.from_arrays(pixels, chunk_labels, name, start)


def read_npy_images(stream: IO[bytes], name: str) -> Iterator[ImageBatch]:
    """Return an iterator over the unlabelled image batches of a `.npy` stream."""
    return read_image_array(ArrayStream(stream, read_npy_header(stream, name), name))


def read_npz_images(path: str, selected_keys: list[str]) -> Iterator[ImageBatch]:
    """Yield the batches of a `.npz` file. `selected_keys` names the image and label arrays if shapes are ambiguous."""
    try:
        with zipfile.ZipFile(path) as archive, ExitStack() as members:
            arrays = {}
            for member in archive.namelist():
                key = member.removesuffix(".npy")
                if key != member and (len(selected_keys) < 2 or key in selected_keys):
                    stream = members.enter_context(archive.open(member))
                    name = f"{path}:{quote_token(key.encode())[1:-1]}"
                    arrays[key] = ArrayStream(stream, read_npy_header(stream, name), name)
            yield from read_image_array(*_select_arrays(path, arrays, selected_keys))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise SofiaError(f"{path}: invalid .npz archive: {error}") from None


def _select_arrays(path: str, arrays: dict[str, ArrayStream], selected_keys: list[str]) -> list[ArrayStream]:
    for key in selected_keys:
        if key not in arrays:
            raise SofiaError(f"{path}: the archive has no array named {quote_token(key.encode(errors='replace'))}")
    keys = selected_keys[:1] or [key for key, array in arrays.items() if array.is_image_array]
    if len(keys) == 1 and arrays[keys[0]].is_image_array:
        images = arrays[keys[0]]
        labels = selected_keys[1:] or [key for key, array in arrays.items() if array.is_label_array_for(images)]
        if not labels and len(arrays) > 1:
            log.warning("%s: no array has one number per image, so the images have no labels", path)
        if len(labels) <= 1:
            return [arrays[key] for key in keys + labels]
    listing = ", ".join(f"{quote_token(key.encode())} {a.header.shape}" for key, a in list(arrays.items())[:8])
    raise SofiaError(
        f"{path}: cannot identify the image and label arrays among {listing or 'no arrays'}; "
        f"specify them as {path}:IMAGES,LABELS"
    )


def read_cifar(stream: IO[bytes], prefix: bytes, name: str) -> Iterator[ImageBatch]:
    """Yield the batches of a CIFAR file, whose first bytes, `prefix`, have already been read from `stream`.

    Each record has its label bytes, then red, green and blue planes of 32×32. The format has no signature, so it is
    detected by the positions of valid labels.
    """
    data = prefix + stream.read(_CIFAR_BATCH_IMAGES * (_CIFAR_PIXEL_BYTES + 1) - len(prefix))
    layouts = [class_counts for class_counts in _CIFAR_CLASS_COUNTS if _find_invalid_label(data, class_counts) is None]
    if not layouts:
        raise SofiaError(
            f"{name}: unknown format, expected CIFAR, IDX, .npy, .npz or an image file; "
            f"for one image per row, set {mark_setting('shape')}"
        )
    class_counts = min(layouts, key=lambda class_counts: len(data) % (_CIFAR_PIXEL_BYTES + len(class_counts)))
    record_bytes, start = _CIFAR_PIXEL_BYTES + len(class_counts), 0
    while data := data + stream.read(_CIFAR_BATCH_IMAGES * record_bytes - len(data)):
        if len(data) % record_bytes:
            number = start + len(data) // record_bytes + 1
            raise SofiaError(f"{name}: truncated CIFAR file: image {number} has fewer than {record_bytes} bytes")
        if (invalid := _find_invalid_label(data, class_counts)) is not None:
            raise SofiaError(f"{name}: image {start + invalid + 1} has an invalid CIFAR-{class_counts[-1]} label")
        records = np.frombuffer(data, np.uint8).reshape(-1, record_bytes)
        planes = records[:, len(class_counts) :].reshape(-1, 3, 32, 32)
        yield ImageBatch.from_arrays(np.moveaxis(planes, 1, 3), records[:, len(class_counts) - 1], name)
        data, start = b"", start + _CIFAR_BATCH_IMAGES


def _find_invalid_label(data: bytes, class_counts: tuple[int, ...]) -> int | None:
    """Return the index of the first record with a label byte outside `class_counts`, or None."""
    record_bytes = _CIFAR_PIXEL_BYTES + len(class_counts)
    for index, start in enumerate(range(0, len(data), record_bytes)):
        if any(label >= limit for label, limit in zip(data[start : start + len(class_counts)], class_counts)):
            return index
    return None


def is_idx_magic(magic: bytes) -> bool:
    """Return whether `magic` starts an IDX file: two zero bytes, a type code and the number of dimensions."""
    return len(magic) == IDX_MAGIC_BYTES and magic[:2] == b"\0\0" and magic[2] in _IDX_DTYPES and 1 <= magic[3] <= 4


def find_idx_labels_path(path: str) -> str | None:
    """Return the path of `train-labels-idx1-ubyte[.gz]` next to `train-images-idx3-ubyte`, or None if absent."""
    directory, name = os.path.split(path)
    name, match_count = re.subn(r"images([-._])idx[34]", r"labels\1idx1", name)
    uncompressed = os.path.join(directory, name.removesuffix(".gz"))
    candidates = [os.path.join(directory, name), uncompressed, f"{uncompressed}.gz"]
    return next(filter(os.path.exists, candidates), None) if match_count else None


def read_idx_header(stream: IO[bytes], magic: bytes, name: str) -> ArrayStream:
    """Read the rest of an IDX header that starts with `magic`, and return the array that follows it."""
    if not is_idx_magic(magic) or len(sizes := stream.read(4 * magic[3])) < 4 * magic[3]:
        raise SofiaError(f"{name}: invalid or truncated IDX header, starting with 0x{magic.hex()}")
    shape = struct.unpack(f">{magic[3]}I", sizes)
    return ArrayStream(stream, NpyHeader(shape, False, np.dtype(_IDX_DTYPES[magic[2]])), name)


def read_idx(images: ArrayStream, labels: ArrayStream | None) -> Iterator[ImageBatch]:
    """Return an iterator over the batches of an IDX image file and its optional label file."""
    if len(images.header.shape) == 1:
        raise SofiaError(f"{images.name}: expected IDX images, got labels; pass the image file instead")
    if labels is None:
        log.warning("%s: no labels-idx1 file in the same directory, so the images have no labels", images.name)
    return read_image_array(images, labels)
