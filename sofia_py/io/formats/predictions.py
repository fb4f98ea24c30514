"""Text files of predictions, probabilities or cluster indices: one line per row, which starts with a number."""

import io
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile

import numpy as np

from sofia_py.io.formats.number_text import (
    DEFAULT_PRECISION,
    MAX_NUMBER_BYTES,
    NEWLINE,
    QUESTION_MARK,
    SPACE,
    TAB,
    WRITE_PADDING_BYTES,
    write_byte,
    write_number,
)
from sofia_py.rows.block import Rows
from sofia_py.runtime.errors import LineError, SofiaError, quote_token
from sofia_py.runtime.jit.array_types import Array, Bytes, DoubleMatrix, Doubles, Ints
from sofia_py.runtime.jit.decorators import kernel

_NUMBER = re.compile(rb"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_PAIR = re.compile(rb"\d+:[-+.\deE]+")
_NUMERIC_BYTES = b"0123456789.eE+- \t\r\n"


class PredictionReader:
    """Parses any tool's predictions. The first row determines the layout: a value, an interval or probabilities.

    LIBSVM's `labels` line names the classes. Blank lines and comments are not rows, and `?` is NaN.
    """

    def __init__(self, name: str) -> None:
        self.name, self.line_number = name, 0
        self.classes: list[str] = []
        self.column_count = 0  # The number of values that are read from each line.
        self._may_be_pairs = False  # Whether every line so far has two numbers that add up to 1.
        # Whether any line's second number has a fraction. Integers may be sofia-ml's labels.
        self._has_fractions = False
        self._has_intervals = False

    def parse_blocks(self, texts: Iterable[bytes]) -> Iterator[DoubleMatrix]:
        """Yield an array of shape (n, column_count) for each text. `split_columns` interprets their concatenation."""
        for text in texts:
            table = self._parse_numeric_block(text)
            yield self._parse_lines(text) if table is None else table

    def split_columns(self, table: DoubleMatrix, labels: Doubles) -> dict[str, DoubleMatrix]:
        """Return the columns as "probabilities" (n, classes), or "predicted" (n,) with any "interval_bounds" (n, 2)."""
        if self._has_intervals:
            return {"predicted": table[:, 0], "interval_bounds": table[:, 1:]}
        are_pairs = self._may_be_pairs and (self._has_fractions or np.ptp(table[:, 1]))
        if self._is_multi_column or are_pairs:
            return {"probabilities": table}
        if self.column_count == 2 and not _are_labels_or_tags(table, labels):
            raise SofiaError(
                f"{self.name}: expected a prediction and then its label or a tag, got {table[0, 0]:g} and "
                f"{table[0, 1]:g}; keep only the column of predictions, or add a header that names it prediction"
            )
        return {"predicted": table[:, 0]}

    @property
    def _is_multi_column(self) -> bool:
        return self.column_count > 2 or bool(self.classes)

    def _are_valid_rows(self, table: DoubleMatrix) -> bool:
        predicate = _are_intervals if self._has_intervals else are_distributions
        return not self._is_multi_column or bool(predicate(table).all())

    def _parse_numeric_block(self, text: bytes) -> DoubleMatrix | None:
        """Parse lines that hold only numbers with NumPy, which is ten times as fast. Return None for other text."""
        if self.column_count and text.strip() and not text.translate(None, _NUMERIC_BYTES):
            with suppress(ValueError):
                table = np.loadtxt(io.BytesIO(text), ndmin=2)
                if table.shape[1] == self.column_count and np.isfinite(table).all() and self._are_valid_rows(table):
                    self.line_number += text.count(b"\n")
                    return self._update_pair_flags(table)
        return None

    def _parse_lines(self, text: bytes) -> DoubleMatrix:
        rows = []
        for line in text.splitlines():
            self.line_number += 1
            if self.line_number == 1 and line[:2] in (b"\xff\xfe", b"\xfe\xff"):
                raise self._make_error("expected UTF-8 text, got UTF-16; save the file as UTF-8")
            tokens = line.removeprefix(b"\xef\xbb\xbf").partition(b"#")[0].split()
            if tokens[:1] == [b"labels"] and len(tokens) > 2 and not self.column_count:
                self.classes = [token.decode(errors="replace") for token in tokens[1:]]
                self.column_count = len(self.classes)
            elif tokens:
                rows.append([] if tokens[0] == b"?" else self._parse_tokens(tokens))
        width = self.column_count or 1
        padded_rows = [row + [math.nan] * (width - len(row)) for row in rows]
        return self._update_pair_flags(np.array(padded_rows).reshape(-1, width))

    def _parse_tokens(self, tokens: list[bytes]) -> list[float]:
        if b":" in tokens[0]:
            tokens = _extract_vw_probabilities(tokens) or tokens
        if self.classes and len(tokens) == self.column_count + 1:
            tokens = tokens[1:]  # LIBSVM gives the class first.
        if not self.column_count:
            is_distribution = _check_tokens(are_distributions, tokens)
            self._has_intervals = len(tokens) == 3 and not is_distribution and _check_tokens(_are_intervals, tokens)
            is_pair = len(tokens) == 2 and bool(_NUMBER.fullmatch(tokens[1]))
            self.column_count = len(tokens) if is_distribution or is_pair or self._has_intervals else 1
            self._may_be_pairs = is_pair and is_distribution
            if len(tokens) > 1 and _PAIR.fullmatch(tokens[1]) and not _PAIR.fullmatch(tokens[0]):
                raise self._make_error("expected predictions, got libsvm rows; pass the file of true labels first")
            if len(tokens) > max(self.column_count, 2) and any(map(_NUMBER.fullmatch, tokens[1:])):
                raise self._make_error(
                    f"expected one prediction, or probabilities that sum to 1, got {len(tokens)} fields with several "
                    "numbers; keep only the column of predictions, in the order of the labels"
                )
        layout = "a value and its interval" if self._has_intervals else f"{self.column_count} probabilities"
        if self._is_multi_column:
            if len(tokens) != self.column_count:
                raise self._make_error(f"expected {layout}, as on earlier lines, got {len(tokens)} numbers")
        elif len(tokens) != 2 or not _NUMBER.fullmatch(tokens[1]):
            tokens = tokens[:1]
        for token in tokens[: self.column_count]:
            if not (_NUMBER.fullmatch(token) and math.isfinite(float(token))):
                raise self._make_error(f"prediction {quote_token(token)} is not a finite number")
        numbers = [float(token) for token in tokens[: self.column_count]]
        if self._is_multi_column and not self._are_valid_rows(np.array([numbers])):
            raise self._make_error(f"expected {layout}, as on the first line, got {numbers}")
        return numbers

    def _update_pair_flags(self, table: DoubleMatrix) -> DoubleMatrix:
        if self._may_be_pairs:
            valid_rows = table[~np.isnan(table[:, 0])]
            self._may_be_pairs = bool(are_distributions(valid_rows).all())
            self._has_fractions |= bool((valid_rows[:, 1] % 1).any())
        return table

    def _make_error(self, reason: str) -> LineError:
        return LineError(self.name, self.line_number, reason)


def are_distributions(table: DoubleMatrix) -> DoubleMatrix:
    """Return a mask, shape (n,), of the non-negative rows that sum to 1, allowing for rounding to two digits."""
    return (table.min(axis=1) >= 0) & (abs(table.sum(axis=1) - 1) < min(0.2, 0.0051 * table.shape[1]))


def _are_labels_or_tags(table: DoubleMatrix, labels: Doubles) -> bool:
    """Return whether the second of two columns holds the `labels`, as sofia-ml writes them, or VW's integer tags."""
    is_present = ~np.isnan(table[:, 1])
    first, second = table[is_present].T
    if np.array_equal(second, labels[is_present]):
        return True
    if (second % 1).any():
        return False
    # After an integer that may be an ID or a label, an integer may be the prediction.
    return bool((first % 1).any()) or len(np.unique(first)) < len(np.unique(second)) == len(second)


def _are_intervals(table: DoubleMatrix) -> DoubleMatrix:
    return (table[:, 1] <= table[:, 0]) & (table[:, 0] <= table[:, 2])


def _check_tokens(predicate: Callable[[DoubleMatrix], DoubleMatrix], tokens: list[bytes]) -> bool:
    return all(map(_NUMBER.fullmatch, tokens)) and bool(predicate(np.array([tokens], float))[0])


def _extract_vw_probabilities(tokens: list[bytes]) -> list[bytes]:
    """Return the probabilities in VW's `1:0.2 2:0.7 3:0.1 tag` in class order, or [] for any other line."""
    pairs = [token.split(b":") for token in takewhile(_PAIR.fullmatch, tokens)]
    probabilities = [value for _, value in sorted(pairs, key=lambda pair: (len(pair[0]), pair[0]))]
    return probabilities if len(probabilities) > 1 and _check_tokens(are_distributions, probabilities) else []


def format_results(
    rows: Rows,
    results: Array,
    precision: int | None = DEFAULT_PRECISION,
    with_label: bool = False,
    with_comment: bool = False,
) -> Bytes:
    """Return a line for each row of `results`, shape (n,) or (n, k), with `?` for each value of a bad row.

    `with_label` adds a tab and the label. If `precision` is None, values have round-trip precision, and no label.
    """
    table = np.ascontiguousarray(results, np.float64).reshape(len(rows), -1)
    if precision is None:
        template, bad_line = (" ".join([cell] * table.shape[1]) + "\n" for cell in ("%r", "?"))
        templates = "".join([bad_line if is_bad else template for is_bad in rows.is_placeholder.tolist()])
        return np.frombuffer((templates % tuple(table[~rows.is_placeholder].ravel().tolist())).encode(), np.uint8)
    annotations = rows.annotations
    capacity = (MAX_NUMBER_BYTES + 1) * table.size + len(annotations.data) + len(rows) + WRITE_PADDING_BYTES
    out = np.empty(capacity, np.uint8)
    is_bad = rows.is_placeholder.view(np.uint8)
    return out[
        : _write_results(table, is_bad, annotations.offsets, annotations.data, with_label, with_comment, precision, out)
    ]


@kernel()
def _write_results(
    table: DoubleMatrix,
    is_bad: Bytes,
    offsets: Ints,
    annotations: Bytes,
    with_label: bool,
    with_comment: bool,
    precision: int,
    out: Bytes,
) -> int:
    cursor = 0
    for i in range(len(table)):
        for j in range(table.shape[1]):
            cursor = write_byte(out, cursor, SPACE) - (j == 0)
            cursor = (
                write_byte(out, cursor, QUESTION_MARK)
                if is_bad[i]
                else write_number(out, cursor, table[i, j], precision)
            )
        if with_label:
            cursor = write_byte(out, cursor, TAB)
            for source in range(offsets[i], offsets[i + 1]):
                if annotations[source] == SPACE and not with_comment:
                    break
                cursor = write_byte(out, cursor, annotations[source])
        cursor = write_byte(out, cursor, NEWLINE)
    return cursor
