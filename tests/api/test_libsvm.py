"""The public functions that read and write libsvm files."""

import gzip

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from sofia_py import SofiaError, read_libsvm, read_libsvm_blocks, write_libsvm, write_libsvm_blocks


@pytest.fixture
def libsvm_path(tmp_path):
    return tmp_path / "rows.libsvm"


@pytest.mark.parametrize("name", ["arm.train.libsvm", "digits.train.libsvm"])
def test_read_matches_scikit_learn(sample_directory, name):
    X, y = read_libsvm(sample_directory / name)
    expected, labels = load_svmlight_file(sample_directory / name, zero_based=False, dtype=np.float32)
    assert isinstance(X, scipy.sparse.csr_array)
    assert (X.dtype, X.indices.dtype, X.indptr.dtype) == (np.float32, np.int32, np.int32)
    assert_array_equal(X.toarray(), expected.toarray())
    assert_array_equal(y, labels)


def test_column_j_is_feature_j_plus_1_unless_zero_based(libsvm_path):
    libsvm_path.write_text("# title\n1 qid:4 3:5 2:4 # note\n\n? 2:1\n 3:2\n-1\n")
    X, y = read_libsvm(libsvm_path)
    assert X.toarray().tolist() == [[0, 4, 5], [0, 1, 0], [0, 0, 2], [0, 0, 0]]
    assert_array_equal(y, [1, np.nan, np.nan, -1])
    assert read_libsvm(libsvm_path, zero_based=True)[0].toarray()[0].tolist() == [0, 0, 4, 5]
    assert read_libsvm(libsvm_path, n_features=5)[0].toarray()[0].tolist() == [0, 4, 5, 0, 0]
    assert read_libsvm(libsvm_path, n_features=3)[0].shape == (4, 3)


@pytest.mark.parametrize("read", [read_libsvm, lambda *a, **k: list(read_libsvm_blocks(*a, **k))])
@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1 1:1\n1 0:1 2:1\n", {}, ":2: feature 0 .* zero_based=True"),
        ("1 1:1\n\n1 4:1\n", {"n_features": 3}, ":3: feature 4 is out of range for n_features=3"),
        ("1 3:1\n", {"n_features": 3, "zero_based": True}, ":1: feature 3 is out of range"),
        ("? 1:1\n0,2 1:1\n", {}, ':2: expected one numeric label, got "0,2"'),
        ("1 1:1\n1 4:1.2.3\n", {}, ':2: value "1.2.3" of feature 4'),
        ("My data\n1 1:1\n", {}, r"[ (]skip_lines"),
        ("1 1:1\n", {"n_features": 0}, "n_features must be an integer >= 1"),
        ("1 1:1\n", {"zero_based": "auto"}, "zero_based must be True or False"),
    ],
)
def test_read_rejects_invalid_input(libsvm_path, read, text, options, message):
    libsvm_path.write_text(text)
    with pytest.raises(SofiaError, match=message):
        read(libsvm_path, **options)


def test_skip_lines_ignores_header(libsvm_path):
    libsvm_path.write_text("My data\n1 1:2\n")
    assert read_libsvm(libsvm_path, skip_lines=1)[0].toarray().tolist() == [[2]]


def test_missing_file_raises_before_iteration(libsvm_path):
    with pytest.raises(FileNotFoundError):
        read_libsvm_blocks(libsvm_path)


@pytest.mark.parametrize(("text", "shape"), [("", (0, 0)), ("# nothing\n", (0, 0)), ("1\n2\n", (2, 0))])
def test_featureless_file_reads_as_zero_columns(libsvm_path, text, shape):
    libsvm_path.write_text(text)
    X, y = read_libsvm(libsvm_path)
    assert (X.shape, len(y)) == (shape, shape[0])
    assert read_libsvm(libsvm_path, n_features=3)[0].shape == (shape[0], 3)


def test_maximum_index_round_trips(libsvm_path):
    libsvm_path.write_text("1 1:1 4294967295:2\n")
    X, y = read_libsvm(libsvm_path)
    assert (X.shape, X.indices.tolist()) == ((1, 2**32 - 1), [0, 2**32 - 2])
    write_libsvm(libsvm_path, X, y)
    assert libsvm_path.read_text() == "1 1:1 4294967295:2\n"


def test_npy_input_keeps_column_positions(tmp_path):
    np.save(tmp_path / "rows.npy", [[1, 0, 3]])
    assert read_libsvm(tmp_path / "rows.npy")[0].toarray().tolist() == [[1, 0, 3]]


