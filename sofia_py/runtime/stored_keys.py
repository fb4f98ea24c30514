"""The keys under which dataclass fields are stored in archives, schema files and JSON output.

Keys are permanent. A field whose Python name differs declares its key with `field(metadata={"key": ...})`.
"""

from dataclasses import fields
from typing import Any


def get_field_names(dataclass_type: Any) -> dict[str, str]:
    """Return the Python name of each field of a dataclass, by stored key."""
    return {field.metadata.get("key", field.name): field.name for field in fields(dataclass_type)}


def get_stored_values(instance: Any) -> dict[str, Any]:
    """Return the value of each field of a dataclass instance, by stored key."""
    return {key: getattr(instance, name) for key, name in get_field_names(instance).items()}


def build_from_stored_values(dataclass_type: Any, values: dict[str, Any]) -> Any:
    """Return an instance with `values`, which are given by stored key. Raise KeyError for an unknown key."""
    names = get_field_names(dataclass_type)
    return dataclass_type(**{names[key]: value for key, value in values.items()})
