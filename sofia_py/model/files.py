"""Reading and writing model files: archives, .npy matrices, libsvm rows and the C++ tool's dense text."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from sofia_py.features.dictionary import Dictionary, reindex_columns, validate_dictionary_size
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.sparsify import sparsify_codes
from sofia_py.features.steps.column_scaling import ScaleColumns
from sofia_py.features.steps.scaling import UnitRows
from sofia_py.features.steps.tabular import OneHot
from sofia_py.io.formats import dense_text, npy
from sofia_py.io.formats.base import SETTINGS_PREFIX, check_final_newline, iter_model_lines
from sofia_py.io.formats.detection import detect_model_format, split_file
from sofia_py.io.formats.libsvm_writer import format_rows
from sofia_py.io.formats.number_text import FULL_PRECISION
from sofia_py.io.parse_errors import ParseErrorTracker, process_block
from sofia_py.io.paths import get_display_name, get_extension, open_input, open_output
from sofia_py.io.read_options import MAX_FEATURE_VALUE, ReadOptions
from sofia_py.io.temporary_files import open_seekable
from sofia_py.model.model import StoredModel
from sofia_py.model.records import from_record, report_corrupt_model, to_record
from sofia_py.model.settings_line import SettingsLine, format_settings_line, get_unscaled_centres
from sofia_py.rows.columns import ModelColumns
from sofia_py.rows.distinct import find_unique_ids
from sofia_py.rows.matrix import Matrix, SparseMatrix, as_dense, as_sparse, get_values, stack_rows
from sofia_py.runtime.errors import LineError, SofiaError
from sofia_py.runtime.jit.array_types import Array
from sofia_py.runtime.memory import collect_within_budget, reserve_memory

_MAX_DENSE_VALUES = 1 << 22  # Sparse centres are densified at most this many values at a time.


def load_model(path: str) -> StoredModel:
    """Return the model in a file of any supported format, which is detected from its content."""
    name = get_display_name(path)
    with open_input(path) as stream:
        head = stream.peek(1)
        if head.startswith(npy.NPY_MAGIC):
            with open_seekable(stream, name) as file:
                return _read_centres(file, "rows", name, npy.read_trailer(file, name))
        first_line = stream.readline() if head.startswith(b"#") else b""
        model_format = detect_model_format(stream, path)
        if model_format == "archive":
            return _read_archive(stream, name)
        return _read_centres(stream, model_format, name, first_line, is_header=True)


def _read_centres(stream: Any, model_format: str, name: str, comment: bytes, is_header: bool = False) -> StoredModel:
    """Return the model in a file of centres. `comment` is its consumed first line if `is_header`, else its trailer."""
    settings = SettingsLine.parse(comment, name) if comment.startswith(SETTINGS_PREFIX) else None
    line_offset = int(is_header and bool(comment))
    if (settings.centres_format if settings else model_format) == "rows":
        batches = _read_rows(stream, name, line_offset)
    else:
        batches = dense_text.iter_vectors(chain([b""] * line_offset, iter_model_lines(stream, name)), name)
    model = _build_centres_model(batches, name)
    return settings.build_model(model, name) if settings else model


def save_model(model: StoredModel, path: str) -> None:
    """Write an archive to `path`, regardless of its extension."""
    with open_output(path) as out:
        write_archive(model, out)


def write_archive(model: StoredModel, out: Any) -> None:
    """Write an archive to the binary stream `out`."""
    from sofia_py.io.formats.npz import pack_archive  # zipfile is slow to import.

    arrays: dict[str, Array] = {}
    out.write(pack_archive({"model": to_record(model, "model", arrays)}, arrays))


def write_centres(model: StoredModel, out: Any, path: str) -> None:
    """Write the model's centres to `out`, in the format that `choose_centres_format` selects for `path`."""
    dictionary, columns = model.get_single_dictionary(), model.columns
    vectors, ids = get_unscaled_centres(model), columns.ids
    dimensionality = max(model.dimensionality, columns.dimensionality)
    # After these steps the centres are still meaningful to a program that ignores the settings line.
    transparent_steps = (OneHot, ScaleColumns, UnitRows) if dictionary.is_spherical else (OneHot, ScaleColumns)
    has_steps = not all(isinstance(step, transparent_steps) for step in model.maps[0].steps)
    match choose_centres_format(path, len(vectors), columns, dimensionality, has_steps):
        case "npz":
            write_archive(model, out)
        case "npy":
            validate_dictionary_size(len(vectors), dimensionality - 1)
            npy.write_array(out, as_dense(reindex_columns(vectors, ids, np.arange(1, dimensionality, dtype=np.uint32))))
            out.write(format_settings_line(model, "rows"))
        case "libsvm":
            sparse = sparsify_codes(vectors)
            annotations = npy.make_matrix_rows(vectors, np.arange(len(vectors))).annotations
            features = SparseMatrix(sparse.indptr, ids[sparse.indices], sparse.values, columns.dimensionality)
            out.write(format_settings_line(model, "rows"))
            out.write(format_rows(annotations, features, 0, FULL_PRECISION))
        case "txt":
            out.write(format_settings_line(model, "dense_text"))
            batch_rows = 1 + _MAX_DENSE_VALUES // dimensionality
            for start in range(0, len(vectors), batch_rows):
                for line in dense_text.format_vectors(
                    as_dense(vectors[start : start + batch_rows]), ids, dimensionality
                ):
                    out.write(line)
        case extension:
            raise ValueError(f"path must not be a table, got .{extension}; use write_cluster_descriptions")


