"""The `Source` interface: where rows come from, and the passes that can be made over them.

A pass applies a picklable function to each batch of rows, so it runs on threads and on a cluster alike.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sofia_py.io.paths import get_extension, open_output
from sofia_py.io.read_options import ReadOptions
from sofia_py.rows.block import Rows
from sofia_py.rows.distinct import IdSet
from sofia_py.rows.schema import Schema
from sofia_py.runtime.jit.array_types import Indices
from sofia_py.runtime.progress import log
from sofia_py.runtime.threads import map_in_order

if TYPE_CHECKING:
    from sofia_py.io.sample import ReservoirSampler, RowSample


@dataclass(frozen=True)
class BatchOutput:
    """The output of a writing pass for one batch."""

    buffers: Sequence[Any]  # One for each sink.
    unseen_ids: Indices = field(default_factory=lambda: np.empty(0, np.uint32))  # Features that the model lacks.
    total: float = 0.0  # Summed over batches, such as an objective.
    warning: str | None = None
    maximum: float = 0.0  # The maximum is taken over batches.
    counts: Counter[str] = field(default_factory=Counter)  # Summed over batches, by name.


@dataclass
class WriteSummary:
    """The fields of `BatchOutput`, aggregated over a writing pass."""

    unseen_ids: IdSet = field(default_factory=IdSet)
    total: float = 0.0
    maximum: float = 0.0
    counts: Counter[str] = field(default_factory=Counter)


@contextmanager
def wrap_sink(output: AbstractContextManager[Any], path: str) -> Iterator[Any]:
    """Enter `output` and yield a sink for it: a Parquet writer if `path` names a Parquet file, else the file itself."""
    with output as file:
        if get_extension(path) != "parquet":
            yield file
            return
        from sofia_py.io.formats.arrow import open_parquet_sink

        with open_parquet_sink(file) as sink:
            yield sink


class ValueHandle:
    """A handle to a large value that stays on the machine that has the rows. Functions on it must be picklable."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def apply_function[Result](self, function: Callable[..., Result], *others: ValueHandle) -> Result:
        """Return `function(value, *other_values)`."""
        return function(self.value, *(other.value for other in others))

    def map_value(self, function: Callable[[Any], Any]) -> ValueHandle:
        """Return a handle to `function(value)`, which stays on the same machine."""
        return ValueHandle(function(self.value))


class Source(ABC):
    name = "the input"
    auto_flush = False
    schema: Schema | None = None  # The schema, if the rows are a table's.
    is_distributed = False  # Whether a pass runs on a cluster, while the sample is on one machine.

    @abstractmethod
    def iter_blocks(self) -> Iterator[Rows]:
        """Yield the blocks in order, with a placeholder row for each bad row that may be skipped."""

    def map_batches[Result](
        self, function: Callable[[Rows], Result], batch_rows: int | None = None
    ) -> Iterator[Result]:
        """Yield `function(batch)` for each batch of valid rows, in order, computed on threads."""
        batches = (batch for rows in self.iter_blocks() for batch in rows.drop_placeholders().iter_batches(batch_rows))
        return map_in_order(function, batches)

    def sum_batches[Result](
        self, function: Callable[[Rows], Any], zero: Callable[[], Result], batch_rows: int | None = None
    ) -> Result:
        """Return `zero()` plus `function(batch)` for each batch, added with `+=`. A cluster also adds up subtotals."""
        total: Any = zero()
        for result in self.map_batches(function, batch_rows):
            total += result
        return total

    def draw_sample(
        self,
        memory: int,
        seed: int,
        by_query: bool = False,
        allow_float16: bool = False,
        priorities: Mapping[float, float] | None = None,
    ) -> RowSample:
        """Return all rows if they fit in `memory` bytes, else a sample: uniform, but for the labels in `priorities`."""
        from sofia_py.io.sample import ReservoirSampler  # Imported lazily, as streaming tools do not need it.

        sampler = ReservoirSampler.from_memory_limit(memory, seed, by_query, allow_float16, priorities)
        return self._build_sample(sampler)

    def _build_sample(self, sampler: ReservoirSampler) -> RowSample:
        return sampler.add_reservoirs(self.map_batches(sampler.select_candidates)).build_sample(self.name)

    def draw_sample_handle(
        self, memory: int, seed: int, allow_float16: bool = False, priorities: Mapping[float, float] | None = None
    ) -> ValueHandle:
        """Return a handle to the result of `draw_sample`."""
        return ValueHandle(self.draw_sample(memory, seed, allow_float16=allow_float16, priorities=priorities))

    def cache_blocks(self) -> Source:
        """Return a source of the same rows in memory, for many passes. The caller must know that they fit."""
        return CachedSource(list(self.iter_blocks()))

    def open_sink(self, path: str) -> AbstractContextManager[Any]:
        """Return a context manager for a sink of `write_batches`."""
        return wrap_sink(open_output(path), path)

    def write_batches(
        self, function: Callable[[Rows], BatchOutput], sinks: Sequence[Any], batch_rows: int | None = None
    ) -> WriteSummary:
        """Write `function(batch)` to the sinks, and return the totals. Batches include placeholders for bad rows."""
        summary = WriteSummary()
        batches = (batch for rows in self.iter_blocks() for batch in rows.iter_batches(batch_rows))
        # The first batch runs alone: it fills the model's caches, and reserves the memory that a job needs.
        for output in chain(map(function, islice(batches, 1)), map_in_order(function, batches)):
            if output.warning:
                log.warning(output.warning)
            for sink, buffer in zip(sinks, output.buffers, strict=True):
                sink.write(buffer)
                if self.auto_flush:
                    sink.flush()
            summary.unseen_ids.add_ids(output.unseen_ids)
            summary.total += output.total
            summary.maximum = max(summary.maximum, output.maximum)
            summary.counts.update(output.counts)
        return summary


class FileSource(Source):
    """A source whose rows come from files, which can also be read individually as bytes."""

    input_paths: list[str]  # The files, directories and patterns that the user specified.
    names: tuple[str, ...]  # The display name of every file.
    read_options: ReadOptions
    spool_pipes = False  # Whether pipes are copied to a temporary file for later passes.

    @abstractmethod
    def map_files[Result](
        self, function: Callable[[Any, str], Result], file_indices: Iterable[int], peek: bool = False
    ) -> Iterator[Result]:
        """Yield `function(stream, name)` for each of these files. With `peek`, it may read only a file's start."""

    def with_pipe_spooling(self) -> Self:
        """Return a copy that allows several passes over pipes."""
        other = copy(self)
        other.spool_pipes = True
        return other

    def with_read_options(self, read_options: ReadOptions, schema: Schema | None) -> Self:
        """Return a copy with other options. With a `schema`, it yields the rows of a table."""
        other = copy(self)
        other.read_options, other.schema = read_options, schema
        return other


class MemorySource(Source):
    """Rows that are already loaded."""

    def __init__(self, rows: Rows, name: str = Source.name) -> None:
        self.rows, self.schema, self.name = rows, rows.schema, name

    def iter_blocks(self) -> Iterator[Rows]:
        return self.rows.iter_batches(1 << 14)

    def _build_sample(self, sampler: ReservoirSampler) -> RowSample:
        return sampler.try_complete_sample(self.rows) or super()._build_sample(sampler)


class CachedSource(Source):
    """Blocks that are already parsed."""

    def __init__(self, blocks: list[Rows]) -> None:
        self.blocks = blocks
        self.schema = blocks[0].schema if blocks else None

    def iter_blocks(self) -> Iterator[Rows]:
        return iter(self.blocks)
