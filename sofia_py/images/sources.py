"""Image batches from input paths: array files, image files, and directories with a subdirectory per class."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain

import numpy as np

from sofia_py.images.arrays import (
    IDX_MAGIC_BYTES,
    find_idx_labels_path,
    is_idx_magic,
    read_cifar,
    read_idx,
    read_idx_header,
    read_npy_images,
    read_npz_images,
)
from sofia_py.images.batch import ImageBatch, validate_image_shape
from sofia_py.images.pictures import ImageFile, has_image_extension
from sofia_py.io.file_source import LocalFileSource
from sofia_py.io.formats import npy
from sofia_py.io.paths import get_display_name, get_extension, open_input, open_output
from sofia_py.io.read_options import ReadOptions
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.matrix import SparseMatrix, as_dense
from sofia_py.runtime.errors import SettingError, SofiaError, mark_setting, quote_token
from sofia_py.runtime.memory import reserve_job_memory
from sofia_py.runtime.progress import log
from sofia_py.runtime.threads import map_in_order

ImageShape = tuple[int, int, int]  # Height, width and channels.
_UNSUPPORTED_IMAGE_PATTERN = re.compile(r"(?i)\.(avif|cr[23]|dcm|dng|exr|fits|hei[cf]|jp2|jxl|nef|np[yz]|pam|tga)\Z")


def list_image_files(
    directories: Sequence[str], classes_path: str | None = None, default_classes_path: str | None = None
) -> dict[str, list[ImageFile]]:
    """Return each directory's image files, sorted by name. Files outside any subdirectory have no label."""
    entries = {directory: _find_image_files(directory) for directory in directories}
    names = sorted({name for image_files in entries.values() for name, _ in image_files if name is not None})
    labels = _assign_labels(names, classes_path, default_classes_path) if names else {}
    return {
        directory: [ImageFile(path, None if name is None else labels[name]) for name, path in image_files]
        for directory, image_files in entries.items()
    }


def _find_image_files(directory: str) -> list[tuple[str | None, str]]:
    """Return the class name and path of each image file."""
    relative_paths = list(_walk_directory(directory))
    image_files = [(parts[0] if len(parts) > 1 else None, os.path.join(directory, *parts)) for parts in relative_paths]
    skipped = [ImageFile(path).name for _, path in image_files if not has_image_extension(path)]
    if len(skipped) == len(relative_paths):
        raise SofiaError(f"{directory}: no image files found; pass CIFAR, IDX and NumPy files individually")
    for name in filter(_UNSUPPORTED_IMAGE_PATTERN.search, skipped):
        raise SofiaError(f"{name}: unsupported format for an image in a directory; convert it to PNG, or move it out")
    if skipped:
        log.warning("skipped %d files without an image extension, starting with %s", len(skipped), skipped[0])
    return [(name, path) for name, path in image_files if has_image_extension(path)]


