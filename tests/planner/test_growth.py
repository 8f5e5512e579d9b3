"""Four times the files, arrays or operations take about four times the calls: to record, plan, explain and run."""

import itertools
import sys
import threading

import numpy as np
import pytest

import sharded as sh

pytestmark = pytest.mark.usefixtures("stopped")


def python_calls(action):
    counter = itertools.count()

    def count(frame, event, argument):
        if event == "call":
            next(counter)

    threading.setprofile(count)
    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    return next(counter)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    paths = [tmp_path_factory.getbasetemp() / f"growth-{number}.npy" for number in range(400)]
    for path in paths:
        np.save(path, np.ones((4, 250)))
    return paths


def held(count):
    return [sh.asarray(np.full((4, 250), float(number))) for number in range(count)]


def sum_in_pairs(terms):
    while len(terms) > 1:
        terms = [sum(terms[at + 1 : at + 2], terms[at]) for at in range(0, len(terms), 2)]
    return terms[0]


def shifted_sum(count):
    x = sh.arange(1000.0).block_until_ready()
    return sum_in_pairs([x[at : at + 500] for at in range(count)])


def stack_of_slices(paths):
    x = sh.load(paths)
    return sh.stack([x[4 * at, :8] for at in reversed(range(len(paths)))]).sum(0)


def stack_of_gathers(count):
    x, indices = sh.compute(sh.arange(4000.0), sh.arange(200))
    return sh.stack([x[indices + shift] for shift in range(count)])


WORK = {
    "a list of files": (100, lambda paths: sh.load(paths).mean(0)),
    "a stack of files": (50, lambda paths: sh.stack([sh.load(path) for path in paths]).mean(0)),
    "a stack of scaled files": (25, lambda paths: sh.stack([2 * sh.load(path) for path in paths]).mean(0)),
    "held arrays end to end": (30, lambda paths: sh.concatenate(held(len(paths))).sum(0)),
    "host arrays end to end": (100, lambda paths: sh.concatenate([np.ones(50) for _ in paths]).sum()),
    "a sum of many terms": (100, lambda paths: sum_in_pairs([sh.load(path) for path in paths])),
    "a sum of shifted slices": (60, lambda paths: shifted_sum(len(paths))),
    "a median across held arrays": (50, lambda paths: sh.median(sh.stack(held(len(paths))), axis=0)),
    "a median across scaled files": (50, lambda paths: sh.median(sh.stack([2 * sh.load(each) for each in paths]), 0)),
    "a stack of slices of a file": (100, stack_of_slices),
    "a stack of gathers": (100, lambda paths: stack_of_gathers(len(paths))),
    "many results": (15, lambda paths: [x.sum() for x in held(len(paths))]),
}


@pytest.mark.parametrize(("count", "work"), WORK.values(), ids=WORK)
def test_work_is_linear(paths, count, work):
    def run(count):
        result = work(paths[:count])
        sh.explain(result)
        sh.block_until_ready(result)

    def calls(count):
        sh.shutdown()
        sh.init(2, backend="local", split_above=1024, memory_limit="512KiB")
        return python_calls(lambda: run(count))

    calls(2)  # for what is imported and cached once
    assert calls(4 * count) < 5 * calls(count)


def test_the_layers_of_a_long_stack_are_computed_whole_and_once():
    sh.init(2, backend="local", split_above=1024, memory_limit="512KiB")
    x = stack_of_gathers(200)
    assert sh.explain(x).stages[-1].block[1] == 100
    np.testing.assert_array_equal(x, np.add.outer(np.arange(200), np.arange(200)))


def test_the_plan_of_a_list_does_not_grow_with_it(paths):
    sh.init(2, backend="local", split_above=1024)
    few, many = (sh.load(paths[:count]).mean(0) for count in (10, 400))
    assert python_calls(lambda: sh.explain(many)) < python_calls(lambda: sh.explain(few)) * 1.5 + 3 * 400
