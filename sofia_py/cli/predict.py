"""The `sofia-predict` command."""

import click

from sofia_py.cli import options
from sofia_py.cli.input_options import open_source
from sofia_py.cli.tool import check_single_stdin, define_command, require_input
from sofia_py.io.read_options import ReadOptions


@define_command(
    "sofia-predict",
    example="""sofia-predict model test.parquet -o predictions.csv
    sofia-predict model test.libsvm --scores -o probabilities.txt""",
    advanced_flags="--precision --scheduler",
)
@click.argument("model_path", metavar="MODEL")
@options.inputs_argument
@options.output_option
@click.option(
    "--scores",
    is_flag=True,
    help="Write class probabilities; for libsvm input with two classes, only that of the larger label.",
)
@click.option(
    "--interval",
    type=float,
    metavar="LEVEL",
    help="Add the bounds of a prediction interval with this coverage, such as 0.9.",
)
@click.option(
    "--precision",
    type=options.make_integer_type(1, 9),
    metavar="N",
    help="Significant digits. [default: full precision]",
)
@options.scheduler_option
@options.add_read_options(line_buffered=True, table_flags=["id"])
def main(
    model_path: str,
    inputs: tuple[str, ...],
    output: str,
    scores: bool,
    interval: float | None,
    precision: int | None,
    scheduler: str | None,
    read_options: ReadOptions,
) -> None:
    """Write the value or class that MODEL, from sofia-fit, predicts for each row.

    For a table, the output is CSV with a header, or Parquet if its extension is .parquet.
    """
    from sofia_py.io.paths import check_output_paths, get_display_name, get_extension
    from sofia_py.model.feature_ranges import log_out_of_range
    from sofia_py.model.files import load_model
    from sofia_py.model.mapping import warn_unseen_columns
    from sofia_py.model.prediction import PredictionJob, validate_prediction_options

    require_input(*inputs)
    check_single_stdin(model_path, *(inputs or "-"))
    check_output_paths([model_path, *(inputs or "-")], [output])
    model = load_model(model_path)
    validate_prediction_options(model, get_display_name(model_path), scores, interval)
    source = open_source(inputs, read_options, scheduler, columns=model.columns, is_labelled=False)
    job = PredictionJob(model, scores, precision, interval, get_extension(output))
    with source.open_sink(output) as sink:
        summary = source.write_batches(job, [sink], model.scoring_rows)
        if source.schema and not (summary.total or source.is_distributed):
            sink.write(job.format_header(source.schema))
    warn_unseen_columns(summary)
    log_out_of_range(summary.counts, model.columns)
