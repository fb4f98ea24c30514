"""tf-idf features of hashed n-grams, and the scores of linear models on them.

A feature is (1 + log count) × (1 + log((1 + documents) / (1 + document frequency))). A document's words and pairs are
normalised separately from its character n-grams, and together they have unit norm.
"""

import base64
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from sofia_py.rows.block import Rows
from sofia_py.rows.distinct import hash_rows, mix_hashes
from sofia_py.rows.matrix import (
    SparseMatrix,
    as_dense,
    as_sparse,
    lengths_to_offsets,
    multiply_matrix,
    normalise_rows,
    stack_rows,
)
from sofia_py.rows.ngrams import BUCKET_COUNT, FIRST_CHARACTER_BUCKET, count_ngrams, find_bucket_names
from sofia_py.rows.schema import Column, Feature, Schema
from sofia_py.rows.strings import Documents, TextArray
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import FloatMatrix, Floats, Indices, Ints, UInt64s, f32, u64
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.jit.intrinsics import count_ones

TEXT_FOLD_COUNT = 8
_IDF_STEPS = 12  # An idf is stored as a byte, in steps of 1/12. That covers a billion documents.
_SUBLINEAR_TF = (1 + np.log(np.maximum(np.arange(256), 1))).astype(np.float32)


def add_document_frequencies(frequencies: Indices, texts: TextArray, ngrams: Sequence[str]) -> None:
    """Add to `frequencies`, shape (BUCKET_COUNT,), the number of `texts` that contain each bucket."""
    for counts in count_ngrams(texts, ngrams):
        _increment_frequencies(counts.indices, frequencies)


def attach_idf(
    column: Column, frequencies: Indices, document_count: int, max_features: int, min_frequency: int = 1
) -> Column:
    """Return `column` with the idf of its `max_features` most frequent buckets.

    A bucket must occur in `min_frequency` documents, and in at least two unless no bucket does.
    """
    buckets = np.flatnonzero(frequencies >= max(np.clip(frequencies.max(), 1, 2), min_frequency))
    if len(buckets) > max_features:
        buckets = buckets[np.argsort(-frequencies[buckets].astype(np.int64), kind="stable")[:max_features]]
    quantised_idf = np.zeros(BUCKET_COUNT, np.uint8)
    idf = 1 + np.log((1 + document_count) / (1 + frequencies[buckets]))
    quantised_idf[buckets] = np.minimum(np.rint(_IDF_STEPS * idf), 255)
    return replace(column, idf=base64.b64encode(zlib.compress(quantised_idf.tobytes(), 1)).decode())


class TfIdf:
    """The vectoriser of one text column. Its features are the buckets that have an idf, in ascending order."""

    def __init__(self, encoded_idf: str, ngrams: Sequence[str]) -> None:
        try:
            data = zlib.decompressobj().decompress(base64.b64decode(encoded_idf), BUCKET_COUNT + 1)
        except ValueError, zlib.error:
            data = b""
        quantised_idf = np.frombuffer(data, np.uint8)
        if len(quantised_idf) != BUCKET_COUNT:
            raise SofiaError(f"corrupt idf in a text column: expected {BUCKET_COUNT} values, got {len(quantised_idf)}")
        self.ngrams, self.buckets = ngrams, np.flatnonzero(quantised_idf)
        self._idf = quantised_idf[self.buckets] / np.float32(_IDF_STEPS)
        # A bucket's feature index is its rank in this bit mask, which fits in cache, unlike a lookup table.
        self._bucket_mask = np.packbits(quantised_idf > 0, bitorder="little").view("<u8")
        self._bucket_ranks = lengths_to_offsets(np.bitwise_count(self._bucket_mask)).astype(np.uint32)

    @staticmethod
    def from_column(column: Column) -> TfIdf:
        """Return the cached vectoriser of `column`."""
        return _get_cached_tf_idf(column.idf, tuple(column.ngrams))

    @property
    def width(self) -> int:
        return len(self.buckets)

    def iter_feature_batches(self, texts: TextArray) -> Iterator[SparseMatrix]:
        """Yield features in batches of shape (documents, width). They take about 20 times the memory of the text."""
        for counts in count_ngrams(texts, self.ngrams):
            indptr, indices, values = counts.indptr, counts.indices, counts.values
            _apply_tf_idf(indptr, indices, values, self._bucket_mask, self._bucket_ranks, self._idf, _SUBLINEAR_TF)
            yield SparseMatrix(indptr, indices[: indptr[-1]].copy(), values[: indptr[-1]].copy(), self.width)

    def __call__(self, texts: TextArray) -> SparseMatrix:
        return as_sparse(stack_rows(list(self.iter_feature_batches(texts))))

    def compute_dropped_features(self, texts: TextArray) -> SparseMatrix:
        """Return the n-grams that have no feature, shape (documents, BUCKET_COUNT), with the highest idf.

        Their weights are those in a unit vector of all the document's n-grams.
        """
        batches = []
        for counts in count_ngrams(texts, self.ngrams):
            ranks = np.searchsorted(self.buckets, counts.indices)
            is_dropped = np.append(self.buckets, BUCKET_COUNT)[ranks] != counts.indices
            idf = np.append(self._idf, self._idf.max(initial=1))[np.where(is_dropped, -1, ranks)]
            weights = replace(counts, values=_SUBLINEAR_TF[counts.values.astype(np.intp)] * idf)
            batches.append(normalise_rows(weights).filter_entries(is_dropped))
        return as_sparse(stack_rows(batches))

    def find_feature_names(self, texts: TextArray) -> list[str]:
        """Return the word or word pair of each feature, or "" if `texts` do not reveal it."""
        names = find_bucket_names(texts)
        return [names.get(bucket, "") for bucket in self.buckets.tolist()]


