import numpy as np
import pytest

from sharded.sharding.box import shape_of, whole
from sharded.sharding.index_map import WHOLE, Index, IndexMap, irregular


def random_slicing(rng, shape):
    """A map that slices, flips and transposes, and the shape that it gives."""
    order, indices, lengths = rng.permutation(len(shape)).tolist(), [], [0] * len(shape)
    for axis, length in zip(order, shape):
        span = range(length)[int(rng.integers(length)) :: int(rng.choice([-2, -1, 1, 3]))]
        indices.append(Index(axis, span.start, span.step))
        lengths[axis] = len(span)
    return IndexMap(indices), tuple(lengths)


@pytest.mark.parametrize("seed", range(20))
def test_a_composed_map_gives_the_boxes_of_its_parts_in_turn(seed):
    rng, shape = np.random.default_rng(seed), (30, 17, 9)
    inner, middle = random_slicing(rng, shape)
    outer, last = random_slicing(rng, middle)
    box = inner.compose(outer).of_box(whole(last), shape)
    assert box == inner.of_box(outer.of_box(whole(last), middle), shape)
    assert shape_of(box) == inner.compose(outer).of_extent(last, shape)


def test_constants_halos_and_irregular_indices():
    own = IndexMap([Index(None, 4, 0), WHOLE, Index(0, 2, 0, (0,), halo=2), irregular((0, 1), "key")])
    assert own.of_box((range(3, 6), range(1)), (9, 8, 12, 7)) == (range(4, 5), range(8), range(3, 8), range(7))
    assert own.of_extent((3, 1), (9, 8, 12, 7)) == (1, 8, 5, 7)
    assert [index.axes for index in own.compose(IndexMap.following((2, None)))] == [(), (), (2,), (2,)]


def test_irregular_indices_of_different_shifts_differ():
    shifted = {irregular((0,), "key").compose(IndexMap([Index(0, start)])) for start in range(-3, 3)}
    assert len(shifted) == 6
