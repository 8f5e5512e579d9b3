"""Running a kernel that knows nothing of batches over a batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Looped:
    """Calls `kernel` for each index along the first axis of the blocks that are `batched`."""

    kernel: Callable[..., np.ndarray]
    batched: tuple[bool, ...]

    @property
    def __name__(self) -> str:
        return getattr(self.kernel, "__name__", type(self.kernel).__name__.lower())

    def __call__(self, *blocks: np.ndarray) -> np.ndarray:
        count = len(blocks[self.batched.index(True)])
        calls = ([x[i, ...] if own else x for x, own in zip(blocks, self.batched)] for i in range(count))
        return np.stack([self.kernel(*each) for each in calls])
