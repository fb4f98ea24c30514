"""Columns with a role in the fit: the exposure, and those with a monotonic effect. Other components see them as 0."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sofia_py.features.steps.tabular import MaskColumns
from sofia_py.fitting.data import TrainingData
from sofia_py.fitting.folds import Fold
from sofia_py.fitting.settings import FitSettings
from sofia_py.linear.objective import Exposure
from sofia_py.linear.task import PredictionTask
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.schema import NUMBER
from sofia_py.runtime.errors import SettingError, mark_setting, quote_token


def find_numeric_columns(setting: str, entries: Sequence[str], columns: ModelColumns) -> list[int]:
    """Return the model's column for each reference in `entries`, which may be comma-separated lists.

    A reference is a table's column name or position, or otherwise a feature's number or name.
    """
    if columns.schema is None:
        return [_find_feature(setting, part.strip(), columns) for entry in entries for part in entry.split(",")]
    from sofia_py.tables.matching import resolve_columns  # Imports pyarrow.

    indices, names = [], [column.name for column in columns.schema.columns]
    for position in resolve_columns(setting, entries, names, len(names)):
        column = columns.schema.columns[position]
        prefix = f"{mark_setting(setting)} {quote_token(column.name.encode())} must be a"
        matches = [j for j, feature in enumerate(columns.features) if feature.column.name == column.name]
        if not matches:
            raise SettingError(f"{prefix} feature, got a label, ID, weight, empty or dropped column")
        if column.kind != NUMBER or column.cycles:
            raise SettingError(f"{prefix} numeric column, got a {'date' if column.cycles else column.kind} column")
        indices.append(matches[0])
    return indices


def _find_feature(setting: str, reference: str, columns: ModelColumns) -> int:
    names = columns.names if columns.vocabulary else list(map(str, columns.ids.tolist()))
    if reference not in names:
        expected = f"the {'name' if columns.vocabulary else 'number'} of a feature in the training rows"
        raise SettingError(f"{mark_setting(setting)} must be {expected}, got {quote_token(reference.encode())}")
    return names.index(reference)


def attach_exposure(task: PredictionTask, reference: str, columns: ModelColumns, rows: Rows) -> PredictionTask:
    """Return the task of predicting the label per unit of the column `reference`. `rows` are in `columns`."""
    index, *others = find_numeric_columns("exposure", [reference], columns)
    if others:
        raise SettingError(f"{mark_setting('exposure')} must be one column, got {quote_token(reference.encode())}")
    column = columns.get_feature(index).column
    exposure = Exposure(index, column.name, column.offset, column.scale)
    values = exposure.extract_values(rows.features, rows)
    task = replace(task, exposure=exposure, mean_exposure=float(values.mean()))
    return replace(task, centre=task.centre - float(np.log(task.mean_exposure)))


def find_monotonic_columns(settings: FitSettings, columns: ModelColumns, task: PredictionTask) -> dict[int, int]:
    """Return {column index: 1 if increasing, or -1 if decreasing}."""
    directions: dict[int, int] = {}
    for setting, direction in ("increasing", 1), ("decreasing", -1):
        entries = getattr(settings, setting)
        for index in find_numeric_columns(setting, entries, columns) if entries else ():
            prefix, name = mark_setting(setting), quote_token(columns.get_feature(index).name.encode())
            if task.output_count > 1:
                raise SettingError(f"{prefix} requires a regression or 2 classes, got {len(task.classes)} classes")
            if directions.setdefault(index, direction) != direction:
                raise SettingError(f"{name} cannot be both increasing and decreasing")
            if task.exposure and task.exposure.column == index:
                raise SettingError(f"{prefix} cannot name the exposure, {name}")
    return directions


def make_column_mask(task: PredictionTask, monotonic_columns: dict[int, int]) -> tuple[MaskColumns, ...]:
    """Return the steps (none or one) that hide the columns with a role."""
    indices = [*monotonic_columns, *([task.exposure.column] if task.exposure else [])]
    return (MaskColumns(np.array(sorted(indices))),) if indices else ()


def convert_to_rates(data: TrainingData, folds: Sequence[Fold]) -> tuple[TrainingData, list[Fold]]:
    """Return `data` and `folds` with labels per unit of exposure, and with the equivalent weights."""
    labels, factors = data.task.compute_rates(data.matrix, data.labels)
    folds = [replace(fold, labels=labels[fold.rows], weights=fold.weights * factors[fold.rows]) for fold in folds]
    return replace(data, labels=labels, weights=data.weights * factors), folds
