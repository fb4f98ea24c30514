"""The thread pool, an order-preserving parallel map, and the thread limits of BLAS and cgroups."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from threadpoolctl import get_cached_controller

from sofia_py.runtime.jit import decorators
from sofia_py.runtime.memory import get_max_concurrent_jobs, raise_mmap_threshold


def count_available_cores(root: Path = Path("/")) -> int:
    """Return the number of usable cores: the CPU affinity, capped by the cgroup quota, which affinity ignores."""
    return min([os.process_cpu_count() or 1, *_read_core_limits(root)])


@cache
def _read_core_limits(root: Path) -> tuple[int, ...]:
    """Return the cgroup quotas as whole cores. Reading them takes longer than a small call of the Python API."""
    return tuple(map(math.ceil, _iter_cpu_quotas(root)))


def _iter_cpu_quotas(root: Path) -> Iterator[float]:
    """Yield the CPU quota, in cores, of this cgroup and its ancestors. A container may see its cgroup as the root."""
    with suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            # Version 1 has a tree for each controller. Version 2 has one tree, and names none.
            tree = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            file_names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            group = PurePosixPath(name.lstrip("/"))
            for ancestor in group, *group.parents:
                with suppress(OSError, ValueError):  # An unlimited quota is "max" or -1.
                    text = "".join((tree / ancestor / file_name).read_text() for file_name in file_names)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        yield quota / period


# Worker threads do not inherit the pool, so a nested `map_in_order` runs inline and cannot deadlock.
_current_pool: ContextVar[tuple[ThreadPoolExecutor, int] | None] = ContextVar("workers", default=None)

_blas_lock = threading.Lock()
_blas_limit_depth = 0
# For each library's path, its controller and its thread count before our limit.
_original_blas_limits: dict[str, tuple[Any, int]] = {}
_thread_local_blas: dict[str, Any] = {}  # Libraries whose limit is per thread.


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, so that it neither competes with the pool nor makes results depend on thread count.

    The limit covers the libraries loaded so far: enter it again after importing scipy, which bundles its own. Some
    libraries have one limit per process. A Python caller's threads may exit this context in any order, so the last to
    exit restores that limit.
    """
    global _blas_limit_depth
    limits_to_restore = []
    with _blas_lock:
        for library in get_cached_controller().select(user_api="blas").lib_controllers:
            if library.internal_api == "mkl" or getattr(library, "threading_layer", None) == "openmp":
                _thread_local_blas[library.filepath] = library
                limits_to_restore.append((library, library.num_threads))
            else:
                _original_blas_limits.setdefault(library.filepath, (library, library.num_threads))
            _set_blas_threads(library, 1)
        _blas_limit_depth += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_limit_depth -= 1
            while _original_blas_limits and not _blas_limit_depth:
                limits_to_restore.append(_original_blas_limits.popitem()[1])
            for library, count in limits_to_restore:
                _set_blas_threads(library, count)


def _call_with_blas_limit[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    """Return `function(item)`. The limit is set per item, since a library may be loaded after the thread starts."""
    for library in list(_thread_local_blas.values()):
        library.set_num_threads(1)
    return function(item)


def _set_blas_threads(library: Any, count: int) -> None:
    """Set the limit from any thread. threadpoolctl otherwise ignores all threads but the first to set OpenBLAS's."""
    clear_owner = getattr(library, "clear_controlling_thread", lambda force: None)
    clear_owner(force=True)
    library.set_num_threads(count)
    clear_owner(force=True)


@contextmanager
def use_threads(count: int | None = None) -> Iterator[None]:
    """Run every `map_in_order` within the context on `count` threads; by default, one per core."""
    decorators.compile_thread_count = count = count or count_available_cores()
    raise_mmap_threshold()
    executor = ThreadPoolExecutor(count)
    token = _current_pool.set((executor, count) if count > 1 else None)
    try:
        with limit_blas_threads():
            yield
    finally:
        _current_pool.reset(token)
        executor.shutdown(wait=False, cancel_futures=True)


def get_thread_count() -> int:
    """Return the number of threads that `map_in_order` uses in this context."""
    pool = _current_pool.get()
    return pool[1] if pool else 1


def run_in_background[Result](function: Callable[[], Result]) -> Callable[[], Result]:
    """Start `function`, and return a callable that waits for its result. With one thread, the callable runs it.

    `function` gets a separate pool with one thread fewer, so that its long jobs do not block the caller's.
    """
    if (pool := _current_pool.get()) is None:
        return function

    def run_with_new_pool(_: None) -> Result:
        with ThreadPoolExecutor(count := pool[1] - 1) as executor:
            _current_pool.set((executor, count) if count > 1 else None)
            return function()

    launcher = ThreadPoolExecutor(1)
    future = launcher.submit(copy_context().run, _call_with_blas_limit, run_with_new_pool, None)
    launcher.shutdown(wait=False)
    return future.result


def map_in_order[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_concurrency: float = math.inf
) -> Iterator[Result]:
    """Yield `function(item)` in order, computed on the current pool. Bounded read-ahead provides backpressure."""
    pool = _current_pool.get()
    if pool is None:
        yield from map(function, items)
        return
    executor, count = pool
    function = np.errstate(**np.geterr())(function)  # Otherwise each thread would have NumPy's defaults.
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(executor.submit(_call_with_blas_limit, function, item))
        while len(pending) + 1 > min(count + 2, get_max_concurrent_jobs(), max_concurrency):
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
