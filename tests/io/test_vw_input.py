"""The parser for Vowpal Wabbit's text, compared with VW's own parser."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sofia_py.io.formats.base import Block
from sofia_py.io.formats.detection import is_vw_text
from sofia_py.io.formats.number_text import PADDING
from sofia_py.io.formats.text_readers import VwFormat
from sofia_py.io.formats.vw_parser import HASH_OF_N
from sofia_py.io.read_options import ReadOptions
from sofia_py.rows import strings
from sofia_py.rows.block import require_labels
from tests.tools import import_vw

BITS = 24


def decode_text(text, **settings):
    data = text.encode() if isinstance(text, str) else text
    return VwFormat().decode_block(
        Block(("a.vw",), 0, 0, data + PADDING, len(data)), ReadOptions(max_bad_rows=99, **settings)
    )


def get_named_features(rows, row=0):
    features = rows.features[row : row + 1]
    return {
        rows.vocabulary.get_name(index): value
        for index, value in zip(features.indices.tolist(), features.values.tolist())
    }


@pytest.fixture(scope="module")
def vw():
    workspace = import_vw().Workspace(f"--quiet --noconstant --sparse_weights -b {BITS}")
    # Hypothesis would take the workspace's own `setup_example` for a hook of the test.
    return SimpleNamespace(**{name: getattr(workspace, name) for name in ("parse", "finish_example", "hash_space")})


def sum_by_index(pairs):
    total = Counter()
    for index, value in pairs:
        total[index % 2**BITS] += value
    return dict(total)


def assert_matches_vw(vw, lines):
    block = decode_text("".join(f"{line}\n" for line in lines))
    rows = block.rows
    assert block.row_errors == [] and len(rows) == len(lines)
    for row, line in enumerate(lines):
        vw_example, features = vw.parse(line), rows.features[row : row + 1]
        label = vw_example.get_simplelabel_label()
        assert rows.labels[row] == pytest.approx(np.nan if label > 3.4e38 else label, nan_ok=True)
        assert (1 if rows.weights is None else rows.weights[row]) == pytest.approx(vw_example.get_simplelabel_weight())
        assert rows.ids.get_bytes(row).decode() == vw_example.get_tag()
        assert (np.diff(features.indices.astype(np.int64)) > 0).all()
        actual = sum_by_index(zip(features.indices.tolist(), features.values.tolist()))
        assert actual == pytest.approx(sum_by_index(vw_example.iter_features()), rel=1e-5, abs=1e-3)
        vw.finish_example(vw_example)


def test_edge_cases_match_vw_parser(vw):
    assert vw.hash_space("n") == HASH_OF_N
    assert_matches_vw(
        vw,
        [
            "1 1.0 zebra|MetricFeatures:3.28 height:1.5 length:2.0 |Says black with white stripes |Other Legs:4",
            "0 1 0 'third_house | price:.53 sqft:.32 age:.87 1924",
            "| 1:2 007 4294967297:3 :5 :6",
            "1|a touching_makes_a_tag",
            "1\t|a a_tab_hides_the_label",
            "key\t-1 2 |a x",
            "'only_a_tag |a:2 city:Paris url:http://x|y x:0 x x x:-1.5e1",
            "+1  0.25   't|größe\tß  #no_comment a: 3 || |b",
            "1 |a x:1|b y a_name_of_more_than_sixteen_bytes:2 con\x01trol",
        ],
    )


NAMES = st.text("abcXé_^'#0123456789.-", min_size=1, max_size=9)
NUMBERS = st.floats(-99, 99).map("{:.3f}".format)
FEATURES = st.one_of(NAMES, st.tuples(NAMES | st.just(""), NUMBERS | st.sampled_from(["red", "B-2"])).map(":".join))
NAMESPACES = st.builds(
    lambda name, features: " ".join([f"|{name}", *features]),
    st.sampled_from(["", "a", "ab:0.5", "17", "user:-2"]),
    st.lists(FEATURES, min_size=1, max_size=8),
)
PREFIXES = st.sampled_from(["", "1 ", "-1 0.5 ", "2.5 3 't ", "1 tag", "'t", "tag"])


@settings(max_examples=60)
@given(
    st.lists(
        st.builds(
            lambda prefix, namespaces: prefix + " ".join(namespaces),
            PREFIXES,
            st.lists(NAMESPACES, min_size=1, max_size=3),
        ),
        min_size=1,
        max_size=4,
    )
)
def test_generated_lines_match_vw_parser(vw, lines):
    assert_matches_vw(vw, lines)


def test_feature_names_follow_selected_namespaces():
    line = "1 |user:2 age:3 city:Rome :7 |us x | 5 word\n"
    assert get_named_features(decode_text(line).rows) == {
        **{"user^age": 6, "user^city:Rome": 1, "user^0": 14},
        **{"us^x": 1, "5": 1, "word": 1},
    }
    assert get_named_features(decode_text(line, namespaces=("us", "")).rows) == {"us^x": 1, "5": 1, "word": 1}


def test_indices_can_be_restored_or_wrapped_to_width():
    assert decode_text("1 |n 3:1 5:2\n", restore_libsvm_indices=True).rows.features.indices.tolist() == [3, 5]
    wrapped = decode_text("1 |a b c d e f g\n", hashed_width=4).rows.features
    assert set(wrapped.indices.tolist()) <= {1, 2, 3} and wrapped.values.sum() == 6


@pytest.mark.parametrize("text", ["\ufeff1 2 'a|x y:2\r\n\r\n", "\n \n1 2 'a |x\ty:2  ", "1  2  a|x y:+2.e0\n"])
def test_bom_crlf_and_extra_whitespace_are_accepted(text):
    rows = decode_text(text).rows
    assert (rows.labels.tolist(), rows.weights.tolist(), rows.ids.get_bytes(0)) == ([1], [2], b"a")
    assert get_named_features(rows) == {"x^y": 2}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("1 3:0.5 4:1", "has no |"),
        ("# a comment", "has no |"),
        ("1 row7 |a x", '"row7" is not a non-negative importance'),
        ("1 -2 |a x", '"-2" is not a non-negative'),
        ("1 |a:b x", 'namespace "a:b"'),
        ("1 |:2 x", 'namespace ":2"'),
        ("1 |a x:1,5", 'value "1,5" of VW\'s feature "x" is not a number'),
        ("1 |a time:12:30", 'value "12:30"'),
        ("1 |a x: y", '"x" has no value'),
        ("1 |a x:", '"x" has no value'),
        ("1 |a x:NaN", "not a finite"),
        ("1 |a x:-inf", "not a finite"),
        ("1 |a x:1e20", "exceeds the limit"),
        ("1 |a:1e10 x:1e10", "times its namespace's scale"),
        ("1 |a x\r1 |a y", "carriage return"),
    ],
)
def test_malformed_line_is_a_bad_row(line, reason):
    block = decode_text(f"1 |a x\n{line}\n-1 |a y\n")
    assert [line for line, _ in block.row_errors] == [2] and reason in block.row_errors[0][1]
    assert [get_named_features(block.rows, row) for row in range(3)] == [{"a^x": 1}, {}, {"a^y": 1}]


@pytest.mark.parametrize(
    ("label", "kind"),
    [
        *[("1:0.5 2:1", "cost-sensitive"), ("2:1:0.4", "bandit"), ("shared", "multi-line")],
        *[("1,3", "several"), ("1 1 0.5", "base prediction"), ("cat", "not a finite number")],
    ],
)
def test_structured_labels_are_preserved_but_rejected_for_training(label, kind):
    rows = decode_text(f"{label} 'id|a x\n").rows
    assert rows.vw_labels.get_bytes(0).decode() == label and get_named_features(rows) == {"a^x": 1}
    with pytest.raises(ValueError, match=f"a.vw:1: .*{kind}"):
        require_labels(rows)


def test_detection_distinguishes_vw_from_libsvm_and_tables():
    vw_lines = ("1 |n 1:2", "| a", "|a b", "1 1 'r|u a", "1 r|u a", "r|u a:1", "cat |w a", "1:2:0.5 | a", "1 '#1|a x")
    other_lines = "1 1:2 # a |b c", "a|b|c", "1|2.5|3", "x | y | z", "| a | b |", "7|2024-01-01 12:30|a", "1\n"
    assert [text for text in vw_lines if not is_vw_text(f"\n{text}\n".encode())] == []
    assert [text for text in other_lines if is_vw_text(text.encode())] == []
    assert is_vw_text(b"cat | a b", is_named_vw=True) and not is_vw_text(b"1 1:2", is_named_vw=True)


def test_full_vocabulary_keeps_earliest_names(monkeypatch):
    monkeypatch.setattr(strings, "MAX_VOCABULARY_SIZE", 3)
    builder = strings.VocabularyBuilder()
    for line in "| 8 9", "| 9 1", "| 2 3 4":
        builder.add_vocabulary(decode_text(line).rows.vocabulary)
    assert [builder.build_vocabulary().get_name(number) for number in (1, 2, 8, 9)] == ["1", None, "8", "9"]
