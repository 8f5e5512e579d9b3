# Written by `python tests/stubs/write_stubs.py`: do not edit.
# mypy: disable-error-code="overload-overlap, override"

import builtins, numpy as np
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from ml_dtypes import bfloat16 as bfloat16
from numpy import (
    bool as bool, bool_ as bool_, bytes_ as bytes_, cdouble as cdouble, complex128 as complex128,
    complex64 as complex64, complexfloating as complexfloating, csingle as csingle, datetime64 as datetime64,
    double as double, dtype as dtype, e as e, errstate as errstate, euler_gamma as euler_gamma, float16 as float16,
    float32 as float32, float64 as float64, floating as floating, generic as generic, half as half, inexact as inexact,
    inf as inf, int16 as int16, int32 as int32, int64 as int64, int8 as int8, int_ as int_, integer as integer,
    intp as intp, nan as nan, newaxis as newaxis, number as number, pi as pi, promote_types as promote_types,
    signedinteger as signedinteger, single as single, str_ as str_, timedelta64 as timedelta64, uint as uint,
    uint16 as uint16, uint32 as uint32, uint64 as uint64, uint8 as uint8, uintp as uintp,
    unsignedinteger as unsignedinteger,
)
from sharded import (
    fft as fft, lib as lib, linalg as linalg, nn as nn, random as random, reduce_ops as reduce_ops, signal as signal,
    sparse as sparse, special as special, tree as tree,
)
from sharded.advice.report import Advice as Advice, Suggestion as Suggestion
from sharded.advice.suggest import suggest_shardings as suggest_shardings
from sharded.array import Array as Array, Shard as Shard
from sharded.control import (
    add_devices as add_devices, device_count as device_count, devices as devices, dry_run as dry_run,
    explain as explain, init as init, make_mesh as make_mesh, shutdown as shutdown, stats as stats,
)
from sharded.display.profile import profile as profile
from sharded.display.terminal import visualize_sharding as visualize_sharding
from sharded.files import load as load, save as save
from sharded.hints import AnyLeaf, Branch, Function, Gradient, Key, Leaf, Record, T, Tree, Ts, ValueAndGradient
from sharded.interop.array_api import NamespaceInfo
from sharded.interop.dtypes import (
    can_cast as can_cast, finfo as finfo, iinfo as iinfo, isdtype as isdtype, issubdtype as issubdtype,
    result_type as result_type,
)
from sharded.lifetime import live_arrays as live_arrays, scope as scope
from sharded.ops.base.elementwise import (
    angle as angle, around as around, astype as astype, clip as clip, fix as fix, iscomplex as iscomplex,
    iscomplexobj as iscomplexobj, isneginf as isneginf, isposinf as isposinf, isreal as isreal, isrealobj as isrealobj,
    nan_to_num as nan_to_num, piecewise as piecewise, polyval as polyval, round as round, select as select,
    sinc as sinc,
)
from sharded.ops.base.joining import (
    append as append, array_split as array_split, block as block, column_stack as column_stack, concat as concat,
    concatenate as concatenate, dsplit as dsplit, dstack as dstack, hsplit as hsplit, hstack as hstack, split as split,
    stack as stack, unstack as unstack, vsplit as vsplit, vstack as vstack,
)
from sharded.ops.base.operands import ArrayLike, Axes, DTypeLike
from sharded.ops.base.shapes import (
    broadcast_arrays as broadcast_arrays, broadcast_shapes as broadcast_shapes, collapse as collapse,
    expand_dims as expand_dims, flip as flip, fliplr as fliplr, flipud as flipud, imag as imag, isscalar as isscalar,
    matrix_transpose as matrix_transpose, moveaxis as moveaxis, ndim as ndim, permute_dims as permute_dims,
    real as real, rollaxis as rollaxis, rot90 as rot90, shape as shape, size as size, squeeze as squeeze,
    swapaxes as swapaxes, transpose as transpose,
)
from sharded.ops.base.ufunc_class import frompyfunc as frompyfunc, ufunc as ufunc
from sharded.ops.base.ufuncs import (
    abs as abs, absolute as absolute, acos as acos, acosh as acosh, add as add, arccos as arccos, arccosh as arccosh,
    arcsin as arcsin, arcsinh as arcsinh, arctan as arctan, arctan2 as arctan2, arctanh as arctanh, asin as asin,
    asinh as asinh, atan as atan, atan2 as atan2, atanh as atanh, bitwise_and as bitwise_and,
    bitwise_count as bitwise_count, bitwise_invert as bitwise_invert, bitwise_left_shift as bitwise_left_shift,
    bitwise_not as bitwise_not, bitwise_or as bitwise_or, bitwise_right_shift as bitwise_right_shift,
    bitwise_xor as bitwise_xor, cbrt as cbrt, ceil as ceil, conj as conj, conjugate as conjugate, copysign as copysign,
    cos as cos, cosh as cosh, deg2rad as deg2rad, degrees as degrees, divide as divide, divmod as divmod,
    equal as equal, exp as exp, exp2 as exp2, expm1 as expm1, fabs as fabs, float_power as float_power, floor as floor,
    floor_divide as floor_divide, fmax as fmax, fmin as fmin, fmod as fmod, frexp as frexp, gcd as gcd,
    greater as greater, greater_equal as greater_equal, heaviside as heaviside, hypot as hypot, invert as invert,
    isfinite as isfinite, isinf as isinf, isnan as isnan, isnat as isnat, lcm as lcm, ldexp as ldexp,
    left_shift as left_shift, less as less, less_equal as less_equal, log as log, log10 as log10, log1p as log1p,
    log2 as log2, logaddexp as logaddexp, logaddexp2 as logaddexp2, logical_and as logical_and,
    logical_not as logical_not, logical_or as logical_or, logical_xor as logical_xor, maximum as maximum,
    minimum as minimum, mod as mod, modf as modf, multiply as multiply, negative as negative, nextafter as nextafter,
    not_equal as not_equal, positive as positive, pow as pow, power as power, rad2deg as rad2deg, radians as radians,
    reciprocal as reciprocal, remainder as remainder, right_shift as right_shift, rint as rint, sign as sign,
    signbit as signbit, sin as sin, sinh as sinh, spacing as spacing, sqrt as sqrt, square as square,
    subtract as subtract, tan as tan, tanh as tanh, true_divide as true_divide, trunc as trunc,
)
from sharded.ops.creation.arrays import (
    ascontiguousarray as ascontiguousarray, asfortranarray as asfortranarray, copy as copy, empty_like as empty_like,
    from_dlpack as from_dlpack, frombuffer as frombuffer, fromiter as fromiter,
)
from sharded.ops.creation.index_tricks import (
    c_ as c_, index_exp as index_exp, mgrid as mgrid, ndindex as ndindex, ogrid as ogrid, r_ as r_, s_ as s_,
)
from sharded.ops.creation.ranges import geomspace as geomspace, ix_ as ix_, logspace as logspace, meshgrid as meshgrid
from sharded.ops.creation.tapers import (
    bartlett as bartlett, blackman as blackman, hamming as hamming, hanning as hanning, i0 as i0, kaiser as kaiser,
)
from sharded.ops.indexing.dynamic import (
    dynamic_index_in_dim as dynamic_index_in_dim, dynamic_slice as dynamic_slice,
    dynamic_slice_in_dim as dynamic_slice_in_dim, dynamic_update_index_in_dim as dynamic_update_index_in_dim,
    dynamic_update_slice as dynamic_update_slice, dynamic_update_slice_in_dim as dynamic_update_slice_in_dim,
)
from sharded.ops.indexing.indexing import (
    argwhere as argwhere, choose as choose, compress as compress, copyto as copyto, diagonal as diagonal,
    extract as extract, fill_diagonal as fill_diagonal, flatnonzero as flatnonzero, nonzero as nonzero, place as place,
    put as put, put_along_axis as put_along_axis, putmask as putmask, ravel_multi_index as ravel_multi_index,
    take as take, take_along_axis as take_along_axis, trace as trace, unravel_index as unravel_index,
)
from sharded.ops.manipulation.bits import packbits as packbits, unpackbits as unpackbits
from sharded.ops.manipulation.complex_views import view_as_complex as view_as_complex, view_as_real as view_as_real
from sharded.ops.manipulation.matrices import (
    diag as diag, diag_indices as diag_indices, diag_indices_from as diag_indices_from, diagflat as diagflat,
    eye as eye, identity as identity, tri as tri, tril as tril, tril_indices as tril_indices,
    tril_indices_from as tril_indices_from, triu as triu, triu_indices as triu_indices,
    triu_indices_from as triu_indices_from, vander as vander,
)
from sharded.ops.manipulation.memory import may_share_memory as may_share_memory, shares_memory as shares_memory
from sharded.ops.manipulation.padding import pad as pad
from sharded.ops.manipulation.rearranging import (
    delete as delete, insert as insert, resize as resize, roll as roll, tile as tile, trim_zeros as trim_zeros,
)
from sharded.ops.math.comparing import (
    allclose as allclose, array_equal as array_equal, array_equiv as array_equiv, isclose as isclose,
    real_if_close as real_if_close,
)
from sharded.ops.math.differences import diff as diff, ediff1d as ediff1d, trapezoid as trapezoid, unwrap as unwrap
from sharded.ops.math.einsum import einsum_path as einsum_path
from sharded.ops.math.products import (
    cross as cross, inner as inner, kron as kron, matvec as matvec, outer as outer, vdot as vdot, vecdot as vecdot,
    vecmat as vecmat,
)
from sharded.ops.math.windows import (
    convolve as convolve, correlate as correlate, sliding_window_view as sliding_window_view,
)
from sharded.ops.ordering.histograms import (
    histogram as histogram, histogram2d as histogram2d, histogram_bin_edges as histogram_bin_edges,
    histogramdd as histogramdd,
)
from sharded.ops.ordering.quantiles import median as median, nanmedian as nanmedian
from sharded.ops.ordering.searching import digitize as digitize, interp as interp, searchsorted as searchsorted
from sharded.ops.ordering.sets import (
    isin as isin, setdiff1d as setdiff1d, setxor1d as setxor1d, union1d as union1d, unique_all as unique_all,
    unique_counts as unique_counts, unique_inverse as unique_inverse, unique_values as unique_values,
)
from sharded.ops.ordering.sorting import (
    argpartition as argpartition, argsort as argsort, lexsort as lexsort, partition as partition, sort as sort,
    sort_complex as sort_complex, top_k as top_k,
)
from sharded.ops.placement import (
    make_array_from_callback as make_array_from_callback,
    make_array_from_single_device_arrays as make_array_from_single_device_arrays, set_mesh as set_mesh,
)
from sharded.ops.printing import array2string as array2string, array_repr as array_repr, array_str as array_str
from sharded.ops.reductions.reductions import (
    all as all, amax as amax, amin as amin, any as any, argmax as argmax, argmin as argmin,
    count_nonzero as count_nonzero, max as max, mean as mean, min as min, prod as prod, ptp as ptp, std as std,
    sum as sum, var as var,
)
from sharded.ops.reductions.scans import (
    cumprod as cumprod, cumsum as cumsum, cumulative_prod as cumulative_prod, cumulative_sum as cumulative_sum,
    nancumprod as nancumprod, nancumsum as nancumsum,
)
from sharded.ops.reductions.segments import (
    segment_max as segment_max, segment_mean as segment_mean, segment_min as segment_min, segment_prod as segment_prod,
    segment_sum as segment_sum,
)
from sharded.ops.reductions.skip_nan import (
    nanargmax as nanargmax, nanargmin as nanargmin, nanmax as nanmax, nanmean as nanmean, nanmin as nanmin,
    nanprod as nanprod, nanstd as nanstd, nansum as nansum, nanvar as nanvar,
)
from sharded.ops.reductions.statistics import corrcoef as corrcoef, cov as cov
from sharded.ops.user_functions.gufuncs import (
    apply_along_axis as apply_along_axis, apply_gufunc as apply_gufunc, apply_over_axes as apply_over_axes,
    vectorize as vectorize,
)
from sharded.ops.user_functions.mapping import map_blocks as map_blocks, map_overlap as map_overlap
from sharded.planner.explain.cost_model import ClusterModel as ClusterModel
from sharded.planner.explain.report import Plan as Plan
from sharded.restoring import load_tree as load_tree
from sharded.runtime.backend import DataLostError as DataLostError
from sharded.sharding.mesh import Device as Device, Mesh as Mesh
from sharded.sharding.shardings import (
    NamedSharding as NamedSharding, PartitionSpec as PartitionSpec, Sharding as Sharding,
    SingleDeviceSharding as SingleDeviceSharding,
)
from sharded.transforms.collectives import AxisName, axis_index as axis_index, axis_size as axis_size
from sharded.transforms.control_flow import (
    cond as cond, fori_loop as fori_loop, scan as scan, switch as switch, while_loop as while_loop,
)
from sharded.transforms.custom import custom_jvp as custom_jvp, custom_vjp as custom_vjp, linear_map as linear_map
from sharded.transforms.jacobians import hessian as hessian, jacfwd as jacfwd, jacrev as jacrev
from sharded.transforms.rematerializing import checkpoint as checkpoint, remat as remat
from sharded.transforms.shapes import ShapeDtypeStruct as ShapeDtypeStruct, eval_shape as eval_shape
from typing import Any, Literal, overload

