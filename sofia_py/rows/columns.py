"""The mapping from feature ids to a model's columns, so that memory does not depend on the largest id."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from sofia_py.rows.block import FILE_INDEX_SHIFT, Rows
from sofia_py.rows.distinct import find_unique_ids
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, compute_squared_norms
from sofia_py.rows.schema import FREE_TEXT, VECTOR, Column, Feature, Schema
from sofia_py.rows.strings import Documents, Vocabulary
from sofia_py.rows.tf_idf import TextScores
from sofia_py.runtime.errors import SofiaError, escape_unprintable
from sofia_py.runtime.jit.array_types import Floats, Indices, Ints, f32, u64
from sofia_py.runtime.jit.decorators import inline, kernel

_MAX_DIRECT_IDS = 1 << 21  # Lower ids are looked up in a table, and the rest by bisection within a bucket.
_ABSENT = 2**32 - 1
_NO_IDS = np.empty(0, np.uint32)


@dataclass(slots=True)  # Predicting one row makes twenty tiles, and a frozen class would triple their cost.
class Tile:
    """A batch of rows in a model's columns."""

    matrix: Matrix
    unseen_squared_norms: Floats | None = None  # Each row's squared norm over the features that the model lacks.
    unseen_ids: Indices = field(default_factory=lambda: _NO_IDS)  # The ids of those features.
    documents: Documents | None = None  # A table's free text, until a step turns it into features.

    def __len__(self) -> int:
        return len(self.matrix)

    def compute_squared_norms(self) -> Floats:
        """Return each row's squared norm including unseen features, shape (rows,)."""
        norms = compute_squared_norms(self.matrix)
        return norms if self.unseen_squared_norms is None else norms + self.unseen_squared_norms

    def split_rows(self, max_rows: int) -> Iterator[Tile]:
        """Yield consecutive tiles of at most `max_rows` rows, without `unseen_ids`."""
        for start in range(0, len(self), max_rows):
            batch = slice(start, start + max_rows)
            unseen_norms = None if self.unseen_squared_norms is None else self.unseen_squared_norms[batch]
            yield Tile(self.matrix[batch], unseen_norms, documents=self.documents and self.documents[batch])


