"""Report cards on prediction quality: error over time, curves, calibration, confusion, and errors by segment.

A report is for sharing, so every point and segment aggregates at least `MIN_GROUP_ROWS` rows.
"""

from collections.abc import Iterator

import numpy as np

from sofia_py.evaluation import metrics
from sofia_py.evaluation.diagnostics import assign_rank_bins
from sofia_py.evaluation.effects import extract_column
from sofia_py.evaluation.model_scores import ModelPredictions
from sofia_py.evaluation.report import charts
from sofia_py.evaluation.report.charts import UNIT_SCALE, AxisScale, Markup, Plot, render_card
from sofia_py.evaluation.report.effects import build_x_scale
from sofia_py.evaluation.scores import METRIC_NAMES, Outcomes, format_to_resolution, format_with_error
from sofia_py.evaluation.split import Timeline
from sofia_py.evaluation.summary import FitSummary, describe_backtests
from sofia_py.rows import MIN_GROUP_ROWS
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.distinct import compute_run_means
from sofia_py.rows.schema import DATE, SECONDS_PER_DAY, Column, Feature
from sofia_py.runtime.jit.array_types import Array, Ints

_TIME_BINS, _HORIZON_BINS = 40, 8
_MAX_CONFUSION_CLASSES = 12  # As many as fit on a printed page.
_SEGMENT_BINS, _MAX_SEGMENT_LEVELS = 4, 6  # The segments of a numeric and of a categorical column.
_CALIBRATION_BINS, _MAX_SCATTER_POINTS = 10, 1000


def render_time_cards(
    timeline: Timeline,
    columns: ModelColumns,
    summary: FitSummary,
    validation: ModelPredictions,
    test: ModelPredictions | None,
) -> Iterator[Markup]:
    """Yield the cards of a backtested fit: actual and predicted means over time, error by horizon, and backtests."""
    time_column = timeline.time_columns.time_column
    feature = Feature(Column("time")) if time_column is None else columns.get_feature(time_column)
    parts = [("backtests", validation.outcomes, timeline.times, timeline.horizons)]
    if test and (time_column is not None or test.sample.times is not None):
        times = timeline.time_columns.get_times(test.sample)
        horizons = np.fmax(times - timeline.end_time, 0)
        parts.append(("test rows", test.outcomes[test.sample_indices], times, horizons))
    parts = [part for part in parts if np.isfinite(part[2]).sum() >= MIN_GROUP_ROWS]
    if not parts:
        return
    part_names = [part[0] for part in parts]
    y_name = f"mean {summary.validation.label_name or 'value'}"
    if (probabilities := parts[0][1].probabilities) is not None:
        y_name = "fraction of positive rows" if probabilities.ndim == 1 else "accuracy"

    lines = []
    for _, outcomes, times, _ in parts:
        predicted, actual, _, _ = _get_calibration_pair(outcomes)
        x, *means = _average_in_bins(times, _TIME_BINS, outcomes, actual, predicted)
        lines += [(np.array(list(map(feature.to_column_units, x))), y, f"c{j}") for j, y in enumerate(means)]
    x_scale = build_x_scale(feature, np.concatenate([x for x, _, _ in lines]))
    caption = f"Each point is the mean of a short period, in the {' and the '.join(part_names)}."
    chart = _render_line_chart(x_scale, AxisScale.from_values(*(y for _, y, _ in lines)), lines, feature.name, y_name)
    yield render_card("Actual and predicted over time", caption, chart, charts.render_legend(["actual", "predicted"]))

    column, lines = feature.column, []
    unit = 1 / SECONDS_PER_DAY if column.is_timestamp else column.scale
    name = "days ahead" if column.unit == DATE or column.is_timestamp else f"{feature.name}, ahead"
    for j, (_, outcomes, _, horizons) in enumerate(parts):
        x, y = _average_in_bins(horizons * unit, _HORIZON_BINS, outcomes, _compute_errors(outcomes))
        lines.append((x, y, f"c{j}"))
    x_scale = AxisScale.from_values(np.zeros(1), *(x for x, _, _ in lines))
    y_scale = AxisScale.from_values(np.zeros(1), *(y for _, y, _ in lines))
    chart = _render_line_chart(x_scale, y_scale, lines, name, "error rate" if summary.classes else "MAE")
    caption = "The error against the time since the last row that the model was fitted to."
    yield render_card("Error by horizon", caption, chart, charts.render_legend(part_names))
    if backtests := describe_backtests(summary, MIN_GROUP_ROWS):
        table = charts.render_key_value_table(backtests)
        yield render_card("Backtests", "Each backtest is trained on the rows before its period.", table)


