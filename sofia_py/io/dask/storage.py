"""File access on Dask workers, through fsspec, and the division of the inputs into splits of one task each.

Names are taken literally, metadata is never cached, and a driver's exceptions become one-line errors.
"""

import errno
import glob
import io
import re
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import fsspec

from sofia_py.io.formats.base import BLOCK_BYTES, Block, DecodedBlock, InputFormat, read_rest_of_line, split_text_blocks
from sofia_py.io.formats.detection import detect_file_format, split_file
from sofia_py.io.parse_errors import BlockStatus, process_block
from sofia_py.io.paths import open_decompressed, select_data_files
from sofia_py.io.read_options import ReadOptions
from sofia_py.runtime.errors import SofiaError

_READ_AHEAD_BYTES = 1 << 22  # Half a split. By default s3fs would fetch 50 MB for each split.
_SOCKET_TIMEOUT_SECONDS = 60
# Metadata keys that change with a file's contents. Others, such as a signed URL, can change independently.
_VERSION_KEY = re.compile("etag|content-md5|digest|generation|crc|created|mtime|modify|last.?modified|modificationtime")
_PERMANENT_ERRORS = FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError
_PERMANENT_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENAMETOOLONG, errno.EINVAL, errno.ELOOP

# The splits depend only on the input, so a rerun on other workers computes the same ones.
_MIN_SPLIT_BLOCKS = 8
_MAX_SPLITS = 20_000  # A larger input gets larger splits, so that the scheduler is not overloaded.


class MissingFileError(SofiaError):
    """The file does not exist."""


class TransientStorageError(SofiaError):
    """A storage failure that may succeed on a retry."""


class StoragePath:
    """A path or URL, in which no character is special."""

    def __init__(self, url: str) -> None:
        self.url, self.is_http = url, url.startswith(("http://", "https://"))
        with self.translate_errors():
            self.filesystem, self.path = self._resolve_filesystem()
            self.filesystem.invalidate_cache()  # A worker outlives a job, and would reuse stale listings.

    def _resolve_filesystem(self) -> tuple[Any, str]:
        if "://" not in self.url:
            return fsspec.filesystem("file"), self.url
        if not self.is_http:
            return fsspec.url_to_fs(self.url)
        from aiohttp import ClientTimeout

        # The default timeout limits the entire download to five minutes.
        timeout = ClientTimeout(sock_connect=_SOCKET_TIMEOUT_SECONDS, sock_read=_SOCKET_TIMEOUT_SECONDS)
        return fsspec.filesystem("http", timeout=timeout), self.url

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert a driver's exceptions to `SofiaError`, since not all of them can be pickled for the client."""
        try:
            yield
        except SofiaError, MemoryError:
            raise
        except Exception as error:
            # Over HTTP, fsspec reports any failure as a missing file.
            is_masked = self.is_http and isinstance(error, FileNotFoundError)
            raise _translate_error(self.url, (is_masked and error.__cause__) or error) from None

    def get_metadata(self, path: str | None = None) -> dict[str, Any]:
        """Return a path's metadata, or {} if it is missing. fsspec's `exists` also returns False on an outage."""
        with suppress(MissingFileError), self.translate_errors():
            return {name.lower(): value for name, value in self.filesystem.info(path or self.path).items()}
        return {}

    def open(self, path: str | None = None, mode: str = "rb") -> _StorageFile:
        """Return this path opened for reading or, with another `mode`, `path` opened for writing."""
        with self.translate_errors():
            if mode != "rb":
                return _StorageFile(self, self.filesystem.open(path, mode), False)
            if not self.is_http:
                return _StorageFile(self, self.filesystem.open(self.path, block_size=_READ_AHEAD_BYTES), True)
            with suppress(ValueError):
                file = self.filesystem.open(self.path, block_size=_READ_AHEAD_BYTES)
                file.seek(max((file.size or 0) - 1, 1))
                file.read(1)  # This fails without range requests, and the file is then streamed.
                file.seek(0)
                return _StorageFile(self, file, True)
            return _StorageFile(self, self.filesystem.open(self.path, block_size=0), False)

    def move_file(self, source: str, destination: str) -> None:
        with self.translate_errors():
            if glob.has_magic(source) and not getattr(self.filesystem, "local_file", False):  # `mv` would expand it.
                self.filesystem.cp_file(source, destination)
                self.filesystem.rm_file(source)
            else:
                self.filesystem.mv(source, destination)

    def expand_glob(self) -> list[str]:
        """Return the matching files, as a shell would. A leading directory that exists is taken literally."""
        if kind := self.get_metadata().get("type"):
            if kind != "directory":
                return [self.url]
            with self.translate_errors():
                relative_paths = [name[len(self.path.rstrip("/")) + 1 :] for name in self.filesystem.find(self.path)]
            return [f"{self.url.rstrip('/')}/{name}" for name in select_data_files(relative_paths, self.url)]
        components, literal_count = self.path.split("/"), 0
        for component in components[:-1]:
            if glob.has_magic(component) and not self.get_metadata("/".join(components[: literal_count + 1])):
                break
            literal_count += 1
        pattern, matches = components[literal_count:], []
        if glob.has_magic("".join(pattern)):
            with self.translate_errors():
                matches = self.filesystem.glob("/".join([*map(glob.escape, components[:literal_count]), *pattern]))
        matches = sorted(name for name in matches if not _is_hidden(name.split("/")[literal_count:], pattern))
        if not matches:
            raise MissingFileError(f"{self.url}: No such file or directory on the workers")
        return [self.filesystem.unstrip_protocol(name) if "://" in self.url else name for name in matches]


