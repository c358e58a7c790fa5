"""Our arrays and functions among other libraries' arrays, text and Python's sequences."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import farside as far
import farside.numpy as fnp
from farside import errors
from farside.array_api import downloads

pytestmark = pytest.mark.usefixtures("on_worker")


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "mean", "std", "var", "cumsum", "round"])
def test_another_librarys_array_computes_for_itself(name):
    values = [1.5, np.nan, 4.0]
    for x in (pd.Series(values), xr.DataArray(values), np.ma.masked_invalid(values)):
        found, expected = getattr(fnp, name)(x), getattr(np, name)(x)
        assert type(found) is type(expected) and repr(found) == repr(expected)


def test_a_function_takes_our_array_out_of_xarrays(monkeypatch):
    monkeypatch.setattr(downloads, "FREE_BYTES", 8)
    x = fnp.arange(5.0)
    monkeypatch.setattr(x.device.context, "downloads", "refuse")
    assert float(fnp.median(xr.DataArray(x))) == 2
    with pytest.raises(errors.FailedPreconditionError):
        x.to_numpy()


def test_an_integer_scalar_repeats_a_sequence():
    x = fnp.arange(4)
    assert ("#" * x[3], [0] * x[2], x.max() * (1,)) == ("###", [0, 0], (1, 1, 1))
    assert ([1, 2] * x[2:]).tolist() == [2, 6] and (x[2] * 1.5 * [1, 2]).tolist() == [3, 6]


def test_text_is_left_to_numpy():
    x = fnp.arange(3)
    assert np.where(x > 0, "yes", "no").tolist() == ["no", "yes", "yes"]
    assert np.take(np.array(["a", "b", "c"]), x[::-1]).tolist() == ["c", "b", "a"]
    assert fnp.array_equal(["a"], ["a"]) and fnp.array_equiv(["a"], "a") and not fnp.array_equal(x, ["a"] * 3)


def test_plots_draw_the_numbers():
    from matplotlib.figure import Figure

    x, (boxes, bars, counts) = fnp.arange(9.0), Figure().subplots(3)
    assert boxes.boxplot(x)["medians"][0].get_ydata()[0] == 4
    assert [float(bar.get_height()) for bar in bars.bar(x, x * 2)] == list(range(0, 18, 2))
    assert counts.hist(x, 3)[0].tolist() == [3, 3, 3]


def test_assertions_compare_every_element():
    fnp.testing.assert_equal({"x": fnp.arange(3)}, {"x": fnp.arange(3)})
    with pytest.raises(AssertionError):
        fnp.testing.assert_equal(fnp.arange(3), fnp.zeros(3))


def test_nothing_is_lost_without_a_word(tmp_path):
    with pytest.raises(TypeError, match="variable"):
        fnp.put(far.Variable(far.zeros(3)), 0, 1)
    with pytest.raises(TypeError, match="bfloat16"):
        fnp.savez(tmp_path / "x", x=fnp.ones(2, fnp.bfloat16))
    fnp.save(path := tmp_path / "x.npy", fnp.ones(2))
    with pytest.raises(errors.UnimplementedError, match="reach the file"):
        fnp.load(path, mmap_mode="r+")
    assert fnp.load(path, mmap_mode="r").tolist() == [1, 1]
    assert bytes(fnp.arange(3, dtype="int16")) == bytes(np.arange(3, dtype="int16"))
