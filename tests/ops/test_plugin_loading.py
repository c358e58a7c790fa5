"""Finding plug-ins, and telling the user when a client and a worker disagree about one."""

import re
import subprocess
import sys

import pytest
from support.harness import W0, W1

import farside as far
from farside import errors
from farside.ops.table import OPS

SOURCE = """
import farside as far
{head}
@far.register_op("loaded.double", infer=lambda x: x)
def double(x):
    return x * 2
{tail}
"""


@pytest.fixture
def plugin(tmp_path):
    """Writes a plug-in, and afterwards forgets that it was loaded."""

    def write(name="doubler.py", head="FARSIDE_PLUGIN_API = 1", tail=""):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_text(SOURCE.format(head=head, tail=tail))
        return path

    yield write
    OPS.pop("loaded.double", None)
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def install(folder, name, module):
    info = folder / "kernels-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: kernels\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[farside.plugins]\n{name} = {module}\n")


def test_a_path_a_module_and_an_entry_point_all_name_the_same_plugin(plugin, tmp_path, monkeypatch):
    path = plugin()
    install(tmp_path, "my-kernels", "doubler")
    monkeypatch.syspath_prepend(tmp_path)
    module = far.load_library(path)
    assert all(far.load_library(other) is module for other in (str(path), "doubler", "my-kernels", module))
    with far.LocalCluster(1, plugins=["my-kernels", "doubler", path]) as cluster, far.connect(cluster):
        assert far.execute("loaded.double", far.ones(1, device=W0)).item() == 2


def test_a_package_loads_by_its_folder_and_may_import_its_own_modules(plugin, tmp_path):
    plugin("bundle/inner.py", head="")
    (tmp_path / "bundle/__init__.py").write_text("FARSIDE_PLUGIN_API = 1\nfrom . import inner\n")
    far.load_library(tmp_path / "bundle")
    assert far.execute("loaded.double", far.ones(1)).item() == 2


def test_a_file_named_like_another_module_does_not_replace_it(plugin):
    assert far.load_library(plugin("colorsys.py")).double(2) == 4
    import colorsys

    assert not hasattr(colorsys, "double")


def test_a_worker_without_the_op_or_with_another_version_is_refused_at_the_call(plugin, fleet):
    head = "FARSIDE_PLUGIN_API = 1\n__version__ = '{}'"
    far.load_library(plugin("new/doubler.py", head.format("2.0")))
    fleet.connect(fleet.worker(), fleet.worker("--plugin", plugin("old/doubler.py", head.format("1.0"))))
    for device, complaint in ((W0, "does not have this op"), (W1, "doubler 1.0.*doubler 2.0")):
        with pytest.raises(errors.UnimplementedError, match=f"{complaint}.*--plugin"):
            far.execute("loaded.double", far.ones(1, device=device))
    assert far.clear_error() is None


def test_without_a_version_the_source_decides(plugin):
    versions = []
    for folder, tail in (("a", ""), ("b", ""), ("c", "LIMIT = 3")):
        far.load_library(plugin(f"{folder}/doubler.py", tail=tail))
        versions.append(OPS.pop("loaded.double").version)
    assert versions[0] == versions[1] != versions[2]


FAULTS = {
    "api": (
        {"head": "FARSIDE_PLUGIN_API = 2\nfar.new_in_version_two"},
        "doubler was written for plug-in API version 2",
    ),
    "late api": ({"head": "", "tail": "FARSIDE_PLUGIN_API = '1'"}, "API version '1'"),
    "import": ({"tail": "import absent_module"}, r"doubler.py:7: ModuleNotFoundError.*absent_module"),
    "syntax": ({"tail": "def"}, "SyntaxError.*line 7"),
    "exit": ({"tail": "raise SystemExit(0)"}, "SystemExit"),
    "built-in": ({"tail": "far.register_op('add', infer=abs)(abs)"}, "'add' exists already"),
}


@pytest.mark.parametrize("by_name", [False, True], ids=["path", "module"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_plugin_that_fails_leaves_nothing_and_loads_once_it_is_mended(plugin, fault, by_name, tmp_path, monkeypatch):
    changes, complaint = FAULTS[fault]
    path = plugin(**changes)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(errors.FailedPreconditionError, match=complaint):
        far.load_library("doubler" if by_name else path)
    assert "loaded.double" not in OPS
    far.load_library(plugin())
    assert far.execute("loaded.double", far.ones(1)).item() == 2


@pytest.mark.parametrize("fault", ["api", "import"])
def test_a_plugin_that_fails_stops_the_daemon_with_one_line(plugin, fault):
    changes, complaint = FAULTS[fault]
    command = [sys.executable, "-m", "farside_server", "worker", "--listen", "127.0.0.1:0"]
    result = subprocess.run([*command, "--plugin", plugin(**changes)], capture_output=True, text=True, timeout=40)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert re.search(complaint, result.stderr)


@pytest.mark.parametrize(
    ("target", "kind", "complaint"),
    [
        ("no_such_plugin", errors.NotFoundError, "no module or installed plug-in"),
        ("no_such.plugin", errors.NotFoundError, "no module or installed plug-in"),
        ("", errors.NotFoundError, "no module or installed plug-in"),
        ("no/such.py", errors.NotFoundError, "no plug-in at no/such.py"),
        ("json", errors.InvalidArgumentError, "not a plug-in"),
        (3, TypeError, "not 3"),
    ],
)
def test_what_is_not_a_plugin_is_refused(target, kind, complaint):
    with pytest.raises(kind, match=complaint):
        far.load_library(target)


def test_a_plugin_that_declares_no_api_version_loads_with_a_warning(plugin, caplog):
    far.load_library(plugin(head=""))
    assert "FARSIDE_PLUGIN_API = 1" in caplog.text
    assert "loaded.double" in OPS


def test_a_rule_must_give_specs(plugin):
    far.register_op("loaded.double", infer=lambda x: x.shape)(abs)
    with pytest.raises(errors.InternalError, match=r"gave \(1,\); it must give a farside.TensorSpec"):
        far.execute("loaded.double", far.ones(1))
