"""sharded and its peers behind one interface. Each uses every core, unless its name says otherwise."""

import os

import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
SPLIT_ABOVE = 1 << 20


class Numpy:
    xp = np

    def put(self, value):
        return value

    def compile(self, function):
        return lambda *arrays: function(self.xp, *arrays)

    def wait(self, array):
        return array

    def is_computed(self, array):
        return True


class Dask(Numpy):
    """The threaded scheduler."""

    chunks_per_core = 1

    def __init__(self):
        import dask.array
        import threadpoolctl

        threadpoolctl.threadpool_limits(1)
        self.xp = dask.array

    def put(self, value):
        rows = max(1, len(value) // (self.chunks_per_core * CORES)) if value.nbytes > SPLIT_ABOVE else -1
        return self.wait(self.xp.from_array(value, chunks=(rows,) + (-1,) * (value.ndim - 1), name=False))

    def wait(self, array):
        return array.persist()


class DaskFine(Dask):
    chunks_per_core = 8


class DaskCluster(Dask):
    """A worker process for each core: the peer that, like Ray actors, can span machines."""

    def __init__(self):
        import distributed

        super().__init__()
        self.block = distributed.wait
        self.client = distributed.Client(
            n_workers=CORES, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        )

    def wait(self, array):
        array = array.persist()
        self.block(array)
        return array


class Jax(Numpy):
    """XLA under jit, on one device."""

    devices = 1

    def __init__(self):
        import jax

        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_num_cpu_devices", self.devices)
        self.library, self.xp = jax, jax.numpy
        self.mesh = jax.sharding.Mesh(jax.devices(), ("x",))

    def put(self, value):
        spec = self.library.P("x") if value.nbytes > SPLIT_ABOVE else self.library.P()
        return self.library.device_put(value, self.library.NamedSharding(self.mesh, spec))

    def compile(self, function):
        return self.library.jit(super().compile(function))

    def wait(self, array):
        return array.block_until_ready()


class JaxMesh(Jax):
    devices = CORES


class Sharded(Jax):
    """Ray actors. Arrays are placed just as in JAX, and nothing needs compiling by hand."""

    backend = "ray"
    devices = CORES
    compile = Numpy.compile

    def __init__(self):
        import sharded

        sharded.init(devices=self.devices, backend=self.backend)
        self.library = self.xp = sharded
        self.mesh = sharded.make_mesh((self.devices,), ("x",))

    def is_computed(self, array):
        return not self.xp.explain(array).stages


class ShardedLocal(Sharded):
    backend = "local"


class ShardedOne(Sharded):
    devices = 1


PEERS = {
    "numpy": Numpy,
    "dask": Dask,
    "dask-fine": DaskFine,
    "dask-cluster": DaskCluster,
    "jax": Jax,
    "jax-mesh": JaxMesh,
}
ENGINES = {**PEERS, "sharded": Sharded, "sharded-local": ShardedLocal, "sharded-1": ShardedOne}
