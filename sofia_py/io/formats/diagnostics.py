"""Error messages for the lines that the libsvm and Vowpal Wabbit parsers reject."""

import re

from sofia_py.io.formats.libsvm_parser import (
    BAD_LABEL,
    LINE,
    MAX_FEATURE_INDEX,
    OFFSET,
    REPEATED_INDEX,
    START,
    STATE,
    ParsedLibsvm,
)
from sofia_py.io.formats.number_text import FLOAT32_MAX
from sofia_py.io.formats.vw_parser import BAD_IMPORTANCE, BAD_NAMESPACE, BAD_RETURN, ERROR_OFFSET, NO_BAR, ParsedVw
from sofia_py.runtime.errors import mark_setting, quote_token

_NUMBER = rb"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
_WEIGHT_HINT = f"; if rows start with label:weight, pass {mark_setting('label_weights')}"


def describe_libsvm_error(parsed: ParsedLibsvm, row: int, max_value: float, is_first: bool) -> str:
    """Return the reason why `row` is bad. With `is_first`, it starts its file, and may be a header."""
    offset, state, start = parsed.records[row, [OFFSET, STATE, START]].tolist()
    if state == REPEATED_INDEX:
        may_be_label = _get_line_tail(parsed, offset).lstrip().startswith(b"%d:" % start)
        return f"feature {start} appears twice" + (_WEIGHT_HINT if may_be_label else "")
    tail = _get_line_tail(parsed, start)
    if tail.startswith(b"\r"):
        return "unexpected carriage return inside the line; the file has mixed line endings"
    token = re.split(rb"[ \t\r#]", tail)[0]
    reason = _describe_label_error(token) if state == BAD_LABEL else _describe_feature_error(token, tail, max_value)
    line = _get_line_tail(parsed, offset)
    if is_first and b":" not in line and re.fullmatch(rb"\s*\d+\s+\d+(\s+\d+)?\s*", line):
        header = 'if this is a "rows columns labels" header'
        return f"{reason}; {header}, pass {mark_setting('skip_lines')} {parsed.records[row, LINE]}"
    if re.fullmatch(rb"(?:\s*%s)(?:\s+%s)+\s*" % (_NUMBER, _NUMBER), line[:200].rpartition(b" ")[0]):
        return f"{reason}; convert a table of numbers without indices with csv2libsvm"
    if is_first and state == BAD_LABEL and not re.search(rb"\d:[-+.\d]+\s+\d+:", line):
        return f"{reason}; if this is a title or a header, pass {mark_setting('skip_lines')} N"
    return reason


def _get_line_tail(parsed: ParsedLibsvm | ParsedVw, start: int) -> bytes:
    return parsed.text[start : start + 4096].tobytes().partition(b"\n")[0]


def _describe_label_error(token: bytes) -> str:
    if re.fullmatch(_NUMBER, token):
        return f"label {quote_token(token)} is not a finite 32-bit number"
    if re.fullmatch(_NUMBER + b":" + _NUMBER, token):
        return f"{quote_token(token)} is neither a label nor an index:value pair{_WEIGHT_HINT}"
    return f"label {quote_token(token)} is not a number or ?"


def _describe_feature_error(token: bytes, line_tail: bytes, max_value: float) -> str:
    index, colon, value = token.partition(b":")
    if token.startswith(b"|"):
        return f"{quote_token(token)} looks like Vowpal Wabbit's format, but the file began as libsvm rows"
    if not colon:
        return f"{quote_token(token)} is not an index:value pair"
    if index == b"qid":
        return f"{quote_token(token)} is not a valid qid: expected one qid:ID token directly after the label"
    if not index.isdigit():
        return f"index {quote_token(index)} of {quote_token(token)} is not a non-negative integer"
    if int(index) > MAX_FEATURE_INDEX:
        return f"index {quote_token(index)} exceeds the limit of {MAX_FEATURE_INDEX}"
    value = value or b"".join(line_tail[len(token) :].partition(b"#")[0].split()[:1])
    if not value or (token.endswith(b":") and b":" in value):
        return f"feature {int(index)} has no value in {quote_token(token)}"
    subject = f"value {quote_token(value)} of feature {int(index)}"
    if re.fullmatch(rb"(?i)[+-]?(nan|inf|infinity)", value):
        return f"{subject} is not finite"
    if not re.fullmatch(_NUMBER, value):
        return f"{subject} is not a number"
    return f"{subject} {describe_overflow(float(value), max_value)}"


def describe_overflow(value: float, max_value: float) -> str:
    """Return the predicate of an error message for a `value` whose magnitude exceeds `max_value`."""
    if not abs(value) <= FLOAT32_MAX:
        return "is not a finite 32-bit number"
    return f"exceeds the limit of {max_value:g}, beyond which squared distances overflow; rescale the column"


def describe_vw_error(parsed: ParsedVw, row: int, max_value: float, is_first: bool) -> str:
    """Return the reason why `row` is bad. With `is_first`, it starts its file, and may be a header."""
    state, offset, start = parsed.records[row, [STATE, OFFSET, ERROR_OFFSET]].tolist()
    if state == BAD_RETURN:
        return "unexpected carriage return inside the line; the file has mixed line endings"
    if state == NO_BAR:
        line = _get_line_tail(parsed, offset).strip()
        hint = f"; if this is a title or a header, pass {mark_setting('skip_lines')} N" if is_first else ""
        return f"{quote_token(line)} has no | before its features, which VW's format requires{hint}"
    token = re.split(rb"[ \t\r|]", _get_line_tail(parsed, start))[0]
    if state == BAD_IMPORTANCE:
        return f"{quote_token(token)} is not a non-negative importance; a VW tag must start with ' or be adjacent to |"
    if state == BAD_NAMESPACE:
        return f"VW's namespace {quote_token(token)} is not NAME:SCALE; a feature needs a space after the |"
    name, colon, value = token.partition(b":")
    if colon and not value:
        return f"VW's feature {quote_token(name)} has no value after its colon"
    try:
        number = float((value or b"1").replace(b"_", b" "))
    except ValueError:
        return f"value {quote_token(value)} of VW's feature {quote_token(name)} is not a number"
    subject = f"value {quote_token(value or b'1')} of VW's feature {quote_token(name)}"
    if abs(number) <= max_value:
        subject += ", times its namespace's scale,"
    return f"{subject} {describe_overflow(number, max_value)}"
