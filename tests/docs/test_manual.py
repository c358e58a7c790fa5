"""The code in the README and in the manual runs, and the pages agree with the package."""

import re

import numpy as np
import pytest
from support.doc_blocks import ROOT, block, blocks, run_python

import farside as far
from farside_server.cli import commands

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The Python of any other page is run here.
RUN_ELSEWHERE = {
    "deploy.md": "integration/test_deploy_files.py",
    "files.md": "docs/test_extension_examples.py",
    "functions.md": "docs/test_training_examples.py",
    "insight.md": "insight/test_metrics.py",
    "local.md": "launch/test_up_command.py",
    "own-code.md": "code/test_examples.py",
    "plugins.md": "docs/test_extension_examples.py",
    "pytorch.md": "integration/pytorch/test_models.py",
    "ray.md": "integration/test_ray_cluster.py",
    "slurm.md": "integration/test_slurm_cluster.py",
    "ssh.md": "integration/test_ssh_cluster.py",
    "training.md": "docs/test_training_examples.py",
}
# Blocks that need something around them, each of which has a test below.
FRAGMENTS = ("sklearn.set_config", "# on_a_worker.py", "far.Variable(initial)", "class LoggingDevice", "gpu-box")
EXAMPLES = [
    pytest.param(source, id=f"{page.name}-{number}")
    for page in PAGES
    for number, source in enumerate(blocks(page, "python"), 1)
    if page.name not in RUN_ELSEWHERE and not any(text in source for text in FRAGMENTS)
]


@pytest.mark.parametrize("source", EXAMPLES)
def test_the_examples_run(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(source, {"far": far})


def test_the_pages_that_are_left_out_have_a_test_of_their_own():
    assert [page for page, test in RUN_ELSEWHERE.items() if page not in (ROOT / "tests" / test).read_text()] == []


@pytest.mark.thorough
def test_scikit_learn_on_a_worker():
    program = (
        block("arrays.md", "# on_a_worker.py")
        + "import numpy, sklearn\n"
        + "from sklearn.cluster import KMeans\n"
        + "from sklearn.decomposition import PCA\n"
        + "data = numpy.random.default_rng(0).normal(size=(200, 12))\n"
        + block("scikit-learn.md", "sklearn.set_config")
        + "print(reduced.shape, reduced.device)"
    )
    assert run_python(program, SCIPY_ARRAY_API="1") == "(200, 10) /job:worker/replica:0/task:0/device:CPU:0\n"


def test_a_data_parallel_step(context):
    x, y = np.arange(8.0).reshape(4, 2), np.arange(4.0)
    device = far.ParallelDevice(["/job:worker/task:0", "/job:worker/task:1"])
    names = {"far": far, "device": device, "initial": np.zeros(2), "x": device.split(x), "y": device.split(y)}
    exec(block("parallel.md", "far.Variable(initial)"), names)
    for replica in device.unpack(names["w"]):
        np.testing.assert_allclose(replica.numpy(), 0.02 * x.T @ y)


def test_the_logging_device():
    printed = run_python(block("arrays.md", "# on_a_worker.py") + block("parallel.md", "class LoggingDevice"))
    assert [line.split()[0] for line in printed.splitlines()] == ["ones", "sum"]


def test_the_gpu_example_with_a_cpu_for_the_gpu(cluster, capsys):
    source = block("gpus.md", "far.connect").replace("gpu-box:2222", cluster.cluster["worker"][0])
    exec(source.replace('"GPU"', '"CPU"').replace("8192", "8"), {"far": far, "token": cluster.token})
    assert capsys.readouterr().out == "512.0\n"


def test_the_cluster_files_mean_what_the_manual_says(tmp_path):
    def load(suffix, containing):
        (path := tmp_path / f"cluster.{suffix}").write_text(block("clusters.md", containing))
        return far.ServerDef.load(path)

    for suffix, containing in [("json", '"ps": {"3"'), ("yaml", "ps:\n"), ("toml", "ps = {")]:
        assert load(suffix, containing).cluster == {
            "worker": {0: "node-a:2222", 1: "[::1]:2222"},
            "ps": {3: "node-c:2222"},
        }
    for named in (load("json", '"task": {'), load("pbtxt", "job_name:")):
        assert named.cluster == {"worker": {0: "node-a:2222", 1: "node-b:2222"}}
        assert (named.job_name, named.task_index) == ("worker", 1)


@pytest.mark.parametrize(
    ("command", "page"),
    [("worker", "clusters.md"), ("up", "local.md"), ("status", "insight.md"), ("dashboard", "dashboard.md")],
)
def test_every_flag_is_on_its_commands_page(command, page):
    text = (ROOT / "docs" / page).read_text()
    flags = [option.opts[0] for option in commands.farside.commands[command].params if not option.hidden]
    assert [flag for flag in flags if not re.search(f"`{flag}[` ]", text)] == []


def test_every_page_and_example_is_listed():
    readme, index = (ROOT / "README.md").read_text(), (ROOT / "examples" / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [path.name for path in (ROOT / "examples").glob("**/*.py") if f"{path.name})" not in index] == []


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "examples" / "README.md", ROOT / "benchmarks" / "README.md"],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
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
