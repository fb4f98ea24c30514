import pytest

from bench import fuzz


@pytest.mark.parametrize("target", fuzz.TARGETS)
def test_first_fuzz_cases_are_accepted_or_rejected_cleanly(target, tmp_path):
    assert {fuzz.run_case(target, number, tmp_path) for number in range(150)} == {"accepted", "rejected"}
