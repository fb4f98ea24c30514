"""The csv2libsvm command."""

import gzip
import select
import subprocess

import numpy as np


def test_pipe_file_and_schema_give_same_rows(run_command, sample_directory, tmp_path):
    flags = "--label", "price", "--id", "id", "--schema", "columns.json", "--list-columns"
    text = (sample_directory / "flats.csv").read_bytes()
    piped = run_command("csv2libsvm", *flags, stdin=gzip.compress(text))
    assert piped.out.startswith("565000 1:19775 3:1 5:134.3 6:5 7:4 8:1 # F001\n")
    assert '"Harbour", "Old Town", "Riverside"' in piped.err
    assert run_command("csv2libsvm", sample_directory / "flats.csv", *flags, "-o", "rows.gz", "--quiet").err == ""
    assert gzip.decompress((tmp_path / "rows.gz").read_bytes()) == piped.stdout
    assert run_command("libsvm2vw", "rows.gz").out.count("\n") == 200


def test_failed_run_writes_no_output(run_failing_command, tmp_path):
    (tmp_path / "rows").write_text("kept")
    message = run_failing_command("csv2libsvm", "-o", "rows", "--schema", "columns.json", stdin="x,y\n1,2\n3\n")
    assert message.startswith("<stdin>:3: ")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_invalid_flags_exit_with_usage_error(run_failing_command, tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2\n")
    for flags in "-o a.csv", "--label z", "--encoding hex", "--delimiter ab", "--line-buffered":
        run_failing_command("csv2libsvm", "a.csv", *flags.split(), status=2)


def test_npy_matrix_is_read_as_table(run_command, tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1, 0.1, 0], [0, -2, 3]], np.float32))
    assert run_command("csv2libsvm", "a.npy", "--label", "1").out == "1.0 1:0.1\n0.0 1:-2.0 2:3.0\n"


def test_line_buffered_mode_writes_each_row_immediately(run_command, tmp_path):
    run_command("csv2libsvm", "--label", "y", "--schema", "columns.json", stdin="x,y\n1,2\n")
    command = ["csv2libsvm", "--schema", "columns.json", "--line-buffered"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, cwd=tmp_path, bufsize=0) as process:
        for line, row in (b"y,x\n3,4\n", b"3 1:4\n"), (b"5,6\n", b"5 1:6\n"):
            process.stdin.write(line)
            assert select.select([process.stdout], [], [], 60)[0]
            assert process.stdout.readline() == row
    assert process.returncode == 0
