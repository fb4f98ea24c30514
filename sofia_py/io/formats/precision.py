"""Detection of features and classes whose distinct values become equal in floating point.

A table's column gets an offset from its schema. Numbered features have no schema, so a trainer rejects them instead.
"""

from dataclasses import dataclass

import numpy as np

from sofia_py.io.formats.libsvm_parser import ParsedLibsvm
from sofia_py.io.formats.number_text import scan_number
from sofia_py.rows.block import Rows
from sofia_py.runtime.errors import SofiaError, quote_token
from sofia_py.runtime.jit.array_types import Array, Bytes, Doubles, Indices, i64
from sofia_py.runtime.jit.decorators import kernel

MIN_COARSE_MAGNITUDE = 2**20  # From here on, consecutive float32 values are at least 1/8 apart.
_MIN_FLOAT32_STEPS = 256  # The range of a rounded feature must contain this many float32 values.


@dataclass(frozen=True)
class ExactRange:
    """The range of a feature's non-zero values before they are rounded to float32."""

    low: float
    high: float
    is_rounded: bool

    def __or__(self, other: ExactRange) -> ExactRange:
        return ExactRange(min(self.low, other.low), max(self.high, other.high), self.is_rounded or other.is_rounded)


def measure_libsvm_ranges(parsed: ParsedLibsvm) -> dict[int, ExactRange]:
    """Return the range of each feature that has a large value, by feature index."""
    indices, values = parsed.features.indices, parsed.features.values
    if not _has_large_values(values):
        return {}
    is_selected = np.isin(indices, np.unique(indices[np.abs(values) >= MIN_COARSE_MAGNITUDE]))
    exact_values = np.empty(np.count_nonzero(is_selected))
    _scan_exact_values(parsed.text, parsed.value_starts[is_selected], exact_values)
    return _measure_ranges(indices[is_selected], exact_values)


@kernel()
def _scan_exact_values(text: Bytes, starts: Indices, values: Doubles) -> None:
    for entry in range(len(starts)):
        values[entry] = scan_number(text, i64(starts[entry]))[0]


def measure_matrix_ranges(matrix: Array) -> dict[int, ExactRange]:
    """Return the range of each column of `matrix`, shape (n, d), that has a large value. Column j is feature j + 1."""
    if np.can_cast(matrix.dtype, np.float32) or not _has_large_values(matrix):
        return {}
    columns = np.flatnonzero((np.abs(matrix) >= MIN_COARSE_MAGNITUDE).any(axis=0))
    return _measure_ranges(np.repeat(columns + 1, len(matrix)), matrix.T[columns].astype(np.float64).ravel())


def _has_large_values(values: Array) -> bool:
    return bool(values.max(initial=0) >= MIN_COARSE_MAGNITUDE or values.min(initial=0) <= -MIN_COARSE_MAGNITUDE)


def _measure_ranges(indices: Array, values: Doubles) -> dict[int, ExactRange]:
    order = np.flatnonzero(values)
    order = order[np.argsort(indices[order], kind="stable")]
    (features, starts), values = np.unique(indices[order], return_index=True), values[order]
    lows, highs = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
    is_rounded = np.logical_or.reduceat(values.astype(np.float32) != values, starts)
    return dict(zip(features.tolist(), map(ExactRange, lows.tolist(), highs.tolist(), is_rounded.tolist())))


def validate_float32_resolution(ranges: dict[int, ExactRange], name: str) -> None:
    """Raise `SofiaError` if float32 has too few values within the range of a feature of the input `name`."""
    for feature, exact in sorted(ranges.items()):
        step = float(np.spacing(np.float32(max(exact.high, -exact.low))))
        if exact.is_rounded and 0 < exact.high - exact.low < _MIN_FLOAT32_STEPS * step:
            raise SofiaError(
                f"{name}: feature {feature} ranges from {exact.low:.15g} to {exact.high:.15g}, but float32 rounds it "
                f"to multiples of {step:.15g}; subtract {exact.low:.15g} from it"
            )


def validate_distinct_labels(rows: Rows) -> None:
    """Raise `LineError` if two integer labels differ in the input but are equal in float64."""
    text_by_label: dict[float, bytes] = {}
    for row in np.flatnonzero(np.abs(rows.labels) >= 2**53).tolist():
        text = rows.get_label_text(row).partition(b":")[0].lstrip(b"+")
        first = text_by_label.setdefault(rows.labels[row], text)
        if first != text and (first.lstrip(b"-") + text.lstrip(b"-")).isdigit():
            reason = f"labels {quote_token(first)} and {quote_token(text)} are equal in float64"
            raise rows.make_line_error(row, f"{reason}; number the classes from 1, or pass a table")
