import gzip
import tracemalloc

import numpy as np
import pytest

from sofia_py.io.file_source import LocalFileSource
from sofia_py.io.formats import npy
from sofia_py.io.paths import open_output
from sofia_py.runtime.errors import SofiaError
from tests.io.helpers import read_rows


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.npy"


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "u1", "i8", "?"])
def test_column_j_is_feature_j_plus_one(path, dtype, order):
    matrix = np.random.default_rng(0).integers(0, 100, (70_000, 3)).astype(dtype, order=order)
    np.save(path, matrix)
    rows = read_rows(path)
    assert np.array_equal(rows.features, matrix.astype(np.float32))
    assert rows[:1].to_sparse().indices.tolist() == [1, 2, 3]
    assert rows.annotations.get_bytes(0) == b"?" and rows.line_numbers[-1] == len(matrix)


def test_compressed_labelled_matrix_is_read(path):
    np.save(path, npy.make_labelled_records(np.array([3, np.nan, -0.5]), np.eye(3)))
    path.write_bytes(gzip.compress(path.read_bytes()))
    rows = read_rows(path)
    assert np.array_equal(rows.features, np.eye(3))
    assert [rows.get_label_text(i) for i in range(3)] == [b"3", b"?", b"-0.5"]


@pytest.mark.parametrize("fortran_order", [False, True])
def test_matrix_is_streamed_in_bounded_memory(path, fortran_order):
    np.lib.format.open_memmap(path, "w+", np.float32, (250_000, 128), fortran_order)
    tracemalloc.start()
    row_count = sum(map(len, LocalFileSource([str(path)]).iter_blocks()))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert row_count == 250_000 and peak_bytes < path.stat().st_size / 3


def test_non_finite_value_error_has_row_number(path):
    np.save(path, np.array([[1, 2], [3, np.nan], [1e300, 0], [5, 6]]))
    with pytest.raises(SofiaError, match=r"a\.npy:2: value nan of feature 2 is not a finite"):
        read_rows(path)
    assert read_rows(path, max_bad_rows=2).drop_placeholders().features.tolist() == [[1, 2], [5, 6]]


@pytest.mark.parametrize(
    "array", [np.ones(3), np.ones((2, 2, 2)), np.ones((2, 0)), np.ones((2, 2), complex), np.array([["a"]])]
)
def test_unsupported_shapes_and_dtypes_are_rejected(path, array):
    np.save(path, array)
    with pytest.raises(SofiaError, match="expected a 2-D numeric matrix"):
        read_rows(path)


def test_pickled_objects_are_rejected(path):
    np.save(path, np.array([[{}]]))
    with pytest.raises(SofiaError, match="expected a numeric array"):
        read_rows(path)


@pytest.mark.parametrize("order", "CF")
def test_truncated_file_is_rejected(path, order):
    np.save(path, np.ones((3, 2), order=order))
    data = path.read_bytes()
    for size in range(1, len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(SofiaError, match="truncated"):
            read_rows(path)


@pytest.mark.parametrize("order", "CF")
def test_trailing_data_is_rejected(path, order):
    np.save(path, np.ones((3, 2), order=order))
    path.write_bytes(path.read_bytes() * 2)
    with pytest.raises(SofiaError, match="unexpected data after the 3 declared rows"):
        read_rows(path)


def test_numpy_loads_incrementally_written_file(path):
    matrix = np.arange(3003, dtype=np.float32).reshape(-1, 3)
    with open_output(str(path), seekable=True) as out:
        writer = npy.NpyWriter(out, "f4", (3,))
        for chunk in matrix[:7], matrix[:0], matrix[7:]:
            writer.write(chunk)
        writer.update_header()
    assert np.array_equal(np.load(path), matrix)
