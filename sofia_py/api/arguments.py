"""Argument validation with the ranges of the command-line flags, and errors and warnings for Python callers."""

import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from sofia_py.dictionary.trainers import TRAINERS
from sofia_py.features.encoders import ENCODERS
from sofia_py.fitting.settings import LOSSES, SCALES
from sofia_py.kmeans.settings import AUTO, OPTIMISERS, SEEDING_METHODS
from sofia_py.runtime.errors import SettingError, SofiaError, render_settings
from sofia_py.runtime.validation import COUNT, NON_NEGATIVE, POSITIVE, AllowedValues, NumberRange, validate_setting

_COUNT_ARGUMENTS = ("n_clusters", "n_components", "k", "train_nonzeros", "top_k", "iterations")
_POSITIVE_ARGUMENTS = ("penalty", "l1_penalty", "train_l1_penalty", "l1_lambda", "time_budget", "whiten_epsilon")
_ALLOWED_VALUES: dict[str, AllowedValues] = {
    **{name: flag["allowed"] for name, flag in ENCODERS.flags.items()},
    **dict.fromkeys(_COUNT_ARGUMENTS, COUNT),
    **dict.fromkeys(_POSITIVE_ARGUMENTS, POSITIVE),
    **dict.fromkeys(("threshold", "normalize_epsilon", "l1_epsilon"), NON_NEGATIVE),
    "mini_batch_size": NumberRange(1, 2**24, is_integer=True),
    "cv": NumberRange(2, 100, is_integer=True),
    "memory": NumberRange(1, 2**60, is_integer=True),
    "threads": NumberRange(1, 4096, is_integer=True),
    "random_state": NumberRange(0, 2**63 - 1, is_integer=True),
    "n_features": NumberRange(1, 2**32, is_integer=True),
    "skip_lines": NumberRange(0, 2**40, is_integer=True),
    "precision": NumberRange(1, 9, is_integer=True),
    "decay": NumberRange(0, 1),
    "activation": NumberRange(0.001, 0.999),
    "restarts": NumberRange(1, 10_000, is_integer=True),
    "init_type": (AUTO, *SEEDING_METHODS),
    "opt_type": (AUTO, *OPTIMISERS),
    "method": TRAINERS.names,
    "encoder": ENCODERS.names,
    "loss": LOSSES,
    "scale": SCALES,
}
_PREPROCESSING_FLAGS = ("standardize", "normalize_rows", "whiten", "unit_rows", "auto_scale")
_KMEANS_FLAGS = ("spherical", "fast", "balance")
_MAPPING_FLAGS = ("split", "shrink", "unit_length", "keep_columns", "sparse_output")
_BOOLEAN_ARGUMENTS = (*_PREPROCESSING_FLAGS, *_KMEANS_FLAGS, *_MAPPING_FLAGS, "zero_based", "stored_rows")
_INTERNAL_PACKAGES = "sofia_py", "sklearn", "numpy", "contextlib", "logging"

# A decorator for the API's entry points, effective for one call on one thread. The computations rely on underflow and
# on NaN for missing values, and check their own results, so NumPy must neither warn nor, under `np.seterr`, raise.
ignore_float_errors = np.errstate(all="ignore")


def validate_argument(name: str, value: Any) -> Any:
    """Return `value` as a built-in type that a model file can store. Raise SettingError if it is out of range."""
    if name not in _BOOLEAN_ARGUMENTS:
        return validate_setting(name, value, _ALLOWED_VALUES[name])
    if not isinstance(value, bool | np.bool_):
        raise SettingError(f"{name} must be True or False, got {value!r:.40}")
    return bool(value)


def validate_optional_argument(name: str, value: Any) -> Any:
    """Return None if `value` is None, and otherwise the result of `validate_argument`."""
    return None if value is None else validate_argument(name, value)


def validate_index_base(zero_based: Any) -> int:
    """Return the feature index of a matrix's first column: 0 if `zero_based`, and otherwise 1."""
    return 0 if validate_argument("zero_based", zero_based) else 1


@contextmanager
def rename_settings_in_errors(**argument_names: str) -> Iterator[None]:
    """Make a SofiaError raised in this context use `argument_names[setting]` instead of each setting's name."""
    try:
        yield
    except SofiaError as error:
        message = render_settings(error.message, lambda name: argument_names.get(name, name))
        if message == str(error):
            raise
        raise SofiaError(message).with_traceback(error.__traceback__) from None


def warn_at_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the innermost stack frame outside `_INTERNAL_PACKAGES`."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    packages = (module.partition(".")[0] for module in modules)
    stack_level = next((level for level, name in enumerate(packages, 1) if name not in _INTERNAL_PACKAGES), 1)
    warnings.warn(message, category, stack_level)
