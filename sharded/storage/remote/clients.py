"""Gets objects, and ranges of them, together with their versions. Each kind of place has its client."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from sharded.storage.remote.credentials import basic_token
from sharded.storage.remote.objects import forget_listings, is_icechunk, key_of
from sharded.storage.remote.place import ABSENT_ERRORS, Place, is_http, is_obstore
from sharded.storage.remote.retries import is_transient, retried, status_of

LISTED_KEYS = 1000
"""What the common stores answer to one request."""
SIDE_REQUESTS = ThreadPoolExecutor(64, "sharded-request")
"""For requests that a thread wants beside its own. They must not wait for others."""


class Version(NamedTuple):
    """What a store says of an object, by which a change shows. It may say nothing."""

    size: int | None = None
    tag: str | None = None
    modified: float | None = None

    @classmethod
    def of(cls, size: int | None, tag: str | None, modified: Any) -> Version:
        seconds = modified.timestamp() if isinstance(modified, datetime) else modified
        return cls(size, tag and tag.strip('"'), seconds if isinstance(seconds, int | float) and seconds > 0 else None)

    def differs(self, other: Version) -> bool:
        """Times count in whole seconds, since only a listing has finer ones."""
        if self.tag and other.tag:
            return self.tag != other.tag
        is_resized = None not in (self.size, other.size) and self.size != other.size
        return is_resized or bool(self.modified and other.modified and int(self.modified) != int(other.modified))


class Reply(NamedTuple):
    data: memoryview
    version: Version


class Listing(NamedTuple):
    versions: Mapping[str, Version]
    is_complete: bool


def get(place: Place, key: str, span: range | None = None) -> Reply | None:
    """None if there is no such object. A `span` may go beyond its end, and `range(-n, 0)` names its last bytes."""
    return _request(place, "get", key, span)


def head(place: Place, key: str) -> Version | None:
    return _request(place, "head", key)


def listing(place: Place, folder: str, is_whole: bool = False) -> Listing:
    """Of the first objects, or all, at any depth of a folder. It is empty where the store cannot or will not tell."""
    try:
        found = _request(place, "listing", folder, is_whole)
    except OSError:  # reading may be allowed where listing is not
        found = None
    return found or Listing({}, False)


def _request(place: Place, method: str, key: str, *arguments: Any) -> Any:
    with place.explaining():
        with _making_client:
            client, folder = _client_of(place)
        try:
            return retried(lambda: getattr(client, method)(key_of(folder, key), *arguments))
        except ABSENT_ERRORS:
            return None


def _await(coroutine: Any) -> Any:
    """On zarr's event loop, to which the sessions of its stores are bound."""
    from zarr.core.sync import sync

    return sync(coroutine)


class _ZarrClient:
    """Any store of zarr's. It tells no versions; Icechunk's never change."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def get(self, key: str, span: range | None) -> Reply:
        from zarr.abc.store import RangeByteRequest, SuffixByteRequest
        from zarr.core.buffer import default_buffer_prototype

        wanted: Any = None
        if span is not None:
            wanted = SuffixByteRequest(len(span)) if span.start < 0 else RangeByteRequest(span.start, span.stop)
        if (found := _await(self._store.get(key, default_buffer_prototype(), wanted))) is None:
            raise FileNotFoundError(key)
        return Reply(found.as_numpy_array().data.cast("B"), Version())

    def head(self, key: str) -> Version:
        if not _await(self._store.exists(key)):
            raise FileNotFoundError(key)
        return Version()

    def listing(self, folder: str, is_whole: bool) -> Listing | None:
        return None


class _FsspecClient(_ZarrClient):
    """A file system of fsspec's. The version takes a second request, after the data so that no change slips between."""

    def get(self, key: str, span: range | None) -> Reply:
        data, version = super().get(key, span).data, self.head(key)
        if span is not None and len(data) == version.size:  # the server may have ignored the range
            data = data[span.start : span.stop or None]
        return Reply(data, version)

    def head(self, key: str) -> Version:
        forget_listings(self._store)
        try:
            found = _await(self._store.fs._info(key_of(self._store.path, key)))
        except FileNotFoundError as error:  # on the web, fsspec says so of any failure
            is_absent = status_of(error) in (None, 404) and not is_transient(error)
            raise (error if is_absent else error.__cause__ or error) from None
        info = {name.lower(): value for name, value in found.items()}
        times = (info.get(name) for name in ("mtime", "last_modified", "lastmodified", "created"))
        return Version.of(info.get("size"), info.get("etag"), next(filter(None, times), None))


class _S3fsClient:
    """s3fs, whose own `cat_file` takes two requests for an object, and drops its version."""

    def __init__(self, store: Any) -> None:
        self._files, self._root = store.fs, store.path

    def _call(self, method: str, key: str, **options: Any) -> Any:
        bucket, path, version = self._files.split_path(key_of(self._root, key))
        options |= {"VersionId": version} if version else {}
        return self._files._call_s3(method, Bucket=bucket, Key=path, **self._files.req_kw, **options)

    def get(self, key: str, span: range | None) -> Reply:
        async def read() -> Reply:
            reply = await self._call("get_object", key, **wanted)
            try:
                data = await reply["Body"].read()
            finally:
                reply["Body"].close()
            size = int(reply["ContentRange"].rpartition("/")[2]) if reply.get("ContentRange") else len(data)
            return Reply(memoryview(data), Version.of(size, reply.get("ETag"), reply.get("LastModified")))

        wanted = {}
        if span is not None:
            wanted["Range"] = f"bytes={span.start}" + (f"-{span.stop - 1}" if span.start >= 0 else "")
        return _await(read())

    def head(self, key: str) -> Version:
        reply = _await(self._call("head_object", key))
        return Version.of(reply["ContentLength"], reply.get("ETag"), reply.get("LastModified"))

    def listing(self, folder: str, is_whole: bool) -> Listing:
        bucket, path, _ = self._files.split_path(key_of(self._root, folder))
        prefix = path and path.rstrip("/") + "/"
        options = {"Bucket": bucket, "Prefix": prefix, "MaxKeys": LISTED_KEYS, **self._files.req_kw}
        versions = {}
        while True:
            page = _await(self._files._call_s3("list_objects_v2", **options))
            for each in page.get("Contents", ()):
                version = Version.of(each["Size"], each.get("ETag"), each.get("LastModified"))
                versions[each["Key"].removeprefix(prefix)] = version
            if not (is_whole and page.get("IsTruncated")):
                return Listing(versions, not page.get("IsTruncated"))
            options["ContinuationToken"] = page["NextContinuationToken"]


