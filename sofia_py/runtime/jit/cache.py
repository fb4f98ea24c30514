"""The on-disk cache of object code: one file per kernel, holding a checksum and the code.

A cache key is a digest of everything that determines the machine code: the kernel, its callees, the compiler and the
CPU. Loading an entry executes it, so the entry and its directory must be owned by this user or root, and must not be
writable by others.
"""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, cast

import llvmlite
import numpy as np

from sofia_py.runtime.jit import cpu
from sofia_py.runtime.progress import log

# numba's environment variables are part of the key, except those that do not affect the code. Batch jobs often set
# these, and must still hit the cache that was built into their container image.
_IGNORED_VARIABLES = ("NUMBA_NUM_THREADS", "NUMBA_THREADING_LAYER", "NUMBA_CACHE_DIR", "NUMBA_DISABLE_JIT")
NUMBA_ENVIRONMENT = {
    k: v for k, v in sorted(os.environ.items()) if k.startswith("NUMBA_") and k not in _IGNORED_VARIABLES
}
_CONSTANT_TYPES = int, float, str, bytes, tuple, list, dict, type, np.generic, np.dtype


def compute_kernel_digest(function: Any, *options: Any) -> str:
    """Return a hex digest of `function`, its transitive callees, `options` and the toolchain."""
    reachable = [function]
    for caller in reachable:
        reachable += [callee for callee in find_callees(caller).values() if callee not in reachable]
    return _hash_parts([_hash_toolchain(), options, *map(_hash_function, reachable)])


@cache
def find_callees(function: Any) -> dict[str, Any]:
    """Return the global functions that `function` references, by name. Kernels and cached functions are unwrapped."""
    referenced = {name: function.__globals__.get(name) for name in _list_global_names(function.__code__)}
    unwrapped = {name: getattr(value, "__dict__", {}).get("__wrapped__", value) for name, value in referenced.items()}
    return {name: value for name, value in unwrapped.items() if isinstance(value, FunctionType)}


@cache
def _hash_function(function: Any) -> str:
    """Return a digest of the bytecode of `function` and of the global constants that it references."""
    names, callees = _list_global_names(function.__code__), find_callees(function)
    parts = [*_iter_bytecode(function.__code__), function.__defaults__]
    for name in names:
        value = function.__globals__.get(name)
        if name in callees:
            parts.append(callees[name].__qualname__)
        elif isinstance(value, ModuleType):
            members = map(vars(value).get, names)
            parts += [_describe_constant(member) for member in members if isinstance(member, int | float | np.ndarray)]
        else:
            parts.append(_describe_constant(value))
    return _hash_parts(parts)


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and its nested code objects, since an intrinsic generates IR in inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


@cache
def _list_global_names(code: CodeType) -> list[str]:
    return [name for nested in _iter_code_objects(code) for name in nested.co_names]


def _iter_bytecode(code: CodeType) -> Iterator[Any]:
    for nested in _iter_code_objects(code):
        yield nested.co_code, nested.co_names, [c for c in nested.co_consts if not isinstance(c, CodeType)]


def _describe_constant(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()
    # An attribute can share its name with any global (`np.log` and a logger), whose repr may vary between runs.
    return value if isinstance(value, _CONSTANT_TYPES) else None


@cache
def _hash_toolchain() -> str:
    numba_version_file = Path(cast(Any, find_spec("numba")).origin).with_name("_version.py")
    generator_files = [Path(__file__).with_name(name) for name in ("codegen.py", "fallback.py")]
    sources = [path.read_bytes() for path in (numba_version_file, *generator_files)]
    versions = sys.version, np.__version__, llvmlite.__version__
    return _hash_parts([versions, sources, cpu.TARGET_TRIPLE, cpu.CPU_NAME, cpu.CPU_FLAGS, NUMBA_ENVIRONMENT])


def _hash_parts(parts: list[Any]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def read_cached_code(key: str) -> bytes | None:
    """Return the object code stored under `key`, or None if no trusted, intact entry exists."""
    for directory in _find_cache_directories():
        with suppress(OSError), open(directory / key, "rb") as file:
            checksum, code = file.read(32), file.read()
            if _is_trusted(os.fstat(file.fileno())) and checksum == _compute_checksum(key, code):
                return code
    return None


def write_cached_code(key: str, code: bytes) -> None:
    """Store `code` under `key` atomically. Errors are ignored, since a missing entry only makes a later run slower."""
    if (directory := find_writable_cache()) is None:
        return
    temporary_file = directory / f"{key}.{os.urandom(6).hex()}"
    with suppress(OSError):
        try:
            with open(os.open(temporary_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
                file.write(_compute_checksum(key, code) + code)
            temporary_file.replace(directory / key)
        finally:
            temporary_file.unlink(missing_ok=True)


@contextmanager
def lock_cache_entry(key: str, wait: bool) -> Iterator[bool]:
    """Lock `key` against compilation by other processes. Yield False if it is already locked and `wait` is false."""
    import fcntl

    with ExitStack() as stack:
        is_acquired = True
        try:
            if directory := find_writable_cache():
                descriptor = os.open(directory / ".lock", os.O_WRONLY | os.O_CREAT, 0o600)
                lock_file = stack.enter_context(open(descriptor, "w"))
                mode = fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB
                fcntl.lockf(lock_file, mode, 1, int(key[-7:], 16))
        except OSError as error:  # Without file locking, a kernel may be compiled twice.
            is_acquired = not isinstance(error, BlockingIOError)
        yield is_acquired


@cache
def find_writable_cache() -> Path | None:
    """Return the cache directory to write to. If there is none, log a warning and return None."""
    for directory in _find_cache_directories():
        if os.access(directory, os.W_OK):
            return directory
    location = os.environ.get("SOFIA_CACHE") or "the user cache directory"
    log.warning("%s is not a private, writable directory, so every run recompiles; set SOFIA_CACHE", location)
    return None


@cache
def _find_cache_directories() -> list[Path]:
    """Return the trusted directories up to the first writable one. A container image may have a read-only cache."""
    configured_root = os.environ.get("SOFIA_CACHE")
    directories = []
    for root in _iter_cache_roots(configured_root):
        directory = Path(root, "kernels").absolute()
        with suppress(OSError):
            directory.mkdir(mode=0o755, parents=True, exist_ok=True)
            if _is_trusted(directory.stat()):
                directories.append(directory)
                if os.access(directory, os.W_OK):
                    break
        if configured_root and not directories:  # An unusable SOFIA_CACHE gets a warning, not a silent fallback.
            break
    return directories


def _iter_cache_roots(configured_root: str | None) -> Iterator[str]:
    if configured_root:
        yield configured_root
    from platformdirs import user_cache_dir

    with suppress(RuntimeError, KeyError):  # A container's user may have no home.
        if os.path.isabs(user_root := user_cache_dir("sofia-py")):
            yield user_root
    if os.path.isdir(temporary_root := os.environ.get("TMPDIR") or "/tmp"):
        yield os.path.join(temporary_root, f"sofia-py-{os.getuid()}")


def _is_trusted(status: os.stat_result) -> bool:
    return status.st_uid in (0, os.getuid()) and not status.st_mode & 0o022


def _compute_checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
