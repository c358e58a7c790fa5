"""A machine whose own name is a loopback address, as on Debian."""

import re
import subprocess
import sys

import pytest
from support.harness import W0

import farside as far

DEBIAN = """
import socket
resolve = socket.getaddrinfo
socket.getaddrinfo = lambda host, *rest, **named: resolve(host.replace("node-a", "127.0.1.1"), *rest, **named)
from farside_server.cli import main
main()
"""
RELEASED_LAUNCHERS_READ = r"farside worker .*listening on (\S+:[0-9]+)$"


@pytest.mark.parametrize(("host", "bound"), [("node-a", "127.0.1.1"), ("localhost", None)])
def test_a_worker_says_what_it_bound_and_what_to_do(host, bound):
    command = [sys.executable, "-c", DEBIAN, "worker", "--cluster", f'["{host}:0"]']
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as worker:
        try:
            line = worker.stdout.readline()
            port = re.search(RELEASED_LAUNCHERS_READ, line)[1].removeprefix(f"{host}:")
            with far.connect(f"{bound or host}:{port}"):
                assert float(far.ones((), device=W0)) == 1
        finally:
            worker.terminate()
        log = worker.stderr.read()
    note = f"(bound to {bound}:{port}, for this machine only) " if bound else ""
    assert line == f"farside worker /job:worker/replica:0/task:0 {note}listening on {host}:{port}\n"
    assert bool(re.search(f"WARNING bound only {bound}:{port}.*--listen 0.0.0.0:{port}", log)) == bool(bound)


@pytest.mark.parametrize(
    ("hosts", "warned"), [(["node-b", "node-a"], True), (["node-a", "node-a"], False), (["node-b"], False)]
)
def test_ssh_warns_of_a_worker_that_the_others_cannot_reach(monkeypatch, tmp_path, caplog, hosts, warned):
    (ssh := tmp_path / "ssh").write_text("""#!/bin/sh
case "$*" in
    -G*) echo "hostname $3"; exit;;
    *"-- node-a"*) echo "farside worker listening on 127.0.1.1:2222";;
    *) echo "farside worker listening on 192.0.2.2:2222";;
esac
while read line; do :; done
""")
    ssh.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    far.SSHCluster(hosts).close()
    assert bool(re.search("task:1 on node-a bound 127.0.1.1:2222.*interface=", caplog.text)) == warned
    assert len(caplog.records) == warned
