"""Machines made of network namespaces, and servers that a test runs on them or on loopback."""

import contextlib
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil

from support.doc_blocks import activated, run, run_shell
from support.harness import eventually


class Machine:
    """`prefix` goes in front of a command that is to run on it."""

    def __init__(self, name, address, prefix=()):
        self.name, self.address, self.prefix = name, address, list(prefix)

    def listening(self):
        """The addresses that have been bound during this test."""
        bound = {line.split()[3] for line in run([*self.prefix, "ss", "-Hltn"]).splitlines()}
        return bound if self.prefix else bound - BEFORE.listening


LOOPBACK = Machine("localhost", "127.0.0.1")
BEFORE = SimpleNamespace(processes=set(), listening=set())


def note_what_is_running():
    """Fixtures that other tests share may have workers and servers of their own, which are to be overlooked."""
    BEFORE.processes, BEFORE.listening = set(psutil.process_iter()), set()
    BEFORE.listening = LOOPBACK.listening()


class Network:
    """Machines with an `eth0` each on one bridge, where this process is 192.0.2.1. Their names resolve everywhere."""

    def __init__(self, folder, cleanup):
        self._cleanup = cleanup
        self._count = 0
        self._hosts = folder / "hosts"
        self._hosts.write_text("127.0.0.1 localhost\n192.0.2.1 client\n")
        run(["mount", "--bind", self._hosts, "/etc/hosts"])
        cleanup.callback(run, ["umount", "--lazy", "/etc/hosts"])
        run_shell("ip link add name switch type bridge")
        cleanup.callback(run_shell, "ip link delete switch")
        # Left to itself a bridge changes its hardware address as ports come, and its neighbours keep the old one.
        run_shell("ip link set switch address 02:00:00:00:00:01 up; ip address add 192.0.2.1/24 dev switch")

    def machine(self, name):
        self._count += 1
        address, port = f"192.0.2.{10 + self._count}", f"port{self._count}"
        run_shell(f"ip netns add {name}; ip link add name {port} type veth peer name eth0 netns {name}")
        self._cleanup.callback(run_shell, f"ip link delete {port}; ip netns delete {name}")
        run_shell(f"""
            ip link set {port} master switch up
            ip -n {name} address add {address}/24 dev eth0
            ip -n {name} link set eth0 up
            ip -n {name} link set lo up
        """)
        self.name(name, address)
        return Machine(name, address, ["nsenter", f"--net=/run/netns/{name}"])

    def name(self, name, address):
        with self._hosts.open("a") as hosts:
            hosts.write(f"{address} {name}\n")


@contextlib.contextmanager
def running(command, log, *, ready, cwd=None, **env):
    """A server, once `ready()` holds. At the end it is killed, with all that it started."""
    with log.open("a") as output:
        process = subprocess.Popen(
            command, cwd=cwd, env=activated(**env), stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        eventually(lambda: process.poll() is not None or ready(), lambda: f"{command}:\n{log.read_text()}", 90)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        kill_tree(process)


def kill_tree(process):
    if process.poll() is None:
        for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def accepts(host, port):
    try:
        socket.create_connection((host, port), 5).close()
    except OSError:
        return False
    return True


def says(log, text):
    return lambda: text in Path(log).read_text()
