"""Benchmark `sofia-kmeans` on three million sharded float16 embeddings, locally and on a local Dask cluster.

The rows are synthetic, and take 2.3 GB in TMPDIR. Arguments are forwarded to the command.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from bench.dask_cluster import DaskCluster
from bench.harness import CORE_COUNT, format_table, measure_run

SHARD_COUNT, ROWS_PER_SHARD, COLUMN_COUNT, TOPIC_COUNT, K = 30, 100_000, 384, 20_000, 4096


def write_shards(output_directory):
    """Write rows distributed around topics of very unequal size, which are distributed around 200 subjects."""
    rng = np.random.default_rng(0)
    subjects = rng.standard_normal((200, COLUMN_COUNT), np.float32)
    topics = subjects[rng.integers(200, size=TOPIC_COUNT)] + rng.standard_normal(
        (TOPIC_COUNT, COLUMN_COUNT), np.float32
    )
    sizes = 1 / (np.arange(TOPIC_COUNT) + 100)
    output_directory.mkdir()
    for shard in range(SHARD_COUNT):
        rows = topics[rng.choice(TOPIC_COUNT, ROWS_PER_SHARD, p=sizes / sizes.sum())]
        rows += rng.standard_normal((ROWS_PER_SHARD, COLUMN_COUNT), np.float32)
        np.save(output_directory / f"{shard}.npy", rows.astype(np.float16))


def main():
    with tempfile.TemporaryDirectory() as directory:
        directory = Path(directory)
        write_shards(directory / "shards")
        command = f"sofia-kmeans {directory}/shards --k {K} --spherical --seed 1 {' '.join(sys.argv[1:])}"
        local = measure_run(f"{command} -o {directory}/local.npz --assignments {directory}/local.parquet")
        with DaskCluster(directory) as cluster:
            cluster.add_workers(CORE_COUNT)
            outputs = f"-o {directory}/dask.npz --assignments {directory}/dask.parquet"
            distributed = measure_run(f"{command} {outputs} --scheduler {cluster.address}")
        local_rows, dask_rows = (pd.read_parquet(directory / f"{name}.parquet") for name in ("local", "dask"))
    table_rows = [
        [f"{CORE_COUNT} threads", f"{local.seconds:.0f}", f"{local.megabytes:.0f}"],
        [f"{CORE_COUNT} Dask workers", f"{distributed.seconds:.0f}", ""],
    ]
    print(format_table(["Workers", "Seconds", "Peak MB"], table_rows))
    assert local_rows.id.equals(dask_rows.id)
    print(
        f"{(local_rows.cluster != dask_rows.cluster).sum()} of {len(local_rows)} rows have a different cluster on Dask"
    )


if __name__ == "__main__":
    main()
