"""Type inference: one pass computes column statistics over every row, and the schema is derived from them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, Protocol

from sofia_py.io.parse_errors import BadRowCounter, flush_log_messages
from sofia_py.rows.schema import DROPPED, EMPTY, FEATURE, FREE_TEXT, LABEL, NUMBER, VECTOR, Column, Schema
from sofia_py.rows.tf_idf import attach_idf
from sofia_py.runtime.errors import SofiaError, mark_setting
from sofia_py.runtime.progress import log, track_progress
from sofia_py.runtime.threads import map_in_order
from sofia_py.tables.blocks import DocumentFrequencyPass
from sofia_py.tables.cells import TEXT, CellParser, format_text_list, normalise_cell, quote_text
from sofia_py.tables.formats import open_table
from sofia_py.tables.formats.json_lines import VaryingKeysError, list_json_keys
from sofia_py.tables.formats.partitioned import resolve_partition_keys
from sofia_py.tables.heuristics import MIN_ID_ROWS, needs_recount, validate_category_count, validate_time_column
from sofia_py.tables.kinds import allows_high_cardinality, infer_column
from sofia_py.tables.logging import log_inferred_schema
from sofia_py.tables.matching import build_declared_schema, match_schema_columns, resolve_columns
from sofia_py.tables.settings import InferenceOptions, TableSettings
from sofia_py.tables.statistics import (
    ColumnProfile,
    ColumnStatistics,
    compute_column_statistics,
    get_max_distinct_cells,
    measure_label_dependence,
)
from sofia_py.tables.table import Chunk
from sofia_py.tables.vectors import find_modal_vector_length, may_hold_vectors

# Only the most frequent n-grams are kept. Rare ones carry little information, and each costs a weight or a coordinate
# in every centre.
_MAX_NGRAMS, _MAX_CLUSTERING_NGRAMS = 1 << 18, 1 << 16


class TableFiles(Protocol):
    """The interface that type inference requires of a `FileSource` or a frame."""

    @property
    def input_paths(self) -> Sequence[str]: ...

    @property
    def names(self) -> tuple[str, ...]: ...

    def map_files(self, function: Callable[[Any, str], Any], files: Iterable[int]) -> Iterable[Any]: ...


@dataclass
class TableStatistics:
    """Statistics of one or more files. `schema` has their layout and only the declared column properties."""

    schema: Schema | None
    columns: dict[int, ColumnStatistics] = field(default_factory=dict)
    messages: list[tuple[bool, str]] = field(default_factory=list)
    row_count: int = 0
    zero_weight_count: int = 0  # Rows of weight 0, which the other fields exclude.


@dataclass(frozen=True)
class StatisticsPass:
    """Computes the statistics of one file. Picklable, to run on a cluster."""

    settings: TableSettings
    options: InferenceOptions
    has_features: bool = True
    known_schema: Schema | None = None
    recount_indices: tuple[int, ...] = ()  # If not empty, only these columns are read, as text.

    def __call__(self, stream: Any, name: str) -> TableStatistics:
        table = open_table(stream, name, self.settings, self.known_schema)
        if table.is_blank:
            return TableStatistics(None, messages=[(True, f"{table.name}: the file is empty")])
        schema = self.known_schema or build_declared_schema(table, self.settings)
        schema = schema if self.has_features else schema.drop_features()
        indices, columns = match_schema_columns(table, schema), list(schema.columns)
        selected = self.recount_indices or [j for j, column in enumerate(columns) if column.role in (FEATURE, LABEL)]
        # A vector column is fully described by its type, so this pass does not read it.
        used = {j: index for j in selected if (index := indices[j]) is not None and columns[j].kind != VECTOR}
        numeric = {used[j]: columns[j] for j in used if columns[j].kind == NUMBER and not self.recount_indices}
        weight_index = (
            None if schema.weight is None else indices[[column.name for column in columns].index(schema.weight)]
        )
        labels = (used[j] for j in used if columns[j].role == LABEL and self.options.is_supervised)
        label_index = next(labels, None)
        weights = {} if weight_index is None else {weight_index: Column("")}
        chunks = table.iter_chunks([*dict.fromkeys([*used.values(), *weights])], weights | numeric)

        def count_chunk(chunk: Chunk) -> tuple[Chunk, TableStatistics]:
            valid_rows = chunk.filter_rows(chunk.get_valid_mask() & chunk.get_nonzero_weight_mask(weight_index))
            statistics = {}
            if len(valid_rows):
                for j, table_index in used.items():
                    statistics[j] = compute_column_statistics(
                        valid_rows, table_index, table.name, table_index not in numeric
                    )
                    integers = statistics[j].integers
                    if label_index is not None and integers is not None and len(integers) >= MIN_ID_ROWS:
                        statistics[j].label_dependence = measure_label_dependence(valid_rows, table_index, label_index)
            zero_count = len(chunk) - len(chunk.row_errors) - len(valid_rows)
            return chunk, TableStatistics(None, statistics, row_count=len(valid_rows), zero_weight_count=zero_count)

        total, bad_rows = TableStatistics(schema), BadRowCounter(self.settings.max_bad_rows, quiet=True)
        with track_progress("inferring types", unit="row") as advance:
            for chunk, statistics in map_in_order(count_chunk, chunks):
                bad_rows.record_errors(table.name, 0, list(chunk.row_errors.items()))
                self.merge_statistics(total, statistics)
                advance(len(chunk))
        detector = table.locale_detector
        for j, index in used.items():
            formats = detector.date_formats.get(index, [])
            if formats or index in detector.day_first:
                columns[j] = replace(columns[j], date_formats=formats, day_first=detector.day_first.get(index))
        decimal = detector.decimal if table.delimiter == schema.delimiter else None
        day_first = detector.get_common_day_first()
        schema = replace(schema, columns=columns, decimal=schema.decimal or decimal, day_first=day_first)
        return replace(total, schema=schema, messages=table.messages)

    def merge_statistics(self, total: TableStatistics, other: TableStatistics) -> None:
        """Add `other` to `total` in place. Raise `LineError` if a column has too many categories."""
        schema = total.schema = total.schema or other.schema
        if schema and other.schema:
            day_first = other.schema.day_first if schema.day_first is None else schema.day_first
            total.schema = replace(schema, decimal=schema.decimal or other.schema.decimal, day_first=day_first)
        total.row_count += other.row_count
        total.messages = total.messages + other.messages
        total.zero_weight_count += other.zero_weight_count
        max_distinct_cells = get_max_distinct_cells(self.options)
        for j, statistics in other.columns.items():
            total.columns.setdefault(j, ColumnStatistics()).merge_statistics(statistics, max_distinct_cells)
            if not self.recount_indices and TEXT in statistics.cell_types:
                validate_category_count(self.build_column_profile(total, j), allows_high_cardinality)

    def sum_statistics(self, parts: Iterable[TableStatistics], total: TableStatistics | None = None) -> TableStatistics:
        """Return `total`, or new statistics, with all `parts` merged into it."""
        total = total or TableStatistics(self.known_schema)
        for other in parts:
            self.merge_statistics(total, other)
        return total

    def build_column_profile(self, total: TableStatistics, j: int, may_drop: bool = False) -> ColumnProfile:
        """Return the profile of column `j` from the statistics so far."""
        assert total.schema
        column, missing = total.schema.columns[j], frozenset(map(normalise_cell, self.settings.missing))
        parser = CellParser(total.schema.decimal or ".", missing, tuple(column.date_formats), column.day_first)
        statistics = total.columns.get(j) or ColumnStatistics()
        return ColumnProfile(column, statistics, parser, self.settings, self.options, may_drop)


def infer_schema(
    source: TableFiles, settings: TableSettings, options: InferenceOptions, has_features: bool = True
) -> Schema:
    """Return the schema inferred from all rows of `source`, and log a summary of it."""
    settings = resolve_partition_keys(settings, source.input_paths, source.names)
    files = range(len(source.names))
    try:
        total = _compute_statistics(
            source, StatisticsPass(replace(settings, rejects_new_keys=True), options, has_features)
        )
    except VaryingKeysError:
        key_lists = source.map_files(partial(list_json_keys, settings), files)
        settings = replace(settings, json_keys=list(dict.fromkeys(chain.from_iterable(key_lists))))
        total = _compute_statistics(source, StatisticsPass(settings, options, has_features))
    first_pass = StatisticsPass(settings, options, has_features, total.schema)
    if not total.schema or not total.row_count:
        reason = "every row has a weight of zero" if total.zero_weight_count else "the table has no rows of data"
        raise SofiaError(f"{source.names[-1]}: {reason}")
    flush_log_messages(total.messages)
    if recounted := tuple(j for j in total.columns if needs_recount(first_pass.build_column_profile(total, j))):
        recount_pass = replace(first_pass, recount_indices=recounted)
        for j, recount in recount_pass.sum_statistics(source.map_files(recount_pass, files)).columns.items():
            total.columns[j] = replace(total.columns[j], cell_counts=recount.cell_counts, is_pruned=recount.is_pruned)
    schema = replace(total.schema, columns=_infer_columns(first_pass, total), missing=list(settings.missing))
    schema = _add_text_features(source, schema, total, settings, options)
    log_inferred_schema(schema, total.schema, total.columns, settings, options)
    return schema


def _compute_statistics(source: TableFiles, statistics_pass: StatisticsPass) -> TableStatistics:
    """Return the statistics of all files. The first non-empty file determines the columns."""
    total, remaining = TableStatistics(None), list(range(len(source.names)))
    while remaining and not total.schema:
        statistics_pass.sum_statistics(source.map_files(statistics_pass, [remaining.pop(0)]), total)
    statistics_pass = replace(statistics_pass, known_schema=total.schema)
    return statistics_pass.sum_statistics(source.map_files(statistics_pass, remaining), total)


def _add_text_features(
    source: TableFiles, schema: Schema, total: TableStatistics, settings: TableSettings, options: InferenceOptions
) -> Schema:
    """Return `schema` with the idf of each text column's n-grams, which takes one more pass."""
    assert total.schema
    columns, is_clustering = list(schema.columns), options.is_model and not options.is_supervised
    text_indices = [j for j, column in enumerate(columns) if column.kind == FREE_TEXT and column.role == FEATURE]
    if is_clustering and any(column.kind == VECTOR for column in schema.feature_columns):
        # The vector is usually an embedding of the text, and represents it better.
        if undeclared := [j for j in text_indices if total.schema.columns[j].kind != FREE_TEXT]:
            names = format_text_list([columns[j].name for j in undeclared], 4)
            log.info(f"dropped text columns, as the table has a vector: %s; {mark_setting('text')} keeps them", names)
        for j in undeclared:
            columns[j] = Column(columns[j].name, DROPPED, FREE_TEXT)
            text_indices.remove(j)
    if text_indices:
        frequency_pass = DocumentFrequencyPass(replace(schema, columns=columns[:]), settings)
        max_ngrams = _MAX_CLUSTERING_NGRAMS if is_clustering else _MAX_NGRAMS
        results = source.map_files(frequency_pass, range(len(source.names)))
        for j, frequencies in zip(text_indices, frequency_pass.sum_frequencies(results)):
            if frequencies.max() < options.min_rows:
                columns[j] = Column(columns[j].name, kind=EMPTY)
            else:
                columns[j] = attach_idf(columns[j], frequencies, total.row_count, max_ngrams, options.min_rows)
    return replace(schema, columns=columns)


