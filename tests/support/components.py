import numpy as np


def values(tensor):
    """The components of a parallel tensor, as arrays."""
    return [part.numpy() for part in tensor.device.unpack(tensor)]


def lists(tensor):
    return [value.tolist() for value in values(tensor)]


def assert_everywhere(tensor, expected):
    """Each component is `expected`, to the bit."""
    expected = np.asarray(expected)
    assert (tensor.shape, tensor.dtype) == (expected.shape, expected.dtype)
    for value in values(tensor):
        assert (value.shape, value.dtype) == (expected.shape, expected.dtype)
        if value.tobytes() != expected.tobytes():
            np.testing.assert_array_equal(value, expected)
            raise AssertionError("equal in value, but not to the bit")
