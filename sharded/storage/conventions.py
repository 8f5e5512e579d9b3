"""The CF conventions of NetCDF, with the results that xarray gives: packing, missing values, coordinates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Attributes = Mapping[str, Any]


@dataclass(frozen=True)
class Decoding:
    """Turns stored numbers into the values that they stand for."""

    packed: np.dtype
    """The stored type, with the signedness that `_Unsigned` gives it."""
    dtype: np.dtype
    missing: tuple[Any, ...]
    scale: Any
    offset: Any

    def apply(self, stored: np.ndarray, out: np.ndarray) -> None:
        packed = stored.view(self.packed)
        np.copyto(out, packed, casting="unsafe")
        if self.scale is not None:
            out *= self.scale
        if self.offset is not None:
            out += self.offset
        for value in self.missing:
            np.copyto(out, np.nan, where=packed == value)


def decoding_for(stored: np.dtype, attributes: Attributes) -> Decoding | None:
    """None if the stored numbers are the values already."""
    if stored.kind not in "iuf":
        return None
    packed = stored
    if stored.kind in "iu":
        unsigned = _text(attributes.get("_Unsigned"))
        packed = np.dtype({"true": "u", "false": "i"}.get(unsigned, stored.kind) + str(stored.itemsize))
    fills = _numbers(attributes.get("_FillValue"))
    if packed != stored:
        fills = list(np.array(fills).astype(stored).view(packed))
    missing = tuple(dict.fromkeys(fills + _numbers(attributes.get("missing_value"))))
    scale, offset = (next(iter(_numbers(attributes.get(key))), None) for key in ("scale_factor", "add_offset"))
    if scale is not None or offset is not None:
        dtype = _unpacked_dtype(packed, scale, offset)
    elif missing and packed.kind != "f":
        dtype = np.dtype("f4" if packed.itemsize <= 2 else "f8")
    elif missing or packed != stored:
        dtype = packed
    else:
        return None
    return Decoding(packed, dtype, missing, scale, offset)


def _unpacked_dtype(packed: np.dtype, scale: Any, offset: Any) -> np.dtype:
    """Single precision only where the attributes ask for it and, with an offset, where it loses nothing."""
    if not isinstance(scale, np.float32):
        return np.dtype("f8")
    if offset is None:
        return np.dtype("f4")
    is_int32 = packed.kind in "iu" and packed.itemsize == 4
    return np.dtype("f4" if isinstance(offset, np.float32) and not is_int32 else "f8")


def _numbers(attribute: Any) -> list[Any]:
    """The attribute's numbers, without NaN, which needs no masking."""
    values = np.ravel(attribute)
    if values.dtype.kind not in "iuf":
        return []
    if isinstance(attribute, np.ndarray | np.generic):
        return list(values[values == values])
    return values[values == values].tolist()  # JSON numbers have no precision of their own


def _text(attribute: Any) -> str:
    if isinstance(attribute, bytes):
        return attribute.decode(errors="replace")
    return attribute if isinstance(attribute, str) else ""


def coordinate_names(variables: Iterable[tuple[str, Iterable[str | None], Attributes]]) -> set[str]:
    """Of variables given as (path in the file, dimensions, attributes), those that only describe others."""
    names = set()
    for name, dimensions, attributes in variables:
        group, slash, leaf = name.rpartition("/")
        if leaf in dimensions:
            names.add(name)
        for key in ("coordinates", "bounds", "grid_mapping"):
            names.update(group + slash + other for other in _text(attributes.get(key)).split())
    return names
