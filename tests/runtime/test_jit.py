"""The kernel cache and compiler, tested in new processes on kernels that the tests define."""

import os
import pty
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

from sofia_py.rows.matrix import _scatter_entries

pytestmark = pytest.mark.slow  # Nearly every test compiles from cold.

KERNELS = """
from sofia_py.runtime.jit.array_types import Doubles
from sofia_py.runtime.jit.decorators import kernel
from callee import scale_value

@kernel()
def sum_values(values: Doubles, count: int) -> float:
    result = 0.0
    for i in range(count):
        result += scale_value(values[i])
    return result

@kernel()
def increment_value(x: int) -> int:
    return x + 1
"""
CALLEE = """
from sofia_py.runtime.jit.decorators import inline, intrinsic
from operation import combine_values
FACTOR = 2

@intrinsic
def double_value(_, x):
    def generate_ir(context, builder, signature, values):
        return combine_values(builder, values[0])
    return x(x), generate_ir

@inline
def scale_value(x): return FACTOR * double_value(x) + 0
"""
OPERATION = "def combine_values(builder, value): return builder.fadd(value, value)"
PROGRAM = """
import logging, os, sys
import numpy as np
from sofia_py.runtime.jit import cache, decorators
import kernels

logging.basicConfig()
exec(os.environ.get("SETUP_CODE", ""))
if "key" in sys.argv:
    sys.exit(print(kernels.sum_values.cache_key))
result = kernels.sum_values(np.arange(4.0), 4 + ("overrun" in sys.argv))
mode = "compiled" if "sofia_py.runtime.jit.compiler_pool" in sys.modules else "cached"
if "numba" in sys.modules:
    mode = "fallback"
print(result, mode)
if "wait" in sys.argv:
    input()
"""
FILES = {"kernels": KERNELS, "callee": CALLEE, "operation": OPERATION, "program": PROGRAM}


def make_launcher(directory):
    for name, text in FILES.items():
        (directory / f"{name}.py").write_text(text)

    def start_program(*arguments, **variables):
        environment = os.environ | {"SOFIA_CACHE": str(directory / "cache")} | variables
        command = [sys.executable, "-B", "program.py", *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=directory, env=environment, text=True, **pipes)

    return start_program


def read_output(process):
    return process.communicate()[0].strip()


def list_cache_entries(directory):
    return sorted(directory.glob("kernels/[!.]*"))


@pytest.fixture
def start_program(tmp_path):
    return make_launcher(tmp_path)


@pytest.fixture(scope="module")
def initial_cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    start_program = make_launcher(directory)
    assert [read_output(process).split()[0] for process in [start_program(), start_program(), start_program()]] == [
        "24.0"
    ] * 3
    return directory / "cache"


@pytest.fixture
def warm_cache(initial_cache, tmp_path):
    return shutil.copytree(initial_cache, tmp_path / "cache")


def test_concurrent_cold_starts_create_one_entry_that_loads_without_numba(start_program, warm_cache):
    assert read_output(start_program()) == "24.0 cached"
    assert read_output(start_program(NUMBA_NUM_THREADS="3")) == "24.0 cached"
    (entry,) = list_cache_entries(warm_cache)
    assert [path.stat().st_mode & 0o022 for path in (entry, entry.parent)] == [0, 0]


def test_source_or_cpu_change_alters_cache_key(start_program, warm_cache, tmp_path):
    keys = [read_output(start_program("key")), read_output(start_program("key", NUMBA_CPU_NAME="generic"))]
    for name, old, new in ("callee", "= 2", "= 3"), ("callee", "+ 0", "+ 1"), ("operation", "fadd", "fmul"):
        path = tmp_path / f"{name}.py"
        path.write_text(path.read_text().replace(old, new))
        keys.append(read_output(start_program("key")))
    assert len(set(keys)) == 5
    assert read_output(start_program()) == "46.0 compiled"


def test_corrupt_entry_is_recompiled(start_program, warm_cache):
    (entry,) = list_cache_entries(warm_cache)
    entry.write_bytes(entry.read_bytes()[:-200] + bytes(200))
    assert [read_output(start_program()), read_output(start_program())] == ["24.0 compiled", "24.0 cached"]


def test_world_writable_directory_is_not_trusted(start_program, warm_cache):
    (warm_cache / "kernels").chmod(0o777)
    assert read_output(start_program()).endswith("set SOFIA_CACHE\n24.0 compiled")


def test_world_writable_entry_is_not_trusted(start_program, warm_cache):
    setup_code = "print(bool(cache.read_cached_code(kernels.sum_values.cache_key)))"
    assert read_output(start_program("key", SETUP_CODE=setup_code)).startswith("True")
    list_cache_entries(warm_cache)[0].chmod(0o666)
    assert read_output(start_program("key", SETUP_CODE=setup_code)).startswith("False")


