"""Inference of whether a file's predictions are values, classes, margins or probabilities.

Another tool may number its classes differently from the labels. They are renumbered, with a warning, only if they
are not valid as they stand. Predictions with two plausible interpretations are an error.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sofia_py.evaluation.scores import Outcomes
from sofia_py.rows.block import MAX_CLASSES, are_class_labels, choose_positive_class, normalise_class_name
from sofia_py.runtime.errors import SofiaError, mark_setting, quote_token
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, Ints
from sofia_py.runtime.progress import log

Interpretation = tuple[str, Outcomes]  # The kind of prediction that was inferred, and the resulting outcomes.
_MIN_ORDINAL_CLASSES = 5  # With fewer classes, even a classifier's errors are mostly off by one.


@dataclass(frozen=True)
class ScoringContext:
    """The ground truth and the user's options, which are known before any prediction is read."""

    truth: Outcomes
    file_name: str  # The display name of the prediction file.
    task: str = "auto"
    first_label: int | None = None  # The label of the first column, or of predicted class 1.
    positive: str | None = None
    class_names: dict[float, str] | None = None  # Maps labels to names if the label column is text.

    @property
    def labels(self) -> Doubles:
        return self.truth.labels

    @cached_property
    def class_counts(self) -> tuple[Doubles, Ints]:
        return np.unique(self.labels, return_counts=True)

    @property
    def classes(self) -> Doubles:
        return self.class_counts[0]

    def get_class_names(self, labels: Doubles) -> list[str]:
        """Return the class name of each of `labels`."""
        return [(self.class_names or {}).get(label, f"{label:.15g}") for label in labels.tolist()]

    def quote_label(self, label: float) -> str:
        """Return the quoted class name of `label`, for messages."""
        return quote_token(self.get_class_names(np.array([label]))[0].encode())

    def count_correct(self, predicted: Array) -> tuple[int, float]:
        """Return the number of correct predictions, and its expectation if the predictions were shuffled."""
        classes, counts = self.class_counts
        predicted_classes, predicted_counts = np.unique(predicted, return_counts=True)
        _, class_indices, matches = np.intersect1d(classes, predicted_classes, assume_unique=True, return_indices=True)
        expected_correct = float(counts[class_indices] @ predicted_counts[matches]) / len(predicted)
        return int(np.count_nonzero(predicted == self.labels)), expected_correct

    def build_binary_outcomes(
        self, classes: Doubles, predicted: Array, margins: Array | None = None, probabilities: Array | None = None
    ) -> Outcomes:
        """Return binary outcomes from predictions for the larger of two `classes`, which may be the negative class."""
        actual = self.labels == classes[1]
        if not choose_positive_class(self.get_class_names(classes), np.bincount(actual, minlength=2), self.positive):
            actual, predicted = ~actual, ~predicted
            margins = None if margins is None else -margins
            probabilities = None if probabilities is None else 1 - probabilities
        return replace(
            self.truth, true_classes=actual, predicted_classes=predicted, margins=margins, probabilities=probabilities
        )

    def describe_positive_class(self, outcomes: Outcomes) -> dict[str, str]:
        """Return {"positive_class": name} for binary outcomes with text labels, and otherwise an empty dict."""
        is_positive = outcomes.true_classes
        if not self.class_names or is_positive is None or is_positive.dtype != bool or not is_positive.any():
            return {}
        return {"positive_class": self.get_class_names(self.labels[is_positive][:1])[0]}

    def log_warning(self, message: str) -> None:
        log.warning("%s: %s", self.file_name, message)

    def build_error(self, message: str) -> SofiaError:
        """Return an error whose message is prefixed with the file name."""
        return SofiaError(f"{self.file_name}: {message}")


def is_significantly_greater(count: Any, other_count: Any) -> bool:
    """Return whether one Poisson count exceeds another by two standard deviations."""
    return count - other_count > 2 * math.sqrt(count + other_count)


def interpret_classes(context: ScoringContext, predicted: Doubles) -> Interpretation:
    """Return the interpretation of `predicted`, shape (n,), as class labels."""
    classes = context.classes
    unknown = predicted[~np.isin(predicted, classes)]
    correct_count, expected_correct = context.count_correct(predicted)
    if len(unknown):
        example = context.quote_label(unknown[0])
        context.log_warning(f"{len(unknown)} predictions are classes absent from the labels, such as {example}")
    elif is_significantly_greater(expected_correct, correct_count):
        context.log_warning(
            f"{correct_count} predictions are correct, fewer than the {expected_correct:.0f} expected at random; "
            "check that the class names match the labels"
        )
    if len(classes) == 2 and not len(unknown):
        return "classes", context.build_binary_outcomes(classes, predicted == classes[1])
    return "classes", replace(context.truth, predicted_classes=predicted)


