"""Peak memory at 1 and 10 million rows of kin8nm, from a file and from a pipe."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.harness import format_table, get_data_directory, measure_run

COPIES_PER_MILLION_ROWS = 154
MAX_MEGABYTES, MAX_GROWTH = 300, 0.15


def main(temporary_directory):
    text, centres = (
        (get_data_directory("SOFIA_DATA") / "kin8nm/train.libsvm.txt").read_bytes(),
        temporary_directory / "centres",
    )
    files = [temporary_directory / "1", temporary_directory / "10"]
    for path in files:
        with open(path, "wb") as file:
            file.writelines([text] * COPIES_PER_MILLION_ROWS * int(path.name))
    commands = {
        "sofia-kmeans --memory 32M": f"sofia-kmeans --memory 32M --k 1000 --model_out {centres} --training_file",
        "sofia-map": f"sofia-map {centres} --gamma 0.5 --threshold 0.01",
        "libsvm2vw": "libsvm2vw",
        "sofia-fit --memory 32M --k 300": "sofia-fit --memory 32M --k 300 -o -",
    }
    lines, is_bounded = [], True
    for name, command in commands.items():
        measure_run(f"{command} {files[0]} > /dev/null")  # Warm up the kernel cache.
        for source, template in ("a file", "{0} {1}"), ("a pipe", "cat {1} | {0} -"):
            small, large = (measure_run(template.format(command, path) + " > /dev/null") for path in files)
            lines.append(
                [
                    f"`{name}`",
                    source,
                    *(f"{timing.megabytes:.0f} MB, {timing.seconds:.1f} s" for timing in (small, large)),
                ]
            )
            is_bounded &= large.megabytes < min(MAX_MEGABYTES, small.megabytes * (1 + MAX_GROWTH))
    print(format_table(["Tool", "From", "1 million rows", "10 million"], lines))
    if not is_bounded:
        sys.exit(f"peak memory exceeds {MAX_MEGABYTES} MB, or grows by more than {MAX_GROWTH:.0%}")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
