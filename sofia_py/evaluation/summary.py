"""The summary of a fit (its settings and metrics), as JSON for `--json` and the model file, and as text."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

from sofia_py.evaluation.scores import METRIC_NAMES, format_aligned_lines, format_metrics, format_rounded
from sofia_py.linear.objective import Objective
from sofia_py.runtime.stored_keys import get_stored_values

MetricValues = dict[str, Any]  # Metrics and their standard errors, by the keys of `METRIC_NAMES`.
_SPLIT_DESCRIPTIONS = {
    "copies": ", with duplicates kept together",
    "group": ", in whole groups",
    "query": ", in whole queries",
    "time": ", the latest",
    "file": ", from a file of their own",
}
_BACKTEST_METRICS = "deviance", "pinball", "rmse", "mae", "accuracy", "auc", "log_loss"
_POWER_NAMES = {0: "logarithm", 0.5: "square root"}


class ComponentDescription(Protocol):
    """A dataclass that describes a fitted component. Its stored keys appear in the JSON summary."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def format_line(self) -> tuple[str, str]:
        """Return the component's title in the text summary, and a description of its features."""


@dataclass(frozen=True)
class HeadDescription:
    """A penalised head on centres or, if there are no maps, on the columns."""

    scale: str
    k: int
    maps: list[dict[str, Any]]  # Each has an "encoder", and that encoder's settings.
    loss: str
    penalty: float

    def format_line(self) -> tuple[str, str]:
        if not self.maps:
            return "linear", "the columns themselves"
        return "kernel", f"{self.k} centres: {' + '.join(map(_describe_map, self.maps))}"


def _describe_map(settings: dict[str, Any]) -> str:
    details = [f"{name} {settings[name]:.3g}" for name in ("gamma", "weight") if settings.get(name, 1) != 1]
    if "top_k" in settings:
        details.append(f"top {settings['top_k']}")
    if settings.get("unit_length"):
        details.append("unit length")
    return settings["encoder"] + (f" ({', '.join(details)})" if details else "")


@dataclass(frozen=True)
class NeighboursDescription:
    reference_row_count: int = field(metadata={"key": "anchors"})

    def format_line(self) -> tuple[str, str]:
        return "neighbours", f"the nearest of {self.reference_row_count} points"


@dataclass(frozen=True)
class AdditiveDescription:
    cross_count: int = field(metadata={"key": "grids"})  # Feature crosses, including single binned columns.
    bin_count: int = field(metadata={"key": "cells"})  # Bins in all crosses.

    def format_line(self) -> tuple[str, str]:
        return "additive", f"{self.bin_count} bins in {self.cross_count} feature crosses"


@dataclass(frozen=True)
class MonotonicDescription:
    monotonic_columns: int

    def format_line(self) -> tuple[str, str]:
        return "monotonic", f"a step function of each constrained column ({self.monotonic_columns})"


@dataclass(frozen=True)
class TrendDescription:
    series_count: int = field(metadata={"key": "series"})  # The number of series with a separate trend.

    def format_line(self) -> tuple[str, str]:
        suffix = f", overall and for each of {self.series_count} series" if self.series_count else ""
        return "trend", f"a damped trend{suffix}"


@dataclass(frozen=True)
class ComponentSummary:
    name: str
    weight: float  # The stacking weight.
    description: ComponentDescription | None


@dataclass(frozen=True)
class BaselineComparison:
    """The metrics of the model and its two baselines, on the same rows."""

    model: MetricValues
    linear: MetricValues
    constant: MetricValues
    verdict_metric: str  # A proper loss, unless the probabilities are for other class frequencies.
    # By baseline, the standard error of its paired difference from the model in `verdict_metric`.
    difference_errors: dict[str, float]


@dataclass(frozen=True)
class BacktestSummary:
    start: str  # The first and last scored time, formatted as in the input table.
    end: str
    scores: MetricValues


