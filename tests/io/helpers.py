"""Helpers that the tests of the input formats share."""

from sofia_py.io.file_source import LocalFileSource
from sofia_py.io.read_options import ReadOptions
from sofia_py.rows.block import Rows


def read_rows(*paths, **options):
    """Return the rows of the files as one block. `options` are fields of `ReadOptions`."""
    source = LocalFileSource(list(map(str, paths)), ReadOptions(**options))
    return Rows.concatenate(list(source.iter_blocks()))
