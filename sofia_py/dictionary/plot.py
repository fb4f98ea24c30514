"""PNG plots of a dictionary: tiles for image patches, a heat map otherwise, or the scores of k if k was searched."""

import io
import math

import numpy as np
from matplotlib.figure import Figure
from matplotlib.image import imsave
from matplotlib.ticker import FuncFormatter, MaxNLocator

from sofia_py.features.dictionary import KCandidate
from sofia_py.kmeans.profiles import get_dictionary_column_names
from sofia_py.model.model import StoredModel
from sofia_py.runtime.errors import SettingError, SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Array, FloatMatrix

PatchShape = tuple[int, int, int]  # Height, width, channels.

_MIN_SIDE, _MAX_SIDE = 5, 128  # A tile shape is inferred only if its side is in this range.
_MAX_PIXELS = 1 << 23
_MAX_ROWS, _MAX_COLUMNS = 400, 200  # Limits of a heat map.


def render_dictionary_png(model: StoredModel, shape: PatchShape | str = "auto") -> bytes:
    """Return the bytes of a PNG file. `shape` is the tile shape, "auto" to infer it, or "none" for a heat map."""
    vectors, ids = model.get_single_dictionary().dense_vectors, model.columns.ids.astype(np.int64)
    if not vectors.shape[1]:
        raise SofiaError(f"{mark_setting('plot')} requires at least 1 feature, but the model has 0")
    pixels = np.arange(vectors.shape[1]) if model.columns.schema else ids - ids.min(initial=1)
    has_text = model.columns.schema and model.columns.schema.text_columns
    may_be_image = not (model.columns.level_counts.any() or has_text)
    tile_shape = _infer_patch_shape(pixels) if shape == "auto" and may_be_image else shape
    out = io.BytesIO()
    if shape == "auto" and (candidates := model.get_single_dictionary().training_record.k_candidates):
        _plot_k_candidates(candidates, len(vectors)).savefig(out, format="png")
    elif isinstance(tile_shape, str):
        _plot_heat_map(vectors, get_dictionary_column_names(model)).savefig(out, format="png")
    else:
        imsave(out, _render_tiles(vectors, pixels, tile_shape), format="png")
    return out.getvalue()


def _infer_patch_shape(pixels: Array) -> PatchShape | str:
    """Return the shape of a grey or colour square that `pixels` mostly fill, or "none"."""
    pixel_count = int(pixels.max(initial=0)) + 1
    if len(pixels) <= 0.8 * pixel_count:
        return "none"
    side = math.isqrt(pixel_count // 3)
    if 3 * side * side == pixel_count and _MIN_SIDE <= side <= _MAX_SIDE:
        return side, side, 3
    side = math.isqrt(pixel_count - 1) + 1
    max_missing = side // 4 if len(pixels) < pixel_count else 0  # If some pixels are always 0, the last may be too.
    if side * side - pixel_count <= max_missing and _MIN_SIDE <= side <= _MAX_SIDE:
        return side, side, 1
    return "none"


def _render_tiles(vectors: FloatMatrix, pixels: Array, shape: PatchShape) -> Array:
    """Return an RGB grid of tiles, each scaled separately with 0 as mid-grey. Non-RGB channels are side by side."""
    height, width, channels = shape
    size = math.prod(shape)
    if not pixels.max(initial=0) < size <= _MAX_PIXELS:
        raise SettingError(
            f"{mark_setting('tiles')} must have {pixels.max(initial=0) + 1} to {_MAX_PIXELS} values, got {size}"
        )
    vectors = vectors[: _MAX_PIXELS // size]
    grid_columns = math.ceil(math.sqrt(len(vectors)))
    grid_rows = -(-len(vectors) // grid_columns)
    tiles: Array = np.full((grid_rows * grid_columns, size), -1, np.float32)
    tiles[: len(vectors)] = 0
    tiles[: len(vectors), pixels] = vectors / np.abs(vectors).max(axis=1, keepdims=True, initial=1e-30)
    tiles = tiles.reshape(grid_rows, grid_columns, height, width, channels)
    if channels != 3:
        tiles = tiles.swapaxes(3, 4).reshape(grid_rows, grid_columns, height, -1, 1).repeat(3, axis=4)
    zoom = max(1, min(8, round(1600 / grid_columns / (tiles.shape[3] + 1))))
    intensities = np.rint(127.5 * (tiles + 1)).astype(np.uint8).repeat(zoom, axis=2).repeat(zoom, axis=3)
    padded = np.pad(intensities, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)])
    return padded.swapaxes(1, 2).reshape(grid_rows * padded.shape[2], -1, 3)


def _plot_k_candidates(candidates: list[KCandidate], selected_k: int) -> Figure:
    figure = Figure((8, 7), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True)
    k_values = [candidate["k"] for candidate in candidates]
    upper.plot(k_values, [candidate["silhouette"] for candidate in candidates], "o-")
    upper.set(ylabel="silhouette", title=f"k = {selected_k} has the highest silhouette")
    lower.plot(k_values, [candidate["objective"] for candidate in candidates], "o-")
    lower.set(xlabel="k", ylabel="mean squared distance")
    lower.xaxis.set_major_locator(MaxNLocator(20, integer=True))
    for axes in upper, lower:
        axes.axvline(selected_k, color="grey", linestyle=":")
    return figure


def _plot_heat_map(vectors: FloatMatrix, column_names: list[str]) -> Figure:
    visible = vectors[:_MAX_ROWS]
    columns = np.sort(np.argsort(-np.abs(visible).max(axis=0), kind="stable")[:_MAX_COLUMNS])
    limit = float(np.abs(visible).max(initial=0)) or 1.0
    figure = Figure((10, 8), layout="constrained")
    axes = figure.add_subplot()
    image = axes.imshow(visible[:, columns], "RdBu_r", vmin=-limit, vmax=limit, aspect="auto", interpolation="none")
    figure.colorbar(image)
    x_suffix = f" (largest {len(columns)} of {len(column_names)})" if len(columns) < len(column_names) else ""
    y_suffix = f" (first {len(visible)} of {len(vectors)})" if len(visible) < len(vectors) else ""
    axes.set(xlabel=f"feature{x_suffix}", ylabel=f"vector index{y_suffix}")
    tick_labels = {position: column_names[j][:30].replace("$", r"\$") for position, j in enumerate(columns)}
    axes.xaxis.set_major_formatter(FuncFormatter(lambda position, _: tick_labels.get(position, "")))
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(12, integer=True))
    if not column_names[0].isdigit():
        axes.xaxis.set_major_locator(MaxNLocator(60, integer=True))
        axes.tick_params("x", labelrotation=90)
    return figure
