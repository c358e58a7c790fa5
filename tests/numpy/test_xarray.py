"""xarray on an ndarray gives what it gives on NumPy's array, and the data stays on the device."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support.harness import W0
from support.meshes import splitting

import farside as far
import farside.numpy as fnp
from farside.array_api import downloads

TIME = pd.date_range("2001-01-01", periods=90, freq="9D")
LATITUDES = np.linspace(-60, 60, 5)
WEIGHTS = xr.DataArray(np.cos(np.deg2rad(LATITUDES)), {"lat": LATITUDES}, "lat")

CASES = {
    **{
        name: lambda x, name=name: getattr(x, name)("time")
        for name in ("mean", "sum", "std", "var", "min", "max", "median", "count", "prod", "cumsum")
    },
    "mean of all": lambda x: x.mean(),
    "without skipping": lambda x: x.mean(("lat", "lon"), skipna=False),
    "min_count": lambda x: x.sum("lon", min_count=4),
    "argmax": lambda x: x.argmax("time"),
    "any": lambda x: (x > 2).any("time"),
    "groupby": lambda x: x.groupby("time.month").mean(),
    "groupby std": lambda x: x.groupby("time.season").std(),
    "anomaly": lambda x: x.groupby("time.month") - x.groupby("time.month").mean(),
    "rolling mean": lambda x: x.rolling(time=5, center=True).mean(),
    "rolling max": lambda x: x.rolling(time=4, min_periods=1).max(),
    "rolling std": lambda x: x.rolling(time=4, lat=2, min_periods=2).std(),
    "resample": lambda x: x.resample(time="QS").mean(),
    "coarsen": lambda x: x.coarsen(time=10).mean(),
    "weighted mean": lambda x: x.weighted(WEIGHTS).mean(("lat", "lon")),
    "weighted std": lambda x: x.weighted(WEIGHTS).std("lat"),
    "quantile": lambda x: x.quantile([0.1, 0.5], "time"),
    "one quantile": lambda x: x.quantile(0.9, skipna=False),
    "shift": lambda x: x.shift(time=2, lon=-1),
    "roll": lambda x: x.roll(lon=1),
    "pad": lambda x: x.pad(time=(1, 2)),
    "pad by reflection": lambda x: x.pad(lat=2, mode="reflect"),
    "corr": lambda x: xr.corr(x, x.shift(time=1) ** 2, "time"),
    "cov": lambda x: xr.cov(x, x.isel(lat=0), "time"),
    "ufuncs": lambda x: np.maximum(np.sin(x), 0.1) + np.hypot(WEIGHTS, x),
    "our ufuncs": lambda x: (fnp if isinstance(x.data, fnp.ndarray) else np).exp(x),
    "where": lambda x: x.where(x > 0).fillna(-1).clip(max=1).round(2),
    "xr.where": lambda x: xr.where(x > 0, x, 0.0),
    "diff": lambda x: x.diff("time"),
    "differentiate": lambda x: x.differentiate("lat"),
    "integrate": lambda x: x.integrate("lat"),
    "dot": lambda x: xr.dot(x.fillna(0), WEIGHTS),
    "selection": lambda x: x.sel(time="2002", lat=[0, 30]).transpose("lon", ...).sortby("lat", ascending=False),
    "at the least": lambda x: x.drop_vars("time").isel(time=x.argmin("time")),
    "points": lambda x: x.isel(lat=xr.DataArray([0, 3, 3], dims="p"), lon=xr.DataArray([1, 0, 2], dims="p")),
    "assignment to a grid": lambda x: assigned(x, lat=[0, 2], lon=[1, 3]),
    "assignment to points": lambda x: assigned(x, **dict.fromkeys(["lat", "lon"], xr.DataArray([0, 2], dims="p"))),
    "our functions": lambda x: (fnp if isinstance(x.data, fnp.ndarray) else np).mean(x, axis=0),
    "stack": lambda x: x.stack(place=("lat", "lon")).unstack(),
    "concat": lambda x: xr.concat([x, x * 2], "run"),
    "reindex": lambda x: x.reindex(lat=[0, 15, 30]),
    "like": lambda x: xr.zeros_like(x) + x.astype("float32").copy(),
    "dataset": lambda x: xr.Dataset({"a": x, "b": x.isnull()}).mean("lon").to_dataarray(),
}


def assigned(x, **indices):
    x[indices] = -1
    return x


def field(wrap=np.asarray):
    values = np.random.default_rng(0).normal(size=(90, 5, 4))
    values[::7, 1, 2] = np.nan
    return xr.DataArray(wrap(values), {"time": TIME, "lat": LATITUDES}, ("time", "lat", "lon"), "t")


def check(name, device, monkeypatch):
    monkeypatch.setattr(downloads, "FREE_BYTES", 8)
    monkeypatch.setattr(device._member_devices()[0].context, "downloads", "refuse")
    expected, found = CASES[name](field()), CASES[name](field(lambda x: fnp.asarray(x, device=device)))
    assert isinstance(found.data, fnp.ndarray) and found.data.device is device
    assert found.dtype == expected.dtype
    xr.testing.assert_allclose(found.copy(data=found.data.numpy()), expected)


@pytest.mark.parametrize("name", CASES)
def test_on_a_worker(context, name, monkeypatch):
    check(name, far.zeros(0, device=W0).device, monkeypatch)


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_on_a_mesh_nothing_gathers(context, name, monkeypatch):
    with splitting(far.Mesh()) as mesh:
        mesh._gathered = lambda call: pytest.fail(f"{call.op.name} gathers")
        check(name, mesh, monkeypatch)


def test_it_shows_and_plots(context):
    from matplotlib.figure import Figure

    x, expected = field(lambda x: fnp.asarray(x, device=W0)), field()
    assert "time" in repr(x) and "time" in x._repr_html_()
    line, image, counts, bars = Figure().subplots(4)
    x.mean(("lat", "lon")).plot(ax=line)
    np.testing.assert_allclose(line.lines[0].get_ydata(), expected.mean(("lat", "lon")))
    np.testing.assert_allclose(x.mean("time").plot(ax=image).get_array(), expected.mean("time"))
    np.testing.assert_array_equal(x.plot(ax=counts)[0], expected.plot(ax=counts)[0])
    np.testing.assert_array_equal(bars.hist(x.data[:, 0, 0])[0], np.histogram(expected[:, 0, 0])[0])
