"""Greedy near-duplicate detection: a row is retained unless an earlier retained row lies within a radius.

The clusters serve as inverted lists, so a row is compared only with rows of its own and neighbouring clusters.
Rows are processed in chunks, and the retained rows of earlier chunks are stored in a temporary file.
"""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.distances.inverted_lists import (
    NO_ROW,
    InvertedLists,
    find_earliest_in_radius,
    find_earliest_retained,
)
from sofia_py.io.temporary_files import use_temporary_directory
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, as_sparse, lengths_to_offsets, stack_rows
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.jit.array_types import Array, FloatMatrix, IntMatrix, Ints

MAX_DUPLICATE_PROBES = 16  # Maximum number of clusters searched per row.
_MARGIN_FACTOR = 1.25  # Probing up to this multiple of the typical margin finds over 99.5% of planted duplicates.
_SAMPLED_CENTRES = 256  # Enough centres to estimate the effective dimension of the rows.
_ROW_OVERHEAD_BYTES = 400  # Bytes per row besides its values: probes, distances, ids and search arrays.


@dataclass(frozen=True)
class CandidateBatch:
    """A batch of rows to check for duplicates."""

    matrix: Matrix
    probes: IntMatrix  # Clusters to search per row, nearest first, padded with -1. An incomparable row has only -1.
    ids: TextArray
    format_output: Callable[[TextArray], Any]  # Takes the id of the row that each row duplicates.


