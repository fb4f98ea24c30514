"""Column kinds. To add one, subclass `ColumnKind` and add it to `COLUMN_KINDS`."""

from sofia_py.rows.schema import CATEGORY, EMPTY, FEATURE, FREE_TEXT, NUMBER, VECTOR, Column, Schema
from sofia_py.tables.heuristics import make_unparsable_cell_error
from sofia_py.tables.kinds.base import ColumnKind
from sofia_py.tables.kinds.category import CategoryKind
from sofia_py.tables.kinds.number import EmptyKind, NumberKind
from sofia_py.tables.kinds.text import TextKind
from sofia_py.tables.kinds.vector import VectorKind
from sofia_py.tables.statistics import ColumnProfile

# The keys are stored in models and schema files. Type inference tries the kinds in this order.
COLUMN_KINDS: dict[str, type[ColumnKind]] = {
    EMPTY: EmptyKind,
    VECTOR: VectorKind,
    NUMBER: NumberKind,
    FREE_TEXT: TextKind,
    CATEGORY: CategoryKind,
}


def create_column_kinds(schema: Schema, is_libsvm: bool = False) -> list[ColumnKind]:
    """Return one kind per column. With `is_libsvm`, features are numbered from 1 in column order."""
    kinds, first_feature = [], 1
    for column in schema.columns:
        kinds.append(kind := COLUMN_KINDS[column.kind](column, first_feature if is_libsvm else 0))
        first_feature += kind.feature_count if is_libsvm and column.role == FEATURE else 0
    return kinds


def allows_high_cardinality(profile: ColumnProfile) -> bool:
    """Return whether the cells so far are of a kind in which every row may have a distinct value."""
    if profile.is_declared:
        return profile.column.kind != CATEGORY
    return any(kind.infer_column(profile) for kind in (VectorKind, TextKind))


def infer_column(profile: ColumnProfile) -> Column:
    """Return the column with its declared kind, or else with the first kind that matches its cells."""
    for kind in [COLUMN_KINDS[profile.column.kind]] if profile.is_declared else COLUMN_KINDS.values():
        if column := kind.infer_column(profile):
            return column
    raise make_unparsable_cell_error(profile)
