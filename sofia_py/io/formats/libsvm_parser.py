"""The libsvm parser. A line is `[label[,label…]] [qid:ID] index:value … [# comment]`.

A fast path validates canonical features 64 bytes at a time. Such a feature is `INDEX:[-]DIGITS[.DIGITS]`, followed by
one space or a newline, and the indices ascend. Each class of byte becomes a bit mask. Adding a run's first bit to the
mask of digits carries to the byte after the run, so a few additions validate every token in the window at once (as
simdjson finds strings). Knowing the tokens' boundaries also lets the CPU convert several of them concurrently.
"""

from dataclasses import dataclass, replace

import numpy as np

from sofia_py.io.formats.number_text import (
    COLON,
    COMMA,
    FLOAT32_MAX,
    HASH,
    INTEGER_POWERS_OF_TEN,
    MINUS,
    NEWLINE,
    PADDING,
    POINT,
    POWERS_OF_TEN,
    QUESTION_MARK,
    RETURN,
    SPACE,
    ZERO,
    decode_digits,
    get_byte,
    is_blank,
    is_token_end,
    scan_integer,
    scan_number,
    skip_blanks,
    skip_byte_order_mark,
    write_byte,
)
from sofia_py.rows.matrix import SparseMatrix
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.jit.array_types import Array, Bytes, Doubles, Floats, Indices, IntMatrix, Ints, u64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import (
    MASK_LANES,
    copy_bytes,
    count_leading_zeros,
    count_ones,
    count_trailing_zeros,
    load_word,
    mask_bytes_between,
    swap_bytes,
)

MAX_FEATURE_INDEX = 2**32 - 1

# The columns of `records`. START and END enclose a row's features; for a bad row, START locates the bad token.
LINE, OFFSET, STATE, START, END = range(5)
# The values of STATE. A canonical row has single spaces, and only numbers that every reader parses correctly.
CANONICAL, NON_CANONICAL, UNSORTED, BAD_LABEL, BAD_FEATURE, REPEATED_INDEX = range(6)

_SIGNED_POWERS = POWERS_OF_TEN[:16].repeat(2) * ([1, -1] * 16)  # A lookup of the sign avoids a branch.

_QID = int.from_bytes(b"qid:", "little")


@dataclass(frozen=True)
class ParsedLibsvm:
    text: Bytes
    features: SparseMatrix
    value_starts: Indices  # The offset of each value in `text`.
    labels: Doubles
    annotations: TextArray
    records: IntMatrix
    line_count: int


def parse_libsvm(
    text: Bytes, weighted: bool = False, max_value: float = FLOAT32_MAX, validate_only: bool = False
) -> ParsedLibsvm:
    """Return the rows of `text`, which ends with PADDING. An invalid line becomes a row with an error STATE.

    With `validate_only`, for callers that copy canonical rows verbatim, such a row may lack all but its last feature.
    """
    assert text[-len(PADDING) :].tobytes() == PADDING
    counts = np.zeros(2, np.int64)
    _count_lines_and_colons(text, counts)
    max_rows, max_entries = counts.tolist()
    indptr, annotation_offsets = np.zeros(max_rows + 1, np.int64), np.zeros(max_rows + 1, np.int64)
    indices, value_starts = np.empty(max_entries, np.uint32), np.empty(max_entries, np.uint32)
    values, labels = np.empty(max_entries, np.float32), np.empty(max_rows)
    annotations, records = np.empty(len(text) + 3 * max_rows, np.uint8), np.empty((max_rows, 5), np.int64)
    outputs = indptr, indices, values, value_starts, labels, annotation_offsets, annotations, records
    row_count = _parse_rows(text, weighted, max_value, validate_only, *outputs)
    entry_count = indptr[row_count]
    width = int(indices[:entry_count].max(initial=0)) + 1
    parsed = ParsedLibsvm(
        text,
        SparseMatrix(indptr[: row_count + 1], indices[:entry_count], values[:entry_count], width),
        value_starts[:entry_count],
        labels[:row_count],
        TextArray(annotation_offsets[: row_count + 1], annotations[: annotation_offsets[row_count]].copy()),
        records[:row_count],
        max_rows - 1,
    )
    return _sort_features(parsed) if (parsed.records[:, STATE] == UNSORTED).any() else parsed


