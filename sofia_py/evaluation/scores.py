"""Predictions paired with the ground truth, the metrics that apply to them, and the formatting of metrics."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sofia_py.evaluation import metrics
from sofia_py.evaluation.metrics import MetricEstimate, ThresholdCurve
from sofia_py.linear.objective import Objective
from sofia_py.rows.block import Rows
from sofia_py.runtime.errors import escape_unprintable
from sofia_py.runtime.jit.array_types import Array, Doubles, Ints


@dataclass(frozen=True)
class Outcomes:
    """The ground truth and the predictions. Each array has one entry per row."""

    labels: Doubles
    predicted_values: Array | None = None  # Estimates of the labels.
    is_covered: Array | None = None  # Whether the label lies in a predicted interval.
    true_classes: Array | None = None  # Zero-based class indices or, for two classes, True if positive.
    predicted_classes: Array | None = None  # In the same format as `true_classes`.
    margins: Array | None = None  # For two classes, any score that is higher for the positive one.
    probabilities: Array | None = None  # The probability of the positive class, or a column for each class.
    weights: Doubles | None = None
    groups: Array | None = None  # Rows that depend on each other have the same group.
    queries: Array | None = None  # Rows are ranked within their query, by `predicted_values` or `margins`.
    objective: Objective | None = None  # Adds its loss to the metrics of `predicted_values`.

    def __getitem__(self, indices: Array) -> Outcomes:
        arrays: dict[str, Any] = {name: x[indices] for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return replace(self, **arrays)

    @staticmethod
    def from_parts(parts: Sequence[Outcomes]) -> Outcomes:
        """Return the concatenated ground truth of `parts`. A part that lacks a field, such as weights, gets ones."""

        def concatenate_field(name: str) -> Any:
            arrays = [getattr(part, name) for part in parts]
            if all(array is None for array in arrays):
                return None
            ones = (np.ones(len(part.labels), np.uint8) for part in parts)
            return np.concatenate([default if array is None else array for array, default in zip(arrays, ones)])

        return Outcomes(**{name: concatenate_field(name) for name in ("labels", "weights", "groups", "queries")})

    @property
    def group_indices(self) -> Ints | None:
        """The zero-based index of each row's group or query, shape (n,)."""
        keys = self.queries if self.groups is None else self.groups
        return None if keys is None else np.unique(keys, return_inverse=True)[1]

    def compute_metrics(self) -> dict[str, Any]:
        """Return "rows" and each defined metric by key. The standard error of "auc" is "auc_se", and so on."""
        groups = self.group_indices
        values: dict[str, float] = {}
        with np.errstate(over="ignore", invalid="ignore"):
            for name, estimate in self._iter_metrics():
                values |= {name: float(estimate), f"{name}_se": estimate.compute_standard_error(groups)}
                del estimate  # Free its influence array, which is as large as the predictions.
        return {"rows": len(self.labels)} | {name: value for name, value in values.items() if math.isfinite(value)}

    def estimate_metric(self, key: str) -> MetricEstimate:
        """Return the metric called `key`, with each row's influence on it."""
        return next(estimate for name, estimate in self._iter_metrics() if name == key)

    def _iter_metrics(self) -> Iterator[tuple[str, MetricEstimate]]:
        classes = self.labels if self.true_classes is None else self.true_classes
        weights = self.weights
        if self.predicted_classes is not None:
            yield "accuracy", metrics.compute_accuracy(classes, self.predicted_classes, weights)
            if classes.dtype == bool:
                yield "precision", metrics.compute_precision(classes, self.predicted_classes, weights)
                yield "recall", metrics.compute_recall(classes, self.predicted_classes, weights)
                yield "f1", metrics.compute_f1(classes, self.predicted_classes, weights)
        if self.margins is not None and self.true_classes is not None:
            curve = ThresholdCurve(classes == 1, self.margins, weights)
            yield "auc", curve.compute_auc()
            yield "average_precision", curve.compute_average_precision()
            del curve
        elif self.probabilities is not None:
            estimates = metrics.compute_one_vs_rest(classes, self.probabilities, weights)
            yield from zip(("auc", "average_precision"), estimates)
        if self.probabilities is not None:
            yield "log_loss", metrics.compute_log_loss(classes, self.probabilities, weights)
        if self.predicted_values is not None:
            if self.objective:
                losses = self.objective.compute_losses(self.labels, self.predicted_values)
                yield self.objective.metric_key, metrics.compute_mean(losses, weights)
            yield "rmse", metrics.compute_rmse(self.labels, self.predicted_values, weights)
            yield "mae", metrics.compute_mean(np.abs(self.labels - self.predicted_values), weights)
            yield "r2", metrics.compute_r_squared(self.labels, self.predicted_values, weights)
        if self.is_covered is not None:
            yield "coverage", metrics.compute_mean(self.is_covered, weights)
        ranking_scores = self.margins if self.predicted_values is None else self.predicted_values
        if self.queries is not None and ranking_scores is not None:
            for name, depth in ("ndcg", None), ("ndcg_at_10", 10):
                yield name, metrics.compute_ndcg(self.labels, ranking_scores, self.queries, depth, weights)


