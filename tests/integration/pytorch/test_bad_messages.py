"""A worker takes nothing in a torch op on trust. Each of these fails one op, and the session goes on."""

import json
import struct

import pytest
import torch

import farside as far
from farside import errors
from farside.ops.aten import ADOPT, CALL, SNAPSHOT
from farside.ops.aten.allowed import ALLOWED, UNSIZED
from farside.runtime import Call
from farside.torch.issuing import handle_of, literal
from farside.torch.places import device_at, pinned_for

aten = torch.ops.aten


def view(*shape, strides=(1,), dtype="float32"):
    return [dtype, shape, strides, False, False]


def issue(op, inputs, **attrs):
    pinned_for(device_at(0)).run(Call(op, tuple(inputs), attrs), device_at(0))
    far.wait()


def call(op, args, results, numbers=(), inputs=(), shapes=None, **kwargs):
    text = json.dumps({"op": op, "args": args, "kwargs": kwargs, "results": results})
    specs = tuple([(shape, far.float32) for shape in shapes or [result[1] for result in results]])
    issue(CALL, [*inputs, literal(struct.pack(f"<{len(numbers)}q", *numbers))], call=text, results=specs)


@pytest.fixture
def four(cpu_workers):
    x = torch.ones(4, device="farside")
    yield handle_of(x)
    far.clear_error()
    assert x.tolist() == [1] * 4


HERE = {"constant": "device"}
FOUR = {"view": view(4)}
CASES = {
    "a file": (lambda x: call("from_file", ["/nowhere"], [view(4)], device=HERE), "not among the ops"),
    "unchecked indices": (lambda x: call("_unsafe_index.Tensor", [FOUR, []], [], [0], [x]), "not among the ops"),
    "no op": (lambda x: call("__class__", [], []), "not among the ops"),
    "resizing": (lambda x: call("resize_", [FOUR, [1 << 40]], [], [0], [x]), "not among the ops"),
    "past the end": (lambda x: call("neg", [FOUR], [view(4)], [1], [x]), "passes its storage"),
    "before the start": (lambda x: call("neg", [FOUR], [view(4)], [-1], [x]), "passes its storage"),
    "long strides": (lambda x: call("neg", [{"view": view(4, strides=[9])}], [view(4)], [0], [x]), "passes its"),
    "wide elements": (lambda x: call("zero_", [{"view": view(4, dtype="int64")}], [], [0], [x]), "passes its"),
    "negative strides": (lambda x: call("neg", [{"view": view(4, strides=[-1])}], [view(4)], [3], [x]), "negative"),
    "a false result": (lambda x: call("ones", [[1 << 40]], [view(1)], device=HERE), "other results"),
    "a false size": (lambda x: call("ones", [[1 << 40]], [view(1 << 40)], shapes=[(1,)], device=HERE), "sizes"),
    "a growing out": (lambda x: call("ones.out", [[1 << 40]], [], [0], [x], out=FOUR), "other results"),
    "a size as a number": (lambda x: call("ones", [[{"number": "int"}]], [view(1)], [1], device=HERE), "a number"),
    "another device": (lambda x: call("ones", [[1]], [view(1)], device="cuda:1"), "another device"),
    "a missing storage": (lambda x: call("neg", [FOUR], [view(4)], [0]), "wrong number of storages"),
    "nonsense": (lambda x: issue(CALL, [literal(b"")], call="[1]", results=()), "malformed"),
    "an ordinary tensor": (lambda x: call("zero_", [FOUR], [], [0], [literal(bytes(16))]), "not a torch storage"),
    "a storage as a tensor": (lambda x: issue(ADOPT, [x], shape=(4,), dtype=far.float32), "only a tensor"),
    "a large snapshot": (
        lambda x: issue(SNAPSHOT, [x, literal(bytes(8))], view=json.dumps(view(9)), shape=(9,), dtype=far.float32),
        "passes its storage",
    ),
    "a fetch of a storage": (lambda x: x.read(), "device"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_bad_op_fails_alone(four, name):
    send, message = CASES[name]
    with pytest.raises(errors.FarsideError, match=message):
        send(four)


def test_kernels_that_trust_their_arguments_are_guarded(four):
    x, two = torch.ones(1, 4, 4, device="farside"), torch.ones(2, device="farside")
    far_away = torch.full((1, 2, 2), 1 << 40, device="farside")
    for op in (
        lambda: aten.max_pool2d_with_indices_backward(x[:, :2, :2], x, [2], [2], [0], [1], False, far_away),
        lambda: aten.adaptive_max_pool2d_backward(x[:, :2, :2], x, far_away),
        lambda: aten.native_batch_norm_backward(x, x, None, None, None, two[:1], two[:1], True, 0.1, [True] * 3),
        lambda: aten.native_layer_norm_backward(x, x, [4], two[:1], two[:1], None, None, [True, False, False]),
        lambda: torch.div(torch.tensor([-(1 << 63)], device="farside"), -1, rounding_mode="trunc"),
        lambda: torch.ctc_loss(x.view(4, 1, 4), far_away[0, :1], [4], [2]),
    ):
        with pytest.raises(errors.FarsideError):
            op()
            far.wait()
        far.clear_error()


def test_the_list_names_only_ops_that_exist_and_take_no_path():
    assert [name for name in sorted(ALLOWED) if not (hasattr(aten, name) or hasattr(aten, f"{name}_"))] == []
    assert not [name for name in ALLOWED if "file" in name or "unsafe" in name]
    assert UNSIZED <= ALLOWED
