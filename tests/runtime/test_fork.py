"""Forked children, and the errors that cross between processes."""

import importlib
import inspect
import pickle
import pkgutil

import pytest

import sharded as sh
from tests.runtime.drivers import plain_environment, succeed

PROGRAM = """
    import gc, multiprocessing, warnings
    import numpy as np
    import sharded as sh

    warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, of a fork with threads
    backend, folder = os.environ["BACKEND"], os.environ["FOLDER"]

    def files():
        return sorted(os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)

    def own(value):
        return float(sh.asarray(value).sum())

    def parents(_):
        return float(x.sum())

    with sh.init(2, backend=backend, memory_limit="2MiB", spill_dir=folder):
        x = sh.asarray(np.arange(2**20))
        pids, before = [device.pid for device in sh.devices()], files()
        if not (child := os.fork()):
            signal.alarm(60)
            if backend == "ray":
                with pytest.raises(RuntimeError, match="forked.*spawn"):
                    sh.init()
            with sh.init(2, backend="local", memory_limit="2MiB", spill_dir=folder):
                assert int(sh.arange(2**20).block_until_ready()[-1]) == 2**20 - 1
            del x
            gc.collect()
            sys.exit()  # through the parent's `with` and all its exit hooks
        assert os.waitpid(child, 0)[1] == 0
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.map_async(own, [[1, 2], sh.ones(4)]).get(60) == [3, 4]
            with pytest.raises(RuntimeError, match="forked"):
                pool.map_async(parents, [0]).get(60)
        with open(folder + ".log", "w+") as log:
            if not (child := os.fork()):
                os.dup2(log.fileno(), 2)
                os.kill(os.getpid(), signal.SIGTERM)  # as a pool ends its workers
                os._exit(0)
            assert os.waitpid(child, 0)[1] != 0 and os.path.getsize(log.name) == 0
        assert before and files() == before
        assert int(x.sum()) == 2**19 * (2**20 - 1) and [device.pid for device in sh.devices()] == pids
        if backend == "ray":
            os.kill(pids[0], signal.SIGKILL)
            assert int(x.max()) == 2**20 - 1
"""


@pytest.mark.parametrize("backend", ["local", "ray"])
def test_a_forked_child_has_its_own_devices_and_spares_its_parents(backend, tmp_path):
    succeed(PROGRAM, quietly=False, env=plain_environment(BACKEND=backend, FOLDER=str(tmp_path)))


def test_every_error_of_ours_can_be_pickled():
    names = [each.name for each in pkgutil.walk_packages(sh.__path__, "sharded.") if each.name != "sharded.__main__"]
    classes = {kind for name in names for _, kind in inspect.getmembers(importlib.import_module(name), inspect.isclass)}
    ours = [kind for kind in classes if issubclass(kind, BaseException) and kind.__module__.startswith("sharded")]
    assert sh.DataLostError in ours
    for kind in ours:
        parameters = inspect.signature(kind).parameters.values() if inspect.isfunction(kind.__init__) else ()
        error = kind(*(each.name for each in parameters if each.default is each.empty))
        error.add_note("a note")
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (kind, str(error), vars(error))
