"""Parameter types and options that several tools share, so that each flag has one name and one meaning."""

import math
import os
import re
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import click

from sofia_py.cli.input_options import LAYOUT_FLAGS, make_table_option
from sofia_py.cli.tool import Decorator
from sofia_py.features.encoders import ENCODERS
from sofia_py.io.read_options import ReadOptions
from sofia_py.kmeans.settings import AUTO, AUTO_K_RANGE
from sofia_py.runtime.errors import SettingError, SofiaError, mark_setting
from sofia_py.runtime.memory import limit_memory
from sofia_py.runtime.validation import NON_NEGATIVE, POSITIVE, AllowedValues, NumberRange, validate_setting
from sofia_py.tables.settings import TableSettings


class RangeType(click.FloatRange):
    """A number that is validated as in the Python API. The base class only displays the range in `--help`."""

    def __init__(self, allowed: NumberRange) -> None:
        displayed_maximum = allowed.maximum if allowed.maximum < 2**40 else None
        super().__init__(allowed.minimum, displayed_maximum, allowed.excludes_minimum)
        self.allowed = allowed

    def _describe_range(self) -> str:
        return "" if self.min == -math.inf else super()._describe_range()

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        number = (click.INT if self.allowed.is_integer else click.FLOAT).convert(value, param, ctx)
        return validate_setting(param.name, number, self.allowed)


def make_float_type(minimum: float = -math.inf, maximum: float = math.inf) -> RangeType:
    """Return a parameter type for floats from `minimum` to `maximum`, inclusive."""
    return RangeType(NumberRange(minimum, maximum))


def make_integer_type(minimum: int = 1, maximum: int = 2**40) -> RangeType:
    """Return a parameter type for integers from `minimum` to `maximum`, inclusive."""
    return RangeType(NumberRange(minimum, maximum, is_integer=True))


class ByteSizeType(click.ParamType):
    """A size such as 512M or 2G, converted to bytes."""

    name = "size"

    def convert(self, value: Any, param: Any, ctx: Any) -> int:
        match = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) ?(?:([KMGT])I?)?B?", str(value).strip().upper())
        if not match:
            self.fail(f"expected a size such as 512M or 2G, got {value!r}.", param, ctx)
        return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


class ClusterCountType(click.ParamType):
    """A number of centres or a range to search, converted to (minimum, maximum). A single number has minimum None."""

    name = "sizes"

    def convert(self, value: Any, param: Any, ctx: Any) -> tuple[int | None, int]:
        if value == AUTO:
            return AUTO_K_RANGE
        if not (match := re.fullmatch(r"(?:(\d{1,15}):)?([-+]?[\d_]{1,30})", value.strip())):
            self.fail(f"expected an integer, a range such as 2:20, or auto, got {value!r}.", param, ctx)
        minimum = int(match[1]) if match[1] else None
        maximum = make_integer_type().convert(match[2], param, ctx)
        if minimum is not None and not 2 <= minimum <= maximum:
            self.fail(f"expected MIN:MAX with 2 <= MIN <= MAX, such as 2:20, got {value!r}.", param, ctx)
        return minimum, maximum


POSITIVE_FLOAT, NON_NEGATIVE_FLOAT = RangeType(POSITIVE), RangeType(NON_NEGATIVE)


def combine_decorators(*decorators: Decorator) -> Decorator:
    """Return one decorator that is equivalent to stacking `decorators` from top to bottom."""

    def apply_decorators(function: Callable[..., Any]) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply_decorators


