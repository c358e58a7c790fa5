"""`farside.files`, and the bounds of a data directory."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support.folder_contract import check_folders
from support.harness import W0

import farside as far
from farside import errors, files
from farside.ops.files import check_data_dir
from farside_server import Server

OPERATIONS = {
    "load": far.load,
    "save": lambda path: far.save(path, {"x": 1}),
    "exists": files.exists,
    "listdir": files.listdir,
    "makedirs": files.makedirs,
    "rmtree": files.rmtree,
}


def test_folders_on_a_worker(data):
    with far.device(W0):
        check_folders()
    assert os.listdir(data) == ["new"]


def test_folders_on_the_client(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check_folders()
    assert os.listdir(tmp_path) == ["new"]


def test_folders_behind_a_url():
    server = Server(listen="127.0.0.1:0", data_dir="memory://farside-test/data")
    with server, far.connect(server.target, device=W0):
        check_folders()


def test_a_name_that_is_not_utf8_can_be_listed_and_used(data):
    os.mkdir(os.fsencode(data) + b"/\xff")
    (name,) = files.listdir(device=W0)
    files.rmtree(name, device=W0)
    assert not os.listdir(data)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_no_path_leaves_the_data_directory(data, operation):
    sibling = data.with_name(f"{data.name}-{operation}")
    (sibling / "inner").mkdir(parents=True)
    np.save(sibling / "secret.npy", np.ones(1))
    (data / "door").symlink_to(sibling)
    (data / "secret").symlink_to(sibling / "secret.npy")
    (data / "dangling").symlink_to(sibling / "new")
    paths = ["..", f"../{sibling.name}/inner", "a/../../x", sibling, f"file://{sibling}", "memory://x", "door/inner"]
    paths += ["door/new/x", "simplecache::memory://x", *["door", "secret", "dangling"] * (operation != "rmtree")]
    for path in paths:
        with far.device(W0), pytest.raises(errors.PermissionDeniedError, match="stays inside"):
            OPERATIONS[operation](path)
    assert sorted(os.listdir(sibling)) == ["inner", "secret.npy"]
    assert np.load(sibling / "secret.npy") == 1


def test_a_link_that_stays_inside_is_followed_but_never_by_rmtree(data, tmp_path):
    (tmp_path / "kept").touch()
    far.save("run/1", {"x": far.ones(1, device=W0)})
    (data / "latest").symlink_to("run/1")
    (data / "run/out").symlink_to(tmp_path)
    assert far.load("latest", device=W0)["x"].item() == 1
    files.rmtree("latest", device=W0)
    assert files.exists("run/1", device=W0)
    files.rmtree("run", device=W0)
    assert (os.listdir(data), os.listdir(tmp_path)) == ([], ["kept"])


def test_a_pipe_or_a_loop_of_links_does_not_hang_the_worker(data):
    os.mkfifo(data / "pipe")
    (data / "loop").symlink_to("loop")
    for name in ("pipe", "loop"):
        with pytest.raises(errors.FarsideError, match=name):
            far.load(name, device=W0)


def test_rmtree_goes_on_past_what_it_cannot_delete(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.chdir(folder)
        os.chmod(folder, 0o777)
        assert not files.exists("t")
        user = os.geteuid()
        os.seteuid(user or 65534)  # root may delete anything
        try:
            for path in ("t/a", "t/locked/b", "t/locked/c", "t/z/d"):
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                Path(path).touch()
            os.chmod("t/locked", 0o555)
            with pytest.raises(errors.PermissionDeniedError, match="2 files and 2 folders remain") as caught:
                files.rmtree("t")
            with pytest.raises(errors.PermissionDeniedError, match="cannot make the folder 't/locked/x'"):
                files.makedirs("t/locked/x")
        finally:
            os.seteuid(user)
        assert (caught.value.undeleted_files, caught.value.undeleted_folders) == (2, 2)
        assert sorted(map(str, Path("t").rglob("*"))) == ["t/locked", "t/locked/b", "t/locked/c"]


def test_a_daemon_without_the_flag_refuses_every_file_op(fleet):
    fleet.connect(fleet.worker())
    for operation in OPERATIONS.values():
        with far.device(W0), pytest.raises(errors.PermissionDeniedError, match="--data-dir"):
            operation("x")


def test_a_local_cluster_serves_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with far.LocalCluster(1) as cluster, far.connect(cluster, device=W0):
        far.save("x", {"x": 1})
        assert str(far.load("x")["x"].device) == W0
    assert os.listdir(tmp_path) == ["x"]


def test_a_load_on_the_client_by_mistake_says_so(data):
    far.save("on-the-worker", {"x": far.ones(1, device=W0)})
    with pytest.raises(errors.NotFoundError, match="pass device="):
        far.load("on-the-worker")


def test_a_data_directory_is_checked_at_the_start(tmp_path, monkeypatch):
    assert check_data_dir(f"file://{tmp_path}") == str(tmp_path.resolve())
    with pytest.raises(errors.NotFoundError, match="not a folder"):
        Server(listen="127.0.0.1:0", data_dir=tmp_path / "absent")
    with pytest.raises(errors.InvalidArgumentError, match="nonsense://"):
        check_data_dir("nonsense://x")
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(errors.FailedPreconditionError, match="pip install s3fs"):
        check_data_dir("s3://bucket")
