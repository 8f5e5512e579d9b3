"""The top `zarr.json` of a saved tree, which has its version, its manifest and the metadata of all its arrays."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sharded.storage.zarr.options import groups_above, is_member_name

VERSION = 1
ATTRIBUTE = "sharded_tree"
KEY = "zarr.json"
GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}


class Contents(NamedTuple):
    """What a saved tree says of itself."""

    manifest: Any
    """The tree, with a number for each array."""
    names: list[str]
    """The paths of those arrays in the group."""

    def attributes(self) -> dict[str, Any]:
        return {ATTRIBUTE: {"version": VERSION, "arrays": self.names, "tree": self.manifest}}

    @property
    def members(self) -> set[str]:
        """What it has at the top of the group."""
        return {name.partition("/")[0] for name in self.names}


def groups_of(names: Iterable[str]) -> list[str]:
    """Those below the top that hold these arrays, outer ones first."""
    return list(dict.fromkeys(group for name in names for group in groups_above(name)[1:]))


def documents(contents: Contents, arrays: Iterable[Any], attributes: Mapping[str, Any]) -> dict[str, bytes]:
    """All the metadata by key, from that of each array. The top's comes last."""
    members = dict.fromkeys(groups_of(contents.names), GROUP) | dict(zip(contents.names, arrays))
    copies = {"kind": "inline", "must_understand": False, "metadata": members}
    top = GROUP | {"attributes": {**attributes, **contents.attributes()}, "consolidated_metadata": copies}
    by_key = {f"{name}/{KEY}": own for name, own in members.items()} | {KEY: top}
    return {key: json.dumps(own).encode() for key, own in by_key.items()}


def contents_of(document: bytes | None, label: str) -> Contents | None:
    """None unless it is that of a saved tree."""
    try:
        own = json.loads(document or "")["attributes"][ATTRIBUTE]
    except (ValueError, KeyError, TypeError):
        return None
    try:
        if own["version"] > VERSION:
            raise ValueError(
                f"{label} is a saved tree of version {own['version']}, and this release of sharded knows only "
                f"versions up to {VERSION}: upgrade sharded"
            )
        if all(is_member_name(word) for name in own["arrays"] for word in name.split("/")):
            return Contents(own["tree"], list(own["arrays"]))
    except (KeyError, TypeError, AttributeError):
        pass
    raise damaged(label)


def damaged(label: str) -> OSError:
    return OSError(f"{label} cannot be read as a saved tree: its attribute {ATTRIBUTE!r} is damaged")
