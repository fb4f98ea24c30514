import sys

import numpy as np

VW = sys.executable, "-m", "vowpalwabbit", "--quiet", "-d", "/dev/stdin"


def test_second_argument_ending_in_vw_is_the_output(run_command, tmp_path):
    (tmp_path / "a").write_text("0 1:0.5\n")
    assert run_command("libsvm2vw", "a", "b.vw", "--labels", "binary", "--namespace", "x").out == ""
    assert (tmp_path / "b.vw").read_text() == "-1 |x 1:0.5\n"
    assert run_command("libsvm2vw", "a", "a").out == "0 |n 1:0.5\n" * 2


def test_large_indices_warn_about_hash_bits(run_command):
    assert run_command("libsvm2vw", stdin="1 1:1 262143:1\n").err == ""
    assert "-b 19" in run_command("libsvm2vw", stdin="1 1:1 262144:1\n1 1:1\n").err


def test_invalid_label_error_has_file_line_number(run_failing_command):
    message = run_failing_command("libsvm2vw", "--labels", "multiclass", stdin="1 1:0.123456\n" * 200_000 + "0 1:1\n")
    assert message.startswith('<stdin>:200001: label "0"') and "--first-label" in message


def test_vw_predicts_one_line_per_converted_row(run_command, tmp_path):
    rows = "# two rows teach it\n" + "1 qid:3 1:1 # a|b\n\n0 2:1\n" * 50 + "?\n 1:1\n 2:1\n"
    converted = run_command("libsvm2vw", "--labels", "binary", stdin=rows).stdout
    run_command(*VW, "--loss_function", "logistic", "--link", "logistic", "-p", "p", stdin=converted)
    probabilities = np.loadtxt(tmp_path / "p")
    assert len(probabilities) == 103 and probabilities[-2] > 0.8 and probabilities[-1] < 0.2


def test_vw_learns_converted_multiclass_labels(run_command, sample_directory, tmp_path):
    files = sample_directory / "digits.train.libsvm", sample_directory / "digits.test.libsvm"
    converted = run_command("libsvm2vw", *files, "--labels", "multiclass", "--first-label", 0).stdout
    run_command(*VW, "--oaa", 10, "-p", "p", stdin=converted)
    digits = [int(line[0]) for line in files[1].read_text().splitlines()]
    assert (np.loadtxt(tmp_path / "p")[-500:] - 1 == digits).mean() > 0.8


def test_map_to_vw_equals_map_piped_to_libsvm2vw(run_command, sample_directory, tmp_path):
    rows, style = sample_directory / "digits.test.libsvm", ["--labels", "multiclass", "--first-label", 0]
    run_command("sofia-kmeans", "--training_file", rows, "--k", 20, "--random_seed", 1, "--model_out", "model")
    mapping = "sofia-map", "model", rows, "--gamma", 6
    piped = run_command("libsvm2vw", *style, stdin=run_command(*mapping).stdout).stdout
    assert run_command(*mapping, "--to", "vw", *style).stdout == piped and piped.count(b"\n") == 500


def test_hash_bits_warning_accounts_for_class_count(run_command, tmp_path):
    rows, multiclass = "0 1:1\n4 32769:1\n" * 20, ("--labels", "multiclass", "--first-label", 0)
    converted = run_command("libsvm2vw", *multiclass, stdin=rows)
    assert "-b 19 for --oaa 5" in converted.err
    for bits, separates_classes in (18, False), (19, True):
        run_command(*VW, "--oaa", 5, "-b", bits, "-p", "p", stdin=converted.stdout)
        assert (np.loadtxt(tmp_path / "p")[-2:].tolist() == [1, 5]) == separates_classes
    assert run_command("libsvm2vw", *multiclass, stdin=rows.replace("4 ", "3 ")).err == ""
    assert "-b 19 for --oaa 5" in run_command("libsvm2vw", stdin="1 1:1\n5 32769:1\n").err
    assert run_command("libsvm2vw", stdin="1.5 1:1\n5 32769:1\n").err == ""
    np.save(tmp_path / "centres.npy", np.arange(600.0)[:, None])
    mapping = "sofia-map", "centres.npy", "--encoder", "nearest", "--to", "vw"
    assert "-b 19 for --oaa 300" in run_command(*mapping, stdin="300 1:1\n" + "1 1:1\n" * 5000).err
