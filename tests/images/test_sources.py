import gzip
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sofia_py.images.sources import read_images
from sofia_py.runtime.errors import SofiaError

PIXELS = np.random.default_rng(0).integers(0, 256, (400, 32, 32, 3), np.uint8)
LABELS = np.arange(400, dtype=np.uint8) % 10
GREY = PIXELS[..., 0]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_arrays(*paths, **options):
    batches = list(read_images(paths, **options))
    return np.concatenate([batch.pixels for batch in batches]), np.concatenate([batch.labels for batch in batches])


def assert_images_equal(actual, pixels, labels=np.nan):
    np.testing.assert_array_equal(actual[0], pixels.reshape(*pixels.shape[:3], -1))
    np.testing.assert_array_equal(actual[1], labels)


def assert_rejected(message, *paths, **options):
    with pytest.raises(SofiaError, match=message):
        read_arrays(*paths, **options)


def encode_cifar(pixels, *labels):
    return np.column_stack([*labels, pixels.transpose(0, 3, 1, 2).reshape(len(pixels), -1)]).tobytes()


def encode_idx(array, code=8):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


def save_image(path, image, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)


@pytest.mark.parametrize("count", [1, 256, 400])
def test_cifar_10_and_100_batches_are_read(count):
    pixels, labels = PIXELS[:count], LABELS[:count]
    Path("ten.bin").write_bytes(encode_cifar(pixels, labels))
    Path("hundred.bin.gz").write_bytes(gzip.compress(encode_cifar(pixels, labels, labels * 11), 1))
    assert_images_equal(read_arrays("ten.bin"), pixels, labels)
    assert_images_equal(read_arrays("hundred.bin.gz"), pixels, labels * 11)


def test_cifar_file_starting_with_idx_magic_is_read_as_cifar():
    pixels = PIXELS[:2].copy()
    pixels[0, 0, :3, 0] = 0, 8, 3
    Path("dark.bin").write_bytes(encode_cifar(pixels, LABELS[:2]))
    assert_images_equal(read_arrays("dark.bin"), pixels, LABELS[:2])


def test_corrupt_and_unknown_files_are_rejected():
    Path("short.bin").write_bytes(encode_cifar(PIXELS, LABELS)[:-1])
    Path("label.bin").write_bytes(encode_cifar(PIXELS, np.where(np.arange(400) == 299, 77, LABELS)))
    Path("rows").write_text("1 1:2\n")
    Path("empty").touch()
    Path("bad.npz").write_text("PK")
    assert_rejected("short.bin: truncated CIFAR file: image 400", "short.bin")
    assert_rejected("image 300 has an invalid CIFAR-10 label", "label.bin")
    assert_rejected("rows: unknown format, expected CIFAR.*set shape", "rows")
    assert_rejected("empty: .* got an empty file", "empty")
    assert_rejected("bad.npz: invalid .npz", "bad.npz")


def test_idx_label_file_is_detected_and_validated(caplog):
    images, labels = "a-images-idx3-ubyte", "a-labels-idx1-ubyte.gz"
    Path(images).write_bytes(encode_idx(GREY.astype(">i2"), 0x0B))
    assert_images_equal(read_arrays(images), GREY)
    assert "no labels" in caplog.text
    Path(labels).write_bytes(gzip.compress(encode_idx(LABELS)))
    assert_images_equal(read_arrays(images, labels), GREY, LABELS)
    assert_rejected("got labels", labels)
    Path(labels).write_bytes(gzip.compress(encode_idx(LABELS[:9])))
    assert_rejected("expected 400 numeric labels", images)


@pytest.mark.parametrize(
    "data, message",
    [
        (encode_idx(GREY)[:-1], "declares 400 items, but only 399 are present"),
        (encode_idx(GREY) * 2, "unexpected data after"),
        (encode_idx(GREY)[:9], "truncated IDX header"),
        (struct.pack(">4I", 0x803, 1, 2**31, 2**31), "exceeds the limit"),
        (struct.pack(">4I", 0x803, 1, 0, 5), "no pixels"),
    ],
    ids=range(5),
)
def test_corrupt_idx_file_is_rejected(data, message):
    Path("file").write_bytes(data)
    assert_rejected(message, "file")


@pytest.mark.parametrize("pixels", [GREY, GREY > 9, PIXELS[..., :2] / 7, np.tile(PIXELS[:5], 3).astype(">f4")])
def test_npy_accepts_any_channel_count_and_dtype(pixels):
    np.save("a.npy", pixels)
    assert_images_equal(read_arrays("a.npy"), pixels)


def test_npy_layouts_are_detected_or_rejected():
    np.save("planes.npy", np.ascontiguousarray(PIXELS.transpose(0, 3, 1, 2)))
    assert_images_equal(read_arrays("planes.npy"), PIXELS)
    np.save("fortran.npy", np.asfortranarray(GREY))
    assert_rejected("Fortran", "fortran.npy")
    np.save("flat.npy", PIXELS.reshape(400, -1))
    assert_rejected("shape", "flat.npy")
    assert_images_equal(read_arrays("flat.npy", shape=(32, 32, 3)), PIXELS)
    assert_rejected("expected 1024 values for shape, got 3072", "flat.npy", shape=(32, 32, 1))
    np.save("nan.npy", np.where(np.arange(400)[:, None, None] == 350, np.nan, GREY))
    assert_rejected("image 351 has a value that is not finite", "nan.npy")


