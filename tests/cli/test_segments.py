"""`sofia-kmeans` and `sofia-dict` on embeddings and tables."""

import csv
import io

import numpy as np
import pytest
from scipy.spatial.distance import cdist

TRAIN = "sofia-kmeans", "--random_seed", 1, "--training_file"
GROUPS = [(25, 30_000, "Lyon"), (45, 90_000, "Paris"), (70, 30_000, "Nice")]


@pytest.fixture
def vectors(tmp_path):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(6, 20)).repeat(100, axis=0) + 0.3 * rng.normal(size=(600, 20))).astype(np.float16)
    np.save(tmp_path / "rows.npy", rows)
    return rows.astype(np.float64)


@pytest.fixture
def customers(tmp_path):
    rng = np.random.default_rng(0)
    lines = [
        f"c{i:03},{age + rng.normal():.1f},{income + 1000 * rng.normal():.0f},{city}"
        for i, (age, income, city) in enumerate(GROUPS * 60)
    ]
    (tmp_path / "t.csv").write_text("\n".join(["who,age,income,city", *lines, ""]))
    return *TRAIN, "t.csv", "--id", "who"


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_all_outputs_support_npy(run_command, vectors, tmp_path):
    outputs = "--model_out", "c.npy", "--cluster_assignments_out", "a.npy", "--cluster_mapping_out", "m.npy"
    run_command(*TRAIN, "rows.npy", "--k", 6, "--test_file", "rows.npy", *outputs)
    squared_distances = cdist(vectors, np.load(tmp_path / "c.npy"), "sqeuclidean")
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), squared_distances.argmin(axis=1))
    np.testing.assert_allclose(np.load(tmp_path / "m.npy"), squared_distances, rtol=1e-4)
    assert np.bincount(squared_distances.argmin(axis=1)).tolist() == [100] * 6


def test_spherical_nearest_centres_match_scipy(run_command, vectors, tmp_path):
    run_command(*TRAIN, "rows.npy", "--k", 6, "--spherical", "--restarts", 2, "--model_out", "c.npy")
    centres = np.load(tmp_path / "c.npy")
    np.testing.assert_allclose(np.linalg.norm(centres, axis=1), 1, atol=1e-6)
    distances = cdist(vectors / np.linalg.norm(vectors, axis=1, keepdims=True), centres)
    command = "sofia-kmeans", "--model_in", "c.npy", "--spherical", "--test_file", "rows.npy", "--nearest", 3
    run_command(*command, "--cluster_assignments_out", "a.npy")
    assignments = np.load(tmp_path / "a.npy")
    np.testing.assert_array_equal(assignments["cluster"], distances.argsort(axis=1)[:, :3])
    np.testing.assert_allclose(assignments["distance"], np.sort(distances)[:, :3], rtol=1e-4)


def test_nearest_text_output_preserves_comments_and_bad_rows(run_command, tmp_path):
    (tmp_path / "c").write_text("0 0\n0 10\n")
    command = "sofia-kmeans", "--model_in", "c", "--test_file", "-", "--cluster_assignments_out", "-"
    output = run_command(*command, "--nearest", 5, "--max_bad_rows", 1, stdin="1 1:7 # ann\n1 x\n2 1:0.5\n").out
    assert output == "1 3 0 7\t1 # ann\n? ? ? ?\t?\n0 0.5 1 9.5\t2\n"


def test_rows_beyond_memory_limit_refine_centres(run_command, tmp_path):
    np.save(tmp_path / "rows.npy", rows := np.random.default_rng(0).normal(size=(40_000, 16)).astype("f4"))
    flags = "--k", 100, "--memory", "600K"
    piped = run_command(*TRAIN, "-", *flags, "--threads", 3, stdin=(tmp_path / "rows.npy").read_bytes())
    assert piped.out == run_command(*TRAIN, "rows.npy", *flags, "--threads", 1).out
    refined, sampled = (
        cdist(rows, np.loadtxt(result.out.splitlines())[:, 1:], "sqeuclidean").min(axis=1).mean()
        for result in (piped, run_command(*TRAIN, "rows.npy", *flags, "--fast"))
    )
    assert refined < 0.97 * sampled


def test_label_weights_scale_objective(run_command):
    result = run_command(
        *TRAIN, "-", "--k", 1, "--label_weights", "--objective_after_training", stdin="1:3 1:4\n1 1:8\n"
    )
    assert result.out.endswith(": 12\n")


