"""The plan of a fit: its components and their sizes, derived from the settings and the shape of the data."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sofia_py.evaluation import limits as sizes
from sofia_py.features.steps.base import Step
from sofia_py.features.steps.tabular import GatherColumns, OneHot
from sofia_py.fitting.budgets import CENTRE_VALUE_BYTES, MIN_FIT_MEMORY, SCORE_BYTES, count_linear_tuning_rows
from sofia_py.fitting.data import ColumnGroups, TrainingData
from sofia_py.fitting.settings import KERNEL_ENCODERS, FitSettings
from sofia_py.linear.losses import LOSSES
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.matrix import SparseMatrix
from sofia_py.runtime.errors import SettingError, mark_setting
from sofia_py.runtime.progress import log

_NARROW_MULTIPLIERS = 1.0, 0.3, 3.0  # For a value that is already a good estimate.
_CORRELATED_MULTIPLIERS = 1.0, 4.0, 16.0  # Errors that a period or a group shares need a stronger penalty.
_WIDE_MULTIPLIERS = tuple(10 ** np.arange(2, -4.1, -0.5))  # From very strong to negligible.
# Fractions of the centres to try. One Cholesky factorisation serves them all.
_CENTRE_FRACTIONS = 1.0, 0.5, 0.25


@dataclass(frozen=True)
class KernelSpec:
    encoder: str
    inverse_length_scale: float  # The initial value, as the rows' root mean square distance from their mean.
    has_mixing: bool  # Whether it also learns a linear mixing of the columns.


# A smooth kernel, a rough one, and a short-range one that can specialise in a few columns.
KERNEL_SPECS = (KernelSpec("rbf", 0.7, True), KernelSpec("laplacian", 0.5, True), KernelSpec("laplacian", 1.5, False))


@dataclass(frozen=True)
class SearchGrid:
    penalty_multipliers: tuple[float, ...]
    gamma_multipliers: tuple[float, ...] = (1.0,)
    centre_fractions: tuple[float, ...] = (1.0,)
    prefer_first: bool = False  # If set, another grid point must beat the first by one standard error.


@dataclass(frozen=True)
class HeadPlan:
    grid: SearchGrid
    loss: str
    scale: str  # How the columns are scaled.
    penalty: float | None  # Set by the user; overrides the grid.
    max_gram_width: float  # Up to this many features are solved for directly, and more by L-BFGS.
    memory: int
    max_passes: int | None = None  # If set, L-BFGS stops there instead of failing.


@dataclass(frozen=True)
class LinearPlan:
    head: HeadPlan
    input_step: Step | None  # One-hot encodes a table's columns, or selects some of them.


class MetricBudget(NamedTuple):
    max_steps: int
    batch_size: int


@dataclass(frozen=True)
class KernelPlan:
    head: HeadPlan
    k: int
    encoder: str | None  # If None, each learned kernel is its own encoder.
    gamma: float | None
    kernel_specs: tuple[KernelSpec, ...]  # The kernels to learn. With none, the columns are only scaled.
    metric_budget: MetricBudget
    groups: ColumnGroups
    max_columns: int
    seed: int
    max_centre_values: float = math.inf  # The limit on centres × columns.

    def get_centre_count(self, width: int) -> int:
        """Return the number of centres for `width` columns, which is known only after encoding and metric learning."""
        return int(min(self.k, max(self.max_centre_values / max(width, 1), sizes.MIN_STACK_CENTRES)))


@dataclass(frozen=True)
class AdditivePlan:
    groups: ColumnGroups
    bag_count: int  # Divided among the folds, with at least one each.
    is_streamed: bool  # Whether the effects are fitted again to every row of the input.
    memory: int
    seed: int
    samples_groups: bool = False  # Whether each bag is fitted to one random row of each group.


@dataclass(frozen=True)
class FitPlan:
    tuning_row_count: int
    linear: LinearPlan | None = None
    kernel: KernelPlan | None = None
    has_neighbours: bool = False
    additive: AdditivePlan | None = None
    pilot: KernelPlan | None = None  # A small model for choosing the target transform.
    baseline: LinearPlan | None = None  # A plain linear model, as a last candidate where there is no `linear`.
    is_concurrent: bool = False  # Whether the memory allows two components to be fitted at once.

    def to_forecast_plan(self) -> FitPlan:
        """Return the plan for backtests: less detail, as later rows have no near neighbours and fits are doubled."""
        kernel = self.kernel and replace(
            self.kernel,
            k=min(self.kernel.k, sizes.MAX_BACKTESTED_CENTRES),
            head=replace(self.kernel.head, grid=SearchGrid(_CORRELATED_MULTIPLIERS)),
        )
        additive = self.additive and replace(self.additive, memory=self.additive.memory // 2)
        return replace(self, kernel=kernel, has_neighbours=False, additive=additive)

    def to_grouped_plan(self, has_group_labels: bool) -> FitPlan:
        """Return the plan for rows in many groups. If a group has one label, near rows only repeat each other."""
        kernel = self.kernel
        if kernel and kernel.head.grid.prefer_first:  # The learned noise treats the rows as independent.
            kernel = replace(kernel, head=replace(kernel.head, grid=SearchGrid(_CORRELATED_MULTIPLIERS)))
        return replace(self, kernel=kernel, has_neighbours=self.has_neighbours and not has_group_labels)

    @property
    def is_stack(self) -> bool:
        return sum(map(bool, (self.linear, self.kernel, self.has_neighbours, self.additive, self.baseline))) > 1


def log_fixed_choices(settings: FitSettings) -> None:
    """Log that the user's settings disable the stack, if they do."""
    if settings.fixed_choices and settings.encoder != "none":
        log.info(
            "with %s, only one component is fitted instead of the stack (kernel, neighbours and additive model), "
            "which is usually more accurate",
            " and ".join(map(mark_setting, settings.fixed_choices)),
        )


