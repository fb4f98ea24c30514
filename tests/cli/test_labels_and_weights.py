"""Zero-weight rows, labels outside the representable range, and the summary's verdict line."""

import json

import numpy as np
import pandas as pd
import pytest

from sofia_py import load_model
from sofia_py.sklearn import SofiaClassifier, SofiaKMeans, SofiaRegressor

X = np.random.default_rng(0).normal(size=(200, 2)).round(3)
TABLE = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "w": 1, "y": np.exp(2 * X[:, 0] + X[:, 1] / 4)})
LINEAR_FLAGS = "--label", "y", "--encoder", "none", "-o", "model"


@pytest.fixture
def write_csv(tmp_path):
    def write_tables(*tables, name="table.csv"):
        pd.concat(tables).to_csv(tmp_path / name, index=False)
        return name

    return write_tables


@pytest.mark.parametrize(
    ("labels", "ignored", "flags"),
    [
        (TABLE.y, -1e6, ["--cv", 2]),  # It would rule out the logarithm.
        (np.sign(TABLE.a), 7.5, ["--encoder", "none"]),
        (np.where(TABLE.a > 0, "yes", "no"), "maybe", ["--encoder", "none"]),
    ],
    ids=["transform", "task", "class"],
)
def test_zero_weight_rows_do_not_affect_fit(run_command, write_csv, tmp_path, labels, ignored, flags):
    table, results = TABLE.assign(y=labels), []
    for tables in [table], [table, table[:50].assign(w=0, y=ignored, a=50)]:
        result = run_command(
            "sofia-fit", write_csv(*tables), "--label", "y", "--weight", "w", "-o", "m", "--json", *flags
        )
        results.append((json.loads(result.out), load_model(tmp_path / "m").predict(table).tolist()))
    assert results[0] == results[1]


MIXED_TABLE = TABLE.assign(
    town=np.where(X[:, 0] > 0.3, "Ely", "Bath"),
    day=pd.date_range("2024-01-01", periods=200).strftime("%Y-%m-%d"),
    note=[f"the flat at number {n} has a {['garden', 'view', 'lift'][n % 3]} and more" for n in range(200)],
    serial=[f"S{n}" for n in range(200)],
)
# Each value would change its column's schema: categories, mean, missing values, cycles, words or ID detection.
ZERO_WEIGHT_ROWS = MIXED_TABLE[:60].assign(
    w=0, town="Hull", a=1e6, b=None, day="1990-01-01 12:30", note="secret words", serial="S"
)


def interleave_tables(*tables):
    return pd.concat(tables).sort_index(kind="stable")


@pytest.mark.parametrize(
    ("command", "zero_weight_rows"),
    [
        ("sofia-fit --label y --encoder none -o m", ZERO_WEIGHT_ROWS),
        (
            "sofia-fit --label y --encoder none --time day -o m",
            ZERO_WEIGHT_ROWS.assign(a="broken", day="never", y="?!"),
        ),
        ("sofia-dict --drop y --k 3 -o m", ZERO_WEIGHT_ROWS),
        ("sofia-kmeans --drop y --k 3 --random_seed 1 --model_out m --training_file", ZERO_WEIGHT_ROWS),
    ],
    ids=["fit", "unreadable", "dict", "kmeans"],
)
def test_zero_weight_rows_do_not_affect_schema(run_command, write_csv, tmp_path, command, zero_weight_rows):
    results = []
    for table in MIXED_TABLE, interleave_tables(MIXED_TABLE, zero_weight_rows):
        run_command(*command.split(), write_csv(table), "--weight", "w")
        model = load_model(tmp_path / "m")
        results.append((model._stored_model.columns.schema, model.transform(MIXED_TABLE).tolist()))
    assert results[0] == results[1]


