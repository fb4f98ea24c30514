import numpy as np
import pytest
from sklearn.datasets import load_svmlight_file

from sofia_py.io.formats.libsvm_writer import format_rows
from sofia_py.runtime.errors import LineError, SofiaError
from tests.io.helpers import read_rows


@pytest.fixture
def read_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read_text(text, **options):
        (tmp_path / "a.svm").write_bytes(text)
        return read_rows("a.svm", **options)

    return read_text


def format_canonical(rows):
    return format_rows(rows.annotations, rows.to_sparse(), first_index=0).tobytes()


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        (b"1\t1:.5  2: .25 \n", b"1 1:0.5 2:0.25\n"),
        (b"  \t1 \t 1:\t2\t\n", b"1 1:2\n"),
        (b"1 1:2\r\n0 2:3 \r\n", b"1 1:2\n0 2:3\n"),
        (b"1 1:2\r\r\n0 2:3\r\r\n", b"1 1:2\n0 2:3\n"),
        (b"1 1:2\r0 2:3\r", b"1 1:2\n0 2:3\n"),
        (b"1 1:2\n0 2:3", b"1 1:2\n0 2:3\n"),
        (b"\xef\xbb\xbf1 1:2\n\xef\xbb\xbf0 2:3\n", b"1 1:2\n0 2:3\n"),
        (b"1 1:2 #\xff\0|,\r3 4:5\n0 2:3#x\r\n", b"1 1:2 #\xff\0|,\r3 4:5\n0 2:3 #x\n"),
        (b"# made by a, b\n\n \t\r\n1 1:2\n  # 2 3:4\n\n", b"1 1:2\n"),
        (b"+1 1:1E+2 2:5. 3:-.5 4:0.12345678901234567890123 5:1e-400\n", b"+1 1:100 2:5 3:-0.5 4:0.123457 5:0\n"),
        (b"1 1:0.%s25e401 2:1%se-400 3:0e999\n" % (b"0" * 400, b"0" * 400), b"1 1:2.5 2:1 3:0\n"),
        (b"1 7:1 2:3\n", b"1 2:3 7:1\n"),
        (b"1 0:4 00000000000000000007:1\n", b"1 0:4 7:1\n"),
        (b"1 1:2 \n-1", b"1 1:2\n-1\n"),
        (b"1\n-1\n", b"1\n-1\n"),
        (b" 4:0.5\n? 1:1\n4:0.5\nqid:3 1:1\n", b"? 4:0.5\n? 1:1\n? 4:0.5\n? qid:3 1:1\n"),
        (b"0,2 1:1\n3,4\n", b"0,2 1:1\n3,4\n"),
        (b"2 qid:90000000000000001 1:0.5 # id=a 3:9\n", b"2 qid:90000000000000001 1:0.5 # id=a 3:9\n"),
        (b"0.12345678901234567890\tqid: 07\t1:1\n", b"0.12345678901234567890 qid:07 1:1\n"),
        (b"1 4000000000:1 4294967295:2\n", b"1 4000000000:1 4294967295:2\n"),
    ],
)
def test_syntax_variant_parses_like_canonical_text(read_text, text, canonical):
    assert format_canonical(read_text(text)) == canonical


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"1 1:nan", 'value "nan" of feature 1 is not finite'),
        (b"1 1:-Inf", 'value "-Inf" of feature 1 is not finite'),
        (b"1 1:1e39", 'value "1e39" of feature 1 is not a finite 32-bit number'),
        (b"1 1:2e15", 'value "2e15" of feature 1 exceeds the limit of 1e+15'),
        (b"1 4:1.2.3", 'value "1.2.3" of feature 4 is not a number'),
        (b"1 4:", 'feature 4 has no value in "4:"'),
        (b"1 4: 5:1", 'feature 4 has no value in "4:"'),
        (b"1 1:2e-013:4", 'value "2e-013:4" of feature 1 is not a number'),
        (b"1 1:0,5", 'value "0,5" of feature 1 is not a number'),
        (b"1 1:1e", 'value "1e" of feature 1 is not a number'),
        (b"1 1:0x10", 'value "0x10" of feature 1 is not a number'),
        (b"1 1:\x1b[0m", r'value "\x1b[0m" of feature 1 is not a number'),
        (b"1 1:1\xc2\xa02:1", r'value "1\xa02:1" of feature 1 is not a number'),
        (b"1 -3:1", 'index "-3" of "-3:1" is not a non-negative integer'),
        (b"1 1.5:2", 'index "1.5" of "1.5:2" is not a non-negative integer'),
        (b"1.5:2 3:1", '"1.5:2" is neither a label nor an index:value pair; if rows start with label:weight'),
        (b"1 1:1 7", '"7" is not an index:value pair'),
        (b"1 2:1 2:3", "feature 2 appears twice"),
        (b"1 2:1 5:1 2:3", "feature 2 appears twice"),
        (b"1 4294967296:1", 'index "4294967296" exceeds the limit of 4294967295'),
        (b"1 18446744073709551617:1", 'index "18446744073709551617" exceeds the limit of 4294967295'),
        (b"1 1:1 qid:3", '"qid:3" is not a valid qid'),
        (b"1 qid: 1:1", '"qid:" is not a valid qid'),
        (b"cat 1:1", 'label "cat" is not a number or ?'),
        (b"nan 1:1", 'label "nan" is not a number or ?'),
        (b"1, 1:1", 'label "1," is not a number or ?'),
        (b"1e39 1:1", 'label "1e39" is not a finite 32-bit number'),
        (b"1 1:1\r0 1:2", "unexpected carriage return inside the line"),
        (b"1 |n 1:1", '"|n" looks like Vowpal Wabbit'),
        (b"1234 " * 20 + b"x y", '"1234" is not an index:value pair'),  # Guards against exponential backtracking.
    ],
)
def test_bad_row_error_has_line_and_reason(read_text, line, reason):
    with pytest.raises(LineError) as caught:
        read_text(b"# first\n1 1:1\n\n" + line + b"\n1 1:1\n")
    assert str(caught.value).startswith(f"a.svm:4: {reason}")


