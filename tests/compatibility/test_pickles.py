"""What a release pickled loads today and holds the same."""

import contextlib
import json
import re

import pytest
from support.doc_blocks import run_python
from support.releases import TODAY

# The classes in a release's reference that `stored_objects` has no object of.
NOT_STORED = {
    # They own processes or threads, and do not pickle.
    *("LocalCluster", "RayCluster", "SSHCluster", "Server", "SlurmCluster"),
    # They stand for an op in flight, and are good only during the call that is given them.
    *("Operation", "RecordedOp"),
}


@pytest.fixture(scope="module")
def stored(release, tmp_path_factory):
    """What the release says that it wrote, and what today's code says that it read."""
    folder = tmp_path_factory.mktemp("pickles")
    with contextlib.closing(TODAY.start_worker(folder / "worker.log", "--devices", 2)) as worker:
        arguments = ["objects.pickle", worker.ready().address]
        return [
            json.loads(source.run("support.stored_objects", action, *arguments, cwd=folder, SCIPY_ARRAY_API="1"))
            for source, action in [(release, "write"), (TODAY, "read")]
        ]


def test_each_object_loads_and_holds_what_was_stored(stored):
    written, read = stored
    assert {name: held for name, held in read["held"].items() if held != written["held"][name]} == {}
    assert read["held"].keys() == written["held"].keys()


def test_every_public_class_that_pickles_is_stored(release, stored):
    written, _ = stored
    rows = re.findall(r"^\| (`.*?`) \|", (release.root / "docs" / "api.md").read_text(), re.MULTILINE)
    documented = set(re.findall(r"`([A-Z]\w+)[`(]", " ".join(rows)))
    assert documented - set(written["classes"]) == NOT_STORED
    assert written["refused"] == ["graph", "context", "executor"]


def test_an_old_module_costs_nothing_until_it_is_asked_for():
    program = """
import importlib, importlib.util, sys
import farside
from farside._moved import MOVED

def ours():
    return {name for name in sys.modules if name.startswith("farside")}

def walk():
    for module in list(sys.modules.values()):
        hasattr(module, "__warningregistry__"), hasattr(module, "ErrorReport")

walk()
assert ours() == {"farside", "farside._moved"} and "numpy" not in sys.modules, ours()

for old, new in MOVED.items():
    stand_in, home = importlib.import_module(old), importlib.import_module(new)
    assert not hasattr(stand_in, "__file__"), f"{old} exists, so its row has no effect"
    classes = {name: value for name, value in vars(stand_in).items() if not name.startswith("__")}
    assert classes and all(isinstance(value, type) and getattr(home, name) is value for name, value in classes.items())
loaded = ours()
walk()
assert ours() == loaded
assert importlib.util.find_spec("farside.core.never_existed") is None
"""
    run_python(program)
