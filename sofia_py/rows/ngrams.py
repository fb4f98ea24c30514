"""Tokenisation of UTF-8 text in any script, and hashed counts of words, word pairs and character 3- to 5-grams.

A word is a run of letters, digits and marks, case-folded and normalised to NFKD. A symbol is a word by itself. So is
each character of a script without spaces, whose word pairs are therefore its bigrams.

Stored models depend on the bucket of each n-gram, so the hash and the bucket counts must not change.
"""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sofia_py.rows.matrix import SparseMatrix, as_sparse, stack_rows
from sofia_py.rows.schema import CHARACTERS, PAIRS, WORDS
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.jit.array_types import Bytes, Floats, Indices, Ints, UInt64s, i64, u64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import count_trailing_zeros

# Each kind of n-gram has its own range of buckets, so that the many rare pairs cannot collide with words.
FIRST_PAIR_BUCKET, FIRST_CHARACTER_BUCKET, BUCKET_COUNT = 1 << 18, 1 << 20, 3 << 19
_HASH_BASE, _GOLDEN_RATIO = 0x100000001B3, 0x9E3779B97F4A7C15
_BATCH_BYTES = 1 << 17  # The text hashed per batch, which keeps its code points and n-grams in cache.

SPACE = ord(" ")
_UNKNOWN, _SEPARATOR, _LETTER, _STANDALONE, _MARK = range(5)
_CODE_POINT_BITS = 21  # A folded character is up to three code points, packed in one 64-bit word.
_SOUTHEAST_ASIAN_RANGES = (0xE00, 0xEFF), (0x1000, 0x109F), (0x1780, 0x17FF)  # Thai and Lao, Myanmar, Khmer.
_UNSPACED_RANGES = *_SOUTHEAST_ASIAN_RANGES, (0x3040, 0x30FF), (0x3400, 0x9FFF), (0x20000, 0x3FFFF)  # Kana and Han.

# Classifying all of Unicode would take a second, so characters are classified lazily.
_character_classes = np.zeros(1 << _CODE_POINT_BITS, np.uint8)
_folded_characters = np.zeros(1 << _CODE_POINT_BITS, np.uint64)


class TokenisedTexts(NamedTuple):
    """Documents as code points. Each starts with a space, and has one after each of its words."""

    offsets: Ints
    code_points: Indices

    def to_word_lists(self) -> list[list[str]]:
        """Return the list of words of each document."""
        text, offsets = self.code_points.tobytes().decode("utf-32-le"), self.offsets.tolist()
        return [text[start:stop].split() for start, stop in pairwise(offsets)]


def split_words(texts: TextArray) -> TokenisedTexts:
    """Return the normalised words of `texts`."""
    # At worst a character of two bytes becomes three code points and a space.
    code_points = np.empty(2 * len(texts.data) + len(texts) + 1, np.uint32)
    offsets = np.zeros(len(texts) + 1, np.int64)
    unknown, data = np.empty(1024, np.uint32), np.require(texts.data, requirements="W")
    tables = _character_classes, _folded_characters
    while count := _tokenise_texts(texts.offsets, data, *tables, offsets, code_points, unknown):
        for code_point in set(unknown[:count].tolist()):
            _folded_characters[code_point], _character_classes[code_point] = _classify_character(code_point)
    return TokenisedTexts(offsets, code_points[: offsets[-1]])


def is_unspaced_script(character: str) -> bool:
    """Return whether `character` belongs to a script that has no spaces between words."""
    return any(first <= ord(character) <= last for first, last in _UNSPACED_RANGES)


def _classify_character(code_point: int) -> tuple[int, int]:
    """Return the packed code points of the folded character, and its class."""
    if code_point > 0x10FFFF or code_point == 0x200B:  # A zero-width space.
        return 0, _SEPARATOR
    if unicodedata.category(chr(code_point)) == "Cf" or 0xFE00 <= code_point <= 0xFE0F:  # Invisible characters.
        return 0, _MARK
    text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(code_point)).casefold())[:3]
    category = unicodedata.category(text[0])
    packed = sum(ord(c) << _CODE_POINT_BITS * j for j, c in enumerate(text))
    if " " in text or not (category[0] in "LMN" or category in ("Sc", "So") or text[0] in "!?%"):
        return 0, _SEPARATOR
    if category[0] == "M":
        return packed, _MARK
    return packed, _LETTER if category[0] in "LN" and not is_unspaced_script(text[0]) else _STANDALONE


