"""The expressions that one_liners.py times, and their inputs."""

import numpy as np

LONG = 1 << 23
INPUTS = {
    "a": lambda rng: rng.random((3000, 4000)),
    "b": lambda rng: rng.random((3000, 4000)),
    "cube": lambda rng: rng.random((360, 180, 360), dtype="f4"),
    "gappy": lambda rng: np.where(rng.random((360, 180, 360)) < 0.1, np.nan, rng.random((360, 180, 360))).astype("f4"),
    "v": lambda rng: rng.random(LONG),
    "w": lambda rng: rng.random(LONG),
    "points": lambda rng: rng.random((LONG // 2, 3)),
    "few": lambda rng: rng.random((4000, 3)),
    "tall": lambda rng: rng.random((400_000, 32)),
    "square": lambda rng: rng.random((1500, 1500)) + 40 * np.eye(1500),
    "stack": lambda rng: rng.random((500_000, 3, 3)) + 3 * np.eye(3),
    "image": lambda rng: rng.integers(0, 256, (4000, 4000, 3), dtype="u1"),
    "labels": lambda rng: rng.integers(0, 1000, LONG),
    "keys": lambda rng: rng.integers(0, LONG // 2, LONG),
    "order": lambda rng: rng.permutation(LONG),
    "rows": lambda rng: rng.permutation(400_000),
    "z": lambda rng: rng.random((2048, 2048)) + 1j * rng.random((2048, 2048)),
}


def masked_write(xp, a):
    a = a.copy()
    a[a < 0.3] = 0
    return a


def interior_write(xp, a, b):
    a = a.copy()
    a[1:-1, 1:-1] += 0.25 * (b[2:, 1:-1] - b[:-2, 1:-1])
    return a


def scatter_add(xp, keys, v):
    total = xp.zeros(LONG // 2)
    xp.add.at(total, keys, v)
    return total


def scatter_set(xp, order, v):
    out = xp.zeros(LONG)
    out[order] = v
    return out


# A function's parameters after `xp` name its inputs.
EVERYDAY = {
    "scale": lambda xp, a: a * 2 + 1,
    "transpose": lambda xp, a: a.T,
    "flip": lambda xp, a: a[::-1, ::-1],
    "every_other": lambda xp, a: a[::2, ::2],
    "channels_first": lambda xp, image: xp.moveaxis(image, -1, 0),
    "grey": lambda xp, image: (image * xp.asarray([0.299, 0.587, 0.114], dtype="f4")).sum(axis=-1),
    "block_mean": lambda xp, cube: cube.reshape(360, 45, 4, 90, 4).mean(axis=(2, 4)),
    "concat_columns": lambda xp, a, b: xp.concatenate([a, b], axis=1),
    "pad_reflect": lambda xp, a: xp.pad(a, 2, mode="reflect"),
    "repeat": lambda xp, v: xp.repeat(v, 3),
    "tile": lambda xp, few: xp.tile(few, (1000, 1)),
    "triu": lambda xp, a: xp.triu(a),
    "masked_write": masked_write,
    "interior_write": interior_write,
    "row_norms": lambda xp, points: xp.linalg.norm(points, axis=1),
    "cross": lambda xp, points: xp.cross(points, points[::-1]),
    "nearest": lambda xp, few: ((few[:, None] - few[None, :1000]) ** 2).sum(axis=-1).argmin(axis=0),
    "nanmedian_time": lambda xp, gappy: xp.nanmedian(gappy, axis=0),
    "median_all": lambda xp, a: xp.median(a),
    "percentiles_rows": lambda xp, a: xp.percentile(a, [5, 95], axis=1),
    "rolling_max": lambda xp, v: xp.lib.stride_tricks.sliding_window_view(v, 16).max(axis=-1),
    "convolve": lambda xp, v: xp.convolve(v, xp.ones(31) / 31, mode="same"),
    "gradient": lambda xp, cube: xp.gradient(cube, axis=1),
    "running_max": lambda xp, v: xp.maximum.accumulate(v),
    "histogram": lambda xp, v: xp.histogram(v, bins=100)[0],
    "histogram2d": lambda xp, v, w: xp.histogram2d(v, w, bins=50)[0],
    "bincount": lambda xp, labels, v: xp.bincount(labels, weights=v),
    "digitize": lambda xp, v: xp.digitize(v, xp.linspace(0, 1, 50)),
    "interp": lambda xp, v: xp.interp(v, xp.linspace(0, 1, 500), xp.linspace(0, 1, 500) ** 2),
    "argsort": lambda xp, v: xp.argsort(v),
    "sort_rows": lambda xp, a: xp.sort(a, axis=1),
    "top_100": lambda xp, v: xp.sort(xp.partition(v, -100)[-100:]),
    "unique_few": lambda xp, labels: xp.unique(labels, return_counts=True)[1],
    "unique_inverse": lambda xp, keys: xp.unique(keys, return_inverse=True)[1],
    "isin": lambda xp, keys, labels: xp.isin(keys, labels),
    "shuffle": lambda xp, v, order: v[order],
    "shuffle_rows": lambda xp, tall, rows: tall[rows],
    "lookup_table": lambda xp, image: xp.linspace(0, 1, 256, dtype="f4")[image],
    "filter_rows": lambda xp, points: points[points[:, 0] > 0.5],
    "nonzero": lambda xp, a: xp.argwhere(a > 0.99),
    "scatter_add": scatter_add,
    "scatter_set": scatter_set,
    "matrix_vector": lambda xp, a, b: a @ b[0],
    "covariance": lambda xp, tall: xp.cov(tall, rowvar=False),
    "row_dots": lambda xp, a, b: xp.einsum("ij,ij->i", a, b),
    "small_products": lambda xp, stack: stack @ stack,
    "solve": lambda xp, square: xp.linalg.solve(square, square[0]),
    "cholesky": lambda xp, square: xp.linalg.cholesky(square + square.T),
    "fft2": lambda xp, z: xp.fft.fft2(z),
    "rfft_time": lambda xp, cube: abs(xp.fft.rfft(cube, axis=0)),
    "fft_long": lambda xp, v: xp.fft.rfft(v),
    "complex_chain": lambda xp, z: abs(z * z.conj() + z * z),
    "integer_hash": lambda xp, keys: (keys * 2654435761 % 1000003) // 7,
    "normal": lambda xp: xp.random.default_rng(0).normal(size=LONG) * 0,
}


# Other spellings, axes and dtypes of the same kinds of work.
VARIANTS = {
    "narrow": lambda xp, a: a.astype("f4"),
    "swap_axes": lambda xp, cube: cube.transpose(1, 0, 2),
    "reverse_axes": lambda xp, cube: cube.T,
    "rotate_image": lambda xp, image: xp.rot90(image),
    "swap_channels": lambda xp, image: image[..., ::-1],
    "one_column": lambda xp, points: points[:, 1],
    "roll_columns": lambda xp, a: xp.roll(a, 7, axis=1),
    "pair_up": lambda xp, v, w: xp.stack([v, w], axis=-1),
    "upsample": lambda xp, a: xp.repeat(a[:1500], 2, axis=1),
    "pad_constant": lambda xp, cube: xp.pad(cube, 1),
    "diff_columns": lambda xp, a: xp.diff(a, axis=1),
    "clip": lambda xp, a: xp.clip(a, 0.2, 0.8),
    "channel_means": lambda xp, image: image.mean(axis=(0, 1)),
    "bounding_box": lambda xp, points: xp.ptp(points, axis=0),
    "cumsum_short": lambda xp, points: xp.cumsum(points, axis=1),
    "count_above": lambda xp, a: xp.count_nonzero(a > 0.5, axis=0),
    "histogram_of_bytes": lambda xp, image: xp.bincount(image.ravel()),
    "search_table": lambda xp, v: xp.searchsorted(xp.linspace(0, 1, 100_000), v[: LONG // 4]),
    "quartiles": lambda xp, v: xp.quantile(v, [0.25, 0.75]),
    "median_columns": lambda xp, tall: xp.median(tall, axis=0),
    "nearest_ten": lambda xp, a: xp.sort(xp.partition(a, 10, axis=1)[:, :10], axis=1),
    "partition_half": lambda xp, v: xp.partition(v, LONG // 2)[: LONG // 2].max(),
    "unique_keys": lambda xp, keys: xp.unique(keys),
    "sort_labels": lambda xp, labels: xp.sort(labels),
    "take_columns": lambda xp, a, rows: a[:, rows[:2000] % 4000],
    "take_in_rows": lambda xp, tall, labels: xp.take_along_axis(tall, labels[:400_000, None] % 32, axis=1),
    "embedding": lambda xp, tall, labels: tall[:1000][labels[:400_000]],
    "sample": lambda xp, v, keys: v[keys[: LONG // 4]],
    "positive_values": lambda xp, v: v[v > 0.5],
    "group_sums": lambda xp, keys, v: xp.bincount(keys, weights=v),
    "vector_matrix": lambda xp, a: a[:, 0] @ a,
    "dot": lambda xp, v, w: v @ w,
    "tall_product": lambda xp, tall: tall @ tall[:32],
    "rotate_points": lambda xp, points, few: points @ few[:3],
    "outer": lambda xp, few: xp.outer(few[:, 0], few[:, 1]),
    "small_inverses": lambda xp, stack: xp.linalg.inv(stack),
    "small_determinants": lambda xp, stack: xp.linalg.det(stack),
    "inverse": lambda xp, square: xp.linalg.inv(square),
    "eigenvalues": lambda xp, square: xp.linalg.eigvalsh(square + square.T),
    "fft_rows": lambda xp, a: xp.fft.rfft(a, axis=1),
    "fft_round_trip": lambda xp, z: xp.fft.ifft(xp.fft.fft(z.ravel())),
}