def _sort_features(parsed: ParsedLibsvm) -> ParsedLibsvm:
    """Sort each row's features by index, in place, and mark the rows that repeat an index as bad."""
    features, value_starts = parsed.features, parsed.value_starts
    keys = features.get_row_indices() << 32 | features.indices
    order = np.argsort(keys, kind="stable")
    for array in keys, features.indices, features.values, value_starts:
        array[:] = array[order]
    repeats = np.flatnonzero(keys[1:] == keys[:-1])[::-1] + 1
    parsed.records[keys[repeats] >> 32, STATE] = REPEATED_INDEX
    parsed.records[keys[repeats] >> 32, START] = features.indices[repeats]
    return _clear_rows(parsed, parsed.records[:, STATE] == REPEATED_INDEX) if len(repeats) else parsed


def _clear_rows(parsed: ParsedLibsvm, is_bad: Array) -> ParsedLibsvm:
    """Return `parsed` with a placeholder for each row in the mask `is_bad`: no features, and the label `?`."""
    entry_mask = ~is_bad[parsed.features.get_row_indices()]
    annotations = TextArray.concatenate([parsed.annotations, TextArray.from_list([b"?"])])
    return replace(
        parsed,
        features=parsed.features.filter_entries(entry_mask),
        value_starts=parsed.value_starts[entry_mask],
        labels=np.where(is_bad, np.nan, parsed.labels),
        annotations=annotations[np.where(is_bad, len(is_bad), np.arange(len(is_bad)))],
    )


@kernel()
def _count_lines_and_colons(text: Bytes, counts: Ints) -> None:
    line_count = colon_count = 0
    for cursor in range(0, len(text) - len(PADDING) + 1, MASK_LANES):
        line_count += count_ones(mask_bytes_between(text, cursor, NEWLINE, NEWLINE))
        colon_count += count_ones(mask_bytes_between(text, cursor, COLON, COLON))
    counts[0], counts[1] = line_count, colon_count


@kernel()
def _parse_rows(
    text: Bytes,
    weighted: bool,
    max_value: float,
    validate_only: bool,
    indptr: Ints,
    indices: Indices,
    values: Floats,
    value_starts: Indices,
    labels: Doubles,
    annotation_offsets: Ints,
    annotations: Bytes,
    records: IntMatrix,
) -> int:
    """Fill the arrays from `indptr` on, and return the number of rows."""
    row = line_number = cursor = 0
    while cursor <= len(text) - len(PADDING):
        line_number, line_start = line_number + 1, cursor
        cursor = skip_blanks(text, skip_byte_order_mark(text, cursor))
        if get_byte(text, cursor) == HASH or _is_line_end(text, cursor):
            cursor = _find_line_end(text, cursor) + 1
            continue

        labels[row], cursor, annotation_end, state = _scan_label_and_qid(
            text, cursor, weighted, annotations, annotation_offsets[row]
        )
        start, end, entry = cursor, cursor, indptr[row]
        if state == CANONICAL:
            scan_start = _skip_canonical(text, cursor) if validate_only else cursor
            while True:
                end, entry, state = _scan_features(
                    text, scan_start, max_value, indices, values, value_starts, indptr[row]
                )
                if state == CANONICAL or scan_start == start:
                    break
                scan_start = start  # The row is not canonical, so the skipped part must be parsed too.
            cursor = skip_blanks(text, end)
        if state >= BAD_LABEL:
            labels[row], start, entry = np.nan, cursor, indptr[row]
            annotation_end = write_byte(annotations, annotation_offsets[row], QUESTION_MARK)
        elif get_byte(text, cursor) == HASH:
            comment_end = _find_line_end(text, cursor)
            while is_blank(get_byte(text, comment_end - 1)) or get_byte(text, comment_end - 1) == RETURN:
                comment_end -= 1
            annotation_end = write_byte(annotations, annotation_end, SPACE)
            annotation_end = copy_bytes(annotations, annotation_end, text, cursor, comment_end - cursor)

        record = records[row]
        record[LINE], record[OFFSET], record[STATE] = line_number, line_start, state
        record[START], record[END] = start, end
        row += 1
        indptr[row], annotation_offsets[row] = entry, annotation_end
        cursor = _find_line_end(text, cursor) + 1
    return row


@inline
def _find_line_end(text: Bytes, cursor: int) -> int:
    while get_byte(text, cursor) != NEWLINE:
        cursor += 1
    return cursor


@inline
def _is_line_end(text: Bytes, cursor: int) -> bool:
    while get_byte(text, cursor) == RETURN or is_blank(get_byte(text, cursor)):
        cursor += 1
    return get_byte(text, cursor) == NEWLINE


