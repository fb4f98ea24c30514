"""The `sofia-kmeans` command."""

import os
from contextlib import ExitStack
from dataclasses import fields, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from sofia_py.cli import options
from sofia_py.cli.input_options import create_source
from sofia_py.cli.kmeans_options import ADVANCED_FLAGS, HELP_GROUPS, add_kmeans_options, resolve_kmeans_flags
from sofia_py.cli.tool import define_command, print_summary
from sofia_py.runtime.errors import SettingError
from sofia_py.runtime.memory import limit_memory

if TYPE_CHECKING:
    from sofia_py.dictionary.trainers.kmeans import KMeansTrainer
    from sofia_py.model.mapping import MappingJob
    from sofia_py.model.model import StoredModel
    from sofia_py.rows.columns import ModelColumns

_EXAMPLES_PER_CLUSTER = 3


@define_command(
    "sofia-kmeans",
    example="""sofia-kmeans shards/ --k 4096 --spherical -o model.npz --assignments clusters.parquet
    sofia-kmeans customers.csv --id name --k auto -o segments.csv
    sofia-kmeans --k 1000 < train.libsvm > centres.txt
    sofia-kmeans --model_in centres.txt --test_file test.libsvm --cluster_assignments_out clusters.txt""",
    advanced_flags=ADVANCED_FLAGS,
    flag_groups=HELP_GROUPS,
)
@add_kmeans_options
def main(**arguments: Any) -> None:
    """Train k-means, and assign rows to the centres or map them to features.

    An INPUT is a file, a directory of files, or - for standard input, which is the default. It contains libsvm or
    VW rows, a table (CSV, Parquet), or a matrix (.npy, .npz, .fvecs, .bvecs, .fbin).

    With only --k the method is selected automatically, and with no output option the model is printed. The flags
    of Sofia-ML's tool are also accepted. Any flag may be spelled with dashes or with underscores.
    """
    from sofia_py.io.paths import check_output_paths, open_output
    from sofia_py.model.files import load_model
    from sofia_py.tables import opening

    flags = resolve_kmeans_flags(**arguments)
    test_outputs = [flags.cluster_assignments_out, flags.cluster_mapping_out]
    render_plot = options.load_plot_function(flags.plot)
    result_paths = [flags.plot, flags.assignments, *test_outputs]
    check_output_paths([*flags.training_file, *flags.test_file], [flags.model_out, *result_paths])
    check_output_paths([flags.model_in], result_paths)
    objectives: dict[str, float] = {}
    with ExitStack() as stack:
        if not flags.training_file:  # Without a training sample, a loaded model may use all of --memory.
            stack.enter_context(limit_memory(flags.memory))
        # All outputs are opened first, and none replaces an existing file until the command succeeds.
        model: Any = flags.model_in and _apply_spherical_flag(flags, load_model(flags.model_in))
        trainer: Any = flags.training_file and _create_trainer(flags, model)
        training_source, test_source = _create_sources(flags, trainer)
        model_file, plot_file = (
            path and stack.enter_context(open_output(path)) for path in (flags.model_out, flags.plot)
        )
        sinks = [stack.enter_context(_open_test_sink(test_source, path)) for path in test_outputs if path]
        table_sink = flags.assignments and stack.enter_context(
            (training_source or test_source).open_sink(flags.assignments)
        )
        if training_source:
            if model:
                training_source = opening.prepare_model_source(training_source, model.columns)
            else:
                training_source = opening.prepare_training_source(training_source)
            model, objectives = _train_model(flags, training_source, trainer, model)
        options.check_dimensionality(flags.dimensionality, model.columns.dimensionality)
        if model_file and not _is_table_description(flags):
            width = flags.dimensionality or model.dimensionality
            _write_model(replace(model, dimensionality=width), model_file, flags.model_out)
        if plot_file:
            plot_file.write(render_plot(model))
        if test_source:
            is_same_input = flags.test_file == flags.training_file
            test_source = training_source if is_same_input else opening.prepare_model_source(test_source, model.columns)
        if sinks or flags.objective_on_test:
            objectives |= _write_test_outputs(flags, test_source, model, sinks)
        if table_sink:
            _write_assignment_table(flags, training_source or test_source, model, table_sink)
        if flags.describe:
            out = model_file if _is_table_description(flags) else stack.enter_context(open_output("-"))
            _write_description(flags, training_source or test_source, model, out)
        stdout_has_data = bool({"-", "/dev/stdout"} & {flags.model_out, *result_paths})
        for stage, value in objectives.items():
            click.echo(f"Objective function value for {stage}: {value:g}", err=stdout_has_data)


