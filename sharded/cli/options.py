"""The options and checks that several commands share."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

import sharded as sh
from sharded import storage
from sharded.control import Running
from sharded.storage.hdf5.chunks import register_plugins
from sharded.storage.hdf5.read import Hdf5Array

FILE_HELP = "a .npy, .npz, Zarr, HDF5, NetCDF, TIFF or Parquet file, or a glob in quotes"


def add_variable_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", metavar="VAR", help="the variable, if the file has several")


def add_device_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("devices", "Each option can also be set by SHARDED_<OPTION>.")
    group.add_argument("--devices", type=int, metavar="N", help="how many devices to start")
    group.add_argument("--memory-limit", metavar="SIZE", help="the array data that one device may hold, as 256MiB")
    group.add_argument("--address", metavar="A", help="a Ray cluster to join: HOST:PORT, or auto")
    group.add_argument("--backend", choices=["ray", "local"], help="Ray actors (the default), or threads")
    group.add_argument("--spill-dir", metavar="DIR", help="where to put what does not fit in memory")


def start_devices(arguments: argparse.Namespace) -> Running:
    return sh.init(
        arguments.devices,
        backend=arguments.backend,
        address=arguments.address,
        memory_limit=arguments.memory_limit,
        spill_dir=arguments.spill_dir,
    )


def describe_source(path: str, name: str | None) -> tuple[list[storage.StoredArray], tuple[int, ...], np.dtype]:
    """The files, shape and dtype that `sh.load` would give, with no device started."""
    files = storage.open_arrays(path, name)
    if any(isinstance(file, Hdf5Array) for file in files):
        register_plugins()  # a program would import them itself
    return files, storage.joined_shape(files), np.result_type(*{file.dtype for file in files})


def check_target(path: str, shape: tuple[int, ...], dtype: Any, chunks: Any = None) -> None:
    """Raises now what `sh.save` would raise only after the devices had started."""
    storage.begin_save(path, shape, dtype, chunks=chunks).discard()
