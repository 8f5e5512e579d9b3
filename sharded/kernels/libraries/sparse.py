"""Products of a block with a sparse array, by SciPy."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from sharded.kernels.libraries.resources import empty
from sharded.sharding.box import Shape

_TILE_BYTES = 1 << 20
_FEWEST_VECTORS = 8


@dataclass(frozen=True)
class SparseProduct:
    """Multiplies the block's last `axes` axes, as one vector, by a matrix. Its rows become axes of this `shape`."""

    axes: int
    shape: Shape

    def __call__(self, block: np.ndarray, data: np.ndarray, row: np.ndarray, column: np.ndarray) -> np.ndarray:
        from scipy.sparse import csr_array

        others = block.shape[: block.ndim - self.axes]
        vectors = block.reshape(math.prod(others), -1)
        matrix = csr_array((data, (row, column)), (math.prod(self.shape), vectors.shape[1]))
        out = empty((len(vectors), matrix.shape[0]), block.dtype)
        count = max(_FEWEST_VECTORS, _TILE_BYTES // (max(matrix.shape) * block.itemsize))  # SciPy transposes them
        for start in range(0, len(vectors), count):
            out[start : start + count] = (matrix @ vectors[start : start + count].T).T
        return out.reshape(others + self.shape)
