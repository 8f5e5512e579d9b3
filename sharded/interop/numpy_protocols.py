"""Sends `np.add(x, y)`, `np.sum(x)` and their kin to the sharded function of the same name."""

from __future__ import annotations

from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

import numpy as np

from sharded.array import Array, extends_array
from sharded.ops.base.operands import Elements, as_array
from sharded.ops.base.ufunc_class import from_numpy
from sharded.ops.math.sparse_products import is_foreign_sparse

_HOMES: dict[str, ModuleType] = {}
"""For each module of NumPy, the one that has the counterparts of its functions."""
_WRITE_FILES = {"save", "savez", "savez_compressed", "savetxt"}
_WRITE_TO_FIRST_ARGUMENT = {np.copyto, np.put, np.putmask, np.place, np.put_along_axis, np.fill_diagonal}
_PRODUCTS = (np.matmul, np.dot, np.inner, np.tensordot, np.einsum)


def install(namespace: ModuleType) -> None:
    _HOMES.update({"numpy": namespace, "numpy.lib.stride_tricks": namespace})
    _HOMES.update({"numpy.linalg": namespace.linalg, "numpy.fft": namespace.fft})


def _counterpart(module: str, name: str) -> Callable[..., Any]:
    if module == "numpy" and name in _WRITE_FILES:
        raise TypeError(f"numpy.{name} would gather a sharded array: write it with sh.save(path, x)")
    if module in _HOMES and name in _HOMES[module].__all__:
        return getattr(_HOMES[module], name)
    raise TypeError(
        f"{module}.{name} is not implemented for sharded arrays: apply it block by block with sh.map_blocks, "
        "or fetch a small array with np.asarray"
    )


def _on_host(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """For a call that changes a NumPy array in place."""

    def fetched(x: Any) -> Any:
        return tuple(map(fetched, x)) if type(x) is tuple else np.asarray(x) if isinstance(x, Array) else x

    return function(*fetched(args), **{name: fetched(value) for name, value in options.items()})


def _call(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A NumPy array given as `out` gets a sharded stand-in, which is then fetched into it."""
    out = options.get("out")
    outs = out if isinstance(out, tuple) else (out,)
    if not any(isinstance(each, np.ndarray) for each in outs):
        return function(*args, **options)
    stand_ins = tuple(as_array(each) if isinstance(each, np.ndarray) else each for each in outs)
    result = function(*args, **{**options, "out": stand_ins if isinstance(out, tuple) else stand_ins[0]})
    for target, stand_in in zip(outs, stand_ins):
        if target is not stand_in:
            target[...] = np.asarray(stand_in)
    if len(outs) == 1:
        return outs[0]
    return tuple(made if target is None else target for target, made in zip(outs, result))


def _overrides_ufuncs(x: Any) -> bool:
    return hasattr(type(x), "__array_ufunc__") and not isinstance(x, Array | np.ndarray | Elements)


def _is_factor(kind: type, function: Callable[..., Any]) -> bool:
    return function in _PRODUCTS and is_foreign_sparse(kind)


@extends_array
class _Protocols:
    def __array_ufunc__(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(_overrides_ufuncs(x) and not _is_factor(type(x), ufunc) for x in (*inputs, *options.get("out", ()))):
            return NotImplemented
        if method == "at" and isinstance(inputs[0], np.ndarray):
            return _on_host(ufunc.at, inputs, options)
        if len(options.get("out", ())) == 1:
            (options["out"],) = options["out"]
        if ufunc.signature is None:
            return _call(getattr(from_numpy(ufunc), method), inputs, options)
        if method != "__call__":
            return NotImplemented
        return _call(_counterpart(getattr(ufunc, "__module__", "numpy"), ufunc.__name__), inputs, options)

    def __array_function__(
        self: Any, function: Callable[..., Any], types: Collection[type], args: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        if not all(issubclass(each, Array | np.ndarray | Elements) or _is_factor(each, function) for each in types):
            return NotImplemented
        if function in _WRITE_TO_FIRST_ARGUMENT and args and isinstance(args[0], np.ndarray):
            return _on_host(function, args, options)
        return _call(_counterpart(function.__module__, function.__name__), args, options)

    def __dlpack__(
        self: Any, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        """Exports a copy in the driver's memory, within `gather_limit`."""
        if copy is False:
            raise BufferError("a sharded array cannot be exported without a copy")
        return np.asarray(self).__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)

    def __dlpack_device__(self: Any) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()
