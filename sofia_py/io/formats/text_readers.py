"""The input formats for libsvm and Vowpal Wabbit text."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sofia_py.io.formats.base import Block, DecodedBlock, InputFormat, attach_original_lines, split_text_blocks
from sofia_py.io.formats.detection import diagnose_wrong_format, is_vw_text
from sofia_py.io.formats.diagnostics import describe_libsvm_error, describe_vw_error
from sofia_py.io.formats.libsvm_parser import BAD_LABEL, LINE, OFFSET, STATE, ParsedLibsvm, parse_libsvm
from sofia_py.io.formats.number_text import COLON, SPACE, ZERO, is_token_end, scan_number
from sofia_py.io.formats.precision import measure_libsvm_ranges
from sofia_py.io.formats.vw_parser import LABEL, LABEL_END, STRUCTURED, TAG, TAG_END, HashingOptions, ParsedVw, parse_vw
from sofia_py.io.paths import get_extension
from sofia_py.io.read_options import ReadOptions
from sofia_py.rows.block import Rows
from sofia_py.rows.matrix import Matrix
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import LineError, quote_token
from sofia_py.runtime.jit.array_types import Array, Bytes, Doubles, Ints
from sofia_py.runtime.jit.decorators import kernel


class LibsvmFormat(InputFormat):
    is_splittable = True
    split_blocks = staticmethod(split_text_blocks)

    def refine_format(self, block: Block) -> InputFormat:
        return VwFormat() if is_vw_text(block.data, get_extension(block.name) == "vw") else self

    def decode_block(self, block: Block, options: ReadOptions) -> DecodedBlock:
        text = np.frombuffer(block.data, np.uint8)
        parsed = parse_libsvm(text, options.label_weights, options.max_value, options.validate_only)
        records = parsed.records
        if block.is_file_start and len(records) and (reason := diagnose_wrong_format(parsed)):
            raise LineError(block.name, int(records[0, LINE]), reason)
        is_bad = records[:, STATE] >= BAD_LABEL
        row_errors = _describe_row_errors(describe_libsvm_error, parsed, is_bad, block, options)
        sparse = parsed.features
        features: Matrix = sparse
        if 0 < len(sparse.values) == len(sparse) * (sparse.width - 1) and not row_errors and sparse.indices.min():
            # Every row has features 1 to d, so the block is dense.
            features = sparse.values.reshape(len(sparse), -1)
        positions = records[:, OFFSET] + block.position
        rows = Rows(
            features, parsed.labels, parsed.annotations, positions, records[:, LINE].copy(), is_bad, block.names
        )
        if options.label_weights:
            rows = replace(rows, weights=_parse_weights(parsed))
        if "libsvm" in options.verbatim_formats:
            rows = attach_original_lines(rows, block, options)
        exact_ranges = measure_libsvm_ranges(parsed) if options.validates_precision else {}
        return DecodedBlock(rows, parsed.line_count, row_errors, parsed, exact_ranges)


def _describe_row_errors(
    describe: Callable[..., str], parsed: ParsedLibsvm | ParsedVw, is_bad: Array, block: Block, options: ReadOptions
) -> list[tuple[int, str]]:
    """Return the line and reason of each bad row, up to the first that exceeds `max_bad_rows`."""
    return [
        (int(parsed.records[row, LINE]), describe(parsed, row, options.max_value, block.is_file_start and row == 0))
        for row in np.flatnonzero(is_bad)[: options.max_bad_rows + 1]
    ]


def _parse_weights(parsed: ParsedLibsvm) -> Doubles:
    """Return each row's weight from its `label:weight`, or 1 if it has none."""
    weights = np.ones(len(parsed.labels))
    _scan_weights(parsed.text, parsed.records[:, OFFSET].copy(), parsed.labels, weights)
    return weights


@kernel()
def _scan_weights(text: Bytes, starts: Ints, labels: Doubles, weights: Doubles) -> None:
    for row in range(len(starts)):
        cursor = starts[row]
        if labels[row] == labels[row]:
            while text[cursor] > ZERO + 9 or text[cursor] <= SPACE:  # Skip a byte order mark and blanks.
                cursor += 1
            while not is_token_end(text[cursor]) and text[cursor] != COLON:
                cursor += 1
            if text[cursor] == COLON:
                weights[row] = scan_number(text, cursor + 1)[0]


class VwFormat(InputFormat):
    """Vowpal Wabbit's text. An importance is the row's weight, and a tag is its id."""

    is_splittable = True
    split_blocks = staticmethod(split_text_blocks)

    def decode_block(self, block: Block, options: ReadOptions) -> DecodedBlock:
        hashing = HashingOptions(options.namespaces, options.restore_libsvm_indices, options.hashed_width)
        parsed = parse_vw(np.frombuffer(block.data, np.uint8), hashing, options.max_value)
        records, importances = parsed.records, parsed.importances
        is_bad = records[:, STATE] > STRUCTURED
        row_errors = _describe_row_errors(describe_vw_error, parsed, is_bad, block, options)
        if block.is_file_start and not block.file_index and len(records) and not options.line_buffered:
            _check_namespaces(block, options.namespaces, len(records))
        labels = parsed.get_field_texts(LABEL, LABEL_END).apply_mask(~is_bad)
        tags = parsed.get_field_texts(TAG, TAG_END)
        rows = Rows(
            parsed.features,
            parsed.labels,
            _build_annotations(parsed, labels, tags),
            records[:, OFFSET] + block.position,
            records[:, LINE].copy(),
            is_bad,
            block.names,
            weights=None if (importances == 1).all() else importances,
            ids=tags,
            vw_labels=labels,
            vocabulary=parsed.vocabulary,
        )
        if "vw" in options.verbatim_formats:
            rows = attach_original_lines(rows, block, options)
        return DecodedBlock(rows, parsed.line_count, row_errors)


def _build_annotations(parsed: ParsedVw, labels: TextArray, tags: TextArray) -> TextArray:
    """Return annotations for libsvm output: the label, then a comment with any structured label and the tag."""
    is_simple, has_tag = ~np.isnan(parsed.labels), tags.lengths > 0
    is_structured = ~is_simple & (labels.lengths > 0)
    return TextArray.join_elementwise(
        labels.split_first_word()[0].apply_mask(is_simple),
        TextArray.from_mask(~is_simple, b"?"),
        TextArray.from_mask(is_structured | has_tag, b" #"),
        TextArray.from_mask(is_structured, b" "),
        labels.apply_mask(is_structured),
        TextArray.from_mask(has_tag, b" "),
        tags,
    )


def _check_namespaces(block: Block, namespaces: tuple[str, ...], row_count: int) -> None:
    """Warn of each selected namespace that the block lacks, since a misspelled one would silently drop features."""
    if not namespaces:
        return
    present = dict.fromkeys(map(bytes, re.findall(rb"\|([^\s|:]*)", block.data)))
    for name in namespaces:
        if name.encode() not in present:
            others = ", ".join(map(quote_token, list(present)[:10]))
            message = f"the first {row_count} rows have no namespace {quote_token(name.encode())}, only {others}"
            block.log_messages.append((True, f"{block.name}: {message}"))
