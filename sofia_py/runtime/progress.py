"""Logging and progress reporting. The library itself never prints."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from sofia_py.runtime.errors import render_settings

INTERACTIVE_LOG_LEVEL = logging.INFO - 5  # For messages that are shown only on a terminal.

log = logging.getLogger("sofia_py")
log.addHandler(logging.NullHandler())  # Without a handler, logging would print a Python caller's warnings.


def _render_log_settings(record: logging.LogRecord) -> bool:
    """Render setting placeholders as plain names for Python handlers. The tools render the raw message as flags."""
    record.unspelled = message = record.getMessage()
    record.msg, record.args = render_settings(message), ()
    return True


log.addFilter(_render_log_settings)

# The command line replaces this with tqdm when standard error is a terminal.
make_progress_bar: Callable[..., AbstractContextManager[Any]] = lambda **_: nullcontext()  # noqa: E731


@contextmanager
def track_progress(label: str, total: int | None = None, unit: str = "step") -> Iterator[Callable[..., None]]:
    """Yield `advance_bar(amount=1, **metrics)`. The metrics, such as an objective, are shown beside the bar."""
    with make_progress_bar(desc=label, total=total, unit=unit) as bar:

        def advance_bar(amount: int = 1, **metrics: float) -> None:
            if bar is not None:
                bar.set_postfix(metrics, refresh=False)
                bar.update(amount)

        yield advance_bar
