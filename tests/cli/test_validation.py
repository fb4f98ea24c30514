"""Validation scores that generalise to new rows, and warnings where they do not."""

import json

import numpy as np
import pandas as pd
import pytest

from sofia_py.evaluation import limits


@pytest.fixture
def fit_table(run_command, tmp_path):
    def fit_table(table, *flags):
        pd.DataFrame(table).to_csv(tmp_path / "rows.csv", index=False)
        return json.loads(run_command("sofia-fit", "rows.csv", "--label", "y", "-o", "model", "--json", *flags).out)

    return fit_table


def test_group_split_reveals_lack_of_generalisation(fit_table):
    rng = np.random.default_rng(0)
    patients = np.arange(600) % 60
    features = rng.normal(size=(60, 3))[patients] + 0.01 * rng.normal(size=(600, 3))
    table = dict(zip("abc", features.T)) | {"patient": patients, "y": rng.normal(size=60)[patients]}
    random_split, group_split = fit_table(table, "--drop", "patient"), fit_table(table, "--group", "patient")
    assert random_split["validation"]["r2"] > 0.9
    assert group_split["split"] == "group" and group_split["validation"]["r2"] < 0.3


def test_backtests_reveal_concept_drift_and_leaking_column_is_reported(fit_table):
    rng = np.random.default_rng(0)
    days, x = rng.permutation(700), rng.normal(size=700)
    table = {"day": np.datetime64("2020-01-01") + days, "x": x, "y": np.where(days < 600, x, -x)}
    summary = fit_table(table, "--time", "day", "--encoder", "none")
    assert (summary["split"], summary["validation"]["rows"], summary["warnings"]) == ("time", 300, [])
    first, _, last = summary["backtests"]
    assert (last["start"], last["end"]) == ("2021-08-23", "2021-11-30")
    assert last["r2"] < 0 < first["r2"]
    (warning,) = fit_table(table | {"invoice": 3 * table["y"]}, "--encoder", "none")["warnings"]
    assert warning.startswith("invoice almost determines the label")


def test_dominant_date_or_category_suggests_time_or_group_split(fit_table):
    rng = np.random.default_rng(0)
    days, shops, x = rng.permutation(300), rng.integers(30, size=300), rng.normal(size=300)
    table = {"day": np.datetime64("2020-01-01") + days, "shop": [f"s{shop}" for shop in shops], "x": x}

    def get_suggested_flags(labels, *flags):
        summary = fit_table(table | {"y": labels + rng.normal(0, 0.5, 300)}, "--encoder", "none", *flags)
        return [note.rpartition("fit with ")[2] for note in summary.get("notes", ())]

    assert get_suggested_flags(days / 100 + shops % 3) == ["--time day", "--group shop"]
    assert get_suggested_flags(days / 100 + shops % 3, "--time", "day") == get_suggested_flags(3 * x) == []


def draw_equal_rows(rng, row_count):
    cells = rng.integers([3, 2, 4], size=(row_count, 3))
    return pd.DataFrame(np.array(list("pqrs"))[cells], columns=list("abc")), 0.4 * (cells[:, 0] == 0) - 1, None


