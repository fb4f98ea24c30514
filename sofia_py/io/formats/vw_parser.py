"""The parser and the feature hashing for Vowpal Wabbit's text.

    [label [importance [base]]] ['tag]|namespace[:scale] feature[:value] … |namespace …

Lines are interpreted as in VW 9.11. Where VW would warn and use only part of a line, the row is bad.
"""

from dataclasses import dataclass

import numpy as np

from sofia_py.io.formats.number_text import (
    COLON,
    FLOAT32_MAX,
    MINUS,
    NEWLINE,
    PADDING,
    PLUS,
    RETURN,
    SPACE,
    TAB,
    WRITE_PADDING_BYTES,
    ZERO,
    get_byte,
    is_blank,
    is_digit,
    scan_number,
    skip_blanks,
    skip_byte_order_mark,
    write_byte,
    write_integer,
)
from sofia_py.rows.matrix import SparseMatrix
from sofia_py.rows.strings import TextArray, Vocabulary
from sofia_py.runtime.jit.array_types import (
    Bytes,
    Doubles,
    Floats,
    IndexMatrix,
    Indices,
    IntMatrix,
    Ints,
    UInt64s,
    i64,
    u64,
)
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import (
    MASK_LANES,
    copy_bytes,
    count_ones,
    count_trailing_zeros,
    load_word,
    mask_bytes_between,
)

UINT32_MASK = 2**32 - 1
HASH_OF_N = 0xC651D8AC  # VW's hash of "n", the namespace that libsvm2vw writes.

BAR, QUOTE, CARET = b"|'^"
# The columns of `records`. The first three are as in libsvm_parser, and those from LABEL on are offsets in the text.
LINE, OFFSET, STATE, LABEL, LABEL_END, TAG, TAG_END, FIRST_BAR, ERROR_OFFSET = range(9)
# The values of STATE. A structured label, such as a list of costs, can be copied but not trained on.
SIMPLE, STRUCTURED, NO_BAR, BAD_IMPORTANCE, BAD_NAMESPACE, BAD_VALUE, BAD_RETURN = range(7)
# The columns of `origins`: a feature's row, and the offsets of its namespace and its name.
_ROW, _NAMESPACE, _NAME = range(3)

_ONES = 0x0101010101010101
_NAN, _INF = (int.from_bytes(word, "little") for word in (b"nan", b"inf"))


@dataclass(frozen=True)
class HashingOptions:
    """Which features are read, and how their names map to indices."""

    namespaces: tuple[str, ...] = ()  # Empty means all. VW's default namespace is "".
    restore_libsvm_indices: bool = False  # Whether `|n 5` is feature 5, as it was before libsvm2vw wrote it.
    width: int = 2**32  # Indices of `width` or more wrap around to [1, width).


@dataclass(frozen=True)
class ParsedVw:
    text: Bytes
    features: SparseMatrix
    vocabulary: Vocabulary
    labels: Doubles
    importances: Doubles
    records: IntMatrix
    line_count: int

    def get_field_texts(self, start_column: int, end_column: int) -> TextArray:
        """Return each row's text between the offsets in two columns of `records`."""
        return TextArray.from_ranges(self.text, self.records[:, start_column], self.records[:, end_column])


