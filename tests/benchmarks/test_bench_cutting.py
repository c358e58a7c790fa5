"""The soak's way of cutting connections."""

import socket
import sys

import pytest

from benchmarks.tools.children import proxy
from benchmarks.tools.ports import port_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks run only on Linux")


def test_a_cut_ends_a_childs_connections_and_spares_its_listener():
    from benchmarks.tools.cutting import cut_connections

    with socket.create_server(("127.0.0.1", 0)) as server, proxy(f"127.0.0.1:{server.getsockname()[1]}", 0) as child:
        for _ in range(2):
            with socket.create_connection(("127.0.0.1", port_of(child.address))) as near, server.accept()[0] as far:
                near.sendall(b"x")
                assert far.recv(1) == b"x"
                assert cut_connections(child.process.pid) >= 1
                assert (near.recv(1), far.recv(1)) == (b"", b"")