def draw_duplicated_rows(rng, row_count):
    features = rng.normal(size=(row_count // 8, 3))
    return pd.DataFrame(features, columns=list("abc")), features[:, 0] / 2, np.arange(row_count) // 8


def draw_repeated_ids(rng, row_count):
    table, signal, entities = draw_duplicated_rows(rng, row_count)
    table["id"] = [f"e{number}" for number in rng.permutation(10**6)[: len(table)]]
    return table, signal, entities


def draw_table(draw_rows, is_classification, seed, row_count):
    """Return a table whose rows of one entity share their label, noise included."""
    rng = np.random.default_rng(seed)
    table, signal, entities = draw_rows(rng, row_count)
    values = signal + rng.normal(size=len(signal))
    table["y"] = (values > 0).astype(int) if is_classification else values
    table = table if entities is None else table.iloc[entities].copy()
    if "id" in table:
        table[list("abc")] += rng.normal(0, 0.01, (row_count, 3))
    return table


@pytest.mark.usefixtures("low_effort_fit")
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("is_classification", [False, True])
@pytest.mark.parametrize(
    ("draw_rows", "row_count"), [(draw_equal_rows, 14_000), (draw_duplicated_rows, 1600), (draw_repeated_ids, 1600)]
)
def test_validation_scores_agree_with_new_rows(fit_table, tmp_path, draw_rows, row_count, is_classification, seed):
    table = draw_table(draw_rows, is_classification, seed, row_count)
    draw_table(draw_rows, is_classification, seed + 100, 16_000).to_csv(tmp_path / "new.csv", index=False)
    summary = fit_table(table, "--test", "new.csv", *(["--id", "id"] if "id" in table else []))
    validation, test = summary["validation"], summary["test"]
    for metric in ("auc", "average_precision", "log_loss") if is_classification else ("rmse", "mae"):
        error = np.hypot(validation[f"{metric}_se"], test[f"{metric}_se"])
        assert abs(validation[metric] - test[metric]) < 3.5 * error, metric


def test_missing_and_constant_ids_are_not_groups(fit_table):
    x = np.random.default_rng(0).normal(size=200)
    for ids in ["a"] * 200, [f"r{row}" if row % 2 else ("", "NA")[row % 4 // 2] for row in range(200)]:
        assert fit_table({"id": ids, "x": x, "y": x}, "--id", "id", "--encoder", "none")["split"] == "random"


@pytest.mark.usefixtures("low_effort_fit")
@pytest.mark.parametrize(
    "limit",
    [
        "memory",
        pytest.param("tuning", marks=pytest.mark.xfail(reason="one held-out row barely affects the stacking weights")),
    ],
)
def test_rare_class_is_learned_from_a_sample(run_command, tmp_path, monkeypatch, limit):
    features = np.random.default_rng(0).normal(size=(40_000, 2)).round(2)
    labels = (features[:, 0] > 0).astype(int)
    features[:6, 1], labels[:6] = features[:6, 1] + 25, 2
    lines = [f"{label} 1:{a} 2:{b}\n" for label, (a, b) in zip(labels, features)]
    (tmp_path / "rows").write_text("".join(lines))
    if limit == "tuning":
        monkeypatch.setattr(limits, "MAX_TUNING_ROWS", 2000)
        monkeypatch.setattr(limits, "MAX_STACK_ROWS", 2000)
    fit = run_command("sofia-fit", "rows", "-o", "model", "--memory", "1M" if limit == "memory" else "1G")
    assert "of the 40000 rows" in fit.err
    assert run_command("sofia-predict", "model", stdin="".join(lines[:6])).out.count("2") >= 5


@pytest.mark.parametrize("flags", [(), ("--class-weight", "balanced")])
def test_verdict_credits_ranking_of_a_class_that_is_never_the_likeliest(run_command, tmp_path, flags):
    rng = np.random.default_rng(0)
    x, draws = rng.random((2, 7000))
    table = {"x": x, "y": np.where(draws < 0.3 * x**4, "b", np.where(draws > 0.97, "c", "a"))}
    pd.DataFrame(table).to_csv(tmp_path / "rows.csv", index=False)
    summary = run_command("sofia-fit", "rows.csv", "--label", "y", "--encoder", "none", "-o", "model", *flags).err
    assert ("AUC" if flags else "log loss") in summary.partition("verdict")[2].splitlines()[0]
    assert ": better than a constant" in summary


def test_precision_that_only_a_few_rows_reach_is_rejected(run_failing_command, tmp_path):
    x = np.linspace(0, 1, 900)
    labels = (np.random.default_rng(0).random(900) < 0.3 * x) | (x > 0.997)
    pd.DataFrame({"x": x, "y": labels.astype(int)}).to_csv(tmp_path / "rows.csv", index=False)
    flags = "--label", "y", "--encoder", "none", "--threshold-for", "precision=0.9", "-o", "model"
    assert "--threshold-for precision=0.9 is unreachable" in run_failing_command("sofia-fit", "rows.csv", *flags)
