"""The job that scores batches of rows with a model's feature maps and head, and formats the predictions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sofia_py.io.formats.predictions import format_results
from sofia_py.io.source import BatchOutput
from sofia_py.linear.head import LinearHead
from sofia_py.linear.objective import Exposure
from sofia_py.model.mapping import TABLE_OUTPUT_FORMATS
from sofia_py.model.model import StoredModel
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns, Tile
from sofia_py.rows.matrix import SparseMatrix, as_dense
from sofia_py.rows.schema import Schema
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import SettingError, SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Bytes, DoubleMatrix
from sofia_py.runtime.memory import reserve_job_memory, reserve_memory
from sofia_py.runtime.validation import NumberRange

_VALUE_BYTES, _PROBABILITY_BYTES = 12, 200  # Three float32 copies; everything from a score to its text.


def require_head(model: StoredModel, name: str = "this model") -> LinearHead:
    """Return the model's linear head. Raise SofiaError, naming the model `name`, if it has none."""
    if model.head is None:
        raise SofiaError(f"{name} has no linear head, which prediction requires; train a model with sofia-fit")
    return model.head


def validate_prediction_options(
    model: StoredModel, name: str, probabilities: bool = False, level: float | None = None
) -> None:
    """Raise SofiaError unless the model can predict, with probabilities or intervals at `level` if requested."""
    has_classes = bool(require_head(model, name).classes)
    if probabilities and not has_classes:
        raise SettingError(f"{mark_setting('scores')} requires a classifier, but {name} is a regression model")
    if level is not None:
        if not (level in NumberRange(0, 1) and 0 < level < 1):
            raise SettingError(f"{mark_setting('interval')} must be between 0 and 1, such as 0.9, got {level!r:.40}")
        if has_classes:
            raise SettingError(f"{mark_setting('interval')} requires a regression model, but {name} is a classifier")
        if model.intervals is None:
            raise SofiaError(f"{name} stores no held-out errors for prediction intervals; refit it with sofia-fit")
        model.intervals.get_error_quantiles(level)


def get_class_names(columns: ModelColumns, classes: Sequence[str]) -> list[str]:
    """Return the name of each of a head's `classes` as it appeared in the training file."""
    names = columns.class_names
    return [names.get(float(label), label) for label in classes]


def compute_model_scores(model: StoredModel, tile: Tile) -> DoubleMatrix:
    """Return the head's raw outputs: shape (rows, outputs). Columns unseen in training are ignored."""
    biases = require_head(model).biases
    scores, step_outputs = np.full((len(tile), len(biases)), biases, np.float64), [tile.matrix]
    for term in model.terms:
        term.add_scores(step_outputs, scores)
    return scores + model.exposure.compute_offsets(tile.matrix) if model.exposure else scores


def predict_values(model: StoredModel, tile: Tile, level: float | None = None) -> DoubleMatrix:
    """Return regression predictions of shape (rows, 1), or (rows, 3) with the interval bounds at `level`."""
    values = require_head(model).scores_to_values(compute_model_scores(model, tile))
    if level is None or model.intervals is None:
        return values[:, None]
    return np.column_stack([values, model.intervals.predict_bounds(tile.matrix, values, level)])


def _validate_exposures(exposure: Exposure, rows: Rows, tile: Tile) -> Tile:
    """Return `tile` with an exposure for each placeholder. Raise LineError if another row has no positive one."""
    if rows.is_placeholder.any():
        tile = replace(tile, matrix=(matrix := as_dense(tile.matrix).copy()))
        matrix[rows.is_placeholder, exposure.column] = 1
    exposure.extract_values(tile.matrix, rows)
    return tile


@dataclass(frozen=True)
class PredictionJob:
    model: StoredModel
    probabilities: bool = False  # Whether to write probabilities in place of the class.
    precision: int | None = None  # None: the shortest text that parses back to the same number.
    level: float | None = None  # The coverage of prediction intervals, or None for no intervals.
    suffix: str = ""  # The output's extension, which chooses the format for a table's rows.

    def __call__(self, rows: Rows) -> BatchOutput:
        model, counts = self.model, Counter[str]()
        tile = model.columns.build_tile(rows)
        if model.exposure:
            tile = _validate_exposures(model.exposure, rows, tile)
        output_count = len(require_head(model).biases)
        probability_bytes = output_count * _PROBABILITY_BYTES if self.probabilities else 0
        row_bytes = _VALUE_BYTES * model.scoring_width + probability_bytes
        reserve_job_memory("a batch of rows", model.scoring_rows * row_bytes)
        reserve_memory("the model", model.estimate_layout_bytes(isinstance(tile.matrix, SparseMatrix)))
        if model.feature_ranges is not None:
            valid_rows = tile.matrix[np.flatnonzero(~rows.is_placeholder)] if rows.is_placeholder.any() else tile.matrix
            counts = model.feature_ranges.count_out_of_range(model.columns, valid_rows)
        if rows.schema is None and (rows.ids is None or self.suffix not in TABLE_OUTPUT_FORMATS):
            return BatchOutput([self._format_lines(rows, tile)], tile.unseen_ids, counts=counts)
        from sofia_py.io.formats.arrow import format_row_columns

        table = format_row_columns(rows, self._predict_columns(tile), self.suffix, self.precision)
        return BatchOutput([table], total=len(rows), counts=counts)

    def format_header(self, schema: Schema) -> Any:
        """Return the output for a table with no rows."""
        from sofia_py.io.formats.arrow import format_table

        job = replace(self, model=replace(self.model, exposure=None))
        columns = job._predict_columns(Tile(np.zeros((1, len(self.model.columns)), np.float32)))
        ids = {schema.id.name: ()} if schema.id else {}
        return format_table(ids | {name: column[:0] for name, column in columns.items()}, self.suffix, header=True)

    def _predict_columns(self, tile: Tile) -> dict[str, Any]:
        model, head = self.model, require_head(self.model)
        if not head.classes:
            return dict(zip(("prediction", "lower", "upper"), predict_values(model, tile, self.level).T))
        scores, names = compute_model_scores(model, tile), get_class_names(model.columns, head.classes)
        classes: Any = TextArray.from_list([name.encode() for name in names])
        if self.suffix == "parquet" and not model.columns.class_names:
            classes = head.typed_labels
        probabilities = head.scores_to_probabilities(scores).T if self.probabilities else ()
        columns = {"prediction": classes[model.decision.predict_classes(head, scores)]}
        return columns | {f"p_{name}": column for name, column in zip(names, probabilities)}

    def _format_lines(self, rows: Rows, tile: Tile) -> Bytes:
        head = require_head(self.model)
        if not head.classes:
            return format_results(rows, predict_values(self.model, tile, self.level), self.precision)
        scores = compute_model_scores(self.model, tile)
        if self.probabilities:
            return format_results(rows, head.scores_to_probabilities(scores)[:, -scores.shape[1] :], self.precision)
        lines = TextArray.from_list([f"{label}\n".encode() for label in (*head.classes, "?")])
        class_indices = self.model.decision.predict_classes(head, scores)
        return lines[np.where(rows.is_placeholder, len(head.classes), class_indices)].data
