"""Every differentiable row of the case table: against finite differences, and on one other layout."""

import functools
import warnings

import numpy as np
import pytest

import sharded as sh
from sharded import trees
from tests.autodiff.checking import assert_close, check_derivatives, directions
from tests.harness import SETTINGS, all_cases, use

pytestmark = pytest.mark.filterwarnings("ignore")


def is_inexact(x):
    return x.dtype.kind in "fc"


def has_derivative(row):
    """Rows with values that are not finite are not smooth."""
    if not row.differentiable or not any(is_inexact(x) and x.size for x in row.inputs):
        return False
    with np.errstate(all="ignore"):
        results = [np.asarray(y) for y in trees.leaves(row.function(np, *(x.copy() for x in row.inputs)))]
    return any(map(is_inexact, results)) and all(np.isfinite(y).all() for y in results if is_inexact(y))


def as_function(row, put):
    """The row as a function from its floating-point inputs, in double precision, to its floating-point results."""

    def function(*xs):
        given = iter(xs)
        args = [sh.array(next(given)) if is_inexact(x) else put(x) for x in row.inputs]
        return tuple(filter(is_inexact, trees.leaves(row.function(sh, *args))))

    return function, [x.astype(np.promote_types(x.dtype, float)) for x in row.inputs if is_inexact(x)]


@functools.cache
def rows():
    with warnings.catch_warnings(action="ignore"):
        return {name: row for name, row in all_cases().items() if has_derivative(row)}


def gradients(row, put):
    function, values = as_function(row, put)
    xs = list(map(put, values))
    results, backward = sh.vjp(function, *xs)
    found = backward(directions(results, np.random.default_rng(0)))
    assert [each.sharding for each in found] == [x.sharding for x in xs]
    return sh.device_get(found)


@pytest.mark.parametrize("name", rows())
def test_row_agrees_with_finite_differences(name):
    use(1)
    check_derivatives(*as_function(rows()[name], sh.asarray), order=2)


@pytest.mark.parametrize(
    ("setting", "name"),
    [(setting, name) for first, setting in enumerate(SETTINGS) for name in list(rows())[first :: len(SETTINGS)]],
)
def test_gradient_is_the_same_on_another_layout(setting, name):
    put = SETTINGS[setting].start()
    alone = functools.partial(sh.device_put, device=sh.devices()[0])
    assert_close(gradients(rows()[name], put), gradients(rows()[name], alone), 1e-9)
