"""A block of parsed rows, the unit of work of every stage, and the validation of its labels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sofia_py.rows.distinct import find_unique_ids
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_sparse, lengths_to_offsets, stack_rows
from sofia_py.rows.schema import Schema
from sofia_py.rows.strings import Documents, TextArray, Vocabulary
from sofia_py.runtime.errors import LineError, SettingError, SofiaError, mark_setting, quote_token
from sofia_py.runtime.jit.array_types import Array, Bytes, Doubles, Indices, Ints, UInt64s, u64
from sofia_py.runtime.jit.decorators import kernel

# A row's position is its file index, shifted left by this, plus its byte offset (or its row number in a table).
FILE_INDEX_SHIFT = 44
SPACE, LETTER_Q, ZERO = b" q0"
MAX_CLASSES = 1000
_MIN_WEIGHT = 1e-36  # float32 becomes subnormal at a hundredth of this.
_POSITIVE_CLASS_NAMES = "yes", "y", "true", "t", "positive"
_REQUIRED_ROW_FIELDS = "labels", "annotations", "positions", "line_numbers", "is_placeholder"
_OPTIONAL_ROW_FIELDS = "weights", "groups", "times", "ids", "vw_labels", "original_lines", "documents"
_PER_ROW_FIELDS = _REQUIRED_ROW_FIELDS + _OPTIONAL_ROW_FIELDS


@dataclass(frozen=True)
class Rows:
    """A block of rows. Every array field has one element per row."""

    features: Matrix  # Sparse: index i is feature i. Dense: column j is feature j + 1.
    labels: Doubles  # NaN where a row has no label, or several.
    annotations: TextArray  # `label[ qid:ID][ #comment]` as in the input, with `?` for no label.
    positions: Ints  # See FILE_INDEX_SHIFT.
    line_numbers: Ints
    is_placeholder: Array  # True for the empty rows that represent input lines that gave no row.
    file_names: tuple[str, ...] = ("rows",)  # By file index.
    starts_input: bool = False  # Whether these are the first rows of the whole input.
    weights: Doubles | None = None
    # A table's rows have a schema. Their features are dense, with a category as its level and a missing value as NaN.
    schema: Schema | None = None
    groups: UInt64s | None = None  # A hash of each row's group.
    times: Doubles | None = None  # The times that decide which rows are held out.
    ids: TextArray | None = None  # A table's id column, or VW's tags, as in the input.
    documents: Documents | None = None  # A table's free text, which is smaller than its features would be.
    vw_labels: TextArray | None = None  # VW labels as in the input, with their importance or costs.
    original_lines: TextArray | None = None  # The input lines, if a tool copies them to its output.
    vocabulary: Vocabulary | None = None  # The names of the block's hashed features.
    declared_width: int = 0  # The column count that a matrix file declares; otherwise 0.
    first_row_index: int = 0  # The index of the first row within its file, while the rows are consecutive.

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, selection: slice | Ints) -> Rows:
        fields = {name: column[selection] for name in _PER_ROW_FIELDS if (column := getattr(self, name)) is not None}
        return replace(self, features=self.features[selection], starts_input=False, **fields)

    @staticmethod
    def concatenate(parts: Sequence[Rows]) -> Rows:
        """Return the rows of `parts` as one block, which is sparse unless all parts are dense and equally wide."""
        if len(parts) == 1:
            return parts[0]
        widths = {None if isinstance(p.features, SparseMatrix) else p.features.shape[1] for p in parts}
        features = stack_rows([part.features if len(widths) == 1 else part.to_sparse() for part in parts])
        if any(part.weights is not None for part in parts):
            parts = [p if p.weights is not None else replace(p, weights=np.ones(len(p))) for p in parts]
        fields = {name: _concatenate_field([getattr(part, name) for part in parts]) for name in _PER_ROW_FIELDS}
        return replace(parts[0], features=features, starts_input=False, **fields)

    def drop_zero_weights(self) -> Rows:
        """Return the rows of non-zero weight. The others are ignored in training and scoring."""
        return self if self.weights is None or self.weights.all() else self[np.flatnonzero(self.weights)]

    def drop_placeholders(self) -> Rows:
        """Return the rows that are not placeholders."""
        if not self.is_placeholder.any():
            return self
        return replace(self[np.flatnonzero(~self.is_placeholder)], starts_input=self.starts_input)

    def iter_batches(self, max_rows: int | None) -> Iterator[Rows]:
        """Yield consecutive batches of near-equal size, each of at most `max_rows` rows."""
        batch_count = -(-len(self) // (max_rows or len(self) or 1))
        for index in range(batch_count):
            start, stop = index * len(self) // batch_count, (index + 1) * len(self) // batch_count
            starts_input = self.starts_input and index == 0
            yield replace(self[start:stop], starts_input=starts_input, first_row_index=self.first_row_index + start)

    def insert_placeholders(self, row_indices: Ints, row_count: int) -> Rows:
        """Return `row_count` rows: these at the ascending `row_indices`, and empty placeholders elsewhere."""

        def scatter_values(values: Array) -> Array:
            expanded = np.zeros(row_count, values.dtype)
            expanded[row_indices] = values
            return expanded

        def expand_field(field: Any) -> Any:
            if isinstance(field, TextArray):
                return TextArray(lengths_to_offsets(scatter_values(field.lengths)), field.data)
            return scatter_values(field)

        features = self.to_sparse()
        fields = {name: expand_field(column) for name in _PER_ROW_FIELDS if (column := getattr(self, name)) is not None}
        fields["is_placeholder"] = ~scatter_values(~self.is_placeholder)
        indptr = lengths_to_offsets(scatter_values(np.diff(features.indptr)))
        return replace(self, features=replace(features, indptr=indptr), **fields)

    def to_sparse(self) -> SparseMatrix:
        """Return the features as a sparse matrix in which index i is feature i."""
        return as_sparse(self.features, first_index=1)

    def find_feature_ids(self) -> Indices:
        """Return the ascending ids of the features that occur."""
        if isinstance(self.features, SparseMatrix):
            return find_unique_ids(self.features.indices)
        return np.arange(1, self.features.shape[1] + 1, dtype=np.uint32)

    def estimate_row_bytes(self) -> Ints:
        """Return the memory of each row in bytes, shape (rows,)."""
        features = self.features
        payload = 8 * np.diff(features.indptr) if isinstance(features, SparseMatrix) else 4 * features.shape[1]
        payload += 8 * sum(column is not None for column in (self.weights, self.groups, self.times, self.ids))
        payload += 8 * (self.vw_labels is not None)
        if self.documents is not None:  # Count text as the n-gram features that it will become.
            payload += 4 * self.documents.lengths + 8 * len(self.documents.columns)
        label_bytes = self.annotations.lengths
        if self.schema:  # A label may be 2.0 in one table format and 2 in another, which must not change the sample.
            label_bytes = np.full(len(self), 8) + (self.ids.lengths if self.ids else 0)
        text_bytes = sum(texts.lengths for texts in (self.ids, self.vw_labels) if texts is not None)
        return payload + 48 + label_bytes + text_bytes

    def hash_queries(self) -> UInt64s:
        """Return a 64-bit hash of each row's `qid`, shape (rows,); 0 for a row without one."""
        hashes = np.zeros(len(self), np.uint64)
        _hash_queries(self.annotations.offsets, self.annotations.data, hashes)
        return hashes

    def get_label_text(self, row: int) -> bytes:
        """Return the label of `row` as written in the input."""
        return self.annotations.get_bytes(row).partition(b" ")[0]

    def get_comment(self, row: int) -> bytes:
        """Return the comment of `row`, without the `#`."""
        return self.annotations.get_bytes(row).partition(b"#")[2].strip()

    def make_line_error(self, row: int, reason: str) -> LineError:
        """Return an error that names the file and line of `row`."""
        return LineError(self.file_names[self.positions[row] >> FILE_INDEX_SHIFT], int(self.line_numbers[row]), reason)


