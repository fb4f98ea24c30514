"""Every tool's peak memory against its --memory, on worst-case input shapes. Arguments select tools."""

import os
import re
import sys
from tempfile import TemporaryDirectory

import numpy as np
from PIL import ExifTags, Image

from bench.harness import format_table, measure_run
from sofia_py import write_libsvm

BASE_MEGABYTES = 300  # The allowance for Python and its libraries.
DEFAULT_MEGABYTES = 1024  # The limit of a tool that has no --memory.
_MAX_KILOBYTES = 4 << 20  # A hard limit, so that a runaway process fails instead of exhausting the machine.
LINEAR_FLAGS = "--task classify --encoder none --loss squared"
SVM_FLAGS = "--encoder none --loss squared-hinge --penalty 1"
CASES = [  # A case may use the model of an earlier one.
    ("sofia-kmeans --k 1000 --iterations 200 --training_file long --memory 32M", "2 million rows"),
    ("sofia-kmeans --k 10 --iterations 20 --training_file wide.npy --memory 64M", "100,000 columns"),
    ("sofia-kmeans --k 100 --iterations 20 --training_file sparse --memory 64M", "a million sparse columns"),
    ("sofia-dict long --k 500 --iterations 20 -o atoms --memory 32M", "2 million rows"),
    ("sofia-dict wide.npy --k 10 --iterations 5 -o wide-atoms --memory 64M", "100,000 columns"),
    ("sofia-map atoms long --top-k 5", "2 million rows, 500 features"),
    ("sofia-map 20000.npy rows.npy --threads 32 --memory 256M", "20,000 features, 32 threads"),
    ("sofia-map 20000.npy rows.npy --to csv -o out.parquet --memory 256M", "20,000 features as Parquet"),
    ("sofia-map wide.npy wide.npy --memory 800M", "400 centres of 100,000 columns"),
    ("sofia-map 12000.npy rows.npy --encoder omp --threads 32", "OMP with 12,000 atoms, 32 threads"),
    ("sofia-fit long --k 100 -o binary --memory 32M", "2 million rows"),
    ("sofia-fit wide.npy --k 10 -o - --memory 64M", "100,000 columns"),
    (f"sofia-fit classes {LINEAR_FLAGS} -o - --memory 100M", "1,000 classes"),
    (f"sofia-fit classes {LINEAR_FLAGS} -o many --memory 1024M", "1,000 classes"),
    ("sofia-fit wide.npy -o - --memory 64M", "100,000 columns, the default model"),
    ("sofia-fit classes --task classify -o - --memory 100M", "1,000 classes, the default model"),
    ("sofia-fit table.csv --label y --k 100 -o tabular --memory 64M", "a table of 500,000 rows"),
    ("sofia-predict many classes classes classes --scores", "1,000 classes"),
    ("sofia-predict many classes --scores --threads 64", "1,000 classes, 64 threads"),
    ("sofia-predict tabular table.csv", "a table of 500,000 rows"),
    ("sofia-predict binary long --scores -o probabilities", "2 million rows"),
    ("sofia-score long probabilities --memory 32M", "2 million rows"),
    ("sofia-ml --training_file long --model_out - --memory 32M", "2 million rows"),
    ("sofia-images patches pictures.npy --shape 32x32x3 -o patches.npy", "400,000 patches"),
    ("sofia-dict patches.npy --k 1600 --iterations 2 -o filters --memory 64M", "400,000 patches"),
    ("sofia-images features filters pictures.npy --shape 32x32x3", "1,600 atoms"),
    ("sofia-images patches photos --threads 32", "24-megapixel photographs, 32 threads"),
    ("sofia-images features filters photos --stride 32 --threads 32 --memory 400M", "the same"),
    (f"sofia-fit pooled.npy {SVM_FLAGS} -o - --threads 32 --memory 256M", "an SVM on 12,800 columns, 32 threads"),
    ("csv2libsvm table.csv --label y", "a table of 500,000 rows"),
    ("libsvm2vw long", "2 million rows"),
]


