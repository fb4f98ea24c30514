"""For each kind of job, a function that writes a random input and returns it with the commands to run on it.

A later command may use what an earlier one wrote.
"""

import numpy as np
from PIL import Image

from bench.memory_draws.inputs import MATRIX_FORMATS, TABLE_FORMATS, draw_input
from sofia_py.features.encoders import ENCODERS

_MAX_PRODUCTS = 5e9  # Rows × columns × k is limited to this, so that a run takes a second or two.
_MAX_FEATURES = 3e7  # The limit on rows × k, where every feature is written.
# The row and value counts at which each type of fit takes a few seconds.
_MAX_FIT_SIZES = {"stack": (10_000, 3e5), "centres": (20_000, 1e7), "linear": (50_000, 4e7), "vw": (3000, 1e5)}


def _draw_k(chooser, spec, max_k=5000):
    affordable_k = min(_MAX_PRODUCTS / spec.width, _MAX_FEATURES) / spec.rows
    return chooser.draw_size(2, min(max_k, spec.rows // 2, affordable_k))


def _draw_preprocessing_flags(chooser):
    return chooser.choose_value("", "", "--standardize", "--standardize", "--unit-rows", "--whiten", "--normalize-rows")


def _draw_encoder_flags(chooser):
    encoder = chooser.choose_value(*ENCODERS.names)
    output = chooser.choose_value(
        "", "", "-o out.vw", "-o out.npy", "--to csv", "--to csv -o out.parquet", "-o out.zst"
    )
    top_k, unit_length = chooser.choose_optional("--top-k 5"), chooser.choose_optional("--unit-length")
    return f"--encoder {encoder} {top_k} {unit_length} {output}"


def draw_kmeans_job(chooser):
    spec = draw_input(chooser)
    iteration_flags = (
        "--iterations 3",
        "--opt_type batch_kmeans --iterations 2",
        "--opt_type mini_batch_kmeans --iterations 20",
    )
    is_dense = spec.nonzeros == spec.columns and not (spec.levels or spec.words)
    method = chooser.choose_value("", "--fast", "--spherical", "--balance" if is_dense else "", *iteration_flags)
    assignment_flags = f"--cluster_assignments_out out.{chooser.choose_value('txt', 'npy', 'csv')}"
    extra_flags = chooser.choose_value("", "", f"--nearest {chooser.draw_size(1, 200)}", "--cluster_mapping_out mapped")
    if chooser.choose_optional("duplicates"):
        assignment_flags, extra_flags = (
            f"--assignments out.{chooser.choose_value('csv', 'parquet')}",
            f"--duplicates {chooser.choose_value(0, 0.1)}",
        )
    return spec, [
        f"sofia-kmeans {spec.arguments} --k {_draw_k(chooser, spec)} {_draw_preprocessing_flags(chooser)}"
        f" {method} --random_seed 1"
        f" {chooser.choose_optional('--objective_after_training')} --model_out model.npz",
        f"sofia-kmeans --model_in model.npz --test_file {spec.path} {assignment_flags} {extra_flags}",
    ]


def draw_dictionary_job(chooser):
    spec = draw_input(chooser, max_rows=50_000)
    method = chooser.choose_value("random", "samples", "omp", "sparse-coding", "rbm", "autoencoder")
    iteration_flags = "" if method in ("random", "samples") else "--iterations 2"
    return spec, [
        f"sofia-dict {spec.arguments} --k {_draw_k(chooser, spec)} --method {method} {iteration_flags}"
        f" {_draw_preprocessing_flags(chooser)}"
        f" {chooser.choose_optional('--plot atoms.png', 0.15)} -o model",
        f"sofia-map model {spec.path} {_draw_encoder_flags(chooser)}",
        f"sofia-dict --describe model {spec.path}",
    ]


def draw_mapping_job(chooser):
    spec = draw_input(chooser, ("libsvm", "sparse", "npy"))
    k = chooser.draw_size(1, min(30_000, 3e7 / spec.width, min(_MAX_PRODUCTS / spec.width, _MAX_FEATURES) / spec.rows))
    centres = chooser.rng.integers(1, 10, (k, 1 + spec.columns), np.uint8)  # Text starts at feature 0.
    path = chooser.choose_value("centres.npy", "centres.txt")
    if path.endswith("npy"):
        np.save(path, centres[:, 1:].astype(np.float32))
    else:  # A digit and a space for each value; np.savetxt would take a minute.
        text = np.stack([centres + ord("0"), np.full_like(centres, ord(" "))], axis=2)
        text[:, -1, 1] = ord("\n")
        text.tofile(path)
    return f"{spec}, k = {k}", [f"sofia-map {path} {spec.path} {_draw_encoder_flags(chooser)}"]


def draw_fit_job(chooser):
    return _draw_fit_commands(chooser, MATRIX_FORMATS)


def draw_table_fit_job(chooser):
    return _draw_fit_commands(chooser, TABLE_FORMATS, time_flag=chooser.choose_optional("--time day"))


def _draw_fit_commands(chooser, formats, time_flag=""):
    method = chooser.choose_value("stack", "stack", "centres", "centres", "linear", "linear", "vw")
    classes = chooser.choose_value(
        0, 2, 2 if method == "vw" else chooser.draw_size(3, 40 if method == "stack" else 300)
    )
    spec = draw_input(chooser, formats, classes, *_MAX_FIT_SIZES[method], has_dates=bool(time_flag))
    fit_command = f"sofia-fit {spec.arguments} --task {'classify' if classes else 'regress'} {time_flag} -o model"
    # A long search repeats the same allocations for each step and fold, so it gets a time budget.
    is_wide = spec.is_table and spec.columns + spec.length > 300
    if method == "vw" or is_wide or (method == "stack" and time_flag and spec.rows > 3000):
        fit_command += " --time-budget 4"
    if method == "vw":
        return spec, [f"{fit_command} --for-vw", f"sofia-map model {spec.path} --to vw"]
    loss = chooser.choose_value("squared", "logistic", "squared-hinge") if classes else "squared"
    choices = {
        "centres": f"--k {_draw_k(chooser, spec, 1000)}",
        "linear": f"--encoder none --loss {loss} --penalty 0.01",
    }
    extra_flags = chooser.choose_value("", "", f"--test {spec.path}", f"--validation {spec.path}", "--report page.html")
    return spec, [
        f"{fit_command} {choices.get(method, '')} {chooser.choose_optional('--no-stored-rows', 0.2)} {extra_flags}",
        f"sofia-predict model {spec.path} {'--scores' if classes else ''} -o predictions.csv",
        chooser.choose_optional(f"sofia-score {spec.path} predictions.csv {'--label y' if spec.is_table else ''}"),
    ]


def draw_sgd_job(chooser):
    spec = draw_input(chooser, MATRIX_FORMATS, classes=2)
    hashing = chooser.choose_optional(f"--hash_mask_bits {chooser.draw_size(10, 22)}") if spec.columns <= 1000 else ""
    loop = chooser.choose_value("stochastic", "roc", "rank", "combined-ranking")
    return spec, [
        f"sofia-ml --training_file {spec.path} --loop_type {loop} --iterations 100 {hashing} --model_out model",
        f"sofia-ml --model_in model --test_file {spec.path} {hashing} --results_file results",
        chooser.choose_optional(f"sofia-score {spec.path} results"),
    ]


def draw_conversion_job(chooser):
    spec = draw_input(chooser, TABLE_FORMATS, classes=chooser.choose_value(0, 2))
    return spec, [f"csv2libsvm {spec.arguments} -o rows.libsvm", "libsvm2vw rows.libsvm"]


def draw_images_job(chooser):
    side, channels, size = chooser.draw_size(16, 2500), chooser.choose_value(1, 3), chooser.draw_size(2, 16)
    count = chooser.draw_size(1, min(2000, 6e6 / side**2))
    pixels = chooser.rng.integers(256, size=(count, side, side, channels), dtype=np.uint8)
    source = chooser.choose_value("images.npy", "image.bmp") if count == 1 else "images.npy"
    np.save("images.npy", pixels)
    Image.fromarray(pixels[0].squeeze()).save("image.bmp")
    k, width = chooser.draw_size(2, 4000), size * size * channels
    np.save("atoms.npy", chooser.rng.standard_normal((k, width), np.float32))
    stride = int(max(1, count * side**2 * k * max(width, 100) / _MAX_PRODUCTS) ** 0.5)
    encoder = chooser.choose_value("soft-threshold", "soft-threshold", "triangle", "rbf", "omp --nonzeros 2")
    grid = chooser.choose_value("1", "2", "1,2,4", "8") if count * k < 1e5 else "2"
    return f"{count} × {side} × {side} × {channels}, k = {k}", [
        f"sofia-images patches {source} --size {size} --count {chooser.draw_size(100, 3e7 / width)} -o patches.npy",
        f"sofia-images features atoms.npy {source} --stride {stride} --encoder {encoder} --grid {grid}"
        f" {chooser.choose_optional('-o out.npy')}",
    ]


JOBS = {
    "kmeans": draw_kmeans_job,
    "dictionary": draw_dictionary_job,
    "mapping": draw_mapping_job,
    "fit": draw_fit_job,
    "fit_table": draw_table_fit_job,
    "stochastic": draw_sgd_job,
    "conversion": draw_conversion_job,
    "images": draw_images_job,
}
