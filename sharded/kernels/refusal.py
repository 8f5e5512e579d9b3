"""An error that only the data can show."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Refusal:
    """Passes a block on, unless any of its elements is true."""

    error: type[Exception]
    message: str

    def __call__(self, is_bad: np.ndarray) -> np.ndarray:
        if is_bad.any():
            raise self.error(self.message)
        return is_bad.copy()
