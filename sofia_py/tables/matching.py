"""Resolve column references in flags, and match a schema's columns to those of another file."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from sofia_py.rows.schema import CATEGORY, DROPPED, EMPTY, FEATURE, FREE_TEXT, ID, LABEL, NUMBER, VECTOR, Column, Schema
from sofia_py.runtime.errors import SettingError, SofiaError, mark_setting
from sofia_py.tables.cells import fold_name, format_text_list, normalise_cell, quote_text
from sofia_py.tables.settings import TableSettings
from sofia_py.tables.table import Table


class NameIndex:
    """Looks up a text exactly, or else by its folded form if that is unique."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts, self.exact = texts, {text: j for j, text in enumerate(texts)}

    @cached_property
    def folded(self) -> dict[str, int]:
        """The index of each unique folded text."""
        folded = [fold_name(text) for text in self.texts]
        counts = Counter(folded)
        return {text: j for j, text in enumerate(folded) if counts[text] == 1}

    def find_index(self, text: str) -> int | None:
        """Return the index of `text`, or None if it has no match."""
        return self.exact[text] if text in self.exact else self.folded.get(fold_name(text))


def resolve_column(setting: str, reference: str, names: Sequence[str], count: int) -> int:
    """Return the index of the column that `reference` names, or its position from 1 (negative: back from `count`)."""
    name_index, flag = NameIndex(names), mark_setting(setting)
    if (index := name_index.find_index(normalise_cell(reference))) is not None:
        if f"{names[index]} (2)" in name_index.exact:
            raise SettingError(f"{flag}: multiple columns are named {quote_text(reference)}; specify a 1-based index")
        return index
    if re.fullmatch("-?[0-9]{1,9}", reference):
        if not 0 < abs(int(reference)) <= count:
            raise SettingError(f"{flag}: column position must be 1 to {count} or -{count} to -1, got {reference}")
        return int(reference) - 1 if int(reference) > 0 else count + int(reference)
    raise SettingError(f"{flag}: no column is named {quote_text(reference)}; the columns are {format_text_list(names)}")


def resolve_columns(setting: str, entries: Sequence[str], names: Sequence[str], count: int) -> list[int]:
    """Return the indices of the columns in `entries`. Each entry is one reference or a comma-separated list."""
    indices = []
    for entry in entries:
        parts = [entry] if NameIndex(names).find_index(normalise_cell(entry)) is not None else entry.split(",")
        indices += [resolve_column(setting, part.strip(), names, count) for part in parts]
    return indices


def build_declared_schema(table: Table, settings: TableSettings) -> Schema:
    """Return the table's schema with only the roles and kinds that the settings or the file's types declare."""
    names, count = table.column_names, table.used_column_count
    columns = [Column(name) for name in names]
    index_by_setting = {
        setting: resolve_column(setting, reference, names, count)
        for setting in (ID, LABEL, "weight", "group", "time")
        if (reference := getattr(settings, setting)) is not None
    }
    roles = [(j, DROPPED) for j in set(resolve_columns("drop", settings.drop, names, count))]
    for j, role in roles + [(index_by_setting[role], role) for role in (ID, LABEL) if role in index_by_setting]:
        if columns[j].role != FEATURE:
            flags = f"{mark_setting('label')}, {mark_setting('id')} and {mark_setting('drop')}"
            raise SettingError(f"column {quote_text(names[j])} is passed to two of {flags}; expected at most one")
        columns[j] = replace(columns[j], role=role)
    for j in *resolve_columns("categorical", settings.categorical, names, count), *table.categorical_indices:
        columns[j] = replace(columns[j], kind=CATEGORY)
    for j in resolve_columns("text", settings.text, names, count):
        if columns[j].role == LABEL or j in resolve_columns("categorical", settings.categorical, names, count):
            other = mark_setting("label" if columns[j].role == LABEL else "categorical")
            raise SettingError(f"column {quote_text(names[j])} is passed to both {mark_setting('text')} and {other}")
        columns[j] = replace(columns[j], kind=FREE_TEXT)
    for j, column in enumerate(columns):
        if (column.role, column.kind) == (FEATURE, NUMBER) and (length := table.get_vector_length(j)) is not None:
            columns[j] = replace(column, kind=VECTOR, length=length)
    keep_indices = resolve_columns("keep", settings.keep, names, count)
    for j in {index_by_setting[setting] for setting in ("weight", "group") if setting in index_by_setting} - {
        *keep_indices
    }:
        if columns[j].role == FEATURE:
            columns[j] = replace(columns[j], role=DROPPED)
    if columns[0] == Column(names[0]) and 0 not in keep_indices and table.has_row_names():
        table.add_message(f"dropped the unnamed first column as row names; {mark_setting('id')} 1 keeps them")
        columns[0] = replace(columns[0], role=DROPPED)
    weight, group, time = (
        names[index_by_setting[setting]] if setting in index_by_setting else None
        for setting in ("weight", "group", "time")
    )
    return Schema(columns, table.has_header, table.delimiter, weight=weight, group=group, time=time)


