"""The `sofia-fit` command, and the shell commands that `--for-vw` prints."""

import os
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import click

from sofia_py.cli import options
from sofia_py.cli.input_options import COLUMN_LIST_OPTION, LAYOUT_FLAGS, TRAINING_TABLE_FLAGS, open_source
from sofia_py.cli.tool import check_single_stdin, define_command, print_summary, require_input
from sofia_py.features.encoders import ENCODERS
from sofia_py.fitting.settings import LOSSES, SCALES, TASKS, FitSettings
from sofia_py.runtime.errors import SettingError
from sofia_py.runtime.progress import log
from sofia_py.tables.settings import TableSettings

# POSIX tools only, as macOS has no shuf. Unlike shuf, sort does not need the rows to fit in memory.
_SHUFFLE_PIPELINE = r"""| awk 'BEGIN {srand(1)} {printf "%.9f\t%s\n", rand(), $0}' | LC_ALL=C sort | cut -f 2-"""


def format_vw_commands(vw_plan: dict[str, Any], paths: Sequence[str], read_options: Any, scheduler: str | None) -> str:
    """Return shell lines that map the training rows and train VW. `paths` lists the model, then the inputs."""
    model_path, *input_paths = paths
    input_words, guard_lines = (list(map(shlex.quote, input_paths)), []) if scheduler else _quote_inputs(input_paths)
    defaults, settings = TableSettings(), {}
    for name in "skip_lines", "max_bad_rows", "label_weights", *LAYOUT_FLAGS:
        if getattr(read_options, name) != getattr(defaults, name):
            settings[name] = getattr(read_options, name)
    settings |= {"to": "vw"} | vw_plan["libsvm2vw"]
    map_command = ["sofia-map", shlex.quote(model_path), *input_words, *_format_flags(settings)]
    if scheduler:  # The inputs may be readable only by the workers.
        map_command += ["--scheduler", shlex.quote(scheduler), "-o train.parts && cat train.parts/part-*"]
    if vw_plan["shuffle"]:
        map_command.append(_SHUFFLE_PIPELINE)
    mapped_path, used_paths = "train.vw", {os.path.realpath(path) for path in [*paths, "/dev/stdin"]}
    while os.path.realpath(mapped_path) in used_paths:  # The redirection would truncate an input of that name.
        mapped_path = f"mapped.{mapped_path}"
    vw_command = shlex.join(["vw", "-d", mapped_path, *vw_plan["flags"], "-f", "model.vw"])
    return "\n".join([*guard_lines, " ".join([*map_command, ">", mapped_path]), vw_command])


