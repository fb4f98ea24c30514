"""The inputs and the result type that all cases share."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bench.harness import Timing, get_data_directory, measure_run


@dataclass(frozen=True)
class CaseResult:
    case: str
    sofia: Timing
    peer_name: str
    peer: Timing
    min_ratio: float  # The minimum acceptable value of `ratio`.
    note: str = ""

    @property
    def ratio(self):
        return self.peer.seconds / self.sofia.seconds


def check_agreement(condition, description):
    if not condition:
        raise SystemExit(f"results differ from the peer's: {description}")


@dataclass(frozen=True)
class BenchmarkInputs:
    directory: Path

    @property
    def kin8nm(self):
        return get_data_directory("SOFIA_DATA") / "kin8nm/train.libsvm.txt"

    @property
    def sparse_text(self):
        return get_data_directory("SOFIA_DATA") / "sparse_text/train.libsvm"

    def repeat_file(self, path, count):
        """Return a temporary file that holds `count` copies of the file at `path`."""
        target = self.directory / f"{path.parent.name}-{count}.libsvm"
        if not target.exists():
            target.write_bytes(path.read_bytes() * count)
        return target

    @cached_property
    def centres(self):
        """A thousand centres for kin8nm, as dense text."""
        model = self.directory / "centres.txt"
        measure_run(f"sofia-kmeans --k 1000 --iterations 500 --random_seed 1 < {self.kin8nm} > {model}")
        return model