def _compute_errors(outcomes: Outcomes) -> Array:
    """Return each row's absolute error or, for classes, whether it is misclassified."""
    if outcomes.predicted_values is None:
        return np.asarray(outcomes.predicted_classes != outcomes.true_classes)
    return np.abs(outcomes.labels - outcomes.predicted_values)


def _assign_bins(keys: Array, max_count: int) -> Ints:
    """Return each key's quantile bin, or -1 for NaN. A bin of fewer than `MIN_GROUP_ROWS` keys joins the next one."""
    bins = assign_rank_bins(keys[:, None], max_count)[:, 0]
    merged_bins, sizes = np.full(max_count + 1, -1), [0]
    for index, count in enumerate(np.bincount(bins, minlength=max_count)[:max_count].tolist()):
        if sizes[-1] >= MIN_GROUP_ROWS:
            sizes.append(0)
        merged_bins[index] = len(sizes) - 1
        sizes[-1] += count
    last_bin = len(sizes) - 1 - (sizes[-1] < MIN_GROUP_ROWS)  # A small last bin joins the one before it, if any.
    return np.minimum(merged_bins, last_bin)[bins]


def _average_in_bins(keys: Array, bin_count: int, outcomes: Outcomes, *values: Array) -> list[Array]:
    """Return the weighted means of `keys` and of each of `values`, in up to `bin_count` quantile bins of `keys`."""
    bins = _assign_bins(keys, bin_count) + 1
    weights = np.ones(len(bins)) if outcomes.weights is None or not outcomes.weights.any() else outcomes.weights
    totals = np.bincount(bins, weights)
    used = 1 + np.flatnonzero(totals[1:])
    return [np.bincount(bins, array * weights)[used] / totals[used] for array in (keys, *values)]


def _render_line_chart(
    x_scale: AxisScale, y_scale: AxisScale, lines: list[tuple[Array, Array, str]], x_name: str, y_name: str
) -> Markup:
    plot = Plot(x_scale, y_scale, height=200)
    for x, y, style in lines:
        plot.add_line(x, y, style).add_points(x, y, style)
    return plot.render_figure(x_name, y_name)


