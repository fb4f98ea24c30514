"""A Dask scheduler and single-threaded workers on loopback, as separate processes, for benchmarks and tests."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from distributed import Client

_LOOPBACK_FLAGS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class DaskCluster:
    def __init__(self, directory):
        self.directory, self.processes = directory, []

    def __enter__(self):
        scheduler_file = self.directory / "scheduler.json"
        self._start_process("distributed.cli.dask_scheduler", "--port", "0", "--scheduler-file", scheduler_file)
        for _ in range(1200):
            with suppress(OSError, ValueError):
                self.address = json.loads(scheduler_file.read_text())["address"]
                self.client = Client(self.address, set_as_default=False)
                return self
            time.sleep(0.1)
        self._kill_processes()
        raise TimeoutError(f"the scheduler did not start; see {self.directory}")

    def add_workers(self, count, **environment):
        """Start `count` workers with extra environment variables, wait for them, and return their processes."""
        expected_count = len(self.client.nthreads()) + count
        for _ in range(count):
            flags = "--nthreads", "1", "--local-directory", self.directory
            self._start_process("distributed.cli.dask_worker", self.address, *flags, **environment)
        self.client.wait_for_workers(expected_count, 120)
        return self.processes[-count:]

    def __exit__(self, *_):
        self.client.close()
        self._kill_processes()

    def _kill_processes(self):
        for process in self.processes:
            if process.returncode is None:  # The ID of a reaped process may have been reused.
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def _start_process(self, module, *flags, **environment):
        with open(self.directory / f"{len(self.processes)}.log", "wb") as log:
            command = [sys.executable, "-m", module, *_LOOPBACK_FLAGS, *map(str, flags)]
            options = {"cwd": self.directory, "env": os.environ | environment, "start_new_session": True}
            self.processes.append(subprocess.Popen(command, stdout=log, stderr=log, **options))


def list_parts(output_directory):
    """Return the part files of a job's output directory, in order."""
    return sorted(output_directory.glob("part-*"))


def read_parts(output_directory):
    """Return the concatenated parts of a job, which must have completed."""
    assert (output_directory / "_SUCCESS").exists()
    return b"".join(part.read_bytes() for part in list_parts(output_directory))
