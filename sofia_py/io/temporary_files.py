"""Temporary files: atomic replacement of output files, and spooling of pipes so that they can be read again."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from sofia_py.runtime.errors import SofiaError

_pending_files: ContextVar[list[_PendingFile] | None] = ContextVar("pending_files", default=None)


@contextmanager
def open_transaction() -> Iterator[list[_PendingFile]]:
    """Replace all the files that are written in this context together at its end, or none. Yield their list."""
    if (pending_files := _pending_files.get()) is not None:  # An enclosing context will replace the files.
        yield pending_files
        return
    token = _pending_files.set(pending_files := [])
    try:
        yield pending_files
        for pending_file in pending_files:
            pending_file.close()
        with ExitStack() as undo:
            for pending_file in pending_files:
                pending_file.replace_target(undo)
            undo.pop_all()
    finally:
        _pending_files.reset(token)
        for pending_file in pending_files:
            pending_file.discard_files()


@contextmanager
def open_atomic_file(path: str) -> Iterator[int]:
    """Yield the descriptor of a temporary file that replaces `path` when the outermost transaction ends."""
    with open_transaction() as pending_files:
        pending_file = _PendingFile(path)
        try:
            yield pending_file.open()
        except BaseException:
            pending_file.discard_files()
            raise
        pending_files.append(pending_file)


@contextmanager
def set_error_filename(name: Any) -> Iterator[None]:
    """Set `name`, the path as the user wrote it, as the file name of any `OSError`."""
    try:
        yield
    except OSError as error:
        error.filename = name
        raise


class _PendingFile:
    """A temporary file that will replace `path`."""

    def __init__(self, path: str) -> None:
        self.path, self.target = path, os.path.realpath(path)  # A symbolic link stays a link.
        self.directory, name = os.path.split(self.target)
        stem = os.path.join(self.directory, f".{name[:60]}.{os.urandom(4).hex()}")
        self.name, self.backup_path = f"{stem}.part", f"{stem}.old"
        self.file: Any = None

    def open(self) -> int:
        with set_error_filename(self.path):
            self.file = _open_anonymous_file(self.directory) or io.FileIO(self.name, "x")
            with suppress(FileNotFoundError):
                open(self.target, "r+b").close()  # Fail if the target is read-only.
                os.fchmod(self.file.fileno(), stat.S_IMODE(os.stat(self.target).st_mode))
        return self.file.fileno()

    def close(self) -> None:
        """Link and close the file. Either step can fail on a full disk, so both precede any replacement."""
        with set_error_filename(self.path):
            if self.file.name != self.name:
                # `link` follows the symbolic link in /proc only if it receives a directory descriptor.
                os.link(f"/proc/self/fd/{self.file.fileno()}", self.name, src_dir_fd=self.file.fileno())
            self.file.close()

    def replace_target(self, undo: ExitStack) -> None:
        """Rename the file to its target, and add a rollback to `undo`: a later rename can fail, as on a mount point."""
        is_new = not os.path.exists(self.target)
        with suppress(OSError):  # Some file systems have no hard links.
            os.link(self.target, self.backup_path)
        with set_error_filename(self.path):
            os.replace(self.name, self.target)
        undo.callback(self._restore_target, is_new)

    def _restore_target(self, is_new: bool) -> None:
        with suppress(OSError):
            if is_new:
                os.unlink(self.target)
            else:
                os.replace(self.backup_path, self.target)

    def discard_files(self) -> None:
        if self.file:
            with suppress(OSError):
                self.file.close()
        for name in self.name, self.backup_path:
            with suppress(OSError):
                os.unlink(name)


def _open_anonymous_file(directory: str) -> io.FileIO | None:
    """Return an `O_TMPFILE` file, which not even SIGKILL leaves on disk, or None if that is unsupported."""
    with suppress(AttributeError, OSError):
        os.stat("/proc/self/fd")
        return io.FileIO(os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o666), "w")
    return None


@contextmanager
def open_seekable(stream: Any, name: str) -> Iterator[Any]:
    """Yield the rest of `stream` as a file with fast seeks. A pipe or a compressed file is copied for that."""
    if isinstance(getattr(stream, "raw", None), io.FileIO) and stream.seekable():
        yield stream
        return
    with PipeSpool(stream, name).spool_all() as copy:
        copy.seek(0)
        yield copy


@contextmanager
def use_temporary_directory(contents: str) -> Iterator[str]:
    """Yield TMPDIR, and name it in any `OSError`. `tempfile` would silently skip a TMPDIR that is unusable."""
    directory = os.environ.get("TMPDIR") or "/tmp"
    try:
        yield directory
    except OSError as error:
        raise SofiaError(f"{directory}: {error.strerror} while writing {contents}; set TMPDIR") from None


def is_pipe(path: str) -> bool:
    """Return whether `path` is a pipe or a device, which cannot be reopened from its start."""
    return path == "-" or not os.path.isfile(path) or path.startswith(("/dev/std", "/dev/fd/"))


class PipeSpool(io.RawIOBase):
    """A pipe that can be read again. A peek at its start is buffered in memory, and a full pass in a temporary file."""

    def __init__(self, pipe: Any, name: str) -> None:
        self.pipe, self.name, self.is_recording = pipe, name, True
        self.spool_file: Any = io.BytesIO()

    def open_from_start(self, record: bool, peek: bool = False) -> Any:
        """Return a stream from the pipe's start. Without `record` or `peek`, it cannot be opened again."""
        if not self.is_recording:
            raise SofiaError(f"{self.name}: a pipe cannot be read twice; pass a regular file")
        if record and not peek and isinstance(self.spool_file, io.BytesIO):
            from tempfile import TemporaryFile

            peeked = self.spool_file.getvalue()
            with use_temporary_directory(f"a copy of {self.name}") as directory:
                self.spool_file = TemporaryFile(buffering=0, dir=directory)  # noqa: SIM115
            self._append_to_spool(memoryview(peeked))
        self.is_recording = record or peek
        self.spool_file.seek(0)
        return io.BufferedReader(self, 1 << 16)

    def spool_all(self) -> Any:
        """Return a seekable file of all the pipe's bytes."""
        stream = self.open_from_start(record=True)
        while stream.read(1 << 20):
            pass
        return self.spool_file

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        """Leave the pipe open, because the next pass needs it."""

    def readinto(self, buffer: Any) -> int:
        if not (count := self.spool_file.readinto(buffer)):
            count = self.pipe.readinto(buffer)
            if self.is_recording:
                self._append_to_spool(memoryview(buffer)[:count])
        return count

    def _append_to_spool(self, data: memoryview) -> None:
        with use_temporary_directory(f"a copy of {self.name}"):
            while data:
                data = data[self.spool_file.write(data) :]
