"""A dictionary of k vectors, with the two operations that encoders need: distances and dot products."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from sofia_py.features.distances import CentreSearch, create_nearest_search, create_search, should_use_row_panels
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, as_sparse, multiply_matrix, normalise_rows
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import (
    Doubles,
    FloatMatrix,
    Floats,
    Indices,
    IntMatrix,
    Ints,
    ShortMatrix,
    f32,
    i32,
)
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.jit.simd import allocate_padded_zeros

if TYPE_CHECKING:
    from sofia_py.features.distances.sparse import SparseCentresSearch

MAX_DICTIONARY_VALUES = 1 << 30
INT16_SCALE = 32767


class KCandidate(TypedDict):
    """The quality of the clustering for one value of k."""

    k: int
    objective: float  # The mean squared distance.
    silhouette: float
    smallest: float  # The fraction of the rows in the smallest cluster.


@dataclass(frozen=True)
class TrainingRecord:
    """The training metadata that later stages depend on."""

    spherical: bool
    objective: float | None  # The training rows' mean squared distance from their centres.
    k_candidates: list[KCandidate]  # The values of k that were compared, if a range was given.
    nonzeros: int | None  # The `omp` trainer's setting.
    lambda_: float | None  # The `sparse-coding` trainer's setting.
    typical_product: float | None  # The median, over the training rows, of the largest magnitude of a dot product.

    @staticmethod
    def from_metadata(metadata: dict[str, Any]) -> TrainingRecord:
        """Parse a model file's training metadata. Invalid values raise ValueError, TypeError or LookupError."""
        objective = metadata.get("objective")
        candidates = [
            KCandidate(
                k=int(candidate["k"]),
                objective=float(candidate["objective"]),
                silhouette=float(candidate["silhouette"]),
                smallest=float(candidate["smallest"]),
            )
            for candidate in metadata.get("sizes", [])
        ]
        return TrainingRecord(
            bool(metadata.get("spherical")),
            None if objective is None else max(float(objective), 0.0),
            candidates,
            metadata.get("nonzeros"),
            metadata.get("lambda"),
            float(metadata["typical product"]) if "typical product" in metadata else None,
        )


def validate_dictionary_size(k: int, width: int) -> None:
    """Raise SofiaError if a dense dictionary of shape (k, width) exceeds MAX_DICTIONARY_VALUES."""
    if k * max(width, 1) > MAX_DICTIONARY_VALUES:
        raise SofiaError(
            f"a dictionary of {k} vectors × {width} columns exceeds the limit of {MAX_DICTIONARY_VALUES} values"
        )


def reindex_columns(vectors: Matrix, ids: Indices, new_ids: Indices) -> Matrix:
    """Return `vectors`, whose columns are the features `ids`, with the columns `new_ids`. Both must ascend.

    Added columns are 0. Raise ValueError if a column that is not 0 would be dropped.
    """
    if np.array_equal(ids, new_ids):
        return vectors
    is_retained, positions = np.isin(ids, new_ids), np.searchsorted(new_ids, ids)
    is_used = np.isin(np.arange(len(ids)), vectors.indices) if isinstance(vectors, SparseMatrix) else vectors.any(0)
    if len(dropped_ids := ids[is_used & ~is_retained]):
        raise ValueError(f"a centre uses feature {dropped_ids[0]}, which is not among the model's columns")
    if isinstance(vectors, SparseMatrix):
        return SparseMatrix(vectors.indptr, positions.astype(np.uint32)[vectors.indices], vectors.values, len(new_ids))
    validate_dictionary_size(len(vectors), len(new_ids))
    reindexed = np.zeros((len(vectors), len(new_ids)), np.float32)
    reindexed[:, positions[is_retained]] = vectors if is_retained.all() else vectors[:, is_retained]
    return reindexed


