"""Jobs that assign rows to centres and write the results. pyarrow is imported only for table output."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from sofia_py.io.formats.npy import NpyWriter
from sofia_py.io.formats.number_text import DEFAULT_PRECISION
from sofia_py.io.formats.predictions import format_results
from sofia_py.io.source import BatchOutput, Source
from sofia_py.kmeans.comparison_rows import build_comparison_rows
from sofia_py.kmeans.duplicates import (
    MAX_DUPLICATE_PROBES,
    CandidateBatch,
    DuplicateFinder,
    estimate_probe_margin,
    select_probes,
)
from sofia_py.kmeans.training_rows import compute_weighted_sum
from sofia_py.model.mapping import TABLE_OUTPUT_FORMATS, MappingJob, warn_unseen_columns
from sofia_py.model.model import StoredModel
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import SparseMatrix
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import mark_setting
from sofia_py.runtime.jit.array_types import FloatMatrix, IntMatrix
from sofia_py.runtime.memory import DEFAULT_MEMORY_BYTES, release_freed_memory, reserve_job_memory, reserve_memory
from sofia_py.runtime.progress import log

_BATCH_BYTES = 32 << 20
_ONE_HOT_BYTES = 40  # Peak bytes per table value during one-hot encoding.
_RESULT_BYTES = 100  # Bytes per (centre, distance) pair: as arrays, as table columns and as text.


@dataclass(frozen=True)
class AssignmentJob:
    """One pass that writes assignments, a mapping or both, and sums the objective."""

    model: StoredModel
    extension: str | None  # Extension of the assignments file, or None to write no assignments.
    mapping: MappingJob | None
    computes_objective: bool
    nearest_count: int | None = None  # Number of centres to write with their distances.
    precision: int | None = None  # None means six digits in text, and full precision in a table.

    @property
    def record_dtype(self) -> np.dtype[Any]:
        """The dtype of one row in `.npy` output."""
        if self.nearest_count is None:
            return np.dtype(np.int32)
        shape = (min(self.nearest_count, len(self.model.get_single_dictionary())),)
        return np.dtype([("cluster", np.int32, shape), ("distance", np.float32, shape)])

    @property
    def search_count(self) -> int:
        """The number of nearest centres to find per row."""
        return self.nearest_count or 1

    @cached_property
    def _row_bytes(self) -> int:
        """Peak bytes per row: three dense copies during preprocessing, plus the formatted results."""
        model = self.model
        result_count = min(self.search_count, len(model.get_single_dictionary()))
        one_hot_bytes = _ONE_HOT_BYTES * len(model.columns) if model.columns.schema else 0
        return one_hot_bytes + 12 * model.maps[0].get_max_dense_width(len(model.columns)) + _RESULT_BYTES * result_count

    @property
    def batch_rows(self) -> int:
        """Rows per batch. A search stores no distance matrix, so it allows larger batches than a mapping."""
        max_rows = self.mapping.batch_rows if self.mapping else 8 * self.model.batch_rows
        return max(min(max_rows, _BATCH_BYTES // self._row_bytes), 1)

    def write_outputs(self, source: Source, sinks: list[Any]) -> float:
        """Write the assignments and then the mapping, if requested, to `sinks`. Return the objective."""
        sinks = list(sinks)
        if self.extension == "npy":
            sinks[0] = NpyWriter(sinks[0], self.record_dtype)
        if self.mapping and self.mapping.output_format == "npy":
            sinks[-1] = NpyWriter(sinks[-1], "f4", (self.mapping.model.width,))
        summary = source.write_batches(self, sinks, self.batch_rows)
        for sink in sinks:
            if isinstance(sink, NpyWriter):
                sink.update_header()
        warn_unseen_columns(summary)
        return summary.total

    def __call__(self, rows: Rows) -> BatchOutput:
        output = self.mapping(rows) if self.mapping else BatchOutput([])
        if self.extension is None and not self.computes_objective:
            return output
        tile = self.model.columns.build_tile(rows)
        reserve_job_memory("a batch of assignments", self.batch_rows * self._row_bytes)
        dictionary, preprocessed = self.model.get_single_dictionary(), self.model.maps[0].apply_steps(tile)
        reserve_memory("the model", dictionary.estimate_layout_bytes(isinstance(preprocessed.matrix, SparseMatrix)))
        clusters, squared_distances = dictionary.find_k_nearest(preprocessed, self.search_count)
        buffers = []
        if self.extension is not None:
            buffers.append(self._format_assignments(rows, preprocessed, clusters, np.sqrt(squared_distances)))
        objective = compute_weighted_sum(np.where(rows.is_placeholder, 0, squared_distances[:, 0]), rows.weights)
        return BatchOutput([*buffers, *output.buffers], tile.unseen_ids, objective, output.warning)

    def _format_assignments(self, rows: Rows, tile: Tile, clusters: IntMatrix, distances: FloatMatrix) -> Any:
        if self.extension == "npy":
            clusters[rows.is_placeholder], distances[rows.is_placeholder] = -1, np.nan
            if self.nearest_count is None:
                return clusters[:, 0].astype(self.record_dtype)
            return np.rec.fromarrays([clusters, distances], self.record_dtype)
        needs_columns = self.nearest_count or rows.ids is not None
        if rows.schema or self.extension == "parquet" or (needs_columns and self.extension in TABLE_OUTPUT_FORMATS):
            from sofia_py.io.formats.arrow import format_row_columns

            columns = build_assignment_columns(clusters, distances)
            return format_row_columns(rows, columns, self.extension or "csv", self.precision)
        if self.nearest_count is None:
            return format_results(rows, clusters, precision=9, with_label=True)
        index_digits = len(str(len(self.model.get_single_dictionary()) - 1))
        precision = max(self.precision or DEFAULT_PRECISION, index_digits)
        pairs = np.stack([clusters, distances], axis=2)
        return format_results(rows, pairs, precision, with_label=True, with_comment=True)


def build_assignment_columns(clusters: IntMatrix, distances: FloatMatrix) -> dict[str, Any]:
    """Return the columns `cluster`, `distance`, `cluster_2`, `distance_2` and so on, by name."""
    columns: dict[str, Any] = {}
    for rank in range(clusters.shape[1]):
        suffix = f"_{rank + 1}" if rank else ""
        columns |= {f"cluster{suffix}": clusters[:, rank], f"distance{suffix}": distances[:, rank]}
    return columns


@dataclass(frozen=True)
class AssignmentTableJob(AssignmentJob):
    """Writes the table of `sofia-kmeans --assignments`: each row's id, its cluster, and the row that it duplicates."""

    radius: float | None = None  # Maximum distance to a duplicate, or None to skip duplicate detection.
    memory: int = DEFAULT_MEMORY_BYTES

    @property
    def search_count(self) -> int:
        return super().search_count if self.radius is None else max(super().search_count, MAX_DUPLICATE_PROBES)

    @cached_property
    def _probe_margin(self) -> float:
        return estimate_probe_margin(self.model.get_single_dictionary(), self.radius or 0.0)

    def write_outputs(self, source: Source, sinks: list[Any]) -> float:
        if self.radius is None:
            return super().write_outputs(source, sinks)
        release_freed_memory()  # The finder is about to need the memory that training has freed.
        finder = DuplicateFinder(sinks[0], self.radius, len(self.model.get_single_dictionary()), self.memory)
        objective = super().write_outputs(source, [finder])
        finder.close()
        log.info("%d of the %d rows are duplicates", finder.duplicate_count, finder.row_count)
        return objective

    def _format_assignments(self, rows: Rows, tile: Tile, clusters: IntMatrix, distances: FloatMatrix) -> Any:
        from sofia_py.io.formats.arrow import add_default_ids, format_row_columns

        input_rows, no_features = rows, np.empty((len(rows), 0), np.float32)
        rows, columns = add_default_ids(replace(rows, features=no_features, vocabulary=None, documents=None))
        count = self.nearest_count or 1
        columns = columns | build_assignment_columns(clusters[:, :count].copy(), distances[:, :count].copy())
        if self.radius is None:
            return format_row_columns(rows, columns, self.extension or "csv", self.precision)
        assert rows.ids is not None
        # Only integer ids can still be missing. `duplicate_of` could not name such a row.
        for row in np.flatnonzero((rows.ids.lengths == 0) & ~rows.is_placeholder)[:1].tolist():
            raise rows.make_line_error(row, f"the id is missing; {mark_setting('duplicates')} requires one in each row")
        matrix, is_comparable = build_comparison_rows(self.model.columns, input_rows, tile.matrix, self.radius)
        probes = select_probes(clusters, distances, self._probe_margin)
        probes[rows.is_placeholder | ~is_comparable] = -1
        return CandidateBatch(matrix, probes, rows.ids, partial(self._format_with_duplicates, rows, columns))

    def _format_with_duplicates(self, rows: Rows, columns: dict[str, Any], original_ids: TextArray) -> Any:
        from sofia_py.io.formats.arrow import format_row_columns, make_id_array

        extension = self.extension or "csv"
        cells = make_id_array(original_ids, rows.schema, extension, valid=original_ids.lengths > 0)
        return format_row_columns(rows, columns | {"duplicate_of": cells}, extension, self.precision)
