"""The `sofia-map` command."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import click

from sofia_py.cli import options
from sofia_py.cli.input_options import open_source
from sofia_py.cli.tool import check_single_stdin, define_command, require_input
from sofia_py.io.read_options import ReadOptions
from sofia_py.runtime.errors import SettingError
from sofia_py.runtime.progress import log


@define_command(
    "sofia-map",
    example="""sofia-map centres.txt train.libsvm -o train.vw
    sofia-map centres.npz train.vw --append | vw -d /dev/stdin""",
    advanced_flags="--split --precision --namespace --first-label --first-feature --memory --scheduler",
)
@click.argument("model_path", metavar="MODEL")
@options.inputs_argument
@options.output_option
@options.encoder_options
@click.option(
    "--threshold", type=options.NON_NEGATIVE_FLOAT, metavar="T", help="Drop codes whose magnitude is below T."
)
@click.option(
    "--top-k",
    type=options.make_integer_type(),
    metavar="N",
    help="Keep each row's N largest codes, or its N smallest distances.",
)
@click.option(
    "--shrink/--no-shrink",
    default=None,
    help="Subtract the --threshold or --top-k cutoff from the remaining magnitudes.",
)
@click.option("--unit-length/--no-unit-length", default=None, help="Scale each row of features to length 1.")
@click.option(
    "--split/--no-split", default=None, help="Write a negative code j as the positive feature k + j. [default: split]"
)
@click.option(
    "--keep-columns/--no-keep-columns",
    default=None,
    help="Write the scaled input columns after the codes. [default: in the default mapping, if they are few]",
)
@click.option(
    "--to",
    type=click.Choice(["libsvm", "vw", "npy", "csv"]),
    help="Output format. [default: from the extension of -o, else libsvm]",
)
@click.option("--append", is_flag=True, help="Append the features to each unmodified libsvm or VW input line.")
@click.option(
    "--first-feature",
    type=options.make_integer_type(1, 2**32 - 1),
    metavar="N",
    help="Index of the first appended feature in libsvm rows. [default: after the model's columns]",
)
@options.table_precision_option
@options.vw_style_options
@click.option("--save", metavar="ARCHIVE", help="Save the model with its encoder settings to this archive.")
@options.add_memory_limit_option
@options.scheduler_option
@options.add_read_options(line_buffered=True, table_flags=("label", "id"))
def main(
    model_path: str,
    inputs: tuple[str, ...],
    output: str,
    to: str | None,
    append: bool,
    first_feature: int | None,
    precision: int | None,
    namespace: str | None,
    labels: str | None,
    first_label: int | None,
    save: str | None,
    scheduler: str | None,
    read_options: ReadOptions,
    **settings: Any,
) -> None:
    """Encode rows against the centres or atoms of MODEL.

    With no flag, the mapping is the one stored in the model: for automatic k-means, the local encoder and
    the scaled columns. Otherwise, and with --gamma, --threshold or --top-k, the encoder is rbf for k-means
    centres and natural for other dictionaries. With --save and a terminal as the input, only the model is written.
    """
    from sofia_py.io.formats.npy import NpyWriter
    from sofia_py.io.formats.vw_writer import APPENDED_NAMESPACE, VwWriter
    from sofia_py.io.paths import check_output_paths, get_extension, open_output
    from sofia_py.model.files import load_model, write_archive
    from sofia_py.model.mapping import TABLE_OUTPUT_FORMATS, AppendFormat, MappingJob, warn_unseen_columns

    require_input(*inputs, save)
    extension = get_extension(output)
    is_table_output = extension in TABLE_OUTPUT_FORMATS
    if not to and extension in ("vw", "npy", "parquet"):
        to = extension
    vw_options = options.drop_none_values(namespace=namespace, labels=labels, first_label=first_label)
    if first_feature and not append:
        raise SettingError(f"--first-feature {first_feature} requires --append")
    if append and (to not in (None, "libsvm", "vw") or is_table_output or labels or first_label):
        raise SettingError("--append cannot be combined with table or .npy output, --labels or --first-label")
    if vw_options and to != "vw" and not append:
        raise SettingError("--namespace, --labels and --first-label require --to vw")
    if to == "npy" and scheduler:
        raise SettingError("--scheduler cannot write .npy output; use a text format")
    if save and get_extension(save) == "npy":
        raise SettingError(f"--save writes an archive, so {save} cannot end in .npy; use .npz")
    check_single_stdin(model_path, *(inputs or "-"))
    check_output_paths(inputs or "-", [output, save])
    check_output_paths([model_path], [output])
    model = load_model(model_path)
    if append and model.maps[0].default_encoder and settings["keep_columns"] is None:
        settings["keep_columns"] = False  # The input lines already have the columns.
    model = model.configure_encoder(**settings)
    vw_writer = VwWriter(**vw_options) if to == "vw" and not append else None
    verbatim_formats = ("libsvm", "vw") if append else ("vw",) if vw_writer else ()
    read_options = replace(read_options, verbatim_formats=verbatim_formats)
    output_format: Any = vw_writer
    if append:
        first_feature = first_feature or max(model.dimensionality, model.columns.dimensionality)
        output_format = AppendFormat(
            VwWriter(APPENDED_NAMESPACE if namespace is None else namespace), first_feature, to
        )
    width = model.width

    with ExitStack() as outputs:
        if save:
            write_archive(model, outputs.enter_context(open_output(save)))
            if not inputs and sys.stdin.isatty():
                return
        source = open_source(inputs, read_options, scheduler, columns=model.columns)
        if is_table_output and (to == "csv" or (source.schema and not to)):
            to = extension
        elif is_table_output and not to:
            log.warning("writing libsvm rows to %s because the input is not a table; use --to csv for a table", output)
        job = MappingJob(model, output_format or to or "libsvm", precision)
        if to == "npy":
            npy_writer = NpyWriter(outputs.enter_context(open_output(output, seekable=True)), "f4", (width,))
            summary = source.write_batches(job, [npy_writer], job.batch_rows)
            npy_writer.update_header()
        else:
            sink = outputs.enter_context(source.open_sink(output))
            summary = source.write_batches(job, [sink], job.batch_rows)
        warn_unseen_columns(summary)
        if vw_writer:
            vw_writer.warn_about_hash_bits(width, summary.maximum)
