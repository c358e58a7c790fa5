"""The code in the README and in the pages that have no test of their own runs, and the pages agree with the package."""

import re

import pytest
from doc_blocks import ROOT, block

import farside as far

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/errors.md", "docs/placement.md", "docs/faults.md"])
def test_the_examples_run(page):
    blocks = re.findall(r"^```python\n(.*?)^```$", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    for source in blocks:
        exec(compile(source, page, "exec"), {})


@pytest.mark.parametrize(
    ("page", "containing"), [("arrays.md", "svdvals"), ("arrays.md", "infer_shapes"), ("parallel.md", "device.split")]
)
def test_the_complete_examples_of_other_pages_run(page, containing):
    exec(compile(block(page, containing), page, "exec"), {"far": far})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor


def test_every_public_name_beyond_the_standards_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    ours = [name for name in far.__all__ if not far._HOMES.get(name, "").startswith("array_api.")]
    assert [name for name in ours + far.errors.__all__ if not re.search(rf"\b{name}\b", manual)] == []
