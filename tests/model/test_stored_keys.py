"""Stored keys are permanent. `stored_keys.json` may gain keys, but never lose or change one."""

import json
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import get_args, get_type_hints

from sofia_py.dictionary.trainers import TRAINERS
from sofia_py.evaluation.summary import (
    AdditiveDescription,
    HeadDescription,
    MonotonicDescription,
    NeighboursDescription,
    TrendDescription,
)
from sofia_py.features.encoders import ENCODERS
from sofia_py.features.steps import STEPS
from sofia_py.kmeans.settings import KMeansSettings
from sofia_py.model.model import StoredModel
from sofia_py.model.records import from_record, to_record
from sofia_py.runtime.stored_keys import get_field_names


def list_key_paths(annotation, path):
    """Yield the dotted path of every key that a value of this type can store."""
    for argument in get_args(annotation):
        yield from list_key_paths(argument, path)
    if is_dataclass(annotation):
        annotations = get_type_hints(annotation)
        for key, name in get_field_names(annotation).items():
            yield f"{path}.{key}"
            yield from list_key_paths(annotations[name], f"{path}.{key}")


def list_all_key_paths():
    roots = [("model", StoredModel), ("kmeans", KMeansSettings)]
    roots += [
        ("summary", root)
        for root in (
            HeadDescription,
            NeighboursDescription,
            AdditiveDescription,
            MonotonicDescription,
            TrendDescription,
        )
    ]
    for prefix, registry in ("encoder", ENCODERS), ("step", STEPS), ("trainer", TRAINERS):
        roots += [(f"{prefix}:{name}", registry[name]) for name in registry.names]
    return sorted({path for prefix, root in roots for path in list_key_paths(root, prefix)})


def test_stored_keys_match_released_keys():
    assert list_all_key_paths() == json.loads(Path(__file__).with_name("stored_keys.json").read_text())


def test_field_is_stored_under_declared_key():
    @dataclass
    class Example:
        row_count: int = field(metadata={"key": "rows"})

    assert to_record(Example(3), "model", {}) == {"rows": 3}
    assert from_record({"rows": 3}, Example, {}) == Example(3)
