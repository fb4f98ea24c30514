"""Dense features as CSV, TSV and Parquet, against Python's and NumPy's number formatting."""

import io
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from sofia_py.io.formats.arrow import format_feature_table, open_parquet_sink
from sofia_py.io.formats.csv_writer import format_matrix_lines
from sofia_py.io.formats.npy import make_matrix_rows
from sofia_py.rows.strings import TextArray


def format_cells(values, precision=None):
    line = format_matrix_lines(TextArray.from_list([b""]), values[None], ",", precision)
    return line.tobytes().decode().removesuffix("\n").split(",")


def draw_finite_floats(count):
    values = np.random.default_rng(0).integers(0, 1 << 32, count, np.uint32).view(np.float32)
    return values[np.isfinite(values)]


def test_default_precision_round_trips_any_float32():
    powers = np.concatenate([2.0 ** np.arange(-149, 128), 10.0 ** np.arange(-45, 39)]).astype(np.float32)
    neighbours = [np.nextafter(powers, np.float32(limit)) for limit in (0, np.inf)]
    extremes = np.array([np.finfo(np.float32).max, 7.038531e-26], np.float32)
    values = np.concatenate([powers, *neighbours, extremes, draw_finite_floats(100_000)])
    np.testing.assert_array_equal(np.array(format_cells(values), float).astype(np.float32), values)


def test_default_precision_matches_shortest_representation():
    values = draw_finite_floats(20_000)
    values = values[np.abs(values) < 1 << 24]  # A larger value's shortest decimal may be midway between two floats.
    assert format_cells(values) == [f"{float(str(value)):.9g}" for value in values]


@pytest.mark.parametrize("precision", [1, 3, 6, 7])
def test_explicit_precision_matches_percent_g(precision):
    values = draw_finite_floats(2000)
    assert format_cells(values, precision) == [f"{value:.{precision}g}" for value in values.tolist()]


def test_special_values_are_formatted():
    values = np.array([0, -0.0, np.nan, np.inf, -np.inf], np.float32)
    assert format_cells(values) == ["0", "0", "", "inf", "-inf"]
    assert format_cells(values[2:3]) == ['""']


@pytest.mark.parametrize("last_value", [4.0, None])
def test_features_follow_ids_and_columns(last_value):
    features = np.array([[0.1, -2], [3, last_value]], np.float32)
    rows = replace(make_matrix_rows(features), ids=TextArray.from_list([b"a\tb", b"c"]), starts_input=True)
    columns = {"label": np.array([np.nan, 1.5])}
    expected = f'id\tlabel\tfeature_1\tfeature_2\n"a\tb"\t\t0.1\t-2\nc\t1.5\t3\t{"4" if last_value else ""}\n'
    assert bytes(format_feature_table(rows, columns, features, "tsv", None)).decode() == expected
    with open_parquet_sink(file := io.BytesIO()) as sink:
        sink.write(format_feature_table(rows, columns, features, "parquet", 3))
    expected_columns = {"id": ["a\tb", "c"], "label": [None, 1.5], "feature_1": [0.1, 3], "feature_2": [-2, last_value]}
    assert pq.read_table(file).to_pydict() == expected_columns


def test_parquet_row_groups_preserve_features(monkeypatch):
    monkeypatch.setattr("sofia_py.io.formats.arrow._ROW_GROUP_BYTES", 300)
    features = np.random.default_rng(0).random((50, 5), np.float32)
    with open_parquet_sink(file := io.BytesIO()) as sink:
        for batch in np.split(features, [7, 7, 20, 21, 44]):
            sink.write(format_feature_table(make_matrix_rows(batch), {}, batch, "parquet", None))
    assert pq.ParquetFile(file).num_row_groups == 3
    np.testing.assert_array_equal(pq.read_table(file).to_pandas().to_numpy(), features, strict=True)
