"""A pytest plugin that fails the run unless every kernel was called, as object code."""

import sys

import pytest

from sofia_py.runtime.jit.compiler_pool import import_all_kernels

_FALLBACK_MODULE = "sofia_py.runtime.jit.fallback"
_called = set()  # The kernels that any process has called, plus _FALLBACK_MODULE if any process imported it.


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    _called.update(getattr(node, "workeroutput", {}).get("ran", ()))


def pytest_sessionfinish(session, exitstatus):
    kernels = {
        f"{kernel.__module__}.{kernel.__name__}": kernel
        for kernel in import_all_kernels()
        if kernel.__module__ != "sofia_py.runtime.jit.compiler_process"
    }
    _called.update(
        (name for name, kernel in kernels.items() if kernel.native_function), {_FALLBACK_MODULE} & sys.modules.keys()
    )
    if hasattr(session.config, "workeroutput"):  # This is one of pytest-xdist's workers.
        session.config.workeroutput["ran"] = list(_called)
    elif exitstatus == pytest.ExitCode.OK:
        errors = [f"no test ran {name}" for name in kernels if name not in _called]
        if _FALLBACK_MODULE in _called:
            errors.append("a kernel used the numba fallback")
        print("", *errors or [f"all {len(kernels)} kernels ran"], sep="\n")
        if errors:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
