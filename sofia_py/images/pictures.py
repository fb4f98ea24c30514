"""Image files decoded by Pillow, with checks for TIFF variants that Pillow silently misreads or reads in part."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sofia_py.images.batch import ImageBatch, validate_image_shape
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import Array

_SUBFILE_TYPE_TAG, _BITS_TAG, _COMPRESSION_TAG, _PHOTOMETRIC_TAG, _DESCRIPTION_TAG = 254, 258, 259, 262, 270
_SAMPLES_TAG, _PLANAR_TAG, _SUB_IFDS_TAG, _SAMPLE_FORMAT_TAG, _DEPTH_TAG = 277, 284, 330, 339, 32997
_PREVIEW_OR_MASK = 0b101
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ORIENTATION_TAG = 274  # In EXIF data.
_UNSUPPORTED_TIFF_MESSAGE = "corrupt or unsupported TIFF (64 bits, deep colour, many channels); use .npy"
# Pillow stores four bytes per colour pixel, and conversion, rotation and export each make a copy.
_PIXEL_BYTES = 15
_TRANSPOSE_BY_ORIENTATION = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def iter_tiff_pages(file: Any) -> Iterator[Any]:
    """Yield the pages that are not previews or masks, or the first page if there are no others."""
    has_page = False
    for index in range(file.n_frames):
        file.seek(index)
        if not _is_preview(file):
            has_page = True
            yield file
    if not has_page:
        file.seek(0)
        yield file


def _is_preview(page: Any) -> bool:
    return bool(page.tag_v2.get(_SUBFILE_TYPE_TAG, 0) & _PREVIEW_OR_MASK)


def describe_partial_tiff_read(page: Any) -> str | None:
    """Return a description of the part of `page` that Pillow reads, or None if it reads all of it."""
    tags, band_count = page.tag_v2, len(page.getbands())
    # For a very long stack, ImageJ and tifffile write only the tags of the first slice.
    is_stack = re.search(r'\bimages=(?!1\b)|"truncated": true', str(tags.get(_DESCRIPTION_TAG)))
    if tags.get(_DEPTH_TAG, 1) > 1 or (is_stack and page.n_frames == 1):
        return "the first slice of this stack"
    if tags.get(_SAMPLES_TAG, 1) > band_count:
        return f"{band_count} of its {tags[_SAMPLES_TAG]} channels"
    return "its preview" if _SUB_IFDS_TAG in tags and _is_preview(page) else None


def validate_tiff_layout(page: Any) -> None:
    """Raise `ValueError` for TIFF layouts that Pillow would decode incorrectly without an error."""
    tags = page.tag_v2
    compression, bits = tags.get(_COMPRESSION_TAG, 1), tags.get(_BITS_TAG, (1,))[0]
    if compression != 1 and tags.prefix == b"MM" and page.mode in ("I", "F"):
        raise ValueError(f"a big-endian signed TIFF must be uncompressed, got Compression={compression}")
    is_planar = tags.get(_PLANAR_TAG) == 2 and len(page.mode) > 1
    if compression == 1 and is_planar and bits > 8:
        raise ValueError(f"a TIFF with separate planes must have BitsPerSample <= 8, got {bits}; save it interleaved")


def is_high_bit_depth(page: Any) -> bool:
    """Return whether a page of any format is grey with values outside 0 to 255, which Pillow's conversions clip."""
    return page.mode[0] in "IF" or getattr(page, "tag_v2", {}).get(_SAMPLE_FORMAT_TAG) == (2,)


def convert_high_bit_depth(page: Any) -> Array:
    """Return float32 pixels, shape (height, width). Samples of 9 to 16 bits are scaled to the range 0 to 255.

    Wider samples rarely span their range, so they are not scaled.
    """
    tags, values = getattr(page, "tag_v2", {}), np.asarray(page)
    bits, is_signed = tags.get(_BITS_TAG, (16,))[0], tags.get(_SAMPLE_FORMAT_TAG) == (2,)
    if page.mode == "F":
        return values
    if bits in (8, 32):  # Pillow ignores the signedness at these depths.
        return values.view(f"{'i' if is_signed else 'u'}{values.itemsize}").astype(np.float32)
    grey = values.astype(np.float32) / np.float32((2**bits - 1) / 255)
    return 255 - grey if tags.get(_PHOTOMETRIC_TAG) == 0 else grey


def has_image_extension(path: str) -> bool:
    """Return whether `path` has the extension of a supported image file format."""
    return bool(re.search(r"(?i)\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|p[bgpn]m)\Z", path))


