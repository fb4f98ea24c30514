"""The pipeline with no flags: column scaling, the default mapping, and model files that store both."""

import io

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import adjusted_rand_score

from sofia_py import load_model
from sofia_py.sklearn import SofiaDictionary, SofiaKMeans

RNG = np.random.default_rng(0)
GROUPS = RNG.integers(3, size=600)
# The first two columns separate the groups, and the third is noise in large units.
ROWS = (
    np.array([[20, 0.2, 0], [45, 0.9, 0], [70, 0.2, 0]])[GROUPS] + RNG.normal(size=(600, 3)) * [2, 0.03, 1e4]
).round(3)
MODEL_NAMES = "centres", "centres.txt", "centres.txt.gz", "centres.libsvm", "centres.npy"


@pytest.fixture(autouse=True)
def write_rows(tmp_path):
    dump_svmlight_file(ROWS, GROUPS, str(tmp_path / "rows"), zero_based=False)


@pytest.fixture
def map_rows(run_command):
    def run_map(model, *flags, rows="rows"):
        output = run_command("sofia-map", model, rows, *flags).stdout
        return load_svmlight_file(io.BytesIO(output), zero_based=False)[0].toarray()

    return run_map


@pytest.mark.parametrize("name", ["rows", "rows.vw", "rows.csv"])
def test_scaling_finds_groups_unless_disabled(run_command, tmp_path, name):
    (tmp_path / "rows.vw").write_text("".join(f"1 |a age:{a} rate:{b} |b debt:{c}\n" for a, b, c in ROWS))
    pd.DataFrame(ROWS, columns=["age", "rate", "debt"]).to_csv(tmp_path / "rows.csv", index=False)
    for flags in (), ("--no-auto-scale",), ("--opt_type", "batch_kmeans"):
        stderr = run_command("sofia-kmeans", name, "--k", 3, "--seed", 1, "--assignments", "out.csv", *flags).err
        score = adjusted_rand_score(GROUPS, pd.read_csv(tmp_path / "out.csv").cluster)
        assert score < 0.1 if flags else score > 0.99
        assert stderr.count("are scaled") == (not flags)


def test_matrix_files_and_kmeans_estimator_are_not_scaled(run_command, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    run_command("sofia-kmeans", "rows.npy", "--k", 3, "--assignments", "out.csv")
    for clusters in pd.read_csv(tmp_path / "out.csv").cluster, SofiaKMeans(3).fit(ROWS).labels_:
        assert adjusted_rand_score(GROUPS, clusters) < 0.1


def test_centres_are_group_means_in_original_units(run_command, tmp_path):
    for name in "centres.txt", "centres.npy", "centres.npz":
        run_command("sofia-kmeans", "rows", "--k", 3, "--seed", 1, "-o", name)
    expected = [ROWS[group == GROUPS].mean(axis=0) for group in range(3)]
    for centres in (
        np.loadtxt(tmp_path / "centres.txt")[:, 1:],
        np.load(tmp_path / "centres.npy"),
        SofiaKMeans.from_model(tmp_path / "centres.npz").cluster_centers_,
    ):
        np.testing.assert_allclose(centres[centres[:, 0].argsort()], expected, rtol=1e-4)


def test_default_features_solve_xor_beside_large_noise_column(run_command, tmp_path, map_rows):
    rows = np.random.default_rng(1).normal(size=(1500, 3))
    labels = rows[:, 0] * rows[:, 1] > 0
    dump_svmlight_file(rows * [1, 0.01, 1000], labels, str(tmp_path / "rows"), zero_based=False)
    run_command("sofia-kmeans", "rows", "--k", 150, "--seed", 1, "-o", "centres")
    features = map_rows("centres")
    assert features.shape[1] == 153 and np.count_nonzero(features, axis=1).max() == 53
    assert RidgeClassifier().fit(features[:1000], labels[:1000]).score(features[1000:], labels[1000:]) > 0.9


@pytest.mark.parametrize("flags", [(), ("--spherical",)])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_model_format_maps_like_archive(run_command, map_rows, name, flags):
    for path in name, "centres.npz":
        run_command("sofia-kmeans", "rows", "--k", 100, "--seed", 1, "-o", path, *flags)
    np.testing.assert_allclose(map_rows(name), map_rows("centres.npz"), atol=1e-4)


def test_libsvm_model_stores_namespaces(run_command, tmp_path, map_rows):
    (tmp_path / "rows.vw").write_text("".join(f"1 |a x:{a} y:{a % 7} |b z:{c}\n" for a, _, c in ROWS))
    features = []
    for name in "centres.libsvm", "centres.npz":
        run_command("sofia-kmeans", "rows.vw", "--namespaces", "a", "--k", 5, "--seed", 1, "-o", name)
        features.append(map_rows(name, "--gamma", 0.01, rows="rows.vw"))
    assert features[0].max(axis=1).min() > 0.1
    np.testing.assert_allclose(*features, atol=1e-5)


@pytest.mark.parametrize("flags", [("--gamma", 0.5), ("--top-k", 2), ("--threshold", 0.1), ("--encoder", "triangle")])
def test_formula_flags_match_model_without_settings_line(run_command, tmp_path, map_rows, flags):
    dump_svmlight_file(ROWS / ROWS.std(axis=0), GROUPS, str(tmp_path / "rows"), zero_based=False)
    header, _, centres = run_command("sofia-kmeans", "rows", "--k", 6, "--seed", 1).out.partition("\n")
    (tmp_path / "new").write_text(f"{header}\n{centres}")
    (tmp_path / "plain").write_text(centres)
    np.testing.assert_array_equal(map_rows("new", *flags), map_rows("plain", *flags))
    np.testing.assert_array_equal(map_rows("plain"), map_rows("new", "--encoder", "rbf"))


def test_named_method_writes_only_numbers(run_command):
    assert "#" not in run_command("sofia-kmeans", "rows", "--k", 3, "--init_type", "random").out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":4', '"version":9', "version 9, newer"),
        ('"arrays":{', '"arrays":', "corrupt"),
        ('"values":[1,2,3]', '"values":[1,2,4]', "feature 3"),
        ('"values":[0,1,2]', '"values":[0,1,5]', "columns must be"),
        ('"uint32"', '"object"', "dtype"),
    ],
)
def test_invalid_settings_line_is_rejected(run_command, run_failing_command, tmp_path, old, new, message):
    (tmp_path / "centres").write_text(run_command("sofia-kmeans", "rows", "--k", 3).out.replace(old, new))
    assert message in run_failing_command("sofia-map", "centres", "rows")


