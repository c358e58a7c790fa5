"""The examples and the manual's code for plug-ins and files, run as a reader would run them."""

import runpy
import subprocess
import sys

import psutil
from support.doc_blocks import ROOT, block, run, run_python

TRAINING = [sys.executable, ROOT / "examples" / "resumable_training.py"]


def test_training_resumes_with_identical_losses_after_its_cluster_is_killed(tmp_path):
    with subprocess.Popen(
        [*TRAINING, tmp_path / "a", "--steps", "1000000"], stdout=subprocess.PIPE, text=True
    ) as first:
        try:
            assert any(line.startswith("step 25:") for line in first.stdout)
        finally:
            workers = psutil.Process(first.pid).children(recursive=True)
            for process in (first, *psutil.Process(first.pid).children()):
                process.kill()
        steps = 26 + len(first.stdout.readlines()) + 30
    assert len(workers) >= 2  # on Linux, with the process that forked them
    train, resumed, unbroken = runpy.run_path(str(TRAINING[1]))["train"], [], []
    train(tmp_path / "a", 1, steps, resumed.append)
    train(tmp_path / "b", 2, steps, unbroken.append)
    assert 30 <= len(resumed) <= 40
    assert resumed == unbroken[-len(resumed) :]


def test_the_scipy_plugin_finds_scipys_zeros():
    ours, theirs = run([sys.executable, ROOT / "examples" / "scipy_plugin.py"]).splitlines()
    assert "/job:worker" in ours
    assert ours.partition("[")[2] == theirs.partition("[")[2] != ""


def test_the_plugin_in_the_manual(tmp_path):
    (tmp_path / "softplus.py").write_text(block("plugins.md", "# softplus.py") + block("plugins.md", "top_k"))
    more = (
        "x = far.Variable([0.0, 3.0])\n"
        "with far.GradientTape() as tape: y = far.execute('softplus', x)[0]\n"
        "print(tape.gradient(y, x).tolist(), far.execute('top_k', x)[1].tolist())"
    )
    printed = run_python(block("plugins.md", "far.load_library(") + more, tmp_path)
    assert printed.splitlines() == ["[ 0.34657359 50.        ]", "[0.5, 0.0] [1]"]


def test_the_checkpoint_in_the_manual(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)  # which a LocalCluster serves by default
    exec(block("files.md", "far.save("), {})
    assert capsys.readouterr().out == "7 ['state.safetensors', 'state.safetensors.parts']\n"
    assert not list(tmp_path.iterdir())