@dataclass(frozen=True)
class ValidationSummary:
    """The metrics on the validation rows, and the decision threshold that was tuned on them."""

    split_kind: str  # `ValidationSplit.kind`.
    fold_count: int
    scores: BaselineComparison
    label_name: str | None = None  # The name of a table's label column.
    positive_class: str | None = None
    threshold_objective: str | None = None
    threshold: float | None = None
    backtests: tuple[BacktestSummary, ...] = ()


@dataclass(frozen=True)
class FitSummary:
    classes: list[str]
    row_count: int
    column_count: int
    components: tuple[ComponentSummary, ...]
    power: float | None  # The exponent of the target transform.
    validation: ValidationSummary
    warnings: list[str]
    vw: dict[str, Any] | None = None  # How to train VW on the map, for `--for-vw`.
    stored_data: str | None = None  # Describes the training data that the model file contains.
    test: BaselineComparison | None = None
    importances: dict[str, float] | None = None
    notes: list[str] | None = None
    objective: Objective | None = None
    exposure: str | None = None  # The name of the column that multiplies the predicted rate.

    @property
    def task(self) -> str:
        return "classify" if self.classes else "regress"

    def to_json_dict(self) -> dict[str, Any]:
        """Return the summary as a JSON object. Its keys are a public interface."""
        record = {"task": self.task, "classes": self.classes, "rows": self.row_count, "columns": self.column_count}
        record |= get_stored_values(HeadDescription("none", 0, [], "logistic" if self.classes else "squared", 0.0))
        record["terms"] = {item.name: item.weight for item in self.components}
        # The kernel component's keys override those of the linear component.
        for component in sorted(self.components, key=lambda component: component.name != "columns"):
            record |= get_stored_values(component.description) if component.description else {}
        if objective := self.objective:
            parameter_key = "quantile" if objective.is_quantile else "tweedie_power"
            record |= {"loss": objective.name, parameter_key: objective.parameter, "exposure": self.exposure}
        validation, sections = self.validation, {"validation": self.validation.scores, "test": self.test}
        backtests = [{"start": item.start, "end": item.end} | item.scores for item in validation.backtests]
        baselines = {
            name: {"linear": item.linear, "constant": item.constant} for name, item in sections.items() if item
        }
        record |= {
            "power": self.power,
            "vw": self.vw,
            "split": validation.split_kind,
            "validation": {"folds": validation.fold_count} | validation.scores.model,
            "baselines": baselines,
            "backtests": backtests or None,
            "holds": self.stored_data,
            "warnings": self.warnings,
            "notes": self.notes,
            "label": validation.label_name,
            "positive_class": validation.positive_class,
            "aim": validation.threshold_objective,
            "threshold": validation.threshold,
            "test": self.test.model if self.test else None,
            "importances": self.importances,
        }
        return {key: value for key, value in record.items() if value is not None}


def format_verdict(scores: BaselineComparison, row_description: str) -> str:
    """Return one sentence that compares the model with the baselines, to within two standard errors."""
    key, comparisons = scores.verdict_metric, []
    for name, title in ("linear", "a linear model"), ("constant", "a constant"):
        if name in scores.difference_errors:  # A linear model has no linear baseline.
            value, margin = getattr(scores, name)[key], 2 * scores.difference_errors[name]
            gain = scores.model[key] - value if key == "auc" else value - scores.model[key]
            relation = "better than" if gain > margin else "worse than" if gain < -margin else "no better than"
            comparisons.append(f"{relation} {title} ({format_rounded(value)})")
    return f"{METRIC_NAMES[key]} {format_rounded(scores.model[key])} on {row_description}: {', '.join(comparisons)}"


def describe_fit(summary: FitSummary) -> dict[str, str]:
    """Return {title: text} lines that describe the task, the data and the model's components."""
    return _describe_task(summary) | _describe_components(summary)


