"""Exceptions for errors that a user can cause, and helpers for their one-line messages."""

from collections.abc import Callable

_SETTING_DELIMITER = "\0"  # No path contains it, and `quote_token` escapes it.


def mark_setting(name: str) -> str:
    """Return a placeholder for the setting `name`, which the tools render as a flag and the API as an argument."""
    return f"{_SETTING_DELIMITER}{name}{_SETTING_DELIMITER}"


def format_memory_requirement(byte_count: int) -> str:
    """Return the end of a message that asks for `byte_count` bytes, such as "--memory 900M or more"."""
    return f"{mark_setting('memory')} {-(-byte_count // 2**20)}M or more"


def render_settings(message: str, format_name: Callable[[str], str] = str) -> str:
    """Return `message` with each setting placeholder replaced by `format_name(name)`."""
    parts = message.split(_SETTING_DELIMITER)
    return "".join(format_name(part) if index % 2 else part for index, part in enumerate(parts))


class SofiaError(ValueError):
    """Invalid data or a corrupt file. The base class of this package's exceptions."""

    @property
    def message(self) -> str:
        """The message, with its setting placeholders not yet rendered."""
        return super().__str__()

    def __str__(self) -> str:
        return render_settings(self.message)


class SettingError(SofiaError):
    """An invalid setting, or an invalid combination of settings."""


class MemoryLimitError(SofiaError):
    """The memory limit is below `required_bytes`."""

    def __init__(self, message: str, required_bytes: int = 0) -> None:
        super().__init__(message)
        self.required_bytes = required_bytes


class LineError(SofiaError):
    """An error at a known line of a file."""

    def __init__(self, file_name: str, line_number: int, reason: str) -> None:
        super().__init__(file_name, line_number, reason)
        self.file_name, self.line_number, self.reason = file_name, line_number, reason

    @property
    def message(self) -> str:
        return f"{self.file_name}:{self.line_number}: {self.reason}"


def quote_token(token: bytes) -> str:
    """Return `token` quoted for a message: truncated to 40 bytes, with unprintable characters escaped."""
    text = token[:40].decode(errors="backslashreplace") + ("…" if len(token) > 40 else "")
    return f'"{escape_unprintable(text)}"'


def escape_unprintable(text: str) -> str:
    """Return `text` with line breaks and other unprintable characters escaped."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
