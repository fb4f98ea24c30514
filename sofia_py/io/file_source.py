"""A `Source` that reads local files and pipes in order, as one stream of rows."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from sofia_py.io.formats.base import Block, DecodedBlock, InputFormat
from sofia_py.io.formats.detection import split_file
from sofia_py.io.parse_errors import ParseErrorTracker, process_block
from sofia_py.io.paths import COMPRESSIONS, get_display_name, list_input_files, open_decompressed, open_input, open_raw
from sofia_py.io.read_options import ReadOptions
from sofia_py.io.source import FileSource
from sofia_py.io.temporary_files import PipeSpool, is_pipe
from sofia_py.rows.block import FILE_INDEX_SHIFT, Rows
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.progress import track_progress
from sofia_py.runtime.threads import map_in_order


class LocalFileSource(FileSource):
    """Local files. With `spool_pipes`, a pipe is copied to a temporary file as it is read, for later passes."""

    def __init__(
        self, paths: Sequence[str], read_options: ReadOptions | None = None, spool_pipes: bool = False
    ) -> None:
        self.input_paths = list(paths) or ["-"]
        self.read_options = read_options or ReadOptions()
        self.spool_pipes = spool_pipes
        self.paths = [file_path for path in self.input_paths for file_path in list_input_files(path)]
        self.names = tuple(map(get_display_name, self.paths))
        self.name = get_display_name(self.input_paths[0])
        if len(self.input_paths) > 1:
            self.name += f" and {len(self.input_paths) - 1} more"
        self.auto_flush = self.read_options.line_buffered
        self._pipes: dict[int, PipeSpool] = {}  # The pipes that a pass has opened, by file index.
        # Each file's inode, size and modification time at the first pass.
        self._fingerprints: dict[int, tuple[int, ...]] = {}
        self._pass_count = 0
        for path in self.paths:
            os.stat(0 if path == "-" else path)  # Report a missing file before any is read.

    def iter_blocks(self) -> Iterator[Rows]:
        return (decoded.rows for decoded in self.iter_decoded_blocks())

    def iter_decoded_blocks(self) -> Iterator[DecodedBlock]:
        """Yield the decoded blocks, with line numbers and row indices relative to the start of their file."""
        row_counts = Counter[int]()
        for block_index, (lines_before, decoded) in enumerate(self._process_blocks(lambda decoded: decoded)):
            rows = decoded.rows
            file_index = int(rows.positions.max()) >> FILE_INDEX_SHIFT
            line_numbers = rows.line_numbers + lines_before
            rows = replace(
                rows, line_numbers=line_numbers, starts_input=block_index == 0, first_row_index=row_counts[file_index]
            )
            row_counts[file_index] += len(rows)
            yield replace(decoded, rows=rows)

    def map_decoded_blocks[Result](self, function: Callable[[DecodedBlock], Result]) -> Iterator[Result]:
        """Yield `function(block)` for each block. It runs on the thread that parsed the block, whose cache holds it."""
        return (result for _, result in self._process_blocks(function))

    def _process_blocks[Result](self, function: Callable[[DecodedBlock], Result]) -> Iterator[tuple[int, Result]]:
        tracker = ParseErrorTracker(self.read_options.max_bad_rows, quiet=self._pass_count > 0)
        self._pass_count += 1
        process = partial(process_block, self.read_options, function)
        with track_progress(os.path.basename(self.name), self._get_total_bytes(), "B") as advance:
            for status, result in map_in_order(process, self.iter_raw_blocks()):
                lines_before = tracker.record_block(status)
                advance(status.byte_count)
                if result is not None:
                    yield lines_before, result
        tracker.finish_pass(self.name)

    def iter_raw_blocks(self) -> Iterator[tuple[InputFormat, Block]]:
        """Yield the undecoded blocks of every file, each with its format."""
        for file_index in range(len(self.paths)):
            with self.open_file(file_index) as stream:
                yield from split_file(stream, self.names, file_index, self.read_options)

    @contextmanager
    def open_file(self, file_index: int, peek: bool = False) -> Iterator[Any]:
        """Yield a file's decompressed stream. With `peek`, which is for reading its start, a pipe stays readable."""
        path, name = self.paths[file_index], self.names[file_index]
        if file_index in self._pipes or is_pipe(path):
            pipe = self._pipes[file_index] = self._pipes.get(file_index) or PipeSpool(open_raw(path), name)
            with open_decompressed(pipe.open_from_start(self.spool_pipes, peek), name) as stream:
                yield stream
            return
        is_reread = file_index in self._fingerprints
        with open_input(path) as stream:
            if not peek:
                self._check_unchanged(file_index)
            yield stream
        if is_reread:  # A single pass may read a file that grows.
            self._check_unchanged(file_index)

    def map_files[Result](
        self, function: Callable[[Any, str], Result], file_indices: Iterable[int], peek: bool = False
    ) -> Iterator[Result]:
        for file_index in file_indices:
            with self.open_file(file_index, peek) as stream:
                result = function(stream, self.names[file_index])
            yield result

    def _check_unchanged(self, file_index: int) -> None:
        status = os.stat(self.paths[file_index])
        fingerprint = status.st_ino, status.st_size, status.st_mtime_ns
        if self._fingerprints.setdefault(file_index, fingerprint) != fingerprint:
            raise SofiaError(
                f"{self.names[file_index]}: the file changed between two read passes; expected a constant input"
            )

    def _get_total_bytes(self) -> int | None:
        is_uncompressed = all(os.path.isfile(path) and not path.endswith(COMPRESSIONS) for path in self.paths)
        return sum(map(os.path.getsize, self.paths)) if is_uncompressed and not self.schema else None
