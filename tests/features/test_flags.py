"""Encoder fields as command-line options, and the validation of their values."""

from dataclasses import fields

import numpy as np
import pytest

from sofia_py.cli.map import main
from sofia_py.features.encoders import ENCODERS
from sofia_py.runtime.errors import SettingError
from sofia_py.runtime.validation import COUNT, NON_NEGATIVE, POSITIVE, validate_setting


@pytest.mark.parametrize("name", ENCODERS.names)
def test_map_options_match_encoder_fields(name):
    options = {option.name: option for option in main.params}
    for field in fields(ENCODERS[name]):
        assert options[field.name].type.allowed == field.metadata["allowed"]
        assert field.metadata["help"] in options[field.name].help


@pytest.mark.parametrize(
    ("allowed", "valid", "invalid"),
    [
        (COUNT, [1, np.int8(3), 2**40], [0, 2**40 + 1, 1.0, True, "1", None]),
        (POSITIVE, [5e-324, 1, np.float32(2)], [0, -1, np.inf, np.nan, 10**400]),
        (NON_NEGATIVE, [0, 1e308], [-5e-324, np.inf]),
        (("a", "b"), ["a", np.str_("b")], ["c", ["a"], 1]),
    ],
)
def test_validate_setting_converts_valid_and_rejects_invalid_values(allowed, valid, invalid):
    for value in valid:
        converted = validate_setting("size", value, allowed)
        assert converted == value and type(converted) in (int, float, str)
    for value in invalid:
        with pytest.raises(SettingError, match=r"^size must be"):
            validate_setting("size", value, allowed)
