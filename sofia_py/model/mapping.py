"""The job that maps batches of rows to features and formats them, as in `sofia-map`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from sofia_py.io.formats.libsvm_parser import MAX_FEATURE_INDEX
from sofia_py.io.formats.libsvm_writer import WRITER_BYTES_PER_FEATURE, append_to_lines, format_rows
from sofia_py.io.formats.number_text import DEFAULT_PRECISION
from sofia_py.io.formats.vw_writer import VwWriter, find_save_commands, restore_blank_lines
from sofia_py.io.source import BatchOutput, WriteSummary
from sofia_py.model.model import StoredModel
from sofia_py.rows.block import Rows
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import SparseMatrix
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import SettingError, SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Array, FloatMatrix
from sofia_py.runtime.memory import reserve_job_memory, reserve_memory
from sofia_py.runtime.progress import log

TABLE_OUTPUT_FORMATS = "csv", "tsv", "parquet"
_DENSE_FORMATS, _MAX_DENSE_VALUES = ("npy", *TABLE_OUTPUT_FORMATS), 1 << 23
# Each Parquet column costs a few kilobytes per batch, regardless of the row count.
MAX_TABLE_FEATURES = 1 << 15


@dataclass(frozen=True)
class AppendFormat:
    """The output of `sofia-map --append`: each input line unchanged, followed by its features."""

    vw_style: VwWriter  # Defines the namespace added to VW lines.
    first_feature: int  # The index of the first added feature in libsvm rows.
    expected_format: str | None = None  # The requested output format, which the input must match.

    def format_features(self, rows: Rows, valid_rows: Rows, features: SparseMatrix, precision: int) -> Array:
        """Return the bytes of the lines of `rows` with `features` appended. `features` aligns with `valid_rows`."""
        input_format = "libsvm" if rows.vw_labels is None else "vw"
        if rows.original_lines is None:
            raise SettingError(f"{mark_setting('append')} requires libsvm or VW input, got a table or a matrix")
        if self.expected_format not in (None, input_format) and len(valid_rows):
            hint = "; convert it with libsvm2vw first" if input_format == "libsvm" else ""
            raise SettingError(
                f"{mark_setting('append')} cannot write {self.expected_format} from {input_format} input{hint}"
            )
        if input_format == "vw":
            feature_text = self.vw_style.format_namespace(valid_rows, features, precision)
        else:
            self._validate_feature_indices(valid_rows, features.width)
            feature_text = format_rows(
                TextArray.from_list([b""] * len(valid_rows)), features, self.first_feature, precision
            )
        return append_to_lines(
            rows.original_lines, feature_text, ~rows.is_placeholder, has_comments=input_format == "libsvm"
        )

    def _validate_feature_indices(self, rows: Rows, width: int) -> None:
        if self.first_feature + width - 1 > MAX_FEATURE_INDEX:
            raise SofiaError(
                f"{width} features starting at {self.first_feature} exceed the maximum index {MAX_FEATURE_INDEX}"
            )
        if rows.features.shape[1] >= self.first_feature:
            existing = rows.to_sparse()
            for entry in np.flatnonzero(existing.indices >= self.first_feature)[:1].tolist():
                index = existing.indices[entry]
                reason = f"feature {index} overlaps the appended features, which start at {self.first_feature}"
                hint = f"set a larger {mark_setting('first_feature')}, the same for all files"
                raise rows.make_line_error(existing.get_row_indices()[entry], f"{reason}; {hint}")


@dataclass(frozen=True)
class MappingJob:
    model: StoredModel
    output_format: str | VwWriter | AppendFormat = "libsvm"  # Or "npy", or one of TABLE_OUTPUT_FORMATS.
    precision: int | None = None  # None: six digits for text, and full precision for a table.

    def __post_init__(self) -> None:
        width, hint = self.model.width, "libsvm and VW output omit zeros"
        if width > MAX_TABLE_FEATURES and self.output_format in TABLE_OUTPUT_FORMATS:
            raise SofiaError(f"table output is limited to {MAX_TABLE_FEATURES} features, got {width}; {hint}")
        is_sparse = any(feature_map.get_nonzeros_per_row() for feature_map in self.model.maps)
        if width > MAX_TABLE_FEATURES and self.output_format == "npy" and is_sparse:
            log.warning("a row of %d features takes %.1f MB in a .npy file; %s", width, width / 2**18, hint)

    def __call__(self, all_rows: Rows) -> BatchOutput:
        if all_rows.original_lines is not None and (is_command := find_save_commands(all_rows)).any():
            # Like a blank line, a command is then copied unchanged.
            all_rows = replace(all_rows, is_placeholder=all_rows.is_placeholder | is_command)
        rows = all_rows.drop_placeholders()
        tile = self.model.columns.build_tile(rows)
        reserve_job_memory("a batch of rows", self._batch_bytes)
        reserve_memory("the model", self.model.estimate_layout_bytes(isinstance(tile.matrix, SparseMatrix)))
        max_class = self.output_format.get_max_class(rows) if isinstance(self.output_format, VwWriter) else 0.0
        output = self._format_features(all_rows, rows, tile)
        return BatchOutput([output], tile.unseen_ids, 0.0, self._diagnose_codes(rows, tile), max_class)

    @property
    def batch_rows(self) -> int:
        """The rows per batch. A wide, sparse model allows many, but dense output must limit them."""
        if self.output_format not in _DENSE_FORMATS:
            return self.model.batch_rows
        return max(min(self.model.batch_rows, _MAX_DENSE_VALUES // max(self.model.width, 1)), 1)

    @cached_property
    def _batch_bytes(self) -> int:
        """The peak bytes of a batch: three copies of the codes, and their formatted output."""
        model = self.model
        nonzero_count = min(sum(feature_map.top_k or model.width for feature_map in model.maps), model.working_width)
        written_count = model.width if self.output_format in _DENSE_FORMATS else nonzero_count
        return self.batch_rows * (12 * model.working_width + WRITER_BYTES_PER_FEATURE * written_count)

    def _format_features(self, all_rows: Rows, rows: Rows, tile: Tile) -> Array:
        """Return the formatted features. `rows` is `all_rows` without the placeholders for bad rows."""
        digits = self.precision or DEFAULT_PRECISION
        if isinstance(self.output_format, AppendFormat):
            return self.output_format.format_features(all_rows, rows, self.model.transform_sparse(tile), digits)
        if isinstance(self.output_format, VwWriter):
            text = self.output_format.format_features(rows, self.model.transform_sparse(tile), digits)
            return restore_blank_lines(all_rows, text)
        if self.output_format == "libsvm":
            return format_rows(rows.annotations, self.model.transform_sparse(tile), precision=digits)
        features = self.model.transform_dense(tile)
        if self.output_format == "npy":
            return features
        return _format_table(rows, features, self.output_format, self.precision)

    def _diagnose_codes(self, rows: Rows, tile: Tile) -> str | None:
        """Check the first rows only, so that a warning precedes a long run. A model with a head is already tuned."""
        if rows.starts_input and len(rows) and self.model.head is None:
            return self.model.maps[0].diagnose_codes(next(tile.split_rows(128)))
        return None


def _format_table(rows: Rows, features: FloatMatrix, extension: str, precision: int | None) -> Any:
    """Return a table of the id and label, if present, and the features, numbered from 1 as in libsvm."""
    from sofia_py.io.formats.arrow import format_feature_table, get_feature_names

    columns: dict[str, Any] = {}
    if rows.schema is None:
        columns["label"] = rows.labels
    elif label := rows.schema.label:
        names = dict(enumerate([*(label.original_categories or label.categories), "(other)"], label.first_class_label))
        labels = [names.get(code, "") for code in rows.labels.tolist()] if label.categories else rows.labels
        header = f"{label.name} (label)" if label.name in get_feature_names(features.shape[1]) else label.name
        columns[header] = labels
    return format_feature_table(rows, columns, features, extension, precision)


def warn_unseen_columns(summary: WriteSummary) -> None:
    """Log a warning if the input had columns that are unknown to the model."""
    if count := len(summary.unseen_ids.to_array()):
        log.warning(
            "the input has %d column%s unknown to the model, starting with feature %d; the model's values there are 0",
            count,
            "s" if count > 1 else "",
            summary.unseen_ids.to_array()[0],
        )
