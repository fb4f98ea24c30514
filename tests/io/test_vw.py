"""Output in Vowpal Wabbit's format, checked with VW's own parser."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sofia_py.io.formats.base import Block
from sofia_py.io.formats.libsvm_writer import format_rows
from sofia_py.io.formats.number_text import FLOAT32_MAX, PADDING
from sofia_py.io.formats.text_readers import LibsvmFormat
from sofia_py.io.formats.vw_writer import VwWriter
from sofia_py.io.read_options import ReadOptions
from sofia_py.rows.matrix import as_sparse
from sofia_py.runtime.errors import LineError, SettingError
from tests.tools import import_vw


def decode_text(text, **options):
    return LibsvmFormat().decode_block(
        Block(("a.svm",), 0, 0, text.encode() + PADDING), ReadOptions(max_value=FLOAT32_MAX, **options)
    )


def convert_text(text, weighted=False, **style):
    block = decode_text(text, label_weights=weighted, max_bad_rows=9)
    return VwWriter(**style).convert_rows(block.rows, block.parsed)[0].tobytes().decode()


@pytest.fixture(scope="module")
def parse_with_vw():
    """A function that returns the label, weight and features that VW parses from a line."""
    workspace = import_vw().Workspace(quiet=True, noconstant=True, bit_precision=20)

    def parse_with_vw(line):
        parsed = workspace.parse(line.removesuffix("\n"))
        index_offset = workspace.hash_feature("0", workspace.hash_space("n"))
        features = {(index - index_offset) % 2**20: value for index, value in parsed.iter_features()}
        label, weight = parsed.get_simplelabel_label(), parsed.get_simplelabel_weight()
        workspace.finish_example(parsed)
        return None if label > 3.4e38 else label, weight, features

    return parse_with_vw


@pytest.mark.parametrize(
    ("row", "line", "label", "features"),
    [
        ("1 1:0.5 3:2", "1 |n 1:0.5 3:2", 1, {1: 0.5, 3: 2}),
        ("+1\t3: 1E+2  001:.5 0:5.\r", "+1 |n 0:5. 1:.5 3:1E+2", 1, {0: 5, 1: 0.5, 3: 100}),
        ("2 qid:3 1:1 # note | 7:7", "2 |n 1:1", 2, {1: 1}),
        ("1 1:1e-129 2:1e-200 3:1e-256 4:9e-21 5:2", "1 |n 5:2", 1, {5: 2}),
        ("1e-256 1:1", "0 |n 1:1", 0, {1: 1}),
        (f"1 1:0.{'0' * 60}25e61 2:5{'0' * 60}e-60", "1 |n 1:2.5 2:5", 1, {1: 2.5, 2: 5}),
        ("0.50000000000000000001 1:0.2500000000001", "0.5 |n 1:0.25", 0.5, {1: 0.25}),
        ("? 5:1", "|n 5:1", None, {5: 1}),
        (" 5:1", "|n 5:1", None, {5: 1}),
        ("1", "1 |n", 1, {}),
        ("?", "|n", None, {}),
    ],
)
def test_vw_parses_same_label_and_features(parse_with_vw, row, line, label, features):
    assert convert_text(row) == line + "\n"
    assert parse_with_vw(line) == (label, 1, features)


@given(st.floats(-3e38, 3e38), st.sampled_from(["{}", "{:g}", "{:+.8E}", "{:.3f}", "{:.60f}", "{:.40e}"]))
@example(1e-20, "{}")
@example(1e-129, "{}")
def test_vw_parses_any_converted_number_correctly(parse_with_vw, value, style):
    text = style.format(value)
    label, _, features = parse_with_vw(convert_text(f"{text} 1:{text} 2:1"))
    assert [label, features.get(1, 0)] == pytest.approx([float(text)] * 2, rel=1e-6, abs=1e-20)


def test_label_weight_becomes_importance(parse_with_vw):
    assert parse_with_vw(convert_text("1:0.25 3:1", weighted=True)) == (1, 0.25, {3: 1})


def test_labels_option_converts_labels():
    assert convert_text("0\n1.0\n-1\n+1\n?\n", labels="binary") == "-1 |n\n1 |n\n-1 |n\n1 |n\n|n\n"
    assert convert_text("0\n2.0\n1e1\n", labels="multiclass", first_label=0) == "1 |n\n3 |n\n11 |n\n"
    assert convert_text("-1\n1\n", labels="multiclass", first_label=-1) == "1 |n\n3 |n\n"
    assert convert_text("3 1:1\n", labels="none", namespace="größe") == "|größe 1:1\n"
    assert convert_text("0,2 1:1\n") == "0,2 |n 1:1\n"
    assert convert_text("1 1:1\n1e30 2:1 2:2\n", labels="binary") == "1 |n 1:1\n"


@pytest.mark.parametrize(
    ("labels", "label"),
    [("binary", "2"), ("binary", "0,1"), *(("multiclass", label) for label in ("0", "-1", "1.5", "1e30"))],
)
def test_invalid_class_label_is_rejected(labels, label):
    with pytest.raises(LineError, match=f'a.svm:2: label "{label}" .* labels {labels}'):
        convert_text(f"1 1:1\n{label} 1:1\n", labels=labels)


@pytest.mark.parametrize("namespace", ["a b", "a\tb", "a:2", "a|b", "a\nb"])
def test_namespace_with_reserved_character_is_rejected(namespace):
    with pytest.raises(SettingError, match="namespace"):
        VwWriter(namespace)


@pytest.mark.parametrize("precision", [1, 6, 9])
def test_direct_vw_output_equals_converted_libsvm_output(precision):
    rows, rng = decode_text("1 qid:2 1:1 # a\n?\n0.12345678912 1:1\n").rows, np.random.default_rng(0)
    values = (rng.standard_normal((3, 999)) * 10.0 ** rng.integers(-30, 30, (3, 999))).astype(np.float32)
    values[0, :5] = 1e-20, 9.999996e-21, 9.999994e-21, 9.6e-21, 9.4e-21
    piped = convert_text(format_rows(rows.annotations, as_sparse(values), precision=precision).tobytes().decode())
    assert VwWriter().format_features(rows, as_sparse(values), precision).tobytes().decode() == piped
