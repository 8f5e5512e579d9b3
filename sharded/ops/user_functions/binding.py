"""A user's function with its other arguments bound, and a trial call of it on samples."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from sharded.array import Array
from sharded.kernels.user_functions import Bound, sample
from sharded.ops.base.ufunc_class import ufunc
from sharded.sharding.box import Shape

USER_WORKSPACE = 3
"""How many temporaries of a block's size a user's function is assumed to hold at once."""
SAMPLE_LENGTH = 2
_LARGEST_SAMPLE = 1 << 24
_LARGEST_DECLARED_SAMPLE = 1 << 20


def _for_blocks(func: Callable[..., Any]) -> Callable[..., Any]:
    """Blocks are NumPy's arrays, so one of our own functions stands for NumPy's of that name."""
    if isinstance(func, ufunc):
        return func._native or func
    is_ours = inspect.isfunction(func) and str(func.__module__).split(".")[:2] in (["sharded"], ["sharded", "ops"])
    return getattr(np, func.__name__, func) if is_ours else func


def bound(
    func: Callable[..., Any], constants: dict[int, Any], options: dict[str, Any], keywords: tuple[str, ...] = ()
) -> Bound:
    if not callable(func):
        raise TypeError(f"expected a function as the first argument, not {type(func).__name__}")
    for name, value in (*constants.items(), *options.items()):
        if isinstance(value, Array):
            raise TypeError(f"argument {name!r} would go to every device whole: if it is small, pass np.asarray of it")
    return Bound(_for_blocks(func), constants, options, keywords)


def sample_shape(shape: Shape, whole: Collection[int], declared: Collection[int]) -> Shape:
    """Short but along the `whole` axes, and along those that were only `declared` so if it then stays small."""

    def keeping(*axes: int) -> Shape:
        return tuple(length if axis in axes else min(length, SAMPLE_LENGTH) for axis, length in enumerate(shape))

    longer = keeping(*whole, *declared)
    return longer if math.prod(longer) <= _LARGEST_DECLARED_SAMPLE else keeping(*whole)


def trial(function: Callable[..., Any], inputs: Sequence[tuple[Shape, np.dtype]], remedy: str) -> Any:
    """What a function returns for stand-ins of the given shapes and dtypes."""
    problem = f"could not infer the result of {function.__name__} from a call on small samples"
    if any(np.prod(shape, dtype=float) > _LARGEST_SAMPLE for shape, _ in inputs):
        raise ValueError(f"{problem}, as its whole axes are too long: pass {remedy}")
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            return function(*(sample(*each) for each in inputs))
    except Exception as error:
        raise ValueError(f"{problem}, which raised {error!r}: pass {remedy}") from error
