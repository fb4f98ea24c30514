import os

import pytest

from sofia_py.io.paths import open_output
from sofia_py.io.temporary_files import open_transaction


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").write_text("old")


def write_files(*paths):
    for path in paths:
        with open_output(path) as out:
            out.write(b"new")


def test_transaction_replaces_files_on_exit(tmp_path):
    with open_transaction():
        write_files("old", "fresh")
        assert (tmp_path / "old").read_text() == "old" and not (tmp_path / "fresh").exists()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "new", "fresh": "new"}


def test_failure_discards_completed_files(tmp_path):
    with pytest.raises(FileNotFoundError), open_transaction():
        write_files("old", "fresh", "absent/file")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "old"}


def test_failed_rename_rolls_back_earlier_renames(tmp_path):
    with pytest.raises(IsADirectoryError) as failure, open_transaction():
        write_files("old", "fresh", "last")
        os.mkdir("last")
    assert failure.value.filename == "last"
    assert sorted(os.listdir()) == ["last", "old"] and (tmp_path / "old").read_text() == "old"
