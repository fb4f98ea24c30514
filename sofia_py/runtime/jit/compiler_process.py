"""The entry point of a compiler subprocess: read a module name and a cache key per line, and cache that kernel.

In the role `on-demand` it replies to each request. In the role `speculative` it skips kernels that another process has
locked.
"""

import gc
import json
import os
import signal
import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, cast

import numpy as np

from sofia_py.runtime.jit.array_types import FloatMatrix
from sofia_py.runtime.jit.cache import lock_cache_entry, read_cached_code, write_cached_code
from sofia_py.runtime.jit.decorators import Kernel, kernel

_IDLE_TIMEOUT_SECONDS = 20  # An idle process holds about 130 MB, and a new one takes a second to start.
_UNUSED_BY_KERNELS = "scipy", "cffi", "yaml"  # If numba finds them, it spends half a second importing them.


@kernel()
def _scale_last_column(matrix: FloatMatrix, row: int, scale: float) -> float:
    return matrix[row, matrix.shape[1] - 1] * scale


@cache
def _load_code_generator() -> Callable[[Any], bytes]:
    """Return `generate_object_code` after testing it on a known result, as it relies on numba and NumPy internals."""
    hidden: Any = {name: None for name in _UNUSED_BY_KERNELS if name not in sys.modules}
    sys.modules.update(hidden)
    from sofia_py.runtime.jit import codegen

    run = cast(Kernel, _scale_last_column).link_object_code(codegen.generate_object_code(_scale_last_column))
    for name in hidden:
        del sys.modules[name]
    if run(np.arange(12, dtype=np.float32).reshape(4, 3), 2, 0.5) != 4:
        raise SystemExit("object code failed its self-test: expected 4")
    return codegen.generate_object_code


def _compile_and_cache(module: str, key: str) -> bytes:
    generate_object_code = _load_code_generator()
    import_module(module)
    for candidate in Kernel.instances:
        if candidate.function.__module__ == module and candidate.cache_key == key:
            code = generate_object_code(candidate)
            write_cached_code(key, code)
            return code
    raise LookupError(f"{module} has no kernel with key {key}; it may have changed since it was imported")


def serve_requests(is_speculative: bool) -> None:
    """Handle the requests on standard input until it closes, the parent exits or the idle timeout expires."""
    gc.set_threshold(200_000, 50)  # numba makes millions of objects, and frees few.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # numba's debug options print to standard output.
    parent_pid = os.getppid()
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    for line in sys.stdin:
        signal.alarm(0)
        if os.getppid() != parent_pid:
            return
        module, key = json.loads(line)
        try:
            with lock_cache_entry(key, wait=not is_speculative) as is_acquired:
                code = read_cached_code(key) or (_compile_and_cache(module, key) if is_acquired else b"")
            reply = {"code": code.hex()}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {' '.join(str(error).split()):.200}"}
        if not is_speculative:
            print(json.dumps(reply), file=replies, flush=True)
        signal.alarm(_IDLE_TIMEOUT_SECONDS)


if __name__ == "__main__":
    serve_requests(sys.argv[1] == "speculative")
