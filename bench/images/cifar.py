"""CIFAR-10 at full size, with the soft threshold."""

from bench.harness import format_table, get_data_directory
from bench.images.recipe import evaluate_soft_threshold, format_result_cells

RECORD_BYTES = 1 + 32 * 32 * 3
TRAINED_AS = {"OMP-10": "OMP-10-long"}  # Its validation accuracy still rises after the default iteration count.
PAPER = {"OMP-1:1600": 79.4, "RP:1600": 79.1, "OMP-10:1600": 80.1, "OMP-1:6000": 81.5}


def get_batch_paths():
    """Return the paths of the training batches, and of the test batch."""
    data = get_data_directory("SOFIA_CIFAR10")
    return [data / f"data_batch_{number}.bin" for number in range(1, 6)], [data / "test_batch.bin"]


def write_image_subset(cache, paths, count):
    """Return the path of a batch file with the first `count` images of `paths`."""
    name = f"{paths[0].stem}-{count}.bin"
    return cache.cache_bytes(name, lambda: b"".join(path.read_bytes() for path in paths)[: count * RECORD_BYTES])


def add_arguments(parser):
    parser.add_argument("rows", nargs="*", default=PAPER, metavar="DICTIONARY:K", help=" ".join(PAPER))


def run_experiment(cache, rows):
    lines = []
    for row in rows:
        name, k = row.split(":")
        result = evaluate_soft_threshold(cache, *get_batch_paths(), TRAINED_AS.get(name, name), k)
        lines.append([f"{name}/T", k, *format_result_cells(result), PAPER.get(row, "")])
    print(format_table(["Dictionary/encoder", "k", "Penalty", "Validation", "Test", "Paper"], lines))
