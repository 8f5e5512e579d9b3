"""NumPy's older interface, `RandomState` and the global functions, as a table over our `Generator`."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, MutableSequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sharded.array import Array, node_of
from sharded.autodiff.axes import open_axes
from sharded.autodiff.bodies import STEP_NUMBERS
from sharded.ops.base.operands import ArrayLike, DTypeLike, is_sharded
from sharded.random.generator import Generator
from sharded.random.streams import parameter

_AS_IN_GENERATOR = """
    beta binomial bytes chisquare dirichlet exponential f gamma geometric gumbel hypergeometric laplace logistic
    lognormal logseries multinomial multivariate_normal negative_binomial noncentral_chisquare noncentral_f normal
    pareto poisson power random rayleigh standard_cauchy standard_exponential standard_gamma standard_normal
    standard_t triangular vonmises wald weibull zipf
"""
_ONLY_IN_GENERATOR = {"dtype", "method", "out"}
"""The parameters of those that the older functions lack."""
_STATE = "sharded-1"
"""Names the stream and the layout of a state, where NumPy's says "MT19937"."""


def _is_mapped(x: Array) -> bool:
    return any(axis.varies(node_of(x)) for axis in open_axes())


def _plain(result: Any, *arguments: Any) -> Any:
    """One number is Python's own, as in NumPy, unless it is from sharded parameters, mapped, placed or in a body."""
    if not isinstance(result, Array) or result.ndim or result.committed or STEP_NUMBERS.get() or _is_mapped(result):
        return result
    return (
        result if any(is_sharded(each) or (type(each) is tuple and not each) for each in arguments) else result.item()
    )


class RandomState:
    """A random number generator with the methods of NumPy's `RandomState`, and the stream of `default_rng(seed)`.

    The functions of `sh.random` that have the same names use one global instance. With no `size` they give a Python
    scalar, as NumPy's do.
    """

    def __init__(self, seed: Any = None) -> None:
        self._generator = Generator(seed)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Any]: ...

    def __repr__(self) -> str:
        return f"<sharded.random.RandomState after {self._generator._calls} calls>"

    def seed(self, seed: Any = None) -> None:
        """Starts the stream of `default_rng(seed)`."""
        self._generator._before_change()
        vars(self._generator).update(vars(Generator(seed)))

    def get_state(self, legacy: bool = True) -> Any:
        """What `set_state` needs to repeat the draws from here: a tuple, or a dict if not `legacy`."""
        key, calls = np.frombuffer(self._generator._key, "<u4").copy(), self._generator._calls
        if legacy:
            return _STATE, key, calls, 0, 0.0
        return {"bit_generator": _STATE, "state": {"key": key, "pos": calls}, "has_gauss": 0, "gauss": 0.0}

    def set_state(self, state: Any) -> None:
        """Returns to a state that `get_state` gave."""
        try:
            if isinstance(state, dict):
                state = state["bit_generator"], state["state"]["key"], state["state"]["pos"]
            name, key, calls = state[0], np.asarray(state[1], "<u4"), operator.index(state[2])
        except (LookupError, TypeError, ValueError, OverflowError):
            raise TypeError("state must be a tuple or a dict that get_state gave") from None
        if name != _STATE or key.shape != (8,) or calls < 0:
            raise ValueError(f"state must come from sharded's get_state ({_STATE!r}), but this is one of {name!r}")
        self._generator._before_change()
        self._generator._key, self._generator._calls = key.tobytes(), calls

    def rand(self, *shape: int, device: Any = None) -> Any:
        """Uniform in [0, 1), with a length for each axis."""
        return self.random(tuple(map(operator.index, shape)) or None, device=device)

    def randn(self, *shape: int, device: Any = None) -> Any:
        """Normal, with mean 0 and standard deviation 1, and a length for each axis."""
        return self.standard_normal(tuple(map(operator.index, shape)) or None, device=device)

    def random_sample(self, size: Any = None, *, device: Any = None) -> Any:
        """Uniform in [0, 1)."""
        return self.random(size, device=device)

    def uniform(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0, size: Any = None, *, device: Any = None) -> Any:
        """Uniform from `low` towards `high`, which may be the smaller."""
        return _plain(self._generator._between(low, high, size, device), low, high, size)

    def randint(
        self, low: ArrayLike, high: ArrayLike = None, size: Any = None, dtype: DTypeLike = int, *, device: Any = None
    ) -> Any:
        """Integers, uniform in [low, high). With one bound, from 0 up to that."""
        drawn = self._generator.integers(low, high, size, dtype, device=device)
        return _plain(drawn, low, high, size) if dtype is int or dtype is bool else drawn

    def random_integers(self, low: ArrayLike, high: ArrayLike = None, size: Any = None, *, device: Any = None) -> Any:
        """Integers, uniform in [low, high]. With one bound, from 1 up to that."""
        low, high = (1, low) if high is None else (low, high)
        return _plain(self._generator.integers(low, high, size, endpoint=True, device=device), low, high, size)

    def choice(
        self, a: ArrayLike, size: Any = None, replace: bool = True, p: ArrayLike = None, *, device: Any = None
    ) -> Any:
        """A sample of the elements of a vector, or of `arange(a)`, with probabilities `p`."""
        source = parameter(a, None)
        if source.ndim > 1:
            raise ValueError(f"a must be 1-dimensional, not of shape {source.shape}")
        if size is None and device is None and source.ndim and isinstance(source, np.ndarray):
            return source[int(self._generator.choice(len(source), None, replace, p))]
        return _plain(self._generator.choice(source, size, replace, p, device=device), a, size)

    def permutation(self, x: ArrayLike, *, device: Any = None) -> Array:
        """A copy of an array with its rows in random order; for an integer, of `arange(x)`."""
        return self._generator.permutation(x, device=device)

    def shuffle(self, x: Any) -> None:
        """Puts the rows of a sharded or NumPy array, or the items of a list, in random order, in place."""
        if isinstance(x, np.ndarray):
            x[...] = x[np.asarray(self.permutation(len(x)))]
        elif isinstance(x, MutableSequence):
            for at, item in enumerate([x[index] for index in self.permutation(len(x)).tolist()]):
                x[at] = item
        else:
            self._generator.shuffle(x)


def _described(function: Any, name: str, doc: str | None, signature: inspect.Signature) -> Any:
    function.__name__, function.__doc__, function.__signature__ = name, doc, signature
    return function


def _method(name: str) -> Callable[..., Any]:
    newer = getattr(Generator, name)
    kept = [each for each in inspect.signature(newer).parameters.values() if each.name not in _ONLY_IN_GENERATOR]
    signature = inspect.Signature(kept, return_annotation="Any")

    def method(self: RandomState, *args: Any, **options: Any) -> Any:
        given = signature.bind(self._generator, *args, **options).arguments
        return _plain(newer(**given), *given.values())

    method.__qualname__ = f"RandomState.{name}"
    return _described(method, name, newer.__doc__.partition(" Every `method`")[0], signature)


for _name in _AS_IN_GENERATOR.split():
    setattr(RandomState, _name, _method(_name))
_GLOBAL = RandomState()


def _function(name: str, method: str) -> Callable[..., Any]:
    bound = getattr(_GLOBAL, method)

    def function(*args: Any, **options: Any) -> Any:
        return bound(*args, **options)

    return _described(function, name, bound.__doc__, inspect.signature(bound))


FUNCTIONS = {
    **{name: _function(name, name) for name in vars(RandomState) if not name.startswith("_")},
    **{name: _function(name, "random_sample") for name in ("ranf", "sample")},
}