def _concatenate_field(parts: list[Any]) -> Any:
    if any(part is None for part in parts):
        return None
    return type(parts[0]).concatenate(parts) if isinstance(parts[0], TextArray | Documents) else np.concatenate(parts)


@kernel()
def _hash_queries(offsets: Ints, annotations: Bytes, hashes: UInt64s) -> None:
    for i in range(len(hashes)):
        position, end = offsets[i], offsets[i + 1]
        while position < end and annotations[position] != SPACE:
            position += 1
        if position < end and annotations[position + 1] == LETTER_Q:
            position += len(" qid:")
            while position < end and annotations[position] == ZERO:
                position += 1
            value = u64(0xCBF29CE484222325)  # FNV-1a
            while position < end and annotations[position] != SPACE:
                value = (value ^ u64(annotations[position])) * u64(0x100000001B3)
                position += 1
            hashes[i] = value


def require_labels(rows: Rows, hint: str = "") -> None:
    """Raise LineError for the first row without a single numeric label. `hint` is appended if the label is absent."""
    for row in np.flatnonzero(np.isnan(rows.labels))[:1].tolist():
        text = rows.get_label_text(row)
        reason = f"the row has no label{hint}" if text == b"?" else f"{quote_token(text)} is not a single label"
        if rows.vw_labels is not None and (vw_label := rows.vw_labels.get_bytes(row)):
            problem = _describe_vw_label(vw_label)
            reason = f"VW label {quote_token(vw_label)} {problem}; such rows can only be clustered or mapped"
        raise rows.make_line_error(row, reason)


