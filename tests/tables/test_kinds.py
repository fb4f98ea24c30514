"""Column type inference for a fit, without flags."""

import logging
import re
import shlex
import uuid

import numpy as np
import pandas as pd
import pytest

from sofia_py.io.file_source import LocalFileSource
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.schema import DROPPED
from sofia_py.runtime.errors import SofiaError, render_settings
from sofia_py.tables import opening
from sofia_py.tables.settings import TableSettings

ROW_COUNT = 600
RNG = np.random.default_rng(0)
TIMESTAMPS = pd.Timestamp("2022-03-01") + pd.to_timedelta(RNG.integers(0, 800 * 86400, ROW_COUNT), "s")
SECONDS = RNG.integers(0, 86400, ROW_COUNT)


def sample_values(*values):
    return np.random.default_rng(0).choice(values, ROW_COUNT)


@pytest.fixture
def read_columns(tmp_path):
    def read_columns(suffix="csv", training_rows=None, flags=(), **columns):
        frame, path = pd.DataFrame(columns).assign(other=0.5, y=1), tmp_path / f"table.{suffix}"
        frame.to_parquet(path) if suffix == "parquet" else frame.to_csv(path, index=False)
        settings = TableSettings(label="y", **dict(flags))
        source = LocalFileSource([str(path)], settings)
        if training_rows:
            source = opening.prepare_model_source(source, ModelColumns.from_schema(training_rows.schema))
        else:
            source = opening.prepare_training_source(source, is_supervised=True)
        return Rows.concatenate(list(source.iter_blocks()))

    return read_columns


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    "cells",
    [
        sample_values("20", "30", "40", "50plus", "below21"),
        sample_values("<1", *map(str, range(1, 21)), ">20"),
        sample_values("< 1 year", "1 year", *(f"{n} years" for n in range(2, 10)), "10+ years"),
        sample_values("0", "1", "2", "3+"),
        sample_values("2", "4", "more"),
        sample_values("0-4", "5-9", "10-14", "15"),
        sample_values("36", "38", "40", "42", "S", "M", "XL"),
        sample_values("K", *map(str, range(1, 13))),
        sample_values(*map(str, range(401, 460)), "250.1", "250.83", "V57", "E849"),
        sample_values(*map(str, range(1, 90)), "2A", "2B"),
        sample_values("1E5", "2E3", "3B7", "4C1"),
        sample_values("02134", "10001", "94105"),
        sample_values("7", "07", "007"),
        sample_values("1.2.3", "1.10.0", "2.0.1"),
        sample_values(*map(str, range(1, 23)), "X", "Y"),
        sample_values(*map(str, range(1, 30)), "ground"),
        sample_values(*["401", "428", "250.1", "250.83", "414.01", "786.5"] * 20, "V57"),
        sample_values(*map(str, range(21000, 21150)), "85123A", "POST", "D"),
        sample_values("008.45", "038.9", "250.1", "428"),
        sample_values(*map(str, RNG.integers(4 * 10**15, 6 * 10**15, 40))),
        sample_values("9:00-10:00", "10:00-11:00"),
        sample_values("1d", "2h"),
        np.array(TIMESTAMPS.strftime("%m%d"), str),
    ],
    ids=lambda cells: max(cells),
)
def test_codes_and_ranges_are_inferred_as_categories(read_columns, cells, suffix):
    rows = read_columns(suffix, x=cells)
    categories = rows.schema.columns[0].categories
    assert [categories[int(level)] for level in rows.features[:, 0]] == cells.tolist()


