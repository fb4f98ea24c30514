"""Hive partitions as columns: every row of sales/region=north/part-0.parquet has the region "north"."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from sofia_py.io.formats import arrow
from sofia_py.io.paths import parse_hive_partitions
from sofia_py.tables.cells import normalise_cell
from sofia_py.tables.settings import TableSettings
from sofia_py.tables.table import Chunk, Table


class PartitionedTable(Table):
    """A file's columns, followed by one constant column for each partition in its path."""

    def __init__(self, file: Table, values: dict[str, str]) -> None:
        vars(self).update(vars(file))  # Share the file's layout and messages.
        self._file, self._values = file, list(values.values())
        self.column_names = [*file.column_names, *values]
        self.used_column_count = len(self.column_names)

    def get_vector_length(self, index: int) -> int | None:
        return self._file.get_vector_length(index) if index < len(self._file.column_names) else None

    def has_row_names(self) -> bool:
        return self._file.has_row_names()

    def iter_raw_chunks(self, used_indices: Sequence[int]) -> Iterator[Chunk]:
        for chunk in self._file.iter_raw_chunks(
            [index for index in used_indices if index < len(self._file.column_names)]
        ):
            constants = [pa.repeat(arrow.make_string_scalar(value), len(chunk)) for value in self._values]
            yield replace(chunk, columns=[*chunk.columns, *constants])


def add_partition_columns(table: Table) -> Table:
    """Return `table` with the partitions of its path that the settings or the schema require."""
    required_names = set(table.settings.partitions)
    if table.known_schema:
        required_names.update(column.name for column in table.known_schema.columns)
    required_names -= set(table.column_names)
    partitions = parse_hive_partitions(table.name)
    values = {name: value for key, value in partitions.items() if (name := normalise_cell(key)) in required_names}
    return PartitionedTable(table, values) if values and not table.is_blank else table


def resolve_partition_keys(settings: TableSettings, input_paths: Sequence[str], names: Sequence[str]) -> TableSettings:
    """Return `settings` with the partition keys that are below an input directory, or vary among the files `names`."""
    directories = [os.path.join(path, "") for path in input_paths]
    relative_paths = [names[0].removeprefix(directory) for directory in directories if names[0].startswith(directory)]
    keys = [key for path in relative_paths[:1] for key in parse_hive_partitions(path)]
    partitions = list(map(parse_hive_partitions, names))
    for key in partitions[0]:
        values = {partition.get(key) for partition in partitions}
        if len(values) > 1 and None not in values:
            keys.append(key)
    return replace(settings, partitions=list(map(normalise_cell, keys)))
