import bz2
import gzip
import lzma
import os
import stat

import pytest

from sofia_py.io.paths import COMPRESSIONS, check_output_paths, open_input, open_output
from sofia_py.runtime.errors import SettingError, SofiaError

TEXT = b"".join(b"%d 1:%d\n" % (number, number) for number in range(30))


def write_output(path, data=TEXT):
    with open_output(str(path)) as out:
        out.write(data)
    return path.read_bytes()


def read_input(path, data):
    path.write_bytes(data)
    with open_input(str(path)) as stream:
        return stream.read()


@pytest.mark.parametrize(("name", "module"), [("a.gz", gzip), ("a.bz2", bz2), ("a.xz", lzma)])
def test_compression_matches_standard_library(tmp_path, name, module):
    assert module.decompress(write_output(tmp_path / name)) == TEXT
    assert read_input(tmp_path / name, module.compress(TEXT)) == TEXT


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_compression_is_deterministic_concatenable_and_detected_by_content(tmp_path, compression):
    data = write_output(tmp_path / f"a.{compression}")
    assert data == write_output(tmp_path / f"b.{compression}") != TEXT
    assert read_input(tmp_path / "plain", data * 2) == TEXT * 2
    assert read_input(tmp_path / f"c.{compression}", write_output(tmp_path / f"c.{compression}", b"")) == b""


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_truncated_compressed_file_is_rejected(tmp_path, compression):
    path = tmp_path / f"a.{compression}"
    data = write_output(path)
    for size in {*range(2 * len(data))} - {len(data)}:
        with pytest.raises(SofiaError, match=f"a.{compression}: cannot be read"):
            read_input(path, (data * 2)[:size])


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_bit_flip_is_rejected_or_leaves_data_intact(tmp_path, compression):
    path = tmp_path / f"a.{compression}"
    data = write_output(path) * 2
    for offset in range(len(data)):
        try:
            assert read_input(path, data[:offset] + bytes([data[offset] ^ 4]) + data[offset + 1 :]) == TEXT * 2
        except SofiaError as error:
            assert "cannot be read" in str(error)


@pytest.fixture(params=["anonymous", "named"])
def temporary_file_mode(request, monkeypatch):
    if request.param == "named":
        monkeypatch.setattr("sofia_py.io.temporary_files._open_anonymous_file", lambda directory: None)


@pytest.mark.parametrize("name", ["out", "out.gz", "o" * 255])
def test_output_is_replaced_atomically(tmp_path, temporary_file_mode, name):
    path = tmp_path / name
    for expected_files in [], [name]:
        with pytest.raises(KeyboardInterrupt), open_output(str(path)) as out:
            out.write(b"new")
            raise KeyboardInterrupt
        assert os.listdir(tmp_path) == expected_files
        if not expected_files:
            old = write_output(path)
    assert path.read_bytes() == old


def test_output_preserves_symlink_and_permissions(tmp_path, temporary_file_mode):
    (tmp_path / "link").symlink_to("real")
    (tmp_path / "usual").touch()
    write_output(tmp_path / "link", b"old")
    assert (tmp_path / "real").stat().st_mode == (tmp_path / "usual").stat().st_mode
    (tmp_path / "real").chmod(0o600)
    write_output(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_bytes() == TEXT
    assert stat.S_IMODE((tmp_path / "real").stat().st_mode) == 0o600


@pytest.mark.parametrize("name", ["missing/out", "missing/", "."])
def test_error_names_output_path_not_temporary_file(tmp_path, temporary_file_mode, name):
    with pytest.raises(OSError) as caught, open_output(f"{tmp_path}/{name}"):
        pass
    assert caught.value.filename == f"{tmp_path}/{name}" and not os.listdir(tmp_path)


def test_output_aliasing_an_input_is_rejected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_output(tmp_path / "in")
    os.symlink("in", "soft")
    os.link("in", "hard")
    for name in "in", "./in", "soft", "hard":
        with pytest.raises(SettingError, match="is also an input"):
            check_output_paths(["in"], [name])
    with pytest.raises(SettingError, match="is also another output"):
        check_output_paths(["in"], ["new", "./new"])
    check_output_paths(["in", "/dev/null"], ["new", "/dev/null", "/dev/null"])