@kernel()
def _tokenise_texts(
    offsets: Ints,
    data: Bytes,
    classes: Bytes,
    folded: UInt64s,
    new_offsets: Ints,
    code_points: Indices,
    unknown: Indices,
) -> int:
    """Return the number of unclassified characters written to `unknown`. If any, classify them and call again."""
    unknown_count, size = 0, u64(0)
    for i in range(len(offsets) - 1):
        position, end, previous_kind = offsets[i], offsets[i + 1], _SEPARATOR
        code_points[size] = SPACE
        size += u64(1)
        while position < end:
            code_point, position = _decode_utf8(data, position, end)
            kind = classes[u64(code_point)]
            if (code_point < 0x80) & ((kind == _LETTER) | (kind == _SEPARATOR)) & (previous_kind != _STANDALONE):
                # ASCII takes no branch at the end of a word, where it would be mispredicted.
                code_points[size] = max(folded[u64(code_point)], u64(SPACE))
                size, previous_kind = size + u64((kind == _LETTER) | (previous_kind == _LETTER)), kind
                continue
            if kind == _UNKNOWN:
                unknown[unknown_count] = code_point
                unknown_count += 1
                if unknown_count == len(unknown):
                    return unknown_count
                continue
            if kind == _MARK:
                if previous_kind == _SEPARATOR:
                    continue
            else:
                if previous_kind != _SEPARATOR and not (kind == _LETTER and previous_kind == _LETTER):
                    code_points[size] = SPACE
                    size += u64(1)
                previous_kind = kind
            packed = folded[u64(code_point)]
            while packed:
                code_points[size] = packed & u64((1 << _CODE_POINT_BITS) - 1)
                size, packed = size + u64(1), packed >> u64(_CODE_POINT_BITS)
        if previous_kind != _SEPARATOR:
            code_points[size] = SPACE
            size += u64(1)
        new_offsets[i + 1] = size
    return unknown_count


@inline
def _decode_utf8(data: Bytes, position: int, end: int) -> tuple[int, int]:
    """Return the code point at `position` and the position of the next. An invalid lead byte decodes as a space."""
    code_point = i64(data[u64(position)])
    if code_point < 0x80:
        return code_point, position + 1
    byte_count = 2 + (code_point >= 0xE0) + (code_point >= 0xF0)
    if code_point < 0xC2 or position + byte_count > end:
        return SPACE, position + 1
    code_point &= 0xFF >> byte_count + 1
    for j in range(1, byte_count):
        code_point = code_point << 6 | i64(data[u64(position + j)]) & 0x3F
    return code_point, position + byte_count


