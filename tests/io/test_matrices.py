"""Binary matrix formats other than `.npy`, and their declared widths."""

import gzip

import numpy as np
import pytest
from scipy import sparse

from sofia_py.io.formats import binary_matrices, npz
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.matrix import as_dense
from sofia_py.runtime.errors import SofiaError
from tests.io.helpers import read_rows

MATRIX = np.random.default_rng(0).integers(0, 100, (700, 5)) * (np.arange(3500).reshape(700, 5) % 3 > 0)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(binary_matrices, "BLOCK_BYTES", 256)
    monkeypatch.setattr(npz, "_BLOCK_VALUES", 500)


def encode_vecs(matrix, dtype):
    return b"".join(np.int32(len(row)).tobytes() + row.astype(dtype).tobytes() for row in matrix)


def encode_bin(matrix, dtype):
    return np.array(matrix.shape, "<u4").tobytes() + matrix.astype(dtype).tobytes()


def write_file(path, data):
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.fvecs", encode_vecs(MATRIX, "<f4")),
        ("a.bvecs", encode_vecs(MATRIX, "u1")),
        ("A.FBIN", encode_bin(MATRIX, "<f4")),
        ("a.f16bin", encode_bin(MATRIX, "<f2")),
        ("a.u8bin", encode_bin(MATRIX, "u1")),
        ("a.i8bin", encode_bin(MATRIX, "i1")),
        ("a.fvecs.gz", gzip.compress(encode_vecs(MATRIX, "<f4"))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_extension_selects_vector_format(tmp_path, name, data):
    rows = read_rows(write_file(tmp_path / name, data))
    assert (rows.features == MATRIX).all() and rows.line_numbers[-1] == 700 and rows.declared_width == 5


def test_row_count_equal_to_gzip_magic_is_not_decompressed(tmp_path):
    assert len(read_rows(write_file(tmp_path / "a.u8bin", encode_bin(np.ones((0x8B1F, 1)), "u1")))) == 0x8B1F


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_dense_npz_is_read(tmp_path, save, order):
    save(tmp_path / "a.npz", ids=np.array(["a"] * 700, object), vectors=np.asarray(MATRIX, order=order))
    assert (read_rows(tmp_path / "a.npz").features == MATRIX).all()


@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.csr_array, sparse.csc_array, sparse.coo_array])
def test_sparse_npz_is_read(tmp_path, layout):
    sparse.save_npz(tmp_path / "a.npz", layout(np.pad(MATRIX, ((0, 0), (0, 2)))))
    rows = read_rows(tmp_path / "a.npz")
    assert (as_dense(rows.features)[:, 1:6] == MATRIX).all() and rows.declared_width == 7
    assert len(np.unique(rows.positions)) == 700


def test_sparse_npz_sorts_indices_and_rejects_non_finite_values(tmp_path):
    sparse.save_npz(tmp_path / "a.npz", sparse.csr_array(([1, 2, 4, np.nan], [1, 0, 1, 0], [0, 3, 4]), (2, 2)))
    rows = read_rows(tmp_path / "a.npz", max_bad_rows=1)
    assert as_dense(rows.features).tolist() == [[0, 2, 5], [0, 0, 0]] and rows.is_placeholder.tolist() == [False, True]
    with pytest.raises(SofiaError, match=r"a.npz:2: value nan of feature 1"):
        read_rows(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("name", "data", "reason"),
    [
        ("a.fvecs", encode_vecs(MATRIX, "<f4")[:-1], "row 700 is incomplete"),
        ("a.fvecs", encode_vecs([*MATRIX, np.ones(6)], "<f4"), "row 701 has width 6, expected 5"),
        ("a.fvecs", b"1 1:0.5\n", "invalid .fvecs file"),
        ("a.fbin", encode_bin(MATRIX, "<f2"), "declares 700 rows"),
        ("a.fbin", encode_bin(MATRIX, "<f8"), "unexpected data after"),
        ("a.npz", b"PK\3\4 and no more", "corrupt"),
        ("a.bin", encode_bin(MATRIX, "<f4"), "binary data"),
        ("a.h5", b"\x89HDF\r\n\x1a\n\0\0\n1 1:2\n", "binary data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_matrix_files_are_rejected(tmp_path, name, data, reason):
    with pytest.raises(SofiaError, match=reason):
        read_rows(write_file(tmp_path / name, data))


def test_npz_without_single_valid_matrix_is_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", train=MATRIX, test=MATRIX)
    with pytest.raises(SofiaError, match='2 matrices among its arrays "train", "test"'):
        read_rows(tmp_path / "a.npz")
    np.savez(tmp_path / "a.npz", format="csr", shape=(1, 2), data=[1.0], indices=[7], indptr=[0, 1])
    with pytest.raises(SofiaError, match="corrupt"):
        read_rows(tmp_path / "a.npz")


def test_mismatched_widths_are_rejected(tmp_path):
    np.save(tmp_path / "a.npy", MATRIX)
    np.save(tmp_path / "b.npy", MATRIX[:, :4])
    with pytest.raises(SofiaError, match=r"b.npy: the matrix has 4 columns, but .*a.npy has 5"):
        read_rows(tmp_path / "a.npy", tmp_path / "b.npy")
    rows = read_rows(tmp_path / "a.npy")
    for ids, declared_width, width in ([1, 2, 3], 0, 3), ([1, 9], 0, 9), ([1, 3], 4, 4):
        with pytest.raises(SofiaError, match=f"a.npy: the matrix has 5 columns, but the model has {width}"):
            ModelColumns(np.array(ids, np.uint32), declared_width=declared_width).build_tile(rows)
    ModelColumns(np.array([1, 3], np.uint32)).build_tile(rows)  # Sparse rows may omit the last columns.
