"""The inputs and the jobs of xarray_jobs.py. A job gets a function that opens a store by its name."""

import numpy as np
import xarray as xr

DIMS = ("time", "lat", "lon")
STORES = {  # name: the step in time, the shape, the encoding
    "daily": ("D", (3653, 90, 180), {"chunks": (73, 90, 180)}),
    "sixhourly": ("6h", (4384, 16, 108), {"chunks": (40, 16, 108)}),
    "winds": ("h", (144, 8, 90, 180), {"chunks": (1, 8, 90, 180)}),
    "rivers": ("3h", (120, 600, 800), {"chunks": (24, 300, 400)}),
    "maps": ("D", (256, 512, 512), {"chunks": (1, 512, 512)}),
    "shards": ("D", (128, 512, 512), {"chunks": (1, 256, 256), "shards": (16, 512, 512)}),
}


def make_inputs(folder):
    """Float32 fields with 256 values, which zstd shrinks to about a third."""
    for seed, (name, (step, shape, encoding)) in enumerate(STORES.items()):
        if (path := folder / f"{name}.zarr").exists():
            continue
        rng, (steps, *_, rows, columns) = np.random.default_rng(seed), shape
        dims, names = (("time", "level", "lat", "lon"), "uvw") if name == "winds" else (DIMS, "t")
        coords = {
            "time": xr.date_range("2000", periods=steps, freq=step),
            "lat": np.linspace(-89, 89, rows),
            "lon": np.linspace(0, 360, columns, endpoint=False),
        }
        fields = {each: (dims, 280 + rng.integers(256, size=shape, dtype="u1") / np.float32(8)) for each in names}
        data = xr.Dataset(fields, coords)
        if name == "daily":  # land, and days without data
            data.t[:, 10:20, 30:60] = data.t[::11, 40:50] = np.nan
        if name == "rivers":
            y, x = np.mgrid[:rows, :columns]
            data["region"] = DIMS[1:], (y // 12 * 60 + x * 60 // columns).astype("i4")
        data.to_zarr(draft := path.with_suffix(".draft"), mode="w", encoding=dict.fromkeys(names, encoding))
        draft.rename(path)


def daily(data):
    return data("daily").t


def pencils(data):
    return daily(data).chunk(time=-1, lat=15, lon=60)


def circulation(data):
    winds = data("winds")
    eddy = winds - winds.mean("lon")
    return (eddy.u * eddy.v + eddy.u * eddy.w).mean("lon").resample(time="D").mean()


def day_anomaly(data):
    days = daily(data).groupby("time.dayofyear")
    return days - days.mean()


def smoothed_climatology(data):
    x = data("sixhourly").t
    when = x.time.dt
    x = x.assign_coords(year=when.year, day=when.dayofyear, hour=when.hour).set_index(time=["year", "day", "hour"])
    x = x.unstack("time").chunk(lat=4, lon=27, day=-1, year=-1).ffill("day", limit=1)
    windows = x.pad(day=30, mode="wrap").rolling(day=61, center=True).construct("window")
    return windows.weighted(xr.DataArray(np.bartlett(61), dims="window")).mean(("window", "year"))[:, :, 30:-30]


def regrid(data):
    from scipy import sparse

    weights = sparse.kron(*(sparse.kron(sparse.eye(n), np.full((1, 3), 1 / 3)) for n in (30, 60))).tocsr().astype("f4")
    return xr.apply_ufunc(
        lambda a: (weights @ a.reshape(-1, 90 * 180).T).T.reshape(*a.shape[:-2], 30, 60),
        daily(data),
        input_core_dims=[["lat", "lon"]],
        output_core_dims=[["y", "x"]],
        dask="parallelized",
        output_dtypes=["f4"],
        dask_gufunc_kwargs={"output_sizes": {"y": 30, "x": 60}},
    )


def teleconnection(data):
    t = daily(data)
    return xr.corr(t, t.sel(lat=slice(-5, 5), lon=slice(190, 240)).mean(("lat", "lon")), "time")


def detrend(data):
    t = daily(data)
    return t - xr.polyval(t.time, t.polyfit("time", 1).polyfit_coefficients)


def area_mean(data):
    t = daily(data)
    return t.weighted(np.cos(np.deg2rad(t.lat))).mean(("lat", "lon"))


def column_flux(data):
    winds = data("winds").assign_coords(level=np.linspace(1000, 200, 8))
    return (winds.u * winds.w).integrate("level")


def vorticity(data):
    winds = data("winds")
    return winds.v.differentiate("lon") - winds.u.differentiate("lat")


def standardized(data):
    t = daily(data)
    return (t - t.mean("time")) / t.std("time")


# Jobs whose names start with remote_ get their stores over HTTP.
def blocks_by_year(data):
    years = daily(data).chunk(time=xr.groupers.TimeResampler("YS"))
    return years.map_blocks(lambda year: (year - year.mean("time")) / year.std("time"))


def spectrum(data):
    import xrft

    maps = data("maps").t[:128]
    return xrft.power_spectrum(maps, dim=["lat", "lon"], window="hann", detrend="constant").mean("time")


def skill(data):
    import xskillscore

    winds = data("winds").chunk(time=-1, level=1)
    return xskillscore.pearson_r(winds.u, winds.v, "time")


TABLES = {
    "main": {
        "circulation": circulation,
        "day_anomaly": day_anomaly,
        "smoothed_climatology": smoothed_climatology,
        "regional_means": lambda data: data("rivers").t.groupby(data("rivers").region.compute()).mean(),
        "day_quantiles": lambda data: pencils(data).groupby("time.dayofyear").quantile(0.9, skipna=False),
        "hot_days": lambda data: (daily(data) > 305).resample(time="W").sum(),
        "regrid": regrid,
        "rolling_mean": lambda data: daily(data).rolling(time=31, center=True, min_periods=1).mean(),
        "fill_gaps": lambda data: daily(data).ffill("time"),
        "teleconnection": teleconnection,
        "to_time_series": pencils,
        "remote_mean": lambda data: data("maps").t.mean("time"),
        "remote_point": lambda data: data("maps").t.isel(lat=100, lon=200),
        "remote_shards": lambda data: data("shards").t.max("time"),
    },
    "more": {
        "rolling_std": lambda data: daily(data).rolling(time=31, center=True, min_periods=2).std(),
        "rolling_max": lambda data: daily(data).rolling(time=7).max().max("time"),
        "rolling_year": lambda data: daily(data).rolling(time=365, min_periods=1).mean(),
        "rolling_space": lambda data: daily(data).rolling(lat=3, lon=5, center=True, min_periods=1).mean(),
        "coarsen": lambda data: daily(data).coarsen(lat=3, lon=3).mean(),
        "coarsen_time": lambda data: daily(data).coarsen(time=10, boundary="trim").max(),
        "area_mean": area_mean,
        "tendency": lambda data: daily(data).diff("time") + daily(data).shift(time=1),
        "vorticity": vorticity,
        "interp": lambda data: daily(data).interp(lat=np.linspace(-80, 80, 41), lon=np.linspace(1, 350, 80)),
        "detrend": detrend,
        "masked": lambda data: daily(data).where(lambda t: t > 285).clip(max=305),
        "restack": lambda data: (daily(data).stack(cell=("lat", "lon")) * 2).unstack(),
        "covariance": lambda data: xr.cov(data("winds").u, data("winds").v, "time"),
        "column_flux": column_flux,
        "standardized": standardized,
        "cumsum": lambda data: daily(data).cumsum("time"),
        "bfill_limit": lambda data: daily(data).bfill("time", limit=3),
        "interpolate_na": lambda data: pencils(data).interpolate_na("time"),
        "idxmax": lambda data: daily(data).idxmax("time").dt.dayofyear.astype("f4"),  # Dask would store no NaN
        "blocks_by_year": blocks_by_year,
        "spectrum": spectrum,
        "skill": skill,
    },
}