def extract_ground_truth(rows: Rows) -> Outcomes:
    """Return outcomes that hold only the labels, weights, groups and queries of `rows`."""
    queries = rows.hash_queries()
    return Outcomes(rows.labels, weights=rows.weights, groups=rows.groups, queries=queries if queries.any() else None)


METRIC_NAMES = {
    "accuracy": "accuracy",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "auc": "AUC",
    "average_precision": "average precision",
    "log_loss": "log loss",
    "deviance": "deviance",
    "pinball": "pinball loss",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "coverage": "in the interval",
    "ndcg": "NDCG",
    "ndcg_at_10": "NDCG@10",
}


def format_rounded(value: float, digits: int = 3) -> str:
    """Return `value` with `digits` significant digits, such as 0.500, 12.3 or 41,200."""
    if not 1e-4 <= abs(value) < 1e12:
        return f"{value:.{digits}g}"
    decimals = _count_decimals(value, digits)
    return f"{round(value, decimals):,.{max(decimals, 0)}f}"


def format_to_resolution(value: float, resolution: float) -> str:
    """Return `value` with enough digits to distinguish values that differ by `resolution`."""
    ratio = abs(value) / resolution if resolution else 0
    return format_rounded(value, 3 + int(math.log10(min(ratio, 1e12))) if ratio > 10 else 3)


def _count_decimals(value: float, digits: int) -> int:
    return digits - 1 - int(f"{value:.{digits - 1}e}".partition("e")[2])


def format_with_error(value: float, error: float | None) -> str:
    """Return "value ± error", with the error rounded at the value's last digit, to one or two significant digits."""
    if not error:
        return format_rounded(value)
    if abs(value) < error / 10:  # Its digits would be noise.
        return f"0 ± {format_rounded(error, 1)}"
    error_digits = _count_decimals(value, 3) - _count_decimals(error, 1) + 1
    return f"{format_rounded(value)} ± {format_rounded(error, min(max(1, error_digits), 2))}"


def format_metrics(values: dict[str, Any]) -> dict[str, str]:
    """Return {display name: "value ± error"} for the metrics in `values`."""
    # Only these four metrics have a unit. In the other metrics, anything below 1e-10 is rounding error.
    values = {
        key: x if key.startswith(("rmse", "mae", "deviance", "pinball")) or type(x) is not float else round(x, 10) + 0.0
        for key, x in values.items()
    }
    if "r2" in values:  # R² gets three decimals, even when it is near 0.
        values |= {"r2": round(values["r2"], 3) + 0.0, "r2_se": values.get("r2_se") and max(values["r2_se"], 1e-3)}
    return {
        name: format_with_error(values[key], values.get(f"{key}_se"))
        for key, name in METRIC_NAMES.items()
        if key in values
    }


def format_aligned_lines(lines: Sequence[tuple[str, str]]) -> str:
    """Return (name, text) pairs as lines of two aligned columns."""
    width = max(11, *(len(name) for name, _ in lines))
    return "\n".join(f"{name:<{width}} {escape_unprintable(text)}" for name, text in lines)


def to_json(summary: dict[str, Any]) -> str:
    """Return `summary` as indented JSON. Raise `ValueError` for NaN or infinity."""
    return json.dumps(summary, indent=2, allow_nan=False)
