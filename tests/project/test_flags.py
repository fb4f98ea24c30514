"""Core code names a setting with `mark_setting`, and only `cli` renders it as a flag."""

import ast
import re

from tests.tools import ROOT, load_commands

PACKAGE = ROOT / "sofia_py"
COMMANDS = [command for tool in load_commands().values() for command in (tool, *getattr(tool, "commands", {}).values())]
OPTIONS = [option for command in COMMANDS for option in command.params]


def iter_core_nodes():
    """Yield the location and the AST node of all code outside `cli`."""
    for path in sorted(PACKAGE.rglob("*.py")):
        if not path.is_relative_to(PACKAGE / "cli"):
            for node in ast.walk(ast.parse(path.read_text())):
                yield f"{path.relative_to(PACKAGE)}:{getattr(node, 'lineno', 0)}", node


def test_core_strings_contain_no_flags():
    flags = {flag for option in OPTIONS for flag in option.opts + option.secondary_opts} | {"--"}
    nodes = list(iter_core_nodes())
    docstrings = {node.value for _, node in nodes if isinstance(node, ast.Expr)}
    declarations = [
        node for _, node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "declare_flag"
    ]
    help_texts = {node for declaration in declarations for node in ast.walk(declaration)}  # Only `--help` shows these.
    exempt_nodes = docstrings | help_texts
    violations = [
        (location, word)
        for location, node in nodes
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in exempt_nodes
        for word in re.findall(r"(?<![\w-])--(?:[\w-]+|$)", node.value)  # A bare -- starts an f-string's flag.
        if word in flags
    ]
    assert violations == []


def test_settings_in_messages_have_flags():
    marked_settings = {
        (location, node.args[0].value)
        for location, node in iter_core_nodes()
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "mark_setting"
        if isinstance(node.args[0], ast.Constant)
    }
    option_names = {option.name for option in OPTIONS}
    option_names |= {flag[2:].replace("-", "_") for option in OPTIONS for flag in option.secondary_opts}
    assert marked_settings
    assert [(location, name) for location, name in marked_settings if name not in option_names] == []