@inline
def _scan_label_and_qid(
    text: Bytes, start: int, weighted: bool, annotations: Bytes, out_offset: int
) -> tuple[float, int, int, int]:
    """Copy the labels and `qid` to `annotations`. Return the label, the read and write offsets, and a state."""
    cursor, label = start, np.nan
    digits_end = scan_integer(text, cursor)[1]
    if get_byte(text, cursor) == QUESTION_MARK and is_token_end(get_byte(text, cursor + 1)):
        cursor += 1
    elif not (_is_qid(text, cursor) or (digits_end > cursor and get_byte(text, digits_end) == COLON and not weighted)):
        has_weight = False
        while True:
            number, end, _ = scan_number(text, cursor)
            if end == cursor or abs(number) > FLOAT32_MAX:
                return label, start, out_offset, BAD_LABEL
            if not has_weight:
                label = number if cursor == start else np.nan
            cursor, separator = end, get_byte(text, end)
            if is_token_end(separator):
                break
            if has_weight or not (separator == COMMA or (separator == COLON and weighted)):
                return label, start, out_offset, BAD_LABEL
            cursor, has_weight = cursor + 1, separator == COLON
    if cursor > start:
        out_offset = copy_bytes(annotations, out_offset, text, start, cursor - start)
    else:
        out_offset = write_byte(annotations, out_offset, QUESTION_MARK)

    start = skip_blanks(text, cursor)
    if _is_qid(text, start):
        id_start = cursor = skip_blanks(text, start + 4)
        while not is_token_end(get_byte(text, cursor)) and get_byte(text, cursor) != COLON:
            cursor += 1
        if cursor == id_start or get_byte(text, cursor) == COLON:
            return label, start, out_offset, BAD_FEATURE
        out_offset = copy_bytes(annotations, write_byte(annotations, out_offset, SPACE), text, start, 4)
        out_offset = copy_bytes(annotations, out_offset, text, id_start, cursor - id_start)
    return label, skip_blanks(text, cursor), out_offset, CANONICAL


@inline
def _is_qid(text: Bytes, cursor: int) -> bool:
    return load_word(text, cursor) & u64(0xFFFFFFFF) == u64(_QID)


@inline
def _scan_features(
    text: Bytes, cursor: int, max_value: float, indices: Indices, values: Floats, starts: Indices, entry: int
) -> tuple[int, int, int]:
    """Return the offset after the last feature or that of a bad token, the next entry, and a state."""
    last_index, end = -1, cursor
    is_non_canonical = is_unsorted = False
    while True:
        if not is_non_canonical:
            stop, entry, last_index = _scan_canonical(text, cursor, last_index, indices, values, starts, entry)
            if stop > cursor:
                cursor, end = stop, stop - (get_byte(text, stop - 1) == SPACE)
        index, colon = scan_integer(text, cursor)
        if colon == cursor or get_byte(text, colon) != COLON or index > MAX_FEATURE_INDEX:
            if is_blank(get_byte(text, cursor)):
                cursor = skip_blanks(text, cursor)
                is_non_canonical = True
                continue
            if get_byte(text, cursor) == HASH or _is_line_end(text, cursor):
                return end, entry, UNSORTED if is_unsorted else NON_CANONICAL if is_non_canonical else CANONICAL
            return cursor, entry, BAD_FEATURE
        start = colon + 1
        if is_blank(get_byte(text, start)):
            start, is_non_canonical = skip_blanks(text, start), True
        value, end, digits = scan_number(text, start)
        if end == start or abs(value) > max_value:
            return cursor, entry, BAD_FEATURE
        indices[u64(entry)], values[u64(entry)], starts[u64(entry)] = index, value, start
        entry += 1
        is_unsorted |= index <= last_index
        is_non_canonical |= (get_byte(text, cursor) == ZERO) | (not is_vw_safe_number(value, digits, end - start))
        last_index = index
        if get_byte(text, end) == SPACE:
            cursor = end + 1
        elif is_token_end(get_byte(text, end)):
            cursor = end
        else:
            return cursor, entry, BAD_FEATURE


@inline
def is_vw_safe_number(value: float, digits: int, length: int) -> bool:
    """Return whether a number is short and not tiny. Vowpal Wabbit misreads some other numbers."""
    return (digits < 10**9) & (length <= 16) & ((abs(value) >= 1e-20) | (digits == 0))


