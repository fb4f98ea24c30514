"""Log the result of type inference: one line per kind of decision, and one per column on request."""

import math
from collections import Counter
from collections.abc import Callable

from sofia_py.rows.schema import CATEGORY, DATE, DROPPED, EMPTY, FEATURE, FREE_TEXT, ID, LABEL, Column, Schema
from sofia_py.runtime.errors import mark_setting
from sofia_py.runtime.progress import log
from sofia_py.tables.cells import UNITLESS, fold_name, format_text_list, is_missing, quote_text
from sofia_py.tables.kinds import COLUMN_KINDS, create_column_kinds
from sofia_py.tables.kinds.base import ColumnKind
from sofia_py.tables.settings import InferenceOptions, TableSettings
from sofia_py.tables.statistics import LOW_CARDINALITY, MAX_LEVELS, ColumnStatistics
from sofia_py.tables.times import is_season, parse_period

MAX_LISTED_COLUMNS = 4  # The maximum number of column names in one message.


def log_inferred_schema(
    schema: Schema,
    declared: Schema,
    statistics: dict[int, ColumnStatistics],
    settings: TableSettings,
    options: InferenceOptions,
) -> None:
    """Log how each column was inferred. `declared` is the schema from the settings, before any row was read."""
    features = {j: column for j, column in enumerate(schema.columns) if column.role == FEATURE}
    inferred = {j: c for j, c in features.items() if c.kind == CATEGORY and declared.columns[j].kind != CATEGORY}

    def log_names(message: str, names: list[str], is_warning: bool = False) -> None:
        if names:
            (log.warning if is_warning else log.info)(message, format_text_list(names, MAX_LISTED_COLUMNS))

    def select_names(predicate: Callable[[Column], object]) -> list[str]:
        return [column.name for column in features.values() if predicate(column)]

    _log_summary(schema, settings)
    pairs = zip(schema.columns, declared.columns)
    dropped = [c.name for c, before in pairs if c.role == DROPPED != before.role and c.kind != FREE_TEXT]
    hint = mark_setting("keep" if options.is_model else "categorical")
    log_names(f"dropped as ID columns (one distinct value per row): %s; {hint} keeps them", dropped)
    texts = [c.name for j, c in features.items() if c.kind == FREE_TEXT != declared.columns[j].kind]
    log_names(f"read as free text: %s; override with {mark_setting('categorical')} or {mark_setting('drop')}", texts)
    codes = [column.name for j, column in inferred.items() if UNITLESS in statistics[j].cell_types]
    log_names("read as categories, since their numbers look like codes or ranges: %s", codes)
    log_names(
        "read as dates: %s", select_names(lambda c: c.has_compact_dates or (c.unit == DATE and not options.is_model))
    )
    periods = [c.name for j, c in inferred.items() if c.categories and _are_mostly_periods(c.categories)]
    log_names(
        f"read as categories, since some values are not periods: %s; {mark_setting('missing')} skips them", periods
    )
    log_names("read as seconds since 1970: %s", select_names(lambda c: c.is_timestamp))
    for is_day, order in (True, "day"), (False, "month"):
        log_names(f"dates have the {order} first in %s", [c.name for c in schema.columns if c.day_first is is_day])
    if options.is_model:
        capped = select_names(lambda c: len(c.categories) == MAX_LEVELS)
        log_names(f"kept only the {MAX_LEVELS} most frequent categories of %s", capped)
    else:
        log_names("subtracted an offset to preserve float32 precision: %s", select_names(lambda c: c.offset))
        max_counts = {j: max(LOW_CARDINALITY, statistics[j].row_count / 2) for j in inferred}
        id_like = [c.name for j, c in inferred.items() if len(c.categories) > max_counts[j]]
        id_like += select_names(lambda c: c.name.lower() == "id" and c.name not in id_like)
        flags = f"{mark_setting('id')} or {mark_setting('drop')}"
        log_names(f"possible ID columns used as features: %s; consider {flags}", id_like, is_warning=True)
    empty = select_names(
        lambda c: c.kind == EMPTY and (schema.has_header or int(c.name) <= schema.effective_column_count)
    )
    log_names("all values are missing in %s", empty, is_warning=True)
    if similar := [(column.name, texts) for column in schema.columns if (texts := _find_similar_categories(column))]:
        examples = format_text_list(similar[0][1], MAX_LISTED_COLUMNS)
        names = format_text_list([name for name, _ in similar], 1)
        log.warning(f"similar categories: %s in %s; {mark_setting('merge_spellings')} merges them", examples, names)
    missing_like = list(filter(is_missing, schema.label.categories)) if schema.label else []
    log_names("%s is read as a class", missing_like)
    if not schema.label and not options.is_model:
        log.warning(f"with no {mark_setting('label')}, every label is ?")
    if settings.list_columns:
        for kind in create_column_kinds(schema, is_libsvm=not options.is_model):
            log.info("%s %s", quote_text(kind.column.name), _describe_role(kind))


def _log_summary(schema: Schema, settings: TableSettings) -> None:
    times = "dates or times"
    features = [column for column in schema.columns if column.role == FEATURE]
    kind_counts = Counter(times if column.is_time else COLUMN_KINDS[column.kind].plural_name for column in features)
    kind_names = [*(kind.plural_name for kind in COLUMN_KINDS.values()), times]
    counts = ", ".join(f"{kind_counts[name]} of {name}" for name in kind_names if name and kind_counts[name])
    if counts:
        parts = [counts]
        if not schema.has_header:
            parts.append("no header")
        if schema.decimal == ",":
            parts.append("decimal commas")
        if not settings.list_columns:
            parts.append(f"{mark_setting('list_columns')} shows each")
        log.info("columns: %s", "; ".join(parts))
    label = schema.label
    if label and counts and not settings.list_columns and (label.categories or label.name != settings.label):
        log.info("%s %s", quote_text(label.name), _describe_role(COLUMN_KINDS[label.kind](label)))


def _describe_role(kind: ColumnKind) -> str:
    column = kind.column
    if column.role == LABEL:
        classes = format_text_list(column.categories, 6)
        return "is the label" + (classes and f"; classes from {column.first_class_label}: {classes}")
    if column.role == FEATURE:
        return kind.describe_column()
    return "is the id" if column.role == ID else "is not a feature"


def _are_mostly_periods(texts: list[str]) -> bool:
    sample = texts[:: math.ceil(len(texts) / 100)]
    period_count = sum(not math.isnan(parse_period(text)) and not is_season(text) for text in sample)
    return 5 * period_count >= 4 * len(sample)


def _find_similar_categories(column: Column) -> list[str]:
    folded = list(map(fold_name, column.categories))
    counts = Counter(folded)
    return [text for text, key in zip(column.categories, folded) if counts[key] > 1]