def _describe_vw_label(label: bytes) -> str:
    """Return the reason that a VW label is not a number with an optional importance."""
    words = label.split()
    if colon_count := max(word.count(b":") for word in words):
        return "is for a contextual bandit" if colon_count > 1 else "is cost-sensitive"
    if words[0] in (b"shared", b"ccb", b"slates"):
        return "belongs to a multi-line example"
    if len(words) == 3:
        return "has a base prediction"
    return "lists several classes" if len(words) > 3 or b"," in label else "is not a finite number"


def are_class_labels(labels: Doubles, counts: Ints) -> bool:
    """Return whether the distinct `labels`, with row `counts`, are classes rather than regression values.

    Two labels always are, and so are up to 10 integers. More must be consecutive from 0 or 1, and past 20 none may be
    rare.
    """
    if len(labels) == 2:
        return True
    if (labels % 1).any() or 2 * len(labels) > counts.sum() or not 0 < len(labels) <= MAX_CLASSES:
        return False
    is_consecutive = labels.min() in (0, 1) and np.ptp(labels) == len(labels) - 1
    is_balanced = 10 * len(labels) * counts.min() >= counts.sum()
    return bool(len(labels) <= 10 or (is_consecutive and (len(labels) <= 20 or is_balanced)))


def choose_positive_class(names: Sequence[str], counts: Array, requested: str | None = None) -> int:
    """Return the index of the positive one of two ascending classes.

    The order of preference is `requested`, a name such as "yes", the larger number, and the rarer class.
    """
    if requested is not None:
        key = normalise_class_name(requested)
        matches = [index for index, name in enumerate(names) if normalise_class_name(name) == key]
        if len(names) != 2 or not matches:
            actual = " and ".join(quote_token(name.encode()) for name in names) if len(names) == 2 else len(names)
            raise SettingError(f"{mark_setting('positive')} must name one of two classes, but the classes are {actual}")
        return matches[0]
    if len(names) != 2 or all(isinstance(normalise_class_name(name), float) for name in names):
        return 1
    return max((1, 0), key=lambda index: (names[index].lower() in _POSITIVE_CLASS_NAMES, -counts[index]))


def normalise_class_name(name: str) -> float | str:
    """Return a key that is equal for equivalent class names, such as +1 and 1.0."""
    try:
        return number if math.isfinite(number := float(name)) else name
    except ValueError:
        return name.strip().lower() if name.strip().lower() in ("true", "false") else name.strip()


def validate_label_span(span: float, name: str, column_scale: float = 1) -> None:
    """Raise SofiaError if a weight, about `span / column_scale`, would underflow a model's float32."""
    if 0 < span < _MIN_WEIGHT * column_scale:
        raise SofiaError(
            f"{name}: the labels span only {span:.3g}, which is too small for float32 weights; "
            f"rescale them to span at least {_MIN_WEIGHT * column_scale:.3g}"
        )
