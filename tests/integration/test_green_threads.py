"""Under real gevent and eventlet, Farside works or says at once why not."""

import subprocess
import sys

import pytest

GEVENT = "from gevent import monkey; monkey.patch_all({})\n"
EVENTLET = "import eventlet; eventlet.monkey_patch({})\n"
IMPORT = "import numpy, farside as far; from farside import connect; from farside_server import Server\n"
COMPUTE = """
servers = [Server(listen="127.0.0.1:0").start() for _ in range(12)]
with connect([server.target for server in servers]) as context:
    for size in (3, 8000, 1 << 18):
        parts = [far.asarray(numpy.ones(size), device=device) for device in context.devices()]
        print(sum(part.to_device("/job:worker/task:0").numpy().sum() for part in parts))
for server in servers:
    server.stop()
try:
    connect(server.target, timeout=0.2)
except far.errors.UnavailableError:
    print("gave up")
"""
LAUNCH = """
with far.LocalCluster(1) as first, connect(first), far.LocalCluster(2) as second, connect(second):
    x = far.zeros(2, device="/job:worker/task:1")
    first = x[:1]
    far.function(lambda x: x.__iadd__(1))(x)
    print(float(first))
"""


def run(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=50)


@pytest.mark.parametrize(
    "patch",
    [
        GEVENT.format(""),
        GEVENT.format("") + "import grpc.experimental.gevent; grpc.experimental.gevent.init_gevent()\n",
        GEVENT.format("thread=False, queue=False, subprocess=False"),
        EVENTLET.format("thread=False"),
        "import eventlet.patcher, gevent.monkey\n",
    ],
)
def test_it_works_with_more_connections_than_gevents_pool_has_threads(patch):
    result = run(patch + IMPORT + COMPUTE + LAUNCH)
    assert (result.returncode, result.stdout) == (0, "36.0\n96000.0\n3145728.0\ngave up\n1.0\n"), result.stderr


@pytest.mark.parametrize("use", ["connect('127.0.0.1:1', timeout=None)", "Server(listen='127.0.0.1:0')"])
@pytest.mark.parametrize(
    ("prelude", "cure"),
    [
        (EVENTLET.format("") + IMPORT, "monkey_patch(thread=False)"),
        (GEVENT.format("thread=False") + IMPORT, "both thread= and queue="),
        (GEVENT.format("queue=False") + IMPORT, "both thread= and queue="),
        (IMPORT + GEVENT.format(""), "before importing Farside"),
    ],
)
def test_what_would_hang_is_refused(prelude, cure, use):
    assert cure in run(prelude + use).stderr.partition("errors.FailedPreconditionError: ")[2]


def test_a_launcher_says_why_it_cannot_start_a_process():
    result = run(GEVENT.format("thread=False, queue=False") + IMPORT + LAUNCH)
    assert "gevent has patched subprocess but not threads" in result.stderr
