"""A job's output directory: `part-00000`, `part-00001`, … and finally `_SUCCESS`. This module runs on workers.

`_job/` holds the job's marker file, temporary files, and a record of each finished part, so that a rerun can skip it.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sofia_py.io.dask.storage import InputSplit, MissingFileError, SplitReader, StoragePath
from sofia_py.io.formats.base import DecodedBlock
from sofia_py.io.parse_errors import BlockStatus
from sofia_py.io.paths import get_compression, open_compressed
from sofia_py.io.source import BatchOutput, CachedSource, wrap_sink
from sofia_py.rows.block import Rows
from sofia_py.runtime.errors import SofiaError


@dataclass
class PartRecord:
    """The totals and parse errors of one written part, which a rerun loads instead of recomputing the part."""

    statuses: list[BlockStatus] = field(default_factory=list)
    unseen_ids: list[int] = field(default_factory=list)
    total: float = 0.0
    maximum: float = 0.0
    counts: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class OutputJob:
    urls: Sequence[str]  # The output directories.
    task_digest: str  # A digest of the model, the flags and the inputs' names.
    input_digest: str  # A digest of the inputs' sizes and versions.
    part_count: int

    def get_directories(self) -> list[PartDirectory]:
        """Return a `PartDirectory` for each output."""
        return [PartDirectory(self, output_index) for output_index in range(len(self.urls))]

    def claim_directories(self) -> None:
        for directory in self.get_directories():
            directory.prepare_directory()

    def mark_complete(self) -> None:
        for directory in self.get_directories():
            directory.mark_complete()


class PartDirectory(StoragePath):
    def __init__(self, job: OutputJob, output_index: int) -> None:
        super().__init__(job.urls[output_index])
        self.marker_name = f"_job/{job.task_digest}-{output_index}"
        self.input_digest = job.input_digest.encode()
        self.part_count = job.part_count

    def prepare_directory(self) -> None:
        """Start the job in this directory, or resume it. The inputs of an incomplete job may have changed."""
        if self.get_metadata().get("type") == "file":
            raise SofiaError(f"the output of a Dask job must be a directory, but {self.url} is a file")
        if (bucket := self.path.partition("/")[0]) and not self.is_http and not self.get_metadata(bucket):
            raise SofiaError(f"{self.url}: bucket {bucket} does not exist")  # fsspec would create it.
        with self.translate_errors():
            names, stored_digest = self._list_files(), self._read_file(self.marker_name)
            has_results = any(not name.startswith("_job/") for name in names)
            if has_results and (stored_digest is None or ("_SUCCESS" in names and stored_digest != self.input_digest)):
                raise SofiaError(
                    f"{self.url} contains another job's output (different input, model or flags); remove or change it"
                )
            for name in names:
                part_match = re.match(r"(?:part-|_job/)(\d+)(?:\.|$)", name)
                is_surplus = part_match and int(part_match[1]) >= self.part_count
                if stored_digest is None or name == "_SUCCESS" or is_surplus:
                    self.filesystem.rm_file(f"{self.path}/{name}")
            self.filesystem.makedirs(f"{self.path}/_job", exist_ok=True)
            self.filesystem.pipe_file(f"{self.path}/{self.marker_name}", self.input_digest)

    def mark_complete(self) -> None:
        """Remove the temporary files that killed workers left, and write `_SUCCESS`."""
        self._check_claim()
        with self.translate_errors():
            for name in self._list_files():
                if name.startswith("_job/") and name.endswith(".tmp"):
                    self.filesystem.rm_file(f"{self.path}/{name}")
            self.filesystem.pipe_file(f"{self.path}/_SUCCESS", b"")

    def load_record(self, part_index: int, split: InputSplit) -> PartRecord | None:
        """Return the part's record if the part exists and was computed from this version of `split`, else None."""
        stored = json.loads(self._read_file(_get_record_name(part_index)) or "{}")
        has_version = len(split.fingerprint) > 1
        if not (has_version and stored and stored.pop("signature") == self._get_signature(part_index, split)):
            return None
        stored["statuses"] = [BlockStatus(**fields) for fields in stored["statuses"]]
        return PartRecord(**stored)

    def save_record(self, part_index: int, split: InputSplit, record: PartRecord) -> None:
        with self._open_atomic(f"{self.path}/{_get_record_name(part_index)}") as file:
            file.write(json.dumps(asdict(record) | {"signature": self._get_signature(part_index, split)}).encode())

    @contextmanager
    def open_part(self, part_index: int) -> Iterator[Any]:
        """Yield a binary stream that atomically replaces the part, compressed as the directory's name specifies."""
        path = self._get_part_path(part_index)
        with self._open_atomic(path) as file, open_compressed(file, get_compression(self.path)) as stream:
            yield stream

    def _get_part_path(self, part_index: int) -> str:
        compression = get_compression(self.path)
        return f"{self.path}/part-{part_index:05}" + (f".{compression}" if compression else "")

    def _get_signature(self, part_index: int, split: InputSplit) -> str:
        return f"{self.get_metadata(self._get_part_path(part_index)).get('size')} bytes from {split}"

    def _check_claim(self) -> None:
        """Raise `SofiaError` unless the job still owns the directory. A task can outlive its failed job."""
        if self._read_file(self.marker_name) != self.input_digest:
            raise SofiaError(f"output directory {self.url} was removed, or overwritten by another job")

    def _list_files(self) -> list[str]:
        paths = self.filesystem.find(self.path)
        return [name[len(self.path) :].lstrip("/") for name in paths if name.rstrip("/") != self.path]

    def _read_file(self, name: str) -> bytes | None:
        with suppress(MissingFileError), self.translate_errors():
            return self.filesystem.cat_file(f"{self.path}/{name}")
        return None

    @contextmanager
    def _open_atomic(self, path: str) -> Iterator[Any]:
        temporary_path = f"{self.path}/_job/{os.urandom(8).hex()}.tmp"
        try:
            with self.open(temporary_path, "wb") as file:
                yield file
            self._check_claim()
            self.move_file(temporary_path, path)
        except BaseException:
            with suppress(SofiaError), self.translate_errors():
                self.filesystem.rm_file(temporary_path)
            raise