def _apply_spherical_flag(flags: SimpleNamespace, model: StoredModel) -> StoredModel:
    """Return `model`, made spherical if requested. A file of centres without a settings line needs the flag."""
    flags.spherical |= model.get_single_dictionary().is_spherical
    return model.to_spherical() if flags.spherical else model


def _create_trainer(flags: SimpleNamespace, start: Any) -> KMeansTrainer:
    from sofia_py.dictionary.trainers.kmeans import KMeansTrainer

    min_k, max_k = flags.k or (None, len(start.get_single_dictionary()))
    settings: dict[str, Any] = {field.name: getattr(flags, field.name, None) for field in fields(KMeansTrainer)}
    radius = flags.l1_lambda if (flags.l1_lambda or 0) > 0 else None
    settings.update(k=max_k, min_k=min_k, l1_radius=radius)
    return KMeansTrainer(**settings)


def _create_sources(flags: SimpleNamespace, trainer: KMeansTrainer | None) -> tuple[Any, Any]:
    is_same_input = flags.training_file == flags.test_file
    needs_objective = flags.objective_after_init or flags.objective_after_training
    needs_passes = needs_objective or flags.plan.needs_data_pass or bool(trainer and trainer.rereads_input)
    has_assignments = bool(flags.assignments)
    has_test_output = bool(flags.cluster_assignments_out or flags.cluster_mapping_out or flags.objective_on_test)
    read_options = replace(flags.read_options, needs_row_indices=has_assignments)

    def create_optional_source(paths: tuple[str, ...], multi_pass: bool) -> Any:
        return create_source(paths, read_options, flags.scheduler, multi_pass) if paths else None

    rereads_training = is_same_input or needs_passes or has_assignments or flags.describe
    training_source = create_optional_source(flags.training_file, rereads_training)
    if is_same_input:
        return training_source, training_source
    test_pass_count = sum([has_assignments, has_test_output, flags.describe])
    return training_source, create_optional_source(flags.test_file, test_pass_count > 1)


def _open_test_sink(source: Any, path: str) -> Any:
    from sofia_py.io.paths import get_extension, open_output

    if get_extension(path) == "npy" and source.is_distributed:
        raise SettingError(f"--scheduler writes text shards and does not support .npy output, got {path}")
    return open_output(path, seekable=True) if get_extension(path) == "npy" else source.open_sink(path)


def _train_model(
    flags: SimpleNamespace, source: Any, trainer: KMeansTrainer, start: StoredModel | None
) -> tuple[StoredModel, dict[str, float]]:
    from sofia_py.dictionary.description import describe_k_candidates
    from sofia_py.dictionary.training import train_dictionary_model
    from sofia_py.model.files import choose_centres_format

    objectives, plan = {}, replace(flags.plan, unit_rows=True) if flags.spherical else flags.plan

    def check_columns(columns: ModelColumns) -> None:
        options.check_dimensionality(flags.dimensionality, columns.dimensionality)
        if flags.model_out and not _is_table_description(flags):
            width = flags.dimensionality or columns.dimensionality
            model_format = choose_centres_format(flags.model_out, trainer.k, columns, width, flags.plan.has_steps)
            if model_format == "npz" and flags.model_out == "-" and os.isatty(1):
                raise SettingError("cannot write a binary model to a terminal; specify a file with --model_out")
            has_text = columns.schema and columns.schema.text_columns
            if model_format in ("csv", "tsv") and (plan.normalize_rows or plan.unit_rows) and not has_text:
                raise SettingError(f"--model_out must be .npz when rows are normalised, got {flags.model_out}")

    def record_objective(stage: str, rows: Any, dictionary: Any) -> None:
        is_requested = flags.objective_after_training if stage == "training" else flags.objective_after_init
        if is_requested:
            objectives[stage] = rows.compute_objective(dictionary)

    model = train_dictionary_model(
        source, trainer, plan, flags.memory, flags.seed, start, check_columns, record_objective
    )
    for line in describe_k_candidates(model.get_single_dictionary()):
        print_summary(line)
    return model, objectives


