"""Reads and writes boxes of array files. Each format's library is imported when it is first needed."""

from sharded.storage.cache import ChunkCache
from sharded.storage.draft import Draft
from sharded.storage.flat import from_memmap
from sharded.storage.joined import join
from sharded.storage.opening import list_arrays, open_array, open_arrays
from sharded.storage.saving import begin_save
from sharded.storage.stored import StoredArray
from sharded.storage.variables import joined_shape

__all__ = [
    "ChunkCache",
    "Draft",
    "StoredArray",
    "begin_save",
    "from_memmap",
    "join",
    "joined_shape",
    "list_arrays",
    "open_array",
    "open_arrays",
]
