"""Calls, results and exceptions as bytes, with large arrays kept apart so that they need no copy."""

from __future__ import annotations

import io
import pickle
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

LARGE_ARRAY_BYTES = 32 * 1024

_ARRAY_GOES_HERE = bytearray()


class Encoded(NamedTuple):
    """A message or an answer, as it is sent."""

    pickled: bytes
    arrays: Sequence[np.ndarray]
    """The large arrays that `pickled` leaves out. What travels is their bytes, in row-major order."""


class RemoteTraceback(Exception):
    """The cause of an exception that came from another process: where it was raised there."""


def encode(value: Any) -> Encoded:
    """Plain pickle is much the quicker, but refuses closures and only names what `__main__` defines."""
    try:
        encoded = _dump(_Pickler, value)
        if b"__main__" not in encoded.pickled:
            return encoded
    except (pickle.PicklingError, AttributeError, TypeError):
        pass
    return _dump(_CloudPickler, value)


def decode(encoded: Encoded) -> Any:
    """The value of a message whose arrays have arrived as flat uint8 buffers, which it goes on using."""
    return pickle.loads(encoded.pickled, buffers=encoded.arrays)


def as_bytes(array: np.ndarray) -> np.ndarray:
    """An array's bytes in row-major order: a view if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def encode_outcome(call: Callable[[], Any]) -> Encoded:
    """Makes a call, and encodes what it returns or raises."""
    try:
        return encode((True, call()))
    except BaseException as error:  # a user's function that calls sys.exit must not end its device
        return encode((False, (_pickled_forms(error), "".join(traceback.format_exception(error)))))


def decode_outcome(encoded: Encoded) -> Any:
    """Returns or raises what the call did."""
    returned, outcome = decode(encoded)
    if returned:
        return outcome
    forms, trace = outcome
    raise _first_that_loads(forms) from RemoteTraceback("\n" + trace.rstrip())


def _dump(kind: type[_Pickler | _CloudPickler], value: Any) -> Encoded:
    file = io.BytesIO()
    pickler = kind(file, protocol=5, buffer_callback=_stays_in_band)
    pickler.arrays = []
    pickler.dump(value)
    return Encoded(file.getvalue(), pickler.arrays)


class _Pickler(pickle.Pickler):
    arrays: list[np.ndarray]

    def reducer_override(self, value: Any) -> Any:
        return _reduce_array(value, self.arrays) if type(value) is np.ndarray else NotImplemented


class _CloudPickler(cloudpickle.Pickler):
    arrays: list[np.ndarray]

    def reducer_override(self, value: Any) -> Any:
        return _reduce_array(value, self.arrays) if type(value) is np.ndarray else super().reducer_override(value)


def _reduce_array(array: np.ndarray, apart: list[np.ndarray]) -> Any:
    """NumPy's own out-of-band pickling leaves datetime and strided arrays in band; this takes them all."""
    dtype = array.dtype
    if array.nbytes < LARGE_ARRAY_BYTES or dtype.hasobject:
        if dtype.kind in "biufc" and dtype.isbuiltin == 1:  # several times quicker than pickling the dtype
            return np.ndarray, (array.shape, dtype.char, bytearray(array.tobytes()))
        return NotImplemented
    column_major = array.flags.f_contiguous and not array.flags.c_contiguous
    apart.append(array.T if column_major else array)
    return _array_over, (pickle.PickleBuffer(_ARRAY_GOES_HERE), dtype, array.shape, column_major)


def _stays_in_band(buffer: pickle.PickleBuffer) -> bool:
    return memoryview(buffer).obj is not _ARRAY_GOES_HERE


def _array_over(buffer: np.ndarray, dtype: np.dtype, shape: tuple[int, ...], column_major: bool) -> np.ndarray:
    return buffer.view(dtype).reshape(shape, order="F" if column_major else "C")


def _pickled_forms(error: BaseException) -> list[bytes]:
    """Pickles of an exception, the most faithful first. The last needs only built-in types to load."""
    kind = type(error)
    forms = []
    whole = _pickle_if_it_loads(error)
    if whole and _text(pickle.loads(whole)) == _text(error):  # a custom __init__ may garble its arguments
        forms.append(whole)
    args = tuple(arg if _pickle_if_it_loads(arg) else repr(arg) for arg in error.args)
    attributes = {name: value for name, value in _attributes(error).items() if _pickle_if_it_loads(value)}
    if in_parts := _pickle_if_it_loads(_ExceptionParts(kind, args, attributes)):
        forms.append(in_parts)
    for base in kind.__mro__:
        if base.__module__ == "builtins" and issubclass(base, BaseException):
            summary = _ExceptionParts(base, (f"{kind.__qualname__}: {_text(error)}",), {})
            if built_in := _pickle_if_it_loads(summary):
                return [*forms, built_in]
    return forms


def _slots(kind: type) -> list[str]:
    own = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for items in own for name, value in items if isinstance(value, types.MemberDescriptorType)]


def _attributes(error: BaseException) -> dict[str, Any]:
    return vars(error) | {name: getattr(error, name) for name in _slots(type(error)) if hasattr(error, name)}


class _ExceptionParts(NamedTuple):
    """Unpickles as an exception, without a call of its constructor."""

    kind: type[BaseException]
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _assemble_exception, tuple(self)


def _assemble_exception(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind, *args)
    error.args = args
    slots = _slots(kind)
    for name, value in attributes.items():
        if name in slots:
            object.__setattr__(error, name, value)
        else:
            vars(error)[name] = value
    return error


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return repr(error.args)


def _pickle_if_it_loads(value: Any) -> bytes | None:
    try:
        pickled = cloudpickle.dumps(value)
        pickle.loads(pickled)
    except Exception:
        return None
    return pickled


def _first_that_loads(forms: Sequence[bytes]) -> BaseException:
    for form in forms[:-1]:
        try:
            return pickle.loads(form)
        except Exception:  # its class cannot be imported here
            continue
    return pickle.loads(forms[-1])