@dataclass(frozen=True)
class ImageFile:
    path: str
    label: int | None = None

    @property
    def name(self) -> str:
        """The path with unprintable characters escaped."""
        return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in self.path)

    def inspect_headers(self) -> tuple[bool, int]:
        """Return whether every page is grey, and the maximum bytes needed to decode one, from the headers alone."""
        is_grey, max_bytes = True, 0
        with self._open_image() as file:
            for page in _iter_pages(file):
                validate_image_shape(self.name, page.height, page.width, len(page.getbands()))
                is_grey &= page.mode in ("1", "L", "LA") or is_high_bit_depth(page)
                max_bytes = max(max_bytes, page.height * page.width * _PIXEL_BYTES)
        return is_grey, max_bytes

    def read_pages(self, channels: int, max_side: int | None = None) -> Iterator[ImageBatch]:
        """Yield each page upright, composited on white, with 1 or 3 `channels`, and downscaled to `max_side` pixels."""
        with self._open_image() as file:
            for page_number, page in enumerate(_iter_pages(file), 1):
                if part := _describe_partial_read(page):
                    raise SofiaError(f"{self.name}: only {part} can be read; split the file, or convert it to .npy")
                name = self.name if page_number == 1 else f"{self.name} page {page_number}"
                labels = None if self.label is None else np.array([self.label])
                images = ImageBatch.from_arrays(_decode_pixels(page, channels, max_side)[None], labels, name)
                annotation = images.annotations.get_bytes(0) + b" # " + name.encode()
                yield replace(images, annotations=TextArray.from_list([annotation]))

    @contextmanager
    def _open_image(self) -> Iterator[Any]:
        from PIL import Image

        Image.MAX_IMAGE_PIXELS = None  # `validate_image_shape` has a lower limit, and names the file.
        # Pillow warns only about tags, and raises for bad pixels.
        warnings.filterwarnings("ignore", module=r"PIL\.")
        # Given a path, Pillow memory-maps a grey TIFF, and corrupts the pixels if it has to rotate them.
        with open(self.path, "rb") as stream:
            is_tiff = stream.peek(2)[:2] in (b"II", b"MM")
            unknown_format = _UNSUPPORTED_TIFF_MESSAGE if is_tiff else f"expected {', '.join(_FORMATS)}"
            try:
                yield Image.open(stream, formats=_FORMATS)
            except SofiaError, MemoryError:
                raise
            except Exception as error:  # Each decoder raises different exception types.
                reason = unknown_format if isinstance(error, Image.UnidentifiedImageError) else error
                raise SofiaError(f"{self.name}: cannot decode the image: {reason}") from None


def _iter_pages(file: Any) -> Iterator[Any]:
    from PIL import ImageSequence

    if file.format == "TIFF":
        return iter_tiff_pages(file)
    # The additional frames of a camera's MPO file are previews.
    return iter([file]) if file.format == "MPO" else ImageSequence.Iterator(file)


def _describe_partial_read(page: Any) -> str | None:
    if page.format == "PPM" and _has_next_netpbm_image(page):
        return "the first of its concatenated images"
    return describe_partial_tiff_read(page) if page.format == "TIFF" else None


def _has_next_netpbm_image(page: Any) -> bool:
    """Return whether another header follows the pixels of a PBM, PGM or PPM image that is not loaded yet."""
    (tile,) = page.tile
    page.fp.seek(tile.offset)
    if tile.codec_name == "ppm_plain":
        return any(re.match(rb"[^#]*P[1-6]\s", line) for line in page.fp)
    is_16_bit = page.mode == "I" or (tile.codec_name == "ppm" and tile.args[-1] > 255)
    pixel_bits = {"1": 1, "F": 32}.get(page.mode, 16 if is_16_bit else 8) * len(page.getbands())
    page.fp.seek(page.height * -(-page.width * pixel_bits // 8), os.SEEK_CUR)
    return bool(re.match(rb"\s*P[1-7f]\s", page.fp.read(64)))


def _decode_pixels(page: Any, channels: int, max_side: int | None) -> Array:
    from PIL import Image

    mode = "L" if channels == 1 else "RGB"
    if page.format == "TIFF":
        validate_tiff_layout(page)
        page.info["xmp"] = b""  # Pillow rotates a TIFF as it loads it, and fails there on invalid XMP data.
    page.load()
    if is_high_bit_depth(page):
        image = Image.fromarray(convert_high_bit_depth(page))
    elif page.has_transparency_data:
        rgba, image = page.convert("RGBA"), Image.new("RGB", page.size, "white")
        image.paste(rgba, mask=rgba)
        del rgba
    else:
        image = page if page.mode == mode else page.convert("RGB")
    if image.mode not in (mode, "F"):
        image = image.convert(mode)
    if method := _get_transpose_method(page):
        image = image.transpose(Image.Transpose[method])
    if max_side is not None and max(image.size) > max_side:
        image = image.copy()
        image.thumbnail((max_side, max_side))
    return np.broadcast_to(np.atleast_3d(np.asarray(image)), (image.height, image.width, channels))


def _get_transpose_method(page: Any) -> str | None:
    """Return the `Image.Transpose` name that makes `page` upright. Pillow's `exif_transpose` fails on invalid tags."""
    try:
        return None if page.format == "TIFF" else _TRANSPOSE_BY_ORIENTATION.get(page.getexif().get(_ORIENTATION_TAG))
    except Exception:  # Ignore corrupt EXIF data, as image viewers do.
        return None
