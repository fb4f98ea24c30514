"""A feature map: preprocessing steps, a dictionary and its encoder, then sparsification."""

from dataclasses import dataclass

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.encoders.base import Encoder
from sofia_py.features.sparsify import (
    keep_smallest_distances,
    normalize_features,
    shrink_codes,
    sparsify_codes,
    split_dense_codes,
)
from sofia_py.features.steps.base import Step, apply_steps
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, stack_columns
from sofia_py.runtime.errors import SettingError, mark_setting
from sofia_py.runtime.jit.array_types import FloatMatrix
from sofia_py.runtime.validation import COUNT, NON_NEGATIVE, declare_flag, validate_flags


@dataclass(frozen=True)
class FeatureMap:
    dictionary: Dictionary | None  # None means that the preprocessed columns are the features.
    encoder: Encoder | None = None  # A dictionary's encoder is None until one is chosen.
    steps: tuple[Step, ...] = ()
    threshold: float = declare_flag(NON_NEGATIVE, 0.0)
    top_k: int | None = declare_flag(COUNT, None)
    split: bool = True
    shrink: bool = False  # Whether the cutoff is subtracted from the retained magnitudes.
    unit_length: bool = False
    keep_columns: bool = False  # Whether the preprocessed columns follow the codes, after `column_steps`.
    column_steps: tuple[Step, ...] = ()
    # Used, with the columns if there are `column_steps`, until a mapping is chosen. Earlier formats have none.
    default_encoder: Encoder | None = None

    @property
    def is_pruned(self) -> bool:
        """Whether the features differ from the codes by more than a split by sign."""
        return bool(self.threshold or self.top_k or self.unit_length or self.keep_columns)

    @property
    def splits_by_sign(self) -> bool:
        return self.split and self.encoder is not None and self.encoder.is_signed

    def get_output_width(self, width: int) -> int:
        """Return the number of features for `width` input columns. Raise ValueError if the stages are inconsistent."""
        for step in self.steps:
            width = step.get_output_width(width)
        validate_flags(self)
        if self.shrink and self.encoder is not None and self.encoder.is_distance:
            raise SettingError(f"{mark_setting('shrink')} requires a similarity encoder, got squared-distance")
        if self.dictionary is None:
            return width
        self.dictionary.validate_shapes(width)
        code_count = len(self.dictionary) if self.encoder is None else self.encoder.get_output_width(self.dictionary)
        for step in self.column_steps:
            width = step.get_output_width(width)
        return (2 * code_count if self.splits_by_sign else code_count) + (width if self.keep_columns else 0)

    def get_max_dense_width(self, width: int) -> int:
        """Return the width of the widest dense step output. One-hot encoding makes it far wider than the input."""
        max_width, is_dense = 0, False
        for step in self.steps:
            width = step.get_output_width(width)
            is_dense = (is_dense or step.densifies) and not step.get_nonzeros_per_row()
            max_width = max(max_width, width if is_dense else 0)
        return max_width

    def estimate_layout_bytes(self, is_sparse: bool) -> int:
        """Return the peak bytes of the dictionary when mapping dense or sparse rows."""
        if self.dictionary is None or self.encoder is None:
            return 0
        is_sparse = is_sparse and not any(step.densifies for step in self.steps)
        return self.encoder.estimate_layout_bytes(self.dictionary, is_sparse)

    def get_nonzeros_per_row(self) -> int | None:
        """Return the number of non-zeros per row if it is fixed and small, else None. Pruning densifies rows first."""
        is_step_output = self.dictionary is None and not (self.threshold or self.top_k or self.shrink)
        return self.steps[-1].get_nonzeros_per_row() if self.steps and is_step_output else None

    def apply_steps(self, tile: Tile) -> Tile:
        """Return the preprocessed tile."""
        return apply_steps(self.steps, tile)

    def compute_codes(self, tile: Tile) -> Matrix:
        """Return the encoder's output before pruning and splitting: shape (rows, codes)."""
        return self._encode_tile(self.apply_steps(tile))

    def _encode_tile(self, tile: Tile) -> Matrix:
        if self.dictionary is None:
            return tile.matrix
        if self.encoder is None:
            raise ValueError("encoder must be set to compute codes from a dictionary, got None")
        return self.encoder.encode_tile(self.dictionary, tile)

    def transform_sparse(self, tile: Tile) -> SparseMatrix:
        """Return the features as a sparse matrix of shape (rows, output width)."""
        if not self.keep_columns or self.dictionary is None:
            return self.prune_codes(self.compute_codes(tile))
        tile = self.apply_steps(tile)
        return stack_columns([self.prune_codes(self._encode_tile(tile)), self.compute_column_features(tile)])

    def compute_column_features(self, preprocessed: Tile) -> SparseMatrix:
        """Return the features that `keep_columns` appends: shape (rows, preprocessed columns)."""
        return sparsify_codes(apply_steps(self.column_steps, preprocessed).matrix)

    def prune_codes(self, codes: Matrix) -> SparseMatrix:
        """Return the sparse features of `codes`: thresholded, limited to `top_k`, split by sign and normalised."""
        if self.top_k and self.encoder is not None and self.encoder.is_distance:
            features = keep_smallest_distances(codes, self.threshold, self.top_k)
        else:
            sparsify = shrink_codes if self.shrink else sparsify_codes
            features = sparsify(codes, self.threshold, self.top_k, self.splits_by_sign)
        return normalize_features(features) if self.unit_length else features

    def transform_dense(self, tile: Tile) -> FloatMatrix:
        """Return the features as a dense matrix of shape (rows, output width)."""
        if self.is_pruned:
            return as_dense(self.transform_sparse(tile))
        codes = as_dense(self.compute_codes(tile))
        return split_dense_codes(codes) if self.splits_by_sign else codes

    def diagnose_codes(self, tile: Tile) -> str | None:
        """Return the encoder's warning about the codes of `tile`, or None."""
        if self.dictionary is None or self.encoder is None:
            return None
        return self.encoder.diagnose_codes(self.dictionary, self.apply_steps(tile))
