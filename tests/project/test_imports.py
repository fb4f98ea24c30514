"""Imports follow the order of the package table in docs/architecture.md, and have no cycles."""

import ast
import re
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter

from tests.tools import ROOT

PACKAGE = ROOT / "sofia_py"


@cache
def collect_imports():
    """Return the names that each module imports, even inside a function or only for annotations.

    A name is a tuple of its dotted components. The name of a package's `__init__.py` ends in `__init__`.
    """
    names_by_module = {}
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        names = names_by_module[path.relative_to(ROOT).with_suffix("").parts] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names.update(tuple((prefix + alias.name).split(".")) for alias in node.names)
    return names_by_module


def resolve_module(name):
    """Return the sofia-py module that an imported name denotes or belongs to, or None for another library."""
    candidates = name, (*name, "__init__"), name[:-1], (*name[:-1], "__init__")
    return next((candidate for candidate in candidates if candidate in collect_imports()), None)


def build_import_graphs():
    """Return, for each package, the import graph of its modules and subpackages. A subpackage is one node."""
    graphs = defaultdict(lambda: defaultdict(set))
    for importer, names in collect_imports().items():
        for imported in set(map(resolve_module, names)) - {None, importer}:
            depth = next(depth for depth in range(len(importer)) if importer[depth] != imported[depth])
            graphs[importer[:depth]][importer[depth]].add(imported[depth])
    return graphs


def test_packages_import_only_lower_layers():
    table = (ROOT / "docs/architecture.md").read_text().partition("## Packages")[2].partition("## ")[0]
    lines = re.findall(r"(?m)^\| (`[^|]*)\|", table)
    depths = {name: depth for depth, line in enumerate(lines) for name in re.findall(r"\w+", line)}
    graph = build_import_graphs()["sofia_py",]
    assert {module[1] for module in collect_imports()} == set(depths)
    assert [
        (importer, imported)
        for importer in graph
        for imported in graph[importer]
        if depths[imported] < depths[importer]
    ] == []


def test_packages_have_no_import_cycles():
    cycles = {}
    for package, graph in build_import_graphs().items():
        try:
            TopologicalSorter(graph).prepare()
        except ValueError as error:
            cycles["/".join(package)] = " imports ".join(reversed(error.args[1]))
    assert cycles == {}


def test_libraries_are_imported_by_one_package():
    packages = {
        "click": ("cli",),
        "distributed": ("io", "dask"),
        "fsspec": ("io", "dask"),
        "numba": ("runtime", "jit"),
        "sklearn": ("sklearn",),
    }
    for library, package in packages.items():
        importers = [module for module, names in collect_imports().items() if any(name[0] == library for name in names)]
        assert {module[1 : 1 + len(package)] for module in importers} == {package}