@pytest.mark.parametrize("line_buffered", [False, True])
@pytest.mark.parametrize(
    ("text", "hint"),
    [
        (b"5,0,3\n1,2,4\n", "csv2libsvm"),
        (b"# exported\n5,0,3\n1,2,4\n", "csv2libsvm"),
        (b"price,rooms\n5,3\n", "csv2libsvm"),
        (b"5;0,5;3\n", "csv2libsvm"),
        (b"5\t0\t3\n", "csv2libsvm"),
        (b"5 0.5 3 1\n", "csv2libsvm"),
        (b"cat | height red\n", "the extension .vw"),
        ("1 1:0.5\n2 1:1\n".encode("utf-16"), "iconv -f UTF-16"),
        ("1 1:0.5\n2 1:1\n".encode("utf-16-be"), "iconv -f UTF-16"),
        (b"My measurements\n1 1:0.5\n", "skip_lines"),
        (b"2 5 3\n0,2 1:1\n1 4:1\n", "skip_lines 1"),
        (b"PK\3\4\0\0", "zip archive"),
        (b"a.svm".ljust(257, b"\0") + b"ustar".ljust(255, b"\0") + b"1 1:1\n2 1:2\n", "tar -xO"),
        (b"\x7fELF\2\1\1\0\0", "binary data"),
    ],
)
def test_wrong_format_error_suggests_conversion(read_text, text, hint, line_buffered):
    with pytest.raises(SofiaError, match=hint):
        read_text(text, line_buffered=line_buffered)


def test_csv_is_rejected_despite_max_bad_rows(read_text):
    with pytest.raises(LineError, match="csv2libsvm"):
        read_text(b"a,b\n5,0\n", max_bad_rows=100)


def test_line_numbers_include_skipped_lines(read_text):
    rows = read_text(b"Title, with 1:1\r\n2 5 3\r\n1 1:2\r\n", skip_lines=2)
    assert (format_canonical(rows), rows.line_numbers.tolist()) == (b"1 1:2\n", [3])


def test_weights_are_parsed_only_with_label_weights(read_text):
    assert format_canonical(read_text(b"1:0.5 3:1\n")) == b"? 1:0.5 3:1\n"
    rows = read_text(b"1:0.5 3:1\n0 3:2\n", label_weights=True)
    assert rows.labels.tolist() == [1, 0] and rows.to_sparse().indices.tolist() == [3, 3]
    assert format_canonical(rows) == b"1:0.5 3:1\n0 3:2\n"


def test_all_bad_rows_get_the_same_placeholder(read_text):
    rows = read_text(b"1 2:1 1:1\n5 2:1 2:2 # a\n6 1:1 2:x\nx 1:1\n2 3:1 # b\n", max_bad_rows=3)
    assert format_canonical(rows) == b"1 1:1 2:1\n?\n?\n?\n2 3:1 # b\n"
    assert np.isnan(rows.labels).tolist() == rows.is_placeholder.tolist() == [False, True, True, True, False]


def test_public_files_match_scikit_learn_parser(public_data_directory):
    paths = [*public_data_directory.glob("*/*.libsvm*"), *public_data_directory.glob("dialects/*")]
    paths = [path for path in paths if path.suffix != ".csv"]
    assert len(paths) > 30
    for path in paths:
        rows = read_rows(path)
        matrix, labels = load_svmlight_file(path, dtype=np.float32, zero_based=True, multilabel=True)
        sparse = rows.to_sparse()
        assert np.array_equal(sparse.indptr, matrix.indptr), path
        assert np.array_equal(sparse.indices, matrix.indices), path
        assert np.array_equal(sparse.values, matrix.data), path
        single_labels = [row_labels[0] if len(row_labels) == 1 else np.nan for row_labels in labels]
        assert np.array_equal(rows.labels, single_labels, equal_nan=True), path
        for row in np.flatnonzero(np.isnan(single_labels)):
            label_texts = rows.get_label_text(row).replace(b"?", b"").split(b",")
            assert sorted(map(float, filter(None, label_texts))) == list(labels[row]), path
