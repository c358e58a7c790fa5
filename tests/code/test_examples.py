"""The examples and own-code.md, run as scripts, whose functions the workers cannot import."""

import sys

import pytest
from support.doc_blocks import ROOT, blocks, run, run_python

pytestmark = pytest.mark.thorough


def example(name):
    return run([sys.executable, ROOT / "examples" / name])


def test_the_manual(tmp_path):
    output = run_python("\n".join(blocks("own-code.md", "python")), cwd=tmp_path)
    for expected in (
        "'highest': Tensor(5.",
        "FloatingPointError('diverged')",
        "500500",
        "[1, 2, 4, 8, 16, 32, 64, 128]",
    ):
        assert expected in output


def test_the_filter_matches_scipys():
    assert example("image_filter.py").endswith("whole image: 0.0\n")


def test_only_the_large_rates_diverge():
    lines = sorted(example("parameter_sweep.py").splitlines())
    assert ["diverged" in line for line in lines] == [False] * 4 + [True] * 2 and "loss 0.00" in lines[3]


def test_the_search_finds_a_deep_forest():
    assert "'max_depth': None" in example("grid_search.py")
