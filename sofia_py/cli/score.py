"""The `sofia-score` command: compute metrics for a file of predictions."""

from typing import Any

import click

from sofia_py.cli import options
from sofia_py.cli.input_options import open_source
from sofia_py.cli.tool import check_single_stdin, define_command, require_input
from sofia_py.fitting.settings import OBJECTIVE_LOSSES, TASKS, validate_loss_parameters
from sofia_py.io.read_options import ReadOptions


@define_command(
    "sofia-score",
    example="sofia-predict model test.csv --scores | sofia-score test.csv --label churned",
    advanced_flags="--first-label --positive --tweedie-power --quantile --memory",
)
@click.argument("truth")
@click.argument("predictions", required=False)
@click.option("--task", type=click.Choice(TASKS), default="auto", help="Task type. [default: inferred from the data]")
@click.option(
    "--first-label",
    type=options.make_integer_type(-(2**31), 2**31),
    metavar="N",
    help="Label of predicted class 1, or of the first probability column. [default: inferred]",
)
@options.positive_option
@click.option("--loss", type=click.Choice(OBJECTIVE_LOSSES), help="Also compute this deviance or pinball loss.")
@options.tweedie_power_option
@options.quantile_option
@click.option("--json", "as_json", is_flag=True, help="Print the scores as JSON.")
@options.output_option
@options.memory_option
@options.add_read_options(table_flags=("label", "id", "weight", "group"))
def main(
    truth: str,
    predictions: str | None,
    as_json: bool,
    output: str,
    loss: str | None,
    tweedie_power: float | None,
    quantile: float | None,
    read_options: ReadOptions,
    **settings: Any,
) -> None:
    """Score PREDICTIONS, from any tool, against the labels of TRUTH, a table or libsvm rows.

    A prediction is the first number on its line: a value, a class, a probability or a margin. A line may also have one
    probability per class. In a table, the columns are prediction and p_<class>. Rows with a qid also get NDCG.
    """
    from sofia_py.evaluation.prediction_files import score_prediction_file
    from sofia_py.evaluation.scores import format_aligned_lines, format_metrics, to_json
    from sofia_py.io.paths import check_output_paths, open_output
    from sofia_py.linear.objective import Objective

    validate_loss_parameters(loss, settings["task"], tweedie_power, quantile)
    if objective := Objective.from_settings(loss, tweedie_power, quantile):
        settings["task"] = "regress"
    require_input(predictions)
    predictions = predictions or "-"
    check_single_stdin(truth, predictions)
    check_output_paths([truth, predictions], [output])
    source = open_source([truth], read_options, None, has_features=False)
    metric_values = score_prediction_file(source, predictions, objective=objective, **settings)
    titles = {"rows": "rows", "read_as": "read as", "positive_class": "positive"}
    lines = [(title, str(metric_values[key])) for key, title in titles.items() if key in metric_values]
    text = format_aligned_lines([*lines, *format_metrics(metric_values).items()])
    with open_output(output) as out:
        out.write(f"{to_json(metric_values) if as_json else text}\n".encode())
