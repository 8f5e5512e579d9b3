"""Machine code on disk, shared by the processes of one user. Everything works without it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _folder() -> Path:
    """What lies there gets executed, so no other user may be able to write to it."""
    chosen = os.environ.get("SHARDED_CACHE_DIR")
    folder = Path(chosen or Path(tempfile.gettempdir(), f"sharded-kernels-{os.getuid()}"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat() if chosen else folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{folder} is not a private folder")
    return folder


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read(key: str) -> bytes | None:
    try:
        content = (_folder() / key).read_bytes()
    except OSError:
        return None
    code = content[_CHECKSUM_BYTES:]
    return code if content[:_CHECKSUM_BYTES] == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        folder = _folder()
        handle, draft = tempfile.mkstemp(dir=folder, suffix=".draft")
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(draft, folder / key)
        finally:
            Path(draft).unlink(missing_ok=True)
