import pytest

import sharded as sh
from tests.harness import SETTINGS


@pytest.fixture
def put():
    """Three local devices with tiny blocks, and the function that splits an array's rows over them."""
    return SETTINGS["uneven"].start()


@pytest.fixture
def stopped():
    """For a test that calls `sh.init` itself."""
    sh.shutdown()
    yield
    sh.shutdown()
