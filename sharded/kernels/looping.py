"""Running a kernel that knows nothing of batches over a batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Looped:
    """Calls `kernel` for each index along the first axis of the blocks that are `batched`."""

    kernel: Callable[..., Any]
    batched: tuple[bool, ...]

    @property
    def __name__(self) -> str:
        return getattr(self.kernel, "__name__", type(self.kernel).__name__.lower())

    def __call__(self, *blocks: np.ndarray) -> Any:
        count = len(blocks[self.batched.index(True)])
        calls = ([x[i, ...] if own else x for x, own in zip(blocks, self.batched)] for i in range(count))
        results = [self.kernel(*each) for each in calls]
        return tuple(map(np.stack, zip(*results))) if isinstance(results[0], tuple | list) else np.stack(results)