def test_npz_arrays_are_selected_automatically_unless_ambiguous():
    np.savez_compressed("one.npz", PIXELS, LABELS[:, None], names=["cat", "dog"])
    assert_images_equal(read_arrays("one.npz"), PIXELS, LABELS)
    np.savez("two.npz", x_train=GREY, y_train=LABELS, ids=LABELS + 1, x_test=GREY[:7], y_test=LABELS[:7])
    assert_images_equal(read_arrays("two.npz:x_test"), GREY[:7], LABELS[:7])
    assert_images_equal(read_arrays("two.npz:x_train,y_train"), GREY, LABELS)
    assert_rejected("two.npz:IMAGES,LABELS", "two.npz")
    assert_rejected("cannot identify", "two.npz:x_train")
    assert_rejected('no array named "x"', "two.npz:x")


def test_libsvm_rows_are_reshaped_to_images():
    Path("rows").write_text("3 2:5 4:7\n1 1:1\n")
    assert_images_equal(read_arrays("rows", shape=(2, 2, 1)), np.array([[[0, 5], [0, 7]], [[1, 0], [0, 0]]]), [3, 1])
    assert_rejected("rows:1: feature index must be from 1 to 3 for shape, got 4", "rows", shape=(1, 3, 1))


def test_directory_yields_mixed_formats_and_skips_other_files(caplog):
    save_image("set/dog/a.PNG", PIXELS[0, :20])
    save_image("set/cat/deeper/b.bmp", GREY[1])
    save_image("set/loose\n.png", PIXELS[2])
    Path("set/cat/._b.png").write_text("metadata")
    Path("set/cat/notes.txt").touch()
    cat, dog, unlabelled = read_images(["set"])
    assert_images_equal((cat.pixels, cat.labels), np.repeat(GREY[1:2, ..., None], 3, axis=3), [0])
    assert_images_equal((dog.pixels, dog.labels), PIXELS[:1, :20], [1])
    assert unlabelled.annotations.get_bytes(0) == rb"? # set/loose\n.png" and "set/cat/notes.txt" in caplog.text
    assert_images_equal(read_arrays("set/cat"), GREY[1:2], [0])
    Path("set/cat/c.HEIC").touch()
    assert_rejected("c.HEIC: unsupported format", "set")


def test_labels_come_from_directory_names_or_class_file():
    for directory in "train/a", "train/b", "test/b", "other/c", "digits/10", "digits/9":
        save_image(f"{directory}/1.png", GREY[0])
    assert read_arrays("digits")[1].tolist() == [10, 9]
    assert read_arrays("train", classes="names")[1].tolist() == [0, 1]
    assert read_arrays("test", classes="names")[1].tolist() == [1]
    assert_rejected('names: class "c" is missing', "other", classes="names")
    Path("names").write_bytes("\ufeffb \r\n\r\na".encode())
    assert read_arrays("train", classes="names")[1].tolist() == [1, 0]


def test_bit_depth_alpha_orientation_and_palette_are_applied():
    save_image("deep.png", GREY[0].astype(np.uint16) * 257)
    assert_images_equal(read_arrays("deep.png"), GREY[:1])
    save_image("clear.png", np.dstack([np.zeros_like(PIXELS[0]), 255 - GREY[0]]))
    assert_images_equal(read_arrays("clear.png", channels=1), GREY[:1])
    exif = Image.Exif()
    exif[0x0112] = 6  # Rotate clockwise.
    save_image("turned.png", np.rot90(PIXELS[0]), exif=exif)
    assert_images_equal(read_arrays("turned.png"), PIXELS[:1])
    palette = Image.fromarray(PIXELS[0]).quantize(16)
    save_image("palette.gif", palette)
    assert_images_equal(read_arrays("palette.gif"), np.asarray(palette.convert("RGB"))[None])


def test_max_side_downscales_only_larger_images():
    ramp = np.broadcast_to(np.arange(0, 240, 2, dtype=np.uint8), (60, 120))
    for name, pixels in ("wide.png", ramp), ("deep.png", ramp.astype(np.uint16) * 257):
        save_image(name, pixels)
        downscaled = read_arrays(name, max_side=40)[0][0, ..., 0]
        np.testing.assert_allclose(downscaled, ramp.reshape(20, 3, 40, 3).mean(axis=(1, 3)), atol=1)
    save_image("small.png", PIXELS[0])
    assert_images_equal(read_arrays("small.png", max_side=40), PIXELS[:1])
    np.save("images.npy", PIXELS[:1])
    assert_rejected("max_side requires image files.*images.npy", "small.png", "images.npy", max_side=40)


def test_errors_name_unreadable_or_oversized_image_file():
    save_image("set/a/good.png", PIXELS[0])
    valid = Path("set/a/good.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 50_000, 40_000) + valid[24:29]
    huge = valid[:12] + header + struct.pack(">I", zlib.crc32(header)) + valid[33:]
    for data, message in (
        (valid[:200], "cannot decode"),
        (b"text", "cannot decode"),
        (huge, "an image of 40000×50000"),
    ):
        Path("set/a/odd.png").write_bytes(data)
        assert_rejected(f"set/a/odd.png: {message}", "set")
    Path("set/a/odd.png").unlink()
    Path("set/a/loop").symlink_to("..")
    assert_rejected("symbolic link cycle", "set")
    Path("none").mkdir()
    assert_rejected("none: no image files found", "none")