def parse_vw(text: Bytes, hashing: HashingOptions, max_value: float = FLOAT32_MAX) -> ParsedVw:
    """Return the rows of `text`, which ends with PADDING. An invalid line becomes an empty row with an error STATE."""
    assert text[-len(PADDING) :].tobytes() == PADDING
    counts = np.zeros(2, np.int64)
    _count_lines_and_spaces(text, counts)
    max_rows, max_entries = counts.tolist()
    records, labels, importances = np.zeros((max_rows, 9), np.int64), np.empty(max_rows), np.empty(max_rows)
    keys, values = np.empty(max_entries, np.uint64), np.empty(max_entries, np.float32)
    origins = np.empty((max_entries, 3), np.uint32)
    indptr = np.zeros(max_rows + 1, np.int64)
    selected = TextArray.from_list([name.encode() for name in hashing.namespaces])
    settings = selected.offsets, selected.data.copy(), hashing.restore_libsvm_indices, hashing.width, max_value
    row_count = _parse_rows(text, *settings, records, labels, importances, indptr, keys, values, origins)
    indptr, keys = indptr[: row_count + 1], keys[: indptr[row_count]]

    keys.sort()  # One sort orders the features of every row, and groups the occurrences of each name.
    indices, sums = np.empty(len(keys), np.uint32), np.empty(len(keys), np.float32)
    _scatter_to_rows(keys, values, origins, indptr[:-1].copy(), indptr, indices, sums)
    hashes = (keys >> np.uint64(32)).astype(np.uint32)
    is_first = np.append(True, hashes[1:] != hashes[:-1])[: len(keys)]
    ids, first_origins = hashes[is_first], origins[keys[is_first].astype(np.uint32)]
    features = SparseMatrix(indptr, indices[: indptr[-1]], sums[: indptr[-1]], int(ids.max(initial=0)) + 1)
    vocabulary = Vocabulary(ids, _build_feature_names(text, ids, first_origins), hashing.namespaces)
    return ParsedVw(
        text, features, vocabulary, labels[:row_count], importances[:row_count], records[:row_count], max_rows - 1
    )


def _build_feature_names(text: Bytes, ids: Indices, origins: IndexMatrix) -> TextArray:
    """Return `namespace^name` for each feature, as VW's --audit prints it."""
    offsets = np.zeros(len(ids) + 1, np.int64)
    capacity = _write_feature_names(text, ids, origins, offsets, np.empty(0, np.uint8))
    out = np.empty(capacity + WRITE_PADDING_BYTES, np.uint8)
    _write_feature_names(text, ids, origins, offsets, out)
    return TextArray(offsets, out[: offsets[-1]].copy())


@kernel()
def _count_lines_and_spaces(text: Bytes, counts: Ints) -> None:
    """Count newlines and blanks. Every feature follows a blank, so that count bounds the number of features."""
    line_count = blank_count = 0
    for cursor in range(0, len(text) - len(PADDING) + 1, MASK_LANES):
        line_count += count_ones(mask_bytes_between(text, cursor, NEWLINE, NEWLINE))
        blanks = mask_bytes_between(text, cursor, SPACE, SPACE) | mask_bytes_between(text, cursor, TAB, TAB)
        blank_count += count_ones(blanks)
    counts[0], counts[1] = line_count, blank_count