@dataclass(frozen=True)
class ModelColumns:
    """The input columns of a model, and the source that defines them."""

    ids: Indices  # Column j holds feature ids[j], and the ids ascend.
    schema: Schema | None = None  # Set if the features come from a table.
    vocabulary: Vocabulary | None = None  # Set if the features come from VW input.
    declared_width: int = field(default=0, metadata={"key": "stated_width"})  # Set if they come from a matrix file.
    text_scores: TextScores | None = field(default=None, metadata={"key": "text"})  # These follow the table's features.

    @staticmethod
    def from_schema(schema: Schema | None, text_scores: TextScores | None = None) -> ModelColumns:
        """Return the columns for all features of a table."""
        count = len(_list_table_features(schema, text_scores)) if schema else 0
        return ModelColumns(np.arange(1, count + 1, dtype=np.uint32), schema, text_scores=text_scores)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def dimensionality(self) -> int:
        return int(self.ids[-1]) + 1 if len(self) else 1

    @cached_property
    def features(self) -> list[Feature]:
        """The description of each column. Without a schema, every column is numeric."""
        if self.schema is None:
            get_name = self.vocabulary.get_name if self.vocabulary else lambda _: None
            return [Feature(Column(get_name(index) or f"feature {index}")) for index in self.ids.tolist()]
        table_features = _list_table_features(self.schema, self.text_scores)
        return [table_features[feature_id - 1] for feature_id in self.ids.tolist()]

    def get_feature(self, column: int) -> Feature:
        """Return the description of `column` without listing all columns, of which a text model has millions."""
        return self.features[column] if self.schema else replace(self, ids=self.ids[[column]]).features[0]

    @cached_property
    def groups(self) -> dict[int, list[int]]:
        """The columns of each vector or text, keyed by the first of them."""
        columns_by_name: dict[str, list[int]] = {}
        for j, feature in enumerate(self.features if self.schema else ()):
            if feature.column.kind in (VECTOR, FREE_TEXT):
                columns_by_name.setdefault(feature.column.name, []).append(j)
        return {members[0]: members for members in columns_by_name.values()}

    def get_group_name(self, column: int) -> str:
        """Return the name of the vector or text that starts at `column`, or otherwise the column's name."""
        return self.get_feature(column).column.name if column in self.groups else self.get_feature(column).name

    def get_printable_name(self, column: int) -> str:
        """Return the name of `column`, escaped for use in a message."""
        return escape_unprintable(self.get_feature(column).name)

    @property
    def names(self) -> list[str]:
        return [feature.name for feature in self.features]

    @cached_property
    def level_counts(self) -> Ints:
        """The number of categories of each column; 0 for a numeric column."""
        if self.schema is None:
            return np.zeros(len(self), np.int64)
        return np.array([len(feature.column.categories) for feature in self.features], np.int64)

    def format_value(self, column: int, value: float, digits: int = 3) -> str:
        """Return `value` as the table would show it: a category, a date, or a number with its unit."""
        return self.get_feature(column).format_value(value, digits)

    @property
    def class_names(self) -> dict[float, str]:
        return self.schema.class_names if self.schema else {}

    def validate_fields(self) -> None:
        """Raise ValueError unless the fields are consistent."""
        if (np.diff(self.ids.astype(np.int64)) <= 0).any():
            raise ValueError("column ids must be strictly ascending")
        if self.vocabulary:
            self.vocabulary.validate_fields()
        if self.schema and not self.schema.is_valid():
            raise ValueError("schema has a column or option with an invalid type or value")
        if self.text_scores:
            self.text_scores.validate_fields(self.schema)
        feature_count = len(_list_table_features(self.schema, self.text_scores)) if self.schema else 0
        if self.schema and (0 in self.ids[:1] or self.dimensionality > feature_count + 1):
            raise ValueError(f"column ids must be from 1 to {feature_count}, got {self.ids[0]} to {self.ids[-1]}")

    def validate_width(self, width: int, name: str) -> None:
        """Raise SofiaError if `width`, declared by the matrix file `name`, does not match the model.

        A model of sparse rows knows only the columns that occurred in training, so it accepts a wider matrix.
        """
        max_id = self.dimensionality - 1
        is_exact = self.declared_width or len(self) >= max_id
        if width not in (0, max_id, self.declared_width) and (is_exact or width < max_id):
            expected_width = self.declared_width or max_id
            expected = "was trained on VW's named features" if self.vocabulary else f"has {expected_width}"
            raise SofiaError(f"{name}: the matrix has {width} columns, but the model {expected}")

    def append_text_scores(self, rows: Rows) -> Rows:
        """Return `rows` with their documents replaced by text score features, if the model has text scores."""
        if self.schema is None or self.text_scores is None or rows.documents is None:
            return rows
        features = np.concatenate([as_dense(rows.features), self.text_scores(self.schema, rows)], axis=1)
        return replace(rows, features=features, documents=None)

    def build_tile(self, rows: Rows, dense: bool | None = None) -> Tile:
        """Return `rows` in these columns: dense or sparse as `dense` says, or by default whichever is faster."""
        rows = self.append_text_scores(rows)
        features = rows.features
        if rows.declared_width and len(rows):
            self.validate_width(rows.declared_width, rows.file_names[rows.positions[0] >> FILE_INDEX_SHIFT])
        is_identity = features.shape[1] == len(self) == self.dimensionality - 1 and 0 not in self.ids[:1]
        if not isinstance(features, SparseMatrix) and is_identity and dense is not False:
            return Tile(features, documents=rows.documents)
        if self.schema and not isinstance(features, SparseMatrix) and dense is not False:
            return Tile(features.take(self.ids.astype(np.intp) - 1, axis=1), documents=rows.documents)
        sparse = rows.to_sparse()
        indptr, unseen_norms = np.zeros_like(sparse.indptr), np.zeros(len(rows), np.float32)
        indices, values = np.empty_like(sparse.indices), np.empty_like(sparse.values)
        lookup, outputs = (self.ids, self._lookup_table, self._bucket_offsets), (indptr, indices, values, unseen_norms)
        unseen_count = _renumber_features(sparse.indptr, sparse.indices, sparse.values, *lookup, *outputs)
        renumbered = SparseMatrix(indptr, indices[: indptr[-1]], values[: indptr[-1]], len(self))
        if dense is None:
            dense = self.is_dense_faster(len(rows), len(renumbered.values))
        matrix = as_dense(renumbered) if dense else renumbered
        if not unseen_count:
            return Tile(matrix)
        unseen_ids = find_unique_ids(indices[-unseen_count:])
        self._validate_index_base(rows, unseen_ids)
        return Tile(matrix, unseen_norms, unseen_ids)

    def _validate_index_base(self, rows: Rows, unseen_ids: Indices) -> None:
        """Raise LineError if `rows` number their features from 0 and the model from 1, or the reverse."""
        if not len(self) or rows.vw_labels is not None or len(self) != self.ids[-1] - self.ids[0] + 1:
            return
        first_id, last_id, sparse = int(self.ids[0]), int(self.ids[-1]), rows.to_sparse()
        has_known_width = self.schema or self.declared_width == len(self)
        # Otherwise the evidence is that the rows use all the model's columns, shifted by one.
        used_ids = rows.find_feature_ids()
        if first_id == 1 and unseen_ids[0] == 0 and (has_known_width or np.array_equal(used_ids + 1, self.ids)):
            hint = "write the rows with one-based indices, as dump_svmlight_file(zero_based=False) does"
        elif first_id == 0 and len(self) > 1 and np.array_equal(used_ids, self.ids + 1):
            hint = "a text model starts at column 0, so prepend a column of zeros to one from numpy.savetxt"
        else:
            return
        row = sparse.get_row_indices()[np.argmax(sparse.indices == unseen_ids[0])]
        reason = f"got feature {unseen_ids[0]}, but the model has features {first_id} to {last_id}"
        raise rows.make_line_error(row, f"{reason}, so every column would be off by one; {hint}")

    def is_dense_faster(self, row_count: int, value_count: int) -> bool:
        """Return whether `row_count` rows with `value_count` stored values are faster to process as a dense matrix."""
        return len(self) <= 16 or 4 * value_count >= row_count * len(self)

    @cached_property
    def _lookup_table(self) -> Indices:
        direct_ids = self.ids[self.ids < _MAX_DIRECT_IDS]
        table = np.full(direct_ids.max(initial=0) + 1, _ABSENT, np.uint32)
        table[direct_ids] = np.arange(len(direct_ids))
        return table

    @cached_property
    def _bucket_offsets(self) -> Ints:
        """The offsets in `ids` of equal ranges of 32-bit integers. A range contains about one hashed id."""
        bits = len(self).bit_length() if self.dimensionality > _MAX_DIRECT_IDS else 0
        return np.searchsorted(self.ids, np.arange(2**bits + 1) << 32 - bits)


