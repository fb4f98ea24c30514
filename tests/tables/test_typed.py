"""A value is read identically from CSV, Parquet, JSON lines, a directory and a frame, whatever its storage type."""

import datetime as dt
import json
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sofia_py.api.frames import read_frame_with_schema, read_training_frame
from sofia_py.io.file_source import LocalFileSource
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns
from sofia_py.runtime import memory
from sofia_py.runtime.errors import SofiaError
from sofia_py.sklearn import SofiaKMeans
from sofia_py.tables import opening
from sofia_py.tables.formats import json_lines, parquet
from sofia_py.tables.settings import TableSettings

ROW_COUNT = 120


def read_table(path, training_rows=None, **flags):
    source = LocalFileSource([str(path)], TableSettings(**flags))
    if training_rows:
        source = opening.prepare_model_source(source, ModelColumns.from_schema(training_rows.schema))
    else:
        source = opening.prepare_training_source(source, is_supervised="label" in flags)
    return Rows.concatenate(list(source.iter_blocks()))


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    return path


def make_random_columns(rng):
    """Return, for each kind of column, Python values and the Arrow types that can store them."""
    days, seconds = rng.integers(0, 900, ROW_COUNT).tolist(), rng.integers(0, 10**7, ROW_COUNT).tolist()
    start, units = dt.datetime(2021, 1, 1), ("s", "ms", "us", "ns")
    lists = pa.list_(pa.float32()), pa.large_list(pa.float64()), pa.list_(pa.float64(), 5)
    return {
        "count": (rng.integers(-9, 99, ROW_COUNT).tolist(), [pa.int8(), pa.int64(), pa.decimal128(38, 0)]),
        "price": (
            [Decimal(cents).scaleb(-2) for cents in rng.integers(1, 10**6, ROW_COUNT).tolist()],
            [pa.decimal128(12, 2), pa.decimal128(38, 9), pa.decimal256(50, 4)],
        ),
        "size": (rng.normal(size=ROW_COUNT).tolist(), [pa.float64()]),
        "flag": ((rng.random(ROW_COUNT) < 0.5).tolist(), [pa.bool_()]),
        "town": (
            rng.choice(["São Rio", "Old Town", "a,b"], ROW_COUNT).tolist(),
            [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())],
        ),
        "day": ([start.date() + dt.timedelta(n) for n in days], [pa.date32(), pa.date64()]),
        "moment": ([start + dt.timedelta(0, n) for n in seconds], [*map(pa.timestamp, units)]),
        "instant": (
            [start.replace(tzinfo=dt.UTC) + dt.timedelta(0, n) for n in seconds],
            [pa.timestamp("us", "UTC"), pa.timestamp("ns", "+09:00")],
        ),
        "shop": ([uuid.UUID(int=2**127 + n % 4) for n in days], [pa.uuid()]),
        "embedding": ((rng.integers(-99, 99, (ROW_COUNT, 5)) / 64).tolist(), lists),
    }


@pytest.mark.parametrize("seed", range(12))
def test_random_typed_tables_give_same_features_in_every_format(tmp_path, seed):
    rng = np.random.default_rng(seed)
    choices, values, arrays = make_random_columns(rng), {}, {}
    for name in rng.permutation(list(choices))[: rng.integers(2, 8)].tolist():
        cells, types = choices[name]
        arrow_type = types[rng.integers(len(types))]
        null_fraction = rng.choice([0, 0.1]) * bool(values)
        values[name] = cells = [None if rng.random() < null_fraction else cell for cell in cells]
        arrays[name] = pa.array([cell and cell.bytes for cell in cells] if name == "shop" else cells, arrow_type)
    table = pa.table(arrays)
    pd.DataFrame(values, dtype=object).to_csv(tmp_path / "t.csv", index=False)
    write_json_lines(tmp_path / "t.jsonl", [dict(zip(values, row)) for row in zip(*values.values())])
    pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=seed % 3 == 0)
    (tmp_path / "parts").mkdir()
    for part in range(12):
        pq.write_table(table[10 * part : 10 * part + 10], tmp_path / f"parts/part.{part}.parquet")

    expected = read_table(tmp_path / "t.csv")
    for name in "t.parquet", "t.jsonl", "parts":
        np.testing.assert_array_equal((rows := read_table(tmp_path / name)).features, expected.features)
        np.testing.assert_array_equal(read_table(tmp_path / name, expected).features, expected.features)
        np.testing.assert_array_equal(read_table(tmp_path / "t.csv", rows).features, expected.features)
    for frame in table, pd.DataFrame(values):
        np.testing.assert_array_equal(read_frame_with_schema(frame, expected.schema).features, expected.features)