def test_blocks_cover_file_with_nondecreasing_widths(tmp_path, libsvm_path):
    X = np.random.default_rng(0).normal(size=(12_000, 20)).astype(np.float32)
    X[:8000, 19], X[9000:, 15:] = 0, 0
    y = np.arange(len(X))
    dump_svmlight_file(X, y, str(libsvm_path), zero_based=False)
    widths = [block.shape[1] for block, _ in read_libsvm_blocks(libsvm_path)]
    assert len(widths) > 3 and widths == sorted(widths) and (widths[0], widths[-1]) == (19, 20)
    blocks, labels = zip(*read_libsvm_blocks(libsvm_path, n_features=20))
    assert_array_equal(scipy.sparse.vstack(blocks).toarray(), X)
    assert_array_equal(np.concatenate(labels), y)
    assert_array_equal(read_libsvm(libsvm_path)[0].toarray(), X)

    write_libsvm(libsvm_path, X, y)
    write_libsvm_blocks(tmp_path / "copy.gz", read_libsvm_blocks(libsvm_path))
    assert gzip.decompress((tmp_path / "copy.gz").read_bytes()) == libsvm_path.read_bytes()


@pytest.mark.parametrize(
    "convert_matrix", [list, np.array, np.asfortranarray, pd.DataFrame, scipy.sparse.coo_matrix, scipy.sparse.csc_array]
)
def test_write_accepts_dense_sparse_and_frame_input(libsvm_path, convert_matrix):
    X = convert_matrix([[0, 1.5, 0], [0, 0, 0], [-2, 0, 1e20]])
    write_libsvm(libsvm_path, X, [1, np.nan, -1], precision=6)
    assert libsvm_path.read_text() == "1 2:1.5\n?\n-1 1:-2 3:1e+20\n"
    write_libsvm(libsvm_path, X, zero_based=True, precision=1)
    assert libsvm_path.read_text() == "? 1:2\n?\n? 0:-2 2:1e+20\n"


def test_write_sums_duplicate_entries_without_mutating_input(libsvm_path):
    X = scipy.sparse.csr_array((np.float32([1, 2, 4, 0]), [2, 0, 2, 1], [0, 4]), (1, 3))
    write_libsvm(libsvm_path, X, [7])
    assert libsvm_path.read_text() == "7 1:2 3:5\n"
    assert (X.indices.tolist(), X.data.tolist()) == ([2, 0, 2, 1], [1, 2, 4, 0])


def test_labels_keep_float64_precision(libsvm_path):
    write_libsvm(libsvm_path, np.zeros((4, 1)), [1234567890123, 0.1234567890123, np.nan, 2])
    assert libsvm_path.read_text() == "1234567890123\n0.1234567890123\n?\n2\n"


@settings(max_examples=60)
@given(
    arrays(
        np.float32,
        array_shapes(min_dims=2, max_dims=2),
        elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
    ),
    st.booleans(),
)
def test_float32_values_round_trip(tmp_path_factory, X, zero_based):
    libsvm_path, y = tmp_path_factory.getbasetemp() / "any.libsvm", np.arange(len(X)) / 4
    write_libsvm(libsvm_path, X, y, zero_based=zero_based)
    options = {"n_features": X.shape[1], "zero_based": zero_based}
    for read, labels in (
        read_libsvm(libsvm_path, **options),
        load_svmlight_file(libsvm_path, dtype=np.float32, **options),
    ):
        assert_array_equal(read.toarray(), X)
        assert_array_equal(labels, y)


def make_csr_with_negative_index():
    X = scipy.sparse.csr_array(np.eye(2))
    X.indices[1] = -7
    return X


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([[1, 2], [3, np.nan]], None, r"X\[1, 1\]: value nan"),
        (scipy.sparse.csr_array([[1, 0], [0, 0], [0, 1e39]]), None, r"X\[2, 1\]: value 1e\+39"),
        ([1, 2], None, "must be a matrix"),
        ([[1, 2], [3]], None, "array of numbers"),
        ([[1j]], None, "array of numbers"),
        (pd.DataFrame({"a": ["x"]}), None, "array of numbers"),
        (np.ma.masked_equal([[1, 2]], 2), None, "masked"),
        (make_csr_with_negative_index(), None, "not a valid sparse matrix"),
        ([[1]], ["cat"], "y must be an array of numbers"),
        ([[1]], [1, 2], r"y must have shape \(1,\)"),
        ([[1]], [np.inf], r"y\[0\]"),
    ],
)
def test_invalid_block_leaves_existing_file_unchanged(libsvm_path, X, y, message):
    libsvm_path.write_text("old")
    with pytest.raises(SofiaError, match=message):
        write_libsvm_blocks(libsvm_path, [([[1]], [1]), (X, y)])
    assert [path.read_text() for path in libsvm_path.parent.iterdir()] == ["old"]
