"""Which computations count as the same one, and which have no identity."""

import itertools
import os
import sys

import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.storage import MemoryStore

import sharded as sh
from sharded.storage.zarr import stamps
from tests.harness import normal
from tests.storage.resuming.saves import (
    DATA,
    identity,
    start,
)


def test_identity_follows_values_and_code(source, tmp_path, monkeypatch):
    def defined(text, **variables):
        exec(text, variables)
        return sh.map_blocks(variables["f"], sh.load(source), dtype=float)

    def held(value):
        return (sh.asarray(value) + 0).block_until_ready()

    large = normal(100, 100)
    swapped = large[[1, 0, *range(2, 100)]]
    by_class = "class C:\n def __call__(self, x): return x + {}\nf = C()"
    makers = [
        lambda: sh.load(source) + 1,
        lambda: sh.load(source) + 2,
        lambda: sh.load(source) + DATA,
        lambda: sh.load(source)[::-1] + 1,
        lambda: sh.random.default_rng(0).random(DATA.shape),
        lambda: sh.random.default_rng(1).random(DATA.shape),
        lambda: held(large),
        lambda: held(swapped),
        lambda: held(large.astype("S3").view("u1")),
        lambda: sh.asarray(large.astype("S3")),
        lambda: defined("def f(x): return x + 1"),
        lambda: defined("def f(x): return x - 1"),
        lambda: defined("def f(x): return x + k", k=1),
        lambda: defined("def f(x): return x + k", k=np.ones(1)),
        lambda: defined("def g(): return 1\ndef f(x): return x + g()"),
        lambda: defined("def g(): return 2\ndef f(x): return x + g()"),
        lambda: defined(by_class.format(1)),
        lambda: defined(by_class.format(2)),
        lambda: sh.fori_loop(0, 3, lambda i, x: x + 1, sh.load(source)),
        lambda: sh.fori_loop(0, 3, lambda i, x: x * 1, sh.load(source)),
    ]
    first = [identity(make()) for make in makers]
    assert len(set(first)) == len(first)
    start(3)
    assert [identity(make()) for make in makers] == first
    assert identity(defined("\n\ndef f(x):\n  # a comment\n  return x + 1")) == first[10]

    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for text in ("K = 1", "\n\nK = 1", "K = 2.125"):
        (tmp_path / "users_own.py").write_text(f"{text}\ndef f(x): return x * K")
        found.append(identity(sh.map_blocks(__import__("users_own").f, sh.load(source))))
        del sys.modules["users_own"]
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize(
    "file, text",
    [
        ("own.py", "import own\ndef g(module): return module.K\ndef f(x): return x * g(own)"),
        ("own.py", "from own import by_name as f"),
        ("site-packages/own.py", "from own import f"),
        ("site-packages/own.py", "def f(x):\n import own\n return x * own.K"),
        ("this.py", "def f(x):\n import this\n return x * this.K"),
        ("own.py", "import own\nclass C: __call__ = [own.np.sin, own.np.cos][own.K]\nf = C()"),
        ("own.py", "import own\nclass M(type): K = own.K\nclass C(metaclass=M): pass\ndef f(x): return x * C.K"),
    ],
)
def test_identity_follows_what_a_function_reaches_indirectly(tmp_path, monkeypatch, file, text):
    start()
    found = []
    for number, factor in enumerate([0, 0, 1]):
        (path := tmp_path / str(number) / file).parent.mkdir(parents=True)
        path.write_text(
            f"import numpy as np\nK = {factor}\ndef f(x): return x * K\ndef by_name(x): return x * globals()['K']"
        )
        monkeypatch.syspath_prepend(path.parent)
        exec(text, variables := {"__name__": "__main__"})
        found.append(identity(sh.map_blocks(variables["f"], sh.ones(2), dtype=float)))
        sys.modules.pop(path.stem, None)
    assert found[0] == found[1] != found[2]


def test_a_generator_that_a_release_pickled_still_draws(source):
    del vars(old := sh.random.default_rng(0))["_is_unseeded"]
    assert old.random() == sh.random.default_rng(0).random()


@pytest.mark.parametrize("most_files", [3, 10_000])
def test_identity_follows_the_chunks_of_a_source(source, tmp_path, monkeypatch, most_files):
    monkeypatch.setattr(stamps, "MAX_SCANNED_FILES", most_files)
    sh.save(path := tmp_path / "in.zarr", DATA, chunks=(32, -1))
    before = identity(sh.load(path))
    assert identity(sh.load(path)) == before
    zarr.open(path)[40] = 1
    assert identity(sh.load(path)) != before


def test_identity_follows_a_variable_of_xarray(source, tmp_path):
    def opened(name, rows):
        with xr.open_dataset(tmp_path / "a.nc") as dataset:
            return identity(dataset[name][rows].chunk(chunked_array_type="sharded").data)

    xr.Dataset({"u": ("x", DATA[0]), "v": ("x", DATA[1])}).to_netcdf(tmp_path / "a.nc")
    found = [opened(name, rows) for name in "uvu" for rows in (slice(0, 9), slice(1, 10))]
    assert len(set(found)) == 4


def test_what_has_no_identity_is_refused(source, tmp_path):
    path = tmp_path / "a"
    for generator in sh.random.default_rng(), sh.random.default_rng().spawn(1)[0]:
        with pytest.raises(ValueError, match="generator without a seed"):
            sh.save(path, generator.random(DATA.shape) + 1, resume=True)
    with pytest.raises(ValueError, match="the function uses_a_generator depends on a generator"):
        sh.save(path, sh.map_blocks(uses_a_generator, sh.load(source)), resume=True)
    sh.save(store := MemoryStore(), DATA)
    with pytest.raises(ValueError, match="MemoryStore, whose store does not tell whether it has changed"):
        sh.save(path, sh.load(store), resume=True)
    with pytest.raises(TypeError, match="True or False"):
        sh.save(path, DATA, resume="no")
    icechunk = pytest.importorskip("icechunk")
    store = icechunk.Repository.create(icechunk.in_memory_storage()).writable_session("main").store
    with pytest.raises(ValueError, match="Icechunk session"):
        sh.save(store, DATA, resume=True)
    assert not os.listdir(tmp_path)


NUMBERS = (number for number in itertools.count())


def uses_a_generator(x):
    return x + next(NUMBERS)
