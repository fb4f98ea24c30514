"""The conversion of csv2libsvm, and its JSON schema file, which gives a test file the training file's features.

Numbers keep their original digits, categories are one-hot encoded, and missing values are filled.
"""

import json
import os
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from sofia_py.io.file_source import LocalFileSource
from sofia_py.io.formats import arrow
from sofia_py.io.formats.base import Block, InputFormat
from sofia_py.io.formats.line_segments import LineSegment, join_lines
from sofia_py.io.parse_errors import BlockStatus, ParseErrorTracker
from sofia_py.io.paths import get_extension, open_input
from sofia_py.rows.schema import FEATURE, LABEL, VECTOR, Column, Schema
from sofia_py.runtime.errors import SettingError, SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Bytes
from sofia_py.runtime.progress import log, track_progress
from sofia_py.runtime.stored_keys import build_from_stored_values, get_stored_values
from sofia_py.runtime.threads import map_in_order
from sofia_py.tables.blocks import TableFormat
from sofia_py.tables.cells import quote_text
from sofia_py.tables.kinds.base import ColumnKind, FormattedColumn
from sofia_py.tables.logging import MAX_LISTED_COLUMNS
from sofia_py.tables.settings import TableSettings
from sofia_py.tables.table import ChunkColumn

SCHEMA_FILE_VERSION = 4  # Earlier versions have fewer fields and kinds.
_LIBSVM_EXTENSIONS = "libsvm", "svm", "svmlight"
_RECORDED_SCHEMA_SUFFIX = ".schema.json"


@dataclass
class _SubstitutionCounts:
    """Per-column counts of the missing values and unseen categories that were substituted."""

    row_count: int = 0
    missing: Counter[int] = field(default_factory=Counter)
    unseen: Counter[int] = field(default_factory=Counter)
    examples: dict[int, str] = field(default_factory=dict)  # The first unseen category of each column.

    def merge_counts(self, other: _SubstitutionCounts) -> None:
        self.missing += other.missing
        self.unseen += other.unseen
        self.examples = other.examples | self.examples

    def log_warnings(self, kinds: list[ColumnKind]) -> None:
        details: dict[str, list[str]] = {}
        for j, count in sorted(self.missing.items()):
            message = "written as ?" if kinds[j].column.role == LABEL else kinds[j].missing_value_message
            details.setdefault(message, []).append(f"{quote_text(kinds[j].column.name)}: {count} missing")
        for j, count in sorted(self.unseen.items()):
            message = "written as " + ("an extra class" if kinds[j].column.role == LABEL else "all zeros")
            part = f"{quote_text(kinds[j].column.name)}: {count} unseen, such as {quote_text(self.examples[j])}"
            details.setdefault(message, []).append(part)
        for message, parts in details.items():
            suffix = f"; and {len(parts) - MAX_LISTED_COLUMNS} more" if len(parts) > MAX_LISTED_COLUMNS else ""
            log.warning("%s: %s%s", message, "; ".join(parts[:MAX_LISTED_COLUMNS]), suffix)


def convert_to_libsvm(
    files: LocalFileSource, schema: Schema, settings: TableSettings, is_inferred: bool = False
) -> Iterator[Bytes]:
    """Yield libsvm text block by block. With `is_inferred`, omit the messages that type inference has logged."""
    table_format = TableFormat(schema, is_inferred=is_inferred, is_libsvm=True)
    blocks = files.with_read_options(replace(settings, format=table_format), schema).iter_raw_blocks()
    error_tracker, totals = ParseErrorTracker(settings.max_bad_rows), _SubstitutionCounts()
    with track_progress("converting", unit="row") as advance:
        for status, text, counts in map_in_order(_format_block, blocks):
            error_tracker.record_block(status)
            totals.merge_counts(counts)
            advance(counts.row_count)
            yield text
    totals.log_warnings(table_format.kinds)
    error_tracker.log_total()


def _format_block(job: tuple[InputFormat, Block]) -> tuple[BlockStatus, Bytes, _SubstitutionCounts]:
    block = job[1]
    status = BlockStatus(block.file_index, block.name, block.byte_count, log_messages=block.log_messages)
    if block.data is None:
        return status, np.empty(0, np.uint8), _SubstitutionCounts()
    binding, _, chunk = block.data
    counts, is_valid = _SubstitutionCounts(len(chunk)), chunk.get_valid_mask()
    row_indices = np.arange(len(chunk), dtype=np.int32)
    if binding.label_index is None:
        segments = [LineSegment(arrow.make_string_array(["?"]), np.zeros_like(row_indices))]
        schema_indices = binding.feature_indices
    else:
        segments, schema_indices = [], [binding.label_index, *binding.feature_indices]
    for j in schema_indices:
        kind, cells = binding.kinds[j], binding.get_column(chunk, j)
        formatted = _format_labels(kind, cells) if j == binding.label_index else kind.format_libsvm(cells)
        segments.append(formatted.segment)
        counts.missing[j] = int(np.count_nonzero(formatted.is_missing & is_valid))
        if formatted.is_unseen is not None and formatted.is_unseen.any():
            counts.unseen[j] = int(np.count_nonzero(formatted.is_unseen))
            counts.examples[j] = cells.get_cell_text(int(formatted.is_unseen.argmax())).strip()
    if binding.id_index is not None:
        segments.append(LineSegment(binding.format_id_comments(chunk), row_indices))
    status.row_errors = sorted(chunk.row_errors.items())
    return status, join_lines(segments, chunk.get_valid_mask()), counts


