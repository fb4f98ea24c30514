"""A mutation fuzzer for the readers and the model loaders, with bounds checks on.

    python -m bench.fuzz [--seconds 600] [--seed 0] [TARGET...]

A case passes if it returns the correct rows or a usable model, or raises a one-line SofiaError. A failure is printed
with its target and number, and `--case NUMBER TARGET` repeats it.
"""

import argparse
import io
import json
import os
import random
import re
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet

import sofia_py
from bench import harness, reference_reader
from bench.fuzz_models import SAMPLE_TABLE, build_encoder_models, build_fitted_models
from sofia_py.dictionary.description import describe_clusters, describe_model
from sofia_py.features.encoders import ENCODERS
from sofia_py.features.steps import STEPS
from sofia_py.io.file_source import LocalFileSource
from sofia_py.io.formats import npy
from sofia_py.io.formats.base import Block
from sofia_py.io.formats.libsvm_writer import format_rows
from sofia_py.io.formats.number_text import FLOAT32_MAX, PADDING
from sofia_py.io.formats.predictions import format_results
from sofia_py.io.formats.text_readers import LibsvmFormat
from sofia_py.io.formats.vw_writer import VwWriter
from sofia_py.io.paths import COMPRESSIONS, open_output
from sofia_py.io.read_options import ReadOptions
from sofia_py.model.files import load_model, write_archive
from sofia_py.model.mapping import AppendFormat, MappingJob
from sofia_py.model.prediction import PredictionJob
from sofia_py.rows.block import Rows
from sofia_py.runtime.errors import SofiaError, render_settings
from sofia_py.runtime.progress import log
from sofia_py.tables import opening
from sofia_py.tables.blocks import TableFormat
from sofia_py.tables.convert import convert_to_libsvm
from sofia_py.tables.inference import infer_schema
from sofia_py.tables.settings import InferenceOptions, TableSettings

TEXTS = [
    b"1 1:0.5 2:-0.25 3:12\n-1 1:1 2:2 3:3\n",
    b"\xef\xbb\xbf+1\t1:1E+2  2: 5. 3:-.5 \r\n\r\n# made by a script\r\n? 7:1 2:3\r\n",
    b"2 qid:90000000000000001 1:0.5 # id=a 3:9\n0,2 0:1 4000000000:1e-400\n 4:0.12345678901234567890123\n-1",
    b"1:0.5 3:1 12345678:1.2345678 123456789:123456789\n0:2 1:3.4e38 2:1e-45\n",
    # Long canonical rows, whose tokens fall at every offset of the parser's 64-byte windows.
    b"1 " + b" ".join(b"%d:%d" % (i, i % 3) for i in range(1, 120, 2)) + b"\n0 9:1 10:1\n",
    b"1 " + b" ".join(b"%d:%.*f" % (2**i, i % 15, (-2.1) ** (i % 26 - 9)) for i in range(30)) + b" \n",
    b"1 " + b" ".join(b"%d:%.*f" % (99999980 + i, i % 7, (-1.2) ** i) for i in range(22)) + b"\r\n",
]
TEXT_MODELS = [b"0 1.5 -2 3e-5\n0 0 0.25 7\n0 1 1 1\n", b"0 1:1.5 2:-2\n1 3:7 4000000000:1\n2\n"]
TOKENS = [
    *(bytes([byte]) for byte in b" \t\r\n#:,.+-eE?|019/\0\xb1\xff"),
    *b"qid: nan inf 1e39 e-400 4294967295 4294967296 18446744073709551617 0000000000000000 \xef\xbb\xbf".split(),
]
VALUES = [None, True, -1, 0, 1, 3, 2**31, 2**62, 10**400, -0.5, 1e-300, 1e300, np.nan, "", "1", "nan", [], {}]
VALUES += ["\ud800", "%", ["%"], ["hour"], "(date)", "category", "label", "id"]
VW_LINE = re.compile(rb"(?:N(?:,N)* (?:N )?)?\|n(?: \d+:N)*".replace(b"N", reference_reader.NUMBER))