@pytest.mark.parametrize("invalid_cell", ["refused", "12O", "7..5", "about 70", "70 kg", ">100"])
@pytest.mark.parametrize("digits", [0, 2])
def test_unparsable_cell_in_numeric_column_is_reported_with_line(read_columns, invalid_cell, digits):
    cells = [f"{number:.{digits}f}" for number in np.random.default_rng(0).normal(70, 9, ROW_COUNT)]
    cells[400] = invalid_cell
    with pytest.raises(SofiaError, match=f':402: "{re.escape(invalid_cell)}" in column "weight"'):
        read_columns(weight=cells)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("name", "cells", "is_id"),
    [
        ("n", np.arange(ROW_COUNT), True),
        ("n", RNG.permutation(4 * ROW_COUNT)[:ROW_COUNT], False),
        ("order_id", RNG.permutation(ROW_COUNT) * 99_991, True),
        ("ref", [str(uuid.UUID(bytes=RNG.bytes(16))) for _ in range(ROW_COUNT)], True),
        ("ref", [f"{n:06}" for n in range(ROW_COUNT)], True),
        ("review", [f"Stayed {n} nights, and liked it" if n % 9 else "" for n in range(ROW_COUNT)], False),
        ("review", ["$5", "2024-01-05", *(f"Stayed {n} nights" for n in range(ROW_COUNT - 2))], False),
        ("id", np.arange(ROW_COUNT) % (ROW_COUNT - 3), True),
        ("account", RNG.integers(10**11, 10**12, ROW_COUNT), True),
        ("hash", RNG.integers(0, 2**63, ROW_COUNT), True),
        ("revenue", RNG.integers(2 * 10**8, 10**11, ROW_COUNT), False),
        ("created", RNG.integers(8 * 10**8, 17 * 10**8, ROW_COUNT), False),
        ("income", RNG.permutation(ROW_COUNT) * 99_991, False),
        ("x", RNG.random(ROW_COUNT), False),
        ("stamp", 1_700_000_000 + np.arange(ROW_COUNT), False),
        ("day", pd.date_range("2020-01-01", periods=ROW_COUNT), False),
    ],
)
def test_id_columns_are_dropped_and_logged(read_columns, caplog, suffix, name, cells, is_id):
    caplog.set_level(logging.INFO, "sofia_py")
    assert (read_columns(suffix, **{name: cells}).schema.columns[0].role == DROPPED) == is_id
    assert (f'(one distinct value per row): "{name}"' in caplog.text) == is_id
    assert read_columns(suffix, flags={"keep": [name]}, **{name: cells}).schema.columns[0].role != DROPPED


@pytest.mark.parametrize(
    "cells",
    [
        TIMESTAMPS,
        TIMESTAMPS.tz_localize("UTC").tz_convert("Etc/GMT-2"),
        TIMESTAMPS.strftime("%d/%m/%Y %H:%M:%S"),
        TIMESTAMPS.strftime("%m/%d/%Y %I:%M:%S %p"),
        TIMESTAMPS.strftime("%Y%m%d%H%M%S").astype("int64"),
        TIMESTAMPS.strftime("%Y%m%dT%H%M%S"),
        TIMESTAMPS.strftime("%a, %d %b %Y %H:%M:%S GMT"),
        TIMESTAMPS.strftime("%a %b %d %H:%M:%S %Y"),
        TIMESTAMPS.strftime("%d/%b/%Y:%H:%M:%S +0000"),
        TIMESTAMPS.as_unit("s").astype("int64"),
        TIMESTAMPS.as_unit("ms").astype("int64"),
        TIMESTAMPS.as_unit("s").astype("int64") + 0.001,
    ],
)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_timestamps_produce_cycle_features(read_columns, cells, suffix):
    rows = read_columns(suffix, at=cells)
    assert ModelColumns.from_schema(rows.schema).names == [
        "at",
        "other",
        "at (hour)",
        "at (weekday)",
        "at (day of year)",
    ]
    hours = TIMESTAMPS.hour + TIMESTAMPS.minute / 60 + TIMESTAMPS.second / 3600
    expected = np.column_stack([hours, TIMESTAMPS.day_of_week, TIMESTAMPS.day_of_year])
    np.testing.assert_allclose(rows.features[:, 2:], expected, atol=1e-4)
    formatted = pd.Timestamp(ModelColumns.from_schema(rows.schema).format_value(0, rows.features[0, 0]))
    assert abs(formatted - TIMESTAMPS[0]).total_seconds() < 5


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("cells", "step"),
    [
        (pd.to_datetime(SECONDS, unit="s").time, 1),
        (pd.to_timedelta(SECONDS, "s"), 1),
        ([f"{s // 3600}h {s // 60 % 60}m {s % 60}s" for s in SECONDS], 1),
        ([f"{s // 3600} hours, {s // 60 % 60} mins {s % 60} sec" for s in SECONDS], 1),
        ([f"{s // 60} min" if s % 60 == 0 else f"{s} s" for s in SECONDS], 1),
        (pd.to_datetime(SECONDS + 19800, unit="s").strftime("%H:%M:%S+05:30"), 1),
        (pd.Timestamp("2024-02-22 10:00") + pd.to_timedelta(SECONDS, "ms"), 1 / 86400e3),
        (1_700_000_000 + SECONDS, 1),
        (9_000_000_000 + SECONDS, 1),
        (pd.Timestamp("2024-02-22") + pd.to_timedelta(SECONDS, "s"), 1 / 86400),
    ],
)
def test_times_keep_resolution_in_float32(read_columns, cells, step, suffix):
    actual = read_columns(suffix, at=cells).features[:, 0].astype(float) / step
    np.testing.assert_allclose(actual - actual.min(), SECONDS - SECONDS.min(), atol=0.01)


