"""Windows, at the path that they have in NumPy."""

from sharded.ops.math.windows import sliding_window_view

__all__ = ["sliding_window_view"]
