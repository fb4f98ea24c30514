"""Validation of settings, shared by the tools, the Python API and model files."""

import math
import sys
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from sofia_py.runtime.errors import SettingError, mark_setting


@dataclass(frozen=True)
class NumberRange:
    """The finite numbers from `minimum` to `maximum`."""

    minimum: float
    maximum: float = math.inf
    is_integer: bool = False
    excludes_minimum: bool = False

    def __contains__(self, value: Any) -> bool:
        if not isinstance(value, Integral if self.is_integer else Real) or (self.is_integer and type(value) is bool):
            return False
        number = int(value) if isinstance(value, Integral) else float(value)
        meets_minimum = number > self.minimum if self.excludes_minimum else number >= self.minimum
        return meets_minimum and number <= self.maximum and abs(number) <= sys.float_info.max

    def __str__(self) -> str:
        kind = "an integer" if self.is_integer else "a number"
        lower = f"> {self.minimum}" if self.excludes_minimum else f">= {self.minimum}"
        return f"{kind} {lower} and <= {self.maximum}" if self.maximum < math.inf else f"{kind} {lower}"


COUNT = NumberRange(1, 2**40, is_integer=True)
POSITIVE = NumberRange(0, excludes_minimum=True)
NON_NEGATIVE = NumberRange(0)
AllowedValues = NumberRange | Sequence[str]


def validate_setting(name: str, value: Any, allowed: AllowedValues) -> Any:
    """Return `value` as a built-in int, float or str, which a model file can store. Raise SettingError if invalid."""
    if isinstance(allowed, NumberRange):
        if value in allowed:
            return int(value) if allowed.is_integer else float(value)
    elif isinstance(value, str) and value in allowed:
        return str(value)
    expected = allowed if isinstance(allowed, NumberRange) else f"one of {', '.join(allowed)}"
    raise SettingError(f"{mark_setting(name)} must be {expected}, got {value!r:.40}")


def declare_flag(allowed: AllowedValues, default: Any = MISSING, metavar: str = "", help: str = "") -> Any:
    """Return a dataclass field that declares a setting and its allowed values."""
    return field(default=default, metadata={"allowed": allowed, "metavar": metavar, "help": help})


def validate_flags(settings: Any) -> None:
    """Validate each `declare_flag` field of the dataclass `settings`. None is valid where it is the default."""
    for flag in fields(settings):
        value = getattr(settings, flag.name)
        if "allowed" in flag.metadata and not (value is None and flag.default is None):
            validate_setting(flag.name, value, flag.metadata["allowed"])