P = PartitionSpec
@overload
def all_gather(x: Tree, axis_name: AxisName, *, axis_index_groups: None = None, axis: int = 0, tiled: builtins.bool = False, to: str = 'varying') -> Tree:
    """Every instance's `x`, stacked along a new `axis`, or concatenated along it if `tiled`.

    As in JAX, the result counts as varying. With `to="invarying"` it is one value that the instances share.
    """
@overload
def all_gather(x: Any, axis_name: AxisName, *, axis_index_groups: None = None, axis: int = 0, tiled: builtins.bool = False, to: str = 'varying') -> Any: ...
@overload
def all_to_all(x: Tree, axis_name: AxisName, split_axis: int, concat_axis: int, *, axis_index_groups: None = None, tiled: builtins.bool = False) -> Tree:
    """Sends part `j` of `split_axis` to instance `j`, which joins what it receives along `concat_axis`."""
@overload
def all_to_all(x: Any, axis_name: AxisName, split_axis: int, concat_axis: int, *, axis_index_groups: None = None, tiled: builtins.bool = False) -> Any: ...
def arange(start: Any = None, stop: Any = None, step: Any = None, dtype: DTypeLike = None, *, device: Any = None, like: Any = None, out_sharding: Any = None) -> Array:
    """Evenly spaced values from `start` up to `stop`, with the very length and values that NumPy gives."""
