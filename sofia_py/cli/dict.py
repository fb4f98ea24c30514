"""The `sofia-dict` command."""

import re
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from sofia_py.cli import options
from sofia_py.cli.input_options import TRAINING_TABLE_FLAGS, open_source
from sofia_py.cli.tool import check_single_stdin, define_command, require_input
from sofia_py.dictionary.trainers import TRAINERS
from sofia_py.io.read_options import ReadOptions
from sofia_py.runtime.errors import SettingError, SofiaError
from sofia_py.runtime.memory import limit_memory

if TYPE_CHECKING:
    from sofia_py.features.preprocessing import PreprocessingPlan
    from sofia_py.model.model import StoredModel


class TileShapeType(click.ParamType):
    name = "shape"

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        if value in ("auto", "none"):
            return value
        if not re.fullmatch(r"[1-9]\d{0,3}(x[1-9]\d{0,3}){1,2}", value):
            self.fail(f"expected auto, none or a shape such as 8x8 or 6x6x3, got {value!r}", param, ctx)
        return (*map(int, value.split("x")), 1)[:3]


@define_command(
    "sofia-dict",
    example="""
    sofia-dict patches.libsvm --method omp --k 1600 --normalize-rows --whiten -o dict --plot dict.png
    sofia-dict --describe dict patches.libsvm
    """,
)
@options.inputs_argument
@options.output_option
@click.option("--k", type=options.make_integer_type(), metavar="K", help="Number of atoms or centres.")
@click.option(
    "--method",
    type=click.Choice(TRAINERS.names),
    default="kmeans",
    metavar="NAME",
    help=f"Training method: {', '.join(TRAINERS.names)}. [default: kmeans]",
)
@click.option(
    "--nonzeros", type=options.make_integer_type(), metavar="S", help="Non-zeros per row for omp. [default: 1]"
)
@click.option(
    "--lambda", "lambda_", type=options.POSITIVE_FLOAT, metavar="L", help="L1 penalty for sparse-coding. [default: 1]"
)
@click.option(
    "--activation",
    type=options.make_float_type(0.001, 0.999),
    metavar="P",
    help="Target mean activation for rbm and autoencoder. [default: from K and the column count]",
)
@click.option(
    "--iterations",
    type=options.make_integer_type(),
    metavar="N",
    help="Training batches. [default: omp and sparse-coding 300, rbm and autoencoder 2000, kmeans to convergence]",
)
@options.add_preprocessing_options
@click.option("--describe", metavar="MODEL", help="Describe MODEL and, with INPUT, the rows in its clusters.")
@click.option(
    "--examples", type=options.make_integer_type(1, 1000), metavar="N", help="Example rows per cluster. [default: 3]"
)
@click.option("--plot", metavar="FILE.png", help="Plot the atoms.")
@click.option(
    "--tiles",
    type=TileShapeType(),
    help="Tile shape for --plot, such as 6x6x3, or none for a heat map. [default: auto]",
)
@options.seed_option
@options.memory_option
@options.add_read_options(table_flags=(*TRAINING_TABLE_FLAGS, "weight"))
def main(
    inputs: tuple[str, ...],
    output: str,
    describe: str | None,
    examples: int | None,
    plot: str | None,
    tiles: Any,
    read_options: ReadOptions,
    **training_options: Any,
) -> None:
    """Train a dictionary and its preprocessing for sofia-map, or describe an existing model."""
    from sofia_py.io.paths import check_output_paths, open_output

    require_input(*inputs, describe)
    _check_flags(describe, output, training_options)
    render_plot = options.load_plot_function(plot)
    check_output_paths([*(inputs or "-"), describe], [output, plot])
    with ExitStack() as stack:
        plot_file = stack.enter_context(open_output(plot)) if plot else None
        out = stack.enter_context(open_output(output))
        if describe:
            stack.enter_context(limit_memory(training_options["memory"]))
            model = _write_description(describe, inputs, read_options, examples or 3, out, output)
        else:
            model = _train_and_write(inputs, read_options, output, out, **training_options)
        if plot_file:
            plot_file.write(render_plot(model, tiles or "auto"))


def _check_flags(describe: str | None, output: str, training_options: dict[str, Any]) -> None:
    context = click.get_current_context()
    explicit = [name for name in context.params if context.get_parameter_source(name) != ParameterSource.DEFAULT]
    prerequisites = {"examples": "describe", "tiles": "plot"}
    for name in explicit:
        if describe and name in {*training_options, *vars(training_options["plan"]), "no_auto_scale"} - {
            "seed",
            "memory",
        }:
            raise SettingError(f"{_format_flag(name)} is a training option and cannot be combined with --describe")
        if name in prerequisites and prerequisites[name] not in explicit:
            raise SettingError(f"{_format_flag(name)} requires {_format_flag(prerequisites[name])}")
    if not describe and "k" not in explicit:
        raise SettingError("either --k (to train a dictionary) or --describe MODEL is required")
    if not describe and output == "-" and sys.stdout.isatty():
        raise SettingError("cannot write a binary model to a terminal; specify a file with -o")


def _format_flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def _train_and_write(
    inputs: tuple[str, ...],
    read_options: ReadOptions,
    output: str,
    out: Any,
    k: int,
    method: str,
    seed: int,
    memory: int,
    plan: PreprocessingPlan,
    **flags: Any,
) -> StoredModel:
    from sofia_py.dictionary.trainers.base import create_trainer
    from sofia_py.dictionary.training import train_dictionary_model
    from sofia_py.io.paths import get_extension
    from sofia_py.model.files import write_archive, write_centres

    trainer = create_trainer(method, k, **flags)
    is_npy = get_extension(output) == "npy"
    if is_npy and (plan.has_steps or method in ("rbm", "autoencoder")):
        raise SettingError(f"-o {output}: .npy cannot store preprocessing or network biases; use .npz")
    source = open_source(inputs, read_options, None, multi_pass=plan.needs_data_pass or trainer.rereads_input)
    model = train_dictionary_model(source, trainer, plan, memory, seed)
    if is_npy:
        write_centres(model, out, output)
    else:
        write_archive(model, out)
    return model


def _write_description(
    path: str, inputs: tuple[str, ...], read_options: ReadOptions, example_count: int, out: Any, output: str
) -> StoredModel:
    from sofia_py.dictionary.description import describe_model, write_cluster_descriptions
    from sofia_py.io.paths import get_extension
    from sofia_py.io.source import WriteSummary
    from sofia_py.kmeans.profiles import compute_cluster_profiles
    from sofia_py.model.files import load_model
    from sofia_py.model.mapping import TABLE_OUTPUT_FORMATS, warn_unseen_columns

    check_single_stdin(path, *inputs)
    model = load_model(path)
    has_one_dictionary = len(model.maps) == 1 and model.maps[0].dictionary is not None
    profiles = None
    if inputs or (has_one_dictionary and path != "-" and not sys.stdin.isatty()):
        source = open_source(inputs, read_options, None, columns=model.columns)
        profiles = compute_cluster_profiles(model, source, example_count)
        warn_unseen_columns(WriteSummary(profiles.unseen_ids))
        if not profiles.sizes.any():
            if inputs:
                raise SofiaError(f"{source.name}: no rows to describe; --describe requires at least 1")
            profiles = None
    is_table = get_extension(output) in TABLE_OUTPUT_FORMATS
    if not is_table:
        out.write("".join(f"{line}\n" for line in describe_model(model)).encode())
    if is_table or profiles or (has_one_dictionary and model.columns.schema):
        write_cluster_descriptions(model, profiles, out, get_extension(output))
    return model
