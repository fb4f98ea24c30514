"""Reporting of parse errors. Blocks are parsed independently, so line numbers are resolved here, in block order."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sofia_py.io.formats.base import Block, DecodedBlock, InputFormat, LogMessages
from sofia_py.io.formats.precision import ExactRange, validate_distinct_labels, validate_float32_resolution
from sofia_py.io.read_options import ReadOptions
from sofia_py.runtime.errors import LineError, SettingError, SofiaError, mark_setting
from sofia_py.runtime.progress import log


@dataclass
class BlockStatus:
    """The outcome of parsing one block. Line numbers are relative to the block's start."""

    file_index: int
    name: str
    byte_count: int
    line_count: int = 0
    row_errors: list[tuple[int, str]] = field(default_factory=list)  # The line and reason of each bad row.
    error: LineError | None = None  # A fatal error, which `max_bad_rows` does not cover.
    log_messages: LogMessages = field(default_factory=list)
    declared_width: int = 0
    exact_ranges: dict[int, ExactRange] = field(default_factory=dict)


def process_block(
    options: ReadOptions, function: Callable[[DecodedBlock], Any], raw_block: tuple[InputFormat, Block]
) -> tuple[BlockStatus, Any]:
    """Decode a block. Return its status and `function(decoded)`, or None if it has no rows or a fatal error."""
    input_format, block = raw_block
    status = BlockStatus(block.file_index, block.name, block.byte_count, log_messages=block.log_messages)
    result = None
    if block.data is None:
        return status, None
    try:
        decoded = input_format.decode_block(block, options)
        status.line_count, status.row_errors = decoded.line_count, decoded.row_errors
        status.declared_width, status.exact_ranges = decoded.rows.declared_width, decoded.exact_ranges
        if options.validates_precision:
            validate_distinct_labels(decoded.rows)
        if options.namespaces and decoded.rows.vw_labels is None and not decoded.rows.is_placeholder.all():
            raise SettingError(
                f"{mark_setting('namespaces')} requires VW input, but {block.name} is not in VW's format"
            )
        result = function(decoded) if len(decoded.rows) else None
    except LineError as error:
        status.error = error
    return status, result


def flush_log_messages(messages: LogMessages, quiet: bool = False) -> None:
    """Log the messages unless `quiet`, and empty the list."""
    while messages:
        is_warning, message = messages.pop(0)
        if not quiet:
            (log.warning if is_warning else log.info)("%s", message)


class BadRowCounter:
    """Counts and logs the rows that cannot be parsed, and raises `LineError` beyond `max_bad_rows` of them."""

    def __init__(self, max_bad_rows: int, quiet: bool = False) -> None:
        self.max_bad_rows, self.quiet, self.bad_row_count = max_bad_rows, quiet, 0

    def record_errors(self, name: str, lines_before: int, row_errors: list[tuple[int, str]]) -> None:
        for line, reason in row_errors:
            self.bad_row_count += 1
            if self.bad_row_count > self.max_bad_rows:
                if self.max_bad_rows:
                    reason += f" (bad row {self.bad_row_count}; {mark_setting('max_bad_rows')} is {self.max_bad_rows})"
                raise LineError(name, lines_before + line, reason)
            if not self.quiet:
                log.warning("%s; row skipped", LineError(name, lines_before + line, reason).message)

    def log_total(self) -> None:
        if self.bad_row_count and not self.quiet:
            log.warning("skipped %d bad row%s", self.bad_row_count, "s" if self.bad_row_count > 1 else "")


class ParseErrorTracker(BadRowCounter):
    """Receives block statuses in order, to number their lines and to validate widths and ranges across blocks."""

    def __init__(self, max_bad_rows: int, quiet: bool = False) -> None:
        super().__init__(max_bad_rows, quiet)
        self.line_counts = Counter[int]()  # The number of lines read so far, by file index.
        self.first_matrix: BlockStatus | None = None
        self.exact_ranges: dict[int, ExactRange] = {}

    def record_block(self, status: BlockStatus) -> int:
        """Report the block's errors and log messages. Return the number of lines before it in its file."""
        lines_before, error = self.line_counts[status.file_index], status.error
        flush_log_messages(status.log_messages[:], self.quiet)
        if status.declared_width:
            first = self.first_matrix = self.first_matrix or status
            if status.declared_width != first.declared_width:
                widths = f"{status.declared_width} columns, but {first.name} has {first.declared_width}"
                raise SofiaError(f"{status.name}: the matrix has {widths}")
        row_errors = [(line, reason) for line, reason in status.row_errors if not error or line < error.line_number]
        self.record_errors(status.name, lines_before, row_errors)
        if error:
            raise LineError(error.file_name, lines_before + error.line_number, error.reason)
        self.line_counts[status.file_index] += status.line_count
        for feature, exact_range in status.exact_ranges.items():
            self.exact_ranges[feature] = self.exact_ranges.get(feature, exact_range) | exact_range
        return lines_before

    def finish_pass(self, name: str) -> None:
        """Log the number of bad rows, and validate the feature ranges of the entire input `name`."""
        self.log_total()
        validate_float32_resolution(self.exact_ranges, name)