@kernel()
def _parse_rows(
    text: Bytes,
    selected_offsets: Ints,
    selected: Bytes,
    restore_libsvm_indices: bool,
    width: int,
    max_value: float,
    records: IntMatrix,
    labels: Doubles,
    importances: Doubles,
    indptr: Ints,
    keys: UInt64s,
    values: Floats,
    origins: IndexMatrix,
) -> int:
    """Fill the arrays from `records` on, and return the number of rows. A key is `index << 32 | entry`."""
    row = line_number = cursor = 0
    while cursor <= len(text) - len(PADDING):
        line_number, record = line_number + 1, records[row]
        record[LINE], record[OFFSET] = line_number, cursor
        cursor = skip_byte_order_mark(text, cursor)
        if get_byte(text, _skip_whitespace(text, cursor)) == NEWLINE:
            cursor = _skip_whitespace(text, cursor) + 1
            continue
        labels[row], importances[row], state = _scan_label_and_tag(text, cursor, record)
        cursor, entry = record[FIRST_BAR], indptr[row]

        while state <= STRUCTURED and get_byte(text, cursor) == BAR:
            namespace, end, scale = cursor + 1, _find_name_end(text, cursor + 1), 1.0
            seed, unnamed_count = _hash_name(text, namespace, end, 0), 0
            is_selected = _is_selected_namespace(text, namespace, end, selected_offsets, selected)
            record[ERROR_OFFSET], cursor = namespace, end
            if get_byte(text, end) == COLON:
                scale, cursor, _ = scan_number(text, end + 1)
                if end == namespace or cursor == end + 1 or not _is_word_end(get_byte(text, cursor)):
                    state = BAD_NAMESPACE

            while state <= STRUCTURED and is_blank(get_byte(text, cursor)):
                name = cursor + 1
                cursor = end = _find_name_end(text, name)
                index, value = _hash_name(text, name, end, seed), scale
                if get_byte(text, end) == COLON:
                    value, cursor, _ = scan_number(text, skip_blanks(text, end + 1))
                    if cursor > skip_blanks(text, end + 1):
                        value, is_valid = value * scale, _is_word_end(get_byte(text, cursor))
                        if end == name:  # Values without names are numbered in order.
                            index, unnamed_count = (seed + unnamed_count) & UINT32_MASK, unnamed_count + 1
                    else:  # A string value makes one feature of the pair, which is not scaled.
                        value, cursor = 1.0, _find_string_end(text, end + 1)
                        index = _hash_name(text, end + 1, cursor, index)
                        is_valid = _is_string_value(text, end + 1, cursor)
                    if not is_valid:
                        record[ERROR_OFFSET], state = name, BAD_VALUE
                elif end == name:
                    continue
                if not abs(value) <= max_value and is_selected:
                    record[ERROR_OFFSET], state = name, BAD_VALUE
                if is_selected and value != 0:
                    if restore_libsvm_indices and seed == HASH_OF_N:
                        index = (index - seed) & UINT32_MASK
                    if index >= width:
                        index = 1 + index % (width - 1)
                    keys[entry], values[entry] = u64(index) << u64(32) | u64(entry), value
                    origins[entry, _ROW], origins[entry, _NAMESPACE], origins[entry, _NAME] = row, namespace, name
                    entry += 1

        if state <= STRUCTURED and get_byte(text, _skip_whitespace(text, cursor)) != NEWLINE:
            state = BAD_RETURN
        if state > STRUCTURED:
            labels[row], importances[row], entry = np.nan, 1.0, indptr[row]
        while get_byte(text, cursor) != NEWLINE:
            cursor += 1
        record[STATE], row, cursor = state, row + 1, cursor + 1
        indptr[row] = entry
    return row


@inline
def _scan_label_and_tag(text: Bytes, start: int, record: Ints) -> tuple[float, float, int]:
    """Record the offsets of the label, the tag and the first bar. Return the label, the importance and a state."""
    bar, tab = start, -1
    while get_byte(text, bar) != BAR and get_byte(text, bar) != NEWLINE:
        if tab < 0 and get_byte(text, bar) == TAB:
            tab = bar
        bar += 1
    has_bar = get_byte(text, bar) == BAR
    while not has_bar and get_byte(text, bar - 1) == RETURN:
        bar -= 1
    start = min(skip_blanks(text, max(start, tab + 1)), bar)  # VW ignores what precedes a tab.
    end = _trim_trailing_spaces(text, start, bar)
    last_token = end
    while last_token > start and get_byte(text, last_token - 1) != SPACE:
        last_token -= 1
    record[TAG] = record[TAG_END] = record[FIRST_BAR] = bar
    if last_token < end and (end == bar or get_byte(text, last_token) == QUOTE):
        record[TAG], record[TAG_END] = last_token + (get_byte(text, last_token) == QUOTE), end
        end = _trim_trailing_spaces(text, start, last_token)
    record[LABEL], record[LABEL_END] = start, end

    label, importance, state = _scan_label(text, start, end, record)
    if not has_bar and (state != SIMPLE or scan_number(text, start)[1] == start):
        state = NO_BAR
    return label, importance, state


