"""Signal handling while a tool is still importing its modules."""

import signal
import sys

import pytest

# A sitecustomize module that sends SIGINT when the import of `module` begins.
SITECUSTOMIZE = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(
    lambda event, details: event == "import" and details[0] == {module!r} and os.kill(os.getpid(), signal.SIGINT)
)
"""


@pytest.mark.parametrize("module", ["click", "sofia_py.cli.tool", "numpy", "numpy._core._exceptions", "llvmlite"])
def test_sigint_during_import_prints_nothing(run_command, sample_directory, tmp_path, monkeypatch, module):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE.format(module=module))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    result = run_command("libsvm2vw", sample_directory / "arm.test.libsvm", "-o", "out", status=-signal.SIGINT)
    assert result.err == ""
    assert not (tmp_path / "out").exists()


def test_tool_imports_outside_main_thread(run_command):
    """Dask workers import the tools outside the main thread, where signal handlers cannot be set."""
    program = "import threading; threading.Thread(target=__import__, args=['sofia_py.cli.kmeans']).start()"
    hook = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    assert run_command(sys.executable, "-c", f"{hook}; {program}").err == ""