@pytest.mark.parametrize(
    ("texts", "arrow_type"),
    [
        ([str(731 * 10**15 + n) for n in range(9)], pa.decimal128(38, 0)),
        ([str(10**30 + n) for n in range(9)], pa.decimal128(38, 0)),
        ([str(2**64 - 1 - n) for n in range(9)], pa.uint64()),
        ([str(4006381333931 + n) for n in range(9)], pa.float64()),
    ],
)
def test_large_ids_keep_all_digits(tmp_path, texts, arrow_type):
    pq.write_table(pa.table({"id": pa.array(texts).cast(arrow_type), "x": range(9)}), tmp_path / "t.parquet")
    write_json_lines(tmp_path / "t.jsonl", [{"id": int(text), "x": 1} for text in texts])
    for name in "t.parquet", "t.jsonl":
        ids = read_table(tmp_path / name, id="id").ids
        assert [ids.get_bytes(row).decode() for row in range(9)] == texts


def test_categories_match_by_value_across_storage_types(tmp_path):
    months, codes = np.datetime64("2024-01") + np.arange(60) % 5, 4006381333931 + np.arange(60) % 7
    pd.DataFrame({"month": months.astype(str), "code": codes, "size": ["1.50", "2.25"] * 30}).to_csv(
        tmp_path / "t.csv", index=False
    )
    first = read_table(tmp_path / "t.csv", categorical=["month,code,size"])
    for unit in "s", "ns":
        columns = {"month": months.astype(f"M8[{unit}]"), "code": codes * 1.0, "size": [1.5, 2.25] * 30}
        pq.write_table(pa.table(columns), tmp_path / "t.parquet")
        np.testing.assert_array_equal(read_table(tmp_path / "t.parquet", first).features, first.features)


def test_parquet_metadata_restores_categories_and_omits_index(tmp_path):
    frame = pd.DataFrame({"store": pd.Categorical([7, 100] * 30)}).rename_axis("__null_dask_index__")
    frame.to_parquet(tmp_path / "t.parquet", index=True)
    assert [(c.name, c.categories) for c in read_table(tmp_path / "t.parquet").schema.columns] == [
        ("store", ["100", "7"])
    ]


def test_unknown_time_zone_and_year_9999_int96_are_parsed(tmp_path):
    timestamps = pa.array([dt.datetime(9999, 12, 31), dt.datetime(1970, 1, 3)], pa.timestamp("us"))
    table = pa.table({"when": timestamps.view(pa.timestamp("us", "No/Where"))})
    for is_int96 in False, True:
        pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=is_int96)
        assert read_table(tmp_path / "t.parquet").features.tolist() == [[2932896], [2]]


@pytest.mark.parametrize("zones", [("-05:00", ""), ("", "Z")])
def test_time_zone_mismatch_is_rejected(tmp_path, zones):
    lines = [f"2024-01-01 09:00:00{zone}\n" for zone in zones]
    (tmp_path / "a.csv").write_text("when\n" + lines[0])
    (tmp_path / "b.csv").write_text("when\n" + lines[0] * 300 + lines[1])
    pd.DataFrame({"when": pd.to_datetime([lines[1].strip()])}).to_parquet(tmp_path / "b.parquet")
    training_rows = read_table(tmp_path / "a.csv")
    for name, line, rows in ("b.csv", 302, None), ("b.csv", 302, training_rows), ("b.parquet", 1, training_rows):
        with pytest.raises(SofiaError, match=f"{name}:{line}: .* has (a|no) time zone, but the first training row"):
            read_table(tmp_path / name, rows)


@pytest.mark.parametrize(
    ("frequency", "date_format"),
    [
        *(("M", item) for item in ("%Y-%m", "%Y %b", "%b-%Y", "%B %Y", "%m/%Y", "%YM%m")),
        *(("Q", item) for item in ("%Y Q%q", "%YQ%q", "Q%q-%Y")),
        ("W", None),
        ("W", "iso"),
    ],
)
def test_periods_are_parsed_as_start_dates(tmp_path, frequency, date_format):
    periods = pd.period_range("2018-01-01", periods=60, freq=frequency)
    texts = periods.start_time.strftime("%G-W%V") if date_format == "iso" else periods.strftime(date_format)
    pd.DataFrame({"when": [*texts, None], "y": 1}).to_csv(tmp_path / "t.csv", index=False)
    pd.DataFrame({"when": [*periods.start_time, None], "y": 1}).to_csv(tmp_path / "dates.csv", index=False)
    rows, dates = read_table(tmp_path / "t.csv", label="y"), read_table(tmp_path / "dates.csv", label="y")
    assert rows.schema == dates.schema
    np.testing.assert_array_equal(rows.features, dates.features)
    assert rows.features[:60, -1].tolist() == periods.start_time.day_of_year.tolist()


