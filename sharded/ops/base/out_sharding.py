"""JAX's `out_sharding` keyword, for the functions that take it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from sharded.array import Array, is_abstract, node_of, wrap
from sharded.autodiff.axes import open_axes
from sharded.graph import build
from sharded.graph.build import placed
from sharded.ops.base.operands import new_placement
from sharded.sharding.shardings import NamedSharding, PartitionSpec, current_mesh

Function = TypeVar("Function", bound=Callable[..., Any])


def resolved(target: Any, x: Any) -> Any:
    """Without `set_mesh`, a bare `PartitionSpec` is on the mesh that the array is on."""
    if isinstance(target, PartitionSpec) and current_mesh() is None and isinstance(x, Array):
        return NamedSharding(node_of(x).placement.mesh, target)
    return target


def takes_out_sharding(function: Function) -> Function:
    """Adds the keyword. The result is made where it is wanted, so a product is scattered and not first shared."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def sharding_result(*args: Any, out_sharding: Any = None, **options: Any) -> Any:
        if out_sharding is None:
            return function(*args, **options)
        if options.get("device") is not None or options.get("out") is not None:
            raise ValueError(f"{function.__name__}() takes out_sharding in place of device or out, not with it")
        if "device" in signature.parameters:
            return function(*args, **options | {"device": out_sharding})
        result = function(*args, **options)
        node = node_of(result)
        placement = new_placement(node.shape, node.dtype, resolved(out_sharding, result))
        return wrap((build.pin if is_abstract(node) and open_axes() else placed)(node, placement))

    keyword = inspect.Parameter("out_sharding", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), keyword], key=lambda parameter: parameter.kind)
    vars(sharding_result)["__signature__"] = signature.replace(parameters=parameters)
    return cast(Function, sharding_result)
