"""The errors that several formats share, as built-in types that pickle."""

from __future__ import annotations

import importlib
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


def changed(path: str, opened_on: str | None = None) -> OSError:
    """On another host, the cause may also be a copy that did not keep the file's time."""
    message = f"{path} has changed since it was opened; load it again"
    if opened_on not in (None, host := socket.gethostname()):
        message += f". If host {host} has its own copy, that must keep the modification times"
    return OSError(message)


def truncated(path: str, needed: int, found: int) -> OSError:
    return OSError(f"{path} is truncated or corrupt: its header describes {needed:,} bytes, but it has {found:,}")


def not_visible(path: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"{path} cannot be seen on host {socket.gethostname()}: either it was removed, "
        "or it is not on a file system that every node mounts at that path"
    )


def cause_of(error: BaseException, longest: int = 200) -> str:
    """A library's message on one line."""
    text = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
    return text if len(text) <= longest else text[:longest] + "..."


@contextmanager
def parsing(path: str, format: str) -> Iterator[None]:
    """Names the file in whatever a library raises about its metadata."""
    try:
        yield
    except (ImportError, PermissionError, FileNotFoundError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and str(error).startswith(f"{path}: "):  # a request failed, not the format
            raise
        raise OSError(f"{path} cannot be read as {format}: {cause_of(error)}") from None


def import_extra(module: str, extra: str, path: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(
            f'reading {path} needs {module}: run `pip install ".[{extra}]"` in a clone of sharded, '
            f"or `pip install {module}`, on every node"
        ) from None
