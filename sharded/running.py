"""What the transforms may ask of the runtime: not to cut a call into several runs."""

from __future__ import annotations

from sharded.runtime.pacing import one_piece as one_piece
