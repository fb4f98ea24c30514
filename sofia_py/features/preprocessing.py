"""Selecting the preprocessing steps that precede training, and fitting them in order with passes over the input."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from sofia_py.features.steps.base import Step, apply_steps
from sofia_py.features.steps.scaling import Moments, NormalizeRows, Standardize, UnitRows, Whiten, get_dense_tile_rows
from sofia_py.features.steps.tabular import OneHot
from sofia_py.io.source import Source
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns
from sofia_py.runtime.errors import MemoryLimitError, format_memory_requirement, mark_setting

_WHITENING_BYTES_PER_PAIR = 64  # Per pair of columns: the partial sums and the eigendecomposition's workspace.


@dataclass(frozen=True)
class PreprocessingPlan:
    standardize: bool = False
    normalize_rows: bool = False
    whiten: bool = False
    unit_rows: bool = False
    normalize_epsilon: float = 10.0
    whiten_epsilon: float = 0.1
    auto_scale: bool = True  # Whether automatic k-means scales columns in different units, if there is no other step.

    @property
    def has_steps(self) -> bool:
        return self.standardize or self.normalize_rows or self.whiten or self.unit_rows

    @property
    def needs_data_pass(self) -> bool:
        return self.standardize or self.whiten

    @property
    def densifying_flag(self) -> str | None:
        """The flag of the first step that makes rows dense, or None."""
        flags = {
            mark_setting("standardize"): self.standardize,
            mark_setting("normalize_rows"): self.normalize_rows,
            mark_setting("whiten"): self.whiten,
        }
        return next((flag for flag, is_set in flags.items() if is_set), None)

    def check_memory(self, width: int, memory: int) -> None:
        """Raise MemoryLimitError if whitening `width` columns needs more than `memory` bytes."""
        if self.whiten and (required_bytes := _WHITENING_BYTES_PER_PAIR * width * width) > memory:
            raise MemoryLimitError(
                f"{mark_setting('whiten')} on {width} columns requires {format_memory_requirement(required_bytes)};"
                f" use {mark_setting('unit_rows')} for wide or sparse rows",
                required_bytes,
            )

    def fit(
        self, source: Source, columns: ModelColumns, text: Step | None = None, scaling: Step | None = None
    ) -> tuple[Step, ...]:
        """Return the fitted steps, including the already fitted `scaling` and `text`.

        `text` appends tf-idf features, after the steps that would make them dense.
        """
        one_hot = OneHot.from_columns(columns)
        steps: list[Step] = [step for step in (one_hot, scaling) if step]

        def compute_moments(covariance: bool) -> Moments:
            function = partial(_compute_output_moments, tuple(steps), columns, covariance)
            return source.sum_batches(function, Moments, get_dense_tile_rows(get_one_hot_width(columns)))

        if self.standardize and len(columns):
            standardize = Standardize.fit(compute_moments(covariance=False))
            if one_hot:  # Scaling a rare category to variance 1 would turn its rows into outliers.
                standardize.scale[(one_hot.levels > 0).repeat(np.diff(one_hot.offsets))] = 1
            steps.append(standardize)
        if self.normalize_rows and len(columns):
            steps.append(NormalizeRows(self.normalize_epsilon))
        if self.whiten and len(columns):
            steps.append(Whiten.fit(compute_moments(covariance=True), self.whiten_epsilon))
        if text:
            steps.append(text)
        if self.unit_rows:
            steps.append(UnitRows())
        return tuple(steps)


def get_one_hot_width(columns: ModelColumns) -> int:
    """Return the number of columns after one-hot encoding."""
    return int(np.maximum(columns.level_counts, 1).sum())


def _compute_output_moments(steps: tuple[Step, ...], columns: ModelColumns, covariance: bool, rows: Rows) -> Moments:
    tile = apply_steps(steps, columns.build_tile(rows, dense=True))
    return Moments.from_values(tile.matrix, covariance, rows.weights)