def make_fit_plan(settings: FitSettings, data: TrainingData, columns: ModelColumns, row_count: int) -> FitPlan:
    """Return the plan for an input of `row_count` rows, of which `data` is a sample."""
    settings, width = replace(settings, memory=max(settings.memory, MIN_FIT_MEMORY)), data.matrix.shape[1]
    if width and not settings.fixed_choices:
        return _plan_stack(settings, data, columns, row_count)
    is_mapped = settings.encoder or settings.gamma or settings.k or width <= sizes.MAX_METRIC_COLUMNS
    if not width or settings.encoder == "none" or not is_mapped:
        tuning_rows = count_linear_tuning_rows(settings, columns, data.task.output_count, row_count)
        return FitPlan(tuning_rows, _plan_linear(settings, data, columns))
    groups = ColumnGroups(width, data.levels)
    kernel, tuning_rows = _plan_kernel(settings, data, groups, width, row_count, sizes.MAX_TUNING_ROWS)
    return FitPlan(tuning_rows, kernel=kernel)


def _plan_stack(settings: FitSettings, data: TrainingData, columns: ModelColumns, row_count: int) -> FitPlan:
    groups, output_count, memory = ColumnGroups.from_data(data), data.task.output_count, settings.memory // 2
    is_underdetermined = groups.width > max(sizes.MAX_SCREENED_COLUMNS, sizes.MAX_METRIC_COLUMNS_PER_ROW * row_count)
    is_wide = is_underdetermined or groups.width > sizes.MAX_METRIC_COLUMNS or not groups.is_complete
    linear = _plan_linear(settings, data, columns) if is_wide else _plan_text_softmax(settings, data, columns)
    if linear and is_underdetermined:  # With so few rows, passes over them cost less than factorising a Gram matrix.
        linear = replace(linear, head=replace(linear.head, max_gram_width=-1))
    if not groups.width:
        return FitPlan(count_linear_tuning_rows(settings, columns, output_count, row_count), linear)

    # The additive model stores a bin index per row and cross.
    cross_count = sizes.BINNINGS_PER_COLUMN * min(groups.width, sizes.MAX_ADDITIVE_COLUMNS) + sizes.TYPICAL_CROSS_COUNT
    max_rows = min(sizes.MAX_STACK_ROWS, memory // (4 * cross_count))
    screened_width = min(sizes.MAX_SCREENED_COLUMNS, max(row_count // 4, sizes.MIN_SCREENED_COLUMNS))
    width = min(groups.width, screened_width) if is_wide else groups.width
    max_centres = max(sizes.MIN_STACK_CENTRES, math.sqrt(sizes.MAX_GRAM_OPERATIONS / row_count))
    kernel, tuning_rows = _plan_kernel(settings, data, groups, width, row_count, max_rows, max_centres)
    kernel = replace(kernel, max_centre_values=sizes.MAX_STACK_CENTRE_VALUES)
    quick_metric = MetricBudget(*sizes.QUICK_METRIC_BUDGET)
    pilot_head = replace(kernel.head, loss="squared", max_gram_width=math.inf)
    pilot = replace(kernel, head=pilot_head, k=min(kernel.k, sizes.PILOT_CENTRES), metric_budget=quick_metric)

    sample_rows, additive = min(tuning_rows, len(data)), None
    if output_count <= sizes.MAX_ADDITIVE_OUTPUTS:
        is_streamed = row_count > sizes.ADDITIVE_STREAMING_RATIO * sample_rows
        bag_count = min(
            sizes.MAX_ADDITIVE_SCORES // (sample_rows * output_count), memory // (sample_rows * 4 * cross_count)
        )
        bag_count = 1 if is_streamed else min(max(bag_count, 1), sizes.MAX_BAGS)
        additive = AdditivePlan(groups, bag_count, is_streamed, memory, settings.seed)
    baseline = _plan_baseline(settings, data, columns, sample_rows) if additive and not linear else None
    # The additive model may use half of the memory, so the kernel runs concurrently only if it needs little.
    is_concurrent = sizes.GRAM_BYTES_PER_PAIR * kernel.k**2 + 40 * sample_rows * groups.width < memory // 4
    has_neighbours = kernel.get_centre_count(width) < sample_rows and settings.stored_rows is not False
    return FitPlan(tuning_rows, linear, kernel, has_neighbours, additive, pilot, baseline, is_concurrent)


def _plan_baseline(settings: FitSettings, data: TrainingData, columns: ModelColumns, row_count: int) -> LinearPlan:
    """Plan logistic or ridge regression with scikit-learn's default penalty, like the summary's linear baseline."""
    loss, penalty = ("logistic", 1) if data.task.classes else (data.task.loss.name, 2)
    head = _plan_head(settings, SearchGrid((1.0,)), loss, "auto", sizes.MAX_FULL_SEARCH_FEATURES)
    return LinearPlan(replace(head, penalty=penalty / row_count, memory=0), OneHot.from_columns(columns))


def _plan_text_softmax(settings: FitSettings, data: TrainingData, columns: ModelColumns) -> LinearPlan | None:
    """Plan softmax regression on the text's class scores alone, which is often best if the text decides the label."""
    if not (columns.schema and columns.text_scores and data.task.output_count > 1):
        return None
    targets = np.maximum(np.arange(len(columns)) - len(columns.schema.features), -1)
    plan = _plan_linear(replace(settings, loss="logistic", scale="none"), data, columns)
    return replace(plan, input_step=GatherColumns(targets, np.zeros_like(targets)))


def _choose_loss(settings: FitSettings, data: TrainingData, default_class_loss: str) -> str:
    return (settings.loss or default_class_loss) if data.task.classes else data.task.loss.name


def _plan_linear(settings: FitSettings, data: TrainingData, columns: ModelColumns) -> LinearPlan:
    loss = _choose_loss(settings, data, "squared-hinge")
    _validate_sparse_scale(settings, data, ("rank",))
    # Under a time budget, start the search nearer to the likely optimum.
    grid = SearchGrid(_WIDE_MULTIPLIERS if settings.time_budget is None else _WIDE_MULTIPLIERS[3:])
    head = _plan_head(settings, grid, loss, settings.scale or "auto", sizes.MAX_GRAM_COLUMNS)
    return LinearPlan(head, OneHot.from_columns(columns))


def _plan_kernel(
    settings: FitSettings,
    data: TrainingData,
    groups: ColumnGroups,
    width: int,
    row_count: int,
    max_rows: int,
    max_centres: float = math.inf,
) -> tuple[KernelPlan, int]:
    """Return the plan for `width` of the grouped columns, and the number of rows to tune it on."""
    is_narrow, memory, loss = (
        width <= sizes.MAX_METRIC_COLUMNS,
        settings.memory,
        _choose_loss(settings, data, "squared"),
    )
    encoder = settings.encoder or ("rbf" if settings.gamma or not is_narrow else None)
    is_kernel = encoder in (None, *KERNEL_ENCODERS)
    _validate_sparse_scale(settings, data, ("rank", "standard"))
    k = settings.k or _choose_centre_count(settings, is_kernel, row_count, width, max_centres)
    # Tuning makes ten copies of a row, and eight of its scores.
    row_bytes = 40 * min(width, sizes.MAX_METRIC_COLUMNS) + SCORE_BYTES * data.task.output_count
    if loss != "squared" or not is_kernel:  # These features are stored for many passes.
        row_bytes += (32 if settings.fixed_choices else 10) * k  # A stack has one set of them at a time.
    tuning_rows = max(min(max_rows, memory // row_bytes), 2 * k, 100)
    specs: tuple[KernelSpec, ...] = ()
    if is_narrow:
        specs = (KERNEL_SPECS[1 if encoder == "laplacian" else 0],) if encoder else KERNEL_SPECS
    fixed_scale = "none" if isinstance(data.matrix, SparseMatrix) else "standard"
    scale = settings.scale or ("learned" if specs else fixed_scale)
    grid = SearchGrid(_WIDE_MULTIPLIERS[3:] if is_kernel or settings.time_budget is not None else _WIDE_MULTIPLIERS)
    if is_kernel:
        # Metric learning estimates the noise, which is nearly the right penalty for a squared error.
        is_learned = bool(specs) and not settings.gamma and loss != "logistic"
        # Fewer centres may suit a sample, but that would say nothing about all the rows.
        may_drop_centres = min(len(data), tuning_rows) == row_count and not settings.k
        grid = SearchGrid(
            _NARROW_MULTIPLIERS if is_learned else grid.penalty_multipliers,
            gamma_multipliers=(1.0,) if specs or settings.gamma else _NARROW_MULTIPLIERS,
            centre_fractions=_CENTRE_FRACTIONS if may_drop_centres else (1.0,),
            prefer_first=is_learned,
        )
    head = _plan_head(settings, grid, loss, scale, math.inf if is_kernel else sizes.MAX_GRAM_COLUMNS)
    metric = MetricBudget(*sizes.FULL_METRIC_BUDGET)
    if row_count <= sizes.MAX_SMALL_BATCH_ROWS:
        metric = metric._replace(batch_size=sizes.SMALL_METRIC_BATCH)
    return KernelPlan(head, k, encoder, settings.gamma, specs, metric, groups, width, settings.seed), tuning_rows


def _choose_centre_count(settings: FitSettings, is_kernel: bool, row_count: int, width: int, max_centres: float) -> int:
    upper_bounds = [
        max_centres,
        sizes.MAX_KERNEL_CENTRES if is_kernel else min(sizes.MAX_NON_KERNEL_CENTRES, row_count / sizes.ROWS_PER_CENTRE),
        math.sqrt(settings.memory / sizes.GRAM_BYTES_PER_PAIR),
        settings.memory / CENTRE_VALUE_BYTES / width,
    ]
    if settings.time_budget is not None:
        # The Gram matrix gets a third of the budget.
        operation_count = settings.time_budget / 3 * sizes.GRAM_OPERATIONS_PER_SECOND
        upper_bounds.append(max(50, math.sqrt(operation_count / (row_count + sizes.FACTORISATION_ROWS))))
    return max(1, int(min(upper_bounds)))


def _plan_head(settings: FitSettings, grid: SearchGrid, loss: str, scale: str, max_width: float) -> HeadPlan:
    width = min(math.sqrt(settings.memory / sizes.GRAM_BYTES_PER_PAIR), max_width) if loss == "squared" else -1
    # The stack weighs a head by its held-out loss, so an approximate one is no error.
    is_approximate = loss not in LOSSES and not settings.fixed_choices
    max_passes = sizes.MAX_STACK_SOLVER_PASSES if is_approximate else None
    return HeadPlan(grid, loss, scale, settings.penalty, width, settings.memory, max_passes)


def _validate_sparse_scale(settings: FitSettings, data: TrainingData, dense_scales: tuple[str, ...]) -> None:
    width = data.matrix.shape[1]
    if isinstance(data.matrix, SparseMatrix) and width > sizes.MAX_METRIC_COLUMNS and settings.scale in dense_scales:
        raise SettingError(
            f"{mark_setting('scale')} {settings.scale} would make all {width} columns dense; "
            f"use {mark_setting('scale')} none"
        )
