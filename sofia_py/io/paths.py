"""Paths as inputs and outputs: `-`, compression, devices, regular files and directories of part files."""

import fcntl
import io
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import IO, Any
from urllib.parse import unquote

from sofia_py.io.temporary_files import open_atomic_file, set_error_filename
from sofia_py.runtime.errors import SettingError, SofiaError

COMPRESSIONS = ("gz", "bz2", "xz", "zst")
# The dtype of the values in a binary vector file, by extension.
VECTOR_DTYPES = {"fvecs": "<f4", "bvecs": "u1", "fbin": "<f4", "f16bin": "<f2", "u8bin": "u1", "i8bin": "i1"}

_CODEC_MODULES = ("zlib", "isal", "isal_zlib", "igzip_lib", "zlib_ng", "_lzma", "compression", "_zstd")

# Documentation, checksums, and the metadata that data set writers put beside their shards.
_NON_DATA_NAME = re.compile(
    r"(?i)(?:readme|licen[cs]e|notes?)(?:\.(?:txt|rst|html))?|.*\.(?:md|crc|ya?ml|toml)|.*_\$folder\$|thumbs\.db"
    r"|manifest|_?(?:manifest|meta|metadata|schema|config|state|info|dataset_infos?)\.json"
)
_EXTENSION = re.compile(r"(?s).*?(?:\.(?!gz$|bz2$|xz$|zst$)([a-z]\w*))?(?:\.(?:gz|bz2|xz|zst))?$")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def get_display_name(path: str) -> str:
    """Return the name of an input for messages."""
    return "<stdin>" if path == "-" else path


def get_extension(path: str) -> str:
    """Return the lower-case extension, ignoring any compression suffix: `libsvm` for `a.libsvm.gz`."""
    stem = path.rpartition(".")[0] if get_compression(path) else path
    return os.path.splitext(stem)[1][1:].lower()


def get_compression(path: str) -> str | None:
    """Return the compression suffix of `path`, or None."""
    return next((name for name in COMPRESSIONS if path.endswith(f".{name}")), None)


def list_input_files(path: str) -> list[str]:
    """Return the data files in the directory `path`, as Spark or Dask write them, or `[path]` if it is no directory."""
    if path == "-" or not os.path.isdir(path):
        return [path]

    def raise_error(error: OSError) -> None:
        raise error

    relative_paths = []
    for directory, subdirectories, names in os.walk(path, onerror=raise_error, followlinks=True):
        relative_paths += [os.path.relpath(os.path.join(directory, name), path) for name in names]
        subdirectories[:] = [name for name in subdirectories if not _is_hidden(name) or name == "_delta_log"]
    return [os.path.join(path, name) for name in select_data_files(relative_paths, path)]


def select_data_files(paths: Iterable[str], directory: str) -> list[str]:
    """Return the data files among `paths`, which are relative to `directory`, in natural order: part.2, part.10."""
    by_extension, underscored = dict[str, list[str]](), list[str]()
    for path in paths:
        *parents, name = path.split("/")
        if "_delta_log" in parents:
            raise SofiaError(f"{directory}: a Delta table directory also contains deleted rows; export it as Parquet")
        if any(map(_is_hidden, parents)) or name.startswith(".") or _NON_DATA_NAME.fullmatch(name):
            continue
        if _is_hidden(name):
            underscored.append(path)
        else:
            by_extension.setdefault(_get_format_extension(name), []).append(path)
    if not by_extension:
        raise SofiaError(f"{directory}: the directory contains no data files")
    if len(by_extension) > 1:
        examples = " and ".join(sorted(map(min, by_extension.values()))[:2])
        raise SofiaError(f"{directory}: the directory mixes file formats, such as {examples}; pass the files instead")
    [(extension, data_paths)] = by_extension.items()
    for path in underscored:
        if extension and _get_format_extension(path) == extension:
            raise SofiaError(f"{directory}: {path} may be data or a job's temporary file; pass the files instead")
    return sorted(data_paths, key=_get_natural_sort_key)


def _get_format_extension(path: str) -> str:
    """Return the extension without shard numbers or compression, and `json` for every name of JSON lines."""
    extension = _EXTENSION.findall(os.path.basename(path).lower())[0]
    return "json" if extension in ("jsonl", "ndjson") else extension


def parse_hive_partitions(path: str) -> dict[str, str]:
    """Return the Hive partition values in `path`: {"region": "north"} for sales/region=north/part-0.parquet."""
    pairs = (directory.split("=", 1) for directory in path.split("/")[:-1] if "=" in directory)
    return {unquote(key): "" if value == _HIVE_NULL else unquote(value) for key, value in pairs if key}


