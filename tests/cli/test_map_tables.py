"""sofia-map on tables: columns are matched by name, and IDs and labels are preserved."""

import io

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from sofia_py import load_model
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.steps.crosses import FeatureCrosses
from sofia_py.model.files import load_model as load_stored
from sofia_py.model.files import save_model
from sofia_py.model.model import StoredModel
from sofia_py.rows.columns import ModelColumns

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "sku": [f"a,{number}" for number in range(60)],
        "size": RNG.random(60).round(3),
        "shade": RNG.choice(["dark", "light"], 60),
        "sold": RNG.choice(["No", "Yes"], 60),
    }
)


@pytest.fixture
def expected(run_command, tmp_path):
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    run_command("sofia-dict", "rows.csv", "--label", "sold", "--id", "sku", "--k", 4, "-o", "model")
    run_command("sofia-map", "model", "rows.csv", "--encoder", "triangle", "--save", "map", "-o", "first.npy")
    return load_model(tmp_path / "map").transform(FRAME)


def test_every_output_format_contains_features_and_ids(run_command, tmp_path, expected):
    FRAME.iloc[:, ::-1].to_parquet(tmp_path / "reversed.parquet")
    for name in "out.csv", "out.parquet", "out.npy", "out.svm":
        run_command("sofia-map", "map", "reversed.parquet", "-o", name)
    piped = run_command("sofia-map", "map", "--to", "csv", stdin=(tmp_path / "rows.csv").read_bytes()).out
    for table in (
        *map(pd.read_csv, (tmp_path / "out.csv", io.StringIO(piped))),
        pd.read_parquet(tmp_path / "out.parquet"),
    ):
        assert list(table) == ["sku", "sold", "feature_1", "feature_2", "feature_3", "feature_4"]
        assert table.iloc[:, :2].values.tolist() == FRAME[["sku", "sold"]].values.tolist()
        np.testing.assert_array_equal(table.iloc[:, 2:].to_numpy("f4"), expected)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), expected)
    features, labels = load_svmlight_file(tmp_path / "out.svm", n_features=4, zero_based=False)
    np.testing.assert_allclose(features.toarray(), expected, rtol=1e-5)
    assert labels.tolist() == (FRAME.sold == "Yes").tolist()
    assert (tmp_path / "out.svm").read_text().splitlines()[7].endswith(" # a,7")


def test_label_column_is_optional_but_feature_columns_are_required(
    run_command, run_failing_command, tmp_path, expected
):
    unlabelled = run_command("sofia-map", "map", stdin=FRAME.drop(columns="sold").to_csv(index=False)).out
    assert [line[0] for line in unlabelled.splitlines()] == ["?"] * 60
    unseen_class = run_command(
        "sofia-map", "map", "--to", "csv", stdin=FRAME.assign(sold="Maybe").to_csv(index=False)
    ).out
    assert set(pd.read_csv(io.StringIO(unseen_class)).sold) == {"(other)"}
    assert "shade" in run_failing_command("sofia-map", "map", stdin=FRAME.drop(columns="shade").to_csv(index=False))


def test_libsvm_input_is_written_as_table_with_labels(run_command, tmp_path):
    (tmp_path / "centres").write_text("0 1\n0 4\n")
    command, rows = ("sofia-map", "centres", "--encoder", "squared-distance"), "-1 1:2\n1:4\n"
    run_command(*command, "-o", "out.parquet", stdin=rows)
    table = pd.DataFrame({"label": [-1, np.nan], "feature_1": [1, 9], "feature_2": [4, 0]})
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet"), table, check_dtype=False)
    assert run_command(*command, "--to", "csv", stdin=rows).out == "label,feature_1,feature_2\n-1,1,4\n,9,0\n"
    assert "writing libsvm rows to out.csv" in run_command(*command, "-o", "out.csv", stdin=rows).err


def test_csv_header_with_parquet_magic_is_read_as_csv(run_command):
    run_command("sofia-dict", "--k", 2, "-o", "model", stdin="PAR1,PAR2\n0.5,1\n1.5,3\n")
    mapped = run_command("sofia-map", "model", "--encoder", "nearest", stdin="PAR1,PAR2\n0.5,1\n1.5,3\n").out
    assert sorted(mapped.splitlines()) == ["? 1:1", "? 2:1"]


def test_mapped_features_reproduce_stacked_model_predictions(run_command, tmp_path):
    """A label made of step functions requires feature crosses, which are numerous and sparse."""
    rows = np.random.default_rng(1).random((500, 4))
    steps = np.floor(6 * rows) % 2
    dump_svmlight_file(rows, steps @ [1, 2, 3, 4.5] - 5, str(tmp_path / "rows"), zero_based=False)
    run_command("sofia-fit", "rows", "--task", "regress", "-o", "model")
    first_rows = "".join((tmp_path / "rows").read_text().splitlines(True)[:5])
    stored = load_stored(str(tmp_path / "model"))
    mapped = run_command("sofia-map", "model", "--precision", 9, stdin=first_rows).stdout
    features = load_svmlight_file(io.BytesIO(mapped), n_features=stored.width, zero_based=False)[0]
    scores = features @ stored.head.weights + stored.head.biases
    np.testing.assert_allclose(scores[:, 0], load_model(tmp_path / "model").predict(rows[:5]), atol=2e-3)
    run_command("sofia-map", "model", "-o", "out.npy", stdin=first_rows)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), features.toarray().astype("f4"))
    assert any(feature_map.get_nonzeros_per_row() for feature_map in stored.maps)


def test_wide_dense_output_warns_for_npy_and_fails_for_parquet(run_command, run_failing_command, tmp_path):
    zeros, offsets, keys = np.array([0]), np.array([0, 1]), np.arange(40_000, dtype="u4")
    crosses = FeatureCrosses(zeros, np.zeros(1, "f4"), offsets, zeros, offsets, keys, offsets * len(keys))
    save_model(StoredModel(ModelColumns(np.ones(1, "u4")), (FeatureMap(None, steps=(crosses,)),)), str(tmp_path / "m"))
    assert "takes 0.2 MB in a .npy file" in run_command("sofia-map", "m", "-o", "out.npy", stdin="0 1:1\n").err
    assert "features, got 40001" in run_failing_command("sofia-map", "m", "-o", "out.parquet", stdin="0 1:1\n")
    assert not (tmp_path / "out.parquet").exists()