def validate_gram_size(k: int) -> None:
    """Raise SofiaError if the Gram matrix of `k` atoms exceeds MAX_DICTIONARY_VALUES."""
    if k * k > MAX_DICTIONARY_VALUES:
        max_atoms = int(MAX_DICTIONARY_VALUES**0.5)
        raise SofiaError(f"k must be at most {max_atoms} for omp and sparse-coding, got {k}")


@dataclass(frozen=True)
class Dictionary:
    vectors: Matrix  # Shape (k, columns). The k-means centres of sparse rows may be sparse too.
    method: str = "kmeans"
    counts: Doubles | None = None  # The number of rows assigned to each k-means centre.
    gains: Floats | None = None  # A network's hidden unit j is sigmoid(gains[j] * vectors[j]·x + biases[j]).
    biases: Floats | None = None
    # The trainer's settings and results, as stored and displayed. Code reads them through `training_record`.
    training: dict[str, Any] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.vectors)

    @property
    def training_record(self) -> TrainingRecord:
        return TrainingRecord.from_metadata(self.training)

    @property
    def is_spherical(self) -> bool:
        return self.training_record.spherical

    def validate_shapes(self, width: int) -> None:
        """Raise ValueError unless the arrays are consistent with each other and with rows of `width` columns."""
        if not len(self) or self.vectors.shape[1] != width:
            raise ValueError(f"vectors must have shape (k, {width}) with k > 0, got {self.vectors.shape}")
        for name, array in ("counts", self.counts), ("gains", self.gains), ("biases", self.biases):
            if array is not None and len(array) != len(self):
                raise ValueError(f"{name} must have length {len(self)}, got {len(array)}")
        TrainingRecord.from_metadata(self.training)
        if isinstance(self.vectors, SparseMatrix):
            self.vectors.validate_fields()
        if self.counts is not None and self.counts.min() < 0:
            raise ValueError(f"counts must be non-negative, got {self.counts.min():g}")

    def estimate_layout_bytes(self, is_sparse: bool) -> int:
        """Return the peak bytes of the vectors, including the copies made by a search of dense or sparse rows."""
        is_sparse = is_sparse and not isinstance(self.vectors, SparseMatrix)  # An inverted index takes more memory.
        return self.vectors.nbytes * (2 if is_sparse else 4)

    @property
    def atom_bytes(self) -> int:
        """The peak bytes of the atoms, including a sparse coder's copies. Atoms are dense even for sparse vectors."""
        return 16 * len(self) * self.vectors.shape[1]

    def compute_squared_distances(self, tile: Tile) -> FloatMatrix:
        """Return the squared distance from each row to each vector: shape (rows, k)."""
        distances = self._get_search(tile).compute_squared_distances(tile.matrix)
        if tile.unseen_squared_norms is not None:
            distances += tile.unseen_squared_norms[:, None]
        return distances

    def find_nearest(self, tile: Tile) -> tuple[Ints, Floats]:
        """Return the index of each row's nearest vector and its squared distance, both of shape (rows,)."""
        labels, distances = self._get_search(tile).find_nearest(tile.matrix)
        return labels, distances if tile.unseen_squared_norms is None else distances + tile.unseen_squared_norms

    def assign_rows(self, tile: Tile) -> tuple[Ints, Floats]:
        """Return `find_nearest(tile)` up to rounding. This is faster if there are few vectors."""
        is_dense = not (isinstance(tile.matrix, SparseMatrix) or isinstance(self.vectors, SparseMatrix))
        if is_dense and tile.unseen_squared_norms is None and should_use_row_panels(*self.vectors.shape):
            return self._row_panel_search.find_nearest(tile.matrix)
        return self.find_nearest(tile)

    def find_k_nearest(self, tile: Tile, count: int) -> tuple[IntMatrix, FloatMatrix]:
        """Return the indices and squared distances of the nearest vectors, in order: shapes (rows, min(count, k))."""
        labels, distances = self._get_search(tile).find_k_nearest(tile.matrix, count)
        return labels, distances if tile.unseen_squared_norms is None else distances + tile.unseen_squared_norms[
            :, None
        ]

    def compute_products(self, tile: Tile) -> FloatMatrix:
        """Return the dot product of each row with each atom: shape (rows, k)."""
        if isinstance(self.vectors, SparseMatrix):
            return self._sparse_atoms.compute_products(tile.matrix)
        # With one atom, BLAS would round the last few rows differently from the others.
        if len(self) == 1 and isinstance(tile.matrix, np.ndarray):
            return np.einsum("ij,jk->ik", tile.matrix, self._atoms_transposed)
        return multiply_matrix(tile.matrix, self._atoms_transposed)

    def compute_typical_product(self, tile: Tile) -> float | None:
        """Return the median of the rows' largest absolute dot products, ignoring zeros; None if all are zero."""
        max_products = np.abs(self.compute_products(tile)).max(axis=1)
        return float(np.median(max_products[max_products > 0])) if max_products.any() else None

    @property
    def dense_vectors(self) -> FloatMatrix:
        """The vectors as a matrix, which is a copy if they are sparse."""
        validate_dictionary_size(*self.vectors.shape)
        return as_dense(self.vectors)

    @cached_property
    def variance(self) -> float:
        """The mean squared distance of the vectors from their mean."""
        vectors, k = self.vectors, len(self)
        if not isinstance(vectors, SparseMatrix):
            # `var` makes a float64 copy, so it is called on about a million values at a time.
            chunks = np.array_split(vectors, 1 + min(vectors.size >> 20, vectors.shape[1] // 2), axis=1)
            return float(np.concatenate([chunk.var(axis=0, dtype=np.float64) for chunk in chunks]).sum())
        mean = np.bincount(vectors.indices, vectors.values, vectors.width) / k
        deviations = vectors.values - mean[vectors.indices]
        zero_counts = k - np.bincount(vectors.indices, minlength=vectors.width)
        return float(deviations @ deviations + zero_counts @ mean**2) / k

    @cached_property
    def atoms(self) -> FloatMatrix:
        """The vectors at unit length; a zero vector stays zero."""
        return normalise_rows(self.dense_vectors)

    @cached_property
    def gram(self) -> FloatMatrix:
        """The Gram matrix of the atoms, with each row zero-padded to a whole number of SIMD vectors."""
        validate_gram_size(len(self))
        atoms, gram = self.atoms, allocate_padded_zeros((len(self), len(self)))
        np.matmul(atoms, atoms.T, out=gram[:, : len(self)])
        return gram

    @cached_property
    def int16_gram(self) -> ShortMatrix:
        """The Gram matrix as int16 multiples of 1 / INT16_SCALE."""
        quantized = allocate_padded_zeros((len(self), len(self)), np.int16)
        _quantize_gram(self.gram, quantized)
        return quantized

    @cached_property
    def _atoms_transposed(self) -> FloatMatrix:
        return np.ascontiguousarray(self.atoms.T)

    @cached_property
    def _sparse_atoms(self) -> SparseCentresSearch:
        from sofia_py.features.distances.sparse import SparseCentresSearch

        return SparseCentresSearch(as_sparse(normalise_rows(self.vectors)))

    def _get_search(self, tile: Tile) -> CentreSearch:
        is_sparse = isinstance(tile.matrix, SparseMatrix) or isinstance(self.vectors, SparseMatrix)
        return self._sparse_search if is_sparse else self._dense_search

    @cached_property
    def _dense_search(self) -> CentreSearch:
        return create_search(self.vectors, sparse_rows=False)

    @cached_property
    def _row_panel_search(self) -> CentreSearch:
        return create_nearest_search(self.vectors, sparse_rows=False)

    @cached_property
    def _sparse_search(self) -> CentreSearch:
        return create_search(self.vectors, sparse_rows=True)


@kernel()
def _quantize_gram(gram: FloatMatrix, quantized: ShortMatrix) -> None:
    for i in range(len(gram)):
        products, row = gram[i], quantized[i]
        for j in range(len(products)):
            row[j] = i32(np.rint(f32(INT16_SCALE) * min(max(products[j], f32(-1)), f32(1))))
