"""Benchmark text and vector columns on one thread against scikit-learn and pyarrow, and 1 GB of text within --memory.

Usage: python -m bench.columns [text] [vectors] [gigabyte]
"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.feature_extraction.text import HashingVectorizer

from bench.harness import compare_timings, format_table, get_data_directory, measure_run
from sofia_py.io.file_source import LocalFileSource
from sofia_py.rows.ngrams import BUCKET_COUNT
from sofia_py.rows.schema import CHARACTERS, PAIRS, WORDS, Column
from sofia_py.rows.strings import TextArray
from sofia_py.rows.tf_idf import TfIdf, add_document_frequencies, attach_idf
from sofia_py.runtime.threads import use_threads
from sofia_py.tables.opening import prepare_training_source
from sofia_py.tables.settings import TableSettings

MIN_SPEED_UP, MAX_READ_TIME_RATIO = 10, 2
MAX_MEGABYTES = 1024 + 300  # The default --memory, plus the baseline of every tool.


def load_reviews():
    return pd.read_csv(get_data_directory("SOFIA_DATA") / "text_tables/foods/train.csv.xz")


def benchmark_text(_):
    documents = load_reviews().review.tolist()
    texts, table_rows = TextArray.from_list([document.encode() for document in documents]), []
    by_word = HashingVectorizer(token_pattern=r"\w+", ngram_range=(1, 2), dtype=np.float32)
    by_character = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 5), dtype=np.float32)
    for ngrams, peers in ([WORDS, PAIRS], [by_word]), ([WORDS, PAIRS, CHARACTERS], [by_word, by_character]):
        add_document_frequencies(frequencies := np.zeros(BUCKET_COUNT, np.uint32), texts, ngrams)
        tf_idf = TfIdf.from_column(attach_idf(Column("review", ngrams=ngrams), frequencies, len(texts), BUCKET_COUNT))
        times = compare_timings(
            {"sofia": partial(tf_idf, texts), "peer": partial(_transform_documents, peers, documents)}
        )
        rates = [len(texts.data) / 1e6 / timing.seconds for timing in times.values()]
        table_rows.append([", ".join(ngrams), *(f"{rate:.1f} MB/s" for rate in rates), f"{rates[0] / rates[1]:.1f}"])
        if rates[0] < MIN_SPEED_UP * rates[1]:
            yield f"text: under {MIN_SPEED_UP} times scikit-learn's speed"
    print(format_table(["N-grams", "sofia-py", "`HashingVectorizer`", "Ratio"], table_rows))


def _transform_documents(vectorisers, documents):
    for vectoriser in vectorisers:
        vectoriser.transform(documents)


def benchmark_vectors(directory, count=50_000, length=384):
    numbers = np.random.default_rng(0).standard_normal(count * length, np.float32)
    lists = pa.FixedSizeListArray.from_arrays(numbers, length).cast(pa.list_(pa.float32()))
    pq.write_table(pa.table({"id": np.arange(count), "embedding": lists}), path := directory / "vectors.parquet")

    def read_vectors():
        source = prepare_training_source(LocalFileSource([str(path)], TableSettings(id="id")))
        return sum(map(len, source.iter_blocks()))

    times = compare_timings({"sofia": read_vectors, "peer": lambda: len(pq.read_table(path, use_threads=False))}, 5)
    seconds, peer_seconds = (timing.seconds for timing in times.values())
    line = f"{count:,} × {length}", f"{seconds:.2f} s", f"{peer_seconds:.2f} s", f"{seconds / peer_seconds:.2f}"
    print(format_table(["Vectors", "sofia-py, with type inference", "`pyarrow.parquet.read_table`", "Ratio"], [line]))
    if seconds > MAX_READ_TIME_RATIO * peer_seconds:
        yield f"vectors: over {MAX_READ_TIME_RATIO} times pyarrow's time"


def benchmark_gigabyte(directory, byte_count=1e9):
    """Measure peak memory on `byte_count` bytes of text. Documents join two reviews of a class, so few repeat."""
    frame, rng, table_rows = load_reviews(), np.random.default_rng(0), []
    with open(path := directory / "reviews.csv", "w") as file:
        while file.tell() < byte_count:
            others = frame.groupby("score").review.transform(lambda group: rng.permutation(group.to_numpy()))
            frame[["score"]].assign(review=frame.review + " " + others).to_csv(
                file, index=False, header=not file.tell()
            )
    for tool in "sofia-fit", "sofia-kmeans --k 50":
        result = measure_run(f"{tool} {path} --label score --threads 1 -o {directory / 'model.npz'}")
        table_rows.append([f"`{tool}`", f"{result.seconds:.0f} s", f"{result.megabytes:.0f} MB"])
        if result.megabytes > MAX_MEGABYTES:
            yield f"{tool}: over {MAX_MEGABYTES} MB"
    print(format_table(["1 GB of text", "Time", "Peak memory"], table_rows))


if __name__ == "__main__":
    benchmarks = {"text": benchmark_text, "vectors": benchmark_vectors, "gigabyte": benchmark_gigabyte}
    with TemporaryDirectory() as directory, use_threads(1):
        failures = [failure for name in sys.argv[1:] or benchmarks for failure in benchmarks[name](Path(directory))]
    sys.exit("\n".join(failures) or None)