def _is_table_description(flags: SimpleNamespace) -> bool:
    from sofia_py.io.paths import get_extension
    from sofia_py.model.mapping import TABLE_OUTPUT_FORMATS

    return bool(flags.describe and flags.model_out and get_extension(flags.model_out) in TABLE_OUTPUT_FORMATS)


def _write_model(model: StoredModel, out: Any, path: str) -> None:
    """Write the centres: as a table if the input was one and `path` is CSV or TSV, else as a model file."""
    from sofia_py.io.paths import get_extension
    from sofia_py.model.files import write_centres

    if model.columns.schema and get_extension(path) in ("csv", "tsv"):
        from sofia_py.dictionary.description import write_cluster_descriptions

        write_cluster_descriptions(model, None, out, get_extension(path))
    else:
        write_centres(model, out, path)


def _write_description(flags: SimpleNamespace, source: Any, model: StoredModel, out: Any) -> None:
    from sofia_py.dictionary.description import write_cluster_descriptions
    from sofia_py.io.paths import get_extension
    from sofia_py.kmeans.profiles import compute_cluster_profiles

    extension = get_extension(flags.model_out) if _is_table_description(flags) else ""
    write_cluster_descriptions(model, compute_cluster_profiles(model, source, _EXAMPLES_PER_CLUSTER), out, extension)


def _apply_fast_flag(flags: SimpleNamespace, model: StoredModel) -> StoredModel:
    """Return the model with an approximate search if --fast is set, else unchanged."""
    if not flags.fast:
        return model
    from sofia_py.kmeans.training import to_approximate_model

    return to_approximate_model(model)


def _write_assignment_table(flags: SimpleNamespace, source: Any, model: StoredModel, sink: Any) -> None:
    from sofia_py.io.paths import get_extension
    from sofia_py.kmeans.assignment import AssignmentTableJob

    job_arguments = get_extension(flags.assignments), None, False, flags.nearest, flags.precision
    model = _apply_fast_flag(flags, model) if flags.duplicates is None else model
    job = AssignmentTableJob(model, *job_arguments, radius=flags.duplicates, memory=flags.memory)
    job.write_outputs(source, [sink])


def _write_test_outputs(flags: SimpleNamespace, source: Any, model: StoredModel, sinks: list[Any]) -> dict[str, float]:
    from sofia_py.io.paths import get_extension
    from sofia_py.kmeans.assignment import AssignmentJob

    extension = get_extension(flags.cluster_assignments_out) if flags.cluster_assignments_out else None
    mapping = _create_mapping_job(flags, model, bool(source.schema)) if flags.cluster_mapping_out else None
    job = AssignmentJob(
        _apply_fast_flag(flags, model), extension, mapping, flags.objective_on_test, flags.nearest, flags.precision
    )
    objective = job.write_outputs(source, sinks)
    return {"test": objective} if flags.objective_on_test else {}


def _create_mapping_job(flags: SimpleNamespace, model: StoredModel, is_table: bool) -> MappingJob:
    from sofia_py.features.feature_map import FeatureMap
    from sofia_py.io.formats.vw_writer import VwWriter
    from sofia_py.io.paths import get_extension
    from sofia_py.model.mapping import TABLE_OUTPUT_FORMATS, MappingJob

    is_rbf = flags.cluster_mapping_type == "rbf_kernel"
    feature_map = FeatureMap(model.get_single_dictionary(), steps=model.maps[0].steps)
    model = replace(model, maps=(feature_map,)).configure_encoder(
        "rbf" if is_rbf else "squared-distance",
        threshold=flags.cluster_mapping_threshold,
        top_k=flags.cluster_mapping_sparsity or None,
        gamma=flags.cluster_mapping_param if is_rbf else None,
    )
    extension = get_extension(flags.cluster_mapping_out)
    is_dense = extension == "npy" or (is_table and extension in TABLE_OUTPUT_FORMATS)
    output_format = extension if is_dense else "libsvm"
    return MappingJob(model, VwWriter() if extension == "vw" else output_format, flags.precision)