def write_inputs(rng):
    """Write the input files of `CASES` in the working directory."""

    def write_repeated_rows(name, rows, labels, copies):
        write_libsvm(name, rows, labels)
        with open(name, "r+b") as file:
            file.writelines([file.read()] * (copies - 1))

    def write_npy_records(name, count, width, scale):
        rows = np.zeros(count, [("label", "f8"), ("features", "f4", (width,))])
        rows["label"], rows["features"] = np.arange(count) % 2, np.floor(rng.random((count, width)) * scale)
        np.save(name, rows)

    rows = rng.standard_normal((100_000, 8))
    write_repeated_rows("long", rows, np.sign(rows[:, 0] * rows[:, 1] + rng.standard_normal(len(rows))), 20)
    classes = np.arange(20_000) % 1000
    write_repeated_rows("classes", rng.random((1000, 4))[classes] * 50 + rng.random((20_000, 4)), classes, 1)
    write_npy_records("wide.npy", 400, 100_000, 100)
    write_npy_records("pictures.npy", 600, 32 * 32 * 3, 256)
    write_npy_records("pooled.npy", 4000, 12_800, 100)
    for name, count in ("20000", 20_000), ("12000", 12_000), ("rows", 2000):
        np.save(name, rng.random((count, 16), np.float32))
    os.mkdir("photos")
    photo, rotated_exif = Image.fromarray(rng.integers(256, size=(40, 60, 3), dtype="u1")), Image.Exif()
    rotated_exif[ExifTags.Base.Orientation] = 6
    for index in range(6):
        photo.resize((6000, 4000), Image.Resampling.NEAREST).save(f"photos/{index}.jpg", exif=rotated_exif)
    with open("sparse", "w") as file:
        for _ in range(20_000):
            print(1, *(f"{index + 1}:1" for index in np.unique(rng.integers(10**6, size=50))), file=file)
    with open("table.csv", "w") as file:
        print("a,b,town,y", file=file)
        for a, b, c in rng.standard_normal((500_000, 3)).tolist():
            print(f"{a:.4f},{b:.4f},town {int(abs(c) * 100)},{a * b + c:.3f}", file=file)


def measure_peak_memory(command):
    """Run `command`, and return its peak memory in megabytes and a description of its outcome."""
    if "--threads" not in command:
        command += " --threads 2"
    timing = measure_run(f"ulimit -d {_MAX_KILOBYTES}; {command} -q 2>&1 >/dev/null || echo failed")
    if not timing.result:
        return timing.megabytes, "ok"
    required_size = re.search(r"--memory (\d+M)", timing.result)
    if required_size:
        return timing.megabytes, f"requires {required_size[1]}"
    status = "rejected" if re.search("limit|exceeds|at most", timing.result) else "failed"
    return timing.megabytes, f"{status}: {timing.result.splitlines()[-2:][0]}"


def main(tools):
    write_inputs(np.random.default_rng(0))
    measure_run("sofia-map --compile")
    lines, failures = [], []
    for command, shape in CASES:
        if tools and command.split()[0] not in tools:
            continue
        memory_flag = re.search(r"--memory (\d+)M", command)
        bound = BASE_MEGABYTES + (int(memory_flag[1]) if memory_flag else DEFAULT_MEGABYTES)
        peak, outcome = measure_peak_memory(command)
        tool = re.match(r"sofia-images \w+|\S+", command)[0]
        lines.append([f"`{tool}`", shape, f"{memory_flag[1]}M" if memory_flag else "", bound, f"{peak:.0f}", outcome])
        if peak > bound or outcome.startswith("failed"):
            failures.append(f"{command}: {peak:.0f} MB of {bound}; {outcome}")
    print(format_table(["Tool", "Input", "`--memory`", "Bound, MB", "Peak, MB", "Outcome"], lines))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        main(sys.argv[1:])
