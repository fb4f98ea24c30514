"""Formatting of rows for Vowpal Wabbit, as `LABEL |namespace index:value …`, avoiding numbers that it misreads."""

import math
import re
from dataclasses import dataclass

import numpy as np

from sofia_py.io.formats.libsvm_parser import CANONICAL, END, START, STATE, ParsedLibsvm, is_vw_safe_number
from sofia_py.io.formats.libsvm_writer import append_to_lines, format_rows, write_index
from sofia_py.io.formats.number_text import (
    COLON,
    COMMA,
    FULL_PRECISION,
    MAX_NUMBER_BYTES,
    NEWLINE,
    QUESTION_MARK,
    SPACE,
    WRITE_PADDING_BYTES,
    ZERO,
    get_byte,
    pad_text,
    scan_number,
    write_byte,
    write_integer,
    write_number,
)
from sofia_py.rows.block import Rows
from sofia_py.rows.matrix import SparseMatrix
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import SettingError, mark_setting, quote_token
from sofia_py.runtime.jit.array_types import Array, Bytes, Doubles, Indices, IntMatrix, Ints, i64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.intrinsics import copy_bytes
from sofia_py.runtime.progress import log

DEFAULT_BITS = 18
# VW's -q identifies a namespace by its first character, so appended features get an unusual one.
APPENDED_NAMESPACE = "_sofia"
MAX_INFERRED_CLASSES = 1000  # Larger integer labels are treated as regression targets, unless set to multiclass.
_MIN_MAGNITUDE = 1e-20  # VW misreads some smaller numbers.
_MULTILABEL_PATTERN = re.compile(rb"\A[-+.\deE]+(?:,[-+.\deE]+)+")
_BAR, _UNDERSCORE = np.frombuffer(b"|_", np.uint8)


