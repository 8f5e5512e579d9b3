"""Which line of the user's program a node belongs to."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

INTERNAL = (os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(np.__file__) + os.sep)
_PYTHONS_OWN = (os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("scripts") + os.sep, "<frozen ")
_INSTALLED = {"site-packages", "dist-packages"}
IS_LIBRARY: dict[str, bool] = {}
"""By the name of a file."""
_IS_ONE_LINE: dict[tuple[str, int, str], bool] = {}


class Site(NamedTuple):
    """The user's call."""

    file: str
    line: int
    caller: tuple[str, int] | None = None
    """If the line is all of a function: the user's line that called that."""
    backward: bool = False
    """Whether the node belongs to that line's backward pass."""


class Rerecording:
    """A `with` block in which a transform makes nodes for others. They get the site of the one that it is `at`.

    Code of the user's that it calls, such as a custom derivative, keeps its own lines.
    """

    __slots__ = ("_token", "backward", "frame", "site")

    def __init__(self, backward: bool = False) -> None:
        self.backward = backward
        self.site: Site | None = None

    def at(self, site: Site | None) -> None:
        self.site = Site(*site[:3], True) if site and self.backward else site

    def __enter__(self) -> Rerecording:
        self.frame: Any = sys._getframe(1)
        self._token = _RERECORDING.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _RERECORDING.reset(self._token)
        self.frame = None  # which refers back to this


_SITE: ContextVar[Site | None] = ContextVar("sharded_site", default=None)
_RERECORDING: ContextVar[Rerecording | None] = ContextVar("sharded_rerecording", default=None)


def at_one_site(function: Callable[..., Any], *args: Any) -> Any:
    """Calls what runs none of the user's code. Its nodes share one search of the stack, made while that is short."""
    token = _SITE.set(user_site())
    try:
        return function(*args)
    finally:
        _SITE.reset(token)


def user_site() -> Site:
    """The innermost line that is in no installed library; where the whole program is installed, the one that called."""
    if (site := _SITE.get()) is not None:
        return site
    frame: Any = sys._getframe(2)
    stop, backward = None, False
    if (transform := _RERECORDING.get()) is not None:
        site, stop, backward = transform.site, transform.site and transform.frame, transform.backward
    # By the globals, since each look at a frame's code calls any audit hooks, and one of Ray's imports adds one.
    while frame is not stop and (frame.f_globals.get("__file__") or "").startswith(INTERNAL) and frame.f_back:
        frame = frame.f_back
    first = frame
    while frame is not None:
        if site is not None and frame is stop:
            return site
        if not is_library(file := (code := frame.f_code).co_filename):
            caller = _users_line(frame.f_back) if _is_one_line(code) else None
            return tuple.__new__(Site, (file, frame.f_lineno, caller, backward))
        frame = frame.f_back
    return Site(first.f_code.co_filename, first.f_lineno, None, backward)


def is_library(file: str) -> bool:
    if (found := IS_LIBRARY.get(file)) is None:
        is_installed = not _INSTALLED.isdisjoint(file.split(os.sep))
        found = IS_LIBRARY[file] = is_installed or file.startswith(INTERNAL + _PYTHONS_OWN)
    return found


def _is_one_line(code: CodeType) -> bool:
    key = code.co_filename, code.co_firstlineno, code.co_name  # to hash the code itself takes as long as it is
    if (is_one := _IS_ONE_LINE.get(key)) is None:
        lines = {line for _, _, line in code.co_lines() if line} - {code.co_firstlineno}
        is_one = _IS_ONE_LINE[key] = len(lines) <= 1 and code.co_name != "<module>"
    return is_one


def _users_line(frame: Any) -> tuple[str, int] | None:
    return None if frame is None or is_library(file := frame.f_code.co_filename) else (file, frame.f_lineno)
