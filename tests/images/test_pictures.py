"""Image files as cameras, scanners and microscopes write them."""

import struct
import warnings
import zlib
from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from sofia_py.images.sources import read_images
from sofia_py.runtime.errors import SofiaError

COLOUR = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
GREY = COLOUR[..., 0]
# How a picture with each orientation tag is stored, by the TIFF standard.
STORED_BY_ORIENTATION = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: a[::-1, ::-1],
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def read_pages(path, **options):
    with warnings.catch_warnings(record=True) as caught:
        pages = [images.pixels[0].squeeze() for images in read_images([str(path)], **options)]
    assert not caught
    return pages


def pack_tags(order, tags):
    packed = (struct.pack(order + "HHI4s", *tag) for tag in sorted(tags))
    return struct.pack(order + "H", len(tags)) + b"".join(packed) + bytes(4)


def write_tiff(path, values, compressed=False, extra_tags=(), **overrides):
    """Write a single-strip grey TIFF in the dtype and byte order of `values`, which Pillow cannot do."""
    order = ">" if values.dtype.byteorder == ">" else "<"
    data = overrides.pop("data", values.tobytes())
    data = zlib.compress(data) if compressed else data
    tags = {256: values.shape[1], 257: len(values), 258: 8 * values.itemsize, 259: 8 if compressed else 1}
    tags |= {262: 1, 273: 8, 278: len(values), 279: len(data), 339: " uif".index(values.dtype.kind)}
    tags |= {int(name[1:]): value for name, value in overrides.items()}
    shorts = [(tag, 3, 1, struct.pack(order + "H", value)) for tag, value in tags.items()]
    header = (b"MM" if order == ">" else b"II") + struct.pack(order + "HI", 42, 8 + len(data))
    path.write_bytes(header + data + pack_tags(order, [*shorts, *extra_tags]))
    return path


@pytest.mark.parametrize("pixels", [GREY, GREY.astype(np.uint16) * 257, GREY.astype(np.float32), COLOUR])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_tiff_orientation_tag_is_applied(tmp_path, pixels, compression):
    for orientation, transform in STORED_BY_ORIENTATION.items():
        image = Image.fromarray(transform(pixels).copy())
        image.save(tmp_path / "a.tif", tiffinfo={274: orientation}, compression=compression)
        assert_array_equal(read_pages(tmp_path / "a.tif"), [COLOUR if pixels.ndim == 3 else GREY])


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_exif_orientation_is_applied(tmp_path, name):
    for orientation, transform in STORED_BY_ORIENTATION.items():
        exif = Image.Exif()
        exif[274] = orientation
        Image.fromarray(transform(COLOUR).copy()).save(tmp_path / name, exif=exif, lossless=True)
        assert_array_equal(read_pages(tmp_path / name), [COLOUR])


INVALID_TAGS = [
    (282, 2, 3, b"72"),  # A resolution as text.
    (34665, 4, 1, b"\xff\xff\xff\x7f"),  # An offset beyond the end of the file.
    (34853, 2, 2, b"x"),  # Text in place of a pointer.
    (50000, 2, 900, b"\x08"),  # Truncated text.
    (700, 3, 2, b"\1\0\2\0"),  # Numbers in place of XMP.
]


@pytest.mark.parametrize("invalid_tag", INVALID_TAGS)
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_invalid_exif_tag_is_ignored(tmp_path, name, invalid_tag):
    Image.fromarray(COLOUR).save(tmp_path / name)
    (original,) = read_pages(tmp_path / name)
    exif = b"Exif\0\0II*\0\x08\0\0\0" + pack_tags("<", [(274, 3, 1, b"\6"), invalid_tag])
    Image.fromarray(COLOUR).save(tmp_path / name, exif=exif)
    assert_array_equal(read_pages(tmp_path / name), [np.rot90(original, -1)])


@pytest.mark.parametrize("invalid_tag", INVALID_TAGS)
def test_invalid_tiff_tag_is_ignored(tmp_path, invalid_tag):
    assert_array_equal(
        read_pages(write_tiff(tmp_path / "a.tif", np.rot90(GREY), extra_tags=[invalid_tag], t274=6)), [GREY]
    )


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_corrupt_exif_data_is_ignored(tmp_path, name):
    Image.fromarray(COLOUR).save(tmp_path / name)
    original = read_pages(tmp_path / name)
    for garbage in b"not tags at all", b"II*\0", b"II*\0\xff\xff\0\0":
        Image.fromarray(COLOUR).save(tmp_path / name, exif=b"Exif\0\0" + garbage)
        assert_array_equal(read_pages(tmp_path / name), original)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kind", ["i1", "<u2", ">u2", "<i2", ">i2", "<u4", "<i4", ">i4", "<f4", ">f4"])
def test_high_bit_depth_tiff_is_decoded_correctly_or_rejected(tmp_path, kind, compressed):
    limits = np.iinfo(kind.replace("f", "i"))
    values = np.linspace(limits.min, limits.max, 12).reshape(3, 4).astype(kind)
    path = write_tiff(tmp_path / "a.tif", values, compressed)
    if compressed and kind in (">i2", ">i4", ">f4"):
        with pytest.raises(SofiaError, match=r"a\.tif.*must be uncompressed"):
            read_pages(path)
    else:
        assert_allclose(read_pages(path), [values / (257 if values.itemsize == 2 else 1)], rtol=1e-6)


