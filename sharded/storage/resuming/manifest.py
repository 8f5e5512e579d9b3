"""What a resumable draft says of itself, by which a later save knows whether it is its own."""

from __future__ import annotations

import hashlib
import json
import logging
from dataclasses import asdict, dataclass, replace
from typing import Any

VERSION = 1
KEPT_S = 7 * 24 * 3600
"""How long other saves spare a resumable draft after it was last written to."""

_DIFFERENCES = {
    "releases": "was written with other releases of sharded, NumPy or Python",
    "computation": "is of another computation",
    "sources": "was made from other files, or from earlier versions of them",
    "chunks": "has other chunks or codecs",
    "devices": "was computed with other devices, shardings or limits, on which the last bits of its floats depend",
}
_log = logging.getLogger("sharded")


@dataclass(frozen=True)
class Manifest:
    """Digests of all that a save's bytes depend on."""

    releases: str
    computation: str
    sources: str
    devices: str
    """Empty if any devices give the same bits."""
    chunks: str = ""

    def with_chunks(self, encoding: Any) -> Manifest:
        """For a description that JSON can hold."""
        return replace(self, chunks=hashlib.sha256(json.dumps(encoding, sort_keys=True).encode()).hexdigest())

    @property
    def document(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}

    def matches(self, document: Any, label: str, where: str) -> bool:
        """Whether it is that of a draft of `label`, which lies `where`. If not, the log says why."""
        if not isinstance(document, dict) or not isinstance(version := document.get("version"), int):
            why = "has a damaged manifest"
        elif version > VERSION:
            raise ValueError(
                f"cannot resume {label}: its draft has a manifest of version {version}, and this release of sharded "
                f"knows only versions up to {VERSION}. Upgrade sharded, or delete {where}"
            )
        elif differences := [why for part, why in _DIFFERENCES.items() if document.get(part) != getattr(self, part)]:
            why = differences[0]
        else:
            return True
        _log.warning("the save to %s starts anew and deletes the draft that it found, which %s", label, why)
        return False