def infer_vector_schema(settings: TableSettings, length: int, stream: Any, name: str) -> Schema | None:
    """Return a schema whose only feature is the one vector column of the first rows, or None if there is not one."""
    table = open_table(stream, name, settings, None)
    if table.is_blank:
        return None
    schema = build_declared_schema(table, settings)
    features = [j for j, column in enumerate(schema.columns) if column.role == FEATURE]
    lengths = {j: schema.columns[j].length for j in features if schema.columns[j].kind == VECTOR}
    if not lengths and (chunk := next(table.iter_raw_chunks(features), None)):
        candidates = [j for j in features if may_hold_vectors(chunk.columns[j])]
        lengths = {j: find_modal_vector_length(chunk.columns[j]) for j in candidates}
    if len(lengths) != 1:
        return None
    [(index, actual_length)] = lengths.items()
    columns = schema.drop_features().columns
    if actual_length != length:
        reason = f"has vectors of length {actual_length}, but the model was trained on {length} columns"
        raise SofiaError(f"{name}: column {quote_text(columns[index].name)} {reason}")
    if others := [columns[j].name for j in features if j != index]:
        log.info("ignored columns, as the model was trained on vectors only: %s", format_text_list(others, 4))
    columns[index] = Column(columns[index].name, kind=VECTOR, length=length)
    return replace(schema, columns=columns)


def _infer_columns(statistics_pass: StatisticsPass, total: TableStatistics) -> list[Column]:
    """Return the inferred columns. For a model, drop ID columns unless no feature would remain."""
    assert total.schema
    declared, time_name = total.schema.columns, total.schema.time
    keep_indices = resolve_columns(
        "keep", statistics_pass.settings.keep, [column.name for column in declared], len(declared)
    )

    def infer_all(drops_ids: bool) -> list[Column]:
        columns = list(declared)
        for j, column in enumerate(declared):
            if column.role in (FEATURE, LABEL):
                may_drop = drops_ids and column.role == FEATURE and j not in keep_indices and column.name != time_name
                columns[j] = infer_column(statistics_pass.build_column_profile(total, j, may_drop))
        return columns

    columns = infer_all(drops_ids=statistics_pass.options.is_model and len(total.schema.feature_columns) > 1)
    for j, column in enumerate(columns):
        if column.name == total.schema.time and column.role == FEATURE:
            validate_time_column(column, total.columns.get(j) or ColumnStatistics())
    has_no_features = not replace(total.schema, columns=columns).feature_columns
    return infer_all(drops_ids=False) if has_no_features and any(c.role == DROPPED for c in columns) else columns
