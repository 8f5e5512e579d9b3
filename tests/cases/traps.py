"""Traps for chunked and sharded arrays. An address credits the public report that prompted a case."""

import numpy as np
from numpy import inf, nan

from tests.harness import case


def ramp(*shape, dtype="i8"):
    """Distinct values out of order, so a misplaced element shows."""
    n = int(np.prod(shape))
    return (np.arange(n) * 37 % 10007 % 101 + np.arange(n) // 101 * 101).astype(dtype).reshape(shape)


def assign(x, key, value):
    y = x.copy()
    y[key] = value
    return y


def _inplace_seen_by_alias(xp, x):
    y = x.copy()
    alias = y
    y *= 3
    return alias


def _ufunc_out(xp, x):
    out = xp.zeros_like(x)
    xp.add(x, 5, out=out, where=x > 30)
    return out


def _einsum_twice(xp, x):
    y = xp.where(x > 50, 0, x)
    return xp.einsum("ak,bk->ab", y, y)


def _dot_after_set(xp, x):
    y = assign(x, x < 10, 1)
    return xp.dot(y, y)


def _first_in_later_block(background, value):
    x = np.full((5, 7), background)
    x[0, 5] = x[1, 0] = value
    return x


CASES = [
    # https://github.com/dask/dask/issues/2794
    case("min_after_mask_empties_shards", lambda xp, x: x[x > 30].min(), np.array([1, 2, 3, 40, 5, 60, 7])),
    # https://github.com/dask/dask/issues/3906
    case("std_after_mask_empties_shards", lambda xp, x: x[x > 0].std(), np.array([-1.0, -2, -3, 4, 9, 6, 11])),
    # https://github.com/dask/dask/issues/10327
    case("row_max_after_row_filter", lambda xp, x: x[x[:, 1] > 14].max(axis=1), np.arange(28).reshape(7, 4)),
    # https://github.com/mars-project/mars/pull/3134
    case(
        "cumsum_first_shard_empty", lambda xp, x: xp.cumsum(x[x != 0], axis=0), np.array([0, 0, 0, 4, 0, 6, 0, 0, 0, 2])
    ),
    # https://github.com/dask/dask/issues/2780
    case("broadcast_length_zero", lambda xp, a, b: a + b, ramp(4, 1), np.zeros((1, 0))),
    # https://github.com/dask/dask/issues/2561
    case("reshape_size_zero", lambda xp, x: x.reshape(7, -1), np.zeros((7, 0, 2))),
    # https://github.com/helmholtz-analytics/heat/issues/753
    case("diff_axis_of_length_one", lambda xp, x: xp.diff(x, axis=1), ramp(7, 1)),
    # https://github.com/dask/dask/issues/8929
    case("argmax_zero_d", lambda xp, x: xp.argmax(x), np.array(2.5)),
    # https://github.com/pytorch/pytorch/issues/162692
    case("mean_uneven_shards", lambda xp, x: x.mean(), np.array([1.0, 1, 1, 1, 1, 1, 99])),
    # https://github.com/pytorch/pytorch/issues/163193
    case("scalar_added_to_partial_sum", lambda xp, x: x.sum(axis=0) + 1000, ramp(7, 4)),
    # https://github.com/pytorch/pytorch/issues/168940
    case("argmax_global_index", lambda xp, x: x.argmax(axis=1), ramp(4, 8)),
    # https://github.com/dask/dask/issues/773
    case(
        "nanmin_all_nan_shard",
        lambda xp, x: xp.nanmin(x),
        np.array([nan, nan, nan, 6, 2, nan, 8]),
        differentiable=False,
    ),
    # https://github.com/dask/dask/issues/12068
    case("nanvar_with_inf", lambda xp, x: xp.nanvar(x), np.array([2.0, inf, 4, nan, 1, 3, 5]), differentiable=False),
    # https://github.com/dask/dask/issues/78
    case(
        "var_large_offset",
        lambda xp, x: x.var(ddof=1),
        2.0**32 + np.array([0.0, 3, 6, 1, 4, 7, 7, 4]),
        differentiable=False,
    ),
    # https://github.com/pydata/xarray/issues/7541
    case("std_complex_axis", lambda xp, x: x.std(axis=0), ramp(7, 2) * 1j + 1),
    # https://github.com/jax-ml/jax/issues/21403
    case("cumsum_along_sharded_axis", lambda xp, x: xp.cumsum(x, axis=-1), ramp(4, 8)),
    # https://github.com/helmholtz-analytics/heat/issues/623
    case("median_along_sharded_axis", lambda xp, x: xp.median(x, axis=0), ramp(8, 2, dtype="f8")),
    # https://github.com/dask/dask/issues/1394
    case("mean_stays_float32", lambda xp, x: x.mean(axis=1), ramp(7, 4, dtype="f4")),
    # https://github.com/dask/dask/issues/2574
    case("zero_d_operand_is_strong", lambda xp, a, b: a * b.max(), ramp(7, dtype="f4"), ramp(5, dtype="f8")),
    # https://github.com/dask/dask/issues/11732
    case(
        "asarray_honours_dtype",
        lambda xp, x: xp.asarray(x, dtype="int16", like=x),
        np.array([0.5, 1.5, -2.5, 7.9]),
        differentiable=False,
    ),
    # https://github.com/dask/dask/issues/11985
    case("tensordot_bool", lambda xp, a, b: xp.tensordot(a, b, axes=1), ramp(4, 7) > 30, ramp(7, 2) > 30),
    # https://github.com/dask/dask/issues/6127
    case("pad_mean_integer", lambda xp, x: xp.pad(x, 2, mode="mean"), np.array([1, 2, 4, 8, 12])),
    # https://github.com/dask/dask/issues/1647
    case("concatenate_big_endian", lambda xp, a, b: xp.concatenate([a, b]), ramp(5, dtype=">i4"), ramp(4, dtype=">i4")),
    # https://github.com/dask/dask/pull/12380
    case("quantile_float32", lambda xp, x: xp.nanquantile(x, 0.25, axis=0), ramp(7, 4, dtype="f4")),
    # https://github.com/dask/dask/issues/3579
    case("reverse_slice_from_zero", lambda xp, x: x[0::-2, 3:0:-2], ramp(7, 4)),
    # https://github.com/dask/dask/issues/2994
    case("slice_stop_before_start", lambda xp, x: x[5:1], ramp(7, 4)),
    # https://github.com/dask/dask/issues/11614
    case("mask_selects_over_256", lambda xp, x: x[np.abs(np.arange(1000) - 600) < 145], np.arange(1000)),
    # https://github.com/dask/dask/pull/12590
    case("take_long_repeating_index", lambda xp, x: x[np.arange(300) * 5 % 7], ramp(7)),
    # https://github.com/dask/dask/issues/433
    case("pointwise_two_lists", lambda xp, x: x[[4, 0, -1, 2], [0, 6, 3, -2]], ramp(5, 7)),
    # https://github.com/dask/dask/pull/10854
    case("index_uint64", lambda xp, x, i: x[i], ramp(8), np.array([7, 2, 2, 5], "u8")),
    # https://github.com/dask/dask/issues/11984
    case("take_bool_is_integer", lambda xp, x: xp.take(x, np.array([False, True, True, False])), ramp(4) + 5),
    # https://github.com/dask/dask/issues/133
    case("list_index_then_newaxis", lambda xp, x: x[[6, 1, 3]][:, None][::-1], ramp(7, 4)),
    # https://github.com/dask/dask/issues/5198
    case("set_by_sharded_int_index", lambda xp, x, i: assign(x, i, -9), ramp(7), np.array([0, 5, -1, 3])),
    # https://github.com/dask/dask/issues/6711
    case("set_mask_from_masked_values", lambda xp, x, y: assign(x, x > 20, y[x > 20]), ramp(7), -ramp(7)),
    # https://github.com/dask/dask/pull/3767
    case("set_mask_sharded_differently", lambda xp, x, y: assign(x, y[2:] > 30, -9), ramp(7), ramp(9)),
    # https://github.com/jax-ml/jax/issues/18434
    case("set_overlapping_shift", lambda xp, x: assign(x, slice(2, None), x[:-2]), ramp(8, 4)),
    # https://github.com/dask/dask/issues/5199
    case("inplace_op_seen_by_alias", _inplace_seen_by_alias, ramp(7)),
    # https://github.com/dask/dask/issues/429
    case("ufunc_out_and_where", _ufunc_out, ramp(7)),
    # https://github.com/dask/dask/issues/8634
    case("reshape_neither_split_nor_merge", lambda xp, x: x.reshape(5, 8), ramp(4, 10)),
    # https://github.com/pytorch/pytorch/issues/143372
    case("ravel_uneven_shards", lambda xp, x: x.reshape(-1), ramp(7, 5)),
    # https://github.com/pytorch/pytorch/pull/179509
    case("reshape_inner_axis_sharded", lambda xp, x: x.reshape(4, 12), ramp(2, 6, 4)),
    # https://github.com/dask/dask/issues/6127
    case("pad_wider_than_array", lambda xp, x: xp.pad(x, (9, 6), mode="wrap"), ramp(4)),
    # https://github.com/dask/dask/issues/6597
    case("halo_larger_than_last_shard", lambda xp, x: xp.gradient(x, edge_order=2, axis=0), ramp(7, dtype="f8")),
    # https://github.com/helmholtz-analytics/heat/issues/871
    case("matmul_same_split_axis", lambda xp, a, b: a @ b, ramp(4, 4), ramp(4, 4)[::-1].copy()),
    # https://github.com/dask/dask/issues/5472
    case("tensordot_same_operand", lambda xp, x: xp.tensordot(x, x, axes=2), ramp(7, 2)),
    # https://github.com/dask/dask/issues/8131
    case("einsum_same_intermediate_twice", _einsum_twice, ramp(5, 2)),
    # https://github.com/dask/dask/issues/6907
    case("dot_same_intermediate_twice", _dot_after_set, ramp(6, 6)),
    # https://github.com/dask/dask/issues/1903
    case("arange_float_step", lambda xp: xp.arange(1.0, 3.2, 0.1)),
    # https://github.com/dask/dask/issues/11706
    case("arange_near_int64_limit", lambda xp: xp.arange(2**63 - 30, 2**63 - 2, 4)),
    # https://github.com/dask/dask/pull/8676
    case("linspace_one_point", lambda xp: xp.linspace(4.0, 9.0, 1)),
    # https://github.com/dask/dask/issues/11989
    case("percentile_scalar_q_shape", lambda xp, x: xp.percentile(x, 100), ramp(7, dtype="f8")),
    # https://github.com/data-apis/array-api-compat/pull/375
    case(
        "searchsorted_python_scalar",
        lambda xp, x: xp.searchsorted(x, 4, side="right"),
        np.array([1, 4, 4, 4, 4, 4, 4, 9]),
    ),
    # The first maximum in row-major order is not in the first block.
    case("argmax_tie_2d", lambda xp, x: x.argmax(), _first_in_later_block(0.0, 8)),
    # The first NaN in row-major order wins.
    case("argmin_first_nan_2d", lambda xp, x: x.argmin(), _first_in_later_block(1.0, nan)),
    # NumPy accumulates a float16 mean in float32.
    case("mean_float16", lambda xp, x: x.mean(), np.full(7, 30000, "f2"), differentiable=False),
    # An integer mean accumulates in float64.
    case("mean_int64_overflow", lambda xp, x: x.mean(), np.full(7, 2**62)),
    # uint64 partials must not pass through float or int64.
    case("sum_uint64_exact", lambda xp, x: x.sum(), np.array([2**63, 1, 1, 1, 1, 1, 2], "u8")),
    # The carry of a boolean scan is an integer.
    case("cumsum_bool", lambda xp, x: xp.cumsum(x, axis=0), np.ones(7, bool)),
    # initial= is added once, not once per shard.
    case("sum_initial_once", lambda xp, x: xp.sum(x, initial=1000), ramp(7)),
    # where= also changes the count.
    case("mean_where", lambda xp, x: xp.mean(x, where=x > 40), ramp(7, dtype="f8")),
    # NaNs in several shards collapse to one.
    case("unique_nan_values", lambda xp, x: xp.unique(x), np.array([nan, 2, 1, nan, 2, 5, nan]), differentiable=False),
    # The collapsed NaN carries the full count.
    case(
        "unique_nan_counts",
        lambda xp, x: xp.unique(x, return_counts=True)[1],
        np.array([nan, 2, 1, nan, 2, 5, nan]),
        differentiable=False,
    ),
    # Repeated and negative indices name the same element.
    case(
        "set_duplicates_last_wins", lambda xp, x: assign(x, [6, 0, -1, 0, 3], np.array([-1, -2, -3, -4, -5])), ramp(7)
    ),
    # Assignment casts the value, never the target.
    case("set_mask_keeps_dtype", lambda xp, x: assign(x, x > 30, 2.75), ramp(7, dtype="i2")),
    # diff of booleans is 'not equal'.
    case("diff_bool", lambda xp, x: xp.diff(x), ramp(7) > 30),
    # The halo spans two shards.
    case("diff_order_exceeds_shard", lambda xp, x: xp.diff(x, n=5), ramp(8)),
    # Inner splits differ, and int8 wraps without widening.
    case("matmul_misaligned_int8", lambda xp, a, b: a[:, 1:] @ b, ramp(4, 8, dtype="i1"), ramp(7, 5, dtype="i1")),
    # Order is logical, not memory order.
    case("fortran_input_ravel", lambda xp, x: x.ravel(), np.asfortranarray(ramp(5, 7))),
    # The mean of durations is a duration.
    case("timedelta_mean", lambda xp, x: x.mean(), ramp(7).astype("m8[s]")),
    # NaT propagates like NaN.
    case("datetime_min_nat", lambda xp, x: x.min(), np.array([5, 3, 9, 8, "NaT", 1, 7], "M8[D]")),
    # NEP 50: comparing with an out-of-range int is allowed.
    case("uint8_compare_out_of_range", lambda xp, x: x > -1, ramp(7, dtype="u1")),
    # The common type is float64.
    case("uint64_plus_int64", lambda xp, a, b: a + b, ramp(7, dtype="u8"), ramp(7)),
    # NumPy's unsigned and narrow scalars must not wrap around as lengths and offsets.
    case("narrow_taper_length", lambda xp: (xp.bartlett(np.uint8(5)), xp.kaiser(np.int8(100), 2))),
    case("unsigned_offset", lambda xp, x: (xp.diagflat(x, np.uint8(1)), *xp.triu_indices(3, np.uint8(0))), ramp(4)),
    # NEP 50: concatenate takes Python's numbers as weak, but append does not.
    case(
        "numbers_joined_to_an_array",
        lambda xp, x: (
            xp.concatenate([x, 1], axis=None),
            xp.concatenate([x, 1], axis=None, dtype="u2"),
            xp.concatenate([1.5, x], axis=None),
            xp.union1d(x, 1),
            xp.append(x, 1),
        ),
        ramp(7, dtype="u1"),
    ),
    # What is not an array of the same shape is unequal, and no error.
    case(
        "unequal_to_none_and_ragged",
        lambda xp, x: xp.asarray([f(x, other) for f in (xp.array_equal, xp.array_equiv) for other in (None, [1, [2]])]),
        ramp(2),
    ),
]
