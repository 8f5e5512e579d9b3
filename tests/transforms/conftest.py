import pytest

import sharded as sh
from sharded.planner.control import lowering
from tests.harness import use


@pytest.fixture
def mesh():
    """Eight local devices as a grid of 2 by 4, which is also the mesh of bare specs."""
    use(8)
    with sh.set_mesh(sh.make_mesh((2, 4), ("i", "j"))) as grid:
        yield grid


@pytest.fixture(params=["serial", "staged"])
def form(request, monkeypatch):
    """Loops as one function on one device, or as stages that three devices repeat on tiny blocks."""
    if request.param == "staged":
        monkeypatch.setattr(lowering._Forms, "serial", lambda *_: None)
    use(3, block_bytes=128 if request.param == "staged" else 1 << 20)
    return request.param
