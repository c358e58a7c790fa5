"""No large download is silent, and a loop over elements does not make a round trip for each."""

import pickle
import warnings

import numpy as np
import pytest
import scipy.special
import xarray as xr
from support.harness import W0
from support.meshes import splitting_mesh

import farside as far
import farside.numpy as fnp
from farside import errors
from farside.runtime.workers.worker import RemoteWorker

LARGE = (1 << 20) + 1
IMPLICIT = {
    "asarray": np.asarray,
    "std": np.std,
    "zeros_like": np.zeros_like,
    "xarray": lambda t: xr.DataArray(t).mean(),
    "pickle": pickle.dumps,
    "variable": lambda t: pickle.dumps(far.Variable(t)),
    "another library's ufunc": scipy.special.erf,
    "a function that we lack": lambda t: np.emath.sqrt(fnp.asarray(t)),
    "writing to NumPy's array": lambda t: np.zeros(LARGE).__iadd__(t),
    "vectorize": lambda t: fnp.vectorize(np.sum, signature="(n)->()")(t),
}


@pytest.mark.parametrize("name", IMPLICIT)
def test_an_implicit_download_follows_the_setting(cluster, name):
    with far.connect(cluster, downloads="refuse"):
        t = far.ones(LARGE, device=W0)
        with pytest.raises(errors.FailedPreconditionError, match=r"8388616 bytes.*test_downloads.py:\d+.*\.numpy\(\)"):
            IMPLICIT[name](t)


def test_it_warns_once_for_each_line_of_the_program(context):
    with splitting_mesh(2):
        t = far.ones(LARGE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [np.std(t) for _ in range(2)] == [0, 0]
        assert np.std(t) == 0
        assert np.asarray(t[1:]).sum() == t.numpy()[1:].sum() == len(t.tolist()) - 1
    assert [(w.category, w.filename) for w in caught] == [(errors.DataMovementWarning, __file__)] * 2
    assert "farside.numpy" in str(caught[0].message)


@pytest.mark.filterwarnings("error")
def test_what_is_allowed_or_stays_on_the_device_is_quiet(cluster):
    with pytest.raises(ValueError, match="downloads must be one of"):
        far.connect(cluster, downloads="never")
    with far.connect(cluster, downloads="allow"):
        assert np.asarray(far.ones(LARGE, device=W0)).all()
    with far.connect(cluster, downloads="refuse"):
        a = fnp.ones(LARGE, device=W0)
        assert np.std(a) == np.zeros_like(a).sum() == np.log(far.ones(LARGE, device=W0)).sum() == 0
        assert np.zeros(3, like=a).device == a.device
        assert np.asarray(far.ones(LARGE)).all()  # on the client


@pytest.fixture
def fetches(monkeypatch):
    made, fetch = [], RemoteWorker.fetch
    monkeypatch.setattr(RemoteWorker, "fetch", lambda *args: made.append(1) or fetch(*args))
    return made


@pytest.mark.parametrize("xp", [far, fnp])
@pytest.mark.parametrize("mesh", [False, True])
def test_iteration_reads_by_blocks(context, fetches, xp, mesh):
    with splitting_mesh(2) if mesh else far.device(W0):
        x, grid = xp.arange(3000), xp.reshape(xp.arange(120), (40, 3))
    assert [int(element) for element in x] == list(range(3000))
    assert [[int(element) for element in row] for row in grid] == np.arange(120).reshape(40, 3).tolist()
    assert [int(row[1]) for row in grid] == list(range(1, 120, 3))
    assert len(fetches) <= 8


@pytest.mark.parametrize("xp", [far, fnp])
@pytest.mark.parametrize("mesh", [False, True])
def test_iteration_sees_each_write_as_numpy_does(context, xp, mesh):
    def program(x, grid):
        seen, elements, rows = [], list(x), list(grid)
        for n, element in enumerate(x):
            seen.append(int(element))
            x[(n + 1) % 6] += element
        for row in grid:
            seen.append(row.tolist())
            row *= 2
            grid[-1] += 1
            seen.append(row.tolist())
        for element in x:
            seen.append(int(element))
            element += 100
            seen.append(int(element))
        return seen, list(map(int, elements)), [row.tolist() for row in rows], x.tolist()

    expected = program(np.arange(6), np.arange(6).reshape(3, 2))
    with splitting_mesh(2) if mesh else far.device(W0):
        assert program(xp.arange(6), xp.reshape(xp.arange(6), (3, 2))) == expected