def get_file_fingerprint(metadata: dict[str, Any]) -> tuple[str, ...]:
    """Return the file's size and version metadata. Some web servers report only the size."""
    versions = [str(metadata[key]) for key in sorted(metadata) if _VERSION_KEY.fullmatch(key) and metadata[key]]
    return str(metadata.get("size")), *versions


def _is_hidden(components: list[str], pattern: list[str]) -> bool:
    """Return whether a component has a leading dot and, as in a shell, matches no pattern that has one."""
    dot_patterns = [component for component in pattern if component.startswith(".")]
    dot_names = [name for name in components if name.startswith(".")]
    return not all(any(fnmatchcase(name, dot_pattern) for dot_pattern in dot_patterns) for name in dot_names)


class _StorageFile(io.RawIOBase):
    """An open file that translates storage failures, so that no decoder mistakes them for corrupt data."""

    def __init__(self, storage_path: StoragePath, file: Any, is_seekable: bool) -> None:
        self.storage_path, self.file, self.is_seekable = storage_path, file, is_seekable

    def readable(self) -> bool:
        return self.file.readable()

    def writable(self) -> bool:
        return self.file.writable()

    def seekable(self) -> bool:
        return self.is_seekable

    def tell(self) -> int:
        return self.file.tell()

    def seek(self, offset: int, whence: int = 0) -> int:
        with self.storage_path.translate_errors():
            return self.file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with self.storage_path.translate_errors():
            data = self.file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        with self.storage_path.translate_errors():
            return self.file.write(memoryview(data))

    def close(self) -> None:
        super().close()
        with self.storage_path.translate_errors():
            self.file.close()


def describe_certificate_error(error: BaseException | None) -> str | None:
    """Return a message for the TLS verification failure that caused `error`, or None."""
    while error is not None:
        if isinstance(error, ssl.SSLCertVerificationError) and hasattr(error, "verify_message"):
            return f"the server's TLS certificate is not trusted ({error.verify_message})"
        error = error.__cause__ or error.__context__
    return None


def _translate_error(url: str, error: BaseException) -> SofiaError:
    status = getattr(error, "status", None)  # HTTP errors have one.
    reason = " ".join(str(getattr(error, "strerror", None) or error).split())[:200] or type(error).__name__
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return MissingFileError(f"{url}: No such file or directory on the workers")
    if isinstance(error, ImportError):
        return SofiaError(f"{url}: the storage driver is not installed on the workers: {reason}")
    if isinstance(error, NotImplementedError):
        return SofiaError(f"{url}: this protocol does not support writing")
    if message := describe_certificate_error(error):
        return SofiaError(f"{url}: {message}")
    if isinstance(status, int):
        error_class = TransientStorageError if status >= 500 or status in (408, 429) else SofiaError
        return error_class(f"{url}: the server returned HTTP {status} {getattr(error, 'message', '')}".strip())
    if isinstance(error, (ValueError, *_PERMANENT_ERRORS)) or getattr(error, "errno", 0) in _PERMANENT_ERRNOS:
        return SofiaError(f"{url}: {reason}")
    return TransientStorageError(f"{url}: {reason}")


