"""Uniform sampling within a memory budget, by bottom-k reservoir sampling.

The sample is the rows with the lowest hashes of their positions, in input order. It does not depend on how the input
is split, so threads and clusters draw the same one. Large samples of embeddings are stored in float16 if the rounding
error is negligible for k-means.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sofia_py.rows.block import Rows
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.distinct import IdSet, mix_hashes
from sofia_py.rows.matrix import SparseMatrix, get_values, is_float16, round_to_float16
from sofia_py.rows.strings import Vocabulary, VocabularyBuilder
from sofia_py.runtime.errors import SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Array, Doubles, FloatMatrix, Indices, Ints, UInt64s
from sofia_py.runtime.memory import release_freed_memory, release_memory_if_low
from sofia_py.runtime.progress import log
from sofia_py.runtime.threads import map_in_order

SAMPLE_MEMORY_RATIO = 3  # The memory limit over the sample's size, which leaves space to copy the rows.
_MAX_FLOAT32_BYTES = 32 << 20  # A sample this small gains nothing from float16.

# With fewer columns, clusters are small relative to the spread of the rows, so only lossless rounding is allowed.
_MIN_LOSSY_COLUMNS = 64
_MAX_RELATIVE_ERROR = 0.02  # The limit on rounding error, as a fraction of the median column's standard deviation.
_MIN_STD_ROWS, _MAX_STD_ROWS = 8, 32  # The number of rows that estimate the standard deviations.
_FLOAT16_ROUNDOFF = 2.0**-11
_CONVERSION_BYTES = 16 << 20
_MAX_BUFFER_BYTES = 4 << 30  # A buffer uses memory only as it fills, but a larger allocation may fail.


class Float16Converter:
    """Converts blocks into one contiguous buffer, so that a sample which fits can be concatenated without a copy."""

    def __init__(self, byte_count: int) -> None:
        self.buffer, self.used_count = np.empty(min(byte_count, _MAX_BUFFER_BYTES) // 2, np.float16), 0

    def convert_chunks(self, chunks: list[Rows]) -> list[Rows | None]:
        """Return each chunk in float16, or None if it is sparse, from a table, or would lose too much precision."""
        outputs = [self._allocate_output(rows) for rows in chunks]
        return list(map_in_order(lambda pair: self._convert_rows(*pair), zip(chunks, outputs)))

    def _allocate_output(self, rows: Rows) -> Array:
        size = 0 if is_float16(rows.features) or isinstance(rows.features, SparseMatrix) else rows.features.size
        output = self.buffer[self.used_count : self.used_count + size]
        self.used_count += size
        return output if len(output) == size else np.empty(size, np.float16)

    @staticmethod
    def _convert_rows(rows: Rows, converted: Array) -> Rows | None:
        features = rows.features
        if isinstance(features, SparseMatrix) or rows.schema:
            return None
        if is_float16(features):
            return rows
        error = round_to_float16(features, converted)
        is_negligible = _is_error_negligible(error, features)
        return replace(rows, features=converted.reshape(features.shape)) if is_negligible else None

    def concatenate_rows(self, chunks: list[Rows]) -> Rows:
        """Return the chunks as one block, whose features are a view of the buffer if they all lie in it."""
        matrices = [get_values(rows.features) for rows in chunks]
        in_buffer = all(matrix.base is self.buffer and matrix.shape[1] == matrices[0].shape[1] for matrix in matrices)
        if not (in_buffer and 0 < sum(matrix.size for matrix in matrices) == self.used_count):
            return Rows.concatenate(chunks)
        metadata = Rows.concatenate([replace(rows, features=np.empty((len(rows), 0), np.float32)) for rows in chunks])
        return replace(metadata, features=self.buffer[: self.used_count].reshape(len(metadata), -1))


def _is_error_negligible(error: float, rows: FloatMatrix) -> bool:
    if not error or rows.shape[1] < _MIN_LOSSY_COLUMNS:
        return not error
    if len(rows) < _MIN_STD_ROWS:  # A short last block must not disable float16 for all the others.
        return error <= _FLOAT16_ROUNDOFF * np.abs(rows).max()
    return bool(error <= _MAX_RELATIVE_ERROR * np.median(rows[:_MAX_STD_ROWS].std(axis=0)))


@dataclass(frozen=True)
class RowSample:
    rows: Rows
    row_count: int  # The number of rows in the entire input, excluding those of weight 0.
    columns: ModelColumns  # The columns that the entire input uses.

    @property
    def is_complete(self) -> bool:
        return len(self.rows) == self.row_count


@dataclass(frozen=True)
class Reservoir:
    """Candidates for the sample and their random keys, from `row_count` rows that use the features `feature_ids`."""

    rows: Rows
    keys: UInt64s
    row_count: int
    feature_ids: Indices
    vocabulary: Vocabulary | None
    key_threshold: int = 2**64  # Rows with this key or a greater one have been discarded.


class ReservoirSampler:
    def __init__(self, max_bytes: int, seed: int, by_query: bool, allow_float16: bool = False) -> None:
        """With `allow_float16`, a large sample of dense rows is stored in float16 if every block permits it."""
        self.max_bytes, self.seed, self.by_query = max_bytes, seed, by_query
        self.priorities: Mapping[float, float] | None = None  # Factors above 1 on the sampling probability, by label.
        self.chunks: list[tuple[Rows, UInt64s]] = []
        self.byte_count = self.row_count = 0
        self.pending_bytes = 0  # Added since the last conversion to float16.
        self.allow_float16, self.uses_float16, self.converter = allow_float16, False, Float16Converter(0)
        self.max_float32_bytes, self.key_threshold = min(_MAX_FLOAT32_BYTES, max_bytes), 2**64
        self.feature_ids, self.vocabulary = IdSet(), VocabularyBuilder()

    @classmethod
    def from_memory_limit(
        cls,
        memory: int,
        seed: int,
        by_query: bool = False,
        allow_float16: bool = False,
        priorities: Mapping[float, float] | None = None,
    ) -> Self:
        """Return a sampler for a limit of `memory` bytes, which favours the labels in `priorities`."""
        sampler = cls(memory // SAMPLE_MEMORY_RATIO, seed, by_query, allow_float16)
        sampler.priorities = priorities
        return sampler

    def try_complete_sample(self, rows: Rows) -> RowSample | None:
        """Return `rows` themselves as the sample, or None if some must be dropped, converted or copied."""
        max_bytes = self.max_float32_bytes if self.allow_float16 else self.max_bytes
        if not len(rows) or is_float16(rows.features) or rows.estimate_row_bytes().sum() > max_bytes:
            return None
        if rows.vocabulary or rows.drop_placeholders().drop_zero_weights() is not rows:
            return None
        columns = ModelColumns(rows.find_feature_ids(), rows.schema, declared_width=rows.declared_width)
        return RowSample(rows, len(rows), columns)

    def select_candidates(self, rows: Rows) -> Reservoir:
        """Return the rows whose keys are below the current threshold. Threads may call this concurrently."""
        rows, input_row_count = rows.drop_zero_weights(), len(rows)
        ids, vocabulary = rows.find_feature_ids(), rows.vocabulary
        if vocabulary and len(rows) < input_row_count:
            vocabulary = vocabulary.select_ids(ids)
        keys = compute_random_keys(rows, self.seed, self.by_query)
        if self.priorities:
            factors = look_up_priorities(rows.labels, self.priorities)
            keys[factors > 1] = keys[factors > 1] / factors[factors > 1]
        candidates = self._filter_chunk((replace(rows, vocabulary=None), keys))
        return Reservoir(*candidates, len(rows), ids, vocabulary)

    def add_reservoir(self, reservoir: Reservoir) -> None:
        self.row_count += reservoir.row_count
        self.feature_ids.add_ids(reservoir.feature_ids)
        self.vocabulary.add_vocabulary(reservoir.vocabulary)
        self.key_threshold = min(self.key_threshold, reservoir.key_threshold)
        self._append_chunk(*self._filter_chunk((reservoir.rows, reservoir.keys)))
        is_large = self.byte_count > self.max_float32_bytes
        self.pending_bytes += reservoir.rows.features.nbytes
        if self.uses_float16:  # Threads convert several chunks at once.
            should_convert = self.pending_bytes >= min(_CONVERSION_BYTES, self.max_bytes // 8)
        else:
            should_convert = self.allow_float16 and (is_float16(reservoir.rows.features) or is_large)
        if should_convert:
            self._convert_to_float16()
        if self.byte_count > 1.25 * self.max_bytes:
            self._prune_chunks()

    def add_reservoirs(self, reservoirs: Iterable[Reservoir]) -> ReservoirSampler:
        """Add each reservoir, and return this sampler."""
        for reservoir in reservoirs:
            self.add_reservoir(reservoir)
        return self

    def take_reservoir(self) -> Reservoir | None:
        """Remove and return everything added so far, for another sampler to add, or None if nothing was added."""
        self._prune_chunks()
        if not self.chunks:
            return None
        chunks, self.chunks = self.chunks, []
        rows, keys = self._concatenate_chunks(chunks)
        vocabulary = self.vocabulary.build_vocabulary()
        return Reservoir(rows, keys, self.row_count, self.feature_ids.to_array(), vocabulary, self.key_threshold)

    def build_sample(self, name: str) -> RowSample:
        """Return the final sample. `name` identifies the input in errors."""
        reservoir = self.take_reservoir()
        if reservoir is None:
            raise SofiaError(f"{name}: no rows to train on; expected at least 1")
        if not self.row_count:
            raise SofiaError(f"{name}: every row has a weight of zero; expected a positive weight")
        if not len(reservoir.rows):
            unit = "query" if self.by_query else "row"
            raise SofiaError(
                f"{name}: one {unit} exceeds the sample's {self.max_bytes} bytes; increase {mark_setting('memory')}"
            )
        if len(reservoir.rows) < self.row_count:
            message = f"using a uniform sample of %d of the %d rows, to fit {mark_setting('memory')}"
            log.info(message, len(reservoir.rows), self.row_count)
            release_freed_memory()  # The chunks that were concatenated have been freed.
        else:
            release_memory_if_low()
        columns = ModelColumns(
            reservoir.feature_ids,
            reservoir.rows.schema,
            vocabulary=reservoir.vocabulary,
            declared_width=reservoir.rows.declared_width,
        )
        return RowSample(reservoir.rows, self.row_count, columns)

    def _filter_chunk(self, chunk: tuple[Rows, UInt64s]) -> tuple[Rows, UInt64s]:
        rows, keys = chunk
        if keys.max(initial=0) < self.key_threshold:
            return chunk
        indices = np.flatnonzero(keys < self.key_threshold)
        return rows[indices], keys[indices]

    def _append_chunk(self, rows: Rows, keys: UInt64s) -> None:
        if len(rows) or not self.chunks:
            self.chunks.append((rows, keys))
            self.byte_count += int(self._estimate_row_bytes(rows).sum())

    def _estimate_row_bytes(self, rows: Rows) -> Ints:
        return rows.estimate_row_bytes() - 2 * rows.features.shape[1] * self.uses_float16

    def _convert_to_float16(self) -> None:
        """Convert the remaining chunks. If one would lose too much precision, disable float16 permanently."""
        if not self.uses_float16:
            self.converter = Float16Converter(self.max_bytes)
        pending = [index for index, (rows, _) in enumerate(self.chunks) if not is_float16(rows.features)]
        converted = self.converter.convert_chunks([self.chunks[index][0] for index in pending])
        self.allow_float16, self.pending_bytes = all(rows is not None for rows in converted), 0
        for index, rows in zip(pending, converted):
            if self.allow_float16 and rows is not None:
                self.chunks[index] = rows, self.chunks[index][1]
        if self.uses_float16 != self.allow_float16:
            self.uses_float16 = self.allow_float16
            self.byte_count = sum(int(self._estimate_row_bytes(rows).sum()) for rows, _ in self.chunks)

    def _prune_chunks(self) -> None:
        """Lower the key threshold until the sample fits `max_bytes`, and discard the rows at or above it."""
        if self.uses_float16:
            self._convert_to_float16()
        if self.byte_count > self.max_bytes:
            keys = np.concatenate([keys for _, keys in self.chunks])
            order = np.argsort(keys)
            row_bytes = np.concatenate([self._estimate_row_bytes(rows) for rows, _ in self.chunks])[order]
            fitting_count = np.searchsorted(row_bytes.cumsum(), self.max_bytes, side="right")
            self.key_threshold = min(self.key_threshold, int(keys[order[fitting_count]]))
            self.converter = Float16Converter(0)  # Pruning copies the rows out of its buffer.
        pending, self.chunks, self.byte_count = self.chunks[::-1], [], 0
        # Each thread has its own heap, so filter on the reading threads, which can reuse the freed memory.
        for chunk in map_in_order(self._filter_chunk, (pending.pop() for _ in range(len(pending)))):
            self._append_chunk(*chunk)
        # Many small chunks would make each pruning slower than the last, and one large chunk takes memory to prune.
        if len(self.chunks) > 256 and self.key_threshold < 2**64:
            groups = [self.chunks[start : start + 4] for start in range(0, len(self.chunks), 4)][::-1]
            self.chunks.clear()
            self.chunks += map_in_order(self._concatenate_chunks, (groups.pop() for _ in range(len(groups))))
        if self.key_threshold < 2**64:
            release_freed_memory()

    def _concatenate_chunks(self, chunks: list[tuple[Rows, UInt64s]]) -> tuple[Rows, UInt64s]:
        rows = self.converter.concatenate_rows([rows for rows, _ in chunks])
        return rows, np.concatenate([keys for _, keys in chunks])


def look_up_priorities(labels: Doubles, priorities: Mapping[float, float]) -> Doubles:
    """Return the priority of each of `labels`, shape (n,), which is 1 for a label that `priorities` lacks."""
    distinct, inverse = np.unique(labels, return_inverse=True)
    return np.array([priorities.get(label, 1.0) for label in distinct.tolist()])[inverse]


def compute_random_keys(rows: Rows, seed: int, by_query: bool = False) -> UInt64s:
    """Return a uint64 hash of each row's position, shape (n,). With `by_query`, rows of one query share a key."""
    identities = rows.positions.view(np.uint64)
    if by_query:
        queries = rows.hash_queries()
        identities = np.where(queries, queries, identities)
    return mix_hashes(identities + mix_hashes(np.array([seed % 2**64], np.uint64)))
