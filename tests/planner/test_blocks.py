"""The blocks that loops get where slabs would repeat work or not fit, and the errors where nothing fits."""

import math

import numpy as np
import pytest
import zarr

import sharded as sh
from tests.harness import assert_same, counted, normal, use

windows = sh.lib.stride_tricks.sliding_window_view


@pytest.mark.parametrize(("depth", "most"), [(1, 1.4), (4, 1.6), (16, 2.5), (32, 3.5), (64, 6)])
def test_a_filter_on_a_volume_computes_little_halo(depth, most):
    use(2, memory_limit="4GiB", split_above=None)
    block = sh.explain(sh.map_overlap(np.negative, sh.zeros((1024,) * 3), depth=depth, dtype=float)).stages[-1].block
    assert math.prod(1 + 2 * depth / length for length in block) < most


@pytest.mark.parametrize("length", [10**5, 10**6, 3 * 10**6, 10**7])
def test_a_large_fixed_operand_does_not_shrink_the_blocks(length):
    use(2, memory_limit="4GiB", split_above=None)
    x = sh.apply_gufunc(lambda a, _: a, "(),(k)->()", sh.zeros(10**8), sh.zeros(length), output_dtypes=[float])
    assert sh.explain(x).stages[-1].blocks_per_device <= 100


def test_an_array_and_its_transpose_meet_in_squares():
    use(2, memory_limit="8GiB", split_above=None)
    x = sh.ones((18_000, 18_000))
    x = sh.device_put(x, x.sharding)
    model = sh.ClusterModel(1, 2, memory_limit="8GiB")
    assert min(sh.explain(x + x.T, cluster=model).stages[-1].block) > 400


@pytest.mark.parametrize("chunks", [None, (200, 5, 10), (7, 3, 4)])
def test_a_function_that_shrinks_its_input_is_saved_without_storing_it(chunks, tmp_path):
    use(2, memory_limit="1MiB", split_above=1024)
    value = normal(400, 30, 60)
    np.save(tmp_path / "x.npy", value)
    sizes = {"j": 5, "i": 10}
    coarse = sh.apply_gufunc(
        lambda a: a[..., ::6, ::6],
        "(y,x)->(j,i)",
        sh.load(tmp_path / "x.npy"),
        output_dtypes=[float],
        output_sizes=sizes,
    )
    cost = counted(lambda: sh.save(tmp_path / "y.zarr", coarse, chunks=chunks))
    assert cost.bytes_spilled == 0 and cost.bytes_read == value.nbytes
    assert_same(sh.load(tmp_path / "y.zarr"), value[:, ::6, ::6])


@pytest.mark.parametrize("chunks", [None, (1, 96, 96), (16, 96, 4)])
@pytest.mark.parametrize("depth", [1, 4])
def test_a_filter_is_saved_in_any_chunks_with_little_halo(chunks, depth, tmp_path):
    use(2, memory_limit="2MiB", split_above=1024)
    value, log = normal(16, 96, 96), tmp_path / "sizes"

    def spy(block):
        with open(log, "a") as file:
            print(block.size, file=file)
        return block * 2

    y = sh.map_overlap(spy, sh.asarray(value), depth=depth, boundary="reflect", dtype=float)
    sh.save(tmp_path / "y.zarr", y, chunks=chunks)
    assert np.loadtxt(log).sum() < {1: 2, 4: 3.5}[depth] * value.size
    assert_same(sh.load(tmp_path / "y.zarr"), value * 2)


def test_many_arrays_are_saved_together_though_their_chunks_fill_the_memory(tmp_path):
    use(1, memory_limit="1MiB")
    value = normal(200, 100)
    x, paths = sh.asarray(value), [tmp_path / f"{number}.zarr" for number in range(16)]
    sh.save(paths, [x + number for number in range(16)])
    assert_same(sh.load(paths[-1]), value + 15)