@pytest.mark.parametrize("frequency", ["M", "Q", "Q-MAR", "Y", "Y-JUN", "W", "W-WED", "D", "h", "min"])
def test_parquet_periods_match_pandas_start_times(tmp_path, frequency):
    frame = pd.DataFrame({"when": pd.period_range("1969-11-05", periods=20, freq=frequency)})
    frame.to_parquet(tmp_path / "t.parquet")
    expected = read_training_frame(frame.assign(when=frame.when.dt.start_time), is_labelled=False)
    np.testing.assert_array_equal(read_table(tmp_path / "t.parquet").features, expected.features)


@pytest.mark.parametrize(
    "cells",
    [["2010-11", "2011-12"], ["2011-12", "2012-13", "2018-03"], ["Marathon 2018", "Market 2019"], ["2018-01", "all"]],
)
def test_period_like_text_is_inferred_as_category(tmp_path, cells):
    pd.DataFrame({"when": cells * 9}).to_csv(tmp_path / "t.csv", index=False)
    assert read_table(tmp_path / "t.csv", header=True).schema.columns[0].categories == sorted(cells)


@pytest.mark.parametrize(
    "cell",
    [
        "[0.5, -2, 1e-2]",
        "[0.5,-2,.01]",
        "[ 0.5  -2.\n 0.01]",
        "{0.5,-2,0.01}",
        "[np.float32(0.5), np.int64(-2), np.float64(0.01)]",
    ],
)
def test_vector_text_formats_are_parsed(tmp_path, cell):
    pd.DataFrame({"id": range(3), "v": [cell, None, cell]}).to_csv(tmp_path / "t.csv", index=False)
    expected = np.float32([[0.5, -2, 0.01], [np.nan] * 3, [0.5, -2, 0.01]])
    np.testing.assert_array_equal(read_table(tmp_path / "t.csv", id="id").features, expected)


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.jsonl"])
def test_vector_length_error_reports_actual_and_expected_length(tmp_path, name):
    frame = pd.DataFrame({"x": 1, "v": [[0.5 + row] * (11 if row == 30 else 12) for row in range(50)]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    with pytest.raises(SofiaError, match=rf"{name}:3[12]: .* has length 11, but the column's vectors have length 12"):
        read_table(tmp_path / name)
    assert read_table(tmp_path / name, max_bad_rows=1).is_placeholder.nonzero()[0].tolist() == [30]


@pytest.mark.parametrize("cells", [["[0,10]", "[11,20]"], ["[0,10]", "(10,20]"], ["[18]", "[18, 35]", "[1, 2, 3]"]])
def test_ranges_and_code_sets_are_not_inferred_as_vectors(tmp_path, cells):
    pd.DataFrame({"v": cells * 9, "x": 1}).to_csv(tmp_path / "t.csv", index=False)
    assert read_table(tmp_path / "t.csv").schema.columns[0].categories == sorted(cells)


def test_abbreviated_numpy_vector_is_rejected(tmp_path):
    pd.DataFrame({"x": 1, "v": list(np.random.default_rng(0).random((60, 1536)))}).to_csv(tmp_path / "t.csv")
    with pytest.raises(SofiaError, match="abbreviated"):
        read_table(tmp_path / "t.csv")


def test_delimiter_detection_ignores_commas_in_vectors(tmp_path):
    (tmp_path / "t").write_text("id\tv\n" + "".join(f"a{n}\t[{n}.5,2,3,4,5,6]\n" for n in range(40)))
    assert read_table(tmp_path / "t", id="id").features.shape == (40, 6)


def test_matrix_and_vector_column_are_interchangeable(run_command, run_failing_command, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(80, 6)).astype(np.float32)
    np.save(tmp_path / "t.npy", vectors)
    np.save(tmp_path / "short.npy", vectors[:, :5])
    pd.DataFrame({"id": [f"d{n}" for n in range(80)], "v": list(vectors)}).to_parquet(tmp_path / "t.parquet")
    pd.DataFrame({"v": list(vectors[:, :5])}).to_parquet(tmp_path / "short.parquet")
    mapped = []
    for trained in "t.npy", "t.parquet":
        run_command("sofia-dict", trained, "--k", 3, "-o", "model.npz")
        mapped += [run_command("sofia-map", "model.npz", name).out for name in ("t.npy", "t.parquet")]
        for name in "short.npy", "short.parquet":
            message = run_failing_command("sofia-map", "model.npz", name)
            assert {"5", "6"} <= set(message.replace(",", " ").replace(";", " ").split())
    assert len({text.replace("?", "0") for text in mapped}) == 1


def test_csv2libsvm_converts_vector_and_accounting_zero(run_command, tmp_path):
    (tmp_path / "t.csv").write_text('v,cost,y\n"[0.5, 0, -2]", $-  ,1\n,$3,0\n')
    assert run_command("csv2libsvm", "t.csv", "--label", "y").out == "1 1:0.5 3:-2\n0 4:3\n"


def test_directory_partitions_are_read_as_columns(tmp_path):
    frame = pd.DataFrame({"region": ["a b", "c/d", None] * 4, "year": [2020] * 6 + [2021] * 6, "x": np.arange(12.0)})
    pq.write_to_dataset(pa.table(frame), tmp_path / "run=1/sales", partition_cols=["region", "year"])
    for name in "_SUCCESS", ".part-0.crc", "README.md", "info.json":
        (tmp_path / "run=1/sales" / name).write_text("no data")
    rows = read_table(tmp_path / "run=1/sales")
    assert rows.schema.input_names == ["x", "region", "year"]
    features = rows.features[rows.features[:, 0].argsort()]
    np.testing.assert_array_equal(features, read_frame_with_schema(frame, rows.schema).features)
    files = sorted(map(str, tmp_path.rglob("*.parquet")))
    assert read_table(files[0], rows).features[0, 2] == 2020
    assert opening.prepare_training_source(LocalFileSource(files, TableSettings())).schema == rows.schema


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no data files"),
        (["a.csv", "b.parquet"], "mixes file formats"),
        (["a.parquet", "_delta_log/0.json"], "Delta"),
    ],
)
def test_directory_without_single_table_is_rejected(tmp_path, names, message):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with pytest.raises(SofiaError, match=message):
        LocalFileSource([str(tmp_path)])


