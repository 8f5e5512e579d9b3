"""`sh.profile`."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator

__all__ = ["profile"]


@contextlib.contextmanager
def profile(path: str | os.PathLike) -> Iterator[None]:
    """Writes a timeline of each device during a `with` block, which https://ui.perfetto.dev opens.

    Arrays are lazy, so it shows what is computed inside the block, wherever that was recorded.
    """
    from sharded.runtime.driver.profiling import RECORDINGS, Recording  # it brings the planner with it

    path = os.path.abspath(path)
    with open(path, "a"):  # a path that cannot be written is refused before the work, not after it
        pass
    RECORDINGS.append(recording := Recording())
    try:
        yield
    finally:
        RECORDINGS.remove(recording)
        with open(path, "w") as file:
            json.dump(recording.trace(), file)
