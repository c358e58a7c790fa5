"""Workers started by hand, each with a network stack and an address of its own."""

import pytest
from support.doc_blocks import block, run_shell
from support.harness import W0, W1
from support.launch_contract import check_transfers
from support.machines import accepts, running, says

import farside as far


@pytest.fixture
def start(cleanup, tmp_path):
    (tmp_path / "cluster.yaml").write_text(block("clusters.md", "# cluster.yaml"))
    run_shell(block("clusters.md", "# on node-a").splitlines()[0], tmp_path)

    def start(machine, command):
        log = tmp_path / f"{machine.name}.log"
        command = [*machine.prefix, "sh", "-c", command]
        cleanup.enter_context(running(command, log, ready=says(log, "listening on"), cwd=tmp_path))

    return start


def test_each_worker_binds_only_its_own_address(network, start, tmp_path):
    machines = [network.machine("node-a"), network.machine("node-b")]
    for machine, command in zip(machines, block("clusters.md", "# on node-a").splitlines()[1:], strict=True):
        start(machine, command)
        assert [machine.address in bound for bound in machine.listening()] == [True, True]  # gRPC's and the data port
    check_transfers(tmp_path / "cluster.yaml")


def test_a_worker_is_dialled_at_an_address_that_it_does_not_have(network, start, cleanup, tmp_path):
    """node-b is a router, which passes its port 2222 on to another port of a machine behind it."""
    first, router, hidden = map(network.machine, ("node-a", "node-b", "hidden"))
    start(first, block("clusters.md", "# on node-a").splitlines()[1])
    start(hidden, block("clusters.md", "--listen 0.0.0.0").replace(":2222", ":7000"))
    relay = [*router.prefix, "socat", "TCP-LISTEN:2222,fork,nodelay", f"TCP:{hidden.address}:7000,nodelay"]
    cleanup.enter_context(running(relay, tmp_path / "relay.log", ready=lambda: accepts(router.address, 2222)))
    run_shell(f"ip -n node-a route add unreachable {hidden.address}")
    check_transfers(tmp_path / "cluster.yaml")


def test_a_transfer_that_has_no_route_names_both_workers(network, start, tmp_path):
    machines = [network.machine("node-a"), network.machine("node-b")]
    for machine, command in zip(machines, block("clusters.md", "# on node-a").splitlines()[1:], strict=True):
        start(machine, command)
    run_shell(f"ip -n node-a route add unreachable {machines[1].address}")
    with far.connect(tmp_path / "cluster.yaml"):
        x = far.ones(1 << 20, device=W0)
        with pytest.raises(far.errors.UnavailableError, match=r"(?s)task:0.*task:1|task:1.*task:0"):
            x.to_device(W1).numpy()
        far.clear_error()
        assert float(far.sum(x)) == 1 << 20
