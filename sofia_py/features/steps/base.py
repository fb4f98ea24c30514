"""The interface of a preprocessing step, and checks for the arrays that steps store."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from sofia_py.rows.columns import Tile
from sofia_py.runtime.jit.array_types import Array, Doubles, Floats, Ints


@dataclass(frozen=True)
class Step(ABC):
    """A subclass's fields are stored in model files, so their keys are permanent."""

    densifies: ClassVar[bool] = False  # Whether the output is dense even for sparse input.

    def get_output_width(self, input_width: int) -> int:
        """Return the number of output columns. Raise ValueError if the step's arrays do not match `input_width`."""
        return input_width

    def get_nonzeros_per_row(self) -> int | None:
        """Return the number of non-zeros per output row if it is fixed and far below the width, else None."""
        return None

    def to_inference_step(self) -> Step:
        """Return the step to apply to new rows. It differs only if training rows need out-of-fold values."""
        return self

    @abstractmethod
    def transform(self, tile: Tile) -> Tile:
        """Return the transformed rows, without modifying `tile`."""


def apply_steps(steps: Iterable[Step], tile: Tile) -> Tile:
    """Return the tile transformed by each step in order."""
    for step in steps:
        tile = step.transform(tile)
    return tile


def validate_shape(name: str, array: Array, *expected: int) -> None:
    """Raise ValueError unless `array` has the `expected` shape."""
    if array.shape != expected:
        raise ValueError(f"{name} must have shape {expected}, got {array.shape}")


def validate_indices(name: str, indices: Ints, length: int) -> None:
    """Raise ValueError unless every index is in the range [0, length)."""
    if len(invalid := indices[(indices < 0) | (indices >= length)]):
        raise ValueError(f"{name} must be in the range [0, {length}), got {invalid[0]}")


def validate_offsets(name: str, offsets: Ints, count: int, total: int, min_length: int = 0) -> None:
    """Raise ValueError unless `offsets` partition `total` items into `count` segments of at least `min_length`."""
    validate_shape(name, offsets, max(count, 0) + 1)
    validate_indices(name, offsets, total + 1)
    if (offsets[0], offsets[-1]) != (0, total) or (np.diff(offsets) < min_length).any():
        raise ValueError(f"{name} must go from 0 to {total} in steps of at least {min_length}, got {offsets.tolist()}")


def scale_unseen_norms(tile: Tile, scales: Doubles | float) -> Floats | None:
    """Return the rows' squared norms in columns unknown to the model, after multiplying the rows by `scales`."""
    if tile.unseen_squared_norms is None:
        return None
    return np.minimum(tile.unseen_squared_norms * np.square(scales, dtype=np.float64), 1e36).astype(np.float32)
