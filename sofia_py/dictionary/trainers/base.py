"""The base class of dictionary trainers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar

import numpy as np

from sofia_py.dictionary.trainers import TRAINERS
from sofia_py.features.dictionary import Dictionary, validate_dictionary_size
from sofia_py.kmeans.training_rows import TrainingRows
from sofia_py.rows.matrix import Matrix
from sofia_py.runtime.errors import MemoryLimitError, SettingError, format_memory_requirement, mark_setting
from sofia_py.runtime.jit.array_types import FloatMatrix
from sofia_py.runtime.progress import log, track_progress
from sofia_py.runtime.stored_keys import get_stored_values

_LOG_INTERVAL_COUNT = 10


@dataclass(frozen=True)
class Trainer(ABC):
    """A method of training a dictionary. A subclass's fields are its flags."""

    k: int

    min_columns: ClassVar[int] = 1

    @property
    def rereads_input(self) -> bool:
        """Whether training makes passes over an input that is larger than the sample."""
        return False

    @property
    def has_automatic_defaults(self) -> bool:
        """Whether columns in different units are scaled, and the model gets the local mapping as its default."""
        return False

    @property
    def accepts_float16(self) -> bool:
        return False

    @property
    def subsamples_sparse_rows(self) -> bool:
        """Whether training uses at most `get_sweep_row_limit` sparse rows."""
        return False

    def get_spherical_variant(self) -> Trainer | None:
        """Return the variant of this trainer for unit-norm rows, or None if there is none."""
        return None

    def estimate_memory(self, width: int) -> int:
        """Return the peak bytes that training allocates, excluding the rows."""
        return 16 * self.k * width

    def check_memory(self, row_count: int, width: int, memory: int, is_sparse: bool = False) -> None:
        """Raise `MemoryLimitError` unless training fits in two thirds of `memory` bytes. The rows take the rest."""
        validate_dictionary_size(self.k, width)
        required_bytes = self.estimate_memory(width) * 3 // 2
        if required_bytes > memory:
            message = f"{self.k} vectors of {width} columns require {format_memory_requirement(required_bytes)}"
            raise MemoryLimitError(message, required_bytes)

    def fit(
        self,
        rows: TrainingRows,
        rng: np.random.Generator,
        start: Dictionary | None,
        on_seeded: Callable[[Dictionary], None],
    ) -> Dictionary:
        """Return a dictionary trained in the process that has the sample. Override to make passes or use `start`."""
        if rows.weights is not None:
            log.warning("method %s ignores row weights; only kmeans uses them", TRAINERS.get_name(self))
        return rows.matrix.apply_function(partial(self.train_on_matrix, rng=rng))

    @abstractmethod
    def train_on_matrix(self, rows: Matrix, rng: np.random.Generator) -> Dictionary:
        """Return a dictionary of k vectors trained on `rows`, shape (n, width)."""

    def build_dictionary(self, vectors: FloatMatrix, **results: Any) -> Dictionary:
        """Return a dictionary of the normalised `vectors`, with the settings and `results` as training metadata."""
        settings = {name.rstrip("_"): value for name, value in get_stored_values(self).items()}
        return Dictionary(Dictionary(vectors).atoms, TRAINERS.get_name(self), training=settings | results)

    def run_steps(self, step_count: int, run_step: Callable[[int], dict[str, float]]) -> dict[str, float]:
        """Call `run_step` for each step, and log the means of its metrics per interval. Return the last means."""
        means: dict[str, float] = {}
        for interval in range(_LOG_INTERVAL_COUNT):
            step_indices = range(
                interval * step_count // _LOG_INTERVAL_COUNT, (interval + 1) * step_count // _LOG_INTERVAL_COUNT
            )
            totals: dict[str, float] = {}
            if not step_indices:
                continue
            with track_progress(f"up to step {step_indices.stop} of {step_count}", len(step_indices)) as advance:
                for step_index in step_indices:
                    metrics = run_step(step_index)
                    totals = {name: totals.get(name, 0.0) + float(metrics[name]) for name in metrics}
                    advance(**metrics)
            means = {name: total / len(step_indices) for name, total in totals.items()}
            summary = ", ".join(f"{name} {mean:.5g}" for name, mean in means.items())
            log.info("step %d of %d: %s", step_indices.stop, step_count, summary)
        return means


def create_trainer(method: str, k: int, **flags: Any) -> Trainer:
    """Return the trainer named `method`. Flags whose value is None are ignored."""
    trainer_class = TRAINERS[method]
    options = {flag: value for flag, value in flags.items() if value is not None}
    for flag in options.keys() - {field.name for field in fields(trainer_class)}:
        raise SettingError(f"{mark_setting(flag)} does not apply to {mark_setting('method')} {method}")
    return trainer_class(k, **options)
