"""Parse vector columns: Arrow lists, or text such as [0.1, -0.2]. No Python object is created per row."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sofia_py.io.formats import arrow
from sofia_py.io.formats.arrow import ArrowArray
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import Array, Floats
from sofia_py.tables.cells import is_missing
from sofia_py.tables.values import cast_to_text, factorise_cells, is_list_type

NO_VECTOR = -1  # The length reported for a cell that is not a vector.
_MAX_SPARK_VECTOR_LENGTH = 1 << 14  # Longer sparse vectors are too slow to read as dense ones.

# JSON and Python write commas between brackets, NumPy writes spaces, and PostgreSQL writes braces.
_NUMBER = r"(?:[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf|infinity))|null|NULL|None)"
_VECTOR = rf"^\s*[\[{{]\s*(?:{_NUMBER}(?:\s*,\s*{_NUMBER}|\s+{_NUMBER})*)?\s*[\]}}]\s*$"
_NUMPY_SCALAR = r"np\.(?:float|u?int)\d+\(([^()]*)\)"  # The repr of a NumPy scalar in a Python list.
_VECTOR_START = re.compile(rf"\s*[\[{{]\s*(?:{_NUMPY_SCALAR}|{_NUMBER}[\s,\]}}]|[\]}}])")


def may_hold_vectors(cells: ArrowArray) -> bool:
    """Return whether `cells` may be vectors, checking only the type or the start of the longest cell."""
    if cells.type != pa.string() or not len(cells):
        return is_list_type(cells.type)
    offsets, data = arrow.get_string_buffers(cells)
    start = offsets[(offsets[1:] - offsets[:-1]).argmax()]
    return bool(_VECTOR_START.match(data[start : start + 80].tobytes().decode("latin-1")))


def is_spark_vector_type(arrow_type: Any) -> bool:
    """Return whether `arrow_type` is the struct in which Spark ML stores a dense or sparse vector."""
    return pa.types.is_struct(arrow_type) and arrow_type.names == ["type", "size", "indices", "values"]


def convert_spark_vectors(cells: ArrowArray) -> ArrowArray:
    """Return Spark ML vectors as lists of float32. A sparse vector has a size and indices, and a dense one has not."""
    _, sizes, indices, values = cells.flatten()
    is_sparse, value_counts = arrow.to_numpy(indices.is_valid(), bool), _get_list_lengths(values)
    lengths = np.where(is_sparse, arrow.to_numpy(sizes.cast(pa.int32()), np.int32, 0), value_counts)
    if (max_length := lengths[is_sparse].max(initial=0)) > _MAX_SPARK_VECTOR_LENGTH:
        reason = f"has sparse Spark vectors of size {max_length}, but the limit is {_MAX_SPARK_VECTOR_LENGTH}"
        raise SofiaError(f'{reason}; save the rows from Spark with write.format("libsvm")')
    rows = np.arange(len(cells)).repeat(value_counts)
    columns = np.arange(len(rows)) - (value_counts.cumsum() - value_counts)[rows]
    has_valid_counts = (_get_list_lengths(indices) == value_counts * is_sparse).all() and (lengths >= 0).all()
    if has_valid_counts:
        columns[is_sparse[rows]] = arrow.to_numpy(indices.flatten().cast(pa.int32()), np.int32, -1)
    if not has_valid_counts or ((columns < 0) | (columns >= lengths[rows])).any():
        raise SofiaError("has an invalid Spark vector: expected one index below its size for each value")
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    dense = np.zeros(offsets[-1], np.float32)
    dense[offsets[rows] + columns] = cast_to_float32(values.flatten())
    return pa.ListArray.from_arrays(arrow.from_numpy(offsets), arrow.from_numpy(dense))


def is_abridged(text: str) -> bool:
    """Return whether `text` is a long array that NumPy printed with an ellipsis."""
    return bool(_VECTOR_START.match(text) and re.search(r"[\s,]\.\.\.[\s,]", text))


def split_vectors(cells: ArrowArray, missing: frozenset[str] = frozenset()) -> tuple[Array, ArrowArray]:
    """Return each cell's length (0 if missing, or NO_VECTOR), and the concatenated elements of all vectors."""
    if is_list_type(cells.type):
        return _get_list_lengths(cells), cells.flatten()
    texts = cast_to_text(cells)
    if b"(" in arrow.get_string_bytes(texts).tobytes():
        texts = pc.replace_substring_regex(texts, _NUMPY_SCALAR, r"\1")
    is_vector = arrow.to_numpy(pc.match_substring_regex(texts, _VECTOR), bool)
    inner = pc.ascii_trim(pc.replace_substring(texts, ",", " "), "[]{} \t\r\n")
    is_filled = is_vector & (np.diff(arrow.get_string_buffers(inner)[0]) > 0)
    lists = pc.ascii_split_whitespace(arrow.mask_strings(inner, is_filled))
    lengths = _get_list_lengths(lists).copy()
    if not is_vector.all():
        others, indices = factorise_cells(texts.filter(arrow.from_numpy(~is_vector)))
        is_blank = np.array([is_missing(text) or text.strip() in missing for text in others.to_pylist()])
        lengths[~is_vector] = np.where(is_blank[indices], 0, NO_VECTOR)
    return lengths, lists.flatten()


def cast_to_float32(entries: ArrowArray) -> Floats:
    """Return the elements from `split_vectors` as a flat float32 array, with NaN for a null."""
    if entries.type == pa.string():
        try:
            entries = entries.cast(pa.float64())
        except pa.ArrowInvalid:
            entries = pc.replace_substring_regex(entries, "^(?:null|NULL|None)$", "nan").cast(pa.float64())
    return arrow.to_numpy(entries.cast(pa.float32(), safe=False), np.float32, np.float32(np.nan))


def _get_list_lengths(lists: ArrowArray) -> Array:
    return arrow.to_numpy(pc.list_value_length(lists).cast(pa.int32()), np.int32, 0)


def find_modal_vector_length(cells: ArrowArray) -> int:
    """Return the most frequent length of the cells that are vectors, or 0 if there are none."""
    lengths = split_vectors(cells)[0]
    return int(np.bincount(lengths[lengths > 0], minlength=1).argmax())