def _list_table_features(schema: Schema, text_scores: TextScores | None) -> list[Feature]:
    return schema.features + text_scores.list_features(schema) if text_scores else schema.features


@kernel()
def _renumber_features(
    indptr: Ints,
    indices: Indices,
    values: Floats,
    ids: Indices,
    table: Indices,
    buckets: Ints,
    new_indptr: Ints,
    new_indices: Indices,
    new_values: Floats,
    unseen_norms: Floats,
) -> int:
    """Fill `new_indices` with columns from the front and unseen ids from the back. Return the unseen count."""
    entry_count, unseen_count = u64(0), 0
    for i in range(len(unseen_norms)):
        for entry in range(u64(indptr[i]), u64(indptr[i + 1])):
            feature, value = indices[entry], values[entry]
            column = table[feature] if feature < len(table) else _search_column(ids, buckets, feature)
            if column != _ABSENT:
                new_indices[entry_count], new_values[entry_count] = column, value
                entry_count += u64(1)
            elif value != f32(0):
                unseen_norms[i] += value * value
                unseen_count += 1
                new_indices[len(new_indices) - unseen_count] = feature
        new_indptr[i + 1] = entry_count
    return unseen_count


@inline
def _search_column(ids: Indices, buckets: Ints, feature: int) -> int:
    bucket = u64(feature) * u64(len(buckets) - 1) >> u64(32)
    low, high = buckets[bucket], buckets[bucket + u64(1)]
    while low < high:
        middle = (low + high) >> 1
        if ids[middle] < feature:
            low = middle + 1
        else:
            high = middle
    return low if low < len(ids) and ids[low] == feature else _ABSENT
