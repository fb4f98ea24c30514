"""The thread counts of the pool and of BLAS."""

import os
import threading
from types import SimpleNamespace

import pytest

from sofia_py.runtime import threads
from sofia_py.runtime.threads import count_available_cores

CGROUP_V1 = "3:memory:/job\n2:cpu,cpuacct:/job\n0::/\n"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "9000000 100000\n"}, 64),
        ("0::/pod/job\n", {"pod/job/cpu.max": "max 100000\n", "pod/cpu.max": "250000 100000\n"}, 3),
        ("0::/pod/job\n", {"pod/other/cpu.max": "100000 100000\n"}, 64),
        (CGROUP_V1, {"cpu/job/cpu.cfs_quota_us": "400000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, 4),
        (CGROUP_V1, {"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 2),
        (CGROUP_V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        (None, {}, 64),
    ],
)
def test_core_count_respects_cgroup_quota(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    for name, text in texts.items():
        if text:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
    assert count_available_cores(tmp_path) == cores


class ThreadLocalBlas(threading.local):
    """A mock BLAS whose limit, as in OpenMP, applies only to the thread that sets it."""

    filepath, num_threads = "libblas.so", 8

    def __init__(self, internal_api, threading_layer):
        self.internal_api, self.threading_layer = internal_api, threading_layer

    def set_num_threads(self, count):
        self.num_threads = count


@pytest.mark.parametrize("build", [("openblas", "openmp"), ("mkl", "intel")])
def test_blas_limit_applies_in_pool_threads(monkeypatch, build):
    blas = ThreadLocalBlas(*build)
    controller = SimpleNamespace(select=lambda user_api: SimpleNamespace(lib_controllers=[blas]))
    monkeypatch.setattr(threads, "get_cached_controller", lambda: controller)
    monkeypatch.setattr(threads, "_thread_local_blas", {})
    with threads.use_threads(3):
        assert {blas.num_threads, *threads.map_in_order(lambda _: blas.num_threads, range(20))} == {1}
    assert blas.num_threads == 8


@pytest.mark.parametrize("count", [2, 3])
def test_background_task_runs_concurrently_without_blocking_pool(count):
    started, released = threading.Event(), threading.Event()

    def wait_for_release(_):
        started.set()
        return released.wait(10)

    def run_jobs():
        return list(threads.map_in_order(wait_for_release, range(4))), threading.current_thread()

    with threads.use_threads(count):
        get_result = threads.run_in_background(run_jobs)
        assert started.wait(10)
        assert list(threads.map_in_order(abs, [-1, -2])) == [1, 2]
        released.set()
        were_released, background_thread = get_result()
    assert all(were_released) and background_thread is not threading.current_thread()
    with threads.use_threads(1):
        assert threads.run_in_background(run_jobs)()[1] is threading.current_thread()
