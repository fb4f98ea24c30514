"""The options of `sofia-kmeans`, and validation of their combinations."""

import os
from types import SimpleNamespace
from typing import Any

import click
from click import option

from sofia_py.cli import options
from sofia_py.cli.input_options import TRAINING_TABLE_FLAGS
from sofia_py.cli.options import NON_NEGATIVE_FLOAT, POSITIVE_FLOAT, make_float_type, make_integer_type
from sofia_py.cli.tool import check_single_stdin, require_input
from sofia_py.kmeans.settings import AUTO, OPTIMISERS, SEEDING_METHODS
from sofia_py.runtime.errors import SettingError

ADVANCED_FLAGS = """--normalize-rows --normalize-epsilon --whiten-epsilon --sample_size --L1_lambda --L1_epsilon --decay
--dimensionality --precision --buffer_mb --no_bias_term --scheduler"""

HELP_GROUPS = {
    "Clustering": "--k --spherical --standardize --no-auto-scale --balance --fast --seed",
    "Results": "--output --assignments --duplicates --describe --id",
    "Resources": "--memory --threads",
    "Using a model on other rows": """--model_in --test_file --cluster_assignments_out --nearest
    --objective_on_test""",
}

add_kmeans_options = options.combine_decorators(
    options.inputs_argument,
    option("--training_file", multiple=True, metavar="FILE", help="Rows to cluster, instead of INPUT."),
    option("--model_in", metavar="FILE", help="Model to apply or to continue training."),
    option("--test_file", multiple=True, metavar="FILE", help="Rows to assign, map or evaluate. Repeatable."),
    option(
        "--model_out",
        "--output",
        "-o",
        "model_out",
        metavar="FILE",
        help="Model file: .npz, .npy, .libsvm, .csv (for a table), or else dense text.",
    ),
    option(
        "--assignments", metavar="FILE", help="Write each row's id, cluster and distance to .parquet, .csv or .tsv."
    ),
    option(
        "--duplicates",
        type=NON_NEGATIVE_FLOAT,
        metavar="D",
        help="Add to --assignments the earlier non-duplicate row within distance D, if any.",
    ),
    option(
        "--k",
        type=options.ClusterCountType(),
        metavar="K",
        help="Number of centres, or a range to search (2:20, auto).",
    ),
    option("--describe", is_flag=True, help="Print each cluster's top words or columns, and example rows."),
    option("--plot", metavar="FILE.png", help="Plot the scores of a searched K, or else the centres."),
    option("--spherical", is_flag=True, help="Cluster by angle: normalise rows and centres to unit norm."),
    option(
        "--restarts",
        type=make_integer_type(1, 10_000),
        default=1,
        metavar="N",
        help="Keep the best of N runs. [default: 1]",
    ),
    option("--fast", is_flag=True, help="Refine less, and assign approximately among 4096 centres or more."),
    option("--balance", is_flag=True, help="Equalise cluster sizes, for an inverted-file index."),
    option("--seed", type=make_integer_type(0, 2**63 - 1), metavar="N", help="Random seed. [default: random]"),
    options.add_preprocessing_options,
    option(
        "--init_type",
        "seeding",
        type=click.Choice((AUTO, *SEEDING_METHODS)),
        default=AUTO,
        metavar="NAME",
        help=f"Seeding method: {AUTO}, {', '.join(SEEDING_METHODS)}. [default: {AUTO}]",
    ),
    option(
        "--opt_type",
        "optimiser",
        type=click.Choice((AUTO, *OPTIMISERS)),
        default=AUTO,
        metavar="NAME",
        help=f"Optimiser: {AUTO}, {', '.join(OPTIMISERS)}. [default: {AUTO}]",
    ),
    option(
        "--iterations",
        type=make_integer_type(0),
        metavar="N",
        help="Number of steps. [default: until convergence, at most 100000]",
    ),
    option(
        "--mini_batch_size",
        "batch_size",
        type=make_integer_type(1, 2**24),
        metavar="N",
        help="Rows per step. [default: 100]",
    ),
    option(
        "--sample_size",
        type=make_integer_type(1, 2**24),
        default=1000,
        metavar="N",
        help="Candidates per centre for sampling_* seeding. [default: 1000]",
    ),
    option(
        "--L1_lambda",
        "l1_lambda",
        type=make_float_type(),
        metavar="R",
        help="Project centres onto an L1 ball of radius R > 0.",
    ),
    option(
        "--L1_epsilon",
        "l1_epsilon",
        type=NON_NEGATIVE_FLOAT,
        default=0.0,
        metavar="E",
        help="Skip the L1 projection up to a norm of R × (1 + E). [default: 0]",
    ),
    option(
        "--decay",
        type=make_float_type(0, 1),
        default=1.0,
        metavar="D",
        help="Factor for the cluster counts of --model_in. [default: 1]",
    ),
    options.random_seed_option,
    options.dimensionality_option,
    option("--objective_after_init", is_flag=True, help="Print the sum of squared distances after seeding."),
    option("--objective_after_training", is_flag=True, help="Print the sum of squared distances after training."),
    option("--objective_on_test", is_flag=True, help="Print the test rows' sum of squared distances."),
    option(
        "--cluster_assignments_out",
        metavar="FILE",
        help="Write each test row's centre index (from 0) and label; for a table, its id, centre and distance.",
    ),
    option(
        "--nearest",
        type=make_integer_type(),
        metavar="N",
        help="Write the N nearest centres and their distances in assignments.",
    ),
    option("--cluster_mapping_out", metavar="FILE", help="Write the mapped test rows. Centre j is feature j + 1."),
    option(
        "--cluster_mapping_type",
        type=click.Choice(["squared_distance", "rbf_kernel"]),
        default="squared_distance",
        metavar="NAME",
        help="Mapping: squared_distance or rbf_kernel. [default: squared_distance]",
    ),
    option(
        "--cluster_mapping_param",
        type=POSITIVE_FLOAT,
        default=1.0,
        metavar="G",
        help="Gamma of rbf_kernel. [default: 1]",
    ),
    option(
        "--cluster_mapping_threshold",
        type=NON_NEGATIVE_FLOAT,
        default=0.0,
        metavar="T",
        help="Drop RBF values below T.",
    ),
    option(
        "--cluster_mapping_sparsity",
        type=make_integer_type(0),
        default=0,
        metavar="S",
        help="Keep the S largest RBF values.",
    ),
    options.table_precision_option,
    options.memory_option,
    options.buffer_mb_option,
    option("--no_bias_term", is_flag=True, expose_value=False, help="Ignored; accepted for compatibility."),
    options.scheduler_option,
    options.add_read_options(
        line_buffered=True, underscore_aliases=True, table_flags=(*TRAINING_TABLE_FLAGS, "weight")
    ),
)


