"""`ImageBatch`: labelled images of one shape, which every image reader yields."""

from dataclasses import dataclass

import numpy as np

from sofia_py.io.formats.npy import make_matrix_rows
from sofia_py.rows.strings import TextArray
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import Array, Doubles

MAX_IMAGE_PIXELS = 1 << 26
MAX_PIXEL_VALUE = 1e15  # The square of this value still fits a float32.


@dataclass(frozen=True)
class ImageBatch:
    pixels: Array  # Shape (images, height, width, channels), in the stored dtype.
    labels: Doubles  # NaN for an unlabelled image.
    annotations: TextArray  # As in `Rows`: the label's text, and any comment.
    name: str

    @staticmethod
    def from_arrays(pixels: Array, labels: Array | None, name: str, start_index: int = 0) -> ImageBatch:
        """Return a batch after validating its values. `start_index` is the first image's index in its file."""
        if pixels.dtype.kind == "f" or pixels.itemsize > 4:
            extremes = pixels.min(axis=(1, 2, 3)), pixels.max(axis=(1, 2, 3))
            is_valid = (np.abs(extremes, dtype=np.float64) <= MAX_PIXEL_VALUE).all(axis=0)
            if not is_valid.all():
                raise SofiaError(
                    f"{name}: image {start_index + is_valid.argmin() + 1} has a value that is not finite, "
                    f"or exceeds the limit of {MAX_PIXEL_VALUE:g}"
                )
        if labels is not None and (np.abs(labels, dtype=np.float64) > np.finfo(np.float32).max).any():
            raise SofiaError(f"{name}: labels must be finite in float32, got {labels[np.nanargmax(np.abs(labels))]}")
        rows = make_matrix_rows(pixels, labels)
        return ImageBatch(pixels, rows.labels, rows.annotations, name)

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, indices: slice) -> ImageBatch:
        return ImageBatch(self.pixels[indices], self.labels[indices], self.annotations[indices], self.name)


def validate_image_shape(name: str, height: int, width: int, channels: int = 1) -> None:
    """Raise `SofiaError` if an image is empty or too large. Call it before allocating the pixels."""
    if not height * width * channels:
        raise SofiaError(f"{name}: an image of {height}×{width}×{channels} has no pixels; sizes must be positive")
    if height * width * max(channels, 3) > 3 * MAX_IMAGE_PIXELS:
        raise SofiaError(
            f"{name}: an image of {height}×{width}×{channels} exceeds the limit of "
            f"{MAX_IMAGE_PIXELS} pixels or {3 * MAX_IMAGE_PIXELS} values"
        )
