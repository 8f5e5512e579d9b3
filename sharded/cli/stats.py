"""Count, NaNs, mean, std, min and max of an array file, in one pass.

NaNs are counted and otherwise skipped, so count is the number of the other values. Sums are kept in float64.
"""

from __future__ import annotations

import argparse
import json
import math
from typing import Any

import numpy as np

import sharded as sh
from sharded.cli import options
from sharded.kernels.dtypes import kind_of
from sharded.storage.remote.credentials import without_credentials
from sharded.storage.sniff import resolve

NAMES = ("count", "nans", "mean", "std", "min", "max")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help=options.FILE_HELP)
    options.add_variable_option(parser)
    parser.add_argument("--axis", type=int, metavar="N", help="reduce along this axis only; needs --out")
    parser.add_argument(
        "--out",
        metavar="FILE",
        help=f"a .npy or Zarr file for the results along --axis: float64, with a new first axis for {', '.join(NAMES)}",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, with null for what is not finite")
    options.add_device_options(parser)


def summarise(x: sh.Array, axis: int | None) -> list[sh.Array]:
    """The statistics in the order of `NAMES`. The extremes of integers stay integers, and so exact."""
    length = x.size if axis is None else x.shape[axis]
    nans = sh.count_nonzero(sh.isnan(x), axis)
    if not length:
        return [nans, nans, *[sh.full(nans.shape, np.nan)] * 4]
    wide = x.astype(np.float64)
    exact = x.astype(np.uint8) if x.dtype.kind == "b" else x if x.dtype.kind in "iu" else wide
    moments = [sh.nanmean(wide, axis), sh.nanstd(wide, axis)]
    return [length - nans, nans, *moments, sh.nanmin(exact, axis), sh.nanmax(exact, axis)]


def _check(arguments: argparse.Namespace) -> None:
    axis, out = arguments.axis, arguments.out
    if (axis is None) != (out is None):
        raise ValueError("--axis needs --out FILE, for its results" if out is None else "--out needs --axis N")
    files, shape, dtype = options.describe_source(arguments.file, arguments.name)
    label = files[0].label if len(files) == 1 else without_credentials(arguments.file)
    if kind_of(dtype) not in "biuf":
        raise TypeError(f"{label} has dtype {dtype}, but stats needs real numbers")
    if axis is not None:
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"--axis {axis} is out of range: {label} has shape {shape}")
        if resolve(out) in {file.path for file in files}:
            raise ValueError(f"--out {out} would replace the input: name another file")
        options.check_target(out, (len(NAMES), *np.delete(shape, axis)), np.float64)


def _print_totals(results: list[sh.Array], as_json: bool) -> None:
    totals: dict[str, Any] = {name: value.item() for name, value in zip(NAMES, sh.device_get(results))}
    if as_json:
        print(json.dumps({name: value if math.isfinite(value) else None for name, value in totals.items()}))
        return
    for name, value in totals.items():
        print(f"{name:<6}{value if isinstance(value, int) else format(value, '.10g')}")


def _save_fibers(results: list[sh.Array], out: str, as_json: bool) -> None:
    table = sh.stack([each.astype(np.float64) for each in results])
    sh.save(out, table)
    if as_json:
        print(json.dumps({"out": out, "shape": table.shape, "rows": NAMES}))
    else:
        print(f"wrote {out}, of shape {table.shape}: {', '.join(NAMES)} along the first axis")


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    with options.start_devices(arguments):
        results = summarise(sh.load(arguments.file, arguments.name), arguments.axis)
        if arguments.axis is None:
            _print_totals(results, arguments.json)
        else:
            _save_fibers(results, arguments.out, arguments.json)
    return 0
