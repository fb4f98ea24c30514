"""Random input files. They are small, so that a run is quick, but a tool's intermediate data can be large."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from sofia_py import write_libsvm

TABLE_FORMATS = "csv", "parquet"
MATRIX_FORMATS = "libsvm", "sparse", "vw", "npy"
FORMATS = *MATRIX_FORMATS, *TABLE_FORMATS
_MAX_COLUMNS = {
    "libsvm": 200_000,
    "sparse": 2_000_000,
    "vw": 2_000_000,
    "npy": 1_000_000,
    "csv": 2000,
    "parquet": 2000,
}
_MAX_VALUES = {"libsvm": 2e6, "sparse": 1e6, "vw": 1e6, "npy": 4e7, "csv": 1e6, "parquet": 4e6}
_MIN_ROWS, _MAX_SCORES, _MAX_WORDS, _VOCABULARY_SIZE = 40, 3_000_000, 500_000, 50_000


class RandomChooser:
    """Seeded random choices of sizes and flags."""

    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def choose_value(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def choose_optional(self, text, probability=0.3):
        return text if self.rng.random() < probability else ""

    def draw_size(self, minimum, maximum):
        """Return a log-uniform size, except that half of the draws are `maximum`, where failures are most likely."""
        maximum = max(minimum, maximum)
        return round(min(minimum * math.exp(self.rng.uniform(0, 2) * math.log(maximum / minimum)), maximum))


@dataclass(frozen=True)
class InputSpec:
    path: str
    rows: int
    columns: int
    nonzeros: int  # The values per row: fewer than `columns` if the input is sparse.
    classes: int  # 0 means a regression target.
    # A table has each of these columns, unless its size is 0.
    levels: int = 0  # Of the categorical column.
    words: int = 0  # Per cell of the text column.
    length: int = 0  # Of the vector column.
    days: int = 0  # Distinct values of the date column.

    @property
    def is_table(self):
        return self.path.endswith(TABLE_FORMATS)

    @property
    def width(self):
        return self.columns + self.levels + self.length + min(self.rows * self.words, _VOCABULARY_SIZE)

    @property
    def arguments(self):
        """The path, followed by the flags that declare its label and column types."""
        arguments = [self.path]
        if self.is_table:
            arguments.append("--label y")
        if self.levels:
            arguments.append("--categorical shop")
        if self.words:
            arguments.append("--text review")
        return " ".join(arguments)

    def __str__(self):
        names = {"classes": "classes", "levels": "levels", "words": "words", "length": "in a vector", "days": "days"}
        extras = [f"{getattr(self, field)} {name}" for field, name in names.items() if getattr(self, field)]
        return ", ".join([f"{self.rows} × {self.columns}", *extras])


def draw_input(chooser, formats=FORMATS, classes=0, max_rows=300_000, max_values=math.inf, has_dates=False):
    """Write a random file in the working directory, and return its `InputSpec`. Slow jobs can limit its size."""
    file_format = chooser.choose_value(*formats)
    max_values, is_sparse = min(max_values, _MAX_VALUES[file_format]), file_format in ("sparse", "vw")
    max_columns = _MAX_COLUMNS[file_format] if is_sparse else min(_MAX_COLUMNS[file_format], max_values / _MIN_ROWS)
    columns = chooser.draw_size(2, chooser.choose_value(30, max_columns // 10, max_columns))
    nonzeros = min(columns, chooser.draw_size(3, 200)) if is_sparse else columns
    rows = chooser.draw_size(_MIN_ROWS, min(max_rows, max_values / nonzeros))
    spec = InputSpec(f"rows.{file_format}", rows, columns, nonzeros, min(classes, rows // 10, _MAX_SCORES // rows))
    if spec.is_table:
        spec = replace(
            spec,
            levels=chooser.choose_value(0, 1, 1) * chooser.draw_size(2, min(rows // 2, 30_000)),
            words=chooser.choose_value(0, 0, 1) * chooser.draw_size(2, min(5000, min(max_values, _MAX_WORDS) / rows)),
            length=chooser.choose_value(0, 0, 1) * chooser.draw_size(3, min(4096, max_values / rows)),
            days=has_dates * chooser.draw_size(20, min(rows, 20_000)),
        )
    write_input(spec, chooser.rng)
    return spec


def write_input(spec, rng):
    rows, file_format = spec.rows, spec.path.removeprefix("rows.")
    values = rng.random((rows, spec.nonzeros), np.float32)
    signal = values[:, 0] + values[:, 1] ** 2 + rng.normal(0, 0.1, rows)
    labels = signal.argsort().argsort() * spec.classes // rows if spec.classes else signal.round(3)
    if spec.is_table:
        table = pd.DataFrame(values.astype(float).round(3)).add_prefix("x")
        table = table.assign(y=labels, **_make_typed_columns(spec, rng))
        (table.to_csv if file_format == "csv" else table.to_parquet)(spec.path, index=False)
    elif file_format == "npy":
        records = np.zeros(rows, [("label", "f8"), ("features", "f4", (spec.columns,))])
        records["label"], records["features"] = labels, values
        np.save(spec.path, records)
    elif file_format == "libsvm":
        write_libsvm(spec.path, values.round(3), labels)
    else:
        coordinates = np.arange(rows).repeat(spec.nonzeros), rng.integers(spec.columns, size=values.size)
        matrix = sparse.csr_array((values.ravel().round(3), coordinates), (rows, spec.columns))
        write_libsvm(spec.path, matrix, labels)
    if file_format == "vw":  # Each index becomes a name, which the reader hashes.
        path = Path(spec.path)
        path.write_text(re.sub(r"(?m)^(\S+) f", r"\1 |n f", path.read_text().replace(" ", " f")))


def _make_typed_columns(spec, rng):
    rows, columns = spec.rows, {}
    if spec.levels:
        columns["shop"] = np.char.add("s", (rng.permutation(rows) % spec.levels).astype(str))
    if spec.words:  # As in prose, a word's frequency falls with its rank.
        vocabulary = rng.integers(ord("a"), ord("z") + 1, (_VOCABULARY_SIZE, 7), np.uint8)
        vocabulary[:, -1] = ord(" ")
        letters = vocabulary[(_VOCABULARY_SIZE ** rng.random((rows, spec.words))).astype(int)]
        columns["review"] = [cell.tobytes().decode() for cell in letters]
    if spec.length:
        vectors = rng.random((rows, spec.length)).round(3)
        columns["embedding"] = vectors.tolist() if spec.path.endswith("csv") else list(vectors.astype("f4"))
    if spec.days:
        columns["day"] = np.datetime64("1970-01-01") + np.arange(rows) * spec.days // rows
    return columns
