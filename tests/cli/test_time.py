"""`--time` on edge-case tables, and in combination with other flags."""

import json

import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.usefixtures("low_effort_fit")

RNG = np.random.default_rng(0)
DAYS, X = np.arange(240) // 3, RNG.uniform(-2, 2, 240).round(2)
SALES = pd.DataFrame(
    {
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(DAYS, "D"),
        "shop": np.tile(["north", "south", "west"], 80),
        "x": X,
        "y": (20 + DAYS / 20 + 3 * X + RNG.normal(0, 0.3, 240)).round(2),
    }
)
CASES = {
    "plain": (SALES, ()),
    "time dropped": (SALES, ("--drop", "day")),
    "time as a category": (SALES.assign(day=DAYS // 8), ("--categorical", "day")),
    "time alone": (pd.DataFrame({"day": DAYS, "y": DAYS + X}), ()),
    "stamps": (SALES.assign(day=1_700_000_000_000 + 3_600_000 * DAYS), ()),
    "one wrong date": (SALES.assign(day=SALES.day.mask(SALES.index == 0, pd.Timestamp("1900-01-01"))), ()),
    "missing values": (SALES.assign(x=SALES.x.mask(DAYS % 20 == 0), shop=SALES.shop.mask(X > 1)), ()),
    "weights": (SALES.assign(w=np.arange(240) % 4), ("--weight", "w")),
    "groups": (SALES.assign(order=np.arange(240) // 2), ("--group", "order")),
    "classes": (SALES.assign(y=np.where(X > 0, "up", "down")), ()),
    "a late class": (SALES.assign(y=np.where(DAYS > 77, "new", np.where(X > 0, "up", "down"))), ()),
    "a validation file": (SALES, ("--validation", "later.csv")),
    "five backtests": (SALES, ("--cv", 5)),
    "expired time budget": (SALES, ("--time-budget", 1e-9)),
}


@pytest.mark.parametrize("case", CASES)
def test_time_fit_beats_constant_baseline_and_supports_report_and_predict(run_command, tmp_path, case):
    table, flags = CASES[case]
    table[:-18].to_csv(tmp_path / "earlier.csv", index=False)
    table[-18:].to_csv(tmp_path / "later.csv", index=False)
    fit = "sofia-fit", "earlier.csv", "--label", "y", "--time", "day", "-o", "model", *flags
    summary = json.loads(run_command(*fit, "--test", "later.csv", "--report", "page.html", "--json").out)
    score = "log_loss" if summary["classes"] else "rmse"
    assert summary["validation"][score] < 0.7 * summary["baselines"]["validation"]["constant"][score]
    expected_backtests = {"a validation file": 0, "five backtests": 5, "expired time budget": 1}.get(case, 3)
    assert len(summary.get("backtests", ())) == expected_backtests
    page = (tmp_path / "page.html").read_text()
    assert "Error by horizon" in page and "nan" not in page
    predicted = run_command("sofia-predict", "model", "later.csv", *[] if summary["classes"] else ["--interval", 0.8])
    assert "nan" not in predicted.out and "training range" not in predicted.err


def test_for_vw_with_time_uses_backtests(run_command, tmp_path):
    SALES.to_csv(tmp_path / "sales.csv", index=False)
    flags = "--label", "y", "--time", "day", "--for-vw", "--k", 10, "--json"
    assert json.loads(run_command("sofia-fit", "sales.csv", *flags, "-o", "model").out)["split"] == "time"


def write_sales_with_date(tmp_path, date, row_count):
    days = SALES.day.dt.strftime("%Y-%m-%d").mask(SALES.index.isin(range(5, 5 + row_count)), date)
    SALES.assign(day=days)[:180].to_csv(tmp_path / "earlier.csv", index=False)
    SALES[180:].to_csv(tmp_path / "later.csv", index=False)
    return "sofia-fit", "earlier.csv", "--label", "y", "--time", "day", "-o", "model"


@pytest.mark.parametrize("row_count", [1, 20])
@pytest.mark.parametrize("date", ["9999-12-31", "2042-01-02"])
def test_far_future_date_is_rejected(run_failing_command, tmp_path, date, row_count):
    assert f"day has the outlier {date}" in run_failing_command(*write_sales_with_date(tmp_path, date, row_count))


@pytest.mark.parametrize("date", ["0001-01-01", "1970-01-01"])
def test_far_past_date_does_not_move_the_trend(run_command, tmp_path, date):
    def compute_test_rmse(row_count):
        fit = write_sales_with_date(tmp_path, date, row_count)
        return json.loads(run_command(*fit, "--test", "later.csv", "--json").out)["test"]["rmse"]

    assert compute_test_rmse(1) < 1.3 * compute_test_rmse(0)


@pytest.mark.parametrize("slope", [0, 1])
def test_intervals_without_time_are_refused_for_later_dates_that_matter(run_command, tmp_path, slope):
    table = SALES.assign(y=SALES.y + (slope - 1) * DAYS / 20)
    table[:180].to_csv(tmp_path / "earlier.csv", index=False)
    table[180:].to_csv(tmp_path / "later.csv", index=False)
    run_command("sofia-fit", "earlier.csv", "--label", "y", "-o", "model")
    run_command("sofia-predict", "model", "earlier.csv", "--interval", 0.9)
    run_command("sofia-predict", "model", "later.csv")
    result = run_command("sofia-predict", "model", "later.csv", "--interval", 0.9, status=slope)
    assert ("fit the model with that column as --time" in result.err) == bool(slope)