def array(object: ArrayLike, dtype: DTypeLike = None, *, copy: builtins.bool | None = True, order: str | None = 'K', subok: builtins.bool = False, ndmin: int = 0, like: Any = None, device: Any = None, out_sharding: Any = None) -> Array:
    """An array with the given data. Host data is always copied, and so is a source unless `copy` is None."""
def asanyarray(a: ArrayLike, dtype: DTypeLike = None, order: str | None = None, *, device: Any = None, copy: builtins.bool | None = None, like: Any = None, out_sharding: Any = None) -> Array:
    """The array itself if it is already as requested, and otherwise a new one.

    A source, such as a Dask or Zarr array, an h5py dataset or any object with a shape, a dtype and slicing, is read
    by the devices when its values are needed. With `copy=True` they read it now.
    """
def asarray(a: ArrayLike, dtype: DTypeLike = None, order: str | None = None, *, device: Any = None, copy: builtins.bool | None = None, like: Any = None, out_sharding: Any = None) -> Array:
    """The array itself if it is already as requested, and otherwise a new one.

    A source, such as a Dask or Zarr array, an h5py dataset or any object with a shape, a dtype and slicing, is read
    by the devices when its values are needed. With `copy=True` they read it now.
    """
@overload
def atleast_1d(ary: ArrayLike, /) -> Array:
    """Each array with one axis or more."""
@overload
def atleast_1d(*arys: ArrayLike) -> tuple[Array, ...]: ...
@overload
def atleast_2d(ary: ArrayLike, /) -> Array:
    """Each array with two axes or more. A vector becomes a row."""
@overload
def atleast_2d(*arys: ArrayLike) -> tuple[Array, ...]: ...
@overload
def atleast_3d(ary: ArrayLike, /) -> Array:
    """Each array with three axes or more: `(n,)` becomes `(1, n, 1)`, and `(m, n)` becomes `(m, n, 1)`."""
@overload
def atleast_3d(*arys: ArrayLike) -> tuple[Array, ...]: ...
@overload
def average(a: ArrayLike, axis: Axes = None, weights: ArrayLike = None, returned: Literal[False] = False, *, keepdims: builtins.bool = False) -> Array:
    """The weighted mean, and with `returned` the sum of the weights. A sum of zero raises when it is computed."""
@overload
def average(a: ArrayLike, axis: Axes = None, weights: ArrayLike = None, *, returned: Literal[True], keepdims: builtins.bool = False) -> tuple[Array, Array]: ...
@overload
def average(a: ArrayLike, axis: Axes = None, weights: ArrayLike = None, returned: builtins.bool = False, *, keepdims: builtins.bool = False) -> Any: ...
def bincount(x: ArrayLike, /, weights: ArrayLike = None, minlength: int = 0, *, length: int | None = None, out_sharding: Any = None) -> Array:
    """How often each non-negative integer occurs, or the sum of its weights.

    With `length`, as in JAX, nothing runs to find the size: larger values are dropped and negative ones count as 0.
    """