def test_kernel_compiles_without_writable_cache(start_program):
    assert read_output(start_program(SOFIA_CACHE="/dev/null/cache")).endswith("24.0 compiled")


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_user_without_home_reads_root_cache_and_writes_to_tmpdir(start_program, initial_cache):
    with tempfile.TemporaryDirectory() as name:  # Other users cannot access pytest's directories.
        directory = Path(name)
        directory.chmod(0o1777)
        shutil.copytree(initial_cache, directory / "image")
        switch_user_code = (
            "import platformdirs, pwd; key = kernels.sum_values.cache_key; os.setuid(54321); del os.environ['HOME'];"
            "print(bool(cache.read_cached_code(key)), cache.find_writable_cache())"
        )
        variables = {"SOFIA_CACHE": f"{name}/image", "TMPDIR": name, "HOME": name, "XDG_CACHE_HOME": ""}
        output_text = read_output(start_program("key", SETUP_CODE=switch_user_code, **variables))
        assert output_text.startswith(f"True {name}/sofia-py-54321/kernels\n")
        os.chown(list_cache_entries(directory / "image")[0], 12345, -1)
        assert read_output(start_program("key", SETUP_CODE=switch_user_code, **variables)).startswith("False")


@pytest.mark.parametrize(
    "setup_code",
    [
        "cache.write_cached_code(kernels.sum_values.cache_key, b'not object code')",
        "sys.executable = '/bin/false'",  # As when a new numba crashes the compiler.
    ],
    ids=["linking", "compiling"],
)
def test_numba_fallback_runs_when_object_code_fails(start_program, setup_code):
    assert read_output(start_program(SETUP_CODE=setup_code)).endswith("on every run\n24.0 fallback")


def test_numba_fallback_gives_identical_tool_output(run_command, sample_directory, tmp_path):
    program = "import sys; sys.executable = '/bin/false'; from sofia_py.cli.libsvm2vw import main; main()"
    rows = sample_directory / "arm.test.libsvm"
    fallback = run_command(sys.executable, "-c", program, rows, env={"SOFIA_CACHE": str(tmp_path)})
    assert "numba fallback" in fallback.err
    assert fallback.stdout == run_command("libsvm2vw", rows).stdout


@pytest.mark.skipif(
    os.path.realpath("/proc/self/exe") != os.path.realpath(sys.executable), reason="needs Linux, and no emulator"
)
def test_kernel_compiles_when_sys_executable_is_missing(start_program):
    assert read_output(start_program(SETUP_CODE="sys.executable += '-gone'")) == "24.0 compiled"


def test_compiler_that_fails_self_test_is_not_used(start_program, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'on-demand' in sys.orig_argv:\n"
        "    from llvmlite.ir import IRBuilder\n"
        "    IRBuilder.fmul = IRBuilder.fadd\n"
    )
    assert read_output(start_program()).endswith("24.0 fallback")
    assert list_cache_entries(tmp_path / "cache") == []


def test_second_thread_enables_speculative_compilation(start_program, tmp_path):
    process = start_program("wait", SETUP_CODE="decorators.compile_thread_count = 2")
    for _ in range(1200):
        if list(tmp_path.glob("cache/kernels/increment_value-" + "?" * 32)):
            break
        time.sleep(0.1)
    assert process.communicate("\n")[0] == "24.0 compiled\n"
    assert [entry.name.split("-")[0] for entry in list_cache_entries(tmp_path / "cache")] == [
        "increment_value",
        "sum_values",
    ]


def test_terminal_displays_compilation_notice(tmp_path):
    master_fd, slave_fd = pty.openpty()
    environment = os.environ | {"SOFIA_CACHE": str(tmp_path)}
    (tmp_path / "rows").write_text("1 1:1\n")
    with subprocess.Popen(["libsvm2vw", tmp_path / "rows"], stderr=slave_fd, env=environment) as tool:
        os.close(slave_fd)
        output_text = os.read(master_fd, 200)
        tool.terminate()
    os.close(master_fd)
    assert output_text.startswith(b"libsvm2vw: compiling")


def test_compile_flag_fills_cache_for_every_tool(run_command, sample_directory):
    assert "kernels are ready" in run_command("sofia-predict", "--compile").err
    imports = run_command("libsvm2vw", sample_directory / "arm.test.libsvm", env={"PYTHONPROFILEIMPORTTIME": "1"}).err
    assert "jit.cache" in imports
    assert "jit.compiler_pool" not in imports
    assert "SOFIA_CACHE" in run_command("sofia-images", "--compile", env={"SOFIA_CACHE": "/dev/null/x"}, status=1).err


def test_bounds_check_detects_out_of_range_index(start_program):
    assert read_output(start_program("overrun", NUMBA_BOUNDSCHECK="1")).endswith(
        "IndexError: sum_values: array index out of bounds"
    )


def test_kernel_rejects_wrong_dtype_rank_or_layout():
    arguments = np.zeros(1, np.int64), np.zeros(0, np.uint32), np.zeros(0, np.float32)
    for invalid_array in np.zeros((2, 2)), np.zeros(2, np.float32), np.zeros((2, 4), np.float32)[:, ::2]:
        with pytest.raises(TypeError, match="dense must be contiguous 2-D float32"):
            _scatter_entries(*arguments, invalid_array)
