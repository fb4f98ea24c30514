"""The manual's examples, links and generated pages."""

import re

import pytest

from tests.project import reference
from tests.tools import EXAMPLE_PATTERN, ROOT, load_commands, run_markdown_examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_WITH_EXAMPLES = [page for page in PAGES if EXAMPLE_PATTERN.search(page.read_text())]


def get_file_name(page):
    return page.name


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES, ids=get_file_name)
def test_examples_run_in_order(run_command, tmp_path, page):
    """Examples that need a download, a cluster or this suite are fenced as `text`."""
    run_markdown_examples(run_command, tmp_path, page.read_text())


@pytest.mark.parametrize("page", PAGES, ids=get_file_name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_readme_links_to_every_page():
    assert [page for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", reference.RENDERERS, ids=get_file_name)
def test_generated_pages_are_up_to_date(page):
    assert page.read_text() == reference.RENDERERS[page](), "run python -m tests.project.reference"


@pytest.mark.parametrize("tool", load_commands())
def test_tool_has_launcher_and_help_without_heavy_imports(run_command, tool):
    assert f' {tool} "$@"' in (ROOT / "bin" / tool).read_text()
    result = run_command(tool, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Example:" in result.out
    assert "click" in result.err
    assert not re.search("numpy|numba", result.err)
