"""The `InputFormat` interface, which splits a file into blocks and decodes a block into rows.

Block j of a text file is the lines that start in bytes jB to (j + 1)B, where B is `BLOCK_BYTES`, however they arrive.
The last bits of a matrix product depend on a row's neighbours, so fixed blocks make results reproducible.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sofia_py.io.formats.libsvm_parser import ParsedLibsvm
from sofia_py.io.formats.libsvm_writer import split_lines
from sofia_py.io.formats.number_text import PADDING
from sofia_py.io.formats.precision import ExactRange
from sofia_py.io.read_options import ReadOptions
from sofia_py.rows.block import FILE_INDEX_SHIFT, Rows
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.progress import log

SETTINGS_PREFIX = b"# sofia-py model "  # Starts the line in which a file of centres stores the rest of its model.
BLOCK_BYTES = 1 << 20
MAX_LINE_BYTES = 1 << 28

LogMessages = list[tuple[bool, str]]  # Pairs of (is_warning, message) about a file.

_DATA_LINE = re.compile(rb"(?m)^(?:\xef\xbb\xbf)?+[ \t\r]*[^\s#]")  # A line that is neither blank nor a comment.


@dataclass(frozen=True)
class Block:
    """An undecoded part of the file `names[file_index]`, which starts at `offset`."""

    names: tuple[str, ...]
    file_index: int
    offset: int
    data: Any  # Text ends with the parser's PADDING. None for a block that only carries log messages.
    byte_count: int = 0  # The number of bytes of the file that the block covers.
    is_file_start: bool = False  # Whether no row of the file precedes the block.
    log_messages: LogMessages = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[self.file_index]

    @property
    def position(self) -> int:
        """The file index and the offset, packed as in `Rows.positions`."""
        return self.file_index << FILE_INDEX_SHIFT | self.offset


@dataclass(frozen=True)
class DecodedBlock:
    """A block's rows, with line numbers relative to the block's start."""

    rows: Rows
    line_count: int
    row_errors: list[tuple[int, str]] = field(default_factory=list)  # The line and reason of each bad row.
    parsed: ParsedLibsvm | None = None
    exact_ranges: dict[int, ExactRange] = field(default_factory=dict)  # Set if `ReadOptions.validates_precision`.


class InputFormat(ABC):
    is_splittable = False  # Whether `split_text_blocks` can start at any offset, so that workers can share a file.

    @abstractmethod
    def split_blocks(
        self, stream: Any, names: tuple[str, ...], file_index: int, options: ReadOptions
    ) -> Iterator[Block]:
        """Yield the file's blocks. This runs on one thread, so leave as much work as possible to `decode_block`."""

    @abstractmethod
    def decode_block(self, block: Block, options: ReadOptions) -> DecodedBlock:
        """Return the block's rows, with a placeholder for each bad row."""

    def refine_format(self, block: Block) -> InputFormat:
        """Return the file's format, given its first block, which shows more than its magic bytes did."""
        return self


def split_text_blocks(
    stream: Any,
    names: tuple[str, ...],
    file_index: int,
    options: ReadOptions,
    start: int = 0,
    stop: int = 1 << FILE_INDEX_SHIFT,
) -> Iterator[Block]:
    """Yield the blocks of lines that start in the byte range [start, stop). `start` must be a block's start."""
    offset, lines_to_skip = start, 0 if start else options.skip_lines
    is_file_start = not start
    while offset < stop:
        read_size = BLOCK_BYTES - offset % BLOCK_BYTES
        if options.line_buffered:  # Read only the complete lines that have already arrived.
            read_size = stream.peek(1).rfind(b"\n") + 1 or 1
        # The extra capacity holds the rest of the last line without a reallocation.
        data = bytearray(read_size + read_size // 8)
        del data[stream.readinto(memoryview(data)[:read_size]) :]
        if not data:
            return
        if not data.endswith(b"\n"):
            data += read_rest_of_line(stream, names[file_index], offset + data.rfind(b"\n") + 1)
        byte_count = len(data)
        if not offset and data.find(b"\n", 0, -1) < 0 and b"\r" in data.rstrip(b"\r\n"):
            data = data.replace(b"\r", b"\n")  # The file has classic Mac OS line endings.
        if lines_to_skip:
            terminated = data if data.endswith(b"\n") else data + b"\n"
            *skipped, data = terminated.split(b"\n", min(lines_to_skip, byte_count))
            data[:0] = b"".join(b" " * len(line) + b"\n" for line in skipped)
            lines_to_skip -= len(skipped)
        next_is_file_start = is_file_start and not _DATA_LINE.search(data)
        data += PADDING
        yield Block(names, file_index, offset, data, len(data) - len(PADDING), is_file_start)
        offset, is_file_start = offset + byte_count, next_is_file_start


def attach_original_lines(rows: Rows, block: Block, options: ReadOptions) -> Rows:
    """Return a row for each line of a text block, with `original_lines` set.

    Blank lines and comments become placeholders, to keep their position. Bad and skipped lines have an empty original.
    """
    ends_in_newline = block.data[block.byte_count - 1 : block.byte_count] == b"\n"  # If not, the padding gives one.
    originals = split_lines(np.frombuffer(block.data, np.uint8)[: block.byte_count + (not ends_in_newline)])
    is_copied = np.arange(len(originals)) >= (0 if block.offset else options.skip_lines)
    is_copied[rows.line_numbers[rows.is_placeholder] - 1] = False
    if len(originals) > len(rows):
        rows = rows.insert_placeholders(rows.line_numbers - 1, len(originals))
    return replace(rows, original_lines=originals.apply_mask(is_copied))


def read_rest_of_line(stream: Any, name: str, line_start: int) -> bytes:
    """Return the bytes up to and including the next newline. `line_start` is the line's offset, for errors."""
    chunks = [stream.readline(BLOCK_BYTES)]
    while chunks[-1] and not chunks[-1].endswith(b"\n"):
        if len(chunks) * BLOCK_BYTES >= MAX_LINE_BYTES:
            limit = f"{MAX_LINE_BYTES >> 20} MiB"
            raise SofiaError(f"{name}: the line that starts at byte {line_start} exceeds the limit of {limit}")
        chunks.append(stream.readline(BLOCK_BYTES))
    return b"".join(chunks)


def iter_model_lines(stream: Any, name: str) -> Iterator[bytes]:
    """Yield the lines of a text model."""
    for block in split_text_blocks(stream, (name,), 0, ReadOptions()):
        yield from bytes(block.data[: block.byte_count]).splitlines()
        check_final_newline(block)


def check_final_newline(block: Block) -> None:
    """Warn of a missing final newline, which is the only sign that a text model was truncated within a number."""
    if isinstance(block.data, bytearray) and block.data[: block.byte_count].rpartition(b"\n")[2].strip():
        log.warning("%s: the last line has no newline, so the model may be truncated", block.name)