def estimate_probe_margin(dictionary: Dictionary, radius: float) -> float:
    """Return how much farther than a row's nearest centre another centre may be, for its cluster to be probed.

    Twice `radius` would miss no duplicate, but in d dimensions only about 1/√d of the offset to a duplicate points
    towards another centre. The effective d is the participation ratio of the centres, (Σλ)² / Σλ².
    """
    sample = np.arange(0, len(dictionary), -(-len(dictionary) // _SAMPLED_CENTRES))
    squared = dictionary.compute_squared_distances(Tile(dictionary.vectors[sample]))[:, sample].astype(np.float64)
    gram = squared - squared.mean(axis=0) - squared.mean(axis=1)[:, None] + squared.mean()  # Up to a factor.
    inverse_sqrt_d = np.linalg.norm(gram) / abs(np.trace(gram)) if np.trace(gram) else 1.0
    return 2 * radius * min(_MARGIN_FACTOR * float(inverse_sqrt_d), 1)


def select_probes(clusters: IntMatrix, distances: FloatMatrix, margin: float) -> IntMatrix:
    """Return each row's nearest `clusters`, with -1 for those more than `margin` farther than the nearest."""
    tolerance = 1e-4 * distances[:, :1]
    is_within_margin = distances - distances[:, :1] <= min(margin, 1e30) + tolerance
    return np.where(is_within_margin, clusters, -1)[:, :MAX_DUPLICATE_PROBES]


class DuplicateFinder:
    """A sink that takes each `CandidateBatch` in input order and writes its output. Call `close` at the end."""

    def __init__(self, sink: Any, radius: float, k: int, memory: int) -> None:
        self.sink, self.squared_radius, self.k = sink, min(radius, 1e18) ** 2, k
        self.max_chunk_bytes = memory // 5  # A chunk has up to three copies, and other batches are in flight.
        self.pending_batches: list[CandidateBatch] = []
        self.pending_bytes = self.row_count = self.duplicate_count = 0
        self.is_sparse: bool | None = None
        self.spill_file: IO[bytes] | None = None

    def write(self, batch: CandidateBatch) -> None:
        """Queue `batch`, after processing the pending chunk if it is full."""
        if self.pending_bytes > self.max_chunk_bytes:
            self._write_chunk(is_last=False)
        self.pending_batches.append(batch)
        self.pending_bytes += batch.matrix.nbytes + 3 * len(batch.ids.data) + _ROW_OVERHEAD_BYTES * len(batch.ids)

    def flush(self) -> None:
        """Do nothing: no result is available until a chunk is full."""

    def close(self) -> None:
        """Process the last chunk and close the temporary file."""
        if self.pending_batches:
            self._write_chunk(is_last=True)
        if self.spill_file:
            self.spill_file.close()

    def _write_chunk(self, is_last: bool) -> None:
        formatters = [(batch.format_output, len(batch.ids)) for batch in self.pending_batches]
        ids = TextArray.concatenate([batch.ids for batch in self.pending_batches])
        chunk, probes = self._pop_pending_chunk()
        positions = chunk.row_indices - self.row_count

        # `id_indices` indexes the concatenated `id_arrays`. Index 0, an empty id, marks a retained row.
        id_arrays, id_indices = [TextArray.from_list([b""])], np.zeros(len(ids), np.int64)

        def record_matches(matches: Ints, first_index: int, match_ids: TextArray) -> None:
            duplicates = np.flatnonzero(matches != NO_ROW)
            id_indices[positions[duplicates]] = sum(map(len, id_arrays)) + np.arange(len(duplicates))
            id_arrays.append(match_ids[matches[duplicates] - first_index])
            probes[duplicates] = -1

        for earlier, first_index, earlier_ids in self._iter_spilled_chunks():
            matches = find_earliest_in_radius(earlier, chunk, probes, self.squared_radius)
            record_matches(matches, first_index, earlier_ids)
            del earlier  # Otherwise two stored chunks would be in memory at once.
        record_matches(self._match_within_chunk(chunk, probes), self.row_count, ids)
        if not is_last:
            self._spill_chunk((chunk.filter_rows(id_indices[positions] == 0), self.row_count, ids))

        original_ids, start = TextArray.concatenate(id_arrays)[id_indices], 0
        for format_output, count in formatters:
            self.sink.write(format_output(original_ids[start : start + count]))
            start += count
        self.row_count += len(ids)
        self.duplicate_count += int(np.count_nonzero(id_indices))

    def _pop_pending_chunk(self) -> tuple[InvertedLists, IntMatrix]:
        """Return the pending rows grouped by cluster, without bad rows, and their probes."""
        if self.is_sparse is None:
            self.is_sparse = any(isinstance(batch.matrix, SparseMatrix) for batch in self.pending_batches)
        probes = np.concatenate([batch.probes for batch in self.pending_batches])
        convert = as_sparse if self.is_sparse else as_dense
        matrix = stack_rows([convert(batch.matrix) for batch in self.pending_batches])
        self.pending_batches, self.pending_bytes = [], 0
        order = np.argsort(probes[:, 0], kind="stable")[np.count_nonzero(probes[:, 0] < 0) :]
        offsets = lengths_to_offsets(np.bincount(probes[order, 0], minlength=self.k))
        return InvertedLists(matrix[order], self.row_count + order, offsets), probes[order]

    def _match_within_chunk(self, chunk: InvertedLists, probes: IntMatrix) -> Ints:
        """Return, for each row that still has probes, the earliest retained row of `chunk` within the radius."""
        is_active = probes[:, 0] >= 0
        matches = find_earliest_in_radius(chunk.filter_rows(is_active), chunk, probes, self.squared_radius)
        is_retained: Array = is_active & (matches == NO_ROW)
        # The parallel search resolves most rows. The others matched a row that may itself be a duplicate.
        unresolved = np.flatnonzero((matches != NO_ROW) & ~np.isin(matches, chunk.row_indices[is_retained]))
        unresolved = unresolved[np.argsort(chunk.row_indices[unresolved])]
        matches[unresolved] = find_earliest_retained(chunk, unresolved, probes, self.squared_radius, is_retained)
        return matches

    def _spill_chunk(self, record: tuple[InvertedLists, int, TextArray]) -> None:
        with use_temporary_directory("the rows that are not duplicates") as directory:
            self.spill_file = self.spill_file or TemporaryFile(dir=directory)  # noqa: SIM115
            pickle.dump(record, self.spill_file, protocol=5)
            self.spill_file.flush()

    def _iter_spilled_chunks(self) -> Iterator[tuple[InvertedLists, int, TextArray]]:
        """Yield, for each earlier chunk: its retained rows, the index of its first row, and the ids of all its rows."""
        if self.spill_file:
            end = self.spill_file.tell()
            self.spill_file.seek(0)
            while self.spill_file.tell() < end:
                yield pickle.load(self.spill_file)
