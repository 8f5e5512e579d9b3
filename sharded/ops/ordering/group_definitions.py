"""Statistics and scans of groups from scatters and sorts, which have derivatives and work within any limits."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from sharded.array import Array, wrap
from sharded.kernels.groups.blocks import GroupKernel, GroupScan, Quantiles
from sharded.kernels.groups.monoids import NOWHERE, Earliest, Extreme, Spread, Total, missing
from sharded.kernels.monoids import neutral, without_axes
from sharded.ops.base.array_steps import converted, counting, flattened, reshaped, rows_at, stretched, to_front
from sharded.ops.base.elementwise import where
from sharded.ops.base.operands import INDEX, as_node
from sharded.ops.base.ufunc_call import call_ufunc
from sharded.ops.ordering.sorting import sorted_by, take_in_fibers
from sharded.ops.reductions.segments import binned


class _Groups(NamedTuple):
    """The group of each row, or `size` for none."""

    codes: Array
    size: int

    def combined(self, rows: Array, ufunc: np.ufunc = np.add) -> Array:
        return binned(self.codes, self.size, rows, ufunc)

    def counted(self, rows: Array, skips_nan: bool) -> Array:
        if skips_nan:
            return self.combined(converted(rows == rows, INDEX))
        return stretched(binned(self.codes, self.size)[:, None], (self.size, rows.shape[1]))

    def each(self, table: Array) -> Array:
        return rows_at(table, self.codes.clip(0, self.size - 1))


def _total(statistic: Total, groups: _Groups, rows: Array) -> Array:
    result = count = groups.counted(rows, statistic.skips_nan)
    if ufunc := statistic.ufunc:
        terms = converted(rows, statistic.wide)
        terms = where(rows == rows, terms, neutral(ufunc, statistic.wide)) if statistic.skips_nan else terms
        result = groups.combined(terms, ufunc)
    result = converted(result / count if statistic.is_mean else result, statistic.dtype)
    return where(count < statistic.least, missing(statistic.dtype), result) if statistic.least else result


def _spread(statistic: Spread, groups: _Groups, rows: Array) -> Array:
    def valid(terms: Array) -> Array:
        return where(rows == rows, terms, 0) if statistic.skips_nan else terms

    terms, count = valid(converted(rows, statistic.state_dtypes[1])), groups.counted(rows, statistic.skips_nan)
    deviations = valid(terms - groups.each(groups.combined(terms) / count.clip(1)))
    variance = groups.combined((deviations * deviations.conj()).real) / (count - statistic.ddof).clip(0)
    variance = where(count > (max(0, statistic.ddof) if statistic.skips_nan else 0), variance, np.nan)
    return variance**0.5 if statistic.is_root else variance


def _earliest(statistic: Earliest, groups: _Groups, rows: Array, positions: Array) -> Array:
    positions = where(rows == rows, positions, NOWHERE) if statistic.skips_nan else positions
    wins = (positions == groups.each(groups.combined(positions, np.minimum))) & (positions != NOWHERE)
    chosen = groups.combined(where(wins, counting(len(rows), rows)[:, None], NOWHERE), np.minimum)
    return where(chosen == NOWHERE, missing(rows.dtype), take_in_fibers(rows, chosen, 0))


def _extreme(statistic: Extreme, groups: _Groups, rows: Array, positions: Array) -> Array:
    wins = (rows == groups.each(groups.combined(rows, statistic.ufunc))) | (rows != rows)
    return groups.combined(where(wins, positions, NOWHERE), np.minimum)


def _quantiles(statistic: Quantiles, groups: _Groups, rows: Array) -> Array:
    values, codes = sorted_by(rows.T, 1, rows.T, stretched(groups.codes, rows.T.shape))
    (ordered,) = sorted_by(codes, 1, values)
    sizes, count = binned(groups.codes, groups.size), groups.counted(rows, statistic.rule.skips_nan).T[..., None]

    def take(ranks: Array) -> Array:
        places = (sizes.cumsum() - sizes)[:, None] + ranks
        return reshaped(take_in_fibers(ordered, reshaped(places, (len(places), places[0].size)), 1), places.shape)

    found = statistic.rule(take, count, wrap(as_node(statistic.q)))
    return where(count > 0, found, missing(statistic.dtype)).swapaxes(0, 1)


_DEFINITIONS: dict[type, Any] = {
    Total: _total,
    Spread: _spread,
    Earliest: _earliest,
    Extreme: _extreme,
    Quantiles: _quantiles,
}


def reduced(kernel: GroupKernel, size: int, *inputs: Array) -> Array:
    """What the kernel gives for the codes, the data and any positions."""
    axes, statistic = kernel.axes, kernel.statistic
    codes, x, *positions = (wrap(to_front(as_node(own), axes)) for own in inputs)
    members, kept = x.shape[: len(axes)], without_axes(inputs[1].shape, axes)
    codes, width, copies = converted(codes, INDEX), math.prod(kept), 1
    if math.prod(codes.shape[len(axes) :]) > 1:  # each index of the other axes has groups of its own
        codes, members, width, copies = codes * width + reshaped(counting(width, x), kept), x.shape, 1, width
    codes = reshaped(stretched(reshaped(codes, codes.shape[: len(members)]), members), (math.prod(members),))
    rows = (reshaped(stretched(own, x.shape), (len(codes), width)) for own in (x, *positions))
    groups = _Groups(where(codes < 0, size * copies, codes), size * copies)
    result = _DEFINITIONS[type(statistic)](statistic, groups, *rows)
    return reshaped(converted(result, statistic.dtype), (size, *kept, *kernel.last_axes))


def scanned(kernel: GroupScan, longest: int, *inputs: Array) -> Array:
    """With the groups in order, each element takes in the one 1, 2, 4, ... before it, if that is in its group."""
    codes, x = flattened(inputs[0]), inputs[1]
    codes, order = sorted_by(codes, 0, codes, None)
    rows, places = rows_at(wrap(to_front(as_node(x), kernel.axes)), order), counting(len(codes), x)
    for step in range((longest - 1).bit_length()):
        before = (places - (1 << step)).clip(0)
        joins = reshaped((places >= 1 << step) & (rows_at(codes, before) == codes), (len(codes), *[1] * (x.ndim - 1)))
        rows = where(joins, call_ufunc(kernel.ufunc, rows_at(rows, before), rows), rows)
    return rows_at(rows, sorted_by(order, 0, None)[0])
