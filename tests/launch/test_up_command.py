import json
import shlex
import signal
import subprocess

import psutil
import pytest
from support.doc_blocks import activated, block
from test_local_cluster import ends

from farside.core.errors import AlreadyExistsError, InvalidArgumentError
from farside.launch.forking import can_fork
from farside_server.cli import up as up_command


@pytest.fixture
def up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    started = []

    def up(command):
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        started.append(process := subprocess.Popen(shlex.split(command), env=activated(), text=True, **pipes))
        assert any(line.startswith("Ready") for line in process.stdout), process.stderr.read()
        return process, psutil.Process(process.pid).children(recursive=True)

    yield up
    for process in started:
        with process:
            process.kill()


def claim(folder):
    return up_command._claim(folder / "cluster.json", folder / "cluster.json.token")


def test_other_processes_connect_until_ctrl_c(up, tmp_path, capsys):
    process, workers = up(block("local.md", "farside up"))
    assert (tmp_path / "cluster.json.token").stat().st_mode & 0o777 == 0o600
    with pytest.raises(AlreadyExistsError, match="another `farside up` is serving"), claim(tmp_path):
        pass
    exec(block("local.md", '"cluster.json"'), {})
    assert capsys.readouterr().out == "[0 1 2]\n"
    process.send_signal(signal.SIGINT)
    assert process.wait() == 0
    assert len(workers) == 2 + can_fork()  # with their parent
    assert not any(worker.is_running() for worker in workers)
    assert not list(tmp_path.iterdir())


def test_a_killed_run_is_replaced_and_the_last_workers_death_ends_the_next(up, tmp_path):
    command = "farside up --workers 1 --cluster-file c.yaml"
    process, (worker,) = up(command)
    old_token = (tmp_path / "c.yaml.token").read_text()
    process.kill()
    process.wait()
    assert ends(worker)

    process, (worker,) = up(command)
    assert (tmp_path / "c.yaml.token").read_text().split() not in ([], old_token.split())
    worker.kill()
    assert process.wait() == 1
    assert "/job:worker/task:0 has ended (signal 9" in process.stderr.read()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["cluster.json", "cluster.json.token"])
@pytest.mark.parametrize("text", [json.dumps({"worker": ["node-a:2222"]}), "[]", "\0"])
def test_a_users_own_file_is_never_replaced(tmp_path, name, text):
    (tmp_path / name).touch(0o600)
    (tmp_path / name).write_text(text)
    with pytest.raises(AlreadyExistsError, match="choose another --cluster-file"), claim(tmp_path):
        pass
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: text}


def test_a_file_that_cannot_be_written_or_read_back_is_refused(tmp_path):
    with pytest.raises(InvalidArgumentError, match=r"cannot write .*No such file"), claim(tmp_path / "missing"):
        pass
    with pytest.raises(InvalidArgumentError, match=r"end it in \.json"):
        up_command.run(1, str(tmp_path / "cluster.toml"), {})


def test_the_manuals_local_cluster(capsys):
    exec(block("local.md", "far.LocalCluster"), {})
    assert capsys.readouterr().out == "[1. 1. 1.]\n"
