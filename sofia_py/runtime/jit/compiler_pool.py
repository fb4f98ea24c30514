"""Kernel compilation in subprocesses: one compiles on demand, and others compile speculatively.

numba holds the GIL and a global lock, so only processes can compile in parallel. They also isolate the caller from
numba's memory use and crashes.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.cache import NUMBA_ENVIRONMENT, find_writable_cache, read_cached_code
from sofia_py.runtime.jit.definition import KernelDefinition
from sofia_py.runtime.progress import INTERACTIVE_LOG_LEVEL, log, track_progress

# The parser takes as long to compile as half of a tool's other kernels, so more processes would only idle.
_MAX_SPECULATIVE_PROCESSES = 2


def _find_interpreter() -> str:
    """Return the path of this Python, whose `sys.executable` may have been removed or be inaccessible to this user."""
    if not os.access(sys.executable, os.X_OK) and "python" in Path(os.readlink("/proc/self/exe")).name:
        return "/proc/self/exe"
    return sys.executable


class _CompilerProcess:
    """A subprocess that runs `compiler_process.py`. It starts on first use, and exits after an idle timeout."""

    def __init__(self, role: str) -> None:
        self.role, self.requested = role, set[KernelDefinition]()
        self.process: Any = None

    def send_requests(self, kernels: Iterable[KernelDefinition]) -> None:
        """Ask the process to compile `kernels`, starting it if it is not running."""
        if self.process is None or self.process.poll() is not None:
            self.stop_process()
            self._start_process()
        for kernel in kernels:
            self.requested.add(kernel)
            self.process.stdin.write(json.dumps([kernel.function.__module__, kernel.cache_key]).encode() + b"\n")
        self.process.stdin.flush()

    def _start_process(self) -> None:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        environment |= NUMBA_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        flags = ["-P"] + ["-O"] * sys.flags.optimize
        self.process = subprocess.Popen(
            [sys.executable or "python", *flags, "-m", "sofia_py.runtime.jit.compiler_process", self.role],
            executable=_find_interpreter(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment | {"OPENBLAS_NUM_THREADS": "1"},
            process_group=0,  # Only the parent handles Ctrl-C.
        )

    def stop_process(self) -> None:
        process, self.process = self.process, None
        if process:
            with suppress(OSError), process:
                process.kill()


class _CompilerPool:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.on_demand, self.speculative = _CompilerProcess("on-demand"), list[_CompilerProcess]()
        self.failure_count = 0  # Consecutive. One is retried, as an idle process may exit on receiving a request.
        atexit.register(self.stop_processes)

    def compile_speculatively(self, kernels: list[KernelDefinition], process_count: int) -> None:
        """Send the uncached `kernels` to `process_count` processes. Each skips those that another has locked."""
        self.speculative += [_CompilerProcess("speculative") for _ in range(process_count - len(self.speculative))]
        for compiler in self.speculative[:process_count]:
            unsent = [kernel for kernel in kernels if kernel not in compiler.requested]
            if uncached := [kernel for kernel in unsent if not read_cached_code(kernel.cache_key)]:
                with suppress(OSError):  # A kernel that is missed here is compiled on demand.
                    compiler.send_requests(uncached)

    def compile_on_demand(self, kernel: KernelDefinition) -> bytes:
        """Return the object code of `kernel`. Raise RuntimeError if compilation fails."""
        while self.failure_count < 2:
            try:
                self.on_demand.send_requests([kernel])
                reply = json.loads(self.on_demand.process.stdout.readline())
            except BaseException as error:
                self.on_demand.stop_process()  # Otherwise its late reply would be read as the next kernel's.
                if not isinstance(error, OSError | ValueError):
                    raise
                self.failure_count += 1
                continue
            self.failure_count = 0
            if "error" in reply:
                raise RuntimeError(reply["error"])
            return bytes.fromhex(reply["code"])
        raise RuntimeError("the compiler process exited unexpectedly twice")

    def stop_processes(self) -> None:
        for compiler in self.on_demand, *self.speculative:
            compiler.stop_process()


_pool = _CompilerPool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def compile_kernel(kernel: KernelDefinition, thread_count: int) -> bytes:
    """Return the object code of `kernel`. Meanwhile, other processes compile the other imported kernels."""
    with _pool.lock:
        if code := read_cached_code(kernel.cache_key):  # Another thread compiled it while this one waited.
            return code
        _log_compilation_once()
        if find_writable_cache() and not _pool.failure_count:
            # A tool's own modules finish importing last, and their kernels are the most likely to be needed.
            unloaded = [other for other in KernelDefinition.instances[::-1] if other.native_function is None]
            others = [other for other in unloaded if other is not kernel]
            _pool.compile_speculatively(others, min(thread_count - 1, _MAX_SPECULATIVE_PROCESSES))
        return _pool.compile_on_demand(kernel)


@cache
def _log_compilation_once() -> None:
    log.log(INTERACTIVE_LOG_LEVEL, "compiling kernels for this CPU (first use only)")


def import_all_kernels() -> list[KernelDefinition]:
    """Import every module of the package that defines a kernel, and return all kernels."""
    package = Path(__file__).parents[2]
    for path in sorted(package.rglob("*.py")):
        if b"\n@kernel(" in path.read_bytes():
            import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
    return KernelDefinition.instances


def compile_all_kernels(thread_count: int) -> tuple[int, Path]:
    """Compile every kernel of the package. Return the kernel count and the cache directory."""
    if (directory := find_writable_cache()) is None:
        raise SofiaError("no writable directory for the kernel cache; set SOFIA_CACHE")
    kernels = import_all_kernels()
    # A process is worth starting only for eight kernels or more.
    _pool.compile_speculatively(kernels[::-1], min(thread_count - 1, len(kernels) // 8))
    with track_progress("compiling", len(kernels), "kernel") as advance:
        for kernel in kernels:
            try:
                if not read_cached_code(kernel.cache_key):
                    _pool.compile_on_demand(kernel)
            except RuntimeError as error:
                raise SofiaError(f"{kernel.function.__name__} failed to compile: {error}") from None
            if not read_cached_code(kernel.cache_key):
                raise SofiaError(f"{directory}: cannot write to the kernel cache; the disk may be full")
            advance()
    return len(kernels), directory