@dataclass(frozen=True)
class VwWriter:
    namespace: str = "n"
    labels: str = "keep"  # Or binary, multiclass or none.
    first_label: int = 1

    def __post_init__(self) -> None:
        if re.search(r"[\s:|]", self.namespace) or not self.namespace.isprintable():
            raise SettingError(
                f"{mark_setting('namespace')} must be printable, without whitespace, ':' or '|', got {self.namespace!r}"
            )

    def format_features(self, rows: Rows, features: SparseMatrix, precision: int) -> Bytes:
        """Return a line for each row with the computed `features`, whose column 0 is feature 1."""
        return format_rows(self._format_prefixes(rows), _drop_underflowing_values(features, precision), 1, precision)

    def format_namespace(self, rows: Rows, features: SparseMatrix, precision: int) -> Bytes:
        """Return a line for each row with only the namespace and `features`, to append to the row's original line."""
        assert rows.original_lines is not None
        existing = re.search(rb"\|%s[\s:|]" % re.escape(self.namespace.encode()), rows.original_lines.data.tobytes())
        if existing and self.namespace:
            row = int(np.searchsorted(rows.original_lines.offsets, existing.start(), "right")) - 1
            reason = f"the line already has the namespace {quote_token(self.namespace.encode())}"
            raise rows.make_line_error(row, f"{reason}; choose another with {mark_setting('namespace')}")
        prefixes = TextArray.from_mask(np.ones(len(rows), bool), f" |{self.namespace}".encode())
        return format_rows(prefixes, _drop_underflowing_values(features, precision), 1, precision)

    def convert_rows(self, rows: Rows, parsed: ParsedLibsvm | None) -> tuple[Bytes, int]:
        """Return the rows as VW lines, and their maximum feature index. Numbers are copied verbatim where safe."""
        if rows.vw_labels is not None:
            return restore_blank_lines(rows, self._replace_labels(rows.drop_placeholders())), 0
        if parsed is None:
            rows = rows.drop_placeholders()
            features = rows.to_sparse()
            text = format_rows(
                self._format_prefixes(rows), _drop_underflowing_values(features, FULL_PRECISION), 0, FULL_PRECISION
            )
            return text, features.width - 1
        prefixes, features = self._format_prefixes(rows), parsed.features
        capacity = len(prefixes.data) + len(parsed.text) + 2 * len(rows) + MAX_NUMBER_BYTES * len(features.values)
        out = np.empty(capacity + WRITE_PADDING_BYTES, np.uint8)
        is_bad = rows.is_placeholder.view(np.uint8)
        entries = features.indptr, features.indices, parsed.value_starts
        length = _convert_rows(prefixes.offsets, prefixes.data, is_bad, parsed.text, parsed.records, *entries, out)
        return out[:length], features.width - 1

    def get_max_class(self, rows: Rows) -> float:
        """Return the K that --oaa needs: 0 if the rows have no labels, and infinity if the labels are not classes."""
        labels = rows.labels[~np.isnan(rows.labels)]
        if self.labels == "multiclass":
            return float((labels - self.first_label + 1).max(initial=0))
        is_class = (labels >= 1) & (labels <= MAX_INFERRED_CLASSES) & (labels % 1 == 0)
        return float(labels.max(initial=0)) if self.labels == "keep" and is_class.all() else math.inf

    def warn_about_hash_bits(self, max_index: int, max_class: float) -> None:
        """Log a warning if the indices need more hash bits than VW's default."""
        class_count = int(max_class) if 1 < max_class < math.inf else 0
        index_bits, bits = count_hash_bits(max_index), count_hash_bits(max_index, class_count)
        if bits > DEFAULT_BITS:
            hint = f"run VW with -b {bits}" + (f" for --oaa {class_count}" if class_count else "")
            if class_count and self.labels == "keep" and index_bits > DEFAULT_BITS:
                hint += f", or else -b {index_bits}"
            log.warning("the maximum feature index is %d: %s, to avoid hash collisions", max_index, hint)

    def _replace_labels(self, rows: Rows) -> Bytes:
        """Return rows that are already in VW's format with new labels, and their namespaces unchanged."""
        assert rows.original_lines is not None
        text, offsets = rows.original_lines.data, rows.original_lines.offsets
        starts, ends = offsets[:-1], offsets[1:]
        bars = np.append(np.flatnonzero(text == _BAR), len(text))
        namespaces = TextArray.from_ranges(text, np.minimum(bars[np.searchsorted(bars, starts)], ends - 1), ends)
        return TextArray.join_elementwise(self._format_prefixes(rows, bar=b""), namespaces).data

    def _format_prefixes(self, rows: Rows, bar: bytes | None = None) -> TextArray:
        """Return each row's label, importance, tag and namespace. A `qid` and a comment are dropped."""
        bar = f"|{self.namespace}".encode() if bar is None else bar
        if rows.ids is None:
            return self._format_labels(rows, bar)
        fields = [self._format_labels(rows, b"")]
        if rows.vw_labels is not None and self.labels != "none":
            # The annotations have only the first token of a simple label, and none of a structured one.
            is_simple = ~np.isnan(rows.labels)
            label_tails = TextArray.join_elementwise(
                rows.vw_labels.split_first_word()[1].apply_mask(is_simple), rows.vw_labels.apply_mask(~is_simple)
            )
            fields += [label_tails, TextArray.from_mask(label_tails.lengths > 0, b" ")]
        has_tag, id_bytes = rows.ids.lengths > 0, rows.ids.data
        tags = TextArray(rows.ids.offsets, np.where((id_bytes <= SPACE) | (id_bytes == _BAR), _UNDERSCORE, id_bytes))
        fields += [TextArray.from_mask(has_tag, b"'"), tags, TextArray.from_mask(has_tag, b" ")]
        return TextArray.join_elementwise(*fields, TextArray.from_mask(np.ones(len(rows), bool), bar))

    def _format_labels(self, rows: Rows, ending: bytes) -> TextArray:
        """Return each row's label and weight, from its annotation, followed by `ending`."""
        texts = _format_weighted_labels(rows) if rows.schema and rows.weights is not None else rows.annotations
        if self.labels == "keep" and rows.vw_labels is None:
            texts = _sort_multilabels(texts)
        out = np.empty(4 * len(texts.data) + (len(ending) + 32) * len(rows) + WRITE_PADDING_BYTES, np.uint8)
        offsets, annotations = np.zeros(len(rows) + 1, np.int64), pad_text(texts.data.tobytes())
        style = self._map_labels(rows), self.labels != "none", np.frombuffer(ending, np.uint8)
        _write_labels(texts.offsets, annotations, *style, offsets, out)
        return TextArray(offsets, out[: offsets[-1]])

    def _map_labels(self, rows: Rows) -> Doubles:
        """Return the integer that replaces each label, or NaN to keep the label."""
        labels = rows.labels
        if self.labels == "binary":
            classes, is_valid = np.where(labels == 0, -1, labels), np.isin(labels, (-1, 0, 1))
            rule = f"is not -1, 0 or 1, as {mark_setting('labels')} binary requires"
        elif self.labels == "multiclass":
            classes = labels - self.first_label + 1
            is_valid = (classes >= 1) & (classes < 2**31) & (classes == np.floor(classes))
            first = f"{mark_setting('first_label')} {self.first_label}"
            rule = f"is not an integer of at least {first}, as {mark_setting('labels')} multiclass requires"
        else:
            return np.full(len(rows), np.nan)
        vw_labels = rows.vw_labels
        if vw_labels is None:
            has_label = rows.annotations.data[rows.annotations.offsets[:-1]] != QUESTION_MARK
        else:
            has_label = vw_labels.lengths > 0
        for row in np.flatnonzero(~is_valid & has_label)[:1].tolist():
            label = rows.get_label_text(row) if vw_labels is None else vw_labels.get_bytes(row)
            raise rows.make_line_error(row, f"label {quote_token(label)} {rule}")
        return classes


