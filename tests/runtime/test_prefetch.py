import threading

import numpy as np
import pytest

import sharded as sh
from sharded.runtime import scheduler
from tests.harness import assert_same, counted, normal
from tests.runtime.mortal_backend import OnNodesOfTwo

VALUE = normal(64, 64)


@pytest.fixture
def fetchers(monkeypatch):
    """The name of the thread that makes each fetch, on two nodes."""
    names = []

    class Watched(OnNodesOfTwo):
        def request(self, device, message):
            names.append(threading.current_thread().name)
            return super().request(device, message)

    monkeypatch.setattr(scheduler, "LocalBackend", Watched)
    sh.shutdown()
    with sh.init(4, backend="local", block_bytes=1024, split_above=0):
        yield names


@pytest.mark.parametrize("program", [lambda a: a + a.T, lambda a: a[::-1].cumsum(axis=1), lambda a: a * a[::-1]])
def test_all_but_the_first_block_is_fetched_ahead_and_none_twice(fetchers, program):
    result = program(sh.asarray(VALUE).block_until_ready())
    assert sh.explain(result).bytes_moved == counted(result.block_until_ready).bytes_moved > 0
    early = sum(name.startswith("sharded-prefetch") for name in fetchers)
    assert early >= len(fetchers) * 7 // 8
    assert_same(result, program(VALUE))


def test_sibling_reductions_take_no_more_calls_than_one(fetchers):
    x = sh.device_put(VALUE, sh.NamedSharding(sh.make_mesh((2,), ("x",)), sh.P("x"))).block_until_ready()
    x.sum().block_until_ready()
    alone, results = len(fetchers), [x.mean(), x.var(), x.argmax()]
    assert sh.explain(*results).bytes_moved == counted(lambda: sh.compute(*results)).bytes_moved
    assert len(fetchers) == 2 * alone
    assert_same(results, [VALUE.mean(), VALUE.var(), VALUE.argmax()])


def test_an_error_leaves_the_runtime_usable(fetchers):
    x = sh.asarray(VALUE)
    with pytest.raises(np.linalg.LinAlgError):
        sh.map_blocks(np.linalg.inv, x + x.T, dtype=float).block_until_ready()
    assert_same(x + x.T, VALUE + VALUE.T)
