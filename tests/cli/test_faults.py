"""Handling of I/O errors, signals and resource limits, tested on three tools that share only the common code."""

import gzip
import os
import pty
import select
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

ROWS = b"".join(b"%d 1:%d 2:0.5\n" % (index % 2, index) for index in range(1000))
COMMAND_TEMPLATES = {
    "libsvm2vw": "libsvm2vw {rows} -o {out}",
    "sofia-map": "sofia-map model {rows} --gamma 1e-4 -o {out}",
    "sofia-kmeans": "sofia-kmeans --model_in model --test_file {rows} --cluster_assignments_out {out}",
}
DENSE_ENCODER_FLAGS = "--encoder", "omp", "--memory", "100G"
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, /proc or ulimit -v")


@pytest.fixture(autouse=True)
def input_files(tmp_path):
    for name, data in {"model": b"0 0 0\n0 500 1\n", "rows": ROWS, "out": b"old"}.items():
        (tmp_path / name).write_bytes(data)


@pytest.fixture(params=COMMAND_TEMPLATES)
def make_command(request):
    return lambda rows="rows", out="out": COMMAND_TEMPLATES[request.param].format(rows=rows, out=out).split()


@pytest.fixture
def start_process(tmp_path):
    started = []

    def spawn_process(*command):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        # A background process ignores SIGINT, and its children would inherit that.
        previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        started.append(subprocess.Popen([*command, "--quiet"], cwd=tmp_path, bufsize=0, **pipes))
        signal.signal(signal.SIGINT, previous_handler)
        return started[-1]

    yield spawn_process
    for process in started:
        with process:
            process.kill()


def apply_ulimit(limit, *command):
    return "bash", "-c", f'ulimit {limit}; exec "$@"', "-", *command


def assert_files_unchanged(tmp_path, *extra_names):
    assert sorted(os.listdir(tmp_path)) == sorted(["model", "rows", "out", *extra_names])
    assert (tmp_path / "out").read_bytes() == b"old"


def write_until_blocked(process, max_bytes):
    """Write rows until the process stops reading or `max_bytes` is reached, and return the number of bytes written."""
    os.set_blocking(process.stdin.fileno(), False)
    written_bytes = 0
    while written_bytes < max_bytes:
        if select.select([], [process.stdin], [], 1)[1]:
            written_bytes += process.stdin.write(ROWS[written_bytes % len(ROWS) :]) or 0
        elif select.select([process.stdout], [], [], 0)[0] or process.poll() is not None:
            break
    return written_bytes


def test_bad_row_reports_one_line_and_preserves_output(make_command, run_failing_command, tmp_path):
    (tmp_path / "rows").write_bytes(ROWS * 200 + b"1 4:1.2.3\n")
    assert run_failing_command(*make_command()) == 'rows:200001: value "1.2.3" of feature 4 is not a number'
    assert_files_unchanged(tmp_path)


def test_truncated_gzip_is_rejected(make_command, run_failing_command, tmp_path):
    (tmp_path / "rows.gz").write_bytes(gzip.compress(ROWS * 200)[:-9])
    assert run_failing_command(*make_command("rows.gz")) == "rows.gz: cannot be read: the compressed file is truncated"
    assert_files_unchanged(tmp_path, "rows.gz")


def test_invalid_paths_are_reported(make_command, run_failing_command, tmp_path):
    assert run_failing_command(*make_command(rows="absent")) == "absent: No such file or directory"
    assert run_failing_command(*make_command(out="absent/out")) == "absent/out: No such file or directory"
    assert "./rows is also an input" in run_failing_command(*make_command(out="./rows"), status=2)
    assert (tmp_path / "rows").read_bytes() == ROWS
    assert_files_unchanged(tmp_path)


def test_output_cannot_overwrite_input_or_model(run_failing_command):
    assert "is also an input" in run_failing_command("bash", "-c", 'libsvm2vw "$0" < rows >> rows', status=2)
    assert "is also an input" in run_failing_command("sofia-map", "model", "rows", "-o", "model", status=2)


@requires_linux
def test_full_disk_is_reported(make_command, run_failing_command, tmp_path):
    assert run_failing_command(*make_command(out="/dev/full")) == "/dev/full: No space left on device"
    assert run_failing_command(*apply_ulimit("-f 1", *make_command())) == "out: File too large"
    assert_files_unchanged(tmp_path)


@requires_linux
def test_full_disk_is_reported_for_compressed_npy_and_spool_files(run_failing_command, tmp_path):
    for name in "a.gz", "a.zst", "a.npy":
        assert (
            run_failing_command(*apply_ulimit("-f 1", "sofia-map", "model", "rows", "-o", name))
            == f"{name}: File too large"
        )
    command = "sofia-kmeans", "--k", 2, "--objective_after_training"
    assert "set TMPDIR" in run_failing_command(*apply_ulimit("-f 1", *command), stdin=ROWS[:2000].rpartition(b"\n")[0])
    assert_files_unchanged(tmp_path)


