"""A `Source` whose files are read by the workers of a Dask cluster."""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from operator import attrgetter, itemgetter
from typing import Any, Self

import numpy as np

from sofia_py import __version__
from sofia_py.io.dask.output import OutputJob, PartWriter
from sofia_py.io.dask.storage import SplitReader, apply_to_file, plan_splits
from sofia_py.io.dask.workers import DaskWorkers
from sofia_py.io.parse_errors import ParseErrorTracker
from sofia_py.io.read_options import ReadOptions
from sofia_py.io.sample import Reservoir, ReservoirSampler, RowSample
from sofia_py.io.source import BatchOutput, CachedSource, FileSource, Source, ValueHandle, WriteSummary
from sofia_py.rows.block import Rows
from sofia_py.rows.schema import Schema
from sofia_py.runtime.errors import SettingError, mark_setting
from sofia_py.runtime.progress import track_progress

_FAN_IN = 4  # The number of results that one task merges.


class RemoteHandle(ValueHandle):
    """A handle to a value that stays in a worker's memory."""

    def __init__(self, workers: DaskWorkers, future: Any) -> None:
        super().__init__(workers.wait_for_task(future))
        self.workers = workers

    def apply_function[Result](self, function: Callable[..., Result], *others: ValueHandle) -> Result:
        return self.workers.run_task(function, self.value, *(other.value for other in others))

    def map_value(self, function: Callable[[Any], Any]) -> ValueHandle:
        return RemoteHandle(self.workers, self.workers.submit_task(function, self.value, use_all_threads=True))


class DaskFileSource(FileSource):
    is_distributed = True

    def __init__(self, workers: DaskWorkers, patterns: Sequence[str], read_options: ReadOptions) -> None:
        if read_options.line_buffered:
            raise SettingError(f"{mark_setting('line_buffered')} cannot be used with {mark_setting('scheduler')}")
        self.workers, self.read_options = workers, read_options
        self.name = f"{patterns[0]} and more" if len(patterns) > 1 else "".join(patterns)
        self.input_paths = list(patterns)
        self._worker_paths = [_resolve_worker_path(pattern) for pattern in patterns or "-"]
        self.splits = workers.run_task(plan_splits, self._worker_paths, read_options)
        self.names = tuple(_restore_relative_name(split.name, patterns) for split in self.splits if not split.start)
        self._has_reported = False

    def iter_blocks(self) -> Iterator[Rows]:
        raise NotImplementedError("a distributed source cannot iterate over its rows on the client")

    @property
    def reader(self) -> SplitReader:
        return SplitReader(self.names, self.read_options)

    def map_files[Result](
        self, function: Callable[[Any, str], Result], file_indices: Iterable[int], peek: bool = False
    ) -> Iterator[Result]:
        first_splits = [split for split in self.splits if not split.start]
        submit = partial(self.workers.submit_task, apply_to_file, function, use_all_threads=True)
        return self._iter_results([submit(first_splits[index]) for index in file_indices])

    def with_read_options(self, read_options: ReadOptions, schema: Schema | None) -> Self:
        """Return a copy with other options. A table is not split, as its rows can be located only from its start."""
        other = super().with_read_options(read_options, schema)
        if schema:
            other.splits = [replace(split, stop=None) for split in self.splits if not split.start]
        return other

    def cache_blocks(self) -> Source:
        return self

    def sum_batches[Result](
        self, function: Callable[[Rows], Any], zero: Callable[[], Result], batch_rows: int | None = None
    ) -> Result:
        sum_split = partial(CachedSource.sum_batches, function=function, zero=zero, batch_rows=batch_rows)
        return self.workers.get_result(self._map_reduce(sum_split, partial(_add_totals, zero)))

    def draw_sample_handle(
        self, memory: int, seed: int, allow_float16: bool = False, priorities: Mapping[float, float] | None = None
    ) -> ValueHandle:
        make_sampler = partial(
            ReservoirSampler.from_memory_limit, memory, seed, allow_float16=allow_float16, priorities=priorities
        )
        reservoir = self._map_reduce(partial(_sample_split, make_sampler), partial(_merge_reservoirs, make_sampler))
        return RemoteHandle(self.workers, self.workers.submit_task(_build_sample, make_sampler, self.name, reservoir))

    def open_sink(self, path: str) -> AbstractContextManager[Any]:
        return nullcontext(_resolve_worker_path(path))

    def write_batches(
        self, function: Callable[[Rows], BatchOutput], sinks: Sequence[Any], batch_rows: int | None = None
    ) -> WriteSummary:
        # Fixing or allowing a bad row does not make it a different job.
        task = __version__, self._worker_paths, replace(self.read_options, max_bad_rows=0), function, batch_rows
        job = OutputJob(sinks, _compute_digest(task), _compute_digest(ascii(self.splits)), len(self.splits))
        self.workers.run_task(job.claim_directories)
        writer = self.workers.broadcast_value(PartWriter(self.reader, function, job, batch_rows))
        summary, tracker = WriteSummary(), self._create_error_tracker()
        futures = [self.workers.submit_task(writer, index, split) for index, split in enumerate(self.splits)]
        for record in self._iter_results(futures):
            for status in record.statuses:
                tracker.record_block(status)
            summary.unseen_ids.add_ids(np.array(record.unseen_ids, np.uint32))
            summary.total += record.total
            summary.maximum = max(summary.maximum, record.maximum)
            summary.counts.update(record.counts)
        tracker.finish_pass(self.name)
        self.workers.run_task(job.mark_complete)
        return summary

    @cached_property
    def _parsed_splits(self) -> list[tuple[Any, list[int]]]:
        """For each split, a future of its parsed blocks and the number of lines before each block."""
        submit, tracker = self.workers.submit_task, self._create_error_tracker()
        reader = self.workers.broadcast_value(self.reader)
        futures = [submit(SplitReader.read_split, reader, split, attrgetter("rows")) for split in self.splits]
        status_lists = self._iter_results([submit(itemgetter(0), future) for future in futures])
        lines_before = [list(map(tracker.record_block, statuses)) for statuses in status_lists]
        tracker.finish_pass(self.name)
        return list(zip(futures, lines_before))

    def _map_reduce(self, function: Callable[[CachedSource], Any], merge: Callable[..., Any]) -> Any:
        """Apply `function` to every split, and merge adjacent results. Return the future of the final result."""
        submit, remote_function = self.workers.submit_task, self.workers.broadcast_value(function)
        futures = [submit(_apply_to_split, remote_function, *split) for split in self._parsed_splits]
        while len(futures) > 1:
            futures = [submit(merge, *futures[i : i + _FAN_IN]) for i in range(0, len(futures), _FAN_IN)]
        return futures[0]

    def _iter_results(self, futures: list[Any]) -> Iterator[Any]:
        with track_progress(os.path.basename(self.name), len(futures), "piece") as advance:
            for future in futures:
                yield self.workers.get_result(future)
                advance()

    def _create_error_tracker(self) -> ParseErrorTracker:
        tracker = ParseErrorTracker(self.read_options.max_bad_rows, quiet=self._has_reported)
        self._has_reported = True
        return tracker


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(pickle.dumps(value)).hexdigest()


