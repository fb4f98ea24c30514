"""The sofia-ml command."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from sofia_py.cli import options
from sofia_py.cli.options import NON_NEGATIVE_FLOAT, POSITIVE_FLOAT, make_float_type, make_integer_type
from sofia_py.cli.tool import Decorator, check_single_stdin, define_command, print_summary, require_input
from sofia_py.runtime.errors import SettingError
from sofia_py.sgd.settings import DEFAULT_ITERATIONS, LEARNERS, LOOPS, SCHEDULES, SgdSettings

if TYPE_CHECKING:
    from sofia_py.sgd.weights import SgdModel

option = click.option

_VW_HASH_WIDTH = 1 << 20  # A model file lists every weight, so VW feature names are hashed to this width.


def _make_choice_option(flag: str, name: str, choices: Iterable[str], description: str) -> Decorator:
    default, *others = choices
    help_text = f"{description}: {', '.join([default, *others])}. [default: {default}]"
    return option(flag, name, type=click.Choice([default, *others]), default=default, metavar="NAME", help=help_text)


def _make_number_option(flag: str, value_type: Any, metavar: str, description: str, name: str = "") -> Decorator:
    name = name or flag.lstrip("-")
    default = getattr(SgdSettings, name)
    return option(
        flag, name, type=value_type, default=default, metavar=metavar, help=f"{description}. [default: {default:g}]"
    )


# Scripts parse the summary line, since the tool has no --json. Keep its metrics and their six digits.
_REPORTED_METRICS = "accuracy", "precision", "recall", "auc", "rmse", "r2", "ndcg", "ndcg_at_10"


@define_command(
    "sofia-ml",
    example="""sofia-ml --training_file train.libsvm --loop_type roc --lambda 0.01 --model_out weights.txt
    sofia-ml --model_in weights.txt --test_file test.libsvm --results_file results.txt""",
)
@option("--training_file", metavar="FILE", help="Training rows. Any FILE may be - for stdin or stdout.")
@option("--test_file", metavar="FILE", help="Test rows to predict and score.")
@option("--model_in", metavar="FILE", help="Weights file to predict with, or to continue training from.")
@option("--model_out", metavar="FILE", help="Output weights file: one line, with the bias first.")
@option("--results_file", metavar="FILE", help="Output file for each test row's prediction, a tab and its label.")
@_make_choice_option("--learner_type", "learner", LEARNERS, "Update rule")
@_make_choice_option("--loop_type", "loop", LOOPS, "Sampling loop")
@_make_choice_option("--eta_type", "schedule", SCHEDULES, "Learning rate schedule")
@_make_number_option("--lambda", NON_NEGATIVE_FLOAT, "L", "Regularisation strength", name="lambda_")
@option(
    "--iterations",
    type=make_integer_type(0),
    metavar="N",
    help=f"Number of rows or pairs to sample. [default: {DEFAULT_ITERATIONS}, or more to converge]",
)
@_make_number_option("--rank_step_probability", make_float_type(0, 1), "P", "Fraction of pair steps in combined-*")
@_make_number_option("--passive_aggressive_c", POSITIVE_FLOAT, "C", "Maximum step of passive-aggressive")
@_make_number_option("--passive_aggressive_lambda", NON_NEGATIVE_FLOAT, "L", "Regularisation of passive-aggressive")
@_make_number_option("--perceptron_margin_size", NON_NEGATIVE_FLOAT, "M", "Margin of margin-perceptron")
@option("--no_bias_term", is_flag=True, help="Set the bias feature to 0 instead of 1.")
@option(
    "--hash_mask_bits",
    type=make_integer_type(0, 30),
    metavar="B",
    help="Hash features and their products into 2^B weights. [default: as in --model_in, or 0 for off]",
)
@_make_choice_option("--prediction_type", "prediction", ["linear", "logistic"], "Scale of the predictions")
@option("--training_objective", is_flag=True, help="Print the mean hinge loss + lambda/2 × |w|².")
@options.random_seed_option
@options.dimensionality_option
@options.precision_option
@options.memory_option
@options.buffer_mb_option
@options.add_read_options(line_buffered=True, underscore_aliases=True)
def main(**arguments: Any) -> None:
    """Train and apply linear classifiers and rankers by stochastic gradient descent, with Sofia-ML's flags.

    Without an input or a model, it trains on standard input. Without --model_out, --test_file or --training_objective,
    it prints the model. The scores of --test_file go to standard error.
    """
    from sofia_py.io.file_source import LocalFileSource
    from sofia_py.io.paths import check_output_paths, open_output
    from sofia_py.sgd.training import compute_hinge_objective, train_sgd
    from sofia_py.sgd.weights import SgdModel, load_sgd_model

    flags = _resolve_flags(SimpleNamespace(**arguments))
    flags.read_options = replace(flags.read_options, restore_libsvm_indices=True, hashed_width=_VW_HASH_WIDTH)
    settings = SgdSettings(**{field.name: arguments[field.name] for field in fields(SgdSettings)})
    check_output_paths([flags.training_file, flags.test_file], [flags.model_out, flags.results_file])
    check_output_paths([flags.model_in], [flags.results_file])
    with ExitStack() as outputs:
        # Open every file before training, and replace none until the run has succeeded.
        is_shared = flags.training_file == flags.test_file
        is_reread = is_shared or flags.training_objective
        training_options = replace(flags.read_options, validates_precision=True)
        training = flags.training_file and LocalFileSource([flags.training_file], training_options, is_reread)
        testing = training if is_shared else flags.test_file and LocalFileSource([flags.test_file], flags.read_options)
        model_out = flags.model_out and outputs.enter_context(open_output(flags.model_out))
        sinks = [outputs.enter_context(testing.open_sink(flags.results_file))] if flags.results_file else []

        if flags.model_in:
            model = load_sgd_model(flags.model_in, not flags.no_bias_term, flags.hash_mask_bits)
        else:
            model = SgdModel.from_zeros(not flags.no_bias_term, flags.hash_mask_bits or 0)
        if training:
            seed = flags.random_seed or int.from_bytes(os.urandom(7))
            model = train_sgd(training, settings, model, flags.memory, seed, partial(_apply_dimensionality, flags))
        model = _apply_dimensionality(flags, model)
        objective = flags.training_objective and compute_hinge_objective(training, model, settings)
        if model_out:
            model.write_weights(model_out)
        if testing:
            _evaluate_test_file(flags, testing, model, settings, sinks)
        if flags.training_objective:
            click.echo(
                f"Value of objective function on training data after {model.iteration_count} iterations: {objective:g}",
                err=bool({"-", "/dev/stdout"} & {flags.model_out, flags.results_file}),
            )


def _resolve_flags(flags: SimpleNamespace) -> SimpleNamespace:
    """Return `flags` with standard input and output as defaults. Raise SettingError on invalid combinations."""
    require_input(flags.training_file, flags.test_file, flags.model_in)
    if not (flags.training_file or flags.test_file or flags.model_in):
        flags.training_file = "-"
    if not (flags.test_file or flags.training_objective or flags.model_out):
        flags.model_out = "-"
    check_single_stdin(flags.model_in, *{flags.training_file, flags.test_file})
    if not (flags.training_file or flags.model_in):
        raise SettingError("--test_file requires a model: pass --training_file or --model_in")
    if flags.results_file and not flags.test_file:
        raise SettingError("--results_file requires --test_file")
    if flags.training_objective and not flags.training_file:
        raise SettingError("--training_objective requires --training_file")
    return flags


def _apply_dimensionality(flags: SimpleNamespace, model: SgdModel) -> SgdModel:
    """Return `model` at the width of --dimensionality, unless hashing fixes its width. Validate its file size."""
    if flags.dimensionality and not model.hash_bits:
        options.check_dimensionality(flags.dimensionality, model.columns.dimensionality)
        model = replace(model, width=flags.dimensionality)
    if flags.model_out:
        model.validate_file_size()
    return model


def _evaluate_test_file(
    flags: SimpleNamespace, source: Any, model: SgdModel, settings: SgdSettings, sinks: list[Any]
) -> None:
    from sofia_py.evaluation.scores import METRIC_NAMES
    from sofia_py.model.mapping import warn_unseen_columns
    from sofia_py.sgd.weights import MarginPredictor, MarginScorer

    scorer = MarginScorer(flags.memory)
    predict = MarginPredictor(model, bool(sinks), flags.prediction == "logistic", flags.precision)
    # Hashed rows are slow, so small batches balance the load across threads.
    warn_unseen_columns(source.write_batches(predict, [scorer, *sinks], 256 if model.hash_bits else None))
    metrics = scorer.compute_metrics(settings.is_regression)
    sample_note = f"a uniform sample of {metrics['rows']} of " if metrics["rows"] < metrics["labelled"] else ""
    summary = ", ".join(f"{METRIC_NAMES[key]} {metrics[key]:.6g}" for key in _REPORTED_METRICS if key in metrics)
    print_summary(f"{summary or 'no scores'} ({sample_note}{metrics['labelled']} labelled rows)")