def test_updated_model_keeps_default_mapping_with_new_column(run_command, tmp_path, map_rows):
    rows = ROWS / ROWS.std(axis=0)
    dump_svmlight_file(rows * [0, 1, 1], GROUPS, str(tmp_path / "rows"), zero_based=False)
    dump_svmlight_file(rows, GROUPS, str(tmp_path / "wider"), zero_based=False)
    run_command("sofia-kmeans", "rows", "--k", 4, "-o", "old.npz")
    run_command("sofia-kmeans", "wider", "--model_in", "old.npz", "-o", "new.npz")
    np.testing.assert_array_equal(map_rows("new.npz")[:, -2:], map_rows("old.npz")[:, -2:])


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({}, ""),
        ({"nonzeros": 3, "keep_columns": False}, "--nonzeros 3 --no-keep-columns"),
        ({"encoder": "local", "gamma": 1.0}, "--encoder local --gamma 1"),
        (
            {"top_k": 3, "shrink": True, "unit_length": True, "keep_columns": True},
            "--top-k 3 --shrink --unit-length --keep-columns",
        ),
    ],
)
def test_python_mappings_match_cli(run_command, tmp_path, settings, flags):
    run_command("sofia-dict", "rows", "--k", 8, "-o", "model")
    run_command("sofia-map", "model", "rows", "-o", "out.npy", *flags.split())
    for actual in (
        SofiaDictionary(8, **settings).fit_transform(ROWS),
        load_model(tmp_path / "model").with_encoder(**settings).transform(ROWS),
        SofiaDictionary(8).fit(ROWS).model_.with_encoder(**settings).transform(ROWS),
    ):
        np.testing.assert_allclose(actual, np.load(tmp_path / "out.npy"), atol=1e-5)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
@pytest.mark.parametrize("encoder", ["rbf", "laplacian", "local", "triangle", "soft-threshold", "omp", "sparse-coding"])
def test_default_settings_leave_no_row_empty(encoder, scale):
    rows = scale * np.random.default_rng(2).normal(size=(200, 30))
    assert SofiaDictionary(20, encoder=encoder).fit_transform(rows).any(axis=1).all()


def test_rows_with_other_index_base_are_rejected(run_command, run_failing_command, tmp_path):
    dump_svmlight_file(ROWS, GROUPS, str(tmp_path / "zero-based"))
    np.save(tmp_path / "rows.npy", ROWS)
    for source in "rows", "rows.npy":
        run_command("sofia-kmeans", source, "--k", 3, "-o", "centres")
        assert "zero-based:1: got feature 0" in run_failing_command("sofia-map", "centres", "zero-based")
    np.savetxt(tmp_path / "saved", ROWS[:3])
    assert "starts at column 0" in run_failing_command("sofia-map", "saved", "rows")
    run_command("sofia-map", "saved", "zero-based")


def test_append_omits_columns_and_preserves_save_commands(run_command, tmp_path):
    (tmp_path / "rows.vw").write_text("1 |a x:1\n1 |a x:5\n")
    run_command("sofia-kmeans", "rows.vw", "--k", 1, "--namespaces", "a", "-o", "model")
    lines = run_command("sofia-map", "model", "--append", stdin="1 |a x:1\nsave_m|\n1 save|b y\n").out.splitlines()
    assert lines == ["1 |a x:1 |_sofia 1:1", "save_m|", "1 save|b y |_sofia 1:1"]


def test_libsvm2vw_sorts_labels_and_rejects_values_that_vw_misreads(run_command, run_failing_command):
    assert run_command("libsvm2vw", stdin="10,2,1 1:1 # 3,2\n4 2:1\n").out == "1,2,10 |n 1:1\n4 |n 2:1\n"
    for word in "Nantes", "info", "-nano":
        assert word in run_failing_command("libsvm2vw", stdin=f"1 |a city:{word} size:2\n")


def test_libsvm2vw_numbers_sparse_matrix_columns_from_one(run_command, tmp_path):
    scipy.sparse.save_npz(tmp_path / "rows.npz", scipy.sparse.csr_array([[1.0, 0, 2]]))
    assert run_command("libsvm2vw", "rows.npz").out == "|n 1:1 3:2\n"
