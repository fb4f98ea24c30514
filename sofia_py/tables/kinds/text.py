"""Free-text columns: prose, titles or names."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow.compute as pc

from sofia_py.io.formats import arrow
from sofia_py.io.formats.number_text import DEFAULT_PRECISION
from sofia_py.rows.matrix import SparseMatrix, lengths_to_offsets, stack_columns
from sofia_py.rows.ngrams import is_unspaced_script
from sofia_py.rows.schema import (
    CHARACTERS,
    FEATURE,
    FREE_TEXT,
    MAX_VECTOR_LENGTH,
    PAIRS,
    UNSEEN_LEVEL,
    WORDS,
    Column,
    Schema,
)
from sofia_py.rows.strings import TextArray
from sofia_py.rows.tf_idf import TfIdf
from sofia_py.runtime.jit.array_types import Array
from sofia_py.tables.cells import TEXT, to_builtin_value
from sofia_py.tables.heuristics import reject_malformed_values
from sofia_py.tables.kinds.base import CellReader, FormattedColumn
from sofia_py.tables.kinds.category import CategoryKind, hash_rare_categories, select_categories
from sofia_py.tables.statistics import ColumnProfile
from sofia_py.tables.table import ChunkColumn
from sofia_py.tables.values import cast_to_text

_SAMPLE_SIZE = 500  # The number of distinct cells that inference examines.
_MIN_PHRASE_FRACTION = 0.4  # The fraction of cells that must have several words. Many titles have only one.
_MAX_CATEGORY_PHRASES = 100  # Up to this many distinct phrases are only categories, as each has enough rows.
_MIN_SENTENCE_WORDS = 5
_MAX_CATEGORY_CHARACTERS = 100  # Longer text is never a category, so no model stores it.
_MAX_DISTINCT_FRACTION = 0.3  # Text is also categorical if its ratio of distinct values to rows is lower.
# Character n-grams help when words are too rare to learn from, but take five times as much memory.
_MAX_CHARACTER_NGRAM_BYTES = 1 << 24
_NON_WORD_CHARACTER = re.compile(r"[\d@/\\_=]")


class TextKind(CategoryKind):
    """A column of tf-idf features. Short text that repeats is also a category."""

    plural_name = "text"
    missing_value_message = "written as empty text"

    @staticmethod
    def infer_column(profile: ColumnProfile) -> Column | None:
        column, statistics = profile.column, profile.statistics
        cells = statistics.cell_counts or Counter()
        nonblank = (cell for cell in cells if cell.strip() and cell.strip() not in profile.cell_parser.missing)
        sample = list(islice(nonblank, 0, None, max(len(cells) // _SAMPLE_SIZE, 1)))
        row_count = statistics.row_count - sum(count for cell, count in cells.items() if not cell.strip())
        is_long = sum(map(len, sample)) > _MAX_CATEGORY_CHARACTERS * len(sample)
        has_repeats = len(cells) < _MAX_DISTINCT_FRACTION * row_count and not statistics.is_pruned
        if not profile.is_declared:
            if column.role != FEATURE or not sample or 2 * profile.type_counts[TEXT] <= profile.type_counts.total():
                return None
            word_counts = np.array([_count_words(cell) for cell in sample])
            are_sentences = word_counts.mean() >= _MIN_SENTENCE_WORDS and not has_repeats
            is_varied = len(cells) > _MAX_CATEGORY_PHRASES or (not has_repeats and len(cells) >= 50)
            if np.mean(word_counts > 1) < _MIN_PHRASE_FRACTION or not (is_long or are_sentences or is_varied):
                return None
            if not is_long:
                reject_malformed_values(profile)
        values = profile.value_counts if has_repeats and not is_long else Counter[str]()
        repeated = Counter(
            {text: n for text, n in values.items() if n > 1 and 0 < len(text) <= _MAX_CATEGORY_CHARACTERS}
        )
        ngrams = [WORDS, PAIRS]
        is_clustering = profile.options.is_model and not profile.options.is_supervised
        if not is_clustering and statistics.text_bytes <= _MAX_CHARACTER_NGRAM_BYTES:
            ngrams.append(CHARACTERS)
        column = replace(
            column,
            kind=FREE_TEXT,
            categories=select_categories(repeated, profile, is_capped=True),
            ngrams=ngrams,
            length=min(statistics.text_bytes // max(statistics.row_count, 1), MAX_VECTOR_LENGTH),
        )
        return hash_rare_categories(column, repeated, profile)

    @property
    def feature_count(self) -> int:
        return len(self.column.categories) + TfIdf.from_column(self.column).width

    def describe_column(self) -> str:
        count = len(self.column.categories)
        ngrams = f"{TfIdf.from_column(self.column).width} hashed n-grams of {', '.join(self.column.ngrams)}"
        repeated = f"{count} values that repeat, and " if count else ""
        return f"is {self.describe_feature_range('text')}: {repeated}{ngrams}"

    def parse_features(self, cells: ChunkColumn, max_value: float) -> list[Array]:
        """Return only the category level. Most new texts are unseen, so they are treated as missing, silently."""
        if not self.column.categories:
            return []
        return [np.where((levels := self._parse_levels(cells)) <= UNSEEN_LEVEL, np.nan, levels)]

    def make_cell_reader(self, schema: Schema) -> CellReader:
        """Return a reader of strings and nulls only, since Arrow defines the text of other values."""
        read_level = super().make_cell_reader(schema)

        def read_cell(cell: Any) -> Sequence[float] | None:
            if (cell := to_builtin_value(cell)) is not None and type(cell) is not str:
                return None
            if not self.column.categories:
                return ()
            return (levels := read_level(cell)) and (math.nan if levels[0] == UNSEEN_LEVEL else levels[0],)

        return read_cell

    def read_documents(self, cells: ChunkColumn) -> TextArray:
        texts = arrow.to_texts(strings := cast_to_text(cells.cells))
        if missing := cells.cell_parser.missing:
            is_listed = pc.is_in(pc.utf8_trim_whitespace(strings), arrow.make_string_array(list(missing)))
            texts = texts.apply_mask(~arrow.to_numpy(is_listed, bool))
        return replace(texts, data=texts.data.copy())

    def format_libsvm(self, cells: ChunkColumn) -> FormattedColumn:
        texts, parts = self.read_documents(cells), []
        if count := len(self.column.categories):
            levels = self._parse_levels(cells)
            is_seen = levels > UNSEEN_LEVEL
            ones = np.ones(is_seen.sum(), np.float32)
            parts = [SparseMatrix(lengths_to_offsets(is_seen), levels[is_seen].astype(np.uint32), ones, count)]
        features = stack_columns([*parts, TfIdf.from_column(self.column)(texts)])
        return FormattedColumn(self.format_sparse_features(features, DEFAULT_PRECISION), texts.lengths == 0)


def _count_words(cell: str) -> int:
    """Return the word count of `cell`, or 0 if it is mostly codes, addresses or numbers.

    In a script without spaces, two characters count as one word.
    """
    tokens = cell[:1000].split()
    unspaced = 0 if cell.isascii() else sum(map(is_unspaced_script, "".join(tokens)))
    # Two capital letters are more often a code than a word, and a point inside a token indicates a host or file name.
    words = [
        token
        for token in tokens
        if not _NON_WORD_CHARACTER.search(token) and not re.search(r"\w\w\.\w", token) and any(map(str.isalpha, token))
        if len(token) > 2 or not token.isupper() or token.endswith(".")
    ]
    if 2 * max(sum(map(len, words)), unspaced) < sum(map(len, tokens)):
        return 0
    return max(len(words), (unspaced + 1) // 2)
