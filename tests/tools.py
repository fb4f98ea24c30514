"""Helpers shared by all tests. Tools run in the test's process, which saves starting Python and NumPy each time."""

import configparser
import gc
import os
import re
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest

from sofia_py.runtime.jit.cpu import CPU_FEATURES
from sofia_py.runtime.progress import log

ROOT = Path(__file__).parents[1]
EXAMPLE_PATTERN = re.compile(r"(?ms)^```(sh|python)\n(.*?)^```$")


@cache
def load_commands():
    """Return each tool's click command, by name."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    scripts = (line.split(" = ") for line in setup["options.entry_points"]["console_scripts"].strip().splitlines())
    return {name: import_module(target.partition(":")[0]).main for name, target in scripts}


def require_vw():
    """Skip the current test unless Vowpal Wabbit's Python package is installed."""
    if find_spec("vowpalwabbit") is None:
        pytest.skip("Vowpal Wabbit is not installed: it has no wheel for this Python or platform")


def import_vw():
    """Return the `vowpalwabbit` module, or skip the current test if it cannot run in this process."""
    require_vw()
    if CPU_FEATURES.get("avx2") is False:
        pytest.skip("Vowpal Wabbit's wheel for x86 needs AVX2")
    return import_module("vowpalwabbit")


def run_markdown_examples(run_command, directory, markdown):
    """Run the `sh` and `python` blocks of `markdown` in order, with the sample data linked into `directory`."""
    (directory / "data").symlink_to(ROOT / "data")
    for language, code in EXAMPLE_PATTERN.findall(markdown):
        interpreter = ["bash", "-euo", "pipefail"] if language == "sh" else [sys.executable]
        run_command(*interpreter, "-c", code)


def run_in_process(command, stdin, working_directory):
    """Run a tool and return a `CompletedProcess`. Tools use descriptors 0 to 2 directly, so those become pipes."""
    main = load_commands()[command[0]]
    (in_read, in_write), (out_read, out_write), (err_read, err_write) = os.pipe(), os.pipe(), os.pipe()
    with ThreadPoolExecutor(3) as executor:
        executor.submit(_write_pipe, in_write, stdin)
        stdout, stderr = executor.submit(_read_pipe, out_read), executor.submit(_read_pipe, err_read)
        with (
            _redirect_stream("stdin", 0, in_read),
            _redirect_stream("stdout", 1, out_write),
            _redirect_stream("stderr", 2, err_write),
            _isolate_interpreter_state(),
            chdir(working_directory),
        ):
            try:
                main(command[1:])
            except SystemExit as system_exit:
                status = system_exit.code
    return subprocess.CompletedProcess(command, status, stdout.result(), stderr.result())


def _write_pipe(descriptor, data):
    with suppress(BrokenPipeError), open(descriptor, "wb") as pipe:
        pipe.write(data)


def _read_pipe(descriptor):
    with open(descriptor, "rb") as pipe:
        return pipe.read()


@contextmanager
def _redirect_stream(name, descriptor, pipe):
    saved_descriptor = os.dup(descriptor)
    os.dup2(pipe, descriptor)
    os.close(pipe)
    mode, errors = "w" if descriptor else "r", "backslashreplace" if descriptor == 2 else "surrogateescape"
    try:
        with open(descriptor, mode, errors=errors, closefd=False) as stream, patch.object(sys, name, stream):
            yield
    finally:
        os.dup2(saved_descriptor, descriptor)
        os.close(saved_descriptor)


@contextmanager
def _isolate_interpreter_state():
    """Suspend pytest's warning capture, and restore the signal, logging and collector state that a tool changes."""
    with ExitStack() as exit_stack:
        for signal_number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            exit_stack.callback(signal.signal, signal_number, signal.getsignal(signal_number))
        exit_stack.callback(gc.unfreeze)
        exit_stack.callback(log.setLevel, log.level)
        exit_stack.enter_context(patch.multiple(log, handlers=log.handlers, propagate=log.propagate))
        exit_stack.enter_context(patch.object(sys, "unraisablehook", sys.__unraisablehook__))
        exit_stack.enter_context(patch.dict(os.environ))
        # Users never see library warnings, but tests should, since they often indicate a bug.
        exit_stack.enter_context(patch.object(sys, "warnoptions", ["default"]))
        exit_stack.enter_context(warnings.catch_warnings(action="default"))
        for category in DeprecationWarning, PendingDeprecationWarning, ResourceWarning:
            warnings.simplefilter("ignore", category)
        warnings.showwarning = lambda *details: sys.stderr.write(warnings.formatwarning(*details[:4]))
        yield
