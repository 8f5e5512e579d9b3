"""The options of a save to Zarr, and the array that they describe."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sharded.kernels.dtypes import kind_of
from sharded.sharding.box import Shape
from sharded.storage import errors
from sharded.storage.sniff import ZARR_METADATA
from sharded.storage.zarr.codecs import register_floats

OPTIONS = ("shards", "compressors", "zarr_format", "name", "dims", "attributes", "group_attributes")


@dataclass(frozen=True)
class ZarrOptions:
    """The options of a save to Zarr, checked against the array but not yet against the target."""

    shape: Shape
    dtype: np.dtype
    chunks: Shape
    shards: Shape | None
    compressors: Any
    zarr_format: int | None
    name: str | None
    dims: Sequence[str] | None
    attributes: dict[str, Any]
    group_attributes: dict[str, dict[str, Any]]

    @classmethod
    def parse(
        cls, shape: Shape, dtype: np.dtype, chunks: Shape, shards: Shape | None, options: dict[str, Any]
    ) -> ZarrOptions:
        if unknown := sorted(set(options) - set(OPTIONS)):
            known = ", ".join(OPTIONS)
            raise TypeError(f"save got the unknown option {unknown[0]!r}; Zarr takes chunks, {known}, storage_options")
        name, dims, zarr_format = options.get("name"), options.get("dims"), options.get("zarr_format")
        if name is not None and not (isinstance(name, str) and all(map(is_member_name, name.split("/")))):
            raise ValueError(f"name={name!r} cannot name a Zarr array: give words without a leading '.', joined by '/'")
        if zarr_format not in (None, 2, 3):
            raise ValueError(f"zarr_format={zarr_format!r} is neither 2 nor 3")
        if dims is not None:
            dims = [dims] if isinstance(dims, str) else list(dims)
            if len(dims) != len(shape) or not all(isinstance(dim, str) for dim in dims):
                raise ValueError(f"dims={dims!r} must have one string for each axis of the shape {shape}")
        elif name is not None:  # xarray needs them, and they must not clash with another member's
            dims = [f"{name.rpartition('/')[2]}_dim_{axis}" for axis in range(len(shape))]
        attributes = as_json(options.get("attributes"), "attributes")
        of_groups = as_json(options.get("group_attributes"), "group_attributes")
        for group in of_groups:
            if group not in groups_above(name):
                raise ValueError(
                    f"group_attributes has the key {group!r}, which is no group above name={name!r}: "
                    "give a dict of attributes for each group's path, where '' is the top"
                )
        of_groups = {group: as_json(own, f"group_attributes[{group!r}]") for group, own in of_groups.items()}
        compressors = options.get("compressors", "auto")
        return cls(shape, dtype, chunks, shards, compressors, zarr_format, name, dims, attributes, of_groups)

    def format_in(self, target: str, group_format: int | None) -> int:
        """A member of a group that exists has the group's version."""
        if group_format and self.zarr_format not in (None, group_format):
            raise ValueError(f"{target} is a Zarr v{group_format} group; leave out zarr_format={self.zarr_format}")
        return group_format or self.zarr_format or 3

    def encoding(self, target: str, zarr_format: int) -> Any:
        """What decides the keys and the bytes of its chunks, as JSON can hold it."""
        from zarr.storage import MemoryStore

        stored = dict[str, Any]()
        array = replace(self, attributes={}, dims=None).create_array(MemoryStore(stored), target, zarr_format)
        metadata = json.loads(stored[".zarray" if zarr_format == 2 else "zarr.json"].to_bytes())
        return [metadata, array.async_array.config.write_empty_chunks]

    def create_array(self, store: Any, target: str, zarr_format: int, **extras: Any) -> Any:
        """Writes its metadata at the top of `store`, and returns the `zarr.Array`."""
        import zarr

        register_floats()
        extras |= {"dimension_names": self.dims, "attributes": self.attributes}
        if zarr_format == 2:  # where xarray would take a fill value of 0 for a missing value
            dims = {} if self.dims is None else {"_ARRAY_DIMENSIONS": self.dims}
            extras |= {"dimension_names": None, "fill_value": None, "attributes": self.attributes | dims}
        is_default = isinstance(self.compressors, str) and self.compressors == "auto"
        try:
            return zarr.create_array(
                store,
                shape=self.shape,
                dtype=self.dtype,
                chunks=self.chunks,
                shards=self.shards,
                compressors=default_compressors(zarr_format) if is_default else self.compressors,
                zarr_format=2 if zarr_format == 2 else 3,
                **extras,
            )
        except (TypeError, ValueError, KeyError) as error:
            raise ValueError(f"cannot save {target} as Zarr: {errors.cause_of(error)}") from None


def groups_above(name: str | None) -> list[str]:
    """The paths of the groups that hold a member, from the top."""
    words = name.split("/") if isinstance(name, str) else []
    return ["/".join(words[:depth]) for depth in range(len(words))]


def default_compressors(zarr_format: int) -> tuple[Any, ...]:
    """zarr's own default, Zstandard, but with its checksum, so that a damaged chunk is an error to every reader."""
    from numcodecs import Zstd
    from zarr.codecs import ZstdCodec

    return ((Zstd if zarr_format == 2 else ZstdCodec)(level=0, checksum=True),)


def is_member_name(word: str) -> bool:
    return word[:1] not in "." and "\\" not in word and word not in ZARR_METADATA


def as_json(attributes: Any, option: str) -> dict[str, Any]:
    """A copy, with NumPy's numbers and arrays as Python's."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray) and kind_of(value.dtype) in "biufU":
            return value.tolist()
        if isinstance(value, Mapping):
            return dict(value)
        raise TypeError(f"it holds a {type(value).__name__}")

    if not isinstance(attributes, Mapping | None):
        raise TypeError(f"{option} must be a dict, not {type(attributes).__name__}")
    try:
        return json.loads(json.dumps(attributes or {}, default=plain))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{option} cannot be stored as JSON: {error}") from None