inputs_argument = click.argument("inputs", nargs=-1, metavar="[INPUT]...")
output_option = click.option("--output", "-o", default="-", metavar="FILE", help="Output file. [default: stdout]")
seed_option = click.option(
    "--seed", type=make_integer_type(0, 2**63 - 1), default=0, metavar="N", help="Random seed. [default: 0]"
)
memory_option = click.option("--memory", type=ByteSizeType(), default="1G", help="Memory limit. [default: 1G]")
tweedie_power_option = click.option(
    "--tweedie-power", type=float, metavar="P", help="Variance power for --loss tweedie, from 1 to 2. [default: 1.5]"
)
quantile_option = click.option(
    "--quantile", type=float, metavar="Q", help="Quantile for --loss quantile, between 0 and 1. [default: 0.5]"
)
positive_option = click.option(
    "--positive",
    metavar="CLASS",
    help="Positive class of a binary task. [default: the larger number, a yes, or the rarer name]",
)
scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster. Row outputs become directories of part files."
)
precision_option = click.option(
    "--precision", type=make_integer_type(1, 9), default=6, metavar="N", help="Significant digits. [default: 6]"
)
table_precision_option = click.option(
    "--precision",
    type=make_integer_type(1, 9),
    metavar="N",
    help="Significant digits. [default: 6; full precision for tables]",
)

# sofia-kmeans and sofia-ml keep the flag names of the Sofia-ML tools that they replace.
random_seed_option = click.option(
    "--random_seed",
    type=make_integer_type(0, 2**63 - 1),
    default=0,
    metavar="N",
    help="Random seed; 0 draws a new seed on each run. [default: 0]",
)
dimensionality_option = click.option(
    "--dimensionality",
    type=make_integer_type(1, 2**32),
    metavar="N",
    help="Number of columns in the model file. [default: highest index + 1]",
)
buffer_mb_option = click.option(
    "--buffer_mb", type=int, expose_value=False, metavar="N", help="Ignored; accepted for compatibility."
)


def _make_field_option(name: str, allowed: AllowedValues, **attributes: Any) -> Decorator:
    parameter_type = RangeType(allowed) if isinstance(allowed, NumberRange) else click.Choice(allowed)
    return click.option(f"--{name.rstrip('_').replace('_', '-')}", name, type=parameter_type, **attributes)


encoder_options = combine_decorators(
    _make_field_option("encoder", ENCODERS.names, metavar="NAME", help=f"Encoder: {', '.join(ENCODERS.names)}."),
    *(_make_field_option(name, **attributes) for name, attributes in ENCODERS.flags.items()),
)

vw_style_options = combine_decorators(
    click.option(
        "--namespace", metavar="NAME", help="VW namespace of the features. [default: n; _sofia when appending]"
    ),
    click.option(
        "--labels",
        type=click.Choice(["keep", "binary", "multiclass", "none"]),
        help="Label conversion: binary writes 0 as -1; multiclass numbers classes from 1. [default: keep]",
    ),
    click.option(
        "--first-label",
        type=make_integer_type(-(2**31), 2**31),
        metavar="N",
        help="Input label that becomes class 1. [default: 1]",
    ),
)


def _parse_namespaces(_: Any, __: Any, value: str | None) -> tuple[str, ...]:
    """Return the distinct names in a comma-separated list. An empty name denotes VW's default namespace."""
    names = () if value is None else tuple(dict.fromkeys(name.strip() for name in value.split(",")))
    if any(re.search(r"[\s:|]", name) or not name.isprintable() for name in names):
        raise click.BadParameter(f"expected comma-separated printable names without spaces, : or |, got {value!r}.")
    return names


def add_read_options(
    line_buffered: bool = False,
    underscore_aliases: bool = False,
    table_flags: Sequence[str] | None = None,
    namespaces: bool = True,
) -> Decorator:
    """Return a decorator that adds the input flags, and passes their values as one argument, `read_options`.

    A tool that reads tables lists in `table_flags` the flags that it accepts in addition to `LAYOUT_FLAGS`.
    """
    table_flag_names = [] if table_flags is None else [*table_flags, *LAYOUT_FLAGS]
    options = [make_table_option(name) for name in table_flag_names]

    def add_option(name: str, **attributes: Any) -> None:
        underscored = name.replace("-", "_")
        aliases = [f"--{underscored}"] if underscore_aliases and "-" in name else []
        options.append(click.option(*aliases, f"--{name}", underscored, **attributes))

    if namespaces:
        add_option("namespaces", metavar="A,B", callback=_parse_namespaces, help="Read only these VW namespaces.")
    count_attributes = {"type": make_integer_type(0), "default": 0, "metavar": "N"}
    add_option("skip-lines", **count_attributes, help="Skip the first N lines of each file. [default: 0]")
    add_option("max-bad-rows", **count_attributes, help="Report and skip up to N invalid rows. [default: 0]")
    add_option("label-weights", is_flag=True, help="Parse each row's first field as label:weight.")
    if line_buffered:
        add_option("line-buffered", is_flag=True, help="Process and flush each row as it arrives.")

    def decorate_command(function: Callable[..., Any]) -> Any:
        @wraps(function)
        def pass_read_options(**flags: Any) -> Any:
            names = "skip_lines", "max_bad_rows", "label_weights", "line_buffered", "namespaces", *table_flag_names
            values = {name: flags.pop(name) for name in names if name in flags}
            options_class = TableSettings if table_flag_names else ReadOptions
            return function(read_options=options_class(**values), **flags)

        return combine_decorators(*options)(pass_read_options)

    return decorate_command