def interpret_integer_classes(context: ScoringContext, predicted: Doubles) -> Interpretation:
    """Return the interpretation of integers as labels, or as class indices from 1 (as in VW) or from 0."""
    if context.first_label is not None:
        return interpret_classes(context, predicted + (context.first_label - 1))
    correct_count, expected_correct = context.count_correct(predicted)
    is_label = np.isin(predicted, context.classes)
    numberings = _iter_numberings(context.classes, predicted)
    if best := max(numberings, key=lambda item: np.count_nonzero(item[1] == context.labels), default=None):
        origin, labels = best
        new_correct, new_expected = context.count_correct(labels)
        is_better = is_significantly_greater(new_correct, correct_count)
        if is_label.all():  # Any shift towards the most frequent class improves a weak model's accuracy.
            should_renumber = is_better and new_correct - new_expected > correct_count - expected_correct + 1e-6
        else:
            should_renumber = is_better or (
                new_correct >= correct_count and bool(np.isin(labels, context.classes).all())
            )
        if should_renumber and is_label.all():
            raise context.build_error(
                f"every prediction is a label, but {new_correct} instead of {correct_count} are correct if classes "
                f"are numbered from {origin}; pass {mark_setting('first_label')} 1 to score them unchanged, or "
                f"{mark_setting('first_label')} {labels.min() - predicted.min() + 1:g} to renumber them"
            )
        if should_renumber:
            context.log_warning(
                f"predicted classes appear to be numbered from {origin}, unlike the labels, so {predicted.min():g} "
                f"is scored as {context.quote_label(labels.min())}; {mark_setting('first_label')} 1 disables this"
            )
            return interpret_classes(context, labels)
        if is_better:
            context.log_warning(f"accuracy is higher if classes start at {origin}; see {mark_setting('first_label')}")
    if context.task == "auto" and is_label.mean() <= 0.5:
        raise context.build_error(
            f"expected class labels, but {np.count_nonzero(~is_label)} of {len(predicted)} predictions match no label; "
            f"set {mark_setting('task')} to regress or classify to score them unchanged"
        )
    return interpret_classes(context, predicted)


def _iter_numberings(classes: Doubles, predicted: Doubles) -> Iterator[tuple[int, Doubles]]:
    """Yield each possible index origin with the labels that it implies. The ground truth may lack a class."""
    for origin in 1, 0:
        if predicted.min() >= origin:
            if classes[0] in (1 - origin, 2 - origin):
                yield origin, predicted + 1 - 2 * origin
            if predicted.max() - origin < len(classes):
                yield origin, classes[predicted.astype(np.int64) - origin]


def interpret_probabilities(
    context: ScoringContext, table: DoubleMatrix, names: Sequence[str], predicted: Doubles | None
) -> Interpretation:
    """Return the interpretation of `table`, shape (n, classes), as class probabilities.

    Without `names`, the columns are in ascending class order. The predicted class is the most probable one,
    unless `predicted` gives labels, which may come from a decision threshold.
    """
    if context.task == "regress":
        raise context.build_error(f"{mark_setting('task')} regress expects values, got class probabilities")
    if table.shape[1] == 1:
        table, names = np.hstack([table, 1 - table]), [names[0], _find_other_class(context, names[0])]
    top_columns = table.argmax(axis=1) if predicted is None else _find_class_columns(context, predicted, names, -1)
    if predicted is not None and (top_columns < 0).any():
        example = context.quote_label(predicted[top_columns < 0][0])
        raise context.build_error(f"predicted class {example} has no probability column")
    columns = (
        _match_named_columns(context, names) if names else _infer_unnamed_columns(context, top_columns, table.shape[1])
    )
    if absent_count := np.count_nonzero(columns == table.shape[1]):
        context.log_warning(f"{absent_count} classes have no probability column; their rows count as errors")
    elif table.shape[1] == 2 == len(columns):
        larger, predicts_second = table[:, columns[1]], top_columns == columns[1]
        return "probabilities", context.build_binary_outcomes(context.classes, predicts_second, larger, larger)
    classes = columns[np.searchsorted(context.classes, context.labels)]
    outcomes = replace(context.truth, true_classes=classes, predicted_classes=top_columns, probabilities=table)
    return "probabilities", outcomes


def _find_other_class(context: ScoringContext, name: str) -> str:
    key = normalise_class_name(name)
    others = [other for other in context.get_class_names(context.classes) if normalise_class_name(other) != key]
    if len(others) > 1:
        raise context.build_error(f"expected {len(context.classes)} probability columns, one per class, got 1")
    return others[0] if others else ""


