"""The kernels that parse, factorise and join short strings."""

import re

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sofia_py.io.formats import arrow
from sofia_py.io.formats.line_segments import FALLBACK_TEXT, NO_TEXT, LineSegment, join_lines
from sofia_py.tables.values import SCAN_EMPTY, SCAN_NUMBER, SCAN_OTHER, factorise_strings, parse_short_numbers

NUMBERS = st.from_regex(r"-?[0-9]{0,10}\.?[0-9]{0,10}", fullmatch=True) | st.text("01-.,e é", max_size=5)
TEXTS = st.builds(str.__add__, st.sampled_from(["", "seven..", "a" * 15]), st.text("a\0é", max_size=3))


@given(st.lists(NUMBERS, min_size=1, max_size=30))
def test_parse_short_numbers_matches_builtin_float(texts):
    numbers, statuses = parse_short_numbers(arrow.make_string_array(["123", *texts])[1:], ".")
    for text, number, status in zip(texts, numbers, statuses):
        is_short = re.fullmatch(r"-?[0-9]{0,8}(\.[0-9]{1,8})?", text) and 0 < len(re.findall(r"\d", text)) < 16
        assert status == (SCAN_NUMBER if is_short else SCAN_OTHER if text else SCAN_EMPTY)
        assert number == float(text) if is_short else np.isnan(number)


@given(st.lists(TEXTS, max_size=60))
def test_factorise_strings_matches_dict_order(texts):
    first_rows, codes = factorise_strings(arrow.make_string_array(["x", *texts])[1:])
    assert [texts[row] for row in first_rows] == list(dict.fromkeys(texts))
    assert [texts[first_rows[code]] for code in codes] == texts


@given(st.lists(TEXTS, min_size=3, max_size=3), st.lists(st.integers(-2, 1), max_size=20), TEXTS, TEXTS)
def test_join_lines_concatenates_segments_of_selected_rows(texts, text_indices, prefix, fallback):
    segment = LineSegment(arrow.make_string_array(texts)[1:], np.array(text_indices, int), prefix, fallback)
    mask = np.arange(len(text_indices)) != 2
    parts = {0: prefix + texts[1], 1: prefix + texts[2], NO_TEXT: "", FALLBACK_TEXT: fallback}
    expected = "".join(
        parts[text_index] * 2 + "\n" for text_index, is_selected in zip(text_indices, mask) if is_selected
    )
    assert join_lines([segment, segment], mask).tobytes().decode() == expected
