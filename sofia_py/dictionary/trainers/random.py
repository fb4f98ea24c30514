"""Dictionaries that need no optimisation: random directions, and random rows."""

from dataclasses import dataclass
from hashlib import blake2b

import numpy as np

from sofia_py.dictionary.trainers.base import Trainer
from sofia_py.features.dictionary import Dictionary
from sofia_py.rows.matrix import Matrix, as_dense
from sofia_py.runtime.errors import SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import FloatMatrix


@dataclass(frozen=True)
class RandomTrainer(Trainer):
    """Atoms with standard normal directions. The rows supply only the number of columns."""

    def train_on_matrix(self, rows: Matrix, rng: np.random.Generator) -> Dictionary:
        return self.build_dictionary(rng.standard_normal((self.k, rows.shape[1]), np.float32))


@dataclass(frozen=True)
class SampleTrainer(Trainer):
    """Atoms that are random rows with distinct directions."""

    def train_on_matrix(self, rows: Matrix, rng: np.random.Generator) -> Dictionary:
        return self.build_dictionary(sample_atoms(rows, self.k, rng))


def sample_atoms(rows: Matrix, k: int, rng: np.random.Generator) -> FloatMatrix:
    """Return `k` random rows with unit norm, shape (k, width), skipping zero rows and repeated directions."""
    atoms, seen = np.empty((min(k, len(rows)), rows.shape[1]), np.float32), set[bytes]()
    order, chunk_rows = rng.permutation(len(rows)), max(1, 2**18 // rows.shape[1])
    for start in range(0, len(rows), chunk_rows):
        candidates = Dictionary(as_dense(rows[order[start : start + chunk_rows]])).atoms
        for atom, rounded in zip(candidates, np.rint(candidates * 2**14).astype(np.int16)):
            key = blake2b(rounded.tobytes(), digest_size=16).digest()
            if key not in seen and rounded.any():
                atoms[len(seen)] = atom
                seen.add(key)
                if len(seen) == k:
                    return atoms
    raise SofiaError(
        f"{mark_setting('k')} must be at most the number of distinct row directions ({len(seen)}), got {k}"
    )