def _find_class_columns(context: ScoringContext, labels: Doubles, names: Sequence[str], default: int) -> Ints:
    column_by_key = {normalise_class_name(name): column for column, name in enumerate(names)}
    distinct, inverse = np.unique(labels, return_inverse=True)
    keys = map(normalise_class_name, context.get_class_names(distinct))
    return np.array([column_by_key.get(key, default) for key in keys])[inverse]


def _match_named_columns(context: ScoringContext, names: Sequence[str]) -> Ints:
    """Return the column index of each class, or `len(names)` for a class that has no column."""
    columns = _find_class_columns(context, context.classes, names, len(names))
    if (columns == len(names)).all():
        raise context.build_error(
            f"expected probability columns named after the labels, got {quote_token(names[0].encode())}"
        )
    return columns


def _infer_unnamed_columns(context: ScoringContext, top_columns: Ints, column_count: int) -> Ints:
    classes = context.classes
    if context.first_label is not None:
        return _match_named_columns(context, [str(context.first_label + column) for column in range(column_count)])
    if column_count == len(classes):
        return np.arange(column_count)
    # If the ground truth lacks a class, only the correct numbering is more accurate than random guessing.
    origins = [origin for origin in (0, 1) if np.isin(classes, origin + np.arange(column_count)).all()]
    if origins and not context.class_names:
        counts, origin = max((context.count_correct(top_columns + origin), origin) for origin in origins)
        correct_count, expected_correct = counts
        matches_single_class = len(classes) == 1 and 2 * correct_count > len(top_columns)
        if (
            np.ptp(classes) == column_count - 1
            or is_significantly_greater(correct_count, expected_correct)
            or matches_single_class
        ):
            context.log_warning(
                f"the labels have only {len(classes)} classes; "
                f"the {column_count} columns are interpreted as labels {origin} to {origin + column_count - 1}"
            )
            return (classes - origin).astype(np.int64)
    hint = (
        f"; if they are for consecutive labels, set {mark_setting('first_label')}"
        if column_count > len(classes)
        else ""
    )
    raise context.build_error(f"expected {len(classes)} probabilities per line, got {column_count}{hint}")


def interpret_numbers(context: ScoringContext, predicted: Doubles) -> Interpretation:
    """Return the interpretation of one number per row as values, classes, or binary probabilities or margins."""
    classes, as_values = context.classes, replace(context.truth, predicted_values=predicted)
    task = "classify" if context.first_label is not None else context.task
    if context.class_names:
        if task == "regress":
            raise SofiaError(f"{mark_setting('task')} regress requires numeric labels, got text")
        task, class_range = "classify", " to ".join(map(context.quote_label, classes[[0, -1]]))
        _validate_score_direction(context, predicted)
        context.log_warning(f"numeric predictions are assumed to follow the sorted class order, {class_range}")
    if task == "regress":
        return "values", as_values
    if task == "auto" and context.truth.queries is not None:
        if len(classes) == 2:
            as_values = replace(as_values, true_classes=context.labels == classes[1], margins=predicted)
        return "values", as_values
    if len(classes) <= 2:
        return _interpret_binary(context, predicted)
    are_integers, are_classes = not (predicted % 1).any(), are_class_labels(*context.class_counts)
    if task == "classify":
        if not (are_integers or np.isin(predicted, classes).all()):
            raise context.build_error(f"expected a class or {len(classes)} probabilities per row, got one non-integer")
        return (interpret_integer_classes if are_integers else interpret_classes)(context, predicted)
    if are_integers and (are_classes or _are_class_codes(context, predicted)):
        kind, outcomes = interpret_integer_classes(context, predicted)
        predicted_labels = np.asarray(outcomes.predicted_classes)
        are_ordinal = len(classes) >= _MIN_ORDINAL_CLASSES and _has_small_errors(context, predicted_labels)
        may_be_values = are_ordinal if are_classes else (predicted_labels == context.labels).all()
        return kind, replace(outcomes, predicted_values=predicted_labels if may_be_values else None)
    if are_classes and _is_in_unit_interval(predicted):
        raise context.build_error(
            f"expected {len(classes)} probabilities per row, got one number from 0 to 1; "
            f"set {mark_setting('task')} regress to score it as a value"
        )
    return "values", as_values


def _validate_score_direction(context: ScoringContext, predicted: Doubles) -> None:
    """Raise `SofiaError` if a score for two named classes may be for the positive one or for the last in order."""
    classes, counts = context.class_counts
    if len(classes) != 2 or not (predicted % 1).any():
        return
    names = context.get_class_names(classes)
    if not choose_positive_class(names, counts, context.positive):
        first, last = map(context.quote_label, classes)
        raise context.build_error(
            f"the scores may be for {first} or for {last}; name a column of probabilities p_<class>, or pass "
            f"{mark_setting('positive')} {last} if higher scores mean {last}"
        )


