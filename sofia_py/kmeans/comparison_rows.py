"""The rows that duplicate detection compares: the preprocessed rows, plus what preprocessing has dropped from them.

Imputation, unseen categories and words without a feature would otherwise make different rows equal.
"""

import numpy as np

from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, as_sparse, stack_columns
from sofia_py.rows.schema import VECTOR, Column
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.jit.array_types import Array

_TEXT_HASH_COLUMNS = 4_194_301  # A prime.
# Texts that differ only in what is not an n-gram, such as punctuation, are this far apart.
_EXACT_TEXT_DISTANCE = 1e-3


def build_comparison_rows(
    columns: ModelColumns, rows: Rows, preprocessed: Matrix, radius: float
) -> tuple[Matrix, Array]:
    """Return `preprocessed` with extra columns, and a mask of shape (rows,) of the rows that can be compared.

    The extra columns never reduce a distance, so the probes of the preprocessed rows remain valid.
    """
    tile = columns.build_tile(rows)
    if not columns.schema:
        unseen_norms = tile.unseen_squared_norms
        return preprocessed, np.ones(len(rows), bool) if unseen_norms is None else unseen_norms == 0
    values, level_counts = as_dense(tile.matrix), columns.level_counts
    is_missing, is_vector = np.isnan(values), np.array([f.column.kind == VECTOR for f in columns.features], bool)
    is_unseen = (level_counts > 0) & ((values < 0) | (values >= level_counts))
    has_content = ~is_missing.all(axis=1)
    # A missing value matches only another missing value.
    indicators = is_missing.compress(~is_vector, axis=1) * np.float32(min(2 * radius, 1e15) + 1)
    if tile.documents or isinstance(preprocessed, SparseMatrix):
        parts = [as_sparse(preprocessed), as_sparse(indicators).filter_entries(indicators.ravel() > 0)]
        for column, texts in zip(columns.schema.text_columns, tile.documents.columns if tile.documents else ()):
            parts += _build_text_columns(column, texts)
            has_content |= texts.lengths > 0
        matrix: Matrix = stack_columns(parts)
    else:
        matrix = np.hstack([preprocessed, indicators])
    return matrix, has_content & ~(is_unseen | (is_missing & is_vector)).any(axis=1)


def _build_text_columns(column: Column, texts: TextArray) -> list[SparseMatrix]:
    """Return the n-grams that the model lacks, and a one-hot hash of each text, which is all that one without has."""
    from sofia_py.rows.ngrams import split_words
    from sofia_py.rows.tf_idf import TfIdf

    has_words = np.diff(split_words(texts)[0]) > 0
    hash_values = np.where(has_words, _EXACT_TEXT_DISTANCE / np.sqrt(2), 1).astype(np.float32)
    hashes = (texts.compute_hashes() % np.uint64(_TEXT_HASH_COLUMNS)).astype(np.uint32)
    one_hot = SparseMatrix(np.arange(len(texts) + 1), hashes, hash_values, _TEXT_HASH_COLUMNS)
    return [TfIdf.from_column(column).compute_dropped_features(texts), one_hot]
