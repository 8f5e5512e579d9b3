"""The CF conventions of NetCDF, with the results that xarray gives: packing, missing values, units, coordinates."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Attributes = Mapping[str, Any]

CALENDAR_ALIASES = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
EPOCH = re.compile(
    r"(\w+?)s? since (\d+)-(\d+)-(\d+)(?:[ T](\d+)(?::(\d+)(?::(\d+)(?:\.0*)?)?)?)? ?(?:Z|UTC|\+0+(?::00)?)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Decoding:
    """The rule that turns what is stored into the values that it stands for."""

    packed: np.dtype
    """The stored type, with the signedness that `_Unsigned` gives it."""
    dtype: np.dtype
    missing: tuple[Any, ...] = ()
    scale: Any = field(default=None, compare=False)
    offset: Any = field(default=None, compare=False)
    spelled: str = ""
    """The two as text, which is compared in their place, since NaN equals nothing."""
    encoding: str | None = None
    """That of text."""
    fault: str | None = None
    """Why the attributes cannot be applied."""

    def apply(self, stored: np.ndarray, out: np.ndarray) -> None:
        if self.encoding:
            out[...] = np.strings.decode(stored, self.encoding)
            return
        packed = stored.view(self.packed)
        np.copyto(out, packed, casting="unsafe")
        if self.scale is not None:
            if self.dtype.kind in "iu":
                self._check_range(packed)
            out *= self.scale
        if self.offset is not None:
            out += self.offset
        for value in self.missing:
            np.copyto(out, np.nan, where=packed == value)

    def _check_range(self, packed: np.ndarray) -> None:
        limits = np.iinfo(self.dtype)
        for value in (int(packed.min()), int(packed.max())):
            if not limits.min <= value * int(self.scale) <= limits.max:
                raise OverflowError(
                    f"the stored {value} times the scale_factor {self.scale} does not fit {self.dtype}, "
                    "the type of that attribute: load with decode=False, and scale in a wider type"
                )


def decoding_for(stored: np.dtype, attributes: Attributes) -> Decoding | None:
    """None if what is stored is the values already."""
    if stored.kind == "S" and (encoding := _text(attributes.get("_Encoding"))):
        return Decoding(stored, np.dtype(f"U{stored.itemsize}"), encoding=encoding)
    if stored.kind not in "iuf":
        return None
    if _text(attributes.get("dtype")) == "bool":
        return Decoding(stored, np.dtype(bool))
    packed = stored
    if stored.kind in "iu":
        unsigned = _text(attributes.get("_Unsigned"))
        packed = np.dtype({"true": "u", "false": "i"}.get(unsigned, stored.kind) + str(stored.itemsize))
    packing = {key: attributes.get(key) for key in ("scale_factor", "add_offset")}
    for key, value in packing.items():
        if value is not None and len(_numbers(value)) != 1:
            return Decoding(stored, stored, fault=f"its {key} is {value!r:.60}, not one number")
    scale, offset = (next(iter(_numbers(value)), None) for value in packing.values())
    fills = _numbers(attributes.get("_FillValue"))
    if packed != stored:
        fills = list(np.array(fills).astype(stored).view(packed))
    marks = fills + _numbers(attributes.get("missing_value"))
    missing = tuple(dict.fromkeys(_as_stored(mark, packed) for mark in marks if mark == mark))  # NaN needs no mask
    if scale is not None or offset is not None:
        # xarray leaves floats at their own precision if NaN is their only mark.
        keeps_type = packed.kind == "f" and marks and not missing
        dtype = packed if keeps_type else _unpacked_dtype(packed, scale, offset, bool(missing))
    elif missing and packed.kind != "f":
        dtype = np.dtype("f4" if packed.itemsize <= 2 else "f8")
    elif missing or packed != stored:
        dtype = packed
    else:
        return None
    return Decoding(packed, dtype, missing, scale, offset, f"{scale!r} {offset!r}")


def _as_stored(mark: Any, packed: np.dtype) -> Any:
    """A double 1e20 marks the nearest single, but one beyond the range of singles does not mark infinity."""
    if packed.kind == "f" and isinstance(mark, float | np.floating):
        return packed.type(mark) if abs(float(mark)) <= float(np.finfo(packed).max) else np.float64(mark)
    return mark


def _unpacked_dtype(packed: np.dtype, scale: Any, offset: Any, has_missing: bool) -> np.dtype:
    """The attributes' own type, unless it would lose digits or could not hold NaN."""
    if offset is None and isinstance(scale, int | np.integer) and packed.kind in "iu" and not has_missing:
        own = np.dtype(type(scale))
        return own if own.itemsize >= packed.itemsize else np.dtype("f8")
    if not isinstance(scale, np.float32):
        return np.dtype("f8")
    if offset is None:
        return np.dtype("f4")
    is_int32 = packed.kind in "iu" and packed.itemsize == 4
    return np.dtype("f4" if isinstance(offset, np.float32) and not is_int32 else "f8")


