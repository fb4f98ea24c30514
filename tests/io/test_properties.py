"""Property-based tests. The kernels do not check bounds, so these tests also run with NUMBA_BOUNDSCHECK=1."""

import io
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bench import fuzz, reference_reader
from sofia_py.io import file_source
from sofia_py.io.formats import base, dense_text, npy
from sofia_py.io.formats.libsvm_parser import parse_libsvm
from sofia_py.io.formats.libsvm_writer import format_rows
from sofia_py.io.formats.number_text import FLOAT32_MAX, pad_text
from sofia_py.io.formats.predictions import format_results
from sofia_py.io.read_options import ReadOptions
from sofia_py.rows.block import Rows
from sofia_py.rows.matrix import SparseMatrix, as_dense, as_sparse, lengths_to_offsets
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import SofiaError

floats = st.floats(width=32, allow_nan=False, allow_infinity=False)
indices = st.integers(0, 20) | st.integers(0, 2**32 - 1)
digits = st.text("0123456789", min_size=1, max_size=30)
number_texts = st.builds(
    "{}{}{}".format,
    st.sampled_from(["", "-", "+"]),
    digits | st.builds("{}.{}".format, digits, digits) | digits.map(".{}".format) | digits.map("{}.".format),
    st.just("") | st.builds(str.format, st.sampled_from(["e{}", "E{:+}", "e{:04}"]), st.integers(-70, 50)),
)
annotations = st.builds(
    "{}{}{}".format,
    st.sampled_from(["?", "1", "-0.50", "0,2", "+1e3"]),
    st.sampled_from(["", " qid:0071"]),
    st.sampled_from(["", " #", " # a 3:9 #b", " #é\r1"]),
).map(str.encode)
lines = st.sampled_from([line for text in fuzz.TEXTS for line in text.split(b"\n")] + [b"1 1:1 # a\r2 1:1"])


def draw_random_floats(count):
    values = np.random.default_rng(0).integers(2**32, size=count, dtype=np.uint32).view(np.float32)
    return values[np.isfinite(values)]


def read_blocks(text, options, block_bytes=base.BLOCK_BYTES, buffer_size=8192):
    stream = io.BufferedReader(io.BytesIO(text), buffer_size)
    with mock.patch.object(base, "BLOCK_BYTES", block_bytes), mock.patch.object(file_source, "open_input") as opener:
        opener.return_value = stream
        return list(file_source.LocalFileSource([__file__], options).iter_blocks())


@given(st.lists(st.tuples(annotations, st.dictionaries(indices, floats, max_size=8)), max_size=5))
def test_write_then_read_round_trips(rows):
    pairs = [pair for _, features in rows for pair in sorted(features.items())]
    ids, values = np.array([i for i, _ in pairs], np.uint32), np.array([v for _, v in pairs], np.float32)
    indptr = lengths_to_offsets(np.array([len(features) for _, features in rows], np.int64))
    written = SparseMatrix(indptr, ids, values, int(ids.max(initial=0)) + 1)
    parsed = parse_libsvm(
        pad_text(format_rows(TextArray.from_list([annotation for annotation, _ in rows]), written, 0, 9).tobytes())
    )
    assert [parsed.annotations.get_bytes(i) for i in range(len(parsed.annotations))] == [
        annotation for annotation, _ in rows
    ]
    for name in "indptr", "indices", "values":
        assert np.array_equal(getattr(parsed.features, name), getattr(written, name))


def test_nine_digits_round_trip_any_float32():
    values = draw_random_floats(200_000)[None]
    text = format_rows(TextArray.from_list([b"1"]), as_sparse(values), precision=9).tobytes()
    assert np.array_equal(parse_libsvm(pad_text(text)).features.values, values[0])
    lines = dense_text.format_vectors(values, np.arange(values.size, dtype=np.uint32), values.size)
    assert np.array_equal(as_dense(dense_text.parse_vectors(map(bytes, lines), "model")), values)


@settings(max_examples=300)
@given(number_texts)
@example("3.4028235e38")
@example("3.4028236e38")
@example("1.4e-45")
@example("16777217")
@example("99999999.99999999")
def test_number_parsing_matches_python_float(number_text):
    fuzz.check_text(f"{number_text} 1:1\n1 1:{number_text}\n1 1:{number_text} 2:{number_text} \n".encode())


fixed_point_texts = st.builds("{:.{}f}".format, st.floats(-1e10, 1e10) | st.floats(-2, 2), st.integers(0, 15))


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.sampled_from([0, *[1] * 9, 7, 90, 10**5, 3 * 10**7]), fixed_point_texts), max_size=40),
    st.sampled_from(["", " ", "\r", " # a"]),
)
def test_fast_paths_match_reference_parser(steps, ending):
    ids = np.cumsum([step for step, _ in steps])
    features = " ".join(f"{index}:{value}" for index, (_, value) in zip(ids, steps))
    fuzz.check_text(f"1 {features}{ending}\n{features}{ending}".encode())


@given(st.lists(floats | st.integers(0, 10**7).map(lambda n: n / 8), min_size=1), st.integers(1, 9))
@example([0.5, 1.5, 2.5, 9.5, 0.0001, 0.00001, 999999.5, 1e6, 1e-45, 3.4e38], 1)
@example([99999.95, 999999.5, 0.000099999994], 6)
def test_number_formatting_matches_percent_g(values, precision):
    check_formatting(np.array(values, np.float32) + 0, precision)  # Adding 0 turns -0 into 0, as the writer does.


def test_random_float_formatting_matches_percent_g():
    for precision in range(1, 10):
        check_formatting(draw_random_floats(10_000), precision)


def check_formatting(values, precision):
    expected = [f"{value:.{precision}g}" for value in values.tolist()]
    text = format_rows(TextArray.from_list([b"?"]), as_sparse(values[None]), precision=precision).tobytes().decode()
    assert text.split()[1:] == [f"{i}:{value}" for i, value in enumerate(expected, 1)]
    assert format_results(npy.make_matrix_rows(values), values, precision).tobytes().decode().split() == expected


@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(lines, max_size=4), st.integers(0, 2))
@example([b"1 1:1 # a\r2 1:1", b"# a\r2 1:1"], 0)
def test_rows_do_not_depend_on_block_boundaries(lines, skip_lines):
    text = b"\n".join([b"Title"] * skip_lines + [b"1 1:1", *lines, b"1 x"])
    expected = reference_reader.parse_reference_rows(text)[skip_lines:]
    options = ReadOptions(skip_lines, len(text), max_value=FLOAT32_MAX)
    line_buffered_options = ReadOptions(skip_lines, len(text), line_buffered=True, max_value=FLOAT32_MAX)
    positions = Rows.concatenate(read_blocks(text, options)).positions.tolist()
    for size in range(1, len(text) + 1):
        for blocks in (
            read_blocks(text, options, block_bytes=size),
            read_blocks(text, line_buffered_options, buffer_size=size),
        ):
            rows = Rows.concatenate(blocks)
            reference_reader.assert_rows_match(rows, expected)
            assert rows.positions.tolist() == positions


@settings(max_examples=300)
@given(st.binary() | st.lists(st.sampled_from([*fuzz.TOKENS, b"1 ", b"2:3"])).map(b"".join), st.booleans())
def test_arbitrary_bytes_give_rows_or_printable_error(text, weighted):
    fuzz.check_text(text, weighted)
    parsers = lambda: read_blocks(text, ReadOptions()), lambda: dense_text.parse_vectors(text.splitlines(), "model")
    for parse in parsers:
        try:
            parse()
        except SofiaError as error:
            assert str(error).isprintable()
