import pytest

import sharded as sh
from tests.harness import use


@pytest.fixture
def mesh():
    """Eight local devices as a grid of 2 by 4, which is also the mesh of bare specs."""
    use(8)
    with sh.set_mesh(sh.make_mesh((2, 4), ("i", "j"))) as grid:
        yield grid
