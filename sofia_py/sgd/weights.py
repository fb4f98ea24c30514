"""The sofia-ml model: hashed feature crosses, the weights file, and prediction and scoring of a test file.

The file is one line of dense weights, with the bias first. With hashing, a row's features and all their pairwise
products share a fixed number of weights, and a comment line records that.
"""

import re
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from sofia_py.evaluation.scores import extract_ground_truth
from sofia_py.io.formats import dense_text
from sofia_py.io.formats.base import MAX_LINE_BYTES, iter_model_lines
from sofia_py.io.formats.number_text import FLOAT32_MAX, MAX_NUMBER_BYTES
from sofia_py.io.formats.predictions import format_results
from sofia_py.io.paths import get_display_name, open_input
from sofia_py.io.sample import ReservoirSampler
from sofia_py.io.source import BatchOutput
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.distinct import find_unique_ids
from sofia_py.rows.matrix import SparseMatrix, as_dense
from sofia_py.runtime.errors import SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Doubles, Floats, Indices, Ints, f64, u64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.progress import log

BIAS_CONFLICT_MESSAGE = "feature 0 is the bias in sofia-ml; number the features from 1"
_HASH_COMMENT_PATTERN = re.compile(rb"# hash_mask_bits ([1-9][0-9]?)\s*")


def count_hashed_terms(lengths: Ints) -> Ints:
    """Return the number of hashed terms (features, products and squares) for rows of these `lengths`."""
    return lengths * (lengths + 3) // 2


@inline
def hash_feature_pair(first: int, second: int, width: int) -> int:
    """Return the slot of a feature pair, from 1 to `width` − 1. `first` is 0 for a single feature.

    Saved models depend on this hash, so it must not change.
    """
    word = (u64(first) << u64(32) | u64(second)) * u64(0x9E3779B97F4A7C15)
    word = (word ^ word >> u64(32)) * u64(0xBF58476D1CE4E5B9)
    return u64(1) + ((word >> u64(32)) * u64(width - 1) >> u64(32))


@inline
def write_cross_terms(
    indices: Indices, values: Floats, sign: float, width: int, slots: Indices, terms: Doubles, offset: int
) -> int:
    """Write a row's hashed terms, times `sign`, to `slots` and `terms` at `offset`. Return the offset after them."""
    for i in range(len(indices)):
        index, value = indices[i], sign * f64(values[i])
        slots[offset], terms[offset] = hash_feature_pair(0, index, width), value
        for j in range(u64(i), u64(len(indices))):
            position = u64(offset + 1 - i) + j
            slots[position], terms[position] = hash_feature_pair(index, indices[j], width), value * values[j]
        offset += 1 + len(indices) - i
    return offset


@inline
def dot_cross_terms(indices: Indices, values: Floats, weights: Floats) -> float:
    """Return the dot product of a row's hashed terms with `weights`."""
    total = 0.0
    for i in range(len(indices)):
        factor = f64(weights[hash_feature_pair(0, indices[i], len(weights))])
        for j in range(u64(i), u64(len(indices))):
            factor += f64(weights[hash_feature_pair(indices[i], indices[j], len(weights))]) * values[j]
        total += factor * values[i]
    return total


@dataclass(frozen=True)
class SgdModel:
    """A linear model with one weight in `values` per column."""

    columns: ModelColumns  # Starts with 0, the bias. Other features have no weight.
    values: Floats
    width: int  # The number of weights in the file, zeros included.
    bias: bool = True
    hash_bits: int = 0
    iteration_count: int = 0  # The iterations that `train_sgd` ran.

    @staticmethod
    def from_zeros(bias: bool = True, hash_bits: int = 0) -> SgdModel:
        """Return a model whose weights are all zero."""
        return SgdModel(ModelColumns(np.zeros(1, np.uint32)), np.zeros(1, np.float32), 1 << hash_bits, bias, hash_bits)

    def add_features(self, ids: Indices) -> SgdModel:
        """Return this model with a weight for each of `ids` or, if it is hashed, for every slot."""
        ids = find_unique_ids(np.concatenate([self.columns.ids, ids]))
        required_width = self.width if self.hash_bits else int(ids[-1]) + 1
        if self.hash_bits or required_width <= 4 * len(ids):  # Unused weights cost less than renumbering the rows.
            ids = np.arange(required_width, dtype=np.uint32)
        values = np.zeros(len(ids), np.float32)
        values[np.searchsorted(ids, self.columns.ids)] = self.values
        return SgdModel(ModelColumns(ids), values, max(self.width, required_width), self.bias, self.hash_bits)

    def build_matrix(self, rows: Rows) -> SparseMatrix:
        """Return `rows` as a sparse matrix in the model's columns, or with their original ids if it is hashed."""
        sparse = rows.to_sparse()
        if not sparse.indices.all():
            entry = sparse.indices.argmin()
            row = int(np.searchsorted(sparse.indptr, entry, side="right")) - 1
            raise rows.make_line_error(row, BIAS_CONFLICT_MESSAGE)
        if self.hash_bits or sparse.width <= len(self.columns) == self.columns.dimensionality:
            return sparse
        selected: Any = self.columns.build_tile(rows, dense=False).matrix
        return selected

    def compute_margins(self, rows: Rows) -> Doubles:
        """Return w·x for each row, shape (rows,)."""
        matrix, margins = self.build_matrix(rows), np.empty(len(rows))
        _compute_margins(matrix.indptr, matrix.indices, matrix.values, self.values, self.hash_bits > 0, margins)
        return margins + float(self.values[0]) * self.bias

    def find_unseen_ids(self, rows: Rows) -> Indices:
        """Return the ascending feature ids in `rows` that are beyond the model's width."""
        indices = rows.to_sparse().indices
        return indices[:0] if self.hash_bits else find_unique_ids(indices[indices > self.width - 1])

    def validate_file_size(self) -> None:
        """Raise SofiaError if the model file could exceed the maximum line length, and so be unreadable."""
        if (byte_count := 2 * self.width + (MAX_NUMBER_BYTES - 1) * len(self.values)) > MAX_LINE_BYTES:
            raise SofiaError(
                f"a model file of {self.width} weights may take {byte_count >> 20} MiB, exceeding the limit of "
                f"{MAX_LINE_BYTES >> 20} MiB; renumber the features, "
                f"or hash them with {mark_setting('hash_mask_bits')} 24 or less"
            )

    def write_weights(self, out: Any) -> None:
        """Write the model file to the binary stream `out`."""
        if self.hash_bits:
            out.write(b"# hash_mask_bits %d\n" % self.hash_bits)
        out.write(next(dense_text.format_vectors(self.values[None], self.columns.ids, self.width)))


