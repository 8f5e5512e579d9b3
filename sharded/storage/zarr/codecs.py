"""What the metadata of a Zarr array says about its codecs: which the program supplied, and how much they can make."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from sharded.storage.compressors import most_encoded

Chain = Sequence[dict[str, Any]]
"""The configurations of codecs, in the order in which they encode."""

ITEM_TYPE_KEYS = ("astype", "encode_dtype", "data_type")
UNKNOWN_GROWTH = 8
"""How many times longer a chunk is allowed to get under a codec of which nothing is known."""


def chain_of(metadata: Any) -> Chain:
    if metadata.zarr_format == 3:
        return [codec.to_dict() for codec in metadata.codecs]
    return [codec.get_config() for codec in (*(metadata.filters or ()), metadata.compressor) if codec is not None]


def most_chunk_bytes(chain: Chain, elements: int, itemsize: int) -> int:
    """More than an intact chunk of this many elements takes after any of the codecs."""
    growth = 1
    for codec in chain:
        config = codec.get("configuration", codec)
        if codec.get("name") == "sharding_indexed":
            inner = math.prod(config["chunk_shape"])
            return elements // inner * (most_chunk_bytes(config["codecs"], inner, itemsize * growth) + 16)
        if any(is_third_party(kind) for _, _, kind in _classes(codec)):
            growth = UNKNOWN_GROWTH
        itemsize = max([itemsize, *(_itemsize(config[key]) for key in ITEM_TYPE_KEYS if config.get(key))])
    return most_encoded(elements * itemsize * growth)


def _itemsize(name: Any) -> int:
    try:
        return np.dtype(name).itemsize
    except (TypeError, ValueError):  # a type of Zarr's that NumPy lacks
        return 16


class RegisteredCodecs(NamedTuple):
    """The codec classes of an array that neither zarr nor numcodecs has. They travel with it, to be registered anew."""

    classes: tuple[tuple[int, str, type], ...]
    """The version of Zarr whose registry has the class, its name there, and the class."""

    @classmethod
    def of(cls, array: Any) -> RegisteredCodecs:
        entries = (entry for codec in chain_of(array.metadata) for entry in _classes(codec))
        return cls(tuple(entry for entry in entries if is_third_party(entry[2])))

    def register(self) -> None:
        import numcodecs
        import zarr.registry

        register_floats()
        for version, name, kind in self.classes:
            if version == 2:
                numcodecs.register_codec(kind, name)
            else:
                zarr.registry.register_codec(name, kind)


@functools.cache
def register_floats() -> None:
    """Needed before zarr opens or creates an array that may be of bfloat16."""
    from sharded.storage.zarr import data_types

    data_types.register()


def is_third_party(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in ("zarr", "numcodecs")


def _classes(config: Any) -> Iterator[tuple[int, str, type]]:
    """Those of a codec and of the codecs inside its configuration."""
    from numcodecs.registry import codec_registry
    from zarr.registry import get_codec_class

    if isinstance(config, dict):
        if isinstance(name := config.get("name"), str):
            with suppress(KeyError, ValueError):  # a codec's own settings may have a "name" too
                yield 3, name, get_codec_class(name)
        for key in (str(config.get("id")), str(name).removeprefix("numcodecs.")):
            if key in codec_registry and key != name:
                yield 2, key, codec_registry[key]
        config = list(config.values())
    if isinstance(config, list | tuple):
        for each in config:
            yield from _classes(each)