@requires_linux
def test_failed_output_preserves_other_outputs(run_failing_command, tmp_path):
    command = COMMAND_TEMPLATES["sofia-kmeans"].format(rows="rows", out="out").split()
    assert "No space left" in run_failing_command(*command, "--model_out", "/dev/full")
    assert_files_unchanged(tmp_path)


@requires_linux
@pytest.mark.parametrize(
    "command",
    [
        "sofia-fit rows --encoder none -o out --json",
        "sofia-kmeans --k 2 --training_file rows --model_out out --objective_after_training",
        "sofia-ml --training_file rows --model_out out --training_objective --iterations 0",
        "sofia-dict rows --k 2 -o out --plot -",
        "sofia-map model rows --gamma 1 --save out",
    ],
)
def test_stdout_failure_preserves_model_file(run_failing_command, tmp_path, command):
    assert "No space left" in run_failing_command("bash", "-c", f'{command} "$@" > /dev/full', "-")
    assert_files_unchanged(tmp_path)


@requires_linux
def test_compressor_close_failure_preserves_outputs(run_failing_command, tmp_path):
    """The assignments are complete before the model's last bytes are written."""
    np.save(tmp_path / "many.npy", np.random.default_rng(0).random((900, 2), np.float32))
    command = "sofia-kmeans --model_in many.npy --model_out a.xz --test_file - --cluster_assignments_out out"
    assert run_failing_command(*apply_ulimit("-f 1", *command.split()), stdin="1 1:1\n") == "a.xz: File too large"
    assert_files_unchanged(tmp_path, "many.npy")


def test_library_warnings_are_suppressed(run_command, tmp_path):
    """matplotlib warns because its default font has no Japanese glyphs."""
    (tmp_path / "a.csv").write_text("面積,家賃\n1,2\n3,1\n5,7\n", "utf-8")
    command = "sofia-kmeans", "a.csv", "--k", 2, "--model_out", "a.npz", "--plot", "a.png", "--quiet"
    assert run_command(*command, env={"PYTHONWARNINGS": ""}).err == ""


def test_plot_rejects_input_without_columns(run_failing_command):
    assert "at least 1 feature" in run_failing_command("sofia-kmeans", "--k", 1, "--plot", "a.png", stdin="1\n2\n")


def test_internal_error_shows_traceback_only_in_dev_mode(run_failing_command, tmp_path):
    program = (
        "import sofia_py.io.file_source as f; del f.ParseErrorTracker; from sofia_py.cli.libsvm2vw import main; main()"
    )
    command = sys.executable, "-c", program, "rows", "-o", "out"
    assert "internal error (NameError" in run_failing_command(*command, status=70)
    assert b"Traceback" in subprocess.run([command[0], "-Xdev", *command[1:]], cwd=tmp_path, stderr=-1).stderr
    assert_files_unchanged(tmp_path)


def test_missing_tmpdir_is_reported(run_failing_command):
    command = "sofia-kmeans", "--k", 2, "--objective_after_training"
    assert run_failing_command(*command, stdin=ROWS, env={"TMPDIR": "absent"}).startswith("absent: No such file")


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("0 0 0\n0 500 1", "sofia-map cut rows --gamma 1e-4"),
        ("0 1:1\n1 1:500", "sofia-map cut rows --gamma 1e-4"),
        ("0 1 2", "sofia-ml --model_in cut --test_file rows"),
    ],
)
def test_text_model_without_final_newline_warns(run_command, tmp_path, text, command):
    for ending, warning_count in ("", 1), ("\n", 0):
        (tmp_path / "cut").write_text(text + ending)
        assert run_command(*command.split()).err.count("cut: the last line has no newline") == warning_count


def test_truncated_archive_is_rejected(run_command, run_failing_command, tmp_path):
    run_command("sofia-kmeans", "--model_in", "model", "--model_out", "a.npz")
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes()[:-30])
    assert run_failing_command("sofia-map", "a.npz", "rows", "-o", "out").startswith("a.npz: the model is corrupt")
    assert_files_unchanged(tmp_path, "a.npz")


def test_output_can_be_device_fifo_or_symlink(make_command, run_command, start_process, tmp_path):
    expected = run_command(*make_command(out="-")).stdout
    assert expected.count(b"\n") == 1000
    assert run_command(*make_command(out="/dev/null")).stdout == b""
    run_command("bash", "-c", '"$@" >> out', "-", *make_command(out="/dev/stdout"))
    assert (tmp_path / "out").read_bytes() == b"old" + expected
    (tmp_path / "link").symlink_to("out")
    run_command(*make_command(out="link"))
    assert (tmp_path / "link").is_symlink() and (tmp_path / "out").read_bytes() == expected
    os.mkfifo(tmp_path / "fifo")
    process = start_process(*make_command(out="fifo"))
    assert (tmp_path / "fifo").read_bytes() == expected and process.wait() == 0


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM, pytest.param(signal.SIGKILL, marks=requires_linux)]
)
def test_signal_removes_temporary_files(start_process, tmp_path, monkeypatch, signal_number):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    process = start_process("sofia-kmeans", "--k", "2", "--opt_type", "batch_kmeans", "--model_out", "out")
    write_until_blocked(process, 8 << 20)
    process.send_signal(signal_number)
    assert process.wait(60) == -signal_number and process.stderr.read() == b""
    assert_files_unchanged(tmp_path)


