"""A directory of completed steps, so that an interrupted run can resume."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sofia_py.io.paths import open_output


class StepCache:
    """Caches the result of each step under its name, which must include every setting that affects the result."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)

    def cache_command_output(self, name, *command):
        """Return the path of a command's output. Outputs are written atomically, so an existing one is complete."""
        path = self.path / name
        if not path.exists():
            with _log_duration(name):
                subprocess.run([*map(str, command), "--quiet", "-o", path], check=True)
        return path

    def cache_bytes(self, name, compute):
        """Return the path of a file with the bytes that `compute` returns."""
        path = self.path / name
        if not path.exists():
            with _log_duration(name):
                data = compute()  # Before `open_output`, as nested outputs are committed together.
            with open_output(str(path)) as out:
                out.write(data)
        return path

    def cache_json(self, name, compute):
        """Return the result of `compute`, cached as JSON."""
        return json.loads(self.cache_bytes(f"{name}.json", lambda: json.dumps(compute()).encode()).read_text())

    @contextmanager
    def open_features(self, name, dictionary, images, flags):
        """Yield memory-mapped records of `label` and `features`, and delete the large file afterwards."""
        path = self.cache_command_output(f"{name}.npy", "sofia-images", "features", dictionary, *images, *flags.split())
        yield np.load(path, mmap_mode="r")
        path.unlink()


@contextmanager
def _log_duration(name):
    start = time.perf_counter()
    yield
    print(f"{name}: {time.perf_counter() - start:.0f} s", file=sys.stderr)
