"""The named arrays of a file: those that can be joined, and those that cannot be read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from sharded.sharding.box import Shape
from sharded.storage import errors
from sharded.storage.stored import StoredArray

Described = TypeVar("Described")


@dataclass(frozen=True, kw_only=True)
class Unreadable(StoredArray):
    """A variable that cannot be opened. It stands in its file's list, so that the others still can."""

    error: Exception

    def _open(self) -> NoReturn:
        raise self.error


def or_unreadable(describe: Callable[[], Described], path: str, name: str, format: str) -> Described | Unreadable:
    try:
        return describe()
    except Exception as error:
        if path not in str(error) and not isinstance(error, FileNotFoundError):
            error = OSError(f"{name!r} in {path} cannot be read as {format}: {errors.cause_of(error)}")
        return Unreadable(
            path=path, name=name, format=format, shape=(), stored_dtype=np.dtype("V0"), stamp=None, error=error
        )


def joined_shape(arrays: Sequence[StoredArray], axis: int = 0, is_stacked: bool = False) -> Shape:
    """The shape of the arrays end to end, with scalars in a row. Raises unless they are parts of one variable."""
    first = arrays[0]
    if len(arrays) == 1 and not is_stacked:
        return first.shape
    _check_alike(arrays)
    is_stacked |= not first.shape
    axis = normalize_axis_index(axis, len(first.shape) + is_stacked)
    shapes = [(*array.shape[:axis], 1, *array.shape[axis:]) if is_stacked else array.shape for array in arrays]
    before, after = shapes[0][:axis], shapes[0][axis + 1 :]
    for array, shape in zip(arrays, shapes):
        if (len(array.shape), shape[:axis], shape[axis + 1 :]) != (len(first.shape), before, after):
            raise ValueError(
                f"cannot join {array.path}, of shape {array.shape}, to {first.path}, of shape {first.shape}, "
                f"along axis {axis}"
            )
    return (*before, sum(shape[axis] for shape in shapes), *after)


def _check_alike(arrays: Sequence[StoredArray]) -> None:
    """What a file leaves unsaid agrees with anything."""
    known: dict[str, tuple[StoredArray, object]] = {}
    for array in arrays:
        for what, value in {"variable": array.name, **array.quantity._asdict()}.items():
            if value and value != known.setdefault(what, (array, value))[1]:
                other, expected = known[what]
                raise ValueError(
                    f"cannot join {array.path}, with the {what} {value!r}, to {other.path}, with the {what} "
                    f"{expected!r}: load each file by itself, convert it if need be, and use sh.concatenate"
                )
