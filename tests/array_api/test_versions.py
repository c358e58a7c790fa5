"""What version 2025.12 of the standard adds, and the namespace that follows it."""

import numpy as np
import pytest
from support.harness import W0
from support.meshes import splitting_mesh

import farside as far


def test_only_the_newer_namespace_gives_tuples():
    x = far.arange(3)
    xp = x.__array_namespace__(api_version="2025.12")
    assert x.__array_namespace__() is far
    for namespace, version, kind in ((far, "2024.12", list), (xp, "2025.12", tuple)):
        assert namespace.__array_api_version__ == version
        assert type(namespace.__array_namespace_info__().devices()) is kind
        for results in (namespace.meshgrid(x, x), namespace.broadcast_arrays(x, x[:, None])):
            assert type(results) is kind
            assert [y.tolist() for y in results] == [y.tolist() for y in np.meshgrid(range(3), range(3))]
    assert (xp.sum, xp.linalg, xp.float32) == (far.sum, far.linalg, far.float32)
    assert set(far.__all__) <= set(dir(xp)) and not hasattr(xp, "nothing")


def test_searchsorted_takes_a_python_number():
    x = far.asarray([0.0, 0.1, 0.2], dtype=far.float32)
    xp = x.__array_namespace__(api_version="2025.12")
    assert [int(namespace.searchsorted(x, 0.1, side="right")) for namespace in (far, xp)] == [1, 2]
    assert int(xp.searchsorted(far.arange(3, dtype=far.int8), 1000)) == 3


def test_broadcast_shapes():
    assert far.broadcast_shapes() == ()
    assert far.broadcast_shapes((2, 1), 3, [np.int64(1), 1, 1]) == (1, 2, 3)
    assert far.broadcast_shapes((None, 1, None), (1, None, 4)) == (None, None, 4)
    for shapes, error in (([(2,), (3,)], ValueError), ([(-1,)], ValueError), ([(1.5,)], TypeError)):
        with pytest.raises(error):
            far.broadcast_shapes(*shapes)


ISIN = [
    (np.array([np.nan, 0.0, 1.5, np.inf]), np.array([[np.nan, -0.0], [np.inf, 2]], np.float32)),
    (np.array([2**63 - 1, 2**63 - 2, -1]), np.array([2**63 - 1, 2**64 - 1], np.uint64)),
    (np.array([2**63 - 1, 2**63 - 2, 2**64 - 1], np.uint64), np.array([2**63 - 1, -1])),
    (np.array([1, 257, -255]), np.array([1], np.uint8)),
    (np.array([1, 1j, complex(1, np.nan)]), np.array([np.nan, 1, 0])),
    (np.array([0, 1, 2]), np.array([True])),
    (np.arange(3), np.zeros((2, 0))),
    (np.zeros((0, 2)), np.arange(3)),
    (np.arange(3), 2),
    (2, np.arange(3)),
]


def test_isin_equals_numpys_beside_either_tensor(context):
    for device in (W0, splitting_mesh(3, gather="refuse")):
        for a, b in ISIN:
            for x1, x2 in ((far.asarray(a, device=device), b), (a, far.asarray(b, device=device))):
                found = far.isin(x1, x2)
                assert found.device == (x2 if x1 is a else x1).device
                np.testing.assert_array_equal(found.numpy(), np.isin(a, b), strict=True)


def test_isin_traces_with_a_size_that_depends_on_values(context):
    outside = far.function(lambda x, least: far.isin(x, x[x > least], invert=True))
    x = far.arange(3, device=W0)
    assert [outside(x, far.asarray(least)).tolist() for least in (0, 5)] == [[True, False, False], [True] * 3]


def test_eig_is_complex_whatever_the_values_and_refuses_nan(context):
    values, vectors = far.linalg.eig(far.asarray([[2, 0], [0, 3]], dtype=far.float32, device=W0))
    np.testing.assert_array_equal(values.numpy(), np.array([2, 3], np.complex64), strict=True)
    np.testing.assert_array_equal(vectors.numpy(), np.eye(2, dtype=np.complex64), strict=True)
    with pytest.raises(np.linalg.LinAlgError):
        far.linalg.eigvals(far.full((2, 2), far.nan, device=W0)).numpy()
    far.clear_error()
