"""The tools on Vowpal Wabbit's text, and `sofia-map --append`."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

GROUPS = np.arange(120) % 3
POINTS = (10 * np.eye(3)[GROUPS] + np.random.default_rng(0).normal(size=(120, 3))).round(3)
LINES = [
    f"{1 if group else -1} {1 + i % 2} 'r{i}|user age:{a} spend:{b} |item price:{c} |noise:50 page_{i % 4}\n"
    for i, (group, (a, b, c)) in enumerate(zip(GROUPS, POINTS))
]
NEAREST = "--encoder", "nearest"


@pytest.fixture
def model(run_command, tmp_path):
    (tmp_path / "train").write_text("".join(LINES))
    run_command("sofia-kmeans", "train", "--k", 3, "--namespaces", "user,item", "--random_seed", 1, "--model_out", "m")
    return "m"


@pytest.fixture
def centres(tmp_path):
    """Two centres for libsvm rows of two features."""
    (tmp_path / "centres").write_text("0 0 0\n0 5 5\n")
    return "centres"


def test_model_stores_namespaces_and_feature_names(run_command, tmp_path, model):
    result = run_command(
        "sofia-kmeans", "--model_in", model, "--test_file", "train", "--cluster_assignments_out", "a.parquet"
    )
    table = pd.read_parquet(tmp_path / "a.parquet")
    assert adjusted_rand_score(GROUPS, table.cluster) == 1 and table.distance.max() < 6 and not result.err
    assert table.id.tolist() == [f"r{i}" for i in range(120)]
    described = run_command("sofia-dict", "--describe", model, "train").out
    assert "user, item" in described and "rows:          180," in described  # Importances are weights.
    assert all(f"strongest: {name}:" in described for name in ("user^age", "user^spend", "item^price"))


def test_invalid_namespaces_are_reported(run_command, run_failing_command, tmp_path, model, centres):
    stderr = run_command("sofia-kmeans", "train", "--k", 2, "--namespaces", "user,itme", "--model_out", "other").err
    assert 'no namespace "itme", only "user", "item", "noise"' in stderr
    assert "not in VW's format" in run_failing_command(
        "sofia-map", centres, "--namespaces", "a", stdin="1 1:1\n", status=2
    )
    assert "expected a model, got rows in VW format" in run_failing_command("sofia-map", "train", "train")


def test_append_preserves_vw_lines(run_command, run_failing_command, model):
    lines = [
        *["\ufeffshared |user age:10 #x\r\n", "0:1:0.5 'a b|item price:10 \r\n", "\r\n"],
        *["1:0.5 2:1 |user spend:10\n", "\n", "\n", "|user  age:9"],
    ]
    written = run_command("sofia-map", model, "--append", *NEAREST, stdin="".join(lines)).out.splitlines(keepends=True)
    added = [new.partition(" |_sofia ")[2].strip() for new in written]
    assert [new.replace(f" |_sofia {features}", "") for new, features in zip(written, added)] == [
        *lines[:-1],
        lines[-1] + "\n",
    ]
    assert sorted(added[row] for row in (0, 1, 3)) == ["1:1", "2:1", "3:1"] and added[0] == added[6]
    assert "<stdin>:2: the line already has the namespace" in run_failing_command(
        "sofia-map", model, "--append", "--namespace", "user", *NEAREST, stdin="\n1 |user age\n"
    )


def test_append_adds_features_after_libsvm_features(run_command, run_failing_command, centres):
    rows = "# title\n+1 qid:7 1:.5 # a|b\r\nbad\n-1 1:5  2:5#c\n\n1"
    command = "sofia-map", centres, "--append", *NEAREST
    assert (
        run_command(*command, "--max-bad-rows", 1, stdin=rows).out
        == "# title\n+1 qid:7 1:.5 3:1 # a|b\r\n-1 1:5  2:5 4:1#c\n\n1 3:1\n"
    )
    assert "<stdin>:2: feature 3 overlaps the appended features" in run_failing_command(
        *command, stdin="1 1:1\n1 3:1\n"
    )
    assert run_command(*command, "--first-feature", 999_999, stdin="1 1:5 2:5 3:1\n1\n").out == (
        "1 1:5 2:5 3:1 1000000:1\n1 999999:1\n"
    )
    assert "libsvm2vw first" in run_failing_command(*command, "-o", "out.vw", stdin="1 1:1\n", status=2)


def test_map_preserves_labels_and_tags(run_command, run_failing_command, centres):
    rows = "0 2 a| 1:5 2:5\n\n1:0.5 2:1 'b | 1:1\n| 1:1\n"
    command = "sofia-map", centres, *NEAREST
    assert run_command(*command, "--to", "vw", stdin=rows).out == "0 2 'a |n 2:1\n\n1:0.5 2:1 'b |n 1:1\n|n 1:1\n"
    assert run_command(*command, stdin=rows).out == "0 2:1 # a\n? 1:1 # 1:0.5 2:1 b\n? 1:1\n"
    assert run_command("libsvm2vw", "--labels", "binary", stdin="0 2 a|x y |z\n").out == "-1 2 'a |x y |z\n"
    assert '<stdin>:3: label "1:0.5 2:1"' in run_failing_command("libsvm2vw", "--labels", "binary", stdin=rows)


def test_libsvm2vw_output_maps_like_original_rows(run_command, centres):
    rows = "1 1:1 2:3\n-1 2:4\n"
    assert (
        run_command("sofia-map", centres, stdin=run_command("libsvm2vw", stdin=rows).out).out
        == run_command("sofia-map", centres, stdin=rows).out
    )


def test_table_id_becomes_vw_tag(run_command, tmp_path):
    (tmp_path / "t.csv").write_text("name,x,y\nOld Town|2,1,1\n,9,0\n")
    run_command("sofia-kmeans", "t.csv", "--id", "name", "--label", "y", "--k", 1, "--model_out", "m")
    assert run_command("sofia-map", "m", "t.csv", "--to", "vw", *NEAREST).out == "1 'Old_Town_2 |n 1:1\n0 |n 1:1\n"


def test_supervised_tools_read_vw_input(run_command, run_failing_command, tmp_path, model):
    flags = "--namespaces", "user,item"
    fitted = run_command("sofia-fit", "train", *flags, "--encoder", "none", "-o", "fit", "--test", "train", "--json")
    summary = json.loads(fitted.out)
    assert summary["test"]["accuracy"] == 1 and next(iter(summary["importances"])) == "user^age"
    run_command("sofia-predict", "fit", "train", "-o", "p.csv")
    assert pd.read_csv(tmp_path / "p.csv").id[7] == "r7"
    run_command("sofia-predict", "fit", "train", "-o", "p")
    assert json.loads(run_command("sofia-score", "train", "p", "--json").out)["accuracy"] == 1
    run_command("sofia-ml", "--training_file", "train", *flags, "--iterations", 2000, "--model_out", "w")
    assert "accuracy 1," in run_command("sofia-ml", "--model_in", "w", "--test_file", "train", *flags).err
    assert '<stdin>:1: VW label "1:2:0.5"' in run_failing_command("sofia-fit", "-o", "fit", stdin="1:2:0.5 |a x\n")
