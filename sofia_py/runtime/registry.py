"""Registries of interchangeable classes, which `--help` can list without importing NumPy."""

import ast
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from itertools import chain
from typing import Any

from sofia_py.runtime import validation


class Registry:
    """A lazy mapping from the names in flags and model files to `module.attribute` paths within `package`."""

    def __init__(self, package: str, import_paths: dict[str, str]) -> None:
        self.package, self.import_paths = package, import_paths
        self.names = list(import_paths)

    def __getitem__(self, name: str) -> Any:
        module, attribute = self.import_paths[name].rsplit(".", 1)
        return getattr(import_module(f"{self.package}.{module}"), attribute)

    def get_name(self, instance: object) -> str:
        """Return the registered name of the class of `instance`."""
        import_path = f"{type(instance).__module__}.{type(instance).__name__}".removeprefix(f"{self.package}.")
        return next(name for name in self.names if self.import_paths[name] == import_path)

    @cached_property
    def flags(self) -> dict[str, dict[str, Any]]:
        """The metadata of every `declare_flag` field of the classes. The help texts of a shared flag are joined.

        The declarations are parsed from source, since importing the classes would make `--help` three times as slow.
        So their arguments must be literals, or constants or `NumberRange` calls from `validation`.
        """
        flags: dict[str, dict[str, Any]] = {}
        for module in dict.fromkeys(path.rpartition(".")[0] for path in self.import_paths.values()):
            spec: Any = find_spec(f"{self.package}.{module}")
            source = spec.loader.get_source(spec.name)
            nodes = ast.parse(source).body if "declare_flag(" in source else []
            for statement in chain.from_iterable(node.body for node in nodes if isinstance(node, ast.ClassDef)):
                match statement:
                    case ast.AnnAssign(ast.Name(name), value=ast.Call(ast.Name("declare_flag")) as call):
                        metadata = dict(_resolve_declaration(call).metadata)
                        if name in flags:
                            metadata["help"] = f"{flags[name]['help']} {metadata['help']}"
                        flags[name] = metadata
        return flags


def _resolve_declaration(node: ast.expr) -> Any:
    """Return the value of a literal, of a name in `validation`, or of a call to such a name."""
    match node:
        case ast.Name(name):
            return getattr(validation, name)
        case ast.Call(function, arguments, keywords):
            options = {str(keyword.arg): _resolve_declaration(keyword.value) for keyword in keywords}
            return _resolve_declaration(function)(*map(_resolve_declaration, arguments), **options)
    return ast.literal_eval(node)
