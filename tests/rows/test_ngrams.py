"""Tokenisation, hashed n-grams and tf-idf, compared with scikit-learn."""

import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfVectorizer

from sofia_py.rows import ngrams
from sofia_py.rows.matrix import as_dense
from sofia_py.rows.ngrams import split_words
from sofia_py.rows.schema import NGRAM_KINDS, Column
from sofia_py.rows.strings import TextArray
from sofia_py.rows.tf_idf import TfIdf, add_document_frequencies, attach_idf
from sofia_py.runtime.errors import SofiaError

WORDS = ["the", "cat", "sat", "on", "a", "mat", "while", "dogs", "barked", "loudly", "at", "night"]


def make_texts(*documents):
    return TextArray.from_list([document.encode() for document in documents])


def fit_vectoriser(documents, kinds):
    frequencies = np.zeros(ngrams.BUCKET_COUNT, np.uint32)
    add_document_frequencies(frequencies, documents, kinds)
    return TfIdf.from_column(attach_idf(Column("text", ngrams=list(kinds)), frequencies, len(documents), 1 << 18))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don't  STOP-me,now!", ["don", "t", "stop", "me", "now", "!"]),
        ("Straße ＷＩＤＥ soft\u00adhyphen", ["strasse", "wide", "softhyphen"]),
        ("Привет, МИР", ["привет", "мир"]),
        ("我爱Python编程", ["我", "爱", "python", "编", "程"]),
        ("ｶﾞｷが", ["ガ", "キ", "が"]),
        ("नमस्ते दुनिया", ["नमस्ते", "दुनिया"]),
        ("좋은 영화👍", ["좋은", "영화", "👍"]),
        (" ... ", []),
    ],
)
def test_split_words_handles_any_script(text, words):
    for form in "NFC", "NFD":
        actual = split_words(make_texts(unicodedata.normalize(form, text))).to_word_lists()[0]
        assert [unicodedata.normalize("NFC", word) for word in actual] == words


@settings(max_examples=60)
@given(st.lists(st.one_of(st.binary(max_size=30), st.text(max_size=30).map(str.encode)), max_size=5))
def test_ngram_counts_are_sorted_and_independent_of_other_rows(documents):
    (batch_counts,) = ngrams.count_ngrams(TextArray.from_list(documents), NGRAM_KINDS)
    for row, document in enumerate(documents):
        (row_counts,) = ngrams.count_ngrams(TextArray.from_list([document]), NGRAM_KINDS)
        assert batch_counts[row : row + 1].indices.tolist() == sorted(set(row_counts.indices.tolist()))
        assert batch_counts[row : row + 1].values.tolist() == row_counts.values.tolist()


def test_tf_idf_inner_products_match_sklearn(monkeypatch):
    monkeypatch.setattr(ngrams, "_BATCH_BYTES", 100)
    rng = np.random.default_rng(0)
    documents = [" ".join(rng.choice(WORDS, rng.integers(3, 20))) for _ in range(40)]
    options = {"sublinear_tf": True, "min_df": 2}
    by_word = TfidfVectorizer(token_pattern=r"\w+", ngram_range=(1, 2), **options).fit_transform(documents)
    by_character = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), **options).fit_transform(documents)
    vectoriser = fit_vectoriser(make_texts(*documents), NGRAM_KINDS)
    actual = as_dense(vectoriser(make_texts(*documents)))
    assert vectoriser.width == by_word.shape[1] + by_character.shape[1]
    expected = (by_word @ by_word.T + by_character @ by_character.T).toarray() / 2
    np.testing.assert_allclose(actual @ actual.T, expected, atol=0.01)  # An idf is stored in a byte.


def test_feature_names_omit_rare_terms():
    documents = make_texts("北京 Café one", "北京 café two", "北京 CAFÉ two", "北京 café secret", "secret")
    names = fit_vectoriser(documents, ["words", "pairs"]).find_feature_names(documents)
    assert set(names) == {"", "北", "京", "北京", "京 café", "café"}


def test_text_array_indexes_and_hashes_by_row():
    documents = make_texts("ab", "", "cde", "ab")
    selected = documents[np.array([2, 1, 0])]
    assert [selected.get_bytes(row) for row in range(3)] == [b"cde", b"", b"ab"]
    assert len(set(documents.compute_hashes().tolist())) == 3


def test_corrupt_idf_is_rejected():
    with pytest.raises(SofiaError, match="corrupt idf"):
        TfIdf.from_column(Column("text", idf="eJw="))
