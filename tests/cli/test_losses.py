"""Log-link and quantile losses, exposures and monotonic columns, through the tools and the regressor."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_pinball_loss, mean_poisson_deviance
from sklearn.model_selection import GroupKFold

from sofia_py import SofiaError
from sofia_py.sklearn import SofiaClassifier, SofiaRegressor

pytestmark = pytest.mark.usefixtures("low_effort_fit")
FIT_CLAIMS = "sofia-fit", "train.csv", "--label", "claims", "-o", "model"
POISSON = "--loss", "poisson", "--exposure", "years"


def make_policies(row_count, seed):
    """Return a table and the true mean of its claims. The rate rises with `bonus`, apart from a dip."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.uniform(-2, 2, row_count), "bonus": rng.uniform(0, 3, row_count)}).round(3)
    table["region"], table["years"] = rng.choice(list("abc"), row_count), rng.uniform(0.1, 3, row_count).round(2)
    scores = 0.4 * table.age**2 + 0.6 * table.bonus + 0.2 * np.sin(6 * table.bonus) + 0.5 * (table.region == "a")
    means = table.years * np.exp(scores - 2.5)
    return table.assign(claims=rng.poisson(means)), means


@pytest.fixture
def policies(tmp_path):
    make_policies(2000, 0)[0].to_csv(tmp_path / "train.csv", index=False)
    table, means = make_policies(2000, 1)
    table.to_csv(tmp_path / "test.csv", index=False)
    return table, means


@pytest.fixture
def predict_table(run_command):
    def run_predict(table, *flags):
        return pd.read_csv(
            io.StringIO(run_command("sofia-predict", "model", *flags, stdin=table.to_csv(index=False)).out)
        )

    return run_predict


def test_poisson_stack_predicts_rate_times_exposure(run_command, predict_table, policies):
    table, means = policies
    summary = json.loads(run_command(*FIT_CLAIMS, *POISSON, "--test", "test.csv", "--json", "--report", "r.html").out)
    output = predict_table(table, "--interval", 0.9)
    deviance = mean_poisson_deviance(table.claims, output.prediction)
    assert deviance < 1.04 * mean_poisson_deviance(table.claims, means)
    assert (summary["loss"], summary["exposure"]) == ("poisson", "years")
    assert summary["test"]["deviance"] == pytest.approx(deviance)
    constant = table.years * (training := make_policies(2000, 0)[0]).claims.sum() / training.years.sum()
    assert summary["baselines"]["test"]["constant"]["deviance"] == pytest.approx(
        mean_poisson_deviance(table.claims, constant)
    )
    assert table.claims.between(output.lower, output.upper).mean() > 0.85
    scaled = predict_table(table.assign(years=table.years * 1024)).prediction
    assert scaled.to_numpy() == pytest.approx(1024 * output.prediction.to_numpy(), rel=1e-5)
    flags = "--label", "claims", "--loss", "poisson", "--json"
    scores = json.loads(run_command("sofia-score", "test.csv", *flags, stdin=output.to_csv(index=False)).out)
    assert scores["deviance"] == pytest.approx(deviance)


@pytest.mark.parametrize("shift", [0, -50], ids=["positive", "signed"])
def test_quantile_stack_follows_the_noise(shift):
    rng = np.random.default_rng(0)
    rows = rng.uniform(size=(8000, 2))
    centres, scales = 20 + shift + 5 * np.sin(6 * rows[:, 0]), 0.5 + 5 * rows[:, 1]
    labels = centres + scales * rng.exponential(size=8000)
    predicted = SofiaRegressor(loss="quantile", quantile=0.9).fit(rows[:4000], labels[:4000]).predict(rows)
    actual, optimum = (
        mean_pinball_loss(labels[4000:], values[4000:], alpha=0.9)
        for values in (predicted, centres + scales * np.log(10))
    )
    assert actual < 1.05 * optimum
    for is_selected in rows[4000:, 1] < 0.3, rows[4000:, 1] > 0.7:
        assert (labels < predicted)[4000:][is_selected].mean() == pytest.approx(0.9, abs=0.05)


def test_default_mean_of_counts_is_never_zero():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, 3))
    model = SofiaRegressor().fit(rows, rng.poisson(np.exp(rows.sum(axis=1) - 3)))
    assert 0 < model.predict(rows).min() < 0.01


@pytest.mark.parametrize(
    "flags",
    [POISSON, ("--loss", "tweedie", "--time", "age"), ("--loss", "quantile", "--quantile", 0.8), ("--task", "regress")],
    ids=["poisson", "backtests", "quantile", "squared"],
)
def test_prediction_is_monotonic_for_every_row(run_command, predict_table, policies, tmp_path, flags):
    training = make_policies(2000, 0)[0]
    training.assign(bonus=training.bonus.mask(training.index % 20 == 0)).to_csv(tmp_path / "train.csv", index=False)
    run_command(*FIT_CLAIMS, *flags, "--increasing", "bonus")
    grid = policies[0][:30].drop(columns="bonus").merge(pd.DataFrame({"bonus": np.linspace(-1, 4, 200)}), how="cross")
    curves = predict_table(grid).prediction.to_numpy().reshape(30, 200)
    assert np.diff(curves).min() >= 0
    assert curves[:, -1].mean() > 2 * curves[:, 0].mean()