def test_invalid_weight_or_cell_in_clustered_row_is_rejected(run_failing_command, write_csv):
    name = write_csv(TABLE, TABLE[:1].assign(w=0, a="broken"))
    assert "broken" in run_failing_command(
        "sofia-kmeans", "--k", 2, "--weight", "w", "--training_file", name, "--model_out", "m"
    )
    name = write_csv(TABLE, TABLE[:1].assign(w=-1))
    assert "is not a weight" in run_failing_command("sofia-fit", name, *LINEAR_FLAGS, "--weight", "w")


def test_zero_total_training_weight_is_rejected(run_failing_command, write_csv):
    assert "weight of zero" in run_failing_command(
        "sofia-fit", write_csv(TABLE.assign(w=0)), *LINEAR_FLAGS, "--weight", "w"
    )


def test_single_class_error_omits_class_code(run_failing_command, write_csv):
    assert "every row has the same label;" in run_failing_command(
        "sofia-fit", write_csv(TABLE.assign(y="cat")), *LINEAR_FLAGS
    )


def test_zero_weight_rows_do_not_count_towards_category_frequency(run_command, write_csv, tmp_path):
    name = write_csv(MIXED_TABLE, ZERO_WEIGHT_ROWS, ZERO_WEIGHT_ROWS[:1].assign(w=1))
    run_command("sofia-fit", name, *LINEAR_FLAGS, "--weight", "w", "--no-stored-rows")
    assert all(b"Hull" not in array.tobytes() for array in np.load(tmp_path / "model").values())


def test_zero_weight_row_is_not_cluster_example(run_command, write_csv):
    table = pd.DataFrame({"name": ["low", "ghost", "high"], "a": [0.5, 1.5, 2.5], "w": [1, 0, 1]})
    flags = "--k", 1, "--id", "name", "--weight", "w", "--describe"
    description = run_command("sofia-kmeans", "--training_file", write_csv(table), *flags).out
    assert "low" in description and "ghost" not in description


@pytest.mark.parametrize("command", ["sofia-fit --encoder none", "sofia-dict --k 2"])
def test_feature_names_of_zero_weight_rows_are_not_stored(run_command, tmp_path, command):
    rows = "".join(f"{b} | apple:{a}\n" for a, b in X) + "5 0 | ghost\n"
    run_command(*command.split(), "-o", "model", stdin=rows)
    stored = b"".join(array.tobytes() for array in np.load(tmp_path / "model").values())
    assert b"apple" in stored and b"ghost" not in stored


def test_zero_weight_row_does_not_affect_sgd_objective(run_command):
    rows = "".join(f"{np.sign(a):g} | apple:{a}\n" for a, _ in X)
    command = "sofia-ml", "--iterations", 100, "--random_seed", 1, "--training_objective"
    assert run_command(*command, stdin=rows + "-1 0 | apple:50\n").out == run_command(*command, stdin=rows).out


def test_least_squares_rejects_labels_that_underflow_weights(run_failing_command):
    rows = "1e-50 1:1\n2e-50 1:2\n"
    assert "too small" in run_failing_command("sofia-ml", "--learner_type", "least-mean-squares", stdin=rows)


def test_zero_weight_class_is_not_scored(run_command, write_csv):
    truth = pd.DataFrame({"y": ["no", "yes", "maybe", "yes"], "w": [1, 1, 0, 1]})
    probabilities_path = write_csv(
        pd.DataFrame({"p_no": [0.8, 0.3, 0.5, 0.6], "p_yes": [0.2, 0.7, 0.5, 0.4]}), name="p.csv"
    )
    scores = json.loads(
        run_command("sofia-score", write_csv(truth), probabilities_path, "--label", "y", "--weight", "w", "--json").out
    )
    assert scores["accuracy"] == pytest.approx(2 / 3) and scores["auc"] == 1


