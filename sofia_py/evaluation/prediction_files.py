"""Scoring of a prediction file against a file of labels."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from sofia_py.evaluation.interpretation import ScoringContext, interpret_predictions
from sofia_py.evaluation.scores import Outcomes, extract_ground_truth
from sofia_py.io.file_source import LocalFileSource
from sofia_py.io.formats.base import split_text_blocks
from sofia_py.io.formats.predictions import PredictionReader
from sofia_py.io.paths import get_extension
from sofia_py.io.read_options import ReadOptions
from sofia_py.io.source import FileSource, Source
from sofia_py.linear.objective import Objective
from sofia_py.rows.block import require_labels
from sofia_py.rows.schema import Schema
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import SettingError, SofiaError, mark_setting, quote_token
from sofia_py.runtime.jit.array_types import Array, Ints
from sofia_py.runtime.progress import log
from sofia_py.tables.opening import assign_id_column

# These sizes were measured at peak memory use, when AUC sorts the rows.
_ROW_BYTES, _NUMBER_BYTES = 40, 16  # Bytes per row, and per number in a row.
_DISTINCT_VALUE_BYTES = 44  # Per distinct label or prediction.
_MULTICLASS_ROW_BYTES = 32  # Additional bytes per row for one-vs-rest metrics.
_QUERY_ROW_BYTES = 64  # Additional bytes per row for NDCG, which sorts twice.
_HEADER_PATTERN = re.compile(r'(?i)(?!labels\s|nan\b|inf)(?:[^\W\d]|[",;])')  # The start of a header or Parquet file.

PredictionBlocks = Iterable[dict[str, Any]]


def hash_ids(ids: TextArray) -> Ints:
    """Return a hash per ID, shape (n,). 7, 007 and 7.0 hash equally, since a data frame may convert between them."""
    data, offsets = ids.data.tobytes(), ids.offsets.tolist()
    texts = (data[start:stop].strip().removesuffix(b".0") for start, stop in pairwise(offsets))
    return np.fromiter((hash(text.lstrip(b"0")) for text in texts), np.int64, len(ids))


def match_rows_by_id(truth_ids: Ints, file_ids: Ints, rows: Ints, name: str, column: str) -> Ints:
    """Return the index in `file_ids` of each of `truth_ids`, which is `rows` if both files have the same order."""
    if (differs := truth_ids != file_ids[rows]).any():
        order, column = np.argsort(file_ids), quote_token(column.encode())
        matches = order[np.searchsorted(file_ids, truth_ids, sorter=order).clip(max=len(file_ids) - 1)]
        if (file_ids[matches] == truth_ids).all() and len(np.unique(matches)) == len(matches):
            log.info("%s: the row order differs from the labels', so rows are matched by %s", name, column)
            return matches
        raise SofiaError(
            f"{name}: column {column} first differs from the label file in row {rows[differs.argmax()] + 1}, and "
            f"does not match the rows one to one; name a unique {mark_setting('id')}, or remove the column to match "
            "rows by position"
        )
    return rows


def score_prediction_file(
    source: FileSource, path: str, memory: int, objective: Objective | None = None, **options: Any
) -> dict[str, Any]:
    """Return the metrics of the predictions at `path` against the labels of `source`.

    `memory` is a limit in bytes, `objective` adds its loss, and `options` are fields of `ScoringContext`.
    """
    schema = source.schema
    if schema and not schema.label:
        raise SettingError(f"{source.name} is a table; specify its label column with {mark_setting('label')}")
    class_names = schema.class_names if schema else {}
    with _open_predictions(path, schema, class_names) as (reader, blocks):
        if id_name := getattr(reader, "id_name", None):
            source = assign_id_column(source, id_name)
        truth, is_valid, ids = _read_truth(source, memory, bool(id_name))
        arrays, row_count = _concatenate_blocks(blocks, truth, len(is_valid), memory)
    if row_count != len(is_valid):
        raise SofiaError(f"{reader.name} has {row_count} predictions, but {source.name} has {len(is_valid)} rows")
    rows = np.flatnonzero(is_valid) if id_name or not is_valid.all() else slice(None)
    if id_name and schema:
        rows = np.flatnonzero(is_valid)
        rows = match_rows_by_id(ids, arrays.pop("ids"), rows, reader.name, id_name)
    for array in arrays.values():
        for row in np.flatnonzero(np.isnan(array.reshape(row_count, -1)[rows, 0]))[:1]:
            row = np.arange(row_count)[rows][row]
            raise SofiaError(f"{reader.name}: prediction {row + 1} is missing, expected one for every labelled row")
    for name in arrays:
        arrays[name] = arrays[name][rows]
    del ids, rows, array
    _validate_memory(truth, row_count, _count_columns(arrays), memory, [truth.labels, *arrays.values()])
    if (table := arrays.pop("numbers", None)) is not None:
        arrays = reader.split_columns(table, truth.labels)
    context = ScoringContext(truth, reader.name, class_names=class_names, **options)
    are_classes = getattr(reader, "predicts_class_names", False)
    with np.errstate(over="ignore"):
        kind, outcomes = interpret_predictions(context, reader.classes, are_classes, **arrays)
    description = {"rows": len(truth.labels), "read_as": kind} | context.describe_positive_class(outcomes)
    del context, arrays, table
    if objective:
        outcomes = _attach_objective(outcomes, objective, source.name, reader.name)
    metrics = outcomes.compute_metrics()
    if metrics.get("auc", 1) + 3 * metrics.get("auc_se", 1) < 0.5:
        log.warning("%s: AUC %.3f is below 0.5; predictions may be for another class", reader.name, metrics["auc"])
    return description | metrics


def _attach_objective(outcomes: Outcomes, objective: Objective, truth_name: str, file_name: str) -> Outcomes:
    """Return `outcomes` with `objective`. Raise `SofiaError` if its loss is undefined or infinite for a row."""
    prefix, values = f"{mark_setting('loss')} {objective.name} requires", outcomes.predicted_values
    if values is None:
        raise SofiaError(f"{file_name}: {prefix} one predicted value per row, got classes or probabilities")
    objective.validate_labels(outcomes.labels.min(), truth_name)
    is_invalid = (values < 0) | ((values == 0) & (outcomes.labels > 0))
    if not objective.is_quantile and is_invalid.any():
        row = is_invalid.argmax()
        raise SofiaError(f"{file_name}: {prefix} predictions > 0, got {values[row]:g} in prediction {row + 1}")
    return replace(outcomes, objective=objective)


@contextmanager
def _open_predictions(
    path: str, schema: Schema | None, names: dict[float, str]
) -> Iterator[tuple[Any, PredictionBlocks]]:
    """Yield a reader and its blocks: for a table if the file starts with names, and otherwise for lines of numbers."""
    file = LocalFileSource([path])
    with file.open_file(0, peek=True) as stream:
        lines = stream.read(1 << 12).decode("utf-8-sig", "replace").splitlines()
    first_line = next((line.strip() for line in lines if line.partition("#")[0].strip()), "")
    is_class = first_line in names.values()
    with file.open_file(0) as stream:
        if is_class or _HEADER_PATTERN.match(first_line) or ("," in first_line and get_extension(path) == "csv"):
            from sofia_py.evaluation.prediction_table import PredictionTable  # Imports pyarrow.

            table = PredictionTable(stream, file.name, schema, names, has_header=not is_class)
            yield table, table.read_blocks()
        else:
            reader = PredictionReader(file.name)
            blocks = split_text_blocks(stream, file.names, 0, ReadOptions())
            texts = (bytes(block.data[: block.byte_count]) for block in blocks)
            yield reader, ({"numbers": table} for table in reader.parse_blocks(texts))


def _read_truth(source: Source, memory: int, has_ids: bool) -> tuple[Outcomes, Array, Ints]:
    """Return the valid rows' ground truth, their mask among all rows, and their ID hashes.

    Rows beyond `memory` bytes are only counted, so that the error can state the required size.
    """
    parts, valid_masks, ids, row_count, first_part = [], [], [np.empty(0, np.int64)], 0, None
    for rows in source.iter_blocks():
        valid_rows = rows.drop_placeholders()
        require_labels(valid_rows)
        part, row_count = extract_ground_truth(valid_rows), row_count + len(rows)
        first_part = part if len(valid_rows) and first_part is None else first_part
        if first_part and _estimate_bytes(first_part, row_count, 1) <= memory:
            parts.append(part)
            ids += [hash_ids(valid_rows.ids)] if has_ids and valid_rows.ids else []
        valid_masks.append(~rows.is_placeholder)
    if first_part is None:
        raise SofiaError(f"{source.name}: expected at least one row to score, got 0")
    _validate_memory(first_part, row_count, 1, memory)
    return Outcomes.from_parts(parts), np.concatenate(valid_masks), np.concatenate(ids)


def _concatenate_blocks(
    blocks: PredictionBlocks, truth: Outcomes, row_count: int, memory: int
) -> tuple[dict[str, Any], int]:
    """Return the concatenated arrays of the first `row_count` predictions, and the total number of predictions."""
    arrays, offset = dict[str, Array](), 0
    for block in blocks:
        if "ids" in block:
            block["ids"] = hash_ids(block["ids"])
        for name, part in block.items():
            if name not in arrays or part.shape[1:] > arrays[name].shape[1:]:  # A block of "?" has width 1.
                _validate_memory(truth, row_count, _count_columns(block), memory)
                arrays[name] = np.full((row_count, *part.shape[1:]), 0 if name == "ids" else np.nan)
            arrays[name][offset : offset + len(part)] = part[: max(row_count - offset, 0)]
        offset += len(part)
    return arrays, offset


def _count_columns(arrays: dict[str, Array]) -> int:
    return sum(math.prod(array.shape[1:]) for array in arrays.values())


def _estimate_bytes(truth: Outcomes, row_count: int, width: int, distinct_count: int = 0) -> int:
    """Return the bytes needed to score `row_count` predictions of `width` numbers, with `distinct_count` values."""
    number_count = 1 + sum(array is not None for array in vars(truth).values())
    extra_bytes = 8 * (width - 1)
    extra_bytes += _MULTICLASS_ROW_BYTES if width > 2 else 0
    extra_bytes += _QUERY_ROW_BYTES if truth.queries is not None else 0
    row_bytes = _ROW_BYTES + _NUMBER_BYTES * number_count + extra_bytes
    return row_count * row_bytes + _DISTINCT_VALUE_BYTES * distinct_count


def _validate_memory(truth: Outcomes, row_count: int, width: int, memory: int, arrays: Iterable[Array] = ()) -> None:
    """Raise `SofiaError` if the rows exceed `memory` bytes, stating a size that suffices even if all values differ."""
    if (max_bytes := _estimate_bytes(truth, row_count, width, row_count)) > memory:
        columns = (column for array in arrays for column in array.reshape(len(array), -1).T)
        distinct_count = max((len(np.unique(column)) for column in columns), default=0)
        if _estimate_bytes(truth, row_count, width, distinct_count) > memory:
            megabytes = math.ceil(max_bytes / 2**20)
            raise SofiaError(f"scoring {row_count} rows requires {mark_setting('memory')} {megabytes}M or more")
