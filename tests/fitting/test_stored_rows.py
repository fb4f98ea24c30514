"""Which training data a model file contains, checked by searching the file for the known rows."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

from sofia_py import load_model
from sofia_py.features.steps.kriging import Kriging
from sofia_py.features.steps.trend import Trend
from sofia_py.fitting.additive.component import fit_additive
from sofia_py.fitting.anonymity import blend_rows, smooth_order_statistics
from sofia_py.fitting.budgets import TimeBudget
from sofia_py.fitting.kernel.component import learn_encoding
from sofia_py.rows.columns import Tile
from sofia_py.rows.distinct import anonymise_rare_values, compute_group_means, compute_run_means
from sofia_py.rows.strings import TextArray
from sofia_py.rows.tf_idf import TfIdf
from tests.fitting.fits import make_data, make_default_plan, make_fold

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.normal(size=(300, 3)).round(4), columns=["a", "b", "c"])
TABLE.iloc[0] = 9.0  # One row is the largest in every column.
TABLE["town"] = ["Rarity"] * 4 + ["Fiveways"] * 5 + list(RNG.choice(["Ely", "Bath"], 291))
TABLE["y"] = np.sin(2 * TABLE.a) + 2 * (TABLE.b > 0.3) * (TABLE.town == "Ely") + RNG.normal(0, 0.1, 300)


def fit_table(run_command, tmp_path, *flags):
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    summary = run_command("sofia-fit", "table.csv", "--label", "y", "--cv", 2, "-o", "model", "--json", *flags).out
    return json.loads(summary), load_model(tmp_path / "model")


def count_stored_rows(model, path):
    """Return how many training rows occur as a row or column of a stored array, before or after any step."""
    stored, numbers = model._stored_model, TABLE[["a", "b", "c"]].to_numpy()
    rows = stored.columns.build_tile(model._to_rows(TABLE)).matrix
    representations = [numbers, rows]
    for feature_map in stored.maps:
        tile = Tile(rows)
        for step in feature_map.steps:
            representations.append((tile := step.transform(tile)).matrix)
    representations.append(
        stored.intervals.novelty.compute_coordinates(rows[:, stored.intervals.columns].astype(float))
    )
    is_stored = np.zeros(len(TABLE), bool)
    # A warp's values are shared by all rows beyond its knots, so they identify no row. Its knots might.
    arrays = [candidate for name, candidate in np.load(path).items() if not name.endswith(".values")]
    for array in (np.atleast_2d(candidate) for candidate in arrays if candidate.dtype.kind == "f"):
        for vectors in array, array.T:
            for representation in (
                candidate for candidate in representations if isinstance(candidate, np.ndarray) and vectors.size
            ):
                count = min(representation.shape[1], 3)  # The numbers come first.
                if vectors.shape[1] == representation.shape[1]:
                    is_stored |= cdist(representation[:, :count], vectors[:, :count]).min(axis=1) < 1e-5
    return is_stored.sum()


def test_stored_rows_flag_stores_rows_and_reports_it(run_command, tmp_path):
    summary, model = fit_table(run_command, tmp_path, "--stored-rows")
    assert count_stored_rows(model, tmp_path / "model") > 50
    assert "may be single training rows" in summary["holds"]
    assert summary["holds"] in run_command("sofia-dict", "--describe", "model").out


def test_linear_model_stores_no_rows_for_intervals(run_command, tmp_path):
    summary, model = fit_table(run_command, tmp_path, "--stored-rows", "--encoder", "none")
    assert summary["holds"].startswith("no training row")
    assert count_stored_rows(model, tmp_path / "model") <= 1  # The extreme row is the top of every column's range.


@pytest.mark.parametrize("flags", [[], ["--k", 200], ["--for-vw"]], ids=str)
def test_default_model_stores_no_row_and_hashes_rare_categories(run_command, tmp_path, flags):
    summary, model = fit_table(run_command, tmp_path, *flags)
    assert count_stored_rows(model, tmp_path / "model") == 0
    assert summary["holds"].startswith("no training row")
    column = model._stored_model.columns.features[3].column
    assert column.categories[:3] == ["Bath", "Ely", "Fiveways"] and column.hashed_count == 1
    assert all(b"Rarity" not in array.tobytes() for array in np.load(tmp_path / "model").values())
    TABLE.assign(a=TABLE.a.where(TABLE.index != 1, 30)).to_csv(tmp_path / "new.csv", index=False)
    notes = run_command("sofia-predict", "model", "new.csv").err
    assert "1 of 300 rows are far outside" in notes and "unseen" not in notes


@pytest.mark.parametrize(
    "trained, variants",
    [("St Ives", ["St Ives", "st_ives"]), ("007", ["007", 7, 7.0]), ("12345678901", ["12345678901", 12345678901.0])],
)
def test_hashed_category_matches_its_spelling_variants(run_command, tmp_path, trained, variants):
    table = pd.DataFrame({"code": [trained] * 4 + ["a1", "b2"] * 20, "y": [9.0] * 4 + [0, 1] * 20})
    table.to_csv(tmp_path / "table.csv", index=False)
    flags = "--label", "y", "--categorical", "code", "--task", "regress", "--encoder", "none"
    run_command("sofia-fit", "table.csv", *flags, "-o", "model")
    model = load_model(tmp_path / "model")
    assert trained not in model._stored_model.columns.features[0].column.categories
    for variant in variants:
        assert model.predict({"code": variant})[0] > 8
        assert np.min(model.predict(pd.DataFrame({"code": [variant] * 40}))) > 8
    assert model.predict({"code": "c3"})[0] < 6


def test_target_encoding_of_rare_level_does_not_depend_on_its_label():
    levels, labels = np.append(np.arange(299) % 10, 10), np.append(TABLE.y[:299], 100.0)
    for may_store_rows in False, True:
        embedding = learn_encoding(make_data(levels[:, None], labels, [11], may_store_rows=may_store_rows))
        encoding = embedding.to_inference_step().transform(Tile(np.float32([[10]]))).matrix[0, 0]
        assert (encoding != 0) == may_store_rows


def test_blend_weights_are_within_a_factor_of_two_and_differ_by_column():
    rows = np.repeat(np.eye(5, dtype=np.float32), 40, axis=1)
    [weights] = blend_rows(rows, np.arange(5)[None])
    assert weights.min() >= 1 / 9 and weights.max() <= 1 / 3 and len(np.unique(weights)) > 190


def test_smoothed_order_statistics_depend_only_on_run_means():
    values = np.sort(np.random.default_rng(0).normal(size=200))
    smoothed = smooth_order_statistics(values)
    assert np.allclose(smoothed, smooth_order_statistics(values.reshape(-1, 5).mean(axis=1).repeat(5)))
    assert (np.diff(smoothed) >= 0).all() and np.abs(smoothed - values).mean() < 0.05


@pytest.mark.parametrize(("error_count", "level"), [(19, 0.9), (39, 0.9), (199, 0.99)])
@pytest.mark.parametrize("distribution", [stats.norm(), stats.t(3)], ids=["normal", "student"])
def test_smoothed_errors_keep_their_coverage(distribution, error_count, level):
    errors = np.sort(distribution.rvs((300, error_count), random_state=0))
    smoothed = np.array([smooth_order_statistics(row, has_tails=True) for row in errors])
    rank = round((error_count + 1) * (1 - level) / 2)
    miss_rate = np.mean(distribution.cdf(smoothed[:, rank - 1]) + distribution.sf(smoothed[:, -rank]))
    assert 0.6 * (1 - level) < miss_rate < 1.15 * (1 - level)


@pytest.mark.parametrize("flags", [[], ["--k", 200], ["--encoder", "none", "--scale", "rank"]], ids=str)
def test_no_stored_rows_flag_removes_rows_and_rare_categories(run_command, tmp_path, flags):
    summary, model = fit_table(run_command, tmp_path, "--no-stored-rows", *flags)
    assert count_stored_rows(model, tmp_path / "model") == 0
    assert summary["holds"].startswith("no training row")
    assert model._stored_model.columns.features[3].column.categories == ["Bath", "Ely", "Fiveways"]
    assert all(b"Rarity" not in array.tobytes() for array in np.load(tmp_path / "model").values())
    steps = [step for feature_map in model._stored_model.maps for step in feature_map.steps]
    assert not any(isinstance(step, Kriging) for step in steps)
    if not flags:
        assert summary["validation"]["r2"] > 0.7


def test_stored_bins_have_at_least_five_rows():
    rows, labels = TABLE[["a", "b"]].to_numpy(np.float32).copy(order="C"), TABLE.y.to_numpy()
    data = make_data(rows, labels, may_store_rows=False)
    folds = [make_fold(labels, np.arange(0, 300, 4))]
    predictor = fit_additive(data, make_default_plan(data).additive, folds, TimeBudget(0, None)).refit()
    crosses, bins = predictor.features.maps[0].steps[-1], predictor.features(rows)
    is_other = np.isin(np.arange(bins.width), crosses.key_offsets[1:] + np.arange(crosses.get_nonzeros_per_row()))
    assert np.bincount(bins.indices, minlength=bins.width)[~is_other].min() == 5
    assert np.corrcoef(predictor.compute_scores(rows)[:, 0], labels)[0, 1] > 0.7


def test_bags_with_different_rare_bins_are_averaged():
    levels = np.arange(300) % 50  # Each has six rows, so it is rare in some folds only.
    rows, labels = levels[:, None].astype(np.float32), np.sin(levels)
    data = make_data(rows, labels, [50], may_store_rows=False, may_store_rare_categories=False)
    plan = make_default_plan(data).additive
    folds = [make_fold(labels, indices) for indices in np.split(np.random.default_rng(0).permutation(300), 5)]
    predictor = fit_additive(data, plan, folds, TimeBudget(0, None)).refit()
    assert np.corrcoef(predictor.compute_scores(rows)[:, 0], labels)[0, 1] > 0.8


def test_rare_vw_features_are_not_stored(run_command, tmp_path):
    lines = [f"{n % 2 * 2 - 1} | w{n % 2} secret{n // 4}" for n in range(80)]
    (tmp_path / "rows.vw").write_text("\n".join(lines) + "\n")
    run_command("sofia-fit", "rows.vw", "--encoder", "none", "--no-stored-rows", "-o", "model")
    columns = load_model(tmp_path / "model", zero_based=True)._stored_model.columns
    assert len(columns) == 2 and b"secret" not in columns.vocabulary.names.data.tobytes()
    run_command("sofia-fit", "rows.vw", "--encoder", "none", "-o", "model")
    columns = load_model(tmp_path / "model", zero_based=True)._stored_model.columns
    assert len(columns) == 22 and b"secret" not in columns.vocabulary.names.data.tobytes()


def test_rare_words_are_not_stored(run_command, tmp_path):
    notes = [
        f"the patient was seen for {['a cough', 'a rash'][n % 2]} by Dr {'zqxj' * (n < 4)} on ward {n}"
        for n in range(80)
    ]
    pd.DataFrame({"note": notes, "y": np.arange(80) % 2}).to_csv(tmp_path / "table.csv", index=False)
    for flags, is_stored in ([], True), (["--no-stored-rows"], False):
        run_command(
            "sofia-fit", "table.csv", "--label", "y", "--text", "note", "--encoder", "none", "-o", "model", *flags
        )
        [column] = load_model(tmp_path / "model")._stored_model.columns.schema.text_columns
        features = TfIdf.from_column(column)(TextArray.from_list([b"zqxj"]))
        assert bool(len(features.values)) == is_stored


def test_time_text_and_vector_columns_leak_no_rows(run_command, tmp_path, low_effort_fit):
    rng, numbers = np.random.default_rng(0), np.arange(300)
    table = TABLE.assign(
        at=1_700_000_000 + np.sort(rng.choice(10**7, 300, replace=False)),
        meter=5e9 + rng.choice(10**5, 300, replace=False),
        vector=list(rng.normal(size=(300, 10))),
        note=[f"the customer {'Rarity' * (n < 4)} came back on visit {n}" for n in range(300)],
        y=TABLE.y + numbers / 20 * (1 + (TABLE.town == "Ely")),
    )
    table.to_parquet(tmp_path / "table.parquet")
    run_command("sofia-fit", "table.parquet", "--label", "y", "--time", "at", "--no-stored-rows", "-o", "model")
    model = load_model(tmp_path / "model")
    columns, steps = (
        model._stored_model.columns,
        [step for feature_map in model._stored_model.maps for step in feature_map.steps],
    )
    rows = columns.build_tile(model._to_rows(table)).matrix
    [trend] = [step for step in steps if isinstance(step, Trend)]
    assert len(trend.keys) and not np.isin(trend.knots, rows[:, trend.time_column]).any()
    for column in (column for column in columns.schema.columns if column.name in ("at", "meter")):
        assert 1 < table[column.name].min() - column.offset < np.ptp(table[column.name])
    for array in np.load(tmp_path / "model").values():
        assert b"Rarity" not in array.tobytes()
        if array.dtype.kind == "f":  # A median or a chance match may give one entry of a row's vector.
            assert np.isin(np.stack(table.vector).astype(np.float32), array).sum(axis=1).max() <= 2
    assert np.corrcoef(model.predict(table), table.y)[0, 1] > 0.95


def test_only_rare_values_are_averaged():
    assert (
        anonymise_rare_values(np.array([9.0] * 5 + [1, 2, 3, 4, 5] + [7] * 5)).tolist() == [3] * 5 + [7] * 5 + [9] * 5
    )


def test_no_stored_rows_rejects_rare_class(run_failing_command, tmp_path):
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    line = run_failing_command("sofia-fit", "table.csv", "--label", "town", "--no-stored-rows", "-o", "model")
    assert '--no-stored-rows requires at least 5 rows per class, but "Rarity" has 4' in line


@pytest.mark.parametrize("count", [3, 9, 10, 54, 203])
def test_group_means_cover_at_least_five_rows(count):
    members = compute_group_means(np.eye(count), 30) > 0
    assert len(members) == min(max(count // 5, 1), 30) and (members.sum(axis=0) == 1).all()
    assert members.sum(axis=1).min() >= min(count, 5)
    assert np.unique(compute_run_means(np.arange(count) ** 2.0), return_counts=True)[1].min() >= min(count, 5)


def test_group_means_recover_tight_clusters():
    centres = 10 * np.random.default_rng(1).normal(size=(4, 4))
    clusters = np.repeat(centres, 5, axis=0) + RNG.normal(0, 0.01, (20, 4))
    assert cdist(centres, compute_group_means(RNG.permutation(clusters), 4)).min(axis=1).max() < 0.1
