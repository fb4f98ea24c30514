"""Compare `sofia-kmeans --duplicates` with faiss's exact range search, on one thread.

The rows are the first 100,000 of SOFIA_VECTORS. The time of sofia-kmeans includes training and writing assignments.
That of faiss is the search alone, whose pairs determine the rows that an exact method would flag.
"""

import math
import tempfile

import faiss
import numpy as np
import pandas as pd

from bench.harness import compare_timings, format_table, get_data_directory, measure_run

ROW_COUNT, K, COSINE = 100_000, 300, 0.95
MIN_RECALL, MIN_SPEEDUP = 0.98, 20


def flag_exact_duplicates(offsets, neighbours):
    """Return a mask of the rows that have an earlier neighbour that is not itself a duplicate."""
    flagged = np.zeros(len(offsets) - 1, bool)
    for row in range(len(flagged)):
        matches = neighbours[offsets[row] : offsets[row + 1]]
        flagged[row] = not flagged[matches[matches < row]].all()
    return flagged


def main():
    rows = np.array(np.load(get_data_directory("SOFIA_VECTORS"), mmap_mode="r")[:ROW_COUNT])
    with tempfile.TemporaryDirectory() as directory:
        np.save(f"{directory}/rows.npy", rows)
        flags = f"--k {K} --spherical --seed 1 --threads 1 --duplicates {math.sqrt(2 - 2 * COSINE)}"
        sofia_run = compare_timings(
            {"": f"sofia-kmeans {directory}/rows.npy {flags} --assignments {directory}/out.parquet"}
        )[""]
        flagged = pd.read_parquet(f"{directory}/out.parquet").duplicate_of.notna().to_numpy()

    faiss.omp_set_num_threads(1)
    index = faiss.IndexFlatIP(rows.shape[1])
    index.add(rows)
    faiss_run = measure_run(lambda: index.range_search(rows, COSINE))
    exact = flag_exact_duplicates(faiss_run.result[0], faiss_run.result[2])

    recall, false_positives, speedup = (
        flagged[exact].mean(),
        flagged[~exact].sum(),
        faiss_run.seconds / sofia_run.seconds,
    )
    lines = [
        ["faiss, exact", f"{faiss_run.seconds:.1f}", exact.sum(), 0],
        ["--duplicates", f"{sofia_run.seconds:.1f}", f"{flagged[exact].sum()} ({recall:.2%})", false_positives],
    ]
    print(format_table(["Method", "Seconds", "Duplicates found", "Other rows flagged"], lines))
    is_met = recall >= MIN_RECALL and not false_positives and speedup >= MIN_SPEEDUP
    print(f"{speedup:.1f} × as fast" + ("" if is_met else " (misses a target)"))


if __name__ == "__main__":
    main()
