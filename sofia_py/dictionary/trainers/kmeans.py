"""The adapter from the `Trainer` interface to `sofia_py.kmeans`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from sofia_py.dictionary.trainers.base import Trainer
from sofia_py.features.dictionary import Dictionary
from sofia_py.kmeans.settings import KMeansSettings
from sofia_py.kmeans.training import diagnose_collapse, train_kmeans
from sofia_py.kmeans.training_rows import TrainingRows
from sofia_py.rows.matrix import Matrix
from sofia_py.runtime.memory import HEADROOM_BYTES
from sofia_py.runtime.progress import log

_OBJECTIVE_SAMPLE_ROWS = 10_000


@dataclass(frozen=True)
class KMeansTrainer(KMeansSettings, Trainer):
    min_columns = 0

    @property
    def has_automatic_defaults(self) -> bool:
        return self.is_automatic

    @property
    def accepts_float16(self) -> bool:
        return self.is_automatic

    @property
    def subsamples_sparse_rows(self) -> bool:
        return self.is_automatic

    def get_spherical_variant(self) -> KMeansTrainer | None:
        return None if self.l1_radius else replace(self, spherical=True)

    def estimate_memory(self, width: int) -> int:
        """Return the bytes for float64 sums, the centres before and after a step, and their search layouts."""
        return max(super().estimate_memory(width), 40 * self.k * width - HEADROOM_BYTES)

    def check_memory(self, row_count: int, width: int, memory: int, is_sparse: bool = False) -> None:
        """Check at most `row_count` centres, so that k > `row_count` is reported as that and not as lack of memory."""
        # Sparse centres are truncated to fit, and need about as much per column as two dense centres.
        k = 2 if is_sparse and self.is_automatic and not self.balance else row_count
        Trainer.check_memory(replace(self, k=min(self.k, k)), row_count, width, memory)

    def train_on_matrix(self, rows: Matrix, rng: np.random.Generator) -> Dictionary:
        return train_kmeans(rows, self, rng)

    def fit(
        self,
        rows: TrainingRows,
        rng: np.random.Generator,
        start: Dictionary | None,
        on_seeded: Callable[[Dictionary], None],
    ) -> Dictionary:
        if start is not None and start.counts is None and self.decay:
            log.warning("the model has no cluster counts, so its earlier rows get weight 0; save as .npz to store them")
        dictionary = train_kmeans(rows, self, rng, start, on_seeded)
        if warning := diagnose_collapse(dictionary, self, rows.steps):
            log.warning(warning)
        if dictionary.training_record.objective is None:
            sample = rows.subsample_rows(_OBJECTIVE_SAMPLE_ROWS)
            dictionary.training["objective"] = sample.compute_objective(dictionary) / sample.sample_total_weight
        return dictionary