def test_json_lines_allow_changing_types_and_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_BLOCK_CHARACTERS", 50)
    rows = [{"a": 1, "b": None}] * 3 + [{"a": 2.5, "b": "u"}] * 3 + [{"a": "4", "late": 1}, {"b": "v", "a": 5}]
    features = read_table(write_json_lines(tmp_path / "t.jsonl", rows)).features
    np.testing.assert_array_equal(features.T[:2], [[1, 1, 1, 2.5, 2.5, 2.5, 4, 5], [np.nan] * 3 + [0, 0, 0, np.nan, 1]])
    np.testing.assert_array_equal(features[:, 2], [np.nan] * 6 + [1, np.nan])


def test_invalid_json_line_is_reported_with_line_number(tmp_path):
    (tmp_path / "t").write_bytes(b'\xef\xbb\xbf{"a": 1}\r\n\r\n{"a": 2\r\n{"a": 3}')
    with pytest.raises(SofiaError, match="t:3: the line is not a valid JSON object"):
        read_table(tmp_path / "t")
    assert read_table(tmp_path / "t", max_bad_rows=1).drop_placeholders().features.tolist() == [[1], [3]]


def test_wide_parquet_is_read_in_column_batches_under_memory_limit(tmp_path, monkeypatch):
    numbers = np.random.default_rng(0).normal(size=(300, 7))
    columns = {"nested": [{"a": 1, "b": [2]}] * 300} | {f"c{j}": item for j, item in enumerate(numbers.T)}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet.gz", row_group_size=200)
    monkeypatch.setattr(parquet, "_MIN_READER_BUDGET", 0)
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 2000)
    with memory.limit_memory(20_000, strict=False):
        np.testing.assert_array_equal(
            read_table(tmp_path / "t.parquet.gz", drop=["nested"]).features, np.float32(numbers)
        )


def test_python_model_accepts_matrix_or_vector_column():
    vectors = np.random.default_rng(0).normal(size=(60, 6)).astype(np.float32)
    frame = pd.DataFrame({"v": list(vectors)})
    models = [SofiaKMeans(n_clusters=3, random_state=0).fit(X).model_ for X in (vectors, frame)]
    clusters = [
        model.transform(X).argmax(axis=1).tolist() for model in models for X in (vectors, frame, pa.table(frame))
    ]
    assert clusters == clusters[:1] * 6
    for model in models:
        with pytest.raises(SofiaError, match=r"5.* 6"):
            model.transform(vectors[:, :5])


def test_quoted_tabs_in_majority_of_rows_are_parsed(tmp_path):
    (tmp_path / "t.tsv").write_text("x\tclass\n" + '1\t"up\tmarket"\n' * 5 + "2\tdown\n")
    assert read_table(tmp_path / "t.tsv").schema.columns[1].categories == ["down", "up market"]


def test_row_size_estimate_is_independent_of_label_format(tmp_path):
    frame = pd.DataFrame({"x": np.arange(50) / 7, "y": np.arange(50) / 2})
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    csv_rows, parquet_rows = (read_table(tmp_path / name, label="y") for name in ("t.csv", "t.parquet"))
    assert csv_rows.estimate_row_bytes().tolist() == parquet_rows.estimate_row_bytes().tolist()
