"""Encoders that are functions of the dot products of a row x with the atoms Dⱼ."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.encoders.base import Encoder
from sofia_py.features.lasso import compute_lasso_codes, diagnose_penalty
from sofia_py.features.omp import compute_omp_codes
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import SparseMatrix
from sofia_py.runtime.errors import SettingError, mark_setting
from sofia_py.runtime.jit.array_types import FloatMatrix, Floats, f32
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.linalg import exp2, find_top_k_threshold
from sofia_py.runtime.validation import COUNT, NON_NEGATIVE, POSITIVE, declare_flag

_LOG2_E = math.log2(math.e)


def _limit_default_threshold(threshold: float, dictionary: Dictionary) -> float:
    """Return `threshold`, lowered if it would leave typical training rows with few or no non-zero codes."""
    return min(threshold, (dictionary.training_record.typical_product or math.inf) / 3)


@dataclass(frozen=True)
class SoftThresholdEncoder(Encoder):
    """Code j is Dⱼ·x, shrunk towards 0 by α. With `nonzeros`, α is set per row to leave that many codes."""

    alpha: float = declare_flag(
        NON_NEGATIVE, 0.25, "A", "Threshold for --encoder soft-threshold. [default: 0.25, or less for small rows]"
    )
    nonzeros: int | None = declare_flag(
        COUNT, None, "N", "Number of non-zero codes for --encoder soft-threshold, instead of --alpha."
    )

    is_signed = True

    @classmethod
    def from_flags(cls, dictionary: Dictionary, **flags: Any) -> Encoder:
        if {"alpha", "nonzeros"} <= flags.keys():
            raise SettingError(f"specify {mark_setting('alpha')} or {mark_setting('nonzeros')}, not both")
        return cls(**(flags or {"alpha": _limit_default_threshold(cls.alpha, dictionary)}))

    def diagnose_codes(self, dictionary: Dictionary, tile: Tile) -> str | None:
        median = dictionary.compute_typical_product(tile) or math.inf
        if self.nonzeros or median > self.alpha:
            return None
        return f"with alpha {self.alpha:.3g} most rows have an all-zero code; try an alpha near {median / 3:.2g}"

    def encode_tile(self, dictionary: Dictionary, tile: Tile) -> FloatMatrix:
        codes = dictionary.compute_products(tile)
        _apply_soft_threshold(codes, min(self.alpha, 1e38), min(self.nonzeros or 0, len(dictionary)))
        return codes


@kernel(fastmath=True)
def _apply_soft_threshold(codes: FloatMatrix, fixed_alpha: float, nonzeros: int) -> None:
    for i in range(len(codes)):
        row, alpha = codes[i], f32(fixed_alpha)
        if nonzeros:
            threshold, alpha = find_top_k_threshold(row, nonzeros, f32(0))[0], f32(0)
            for j in range(len(row)):
                alpha = max(alpha, abs(row[j]) if abs(row[j]) < threshold else f32(0))
        for j in range(len(row)):
            row[j] -= max(-alpha, min(alpha, row[j]))


@dataclass(frozen=True)
class OmpEncoder(Encoder):
    """At most `nonzeros` codes, selected by orthogonal matching pursuit."""

    nonzeros: int = declare_flag(COUNT, 10, "N", "Number of non-zero codes for --encoder omp. [default: 10]")

    is_signed = True

    def estimate_layout_bytes(self, dictionary: Dictionary, is_sparse: bool) -> int:
        gram_bytes = 6 * len(dictionary) ** 2 if self.nonzeros > 1 else 0  # One float32 and one int16 copy.
        return dictionary.atom_bytes + gram_bytes

    def encode_tile(self, dictionary: Dictionary, tile: Tile) -> SparseMatrix:
        return compute_omp_codes(dictionary, tile, self.nonzeros)


@dataclass(frozen=True)
class SparseCodingEncoder(Encoder):
    """The codes s that minimise ‖Ds − x‖² + λ‖s‖₁."""

    lambda_: float = declare_flag(
        POSITIVE, 1.0, "L", "L1 penalty for --encoder sparse-coding. [default: 1, or less for small rows]"
    )

    is_signed = True

    @classmethod
    def from_flags(cls, dictionary: Dictionary, **flags: Any) -> Encoder:
        # A row's code is all zero unless one of its dot products exceeds λ / 2.
        return cls(**(flags or {"lambda_": 2 * _limit_default_threshold(cls.lambda_ / 2, dictionary)}))

    def estimate_layout_bytes(self, dictionary: Dictionary, is_sparse: bool) -> int:
        gram_bytes = 4 * len(dictionary) ** 2
        return dictionary.atom_bytes + gram_bytes

    def encode_tile(self, dictionary: Dictionary, tile: Tile) -> SparseMatrix:
        return compute_lasso_codes(dictionary, tile, self.lambda_)

    def diagnose_codes(self, dictionary: Dictionary, tile: Tile) -> str | None:
        return diagnose_penalty(dictionary, tile, self.lambda_)


@dataclass(frozen=True)
class NaturalEncoder(Encoder):
    """The encoder used in training. For a network, feature j is σ(Wⱼ·x + bⱼ) and feature k + j is σ(−Wⱼ·x + bⱼ)."""

    @classmethod
    def resolve_alias(cls, dictionary: Dictionary) -> tuple[str, dict[str, Any]] | None:
        match dictionary.method:
            case "kmeans":
                return "rbf", {}
            case "random" | "samples":
                return "soft-threshold", {"alpha": 0.0}
            case "omp":
                return "omp", {"nonzeros": dictionary.training_record.nonzeros}
            case "sparse-coding":
                return "sparse-coding", {"lambda_": dictionary.training_record.lambda_}
        return None

    def get_output_width(self, dictionary: Dictionary) -> int:
        if dictionary.gains is None or dictionary.biases is None:
            raise ValueError(f"a dictionary with method {dictionary.method!r:.40} must have gains and biases")
        return 2 * len(dictionary)

    def encode_tile(self, dictionary: Dictionary, tile: Tile) -> FloatMatrix:
        assert dictionary.gains is not None and dictionary.biases is not None
        codes = np.empty((len(tile), 2 * len(dictionary)), np.float32)
        _compute_activations(dictionary.compute_products(tile), dictionary.gains, dictionary.biases, codes)
        return codes


@kernel(fastmath=True)
def _compute_activations(products: FloatMatrix, gains: Floats, biases: Floats, codes: FloatMatrix) -> None:
    k = len(gains)
    for i in range(len(products)):
        for half in range(2):
            row, sign = codes[i][half * k :], f32(1 - 2 * half)
            for j in range(k):
                row[j] = _compute_sigmoid(sign * gains[j] * products[i, j] + biases[j])


@inline
def _compute_sigmoid(value: float) -> float:
    return f32(1) / (f32(1) + exp2(min(f32(-_LOG2_E) * value, f32(100))))