def assign_label_column(schema: Schema, reference: str | None) -> Schema:
    """Return `schema` with a numeric label column to copy to the output, for a model trained without labels."""
    if reference is None:
        return schema
    names, label = [column.name for column in schema.columns], schema.label
    columns = [*schema.columns, Column(normalise_cell(reference), DROPPED)]
    j = len(names)
    with suppress(SettingError):
        j = resolve_column(LABEL, reference, names, schema.effective_column_count)
    if columns[j].role == LABEL:
        return schema
    if label or columns[j].role != DROPPED:
        reason = f"its label is {quote_text(label.name)}" if label else f"{quote_text(reference)} is one of its inputs"
        raise SettingError(f"{mark_setting('label')} differs from the model: {reason}")
    columns[j] = Column(columns[j].name, LABEL)
    return replace(schema, columns=columns[: max(j + 1, len(names))])


def validate_schema_flags(schema: Schema, settings: TableSettings, path: str) -> None:
    """Raise `SettingError` if a flag contradicts the stored schema. Repeating the original flags is allowed."""
    columns, names = schema.columns, [column.name for column in schema.columns]
    count, conflicts = schema.effective_column_count, []
    if settings.label is not None and columns[resolve_column("label", settings.label, names, count)].role != LABEL:
        conflicts.append(mark_setting("label"))
    for setting, kind in ("categorical", CATEGORY), ("text", FREE_TEXT):
        if any(columns[j].kind != kind for j in resolve_columns(setting, getattr(settings, setting), names, count)):
            conflicts.append(mark_setting(setting))
    for entry in settings.drop:
        with suppress(SettingError):  # A column that is not in the schema is dropped anyway.
            if any(columns[j].role != DROPPED for j in resolve_columns("drop", [entry], names, count)):
                conflicts.append(mark_setting("drop"))
    folded = [[fold_name(text) for text in column.categories] for column in columns]
    if settings.merge_spellings and any(len(set(names_folded)) < len(names_folded) for names_folded in folded):
        conflicts.append(mark_setting("merge_spellings"))
    numbers = [column for column in columns if column.role == FEATURE and column.kind not in (CATEGORY, FREE_TEXT)]
    if settings.fill is not None and any(c.fill_value != (settings.fill - c.offset) / c.scale for c in numbers):
        conflicts.append(mark_setting("fill"))
    if conflicts:
        raise SettingError(
            f"{conflicts[0]} differs from the schema in {path}; omit the flag, or pass a new schema path"
        )


def match_schema_columns(table: Table, schema: Schema, is_labelled: bool = True) -> list[int | None]:
    """Return the table index of each schema column, or None for an optional column that the table lacks."""
    if not (table.has_header and schema.has_header):
        return _match_by_position(table, schema)
    name_index, names = NameIndex(table.column_names), {column.name for column in schema.columns}
    indices = [name_index.find_index(column.name) for column in schema.columns]
    # A folded match must not take a column that another schema column matches exactly.
    indices = [
        None if j is None or (table.column_names[j] != column.name and table.column_names[j] in names) else j
        for j, column in zip(indices, schema.columns)
    ]
    absent = [column for j, column in zip(indices, schema.columns) if j is None]
    if required := [column.name for column in absent if column.role == FEATURE and column.kind != EMPTY]:
        available = format_text_list(table.column_names)
        raise SofiaError(
            f"{table.name}: missing required column {format_text_list(required)}; the columns are {available}"
        )
    for column in absent:
        if column.role == LABEL and is_labelled:
            table.add_message(f"label column {quote_text(column.name)} is absent, so every label is ?")
    if extra := sorted(set(range(len(table.column_names))) - set(indices)):
        extra_names = format_text_list([table.column_names[j] for j in extra], 4)
        table.add_message(f"ignored columns that were not in the training data: {extra_names}")
    return indices


def _match_by_position(table: Table, schema: Schema) -> list[int | None]:
    count, width, roles = len(schema.columns), len(table.column_names), [column.role for column in schema.columns]
    indices: list[int | None] = list(range(count))
    actual, expected = table.used_column_count, schema.effective_column_count
    if width != count and actual != expected:
        if LABEL not in roles or (width != count - 1 and actual != expected - 1):
            reason = f"expected {expected} columns to match by position, got {actual}"
            raise SofiaError(f"{table.name}: {reason}; add a header to both files to match by name")
        table.add_message(f"expected {expected} columns, got {actual}; assuming that the label is absent")
        indices.insert(roles.index(LABEL), None)
    return [j if j is not None and j < width else None for j in indices[:count]]