def _get_record_name(part_index: int) -> str:
    return f"_job/{part_index:05}.json"


class _IncompleteSplitError(Exception):
    """Raised to discard the temporary files of a split that has a fatal parse error."""


@dataclass(frozen=True)
class PartWriter:
    reader: SplitReader
    function: Callable[[Rows], BatchOutput]
    job: OutputJob
    batch_rows: int | None

    def __call__(self, part_index: int, split: InputSplit) -> PartRecord:
        """Write the split's part in each directory, unless an earlier run did. Return the part's record."""
        directories = self.job.get_directories()
        earlier_records = [directory.load_record(part_index, split) for directory in directories]
        if earlier_records and earlier_records[0] and all(earlier_records):
            return earlier_records[0]
        starts_input, first_row = part_index == 0, 0

        def write_block(decoded: DecodedBlock) -> Any:
            nonlocal starts_input, first_row
            rows = replace(decoded.rows, starts_input=starts_input, first_row_index=first_row)
            starts_input, first_row = False, first_row + len(rows)
            return CachedSource([rows]).write_batches(self.function, sinks, self.batch_rows)

        try:
            with ExitStack() as stack:
                outputs = [wrap_sink(directory.open_part(part_index), directory.url) for directory in directories]
                sinks = [stack.enter_context(output) for output in outputs]
                statuses, results, is_complete = self.reader.read_split(split, write_block)
                if not is_complete:
                    raise _IncompleteSplitError
        except _IncompleteSplitError:
            return PartRecord(statuses)
        summaries = list(filter(None, results))
        unseen_ids = sorted({index for summary in summaries for index in summary.unseen_ids.to_array().tolist()})
        record = PartRecord(statuses, unseen_ids, sum(summary.total for summary in summaries))
        record.maximum = max((summary.maximum for summary in summaries), default=0.0)
        record.counts = dict(sum((summary.counts for summary in summaries), Counter[str]()))
        for directory in directories:
            directory.save_record(part_index, split, record)
        return record
