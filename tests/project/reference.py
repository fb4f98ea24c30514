"""Generators of docs/reference.md, from `--help`, and docs/api.md, from docstrings. Run this module to rewrite both."""

import inspect
from annotationlib import Format

import click

import sofia_py
import sofia_py.sklearn
from tests.tools import ROOT, load_commands

MAX_SIGNATURE_WIDTH = 110
API_INTRODUCTION = """\
# Python API reference

This page is generated from the docstrings of `sofia_py` and `sofia_py.sklearn`. [Python](python.md) has examples.
In array shapes, n is the number of rows, d the number of input columns, and k the number of output features.
The estimators also inherit scikit-learn's standard methods, such as `get_params`, `fit_transform` and `score`.
"""


def iter_help_sections(command, parent_context=None):
    """Yield a Markdown section for `command`, and one for each of its subcommands."""
    context = click.Context(command, parent_context, command.name, terminal_width=110)
    yield f"## {context.command_path}\n\n```text\n{command.get_help(context)}\n```\n"
    for subcommand in getattr(command, "commands", {}).values():
        yield from iter_help_sections(subcommand, context)


def render_command_reference():
    """Return the text of docs/reference.md."""
    sections = [section for command in load_commands().values() for section in iter_help_sections(command)]
    return "\n".join(["# Reference\n\nThis page is generated from each tool's `--help`.\n", *sections])


def format_signature(name, function):
    """Return a fenced block with the call signature of `function`, without `self` or annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function, annotation_format=Format.STRING).parameters.values()
        if parameter.name != "self"
    ]
    text = name + inspect.Signature(parameters).format(max_width=MAX_SIGNATURE_WIDTH - len(name))
    return f"```text\n{text}\n```\n"


def iter_member_sections(api_class):
    """Yield Markdown blocks for the public methods and properties that sofia-py defines on `api_class`."""
    names = [name for base in api_class.__mro__ if base.__module__.startswith("sofia_py") for name in vars(base)]
    for name in dict.fromkeys(names):
        if name.startswith("_") or name.endswith("_request"):  # scikit-learn injects set_fit_request and the like.
            continue
        member = getattr(api_class, name)
        yield f"### {api_class.__name__}.{name}\n"
        if not isinstance(member, property):
            yield format_signature(name, member)
        yield f"{inspect.getdoc(member)}\n"


def render_api_reference():
    """Return the text of docs/api.md."""
    blocks = [API_INTRODUCTION]
    for module in sofia_py, sofia_py.sklearn:
        for name in module.__all__:
            exported = getattr(module, name)
            blocks.append(f"## {module.__name__}.{name}\n")
            if exported not in (sofia_py.Model, sofia_py.SofiaError):  # Users do not construct these.
                blocks.append(format_signature(name, exported))
            blocks.append(f"{inspect.getdoc(exported)}\n")
            if inspect.isclass(exported) and not issubclass(exported, Exception):
                blocks.extend(iter_member_sections(exported))
    return "\n".join(blocks)


RENDERERS = {ROOT / "docs/reference.md": render_command_reference, ROOT / "docs/api.md": render_api_reference}

if __name__ == "__main__":
    for path, render_page in RENDERERS.items():
        path.write_text(render_page())
