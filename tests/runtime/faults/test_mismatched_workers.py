"""A worker that is not what the client or a peer takes it for."""

import numpy as np
import pytest
from support.gated_ops import fail
from support.harness import W0, W1

import farside as far
from farside import errors
from farside.core import dtypes
from farside.runtime.workers.abilities import Abilities

USES_OF_A_DTYPE = pytest.mark.parametrize(
    "use",
    [
        lambda x: far.asarray(np.ones(3, np.uint16), device=W0),
        lambda x: far.asarray(np.ones(3 << 20, np.uint16), device=W0),
        lambda x: x * np.uint16(2),
        lambda x: x.astype(far.uint16) + 1,
        lambda x: far.function(lambda x: x + np.ones(3, np.uint16))(x),
    ],
    ids=["small upload", "large upload", "scalar", "attribute", "trace"],
)


@USES_OF_A_DTYPE
def test_a_dtype_that_the_worker_does_not_list_is_refused_at_the_call(context, monkeypatch, use):
    monkeypatch.setitem(dtypes.NAMES, np.dtype("uint16"), "bfloat99")
    x = far.arange(3.0, device=W0)
    with pytest.raises(errors.UnimplementedError, match=r"task:0 runs Farside .* the dtype bfloat99; upgrade"):
        use(x)
    assert (x + np.ones(3)).tolist() == [1, 2, 3]


def through_uint16(x):
    return x.astype(far.uint16).astype(x.dtype)


def converts_in_a_branch(x):
    return far.cond(x[0] > 0, lambda: x, lambda: through_uint16(x))


def converts_in_a_branch_of_a_loop(x):
    return far.while_loop(lambda x: x[0] > 0, converts_in_a_branch, x)


@pytest.mark.parametrize(
    "use",
    [far.function(converts_in_a_branch), converts_in_a_branch_of_a_loop, far.function(converts_in_a_branch_of_a_loop)],
)
def test_a_dtype_that_only_a_nested_program_uses_is_refused_at_the_call(context, monkeypatch, use):
    x = far.arange(3.0, device=W0)
    abilities = x.device.worker.abilities
    monkeypatch.setattr(abilities, "_dtypes", abilities._dtypes - {"uint16"})
    with pytest.raises(errors.UnimplementedError, match="the dtype uint16; upgrade"):
        use(x)
    assert far.clear_error() is None


def in_a_branch(x):
    return far.cond(x[0] > 0, lambda: x, lambda: fail(x))


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("use", [fail, far.function(fail), in_a_branch, far.function(in_a_branch)])
def test_an_op_that_the_worker_does_not_list_is_refused_at_the_call(context, use, parallel):
    x = far.arange(3.0, device=far.ParallelDevice([W0, W1]) if parallel else W0)
    with pytest.raises(errors.UnimplementedError, match=r"does not have this op; upgrade") as caught:
        use(x)
    assert (caught.value.op, caught.value.device) == ("test.fail", W0)
    assert far.clear_error() is None


@pytest.mark.parametrize("asynchronous", [True, False])
@USES_OF_A_DTYPE
def test_a_dtype_that_the_worker_does_not_know_fails_that_op_alone(context, monkeypatch, use, asynchronous):
    monkeypatch.setattr(Abilities, "lack", lambda *arguments: None)  # as a client of the first release
    monkeypatch.setitem(dtypes.NAMES, np.dtype("uint16"), "bfloat99")
    with far.Executor(asynchronous):
        x = far.arange(3.0, device=W0)
        with pytest.raises(errors.DTypeError, match=r"'bfloat99' is not a dtype in this release.*upgrade"):
            use(x).wait()
        far.clear_error()
        assert (x + np.ones(3)).tolist() == [1, 2, 3]


@pytest.mark.parametrize("size", [3, 100_000])
def test_an_address_that_leads_to_another_task_is_named_as_the_cause(fleet, size):
    first, second, stranger = fleet.workers(3)
    context = fleet.connect(first, second)
    x = far.ones(size, device=W0)
    for wrong, cause in (
        (first, "leads to another worker, /job:worker/replica:0/task:0 on host"),
        (stranger, "has no client, so it was restarted or is another worker"),
    ):
        context._state.roster.workers[1].peer_address = wrong.address
        with pytest.raises(errors.UnavailableError, match=f"send to .*task:1 at {wrong.address}: .*{cause}.*loopback"):
            x.to_device(W1).wait()
        far.clear_error()
    context._state.roster.workers[1].peer_address = second.address
    assert float(x.to_device(W1).sum()) == size
