"""A function that asks where its block is gets the blocks and the answers that Dask gives it."""

import zlib

import dask.array as da
import numpy as np
import pytest

import sharded as sh
from tests.harness import SETTINGS, assert_same, integers, use

M = integers(7, 10)
CHUNKS = [(3, 4), ((1, 4, 2), (10,))]


@pytest.fixture(params=["uneven", "empty_shards"])
def anywhere(request):
    return SETTINGS[request.param].start()


def marked(block, *others, block_info=None, block_id=None):
    """Its result depends on all that it is told."""
    told = [(key, sorted(own.items())) for key, own in block_info.items()]
    return block[::-1] + zlib.crc32(repr((told, block_id)).encode())


@pytest.mark.parametrize("chunks", CHUNKS)
def test_blocks_and_their_descriptions_are_dasks(anywhere, chunks):
    ours, theirs, dtype = anywhere(M).rechunk(chunks), da.from_array(M, chunks), M.dtype
    result = sh.map_blocks(marked, ours, "constant", ours + 1, dtype=dtype)
    expected = da.map_blocks(marked, theirs, "constant", theirs + 1, dtype=dtype)
    assert result.chunks == expected.chunks
    expected = expected.compute()
    assert_same(
        [result[::2, 3], result[[6, 0], [1, 9]], result], [expected[::2, 3], expected[[6, 0], [1, 9]], expected]
    )


@pytest.mark.parametrize("chunks", CHUNKS)
@pytest.mark.parametrize("boundary", ["none", "reflect"])
def test_with_an_overlap(put, chunks, boundary):
    def numbered(block, block_id=None, block_info=None):
        return block + np.roll(block, 1, 0) + 100 * block_id[0] + 1000 * block_info[0]["array-location"][0][1]

    options = {"depth": (1, 2), "boundary": boundary}
    expected = da.from_array(M, chunks).map_overlap(numbered, dtype=int, **options).compute()
    assert_same(sh.map_overlap(numbered, put(M).rechunk(chunks), **options), expected)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda b, block_id=None: np.full((1, 1), b.sum() + block_id[1]), {"chunks": (1, 1)}),
        (lambda b, block_id=None: b.sum(0) + block_id[0], {"drop_axis": 0}),
        (lambda b, block_id=None: np.stack([b, b * block_id[1]]), {"new_axis": 0, "chunks": (2, (3, 3, 1), (4, 4, 2))}),
        (lambda b: b[:, ::2], {"chunks": ((3, 3, 1), (2, 2, 1))}),
    ],
)
def test_results_of_other_shapes(put, function, options):
    expected = da.map_blocks(function, da.from_array(M, (3, 4)), dtype=int, **options).compute()
    assert_same(sh.map_blocks(function, put(M).rechunk((3, 4)), dtype=int, **options), expected)


def test_an_array_from_places_alone(put):
    def counting(step, block_info=None):
        return step * np.arange(*block_info[None]["array-location"][0])

    assert_same(sh.map_blocks(counting, 2, chunks=((4, 4, 1),)), 2 * np.arange(9))
    assert_same(sh.map_blocks(counting, 2, chunks=(3,), dtype=int), 2 * np.arange(3))


def test_without_declared_chunks_the_grid_is_the_same_anywhere():
    def number(block, block_id=None):
        return np.full(block.shape, block_id[0])

    for devices, limit in (1, "1GiB"), (3, "16MiB"):
        use(devices, memory_limit=limit)
        assert_same(sh.map_blocks(number, sh.zeros((300, 1024)))[:, 5], np.arange(300) // 128)
    assert_same(sh.map_blocks(number, sh.zeros((0, 3))), np.zeros((0, 3), int))
    assert_same(sh.map_blocks(lambda b, block_info: b + len(block_info), sh.zeros(())), 2.0)
    assert_same(
        sh.vmap(lambda row: sh.map_blocks(number, row.rechunk(2)))(sh.ones((2, 3))), [[0, 0, 1]] * 2 + np.zeros(3, int)
    )


def test_a_value_that_the_call_gives_is_kept(put):
    def added(block, block_id):
        return block + block_id

    assert_same([sh.map_blocks(added, put(M), 5), sh.map_blocks(added, put(M), block_id=5)], [M + 5] * 2)


def test_an_axis_of_one_chunk_stays_whole(put):
    assert_same(sh.map_blocks(lambda b: b - b.max(0), put(M).rechunk({0: -1})), M - M.max(0))


def test_a_block_of_the_wrong_shape_is_an_error(put):
    with pytest.raises(ValueError, match=r"returned a block of shape \(1, \d\).*test_block_info"):
        sh.map_blocks(lambda b, block_id=None: b[:1], put(M).rechunk(4), dtype=int).tolist()