def render_quality_cards(predictions: ModelPredictions, summary: FitSummary) -> Iterator[Markup]:
    """Yield a scatter plot or confusion matrix, the curves of a binary classifier, and a calibration plot."""
    outcomes = predictions.outcomes
    if len(outcomes.labels) < MIN_GROUP_ROWS:
        return
    if outcomes.predicted_values is not None:
        point_count = min(len(outcomes.labels) // MIN_GROUP_ROWS, _MAX_SCATTER_POINTS)
        actual, predicted = _average_in_bins(outcomes.labels, point_count, outcomes, outcomes.predicted_values)
        axis = AxisScale.from_values(actual, predicted)
        plot = Plot(axis, axis).add_diagonal().add_points(actual, predicted, "faint")
        caption = f"Each dot is the mean of at least {MIN_GROUP_ROWS} rows with adjacent actual values."
        yield render_card("Predicted against actual", caption, plot.render_figure("actual", "predicted"))
    else:
        yield _render_confusion_card(predictions, summary.classes)
    classes = outcomes.true_classes
    if classes is not None and outcomes.margins is not None and 0 < classes.sum() < len(classes):
        yield from _render_curve_cards(outcomes, classes, outcomes.margins, summary.validation.positive_class or "")
    yield _render_calibration_card(outcomes)


def _render_curve_cards(outcomes: Outcomes, is_positive: Array, margins: Array, class_name: str) -> Iterator[Markup]:
    assert outcomes.predicted_classes is not None
    curve = metrics.ThresholdCurve(is_positive, -_assign_bins(-margins, _MAX_SCATTER_POINTS), outcomes.weights)
    recalls, precisions = curve.compute_recalls(), curve.compute_precisions()
    fp_rates = curve.compute_false_positive_rates()
    if not np.isfinite([recalls[0], fp_rates[0]]).all():
        return
    is_predicted = outcomes.predicted_classes
    recall = metrics.compute_recall(is_positive, is_predicted, outcomes.weights)
    precision = metrics.compute_precision(is_positive, is_predicted, outcomes.weights)
    fp_rate = metrics.compute_recall(~is_positive, is_predicted, outcomes.weights)
    point = np.array([[recall, precision, fp_rate]])[: int(is_predicted.sum() >= MIN_GROUP_ROWS)]
    caption = f"The positive class is {class_name}. The dot is the model's threshold."
    base_rate = np.full(2, float(metrics.compute_mean(is_positive, outcomes.weights)))
    plot = Plot(UNIT_SCALE, UNIT_SCALE).add_line(np.arange(2), base_rate, "guide").add_line(recalls, precisions)
    plot.add_points(point[:, 0], point[:, 1], "large c1")
    yield render_card("Precision and recall", caption, plot.render_figure("recall", "precision"))
    plot = Plot(UNIT_SCALE, UNIT_SCALE).add_diagonal().add_line(np.append(0, fp_rates), np.append(0, recalls))
    plot.add_points(point[:, 2], point[:, 0], "large c1")
    yield render_card("ROC curve", caption, plot.render_figure("false positive rate", "true positive rate"))


def _get_calibration_pair(outcomes: Outcomes) -> tuple[Array, Array, str, str]:
    """Return a predicted and an observed value per row, whose means agree under calibration, and their names."""
    if outcomes.probabilities is None or outcomes.true_classes is None:
        assert outcomes.predicted_values is not None
        return outcomes.predicted_values, outcomes.labels, "predicted", "actual"
    if outcomes.probabilities.ndim == 1:
        return outcomes.probabilities, outcomes.true_classes, "predicted", "actual"
    is_correct = np.asarray(outcomes.predicted_classes == outcomes.true_classes)
    return outcomes.probabilities.max(axis=1), is_correct, "confidence", "accuracy"


def _render_calibration_card(outcomes: Outcomes) -> Markup:
    predicted, observed, *names = _get_calibration_pair(outcomes)
    x, y = _average_in_bins(predicted, _CALIBRATION_BINS, outcomes, observed)
    axis = AxisScale.from_values(x, y)
    plot = Plot(axis, axis).add_diagonal().add_line(x, y).add_points(x, y, "large")
    names = [f"{item} fraction" for item in names] if outcomes.margins is not None else names
    caption = "Each dot is the mean of a tenth of the rows or more. Calibrated predictions lie on the diagonal."
    return render_card("Calibration", caption, plot.render_figure(*names))


def _render_confusion_card(predictions: ModelPredictions, classes: list[str]) -> Markup:
    names, class_count = [*classes, "(other)"], len(classes)
    predicted = predictions.decision.predict_classes(predictions.head, predictions.scores)
    counts = metrics.compute_confusion_matrix(predictions.true_classes, predicted, len(names))
    totals = counts.sum(axis=1)
    by_error_count = np.argsort((counts.diagonal() - totals)[:class_count], kind="stable")
    column_classes = np.sort(by_error_count[:_MAX_CONFUSION_CLASSES]).tolist()
    row_classes = [index for index in (*column_classes, class_count) if totals[index] >= MIN_GROUP_ROWS]
    visible_counts = counts[np.ix_(np.array(row_classes, int), column_classes)]
    cells = [[str(count or "·") for count in row] for row in visible_counts.tolist()]
    shades = np.sqrt(visible_counts / np.maximum(totals[row_classes], 1)[:, None])
    rows = [(names[i], row) for i, row in zip(row_classes, cells)]
    table = charts.render_table([names[j] for j in column_classes], rows, shades)
    caption = (
        f"Counts by actual class (rows) and predicted class (columns), for classes of {MIN_GROUP_ROWS} rows or more."
    )
    if len(column_classes) < class_count:
        caption += f" These are the {len(column_classes)} classes with the most errors."
    return render_card("Confusion matrix", caption, table)


def render_segment_cards(predictions: ModelPredictions, columns: ModelColumns, indices: list[int]) -> Iterator[Markup]:
    """Yield a card for each column in `indices`, with the error in each segment of the column's values."""
    outcomes = predictions.outcomes[predictions.sample_indices]
    error_name = "errors" if outcomes.predicted_values is None else "RMSE"
    if outcomes.objective:
        error_name = METRIC_NAMES[outcomes.objective.metric_key]
    headings = ["rows", *_get_calibration_pair(outcomes)[2:], error_name]
    for column in indices:
        segments = _iter_segments(extract_column(predictions.sample.features, column), columns, column)
        rows = [
            (name, _format_segment_cells(outcomes[mask])) for name, mask in segments if mask.sum() >= MIN_GROUP_ROWS
        ]
        if rows:
            yield render_card(columns.get_printable_name(column), "", charts.render_table(headings, rows))


def _iter_segments(values: Array, columns: ModelColumns, column: int) -> Iterator[tuple[str, Array]]:
    """Yield the title and row mask of each segment: frequent levels or quantile ranges, and then missing values."""
    is_missing = np.isnan(values)
    distinct, counts = np.unique(values[~is_missing], return_counts=True)
    if columns.level_counts[column] or len(distinct) <= _MAX_SEGMENT_LEVELS:
        most_frequent = np.argsort(-counts, kind="stable")[:_MAX_SEGMENT_LEVELS]
        frequent = np.sort(distinct[most_frequent[counts[most_frequent] >= MIN_GROUP_ROWS]])
        yield from ((columns.format_value(column, level), values == level) for level in frequent)
        yield "(other)", ~is_missing & ~np.isin(values, frequent)
    else:
        bins = _assign_bins(values, _SEGMENT_BINS)
        for bin_index in range(bins.max() + 1):
            mask = bins == bin_index
            bounds = compute_run_means(np.sort(values[mask]))[[0, -1]]  # A minimum or maximum is one row's value.
            low, high = (columns.format_value(column, bound) for bound in bounds)
            yield (f"about {low}" if low == high else f"about {low} to {high}"), mask
    yield "(missing)", is_missing


def _format_segment_cells(outcomes: Outcomes) -> list[str]:
    means = (metrics.compute_mean(values, outcomes.weights) for values in _get_calibration_pair(outcomes)[:2])
    if outcomes.predicted_values is None:
        error = metrics.compute_mean(np.asarray(outcomes.predicted_classes != outcomes.true_classes), outcomes.weights)
    elif outcomes.objective:
        error = outcomes.estimate_metric(outcomes.objective.metric_key)
    else:
        error = metrics.compute_rmse(outcomes.labels, outcomes.predicted_values, outcomes.weights)
    standard_error = error.compute_standard_error(outcomes.group_indices)
    resolution = 1 if outcomes.predicted_values is None else 10 * error
    return [
        str(len(outcomes.labels)),
        *(format_to_resolution(values, resolution) for values in means),
        format_with_error(error, standard_error if standard_error > 0 else None),
    ]
