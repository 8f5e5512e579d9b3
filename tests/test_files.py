import numpy as np
import pytest
import zarr

import sharded as sh
from tests.harness import assert_same, counted, normal, use

VALUE = normal(11, 6)


@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
@pytest.mark.parametrize("value", [VALUE, VALUE[:0], VALUE[0, 0], VALUE > 0])
def test_what_is_saved_is_read_back(put, tmp_path, name, value):
    sh.save(tmp_path / name, put(value))
    theirs = np.load(tmp_path / name) if name.endswith("npy") else zarr.open_array(tmp_path / name)[...]
    np.testing.assert_array_equal(theirs, value, strict=True)
    assert_same(sh.load(tmp_path / name), value)


@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
def test_a_file_can_be_saved_over_itself_but_its_old_array_is_then_refused(put, tmp_path, name):
    path = tmp_path / name
    sh.save(path, put(VALUE))
    old = sh.load(path)
    assert counted(lambda: sh.save(path, old + 1)).bytes_held == 0
    assert_same(sh.load(path), VALUE + 1)
    with pytest.raises(OSError, match="changed"):
        old.sum().block_until_ready()


def test_a_failed_save_leaves_the_old_data(put, tmp_path):
    def fail(block):
        raise KeyError("no good")

    sh.save(tmp_path / "x.zarr", put(VALUE))
    with pytest.raises(KeyError, match="no good"):
        sh.save(tmp_path / "x.zarr", sh.map_blocks(fail, put(VALUE), dtype=float))
    assert [path.name for path in tmp_path.iterdir()] == ["x.zarr"]
    assert_same(sh.load(tmp_path / "x.zarr"), VALUE)


def test_several_arrays_are_saved_in_one_pass(put, tmp_path):
    np.save(tmp_path / "x.npy", VALUE)
    x, paths = sh.load(tmp_path / "x.npy"), [tmp_path / name for name in ("a.npy", "b.npy", "c.zarr")]
    assert counted(lambda: sh.save(paths, [x + 1, x * 2, x.sum(axis=0)])).bytes_read == VALUE.nbytes
    assert_same(list(map(sh.load, paths)), [VALUE + 1, VALUE * 2, VALUE.sum(axis=0)])


def test_a_glob_opens_as_one_array_in_natural_order(put, tmp_path):
    for day, row in enumerate(VALUE):
        np.save(tmp_path / f"day{day}.npy", row[:, None])
    assert_same(sh.load(tmp_path / "day*.npy", axis=1), VALUE.T)
    np.save(tmp_path / "day99.npy", VALUE)
    with pytest.raises(ValueError, match=r"day99.npy, of shape \(11, 6\)"):
        sh.load(tmp_path / "day*.npy", axis=1)
    with pytest.raises(FileNotFoundError, match="no file matches"):
        sh.load(tmp_path / "night*.npy")


def test_a_read_only_memory_map_is_read_lazily(put, tmp_path):
    np.save(tmp_path / "x.npy", VALUE)
    x = sh.asarray(np.load(tmp_path / "x.npy", mmap_mode="r"))
    assert counted(lambda: float(x[:2].sum())).bytes_read == VALUE[:2].nbytes


def test_a_replicated_result_is_read_once(tmp_path):
    use(4, split_above=1 << 20)
    np.save(tmp_path / "x.npy", VALUE)
    row, total = sh.load(tmp_path / "x.npy")[3], sh.load(tmp_path / "x.npy").sum()
    assert counted(lambda: sh.compute(row, total)).bytes_read == VALUE[3].nbytes + VALUE.nbytes
    assert_same((row, total), (VALUE[3], VALUE.sum()), shards=True)


def test_default_chunks_suit_a_small_memory_limit(tmp_path):
    use(2, memory_limit="256KiB")
    sh.save(tmp_path / "x.zarr", sh.ones((4099, 32)))
    assert float(sh.load(tmp_path / "x.zarr").sum()) == 4099 * 32


def test_swapped_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match="path first"):
        sh.save(np.ones(3), tmp_path / "x.npy")


@pytest.mark.parametrize(("limit", "reads"), [("64MiB", 1), ("4MiB", 2)])
def test_a_run_decodes_a_file_once_if_that_spills_nothing(limit, reads, tmp_path):
    use(2, memory_limit=limit)
    value = np.random.default_rng(0).random((2048, 512))
    zarr.create_array(tmp_path / "x.zarr", data=value, chunks=(16, 512), compressors=None)
    x, before = sh.load(tmp_path / "x.zarr"), sh.stats()
    assert float(abs(x - x.mean(axis=0)).sum()) == pytest.approx(abs(value - value.mean(axis=0)).sum())
    after = sh.stats()
    assert after.bytes_read - before.bytes_read == reads * value.nbytes
    assert (after.bytes_spilled - before.bytes_spilled, after.bytes_held - before.bytes_held < 1 << 16) == (0, True)
