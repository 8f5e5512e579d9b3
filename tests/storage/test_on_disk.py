import h5py
import numpy as np
import pytest
import zarr

import sharded as sh
from tests.harness import assert_same, counted, use

ARRAY = np.arange(60.0).reshape(10, 6)


@pytest.mark.parametrize("library", ["h5py", "zarr"])
def test_an_array_opened_for_reading_is_lazy_and_another_is_copied(tmp_path, monkeypatch, library):
    def opened(mode):
        return h5py.File(tmp_path / "a", mode) if library == "h5py" else zarr.open_group(tmp_path / "a", mode=mode)

    use(2)
    monkeypatch.setattr("sharded.storage.on_disk.LARGEST_COPY", 100)
    group = opened("w")
    group["u"] = ARRAY
    with pytest.warns(UserWarning, match="sh.load"):
        copy = sh.asarray(group["u"])
    group["u"][...] = ARRAY + 1
    del group
    assert_same(copy, ARRAY)
    lazy = sh.asarray(opened("r")["u"])
    assert counted(lambda: float(lazy.sum())).bytes_read == ARRAY.nbytes
    assert_same(lazy, ARRAY + 1)
