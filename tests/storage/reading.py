"""What the storage tests share."""

import pickle

import numpy as np

from sharded.sharding.box import as_slices, blocks, shape_of, whole
from sharded.storage import ChunkCache, begin_save


def sample(shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


def read(stored, box=None, cache=None):
    box = whole(stored.shape) if box is None else box
    out = np.empty(shape_of(box), stored.dtype)
    stored.read(box, out, cache or ChunkCache(0))
    return out


def random_box(rng, shape):
    def span(extent):
        if rng.random() < 0.3:
            return range(extent)
        start = int(rng.integers(extent))
        return range(start, int(rng.integers(start, extent)) + 1, int(rng.choice([1, 1, 1, 2, 3, 11])))

    return tuple(map(span, shape))


def assert_reads_as(stored, expected, boxes=20):
    """Checks the description, a whole pass with its count of bytes, and random boxes, on a pickled copy."""
    copy = pickle.loads(pickle.dumps(stored))
    assert copy == stored and hash(copy) == hash(stored)
    assert (copy.shape, copy.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    if not expected.size:
        return
    out = np.empty(copy.shape, copy.dtype)
    assert copy.read(whole(copy.shape), out, ChunkCache(0)) == expected.size * copy.stored_dtype.itemsize
    np.testing.assert_array_equal(out, expected)
    rng, cache = np.random.default_rng(0), ChunkCache(2000)
    for _ in range(boxes):
        box = random_box(rng, copy.shape)
        np.testing.assert_array_equal(read(copy, box, cache), expected[as_slices(box)])


def drafted(path, array, **options):
    """A draft that is written in full, through a pickled copy as a device would, and not yet committed."""
    draft = begin_save(path, array.shape, array.dtype, **options)
    copy = pickle.loads(pickle.dumps(draft))
    for box in blocks(whole(array.shape), draft.chunks or (3,) * array.ndim):
        copy.write(box, array[(*as_slices(box), ...)])
    return draft


def save(path, array, **options):
    drafted(path, array, **options).commit()
