import re

import numpy as np
import pytest
from sklearn import metrics


@pytest.mark.parametrize("kind", ["linear", "logistic"])
def test_predictions_and_scores_match_cpp_tool(run_command, golden_directory, kind):
    files = "--model_in", golden_directory / "weights.txt", "--test_file", golden_directory / "rows.libsvm"
    result = run_command("sofia-ml", *files, "--results_file", "-", "--prediction_type", kind, "--buffer_mb", 40)
    expected = np.loadtxt(golden_directory / f"{kind}.txt")
    np.testing.assert_allclose(np.loadtxt(result.out.splitlines(), delimiter="\t"), expected, rtol=1e-4)
    margins, labels = np.loadtxt(golden_directory / "linear.txt").T
    scorers = metrics.accuracy_score, metrics.precision_score, metrics.recall_score
    scores = [*(scorer(labels, np.sign(margins)) for scorer in scorers), metrics.roc_auc_score(labels, margins)]
    match = re.fullmatch(r"accuracy (.*), precision (.*), recall (.*), AUC (.*) \(60 labelled rows\)\n", result.err)
    assert list(map(float, match.groups())) == pytest.approx(scores, rel=1e-5)


def test_trained_weights_match_cpp_tool(run_command, golden_directory):
    """The random draws differ, so the weights agree only as far as 100,000 steps converge."""
    result = run_command(
        "sofia-ml", "--random_seed", 1, "--dimensionality", 8, stdin=(golden_directory / "rows.libsvm").read_bytes()
    )
    expected = [*np.loadtxt(golden_directory / "weights.txt"), 0, 0]
    np.testing.assert_allclose(np.array(result.out.split(" "), float), expected, atol=0.03)


@pytest.mark.parametrize("hashing", [(), ("--hash_mask_bits", 8)])
def test_pipe_file_and_saved_model_give_equal_results(run_command, golden_directory, tmp_path, hashing):
    rows, flags = golden_directory / "rows.libsvm", ("--random_seed", 3, "--training_objective", *hashing)
    files = ("--training_file", rows, "--test_file", rows, "--model_out", "model.gz", "--results_file", "results")
    from_files = run_command("sofia-ml", *files, *flags, "--threads", 1)
    assert re.fullmatch(
        r"Value of objective function on training data after 100000 iterations: 0\.\d+\n", from_files.out
    )
    pipes = "--training_file", "-", "--test_file", "-", "--results_file", "-"
    piped = run_command("sofia-ml", *pipes, *flags, "--quiet", stdin=rows.read_bytes())
    loaded = run_command("sofia-ml", "--model_in", "model.gz", "--test_file", rows, "--results_file", "-")
    assert piped.out == loaded.out == (tmp_path / "results").read_text()
    assert piped.err == from_files.out


def test_malformed_and_unlabelled_rows_keep_output_lines(run_command, tmp_path):
    (tmp_path / "model").write_text("1 2 3 \n")
    command = "sofia-ml", "--model_in", "model", "--test_file", "-", "--results_file", "-", "--max_bad_rows", 1
    rows = "+1 qid:4 1:1 9:5 # note\n1 1:x\n2:1\n0 qid:4\n"
    result = run_command(*command, stdin=rows)
    assert result.out == "3\t+1\n?\t?\n4\t?\n1\t0\n"
    assert "feature 9" in result.err and "NDCG 1, NDCG@10 1 (2 labelled rows)" in result.err
    assert run_command(*command, "--no_bias_term", stdin=rows).out == "2\t+1\n?\t?\n3\t?\n0\t0\n"


def test_failed_run_preserves_existing_model_file(run_failing_command, tmp_path):
    (tmp_path / "model").write_text("kept")
    (tmp_path / "test").write_text("1 0:1\n")
    for rows, flags, message in (
        ("1 1:1\n1 1:2\n", "", "one class only"),
        ("1 qid:1 1:1\n2 qid:2 1:2\n", "--loop_type rank", "no pair to rank"),
        ("1 1:1\n-1 5:2\n", "--dimensionality 5", "at least 6 for index 5"),
        ("1 1:1\n-1 5:2\n", "--training_file - --test_file test", "test:1: feature 0 is the bias"),
    ):
        assert message in run_failing_command("sofia-ml", "--model_out", "model", *flags.split(), stdin=rows)
    assert (tmp_path / "model").read_text() == "kept"


def test_invalid_flags_and_model_files_are_rejected(run_failing_command, golden_directory):
    for flags in "--learner_type svm", "--lambda 0", "--test_file a", "--results_file a":
        run_failing_command("sofia-ml", *flags.split(), status=2)
    assert "one line of weights" in run_failing_command("sofia-ml", "--model_in", golden_directory / "centers.txt")