@pytest.mark.parametrize("positive", ["yes", "no"])
def test_constraint_applies_to_the_positive_class(run_command, predict_table, tmp_path, positive):
    table = make_policies(1500, 0)[0]
    table.assign(claims=np.where(table.claims, "yes", "no")).to_csv(tmp_path / "train.csv", index=False)
    run_command(
        *FIT_CLAIMS, "--positive", positive, "--increasing" if positive == "yes" else "--decreasing", "bonus,years"
    )
    grid = table.iloc[[0] * 50].assign(bonus=np.linspace(0, 3, 50)).drop(columns="claims")
    probabilities = predict_table(grid, "--scores").p_yes.to_numpy()
    assert np.diff(probabilities).min() >= 0
    assert probabilities[-1] > probabilities[0] + 0.1


@pytest.mark.parametrize("loss", [None, "poisson"])
@pytest.mark.parametrize("has_other_effect", [False, True])
def test_constrained_fit_retains_the_mean(loss, has_other_effect):
    """The constrained column has most of the signal, so the stack may drop the components that have an intercept."""
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.uniform(0, 4, 3000), rng.integers(60, size=3000)])
    labels = rng.poisson(5 * np.exp(rows[:, 0] + has_other_effect * (rows[:, 1] % 2)))
    model = SofiaRegressor(loss=loss, monotonic_cst=[1, 0]).fit(rows, labels)
    assert model.predict(rows).mean() == pytest.approx(labels.mean(), rel=0.1)


def test_regressor_takes_constraints_by_name_or_index():
    table = make_policies(1500, 0)[0].drop(columns="region")
    labels, grid = table.pop("claims"), table.iloc[[0] * 50].assign(bonus=np.linspace(0, 3, 50))
    by_name = SofiaRegressor(loss="poisson", exposure="years", monotonic_cst={"bonus": 1}).fit(table, labels)
    by_index = SofiaRegressor(loss="poisson", exposure=2, monotonic_cst=[0, 1, 0]).fit(table.to_numpy(), labels)
    for curve in by_name.predict(grid), by_index.predict(grid.to_numpy()):
        assert np.diff(curve).min() >= 0
        assert curve[-1] > 2 * curve[0]
    assert by_name.predict_interval(grid, 0.8).shape == (50, 2)
    for constraints in [0, 1], {"bonus": 2}, {"other": 1}:
        with pytest.raises(SofiaError, match="monotonic_cst must"):
            SofiaRegressor(monotonic_cst=constraints).fit(table, labels)


@pytest.mark.parametrize("estimator", [SofiaRegressor, SofiaClassifier])
@pytest.mark.parametrize("cv", [None, GroupKFold(3)], ids=["default", "splitter"])
def test_groups_are_held_out_together(estimator, cv):
    """Labels are random per group, so only a split within groups could predict them."""
    rng, groups = np.random.default_rng(0), np.arange(600) // 10
    rows, labels = rng.normal(size=(60, 4))[groups] + rng.normal(0, 0.01, (600, 4)), rng.integers(2, size=60)[groups]
    summary = estimator(cv=cv, k=60).fit(rows, labels, groups=groups).model_._stored_model.info
    assert summary["split"] == "group"
    assert summary["validation"].get("r2", 0) < 0.3
    assert summary["validation"].get("accuracy", 0) < 0.8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loss gamma", "--loss gamma requires labels > 0, got 0"),
        ("--loss poisson --exposure age", "exposure 'age' must be > 0, got -"),
        ("--loss poisson --exposure claims", "must be a feature"),
        ("--exposure years", "--exposure requires --loss poisson"),
        ("--increasing region", "must be a numeric column, got a category"),
        ("--task regress --increasing age --decreasing age", "both increasing and decreasing"),
        ("--task classify --increasing age", "requires a regression or 2 classes"),
        ("--increasing age --encoder none", "cannot be combined with --encoder"),
        ("--quantile 0.9", "requires --loss quantile"),
        ("--loss quantile --quantile 1", "between 0 and 1"),
        ("--loss tweedie --tweedie-power 3", "from 1 to 2"),
        ("--loss poisson --task classify", "requires regression"),
    ],
)
def test_invalid_setting_is_one_error(run_command, policies, flags, message):
    status = 1 if "got 0" in message or "got -" in message else 2
    assert message in run_command(*FIT_CLAIMS, *flags.split(), "--quiet", status=status).err.replace('"', "'")


def test_invalid_rows_are_errors(run_command, run_failing_command, policies, tmp_path):
    run_command(*FIT_CLAIMS, *POISSON, "--encoder", "none")
    error = run_failing_command("sofia-predict", "model", stdin="age,bonus,region,years\n1,1,a,1\n1,1,a,\n")
    assert ":3: exposure" in error
    policies[0].assign(claims=-1).to_csv(tmp_path / "negative.csv", index=False)
    for role in "--test", "--validation":
        error = run_failing_command(*FIT_CLAIMS, *POISSON, "--encoder", "none", role, "negative.csv")
        assert "requires labels >= 0, got -1" in error
    error = run_failing_command("sofia-score", "test.csv", "--label", "claims", "--loss", "poisson", stdin="0\n" * 2000)
    assert "requires predictions > 0, got 0" in error