def _numbers(attribute: Any) -> list[Any]:
    values = np.ravel(attribute)
    if values.dtype.kind not in "iuf":
        return []
    # JSON numbers have no precision of their own.
    return list(values) if isinstance(attribute, np.ndarray | np.generic) else values.tolist()


def _text(attribute: Any) -> str:
    if isinstance(attribute, np.ndarray) and attribute.size == 1:
        attribute = attribute.item()
    if isinstance(attribute, bytes):
        return attribute.decode(errors="replace")
    return attribute if isinstance(attribute, str) else ""


def _label(attributes: Attributes, key: str) -> str:
    try:
        return _text(attributes.get(key))
    except (TypeError, OSError):  # HDF5 has types that NumPy lacks
        return ""


class Quantity(NamedTuple):
    """What a variable measures, in one spelling. What its file leaves unsaid is empty."""

    dimensions: tuple[str, ...] = ()
    units: str = ""
    calendar: str = ""


def quantity_of(dimensions: Iterable[Any], attributes: Attributes) -> Quantity:
    # NetCDF, xarray and sh.save make up numbered names for axes that have none.
    names = tuple(re.sub(r"^(.+_)?dim_\d+$", "", _text(name)) for name in dimensions)
    units, calendar = " ".join(_label(attributes, "units").split()), ""
    if " since " in units:
        calendar = _label(attributes, "calendar").lower() or "standard"
        calendar = CALENDAR_ALIASES.get(calendar, calendar)
    if epoch := EPOCH.fullmatch(units):
        year, *rest = (int(number or 0) for number in epoch.groups()[1:])
        units = "{}s since {:04}-{:02}-{:02} {:02}:{:02}:{:02}".format(epoch[1].lower(), year, *rest)
        if calendar == "proleptic_gregorian" and year > 1582:  # they differ only before the reform
            calendar = "standard"
    return Quantity(names if any(names) else (), units, calendar)


def bounds_attributes(variables: Mapping[str, Attributes]) -> dict[str, Attributes]:
    """By path in the file, the units and calendar that cell bounds take from their coordinate."""
    return {
        "".join(name.rpartition("/")[:2]) + bounds: {key: attributes.get(key) for key in ("units", "calendar")}
        for name, attributes in variables.items()
        if (bounds := _label(attributes, "bounds"))
    }


def coordinate_names(variables: Iterable[tuple[str, Iterable[str | None], Attributes]]) -> set[str]:
    """Of variables given as (path in the file, dimensions, attributes), those that only describe others."""
    names = set()
    for name, dimensions, attributes in variables:
        group, slash, leaf = name.rpartition("/")
        if leaf in dimensions:
            names.add(name)
        for key in ("coordinates", "bounds", "grid_mapping"):
            names.update(group + slash + other for other in _label(attributes, key).split())
    return names