def resolve_kmeans_flags(inputs: tuple[str, ...], **arguments: Any) -> SimpleNamespace:
    """Return the flags with default input, output and seed filled in. Raise `SettingError` for invalid combinations."""
    from sofia_py.io.paths import get_extension

    flags = SimpleNamespace(**arguments)
    if inputs and flags.training_file:
        raise SettingError("INPUT and --training_file cannot be combined; specify the training rows once")
    flags.training_file = flags.training_file or inputs
    require_input(*flags.training_file, *flags.test_file, flags.model_in)
    if not (flags.training_file or flags.test_file) and (flags.assignments or flags.describe or not flags.model_in):
        flags.training_file = ("-",)
    has_test_output = flags.cluster_assignments_out or flags.cluster_mapping_out or flags.objective_on_test
    measures_training = flags.objective_after_init or flags.objective_after_training
    if (
        (flags.assignments or flags.describe)
        and flags.model_in
        and not (flags.model_out or flags.k or flags.test_file or measures_training)
    ):
        flags.training_file, flags.test_file = (), flags.training_file  # A trained model would be discarded.
    if inputs and flags.model_in and flags.training_file and flags.test_file and not flags.model_out:
        raise SettingError(
            f"{inputs[0]} would retrain --model_in; specify the file with --test_file or --training_file"
        )
    if not (has_test_output or measures_training or flags.assignments or flags.describe or flags.model_out):
        flags.model_out = "-"
    has_two_seeds = flags.random_seed and flags.seed not in (None, flags.random_seed)
    if flags.seed is None:
        flags.seed = flags.random_seed or int.from_bytes(os.urandom(7))
    prunes_mapping = flags.cluster_mapping_threshold or flags.cluster_mapping_sparsity
    is_same_input = flags.training_file == flags.test_file
    check_single_stdin(flags.model_in, *flags.training_file, *(() if is_same_input else flags.test_file))
    for is_invalid, message in (
        (not (flags.training_file or flags.model_in), "either --training_file or --model_in is required"),
        (not (flags.k or flags.model_in), "--k is required unless --model_in is specified"),
        (flags.k and flags.k[0] and flags.model_in, "--k must be a single value with --model_in, got a range"),
        (flags.plan.has_steps and flags.model_in, "preprocessing options cannot be combined with --model_in"),
        (
            flags.describe and (flags.scheduler or "-" in (flags.model_out, flags.assignments)),
            "--describe cannot be combined with --scheduler or with another output on standard output",
        ),
        (has_two_seeds, f"--seed {flags.seed} conflicts with --random_seed {flags.random_seed}; specify only one"),
        (
            flags.nearest and not (flags.assignments or flags.cluster_assignments_out),
            "--nearest requires --cluster_assignments_out or --assignments",
        ),
        (
            flags.assignments and get_extension(flags.assignments) in ("npy", "npz"),
            f"--assignments must be a .parquet, .csv or .tsv file, got {flags.assignments}",
        ),
        (
            flags.assignments and flags.training_file and flags.test_file and not (has_test_output or is_same_input),
            "--assignments applies to the training rows; for --test_file, use --cluster_assignments_out",
        ),
        (flags.duplicates is not None and not flags.assignments, "--duplicates requires --assignments"),
        (
            flags.duplicates is not None and flags.scheduler,
            "--duplicates processes rows sequentially and cannot be combined with --scheduler",
        ),
        (
            has_test_output and not flags.test_file,
            "--cluster_assignments_out, --cluster_mapping_out and --objective_on_test require --test_file",
        ),
        (measures_training and not flags.training_file, "--objective_after_* options require --training_file"),
        (
            prunes_mapping and flags.cluster_mapping_type != "rbf_kernel",
            "--cluster_mapping_threshold and --cluster_mapping_sparsity require --cluster_mapping_type rbf_kernel",
        ),
    ):
        if is_invalid:
            raise SettingError(message)
    return flags
