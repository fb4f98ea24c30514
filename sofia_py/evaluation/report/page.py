"""The layout and style sheet of the report. The page has no scripts and loads no resources."""

import os
from collections.abc import Iterable

from sofia_py import __version__
from sofia_py.evaluation.assessment import FitEvaluation
from sofia_py.evaluation.model_scores import ModelPredictions
from sofia_py.evaluation.report import charts
from sofia_py.evaluation.report.charts import Markup, render_element
from sofia_py.evaluation.report.effects import render_importance_cards, render_term_cards, select_top_columns
from sofia_py.evaluation.report.quality import render_quality_cards, render_segment_cards, render_time_cards
from sofia_py.evaluation.summary import (
    BaselineComparison,
    FitSummary,
    build_score_table,
    describe_fit,
    describe_scored_rows,
)
from sofia_py.model.model import StoredModel
from sofia_py.rows.strings import Documents

_MAX_SEGMENTED_COLUMNS = 4

_STYLE = """
:root { --ink: #1c2430; --faint: #5d6878; --rule: #dde2e9; --paper: #fff; --blue: #2563b8; --amber: #c26a00 }
@media screen and (prefers-color-scheme: dark) { :root { color-scheme: dark;
  --ink: #e4e8ee; --faint: #9ba6b5; --rule: #333c49; --paper: #161a21; --blue: #6aa5f0; --amber: #f0a03c } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1100px;
  margin: 2em auto; padding: 0 1em; font-variant-numeric: tabular-nums; overflow-wrap: anywhere;
  print-color-adjust: exact }
h1 { font-size: 1.5em } h3 { font-size: 1em; margin: 0 0 .2em }
h2 { font-size: 1.2em; margin: 1.8em 0 .7em; border-bottom: 1px solid var(--rule); break-after: avoid }
.cards { display: grid; gap: 2em 3em; grid-template-columns: repeat(auto-fill, minmax(min(var(--card), 100%), 1fr));
  --card: 300px } .wide { --card: 440px } section { min-width: 0; break-inside: avoid }
p, summary, footer { color: var(--faint); font-size: .9em; margin: 0 0 .8em } footer { margin-top: 3em }
.warning { color: var(--ink); font-size: 1em; border-left: 4px solid var(--amber); padding: .3em .8em }
table { border-collapse: collapse } th { font-weight: 400; color: var(--faint); text-align: left }
.facts th { padding-right: 1.2em; vertical-align: top; white-space: nowrap }
.bars { width: 100%; table-layout: fixed; font-size: .9em } .bars th { width: 48%; padding-right: .6em }
.bars td:last-child { width: 5.5em; text-align: right }
.bars div { height: .9em; min-width: 1px; background: var(--blue) } .bars .less { background: var(--amber) }
.scroll { overflow-x: auto } .grid { font-size: .9em; width: 100% } .grid th, .grid td { padding: .25em .3em }
.grid td, .grid tr:first-child th { text-align: right } .grid td { overflow-wrap: normal }
.error { white-space: nowrap; color: var(--faint) } .grid th { min-width: 2.6em }
.grid th:first-child { min-width: 5.5em } .grid tr + tr { border-top: 1px solid var(--rule) }
.grid:not(.shaded) tr:first-child th { overflow-wrap: normal; font-size: .9em }
.shaded { font-size: .8em } .shaded th { min-width: 2em } .shaded th:first-child { min-width: 5em }
.shaded td { background: color-mix(in srgb, var(--blue) calc(var(--shade) * 100%), var(--paper)) }
.dark { color: var(--paper) }
figure { margin: 0; max-width: 420px } figure p { margin: 0 } .across { text-align: center }
svg { display: block; width: 100%; font-size: 12px } text { fill: var(--faint); text-anchor: middle }
.end { text-anchor: end } .rule { stroke: var(--rule) }
.line, .dots, .key { --hue: var(--blue); stroke: var(--hue); fill: none } .line { stroke-width: 2 }
.dots { stroke-width: 4; stroke-linecap: round } .faint { stroke-opacity: .45 } .large { stroke-width: 8 }
.c1 { --hue: var(--amber) } .c2 { --hue: #1a9c78 } .c3 { --hue: #c0529c }
.c4 { --hue: #8a6ae0 } .c5 { --hue: var(--faint) }
.guide { --hue: var(--faint); stroke-width: 1; stroke-dasharray: 4 }
.key::before { content: "●\\00a0"; color: var(--hue) } .key { margin-right: .6em }
@media print { body { font-size: 12px; margin: 0 } details { display: none } .scroll { overflow: visible }
  .cards { --card: 200px; gap: 1.5em 2em } .wide { --card: 400px }
  .cards:not(.wide) section:first-child:has(.bars, .shaded) { grid-column: span 2 } }
"""
_META = (
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def render_report(
    model: StoredModel,
    summary: FitSummary,
    evaluation: FitEvaluation,
    importances: dict[int, float],
    test_predictions: ModelPredictions | None,
    name: str,
    documents: Documents | None = None,
) -> str:
    """Return the HTML report for the training file `name`. Prediction charts use the test rows, if any."""
    name, label = os.path.basename(name), summary.validation.label_name
    validation, timeline = evaluation.validation_predictions, evaluation.timeline
    predictions = test_predictions or validation
    scored_rows = describe_scored_rows(summary)
    row_description = scored_rows["test" if test_predictions else "validation"][0].partition(",")[0]
    segmented_columns = select_top_columns(model, importances)[:_MAX_SEGMENTED_COLUMNS]

    metric_cards = [_render_metrics_card(title, rows, scores) for title, (rows, scores) in scored_rows.items()]
    time_cards = render_time_cards(timeline, model.columns, summary, validation, test_predictions) if timeline else ()
    importance_cards = render_importance_cards(model, summary, evaluation.training_sample.features, importances)
    segment_cards = render_segment_cards(predictions, model.columns, segmented_columns)
    body = [
        render_element("h1", charts.isolate_text(name if label is None else f"{label} in {name}")),
        *(render_element("p", f"Warning: {text}.", class_="warning") for text in summary.warnings),
        *(render_element("p", f"Note: {text}.", class_="warning") for text in summary.notes or ()),
        *_render_section("Scores", metric_cards, is_wide=True),
        *_render_section("Over time", time_cards),
        *_render_section("Column effects", importance_cards),
        *_render_section("Influential terms", render_term_cards(model, summary, documents) if documents else ()),
        *_render_section(f"Predictions for {row_description}", render_quality_cards(predictions, summary)),
        *_render_section("Errors by segment", segment_cards, is_wide=True),
        *_render_section("Model", [charts.render_key_value_table(describe_fit(summary))], is_wide=True),
        render_element("footer", f"sofia-fit {__version__}"),
    ]
    title = render_element("title", f"sofia-fit: {name}")
    head = render_element("head", Markup(_META), title, render_element("style", Markup(_STYLE)))
    return f"<!doctype html>\n{render_element('html', head, render_element('body', body), lang='en')}\n"


def _render_section(title: str, cards: Iterable[Markup], is_wide: bool = False) -> list[Markup]:
    if not (cards := list(cards)):
        return []
    return [render_element("h2", title), render_element("div", cards, class_="cards wide" if is_wide else "cards")]


def _render_metrics_card(title: str, row_description: str, scores: BaselineComparison) -> Markup:
    caption = f"On {row_description}; ± is one standard error. The model is compared with two baselines."
    table = charts.render_table(["model", "linear", "constant"], list(build_score_table(scores).items()))
    return charts.render_card(title.capitalize(), caption, table)
