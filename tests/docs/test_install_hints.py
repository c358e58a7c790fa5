"""Farside is in no package index, so advice to install it by name would fetch nothing, or a stranger's package."""

import re

from support.doc_blocks import ROOT

BY_NAME = re.compile(
    r"""\bfarside\[|\b(pip3?|pipx|uv|conda|poetry) +(install|add) +(-\S+ +)*['"]?farside\b(?![-_/.])"""
)
FOLDERS = ("benchmarks", "client", "deploy", "docs", "examples", "server")


def test_nothing_says_to_install_farside_by_name():
    files = [ROOT / "README.md", *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))]
    texts = {path: path.read_text(errors="replace") for path in files if path.is_file() and path.suffix != ".pyc"}
    assert [str(path.relative_to(ROOT)) for path, text in texts.items() if BY_NAME.search(text)] == []