def _are_class_codes(context: ScoringContext, predicted: Doubles) -> bool:
    """Return whether value-like labels are class codes: the predictions are labels too, and often exactly correct."""
    classes = context.classes
    if (classes % 1).any() or len(classes) > MAX_CLASSES or np.isin(predicted, classes).mean() < 0.9:
        return False
    # A regression on zero-inflated labels is often exactly correct too, but only for the most frequent label.
    is_minority = context.labels != classes[context.class_counts[1].argmax()]
    is_often_correct = (predicted == context.labels)[is_minority].mean() >= 0.2
    return bool(is_often_correct) and not _has_small_errors(context, predicted)


def _has_small_errors(context: ScoringContext, predicted: Doubles) -> bool:
    """Return whether the errors are small, as in a regression. A misclassification can be any label."""
    errors = np.abs(predicted - context.labels)
    return bool(errors.any() and np.median(errors[errors > 0]) <= max(1, context.labels.std() / 2))


def _interpret_binary(context: ScoringContext, predicted: Doubles) -> Interpretation:
    """Interpret predictions for labels of one or two classes. Higher numbers favour the larger label."""
    classes, are_integers = context.classes, not (predicted % 1).any()
    if context.first_label is not None and are_integers:
        return interpret_integer_classes(context, predicted)
    if np.isin(predicted, classes).all() or (are_integers and len(classes) == 1):
        return interpret_classes(context, predicted)
    if len(classes) == 1:
        classes = _infer_absent_class(context, predicted)
    for pair in (-1, 1), (0, 1), (1, 2):
        if np.isin(predicted, pair).all():
            if pair != (-1, 1):
                names = " and ".join(context.get_class_names(classes))
                context.log_warning(f"predictions {pair[0]} and {pair[1]} are interpreted as {names}")
            return "classes", context.build_binary_outcomes(classes, predicted == pair[1])
    if are_integers and not (classes % 1).any() and predicted.min() >= min(classes[0], 0):
        return interpret_integer_classes(context, predicted)
    if _is_in_unit_interval(predicted):
        return "probabilities", context.build_binary_outcomes(classes, predicted > 0.5, predicted, predicted)
    # Margins are centred on 0, so numbers that estimate the labels well are values.
    estimates_labels = classes[0] >= 0 and np.square(predicted - context.labels).mean() < context.labels.var()
    if estimates_labels or (classes[0] > 0 and predicted.min() >= 0):
        return "values", context.build_binary_outcomes(classes, predicted > classes.mean(), predicted)
    probabilities = (1 + np.tanh(predicted / 2)) / 2
    return "margins", context.build_binary_outcomes(classes, predicted > 0, predicted, probabilities)


def _infer_absent_class(context: ScoringContext, predicted: Doubles) -> Doubles:
    label = context.classes[0]
    is_binary_label = not context.class_names and label in (-1, 0, 1)
    if not (is_binary_label and (_is_in_unit_interval(predicted) or context.task == "classify")):
        raise context.build_error(
            f"cannot infer the prediction type, as every label is {context.quote_label(label)}; "
            f"provide predicted classes, or set {mark_setting('task')} regress for values"
        )
    context.log_warning(f"every label is {context.quote_label(label)}; higher predictions are assumed to mean class 1")
    return np.array([min(label, 0), 1])


def _is_in_unit_interval(predicted: Doubles) -> bool:
    return bool(predicted.min() >= 0 and predicted.max() <= 1)


def interpret_predictions(
    context: ScoringContext,
    names: Sequence[str] = (),
    are_classes: bool = False,
    predicted: Doubles | None = None,
    probabilities: DoubleMatrix | None = None,
    interval_bounds: DoubleMatrix | None = None,
) -> Interpretation:
    """Return the kind of the predictions and their outcomes.

    `predicted` has shape (n,), and holds labels if `are_classes`. `probabilities` has shape (n, classes), with the
    class of each column in `names`. `interval_bounds` has shape (n, 2).
    """
    if probabilities is not None:
        return interpret_probabilities(context, probabilities, names, predicted)
    assert predicted is not None
    if interval_bounds is not None and not context.class_names:
        is_covered = (interval_bounds[:, 0] <= context.labels) & (context.labels <= interval_bounds[:, 1])
        return "values", replace(context.truth, predicted_values=predicted, is_covered=is_covered)
    if are_classes and context.task != "regress":
        return interpret_classes(context, predicted)
    return interpret_numbers(context, predicted)