@pytest.mark.parametrize("cells", [TIMESTAMPS.strftime("%H%M"), [f"{s / 70:07.2f}" for s in SECONDS]])
def test_zero_padded_times_and_fixed_width_values_are_numeric(read_columns, cells):
    np.testing.assert_array_equal(read_columns(x=cells).features[:, 0], np.array(cells, np.float32))


@pytest.mark.parametrize(("first", "sentinel"), [(1_700_000_000, 0), (20240201, 0), (20240201, 99991231)])
def test_sentinel_date_does_not_reduce_resolution(read_columns, first, sentinel):
    actual = read_columns(x=[sentinel, *(first + SECONDS % 28)]).features[1:, 0]
    np.testing.assert_array_equal(actual - actual.min(), SECONDS % 28)


def test_rare_error_codes_in_numeric_column_raise_error(read_columns):
    with pytest.raises(SofiaError, match='"ERR1" in column "x"'):
        read_columns(x=[*SECONDS, *["ERR1", "ERR2"] * 4])


def test_column_format_may_differ_from_training(read_columns):
    days, codes = TIMESTAMPS.normalize(), sample_values("007", "012", "340")
    trained = read_columns(day=days.strftime("%Y%m%d"), code=codes, flag=sample_values("TRUE", "FALSE"))
    later = read_columns("parquet", trained, day=days, code=codes.astype(int), flag=sample_values(True, False))
    np.testing.assert_array_equal(later.features, trained.features)


@pytest.mark.parametrize(
    "columns",
    [
        {"a": ["01/02/24", "03/04/24"]},
        {"a": ["01/02/2024", "03/04/2024"], "b": ["05.06.24", "07.08.24"]},
        {"a": ["13/02/24", "03/04/24"], "b": ["02/13/24", "04/03/24"]},
        {"a": ["13/02/2024", "02/14/2024"]},
        {"a": ["13/02/24", "2024-02-14", "15/02/24 10:30"]},
        {"a": ["2024-02-30", "2024-02-14", "2024-02-15"]},
        {"a": ["1.5", "2.5", "3.5", "it's unknown"]},
        {"a": ["1,234", "5"]},
        {"a": [f"{n}.5" for n in range(40)] + list("abcdefg")},
        {"a": TIMESTAMPS.strftime("%Y-%m-%d %H:%M:%S EST")},
        {"a": TIMESTAMPS.strftime("%H.%M.%S")},
        {"a": ["1.5", "2.5", "inf", "-inf", "3.5"]},
    ],
    ids=str,
)
def test_flags_suggested_by_errors_resolve_them(read_columns, columns):
    flags = {}
    for _ in range(4):
        try:
            assert len(read_columns(flags=flags, **columns)) == len(columns["a"])
            return
        except SofiaError as error:
            hint = render_settings(error.message, "--{}".format).partition("; pass ")[2]
        words = shlex.split(re.sub(r", --.*| or --.*| as well", "", hint))
        for flag, value in zip(words[::2], words[1::2], strict=True):
            name = flag[2:]
            assert value not in flags.get(name, ()), hint
            single = {"decimal": str, "max_bad_rows": int}.get(name)
            flags[name] = single(value) if single else [*flags.get(name, []), value]
    pytest.fail(f"still failing with {flags}")


def test_inference_log_has_bounded_length(read_columns, caplog):
    caplog.set_level(logging.INFO, "sofia_py")
    kinds = (
        sample_values("a", "A", ""),
        sample_values("1", "2+"),
        np.arange(ROW_COUNT),
        TIMESTAMPS.strftime("%d/%m/%Y"),
        None,
    )
    columns = {f"c{number}": kinds[number % len(kinds)] for number in range(70)}
    read_columns(**columns)
    assert len(caplog.messages) <= 8 and max(map(len, caplog.messages)) < 160
    read_columns(flags={"list_columns": True}, **columns)
    assert all(f'"{name}" ' in caplog.text for name in columns)
