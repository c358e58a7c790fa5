"""What a plug-in's ops can do, and what becomes of those that break the rules."""

import numpy as np
import pytest
from support.harness import W0, W1

import farside as far
from farside import errors

CLIENT = "/job:localhost"
pytestmark = pytest.mark.usefixtures("workers")


@pytest.fixture(params=[CLIENT, W0], ids=["client", "worker"])
def anywhere(request, workers):
    with far.device(request.param), far.Executor(asynchronous=False):
        yield


def test_ops_have_defaults_several_outputs_and_sizes_that_depend_on_values(anywhere):
    x = far.asarray([-1.0, 2.0, 3.0])
    assert far.execute("sample.cube", x).tolist() == [-1, 8, 27]
    assert far.execute("sample.cube", x, scale=2).tolist() == [-2, 16, 54]
    size, negative = far.execute("sample.split", x)
    assert (size.tolist(), negative.tolist()) == ([1, 2, 3], [True, False, False])
    assert (far.execute("sample.positives", x) + 1).tolist() == [3, 4]
    assert far.execute("sample.cube", far.asarray(2.0)).item() == 8


def test_a_rule_gets_the_attributes_that_it_names_with_the_kernels_defaults(anywhere):
    assert far.infer_shapes("sample.filled", value=1) == far.TensorSpec((2,), far.float32)
    result = far.execute("sample.filled", shape=[1, 2], kind=far.int8)
    assert (result.dtype, result.tolist()) == (far.int8, [[7, 7]])


def test_attributes_keep_their_types(anywhere):
    sent = {"a": 1, "b": 1.0, "c": True, "d": "é", "e": np.float32, "f": [[1, 2], ["x", far.int8]], "g": 2j, "h": None}
    expected = {**sent, "e": far.float32, "f": ((1, 2), ("x", far.int8))}
    assert far.execute("sample.echo", **sent).numpy().tobytes().decode() == repr(sorted(expected.items()))


@pytest.mark.parametrize(
    ("count", "attrs", "complaint"),
    [
        (1, {"scale": "big"}, "scale of sample.cube has type float"),
        (1, {"scael": 2}, "scael"),
        (1, {"scale": {}}, "not dict"),
        (2, {}, "too many"),
    ],
)
def test_a_wrong_call_raises_at_once_and_harms_nothing(count, attrs, complaint):
    x = far.ones(2, device=W0)
    with pytest.raises(TypeError, match=complaint):
        far.execute("sample.cube", *[x] * count, **attrs)
    assert far.clear_error() is None


def test_the_call_does_not_wait_for_the_kernel(tmp_path):
    result = far.execute("sample.held", far.ones(2, device=W0), until=str(tmp_path / "go")).to_device(W1) + 1
    assert far.debug_info(result).state == "pending"
    (tmp_path / "go").touch()
    assert result.tolist() == [2, 2]


def test_a_kernel_that_raises_brings_its_traceback():
    result = far.execute("sample.misbehave", far.ones(3, device=W0), how="raise")
    with pytest.raises(errors.UnknownError, match="KeyError: 'the needle'") as caught:
        result.numpy()
    assert (caught.value.op, caught.value.device) == ("sample.misbehave", W0)
    assert __file__ in caught.value.call_site
    trace = "\n".join(caught.value.__notes__)
    assert "sample_plugin.py" in trace and "in _deep_inside" in trace
    far.clear_error()


@pytest.mark.parametrize(
    ("how", "complaint"),
    [
        ("shape", r"returned float64 with shape \(2,\); its rule promised float64 with shape \(3,\)"),
        ("dtype", "returned float32"),
        ("nothing", "returned object"),
        ("too many", "returned 2 values; its rule promised 1"),
        ("too few", "returned 1 values; its rule promised 2"),
        ("write", "read-only"),
    ],
)
def test_a_kernel_that_breaks_its_promise_fails_only_its_op(anywhere, how, complaint):
    x = far.ones(3)
    with pytest.raises(errors.FarsideError, match=complaint):
        far.execute("sample.misbehave", x, how=how)
    assert (x + 1).tolist() == [2, 2, 2]


def test_a_kernel_cannot_end_the_worker():
    with pytest.raises(errors.UnknownError, match="SystemExit"):
        far.execute("sample.misbehave", far.ones(3, device=W0), how="exit").wait()
    far.clear_error()
    assert far.ones(1, device=W0).item() == 1


def test_a_result_does_not_change_when_the_kernel_reuses_its_buffer(anywhere):
    first, second = (far.execute("sample.scratch", far.full(3, value)) for value in (1.0, 2.0))
    assert (first.tolist(), second.tolist()) == ([-1] * 3, [-2] * 3)
