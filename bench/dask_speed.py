"""Benchmark: map 6.5 million rows of kin8nm on two single-threaded Dask workers, and on two local threads."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.dask_cluster import DaskCluster
from bench.harness import compare_timings, format_table, get_data_directory, measure_run

COPIES, MIN_RELATIVE_RATE = 1000, 0.7


def main(directory):
    sample = get_data_directory("SOFIA_DATA") / "kin8nm/train.libsvm.txt"
    rows, centres = directory / "rows", directory / "centres"
    text = sample.read_bytes()
    with open(rows, "wb") as file:
        file.writelines([text] * COPIES)
    measure_run(f"sofia-kmeans --k 1000 --iterations 500 --random_seed 1 < {sample} > {centres}")
    command = f"sofia-map {centres} {rows} --gamma 0.5 --top-k 20"
    local, parts = directory / "local", directory / "parts"
    with DaskCluster(directory) as cluster:
        cluster.add_workers(2)
        commands = {
            "Two local threads": f"rm -f {local}; {command} --threads 2 -o {local}",
            "Two workers": f"rm -rf {parts}; {command} -o {parts} --scheduler {cluster.address}",
        }
        timings = compare_timings(commands)
    measure_run(f"cat {parts}/part-* | cmp - {local}")
    row_count = COPIES * text.count(b"\n")
    local_seconds, cluster_seconds = (timing.seconds for timing in timings.values())
    relative_rate = local_seconds / cluster_seconds
    lines = [[name, f"{timing.seconds:.1f}", f"{row_count / timing.seconds:,.0f}"] for name, timing in timings.items()]
    print(format_table(["", "Seconds", "Rows/s"], lines))
    sizes = f"{rows.stat().st_size / row_count:.0f} bytes in and {local.stat().st_size / row_count:.0f} out"
    print(f"\nThe workers reach {relative_rate:.0%} of the local rate. A row is {sizes}.")
    sys.exit(relative_rate < MIN_RELATIVE_RATE)


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        main(Path(directory))
