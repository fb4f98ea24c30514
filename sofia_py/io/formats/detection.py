"""Detection of a file's format from its extension, its magic bytes and its first lines."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from sofia_py.io.formats.base import Block, InputFormat
from sofia_py.io.formats.libsvm_parser import BAD_LABEL, STATE, ParsedLibsvm
from sofia_py.io.formats.number_text import PADDING
from sofia_py.io.paths import VECTOR_DTYPES, get_extension
from sofia_py.io.read_options import ReadOptions
from sofia_py.runtime.registry import Registry

# The first format whose magic bytes match applies. Text is libsvm, unless its first row is in VW's format.
INPUT_FORMATS = Registry(
    __package__, {"\x93NUMPY": "binary_matrices.NpyFormat", "PK\3\4": "npz.NpzFormat", "": "text_readers.LibsvmFormat"}
)
# These formats have no magic bytes, so the extension identifies them.
_FORMATS_BY_EXTENSION = Registry(
    __package__,
    {name: "binary_matrices.VecsFormat" if "vecs" in name else "binary_matrices.BinFormat" for name in VECTOR_DTYPES},
)

_NUMBER = rb"[-+]?[.\d]++(?:[eE][-+]?\d+)?"
# A token of a label: a number, a list of numbers, a cost, or a keyword of VW's multi-line examples.
_LABEL = rb"(?:%s(?:[:,]%s)*+|shared|action|slot|ccb|slates|ca)[ \t]++" % (_NUMBER, _NUMBER)
_VW_LINE = re.compile(
    rb"""(?x) (?! \|.*\|\s*$ )  # A table in Markdown has a bar at both ends.
    (?: (?:%(label)s)*+ (?:'[^\s|]*[ \t]*)? \|  # The bar follows a label, a quoted tag or nothing.
      | (?:%(label)s)++ [^\s|\#]+ \|[^\s|]*[ \t]+[^\s|]  # A bare tag touches the bar.
      | [^|,;\t\#]* [ ]\|[^\s|]+[ ]  # Whatever the label, a namespace touches the bar.
      | [^\s|,;\#]+ [ ]?\|[^\s|]*[ \t]+[^\s|:\d][^\s|:]*:[-+.\d]  # A word, and then a feature with a value.
    )"""
    % {b"label": _LABEL}
)
_MAX_LINES, _MAX_LINE_BYTES = 30, 4096  # How much of a file is examined.


def is_vw_text(text: bytes | bytearray, is_named_vw: bool = False) -> bool:
    """Return whether the first line with features is in VW's format. With `is_named_vw`, any line with a bar is."""
    for match in islice(re.finditer(rb"[^\r\n]+", text), _MAX_LINES):
        line = bytes(match[0][:_MAX_LINE_BYTES]).removeprefix(b"\xef\xbb\xbf").lstrip()
        if b"\0" in line:
            return False
        content = line.partition(b"#")[0]
        if _VW_LINE.match(line) or b"|" in content:
            return is_named_vw or bool(_VW_LINE.match(line))
        if re.search(rb"\d:\s*[-+.\d]", content):
            return False
    return False


def detect_format_by_magic(stream: Any, formats: Registry = INPUT_FORMATS) -> Any:
    """Return the first class in `formats` whose key matches the start of `stream`."""
    head = stream.peek(1)[:16].decode("latin-1") or " "  # A pipe may have delivered only a byte or two.
    return next(formats[magic] for magic in formats.names if magic.startswith(head[: len(magic)]))


def detect_file_format(stream: Any, name: str) -> InputFormat:
    """Return the file's format, by its extension or else its magic bytes."""
    if (extension := get_extension(name)) in _FORMATS_BY_EXTENSION.names:
        return _FORMATS_BY_EXTENSION[extension]()
    return detect_format_by_magic(stream)()


def detect_model_format(stream: Any, path: str) -> str:
    """Return the format of a model file: "archive", "rows" for `.npy` or libsvm, or "dense_text"."""
    prefix = stream.peek(1 << 16)
    if prefix.startswith(b"PK"):
        return "archive"
    content = re.sub(rb"#.*", b"", prefix)
    # The C++ tool writes dense text under any name, so the extension decides only if each line is one number.
    is_libsvm = b":" in content or (get_extension(path) == "libsvm" and not re.search(rb"\S[ \t]+\S", content))
    return "rows" if prefix.startswith(b"\x93NUMPY") or is_libsvm else "dense_text"


def split_file(
    stream: Any, names: tuple[str, ...], file_index: int, options: ReadOptions
) -> Iterator[tuple[InputFormat, Block]]:
    """Yield each block of a file, with the format that decodes it."""
    input_format = options.format or detect_file_format(stream, names[file_index])
    for block in input_format.split_blocks(stream, names, file_index, options):
        input_format = input_format.refine_format(block) if block.is_file_start else input_format
        yield input_format, block


def diagnose_wrong_format(parsed: ParsedLibsvm) -> str | None:
    """If a file's first block is not libsvm, return a message that names its format and the conversion. Else None."""
    states = parsed.records[:, STATE]
    if len(parsed.features.values) and states[0] < BAD_LABEL:
        return None
    head = parsed.text[: min(len(parsed.text) - len(PADDING), 1 << 16)].tobytes()
    if reason := diagnose_container(head) or diagnose_foreign_matrix(head):
        return reason
    # Remove comments, and the times in timestamps, which look like index:value pairs.
    content = re.sub(rb"#.*|(?<=\d\d) \d\d?:\d\d(?=[:,;\t])", b"", head)
    if b"\0" in content[: 4096 if len(parsed.features.values) else None]:
        return (
            "expected libsvm text, got binary data; supported matrix formats are .npy, .npz, .fvecs, .bvecs and .fbin"
        )
    if len(parsed.features.values):
        return None
    if re.search(rb"(?m)^[^|\n]*(?:^|[ \t])\|", content):
        return "expected libsvm text; if the file is in Vowpal Wabbit's format, give it the extension .vw"
    if not re.search(rb"(?:^|\s)\d+:\s*[-+.\d]", content) and re.search(rb"[,;]|\S\t+[-+.\d]", content):
        return "expected libsvm index:value pairs, but the file looks like CSV; convert it with csv2libsvm"
    return None


def diagnose_foreign_matrix(head: bytes) -> str | None:
    """Return a message with a conversion if the bytes `head` start a Matrix Market or ARFF file, else None."""
    if head.startswith(b"%%MatrixMarket"):
        conversion = 'scipy.sparse.save_npz("rows.npz", scipy.sparse.csr_array(scipy.io.mmread(PATH)))'
        return f"Matrix Market files are not supported; convert it in Python with: {conversion}"
    if re.match(rb"(?i)(?:\s*+%.*+)*+\s*@relation\s", head):
        conversion = 'pandas.DataFrame(scipy.io.arff.loadarff(PATH)[0]).to_parquet("rows.parquet")'
        return f"ARFF files are not supported; convert it in Python with: {conversion}"
    return None


def diagnose_container(head: bytes) -> str | None:
    """Return a message if the bytes `head` start UTF-16 text, an archive or a Parquet file, else None."""
    if head.startswith((b"\xff\xfe", b"\xfe\xff")) or re.match(rb"(?:[^\0]\0){4}|(?:\0[^\0]){4}", head):
        return "expected UTF-8 text, got UTF-16; convert it with: iconv -f UTF-16 -t UTF-8"
    if head.startswith(b"PK\3\4"):
        return "expected libsvm text, got a zip archive, such as a model or a spreadsheet"
    if head.startswith(b"PAR1"):
        return "expected libsvm text, got a Parquet table; convert it with csv2libsvm"
    if head[257:262] == b"ustar":
        return "expected text, got a tar archive; extract it, or pipe it through: tar -xO"
    return None