def _quote_inputs(paths: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return a shell word for each input, and guard lines. A consumed pipe becomes a variable that must be set."""
    words, guard_lines = [], list[str]()
    for path in paths or "-":
        real_path = os.path.realpath("/dev/stdin" if path == "-" else path)  # Resolves `< train.libsvm`.
        if os.path.isfile(real_path) or os.path.isdir(real_path):
            words.append(shlex.quote(real_path if path == "-" or path.startswith("/dev/") else path))
            continue
        variable = f"ROWS{len(guard_lines) or ''}"
        log.warning("the printed commands cannot reread a pipe; set %s to a file with the same rows", variable)
        words.append(f'"${variable}"')
        guard_lines.append(f': "${{{variable}:?must name a file of the training rows}}"')
    return words, guard_lines


def _format_flags(settings: dict[str, Any]) -> list[str]:
    words = []
    for name, value in settings.items():
        flag = ("--no-" if value is False else "--") + name.replace("_", "-")
        for item in value if isinstance(value, tuple) else [value]:
            words += [flag] if isinstance(item, bool) else [flag, str(item)]
    return [shlex.quote(word) for word in words]


@define_command(
    "sofia-fit",
    example="""sofia-fit train.csv --label price --id sku -o model
    sofia-fit train.libsvm -o model --test test.libsvm --report report.html""",
    advanced_flags="""--positive --k --gamma --encoder --loss --penalty --scale --cv --unlabeled --time-budget --seed
    --scheduler --tweedie-power --quantile --exposure --increasing --decreasing""",
)
@options.inputs_argument
@click.option("--output", "-o", metavar="MODEL", help="Output model file. [required]")
@click.option(
    "--task", type=click.Choice(TASKS), default="auto", help="Type of task. [default: inferred from the labels]"
)
@click.option("--test", metavar="FILE", help="Score the model on this file, which is not used for tuning.")
@click.option("--validation", metavar="FILE", help="Tune on this file instead of held-out training rows.")
@click.option(
    "--threshold-for",
    "aim",
    metavar="OBJECTIVE",
    help="Tune the binary decision threshold for f1, precision=0.9 or recall=0.8.",
)
@options.positive_option
@click.option("--class-weight", type=click.Choice(["balanced"]), help="Give every class the same total weight.")
@click.option("--report", "report_path", metavar="FILE.html", help="Write an HTML report on the model.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON, on standard output.")
@click.option("--for-vw", is_flag=True, help="Tune a sparse map for Vowpal Wabbit, and print the commands.")
@click.option(
    "--stored-rows/--no-stored-rows",
    default=None,
    help="Let the model store training rows, for accuracy; or not even hashes of rare categories and words.",
)
@click.option("--k", type=options.make_integer_type(), metavar="K", help="Number of centres.")
@click.option("--gamma", type=options.POSITIVE_FLOAT, metavar="G", help="Gamma of a single rbf or laplacian map.")
@click.option(
    "--encoder",
    type=click.Choice([*ENCODERS.names, "none"]),
    metavar="NAME",
    help=f"Encoder: {', '.join(ENCODERS.names)}; or none, for a linear model of the columns.",
)
@click.option("--loss", type=click.Choice(LOSSES), metavar="NAME", help=f"Loss function: {', '.join(LOSSES)}.")
@options.tweedie_power_option
@options.quantile_option
@click.option("--exposure", metavar="COLUMN", help="Predict a rate times this column, under a log link.")
@click.option("--increasing", **COLUMN_LIST_OPTION, help="Columns in which the prediction never decreases.")
@click.option("--decreasing", **COLUMN_LIST_OPTION, help="Columns in which the prediction never increases.")
@click.option("--penalty", type=options.POSITIVE_FLOAT, metavar="P", help="L2 penalty: minimise mean loss + P/2 |w|^2.")
@click.option("--scale", type=click.Choice(SCALES), help="Column scaling method.")
@click.option(
    "--cv",
    "folds",
    type=options.make_integer_type(2, 100),
    metavar="FOLDS",
    help="Number of cross-validation folds or, with --time, of backtests.",
)
@click.option("--unlabeled", metavar="FILE", help="Additional rows, used only to train the centres.")
@click.option(
    "--time-budget", type=options.POSITIVE_FLOAT, metavar="SECONDS", help="Shorten the search to fit this time budget."
)
@options.seed_option
@options.memory_option
@options.scheduler_option
@options.add_read_options(table_flags=[*TRAINING_TABLE_FLAGS, "weight", "group", "time"])
def main(
    inputs: tuple[str, ...],
    output: str | None,
    test: str | None,
    validation: str | None,
    report_path: str | None,
    as_json: bool,
    unlabeled: str | None,
    scheduler: str | None,
    read_options: TableSettings,
    **flags: Any,
) -> None:
    """Fit a model that predicts the rows' labels.

    By default it stacks kernel ridge regression, nearest neighbours and an additive model, and tunes them on the
    training rows. Any of --k, --gamma, --encoder, --penalty and --scale fits one component instead, as does a
    squared, squared-hinge or logistic --loss.
    """
    from sofia_py.evaluation.model_scores import validate_test_source
    from sofia_py.evaluation.scores import to_json
    from sofia_py.evaluation.summary import format_fit_summary
    from sofia_py.fitting.fit import fit_model
    from sofia_py.io.paths import check_output_paths, open_output
    from sofia_py.model.files import write_archive
    from sofia_py.rows.columns import ModelColumns

    require_input(*inputs)
    input_paths = [*(inputs or "-"), test, validation, unlabeled]
    if output is None:
        raise SettingError("-o is required: it names the output model file")
    settings = FitSettings(**flags)
    if settings.for_vw and (report_path or validation or output == "-"):
        raise SettingError("--for-vw cannot be combined with -o -, --report or --validation")
    read_options = replace(read_options, skips_empty_rows=True)
    check_single_stdin(*input_paths)
    check_output_paths(input_paths, [output, report_path, "-" if as_json else None])
    with ExitStack() as outputs:
        model_file = outputs.enter_context(open_output(output))
        report_file = outputs.enter_context(open_output(report_path)) if report_path else None
        training_source = open_source(
            inputs, read_options, scheduler, multi_pass=True, is_supervised=True, stored_rows=settings.stored_rows
        )
        columns = ModelColumns.from_schema(training_source.schema)
        open_matching_source = partial(open_source, read_options=read_options, scheduler=scheduler, columns=columns)
        test_source = open_matching_source([test], multi_pass=True) if test else None
        test_row_count = validate_test_source(test_source) if test_source else 0
        unlabeled_source = open_matching_source([unlabeled], is_labelled=False) if unlabeled else None
        validation_source = open_matching_source([validation]) if validation else None
        if settings.for_vw:
            from sofia_py.fitting.for_vw.fit import fit_for_vw

            result = fit_for_vw(training_source, settings, unlabeled_source)
        else:
            result = fit_model(training_source, settings, unlabeled_source, validation_source)
        if test_source:
            result = result.add_test_scores(test_source, test_row_count, settings.memory)
        result = result.add_importances(thorough=bool(report_path))
        write_archive(result.model, model_file)
        if report_file:
            report_file.write(result.render_report(training_source.name).encode(errors="replace"))
        # Print before the outputs are committed, so that a failure of standard output leaves existing files intact.
        if as_json:
            click.echo(to_json(result.summary.to_json_dict()))
        else:
            print_summary(format_fit_summary(result.summary))
            if result.summary.vw:
                click.echo(format_vw_commands(result.summary.vw, [output, *inputs], read_options, scheduler))