def add_preprocessing_options(function: Callable[..., Any]) -> Any:
    """Return `function` with the preprocessing flags, which it receives as one `PreprocessingPlan`, `plan`."""
    flags: dict[str, dict[str, Any]] = {
        "standardize": {"is_flag": True, "help": "Centre each column and scale it to variance 1."},
        "normalize_rows": {"is_flag": True, "help": "Subtract each row's mean and divide by √(variance + E)."},
        "normalize_epsilon": {
            "metavar": "E",
            "type": NON_NEGATIVE_FLOAT,
            "help": "E for --normalize-rows; 10 suits pixel values up to 255. [default: 10]",
        },
        "whiten": {"is_flag": True, "help": "Apply ZCA whitening."},
        "whiten_epsilon": {
            "metavar": "E",
            "type": make_float_type(1e-12),
            "help": "Constant added to each variance by --whiten. [default: 0.1]",
        },
        "unit_rows": {"is_flag": True, "help": "Scale each row to unit length. Sparse rows stay sparse."},
        "no_auto_scale": {"is_flag": True, "help": "Do not scale columns whose units clearly differ."},
    }

    @wraps(function)
    def add_preprocessing_plan(**other_flags: Any) -> Any:
        from sofia_py.features.preprocessing import PreprocessingPlan

        values = drop_none_values(**{name: other_flags.pop(name) for name in flags})
        for name, required in ("normalize_epsilon", "normalize_rows"), ("whiten_epsilon", "whiten"):
            if name in values and not values[required]:
                raise SettingError(f"{mark_setting(name)} requires {mark_setting(required)}")
        values["auto_scale"] = not values.pop("no_auto_scale")
        return function(plan=PreprocessingPlan(**values), **other_flags)

    options = [click.option(f"--{name.replace('_', '-')}", **attributes) for name, attributes in flags.items()]
    return combine_decorators(*options)(add_preprocessing_plan)


def load_plot_function(path: str | None) -> Any:
    """Return the renderer for `--plot`, or None without a path. Call it early, to fail fast without matplotlib."""
    if not path:
        return None
    from sofia_py.dictionary.plot import render_dictionary_png

    if os.path.splitext(path)[1].lower() not in ("", ".png"):
        raise SettingError(f"--plot must have the extension .png, got {path}")
    return render_dictionary_png


def add_memory_limit_option(function: Callable[..., Any]) -> Any:
    """Return `function` with a `--memory` flag, whose value is enforced as the memory limit while it runs."""

    @memory_option
    @wraps(function)
    def run_with_limit(memory: int, **other_flags: Any) -> Any:
        with limit_memory(memory):
            return function(**other_flags)

    return run_with_limit


def drop_none_values(**flags: Any) -> dict[str, Any]:
    """Return the keyword arguments whose value is not None."""
    return {name: value for name, value in flags.items() if value is not None}


def check_dimensionality(requested: int | None, required: int) -> None:
    """Raise SofiaError if `--dimensionality` is given and is less than `required`."""
    if requested and requested < required:
        raise SofiaError(f"--dimensionality must be at least {required} for index {required - 1}, got {requested}")
