import os
import shutil
import signal
import subprocess
import sysconfig
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import sofia_py.cli  # noqa: F401
from sofia_py.evaluation import limits
from tests.tools import ROOT, load_commands, require_vw, run_in_process

signal.signal(signal.SIGINT, signal.default_int_handler)  # Undo sofia_py.cli's reset, so that teardown runs.

# Seeded, and with no deadline because a first call compiles.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]


def pytest_collection_modifyitems(items):
    for item in items:
        if {"public_data_directory", "cluster"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def run_command(tmp_path):
    """Return a function that runs a command in `tmp_path`, and asserts its exit status and that it has no traceback.

    A sofia-py tool runs in this process, unless the call involves an environment, a signal or a cluster, or passes
    `process=True`. The function returns a `CompletedProcess`, with the decoded output in `out` and `err`.
    """

    def run_and_check(*command, stdin=b"", status=0, env=None, process=False):
        arguments = [str(argument) for argument in command]
        data = stdin.encode() if isinstance(stdin, str) else stdin
        if any("vowpalwabbit" in argument for argument in arguments):
            require_vw()
        if any("liblinear-train" in argument for argument in arguments) and not shutil.which("liblinear-train"):
            pytest.skip("LIBLINEAR is not installed")
        if process or env or status < 0 or "--scheduler" in arguments or arguments[0] not in load_commands():
            environment = os.environ | (env or {})
            result = subprocess.run(
                arguments, input=data, capture_output=True, cwd=tmp_path, env=environment, timeout=600
            )
        else:
            result = run_in_process(arguments, data, tmp_path)
        result.out, result.err = (text.decode(errors="replace") for text in (result.stdout, result.stderr))
        assert "Traceback" not in result.err, result.err
        assert result.returncode == status, result.err
        return result

    return run_and_check


@pytest.fixture
def low_effort_fit(monkeypatch):
    """Make in-process fits quick, with few metric-learning steps and a small additive model."""
    reduced_limits = {
        "FULL_METRIC_BUDGET": (10, 64),
        "QUICK_METRIC_BUDGET": (5, 64),
        "MAX_BAGS": 1,
        "MAX_ADDITIVE_ROUNDS": 2,
    }
    for name, value in reduced_limits.items():
        monkeypatch.setattr(limits, name, value)


@pytest.fixture
def run_failing_command(run_command):
    """Return a function that runs a command, asserts that it fails with a one-line error, and returns that line."""

    def run_and_get_error(*command, status=1, **options):
        lines = run_command(*command, "--quiet", status=status, **options).err.splitlines()
        assert len(lines) == 1, lines
        return lines[0]

    return run_and_get_error


@pytest.fixture(scope="session")
def sample_directory():
    return ROOT / "data"


@pytest.fixture(scope="session")
def golden_directory():
    return ROOT / "tests" / "golden"


@pytest.fixture(scope="session")
def public_data_directory():
    if "SOFIA_DATA" not in os.environ:
        pytest.skip("SOFIA_DATA is unset")
    return Path(os.environ["SOFIA_DATA"]).resolve()