def block_until_ready(tree: T) -> T:
    """Computes all arrays of a tree, also those inside its other objects, in one run, and keeps them."""
def broadcast_to(array: ArrayLike, shape: Any, subok: builtins.bool = False, *, out_sharding: Any = None) -> Array:
    """A read-only view that repeats the array to fill a shape."""
def common_type(*arrays: Any) -> type[np.inexact]:
    """The floating-point type that can hold all the arrays."""
def compute(*arrays: *Ts) -> tuple[*Ts]:
    """Computes arrays in one run, which reads their shared inputs once, and returns them as a tuple."""
@overload
def device_get(tree: Array) -> np.ndarray:
    """The same tree with a NumPy copy of each array, whatever its size."""
@overload
def device_get(tree: Record) -> Any: ...
@overload
def device_get(tree: Mapping[Key, Array]) -> dict[Key, np.ndarray]: ...
@overload
def device_get(tree: list[Array]) -> list[np.ndarray]: ...
@overload
def device_get(tree: tuple[Array, ...]) -> tuple[np.ndarray, ...]: ...
@overload
def device_get(tree: Any) -> Any: ...
@overload
def device_put(x: Leaf, device: Any = None) -> Array:
    """A new array with the value of `x`, committed to a sharding, a `Device` or a `Mesh`.

    `x` may be a tree of arrays, with one target for all or a matching tree of them.
    """
@overload
def device_put(x: Tree, device: Any = None) -> Tree: ...
@overload
def device_put(x: Mapping[Key, Leaf], device: Any = None) -> dict[Key, Array]: ...
@overload
def device_put(x: list[AnyLeaf], device: Any = None) -> list[Array]: ...
@overload
def device_put(x: Branch, device: Any = None) -> Any: ...
def dot(a: ArrayLike, b: ArrayLike, out: Any = None, *, precision: Any = None, preferred_element_type: DTypeLike = None, out_sharding: Any = None) -> Array:
    """Sums over the last axis of `a` and the last but one of `b`, at full precision whatever `precision` asks."""
def einsum(*operands: Any, out: Any = None, dtype: DTypeLike = None, order: Any = 'K', casting: Any = 'safe', optimize: Any = True, precision: Any = None, preferred_element_type: DTypeLike = None, out_sharding: Any = None) -> Array:
    """Sums products over labelled axes. It always picks its own order of contraction, and has full precision."""
def empty(shape: Any, dtype: DTypeLike = None, order: str | None = 'C', *, device: Any = None, like: Any = None, out_sharding: Any = None) -> Array:
    """An array that is meant to be filled. It starts as zeros, which cost nothing."""
def fromfunction(function: Callable[..., T], shape: Any, *, dtype: DTypeLike = ..., like: Any = None, device: Any = None, **kwargs: Any) -> T:
    """Calls `function` once, on a sharded array of indices for each axis."""
def full(shape: Any, fill_value: ArrayLike, dtype: DTypeLike = None, order: str | None = 'C', *, device: Any = None, like: Any = None, out_sharding: Any = None) -> Array:
    """An array with `fill_value`, which broadcasts, everywhere."""
def full_like(a: ArrayLike, fill_value: ArrayLike, dtype: DTypeLike = None, order: str | None = 'K', subok: builtins.bool = True, shape: Any = None, *, device: Any = None, out_sharding: Any = None) -> Array:
    """An array of `fill_value` with the shape, dtype and sharding of `a`."""
@overload
def grad(fun: Callable[..., Any], argnums: Literal[0] = 0, has_aux: Literal[False] = False, holomorphic: builtins.bool = False, allow_int: builtins.bool = False) -> Gradient:
    """A function that gives the gradient of the scalar `fun(...)` by the arguments at `argnums`.

    Each gradient has its argument's structure, shape, dtype and sharding. With `has_aux`, `fun` returns
    `(value, aux)` and the result is `(gradient, aux)`. With `allow_int`, integer arguments get zeros.
    """
@overload
def grad(fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: builtins.bool = False, holomorphic: builtins.bool = False, allow_int: builtins.bool = False) -> Callable[..., Any]: ...
@overload
def gradient(f: ArrayLike, *varargs: ArrayLike, axis: int, edge_order: int = 1) -> Array:
    """Central differences along each axis, given scalar steps or coordinates. Several axes give a tuple."""
@overload
def gradient(f: ArrayLike, *varargs: ArrayLike, axis: Axes = None, edge_order: int = 1) -> Any: ...
@overload
def indices(dimensions: Any, dtype: DTypeLike = ..., sparse: Literal[False] = False, *, device: Any = None) -> Array:
    """The index of every element along each axis: stacked, or as a tuple of arrays that broadcast."""
@overload
def indices(dimensions: Any, dtype: DTypeLike = ..., *, sparse: Literal[True], device: Any = None) -> tuple[Array, ...]: ...
@overload
def indices(dimensions: Any, dtype: DTypeLike = ..., sparse: builtins.bool = False, *, device: Any = None) -> Any: ...
@overload
def intersect1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: builtins.bool = False, return_indices: Literal[False] = False) -> Array:
    """The values that are in both arrays, and on request where they first occur in each."""
