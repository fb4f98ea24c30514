"""Alternating minimisation: encode a batch of rows, then move each atom towards its least-squares fit.

An atom's step size decreases with its accumulated use, so it converges to the fit over many batches.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial

import numpy as np

from sofia_py.dictionary.trainers.base import Trainer
from sofia_py.dictionary.trainers.random import sample_atoms
from sofia_py.features.dictionary import Dictionary
from sofia_py.features.lasso import compute_lasso_codes, diagnose_penalty
from sofia_py.features.omp import compute_omp_codes
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import (
    Matrix,
    SparseMatrix,
    as_dense,
    compute_squared_norms,
    lengths_to_offsets,
    multiply_matrix,
    stack_rows,
)
from sofia_py.runtime.jit.array_types import Doubles, FloatMatrix, Floats, Indices, Ints, f32, f64, u64
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.progress import log
from sofia_py.runtime.threads import map_in_order

_TILE_ROWS = 256
_MAX_BATCH_VALUES = 1 << 23
_USES_PER_BATCH = 4  # A batch is large enough to use each atom this many times on average.
_RECENCY_FACTOR = 4.0  # 1 would weight all batches equally, although early ones were encoded with poor atoms.
_RESEED_INTERVAL = 20  # Steps between replacements of redundant atoms.
_DUPLICATE_COSINE = 0.99  # Two atoms with a higher cosine are duplicates.
_MIN_RELATIVE_UTILITY = 0.3  # An atom may be replaced if its utility is below this fraction of the median.
_ATOMS_PER_CANDIDATE = 50  # One atom in this many is a candidate for such replacement.


@dataclass(frozen=True)
class AlternatingTrainer(Trainer):
    iterations: int = 300

    @abstractmethod
    def encode_tile(self, dictionary: Dictionary, tile: Tile) -> SparseMatrix:
        """Return the sparse codes of `tile`, shape (n, k)."""

    @abstractmethod
    def get_expected_nonzeros(self) -> int:
        """Return the approximate number of non-zero codes per row."""

    def compute_penalty(self, codes: SparseMatrix) -> float:
        """Return the penalty term of the objective, summed over the rows of `codes`."""
        return 0.0

    def estimate_memory(self, width: int) -> int:
        gram = self.k * self.k if self.get_expected_nonzeros() > 1 else 0
        return 4 * (5 * self.k * width + gram + 4 * self._get_batch_rows(width) * width)

    def _get_batch_rows(self, width: int) -> int:
        preferred_rows = max(1024, _USES_PER_BATCH * self.k // self.get_expected_nonzeros())
        return max(1, min(preferred_rows, _MAX_BATCH_VALUES // width))

    def train_on_matrix(self, rows: Matrix, rng: np.random.Generator) -> Dictionary:
        return self.refine_atoms(sample_atoms(rows, self.k, rng), rows, rng)

    def refine_atoms(self, atoms: FloatMatrix, rows: Matrix, rng: np.random.Generator) -> Dictionary:
        """Return a dictionary trained from `atoms`, shape (k, width), which are overwritten."""
        batch_rows = min(len(rows), self._get_batch_rows(rows.shape[1]))
        energies, previous_energies = np.zeros((2, self.k))

        def run_step(step_index: int) -> dict[str, float]:
            batch = rows[rng.choice(len(rows), batch_rows, replace=False)]
            encode = partial(self._encode_with_residuals, Dictionary(atoms))
            tile_codes, tile_residuals = zip(*map_in_order(encode, Tile(batch).split_rows(_TILE_ROWS)))
            codes, residuals = stack_rows(list(tile_codes)), np.concatenate(tile_residuals)
            assert isinstance(codes, SparseMatrix)
            loss = compute_squared_norms(residuals).sum(dtype=np.float64) + self.compute_penalty(codes)
            row_indices, weights = np.empty_like(codes.indices), np.empty_like(codes.values)
            offsets = lengths_to_offsets(np.bincount(codes.indices, minlength=self.k))
            _transpose_codes(codes.indptr, codes.indices, codes.values, offsets.copy(), row_indices, weights)
            _update_atoms(offsets, row_indices, weights, residuals, energies, atoms, np.empty_like(atoms[0]))
            if (step_index + 1) % _RESEED_INTERVAL == 0 and step_index < 0.75 * self.iterations:
                redundant = _find_redundant_atoms(atoms, energies - previous_energies)
                energies[_reseed_atoms(atoms, redundant, codes, residuals, rng)] = 0
                previous_energies[:] = energies
            return {"objective": loss / batch_rows, "non-zeros a row": len(codes.values) / batch_rows}

        results = self.run_steps(self.iterations, run_step)
        return self.build_dictionary(atoms, **results)

    def _encode_with_residuals(self, dictionary: Dictionary, tile: Tile) -> tuple[SparseMatrix, FloatMatrix]:
        codes = self.encode_tile(dictionary, tile)
        return codes, as_dense(tile.matrix) - multiply_matrix(codes, dictionary.atoms)


@dataclass(frozen=True)
class OmpTrainer(AlternatingTrainer):
    """Minimises ‖Ds − x‖² for OMP codes s. With one non-zero this is gain-shape vector quantisation."""

    nonzeros: int = 1

    def encode_tile(self, dictionary: Dictionary, tile: Tile) -> SparseMatrix:
        return compute_omp_codes(dictionary, tile, self.nonzeros)

    def get_expected_nonzeros(self) -> int:
        return self.nonzeros


@dataclass(frozen=True)
class SparseCodingTrainer(AlternatingTrainer):
    """Minimises ‖Ds − x‖² + λ‖s‖₁."""

    lambda_: float = 1.0

    def train_on_matrix(self, rows: Matrix, rng: np.random.Generator) -> Dictionary:
        atoms = sample_atoms(rows, self.k, rng)
        if warning := diagnose_penalty(Dictionary(atoms), Tile(rows[rng.choice(len(rows), 128)]), self.lambda_):
            log.warning(warning)
        return self.refine_atoms(atoms, rows, rng)

    def encode_tile(self, dictionary: Dictionary, tile: Tile) -> SparseMatrix:
        return compute_lasso_codes(dictionary, tile, self.lambda_)

    def get_expected_nonzeros(self) -> int:
        return 10

    def compute_penalty(self, codes: SparseMatrix) -> float:
        return self.lambda_ * float(np.abs(codes.values).sum(dtype=np.float64))


def _find_redundant_atoms(atoms: FloatMatrix, energies: Doubles) -> Ints:
    """Return the indices of atoms that are unused, duplicate a more used atom, or have low utility.

    `energies` sums each atom's recent squared coefficients. Without the last criterion, training often stalls
    with two atoms for one direction and one atom for two others.
    """
    order = np.argsort(-energies, kind="stable")
    atoms, energies = atoms[order], energies[order]

    def compute_max_cosines(start: int) -> Floats:
        cosines = np.tril(atoms[start : start + _TILE_ROWS] @ atoms[: start + _TILE_ROWS].T, start - 1)
        return np.abs(cosines).max(axis=1)

    cosines = np.concatenate(list(map_in_order(compute_max_cosines, range(0, len(atoms), _TILE_ROWS))))
    is_redundant = (cosines > _DUPLICATE_COSINE) | (energies == 0)
    utilities = energies * (1 - cosines**2)  # Approximate increase in squared error without the atom.
    weakest = np.argsort(utilities, kind="stable")[: 1 + len(atoms) // _ATOMS_PER_CANDIDATE]
    is_redundant[weakest] |= utilities[weakest] < _MIN_RELATIVE_UTILITY * np.median(utilities)
    return order[is_redundant][-_TILE_ROWS:]


def _reseed_atoms(
    atoms: FloatMatrix, redundant: Ints, codes: SparseMatrix, residuals: FloatMatrix, rng: np.random.Generator
) -> Ints:
    """Replace `redundant` atoms with poorly encoded rows, and return the indices of the atoms replaced.

    Each row has all its atoms subtracted except the one with the highest total error, so an atom that covers
    two directions gets a second atom near it.
    """
    errors = compute_squared_norms(residuals)
    atom_errors = np.bincount(codes.indices, errors[codes.get_row_indices()] * codes.values**2, len(atoms))
    priorities = errors / np.maximum(rng.exponential(size=len(errors)), 1e-30)  # Draws in proportion to error.
    row_indices = np.argsort(-priorities)[: len(redundant)]
    weights = as_dense(codes[row_indices])
    worst_atoms = (np.abs(weights) * atom_errors).argmax(axis=1)
    worst_weights = weights[np.arange(len(worst_atoms)), worst_atoms, None]
    new_atoms = Dictionary(residuals[row_indices] + atoms[worst_atoms] * worst_weights).atoms
    new_atoms = new_atoms[new_atoms.any(axis=1) & (np.abs(new_atoms @ atoms.T).max(axis=1) <= _DUPLICATE_COSINE)]
    atoms[redundant[: len(new_atoms)]] = new_atoms
    return redundant[: len(new_atoms)]


@kernel()
def _transpose_codes(
    indptr: Ints, indices: Indices, values: Floats, ends: Ints, out_rows: Indices, out: Floats
) -> None:
    for row in range(len(indptr) - 1):
        for entry in range(u64(indptr[row]), u64(indptr[row + 1])):
            position = ends[indices[entry]]
            out_rows[position], out[position], ends[indices[entry]] = row, values[entry], position + 1


@kernel(fastmath=True)
def _update_atoms(
    offsets: Ints,
    row_indices: Indices,
    weights: Floats,
    residuals: FloatMatrix,
    energies: Doubles,
    atoms: FloatMatrix,
    change: Floats,
) -> None:
    """Update the atoms in turn, keeping `residuals` consistent. `energies` accumulates their squared coefficients."""
    for j in range(len(atoms)):
        atom, entries, energy = atoms[j], range(u64(offsets[j]), u64(offsets[j + 1])), 0.0
        for entry in entries:
            energy += f64(weights[entry]) * weights[entry]
        if energy < 1e-60:
            continue
        energies[j] += energy
        rate = min(1 / energy, _RECENCY_FACTOR / energies[j])
        for c in range(len(atom)):
            change[c] = atom[c]
        for entry in entries:
            residual, weight = residuals[row_indices[entry]], f32(rate * weights[entry])
            for c in range(len(atom)):
                change[c] += weight * residual[c]
        squared_norm = 0.0
        for c in range(len(atom)):
            squared_norm += f64(change[c]) * change[c]
        scale = f32(1 / np.sqrt(squared_norm))
        for c in range(len(atom)):
            change[c], atom[c] = change[c] * scale - atom[c], change[c] * scale
        for entry in entries:
            residual, weight = residuals[row_indices[entry]], weights[entry]
            for c in range(len(atom)):
                residual[c] -= weight * change[c]