_get_cached_tf_idf = lru_cache(maxsize=32)(TfIdf)


@kernel()
def _increment_frequencies(buckets: Indices, frequencies: Indices) -> None:
    for bucket in buckets:
        frequencies[bucket] += 1


@kernel(fastmath=True)
def _apply_tf_idf(
    indptr: Ints,
    indices: Indices,
    values: Floats,
    bucket_mask: UInt64s,
    bucket_ranks: Indices,
    idf: Floats,
    sublinear: Floats,
) -> None:
    """Convert counts by bucket to tf-idf weights by feature, in place."""
    entry_count, start = u64(0), u64(0)
    for i in range(len(indptr) - 1):
        first, middle, stop = entry_count, entry_count, u64(indptr[i + 1])
        for entry in range(start, stop):
            bucket = indices[entry]
            group, bit = u64(bucket) >> u64(6), u64(1) << (u64(bucket) & u64(63))
            indices[entry_count] = bucket_ranks[group] + u64(count_ones(bucket_mask[group] & bit - u64(1)))
            values[entry_count], has_idf = values[entry], bucket_mask[group] & bit != 0
            entry_count += u64(has_idf)
            middle += u64(has_idf & (bucket < FIRST_CHARACTER_BUCKET))
        part_count = (first < middle) + (middle < entry_count)
        for low, high in (first, middle), (middle, entry_count):
            squares = 0.0
            for entry in range(low, high):
                values[entry] = sublinear[u64(values[entry])] * idf[indices[entry]]
                squares += values[entry] * values[entry]
            scale = f32(1 / np.sqrt(max(part_count * squares, 1e-30)))
            for entry in range(low, high):
                values[entry] *= scale
        start, indptr[i + 1] = stop, entry_count


@dataclass(frozen=True)
class TextScores:
    """Linear models of each text column, whose scores are appended to a table's features.

    To avoid label leakage, training has one model per fold, and scores each row with the model that excluded its fold.
    New rows are scored by the mean of those models.
    """

    weights: tuple[FloatMatrix, ...]  # For each text column, of shape (features, outputs × folds).
    biases: tuple[Floats, ...]
    output_names: tuple[str, ...] = field(metadata={"key": "outputs"})
    fold_count: int = field(default=1, metadata={"key": "folds"})
    by_content: bool = True  # Whether duplicate rows share a fold.

    def list_features(self, schema: Schema) -> list[Feature]:
        """Return the description of each score feature."""
        columns = [replace(column, categories=[]) for column in schema.text_columns]
        return [Feature(column, suffix=f" ({name})") for column in columns for name in self.output_names]

    def validate_fields(self, schema: Schema | None) -> None:
        """Raise ValueError unless the weights and biases match the text columns of `schema`."""
        score_count, columns = len(self.output_names) * self.fold_count, schema.text_columns if schema else []
        shapes = [(TfIdf.from_column(column).width, score_count) for column in columns]
        has_valid_weights = [array.shape for array in self.weights] == shapes
        has_valid_biases = [len(array) for array in self.biases] == [score_count] * len(columns)
        if not (has_valid_weights and has_valid_biases and score_count and self.fold_count in (1, TEXT_FOLD_COUNT)):
            raise ValueError(
                f"text scores require 1 or {TEXT_FOLD_COUNT} folds, and weights and biases for shapes {shapes}"
            )

    def __call__(self, schema: Schema, rows: Rows) -> FloatMatrix:
        assert rows.documents is not None
        folds = assign_text_folds(rows, self.by_content) if self.fold_count > 1 else None
        return self.score_documents(schema, rows.documents, folds)

    def score_documents(self, schema: Schema, documents: Documents, folds: Ints | None = None) -> FloatMatrix:
        """Return scores of shape (rows, text columns × outputs), from the model of each row's fold (default 0)."""
        row_count, parts = len(documents.columns[0]), []
        folds = np.zeros(row_count, np.int64) if folds is None else folds
        for column, texts, weights, biases in zip(schema.text_columns, documents.columns, self.weights, self.biases):
            scores, start = np.empty((row_count, len(self.output_names)), np.float32), 0
            for batch in TfIdf.from_column(column).iter_feature_batches(texts):
                stop = start + len(batch)
                fold_scores = multiply_matrix(batch, weights) + biases
                fold_scores = fold_scores.reshape(len(batch), len(self.output_names), self.fold_count)
                scores[start:stop] = fold_scores[np.arange(len(batch)), :, folds[start:stop]]
                start = stop
            parts.append(scores)
        return np.concatenate(parts, axis=1)

    def average_folds(self) -> TextScores:
        """Return the mean of the folds' models, for scoring new rows."""

        def average_array(array: FloatMatrix) -> FloatMatrix:
            return array.reshape(*array.shape[:-1], len(self.output_names), self.fold_count).mean(axis=-1)

        weights, biases = tuple(map(average_array, self.weights)), tuple(map(average_array, self.biases))
        return TextScores(weights, biases, self.output_names)


def assign_text_folds(rows: Rows, by_content: bool) -> Ints:
    """Return each row's fold, shape (rows,). It depends only on the row or its group, so every pass agrees."""
    keys = rows.groups
    if keys is None:
        keys = hash_row_contents(rows) if by_content else rows.positions.view(np.uint64)
    return (mix_hashes(keys) % np.uint64(TEXT_FOLD_COUNT)).astype(np.int64)


def hash_row_contents(rows: Rows) -> UInt64s:
    """Return a 64-bit hash of each row's features and documents, shape (rows,)."""
    assert rows.documents is not None
    hashes = hash_rows(as_dense(rows.features))
    for texts in rows.documents.columns:
        hashes = mix_hashes(hashes) + texts.compute_hashes()
    return hashes
