"""Parsing of the objective for which a decision threshold is tuned."""

import re

from sofia_py.runtime.errors import SettingError, mark_setting


def parse_threshold_objective(aim: str) -> tuple[str, float]:
    """Return the metric ("f1", "precision" or "recall") and its required minimum, which is 0 for "f1"."""
    match = re.fullmatch(r"f1|(precision|recall) ?[=: ] ?(0?\.\d*[1-9]\d*|1(?:\.0*)?)", str(aim).strip().lower())
    if not match:
        raise SettingError(f"{mark_setting('aim')} must be f1, precision=X or recall=X (0 < X ≤ 1), got {aim!r:.40}")
    return match[1] or "f1", float(match[2] or 0)
