"""The comment line in which a text, libsvm or .npy file of centres stores the rest of its model.

The line is `SETTINGS_PREFIX` and a JSON object: an archive's metadata, with the arrays inline and without the centres.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sofia_py.features.dictionary import reindex_columns
from sofia_py.features.steps.column_scaling import ScaleColumns
from sofia_py.features.steps.tabular import OneHot
from sofia_py.io.formats.base import SETTINGS_PREFIX
from sofia_py.model.model import StoredModel
from sofia_py.model.records import from_record, report_corrupt_model, to_record
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import Matrix
from sofia_py.runtime.jit.array_types import Array


def format_settings_line(model: StoredModel, centres_format: str) -> bytes:
    """Return the line for a file of `centres_format`, or b"" if the centres alone map as `model` does."""
    feature_map, vocabulary = model.maps[0], model.columns.vocabulary
    has_steps = not all(isinstance(step, OneHot) for step in feature_map.steps)
    if not (has_steps or feature_map.encoder or feature_map.default_encoder or (vocabulary and vocabulary.namespaces)):
        return b""
    from sofia_py.io.formats.npz import ARCHIVE_VERSION  # zipfile is slow to import.

    if vocabulary:  # Mapping needs the namespaces, but not the names.
        model = replace(model, columns=replace(model.columns, vocabulary=vocabulary.select_ids(vocabulary.ids[:0])))
    arrays: dict[str, Array] = {}
    record = to_record(_replace_centres(model, np.empty((0, 0), np.float32)), "model", arrays)
    inline_arrays = {
        name: {"dtype": array.dtype.name, "shape": array.shape, "values": array.ravel().tolist()}
        for name, array in arrays.items()
    }
    content = {"version": ARCHIVE_VERSION, "centres": centres_format, "model": record, "arrays": inline_arrays}
    return SETTINGS_PREFIX + json.dumps(content, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def get_unscaled_centres(model: StoredModel) -> Matrix:
    """Return the centres in the columns' own units, as a file of centres holds them: shape (k, columns)."""
    centres = model.get_single_dictionary().vectors
    return scaling.inverse_transform(centres) if (scaling := _find_scaling(model)) else centres


@dataclass(frozen=True)
class SettingsLine:
    """A parsed settings line."""

    model: StoredModel  # Its dictionary has no vectors.
    centres_format: str  # As `detect_model_format` returns it.

    @staticmethod
    def parse(line: bytes, name: str) -> SettingsLine:
        """Return the settings in `line` of the file `name`. Raise SofiaError if they are invalid."""
        from sofia_py.io.formats.npz import check_format_version

        with report_corrupt_model(name):
            content = json.loads(line.removeprefix(SETTINGS_PREFIX))
            version = int(content["version"])
        check_format_version(version, name)
        with report_corrupt_model(name):
            arrays = {key: _parse_array(**array) for key, array in dict(content["arrays"]).items()}
            return SettingsLine(from_record(content["model"], StoredModel, arrays), content["centres"])

    def build_model(self, centres_model: StoredModel, name: str) -> StoredModel:
        """Return the full model, given the model of the centres alone."""
        ids, model = centres_model.columns.ids, self.model
        with report_corrupt_model(name):
            model.columns.validate_fields()
            centres = reindex_columns(centres_model.get_single_dictionary().vectors, ids, model.columns.ids)
            model = _replace_centres(model, centres)
            model.validate_shapes()
            if scaling := _find_scaling(model):
                scaling.get_output_width(centres.shape[1])
                model = _replace_centres(model, scaling.transform(Tile(centres)).matrix)
        return model


def _parse_array(dtype: str, shape: list[int], values: list[Any]) -> Array:
    if dtype not in ("uint8", "uint32", "int64", "float32", "float64"):
        raise ValueError(f"dtype must be a numeric type of model arrays, got {dtype!r}")
    return np.array(values, dtype).reshape(shape)


def _find_scaling(model: StoredModel) -> ScaleColumns | None:
    return next((step for step in model.maps[0].steps if isinstance(step, ScaleColumns)), None)


def _replace_centres(model: StoredModel, centres: Matrix) -> StoredModel:
    dictionary = replace(model.get_single_dictionary(), vectors=centres, counts=None)
    return replace(model, maps=(replace(model.maps[0], dictionary=dictionary),), head=None)