def _format_labels(kind: ColumnKind, cells: ChunkColumn) -> FormattedColumn:
    (labels, texts), classes = kind.parse_labels(cells), kind.column.categories
    is_unseen = labels == kind.column.first_class_label + len(classes) if classes else None
    return FormattedColumn(LineSegment(texts, np.arange(len(labels), dtype=np.int32)), np.isnan(labels), is_unseen)


def get_recorded_schema_path(output: str) -> str | None:
    """Return the hidden file for the schema of `output` if no --schema is given, or None for a pipe or a device."""
    path = os.path.realpath("/dev/stdout" if output == "-" else output)
    directory, name = os.path.split(path)
    if output == "-" and get_extension(path) not in _LIBSVM_EXTENSIONS:  # Another program may be capturing the rows.
        return None
    is_regular = os.path.isfile(path) or not os.path.exists(path)
    is_recordable = is_regular and os.access(directory, os.W_OK) and len(os.fsencode(name)) < 200
    return os.path.join(directory, f".{name}{_RECORDED_SCHEMA_SUFFIX}") if is_recordable else None


def depends_on_rows(schema: Schema) -> bool:
    """Return whether other rows of the same columns could give other feature indices, offsets or class numbers."""
    return any(column.categories or column.offset or column.idf or column.scale != 1 for column in schema.columns)


def validate_recorded_schemas(schema: Schema, recorded_path: str) -> None:
    """Raise `SettingError` if another output beside `recorded_path` encodes the same columns differently."""
    for path in Path(recorded_path).parent.glob(f".*{_RECORDED_SCHEMA_SUFFIX}"):
        output = path.with_name(path.name[1:].removesuffix(_RECORDED_SCHEMA_SUFFIX))
        if str(path) == recorded_path or not output.exists():
            continue
        other = load_schema(str(path))
        encodings, other_encodings = _list_encodings(schema, other), _list_encodings(other, schema)
        if encodings.keys() == other_encodings.keys():
            for name in (name for name in encodings if encodings[name] != other_encodings[name]):
                flag = mark_setting("schema_path")
                raise SettingError(
                    f"column {quote_text(name)} would be encoded differently than in {os.path.relpath(output)}; pass "
                    f"{flag} {shlex.quote(os.path.relpath(path))} to match that file, or {flag} with a new path"
                )


def _list_encodings(schema: Schema, other: Schema) -> dict[str, tuple[object, ...]]:
    """Return, by column name, what determines the encoding of each feature, and of the label if `other` has it too."""
    columns = [column for column in schema.columns if column.role == FEATURE]
    if schema.label and other.label and schema.label.name == other.label.name:
        columns.append(schema.label)
    return {
        c.name: (j, c.categories, c.offset, c.scale, c.idf, c.kind == VECTOR and c.length)
        for j, c in enumerate(columns)
    }


def serialise_schema(schema: Schema) -> bytes:
    """Return `schema` as UTF-8 JSON, omitting the column fields that have their default values."""
    defaults, stored = get_stored_values(Column("", "", "")), get_stored_values(schema)
    stored["columns"] = [
        {key: value for key, value in column.items() if key == "name" or value != defaults[key]}
        for column in map(get_stored_values, schema.columns)
    ]
    return json.dumps({"version": SCHEMA_FILE_VERSION, **stored}, indent=2, ensure_ascii=False).encode() + b"\n"


def load_schema(path: str) -> Schema:
    """Return the schema stored at `path`. Raise `SofiaError` if the file is invalid or its version is unsupported."""
    with open_input(path) as stream:
        text = stream.read(1 << 28)
    try:
        stored = json.loads(text)
        version = stored.pop("version")
        if version in range(1, SCHEMA_FILE_VERSION + 1):
            columns = [build_from_stored_values(Column, column) for column in stored["columns"]]
            schema = build_from_stored_values(Schema, stored | {"columns": columns})
            if schema.is_valid():
                return schema
        elif version > SCHEMA_FILE_VERSION:
            raise SofiaError(f"{path}: schema version {version} is newer than {SCHEMA_FILE_VERSION}; upgrade sofia-py")
    except SofiaError:
        raise
    except ValueError, TypeError, KeyError, AttributeError, RecursionError:
        pass
    raise SofiaError(f"{path}: invalid or corrupt schema file; pass a path that does not exist to write a new schema")