def _resolve_worker_path(path: str) -> str:
    """Return an absolute path or URL. Workers have other working directories and other standard streams."""
    if path == "-" or path.startswith(("/dev/std", "/dev/fd/", "/dev/null")):
        requirement = "input files and an output directory that the workers can access"
        raise SettingError(f"{mark_setting('scheduler')} requires {requirement}, got {path}")
    return path if "://" in path else os.path.abspath(path)


def _restore_relative_name(name: str, patterns: Sequence[str]) -> str:
    """Return the absolute path `name` as a local run would show it: starting with the pattern that it came from."""
    for pattern in patterns:
        path = _resolve_worker_path(pattern)
        if name == path:
            return pattern
        if name.startswith(f"{path}/"):
            return os.path.join(pattern, name.removeprefix(f"{path}/"))
        if path != pattern and not os.path.isabs(pattern) and fnmatchcase(name, path):
            return os.path.relpath(name)
    return name


def _apply_to_split(function: Callable[[CachedSource], Any], parsed: Any, lines_before: list[int]) -> Any:
    blocks = zip(parsed[1], lines_before)
    renumbered = [replace(rows, line_numbers=rows.line_numbers + offset) for rows, offset in blocks if rows]
    return function(CachedSource(renumbered))


def _add_totals(zero: Callable[[], Any], *subtotals: Any) -> Any:
    total = zero()
    for subtotal in subtotals:
        total += subtotal
    return total


def _sample_split(make_sampler: Callable[[], ReservoirSampler], source: CachedSource) -> Reservoir | None:
    return _merge_reservoirs(make_sampler, *source.map_batches(make_sampler().select_candidates))


def _merge_reservoirs(make_sampler: Callable[[], ReservoirSampler], *reservoirs: Reservoir | None) -> Reservoir | None:
    return make_sampler().add_reservoirs(filter(None, reservoirs)).take_reservoir()


def _build_sample(make_sampler: Callable[[], ReservoirSampler], name: str, reservoir: Reservoir | None) -> RowSample:
    return make_sampler().add_reservoirs([reservoir] if reservoir else []).build_sample(name)
