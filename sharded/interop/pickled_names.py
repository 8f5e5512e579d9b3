"""The names by which pickles refer to our functions and classes, which must outlast any move of a module.

New pickles name the public namespaces. Those of version 0.1.0 name the module that then defined each thing.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
import typing
from types import FunctionType, ModuleType
from typing import Any

from sharded.array import Array
from sharded.graph.sharding_rules import StaleArrayError
from sharded.interop.array_api import NamespaceInfo
from sharded.interop.pickling import restore
from sharded.linalg.eigen import EighResult, EigResult
from sharded.linalg.factors import QRResult
from sharded.linalg.singular import SVDResult
from sharded.linalg.systems import SlogdetResult
from sharded.ops.base.ufunc_class import from_numpy
from sharded.ops.ordering.sets import UniqueAllResult, UniqueCountsResult, UniqueInverseResult
from sharded.planner.explain.report import Collective, PlanStage, Traffic
from sharded.runtime.backend import DeviceLostError
from sharded.runtime.stats import Stats
from sharded.sharding.layout import Layout
from sharded.sharding.mesh import DeviceGroup, Fleet

UNLISTED: dict[str, Any] = dict(  # noqa: C408
    Collective=Collective, DeviceGroup=DeviceGroup, DeviceLostError=DeviceLostError, EigResult=EigResult,
    EighResult=EighResult, Fleet=Fleet, Layout=Layout, NamespaceInfo=NamespaceInfo, PlanStage=PlanStage,
    QRResult=QRResult, SVDResult=SVDResult, SlogdetResult=SlogdetResult, StaleArrayError=StaleArrayError, Stats=Stats,
    UniqueAllResult=UniqueAllResult, UniqueCountsResult=UniqueCountsResult, UniqueInverseResult=UniqueInverseResult,
    Traffic=Traffic, _from_numpy=from_numpy, _restore=restore,
)  # fmt: skip
"""What pickles name besides the public API. These become attributes of `sharded`, and the keys must never change."""

OLD_MODULES = {
    "": "array control files lifetime",
    "display": "profile terminal",
    "fft": "frequencies multidimensional one_dimensional",
    "graph": "placing",
    "interop": "array_api dtypes pickling",
    "kernels": "shipping",
    "linalg": "eigen factors fitting norms products singular systems",
    "ops": "at bits brackets comparing coordinates creation differences einstein elementwise gufuncs histograms "
    "indexing joining mapping matrices memory methods nan_reductions operands operators padding pairs placement "
    "printing products quantiles ranges rearranging reductions reinterpreting scans searching segments sets shapes "
    "sorting statistics subscripts tapers ufunc windows",
    "planner": "cluster plan",
    "random": "continuous discrete generator",
    "runtime": "backend stats",
    "sharding": "layout mesh shardings",
    "transforms": "backward collectives custom derivatives jacobians jit manual vectorizing",
}
"""The modules that the pickles of 0.1.0 name, by package. One that still exists must be imported with `sharded`."""


def _set_home(value: Any, namespace: ModuleType, name: str) -> None:
    if dataclasses.is_dataclass(value):  # its annotations are text, which is looked up in its module
        value.__annotations__ = typing.get_type_hints(value)
    value.__module__, value.__qualname__ = namespace.__name__, name


@functools.cache
def _helpers(package: str) -> dict[str, list[Any]]:
    """The functions and classes that the modules of a package define, by name."""
    found: dict[str, list[Any]] = {}
    for path in [path for path in list(sys.modules) if path.startswith(f"sharded.{package}.")]:
        for name, value in vars(sys.modules[path]).items():
            if isinstance(value, type | FunctionType) and value.__module__ == path:
                found.setdefault(name, []).append(value)
    return found


def _moved(root: ModuleType, module: str, package: str, name: str) -> Any:
    """What an old module held: a public thing, or else its package's only helper of that name, as closures need."""
    if not name.startswith("__"):
        for namespace in ([getattr(root, package)] if package in root.__all__ else []) + [root]:
            if name in namespace.__all__:
                return getattr(namespace, name)
        if value := UNLISTED.get(name, UNLISTED.get(f"_{name}")):
            return value
        if len(helpers := _helpers(package).get(name, [])) == 1:
            return helpers[0]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def install(root: ModuleType) -> None:
    """Gives each public function and class its public name, and lets the old modules answer for what they held."""
    for namespace in [*(getattr(root, name) for name in reversed(root._SUBMODULES)), root]:
        for name in namespace.__all__:
            value = getattr(namespace, name)
            is_ours = isinstance(value, type | FunctionType) and value.__module__.startswith("sharded.")
            if is_ours and value.__name__ == name and value is not Array:  # programs recognise arrays by module
                _set_home(value, namespace, name)
    for name, value in UNLISTED.items():
        setattr(root, name, value)
        _set_home(value, root, name)
    for package, modules in OLD_MODULES.items():
        for module in (".".join(filter(None, ["sharded", package, each])) for each in modules.split()):
            holder = sys.modules.setdefault(module, ModuleType(module))
            vars(holder)["__getattr__"] = functools.partial(_moved, root, module, package)
