"""Types that only the stubs use. No such module exists at run time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, TypeVarTuple, overload

from sharded.array import Array
from sharded.ops.base.operands import ArrayLike, DTypeLike
from sharded.ops.base.ufunc_class import ufunc

class SupportsArray(Protocol):
    def __array__(self) -> Any: ...

class Record(Protocol):
    """A named tuple."""

    @property
    def _fields(self) -> tuple[str, ...]: ...

Leaf: TypeAlias = SupportsArray | complex
Branch: TypeAlias = Sequence[Any] | Mapping[Any, Any] | None
ArrayTree: TypeAlias = Array | Sequence[ArrayTree] | Mapping[Any, ArrayTree] | None

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Key = TypeVar("Key")
AnyLeaf = TypeVar("AnyLeaf", bound=Leaf)
Tree = TypeVar("Tree", bound=ArrayTree)
Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value", covariant=True)

class Gradient(Protocol):
    """A function whose result has the structure of its first argument."""

    @overload
    def __call__(self, x: Leaf, /, *args: Any, **kwargs: Any) -> Array: ...
    @overload
    def __call__(self, x: Tree, /, *args: Any, **kwargs: Any) -> Tree: ...
    @overload
    def __call__(self, x: Branch, /, *args: Any, **kwargs: Any) -> Any: ...

class ValueAndGradient(Protocol[Value]):
    @overload
    def __call__(self, x: Leaf, /, *args: Any, **kwargs: Any) -> tuple[Value, Array]: ...
    @overload
    def __call__(self, x: Tree, /, *args: Any, **kwargs: Any) -> tuple[Value, Tree]: ...
    @overload
    def __call__(self, x: Branch, /, *args: Any, **kwargs: Any) -> tuple[Value, Any]: ...

class OneOutputUfunc(ufunc):
    @overload  # type: ignore[override]
    def at(self, a: Array, indices: Any, b: ArrayLike = None, /, *, inplace: Literal[True] = True) -> None: ...
    @overload
    def at(self, a: ArrayLike, indices: Any, b: ArrayLike = None, /, *, inplace: Literal[False]) -> Array: ...
    @overload
    def at(self, a: ArrayLike, indices: Any, b: ArrayLike = None, /, *, inplace: bool) -> Array | None: ...

class UnaryUfunc(OneOutputUfunc):
    def __call__(
        self, x: ArrayLike, /, out: Any = None, *, where: ArrayLike = True, dtype: DTypeLike = None,
        casting: str = "same_kind", signature: Any = None, order: str | None = "K", subok: bool = True,
    ) -> Array: ...  # fmt: skip

class BinaryUfunc(OneOutputUfunc):
    def __call__(
        self, x1: ArrayLike, x2: ArrayLike, /, out: Any = None, *, where: ArrayLike = True, dtype: DTypeLike = None,
        casting: str = "same_kind", signature: Any = None, order: str | None = "K", subok: bool = True,
    ) -> Array: ...  # fmt: skip
    def outer(self, A: ArrayLike, B: ArrayLike, /, **options: Any) -> Array: ...

class PairUfunc(ufunc):
    """One with two outputs."""

    def __call__(self, *args: ArrayLike, **options: Any) -> tuple[Array, Array]: ...
