"""NumPy's API and JAX's sharding model, on Ray actors, for arrays of any size."""

import sys as _sys
from types import ModuleType as _ModuleType

from sharded import fft as fft
from sharded import lib as lib
from sharded import linalg as linalg
from sharded import nn as nn
from sharded import random as random
from sharded import reduce_ops as reduce_ops
from sharded import signal as signal
from sharded import sparse as sparse
from sharded import special as special
from sharded import tree as tree
from sharded.advice.report import Advice, Suggestion
from sharded.advice.suggest import *
from sharded.array import Array, Shard
from sharded.control import *
from sharded.display import notebook as _notebook
from sharded.display.profile import *
from sharded.display.terminal import *
from sharded.files import *
from sharded.interop import array_api as _array_api
from sharded.interop import callers as _callers
from sharded.interop import einops_backend as _einops_backend
from sharded.interop import numpy_protocols as _numpy_protocols
from sharded.interop import pickled_names as _pickled_names
from sharded.interop.dtypes import *
from sharded.interop.xarray import handle as _xarray_handle
from sharded.lifetime import *
from sharded.linalg.fitting import polyfit
from sharded.ops import methods as _methods
from sharded.ops.base.elementwise import *
from sharded.ops.base.joining import *
from sharded.ops.base.shapes import *
from sharded.ops.base.ufunc_class import *
from sharded.ops.base.ufuncs import *
from sharded.ops.creation.arrays import *
from sharded.ops.creation.index_tricks import *
from sharded.ops.creation.ranges import *
from sharded.ops.creation.tapers import *
from sharded.ops.indexing.dynamic import *
from sharded.ops.indexing.indexing import *
from sharded.ops.manipulation.bits import *
from sharded.ops.manipulation.complex_views import *
from sharded.ops.manipulation.matrices import *
from sharded.ops.manipulation.memory import *
from sharded.ops.manipulation.padding import *
from sharded.ops.manipulation.rearranging import *
from sharded.ops.math.comparing import *
from sharded.ops.math.differences import *
from sharded.ops.math.einsum import *
from sharded.ops.math.products import *
from sharded.ops.math.windows import *
from sharded.ops.ordering.histograms import *
from sharded.ops.ordering.quantiles import *
from sharded.ops.ordering.searching import *
from sharded.ops.ordering.sets import *
from sharded.ops.ordering.sorting import *
from sharded.ops.placement import *
from sharded.ops.printing import *
from sharded.ops.reductions.reductions import *
from sharded.ops.reductions.scans import *
from sharded.ops.reductions.segments import *
from sharded.ops.reductions.skip_nan import *
from sharded.ops.reductions.statistics import *
from sharded.ops.user_functions.gufuncs import *
from sharded.ops.user_functions.mapping import *
from sharded.planner.explain.cost_model import ClusterModel
from sharded.planner.explain.report import Plan
from sharded.restoring import *
from sharded.runtime.backend import DataLostError
from sharded.sharding.mesh import Device, Mesh
from sharded.sharding.shardings import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding
from sharded.transforms import backward as _backward
from sharded.transforms.collectives import *
from sharded.transforms.control_flow import *
from sharded.transforms.custom import *
from sharded.transforms.derivatives import *
from sharded.transforms.jacobians import *
from sharded.transforms.jit import *
from sharded.transforms.manual import *
from sharded.transforms.rematerializing import *
from sharded.transforms.shapes import *
from sharded.transforms.vectorizing import *

__version__ = "0.1.0"
__array_api_version__ = _array_api.API_VERSION
__array_namespace_info__ = _array_api.NamespaceInfo
P = PartitionSpec
ndarray = Array

_SUBMODULES = ("fft", "linalg", "nn", "random", "reduce_ops", "signal", "sparse", "special", "tree")
__all__ = sorted(
    name
    for name, value in globals().items()
    if not name.startswith("_") and (name in _SUBMODULES or not isinstance(value, _ModuleType))
)
for _part in _array_api, _numpy_protocols, _pickled_names:  # they serve this namespace, so they cannot import it
    _part.install(_sys.modules[__name__])


def __dir__() -> list[str]:
    return [*__all__, "__array_api_version__", "__array_namespace_info__", "__version__"]
