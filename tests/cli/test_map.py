import numpy as np
import pytest
from sklearn.datasets import load_svmlight_file

from sofia_py.features.encoders import ENCODERS


@pytest.fixture
def golden_command(golden_directory):
    return "sofia-map", golden_directory / "centers.txt", golden_directory / "rows.libsvm"


@pytest.mark.parametrize("encoder", ENCODERS.names)
@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_output_is_independent_of_threads_and_pipes(run_command, tmp_path, encoder, layout):
    rng = np.random.default_rng(0)
    width = 20 if layout == "dense" else 400
    lines = [
        "1 " + " ".join(f"{j + 1}:{rng.normal():.6f}" for j in sorted(rng.choice(width, 20, replace=False))) + "\n"
        for _ in range(500)
    ]
    (tmp_path / "rows").write_text(rows := "".join(lines) * 20)
    (tmp_path / "centres.libsvm").write_text("".join(lines[:70]))
    command = "sofia-map", "centres.libsvm", "--encoder", encoder, "--precision", 9, "--top-k", 8
    mapped = run_command(*command, "rows", "--threads", 1).stdout
    assert mapped.count(b"\n") == 10_000
    assert mapped == run_command(*command, "--threads", 4, stdin=rows).stdout


def test_output_formats_contain_identical_features(run_command, golden_command, tmp_path):
    flags = "--encoder", "soft-threshold", "--precision", 9
    for name in "out.libsvm", "out.npy", "out.vw":
        run_command(*golden_command, *flags, "-o", name)
    text = load_svmlight_file(tmp_path / "out.libsvm", n_features=12, dtype=np.float32, zero_based=False)[0]
    np.testing.assert_array_equal(text.toarray(), np.load(tmp_path / "out.npy"))
    assert (tmp_path / "out.vw").read_text() == run_command("libsvm2vw", "out.libsvm").out


def test_vw_output_matches_libsvm2vw_for_tiny_values(run_command, golden_command):
    style = "--labels", "binary", "--namespace", "k"
    mapped = run_command(*golden_command, "--gamma", 5).stdout
    assert b"e-3" in mapped
    assert (
        run_command(*golden_command, "--gamma", 5, "--to", "vw", *style).out
        == run_command("libsvm2vw", *style, stdin=mapped).out
    )


def test_saved_model_restores_encoder_settings(run_command, golden_command):
    first = run_command(*golden_command, "--encoder", "laplacian", "--gamma", 0.3, "--top-k", 2, "--save", "saved")
    assert run_command("sofia-map", "saved", golden_command[2]).out == first.out


def test_default_gamma_is_logged(run_command, golden_command):
    centres = np.loadtxt(golden_command[1])
    gamma = 6 / (((centres[:, None] - centres) ** 2).sum() / (6 * 5))
    expected = f"sofia-map: gamma is {gamma:.6g}, estimated from the distances between the centres\n"
    assert run_command(*golden_command).err == expected


@pytest.mark.parametrize(("gamma", "extreme"), [(1000, 0), (1e-6, 1)])
def test_saturating_gamma_logs_warning(run_command, golden_command, gamma, extreme):
    assert (
        f"nearly all features are {extreme}; try a gamma near 0.793"
        in run_command(*golden_command, "--gamma", gamma).err
    )


def test_labels_qids_and_comments_are_preserved(run_command, tmp_path):
    (tmp_path / "m").write_text("0 1\n")
    result = run_command("sofia-map", "m", "--encoder", "squared-distance", stdin="+1.50 qid:07 1:3 9:2 # id=a\n1:2\n")
    assert result.out == "+1.50 qid:07 1:8 # id=a\n? 1:1\n"
    assert "1 column unknown to the model" in result.err


def test_flag_of_other_encoder_is_rejected(run_failing_command, golden_command):
    assert "--alpha does not apply" in run_failing_command(*golden_command, "--encoder", "rbf", "--alpha", 1, status=2)


def test_top_k_selects_nearest_centres_for_distances_and_similarities(run_command, run_failing_command, tmp_path):
    (tmp_path / "centres").write_text("0 30\n0 1\n0 10\n0 2\n")
    command, row = ("sofia-map", "centres", "--top-k", 2, "--encoder"), "0 1:1.25\n"
    assert run_command(*command, "squared-distance", stdin=row).out == "0 2:0.0625 4:0.5625\n"
    flags = "--gamma", 0.1, "--shrink", "--unit-length", "--save", "saved"
    shrunk = np.exp([-0.025, -0.075]) - np.exp(-0.875)
    expected = "0 2:{:.6g} 4:{:.6g}\n".format(*shrunk / np.linalg.norm(shrunk))
    assert run_command(*command, "laplacian", *flags, stdin=row).out == expected
    assert run_command("sofia-map", "saved", stdin=row).out == expected
    assert "--shrink requires a similarity encoder" in run_failing_command(
        *command, "squared-distance", "--shrink", stdin=row, status=2
    )


def test_npy_extension_is_rejected_for_non_matrix_output(run_failing_command, golden_directory, tmp_path):
    rows = golden_directory / "rows.libsvm"
    assert ".npz" in run_failing_command(
        "sofia-map", golden_directory / "centers.txt", rows, "--save", "x.npy", status=2
    )
    assert ".npy" in run_failing_command("libsvm2vw", rows, "-o", "x.npy", status=2)
    assert not (tmp_path / "x.npy").exists()


def test_mapping_libsvm_avoids_slow_imports(run_command, golden_directory):
    files = golden_directory / "centers.txt", golden_directory / "rows.libsvm"
    run_command("sofia-map", *files)  # Fills the kernel cache.
    listing = run_command("sofia-map", *files, env={"PYTHONPROFILEIMPORTTIME": "1"}).err
    imported = {line.rpartition("|")[2].strip() for line in listing.splitlines()}
    assert "numpy" in imported and not imported & {"numpy.random", "pyarrow", "scipy"}
