"""A user's function on its way to the devices."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle


class Shipped:
    """Pickled at the call, with copies of its variables. What can be imported goes by name, and is not copied."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"expected a function, not {function!r}")
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        try:
            self._pickled = cloudpickle.dumps(function)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(f"{self.__name__} cannot be sent to the devices: {error}") from error

    @functools.cached_property
    def _function(self) -> Callable[..., Any]:
        return pickle.loads(self._pickled)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._function(*args, **options)

    def __getstate__(self) -> dict[str, Any]:
        return {"__name__": self.__name__, "_pickled": self._pickled}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shipped) and self._pickled == other._pickled

    def __hash__(self) -> int:
        return hash(self._pickled)