@overload
def intersect1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: builtins.bool = False, *, return_indices: Literal[True]) -> tuple[Array, Array, Array]: ...
@overload
def intersect1d(ar1: ArrayLike, ar2: ArrayLike, assume_unique: builtins.bool = False, return_indices: builtins.bool = False) -> Any: ...
@overload
def jit(fun: Function, /, in_shardings: Any = None, out_shardings: Any = None, *, static_argnums: int | Sequence[int] | None = None, static_argnames: str | Iterable[str] | None = None, donate_argnums: int | Sequence[int] | None = None, donate_argnames: str | Iterable[str] | None = None, keep_unused: builtins.bool = False, device: Any = None, backend: str | None = None, inline: builtins.bool = False, compiler_options: dict[str, Any] | None = None, replay: builtins.bool = False) -> Function:
    """`fun`, with its arguments placed by `in_shardings` and its results by `out_shardings`.

    Every expression is fused whether or not it is inside `jit`, so `fun` simply runs at each call, and what it records
    is not cut into several runs. `in_shardings` skips the static arguments, `device` stands for both shardings, and
    donation only lowers the memory that `explain` estimates for accelerators. JAX's other options have no effect.

    With `replay`, `fun` is traced once for each signature: the structure, shapes, dtypes and shardings of its
    arguments, and the values of the static ones. Each call then computes the results at once, and runs none of its
    Python. Numbers that are passed may differ between calls, and random draws advance as they would without `replay`.
    """
@overload
def jit(fun: None = None, /, in_shardings: Any = None, out_shardings: Any = None, *, static_argnums: int | Sequence[int] | None = None, static_argnames: str | Iterable[str] | None = None, donate_argnums: int | Sequence[int] | None = None, donate_argnames: str | Iterable[str] | None = None, keep_unused: builtins.bool = False, device: Any = None, backend: str | None = None, inline: builtins.bool = False, compiler_options: dict[str, Any] | None = None, replay: builtins.bool = False) -> Callable[[Function], Function]: ...
@overload
def jvp(fun: Callable[..., T], primals: Sequence[Any], tangents: Sequence[Any], has_aux: Literal[False] = False) -> tuple[T, T]:
    """`fun(*primals)` and its derivative in the direction of `tangents`, then `aux` if `fun` returns one too."""
@overload
def jvp(fun: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: builtins.bool = False) -> tuple: ...
@overload
def linspace(start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: builtins.bool = True, retstep: Literal[False] = False, dtype: DTypeLike = None, axis: int = 0, *, device: Any = None) -> Array:
    """`num` evenly spaced samples between two values, or between two arrays along a new axis."""
@overload
def linspace(start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: builtins.bool = True, *, retstep: Literal[True], dtype: DTypeLike = None, axis: int = 0, device: Any = None) -> tuple[Array, Array]: ...
@overload
def linspace(start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: builtins.bool = True, retstep: builtins.bool = False, dtype: DTypeLike = None, axis: int = 0, *, device: Any = None) -> Any: ...
def matmul(x1: ArrayLike, x2: ArrayLike, /, out: Any = None, *, dtype: DTypeLike = None, casting: Any = 'same_kind', order: Any = 'K', axes: Any = None, precision: Any = None, preferred_element_type: DTypeLike = None, out_sharding: Any = None) -> Array:
    """The matrix product, `x1 @ x2`. It always has full precision, whatever `precision` asks."""
def nanpercentile(a: ArrayLike, q: ArrayLike, axis: Axes = None, out: Any = None, overwrite_input: builtins.bool = False, method: str = 'linear', keepdims: builtins.bool = False, *, weights: ArrayLike = None) -> Array:
    """The percentiles of the values that are not NaN."""
def nanquantile(a: ArrayLike, q: ArrayLike, axis: Axes = None, out: Any = None, overwrite_input: builtins.bool = False, method: str = 'linear', keepdims: builtins.bool = False, *, weights: ArrayLike = None) -> Array:
    """The quantiles of the values that are not NaN."""
ndarray = Array
def ones(shape: Any, dtype: DTypeLike = None, order: str | None = 'C', *, device: Any = None, like: Any = None, out_sharding: Any = None) -> Array:
    """An array of ones."""
def ones_like(a: ArrayLike, dtype: DTypeLike = None, order: str | None = 'K', subok: builtins.bool = True, shape: Any = None, *, device: Any = None, out_sharding: Any = None) -> Array:
    """An array of ones with the shape, dtype and sharding of `a`."""
def percentile(a: ArrayLike, q: ArrayLike, axis: Axes = None, out: Any = None, overwrite_input: builtins.bool = False, method: str = 'linear', keepdims: builtins.bool = False, *, weights: ArrayLike = None, out_sharding: Any = None) -> Array:
    """The exact percentiles, for `q` from 0 to 100, by any of NumPy's methods."""
@overload
def pmax(x: Tree, axis_name: AxisName, *, axis_index_groups: None = None) -> Tree:
    """The elementwise maximum of `x` over the instances along the named axes."""
