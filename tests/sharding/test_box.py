import itertools
import math

import numpy as np

from sharded.sharding.box import blocks, fit_block, intersect_spans, span_within, split_span
from sharded.sharding.layout import even_cuts

SPANS = [range(start, stop, step) for start in (0, 3, 7) for stop in (0, 8, 31) for step in (1, 2, 3, 6, 20)]


def test_intersection_and_position_of_strided_spans():
    for a, b in itertools.product(SPANS, SPANS):
        both = intersect_spans(a, b)
        assert list(both) == sorted(set(a) & set(b))
        assert [b[i] for i in span_within(both, b)] == list(both)


def test_a_split_span_is_all_there_even_with_empty_intervals():
    cuts = [0, 0, 1, 2, 3, 4, 5, 9, 9, 30, 31, 31]
    for span in SPANS:
        parts = split_span(span, cuts)
        assert [i for _, part in parts for i in part] == list(span)
        assert all(cuts[number] <= part[0] and part[-1] < cuts[number + 1] for number, part in parts)


def test_blocks_cover_a_box_once_in_the_given_order():
    found = list(blocks((range(3, 8), range(4)), (4, 2), order=(1, 0)))
    assert found == [(rows, columns) for columns in (range(2), range(2, 4)) for rows in (range(3, 4), range(4, 8))]


def test_a_block_fills_the_fastest_axes_in_whole_grains():
    assert fit_block((100, 30, 8), 500) == (2, 30, 8)
    assert fit_block((100, 30, 8), 500, grain=(10, 4, 8)) == (10, 4, 8)
    assert fit_block((100, 30, 8), 500, order=(2, 1, 0)) == (100, 5, 1)
    assert math.prod(fit_block((100, 30, 8), 1, grain=(10, 4, 8))) == 320


def test_cuts_are_those_of_array_split():
    for length, parts in itertools.product(range(12), range(1, 9)):
        assert np.diff(even_cuts(length, parts)).tolist() == list(map(len, np.array_split(range(length), parts)))
