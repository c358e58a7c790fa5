import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trustme
from support.doc_blocks import block, run, run_python, run_shell
from support.harness import eventually
from support.launch_contract import Contract, check_transfers, nothing_is_left, workers
from support.machines import LOOPBACK, accepts, running

import farside as far


class Site:
    """Throwaway keys, servers that accept them, and an `ssh` on PATH that reads only this folder's configuration."""

    def __init__(self, folder, cleanup):
        self.folder, self._cleanup = folder, cleanup
        Path("/run/sshd").mkdir(exist_ok=True)
        for key in ("host", "user"):
            run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key])
        (folder / "known").write_text(f"* {(folder / 'host.pub').read_text()}")
        (folder / "config").write_text(f"""
            IdentityFile {folder}/user
            IdentitiesOnly yes
            IdentityAgent none
            UserKnownHostsFile {folder}/known
            GlobalKnownHostsFile /dev/null
            KexAlgorithms curve25519-sha256
            Host box
                HostName 127.0.0.1
        """)
        (folder / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"\n')
        (folder / "ssh").chmod(0o755)

    def configure(self, text):
        with (self.folder / "config").open("a") as config:
            config.write(f"\n{text}\n")

    def serve(self, machine, *settings, port=22):
        settings += (
            f"ListenAddress {machine.address}:{port}",
            f"HostKey {self.folder}/host",
            f"AuthorizedKeysFile {self.folder}/user.pub",
            f"SetEnv HOME={self.folder}",
            "AuthenticationMethods publickey",
            "StrictModes no",
            "PermitUserRC no",
            "PidFile none",
            "UsePAM no",
        )
        command = [*machine.prefix, shutil.which("sshd"), "-De", "-f", "/dev/null", *(f"-o{s}" for s in settings)]
        log = self.folder / f"sshd-{machine.name}-{port}.log"
        self._cleanup.enter_context(running(command, log, ready=lambda: accepts(machine.address, port)))


@pytest.fixture
def site(sealed, tmp_path_factory, cleanup, monkeypatch):
    site = Site(tmp_path_factory.mktemp("ssh"), cleanup)
    monkeypatch.setenv("PATH", str(site.folder), prepend=os.pathsep)
    yield site
    nothing_is_left()


@pytest.fixture
def box(site):
    site.serve(LOOPBACK)
    return site


@pytest.fixture
def nodes(network, site):
    machines = [network.machine("node-a"), network.machine("node-b")]
    for machine in machines:
        site.serve(machine)
    return machines


class TestContract(Contract):
    @pytest.fixture
    def launch(self, box):
        return lambda jobs, **options: far.SSHCluster({job: ["box"] * n for job, n in jobs.items()}, **options)

    @pytest.fixture
    def source(self, box):
        return "far.SSHCluster('box', tunnel=True, {})"


def test_the_manual(nodes):
    run_shell(block("ssh.md", "BatchMode"))
    assert run_python(block("ssh.md", '"node-b"]')) == "262144.0\n"
    assert run_python(block("ssh.md", "tunnel=True")) == "[0 1 2 3]\n"


def test_workers_bind_where_the_login_arrived_and_are_dialled_by_name(nodes):
    with far.SSHCluster(["node-a", "root@node-b:22"]) as cluster:
        for machine, address in zip(nodes, cluster.cluster["worker"].values(), strict=True):
            name, port = address.split(":")
            assert name == machine.name
            bound = {end.replace("[::ffff:", "").replace("]", "") for end in machine.listening()}
            (data_port,) = bound - {f"{machine.address}:22", f"{machine.address}:{port}"}
            assert (len(bound), data_port.rpartition(":")[0]) == (3, machine.address)
        check_transfers(cluster)


def test_a_tunnel_opens_no_port(nodes):
    with far.SSHCluster(["node-a"] * 2, tunnel=True) as cluster:
        assert [end for end in nodes[0].listening() if "127.0.0.1" not in end] == [f"{nodes[0].address}:22"]
        assert all(end.startswith("127.0.0.1:") for end in LOOPBACK.listening())
        check_transfers(cluster)
    assert not LOOPBACK.listening()


def test_tunnels_reach_machines_behind_a_jump_host(network, nodes, site, cleanup):
    site.serve(network.machine("bastion"))
    site.configure("Host node-*\nProxyJump bastion")
    for machine in nodes:
        run_shell(f"ip route add unreachable {machine.address}")
        cleanup.callback(run_shell, f"ip route delete unreachable {machine.address}")
        assert not accepts(machine.address, 22)
    with far.SSHCluster(["node-a", "node-b"], tunnel=True) as cluster:
        check_transfers(cluster)


def test_tls_works_through_a_tunnel(box, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "worker.pem")
    with (
        far.SSHCluster("box", tunnel=True, flags=["--tls-cert", pem, "--tls-key", pem]) as cluster,
        far.connect(cluster, tls=far.TLS(ca=ca), device="/job:worker"),
    ):
        assert float(far.sum(far.ones(3))) == 3


def test_settings_for_interactive_logins_do_no_harm(box):
    box.configure("""
        RequestTTY force
        RemoteCommand tmux attach
        StdinNull yes
        ForkAfterAuthentication yes
        LogLevel QUIET
        LocalForward 127.0.0.1:22 127.0.0.1:9
        ExitOnForwardFailure yes
    """)
    (box.folder / ".bashrc").write_text("echo Welcome; printf 'no end of line'\n")
    with far.SSHCluster(["box"] * 2, tunnel=True) as cluster:
        check_transfers(cluster)


def test_an_open_master_is_used_and_left_as_it_was(box):
    box.configure(f"ControlMaster auto\nControlPath {box.folder}/master-%p")
    master = ["ssh", "-M", "-N", "box"]
    with running(master, box.folder / "master.log", ready=(box.folder / "master-22").exists) as process:
        (box.folder / "user.pub").write_text("")  # no new login can succeed
        with far.SSHCluster(["box"] * 2, tunnel=True) as cluster:
            check_transfers(cluster)
        assert LOOPBACK.listening() == {"127.0.0.1:22"}
        killed = "import os, farside as far; far.SSHCluster('box', tunnel=True); os.kill(os.getpid(), 9)"
        assert subprocess.run([sys.executable, "-c", killed]).returncode == -9
        eventually(lambda: LOOPBACK.listening() == {"127.0.0.1:22"}, "the master to drop the forward")
        assert process.poll() is None


def test_more_workers_than_sshd_admits_at_once(site):
    site.serve(LOOPBACK, "MaxStartups 10")
    with far.SSHCluster(["box"] * 14, threads=1) as cluster, far.connect(cluster) as context:
        assert len(context.devices()) == len(workers()) == 14


def test_python3_is_used_where_the_clients_interpreter_is_missing(site, monkeypatch):
    site.serve(LOOPBACK, f"SetEnv HOME={site.folder} PATH={Path(sys.executable).parent}:/usr/bin:/bin")
    monkeypatch.setattr(sys, "executable", "/only/on/the/client/python")
    with far.SSHCluster("box"):
        assert [Path(worker.cmdline()[0]).name for worker in workers()] == ["python3"]


def test_awkward_paths_arrive_whole(box):
    folder = box.folder / "it's $(odd) ;"
    folder.mkdir()
    (folder / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (folder / "python").chmod(0o755)
    with far.SSHCluster("box", python=f"~/{folder.name}/python", data_dir=folder):
        (worker,) = workers()
        assert str(folder) in worker.cmdline()


@pytest.mark.parametrize(
    ("hosts", "options", "message"),
    [
        (["box", "box:23"], {}, "task:1 on ssh://box:23 did not start.*Connection refused"),
        ("stranger@box", {}, r"Permission denied \(publickey\).*no prompt"),
        ("box", {"ssh_options": "-o UserKnownHostsFile=/dev/null"}, "Host key verification failed.*no prompt"),
        ("box", {"python": "/no/python"}, "/no/python.*(No such file|not found)"),
        ("box", {"python": [sys.executable, "-S"]}, "No module named farside_server.*Install Farside"),
    ],
)
def test_a_failed_login_says_why(box, hosts, options, message):
    with pytest.raises(far.errors.UnavailableError, match=f"(?s){message}"):
        far.SSHCluster(hosts, **options)


def test_a_server_that_forbids_tunnels_is_named(site):
    site.serve(LOOPBACK, "AllowTcpForwarding no")
    with pytest.raises(far.errors.UnavailableError, match=r"tunnel to box.*AllowTcpForwarding"):
        far.SSHCluster("box", tunnel=True)


def test_mistakes_are_caught_before_any_login(site):
    with pytest.raises(far.errors.InvalidArgumentError, match="could not reach one on 'box'"):
        far.SSHCluster(["box", "node-a"])
    with pytest.raises(far.errors.InvalidArgumentError, match="Bad configuration option: colour"):
        far.SSHCluster("box", ssh_options=["-o", "Colour=red"])
