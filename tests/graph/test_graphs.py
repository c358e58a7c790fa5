"""Graphs: inferred shapes, what is folded and dropped, pruning, and their bytes."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from support.harness import W0, W1

import farside as far
from farside import TensorSpec, errors
from farside.graph.program import MAX_DEPTH
from farside.ops.table import define
from farside_protos import graph_pb2, worker_pb2

ROWS = TensorSpec((None, 2), "float64")
KEPT = Path(__file__).parent.parent / "data" / "graph_v1.bin"

define("test.client_only", lambda x: x, np.copy, version="tests 1")


def ops_of(graph):
    return [node.op.name for node in graph._traced.program.nodes]


def sample():
    """What tests/data/graph_v1.bin was written from."""
    weights, calls, rng = far.asarray([[1.0, 2.0], [3.0, 4.0]]), far.Variable(10), far.random.default_rng(0)

    @far.function
    def model(x, *, scale):
        y = far.cond(far.all(x > 0), lambda: x @ weights, lambda: -x)
        doubled = far.while_loop(lambda total: total < 100, lambda total: total * 2, far.sum(abs(y)))
        return {"y": y * scale, "rest": (doubled, calls.assign_add(1), rng.integers(1000), "text")}

    return model.trace(ROWS, scale=2)


def test_shapes_are_inferred_and_one_graph_serves_every_size_and_device(context):
    traces = []

    def statistics(x):
        traces.append(x.shape)
        return x @ np.ones((2, 3)), far.mean(x, axis=0), x[x > 1]

    graph = far.function(statistics).trace(ROWS)
    assert [spec.shape for spec in graph.output_specs] == [(None, 3), (2,), (None,)]
    for rows, device in ((1, W0), (4, W1), (0, W0)):
        product, _, large = graph(far.full((rows, 2), 2.0, device=device))
        assert (product.shape, str(product.device), large.shape) == ((rows, 3), device, (2 * rows,))
    assert graph(np.ones((1, 2)))[1].tolist() == [1, 1] and traces == [(None, 2)]
    with pytest.raises(errors.InvalidArgumentError, match=r"must fit TensorSpec\(\(None, 2\)"):
        graph(np.ones((2, 3)))
    with pytest.raises(TypeError, match="float32"):
        graph(np.ones((2, 2), np.float32))
    with pytest.raises(TypeError, match=r"called as statistics\(<tensor>\)"):
        graph()


def test_sizes_that_clash_only_at_the_call_name_the_inner_op():
    graph = far.function(lambda a, b: a + b).trace(ROWS, ROWS)
    with pytest.raises(errors.InvalidArgumentError, match="do not broadcast") as caught:
        graph(np.ones((2, 2)), np.ones((3, 2)))
    assert (caught.value.op, caught.value.call_site) == ("add", f"{__file__}:{caught.tb.tb_lineno - 2}")


def test_constants_are_folded_and_dead_ops_dropped():
    v = far.Variable(0.0)

    def function(x):
        far.take(x, [99]) + v
        far.while_loop(lambda y: True, abs, x)
        return x * far.sum(far.exp(far.zeros(3)))

    graph = far.function(function).trace(ROWS)
    assert ops_of(graph) == ["multiply"] and graph([[1, 2]]).tolist() == [[3, 6]]


def test_prune_keeps_what_the_outputs_need():
    v = far.Variable(1.0)

    @far.function
    def step(x):
        before = far.sum(x) * v
        v.assign_add(1)
        return {"before": before, "bad": far.take(x, [99]), "after": v * 1}

    graph, x = step.trace(ROWS), np.ones((1, 2))
    assert [y.tolist() for y in graph.prune([0])(x)] == [2] and float(v) == 1
    assert float(graph.prune("after")(x)) == float(v) == 2
    assert graph.prune([-1, "before"]).output_specs == [TensorSpec((), "float64")] * 2
    for wrong, kind in ((3, IndexError), ("typo", ValueError), (1.5, TypeError)):
        with pytest.raises(kind):
            graph.prune([wrong])


@pytest.mark.parametrize("source", ["written now", "kept from version 1"])
def test_a_graph_is_read_back(context, source):
    graph = far.Graph.from_bytes(sample().to_bytes() if source == "written now" else KEPT.read_bytes())
    rng = far.random.default_rng(0)
    assert graph.output_specs[0] == ROWS
    for calls, x, y, doubled in ((11, [[1.0, 1.0]], [[8, 12]], 160), (12, [[-1.0, 2.0]] * 2, [[2, -4]] * 2, 192)):
        result = graph(far.asarray(x, device=W0), scale=2)
        assert (result["y"].tolist(), str(result["y"].device), result["rest"][3]) == (y, W0, "text")
        assert [int(item) for item in result["rest"][:3]] == [doubled, calls, int(rng.integers(1000))]
    with pytest.raises(errors.InvalidArgumentError, match="traced with 2, not 3"):
        graph(np.ones((1, 2)), scale=3)


def test_a_graph_that_is_read_back_keeps_its_devices_and_gradients(context):
    flipped = far.custom_gradient(lambda x: (x, lambda g: -g))
    graph = far.Graph.from_bytes(far.function(lambda x: flipped(x).to_device(W1) ** 2).trace(ROWS).to_bytes())
    x = far.ones((1, 2), device=W0)
    with far.GradientTape() as tape:
        tape.watch(x)
        y = graph(x)
    assert (str(y.device), tape.gradient(y, x).tolist()) == (W1, [[-2, -2]])


def test_bad_bytes_are_refused_clearly():
    data = sample().to_bytes()
    with pytest.raises(ValueError, match="not a Farside graph"):
        far.Graph.from_bytes(b"")
    with pytest.raises(ValueError, match="format version 2"):
        far.Graph.from_bytes(data[:8] + b"\2" + data[9:])
    with pytest.raises(TypeError, match="not str"):
        far.Graph.from_bytes("graph")
    for position in range(8, len(data), 7):
        for damaged in (data[:position], data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]):
            with pytest.raises(errors.InvalidArgumentError, match=r"corrupt|version"):
                far.Graph.from_bytes(damaged)


def test_wrong_content_behind_a_good_checksum_raises_only_our_errors():
    data, rng, refused = sample().to_bytes(), np.random.default_rng(0), 0
    for _ in range(500):
        payload = bytearray(data[16:])
        payload[rng.integers(len(payload))] = rng.integers(8) if rng.random() < 0.5 else rng.integers(256)
        try:
            far.Graph.from_bytes(data[:12] + struct.pack("<I", zlib.crc32(payload)) + payload)
        except errors.FarsideError:
            refused += 1
    assert refused > 100


def test_the_op_checks_its_program():
    def call(**fields):
        return far.execute("function", program=graph_pb2.Program(version=1, **fields).SerializeToString())

    Node = graph_pb2.Program.Node
    with pytest.raises(errors.InvalidArgumentError, match="only 0 exist"):
        call(nodes=[Node(op="abs", inputs=[0], outputs=1)])
    with pytest.raises(errors.InvalidArgumentError, match="has 1 outputs, not 4000000000"):
        call(nodes=[Node(op="component_index", outputs=4_000_000_000)])
    nodes = []
    for _ in range(MAX_DEPTH):
        inner = worker_pb2.Attr(blob=graph_pb2.Program(version=1, nodes=nodes).SerializeToString())
        nodes = [Node(op="function", attrs=[{"name": "program", "value": inner}])]
    with pytest.raises(errors.InvalidArgumentError, match="nested more than"):
        call(nodes=nodes)


def test_a_plugin_op_that_the_worker_lacks_raises_at_the_call(context):
    x = far.ones((), device=W0)

    def direct(x):
        return far.execute("test.client_only", x)

    def in_branch(x):
        return far.cond(x > 0, direct, abs, x)

    for function in (far.function(direct), in_branch, far.function(in_branch)):
        with pytest.raises(errors.UnimplementedError, match="does not have this op"):
            function(x)
    assert far.clear_error() is None


def test_a_graph_refuses_a_variable_that_comes_in_two_ways():
    a, b, captured = far.Variable(1.0), far.Variable(2.0), far.Variable(3.0)
    graph = far.function(lambda a, b: a * b * captured).trace(a, b)
    assert float(graph(b, a)) == 6
    for pair in ((a, a), (a, captured)):
        with pytest.raises(errors.InvalidArgumentError, match="distinct variables"):
            graph(*pair)


def test_python_integers_have_to_fit_a_graphs_argument():
    graph = far.function(lambda n: n + 0).trace(TensorSpec((), far.uint8))
    assert graph(3).item() == 3
    for number in (256, -1, 2**32 + 5):
        with pytest.raises(errors.IntegerOverflowError, match="uint8"):
            graph(number)
    with pytest.raises(errors.DTypeError, match="must fit"):
        graph(2.5)