@inline
def _scan_label(text: Bytes, start: int, end: int, record: Ints) -> tuple[float, float, int]:
    for cursor in range(start, end):
        if get_byte(text, cursor) == COLON:
            return np.nan, 1.0, STRUCTURED
    label, importance, token_count, cursor = np.nan, 1.0, 0, start
    while cursor < end:
        number, number_end, _ = scan_number(text, cursor)
        is_number = number_end > cursor and is_blank(get_byte(text, number_end)) and abs(number) <= FLOAT32_MAX
        if token_count and not (is_number and (token_count > 1 or number >= 0)):
            record[ERROR_OFFSET] = cursor
            return np.nan, 1.0, BAD_IMPORTANCE
        if not is_number or token_count > 2 or (token_count == 2 and number != 0):
            return np.nan, importance, STRUCTURED
        if token_count == 0:
            label = number
        elif token_count == 1:
            importance = number
        token_count, cursor = token_count + 1, skip_blanks(text, number_end)
    return label, importance, SIMPLE


@inline
def _trim_trailing_spaces(text: Bytes, start: int, end: int) -> int:
    while end > start and get_byte(text, end - 1) == SPACE:
        end -= 1
    return end


@inline
def _skip_whitespace(text: Bytes, cursor: int) -> int:
    while is_blank(get_byte(text, cursor)) or get_byte(text, cursor) == RETURN:
        cursor += 1
    return cursor


@inline
def _is_whitespace(byte: int) -> bool:
    return byte <= SPACE and (byte == SPACE or byte == NEWLINE or byte == TAB or byte == RETURN)


@inline
def _is_word_end(byte: int) -> bool:
    return _is_whitespace(byte) or byte == BAR


@inline
def _find_name_end(text: Bytes, cursor: int) -> int:
    """Return the end offset of a name. Scan eight bytes at a time, as a byte loop would mispredict its exit."""
    while True:
        word = load_word(text, cursor)
        colons, bars = word ^ u64(COLON * _ONES), word ^ u64(BAR * _ONES)
        stops = _mask_bytes_below(word, SPACE + 1) | _mask_bytes_below(colons, 1) | _mask_bytes_below(bars, 1)
        cursor += count_trailing_zeros(stops) >> 3
        if stops:
            if get_byte(text, cursor) >= SPACE or _is_whitespace(get_byte(text, cursor)):
                return cursor
            cursor += 1  # Any other control code is part of the name.


@inline
def _mask_bytes_below(word: int, bound: int) -> int:
    """Return a word with the top bit set in the first byte below `bound`, and possibly in later bytes."""
    return (word - u64(bound * _ONES)) & ~word & u64(_ONES) << u64(7)


@inline
def _find_string_end(text: Bytes, cursor: int) -> int:
    """Return the end offset of a string value, which may contain bars and colons."""
    while not _is_whitespace(get_byte(text, cursor)):
        cursor += 1
    return cursor


@inline
def _is_string_value(text: Bytes, start: int, end: int) -> bool:
    """Return whether a non-numeric value is a valid string. VW reads one that starts with nan or inf as a number."""
    start += start < end and (get_byte(text, start) == PLUS or get_byte(text, start) == MINUS)
    prefix = (load_word(text, start) | u64(0x202020)) & u64(0xFFFFFF)
    return end > start and get_byte(text, start) != BAR and prefix != u64(_NAN) and prefix != u64(_INF)


@inline
def _is_selected_namespace(text: Bytes, start: int, end: int, offsets: Ints, names: Bytes) -> bool:
    """Return whether `text[start:end]` is one of `names`, or True if there are none."""
    for i in range(len(offsets) - 1):
        if offsets[i + 1] - offsets[i] == end - start:
            matched = 0
            while start + matched < end and names[offsets[i] + matched] == text[start + matched]:
                matched += 1
            if start + matched == end:
                return True
    return len(offsets) == 1