class _ObstoreClient:
    """A store of obstore's, which needs neither zarr nor an event loop."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def get(self, key: str, span: range | None) -> Reply:
        if span is not None and span.start < 0 and type(self._store).__name__ == "AzureStore":  # has no suffixes
            size = self._store.head(key)["size"]
            span = range(max(0, size + span.start), size)
        return self._reply(self._start(key, span))

    def _start(self, key: str, span: range | None) -> Any:
        if span is None:
            return self._store.get(key)
        wanted = {"suffix": len(span)} if span.start < 0 else (span.start, span.stop)
        return self._store.get(key, options={"range": wanted})

    def _reply(self, result: Any) -> Reply:
        version = _version_of(result.meta)
        return Reply(memoryview(result.bytes()), version)

    def head(self, key: str) -> Version:
        return _version_of(self._store.head(key))

    def listing(self, folder: str, is_whole: bool) -> Listing | None:
        if type(self._store).__name__ == "HTTPStore":  # few servers know WebDAV, and obstore would ask again and again
            return None
        pages = self._store.list(folder or None, chunk_size=LISTED_KEYS)
        page: list[Any] = pages.collect() if is_whole else next(iter(pages), [])
        versions = {each["path"].removeprefix(folder and folder + "/"): _version_of(each) for each in page}
        return Listing(versions, is_whole or len(page) < LISTED_KEYS)


def _version_of(meta: Mapping[str, Any]) -> Version:
    return Version.of(meta["size"], meta["e_tag"], meta["last_modified"])


class _HttpClient(_ObstoreClient):
    """A web server, through obstore. The few replies that this cannot read are left to fsspec."""

    def __init__(self, place: Place) -> None:
        from obstore.store import HTTPStore

        url, headers = urlsplit(place.source), dict(place.options.get("headers") or {})
        user, at, host = url.netloc.rpartition("@")
        if at:
            headers.setdefault("Authorization", f"Basic {basic_token(user)}")
        options: Any = {"allow_http": True, "timeout": timedelta(minutes=5), "default_headers": headers}
        retries: Any = {"max_retries": 0}
        super().__init__(HTTPStore(url._replace(netloc=host).geturl(), client_options=options, retry_config=retries))
        self._place = place

    def get(self, key: str, span: range | None) -> Reply:
        try:
            result = self._start(key, span)
            if result.attributes.get("Content-Encoding", "identity") == "identity":
                return self._reply(result)
        except Exception as error:
            if span is not None and "Range request not supported" in str(error):
                return self._from_whole(key, span)
            if "Content-Length" not in str(error):
                raise
        return _FsspecClient(self._place.store()).get(key, span)

    def _from_whole(self, key: str, span: range) -> Reply:
        """For a server that ignores ranges. The object passes by, up to the end of the span."""
        result, data, position = self._start(key, None), bytearray(), 0
        version = _version_of(result.meta)
        span = range(result.meta["size"])[span.start : span.stop or None]
        for part in result.stream(min_chunk_size=64 << 10):
            data += memoryview(part)[max(0, span.start - position) : span.stop - position]
            if (position := position + len(part)) >= span.stop:
                break
        return Reply(memoryview(data), version)

    def head(self, key: str) -> Version:
        """By a GET, since that is all that a signature may allow, and all that some servers know."""
        return self.get(key, range(1)).version


_making_client = threading.Lock()


@functools.lru_cache(maxsize=1024)
def _client_of(place: Place) -> tuple[Any, str]:
    """With the folder that the place is to it. The files of one web folder share a client, and so connections."""
    if is_obstore(place.source):
        return _ObstoreClient(place.source), ""
    if isinstance(place.source, str) and is_http(place.source) and set(place.options) <= {"headers"}:
        url = urlsplit(place.source)
        folder, _, name = url.path.rstrip("/").rpartition("/")
        if "%" in name:  # as a key it would be spelt anew
            folder, name = f"{folder}/{name}", ""
        return _http_client(Place.of(url._replace(path=folder).geturl(), place.options)), name
    store = place.store()
    if type(store).__name__ != "FsspecStore":
        return _ZarrClient(store), ""
    return (_S3fsClient if type(store.fs).__name__ == "S3FileSystem" else _FsspecClient)(store), ""


_http_client = functools.lru_cache(maxsize=64)(_HttpClient)


def place_to_read(source: Any, options: Mapping[str, Any] | None = None) -> Place:
    """As `Place.behind`, for the devices to read."""
    if is_icechunk(source) and type(source.session).__name__ == "Session" and not source.session.read_only:
        source = source.session.fork().store  # only a fork of a writable session can be sent to the devices
    return Place.behind(source, options)