def test_closed_pipe_exits_silently_with_sigpipe(make_command, start_process, tmp_path):
    (tmp_path / "rows").write_bytes(ROWS * 600)
    process = start_process(*make_command(out="-"))
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(60) == -signal.SIGPIPE and process.stderr.read() == b""


def test_blocked_output_applies_backpressure_and_allows_sigint(make_command, start_process):
    process = start_process(*make_command("-", "-"), "--threads", "2")
    assert write_until_blocked(process, 64 << 20) < 16 << 20
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == -signal.SIGINT


def test_line_buffered_flushes_every_row(make_command, start_process, run_command):
    lines = ROWS.splitlines(keepends=True)[:3]
    expected = run_command(*make_command("-", "-"), stdin=b"".join(lines)).stdout.splitlines(keepends=True)
    process = start_process(*make_command("-", "-"), "--line-buffered")
    for line, result in zip(lines, expected, strict=True):
        process.stdin.write(line[:4])
        time.sleep(0.02)
        process.stdin.write(line[4:])
        assert select.select([process.stdout], [], [], 60)[0] and process.stdout.readline() == result
    process.stdin.close()
    assert process.wait(60) == 0


@pytest.mark.parametrize("command", ["libsvm2vw", "sofia-map model", "sofia-kmeans --k 2"])
def test_terminal_stdin_prints_usage(tmp_path, command):
    terminal = pty.openpty()
    result = subprocess.run(command.split(), stdin=terminal[1], capture_output=True, cwd=tmp_path, timeout=60)
    for descriptor in terminal:
        os.close(descriptor)
    assert result.returncode == 2 and result.stderr.startswith(b"Usage:") and b"Example:" in result.stderr


def test_closed_standard_stream_is_reported(run_failing_command):
    assert "Bad file descriptor" in run_failing_command("bash", "-c", 'libsvm2vw "$0" <&-')
    assert "Bad file descriptor" in run_failing_command("bash", "-c", 'libsvm2vw "$0" rows >&-')


def limit_address_space(*command):
    """Return `command` limited to 1 GB of address space and two threads."""
    return *apply_ulimit("-v 1000000", *command), "--threads", 2


@requires_linux
def test_unbounded_line_is_rejected(make_command, run_failing_command):
    assert "exceeds the limit of 256 MiB" in run_failing_command(*limit_address_space(*make_command("/dev/zero")))


@requires_linux
def test_large_indices_fit_in_limited_memory(run_command, run_failing_command, tmp_path):
    (tmp_path / "rows").write_text("1 4294967295:1\n2 7:3 4000000000:4\n")
    train = "sofia-kmeans", "--training_file", "rows", "--k", 2, "--model_out"
    message = run_failing_command(*limit_address_space(*train, "centres.txt"))
    assert "2 × 4294967296 values exceeds the limit of 268435456" in message and ".npz" in message
    run_command(*limit_address_space(*train, "centres.npz"))
    mapped = run_command(*limit_address_space("sofia-map", "centres.npz", "rows", "--encoder", "squared-distance")).out
    assert mapped in ("1 1:26\n2 2:26\n", "1 2:26\n2 1:26\n")
    assert "exceeds the limit of 4294967295" in run_failing_command(
        *limit_address_space("libsvm2vw"), stdin="1 4294967296:1\n"
    )


@requires_linux
def test_oversized_model_is_rejected_before_allocation(run_failing_command, tmp_path):
    (tmp_path / "wide").write_text("".join(f"0 {index}:1 {index + 1}:1\n" for index in range(0, 60_000, 2)))
    expected_message = "30000 vectors × 60000 columns exceeds the limit of 1073741824"
    # Sparse centres would fit, so these commands use methods that need dense centres.
    assert expected_message in run_failing_command(
        *limit_address_space("sofia-map", "wide", "rows", *DENSE_ENCODER_FLAGS)
    )
    assert expected_message in run_failing_command(
        *limit_address_space("sofia-kmeans", "wide", "--k", 30_000, "--opt_type", "batch_kmeans", "-o", "a.npz")
    )


@requires_linux
@pytest.mark.parametrize(("shape", "expected_message"), [((10**15, 8), "truncated"), ((1, 10**10), "exceed the limit")])
def test_oversized_npy_header_is_rejected(run_failing_command, tmp_path, shape, expected_message):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    assert expected_message in run_failing_command(*limit_address_space("libsvm2vw", "a.npy"))


@requires_linux
def test_out_of_memory_is_reported(run_failing_command, tmp_path):
    (tmp_path / "wide").write_text("".join(f"0 {index}:1\n" for index in range(30_000)))
    assert "out of memory" in run_failing_command(
        *limit_address_space("sofia-map", "wide", "rows", *DENSE_ENCODER_FLAGS, "-o", "out")
    )
    assert_files_unchanged(tmp_path, "wide")
