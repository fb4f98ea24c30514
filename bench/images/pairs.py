"""Nine dictionaries by five encoders, cross-validated on CIFAR-10's training images at a reduced size."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from bench.harness import format_table
from bench.images.cifar import get_batch_paths, write_image_subset
from bench.images.recipe import evaluate_svm, train_pixel_dictionary

ENCODERS = {  # Each pair gets the best of these settings.
    "Natural": ["natural"],
    "SC": ["sparse-coding --lambda 1"],
    "OMP-1": ["omp --nonzeros 1"],
    "OMP-10": ["omp --nonzeros 10"],
    "T": [f"soft-threshold --alpha {alpha}" for alpha in (0.1, 0.25, 0.5, 1)],
}
PAPER = {
    "R": [70.5, 74.0, 65.8, 68.6, 73.2],
    "RP": [76.0, 76.6, 70.1, 71.6, 78.1],
    "RBM": [74.1, 76.7, 69.5, 72.9, 78.3],
    "SAE": [74.8, 76.5, 68.8, 71.5, 76.7],
    "SC": [77.9, 78.5, 70.8, 75.3, 78.5],
    "OMP-1": [71.4, 78.7, 71.4, 76.0, 78.9],
    "OMP-2": [73.8, 78.5, 71.0, 75.8, 79.0],
    "OMP-5": [75.4, 78.8, 71.0, 76.1, 79.1],
    "OMP-10": [75.3, 79.0, 70.7, 75.3, 79.4],
}


def add_arguments(parser):
    parser.add_argument("--images", type=int, default=10_000, help="Number of training images. [default: %(default)s]")
    parser.add_argument("--k", type=int, default=400, help="Number of atoms. [default: %(default)s]")
    parser.add_argument("--stride", type=int, default=2, help="Pixels between patches. [default: %(default)s]")
    parser.add_argument("--folds", type=int, default=3, help="Number of validation folds. [default: %(default)s]")
    parser.add_argument("--chart", metavar="FILE", help="Also write heat maps of these results and the paper's.")


def run_experiment(cache, images, k, stride, folds, chart):
    train_paths = get_batch_paths()[0]
    subset = write_image_subset(cache, train_paths, images)

    def measure_accuracy(name, encoder):
        if encoder == "natural" and name in ENCODERS:  # The same codes as in that column.
            encoder = ENCODERS[name][0]
        step = f"{name}-k{k}-{encoder.replace(' --', '-').replace(' ', '')}-stride{stride}-{images}"

        def run_cross_validation():
            dictionary = train_pixel_dictionary(cache, train_paths, name, k)
            with cache.open_features(step, dictionary, [subset], f"--encoder {encoder} --stride {stride}") as train:
                return evaluate_svm(train, folds=folds)

        return cache.cache_json(f"{step}-cv{folds}", run_cross_validation)["validation"]

    measured = np.array(
        [[max(map(partial(measure_accuracy, name), variants)) for variants in ENCODERS.values()] for name in PAPER]
    )
    paper = np.array(list(PAPER.values()))
    lines = [[name, *map("{:.1f} ({:.1f})".format, *rows)] for name, *rows in zip(PAPER, measured, paper)]
    print(format_table(["Dictionary", *ENCODERS], lines))
    print(f"\nCorrelation with the paper's 45 cells: {np.corrcoef(measured.ravel(), paper.ravel())[0, 1]:.2f}.")
    if chart:
        title = f"sofia-py: {images:,} images, k = {k}, stride {stride}"
        _draw_heat_maps({title: measured, "Coates and Ng: 50,000 images, k = 1600, stride 1": paper}, chart)


def _draw_heat_maps(tables, path):
    """Draw a heat map per table, each with a separate colour scale, since only the pattern is compared."""
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, len(tables)), tables.items()):
        colours = axes.imshow(values, cmap="Blues", aspect="auto")
        for (row, column), value in np.ndenumerate(values):
            text_colour = "white" if colours.norm(value) > 0.6 else "black"
            axes.text(column, row, f"{value:.1f}", ha="center", va="center", color=text_colour)
        axes.set_xticks(range(len(ENCODERS)), ENCODERS)
        axes.set_yticks(range(len(PAPER)), PAPER)
        axes.set(xlabel="Encoder", ylabel="Dictionary")
        axes.set_title(title, fontsize=11)
    figure.savefig(path, dpi=90)