@overload
def pmax(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any: ...
@overload
def pmean(x: Tree, axis_name: AxisName, *, axis_index_groups: None = None) -> Tree:
    """The mean of `x` over the instances along the named axes."""
@overload
def pmean(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any: ...
@overload
def pmin(x: Tree, axis_name: AxisName, *, axis_index_groups: None = None) -> Tree:
    """The elementwise minimum of `x` over the instances along the named axes."""
@overload
def pmin(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any: ...
@overload
def polyfit(x: ArrayLike, y: ArrayLike, deg: int, rcond: float | None = None, full: Literal[False] = False, w: ArrayLike = None, cov: Literal[False] = False) -> Array:
    """The coefficients, highest power first, of the polynomial that fits each column of `y` by least squares."""
@overload
def polyfit(x: ArrayLike, y: ArrayLike, deg: int, rcond: float | None = None, full: builtins.bool = False, w: ArrayLike = None, cov: builtins.bool | str = False) -> tuple[Array, ...]: ...
@overload
def ppermute(x: Tree, axis_name: AxisName, perm: Sequence[tuple[int, int]]) -> Tree:
    """Sends `x` from `source` to `destination` for each pair in `perm`. Instances that get nothing get zeros."""
@overload
def ppermute(x: Any, axis_name: AxisName, perm: Sequence[tuple[int, int]]) -> Any: ...
@overload
def psum(x: Tree, axis_name: AxisName, *, axis_index_groups: None = None) -> Tree:
    """The sum of `x`, which may be a tree, over the instances along the named axes. A Python number stays one."""
@overload
def psum(x: Any, axis_name: AxisName, *, axis_index_groups: None = None) -> Any: ...
@overload
def psum_scatter(x: Tree, axis_name: AxisName, *, scatter_dimension: int = 0, axis_index_groups: None = None, tiled: builtins.bool = False) -> Tree:
    """`psum`, of which each instance gets its own index along `scatter_dimension`, or its own slice if `tiled`."""
@overload
def psum_scatter(x: Any, axis_name: AxisName, *, scatter_dimension: int = 0, axis_index_groups: None = None, tiled: builtins.bool = False) -> Any: ...
@overload
def pvary(x: Tree, axis_name: AxisName) -> Tree:
    """A copy of a shared `x` for each instance, so that its gradient is each one's own and not their sum."""
@overload
def pvary(x: Any, axis_name: AxisName) -> Any: ...
def quantile(a: ArrayLike, q: ArrayLike, axis: Axes = None, out: Any = None, overwrite_input: builtins.bool = False, method: str = 'linear', keepdims: builtins.bool = False, *, weights: ArrayLike = None) -> Array:
    """The exact quantiles, for `q` from 0 to 1, by any of NumPy's methods."""
def ravel(a: ArrayLike, order: str | None = 'C', *, out_sharding: Any = None) -> Array:
    """The elements along one axis: a view if the array is contiguous in that order, and otherwise a copy."""
def repeat(a: ArrayLike, repeats: ArrayLike, axis: int | None = None, *, total_repeat_length: int | None = None, out_sharding: Any = None) -> Array:
    """Repeats each element. With `total_repeat_length`, the result is cut short or ends with the last element."""
def reshape(a: ArrayLike, /, shape: Any, order: str | None = 'C', *, copy: builtins.bool | None = None, out_sharding: Any = None) -> Array:
    """The same elements in a new shape, in which one length may be -1. It is a view wherever NumPy's would be."""
@overload
def reshard(xs: Leaf, out_shardings: Any) -> Array:
    """The same arrays with other shardings. A bare `PartitionSpec` is on the mesh of `set_mesh`, or else their own."""
@overload
def reshard(xs: Tree, out_shardings: Any) -> Tree: ...
@overload
def reshard(xs: Mapping[Key, Leaf], out_shardings: Any) -> dict[Key, Array]: ...
@overload
def reshard(xs: list[AnyLeaf], out_shardings: Any) -> list[Array]: ...
@overload
def reshard(xs: Branch, out_shardings: Any) -> Any: ...
@overload
def scale_gradient(x: Tree, scale: ArrayLike) -> Tree:
    """The same values, with their derivatives multiplied by `scale`. `x` may be a tree."""
@overload
def scale_gradient(x: Any, scale: ArrayLike) -> Any: ...
@overload
def shard_map(f: Callable[..., T], /, mesh: Mesh | None = None, in_specs: Any = None, out_specs: Any = None, *, axis_names: Collection[str] = ..., check_vma: builtins.bool = True, check_rep: builtins.bool | None = None) -> Callable[..., T]:
    """A function that applies `f` to each device's shards, and joins the results. Without `f`, a decorator.

    Args:
        mesh: By default, the one of `sh.set_mesh`.
        in_specs: How the arguments are split: a `PartitionSpec` for all, or a tuple with one or a tree for each.
            By default, as they already are. An entry of None passes its argument on unchanged.
        out_specs: How the results are joined. A result must be the same along mesh axes that its spec omits.
        axis_names: The mesh axes to map; by default all. Along the others, `f` sees global arrays.
        check_vma: Whether to prove that results are the same where `out_specs` says so, and to sum gradients
            taken inside `f` over the axes on which their argument is shared. `check_rep` is another name for it.
    """
@overload
def shard_map(f: Callable[..., Any] | None = None, /, mesh: Mesh | None = None, in_specs: Any = None, out_specs: Any = None, *, axis_names: Collection[str] = ..., check_vma: builtins.bool = True, check_rep: builtins.bool | None = None) -> Callable[..., Any]: ...
@overload
def stop_gradient(x: Tree) -> Tree:
    """The same values, which every derivative takes for constants. `x` may be a tree."""
@overload
def stop_gradient(x: Any) -> Any: ...
def tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2, *, out_sharding: Any = None) -> Array:
    """Sums over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes."""
@overload
def unique(ar: ArrayLike, return_index: Literal[False] = False, return_inverse: Literal[False] = False, return_counts: Literal[False] = False, axis: int | None = None, *, equal_nan: builtins.bool = True, sorted: builtins.bool = True) -> Array:
    """The distinct elements, always sorted; or the distinct slices along `axis`, each of which must fit a device."""
@overload
def unique(ar: ArrayLike, return_index: Literal[True], return_inverse: builtins.bool = False, return_counts: builtins.bool = False, axis: int | None = None, *, equal_nan: builtins.bool = True, sorted: builtins.bool = True) -> tuple[Array, ...]: ...
@overload
def unique(ar: ArrayLike, return_index: builtins.bool = False, *, return_inverse: Literal[True], return_counts: builtins.bool = False, axis: int | None = None, equal_nan: builtins.bool = True, sorted: builtins.bool = True) -> tuple[Array, ...]: ...
@overload
def unique(ar: ArrayLike, return_index: builtins.bool = False, return_inverse: builtins.bool = False, *, return_counts: Literal[True], axis: int | None = None, equal_nan: builtins.bool = True, sorted: builtins.bool = True) -> tuple[Array, ...]: ...
@overload
def unique(ar: ArrayLike, return_index: builtins.bool = False, return_inverse: builtins.bool = False, return_counts: builtins.bool = False, axis: int | None = None, *, equal_nan: builtins.bool = True, sorted: builtins.bool = True) -> Any: ...
@overload
def value_and_grad(fun: Callable[..., Any], argnums: Literal[0] = 0, has_aux: Literal[False] = False, holomorphic: builtins.bool = False, allow_int: builtins.bool = False) -> ValueAndGradient[Array]:
    """A function that gives the scalar `fun(...)` and its gradient: `((value, aux), gradient)` with `has_aux`."""
@overload
def value_and_grad(fun: Callable[..., Any], argnums: Literal[0] = 0, *, has_aux: Literal[True], holomorphic: builtins.bool = False, allow_int: builtins.bool = False) -> ValueAndGradient[tuple[Array, Any]]: ...
@overload
def value_and_grad(fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: builtins.bool = False, holomorphic: builtins.bool = False, allow_int: builtins.bool = False) -> Callable[..., tuple[Any, Any]]: ...
@overload
def vjp(fun: Callable[..., T], *primals: Any, has_aux: Literal[False] = False) -> tuple[T, Callable[..., tuple[Any, ...]]]:
    """`fun(*primals)`, a function from its cotangent to a tuple of theirs, then `aux` if `fun` returns one too."""
@overload
def vjp(fun: Callable[..., Any], *primals: Any, has_aux: builtins.bool = False) -> tuple: ...
def vmap(fun: Callable[..., T], in_axes: Any = 0, out_axes: Any = 0, axis_name: Hashable | None = None, axis_size: int | None = None, spmd_axis_name: Any = None) -> Callable[..., T]:
    """A function that maps `fun` over an axis of its arguments, calling it only once.

    Args:
        in_axes: The axis to map, or None for an argument that all examples share: one for all positional
            arguments, or a tuple with an entry or a tree for each. Keyword arguments are mapped along axis 0.
        out_axes: Where that axis goes in the results, in the same form.
        axis_name: A name by which `psum` and the other collectives reach across the examples.
        axis_size: Their number, needed only if no argument is mapped.
        spmd_axis_name: Ignored, since the mapped axis keeps the sharding that it has.
    """
@overload
def where(condition: ArrayLike, /) -> tuple[Array, ...]:
    """`x` where the condition holds, and `y` elsewhere. With neither, the indices where it holds."""
@overload
def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /) -> Array: ...
@overload
def with_sharding_constraint(x: Leaf, shardings: Any) -> Array:
    """As `reshard`: shardings are always explicit here, so a constraint is met at once."""
@overload
def with_sharding_constraint(x: Tree, shardings: Any) -> Tree: ...
@overload
def with_sharding_constraint(x: Mapping[Key, Leaf], shardings: Any) -> dict[Key, Array]: ...
@overload
def with_sharding_constraint(x: list[AnyLeaf], shardings: Any) -> list[Array]: ...
@overload
def with_sharding_constraint(x: Branch, shardings: Any) -> Any: ...
def zeros(shape: Any, dtype: DTypeLike = None, order: str | None = 'C', *, device: Any = None, like: Any = None, out_sharding: Any = None) -> Array:
    """An array of zeros."""
def zeros_like(a: ArrayLike, dtype: DTypeLike = None, order: str | None = 'K', subok: builtins.bool = True, shape: Any = None, *, device: Any = None, out_sharding: Any = None) -> Array:
    """An array of zeros with the shape, dtype and sharding of `a`."""
__version__: str
__array_api_version__: str
__array_namespace_info__ = NamespaceInfo

__all__ = [
    'Advice', 'Array', 'ClusterModel', 'DataLostError', 'Device', 'Mesh', 'NamedSharding', 'P', 'PartitionSpec',
    'Plan', 'ShapeDtypeStruct', 'Shard', 'Sharding', 'SingleDeviceSharding', 'Suggestion', 'abs', 'absolute', 'acos',
    'acosh', 'add', 'add_devices', 'all', 'all_gather', 'all_to_all', 'allclose', 'amax', 'amin', 'angle', 'any',
    'append', 'apply_along_axis', 'apply_gufunc', 'apply_over_axes', 'arange', 'arccos', 'arccosh', 'arcsin',
    'arcsinh', 'arctan', 'arctan2', 'arctanh', 'argmax', 'argmin', 'argpartition', 'argsort', 'argwhere', 'around',
    'array', 'array2string', 'array_equal', 'array_equiv', 'array_repr', 'array_split', 'array_str', 'asanyarray',
    'asarray', 'ascontiguousarray', 'asfortranarray', 'asin', 'asinh', 'astype', 'atan', 'atan2', 'atanh',
    'atleast_1d', 'atleast_2d', 'atleast_3d', 'average', 'axis_index', 'axis_size', 'bartlett', 'bfloat16', 'bincount',
    'bitwise_and', 'bitwise_count', 'bitwise_invert', 'bitwise_left_shift', 'bitwise_not', 'bitwise_or',
    'bitwise_right_shift', 'bitwise_xor', 'blackman', 'block', 'block_until_ready', 'bool', 'bool_',
    'broadcast_arrays', 'broadcast_shapes', 'broadcast_to', 'bytes_', 'c_', 'can_cast', 'cbrt', 'cdouble', 'ceil',
    'checkpoint', 'choose', 'clip', 'collapse', 'column_stack', 'common_type', 'complex128', 'complex64',
    'complexfloating', 'compress', 'compute', 'concat', 'concatenate', 'cond', 'conj', 'conjugate', 'convolve', 'copy',
    'copysign', 'copyto', 'corrcoef', 'correlate', 'cos', 'cosh', 'count_nonzero', 'cov', 'cross', 'csingle',
    'cumprod', 'cumsum', 'cumulative_prod', 'cumulative_sum', 'custom_jvp', 'custom_vjp', 'datetime64', 'deg2rad',
    'degrees', 'delete', 'device_count', 'device_get', 'device_put', 'devices', 'diag', 'diag_indices',
    'diag_indices_from', 'diagflat', 'diagonal', 'diff', 'digitize', 'divide', 'divmod', 'dot', 'double', 'dry_run',
    'dsplit', 'dstack', 'dtype', 'dynamic_index_in_dim', 'dynamic_slice', 'dynamic_slice_in_dim',
    'dynamic_update_index_in_dim', 'dynamic_update_slice', 'dynamic_update_slice_in_dim', 'e', 'ediff1d', 'einsum',
    'einsum_path', 'empty', 'empty_like', 'equal', 'errstate', 'euler_gamma', 'eval_shape', 'exp', 'exp2',
    'expand_dims', 'explain', 'expm1', 'extract', 'eye', 'fabs', 'fft', 'fill_diagonal', 'finfo', 'fix', 'flatnonzero',
    'flip', 'fliplr', 'flipud', 'float16', 'float32', 'float64', 'float_power', 'floating', 'floor', 'floor_divide',
    'fmax', 'fmin', 'fmod', 'fori_loop', 'frexp', 'from_dlpack', 'frombuffer', 'fromfunction', 'fromiter',
    'frompyfunc', 'full', 'full_like', 'gcd', 'generic', 'geomspace', 'grad', 'gradient', 'greater', 'greater_equal',
    'half', 'hamming', 'hanning', 'heaviside', 'hessian', 'histogram', 'histogram2d', 'histogram_bin_edges',
    'histogramdd', 'hsplit', 'hstack', 'hypot', 'i0', 'identity', 'iinfo', 'imag', 'index_exp', 'indices', 'inexact',
    'inf', 'init', 'inner', 'insert', 'int16', 'int32', 'int64', 'int8', 'int_', 'integer', 'interp', 'intersect1d',
    'intp', 'invert', 'isclose', 'iscomplex', 'iscomplexobj', 'isdtype', 'isfinite', 'isin', 'isinf', 'isnan', 'isnat',
    'isneginf', 'isposinf', 'isreal', 'isrealobj', 'isscalar', 'issubdtype', 'ix_', 'jacfwd', 'jacrev', 'jit', 'jvp',
    'kaiser', 'kron', 'lcm', 'ldexp', 'left_shift', 'less', 'less_equal', 'lexsort', 'linalg', 'linear_map',
    'linspace', 'live_arrays', 'load', 'load_tree', 'log', 'log10', 'log1p', 'log2', 'logaddexp', 'logaddexp2',
    'logical_and', 'logical_not', 'logical_or', 'logical_xor', 'logspace', 'make_array_from_callback',
    'make_array_from_single_device_arrays', 'make_mesh', 'map_blocks', 'map_overlap', 'matmul', 'matrix_transpose',
    'matvec', 'max', 'maximum', 'may_share_memory', 'mean', 'median', 'meshgrid', 'mgrid', 'min', 'minimum', 'mod',
    'modf', 'moveaxis', 'multiply', 'nan', 'nan_to_num', 'nanargmax', 'nanargmin', 'nancumprod', 'nancumsum', 'nanmax',
    'nanmean', 'nanmedian', 'nanmin', 'nanpercentile', 'nanprod', 'nanquantile', 'nanstd', 'nansum', 'nanvar',
    'ndarray', 'ndim', 'ndindex', 'negative', 'newaxis', 'nextafter', 'nn', 'nonzero', 'not_equal', 'number', 'ogrid',
    'ones', 'ones_like', 'outer', 'packbits', 'pad', 'partition', 'percentile', 'permute_dims', 'pi', 'piecewise',
    'place', 'pmax', 'pmean', 'pmin', 'polyfit', 'polyval', 'positive', 'pow', 'power', 'ppermute', 'prod', 'profile',
    'promote_types', 'psum', 'psum_scatter', 'ptp', 'put', 'put_along_axis', 'putmask', 'pvary', 'quantile', 'r_',
    'rad2deg', 'radians', 'random', 'ravel', 'ravel_multi_index', 'real', 'real_if_close', 'reciprocal', 'reduce_ops',
    'remainder', 'remat', 'repeat', 'reshape', 'reshard', 'resize', 'result_type', 'right_shift', 'rint', 'roll',
    'rollaxis', 'rot90', 'round', 's_', 'save', 'scale_gradient', 'scan', 'scope', 'searchsorted', 'segment_max',
    'segment_mean', 'segment_min', 'segment_prod', 'segment_sum', 'select', 'set_mesh', 'setdiff1d', 'setxor1d',
    'shape', 'shard_map', 'shares_memory', 'shutdown', 'sign', 'signal', 'signbit', 'signedinteger', 'sin', 'sinc',
    'single', 'sinh', 'size', 'sliding_window_view', 'sort', 'sort_complex', 'spacing', 'sparse', 'special', 'split',
    'sqrt', 'square', 'squeeze', 'stack', 'stats', 'std', 'stop_gradient', 'str_', 'subtract', 'suggest_shardings',
    'sum', 'swapaxes', 'switch', 'take', 'take_along_axis', 'tan', 'tanh', 'tensordot', 'tile', 'timedelta64', 'top_k',
    'trace', 'transpose', 'trapezoid', 'tree', 'tri', 'tril', 'tril_indices', 'tril_indices_from', 'trim_zeros',
    'triu', 'triu_indices', 'triu_indices_from', 'true_divide', 'trunc', 'ufunc', 'uint', 'uint16', 'uint32', 'uint64',
    'uint8', 'uintp', 'union1d', 'unique', 'unique_all', 'unique_counts', 'unique_inverse', 'unique_values',
    'unpackbits', 'unravel_index', 'unsignedinteger', 'unstack', 'unwrap', 'value_and_grad', 'vander', 'var', 'vdot',
    'vecdot', 'vecmat', 'vectorize', 'view_as_complex', 'view_as_real', 'visualize_sharding', 'vjp', 'vmap', 'vsplit',
    'vstack', 'where', 'while_loop', 'with_sharding_constraint', 'zeros', 'zeros_like',
]
