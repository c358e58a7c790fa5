"""The back ends as the default install has them. The torch back end's own tests are integration tests."""

import sys

import numpy as np
import pytest

from farside import errors
from farside.core.wire.codec import encode_value
from farside.ops.environment import Resource
from farside.ops.table import OPS
from farside_protos import worker_pb2 as pb
from farside_server import Server
from farside_server.backends.numpy import NumpyBackend
from farside_server.backends.torch import offer
from farside_server.execution.plans import compile_plan


def test_asking_for_torch_without_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(errors.FailedPreconditionError, match="pip install torch"):
        Server(listen="127.0.0.1:0", backend="torch")


def test_a_broken_torch_that_nobody_asked_for_costs_only_the_gpus(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert offer(1, on_cpu=False) == []
    assert "serving no GPU" in caplog.text


def test_an_unknown_back_end_is_refused():
    with pytest.raises(errors.InvalidArgumentError, match="'numpy' or 'torch'"):
        Server(listen="127.0.0.1:0", backend="jax")


class Cautious(NumpyBackend):
    small_ops_are_quick = False

    def inplace(self, op, specs):
        return None

    def demand(self, op):
        return None


@pytest.mark.parametrize(("backend", "offered"), [(NumpyBackend(), True), (Cautious(), False)])
def test_a_plan_uses_only_what_its_back_end_offers(backend, offered):
    def plan(name, count):
        inputs = [pb.Signature.Input(spec=encode_value(np.ones(3), with_data=False).spec)] * count
        return compile_plan(pb.Signature(op=name, inputs=inputs, reuse=True).SerializeToString(), backend)

    add, nonzero = plan("add", 2), plan("nonzero", 1)
    assert (add.op, nonzero.op) == (OPS["add"], OPS["nonzero"])
    assert [add.quick, add.inplace is not None, nonzero.demand is not None] == [offered] * 3


def test_numpy_accepts_arrays_and_resources_as_they_are_and_converts_other_values():
    class Foreign:
        def __array__(self, dtype=None, copy=None):
            return np.arange(3)

    accept = NumpyBackend().accept
    assert all(accept(value) is value for value in (np.ones(3), Resource()))
    assert accept(Foreign()).tolist() == [0, 1, 2]
