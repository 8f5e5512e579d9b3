"""Random sequences of views, reads and writes give the same arrays as in NumPy, on every layout."""

import os

import numpy as np
import pytest

import sharded as sh
from tests.harness import SETTINGS, assert_same

SEEDS = int(os.environ.get("SHARDED_TEST_SEEDS", "12"))
STEPS = 25
MOST_ELEMENTS = 200


class Placed:
    """Host data that the sharded side of a program gets as a sharded array."""

    def __init__(self, value):
        self.value = value


class Program:
    """Pairs of a NumPy array and a sharded one, to which the same things happen."""

    def __init__(self, seed, put):
        self.rng, self.put = np.random.default_rng(seed), put
        self.pairs = []
        for ndim in (1, 2, 3):
            value = self.values(tuple(self.rng.integers(1, 7, ndim)))
            self.pairs.append((value, put(value)))

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def values(self, shape):
        return np.asarray(self.rng.integers(-99, 99, shape))

    def anywhere(self, value):
        return self.pick([value, Placed(value)])

    def both(self, action, *arguments):
        """Calls `action(xp, *arguments)` on each side. If NumPy refuses, so must we, and nothing may change."""

        def side(item, which):
            if isinstance(item, tuple):
                return tuple(side(each, which) for each in item)
            if isinstance(item, Placed):
                return self.put(item.value) if which else item.value
            return item[which] if isinstance(item, list) else item

        try:
            expected = action(np, *side(arguments, 0))
        except (ValueError, IndexError, TypeError) as error:
            with pytest.raises(type(error)):
                sh.block_until_ready(action(sh, *side(arguments, 1)))
            return None
        return expected, action(sh, *side(arguments, 1))

    def keep(self, pair, is_new=False):
        """A new array that indexing made counts as being in C's order, whatever order NumPy gave it."""
        if pair is None:
            return
        expected, actual = pair
        assert actual.shape == expected.shape
        if isinstance(expected, np.generic) or expected.size > MOST_ELEMENTS:
            assert_same(actual, expected)
            return
        expected = expected.copy("C") if is_new else expected
        if expected.size:
            long_axes = np.array(expected.shape) > 1
            assert list(np.array(actual.strides)[long_axes]) == list(np.array(expected.strides)[long_axes])
        self.pairs.append((expected, actual))

    def slice(self, length):
        bounds = [None, None, *range(-length - 1, length + 2)]
        return self.pick([slice(None), slice(self.pick(bounds), self.pick(bounds), self.pick([1, 1, 2, -1, -3]))])

    def key(self, shape, fancy):
        items, axis = [], 0
        points = self.pick([(), (1,), (3,), (2, 1), (11,)])
        while axis < len(shape) and self.rng.random() < 0.85:
            length = shape[axis]
            kind = self.pick(["slice", "slice", "int", "new", *["array", "array", "mask", "bool"] * fancy])
            used = {"new": 0, "bool": 0, "mask": self.pick([1, 1, len(shape) - axis])}.get(kind, 1)
            if kind == "slice":
                items.append(self.slice(length))
            elif kind == "int":
                items.append(int(self.rng.integers(-length, length + (self.rng.random() < 0.1 or not length))))
            elif kind == "array":
                items.append(self.anywhere(np.asarray(self.rng.integers(-length, max(length, 1), points))))
            elif kind == "mask":
                items.append(self.anywhere(self.rng.random(shape[axis : axis + used]) < self.pick([0.1, 0.6])))
            else:
                items.append(None if kind == "new" else self.pick([True, True, np.True_, False]))
            axis += used
        if self.rng.random() < 0.3:
            items.insert(len(items) if axis < len(shape) else self.rng.integers(len(items) + 1), ...)
        return tuple(items)

    def shape_of_size(self, size):
        lengths = []
        for _ in range(self.rng.integers(3)):
            lengths.append(self.pick([n for n in range(1, size + 1) if size % n == 0] or [2]))
            size //= lengths[-1]
        return (*lengths, self.pick([size, -1]))

    def operand(self, shape):
        """Something that broadcasts to a shape: perhaps an array that overlaps the target."""
        same = [list(pair) for pair in self.pairs if pair[0].shape == shape]
        partial = tuple(self.pick([length, length, 1]) for length in shape[self.rng.integers(len(shape) + 1) :])
        return self.pick([7, self.anywhere(self.values(shape)), self.anywhere(self.values(partial)), *same[-2:]])

    def view(self, x):
        shape = x[0].shape
        order, target = self.rng.permutation(len(shape)).tolist(), self.shape_of_size(x[0].size)
        letter, key = self.pick("CCFA"), self.key(shape, fancy=False)
        actions = [
            lambda xp, a: a[key],
            lambda xp, a: a[key],
            lambda xp, a: a.transpose(order),
            lambda xp, a: a.reshape(target, order=letter),
            lambda xp, a: a.reshape(target, copy=False),
            lambda xp, a: a.ravel(letter),
            lambda xp, a: a.ravel("K"),
            lambda xp, a: a.squeeze(),
            lambda xp, a: xp.flip(a, order[:1]),
            lambda xp, a: xp.rot90(a, order[0] + 1) if order else a,
            lambda xp, a: xp.broadcast_to(a, (2, *shape)),
            lambda xp, a: a.diagonal(),
        ]
        self.keep(self.both(self.pick(actions), x))

    def read(self, x):
        key = self.key(x[0].shape, fancy=True)
        pair = self.both(lambda xp, a, key: a[key], x, key)
        self.keep(pair and (pair[0].copy(), pair[1].copy()), is_new=True)

    def compute(self, x):
        self.keep(self.both(lambda xp, a, b: a - b, x, self.operand(x[0].shape)))

    def write(self, x):
        def assign(xp, a, key, value):
            a[key] = value

        def increase(xp, a, key, value):
            a[key] += value

        def accumulate(xp, a, key, value):
            if xp is sh:
                a[...] = a.at[key].add(value)
            elif not a.flags.writeable:
                raise ValueError("read-only")
            else:
                places = np.arange(a.size).reshape(a.shape)[key]
                total = np.zeros(a.size, a.dtype)
                np.add.at(total, np.ravel(places), np.broadcast_to(value, places.shape).ravel())
                a += total.reshape(a.shape)

        key = self.key(x[0].shape, fancy=self.rng.random() < 0.6)
        if pair := self.both(lambda xp, a, key: a[key], x, key):
            value = self.operand(pair[0].shape)
            if isinstance(value, list):  # NumPy's fancy assignment does not promise to read before it writes
                value = [value[0].copy(), value[1]]
            self.both(self.pick([assign, assign, increase, accumulate]), x, key, value)

    def update(self, x):
        def subtract(xp, a, b, mask):
            a -= b

        actions = [
            subtract,
            lambda xp, a, b, mask: xp.maximum(a, b, out=a),
            lambda xp, a, b, mask: xp.add(b, 1, out=a, where=mask),
            lambda xp, a, b, mask: xp.copyto(a, -b, where=mask),
        ]
        mask = self.anywhere(np.asarray(self.rng.random(x[0].shape) < 0.5))
        self.both(self.pick(actions), x, self.operand(x[0].shape), mask)

    def look(self, x):
        assert_same(x[1], x[0])

    def run(self):
        steps = [self.view] * 4 + [self.write] * 3 + [self.read, self.compute, self.update, self.look]
        for _ in range(STEPS):
            self.pick(steps)(list(self.pick([pair for pair in self.pairs if pair[0].size or self.rng.random() < 0.2])))
        return zip(*self.pairs)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("layout", [name for name in SETTINGS if name != "compiled"])
def test_a_random_program_gives_what_numpy_gives(layout, seed):
    expected, actual = Program([seed, len(layout), ord(layout[1])], SETTINGS[layout].start()).run()
    sh.block_until_ready(actual)
    assert_same(actual, expected)
