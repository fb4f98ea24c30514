"""Fast path that reads a few rows directly into a model's columns. Threads, blocks and Arrow cost milliseconds."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from sofia_py.api.matrices import get_column_names, is_frame, is_records
from sofia_py.io.read_options import MAX_FEATURE_VALUE
from sofia_py.rows.columns import ModelColumns, Tile
from sofia_py.rows.schema import EMPTY, FEATURE, FREE_TEXT, Schema
from sofia_py.rows.strings import Documents, TextArray

_MAX_ROWS = 32  # Above this, columnar parsing is faster.
_HEADER_CACHE_SIZE = 16  # A service usually sends the same names in the same order.


class SmallBatchReader:
    """Reader for small, well-formed inputs. The general path handles all other inputs and reports every error."""

    def __init__(self, columns: ModelColumns, first_index: int, width: int) -> None:
        self.width, self.column_indices = width, columns.ids.astype(np.intp) - (1 if columns.schema else first_index)
        self.table_reader = _CellwiseTableReader(columns, columns.schema) if columns.schema else None

    def read_tile(self, X: Any) -> Tile | None:
        """Return `X` as a float32 tile of shape (row_count, model column count), or None to use the general path."""
        is_array = type(X) is np.ndarray and X.shape[1:] == (self.width,) and 0 < len(X) <= _MAX_ROWS
        if self.table_reader:
            values = self.table_reader.read_array(X) if is_array else self.table_reader.read_named_rows(X)
        else:
            values = X if is_array and X.dtype.kind in "biuf" else None
        if values is None:
            return None
        values = values.take(self.column_indices, axis=1)
        maximum = np.fmax if self.table_reader else np.maximum  # Only a table may have missing values.
        if not maximum.reduce(np.fabs(values, dtype=float), axis=None, initial=0) <= MAX_FEATURE_VALUE:
            return None
        return Tile(values.astype(np.float32))


class _CellwiseTableReader:
    """Parses table rows one cell at a time into the values of `Schema.features`, followed by any text scores."""

    def __init__(self, columns: ModelColumns, schema: Schema) -> None:
        from sofia_py.tables.cells import normalise_cell
        from sofia_py.tables.kinds import create_column_kinds

        self.columns, self.schema, self.missing = columns, schema, set(map(normalise_cell, schema.missing))
        self.kinds = [k for k in create_column_kinds(schema) if k.column.role == FEATURE and k.column.kind != EMPTY]
        self.readers = [kind.make_cell_reader(schema) for kind in self.kinds]
        self.text_indices = [j for j, kind in enumerate(self.kinds) if kind.column.kind == FREE_TEXT]
        self.get_column_indices = lru_cache(_HEADER_CACHE_SIZE)(self._find_column_indices)
        self.input_order_indices = self._find_column_indices(tuple(schema.input_names))
        # The cell readers return each column's cycles after its features; `Schema.features` has all cycles last.
        is_cycle = []
        for column in schema.feature_columns:
            is_cycle += [False] * len(column.features) + [True] * len(column.cycles)
        self.feature_order = np.argsort(is_cycle, kind="stable")

    def read_array(self, X: Any) -> Any:
        """Return the feature matrix of a 2-D array in schema order, or None if the general path is needed."""
        return (
            self._read_rows([(self.input_order_indices, row) for row in X.tolist()])
            if X.dtype.kind in "biufOU"
            else None
        )

    def read_named_rows(self, X: Any) -> Any:
        """Return the feature matrix of dicts or a small frame, or None if the general path is needed."""
        if not self.schema.has_header:
            return None
        if is_records(X):
            records = X if isinstance(X, Sequence) else [X]
            if len(records) <= _MAX_ROWS and all(isinstance(record, dict) for record in records):
                return self._read_rows(
                    [(self.get_column_indices(tuple(record)), list(record.values())) for record in records]
                )
        elif is_frame(X) and hasattr(X, "shape") and 0 < X.shape[0] <= _MAX_ROWS:
            names, rows = _to_python_rows(X)
            indices = self.get_column_indices(tuple(names))
            return self._read_rows([(indices, row) for row in rows])
        return None

    def _find_column_indices(self, names: tuple[Hashable, ...]) -> list[int] | None:
        """Return each feature column's index in `names`, or None unless all match their training names exactly."""
        from sofia_py.tables.table import deduplicate_names

        index_by_name = {name: j for j, name in enumerate(deduplicate_names(list(map(str, names))))}
        indices = [index_by_name.get(kind.column.name, -1) for kind in self.kinds]
        return None if -1 in indices else indices

    def _read_rows(self, rows: list[tuple[list[int] | None, Sequence[Any]]]) -> Any:
        values, documents = list[float](), list[list[bytes]]()
        for indices, cells in rows:
            if indices is None:
                return None
            for read_cell, index in zip(self.readers, indices):
                if (cell_values := read_cell(cells[index])) is None:
                    return None
                values += cell_values
            documents.append([self._encode_document(cells[indices[j]]) for j in self.text_indices])
        features = np.array(values).reshape(len(rows), len(self.feature_order)).take(self.feature_order, axis=1)
        if not self.text_indices:
            return features
        if self.columns.text_scores is None or self.columns.text_scores.fold_count > 1:
            return None  # Cross-validated text scores also depend on the row's fold.
        texts = Documents(tuple(map(TextArray.from_list, zip(*documents))))
        return np.hstack([features, self.columns.text_scores.score_documents(self.schema, texts)])

    def _encode_document(self, cell: Any) -> bytes:
        is_text = isinstance(cell, str) and cell.strip() not in self.missing
        return cell.encode(errors="replace") if is_text else b""


def _to_python_rows(frame: Any) -> tuple[list[Any], list[Any]]:
    """Return the column names of `frame`, and its rows as Python values."""
    if not hasattr(frame, "iloc"):
        from sofia_py.tables.formats.arrow import to_arrow_table

        table = to_arrow_table(frame, get_column_names(frame) or [])
        return table.column_names, list(zip(*(column.to_pylist() for column in table.columns)))
    return frame.columns.tolist(), frame.to_numpy(object).tolist()
