"""Predictions in a CSV or Parquet file. This module imports pyarrow, so it is imported only for such files."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sofia_py.io.formats import arrow
from sofia_py.io.formats.predictions import are_distributions
from sofia_py.rows.block import normalise_class_name
from sofia_py.rows.schema import Column, Schema
from sofia_py.runtime.errors import LineError, SofiaError
from sofia_py.runtime.jit.array_types import Array, Doubles
from sofia_py.tables.cells import (
    CURRENCIES,
    UNITLESS,
    format_text_list,
    is_missing,
    is_number,
    normalise_category,
    quote_text,
)
from sofia_py.tables.formats import open_table
from sofia_py.tables.matching import NameIndex
from sofia_py.tables.settings import TableSettings
from sofia_py.tables.table import Chunk
from sofia_py.tables.values import cast_to_text, factorise_cells, parse_column

_BOUND_NAMES = "lower", "upper"


class PredictionTable:
    """A reader that identifies the prediction columns by their names and by the schema of the ground `truth`.

    Predicted classes that the ground truth lacks are added to `class_names`, which maps labels to names.
    """

    def __init__(
        self, stream: Any, name: str, truth: Schema | None, class_names: dict[float, str], has_header: bool
    ) -> None:
        self.name, self.class_names = name, class_names
        settings = TableSettings(header=has_header, delimiter=None if has_header else "\t")
        self._table = table = open_table(stream, name, settings, None)
        self._unit = truth.label.unit if truth and truth.label else UNITLESS
        self._label_by_key = {_to_class_key(text): label for label, text in class_names.items()}
        self.predicts_class_names: bool | None = None  # Whether the predictions are names of classes.

        names = table.column_names
        truth_names = [column.name for column in truth.columns] if truth else []
        label = truth.label.name if truth and truth.label else None
        name_index = NameIndex(truth_names)
        columns = range(int(len(names) > 1 and table.has_row_names()), len(names))
        new_columns = [j for j in columns if not has_header or name_index.find_index(names[j]) is None]
        matches = {j: name_index.find_index(names[j]) for j in columns if j not in new_columns}
        common_columns = {truth_names[k]: j for j, k in matches.items() if k is not None}
        bounds = [j for bound in _BOUND_NAMES for j in new_columns if names[j].lower() == bound]
        self._bound_columns = bounds if len(bounds) == 2 else []
        self._probability_columns = [j for j in new_columns if names[j].lower().startswith(("p_", "p "))]
        self.classes = [self._resolve_class_name(names[j][2:]) for j in self._probability_columns]
        if not self._probability_columns and has_header:
            class_columns = [j for j in new_columns if self._is_class_name(names[j])]
            if len(class_columns) > 1:
                self._probability_columns = class_columns
                self.classes = [self._resolve_class_name(names[j]) for j in class_columns]
        remaining = [j for j in new_columns if j not in (*self._bound_columns, *self._probability_columns)]
        # A column named like the label may be a copy of the ground truth, so it has the lowest priority.
        named = [j for j in columns if names[j].lower() == "prediction"]
        copied = [j for key, j in common_columns.items() if key == label]
        candidates = named or ([] if self._probability_columns else remaining or copied)
        if len(candidates) != 1 and not self._probability_columns:
            raise SofiaError(f'{name}: expected a column named "prediction", got {format_text_list(names)}')
        self._prediction_column = candidates[0] if candidates else None
        id_candidates = {key: j for key, j in common_columns.items() if key != label and j != self._prediction_column}
        self.id_name = truth.id.name if truth and truth.id else next(iter(id_candidates), None)
        self._id_column = id_candidates.get(self.id_name or "")
        if self._id_column is None and truth and truth.id:
            raise SofiaError(f"{name}: expected ID column {quote_text(truth.id.name)}, got {format_text_list(names)}")

    def _resolve_class_name(self, name: str) -> str:
        """Return `name` as it is written in the ground truth, since a header's case may have been changed."""
        names = list(self.class_names.values())
        return name if (index := NameIndex(names).find_index(name)) is None else names[index]

    def _is_class_name(self, name: str) -> bool:
        return (
            _to_class_key(self._resolve_class_name(name)) in self._label_by_key
            if self._label_by_key
            else name.lstrip("+-").isdigit()
        )

    def read_blocks(self) -> Iterator[dict[str, Array]]:
        """Yield the file's "predicted", "probabilities", "interval_bounds" and "ids" by block. Empty cells are NaN."""
        columns = [
            j
            for j in (self._prediction_column, *self._probability_columns, *self._bound_columns, self._id_column)
            if j is not None
        ]
        for chunk in self._table.iter_chunks(sorted(columns), self._get_numeric_columns()):
            for line, message in sorted(chunk.row_errors.items())[:1]:
                raise LineError(self.name, line, message.partition(";")[0])
            block: dict[str, Any] = {}
            if self._prediction_column is not None:
                block["predicted"] = self._read_predictions(chunk, self._prediction_column)
            if self._probability_columns:
                block["probabilities"] = self._read_probabilities(chunk)
            if self._bound_columns:
                block["interval_bounds"] = np.column_stack([self._read_numbers(chunk, j) for j in self._bound_columns])
            if self._id_column is not None:
                block["ids"] = arrow.to_texts(cast_to_text(chunk.columns[self._id_column]))
            yield block

    def _get_numeric_columns(self) -> dict[int, Column]:
        columns = [
            *self._probability_columns,
            *self._bound_columns,
            None if self.class_names else self._prediction_column,
        ]
        return {j: Column(self._table.column_names[j]) for j in columns if j is not None}

    def _read_predictions(self, chunk: Chunk, column: int) -> Doubles:
        if not self.class_names or self.predicts_class_names is False:
            return self._read_numbers(chunk, column)
        cells, inverse = factorise_cells(chunk.columns[column])
        texts = [text.strip() for text in cells.to_pylist()]
        if self.predicts_class_names is None:
            is_name = np.array([_to_class_key(text) in self._label_by_key or not is_number(text) for text in texts])
            self.predicts_class_names = bool(is_name[inverse].mean() > 0.5)
        if not self.predicts_class_names:
            return self._read_numbers(chunk, column)
        return np.array([self._encode_class(text) for text in texts])[inverse]

    def _encode_class(self, text: str) -> float:
        if (key := _to_class_key(text)) not in self._label_by_key:
            if is_missing(text):
                return np.nan
            self._label_by_key[key] = label = max(self.class_names) + 1
            self.class_names[label] = text
        return self._label_by_key[key]

    def _read_numbers(self, chunk: Chunk, column: int) -> Doubles:
        values = parse_column(chunk.columns[column], chunk.cell_parsers[column])
        numeric_types = UNITLESS, self._unit, *CURRENCIES
        allowed = [code for code, cell_type in enumerate(values.cell_types) if cell_type in numeric_types]
        self._validate_cells(chunk, ~np.isin(values.type_codes, [1, *allowed]), column, "is not a finite number")
        return values.numbers

    def _read_probabilities(self, chunk: Chunk) -> Array:
        table = np.column_stack([self._read_numbers(chunk, j) for j in self._probability_columns])
        is_valid = are_distributions(table) if table.shape[1] > 1 else np.abs(table[:, 0] - 0.5) <= 0.5
        message = "and the other probabilities must sum to 1" if table.shape[1] > 1 else "must be between 0 and 1"
        self._validate_cells(chunk, ~is_valid & ~np.isnan(table).all(axis=1), self._probability_columns[0], message)
        return table

    def _validate_cells(self, chunk: Chunk, is_invalid: Array, column: int, message: str) -> None:
        for row in np.flatnonzero(is_invalid)[:1].tolist():
            cell, name = quote_text(chunk.get_cell_text(column, row)), quote_text(self._table.column_names[column])
            raise LineError(self.name, int(chunk.line_numbers[row]), f"{cell} in column {name} {message}")


def _to_class_key(text: str) -> float | str:
    return normalise_class_name(normalise_category(text))
