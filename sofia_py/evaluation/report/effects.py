"""Report cards on how inputs affect the prediction: column importance, partial dependence, and terms of text."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from sofia_py.evaluation.effects import PartialDependence, compute_partial_dependence
from sofia_py.evaluation.report import charts
from sofia_py.evaluation.report.charts import AxisScale, Markup, Plot, render_card, render_element
from sofia_py.evaluation.scores import format_to_resolution
from sofia_py.evaluation.summary import FitSummary
from sofia_py.model.model import StoredModel
from sofia_py.rows import MIN_GROUP_ROWS
from sofia_py.rows.matrix import Matrix, multiply_matrix
from sofia_py.rows.ngrams import count_shared_terms
from sofia_py.rows.schema import DATE, DAY_OF_YEAR, HOUR, WEEKDAY, Feature
from sofia_py.rows.strings import Documents, TextArray
from sofia_py.rows.tf_idf import TfIdf
from sofia_py.runtime.errors import escape_unprintable
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix

_MAX_TERMS, _MAX_TERM_CLASSES, _MAX_CANDIDATE_TERMS = 8, 30, 5000
_MAX_VISIBLE_COLUMNS, _MAX_CURVES, _MAX_CURVE_CLASSES = 15, 8, 6
_MIN_RELATIVE_IMPORTANCE = 0.05  # A column below this fraction of the maximum importance gets no chart.
_MIN_RELATIVE_SPAN = 0.3  # Each y axis spans this fraction of the largest effect, so that a weak effect looks weak.
_INTERACTION_THRESHOLD = 1.5  # A caption mentions an interaction stronger than this.
_CYCLE_TICKS = {HOUR: (0, 6, 12, 18), DAY_OF_YEAR: (1, 92, 183, 275), WEEKDAY: (1, 3, 5)}


def render_term_cards(model: StoredModel, summary: FitSummary, documents: Documents) -> Iterator[Markup]:
    """Yield a card per text column, with the terms that affect the prediction most."""
    schema, text = model.columns.schema, model.columns.text_scores
    assert schema and text
    for column, texts, weights in zip(schema.text_columns, documents.columns, text.weights):
        counts = dict(count_shared_terms(texts).most_common(_MAX_CANDIDATE_TERMS))
        counts = {term: count for term, count in counts.items() if count >= MIN_GROUP_ROWS}
        if not (terms := list(counts)):
            continue
        # A term also contributes through its character n-grams, so it is scored as a separate document.
        features = TfIdf.from_column(column)(TextArray.from_list([term.encode() for term in terms]))
        scores = multiply_matrix(features, weights)
        effects = scores * np.log(list(counts.values()))[:, None]
        name = escape_unprintable(column.name)
        if len(text.output_names) == 1:
            yield _render_signed_terms(name, terms, effects, summary)
        elif list(text.output_names) == summary.classes:
            top_terms = np.argsort(-effects, axis=0, kind="stable")[:_MAX_TERMS].T
            term_lists = (", ".join(terms[j] for j in indices) for indices in top_terms)
            table = charts.render_key_value_table(dict(zip(text.output_names[:_MAX_TERM_CLASSES], term_lists)))
            yield render_card(name, "The most predictive terms for each class.", table)


def _render_signed_terms(name: str, terms: list[str], effects: DoubleMatrix, summary: FitSummary) -> Markup:
    values = effects[:, 0] / (np.abs(effects).max() or 1)
    order = np.argsort(-values, kind="stable")
    indices = [j for j in order[:_MAX_TERMS] if values[j] > 0] + [j for j in order[-_MAX_TERMS:] if values[j] < 0]
    quantity = f"the probability of {summary.classes[1]}" if summary.classes else "the prediction"
    caption = f"The terms that most increase or decrease {quantity}, weighted by their frequency."
    chart = charts.render_bar_chart([terms[j] for j in indices], values[indices], AxisScale(-1, 1))
    return render_card(name, caption, chart)


def select_top_columns(model: StoredModel, importances: dict[int, float]) -> list[int]:
    """Return the indices of the columns that get a chart. Vector and text columns have no scalar value to plot."""
    threshold = _MIN_RELATIVE_IMPORTANCE * max(importances.values(), default=0)
    important = [column for column, value in importances.items() if value > threshold]
    return [column for column in important if column not in model.columns.groups][:_MAX_CURVES]


def render_importance_cards(
    model: StoredModel, summary: FitSummary, rows: Matrix, importances: dict[int, float]
) -> Iterator[Markup]:
    """Yield the card of column importances, and then a partial dependence card per top column."""
    if not importances:
        return
    names = [escape_unprintable(model.columns.get_group_name(column)) for column in importances]
    values = np.array(list(importances.values()))
    axis, hidden_count = AxisScale(0, values[0] or 1), len(names) - _MAX_VISIBLE_COLUMNS
    parts = [charts.render_bar_chart(names[:_MAX_VISIBLE_COLUMNS], values[:_MAX_VISIBLE_COLUMNS], axis)]
    if hidden_count > 0:
        hidden_chart = charts.render_bar_chart(names[_MAX_VISIBLE_COLUMNS:], values[_MAX_VISIBLE_COLUMNS:], axis)
        parts.append(render_element("details", render_element("summary", f"The next {hidden_count}"), hidden_chart))
    caption = (
        "The change in the model's output when one column is shuffled; shuffling entire rows gives 1. "
        "The charts that follow give the mean prediction when every row is set to one value of a column. "
        "They describe the model, and do not establish causation."
    )
    yield render_card("Importance of each column", caption, *parts)
    dependences = list(compute_partial_dependence(model, rows, select_top_columns(model, importances)))
    spans = [np.ptp(effect.mean_predictions, axis=0).max() for effect in dependences]
    span = _MIN_RELATIVE_SPAN * max(spans, default=0)
    for effect in dependences:
        yield _render_dependence_card(model, summary, effect, span)


def _build_y_scale(means: Array, span: float) -> AxisScale:
    """Return a scale that covers at least `span`, and is non-negative if `means` are."""
    low = (means.min() + means.max() - span) / 2
    low = max(low, 0) if means.min() >= 0 else low
    return AxisScale.from_values(means, np.array([low, low + span]))


def _describe_curve(means: Array, labels: list[str]) -> str:
    """Return a phrase that describes a curve by its endpoints and its significant extrema."""
    endpoints, tolerance = means[[0, -1]], np.ptp(means) / 4
    extrema = [int(means.argmin())] if means.min() < endpoints.min() - tolerance else []
    extrema += [int(means.argmax())] if means.max() > endpoints.max() + tolerance else []
    indices = [0, *sorted(extrema), -1]
    points = [f"{format_to_resolution(means[i], np.ptp(means))} at {labels[i]}" for i in indices]
    changes = [
        f"{'rises' if means[j] > means[i] else 'falls'} to {text}"
        for (i, j), text in zip(pairwise(indices), points[1:])
    ]
    return f"is {', '.join([points[0], *changes[:-1]])}, and {changes[-1]}"


def build_x_scale(feature: Feature, values: Array) -> AxisScale:
    """Return a scale in the column's input units, with ticks at the start of days, months or years for dates."""
    origin, unit = feature.to_column_units(0), 1 if feature.cycle else feature.column.scale
    if not (feature.cycle or feature.column.unit or feature.column.is_timestamp):
        return AxisScale.from_values(values)
    axis = AxisScale.from_values(values, format_tick=lambda value: feature.format_value((value - origin) / unit))
    if feature.cycle or feature.column.unit != DATE or np.abs(values).max() > 1e6:
        return replace(axis, tick_values=_CYCLE_TICKS.get(feature.cycle or "", ()))
    date_dtype = "M8[Y]" if np.ptp(values) > 1000 else "M8[M]" if np.ptp(values) > 90 else "M8[D]"
    start, stop = np.array([axis.low, axis.high]).astype(int).astype("M8[D]").astype(date_dtype) + 1
    dates = np.arange(start, stop)
    labels = dict(zip(dates.astype("M8[D]").astype(float).tolist(), map(str, dates)))
    return replace(axis, tick_values=tuple(labels), format_tick=labels.__getitem__) if len(labels) > 1 else axis


