"""The result of a fit, and its follow-up operations: test scores, importances and the report."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from sofia_py.dictionary.description import describe_stored_data
from sofia_py.evaluation.assessment import FitEvaluation, evaluate_test
from sofia_py.evaluation.diagnostics import detect_optimistic_split
from sofia_py.evaluation.effects import compute_importances
from sofia_py.evaluation.intervals import find_date_ranges, rescale_intervals
from sofia_py.evaluation.model_scores import ModelPredictions
from sofia_py.evaluation.summary import ComponentSummary, FitSummary
from sofia_py.fitting.labels import LabelStatistics
from sofia_py.io.source import Source
from sofia_py.linear.head import LinearHead
from sofia_py.model.model import StoredModel
from sofia_py.model.prediction import get_class_names, require_head
from sofia_py.rows.strings import Documents
from sofia_py.runtime.errors import render_settings
from sofia_py.runtime.progress import log

_MAX_SUMMARY_IMPORTANCES = 20


@dataclass(frozen=True)
class FitResult:
    model: StoredModel
    summary: FitSummary
    assessment: FitEvaluation
    test_predictions: ModelPredictions | None = None
    importances: dict[int, float] = field(default_factory=dict)  # By column, the most important first.
    documents: Documents | None = None  # A subsample of the training text.

    @staticmethod
    def from_assessment(
        model: StoredModel,
        components: Sequence[ComponentSummary],
        evaluation: FitEvaluation,
        labels: LabelStatistics,
        vw: dict[str, Any] | None = None,
    ) -> FitResult:
        """Return the result, with the calibration, threshold, intervals and feature ranges added to `model`."""
        head = replace(require_head(model), calibration=evaluation.validation_predictions.head.calibration)
        summary = FitSummary(
            classes=get_class_names(model.columns, head.classes),
            row_count=labels.row_count,
            column_count=len(model.columns),
            components=tuple(components),
            power=head.link.power if head.link and not evaluation.task.loss.has_log_link else None,
            validation=evaluation.validation,
            warnings=evaluation.warnings,
            vw=vw,
            objective=head.objective,
            exposure=model.exposure.name if model.exposure else None,
        )
        model = replace(model, head=head, decision=evaluation.validation_predictions.decision)
        intervals, validation = evaluation.intervals, evaluation.validation
        # The final fit includes the held-out rows. That reliably reduces the error only if they were drawn at random.
        if intervals and validation.split_kind in ("random", "copies"):
            training_fraction = 1 - validation.scores.model["rows"] / validation.fold_count / labels.row_count
            intervals = rescale_intervals(intervals, model, evaluation.validation_predictions, training_fraction)
        if intervals and not intervals.drift:
            samples = evaluation.training_sample.features, evaluation.validation_predictions.sample.features
            date_ranges = find_date_ranges(model, samples, validation.scores.model["rmse"])
            intervals = replace(intervals, date_ranges=date_ranges)
        ranges = labels.feature_ranges.select_columns(model.columns)
        if evaluation.time_columns:
            ranges = replace(ranges, time_columns=evaluation.time_columns.drifting_columns)
        model = replace(model, intervals=intervals, feature_ranges=ranges)
        return FitResult(model, summary, evaluation).replace_model(model)

    def replace_model(self, model: StoredModel) -> FitResult:
        """Return the result with `model`. The summary describes its stored data, and the model embeds the summary."""
        summary = replace(self.summary, stored_data=describe_stored_data(model))
        return replace(self, model=replace(model, info=summary.to_json_dict()), summary=summary)

    @property
    def head(self) -> LinearHead:
        return require_head(self.model)

    def add_test_scores(self, source: Source, row_count: int, memory: int) -> FitResult:
        """Return the result with the scores of the model and its baselines on the `row_count` rows of `source`."""
        predictions, scores, warnings = evaluate_test(self.model, self.assessment, source, row_count, memory)
        summary = replace(self.summary, test=scores, warnings=self.summary.warnings + warnings)
        return replace(self, summary=summary, test_predictions=predictions)

    def add_importances(self, thorough: bool = False) -> FitResult:
        """Return the result with permutation importances, and log any signs of an optimistic split."""
        importances = compute_importances(self.model, self.assessment.training_sample.features, thorough)
        top_columns = list(importances)[:_MAX_SUMMARY_IMPORTANCES]
        by_name = {self.model.columns.get_group_name(j): importances[j] for j in top_columns}
        is_random = self.summary.validation.split_kind in ("random", "copies") and not self.assessment.time_columns
        notes = list(detect_optimistic_split(self.model.columns, importances)) if is_random else []
        for note in notes:
            log.info("%s", note)
        notes = [render_settings(note, "--{}".format) for note in notes]
        summary = replace(self.summary, importances=by_name, notes=notes or None)
        return replace(self, summary=summary, importances=importances)

    def render_report(self, name: str) -> str:
        """Return the HTML report for the input called `name`. It includes the importances, if they were computed."""
        from sofia_py.evaluation.report.page import render_report

        return render_report(
            self.model, self.summary, self.assessment, self.importances, self.test_predictions, name, self.documents
        )