def restore_blank_lines(rows: Rows, text: Bytes) -> Bytes:
    """Return `text`, a line for each valid row, with the blank lines restored that end VW's multi-line examples."""
    if rows.original_lines is None or not rows.is_placeholder.any():
        return text
    is_valid = ~rows.is_placeholder
    frame = TextArray.join_elementwise(rows.original_lines.apply_mask(~is_valid), TextArray.from_mask(is_valid, b"\n"))
    return append_to_lines(frame, text, is_valid, has_comments=False)


def _drop_underflowing_values(features: SparseMatrix, precision: int) -> SparseMatrix:
    """Return `features` without the values that are too small for VW to read after rounding."""
    threshold = np.float64(_MIN_MAGNITUDE * (1 - 0.5 * 10.0**-precision))
    return features.filter_entries(np.abs(features.values) >= threshold)


def _format_weighted_labels(rows: Rows) -> TextArray:
    """Return each row's `label:weight`, for a table that has a weight column."""
    weights = np.asarray(rows.weights).tolist()
    return TextArray.from_list([b"%s:%.7g" % (rows.get_label_text(row), weight) for row, weight in enumerate(weights)])


def _sort_multilabels(annotations: TextArray) -> TextArray:
    """Return the annotations with each list of labels ascending, since VW's --multilabel_oaa ignores the others."""
    if COMMA not in annotations.data:
        return annotations

    def sort_labels(match: re.Match[bytes]) -> bytes:
        return b",".join(sorted(match[0].split(b","), key=float))

    lines = map(annotations.get_bytes, range(len(annotations)))
    return TextArray.from_list([_MULTILABEL_PATTERN.sub(sort_labels, line) for line in lines])


