"""A monthly climatology, and the anomalies from it, through xarray on the devices.

It makes its own data: daily temperatures with a seasonal cycle, a warming trend and noise.

    python examples/climatology.py [FOLDER]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import sharded as sh

WARMING_PER_YEAR = 0.2


def make_temperatures(path: Path) -> None:
    """The devices draw the noise and write the store, so the driver never holds the field."""
    coords = {
        "time": pd.date_range("2001-01-01", "2006-12-31"),
        "lat": np.linspace(-85, 85, 18),
        "lon": np.linspace(0, 350, 36),
    }
    shape = tuple(map(len, coords.values()))
    noise = xr.DataArray(sh.random.default_rng(0).normal(0, 2, shape), coords)
    years = (noise.time - noise.time[0]) / np.timedelta64(1, "D") / 365.25
    latitude = np.deg2rad(noise.lat)
    seasons = -12 * np.sin(latitude) * np.cos(2 * np.pi * years)
    temperature = noise + 30 * np.cos(latitude) - 8 + seasons + WARMING_PER_YEAR * years
    temperature.astype("float32").to_dataset(name="temperature").to_zarr(path, mode="w", consolidated=False)


def analyse(source: Path, target: Path) -> None:
    temperature = xr.open_zarr(source, chunked_array_type="sharded", consolidated=False).temperature

    # Nothing is read until a result is written or loaded.
    climatology = temperature.groupby("time.month").mean()
    anomaly = temperature.groupby("time.month") - climatology
    xr.Dataset({"climatology": climatology, "anomaly": anomaly}).to_zarr(target, mode="w", consolidated=False)

    by_area = anomaly.weighted(np.cos(np.deg2rad(anomaly.lat))).mean(("lat", "lon"))
    yearly = by_area.resample(time="YS").mean().compute()
    for year, value in zip(yearly.time.dt.year.values, yearly.values):
        print(f"{year}: {value:+.2f} K")
    print(f"trend: {np.polyfit(yearly.time.dt.year, yearly, 1)[0]:.2f} K a year")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        make_temperatures(folder / "temperature.zarr")
        analyse(folder / "temperature.zarr", folder / "anomaly.zarr")
