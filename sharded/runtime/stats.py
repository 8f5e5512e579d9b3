"""The totals that `sh.stats` gives."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """Running totals since `sh.init`, over all devices. They can also be looked up by name, as in a dict."""

    bytes_moved: int = 0
    """Array data sent from device to device, as if each had done its own blocks."""
    bytes_to_driver: int = 0
    bytes_read: int = 0
    """From files, after decompression."""
    bytes_spilled: int = 0
    driver_calls: int = 0
    """Calls to a device that run, upload or fetch something. Housekeeping is not counted."""
    recoveries: int = 0
    """How often lost devices have been replaced."""
    peak_bytes_per_device: int = 0
    """The most that any device has had in memory: stored blocks, a stage's scratch, and its plans' closures."""
    bytes_held: int = 0
    """What the live arrays take now, in memory or spilled."""
    bytes_cached: int = 0
    """What the driver and the devices have in memory besides: the closures of plans, and copies for recovery."""
    blocks_taken: int = 0
    """Blocks that idle devices have taken over from slow ones. It depends on timing, as results never do."""
    bytes_moved_by_taking: int = 0
    """What was sent for those besides `bytes_moved`: their owners' operands, and their results."""

    def __getitem__(self, name: str) -> int:
        return vars(self)[name]

    def keys(self) -> Iterable[str]:
        return vars(self).keys()