def mutate_bytes(data, rng):
    """Return `data` after a few random insertions, bit flips, copies or truncations."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        start = rng.randrange(len(data) + 1)
        stop, source = start + rng.choice([0, 0, 1, 1, 2, 9]), rng.randrange(len(data) + 1)
        mutation = rng.randrange(10)
        if mutation < 4:
            data[start:stop] = rng.choice(TOKENS) * rng.choice([1, 1, 1, 1, 2, 17, 400])
        elif mutation < 6:
            data[start : start + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[start : start + 1])
        elif mutation < 8:
            data[start:stop] = data[source : source + rng.randrange(24)]
        elif mutation < 9:
            data[start:stop] = rng.randbytes(stop - start)
        else:
            del data[start:]
    return bytes(data)


def write_to_bytes(write, *arguments, **keywords):
    """Return the bytes that `write(out, *arguments, **keywords)` writes."""
    out = io.BytesIO()
    write(out, *arguments, **keywords)
    return out.getvalue()


def check_text(text, weighted=False):
    """Assert that the parser agrees with the reference on every line, and that each writer can format the rows."""
    options = ReadOptions(max_bad_rows=len(text), label_weights=weighted, max_value=FLOAT32_MAX)
    block = Block(("text",), 0, 0, text + PADDING)
    decoded = LibsvmFormat().decode_block(block, options)
    expected = reference_reader.parse_reference_rows(text, weighted)
    rows = decoded.rows
    reference_reader.assert_rows_match(rows, expected)
    reported_lines = [line for line, reason in decoded.row_errors if render_settings(reason).isprintable()]
    assert reported_lines == rows.line_numbers[rows.is_placeholder].tolist()
    if not len(rows):
        return
    written = reference_reader.parse_reference_rows(
        format_rows(rows.annotations, rows.to_sparse(), 0, 9).tobytes(), weighted
    )
    assert [(row.annotation, row.features) for row in written] == [(row.annotation, row.features) for row in expected]
    assert format_results(rows, rows.line_numbers, with_label=True).tobytes().count(b"\n") == len(rows)
    rows.hash_queries()
    converted, max_index = VwWriter().convert_rows(rows, decoded.parsed)
    lines = converted.tobytes().splitlines()
    assert len(lines) == len(rows.drop_placeholders()) and all(map(VW_LINE.fullmatch, lines))
    validated = LibsvmFormat().decode_block(block, replace(options, validate_only=True))
    copied, index = VwWriter().convert_rows(validated.rows, validated.parsed)
    assert (copied.tobytes(), index, validated.row_errors) == (converted.tobytes(), max_index, decoded.row_errors)


def fuzz_libsvm(rng, path):
    text = mutate_bytes(rng.choice(TEXTS), rng)
    check_text(text, weighted=rng.random() < 0.2)
    path.write_bytes(text)
    options = ReadOptions(rng.choice([0, 0, 1, 9]), rng.choice([0, 9]), line_buffered=rng.random() < 0.2)
    for decoded in LocalFileSource([str(path)], replace(options, verbatim_formats=("vw",))).iter_decoded_blocks():
        VwWriter(labels=rng.choice(["binary", "multiclass", "none"])).convert_rows(decoded.rows, decoded.parsed)


def fuzz_vw(rng, path):
    """Check that any accepted input can be written again, alone or appended to its original line."""
    text = b"1 2 'a|u:2 x:1.5 y :3 c:red |b 7\r\n\n1:0.5 2:1 t| z:-1e3\n-1\t0 |a\tw\n"
    path = path.with_suffix(".vw")
    path.write_bytes(mutate_bytes(text, rng))
    options = ReadOptions(rng.choice([0, 0, 1]), rng.choice([0, 9]), verbatim_formats=("libsvm", "vw"))
    for decoded in LocalFileSource([str(path)], options).iter_decoded_blocks():
        for output in "libsvm", VwWriter(), AppendFormat(VwWriter(), 8):
            MappingJob(build_encoder_models()[0], output)(decoded.rows)


def fuzz_compressed(rng, path):
    """Check that corrupt compressed data is either rejected or decodes to the original."""
    path = path.with_suffix(f".{rng.choice(COMPRESSIONS)}")
    with open_output(str(path)) as out:
        out.write(TEXTS[0] * 9)
    member = path.read_bytes()
    path.write_bytes(member + (mutate_bytes(member, rng) or member))
    rows = Rows.concatenate(list(LocalFileSource([str(path)]).iter_blocks()))
    # gzip allows zeros after a member, so the second member may be only padding.
    member_count = 2 if path.read_bytes()[len(member) :].strip(b"\0") else 1
    reference_reader.assert_rows_match(rows, reference_reader.parse_reference_rows(TEXTS[0] * 9 * member_count))


def fuzz_matrix(rng, path):
    values = np.arange(12).reshape(4, 3).astype(rng.choice(["f4", ">f8", "i2", "f2", "?"]))
    data = write_to_bytes(
        np.save, rng.choice([values, np.asfortranarray(values), npy.make_labelled_records(values[:, 0], values)])
    )
    start = rng.choice([0, *(match.start() for match in re.finditer(rb"\d|True|False", data))])
    stop = start + rng.choice([1, 2, len(data)])
    mutation = mutate_bytes(data[start:stop], rng)
    path.write_bytes(data[:start] + mutation + data[stop:].replace(b" " * (len(mutation) - 1) + b"\n", b"\n", 1))
    for rows in LocalFileSource([str(path)], ReadOptions(max_bad_rows=2)).iter_blocks():
        assert np.isfinite(rows.to_sparse().values).all()
        MappingJob(build_encoder_models()[0])(replace(rows, declared_width=0))  # Otherwise the model rejects its width.


def make_model_inputs(model):
    """Return blocks of input for `model`: a table with missing values, or dense rows and sparse rows."""
    if schema := model.columns.schema:
        table_format, settings = TableFormat(schema), TableSettings(max_bad_rows=9)
        blocks = table_format.split_blocks(io.BufferedReader(io.BytesIO(SAMPLE_TABLE)), ("table",), 0, settings)
        return [table_format.decode_block(block, settings).rows for block in blocks if block.data]
    texts = TEXTS[0], b"1 2:1 9:4\n" + b"0\n" * 9
    return [LibsvmFormat().decode_block(Block(("text",), 0, 0, text + PADDING), ReadOptions()).rows for text in texts]


def compute_model_outputs(model):
    """Return the bytes that mapping and prediction write for `make_model_inputs(model)`."""
    jobs = [MappingJob(model.configure_encoder())]
    if model.head is not None:
        jobs.append(PredictionJob(model, probabilities=True, level=0.5 if model.intervals else None))
    return [
        bytes(job(replace(rows, starts_input=True)).buffers[0]) for rows in make_model_inputs(model) for job in jobs
    ]


def fuzz_table(rng, path):
    """Check that any accepted table gives valid libsvm rows, and features that are finite or missing."""
    if rng.random() < 0.3:
        data = write_to_bytes(
            lambda out: pyarrow.parquet.write_table(pyarrow.csv.read_csv(io.BytesIO(SAMPLE_TABLE)), out)
        )
    else:
        header, body = SAMPLE_TABLE.split(b"\n", 1)
        data = header + b"\n" + body * rng.choice([1, 1, 1, 80])  # pyarrow parses all but the file's start.
    path.write_bytes(mutate_bytes(data, rng).replace(b"qid:", b'"'))
    settings = TableSettings(label="-1", max_bad_rows=rng.choice([0, 9]))
    source = LocalFileSource([str(path)], settings)
    text = b"".join(convert_to_libsvm(source, infer_schema(source, settings, InferenceOptions()), settings))
    assert not any(row.is_bad for row in reference_reader.parse_reference_rows(text))
    source = opening.prepare_training_source(source, is_supervised=True)
    assert not any(np.isinf(rows.features).any() for rows in source.iter_blocks())


def fuzz_text_model(rng, path):
    path.write_bytes(mutate_bytes(rng.choice(TEXT_MODELS), rng))
    for text in compute_model_outputs(load_model(str(path))):
        assert not any(row.is_bad for row in reference_reader.parse_reference_rows(text))


def fuzz_archive_bytes(rng, path):
    """Check that a corrupt archive is either rejected or computes the original outputs."""
    model = rng.choice(build_encoder_models() + build_fitted_models())
    data = write_to_bytes(lambda out: write_archive(model, out))
    start = rng.randrange(2, len(data))
    mutation = mutate_bytes(data[start : start + 8], rng)
    path.write_bytes(data[:start] + (mutation if rng.random() < 0.2 else mutation.ljust(8)[:8]) + data[start + 8 :])
    assert compute_model_outputs(load_model(str(path))) == compute_model_outputs(model)


def fuzz_archive_contents(rng, path, build_models=build_encoder_models):
    """Load a valid zip file with invalid contents, as another program might write."""
    arrays = dict(np.load(io.BytesIO(write_to_bytes(lambda out: write_archive(rng.choice(build_models()), out)))))
    metadata = json.loads(arrays.pop("metadata").tobytes())
    for _ in range(rng.choice([1, 1, 2])):
        if rng.random() < 0.4:
            name = rng.choice(list(arrays))
            array = np.atleast_1d(arrays[name])
            changes = [array[:0], array[1:], array[..., 1:], array[..., :0], array.T, array[::-1], array * 0]
            changes += [np.sign(array).astype("i1"), array.ravel(), np.tile(array, 2)]
            arrays[name] = rng.choice(changes) if rng.random() < 0.5 else _insert_extremes(array, rng)
        else:
            slots = list(_iter_slots(metadata))
            (parent, key), (other, other_key) = rng.choice(slots), rng.choice(slots)
            value = rng.choice([*VALUES, *[other[other_key]] * 4, rng.choice(ENCODERS.names + STEPS.names)])
            parent[key] = json.loads(json.dumps(value))
            if rng.random() < 0.15:
                del parent[key]
    path.write_bytes(write_to_bytes(np.savez, metadata=np.frombuffer(json.dumps(metadata).encode(), "u1"), **arrays))
    model = load_model(str(path))
    with np.errstate(all="ignore"):  # Finite weights can still overflow.
        compute_model_outputs(model)
        lines = [*describe_model(model)]
        if model.columns.schema and len(model.maps) == 1 and model.maps[0].dictionary:
            lines += describe_clusters(model, None)
        "".join(lines).encode()
    assert model.head is None or not model.head.classes or len(sofia_py.Model(model).classes) > 1


def fuzz_blend_contents(rng, path):
    fuzz_archive_contents(rng, path, build_fitted_models)


def _insert_extremes(array, rng):
    """Return a copy of `array` with a few extreme values, which could send a kernel out of bounds."""
    array, limits = array.copy(), (np.finfo if array.dtype.kind == "f" else np.iinfo)(array.dtype)
    for _ in range(rng.choice([1, 2]) * bool(array.size)):
        values = [limits.min, limits.max, 0, 1, 3, 99, -2 * (limits.min < 0)]
        array.flat[rng.randrange(array.size)] = rng.choice(values)
    return array


def _iter_slots(record):
    for key in record if isinstance(record, dict) else range(len(record)):
        yield record, key
        if isinstance(record[key], dict | list):
            yield from _iter_slots(record[key])


TARGETS = {
    "libsvm": fuzz_libsvm,
    "vw": fuzz_vw,
    "compressed": fuzz_compressed,
    "matrix": fuzz_matrix,
    "text_model": fuzz_text_model,
    "table": fuzz_table,
    "archive_bytes": fuzz_archive_bytes,
    "archive_contents": fuzz_archive_contents,
    "blend_contents": fuzz_blend_contents,
}


def run_case(name, number, directory):
    """Run one case, and return "accepted" or "rejected". Any other outcome raises an exception."""
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            TARGETS[name](random.Random(number), Path(directory) / "case")
    except SofiaError as error:
        assert str(error).isprintable()
        return "rejected"
    return "accepted"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", default=list(TARGETS), help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=600, help="CPU seconds, divided among the targets")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int)
    flags = parser.parse_args()
    os.environ["NUMBA_BOUNDSCHECK"] = "1"
    log.disabled = True
    counts, locations = {name: Counter() for name in flags.targets}, set()
    with tempfile.TemporaryDirectory() as directory:
        if flags.case is not None:
            return print(run_case(flags.targets[0], flags.case, directory))
        for name, count in counts.items():
            deadline = time.process_time() + flags.seconds / len(counts)
            while time.process_time() < deadline:
                number = flags.seed * 10**9 + count.total()
                try:
                    count[run_case(name, number, directory)] += 1
                except Exception as error:
                    count["failed"] += 1
                    frame = traceback.extract_tb(error.__traceback__)[-1]
                    if (location := f"{frame.filename}:{frame.lineno}") not in locations:
                        locations.add(location)
                        print(f"--case {number} {name}: {location}: {error!r:.200}", flush=True)
    outcomes = ["accepted", "rejected", "failed"]
    print(
        harness.format_table(
            ["Target", *outcomes], [[name, *(count[outcome] for outcome in outcomes)] for name, count in counts.items()]
        )
    )
    sys.exit(bool(locations))


if __name__ == "__main__":
    main()
