# Written by `python tests/stubs/write_stubs.py`: do not edit.
# mypy: disable-error-code="overload-overlap, override"

import numpy as np
from collections.abc import Callable, Collection, Iterator
from sharded.array import Array
from sharded.kernels.ordering.lookups import Side
from sharded.lifetime import scope as _scope
from sharded.ops.base.operands import ArrayLike, Axes, DTypeLike
from sharded.ops.base.strides import Strides
from sharded.ops.indexing.at import At
from sharded.ops.indexing.flat import Flat
from sharded.ops.manipulation.memory import Flags
from sharded.ops.ordering.sorting import Fields
from types import ModuleType
from typing import Any, overload

class AttachedMembers:
    @property
    def T(self) -> Array:
        """A view with the axes reversed."""
    def __abs__(self) -> Array: ...
    def __add__(self, other: ArrayLike, /) -> Array: ...
    def __and__(self, other: ArrayLike, /) -> Array: ...
    def __array_function__(self, function: Callable[..., Any], types: Collection[type], args: tuple[Any, ...], options: dict[str, Any]) -> Any: ...
    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType: ...
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any: ...
    def __ceil__(self) -> int: ...
    def __contains__(self, value: Any) -> bool: ...
    def __copy__(self) -> Array: ...
    def __deepcopy__(self, memo: object) -> Array: ...
    def __delitem__(self, key: Any) -> None: ...
    def __divmod__(self, other: ArrayLike, /) -> tuple[Array, Array]: ...
    def __dlpack__(self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None) -> Any:
        """Exports a copy in the driver's memory, within `gather_limit`."""
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __enter__(self) -> Array: ...
    def __eq__(self, other: ArrayLike, /) -> Array: ...
    def __exit__(self, *error: object) -> None: ...
    def __floor__(self) -> int: ...
    def __floordiv__(self, other: ArrayLike, /) -> Array: ...
    def __format__(self, spec: str) -> str: ...
    def __ge__(self, other: ArrayLike, /) -> Array: ...
    def __getitem__(self, key: Any) -> Array:
        """`x[key]`: a view for slices, a copy for arrays, and a value for one element."""
    def __gt__(self, other: ArrayLike, /) -> Array: ...
    def __iadd__(self, other: ArrayLike, /) -> Array: ...
    def __iand__(self, other: ArrayLike, /) -> Array: ...
    def __ifloordiv__(self, other: ArrayLike, /) -> Array: ...
    def __ilshift__(self, other: ArrayLike, /) -> Array: ...
    def __imatmul__(self, other: ArrayLike, /) -> Array: ...
    def __imod__(self, other: ArrayLike, /) -> Array: ...
    def __imul__(self, other: ArrayLike, /) -> Array: ...
    def __invert__(self) -> Array: ...
    def __ior__(self, other: ArrayLike, /) -> Array: ...
    def __ipow__(self, other: ArrayLike, /) -> Array: ...
    def __irshift__(self, other: ArrayLike, /) -> Array: ...
    def __isub__(self, other: ArrayLike, /) -> Array: ...
    def __iter__(self) -> Iterator[Array]: ...
    def __itruediv__(self, other: ArrayLike, /) -> Array: ...
    def __ixor__(self, other: ArrayLike, /) -> Array: ...
    def __le__(self, other: ArrayLike, /) -> Array: ...
    def __lshift__(self, other: ArrayLike, /) -> Array: ...
    def __lt__(self, other: ArrayLike, /) -> Array: ...
    def __matmul__(self, other: ArrayLike, /) -> Array: ...
    def __mod__(self, other: ArrayLike, /) -> Array: ...
    def __mul__(self, other: ArrayLike, /) -> Array: ...
    def __ne__(self, other: ArrayLike, /) -> Array: ...
    def __neg__(self) -> Array: ...
    def __new__(self, shape: Any, dtype: DTypeLike = ..., buffer: Any = None, offset: int = 0, strides: Any = None, order: Any = None) -> Array:
        """As `empty`, or a copy of what NumPy would see in `buffer`."""
    def __or__(self, other: ArrayLike, /) -> Array: ...
    def __pos__(self) -> Array: ...
    def __pow__(self, other: ArrayLike, /) -> Array: ...
    def __radd__(self, other: ArrayLike, /) -> Array: ...
    def __rand__(self, other: ArrayLike, /) -> Array: ...
    def __rdivmod__(self, other: ArrayLike, /) -> tuple[Array, Array]: ...
    def __reduce__(self) -> tuple[Any, ...]: ...
    def __repr__(self) -> str: ...
    def __rfloordiv__(self, other: ArrayLike, /) -> Array: ...
    def __rlshift__(self, other: ArrayLike, /) -> Array: ...
    def __rmatmul__(self, other: ArrayLike, /) -> Array: ...
    def __rmod__(self, other: ArrayLike, /) -> Array: ...
    def __rmul__(self, other: ArrayLike, /) -> Array: ...
    def __ror__(self, other: ArrayLike, /) -> Array: ...
    @overload
    def __round__(self, ndigits: int) -> Array: ...
    @overload
    def __round__(self, ndigits: None = None) -> Any: ...
    def __rpow__(self, other: ArrayLike, /) -> Array: ...
    def __rrshift__(self, other: ArrayLike, /) -> Array: ...
    def __rshift__(self, other: ArrayLike, /) -> Array: ...
    def __rsub__(self, other: ArrayLike, /) -> Array: ...
    def __rtruediv__(self, other: ArrayLike, /) -> Array: ...
    def __rxor__(self, other: ArrayLike, /) -> Array: ...
    def __setitem__(self, key: Any, value: Any) -> None:
        """`x[key] = value`. Where an index repeats, the last value stays."""
    def __str__(self) -> str: ...
    def __sub__(self, other: ArrayLike, /) -> Array: ...
    def __truediv__(self, other: ArrayLike, /) -> Array: ...
    def __trunc__(self) -> int: ...
    def __xor__(self, other: ArrayLike, /) -> Array: ...
    def _repr_html_(self) -> str: ...
    def _repr_inline_(self, max_width: int | None) -> str:
        """Without values, so that nothing runs."""
    def _repr_mimebundle_(self, **options: object) -> dict[str, str] | None:
        """A notebook also stores text, and would get it from `repr`, which computes. A terminal shows only text."""
    def _set_shape(self, shape: Any) -> None:
        """`x.shape = shape`."""
    def all(self, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: ArrayLike = True) -> Array:
        """Whether every element is true, over the given axes."""
    def any(self, axis: Axes = None, out: Any = None, keepdims: bool = False, *, where: ArrayLike = True) -> Array:
        """Whether some element is true, over the given axes."""
    def argmax(self, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Array:
        """The index of the first greatest element, along an axis or in the flattened array."""
    def argmin(self, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Array:
        """The index of the first least element, along an axis or in the flattened array."""
    def argpartition(self, kth: ArrayLike, axis: int | None = -1, kind: str = 'introselect', order: Fields = None) -> Array:
        """The indices that `partition` takes the elements from."""
    def argsort(self, axis: int | None = -1, kind: str | None = None, order: Fields = None, *, stable: bool | None = None, descending: bool = False) -> Array:
        """The indices that `sort` takes the elements from."""
    def astype(self, dtype: DTypeLike, order: str = 'K', casting: Any = 'unsafe', subok: bool = True, copy: bool = True, *, device: Any = None) -> Array:
        """The array converted to another dtype."""
    @property
    def at(self) -> At:
        """`x.at[index].set(value)` and its kin, which return a new array."""
    def backward(self, gradient: Any = None) -> None:
        """Sets `grad` on the arrays that require one and that this was made from, and releases the graph.

        An array that is not a real scalar needs a `gradient` of its own shape to start from.
        """
    @property
    def base(self) -> Array | None:
        """The array that this one is a view of, or None."""
    def choose(self, choices: ArrayLike, out: Any = None, mode: str = 'raise') -> Array:
        """Each element from the array among `choices` that the matching element of `a` names."""
    @property
    def chunks(self) -> tuple[tuple[int, ...], ...]:
        """The lengths of the declared chunks along each axis. An axis for which none are declared is one chunk."""
    def clip(self, min: ArrayLike = None, max: ArrayLike = None, out: Any = None, **options: Any) -> Array:
        """Limits the values to an interval. A bound of None is no bound."""
    def compress(self, condition: ArrayLike, axis: int | None = None, out: Any = None, **options: Any) -> Array:
        """The slices along an axis for which `condition` is true. It also takes `size` and `fill_value`."""
    def conj(self) -> Array:
        """The complex conjugate. A real array is its own."""
    def conjugate(self) -> Array:
        """The complex conjugate. A real array is its own."""
    def copy(self, order: str = 'C') -> Array:
        """An independent array, which shares its blocks with this one until either is written to."""
    def copy_to_host_async(self) -> None:
        """Starts computing the array, and does not wait for it."""
    def cumprod(self, axis: int | None = None, dtype: DTypeLike = None, out: Any = None) -> Array:
        """The running product along an axis, or of the flattened array."""
    def cumsum(self, axis: int | None = None, dtype: DTypeLike = None, out: Any = None) -> Array:
        """The running sum along an axis, or of the flattened array."""
    def delete(self) -> None:
        """Ends this array and its views. Arrays made from it stay valid; its blocks go once none of them needs them."""
    def delete_inputs(self, keep: Any = ...) -> Array:
        """Computes this array, and deletes all that it was made from, except `keep` and what that was made from.

        Of an array and its unchanged copies, the oldest that is still alive counts as the input.
        """
    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
        """A read-only view of a diagonal of two axes, which becomes the last axis."""
    def dot(self, b: ArrayLike, out: Any = None, *, precision: Any = None, preferred_element_type: DTypeLike = None, out_sharding: Any = None) -> Array:
        """Sums over the last axis of `a` and the last but one of `b`, at full precision whatever `precision` asks."""
    def fill(self, value: ArrayLike) -> None:
        """Sets every element to one value."""
    @property
    def flags(self) -> Flags:
        """What NumPy would say of its memory. `flags.writeable` can be set."""
    @property
    def flat(self) -> Flat:
        """The elements by their row-major position, to read, assign or iterate over."""
    @flat.setter
    def flat(self, value: ArrayLike) -> None: ...
    def flatten(self, order: str | None = 'C') -> Array:
        """A copy of the elements along one axis."""
    @property
    def grad(self) -> Array | Any:
        """The gradient that the latest `backward()` to reach this array gave it, or None."""
    @grad.setter
    def grad(self, gradient: Array | None) -> None: ...
    @property
    def imag(self) -> Array:
        """The imaginary part, as a view."""
    @imag.setter
    def imag(self, value: ArrayLike) -> None: ...
    def is_deleted(self) -> bool:
        """Whether it has been deleted, or its runtime has been shut down."""
    def item(self, *index: Any) -> Any:
        """One element as a Python scalar: the only one, or that at a row-major position or an index."""
    @property
    def mT(self) -> Array:
        """A view with the last two axes exchanged."""
    def max(self, axis: Axes = None, out: Any = None, keepdims: bool = False, initial: ArrayLike = ..., where: ArrayLike = True) -> Array:
        """The greatest element over the given axes. NaN propagates."""
    def mean(self, axis: Axes = None, dtype: DTypeLike = None, out: Any = None, keepdims: bool = False, *, where: ArrayLike = True) -> Array:
        """The arithmetic mean over the given axes."""
    def min(self, axis: Axes = None, out: Any = None, keepdims: bool = False, initial: ArrayLike = ..., where: ArrayLike = True) -> Array:
        """The least element over the given axes. NaN propagates."""
    def nonzero(self, *, size: int | None = None, fill_value: Any = None) -> tuple[Array, ...]:
        """The indices of the elements that are not zero, an array for each axis.

        With `size` there are that many, cut short or padded with `fill_value`: 0, a number, or one for each axis.
        """
    def on_device_size_in_bytes(self) -> int:
        """What its shards take on all devices together once it is computed, replicas included."""
    def partition(self, kth: ArrayLike, axis: int = -1, kind: str = 'introselect', order: Any = None) -> None:
        """Moves the `kth` elements to their sorted positions, in place."""
    def prod(self, axis: Axes = None, dtype: DTypeLike = None, out: Any = None, keepdims: bool = False, initial: ArrayLike = ..., where: ArrayLike = True) -> Array:
        """The product over the given axes."""
    def ptp(self, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Array:
        """The greatest element less the least, over the given axes."""
    def put(self, indices: ArrayLike, values: ArrayLike, mode: str = 'raise') -> None:
        """Writes values at row-major positions, in place."""
    def ravel(self, order: str | None = 'C', *, out_sharding: Any = None) -> Array:
        """The elements along one axis: a view if the array is contiguous in that order, and otherwise a copy."""
    @property
    def real(self) -> Array:
        """The real part, as a view."""
    @real.setter
    def real(self, value: ArrayLike) -> None: ...
    def rechunk(self, chunks: Any = 'auto') -> Array:
        """The same values with other declared chunks, given as to Dask. Nothing is moved."""
    def repeat(self, repeats: ArrayLike, axis: int | None = None, *, total_repeat_length: int | None = None, out_sharding: Any = None) -> Array:
        """Repeats each element. With `total_repeat_length`, the result is cut short or ends with the last element."""
    @property
    def requires_grad(self) -> bool:
        """Whether `backward()` can reach it. Set it on the arrays whose gradients are wanted."""
    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None: ...
    def reshape(self, *shape: Any, order: str = 'C', copy: bool | None = None, out_sharding: Any = None) -> Array:
        """The same elements in a new shape, given as a tuple or as separate lengths. A view where NumPy's is."""
    def round(self, decimals: int = 0, out: Any = None) -> Array:
        """Rounds to a number of decimal places, with halves going to the even neighbour."""
    @property
    def scope(self) -> _scope | None:
        """The scope that will delete it, or None."""
    def searchsorted(self, v: ArrayLike, side: Side = 'left', sorter: ArrayLike = None, *, method: str | None = None) -> Array:
        """Where `v` would go in the sorted `a`. The sizes choose the algorithm, whatever `method` asks."""
    def setflags(self, write: bool | None = None) -> None:
        """Allows or forbids writes."""
    def sort(self, axis: int | None = -1, kind: str | None = None, order: Any = None, *, stable: bool | None = None, descending: bool = False) -> Array:
        """A sorted copy, as in JAX. NumPy sorts in place, so it warns if the result is dropped."""
    def squeeze(self, axis: Axes = None) -> Array:
        """A view without the given axes of length 1, or without any."""
    def std(self, axis: Axes = None, dtype: DTypeLike = None, out: Any = None, ddof: float = 0, keepdims: bool = False, *, where: ArrayLike = True, mean: ArrayLike = ..., correction: float = ...) -> Array:
        """The standard deviation over the given axes."""
    @property
    def strides(self) -> Strides:
        """The strides that NumPy's array would have, in bytes."""
    def sum(self, axis: Axes = None, dtype: DTypeLike = None, out: Any = None, keepdims: bool = False, initial: ArrayLike = ..., where: ArrayLike = True) -> Array:
        """The sum over the given axes."""
    def swapaxes(self, axis1: int, axis2: int) -> Array:
        """A view with two axes exchanged."""
    def take(self, indices: ArrayLike, axis: int | None = None, out: Any = None, mode: str | None = 'raise', *, fill_value: Any = None, unique_indices: bool = False, indices_are_sorted: bool = False) -> Array:
        """The slices at `indices` along an axis. `mode` is "raise", "wrap", "clip", or "fill" with `fill_value`."""
    def to_device(self, device: Any, /, *, stream: Any = None) -> Array:
        """The array on a `Device`, a `Mesh`, a sharding or another array's `.device`: itself if it is there already."""
    def tobytes(self, order: Any = 'C') -> bytes:
        """The raw bytes of the elements, within `gather_limit`."""
    def tolist(self) -> Any:
        """The elements as nested lists of Python scalars, within `gather_limit`."""
    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike = None, out: Any = None) -> Array:
        """The sum along a diagonal of two axes."""
    def transpose(self, *axes: Any) -> Array:
        """A view with the axes in the given order, or reversed."""
    def var(self, axis: Axes = None, dtype: DTypeLike = None, out: Any = None, ddof: float = 0, keepdims: bool = False, *, where: ArrayLike = True, mean: ArrayLike = ..., correction: float = ...) -> Array:
        """The variance over the given axes, in one pass that stays accurate when the mean is large."""
    def view(self, dtype: DTypeLike = None, type: Any = None) -> Array:
        """The same bytes as another dtype. If the item size changes, so does the length of the last axis."""
