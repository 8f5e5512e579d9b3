"""Tells the user when an operation of xarray's brings an array to the driver unasked. It imports no xarray."""

from __future__ import annotations

import re
import warnings
from types import FrameType

from sharded.array import Array, node_of
from sharded.graph.sites import user_site
from sharded.running import gather_limit
from sharded.sizes import format_bytes

_QUIET_BYTES = 1 << 20
_ASKS_FOR_VALUES = re.compile(r"compute|load.*|values|item|as_numpy|to_.*|save_.*|__(array|repr|str|format)__|_repr_.*")
_ON_THE_WAY = {"xarray", "numpy", "pandas", "sharded"}


def _operation(frame: FrameType | None) -> str | None:
    """The function of xarray's that the program called, unless its purpose is to give or show values."""
    called = None
    while frame is not None and (module := frame.f_globals.get("__name__", "").split("."))[0] in _ON_THE_WAY:
        if module[0] == "xarray":
            if module[1:2] in (["plot"], ["testing"]):
                return None
            called = called if frame.f_code.co_name in ("inner", "wrapper") else frame.f_code.co_name
        frame = frame.f_back
    return None if called is None or _ASKS_FOR_VALUES.fullmatch(called) else called


def announce(x: Array, caller: FrameType) -> None:
    """Before a fetch. It warns of a large one, and refuses one above the limit."""
    limit = gather_limit(node := node_of(x))
    if node.value is not None or x.nbytes <= min(limit, _QUIET_BYTES) or not (operation := _operation(caller)):
        return
    need = f"xarray's {operation} needs an array of shape {x.shape} ({format_bytes(x.nbytes)}) on the driver"
    if x.nbytes > limit:
        raise MemoryError(f"{need}, above the gather_limit of {format_bytes(limit)}: select less, or raise the limit")
    warnings.warn_explicit(f"{need}: call .compute() first if that is meant", RuntimeWarning, *user_site()[:2])
