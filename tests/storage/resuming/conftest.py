"""The file that the saves read."""

import numpy as np
import pytest

from tests.storage.resuming.saves import DATA, start


@pytest.fixture
def source(tmp_path_factory):
    start()
    np.save(path := tmp_path_factory.mktemp("source") / "in.npy", DATA)
    return path
