"""A client on a Python that lacks what Windows' does. Its workers have it all."""

import os
import subprocess
import sys

import pytest

LIKE_WINDOWS = """
import mmap, os, re, select, signal, socket, sys, time
for module, names in {
    os: r'''fork.* register_at_fork killpg [gs]et(e|res?)?[ug]id [gs]etsid [gs]etpg.* sched_.* sysconf.* confstr.*
        memfd_create MFD_.* O_(NOFOLLOW|DIRECTORY|NONBLOCK|TMPFILE|CLOEXEC|PATH|SYNC) f?chown fchmod getloadavg
        p(read|write)v? pipe2 posix_.* f?statvfs fdatasync sendfile mkfifo wait[34] [gs]et_blocking''',
    signal: r'SIG(?!(ABRT|FPE|ILL|INT|SEGV|TERM|_DFL|_IGN)$).* pthread_.* alarm [gs]etitimer pause sig.*wait.*',
    socket: 'AF_UNIX SO_PEERCRED SO_REUSEPORT MSG_NOSIGNAL MSG_DONTWAIT SCM_.*',
    mmap: 'MAP_.* PROT_.* MADV_.*',
    select: 'e?poll kqueue',
    time: 'clock_.* CLOCK_.* tzset',
}.items():
    for name in filter(re.compile('|'.join(names.split())).fullmatch, dir(module)):
        delattr(module, name)
sys.modules.update(dict.fromkeys(['fcntl', 'grp', 'pty', 'pwd', 'resource', 'termios']))
"""
COMPUTE = """
import numpy
with connect(cluster):
    for size in (3, 1 << 19):
        x = asarray(numpy.ones(size), device="/job:worker/task:0")
        print((x.to_device("/job:worker/task:1") + 1).numpy().sum())
"""


def on_windows(program, *arguments, **env):
    command = [sys.executable, "-c", LIKE_WINDOWS + program, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env, timeout=50)


def test_every_name_imports_and_workers_over_ssh_compute(tmp_path):
    (ssh := tmp_path / "ssh").write_text("""#!/bin/sh
if test "$1" = -G; then echo hostname 127.0.0.1; exit; fi
for command; do :; done
case "$*" in *"-- stuck"*) exec sleep 60;; esac
SSH_CONNECTION="127.0.0.1 1 127.0.0.1 22" exec sh -c "$command"
""")
    ssh.chmod(0o755)
    program = f"""
from farside import *
cluster = SSHCluster(["node-a", "node-a"])
{COMPUTE}
cluster.close()
print([worker.exit_status for worker in cluster._workers.values()])
try:
    SSHCluster("stuck", timeout=0)
except errors.DeadlineExceededError:
    print("stopped")
"""
    result = on_windows(program, PATH=f"{tmp_path}:{os.environ['PATH']}")
    assert (result.stdout, result.stderr) == ("6.0\n1048576.0\n[0, 0]\nstopped\n", "")


def test_what_would_run_a_worker_here_is_refused():
    program = """
import farside as far, farside_server
for start in (far.LocalCluster, lambda: farside_server.Server(listen="127.0.0.1:0")):
    try:
        start()
    except far.errors.FailedPreconditionError as error:
        print(error)
"""
    assert on_windows(program).stdout.count("needs a POSIX system") == 2


@pytest.mark.parametrize("arguments", [["worker", "--listen=127.0.0.1:0"], ["up"], ["demo"]], ids=lambda a: a[0])
def test_so_are_the_commands(arguments):
    result = on_windows("from farside_server.cli import main; main()", *arguments)
    assert result.returncode == 1
    assert result.stderr.startswith("farside: error: a Farside worker needs a POSIX system")


def test_status_works(cluster):
    arguments = ["status", "--cluster", cluster.cluster["worker"][0]]
    result = on_windows("from farside_server.cli import main; main()", *arguments, FARSIDE_TOKEN=cluster.token)
    assert (result.returncode, result.stderr) == (0, "")