def _is_hidden(name: str) -> bool:
    """Return whether `name` is a job's marker or temporary file. A partition key may also start with `_`."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _get_natural_sort_key(path: str) -> tuple[list[str | int], str]:
    return [int(run) if j % 2 else run for j, run in enumerate(re.split("([0-9]+)", path))], path


@contextmanager
def open_input(path: str) -> Iterator[Any]:
    """Yield a buffered, decompressed stream of the file. Read errors include its name."""
    with io.BufferedReader(open_raw(path), 1 << 16) as file, open_decompressed(file, get_display_name(path)) as stream:
        yield stream


def open_raw(path: str) -> io.FileIO:
    """Return an unbuffered stream of the file, or of standard input for `-`."""
    _enlarge_pipe_buffer(file := io.FileIO(0 if path == "-" else path, closefd=path != "-"))
    return file


@contextmanager
def open_decompressed(file: Any, name: str) -> Iterator[Any]:
    """Yield a decompressed stream of `file`, or `file` itself. Decompression errors become `SofiaError`."""
    try:
        first_byte = file.peek(1)[:1]
        # No compressed file starts like a libsvm row, and importing xopen takes a tenth of a small job's time.
        # A format that is detected by extension can start with any bytes, even a compression magic number.
        looks_uncompressed = first_byte in b"0123456789+-.?# " or get_extension(name) in VECTOR_DTYPES
        # Parquet compresses its own pages, and is then often named .parquet.gz.
        if (looks_uncompressed and not get_compression(name)) or file.peek(4).startswith(b"PAR1"):
            yield file
            return
        from xopen import xopen

        if not first_byte:
            raise EOFError  # The gzip module would accept a zero-length file.
        with xopen(file, "rb", threads=0) as stream:
            with suppress(AttributeError):
                # bz2 and lzma silently ignore a corrupt later stream as trailing data, and have no option for this.
                stream._buffer.raw._trailing_error = ()  # type: ignore[attr-defined]
            yield stream
    except Exception as error:  # Each decompressor has exceptions of its own.
        if isinstance(error, EOFError | OSError) or type(error).__module__.partition(".")[0] in _CODEC_MODULES:
            reason = "the compressed file is truncated" if isinstance(error, EOFError) else error
            raise SofiaError(f"{name}: cannot be read: {reason}") from None
        raise


def check_output_paths(inputs: Iterable[str | None], outputs: Sequence[str | None]) -> None:
    """Raise `SettingError` if an output is the same file as an input or as another output."""
    if outputs.count("-") > 1:
        raise SettingError(f"only one output can be standard output (-), got {outputs.count('-')}")
    roles = {
        _get_file_identity(path, 0): "an input"
        for input_path in inputs
        if input_path
        for path in _try_list_input_files(input_path)
    }
    for path in filter(None, outputs):
        identity = _get_file_identity(path, 1)
        if identity is not None and identity in roles:
            name = "standard output" if path == "-" else path
            raise SettingError(f"{name} is also {roles[identity]}; write to another file")
        roles[identity] = "another output"


def _try_list_input_files(path: str) -> list[str]:
    """Return the input's files, or [] on an error, which the reader reports later."""
    with suppress(SofiaError, OSError):
        return list_input_files(path)
    return []


def _get_file_identity(path: str, descriptor: int) -> object:
    try:
        status = os.stat(descriptor if path == "-" else path)
    except OSError:
        return os.path.realpath(path) if descriptor else None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


class _OutputFile(io.FileIO):
    """An unbuffered file that completes partial writes, and puts its name in errors.

    As closing has nothing to flush, a stalled consumer cannot delay Ctrl-C.
    """

    def write(self, data: Any) -> int:
        view = memoryview(data)
        remaining = view.cast("B") if view.nbytes else b""
        with set_error_filename(self.name):
            while remaining:
                remaining = remaining[os.write(self.fileno(), remaining) :]
        return view.nbytes


@contextmanager
def open_output(path: str, seekable: bool = False) -> Iterator[Any]:
    """Yield a binary stream, compressed as `path` specifies. A regular file is replaced only on success."""
    compression = get_compression(path)
    with _open_descriptor(path) as descriptor, _OutputFile(descriptor, "w", closefd=False) as file:
        file.name = name = "standard output" if path == "-" else path
        if seekable and (compression or not file.seekable() or fcntl.fcntl(file, fcntl.F_GETFL) & os.O_APPEND):
            raise SettingError(f"{name} cannot be used for .npy output, which requires an uncompressed, seekable file")
        _enlarge_pipe_buffer(file)
        with open_compressed(file, compression) as stream:
            yield stream


def open_compressed(file: IO[bytes], compression: Any) -> Any:
    """Return a context manager for a stream that compresses into `file`, or for `file` if `compression` is None."""
    if compression is None:
        return nullcontext(file)
    if compression != "zst":
        from xopen import xopen

        return xopen(file, "wb", threads=0, format=compression)
    from compression import zstd

    # xopen omits the checksum, without which a corrupt file can decode to wrong numbers.
    stream = zstd.open(file, "wb", options={zstd.CompressionParameter.checksum_flag: 1})
    stream.write(b"")  # Start a frame, which even an empty file needs.
    return io.BufferedWriter(stream)


@contextmanager
def _open_descriptor(path: str) -> Iterator[int]:
    is_special = os.path.exists(path) and not os.path.isfile(path)
    if path in ("-", "/dev/stdout"):
        yield 1
    elif is_special or path.startswith(("/dev/fd/", "/dev/stderr", "/proc/")) or not os.path.basename(path):
        with open(path, "ab", buffering=0) as file:
            yield file.fileno()
    else:
        with open_atomic_file(path) as descriptor:
            yield descriptor


def _enlarge_pipe_buffer(file: IO[bytes]) -> None:
    """Enlarge a pipe's buffer. With Linux's default of 64 KB, two busy processes block each other."""
    with suppress(AttributeError, OSError):
        fcntl.fcntl(file, fcntl.F_SETPIPE_SZ, 1 << 20)
