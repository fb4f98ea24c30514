"""Tables as input to sofia-fit and sofia-predict."""

import io
import json
import lzma

import numpy as np
import pandas as pd
import pytest

from sofia_py import load_model
from sofia_py.sklearn import SofiaClassifier

CLASSES = ["Medium", 'large, "XL"', "small"]


@pytest.fixture
def frame(tmp_path):
    rng, count = np.random.default_rng(0), 240
    size = rng.integers(0, 3, count)
    frame = pd.DataFrame(
        {
            "sku": rng.permutation(count) + 1000,
            "x": np.where(rng.random(count) < 0.05, np.nan, (4 * size + rng.normal(0, 0.5, count)).round(3)),
            "band": np.array(["20", "30", "50plus"])[size],
            "at": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**7, count), "s"),
            "size": np.array(CLASSES)[size],
        }
    )
    frame.to_csv(tmp_path / "table.csv", index=False)
    frame.to_parquet(tmp_path / "table.parquet")
    return frame


def parse_csv(text):
    return pd.read_csv(io.StringIO(text))


def test_csv_parquet_pipe_and_frame_give_same_predictions(run_command, tmp_path, frame):
    flags = "--label", "size", "--id", "sku", "--k", 20
    fitted = run_command("sofia-fit", *flags, "-o", "csv", stdin=lzma.compress((tmp_path / "table.csv").read_bytes()))
    assert len([line for line in fitted.err.splitlines() if line.startswith("sofia-fit:")]) <= 7
    summary = run_command("sofia-fit", "table.parquet", *flags, "-o", "parquet", "--test", "table.csv", "--json").out
    assert json.loads(summary)["classes"] == CLASSES
    assert {"x", "band"} <= set(json.loads(summary)["importances"])
    X = frame.drop(columns=["sku", "size"])
    estimator = SofiaClassifier(k=20).fit(X, frame["size"])
    estimator.model_.save(tmp_path / "frame")

    output = run_command("sofia-predict", "csv", "table.parquet", "--scores").out
    predictions = parse_csv(output)
    assert list(predictions) == ["sku", "prediction", *(f"p_{name}" for name in CLASSES)]
    assert predictions.sku.tolist() == frame.sku.tolist()
    assert (predictions.prediction == frame["size"]).mean() > 0.97
    np.testing.assert_allclose(predictions.iloc[:, 2:], estimator.predict_proba(X), rtol=1e-12)
    np.testing.assert_array_equal(load_model(tmp_path / "csv").predict(frame), predictions.prediction)
    reversed_columns = frame.iloc[:, ::-1].to_csv(index=False)
    assert run_command("sofia-predict", "frame", "--id", "sku", "--scores", stdin=reversed_columns).out == output
    run_command("sofia-predict", "parquet", "table.parquet", "--scores", "-o", "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), predictions)


def test_regression_on_table_writes_predictions_and_reports_invalid_rows(run_command, run_failing_command, tmp_path):
    rows = "".join(f"r{i},{i % 17},{'ab'[i % 2]},{2 * (i % 17) + 10 * (i % 2)}\n" for i in range(200))
    (tmp_path / "train.csv").write_text("name,x,kind,y\n" + rows)
    assert "--label" in run_failing_command("sofia-fit", "train.csv", "-o", "model", status=2)
    run_command("sofia-fit", "train.csv", "--label", "y", "--id", "name", "--encoder", "none", "-o", "model")

    test = 'kind;x;name\nb;1,5;"a;b"\na;oops;c\na;3;d\n'
    output = run_command("sofia-predict", "model", "--max-bad-rows", 1, "--precision", 2, stdin=test).out
    assert output == "name,prediction\na;b,13\nc,\nd,6\n"
    predictions = parse_csv(
        run_command("sofia-predict", "model", "--interval", 0.8, "--line-buffered", stdin="x,kind\n2,a\n").out
    )
    assert list(predictions) == ["prediction", "lower", "upper"] and predictions.lower[0] <= predictions.upper[0]
    description = run_command("sofia-dict", "--describe", "model").out
    assert "x: from 0 to 18\n" in description and "kind: one of 2: a, b\n" in description
    assert run_command("sofia-predict", "model", stdin="name,x,kind\n").out == "name,prediction\n"

    assert ':3: "oops" in column "x"' in run_failing_command("sofia-predict", "model", stdin=test)
    assert 'missing required column "kind"' in run_failing_command("sofia-predict", "model", stdin="name,x\na,1\n")
    assert 'column "kind" is a number' in run_failing_command("sofia-predict", "model", stdin="x,kind\n1,0\n")
    assert "libsvm" in run_failing_command("sofia-predict", "model", stdin="1 1:2 2:1\n")


def test_clusters_are_described_without_input_rows(run_command, tmp_path):
    (tmp_path / "t.csv").write_text("town,area\n" + "Bonn,10\nRio,90\n" * 5)
    run_command("sofia-dict", "t.csv", "--k", 2, "-o", "model")
    assert "area: 90 (overall 50)" in run_command("sofia-dict", "--describe", "model").out


@pytest.mark.parametrize("name", ["table.csv", "table.parquet"])
def test_libsvm_only_tool_suggests_csv2libsvm_for_table(run_failing_command, frame, name):
    assert "csv2libsvm" in run_failing_command("libsvm2vw", name)
