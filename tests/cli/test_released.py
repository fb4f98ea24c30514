"""Model files of each format version, with their original outputs. Add a directory per version; never edit one."""

import re
import shutil
from pathlib import Path

import pytest

from sofia_py.io.formats.npz import ARCHIVE_VERSION

RELEASED_DIRECTORY = Path(__file__).parent / "released"
NUMBER_PATTERN = r"-?\d+\.?\d*(?:e[-+]\d+)?"
CASES = [
    pytest.param(path.parent, *case.split("\n", 1), id=f"{path.parent.name}: {case.splitlines()[0]}")
    for path in sorted(RELEASED_DIRECTORY.glob("*/transcript.txt"))
    for case in path.read_text().split("$ ")[1:]
]


def test_current_format_version_has_released_files():
    assert (RELEASED_DIRECTORY / str(ARCHIVE_VERSION) / "transcript.txt").exists()


@pytest.mark.parametrize(("directory", "command", "expected"), CASES)
def test_released_model_reproduces_recorded_output(run_command, tmp_path, directory, command, expected):
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    actual = run_command(*command.split()).out
    assert re.sub(NUMBER_PATTERN, "", actual) == re.sub(NUMBER_PATTERN, "", expected)
    actual_numbers = list(map(float, re.findall(NUMBER_PATTERN, actual)))
    expected_numbers = list(map(float, re.findall(NUMBER_PATTERN, expected)))
    assert actual_numbers == pytest.approx(expected_numbers, rel=1e-3, abs=1e-6)