@inline
def _scan_canonical(
    text: Bytes, cursor: int, last_index: int, indices: Indices, values: Floats, starts: Indices, entry: int
) -> tuple[int, int, int]:
    """Store the canonical features from `cursor` on. Return the stop offset, the next entry and the last index."""
    while True:
        window_start = cursor
        colons, points, ends = _locate_tokens(text, window_start)
        if not ends:
            return cursor, entry, last_index
        last_end = window_start + 63 - count_leading_zeros(ends)
        while ends:
            colon, point = window_start + count_trailing_zeros(colons), window_start + count_trailing_zeros(points)
            end, is_negative = window_start + count_trailing_zeros(ends), get_byte(text, colon + 1) == MINUS
            digits_start = colon + 1 + is_negative
            if colon - cursor > 8 or point - digits_start > 8 or end - colon > 17:
                return cursor, entry, last_index
            index, decimals = decode_digits(text, cursor, colon - cursor), 0
            length = point - digits_start
            digits = get_byte(text, digits_start) - ZERO if length == 1 else decode_digits(text, digits_start, length)
            while point + 1 + decimals < end:
                count = min(end - (point + 1 + decimals), 8)
                digits = digits * INTEGER_POWERS_OF_TEN[u64(count)] + decode_digits(text, point + 1 + decimals, count)
                decimals += count
            if index <= last_index or digits >= 10**9:
                return cursor, entry, last_index
            value = digits / _SIGNED_POWERS[u64(2 * decimals + is_negative)]
            indices[u64(entry)], values[u64(entry)], starts[u64(entry)] = (index, value, colon + 1)
            cursor, last_index, entry = end + 1, index, entry + 1
            colons, points, ends = _clear_lowest_bit(colons), _clear_lowest_bit(points), _clear_lowest_bit(ends)
        if get_byte(text, last_end) == NEWLINE:
            return last_end, entry, last_index
        # `cursor` has this value already, but assigning it lets the CPU start the next window early.
        cursor = last_end + 1


@inline
def _skip_canonical(text: Bytes, cursor: int) -> int:
    """Validate short canonical features without converting them. Return the offset of the last, or `cursor` if none."""
    previous_key, last_start = u64(0), cursor
    while True:
        colons, _, ends = _locate_tokens(text, cursor)
        if not ends:
            return last_start
        length = 64 - count_leading_zeros(ends)
        window = ~u64(0) >> u64(64 - length)
        inside = window & ~(colons | ends)
        runs_of_four = inside & inside >> u64(1) & inside >> u64(2) & inside >> u64(3)
        runs_of_nine = runs_of_four & runs_of_four >> u64(4) & inside >> u64(8)
        if runs_of_nine & (inside | colons) >> u64(9):  # A value has ten bytes or more, or an index has nine.
            return last_start
        token_starts = (ends << u64(1) | u64(1)) & window
        while token_starts:
            start = count_trailing_zeros(token_starts)
            # Without leading zeros, the big-endian bytes of an index sort as the index does.
            key = swap_bytes(load_word(text, cursor + start)) >> u64(8 * (start - count_trailing_zeros(colons)) & 63)
            if key <= previous_key:
                return last_start
            previous_key, last_start = key, cursor + start
            token_starts, colons = _clear_lowest_bit(token_starts), _clear_lowest_bit(colons)
        cursor += length
        if get_byte(text, cursor - 1) == NEWLINE:
            return last_start


@inline
def _locate_tokens(text: Bytes, cursor: int) -> tuple[int, int, int]:
    """Return bit masks of the ends of the index, the integer part and the value, for canonical tokens from `cursor`."""
    one = u64(1)
    digits, spaces = mask_bytes_between(text, cursor, ZERO, ZERO + 9), _mask_byte(text, cursor, SPACE)
    newlines = _mask_byte(text, cursor, NEWLINE)
    token_starts, ends = spaces << one | one, spaces | newlines
    colons = (digits + token_starts) & ~digits
    digit_starts = (colons << one) + (colons << one & _mask_byte(text, cursor, MINUS))
    integer_ends = (digits + digit_starts) & ~digits
    points = integer_ends & _mask_byte(text, cursor, POINT)
    number_ends = (digits + (points << one)) & ~digits | integer_ends & ~points
    errors = (
        token_starts & ~mask_bytes_between(text, cursor, ZERO + 1, ZERO + 9)
        | colons & ~_mask_byte(text, cursor, COLON)
        | digit_starts & ~digits
        | number_ends & ~ends
        | newlines << one
    )
    return colons, integer_ends, ends & ~errors & errors - one


@inline
def _mask_byte(text: Bytes, cursor: int, byte: int) -> int:
    return mask_bytes_between(text, cursor, byte, byte)


@inline
def _clear_lowest_bit(mask: int) -> int:
    return mask & mask - u64(1)
