"""Conversion between a model's dataclasses and records: JSON data, and arrays that the JSON refers to by name.

Records are validated against the annotations when loaded. So a new encoder or step needs no serialisation code, and old
files stay readable if a new field has a default.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

import numpy as np

from sofia_py.features.encoders import ENCODERS
from sofia_py.features.encoders.base import Encoder
from sofia_py.features.steps import STEPS
from sofia_py.features.steps.base import Step
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.jit.array_types import Array
from sofia_py.runtime.stored_keys import get_field_names, get_stored_values

_REGISTRIES: dict[Any, Any] = {Encoder: ENCODERS, Step: STEPS}


@contextmanager
def report_corrupt_model(name: str) -> Iterator[None]:
    """In this context, turn the exceptions that an invalid record causes into a SofiaError about the file `name`."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise SofiaError(f"{name}: the model is corrupt, or from a newer sofia-py ({error!s:.100})") from None


def to_record(value: Any, path: str, arrays: dict[str, Array]) -> Any:
    """Return `value` as JSON data. Each array is added to `arrays`, once even if shared, and replaced by its name."""
    if isinstance(value, np.ndarray):
        name = next((name for name, stored in arrays.items() if stored is value), path)
        arrays[name] = value
        return name
    if isinstance(value, tuple | list):
        return [to_record(item, f"{path}.{index}", arrays) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {key: to_record(item, f"{path}.{key}", arrays) for key, item in value.items()}
    if is_dataclass(value):
        record = to_record(get_stored_values(value), path, arrays)
        for base, registry in _REGISTRIES.items():
            if isinstance(value, base):
                record["kind"] = registry.get_name(value)
        return record
    return value.item() if isinstance(value, np.generic) else value


def from_record(record: Any, annotation: Any, arrays: dict[str, Array]) -> Any:
    """Return `record` as a value of type `annotation`. Raise ValueError, TypeError or LookupError on a mismatch."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        if record is None and type(None) in arguments:
            return None
        # A matrix is stored as an array's name if it is dense, and as a dataclass if it is sparse.
        matching = (argument for argument in arguments if is_dataclass(argument) == isinstance(record, dict))
        return from_record(record, next(matching, arguments[0]), arrays)
    if origin is Annotated:
        array = arrays[record]
        if (array.dtype, array.ndim) != arguments[1:] or not np.isfinite(array).all():
            dtype, rank = arguments[1:]
            raise ValueError(f"{record} must be finite {rank}-D {np.dtype(dtype)}, got {array.ndim}-D {array.dtype}")
        return array
    if origin in (tuple, list):
        return origin(from_record(item, arguments[0], arrays) for item in record)
    if is_dataclass(annotation):
        record = dict(record)
        record_class: Any = _REGISTRIES[annotation][record.pop("kind")] if annotation in _REGISTRIES else annotation
        annotations = get_type_hints(record_class, include_extras=True)
        names = get_field_names(record_class)
        return record_class(
            **{names[key]: from_record(item, annotations[names[key]], arrays) for key, item in record.items()}
        )
    if not isinstance(record, int | float if annotation is float else origin or annotation):
        raise TypeError(f"expected a value of type {annotation.__name__}, got {record!r:.40}")
    if isinstance(record, str):
        record.encode()  # JSON can hold a lone surrogate, which cannot be written as UTF-8.
    if annotation in (int, float) and not abs(record) < (2**63 if isinstance(record, int) else np.inf):
        raise ValueError(f"expected a finite 64-bit number, got {record!r:.40}")
    return record