def _describe_task(summary: FitSummary) -> dict[str, str]:
    validation = summary.validation
    task = f"{summary.task} {validation.label_name or ''}".strip()
    lines = {
        "task": task + (f", {len(summary.classes)} classes" if summary.classes else ""),
        "data": f"{summary.row_count} rows, {summary.column_count} columns",
    }
    if objective := summary.objective:
        has_parameter = objective.name in ("tweedie", "quantile")
        lines["loss"] = f"{objective.name} {objective.parameter:g}" if has_parameter else objective.name
    if summary.exposure:
        lines["exposure"] = summary.exposure
    if validation.positive_class is not None:
        lines["positive"] = validation.positive_class
    if validation.threshold is not None:
        threshold = format_rounded(validation.threshold)
        lines["positive"] += f", from a probability of {threshold}, for {validation.threshold_objective}"
    if top_columns := [name for name, importance in (summary.importances or {}).items() if importance][:5]:
        lines["leading"] = ", ".join(top_columns)
    if summary.stored_data:
        lines["holds"] = summary.stored_data
    return lines


def _describe_components(summary: FitSummary) -> dict[str, str]:
    lines: dict[str, str] = {}
    first = summary.components[0].description
    if len(summary.components) == 1 and isinstance(first, HeadDescription):
        loss = summary.objective.name if summary.objective else first.loss
        training = "learned online, as by VW" if summary.vw else f"penalty {first.penalty:.3g}"
        lines |= {"scale": first.scale, "features": first.format_line()[1], "head": f"{loss} loss, {training}"}
    else:
        for component in summary.components:
            assert component.description is not None
            title, text = component.description.format_line()
            title = " ".join([*component.name.split()[:-1], title])  # Keeps a qualifier, as in "recent cells".
            lines[title] = f"{component.weight:.2f} × {text}"
    if summary.power is not None and summary.power != 1:
        lines["label"] = "fitted as its " + _POWER_NAMES.get(summary.power, f"power {summary.power}")
    return lines


def describe_scored_rows(summary: FitSummary) -> dict[str, tuple[str, BaselineComparison]]:
    """Return a description of the rows and their metrics, for "validation" and, if present, "test"."""
    validation = summary.validation
    noun = "backtests" if validation.split_kind == "time" else "folds"
    folds = f", in {validation.fold_count} {noun}" if validation.fold_count > 1 else ""
    split = _SPLIT_DESCRIPTIONS.get(validation.split_kind, "")
    row_description = f"{validation.scores.model['rows']} held-out rows{split}{folds}"
    sections = {"validation": (row_description, validation.scores)}
    if summary.test:
        sections["test"] = f"{summary.test.model['rows']} test rows", summary.test
    return sections


def build_score_table(scores: BaselineComparison) -> dict[str, list[str]]:
    """Return {metric name: formatted values for the model, the linear baseline and the constant}."""
    columns = [format_metrics(values) for values in (scores.model, scores.linear, scores.constant)]
    return {name: [values.get(name, "") for values in columns] for name in columns[0]}


def describe_backtests(summary: FitSummary, min_rows: int = 1) -> dict[str, str]:
    """Return {period: formatted main metrics} for the backtests that score at least `min_rows` rows."""
    lines = {}
    for backtest in summary.validation.backtests:
        scores = format_metrics({key: backtest.scores[key] for key in _BACKTEST_METRICS if key in backtest.scores})
        period = backtest.start if backtest.start == backtest.end else f"{backtest.start} to {backtest.end}"
        if backtest.scores["rows"] >= min_rows:
            lines[period] = ", ".join([f"{backtest.scores['rows']} rows", *map(" ".join, scores.items())])
    return lines


def format_fit_summary(summary: FitSummary) -> str:
    """Return the text summary: the verdict (on the test rows, if any), the metrics, and then the model's settings."""
    *_, (rows, scores) = describe_scored_rows(summary).values()
    lines = [("verdict", format_verdict(scores, rows))]
    for title, (rows, scores) in describe_scored_rows(summary).items():
        table = {"": ["model", "linear", "constant"]} | build_score_table(scores)
        width = max(len(text) for texts in table.values() for text in texts) + 3
        lines.append((title, rows))
        lines += [(f"  {name}", "".join(text.ljust(width) for text in texts).rstrip()) for name, texts in table.items()]
        if title == "validation":
            lines += [("  backtest", f"{period}: {text}") for period, text in describe_backtests(summary).items()]
    return format_aligned_lines([*lines, *describe_fit(summary).items()])
