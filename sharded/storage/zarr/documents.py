"""The metadata objects of a Zarr array or group in a store, as a save reads and writes them."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sharded.storage.remote import objects
from sharded.storage.remote.place import Place

NAMES = ("zarr.json", ".zarray", ".zgroup", ".zattrs")
"""In the order in which to delete them."""


def template_of(metadata: Mapping[str, Any]) -> str:
    """The key of an array's chunks, with `{}` for each coordinate."""
    if metadata["zarr_format"] == 2:
        name, separator = "v2", metadata.get("dimension_separator")
    else:
        encoding = metadata["chunk_key_encoding"]
        encoding = {"name": encoding} if isinstance(encoding, str) else encoding
        name, separator = encoding["name"], encoding.get("configuration", {}).get("separator")
    if name not in ("default", "v2") or metadata.get("storage_transformers"):
        raise ValueError("the keys of its chunks are not known")
    return key_template(name, separator or ("." if name == "v2" else "/"), len(metadata["shape"]))


def key_template(encoding: str, separator: str, ndim: int) -> str:
    return separator.join(["c"] * (encoding == "default") + ["{}"] * ndim) or "0"


def matching(keys: Iterable[str], templates: Iterable[str]) -> set[str]:
    pattern = re.compile("|".join("(?:0|[1-9][0-9]*)".join(map(re.escape, each.split("{}"))) for each in templates))
    return set(filter(pattern.fullmatch, keys))


@dataclass(frozen=True)
class Documents:
    """What a folder has of Zarr's metadata."""

    contents: dict[str, bytes]
    kind: str | None
    """"array", "group", None if there is no metadata, or "other"."""
    templates: frozenset[str] = frozenset()
    """Those of the chunk keys that a reader would look for. There are two if there are both versions of an array."""

    @classmethod
    def read(cls, place: Place, folder: str) -> Documents:
        found = objects.read(place, [objects.key_of(folder, name) for name in NAMES])
        contents = {name: content for name, content in zip(NAMES, found) if content is not None}
        try:
            parsed = {name: json.loads(contents[name]) for name in NAMES[:3] if name in contents}
            kinds = {each["node_type"] if name == "zarr.json" else name[2:] for name, each in parsed.items()}
            if kinds == {"array"}:
                return cls(contents, "array", frozenset(map(template_of, parsed.values())))
        except (ValueError, KeyError, TypeError, AttributeError):
            return cls(contents, "other")
        return cls(contents, "group" if kinds == {"group"} else "other" if kinds else None)

    @property
    def zarr_format(self) -> int:
        return 3 if "zarr.json" in self.contents else 2


def put_group(place: Place, folder: str, zarr_format: int, attributes: Mapping[str, Any], there: Documents) -> None:
    """Makes the group if it is not `there`, and updates its attributes."""
    if zarr_format == 3:
        group = json.loads(there.contents.get("zarr.json") or '{"zarr_format": 3, "node_type": "group"}')
        documents = {"zarr.json": group | {"attributes": {**group.get("attributes", {}), **attributes}}}
    else:
        before = json.loads(there.contents.get(".zattrs") or "{}")
        documents = {".zgroup": {"zarr_format": 2}, ".zattrs": {**before, **attributes}}
    for name, document in documents.items():
        objects.write(place, objects.key_of(folder, name), json.dumps(document, indent=2).encode())


def is_consolidated(place: Place, folder: str, group: Documents) -> bool:
    if group.zarr_format == 3:
        return json.loads(group.contents["zarr.json"]).get("consolidated_metadata") is not None
    return objects.read(place, [objects.key_of(folder, ".zmetadata")]) != [None]


def consolidate(place: Place, folder: str, zarr_format: Any) -> None:
    """Until it stays the same, since it may overwrite what a save of another member has just put there."""
    from zarr.api.asynchronous import consolidate_metadata

    async def once(store: Any) -> str:
        objects.forget_listings(store)
        group = await consolidate_metadata(store, folder, zarr_format)
        return json.dumps(group.metadata.to_dict(), sort_keys=True, default=str)

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that v3 does not specify it
        last = place.request(once)
        for _ in range(8):
            before, last = last, place.request(once)
            if last == before:
                return