def _render_dependence_card(model: StoredModel, summary: FitSummary, effect: PartialDependence, span: float) -> Markup:
    columns, column, classes = model.columns, effect.column, summary.classes
    is_category, name = bool(columns.level_counts[column]), columns.get_printable_name(column)
    grid, predictions = effect.grid_values, effect.mean_predictions
    outputs_by_range = np.argsort(-np.ptp(predictions, axis=0), kind="stable")
    outputs = [model.decision.positive_index] if len(classes) == 2 else outputs_by_range[:_MAX_CURVE_CLASSES].tolist()
    interaction = ""
    if effect.interaction_strength > _INTERACTION_THRESHOLD:
        interaction = " The effect on individual rows is larger, and depends on other columns."
    label_name = summary.validation.label_name or "value"
    quantity = f"probability of {classes[outputs[0]]}" if classes else f"predicted {label_name}"
    means, is_finite = predictions[:, outputs[0]], np.isfinite(grid)
    if is_category or is_finite.sum() <= 2:
        order = np.argsort(-means, kind="stable") if is_category else np.arange(len(means))
        levels = [columns.format_value(column, point) for point in grid[order]]
        scope = ", for the most frequent categories" if columns.level_counts[column] > len(levels) else ""
        chart = charts.render_bar_chart(levels, means[order], _build_y_scale(means, span), float(means.mean()))
        return render_card(name, f"Mean {quantity}{scope}.{interaction}", chart)

    feature = columns.get_feature(column)
    x = np.array([feature.to_column_units(point) for point in grid[is_finite]])
    plot = Plot(build_x_scale(feature, x), _build_y_scale(predictions[is_finite][:, outputs], span), height=170)
    for i, output in enumerate(sorted(outputs)):  # Sorted, so that a class has the same colour in every chart.
        y = predictions[is_finite, output]
        plot.add_line(x, y, f"c{i}").add_points(x, y, f"c{i}")
    curve = _describe_curve(means[is_finite], list(map(feature.format_value, grid[is_finite])))
    caption = f"The mean {quantity} {curve}.{interaction}"
    if not is_finite.all():
        caption += f" It is {format_to_resolution(means[-1], span)} where the value is missing."
    if len(outputs) == 1:
        return render_card(name, caption, plot.render_figure(name, quantity))
    legend = charts.render_legend([classes[output] for output in sorted(outputs)])
    return render_card(name, caption, plot.render_figure(name, "probability"), legend)
