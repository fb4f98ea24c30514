"""The interface of an encoder, and construction by name."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from sofia_py.features.dictionary import Dictionary
from sofia_py.features.encoders import ENCODERS
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import Matrix
from sofia_py.runtime.errors import SettingError, SofiaError, mark_setting
from sofia_py.runtime.validation import validate_flags


@dataclass(frozen=True)
class Encoder(ABC):
    """A subclass declares its fields with `declare_flag`. Model files store them, so their keys are permanent."""

    is_signed: ClassVar[bool] = False  # Whether codes can be negative, and so are split by sign.
    is_distance: ClassVar[bool] = False  # Whether `top_k` keeps the smallest codes.

    @classmethod
    def from_flags(cls, dictionary: Dictionary, **flags: Any) -> Encoder:
        """Return an encoder with these flags, and defaults derived from `dictionary` for the others."""
        return cls(**flags)

    @classmethod
    def resolve_alias(cls, dictionary: Dictionary) -> tuple[str, dict[str, Any]] | None:
        """Return the name and default flags of the encoder to use instead with `dictionary`, or None."""
        return None

    def get_output_width(self, dictionary: Dictionary) -> int:
        """Return the number of codes per row. Raise ValueError if the flags or the dictionary are invalid."""
        validate_flags(self)
        return len(dictionary)

    def estimate_layout_bytes(self, dictionary: Dictionary, is_sparse: bool) -> int:
        """Return the peak bytes of the dictionary in its layout for dense or sparse rows."""
        return dictionary.estimate_layout_bytes(is_sparse and not self.is_signed)

    @abstractmethod
    def encode_tile(self, dictionary: Dictionary, tile: Tile) -> Matrix:
        """Return a new matrix of codes: shape (rows, output width)."""

    def diagnose_codes(self, dictionary: Dictionary, tile: Tile) -> str | None:
        """Return a warning if the codes of `tile` are degenerate, else None."""
        return None


def make_encoder(name: str, dictionary: Dictionary, **flags: Any) -> Encoder:
    """Return the validated encoder called `name`. Flags that are None take their defaults."""
    encoder_class = ENCODERS[name]
    explicit_flags = {flag: value for flag, value in flags.items() if value is not None}
    if alias := encoder_class.resolve_alias(dictionary):
        target_name, default_flags = alias
        return make_encoder(target_name, dictionary, **(explicit_flags or default_flags))
    for flag in explicit_flags.keys() - {field.name for field in fields(encoder_class)}:
        raise SettingError(f"{mark_setting(flag)} does not apply to the {name} encoder")
    encoder = encoder_class.from_flags(dictionary, **explicit_flags)
    try:
        encoder.get_output_width(dictionary)
    except ValueError as error:  # Flags may come from a model file's training metadata.
        raise SofiaError(f"the {name} encoder cannot be used with this model: {error}") from None
    return encoder
