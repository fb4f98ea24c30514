"""Encoders that are functions of the distances from a row x to the centres cⱼ."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.encoders.base import Encoder
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import SparseMatrix
from sofia_py.runtime.jit.array_types import FloatMatrix, Floats, f32
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.linalg import exp2
from sofia_py.runtime.progress import log
from sofia_py.runtime.validation import COUNT, POSITIVE, declare_flag

_NEGLIGIBLE_SIMILARITY = 1e-4
_TYPICAL_DECAY = 3.0  # A typical row then has a similarity of 0.05 to its nearest centre.
_MIN_LOCAL_GAMMA, _MAX_LOCAL_GAMMA = 1e-6, 1e30  # Beyond these the codes no longer change, but float32 would fail.


@dataclass(frozen=True)
class LocalEncoder(Encoder):
    """Similarities to the N nearest centres, with a bandwidth for each row, scaled to unit length.

    With squared distances d₁ ≤ d₂ ≤ …, the feature of the j-th nearest is exp(−γ (dⱼ − d₁) / (dₙ₊₁ − d₁)) − exp(−γ).
    """

    nonzeros: int = declare_flag(COUNT, 50, "N", "Number of nearest centres for --encoder local. [default: 50]")
    gamma: float = declare_flag(POSITIVE, 3.0, "G", "Relative decay rate for --encoder local. [default: 3]")

    def encode_tile(self, dictionary: Dictionary, tile: Tile) -> SparseMatrix:
        # Columns unknown to the model add the same amount to each of a row's distances, which cancels.
        centres, distances = dictionary.find_k_nearest(Tile(tile.matrix), self.nonzeros + 1)
        codes = self.encode_nearest_distances(distances)
        count = codes.shape[1]
        entries = np.sort(centres[:, :count] << 32 | codes.view(np.uint32)).ravel()  # In the order of the centres.
        indices, values = (entries >> 32).astype(np.uint32), entries.astype(np.uint32).view(np.float32)
        return SparseMatrix(np.arange(len(tile) + 1) * count, indices, values, len(dictionary)).filter_entries(
            values > 0
        )

    def encode_nearest_distances(self, distances: FloatMatrix) -> FloatMatrix:
        """Return the codes of the nearest centres, given at least N + 1 ascending squared `distances`, or all k.

        The shape is (rows, N). With k ≤ N centres, N is k − 1, or 1 for a single centre.
        """
        count = max(min(self.nonzeros, distances.shape[1] - 1), 1)
        gamma = min(max(self.gamma, _MIN_LOCAL_GAMMA), _MAX_LOCAL_GAMMA)
        fractions = distances[:, :count] - distances[:, :1]
        spans = distances[:, : count + 1][:, -1:] - distances[:, :1]
        fractions /= np.where(spans > 0, spans, 1)
        codes = np.expm1(-gamma * fractions) - np.expm1(np.float32(-gamma))
        codes *= (fractions < 1) & (codes > 0)  # Rounding must not leave a residue at the cutoff.
        codes /= np.sqrt(np.einsum("ij,ij->i", codes, codes))[:, None]
        return codes


@dataclass(frozen=True)
class RbfEncoder(Encoder):
    """Feature j is exp(−γ ‖x − cⱼ‖²)."""

    gamma: float = declare_flag(
        POSITIVE, metavar="G", help="Decay rate for --encoder rbf and laplacian. [default: estimated from the centres]"
    )

    @classmethod
    def from_flags(cls, dictionary: Dictionary, **flags: Any) -> Encoder:
        if "gamma" not in flags:
            flags["gamma"] = cls.compute_default_gamma(dictionary)
            log.info("gamma is %.6g, estimated from the distances between the centres", flags["gamma"])
        return cls(**flags)

    @classmethod
    def compute_default_gamma(cls, dictionary: Dictionary) -> float:
        """Return 6 / the mean squared distance between centres, or less if rows are far from them all, as in text."""
        k = len(dictionary)
        mean_squared_distance = 2 * dictionary.variance * k / max(k - 1, 1)
        gamma = 6 / mean_squared_distance if mean_squared_distance > 0 else 1.0
        objective = dictionary.training_record.objective or 0.0
        return _TYPICAL_DECAY / objective if math.exp(-gamma * objective) < _NEGLIGIBLE_SIMILARITY else gamma

    def encode_tile(self, dictionary: Dictionary, tile: Tile) -> FloatMatrix:
        return self.encode_squared_distances(dictionary.compute_squared_distances(tile))

    def encode_squared_distances(self, distances: FloatMatrix) -> FloatMatrix:
        """Convert squared `distances` to similarities in place, and return them."""
        _apply_rbf_decay(distances.reshape(-1), self.get_exp2_rate())
        return distances

    def get_exp2_rate(self) -> float:
        """Return the rate r for which 2^(r × d) equals exp(−γ × d)."""
        return -min(self.gamma * math.log2(math.e), 1e38)

    def diagnose_codes(self, dictionary: Dictionary, tile: Tile) -> str | None:
        codes = np.sort(self.encode_tile(dictionary, tile), axis=1)
        # A training row can itself be a centre, so the second nearest centre is more informative than the nearest.
        ranks = [-min(2, len(dictionary)), len(dictionary) // 4]
        second_nearest, typical = np.sort(codes[:, ranks], axis=0)[len(codes) // 2]
        nearest = np.sort(codes[:, -1])[len(codes) // 2]
        if second_nearest < _NEGLIGIBLE_SIMILARITY and (len(dictionary) > 16 or nearest < _NEGLIGIBLE_SIMILARITY):
            saturated_value = 0
        elif typical > 0.99 and len(dictionary) > 1:
            saturated_value = 1
        else:
            return None
        # Only archives store the training objective, so estimate it from these rows.
        metadata = {"objective": float(np.median(dictionary.find_nearest(tile)[1]))}
        suggestion = self.compute_default_gamma(replace(dictionary, training=metadata))
        hint = f"try a gamma near {suggestion:.3g}, or " if abs(self.gamma / suggestion - 1) > 0.5 else ""
        return f"with gamma {self.gamma:.3g} nearly all features are {saturated_value}; {hint}scale the columns"


@inline
def apply_decay(squared_distances: Floats, rate: float, is_laplacian: bool) -> None:
    """Replace each squared distance d² with 2^(rate × d²), or with 2^(rate × d) if `is_laplacian`."""
    if is_laplacian:
        for j in range(len(squared_distances)):
            squared_distances[j] = exp2(f32(rate) * np.sqrt(squared_distances[j]))
    else:
        for j in range(len(squared_distances)):
            squared_distances[j] = exp2(f32(rate) * squared_distances[j])


@kernel(fastmath=True)
def _apply_rbf_decay(squared_distances: Floats, rate: float) -> None:
    apply_decay(squared_distances, rate, False)


@dataclass(frozen=True)
class LaplacianEncoder(RbfEncoder):
    """Feature j is exp(−γ ‖x − cⱼ‖)."""

    @classmethod
    def compute_default_gamma(cls, dictionary: Dictionary) -> float:
        return math.sqrt(RbfEncoder.compute_default_gamma(dictionary))

    def encode_squared_distances(self, distances: FloatMatrix) -> FloatMatrix:
        return super().encode_squared_distances(np.sqrt(distances, out=distances))


@dataclass(frozen=True)
class SquaredDistanceEncoder(Encoder):
    """Feature j is ‖x − cⱼ‖²."""

    is_distance = True

    def encode_tile(self, dictionary: Dictionary, tile: Tile) -> FloatMatrix:
        return dictionary.compute_squared_distances(tile)


@dataclass(frozen=True)
class TriangleEncoder(Encoder):
    """Feature j is max(0, mean distance − ‖x − cⱼ‖), on unsquared distances."""

    def encode_tile(self, dictionary: Dictionary, tile: Tile) -> FloatMatrix:
        codes = dictionary.compute_squared_distances(tile)
        _apply_triangle(codes)
        return codes


@kernel(fastmath=True)
def _apply_triangle(codes: FloatMatrix) -> None:
    for i in range(len(codes)):
        row, total = codes[i], 0.0
        for j in range(len(row)):
            row[j] = np.sqrt(row[j])
            total += row[j]
        mean = f32(total / len(row))
        for j in range(len(row)):
            row[j] = max(f32(0), mean - row[j])


@dataclass(frozen=True)
class NearestEncoder(Encoder):
    """Feature j is 1 for the nearest centre, and 0 otherwise."""

    def encode_tile(self, dictionary: Dictionary, tile: Tile) -> SparseMatrix:
        labels = dictionary.find_nearest(tile)[0].astype(np.uint32)
        return SparseMatrix(np.arange(len(tile) + 1), labels, np.ones(len(tile), np.float32), len(dictionary))