def _walk_directory(directory: str, ancestors: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if (real_path := os.path.realpath(directory)) in ancestors:
        raise SofiaError(f"{directory}: symbolic link cycle to {real_path}")
    for name in sorted(os.listdir(directory)):
        if not name.startswith(".") and name != "__MACOSX":
            if os.path.isdir(path := os.path.join(directory, name)):
                yield from ((name, *parts) for parts in _walk_directory(path, (*ancestors, real_path)))
            else:
                yield (name,)


def _assign_labels(names: list[str], path: str | None, default_path: str | None) -> dict[str, int]:
    """Return each class's label: from the list at `path`, else its name if numeric, else from `default_path`."""
    are_numbers = all(re.fullmatch(r"-?[0-9]{1,7}", name) for name in names) and len(set(map(int, names))) == len(names)
    if path is None and are_numbers:
        return {name: int(name) for name in names}
    if path is None and default_path == "-":
        raise SettingError(f"{mark_setting('classes')} is required to label named classes if the model is a pipe")
    path = path or default_path
    if path is not None:
        if os.path.exists(path):
            with open(path, "rb") as file:
                return _parse_class_list(names, file.read(), path)
        listing = b"".join(os.fsencode(name) + b"\n" for name in names)
        with open_output(path) as out:
            out.write(listing)
        log.info("%s stores the labels of the %d classes", path, len(names))
        return _parse_class_list(names, listing, path)
    return {name: label for label, name in enumerate(names)}


def _parse_class_list(names: list[str], listing: bytes, path: str) -> dict[str, int]:
    lines = (line.decode("utf-8-sig", "surrogateescape").strip() for line in listing.splitlines())
    listed_names = [line for line in lines if line]
    labels = {name: label for label, name in enumerate(listed_names)}
    if len(labels) < len(listed_names):
        raise SofiaError(f"{path}: class names must be unique, got {len(labels)} distinct in {len(listed_names)} lines")
    for name in names:
        if name.strip() not in labels:
            raise SofiaError(
                f"{path}: class {quote_token(os.fsencode(name))} is missing from the class list; "
                f"append it, or name another list with {mark_setting('classes')}"
            )
    return {name: labels[name.strip()] for name in names}


def read_images(
    paths: Sequence[str],
    shape: ImageShape | None = None,
    channels: int | None = None,
    classes: str | None = None,
    max_side: int | None = None,
    default_classes: str | None = None,
) -> Iterator[ImageBatch]:
    """Yield the image batches of each path in order. With a `shape`, each row of the input is one flattened image.

    Image files are converted to `channels` (by default 1 if all are grey, otherwise 3), and downscaled to at most
    `max_side` pixels per side. `classes` is the path of the list of class names. Without it, class
    names that are not numbers use the list at `default_classes`.
    """
    paths = paths or ["-"]
    for path in paths if max_side else ():
        if not (has_image_extension(path) or os.path.isdir(path)):
            raise SettingError(f"{mark_setting('max_side')} requires image files, got {get_display_name(path)}")
    if shape is not None:
        for path in paths:
            yield from _read_rows(path, shape)
        return
    image_files = {path: [ImageFile(path)] for path in paths if has_image_extension(path)}
    image_files |= list_image_files(list(filter(os.path.isdir, paths)), classes, default_classes)
    headers = [file.inspect_headers() for group in image_files.values() for file in group]
    channel_count = channels or (1 if all(is_grey for is_grey, _ in headers) else 3)
    reserve_job_memory("the largest picture", max((byte_count for _, byte_count in headers), default=0))
    label_paths = set(map(find_idx_labels_path, paths))  # A glob pattern also matches the label files.
    for path in paths:
        if path in image_files:
            yield from _read_image_files(image_files[path], channel_count, max_side)
        elif path not in label_paths:
            yield from _read_array_file(path)


def _read_image_files(image_files: Sequence[ImageFile], channels: int, max_side: int | None) -> Iterator[ImageBatch]:
    def decode_first_page(file: ImageFile) -> Iterator[ImageBatch]:
        """Decode the first page on a thread. Later pages are decoded lazily, since a stack can exceed memory."""
        pages = file.read_pages(channels, max_side)
        return chain([next(pages)], pages)

    return chain.from_iterable(map_in_order(decode_first_page, image_files))


def strip_array_names(path: str) -> str:
    """Return the file part of `path`: `sets.npz` for `sets.npz:x_train,y_train`."""
    return path if os.path.exists(path) else re.sub(r"(?i)(?<=\.npz):[^/]*$", "", path)


def _read_array_file(path: str) -> Iterator[ImageBatch]:
    name, file = get_display_name(path), strip_array_names(path)
    if file.lower().endswith(".npz"):
        yield from read_npz_images(file, list(filter(None, path[len(file) + 1 :].split(","))))
        return
    with ExitStack() as streams:
        stream = streams.enter_context(open_input(path))
        if stream.peek(1)[:1] == npy.NPY_MAGIC[:1]:
            yield from read_npy_images(stream, name)
            return
        if not (magic := stream.read(IDX_MAGIC_BYTES)):
            raise SofiaError(f"{name}: expected image data, got an empty file")
        # A dark CIFAR image can start with valid IDX magic bytes.
        if not is_idx_magic(magic) or (get_extension(path) == "bin" and "idx" not in os.path.basename(path)):
            yield from read_cifar(stream, magic, name)
            return
        labels = None
        if labels_path := find_idx_labels_path(path):
            label_stream = streams.enter_context(open_input(labels_path))
            labels = read_idx_header(label_stream, label_stream.read(IDX_MAGIC_BYTES), labels_path)
        yield from read_idx(read_idx_header(stream, magic, name), labels)


def _read_rows(path: str, shape: ImageShape) -> Iterator[ImageBatch]:
    name, value_count = get_display_name(path), math.prod(shape)
    validate_image_shape(name, *shape)
    reserve_job_memory("an image", 24 * value_count)  # Stored both as a sparse and as a dense row.
    columns = ModelColumns(np.arange(1, value_count + 1, dtype=np.uint32))
    for block in LocalFileSource([path], ReadOptions()).iter_blocks():
        for rows in block.drop_placeholders().iter_batches(max((1 << 20) // value_count, 1)):
            features = rows.features
            if isinstance(features, SparseMatrix):
                invalid = np.flatnonzero((features.indices < 1) | (features.indices > value_count))
                if len(invalid):
                    index = features.indices[invalid[0]]
                    message = f"feature index must be from 1 to {value_count} for {mark_setting('shape')}, got {index}"
                    raise rows.make_line_error(features.get_row_indices()[invalid[0]], message)
            elif features.shape[1] > value_count or (features.shape[1] < value_count and get_extension(path) == "npy"):
                message = f"expected {value_count} values for {mark_setting('shape')}, got {features.shape[1]}"
                raise rows.make_line_error(0, message)
            pixels = as_dense(columns.build_tile(rows, dense=True).matrix)
            yield ImageBatch(pixels.reshape(-1, *shape), rows.labels, rows.annotations, name)
