"""The time budget of a fit and its minimum memory. Rows can be subsampled; columns, weights and `k` cannot."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from sofia_py.evaluation import limits
from sofia_py.features.preprocessing import get_one_hot_width
from sofia_py.fitting.component import Component
from sofia_py.fitting.folds import Fold
from sofia_py.fitting.settings import KERNEL_ENCODERS, FitSettings
from sofia_py.linear.iterative import SOLVER_BYTES_PER_WEIGHT
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.schema import Column
from sofia_py.rows.tf_idf import TEXT_FOLD_COUNT, TfIdf
from sofia_py.runtime.errors import SettingError, format_memory_requirement, mark_setting
from sofia_py.runtime.memory import HEADROOM_BYTES, release_memory_if_low
from sofia_py.runtime.threads import run_in_background

MIN_FIT_MEMORY = 1 << 20  # A smaller setting only limits the sample.
# Each centre coordinate is copied in the sums and layouts of k-means, each kernel, and each fold's features.
CENTRE_VALUE_BYTES = 100
SCORE_BYTES = 64  # A held-out score is copied for each component and baseline, and as a probability.
_PADDING_CENTRES = 3  # Layouts are padded to whole SIMD vectors, which costs as much as this many centres.
# Without a metric or a stack: bytes per centre coordinate, and additional bytes per cross-validation fold.
_BASE_VALUE_BYTES, _FOLD_VALUE_BYTES = 23, 7
_ROW_COPIES = 3  # The sample is copied in the model's columns, and again without the held-out rows.
_COLUMN_BYTES = 70  # A column has an id, a range, moments and a scale.
_WEIGHT_BYTES = 28  # A weight is in the solver's warm starts, in the heads of the search and in the model.
_MIN_TEXT_SCORES = 8  # Fewer random codes would hardly tell classes apart.
_TEXT_OVERHEAD_SCORES = 3  # The rows' features and the solver take as much as the weights of this many scores.


@dataclass(frozen=True)
class TimeBudget:
    start_time: float  # A `time.monotonic()` value.
    seconds: float | None  # None means no limit.

    def get_deadline(self, fraction: float) -> float:
        """Return the `time.monotonic()` value at which `fraction` of the budget has elapsed."""
        return math.inf if self.seconds is None else self.start_time + self.seconds * fraction

    def has_elapsed(self, fraction: float) -> bool:
        """Return whether `fraction` of the budget has elapsed."""
        return time.monotonic() > self.get_deadline(fraction)

    def split_remaining(self, fraction: float) -> TimeBudget:
        """Return a budget that starts now, with `fraction` of the remaining time."""
        now = time.monotonic()
        return TimeBudget(now, None if self.seconds is None else fraction * max(self.get_deadline(1) - now, 0))


@dataclass
class ComponentScheduler:
    """Fits components in order until the budget runs out. In a stack, each gets half of the remaining time."""

    folds: Sequence[Fold]
    time_budget: TimeBudget
    is_stack: bool
    components: list[Component] = field(default_factory=list)

    def submit_component(
        self, fit: Callable[..., Component], *arguments: Any, in_parallel: bool
    ) -> Callable[..., Component]:
        """Return a function for `run_component`. If `in_parallel` and there is no time limit, start the fit now."""
        if not in_parallel or self.time_budget.seconds is not None:
            return partial(fit, *arguments)
        wait_for_result = run_in_background(partial(fit, *arguments, self.folds, self.time_budget))
        return lambda folds, time_budget: wait_for_result()

    def run_component(self, fit: Callable[..., Component], *arguments: Any) -> Component | None:
        """Record and return `fit(*arguments, folds, time_budget)`. Return None if the time budget ran out."""
        if self.components and self.time_budget.has_elapsed(0.8):
            return None
        time_budget = self.time_budget.split_remaining(0.5) if self.is_stack else self.time_budget
        component = fit(*arguments, self.folds, time_budget)
        release_memory_if_low()
        # Stacking needs scores for the same rows, so every component must complete the folds that the first did.
        if self.components and len(component.folds) < len(self.folds):
            return None
        self.components.append(component)
        self.folds = component.folds
        return component


def check_fit_memory(
    settings: FitSettings,
    columns: ModelColumns,
    output_count: int,
    row_count: int,
    fold_count: int = 1,
    input_bytes: float = math.inf,
) -> None:
    """Raise `SettingError` if the fit needs more than `settings.memory`, and name its largest requirement.

    The requirements assume that the sample fills its memory quota. A smaller input leaves more to the model.
    """
    # Every fit has a linear model of all the columns, if only as its baseline. The rows take the other half.
    width, text_columns = get_one_hot_width(columns), columns.schema.text_columns if columns.schema else []
    weight_bytes = width * (_COLUMN_BYTES + SOLVER_BYTES_PER_WEIGHT + _WEIGHT_BYTES * output_count)
    weight_bytes += estimate_text_score_bytes(text_columns) * (
        min(output_count, _MIN_TEXT_SCORES) + _TEXT_OVERHEAD_SCORES
    )
    model = f"a model of {width} columns"
    if text_columns:
        model += ", free text"
    if output_count > 1:
        model += f" and {output_count} classes"
    requirements = {model: 2 * (weight_bytes - HEADROOM_BYTES)}
    # With enough memory, the solver processes all classes at once.
    solver_bytes = SOLVER_BYTES_PER_WEIGHT * width * (output_count - 1)
    full_input_bytes = weight_bytes + solver_bytes + _ROW_COPIES * input_bytes - HEADROOM_BYTES
    if settings.k and settings.encoder != "none":
        k = min(settings.k, row_count)
        width = len(columns) + len(text_columns) * min(output_count, limits.MAX_TEXT_SCORES)
        gram_bytes = limits.GRAM_BYTES_PER_PAIR * k**2 if settings.encoder in (None, *KERNEL_ENCODERS) else 0
        value_count = (k + _PADDING_CENTRES) * width
        if width <= limits.MAX_METRIC_COLUMNS:  # Metric learning doubles this, with two rows per centre.
            centre_bytes = peak_bytes = 2 * CENTRE_VALUE_BYTES * value_count
        else:
            centre_bytes = CENTRE_VALUE_BYTES * value_count
            peak_bytes = (_BASE_VALUE_BYTES + _FOLD_VALUE_BYTES * fold_count * (fold_count > 1)) * value_count
        requirements[f"{mark_setting('k')} {settings.k}"] = max(gram_bytes, centre_bytes - HEADROOM_BYTES)
        full_input_bytes = max(full_input_bytes + peak_bytes, gram_bytes)
    consumer = max(requirements, key=requirements.__getitem__)
    required_bytes = int(min(requirements[consumer], full_input_bytes))
    if required_bytes > max(settings.memory, MIN_FIT_MEMORY):
        raise SettingError(f"{consumer} requires {format_memory_requirement(required_bytes)}")


def estimate_text_score_bytes(text_columns: Sequence[Column]) -> int:
    """Return the bytes of the weights for one score, over all text columns and folds."""
    return 4 * TEXT_FOLD_COUNT * sum(TfIdf.from_column(column).width for column in text_columns)


def get_max_text_scores(text_columns: Sequence[Column], memory: int) -> int:
    """Return the number of scores per text column that `memory` bytes allow."""
    return min(max(memory // 4 // estimate_text_score_bytes(text_columns), _MIN_TEXT_SCORES), limits.MAX_TEXT_SCORES)


def get_max_held_out_rows(memory: int, output_count: int) -> int:
    """Return the number of rows whose held-out scores fit in `memory` bytes."""
    return (memory + HEADROOM_BYTES) // (SCORE_BYTES * output_count)


def count_linear_tuning_rows(settings: FitSettings, columns: ModelColumns, output_count: int, row_count: int) -> int:
    """Return the number of rows to tune a linear model on: all, unless their held-out scores exceed the memory."""
    capacity = get_max_held_out_rows(settings.memory, output_count)
    if settings.folds or (columns.schema and columns.schema.time):  # These hold out all or most of the rows.
        return min(row_count, capacity)
    return row_count if capacity > limits.MAX_HELD_OUT_ROWS else min(row_count, limits.HOLDOUT_STRIDE * capacity)