@pytest.mark.filterwarnings("error", "ignore:dropped as ID.*serial.;")
@pytest.mark.parametrize(
    ("estimator", "columns", "zero_weight_rows"),
    [
        (SofiaRegressor(encoder="none"), ["a", "b", "town", "day", "note", "serial"], ZERO_WEIGHT_ROWS),
        (SofiaRegressor(encoder="none"), ["a", "b"], ZERO_WEIGHT_ROWS.assign(a="broken")),
        (SofiaKMeans(3), ["a", "town"], ZERO_WEIGHT_ROWS),
        (SofiaKMeans(3), ["a", "b"], ZERO_WEIGHT_ROWS.assign(b=np.nan)),
    ],
    ids=["regressor", "unreadable", "k-means", "numbers"],
)
def test_zero_weight_rows_do_not_affect_estimator_schema(estimator, columns, zero_weight_rows):
    clean = estimator.fit(MIXED_TABLE[columns], MIXED_TABLE.y).model_
    table = interleave_tables(MIXED_TABLE, zero_weight_rows)
    model = estimator.fit(table[columns], table.y, sample_weight=table.w).model_
    assert model._stored_model.columns.schema.columns == clean._stored_model.columns.schema.columns
    np.testing.assert_allclose(
        estimator.predict(MIXED_TABLE[columns]), type(estimator).from_model(clean).predict(MIXED_TABLE), 1e-4
    )


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_zero_weight_rows_are_excluded_from_sample(run_command, write_csv, loss):
    table = pd.concat([TABLE.assign(y=np.sign(TABLE.a))] * 10)
    name = write_csv(table.assign(w=0, y=9).sample(40_000, replace=True, random_state=0), table)
    result = run_command(
        "sofia-fit", name, *LINEAR_FLAGS, "--weight", "w", "--memory", "100K", "--loss", loss, "--json"
    )
    assert "of the 2000 rows" in result.err and json.loads(result.out)["validation"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("flag", "message"), [("--test", "non-zero weight, got 0"), ("--validation", "weight of zero")]
)
def test_zero_total_evaluation_weight_is_rejected(run_failing_command, write_csv, flag, message):
    other = write_csv(TABLE.assign(w=0), name="other.csv")
    assert message in run_failing_command("sofia-fit", write_csv(TABLE), *LINEAR_FLAGS, "--weight", "w", flag, other)


def test_zero_weight_label_is_excluded_from_classes():
    labels = np.where(np.arange(200) < 20, "gone", np.where(X[:, 0] > 0, "yes", "no"))
    fitted = SofiaClassifier(encoder="none").fit(X, labels, sample_weight=labels != "gone")
    assert fitted.classes_.tolist() == ["no", "yes"] and fitted.predict_proba(X).shape == (200, 2)
    assert fitted.score(X[20:], labels[20:]) > 0.95


@pytest.mark.parametrize(("scale", "adjective"), [(1e-300, "small"), (1e-50, "small"), (1e50, "large")])
def test_out_of_range_labels_are_rejected(run_failing_command, write_csv, scale, adjective):
    assert f"too {adjective}" in run_failing_command(
        "sofia-fit", write_csv(TABLE.assign(y=TABLE.a * scale)), *LINEAR_FLAGS
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1e-33, 1e33])
def test_labels_near_float32_limits_are_predicted(scale):
    labels = np.abs(X[:, 0]) ** (2 / 3)  # The best-fitting power, 1.5, would take them out of range.
    predicted = SofiaRegressor(cv=2).fit(X, labels * scale).predict(X) / scale
    assert np.abs(predicted - labels).mean() < 0.05


def test_summary_starts_with_baseline_comparison(run_command, write_csv):
    name = write_csv(TABLE.assign(y=np.sin(3 * TABLE.a)))
    lines = run_command("sofia-fit", name, "--label", "y", "--task", "regress", "--k", 30, "-o", "m").err.splitlines()
    summary = [line for line in lines if not line.startswith("sofia-fit:")]
    assert summary[0].split()[:2] == ["verdict", "RMSE"]
    assert ": better than a linear model (" in summary[0] and ", better than a constant (" in summary[0]
    assert "gamma" not in "".join(summary[:-3])
    noise = run_command("sofia-fit", write_csv(TABLE.assign(y=np.arange(200) % 2)), *LINEAR_FLAGS).err
    assert ": no better than a constant" in noise or ": worse than a constant" in noise