def find_save_commands(rows: Rows) -> Array:
    """Return a mask of the VW rows that are `save` commands. VW obeys one only if it has no features."""
    mask = np.zeros(len(rows), bool)
    if rows.vw_labels is not None and rows.ids is not None:
        is_empty = np.diff(rows.to_sparse().indptr) == 0
        for row in np.flatnonzero(is_empty & ~rows.is_placeholder & (rows.ids.lengths > 0)).tolist():
            assert rows.original_lines is not None
            # Features outside the selected namespaces are in the line, but not in the row.
            has_features = re.search(rb"\|\S*[ \t]+[^\s|]", rows.original_lines.get_bytes(row))
            mask[row] = not has_features and bool(re.fullmatch(rb"save(_.+)?", rows.ids.get_bytes(row)))
    return mask


def count_hash_bits(max_index: int, class_count: int = 0) -> int:
    """Return the -b that VW needs. --oaa multiplies the table size by `class_count`, rounded up to a power of 2."""
    return max_index.bit_length() + max(class_count - 1, 0).bit_length()


@kernel()
def _write_labels(
    annotation_offsets: Ints,
    annotations: Bytes,
    classes: Doubles,
    write_labels: bool,
    ending: Bytes,
    offsets: Ints,
    out: Bytes,
) -> None:
    cursor = 0
    for i in range(len(classes)):
        start, stop = annotation_offsets[i], annotation_offsets[i + 1]
        if write_labels and annotations[start] != QUESTION_MARK:
            # The next row's annotation follows immediately, and its digits must not extend this label.
            saved_byte = annotations[stop]
            annotations[stop] = SPACE
            if classes[i] == classes[i]:
                cursor, start = write_integer(out, cursor, i64(classes[i])), scan_number(annotations, start)[1]
            else:
                cursor, start = _write_safe_number(out, cursor, annotations, start)
            while get_byte(annotations, start) == COMMA or get_byte(annotations, start) == COLON:
                cursor = write_byte(
                    out, cursor, COMMA if annotations[start] == COMMA else SPACE
                )  # A weight follows a space.
                cursor, start = _write_safe_number(out, cursor, annotations, start + 1)
            annotations[stop] = saved_byte
            cursor = write_byte(out, cursor, SPACE)
        cursor = offsets[i + 1] = copy_bytes(out, cursor, ending, 0, len(ending))


@inline
def _write_safe_number(out: Bytes, cursor: int, text: Bytes, start: int) -> tuple[int, int]:
    """Copy or reformat the number at `start`. Return the offsets after it in `out` and in `text`."""
    value, end, digits = scan_number(text, start)
    if is_vw_safe_number(value, digits, end - start):
        return copy_bytes(out, cursor, text, start, end - start), end
    if abs(value) < _MIN_MAGNITUDE:
        return write_byte(out, cursor, ZERO), end
    return write_number(out, cursor, value, FULL_PRECISION), end


@kernel()
def _convert_rows(
    prefix_offsets: Ints,
    prefixes: Bytes,
    is_bad: Bytes,
    text: Bytes,
    records: IntMatrix,
    indptr: Ints,
    indices: Indices,
    value_starts: Indices,
    out: Bytes,
) -> int:
    cursor = 0
    for i in range(len(records)):
        if is_bad[i]:
            continue
        cursor = copy_bytes(out, cursor, prefixes, prefix_offsets[i], prefix_offsets[i + 1] - prefix_offsets[i])
        start, end = records[i, START], records[i, END]
        if records[i, STATE] == CANONICAL and end > start:
            cursor = copy_bytes(out, write_byte(out, cursor, SPACE), text, start, end - start)
        else:
            for entry in range(indptr[i], indptr[i + 1]):
                start = i64(value_starts[entry])
                value, _, digits = scan_number(text, start)
                if abs(value) >= _MIN_MAGNITUDE or digits == 0:
                    cursor = _write_safe_number(out, write_index(out, cursor, i64(indices[entry])), text, start)[0]
        cursor = write_byte(out, cursor, NEWLINE)
    return cursor