@pytest.mark.parametrize(("count", "rows"), [(1, 300), (2, 100), (3, 80)])
def test_expressions_are_saved_in_any_chunks_that_a_copy_could_be(count, rows, tmp_path):
    use(1, memory_limit="1MiB")
    value = normal(400, 200)
    x, paths = sh.asarray(value), [tmp_path / f"{number}.zarr" for number in range(count)]
    sh.save(paths, [(x - number) * x for number in range(count)], chunks=(rows, 200))
    np.testing.assert_array_equal(zarr.open_array(paths[-1])[...], (value - (count - 1)) * value)


def test_a_sum_of_many_chunked_files_stores_none_of_them(tmp_path):
    use(1, memory_limit="1MiB")
    value = normal(64, 128)
    sh.save(tmp_path / "0.zarr", value, chunks=(32, 128))
    for number in range(1, 12):
        (tmp_path / f"{number}.zarr").symlink_to(tmp_path / "0.zarr")
    result = sum(sh.load(tmp_path / f"{number}.zarr") * number for number in range(12))
    assert len(sh.explain(result).stages) == 1
    assert_same(result, value * 66)


@pytest.mark.parametrize("name", ["x.npy", "x.zarr"])
def test_shifted_slices_of_a_file_read_it_once(name, tmp_path):
    use(2, block_bytes=1 << 17, split_above=1024)
    value = normal(1024, 128)
    sh.save(tmp_path / name, value, **({"chunks": (8, 128)} if name == "x.zarr" else {}))
    x = sh.load(tmp_path / name)
    result = x[2:, 1:-1] + x[:-2, 1:-1] - x[1:-1, 2:] - x[1:-1, :-2]
    assert counted(result.block_until_ready).bytes_read < 1.15 * value.nbytes
    assert_same(result, value[2:, 1:-1] + value[:-2, 1:-1] - value[1:-1, 2:] - value[1:-1, :-2])


WINDOWED = [
    lambda xp, w: xp.einsum("ytxw,w->tx", xp.where(w > 0, w, 0), xp.arange(31.0)),
    lambda xp, w: xp.einsum("ytxw,w->yt", w * w, xp.arange(31.0)),
    lambda xp, w: w.mean(axis=2).max(axis=-1),
    lambda xp, w: xp.median(w, axis=-1),
    lambda xp, w: (w - w.mean(axis=-1, keepdims=True)).max(axis=-1),
]


@pytest.mark.parametrize("program", WINDOWED)
def test_windows_are_not_stored(program):
    use(2, memory_limit="4MiB", split_above=1024)
    value = normal(4, 1000, 4)
    result = program(sh, windows(sh.asarray(value), 31, axis=1))
    assert counted(result.block_until_ready).bytes_spilled == 0
    assert_same(result, program(np, np.lib.stride_tricks.sliding_window_view(value, 31, axis=1)))
    with sh.dry_run():
        x = sh.ones((4, 10**6, 4))
        assert sh.explain(program(sh, windows(x, 31, axis=1))).spill_bytes_per_device <= 2 * x.nbytes


def refused(action):
    with pytest.raises(MemoryError, match=r"does not fit in a memory_limit of 1 MiB: \S+ would do") as error:
        action()
    return str(error.value)


def test_a_refusal_names_the_smallest_unit_and_the_remedy(tmp_path):
    use(1, memory_limit="1MiB")
    x = sh.ones((512, 512)) + sh.arange(512)
    text = refused(lambda: sh.save(tmp_path / "y.zarr", x, chunks=-1))
    assert "one chunk to write, of shape (512, 512) and 2 MiB" in text and "smaller chunks" in text
    text = refused(sh.map_blocks(np.negative, x, whole_axes=(0, 1)).sum().block_until_ready)
    assert "a block of shape (512, 512) for negative, whole along" in text
    text = refused(sh.map_overlap(np.negative, x, depth=200, dtype=float).sum().block_until_ready)
    assert "(401, 401) for negative, with its overlap" in text and "smaller depth" in text
    zarr.create_array(tmp_path / "x.zarr", shape=x.shape, chunks=x.shape, dtype=float)
    text = refused(sh.load(tmp_path / "x.zarr").sum().block_until_ready)
    assert "one chunk of" in text and "x.zarr, of shape (512, 512)" in text