def load_sgd_model(path: str, bias: bool = True, hash_bits: int | None = None) -> SgdModel:
    """Return the model in the weights file at `path`. `hash_bits` defaults to the value that the file records."""
    name = get_display_name(path)
    with open_input(path) as stream:
        lines = iter_model_lines(stream, name)
        first_line = next(lines, b"")
        line = dense_text.parse_vectors(chain([first_line], lines), name)
    if comment := _HASH_COMMENT_PATTERN.fullmatch(first_line):
        if hash_bits not in (None, int(comment[1])):
            raise SofiaError(
                f"{name} was trained with {mark_setting('hash_mask_bits')} {int(comment[1])}, got {hash_bits}"
            )
        hash_bits = int(comment[1])
    if len(line) > 1:
        raise SofiaError(f"{name}: a sofia-ml model must be one line of weights, got {len(line)} lines")
    bits = line.width.bit_length() - 1
    if hash_bits and line.width != 1 << hash_bits:
        raise SofiaError(
            f"{name}: {mark_setting('hash_mask_bits')} {hash_bits} requires {1 << hash_bits} weights, got {line.width}"
        )
    # Version 1.0 did not record hashing, but a hashed model has 2^n weights, with non-zeros near the end.
    if hash_bits is None and line.width == 1 << bits >= 64 and line.indices.max(initial=0) > 0.875 * line.width:
        log.warning(
            f"%s has 2^%d weights; if they are hashed, pass {mark_setting('hash_mask_bits')} %d", name, bits, bits
        )
    ids = find_unique_ids(np.append(line.indices, np.uint32(0)))
    values = np.append(np.zeros(len(ids) - len(line.values), np.float32), line.values)
    return SgdModel(ModelColumns(ids), values, line.width, bias, hash_bits or 0).add_features(ids)


@kernel()
def _compute_margins(
    indptr: Ints, indices: Indices, values: Floats, weights: Floats, hashed: bool, out: Doubles
) -> None:
    for i in range(len(out)):
        start, stop, total = indptr[i], indptr[i + 1], 0.0
        if hashed:
            total = dot_cross_terms(indices[start:stop], values[start:stop], weights)
        else:
            for entry in range(u64(start), u64(stop)):
                total += f64(weights[indices[entry]]) * values[entry]
        out[i] = total


@dataclass(frozen=True)
class MarginPredictor:
    """A batch function that outputs the labelled rows with the margin as their only feature, and optionally text."""

    model: SgdModel
    writes_results: bool
    logistic: bool
    precision: int

    def __call__(self, rows: Rows) -> BatchOutput:
        margins = self.model.compute_margins(rows)
        column = margins.clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)[:, None]
        is_unlabelled = rows.is_placeholder | np.isnan(rows.labels)
        outputs: list[Any] = [replace(rows, features=column, is_placeholder=is_unlabelled).drop_placeholders()]
        if self.writes_results:
            predictions = np.exp(-np.logaddexp(0, -margins)) if self.logistic else margins
            outputs.append(format_results(rows, predictions, self.precision, with_label=True))
        return BatchOutput(outputs, self.model.find_unseen_ids(rows))


class MarginScorer:
    """A sink that collects margins and labels for scoring. Past its memory limit, it samples whole queries."""

    def __init__(self, memory: int) -> None:
        self.sampler = ReservoirSampler(max(memory // 32, 1 << 24), seed=0, by_query=True)

    def write(self, rows: Rows) -> None:
        if len(rows):
            self.sampler.add_reservoir(self.sampler.select_candidates(rows))

    def flush(self) -> None:
        pass

    def compute_metrics(self, is_regression: bool) -> dict[str, Any]:
        """Return the defined metrics, with the number of sampled `rows` and the total number of `labelled` rows."""
        reservoir = self.sampler.take_reservoir()
        if reservoir is None or not len(reservoir.rows):
            return {"rows": 0, "labelled": self.sampler.row_count}
        truth, margins = extract_ground_truth(reservoir.rows), as_dense(reservoir.rows.features)[:, 0]
        levels = np.unique(truth.labels)
        outcomes = replace(truth, predicted_values=margins) if is_regression else replace(truth, margins=margins)
        if truth.queries is None and (len(levels) == 2 or not is_regression):
            threshold = levels.mean() if is_regression else 0
            outcomes = replace(
                outcomes, true_classes=truth.labels > threshold, predicted_classes=margins > threshold, margins=margins
            )
        return outcomes.compute_metrics() | {"labelled": reservoir.row_count}