def test_table_assignments_include_row_ids(run_command, customers, tmp_path):
    outputs = "--model_out", "m", "--plot", "k.png", "--test_file", "t.csv", "--cluster_assignments_out", "-"
    result = run_command(*customers, "--k", "auto", "--standardize", *outputs)
    assert [line.split()[0] for line in result.err.splitlines() if "chosen" in line] == ["3"]
    assert (tmp_path / "k.png").read_bytes().startswith(b"\x89PNG")
    rows = parse_csv(result.out)
    assert list(rows[0]) == ["who", "cluster", "distance"]
    assert [row["who"] for row in rows] == [f"c{i:03}" for i in range(180)]
    assert [row["cluster"] for row in rows] == [row["cluster"] for row in rows[:3]] * 60

    test_rows = "city,income,age,who\nParis,90000,45,typical\nParis,90000,,missing\nParis,500000,45,outlier\n"
    command = "sofia-kmeans", "--model_in", "m", "--test_file", "-", "--cluster_assignments_out", "-"
    typical, missing, outlier = parse_csv(run_command(*command, stdin=test_rows).out)
    assert typical["cluster"] == missing["cluster"] == outlier["cluster"] == rows[1]["cluster"]
    assert float(typical["distance"]) < 0.1 < 10 < float(outlier["distance"])

    described = run_command("sofia-dict", "--describe", "m", "t.csv").out.split(f"cluster {rows[1]['cluster']}: ")[1]
    summary = described.split("\n\n")[0]
    assert "city: Paris in 100% (overall 33%)" in summary
    assert float(summary.split("income: ")[1].split()[0]) == pytest.approx(90_000, abs=500)
    assert "# c" in summary


@pytest.mark.parametrize("scaling", ["--standardize", "--whiten"])
def test_csv_centres_use_input_units(run_command, customers, tmp_path, scaling):
    run_command(*customers, "--k", 3, scaling, "--model_out", "centres.csv")
    centres = sorted(parse_csv((tmp_path / "centres.csv").read_text()), key=lambda row: float(row["age"]))
    for row, (age, income, city) in zip(centres, GROUPS, strict=True):
        assert (float(row["age"]), float(row["income"])) == pytest.approx((age, income), rel=0.02)
        assert (row["city"], row["rows"]) == (city, "60")


def test_named_method_warns_of_dominant_column(run_command, customers):
    result = run_command(*customers, "--k", 3, "--opt_type", "batch_kmeans", "--model_out", "m")
    assert '"income" has 100% of the variance' in result.err


def test_incompatible_model_format_is_rejected(run_failing_command, customers):
    assert ".npz" in run_failing_command(*customers, "--k", 3, "--model_out", "c.npy")
    assert ".npz" in run_failing_command(
        *TRAIN, "-", "--k", 1, "--standardize", "--model_out", "c.txt", stdin="1 1:1\n"
    )
    assert "feature 0" in run_failing_command(*TRAIN, "-", "--k", 1, "--model_out", "c.npy", stdin="1 0:1\n")


@pytest.mark.parametrize("flags", ["--k 5:2", "--k 1:4", "--k few", "--k 2 --nearest 2", "--k 2 --fast --iterations 5"])
def test_invalid_arguments_exit_with_status_2(run_failing_command, flags):
    assert run_failing_command("sofia-kmeans", *flags.split(), stdin="1 1:1\n", status=2).startswith("sofia-kmeans: ")


def test_positional_input_equals_training_file(run_command, run_failing_command, vectors):
    flags = "--k", 6, "--random_seed", 1
    assert run_command("sofia-kmeans", "rows.npy", *flags).out == run_command(*TRAIN, "rows.npy", "--k", 6).out
    assert "once" in run_failing_command("sofia-kmeans", "rows.npy", "--training_file", "rows.npy", *flags, status=2)


def test_sofia_dict_writes_npy_only_without_preprocessing(run_command, run_failing_command, vectors, tmp_path):
    run_command("sofia-dict", "rows.npy", "--k", 6, "-o", "c.npy")
    means = vectors.reshape(6, 100, -1).mean(axis=1)
    assert cdist(means, np.load(tmp_path / "c.npy")).min(axis=1).max() < 1e-5
    assert ".npz" in run_failing_command("sofia-dict", "rows.npy", "--k", 6, "--whiten", "-o", "c.npy", status=2)


def test_csv_extension_selects_table_output(run_command, customers, vectors, tmp_path):
    outputs = "--cluster_assignments_out", "a.csv", "--cluster_mapping_out", "m.csv"
    run_command(*customers, "--k", 3, "--standardize", "--test_file", "t.csv", *outputs)
    for row, features in zip(*(parse_csv((tmp_path / name).read_text()) for name in ("a.csv", "m.csv")), strict=True):
        assert row["who"] == features["who"]
        assert float(features[f"feature_{int(row['cluster']) + 1}"]) == pytest.approx(
            float(row["distance"]) ** 2, abs=1e-5
        )
    run_command(*TRAIN, "rows.npy", "--k", 6, "--test_file", "rows.npy", "--nearest", 2, *outputs[:2])
    assert list(parse_csv((tmp_path / "a.csv").read_text())[0]) == ["cluster", "distance", "cluster_2", "distance_2"]
