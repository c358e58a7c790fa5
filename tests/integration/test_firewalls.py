"""A firewall in front of the data port, with the client and each worker on a machine of its own."""

import json
import logging

import numpy as np
import pytest
from support.doc_blocks import block, run, run_shell
from support.harness import DATA_PORT, GRPC, W0, W1, await_transport, bytes_received, eventually, paths
from support.machines import running, says

import farside as far

ADDRESSES = ["node-a:2222", "node-b:2222"]
DATA = np.random.default_rng(0).integers(0, 256, 64 << 20, dtype=np.uint8)
OVERHEAD = 100_000  # bytes, for all the messages that go with a transfer


class Firewall:
    """Its rules see the packets of the data port, in both directions."""

    def __init__(self, machine):
        self._machine = machine
        self._nft("add table inet wall { chain data { }; }")
        for hook, field in (("input", "dport"), ("output", "sport")):
            self._nft(f"add chain inet wall {hook} {{ type filter hook {hook} priority 0; }}")
            self._nft(f"add rule inet wall {hook} tcp {field} 3222 jump data")

    def _nft(self, *words):
        return run([*self._machine.prefix, "nft", *words])

    def set(self, rule):
        self._nft(f"flush chain inet wall data; add rule inet wall data {rule}")

    def packets(self):
        """Those that reached the rule's `counter`."""
        (rule,) = (
            x["rule"] for x in json.loads(self._nft("-j", "list chain inet wall data"))["nftables"] if "rule" in x
        )
        return sum(part["counter"]["packets"] for part in rule["expr"] if "counter" in part)


@pytest.fixture
def walls(network, cleanup, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("the-token-of-this-test")
    monkeypatch.setenv("FARSIDE_TOKEN", "the-token-of-this-test")
    machines = [network.machine("node-a"), network.machine("node-b")]
    for machine in machines:
        log, command = tmp_path / f"{machine.name}.log", [*machine.prefix, "sh", "-c", block("network.md", "--listen")]
        cleanup.enter_context(running(command, log, ready=says(log, "listening on"), cwd=tmp_path))
    return [Firewall(machine) for machine in machines]


def exactly_once(context, transfer):
    """The result of a transfer of DATA, of which no byte may arrive twice."""
    before, result = bytes_received(context, ADDRESSES), transfer()
    context.wait()
    assert DATA.nbytes <= bytes_received(context, ADDRESSES) - before < DATA.nbytes + OVERHEAD
    return result


def legs(context):
    """Moves DATA up, across and down. Before each, it yields the index of the worker whose port is dialled."""
    yield 0
    x = exactly_once(context, lambda: far.asarray(DATA, device=W0))
    yield 1
    y = exactly_once(context, lambda: x.to_device(W1))
    yield 1
    assert np.array_equal(exactly_once(context, y.numpy), DATA)


@pytest.mark.parametrize("verdict", ["drop", "meta l4proto tcp reject with tcp reset"])
def test_work_goes_over_grpc_from_the_start_and_moves_when_the_port_opens(walls, caplog, verdict):
    caplog.set_level(logging.DEBUG, "farside")
    for wall in walls:
        wall.set(f"counter {verdict}")
    with far.connect(ADDRESSES) as context:
        assert far.arange(3, device=W0).to_device(W1).tolist() == [0, 1, 2]
        assert "does not answer" not in caplog.text  # so that did not wait for the dial to give up
        assert list(legs(context)) == [0, 1, 1]
        assert caplog.text.count("through gRPC") == 2
        await_transport(context, ADDRESSES, GRPC)
        assert all(wall.packets() for wall in walls)
        if verdict == "drop":
            lines = run_shell(f"farside status --cluster '{json.dumps({'worker': ADDRESSES})}'").splitlines()
            assert block("network.md", "from here to").strip().split(": ")[1] in "".join(lines)
            assert [line.split()[-1] for line in lines if ":2222" in line] == [GRPC, GRPC]
        for wall in walls:
            wall.set("accept")
        await_transport(context, ADDRESSES, DATA_PORT)
        assert list(legs(context)) == [0, 1, 1]


@pytest.mark.parametrize("leg", range(3), ids=["up", "across", "down"])
def test_the_port_begins_to_drop_in_the_middle_of_a_transfer(walls, leg):
    with far.connect(ADDRESSES) as context:
        await_transport(context, ADDRESSES, DATA_PORT)
        list(legs(context))  # which leaves data connections open
        counters = [far.zeros((), dtype=far.int64, device=device) for device in (W0, W1)]
        for number, index in enumerate(legs(context)):
            if number == leg:
                (wall := walls[index]).set("quota over 20 mbytes counter drop")
            for counter in counters * 100:
                counter += 1
        assert wall.packets()
        assert [int(counter) for counter in counters] == [300, 300]
        address = ADDRESSES[walls.index(wall)]
        await_transport(context, [address], GRPC)
        assert any("a firewall may drop it" in path.reason for path in paths(context, address).values())


def test_data_connections_are_cut_again_and_again(walls):
    for wall in walls:  # each ends once it has carried this much
        wall.set("tcp dport 3222 tcp flags & rst == 0 ct bytes gt 300000 counter reject with tcp reset")
    with far.connect(ADDRESSES) as context:
        total, count = far.zeros(1000, dtype=far.int64, device=W0), 0
        context.wait()
        executed = context.worker_status(W0).ops_executed
        for _ in range(6):
            await_transport(context, ADDRESSES[:1], DATA_PORT)
            before = walls[0].packets()
            while walls[0].packets() == before:
                for _ in range(20):
                    total, count = total + np.ones(1000, np.int64), count + 1
                assert total.tolist() == [count] * 1000
        assert context.worker_status(W0).ops_executed == executed + count
        cuts = [0, 0, 0]

        def cut_in_every_leg():
            marks = [[wall.packets() for wall in walls] for _ in legs(context)] + [[wall.packets() for wall in walls]]
            for leg, index in enumerate([0, 1, 1]):
                cuts[leg] += marks[leg + 1][index] > marks[leg][index]
            return min(cuts) >= 4

        eventually(cut_in_every_leg, lambda: f"four transfers of each kind to be cut: {cuts}", 120)
