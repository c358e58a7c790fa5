"""A monthly climatology and its anomalies in xarray, on a mesh. Only the last few numbers come to the client."""

import pandas as pd
import xarray as xr

import farside as far
import farside.numpy as np

YEARS, WARMING = 8, 0.05  # degrees a year


def temperatures():
    """Days by latitudes by longitudes: a cycle that is reversed in the south, a trend, noise, and some gaps."""
    time = pd.date_range("2001-01-01", periods=365 * YEARS)
    lat, lon = range(-85, 90, 10), range(0, 360, 10)
    years, latitudes = np.arange(len(time))[:, None, None] / 365, np.radians(np.asarray(lat))[:, None]
    values = 30 * np.cos(latitudes) - 10 * np.sin(latitudes) * np.cos(2 * np.pi * years) + WARMING * years
    values = values + np.random.default_rng(0).normal(size=(len(time), len(lat), len(lon)))
    values[::50, 3] = np.nan
    return xr.DataArray(values, {"time": time, "lat": lat, "lon": lon}, name="temperature")


def main():
    with far.LocalCluster(3) as cluster, far.connect(cluster, downloads="refuse"), far.Mesh(gather="refuse"):
        t = temperatures()
        print(f"{t.nbytes / 2**20:.0f} MiB in {far.layout(t.data)}")
        climatology = t.groupby("time.month").mean()
        anomaly = t.groupby("time.month") - climatology
        area = np.cos(np.radians(t.lat))
        yearly = anomaly.weighted(area).mean(("lat", "lon")).resample(time="YS").mean()
        slope, _ = np.polyfit(np.arange(len(yearly)), yearly.data, 1)
        highest = anomaly.quantile(0.99).item()
        print(f"The anomaly rises by {slope:.3f} degrees a year, and 99% of it is under {highest:.2f}")


if __name__ == "__main__":
    main()