def choose_centres_format(path: str, k: int, columns: ModelColumns, dimensionality: int, has_steps: bool) -> str:
    """Return the format that the extension of `path` requests. Raise SofiaError if it cannot store the model.

    An unknown extension gives "txt" if dense text can store the model, else "npz".
    """
    extension = get_extension(path)
    if extension == "npz" or (columns.schema and extension in ("csv", "tsv")):
        return extension
    has_format_extension = extension in ("npy", "libsvm", "txt", "csv", "tsv", "parquet")
    if (has_steps or columns.schema or columns.vocabulary) and not has_format_extension:
        return "npz"
    if has_steps or (columns.schema and (extension == "parquet" or not _has_only_raw_numbers(columns))):
        raise SofiaError(f"{path}: only an archive can store this model's preprocessing; use the extension .npz")
    if extension == "npy" and 0 in columns.ids[:1]:
        raise SofiaError(f"{path}: a .npy matrix starts at feature 1, but the model uses feature 0; use .npz")
    if extension != "libsvm":
        dense_text.check_text_model_size(k, dimensionality, "use the extension .npz to write an archive")
    return extension if extension in ("npy", "libsvm") else "txt"


def _has_only_raw_numbers(columns: ModelColumns) -> bool:
    """Return whether a table's features are its cell values, with no encoding or offset."""
    if columns.schema and columns.schema.text_columns:
        return False
    return not any(feature.column.categories or feature.column.offset or feature.cycle for feature in columns.features)


def _read_archive(stream: Any, name: str) -> StoredModel:
    from sofia_py.io.formats.npz import unpack_archive

    is_regular_file = isinstance(getattr(stream, "raw", None), io.FileIO) and stream.seekable()
    metadata, arrays = unpack_archive(stream if is_regular_file else io.BytesIO(stream.read()), name)
    with report_corrupt_model(name):
        model = from_record(metadata["model"], StoredModel, arrays)
        model.validate_shapes()
    return model


def _read_rows(stream: Any, name: str, line_offset: int) -> Iterator[Matrix]:
    error_tracker = ParseErrorTracker(max_bad_rows=0)
    for block in split_file(stream, (name,), 0, ReadOptions()):
        status, rows = process_block(ReadOptions(), lambda decoded: decoded.rows, block)
        try:
            error_tracker.record_block(status)
        except LineError as error:  # Drop the hint, which refers to flags for input files.
            reason = f"{error.reason.partition('; if ')[0]}: the file is corrupt or not a model"
            raise LineError(name, error.line_number + line_offset, reason) from None
        check_final_newline(block[1])
        if rows is not None and rows.vw_labels is not None:
            raise SofiaError(f"{name}: expected a model, got rows in VW format")
        if rows is not None:
            yield rows.features


def _build_centres_model(batches: Iterable[Matrix], name: str) -> StoredModel:
    """Return a model of the centres in `batches`. Column 0 of a dense batch is feature 1."""
    # Three copies exist: as read, stacked, and in the model's columns. Searches then make their own layouts.
    matrices = collect_within_budget("the model", batches, copy_count=3, final_copy_count=5)
    if not matrices:
        raise SofiaError(f"{name}: the model file is empty")
    if any(isinstance(matrix, SparseMatrix) or matrix.shape[1] != matrices[0].shape[1] for matrix in matrices):
        matrices = [as_sparse(matrix, first_index=1) for matrix in matrices]
    centres = stack_rows(matrices)
    del matrices
    values = get_values(centres)
    max_magnitude = max(values.max(initial=0), -values.min(initial=0))
    if max_magnitude > np.float32(MAX_FEATURE_VALUE):
        raise SofiaError(f"{name}: centre magnitude {max_magnitude:g} exceeds the limit of {MAX_FEATURE_VALUE:g}")
    if isinstance(centres, SparseMatrix):
        ids, dimensionality = find_unique_ids(centres.indices), centres.width
        for chunk in np.array_split(centres.indices, 1 + len(values) // _MAX_DENSE_VALUES):
            chunk[:] = np.searchsorted(ids, chunk)
        centres = replace(centres, width=len(ids))
        if len(centres) * len(ids) <= max(_MAX_DENSE_VALUES, 4 * len(values)):
            byte_count = centres.nbytes + 4 * len(centres) * len(ids)
            reserve_memory("the model", byte_count, final_byte_count=4 * byte_count)
            centres = as_dense(centres)
    else:
        dimensionality = centres.shape[1] + 1
        ids, centres = np.arange(1, dimensionality, dtype=np.uint32), np.require(centres, requirements="W")
    # Dense text includes trailing columns that are 0 in every centre, and so may a matrix.
    is_padded = len(ids) + 1 < dimensionality and np.array_equal(ids, np.arange(1, len(ids) + 1))
    columns = ModelColumns(ids, declared_width=dimensionality - 1 if is_padded else 0)
    return StoredModel(columns, (FeatureMap(Dictionary(centres)),), dimensionality=dimensionality)
