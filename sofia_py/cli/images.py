"""The `sofia-images` command: sample patches from images, and compute pooled features."""

import os
import re
from typing import Any

import click

from sofia_py import __version__
from sofia_py.cli import options
from sofia_py.cli.tool import CommandGroup, check_single_stdin, compile_option, define_command, require_input
from sofia_py.runtime.errors import SettingError

_EXAMPLE = """\b
Example:
  sofia-images patches train/ | sofia-dict --method omp --nonzeros 1 --k 400 --normalize-rows --whiten -o dict
  sofia-images features dict train/ --encoder soft-threshold -o train.npy"""


@click.group("sofia-images", cls=CommandGroup, epilog=_EXAMPLE, context_settings={"max_content_width": 100})
@compile_option
@click.version_option(__version__, message="sofia-py %(version)s")
@click.help_option("--help", "-h")
def main() -> None:
    """Sample patches from images to train a dictionary, and compute pooled features.

    IMAGES are CIFAR binary batches, IDX files, .npy or .npz arrays, image files, or directories of image files
    with a subdirectory for each class.
    """


def _parse_grids(context: Any, parameter: Any, text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,2}(, ?[1-9][0-9]{0,2}){0,15}", text):
        raise click.BadParameter(f"expected the number of regions per side, or a list such as 1,2,4, got {text!r}.")
    return tuple(map(int, text.split(",")))