@dataclass(frozen=True)
class InputSplit:
    """The lines of a file that start in the byte range [start, stop)."""

    file_index: int
    name: str
    fingerprint: tuple[str, ...]
    start: int = 0
    stop: int | None = None  # None means an entire file that cannot be split.


def plan_splits(patterns: Sequence[str], options: ReadOptions) -> list[InputSplit]:
    """Return the splits of all files that match `patterns`, in input order."""
    names = [name for pattern in patterns for name in StoragePath(pattern).expand_glob()]
    metadata = [StoragePath(name).get_metadata() for name in names]
    sizes = [file_metadata.get("size") or 0 for file_metadata in metadata]
    split_bytes = BLOCK_BYTES * max(_MIN_SPLIT_BLOCKS, sum(sizes) // (BLOCK_BYTES * _MAX_SPLITS))
    splits = []
    for file_index, (name, size) in enumerate(zip(names, sizes)):
        unsplit = InputSplit(file_index, name, get_file_fingerprint(metadata[file_index]))
        if metadata[file_index].get("type") == "directory":
            raise SofiaError(f"{name}: Is a directory")
        if size > split_bytes and _is_splittable(name, options):
            splits += [replace(unsplit, start=start, stop=start + split_bytes) for start in range(0, size, split_bytes)]
        else:
            splits.append(unsplit)
    return splits


@contextmanager
def _open_stream(name: str) -> Iterator[tuple[Any, bool]]:
    """Yield the file's decompressed stream, and whether it supports random access."""
    with io.BufferedReader(StoragePath(name).open(), 1 << 16) as file, open_decompressed(file, name) as stream:
        yield stream, stream is file and file.seekable()


@contextmanager
def _check_unchanged(split: InputSplit) -> Iterator[None]:
    """On exit, raise `SofiaError` if the split's file has changed. That error replaces any other, which it explains."""
    try:
        yield
    finally:
        if get_file_fingerprint(StoragePath(split.name).get_metadata()) != split.fingerprint:
            raise SofiaError(f"{split.name}: the file changed during the job, or differs between workers")


def _is_splittable(name: str, options: ReadOptions) -> bool:
    """Return whether the file is uncompressed text whose skipped lines all lie in its first block."""
    with _open_stream(name) as (stream, is_seekable):
        if not is_seekable or not detect_file_format(stream, name).is_splittable or options.needs_row_indices:
            return False
        return not options.skip_lines or stream.read(BLOCK_BYTES).count(b"\n") >= options.skip_lines


def _iter_blocks(
    split: InputSplit, names: tuple[str, ...], options: ReadOptions
) -> Iterator[tuple[InputFormat, Block]]:
    with _open_stream(split.name) as (stream, _):
        if split.stop is None:
            yield from split_file(stream, names, split.file_index, options)
            return
        input_format, _ = next(split_file(stream, names, split.file_index, options))  # Detect it at the file's start.
        stream.seek(0)
        if split.start:  # The line that contains the preceding byte belongs to an earlier split.
            read_rest_of_line(stream, split.name, stream.seek(split.start - 1))
        for block in split_text_blocks(stream, names, split.file_index, options, stream.tell(), split.stop):
            yield input_format, block


def apply_to_file(function: Callable[[Any, str], Any], split: InputSplit) -> Any:
    """Return `function(stream, name)` for the split's file."""
    with _check_unchanged(split), _open_stream(split.name) as (stream, _):
        return function(stream, split.name)


@dataclass(frozen=True)
class SplitReader:
    names: tuple[str, ...]
    read_options: ReadOptions

    def read_split(
        self, split: InputSplit, function: Callable[[DecodedBlock], Any]
    ) -> tuple[list[BlockStatus], list[Any], bool]:
        """Return each block's status, each block's result, and whether the split was read without a fatal error."""
        statuses, results, bad_row_count = [], [], 0
        with _check_unchanged(split):
            for block in _iter_blocks(split, self.names, self.read_options):
                status, result = process_block(self.read_options, function, block)
                statuses.append(status)
                results.append(result)
                bad_row_count += len(status.row_errors)
                if status.error or bad_row_count > self.read_options.max_bad_rows:
                    return statuses, results, False
        return statuses, results, True
