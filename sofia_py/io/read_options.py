"""Options that control how input files are read."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from sofia_py.rows.columns import ModelColumns

MAX_FEATURE_VALUE = 1e15  # Squared distances between such values still fit a float32.


@dataclass(frozen=True)
class ReadOptions:
    skip_lines: int = 0  # The number of lines to skip at the start of each text file.
    max_bad_rows: int = 0
    label_weights: bool = False
    line_buffered: bool = False
    max_value: float = MAX_FEATURE_VALUE
    namespaces: tuple[str, ...] = ()  # The namespaces of VW's format to read. Empty means all.
    restore_libsvm_indices: bool = False  # Whether VW's `|n 5` is feature 5, as it was before libsvm2vw wrote it.
    hashed_width: int = 2**32  # The exclusive upper bound of the indices that VW's names hash to.
    verbatim_formats: tuple[str, ...] = ()  # The formats ("libsvm", "vw") whose rows keep their original lines.
    needs_row_indices: bool = False  # Whether a pass needs each row's index in its file.
    # Whether to validate canonical libsvm rows without converting their values, for a tool that copies them.
    validate_only: bool = False
    validates_precision: bool = False  # Whether it is an error if rounding merges the values of a feature or label.
    format: Any = None  # An `InputFormat` for every file, which overrides detection.

    def adapt_to_model(self, columns: ModelColumns) -> Self:
        """Return options that give VW's features the indices that they had when the model was trained."""
        if columns.vocabulary:
            return replace(self, namespaces=self.namespaces or columns.vocabulary.namespaces)
        # A text model has no vocabulary, but one trained on hashed names has indices over the full 32-bit range.
        return replace(self, restore_libsvm_indices=columns.dimensionality < 2**31)
