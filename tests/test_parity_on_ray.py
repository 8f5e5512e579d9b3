"""Every row of the case table, on Ray actors."""

import numpy as np
import pytest
import zarr

import sharded as sh
from tests.harness import ON_RAY, all_cases, check_case, counted, integers

CASES = all_cases()


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_numpy(name):
    check_case(CASES[name], ON_RAY)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2"])
def test_narrow_floats_travel_and_are_stored(dtype, tmp_path):
    put, value = ON_RAY.start(), integers(4, 4, high=2).astype(dtype)
    x = put(value).block_until_ready()
    assert counted((x + x.T).block_until_ready).bytes_moved == value.nbytes // 2
    sh.save(tmp_path / "x.zarr", x.T @ x, compressors=[zarr.codecs.GzipCodec(), zarr.codecs.Crc32cCodec()])
    loaded = np.asarray(sh.load(tmp_path / "x.zarr"))
    assert loaded.dtype == dtype and (loaded == value.T @ value).all()
