"""NumPy's API and JAX's sharding model, on Ray actors, for arrays of any size."""

from sharded.array import Array, Shard
from sharded.control import *
from sharded.files import *
from sharded.ops import methods as _methods
from sharded.ops.creation import *
from sharded.ops.einstein import *
from sharded.ops.elementwise import *
from sharded.ops.joining import *
from sharded.ops.nan_reductions import *
from sharded.ops.placement import *
from sharded.ops.products import *
from sharded.ops.reductions import *
from sharded.ops.scans import *
from sharded.ops.searching import *
from sharded.ops.sets import *
from sharded.ops.shapes import *
from sharded.ops.sorting import *
from sharded.ops.ufunc import *
from sharded.ops.ufuncs import *
from sharded.planner.plan import Plan
from sharded.sharding.mesh import Device, Mesh
from sharded.sharding.shardings import NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

__version__ = "0.1.0"
P = PartitionSpec
