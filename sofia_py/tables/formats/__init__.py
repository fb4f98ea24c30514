"""Table formats. A file is read by the first entry of `TABLE_READERS` whose magic bytes it starts with."""

import re
from typing import TYPE_CHECKING, Any

from sofia_py.io.formats.detection import INPUT_FORMATS, detect_format_by_magic, is_vw_text
from sofia_py.io.paths import VECTOR_DTYPES, get_extension
from sofia_py.runtime.registry import Registry

if TYPE_CHECKING:
    from sofia_py.rows.schema import Schema
    from sofia_py.tables.table import Table

_JSON_READER = "json_lines.JsonLinesTable"
# Parquet's fifth byte starts a Thrift record, which distinguishes it from a CSV header such as PAR1,PAR2.
TABLE_READERS = Registry(
    __name__,
    {
        "PAR1\x15": "parquet.ParquetTable",
        "\x93NUMPY": "arrow.NpyTable",
        '{"': _JSON_READER,
        '{ "': _JSON_READER,
        "\xef\xbb\xbf{": _JSON_READER,
        "": "csv.CsvTable",
    },
)
_JSON_EXTENSIONS = "jsonl", "ndjson"
_FRAME_READERS = Registry(__name__, {"frame": "arrow.FrameTable"})

_NUMBER = rb"[-+]?[.\d]+(?:[eE][-+]?\d+)?"
_LIBSVM_ROW = re.compile(
    rb"\s*(?:(?:%s[,:]?)++|\?)?(?:\s+qid:\S+)?(?:(?:^|\s+)\d+:\s*[-+.\w]+)(?:\s+\d+:|\s*$)" % _NUMBER
)
_DELIMITED_ROW = re.compile(rb"[,;]|\S\t+[-+.\d]|\S\|\S")
_SPACED_ROW = re.compile(rb"\s*\S+(?: +(?:[-+.\deE]+|nan))+\s*")  # As numpy.savetxt and GloVe write.


def open_table(stream: Any, name: str, settings: Any, known_schema: Schema | None) -> Table:
    """Return a `Table` for `stream`, which is a binary file or a frame's Arrow table."""
    from sofia_py.tables.formats.partitioned import add_partition_columns

    if not hasattr(stream, "peek"):
        return _FRAME_READERS["frame"](stream, name, settings, known_schema)
    return add_partition_columns(open_file_table(stream, name, settings, known_schema))


def open_file_table(stream: Any, name: str, settings: Any, known_schema: Schema | None) -> Table:
    """Return a `Table` of the columns that are stored in the file `stream`."""
    is_json = get_extension(name) in _JSON_EXTENSIONS
    table_class = TABLE_READERS['{"'] if is_json else detect_format_by_magic(stream, TABLE_READERS)
    return table_class(stream, name, settings, known_schema)


def is_table(stream: Any, name: str) -> bool:
    """Return whether a file is a table rather than libsvm rows or a matrix, without importing pyarrow."""
    if get_extension(name) in VECTOR_DTYPES:
        return False
    lines = [stream.readline(1 << 12)]
    for formats in INPUT_FORMATS, TABLE_READERS:
        if lines[0].decode("latin-1").startswith(tuple(filter(None, formats.names))):
            return formats is TABLE_READERS
    while lines[-1] and len(lines) < 30:
        lines[-1] = lines[-1].removeprefix(b"\xef\xbb\xbf").partition(b"#")[0]
        if _LIBSVM_ROW.match(lines[-1].partition(b"\r")[0]):
            return False
        lines.append(stream.readline(1 << 12))
    text = b"\n".join(lines)
    may_be_vw = is_vw_text(text, get_extension(name) == "vw") or re.search(rb"(?m)^[^|\n,;]*(?:^|[ \t])\|", text)
    if get_extension(name) in ("csv", "tsv", *_JSON_EXTENSIONS):
        return True
    if 2 * sum(bool(_SPACED_ROW.fullmatch(line)) for line in lines) > sum(bool(line.strip()) for line in lines):
        return True
    return bool(_DELIMITED_ROW.search(text)) and b"\0" not in text and not may_be_vw
