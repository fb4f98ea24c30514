"""Shards, pipes, compression, matrices and bad rows, through the command-line tools."""

import gzip
import lzma

import numpy as np
import pytest

ASSIGN = "sofia-kmeans", "--model_in", "model", "--cluster_assignments_out", "-", "--test_file"
MAP = "sofia-map", "model", "--encoder", "squared-distance"


@pytest.fixture(autouse=True)
def model(tmp_path):
    (tmp_path / "model").write_text("0 0 0\n0 3 4\n")


def test_output_is_identical_for_files_pipes_shards_and_thread_counts(run_command, sample_directory, tmp_path):
    text = (sample_directory / "digits.train.libsvm").read_bytes() * 8
    (tmp_path / "rows").write_bytes(text)
    train = "sofia-kmeans", "--k", 50, "--random_seed", 1, "--iterations", 50, "--memory", "2M"
    trained = run_command(*train, "--training_file", "rows", "--threads", 1)
    assert "a uniform sample of" in trained.err
    assert run_command(*train, "--threads", 3, stdin=gzip.compress(text, 1)).stdout == trained.stdout

    (tmp_path / "model").write_bytes(trained.stdout)
    mapped = run_command(*MAP, "rows", "--threads", 1).stdout
    assert run_command("bash", "-c", '"$@" <(cat rows)', "-", *MAP, "--threads", 3).stdout == mapped
    lines = text.splitlines(keepends=True)
    for shard_index in range(50):
        (tmp_path / f"{shard_index}.gz").write_bytes(gzip.compress(b"".join(lines[shard_index * 208 :][:208]), 1))
    run_command("libsvm2vw", *(f"{shard_index}.gz" for shard_index in range(50)), "-o", "out.gz")
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == run_command("libsvm2vw", "rows").stdout


def test_bad_rows_get_placeholders_only_in_assignments(run_command):
    rows = "1 1:3 2:4\n2 1:x\n3 1:1 1:1\n4\n"
    assigned = run_command(*ASSIGN, "-", "--max-bad-rows", 2, stdin=rows)
    assert assigned.out == "1\t1\n?\t?\n?\t?\n0\t4\n"
    assert "<stdin>:2: " in assigned.err and "<stdin>:3: " in assigned.err and "2 bad rows" in assigned.err
    assert run_command(*MAP, "--max-bad-rows", 2, stdin=rows).out == "1 1:25\n4 2:25\n"
    assert run_command("libsvm2vw", "--max-bad-rows", 2, stdin=rows).out == "1 |n 1:3 2:4\n4 |n\n"


@pytest.mark.parametrize("rows", ["", "# nothing\n", "oops\n"])
def test_empty_input_maps_to_empty_output_and_fails_training(run_command, run_failing_command, tmp_path, rows):
    assert run_command(*MAP, "--max-bad-rows", 1, stdin=rows).out == ""
    run_command(*MAP, "--max-bad-rows", 1, "-o", "a.npy", stdin=rows)
    assert np.load(tmp_path / "a.npy").shape == (0, 2)
    assert (
        run_failing_command("sofia-kmeans", "--k", 1, "--max-bad-rows", 1, stdin=rows)
        == "<stdin>: no rows to train on; expected at least 1"
    )


def test_map_accepts_rows_narrower_or_wider_than_model(run_command):
    mapped = run_command(*MAP, stdin="7.50 qid:01 1:3 # a\n 2:4 9:1 4000000000:2\n")
    assert mapped.out == "7.50 qid:01 1:9 2:16 # a\n? 1:21 2:14\n"
    assert mapped.err.count("\n") == 1 and "2 columns unknown to the model" in mapped.err


def test_npy_works_as_input_and_seekable_output(run_command, run_failing_command, tmp_path):
    np.save(tmp_path / "a.npy", np.array([[3, 0], [0, 0.5]]))
    assert run_command("libsvm2vw", stdin=(tmp_path / "a.npy").read_bytes()).out == "|n 1:3\n|n 2:0.5\n"
    run_command(*MAP, "a.npy", "-o", "b.npy")
    assert np.load(tmp_path / "b.npy").tolist() == [[9, 16], [0.25, 21.25]]
    for output in "-", "b.npy.gz":
        assert "seekable" in run_failing_command(*MAP, "a.npy", "--to", "npy", "-o", output, status=2)


def test_model_archive_loads_from_pipe(run_command, tmp_path):
    (tmp_path / "rows").write_text("1 1:3\n")
    run_command(*MAP, "--save", "a.npz.xz")
    archive = lzma.decompress((tmp_path / "a.npz.xz").read_bytes())
    assert run_command("sofia-map", "-", "rows", stdin=archive).out == "1 1:9 2:16\n"
