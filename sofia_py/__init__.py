"""Streaming tools that turn k-means and other dictionaries into features.

The public API is the names in `__all__`, and `sofia_py.sklearn`. Every other module is internal.
"""

TYPE_CHECKING = False  # This module imports nothing, so that `cli` can reset the SIGINT handler without delay.
if TYPE_CHECKING:
    from typing import Any

    from sofia_py.api.libsvm import read_libsvm, read_libsvm_blocks, write_libsvm, write_libsvm_blocks
    from sofia_py.api.model import Model, load_model
    from sofia_py.runtime.errors import SofiaError

__version__ = "2.0.0"
__all__ = [
    "Model",
    "SofiaError",
    "load_model",
    "read_libsvm",
    "read_libsvm_blocks",
    "write_libsvm",
    "write_libsvm_blocks",
]


def __getattr__(name: str) -> Any:
    """Import and return an exported name on first use, so that `--help` does not wait for NumPy."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    if name == "SofiaError":
        return getattr(import_module("sofia_py.runtime.errors"), name)
    return getattr(import_module("sofia_py.api.libsvm" if "libsvm" in name else "sofia_py.api.model"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