def _parse_shape(context: Any, parameter: Any, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    if not re.fullmatch(r"[1-9][0-9]{0,8}([x×,][1-9][0-9]{0,8}){1,2}", text):
        raise click.BadParameter(f"expected a shape such as 28x28 or 32x32x3, got {text!r}.")
    return (*map(int, re.split("[x×,]", text)), 1)[:3]  # The channel count defaults to 1.


def _add_image_options(function: Any) -> Any:
    for add_option in (
        options.add_memory_limit_option,
        options.precision_option,
        click.option(
            "--max-side",
            type=options.make_integer_type(1, 2**26),
            metavar="N",
            help="Downscale image files to at most N pixels per side.",
        ),
        click.option(
            "--classes",
            metavar="FILE",
            help="Class names in label order; created if absent. [default for features: MODEL.classes]",
        ),
        click.option(
            "--shape",
            callback=_parse_shape,
            metavar="HxW[xC]",
            help="Read libsvm or .npy rows as images of this shape.",
        ),
        click.option(
            "--descriptor",
            type=click.Choice(["pixels", "sift"]),
            default="pixels",
            help="Patch descriptor. [default: pixels]",
        ),
        click.option(
            "--output",
            "-o",
            default="-",
            metavar="FILE",
            help="Output file: libsvm text, or records if *.npy. [default: stdout]",
        ),
        click.argument("inputs", nargs=-1, metavar="[IMAGES]..."),
    ):
        function = add_option(function)
    return function


@define_command("patches", "sofia-images patches data_batch_*.bin --count 400000 -o patches.npy", main)
@_add_image_options
@click.option(
    "--size",
    type=options.make_integer_type(1, 4096),
    metavar="N",
    help="Patch side in pixels. [default: 6; 16 for sift]",
)
@click.option(
    "--count",
    type=options.make_integer_type(),
    default=400_000,
    metavar="N",
    help="Number of patches to sample. [default: 400000]",
)
@options.seed_option
def write_patches(
    inputs: tuple[str, ...],
    output: str,
    descriptor: str,
    shape: tuple[int, int, int] | None,
    classes: str | None,
    max_side: int | None,
    precision: int,
    size: int | None,
    count: int,
    seed: int,
) -> None:
    """Write a uniform sample of the patches in IMAGES, one per row."""
    from sofia_py.images.features import OutputBlock, write_image_rows
    from sofia_py.images.patches import PixelDescriptor, SiftDescriptor, sample_patches
    from sofia_py.images.sources import read_images
    from sofia_py.io.formats.npy import make_matrix_rows

    _validate_paths(inputs, output, classes)
    patch_descriptor = SiftDescriptor(size or 16) if descriptor == "sift" else PixelDescriptor(size or 6)
    images = read_images(inputs, shape, 1 if descriptor == "sift" else None, classes, max_side)

    def iter_jobs() -> Any:
        rows, labels = sample_patches(images, patch_descriptor, count, seed)
        rows_per_job = max((1 << 18) // rows.shape[1], 1)
        for start in range(0, len(rows), rows_per_job):
            yield rows[start : start + rows_per_job], labels[start : start + rows_per_job]

    def build_block(job: Any) -> OutputBlock:
        rows = make_matrix_rows(*job)
        return rows.labels, rows.annotations, job[0].astype("f4", copy=False)

    # Zeros are written so that a dictionary has a column for every value of a patch.
    write_image_rows(output, build_block, iter_jobs(), precision, keep_zeros=True)


@define_command("features", "sofia-images features dict data_batch_*.bin --encoder soft-threshold -o train.npy", main)
@click.argument("model_path", metavar="MODEL")
@_add_image_options
@click.option(
    "--size",
    type=options.make_integer_type(1, 4096),
    metavar="N",
    help="Patch side in pixels. [default: from the model; 16 for sift]",
)
@click.option(
    "--stride",
    type=options.make_integer_type(1, 2**26),
    metavar="N",
    help="Pixels between patches. [default: 1; 8 for sift]",
)
@click.option("--pool", type=click.Choice(["mean", "max"]), default="mean", help="Pooling function. [default: mean]")
@click.option(
    "--grid",
    callback=_parse_grids,
    default="2",
    metavar="N[,N]...",
    help="Pooling regions per side; 1,2,4 is a pyramid. [default: 2]",
)
@options.encoder_options
def write_features(
    model_path: str,
    inputs: tuple[str, ...],
    output: str,
    descriptor: str,
    shape: tuple[int, int, int] | None,
    classes: str | None,
    max_side: int | None,
    precision: int,
    size: int | None,
    stride: int | None,
    pool: str,
    grid: tuple[int, ...],
    **settings: Any,
) -> None:
    """Write one row per image: its patches encoded with MODEL, and pooled over a grid.

    The default encoder is the one stored in the model, or otherwise that of sofia-map.
    """
    from sofia_py.images.features import ImageFeatureExtractor, write_image_rows
    from sofia_py.images.patches import PixelDescriptor, SiftDescriptor
    from sofia_py.images.pooling import PoolingSettings
    from sofia_py.images.sources import read_images
    from sofia_py.model.files import load_model

    _validate_paths(inputs, output, classes, model_path)
    is_sift = descriptor == "sift"
    patch_descriptor = SiftDescriptor(size or 16) if is_sift else PixelDescriptor(size) if size else None
    model = load_model(model_path).configure_encoder(**settings)
    pooling = PoolingSettings(grid, use_max=pool == "max")
    extractor = ImageFeatureExtractor(model, pooling, patch_descriptor, stride or (8 if is_sift else 1))
    # Training and test directories may have different classes, so their labels are stored beside the model.
    is_pipe = not os.path.isfile(model_path) or model_path.startswith("/dev/")
    default_classes = "-" if is_pipe else f"{model_path}.classes"
    images = read_images(inputs, shape, extractor.channel_count, classes, max_side, default_classes)
    jobs = extractor.split_into_jobs(images)
    write_image_rows(output, lambda images: (images.labels, images.annotations, extractor(images)), jobs, precision)


def _validate_paths(inputs: tuple[str, ...], output: str, classes: str | None, model: str | None = None) -> None:
    from sofia_py.images.sources import strip_array_names
    from sofia_py.io.paths import check_output_paths

    require_input(*inputs)
    check_single_stdin(model, *(inputs or "-"))
    if classes == "-":
        raise SettingError("--classes must be a file path, got '-'")
    check_output_paths([*map(strip_array_names, inputs or "-"), model], [output, classes])
