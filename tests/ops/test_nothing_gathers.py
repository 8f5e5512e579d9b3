"""No operation on a split array sends it to the driver, or puts all of it on one device."""

import numpy as np
import pytest

import sharded as sh
from sharded.stages import tuning
from tests.harness import tune

ROWS, COLUMNS = 1 << 14, 32
NBYTES = ROWS * COLUMNS * 8
BLOCK_BYTES = NBYTES // 64


def assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def labels(x, count):
    return (x[:, 0] * count).astype(int)


OPERATIONS = {
    "anomaly": lambda x: (x - x.mean(0)) / x.std(0),
    "argmax": lambda x: x.argmax(),
    "cumsum": lambda x: x.cumsum(0),
    "diff": lambda x: sh.diff(x, axis=0),
    "gradient": lambda x: sh.gradient(x, axis=0),
    "flip": lambda x: x[::-1] + x,
    "transposed_ravel": lambda x: x.T.ravel(),
    "reshape": lambda x: x.reshape(COLUMNS, ROWS),
    "roll": lambda x: sh.roll(x, ROWS // 3, 0),
    "pad": lambda x: sh.pad(x, ((5, 5), (0, 0)), "wrap"),
    "concatenate": lambda x: sh.concatenate([x[ROWS // 2 :], x[: ROWS // 2]]),
    "repeat": lambda x: sh.repeat(x, labels(x, 3), 0),
    "delete": lambda x: sh.delete(x, [3, 70], 0),
    "insert": lambda x: sh.insert(x, [3, 70], 0, 0),
    "tril": lambda x: sh.tril(x),
    "flat": lambda x: np.sum(x.flat),
    "list_of_arrays": lambda x: sh.mean([x, x], 0),
    "mask": lambda x: x[x > 0.5],
    "nonzero": lambda x: sh.flatnonzero(x > 0.5),
    "take": lambda x: x[labels(x, ROWS)],
    "assign_rows": lambda x: assigned(x, labels(x, ROWS), x),
    "assign_mask": lambda x: assigned(x, x > 0.75, x[x > 0.75] * 2),
    "sort_columns": lambda x: sh.sort(x, 0),
    "sort_all": lambda x: sh.sort(x, None),
    "argsort_all": lambda x: sh.argsort(x, None),
    "median_columns": lambda x: sh.median(x, 0),
    "median_all": lambda x: sh.median(x),
    "unique": lambda x: sh.unique((x * 1000).astype(int)),
    "isin": lambda x: sh.isin(x, [0.25, 0.5]),
    "searchsorted": lambda x: sh.searchsorted(x.ravel().cumsum(), x[:, 0]),
    "histogram": lambda x: sh.histogram(x, 20),
    "segment_sum": lambda x: sh.segment_sum(x, labels(x, 10), 10),
    "reduceat": lambda x: sh.add.reduceat(x, [0, 100, ROWS // 2]),
    "convolve": lambda x: sh.convolve(x.ravel(), [1, 2, 1], "same"),
    "delete_by_list": lambda x: sh.delete(x, [labels(x, 100)], axis=0),
    "gram": lambda x: x.T @ x,
    "matmul": lambda x: x @ np.ones((COLUMNS, COLUMNS)),
    "cov": lambda x: sh.cov(x, rowvar=False),
    "packbits": lambda x: sh.packbits(x > 0.5),
    "permutation": lambda x: sh.random.default_rng(0).permutation(x),
    "map_overlap": lambda x: sh.map_overlap(np.negative, x, depth={0: 2}),
    "repr": lambda x: repr(x) and x,
}
SHUFFLES = ("transposed_ravel", "sort", "argsort", "median", "unique", "searchsorted")
"""These hold several times a shard at once, which only more devices can tell from holding the array."""


@pytest.mark.parametrize("name", OPERATIONS)
def test_stays_spread_out(name, stopped, monkeypatch):
    devices = 24 if name.startswith(SHUFFLES) else 4
    if devices > 4:  # as for a large array: a small one is sorted on fewer devices, to save messages
        tune(monkeypatch, prices=tuning.TUNING.prices._replace(messages=0))
    with sh.init(devices, backend="local", block_bytes=BLOCK_BYTES, split_above=BLOCK_BYTES):
        x = sh.asarray(np.random.default_rng(0).random((ROWS, COLUMNS)))
        sh.block_until_ready(OPERATIONS[name](x))
        stats = sh.stats()
    assert stats.bytes_to_driver < NBYTES / 100
    own_share = NBYTES / devices
    assert stats.peak_bytes_per_device - own_share < NBYTES
