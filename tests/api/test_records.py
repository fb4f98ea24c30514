"""Dicts and small frames are parsed cell by cell, and must give the same values as the columnar reader."""

from datetime import date, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from sofia_py import SofiaError
from sofia_py.sklearn import SofiaRegressor

RNG = np.random.default_rng(0)
TIMESTAMPS = pd.Timestamp("2021-01-01") + pd.to_timedelta(RNG.integers(10**8, size=200), "s")
FRAME = pd.DataFrame(
    {
        "area": RNG.uniform(30, 90, 200).round(1),
        "town": RNG.choice(["Ely", "Bath", "St Ives"], 200),
        "code": pd.Categorical(RNG.choice([7, 20, 300], 200)),
        "lift": RNG.random(200) < 0.5,
        "sold": TIMESTAMPS,
        "built": TIMESTAMPS.strftime("%d/%m/%Y"),
        "fee": [f"${amount}" for amount in RNG.integers(20, size=200)],
        "note": [f"a {['bright', 'dark'][n % 2]} flat that is {n} steps from the park" for n in range(200)],
        "photo": RNG.normal(size=(200, 3)).tolist(),
        "opens": TIMESTAMPS.strftime("%H:%M"),
    }
)
ROW = FRAME.iloc[:1].to_dict("records")[0]
NULLS = [None, np.nan, pd.NA, pd.NaT, "", "n/a"]
FAST_PATH_CELLS = {
    "area": [*NULLS, 50, True, np.float32(50.5), np.int8(3), "50.5", " 50 ", "50,5", "1e2"],
    "town": [*NULLS, "Hull", " ely", np.str_("Bath"), "st_ives"],
    "code": [*NULLS, 20.0, "20", "20.0", np.int64(7), 8, "x"],
    "lift": [*NULLS, 0, 1.0, "TRUE", np.True_],
    "sold": [
        *NULLS,
        date(2022, 3, 4),
        datetime(2022, 3, 4, 5, 6),
        np.datetime64("2022-03-04T05", "ns"),
        "2022-03-04",
        "2022-03-04T05:06:07",
        "4 March 2022",
    ],
    "built": ["03/04/2022", "13/04/2022", "04/13/2022", "2022-04-03"],
    "fee": [5, "$5", "5.50"],
    "note": [*NULLS, "A bright flat, près du parc", "12"],
    "photo": [[0.5, 1.0, np.nan], np.ones(3, np.float32)],
    "opens": ["9:30", "9:30 pm", "09:30:15"],
}


@pytest.fixture(scope="module")
def model():
    labels = FRAME.area + 9 * (FRAME.town == "Ely") + TIMESTAMPS.hour + RNG.normal(size=200)
    return SofiaRegressor(encoder="none").fit(FRAME, labels).model_


@pytest.mark.parametrize("name", FAST_PATH_CELLS)
def test_cell_reader_matches_column_parser(model, name):
    for cell in FAST_PATH_CELLS[name]:
        record = ROW | {name: cell}
        expected = model._stored_model.columns.build_tile(model._to_rows(record)).matrix
        np.testing.assert_array_equal(model._small_batch_reader.read_tile(record).matrix, expected, repr(cell))


@pytest.mark.parametrize("cell", [datetime(2022, 3, 4, 5, tzinfo=timezone(timedelta(hours=2))), "2022-03-04T05:06Z"])
def test_record_with_unexpected_time_zone_is_rejected(model, cell):
    with pytest.raises(SofiaError, match="has a time zone"):
        model.predict(ROW | {"sold": cell})


def test_prediction_is_independent_of_types_in_other_records(model):
    cells = {"area": [True, "50,5", 1.234, None], "note": ["cut \ud83d", None], "lift": ["TRUE", 0, False]}
    records = [ROW | {name: values[n % len(values)] for name, values in cells.items()} for n in range(48)]
    expected = [model.predict(record)[0] for record in records]
    np.testing.assert_allclose(model.predict(records), expected, rtol=1e-5)
    with pytest.raises(SofiaError, match="row 48"):
        model.predict([*records, ROW | {"area": "large"}])


@pytest.mark.parametrize("row_count", [3, 200])
def test_unused_column_may_have_type_that_arrow_lacks(model, row_count):
    frame = pl.from_pandas(FRAME[:row_count]).with_columns(serial=pl.lit(7, pl.Int128))
    np.testing.assert_allclose(model.predict(frame), model.predict(FRAME[:row_count]), rtol=1e-5)


def test_small_batches_use_fast_path_and_match_full_predictions(model):
    expected, small_frame = model.predict(FRAME), FRAME[:3].iloc[:, ::-1].assign(other=1)
    for rows in (
        small_frame,
        small_frame.to_dict("records"),
        pl.from_pandas(small_frame),
        pa.table(small_frame),
        FRAME[:3].to_numpy(),
    ):
        assert model._small_batch_reader.read_tile(rows) is not None
        np.testing.assert_allclose(model.predict(rows), expected[:3], rtol=1e-6)
    np.testing.assert_allclose(model.predict(ROW), expected[:1], rtol=1e-6)
    np.testing.assert_array_equal(model.predict(FRAME.to_dict("records")), expected)
    assert model.predict_interval(ROW).shape == (1, 2)
    assert model.predict([]).shape == (0,)


def test_fixture_model_has_text_column(model):
    assert [column.name for column in model._stored_model.columns.schema.text_columns] == ["note"]


def test_record_keys_are_case_insensitive(model):
    assert model.predict({name.upper(): cell for name, cell in ROW.items()}) == pytest.approx(model.predict(ROW))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({}, "no columns"),
        ({"area": 50}, 'missing required column "town"'),
        ([ROW, {"area": 50}], 'row 1: missing required column "town"'),
        ([ROW, 5], "row 1: expected a dict"),
        (ROW | {"area": "big"}, '"big" in column "area"'),
        (ROW | {"area": np.inf}, 'in column "area"'),
        (ROW | {"area": 10**400}, 'in column "area"'),
        (ROW | {"area": "1,234"}, "decimal or a thousands separator"),
        (ROW | {"area": [50, 60]}, 'column "area"'),
        (ROW | {"town": 5}, "is a number, but the training data had categories"),
        (ROW | {"sold": 5}, "is not a date"),
    ],
)
def test_invalid_record_raises_error(model, rows, message):
    with pytest.raises(SofiaError, match=message):
        model.predict(rows)


def test_matrix_model_rejects_dict_input():
    model = SofiaRegressor(encoder="none").fit(RNG.normal(size=(30, 2)), RNG.normal(size=30)).model_
    with pytest.raises(SofiaError, match="have no names"):
        model.predict({"a": 1, "b": 2})
