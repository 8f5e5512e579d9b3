"""NumPy's `lib` namespace, under which other libraries look for `sliding_window_view`."""

from sharded.lib import stride_tricks

__all__ = ["stride_tricks"]