def test_twelve_bit_and_inverted_tiffs_decode_and_planar_is_rejected(tmp_path):
    sixteen_bit = GREY.astype("<u2") * 257
    assert_array_equal(read_pages(write_tiff(tmp_path / "a.tif", sixteen_bit, t262=0)), [255 - GREY])
    packed = write_tiff(tmp_path / "a.tif", sixteen_bit[:1, :2], data=b"\xff\xf5\x55", t258=12)
    assert_allclose(read_pages(packed), [[255, 85]], rtol=1e-6)
    with pytest.raises(SofiaError, match="separate planes"):
        read_pages(write_tiff(tmp_path / "a.tif", sixteen_bit, data=sixteen_bit.tobytes() * 3, t262=2, t277=3, t284=2))


def test_tiff_yields_every_page_except_previews(tmp_path):
    from PIL.TiffImagePlugin import AppendingTiffWriter

    pages = (GREY, {}), (GREY[::2, ::2], {254: 1}), (np.rot90(COLOUR), {274: 6}), (GREY[:4], {254: 2})
    with AppendingTiffWriter(str(tmp_path / "a.tif"), True) as file:
        for pixels, tags in pages:
            Image.fromarray(pixels.copy()).save(file, "TIFF", tiffinfo=tags)
            file.newFrame()
    for max_side in None, 10:
        first, second, third = read_images([str(tmp_path / "a.tif")], max_side=max_side)
        assert_array_equal(first.pixels[0], np.dstack([GREY] * 3))
        assert_array_equal(second.pixels[0], COLOUR)
        assert_array_equal(third.pixels[0, ..., 1], GREY[:4])
        assert third.annotations.get_bytes(0).endswith(b"a.tif page 3")
    assert [len(page) for page in read_pages(tmp_path / "a.tif", max_side=5)] == [3, 3, 2]


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_animation_yields_every_frame(tmp_path, name):
    first, second = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    first.save(tmp_path / name, save_all=True, append_images=[second], lossless=True)
    assert_array_equal(read_pages(tmp_path / name), [np.asarray(first), np.asarray(second)])


@pytest.mark.parametrize(
    "image",
    [
        b"P1 2 2\n1 0\n0 1\n",
        b"P2 2 1 9\n3 4 # P2 \n",
        b"P4 9 2\nP5 x",
        b"P5 4 1 255\nP5 x",
        b"P5 2 2 65535\nxxxxP5 x",
        b"P6 2 1 1000\n" + bytes(12),
    ],
)
def test_concatenated_netpbm_images_are_rejected(tmp_path, image):
    (tmp_path / "a.pnm").write_bytes(image)
    assert len(read_pages(tmp_path / "a.pnm")) == 1
    (tmp_path / "a.pnm").write_bytes(2 * image)
    with pytest.raises(SofiaError, match="only the first of its concatenated images"):
        read_pages(tmp_path / "a.pnm")


def test_leading_preview_page_is_skipped(tmp_path):
    from PIL.TiffImagePlugin import AppendingTiffWriter

    with AppendingTiffWriter(str(tmp_path / "a.tif"), True) as file:
        for pixels, tags in (GREY[::2, ::2], {254: 1}), (GREY, {}):
            Image.fromarray(pixels.copy()).save(file, "TIFF", tiffinfo=tags)
            file.newFrame()
    assert_array_equal(read_pages(tmp_path / "a.tif"), [GREY])


@pytest.mark.parametrize(
    ("tags", "part"),
    [
        ({270: "ImageJ=1.54\nimages=10\n"}, "the first slice of this stack"),
        ({270: '{"shape": [5, 6, 10], "truncated": true}'}, "the first slice of this stack"),
        ({32997: 5}, "the first slice of this stack"),
        ({254: 1, 330: 8}, "its preview"),
        ({270: "ImageJ=1.54\nimages=1\n"}, None),
    ],
)
def test_partially_readable_tiff_is_rejected(tmp_path, tags, part):
    Image.fromarray(GREY.copy()).save(tmp_path / "a.tif", tiffinfo=tags)
    with pytest.raises(SofiaError, match=f"a.tif: only {part} can be read") if part else nullcontext():
        assert_array_equal(read_pages(tmp_path / "a.tif"), [GREY])


def test_extra_channels_and_float64_are_rejected(tmp_path):
    infrared = write_tiff(tmp_path / "a.tif", GREY, data=np.dstack([COLOUR, GREY]).tobytes(), t262=2, t277=4, t338=0)
    with pytest.raises(SofiaError, match="only 3 of its 4 channels"):
        read_pages(infrared)
    with pytest.raises(SofiaError, match=r"a\.tif.*64 bits"):
        read_pages(write_tiff(tmp_path / "a.tif", GREY.astype("<f8")))
