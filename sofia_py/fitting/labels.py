"""Label statistics from a first pass over every row, and the task and sample weights that follow from them."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from sofia_py.evaluation.split import ValidationSplit
from sofia_py.features.steps.scaling import Moments
from sofia_py.fitting.settings import CLASS_LOSSES, FitSettings
from sofia_py.io.sample import SAMPLE_MEMORY_RATIO, look_up_priorities
from sofia_py.io.source import Source
from sofia_py.linear.objective import Objective
from sofia_py.linear.task import PredictionTask
from sofia_py.model.feature_ranges import FeatureRanges
from sofia_py.rows.block import MAX_CLASSES, Rows, are_class_labels, require_labels, validate_label_span
from sofia_py.runtime.errors import SettingError, SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Doubles
from sofia_py.runtime.progress import log

_MIN_SAMPLED_CLASS_ROWS = 10  # Enough to learn a distinct class, and too few to distort the class frequencies much.


@dataclass
class LabelStatistics:
    """Mergeable statistics of the labels and feature ranges."""

    moments: Moments = field(default_factory=Moments)
    min_label: float = math.inf
    max_label: float = -math.inf
    total_weight: float = 0.0
    weight_by_label: Counter[float] = field(default_factory=Counter)  # For the keys of `distinct_labels`.
    byte_count: int = 0  # The memory that the rows would take.
    has_queries: bool = False
    is_text: bool = False  # Whether the labels are codes for class names.
    feature_ranges: FeatureRanges = field(default_factory=FeatureRanges)
    # label -> (row count, (position, text) of its first occurrence). None once there are too many.
    distinct_labels: dict[float, tuple[int, tuple[int, bytes]]] | None = field(default_factory=dict)
    zero_weight_count: int = 0  # The rows of weight 0, which none of the other fields count.
    zero_label_count: int = 0

    @staticmethod
    def from_rows(rows: Rows) -> LabelStatistics:
        """Return the statistics of one batch. Raise `SofiaError` if a row has no label."""
        input_count = len(rows)
        rows = rows.drop_zero_weights()
        if not len(rows):
            return LabelStatistics(zero_weight_count=input_count)
        require_labels(rows, f"; rows without labels belong in {mark_setting('unlabeled')}")
        labels, first_rows, inverse, counts = np.unique_all(rows.labels)
        weight_sums = np.bincount(inverse, rows.weights)
        distinct_labels, weight_by_label = None, Counter[float]()
        if len(labels) <= MAX_CLASSES:
            occurrences = [(int(rows.positions[row]), _format_label(rows, row)) for row in first_rows.tolist()]
            distinct_labels = dict(zip(labels.tolist(), zip(counts.tolist(), occurrences)))
            weight_by_label.update(dict(zip(labels.tolist(), weight_sums.tolist())))
        return LabelStatistics(
            moments=Moments.from_values(rows.labels),
            min_label=float(labels.min()),
            max_label=float(labels.max()),
            total_weight=float(weight_sums.sum()),
            weight_by_label=weight_by_label,
            byte_count=int(rows.estimate_row_bytes().sum()),
            has_queries=bool(rows.hash_queries().any()),
            is_text=bool(rows.schema and rows.schema.label and rows.schema.label.categories),
            feature_ranges=FeatureRanges.from_rows(rows),
            distinct_labels=distinct_labels,
            zero_weight_count=input_count - len(rows),
            zero_label_count=int(np.count_nonzero(rows.labels == 0)),
        )

    @property
    def row_count(self) -> int:
        return int(self.moments.count)

    def __iadd__(self, other: LabelStatistics) -> LabelStatistics:
        self.moments += other.moments
        self.min_label = min(self.min_label, other.min_label)
        self.max_label = max(self.max_label, other.max_label)
        self.zero_weight_count += other.zero_weight_count
        self.zero_label_count += other.zero_label_count
        self.total_weight += other.total_weight
        self.byte_count += other.byte_count
        self.has_queries |= other.has_queries
        self.is_text |= other.is_text
        self.feature_ranges += other.feature_ranges
        if self.distinct_labels is not None and other.distinct_labels is not None:
            self.weight_by_label.update(other.weight_by_label)
            for label, (other_count, other_first) in other.distinct_labels.items():
                count, first = self.distinct_labels.get(label, (0, other_first))
                self.distinct_labels[label] = count + other_count, min(other_first, first)
        if other.distinct_labels is None or len(self.distinct_labels or ()) > MAX_CLASSES:
            self.distinct_labels = None
        return self

    def infer_task(self, settings: FitSettings, source_name: str) -> PredictionTask:
        """Return the task that the labels and `settings` imply. Raise `SofiaError` if nothing can be learned."""
        if self.zero_weight_count and not self.row_count:
            raise SofiaError(
                f"{source_name}: all {self.zero_weight_count} rows have a weight of zero; expected a positive weight"
            )
        if self.row_count < 2:
            raise SofiaError(f"{source_name}: training requires at least 2 rows, got {self.row_count or 'no rows'}")
        objective = Objective.from_settings(settings.loss, settings.tweedie_power, settings.quantile)
        if len(self.distinct_labels or ()) == 1 and settings.task != "regress" and not objective:
            rows = "every row with a non-zero weight" if self.zero_weight_count else "every row"
            label = "same label" if self.is_text else f"label {self.min_label:g}"
            raise SofiaError(f"{source_name}: {rows} has the {label}; expected at least 2 distinct labels")
        if self.is_text and settings.task == "regress":
            raise SofiaError(f"{source_name}: {mark_setting('task')} regress requires numeric labels, got text")
        if objective:
            return self._make_objective_task(objective, source_name)
        is_classification = self.is_text or settings.task == "classify" or settings.loss in CLASS_LOSSES
        is_classification |= settings.task == "auto" and bool(settings.aim or settings.positive)
        if not (is_classification or (settings.task == "auto" and self._has_class_labels())):
            self._validate_label_span(source_name)
            return PredictionTask((), float(self.moments.mean), math.sqrt(self.moments.variance) or 1.0)
        if self.distinct_labels is None:
            raise SofiaError(
                f"{source_name}: the number of distinct labels exceeds the limit of {MAX_CLASSES} classes; "
                f"try {mark_setting('task')} regress"
            )
        occurrences = [self.distinct_labels[label][1] for label in sorted(self.distinct_labels)]
        return PredictionTask(tuple(text.decode() for _, text in occurrences))

    def make_sample_weights(self, task: PredictionTask, settings: FitSettings) -> SampleWeights:
        """Return the sample weights for `settings.class_weight`."""
        if settings.class_weight and not task.classes:
            raise SettingError(f"{mark_setting('class_weight')} requires a classification task, got regression")
        is_balanced = settings.class_weight == "balanced"
        return SampleWeights.from_label_totals(task, self.total_weight, self.weight_by_label, is_balanced)

    def get_sample_priorities(self, task: PredictionTask, memory: int) -> dict[float, float]:
        """Return the result of `compute_class_priorities` for a sample that is drawn within `memory` bytes."""
        if not task.classes:
            return {}
        counts = {label: count for label, (count, _) in (self.distinct_labels or {}).items()}
        return compute_class_priorities(counts, memory / SAMPLE_MEMORY_RATIO / self.byte_count)

    def _make_objective_task(self, objective: Objective, source_name: str) -> PredictionTask:
        prefix, mean = f"{source_name}: {mark_setting('loss')} {objective.name} requires", float(self.moments.mean)
        if self.is_text:
            raise SofiaError(f"{prefix} numeric labels, got text")
        objective.validate_labels(self.min_label, source_name)
        task = PredictionTask(objective=objective, loss=objective.make_loss())
        if not task.loss.has_log_link:
            self._validate_label_span(source_name)
            return replace(task, centre=mean, scale=math.sqrt(self.moments.variance) or 1.0)
        if not mean:
            raise SofiaError(f"{prefix} a label > 0, but all {self.row_count} are 0")
        return replace(task, centre=math.log(mean), zero_fraction=self.zero_label_count / self.row_count)

    def _validate_label_span(self, source_name: str) -> None:
        magnitudes = np.maximum(self.feature_ranges.high, -self.feature_ranges.low)
        validate_label_span(self.max_label - self.min_label, source_name, float(magnitudes.max(initial=1)))

    def _has_class_labels(self) -> bool:
        """Return whether the labels resemble classes. The relevance grades of a ranking never do."""
        distinct = self.distinct_labels or {}
        counts = np.array([count for count, _ in distinct.values()])
        return not self.has_queries and are_class_labels(np.array(list(distinct)), counts)


def compute_class_priorities(counts: Mapping[float, int], sample_fraction: float) -> dict[float, float]:
    """Return {label: factor on a row's sampling probability} for classes that a uniform sample would nearly miss."""
    if sample_fraction >= 1:
        return {}
    # With many classes, the raised ones together take at most half of the sample.
    min_rows = min(_MIN_SAMPLED_CLASS_ROWS, sample_fraction * sum(counts.values()) / (2 * len(counts)))
    factors = {label: min_rows / (sample_fraction * count) for label, count in counts.items()}
    return {label: factor for label, factor in factors.items() if factor > 1}


def select_tuning_rows(rows: Rows, task: PredictionTask, row_count: int, rng: np.random.Generator) -> Rows:
    """Return `row_count` of `rows` in their order: a uniform sample, except that rare classes keep some rows."""
    counts = Counter(rows.labels.tolist() if task.classes else ())
    if priorities := counts and compute_class_priorities(counts, row_count / len(rows)):
        keys = rng.random(len(rows)) / look_up_priorities(rows.labels, priorities)
        return rows[np.sort(np.argsort(keys)[:row_count])]
    return rows[np.sort(rng.choice(len(rows), row_count, replace=False))]


def scan_labels(source: Source, settings: FitSettings) -> tuple[LabelStatistics, PredictionTask]:
    """Return the label statistics from one pass over `source`, and the task."""
    labels = source.sum_batches(LabelStatistics.from_rows, LabelStatistics)
    return labels, choose_task(labels, settings, source.name)


def choose_task(labels: LabelStatistics, settings: FitSettings, source_name: str) -> PredictionTask:
    """Return the task, after validating `settings.aim` against it, and log an automatic choice."""
    task = labels.infer_task(settings, source_name)
    if settings.aim and len(task.classes) != 2:
        raise SettingError(
            f"{mark_setting('aim')} requires exactly two classes, but {source_name} has {len(task.classes)}"
        )
    if settings.task == "auto" and settings.loss in (None, "squared"):
        description = f"classifying {len(task.classes)} classes" if task.classes else "regression"
        log.info(f"task inferred from the labels: %s; set {mark_setting('task')} to override", description)
    return task


def _format_label(rows: Rows, row: int) -> bytes:
    """Return the label's text without any weight. A label from a matrix gets as many digits as it needs."""
    text, label = rows.get_label_text(row).partition(b":")[0], float(rows.labels[row])
    return text if float(text) == label else repr(label).removesuffix(".0").encode()


@dataclass(frozen=True)
class SampleWeights:
    """The weight of a row in a fit: its input weight times a factor for its class."""

    task: PredictionTask
    class_factors: Doubles  # One for each class, or one for all rows.
    total_weight: float  # The sum over every row of the input.

    @staticmethod
    def from_label_totals(
        task: PredictionTask, total_weight: float, by_label: Mapping[float, float], is_balanced: bool
    ) -> SampleWeights:
        """Return unit factors or, if `is_balanced`, factors that give every class the same total weight."""
        if not is_balanced:
            return SampleWeights(task, np.ones(1), total_weight)
        totals = np.array([by_label[label] for label in task.labels])
        weight_per_class = total_weight / np.count_nonzero(totals)
        factors = np.divide(weight_per_class, totals, out=np.zeros(len(totals)), where=totals > 0)
        return SampleWeights(task, factors, total_weight)

    def __call__(self, rows: Rows) -> Doubles:
        """Return the weight of each row."""
        classes = self.task.to_class_indices(rows.labels) if len(self.class_factors) > 1 else np.zeros(len(rows), int)
        return self.class_factors[classes] * (1 if rows.weights is None else rows.weights)

    def scale_by(self, factor: float) -> SampleWeights:
        """Return these weights multiplied by `factor`."""
        return replace(self, class_factors=self.class_factors * factor, total_weight=self.total_weight * factor)


def merge_duplicate_weights(weights: Doubles, labels: Doubles, split: ValidationSplit) -> Doubles:
    """Return weights in which the first of each set of duplicates has their total, and the others 0.

    Otherwise duplicates would appear to predict each other. The rows of a validation file also get a weight of 0.
    """
    fold_ids = np.zeros(len(weights))
    for fold_id, fold_rows in enumerate(split.folds, 1):
        fold_ids[fold_rows] = fold_id
    keys = np.array([split.record_ids, labels, fold_ids])
    order = np.lexsort(keys)
    starts = np.flatnonzero(np.diff(keys[:, order], prepend=np.nan).any(axis=0))
    sums = np.zeros(len(weights))
    sums[order[starts]] = np.add.reduceat(weights[order], starts)
    return sums * (np.arange(len(weights)) < split.training_row_count)
