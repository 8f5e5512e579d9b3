"""A URL with its options, or a store: where remote objects are, and how any process reaches them."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import sys
import uuid
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import cloudpickle

from sharded.storage import errors
from sharded.storage.remote.credentials import secrets_in, without_credentials
from sharded.storage.remote.retries import retried, status_of

T = TypeVar("T")

_KEPT_ERRORS = (FileNotFoundError, FileExistsError, PermissionError, KeyError, TypeError, ValueError, OSError)
ABSENT_ERRORS = (FileNotFoundError, IsADirectoryError, NotADirectoryError)
_ONE_THREAD = ThreadPoolExecutor(1, "sharded-stores")
"""fsspec shares a file system only among the URLs of one thread, and each of s3fs's takes megabytes."""


@dataclass(frozen=True)
class Place:
    """A folder of objects. It can be sent to any process, and only its `label` is ever shown."""

    label: str
    identity: str = field(repr=False)
    """Equal for places that may share a client."""
    source: Any = field(repr=False, compare=False)
    """A URL, an obstore store or a zarr store."""
    options: Mapping[str, Any] = field(repr=False, compare=False)

    @classmethod
    def of(cls, source: Any, options: Mapping[str, Any] | None = None) -> Place:
        """For a URL with fsspec's `storage_options`, or for anything that `is_store`."""
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not {type(options).__name__}")
        if isinstance(source, str):
            options = dict(options or {})
            identity = hashlib.sha256(cloudpickle.dumps((source, options))).hexdigest()
            return cls(_trimmed(without_credentials(source)), identity, source, options)
        if options:
            raise TypeError("storage_options go with a URL; a store has its own")
        return cls(without_credentials(_label_of(source)).rstrip("/"), uuid.uuid4().hex, source, {})

    @classmethod
    def behind(cls, source: Any, options: Mapping[str, Any] | None = None) -> Place:
        """As `of`, but by the obstore store or the URL that a zarr store only wraps, so that we set up its client."""
        kind = type(source).__name__ if type(source).__module__.startswith("zarr.") else None
        if kind == "ObjectStore":
            return cls.of(source.store, options)
        is_plain = kind == "FsspecStore" and not options and set(source.allowed_exceptions) == set(ABSENT_ERRORS)
        if is_plain and type(source.fs).__name__ in ("HTTPFileSystem", "S3FileSystem") and not source.fs.storage_args:
            return cls.in_file_system(source.fs, source.path)
        return cls.of(source, options)

    @classmethod
    def in_file_system(cls, files: Any, path: str) -> Place:
        """For one of fsspec's."""
        options = {name: value for name, value in files.storage_options.items() if name != "asynchronous"}
        return cls.of(path if "://" in path else files.unstrip_protocol(path), options)

    def store(self) -> Any:
        """As a zarr store, of which each process makes one. It is writable unless the user's own is not."""
        return _zarr_store(self)

    def request(self, call: Callable[[Any], Coroutine[Any, Any, T]]) -> T:
        """Awaits `call(self.store())`, with retries and `explaining`. Any number of threads may do so at once."""
        from zarr.core.sync import sync

        with self.explaining():
            return retried(lambda: sync(call(self.store())))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns a client's error into a built-in one that names the place and no credential."""
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            raise self._explained(error) from None

    def _explained(self, error: Exception) -> Exception:
        # obstore follows its message with a dump of the request.
        text = str(error).partition("\n\nDebug source")[0] or type(error).__name__
        is_named = text.startswith(self.label) or f" {self.label}" in text
        cause = without_credentials(text, [secret for secret in self._secrets() if secret not in self.label])
        if isinstance(error, ImportError):
            return ImportError(
                f"{self.label} needs fsspec and its package for that protocol, such as "
                f'`pip install "fsspec[http]"` or `pip install s3fs`: {cause}'
            )
        kind = next((kind for kind in _KEPT_ERRORS if isinstance(error, kind)), OSError)
        if status_of(error) in (401, 403):
            kind = PermissionError
        if is_named and type(error) is kind:
            return kind(cause.strip('"') if kind is KeyError else cause)
        return kind(f"{self.label}: {errors.cause_of(Exception(cause), 400)}")

    def _secrets(self) -> Iterator[str]:
        inner = getattr(store := unwrapped(self.source), "store", store)
        own = getattr(getattr(inner, "fs", None), "storage_options", None), getattr(inner, "path", None)
        theirs = (inner.__getnewargs_ex__(),) if is_obstore(inner) and hasattr(inner, "__getnewargs_ex__") else ()
        return secrets_in([self.source, self.options, *own, *theirs])


def is_obstore(value: Any) -> bool:
    return "obstore" in sys.modules and isinstance(value, sys.modules["obstore"].store.ObjectStore)


def is_store(value: Any) -> bool:
    """Whether it is a store of obstore or of zarr, as Icechunk's are. Nobody has one without having imported that."""
    return is_obstore(value) or ("zarr" in sys.modules and isinstance(value, sys.modules["zarr"].abc.store.Store))


def is_http(url: str) -> bool:
    return bool(re.match(r"https?://", url, re.IGNORECASE))


def unwrapped(store: Any) -> Any:
    """The store inside any of zarr's wrappers."""
    while "zarr" in sys.modules and isinstance(store, sys.modules["zarr"].storage.WrapperStore):
        store = store._store
    return store


def _trimmed(url: str) -> str:
    return url if url.endswith("://") else url.rstrip("/")


def _label_of(store: Any) -> str:
    """Made of what is known to be no secret, since a store's own repr may show its options."""
    store = unwrapped(store)
    if is_obstore(inner := getattr(store, "store", store)):
        config = getattr(inner, "config", {})
        parts = getattr(inner, "url", None), config.get("bucket"), config.get("container_name")
        where = "/".join(str(part) for part in (*parts, getattr(inner, "prefix", None)) if part)
        return where if "://" in where else f"{type(inner).__name__}({where})"
    if hasattr(store, "fs"):
        return (
            store.path if "://" in store.path else getattr(store.fs, "sync_fs", store.fs).unstrip_protocol(store.path)
        )
    return os.fspath(store.root) if hasattr(store, "root") else type(store).__name__


@functools.lru_cache(maxsize=64)
def _zarr_store(place: Place) -> Any:
    import zarr.storage

    if is_obstore(place.source):
        return zarr.storage.ObjectStore(place.source)
    if not isinstance(place.source, str):
        return place.source
    return _ONE_THREAD.submit(_fsspec_store, place.source, dict(place.options)).result()


def _fsspec_store(url: str, options: dict[str, Any]) -> Any:
    import fsspec.config
    import zarr.storage

    if is_http(url) and "?" in url:  # it must follow each key
        url, options["params"] = url.split("?", 1)
    is_s3 = url.startswith(("s3://", "s3a://"))
    if is_s3:  # its own retries would multiply ours, and its 10 connections would narrow the window
        theirs = options.get("config_kwargs") or fsspec.config.conf.get("s3", {}).get("config_kwargs") or {}
        options["config_kwargs"] = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64, **theirs}
    store = zarr.storage.FsspecStore.from_url(_trimmed(url), options)
    if is_s3:
        store.fs.retries = 1
    return store
