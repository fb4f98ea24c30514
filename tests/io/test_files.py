import gzip
import os

import numpy as np
import pytest

from sofia_py.io.file_source import LocalFileSource
from sofia_py.io.formats import base
from sofia_py.io.read_options import ReadOptions
from sofia_py.rows.block import Rows
from sofia_py.runtime.errors import LineError, SofiaError
from sofia_py.runtime.threads import use_threads


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tmp_path):
    monkeypatch.setattr(base, "BLOCK_BYTES", 64)
    monkeypatch.chdir(tmp_path)


def make_libsvm_text(numbers):
    return b"".join(b"%d 1:%d\n" % (number, number) for number in numbers)


def read_labels(source):
    return Rows.concatenate(list(source.iter_blocks())).drop_placeholders().labels.tolist()


@pytest.fixture
def shards(tmp_path):
    """Fifty gzip files of 20 rows each, with no final newline."""
    for number in range(50):
        text = make_libsvm_text(range(20 * number, 20 * number + 20)).rstrip()
        (tmp_path / f"{number}.gz").write_bytes(gzip.compress(text))
    return [f"{number}.gz" for number in range(50)]


@pytest.fixture
def pipe():
    reader, writer = os.pipe()
    os.write(writer, make_libsvm_text(range(100)))
    os.close(writer)
    yield f"/dev/fd/{reader}"
    os.close(reader)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_shards_are_concatenated_and_errors_name_the_shard(shards, tmp_path, thread_count):
    with use_threads(thread_count):
        assert read_labels(LocalFileSource(shards)) == list(range(1000))
        (tmp_path / "37.gz").write_bytes(gzip.compress(make_libsvm_text(range(17)) + b"1 1:x\n"))
        with pytest.raises(LineError, match=r'^37\.gz:18: value "x"'):
            read_labels(LocalFileSource(shards))


def test_skip_lines_applies_per_shard(shards):
    assert read_labels(LocalFileSource(shards[:2], ReadOptions(skip_lines=18))) == [18, 19, 38, 39]
    assert list(LocalFileSource(shards[:2], ReadOptions(skip_lines=2**40)).iter_blocks()) == []


def test_missing_shard_fails_before_reading(shards):
    with pytest.raises(FileNotFoundError, match=r"50\.gz"):
        LocalFileSource([*shards, "50.gz"])


def test_text_and_npy_inputs_can_be_combined(shards):
    np.save("a.npy", np.array([[0, 7.0]]))
    rows = Rows.concatenate(list(LocalFileSource([shards[0], "a.npy"]).iter_blocks()))
    assert rows[19:].to_sparse().values.tolist() == [19, 0, 7]
    assert rows[19:].to_sparse().indices.tolist() == [1, 1, 2]


def test_bad_rows_are_reported_once_and_counted_over_all_inputs(tmp_path, caplog):
    (tmp_path / "a").write_bytes(make_libsvm_text(range(30)) + b"oops 1:1\n" + make_libsvm_text([30]))
    (tmp_path / "b").write_bytes(b"1 1:\n" + make_libsvm_text([31]))
    source = LocalFileSource(["a", "b"], ReadOptions(max_bad_rows=2))
    assert read_labels(source) == read_labels(source) == list(range(32))
    assert caplog.messages == [
        'a:31: label "oops" is not a number or ?; row skipped',
        'b:1: feature 1 has no value in "1:"; row skipped',
        "skipped 2 bad rows",
    ]
    with pytest.raises(LineError, match=r"^b:1: .*\(bad row 2; max_bad_rows is 1\)"):
        read_labels(LocalFileSource(["a", "b"], ReadOptions(max_bad_rows=1)))


def test_spooled_pipe_supports_several_passes(pipe):
    source = LocalFileSource([pipe], spool_pipes=True)
    next(source.iter_blocks())
    assert read_labels(source) == read_labels(source) == read_labels(source) == list(range(100))


def test_second_pass_over_unspooled_pipe_is_an_error(pipe):
    source = LocalFileSource([pipe])
    next(source.iter_blocks())
    with pytest.raises(SofiaError, match="cannot be read twice"):
        read_labels(source)


@pytest.mark.parametrize("during_pass", [False, True])
def test_file_modified_between_passes_is_an_error(tmp_path, during_pass):
    (tmp_path / "rows").write_bytes(make_libsvm_text(range(100)))
    source = LocalFileSource(["rows"])
    assert len(read_labels(source)) == 100
    second_pass = source.iter_blocks()
    if during_pass:
        next(second_pass)
    (tmp_path / "new").write_bytes(make_libsvm_text(range(100)[::-1]))
    os.replace("new", "rows")
    with pytest.raises(SofiaError, match="rows: the file changed"):
        list(second_pass)


def test_sample_of_sorted_file_is_uniform(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(make_libsvm_text(range(20_000)))
    monkeypatch.setattr(base, "BLOCK_BYTES", 5000)
    sample = LocalFileSource(["a"]).draw_sample(memory=400_000, seed=1)
    counts = np.histogram(sample.rows.labels, bins=10, range=(0, 20_000))[0]
    assert sample.row_count == 20_000 and 1500 < len(sample.rows) < 2500
    assert (np.abs(counts - counts.mean()) < 4 * counts.mean() ** 0.5).all()
    monkeypatch.setattr(base, "BLOCK_BYTES", 1 << 20)
    assert np.array_equal(LocalFileSource(["a"]).draw_sample(memory=400_000, seed=1).rows.labels, sample.rows.labels)
