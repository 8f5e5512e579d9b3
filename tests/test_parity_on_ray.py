"""Every row of the case table, on Ray actors."""

import os
import time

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


def test_an_idle_device_takes_blocks_and_gives_the_same_bits(tmp_path):
    def gated(block):
        """The first block waits until the last of its shard has been begun."""
        if value[199, 0] in block:
            (tmp_path / "open").touch()
        while value[0, 0] in block and not os.path.exists(tmp_path / "open"):
            time.sleep(0.01)
        return block

    ON_RAY.start()
    value, results = np.random.default_rng(0).normal(size=(200 * len(sh.devices()), 4)), []
    sh.save(tmp_path / "x.zarr", sh.asarray(value), chunks=(10, 4))
    weights = sh.asarray(value[:, :1]).block_until_ready()
    for _ in "gated", "open":
        x = sh.map_blocks(gated, sh.load(tmp_path / "x.zarr"), dtype=float)
        results.append((counted((y := (x * weights).std(0)).block_until_ready).blocks_taken, np.asarray(y).tobytes()))
    assert results[0][0] > 0
    assert results[0][1] == results[1][1]
