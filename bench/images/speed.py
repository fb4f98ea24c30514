"""Speed on CIFAR-10: feature extraction relative to sgemm, and the L2-SVM relative to feature extraction."""

import json
import shlex

from bench.harness import CORE_COUNT, format_table, measure_run, measure_sgemm_flops
from bench.images.cifar import get_batch_paths, write_image_subset
from bench.images.recipe import SOFT_THRESHOLD, train_pixel_dictionary

K, PATCHES, PATCH_VALUES, BATCH_IMAGES = 1600, 27 * 27, 6 * 6 * 3, 10_000


def add_arguments(parser):
    pass


def run_experiment(cache):
    train_images, test_images = get_batch_paths()
    dictionary = train_pixel_dictionary(cache, train_images, "OMP-1", K)
    train, test, model = (cache.path / name for name in ("train.npy", "test.npy", "svm.npz"))
    warm_up_images = write_image_subset(cache, test_images, 100)
    _time_command(
        "sofia-images features", SOFT_THRESHOLD, dictionary, warm_up_images, "-o", test
    )  # Compiles the kernels.
    rate, lines = measure_sgemm_flops(), []
    for images, output in (test_images, test), (train_images, train):
        extraction = _time_command("sofia-images features", SOFT_THRESHOLD, dictionary, *images, "-o", output)
        count = BATCH_IMAGES * len(images)
        efficiency = 2 * count * PATCHES * PATCH_VALUES * K / extraction.seconds / rate
        lines.append(
            [f"Features of {count:,} images", *_format_timing(extraction), f"{efficiency:.0%} of the sgemm rate"]
        )
    flags = "--encoder none --loss squared-hinge --memory 4G --json"
    svm = _time_command("sofia-fit", flags, train, "--test", test, "-o", model)
    lines.append(["L2-SVM", *_format_timing(svm), f"{svm.seconds / extraction.seconds:.2f} × the extraction"])
    print(format_table(["Step", "Time", "Memory", "Ratio"], lines))
    accuracy = json.loads(svm.result)["test"]["accuracy"]
    print(f"\nsgemm on {CORE_COUNT} cores: {rate / 1e9:.0f} GFLOP/s. Test accuracy: {accuracy:.2%}.")
    train.unlink()
    test.unlink()


def _time_command(tool, flags, *arguments):
    return measure_run(f"{tool} {flags} {shlex.join(map(str, arguments))}")


def _format_timing(timing):
    return f"{timing.seconds:.1f} s", f"{timing.megabytes:,.0f} MB"
