"""`sofia-kmeans` with Sofia-ML's flags, including comparisons with the C++ tool's output."""

import numpy as np
import pytest
from sklearn.datasets import load_svmlight_file

from sofia_py.kmeans.settings import SEEDING_METHODS

RBF = "--cluster_mapping_type", "rbf_kernel", "--cluster_mapping_param", 0.5


def parse_objectives(text):
    return [float(line.rpartition(" ")[2]) for line in text.splitlines()]


@pytest.fixture
def golden_command(golden_directory):
    return (
        "sofia-kmeans",
        "--model_in",
        golden_directory / "centers.txt",
        "--test_file",
        golden_directory / "rows.libsvm",
    )


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("squared_distance", ()),
        ("rbf_0.5", RBF),
        ("rbf_0.5_threshold_0.01", (*RBF, "--cluster_mapping_threshold", 0.01)),
        ("rbf_0.5_sparsity_2", (*RBF, "--cluster_mapping_sparsity", 2)),
    ],
)
def test_mappings_match_golden_files(run_command, golden_command, golden_directory, tmp_path, name, flags):
    run_command(*golden_command, "--cluster_mapping_out", "out", *flags)
    actual, expected = (load_svmlight_file(path) for path in (tmp_path / "out", golden_directory / f"{name}.libsvm"))
    np.testing.assert_allclose(actual[0].toarray(), expected[0].toarray(), rtol=1e-4)
    np.testing.assert_array_equal(actual[1], expected[1])
    assert actual[0].data.all()


def test_assignments_and_objective_match_golden_files(run_command, golden_command, golden_directory, tmp_path):
    output = run_command(*golden_command, "--cluster_assignments_out", "out", "--objective_on_test").out
    assert (tmp_path / "out").read_text() == (golden_directory / "assignments.txt").read_text()
    actual, expected = (text.split(": ") for text in (output, (golden_directory / "objective.txt").read_text()))
    assert actual[0] == expected[0]
    assert float(actual[1]) == pytest.approx(float(expected[1]), rel=2e-6)  # The last of six digits.


def test_objective_goes_to_stderr_when_stdout_has_data(run_command, golden_command):
    result = run_command(*golden_command, "--cluster_assignments_out", "-", "--objective_on_test")
    assert len(result.out.splitlines()) == 60
    assert "Objective function value for test" in result.err


def test_model_formats_store_same_centres(run_command, golden_directory, tmp_path):
    rows = golden_directory / "rows.libsvm"
    for name in "m.txt", "m.libsvm", "m.npz":
        run_command("sofia-kmeans", "--k", 6, "--random_seed", 3, "--training_file", rows, "--model_out", name)
    dense = np.loadtxt(tmp_path / "m.txt")
    assert dense.shape == (6, 6)
    assert not dense[:, 0].any()
    assert (
        len({run_command("sofia-map", name, rows, "--precision", 9).out for name in ("m.txt", "m.libsvm", "m.npz")})
        == 1
    )


def test_dimensionality_pads_centres_and_rejects_small_values(run_command, run_failing_command, golden_directory):
    rows = (golden_directory / "rows.libsvm").read_bytes()
    assert (
        len(run_command("sofia-kmeans", "--k", 1, "--dimensionality", 20, stdin=rows).out.splitlines()[1].split()) == 20
    )
    assert "at least 6" in run_failing_command("sofia-kmeans", "--k", 1, "--dimensionality", 5, stdin=rows)


@pytest.mark.parametrize("optimiser", ["mini_batch_kmeans", "batch_kmeans"])
def test_seeded_output_is_independent_of_threads_and_piping(run_command, sample_directory, tmp_path, optimiser):
    (tmp_path / "rows").write_bytes(rows := (sample_directory / "digits.train.libsvm").read_bytes() * 8)
    command = "sofia-kmeans", "--k", 20, "--random_seed", 5, "--opt_type", optimiser, "--iterations", 9
    command += "--mini_batch_size", 2000, "--memory", "4M"
    piped = run_command(*command, "--threads", 4, stdin=rows)
    assert "sample" in piped.err
    assert piped.stdout == run_command(*command, "--threads", 1, "--training_file", "rows").stdout


def test_update_weights_archived_counts_by_decay(run_command, tmp_path):
    flags = "--opt_type", "batch_kmeans", "--training_file", "-"
    run_command("sofia-kmeans", "--k", 2, *flags, "--model_out", "old.npz", stdin="1 1:1\n" * 30 + "1 1:100\n")
    before = np.loadtxt(run_command("sofia-kmeans", "--model_in", "old.npz").out.splitlines())[:, 1]
    for decay, expected in (1, 2), (0.5, 2.6), (0, 5):
        output = run_command(
            "sofia-kmeans", "--model_in", "old.npz", *flags, "--decay", decay, stdin="1 1:5\n" * 10
        ).out
        after = np.loadtxt(output.splitlines())[:, 1]
        np.testing.assert_allclose(after, np.where(before == 1, expected, 100))


def test_huge_indices_require_archive_format(run_command, run_failing_command):
    rows = "1 4000000000:1\n1 7:2\n"
    assert ".npz" in run_failing_command("sofia-kmeans", "--k", 2, stdin=rows)
    run_command("sofia-kmeans", "--k", 2, "--model_out", "m.npz", stdin=rows)
    mapped = run_command("sofia-map", "m.npz", "--encoder", "squared-distance", stdin=rows).out
    assert sorted(mapped.splitlines()) == ["1 1:5", "1 2:5"]


@pytest.mark.parametrize(
    "flags",
    [
        (),
        ("--k", 0),
        ("--k", 2, "--init_type", "best"),
        ("--k", 2, "--objective_on_test"),
        ("--k", 2, "--training_file", "-", "--test_file", "-", "--cluster_mapping_threshold", 0.1),
    ],
)
def test_invalid_arguments_exit_with_status_2(run_failing_command, flags):
    assert run_failing_command("sofia-kmeans", *flags, stdin="1 1:1\n", status=2).startswith("sofia-kmeans: ")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--k 1000 --init_type optimized_kmeans_pp --iterations 500", 5525),
        *[(f"--k 50 --init_type {seeding} --iterations 500", 17680) for seeding in SEEDING_METHODS],
        ("--k 50 --opt_type batch_kmeans --iterations 20", 17206),
        ("--k 50 --opt_type sgd_kmeans --iterations 50000", 17583),
    ],
)
def test_objectives_match_the_cpp_tool(run_command, public_data_directory, flags, expected):
    rows = (public_data_directory / "kin8nm/train.libsvm.txt").read_bytes()
    objective_flags = "--objective_after_init", "--objective_after_training"
    seeded, trained = parse_objectives(
        run_command("sofia-kmeans", *flags.split(), "--random_seed", 1, *objective_flags, stdin=rows).out
    )
    assert trained < min(seeded, 1.02 * expected)


@pytest.mark.parametrize("flags", [(), ("--standardize",), ("--whiten",)])
def test_collapse_warning_suggests_scaling_only_for_unscaled_rows(run_command, tmp_path, flags):
    rows = np.random.default_rng(0).normal(size=(1000, 4))
    rows[:20] *= 200
    np.save(tmp_path / "rows.npy", rows)
    message = run_command("sofia-kmeans", "rows.npy", "--k", 8, "--seed", 0, *flags, "-o", "model.npz").err
    assert "one of the 8 clusters has" in message
    assert ("--standardize" in message) == (not flags)
