"""The memory budget and glibc's allocator settings.

A stage reserves memory before it allocates, and the remainder limits the number of concurrent jobs. There is one budget
per process. Outside `limit_memory`, reservations have no effect.
"""

import ctypes
import math
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from sofia_py.runtime.errors import SofiaError, format_memory_requirement

DEFAULT_MEMORY_BYTES = 1 << 30
# A tool may use 300 MB beyond its budget, of which its libraries leave this much free.
HEADROOM_BYTES = 64 << 20
_HEAP_BYTES = 64 << 20  # Each glibc arena may retain this much freed memory.
# Smaller arrays are allocated for every batch, and mapping them would cause page faults each time.
_MIN_MMAP_BYTES = 2 << 20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_BASE_JOB_BYTES = 16 << 20  # A block of text and its rows, part of which the thread's arena retains.


@dataclass
class _Budget:
    limit_bytes: float = math.inf
    strict: bool = False
    reserved: dict[str, int] = field(default_factory=dict)  # Bytes by label.
    reserved_per_job: dict[str, int] = field(default_factory=dict)


_budget, _lock = _Budget(), threading.Lock()


@contextmanager
def limit_memory(limit_bytes: int, strict: bool = True) -> Iterator[None]:
    """Set the memory limit within the context. Unless `strict`, exceeding it only reduces concurrency."""
    global _budget
    _configure_allocator(limit_bytes)
    previous, _budget = _budget, _Budget(limit_bytes, strict)
    try:
        yield
    finally:
        _budget = previous


def _configure_allocator(limit_bytes: int) -> None:
    """Use fewer arenas and retain less freed memory under a small limit: retention is fast, but raises the peak."""
    # Arrays above this threshold are unmapped when freed.
    mmap_threshold = min(max(limit_bytes // 8, _MIN_MMAP_BYTES), _HEAP_BYTES // 2)
    with suppress(AttributeError):  # Only glibc has mallopt.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, min(max(limit_bytes // _HEAP_BYTES, 1), 1024))
        mallopt(_M_MMAP_THRESHOLD, mmap_threshold)
        mallopt(_M_TRIM_THRESHOLD, max(2 * mmap_threshold, _HEAP_BYTES // 2))


def raise_mmap_threshold() -> None:
    """Allocate and free one large block, so that glibc retains such blocks and batches avoid page faults."""
    import numpy as np

    np.empty(31 << 20, np.uint8)


@cache
def restore_allocator_defaults() -> None:
    """Set the thresholds that glibc reaches by default. Dask's 64 KiB halves the speed, through page faults."""
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, _HEAP_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _HEAP_BYTES // 2)


def release_freed_memory() -> None:
    """Return freed memory to the system. glibc retains it per arena, where other threads cannot reuse it."""
    with suppress(AttributeError):  # Only glibc has malloc_trim.
        ctypes.CDLL(None).malloc_trim(0)


def release_memory_if_low() -> None:
    """Release freed memory between stages, if the limit is small enough to justify the page faults."""
    if get_memory_limit() < 2 * HEADROOM_BYTES:
        release_freed_memory()


def reserve_memory(label: str, byte_count: int, final_byte_count: int = 0) -> None:
    """Reserve `byte_count` bytes for the rest of the run. Raise `SofiaError` if that exceeds a strict limit.

    If the reservation will grow to `final_byte_count`, the error asks for that amount.
    """
    _add_reservation(_budget.reserved, label, byte_count, final_byte_count)


def reserve_job_memory(label: str, byte_count: int) -> None:
    """Reserve `byte_count` bytes per concurrent job. Raise `SofiaError` if that exceeds a strict limit."""
    _add_reservation(_budget.reserved_per_job, label, byte_count)


def collect_within_budget[Part: Any](
    label: str, parts: Iterable[Part], copy_count: int, final_copy_count: int
) -> list[Part]:
    """Return `parts` as a list, and reserve `copy_count` times their total size, which is not known in advance.

    Parts past the limit are discarded but counted, so that the error asks for `final_copy_count` copies of them all.
    """
    collected, byte_count = [], 0
    for part in parts:
        byte_count += part.nbytes
        if not _budget.strict or copy_count * byte_count <= _budget.limit_bytes + HEADROOM_BYTES:
            collected.append(part)
    reserve_memory(label, copy_count * byte_count, final_copy_count * byte_count)
    return collected


def get_memory_limit() -> float:
    """Return the memory limit in bytes, or infinity if there is none."""
    return _budget.limit_bytes


def choose_copy_row_count(row_bytes: float, target_bytes: int) -> int:
    """Return the number of rows in `target_bytes`: at least 4, and at least 100 within a quarter of the limit."""
    row_bytes = max(row_bytes, 1)
    return int(max(target_bytes / row_bytes, min(_budget.limit_bytes / 4 / row_bytes, 100), 4))


def get_max_concurrent_jobs() -> float:
    """Return the number of jobs that fit in the unreserved memory: at least 1, and possibly fractional."""
    with _lock:
        free_bytes = _budget.limit_bytes + HEADROOM_BYTES - sum(_budget.reserved.values())
        return max(free_bytes / (_BASE_JOB_BYTES + sum(_budget.reserved_per_job.values())), 1)


def _add_reservation(reservations: dict[str, int], label: str, byte_count: int, final_byte_count: int = 0) -> None:
    with _lock:
        if _budget.limit_bytes == math.inf or byte_count <= reservations.get(label, 0):
            return
        reservations[label] = byte_count
        combined = _budget.reserved | _budget.reserved_per_job
        if _budget.strict and sum(combined.values()) > _budget.limit_bytes + HEADROOM_BYTES:
            combined[label] = max(byte_count, final_byte_count)
            max_label = max(combined, key=combined.__getitem__)
            raise SofiaError(f"{max_label} requires {format_memory_requirement(sum(combined.values()))}")
