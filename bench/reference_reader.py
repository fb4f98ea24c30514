"""A reference parser for libsvm text in plain Python, independent of the kernel, so that each checks the other."""

import math
import re
from dataclasses import dataclass, field

import numpy as np

NUMBER = rb"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"


@dataclass
class ReferenceRow:
    line: int
    annotation: bytes = b"?"
    label: float = math.nan
    features: dict = field(default_factory=dict)
    is_bad: bool = False


def parse_reference_rows(text, weighted=False):
    """Return a `ReferenceRow` for each line that is neither blank nor a comment."""
    rows = []
    for line_number, line in enumerate(text.split(b"\n"), 1):
        content, hash_sign, comment = line.removeprefix(b"\xef\xbb\xbf").rstrip(b" \t\r").partition(b"#")
        if content := content.strip(b" \t"):
            try:
                rows.append(_parse_row(line_number, content, hash_sign + comment, weighted))
            except ValueError:
                rows.append(ReferenceRow(line_number, is_bad=True))
    return rows


def _parse_row(line, content, comment, weighted):
    row = ReferenceRow(line)
    weight_pattern = b"(?::%s)?" % NUMBER if weighted else b""
    label_pattern = rb"(?:\?|(%s(?:,%s)*)%s)(?:[ \t]+|\Z)" % (NUMBER, NUMBER, weight_pattern)
    if match := re.match(label_pattern, content):
        row.annotation, content = match[0].strip(), content[match.end() :]
        numbers = [_parse_finite(token) for token in re.findall(NUMBER, row.annotation)]
        if numbers and b"," not in match[1]:
            row.label = numbers[0]
    elif weighted and not content.startswith(b"qid:"):
        raise ValueError
    if match := re.match(rb"qid:[ \t]*([^ \t\r:]+)(?:[ \t]+|\Z)", content):
        row.annotation, content = row.annotation + b" qid:" + match[1], content[match.end() :]
    for token in re.findall(rb"[^ \t]+", re.sub(rb":[ \t]+", b":", content)):
        match = re.fullmatch(rb"0*(\d{1,10}):(%s)" % NUMBER, token)
        if not match or int(match[1]) >= 2**32 or int(match[1]) in row.features:
            raise ValueError
        row.features[int(match[1])] = np.float32(_parse_finite(match[2]))
    row.annotation += b" " + comment if comment else b""
    return row


def _parse_finite(token):
    with np.errstate(over="ignore"):
        if not np.isfinite(np.float32(float(token))):
            raise ValueError
    return float(token)


def assert_rows_match(rows, expected):
    """Assert that the package's `Rows` equal a list of `ReferenceRow`."""
    assert rows.line_numbers.tolist() == [row.line for row in expected]
    assert rows.is_placeholder.tolist() == [row.is_bad for row in expected]
    assert [rows.annotations.get_bytes(i) for i in range(len(rows))] == [row.annotation for row in expected]
    labels = [row.label for row in expected]
    assert np.allclose(rows.labels, labels, rtol=1e-15, atol=1e-280, equal_nan=True)
    pairs, sparse = [pair for row in expected for pair in sorted(row.features.items())], rows.to_sparse()
    assert np.diff(sparse.indptr).tolist() == [len(row.features) for row in expected]
    assert list(zip(sparse.indices.tolist(), sparse.values)) == pairs