@kernel()
def _scatter_to_rows(
    keys: UInt64s, values: Floats, origins: IndexMatrix, ends: Ints, indptr: Ints, indices: Indices, sums: Floats
) -> None:
    """Distribute the sorted keys to their rows, whose `ends` start at `indptr`. Sum repeated features, as VW does."""
    for key in keys:
        index, entry = key >> u64(32), key & u64(UINT32_MASK)
        row = origins[entry, _ROW]
        end = ends[row]
        if end > indptr[row] and u64(indices[end - 1]) == index:
            sums[end - 1] += values[entry]
        else:
            indices[end], sums[end], ends[row] = index, values[entry], end + 1
    entry_count = 0
    for i in range(len(ends)):  # Close the gaps that repeated features left.
        start, indptr[i] = indptr[i], entry_count
        for source in range(start, ends[i]):
            indices[entry_count], sums[entry_count], entry_count = indices[source], sums[source], entry_count + 1
    indptr[len(ends)] = entry_count


@kernel()
def _write_feature_names(text: Bytes, ids: Indices, origins: IndexMatrix, offsets: Ints, out: Bytes) -> int:
    """Write the names, and return the capacity in bytes that they need. If `out` is empty, only measure."""
    capacity = cursor = 0
    for j in range(len(ids)):
        namespace, name = i64(origins[j, _NAMESPACE]), i64(origins[j, _NAME])
        namespace_end, end = _find_name_end(text, namespace), _find_name_end(text, name)
        if get_byte(text, end) == COLON:
            value = skip_blanks(text, end + 1)
            if scan_number(text, value)[1] == value:
                end = _find_string_end(text, end)
        capacity += namespace_end - namespace + 1 + max(end - name, 10)
        if len(out):
            if namespace_end > namespace:
                cursor = write_byte(out, copy_bytes(out, cursor, text, namespace, namespace_end - namespace), CARET)
            cursor = copy_bytes(out, cursor, text, name, end - name)
            if end == name:
                seed = _hash_name(text, namespace, namespace_end, 0)
                cursor = write_integer(out, cursor, (i64(ids[j]) - seed) & UINT32_MASK)
            offsets[j + 1] = cursor
    return capacity


@inline
def _hash_name(text: Bytes, start: int, end: int, seed: int) -> int:
    """Return VW's 32-bit hash, before masking to `-b` bits: value plus seed for digits, else MurmurHash3."""
    value = 0
    for cursor in range(start, end):
        if not is_digit(get_byte(text, cursor)):
            return _compute_murmur3(text, start, end, seed)
        value = (value * 10 + get_byte(text, cursor) - ZERO) & UINT32_MASK
    return (value + seed) & UINT32_MASK


@inline
def _compute_murmur3(text: Bytes, start: int, end: int, seed: int) -> int:
    """Return Austin Appleby's 32-bit MurmurHash3 of `text[start:end]`."""
    state, cursor = seed, start
    while cursor + 4 <= end:
        state = _rotate_left(state ^ _scramble_word(i64(load_word(text, cursor) & u64(UINT32_MASK))), 13)
        state, cursor = (state * 5 + 0xE6546B64) & UINT32_MASK, cursor + 4
    state ^= _scramble_word(i64(load_word(text, cursor) & u64((1 << 8 * (end - cursor)) - 1)))
    state ^= (end - start) & UINT32_MASK
    state = _multiply_uint32(state ^ state >> 16, 0x85EBCA6B)
    state = _multiply_uint32(state ^ state >> 13, 0xC2B2AE35)
    return state ^ state >> 16


@inline
def _scramble_word(word: int) -> int:
    return _multiply_uint32(_rotate_left(_multiply_uint32(word, 0xCC9E2D51), 15), 0x1B873593)


@inline
def _multiply_uint32(word: int, factor: int) -> int:
    return i64(u64(word) * u64(factor) & u64(UINT32_MASK))


@inline
def _rotate_left(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) & UINT32_MASK