def count_ngrams(texts: TextArray, ngrams: Sequence[str]) -> Iterator[SparseMatrix]:
    """Yield counts up to 255 in batches of shape (documents, BUCKET_COUNT). Character n-grams stay in a padded word."""
    counts, occupied = np.zeros(BUCKET_COUNT, np.uint8), np.zeros(BUCKET_COUNT // 64, np.uint64)
    summary = np.zeros(BUCKET_COUNT // 64**2, np.uint64)
    summary_indices, occupied_indices = np.empty(len(summary), np.uint32), np.empty(len(occupied), np.uint32)
    has_words, has_pairs, has_characters = (int(kind in ngrams) for kind in (WORDS, PAIRS, CHARACTERS))
    starts = np.flatnonzero(np.diff(texts.offsets[:-1] // _BATCH_BYTES)) + 1
    for start, stop in pairwise([0, *starts.tolist(), len(texts)]):
        (offsets, code_points), indptr = split_words(texts[start:stop]), np.zeros(stop - start + 1, np.int64)
        capacity = min(len(code_points) * (1 + 3 * has_characters), BUCKET_COUNT * (stop - start))
        buckets, values = np.empty(capacity, np.uint32), np.empty(capacity, np.float32)
        buffers = counts, occupied, summary, summary_indices, occupied_indices
        _count_buckets(offsets, code_points, has_words, has_pairs, has_characters, *buffers, indptr, buckets, values)
        yield SparseMatrix(indptr, buckets[: indptr[-1]], values[: indptr[-1]], BUCKET_COUNT)


def count_shared_terms(texts: TextArray) -> Counter[str]:
    """Return the number of distinct documents that contain each word and word pair.

    Terms in fewer than three documents are omitted, since they may identify those documents.
    """
    frequencies = Counter[str]()
    for words in dict.fromkeys(map(tuple, split_words(texts).to_word_lists())):
        frequencies.update(dict.fromkeys([*words, *map(" ".join, pairwise(words))]).keys())
    return Counter({_format_term(term): count for term, count in frequencies.items() if count > 2})


def find_bucket_names(texts: TextArray) -> dict[int, str]:
    """Return the most frequent term of `count_shared_terms` for each bucket."""
    terms = [term for term, _ in reversed(count_shared_terms(texts).most_common())]
    encoded_terms = TextArray.from_list([term.encode() for term in terms])
    counts = as_sparse(stack_rows(list(count_ngrams(encoded_terms, [WORDS, PAIRS]))))
    # A pair's own bucket comes after those of its words.
    return {int(counts.indices[stop - 1]): term for term, stop in zip(terms, counts.indptr[1:])}


def _format_term(term: str) -> str:
    is_joined = all(is_unspaced_script(word[0]) for word in term.split())
    return unicodedata.normalize("NFC", term.replace(" ", "") if is_joined else term)


@kernel()
def _count_buckets(
    offsets: Ints,
    code_points: Indices,
    has_words: int,
    has_pairs: int,
    has_characters: int,
    counts: Bytes,
    occupied: UInt64s,
    summary: UInt64s,
    summary_indices: Indices,
    occupied_indices: Indices,
    indptr: Ints,
    buckets: Indices,
    values: Floats,
) -> None:
    """Write CSR counts. `occupied` has a bit per bucket and `summary` one per 64, to order buckets without a sort."""
    entry_count = 0
    for i in range(len(offsets) - 1):
        start, previous_word = offsets[i], u64(0)  # `start` is the space before a word.
        while start + 1 < offsets[i + 1]:
            stop, word = start + 1, u64(1)
            while code_points[u64(stop)] != SPACE:
                word = word * u64(_HASH_BASE) + u64(code_points[u64(stop)])
                stop += 1
            word = _mix_hash(word)
            if has_words:
                _increment_bucket(word, 0, FIRST_PAIR_BUCKET, counts, occupied, summary)
            if has_pairs and start > offsets[i]:
                pair = _mix_hash(previous_word * u64(_HASH_BASE) + word)
                _increment_bucket(pair, FIRST_PAIR_BUCKET, FIRST_CHARACTER_BUCKET, counts, occupied, summary)
            if has_characters:
                for first in range(start, stop - 1):
                    gram = u64(_HASH_BASE) + u64(code_points[u64(first)])
                    gram = gram * u64(_HASH_BASE) + u64(code_points[u64(first + 1)])
                    for last in range(first + 2, min(first + 5, stop + 1)):
                        gram = gram * u64(_HASH_BASE) + u64(code_points[u64(last)])
                        hashed = _mix_hash(gram)
                        _increment_bucket(hashed, FIRST_CHARACTER_BUCKET, BUCKET_COUNT, counts, occupied, summary)
            start, previous_word = stop, word
        count = 0
        for top in range(len(summary)):
            summary_indices[u64(count)] = top
            count += summary[top] != 0
        count = _extract_set_bits(summary, summary_indices, count, occupied_indices, 0)
        first, entry_count = entry_count, _extract_set_bits(occupied, occupied_indices, count, buckets, entry_count)
        for entry in range(u64(first), u64(entry_count)):
            values[entry], counts[buckets[entry]] = counts[buckets[entry]], 0
        indptr[i + 1] = entry_count


@inline
def _extract_set_bits(words: UInt64s, word_indices: Indices, count: int, out: Indices, size: int) -> int:
    """Append the set bits of `words[word_indices[:count]]` to `out[:size]`, clear them, and return the new size.

    Most words have a single set bit, so an inner loop over each word's bits would usually be mispredicted.
    """
    j = 0
    while j < count:
        word_index = word_indices[u64(j)]
        bits = words[word_index]
        out[u64(size)] = u64(64) * u64(word_index) + u64(count_trailing_zeros(bits))
        bits &= bits - u64(1)
        words[word_index], size, j = bits, size + 1, j + (bits == 0)
    return size


@inline
def _mix_hash(word: int) -> int:
    return (word ^ word >> u64(29)) * u64(_GOLDEN_RATIO)


@inline
def _increment_bucket(hashed: int, first: int, stop: int, counts: Bytes, occupied: UInt64s, summary: UInt64s) -> None:
    bucket = u64(first) + ((hashed >> u64(32)) * u64(stop - first) >> u64(32))
    counts[bucket] += counts[bucket] < 255
    occupied[bucket >> u64(6)] |= u64(1) << (bucket & u64(63))
    summary[bucket >> u64(12)] |= u64(1) << (bucket >> u64(6) & u64(63))
