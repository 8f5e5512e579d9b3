"""Keeps credentials out of the text that users see."""

from __future__ import annotations

import base64
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*|://[^\s?]*(?=\?[^\s'\"]*=))\?[^\s'\"]*", re.IGNORECASE)
"""Beyond the web, a `?` without a `=` after it is a glob's."""
_SECRET_OPTION = re.compile(r"key|secret|token|pass|auth|cred|sig|header|cookie|param|connection_string", re.IGNORECASE)
_SHORTEST_SECRET = 4
"""Hiding a shorter text would only garble the message."""


def without_credentials(text: str, secrets: Iterable[str] = ()) -> str:
    """`text` without the `secrets`, and with neither a user nor a query in any URL."""
    text = _QUERY.sub(r"\1", _USER.sub("", text))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text


def basic_token(user: str) -> str:
    """What HTTP sends for the `user:password` of a URL."""
    return base64.b64encode(unquote(user if ":" in user else user + ":").encode()).decode()


def secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    """The credentials in a URL, or in options at any depth."""
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from secrets_in(each, is_secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from secrets_in(each, is_secret)
    elif isinstance(value, str):
        found = [value, *value.split()[-1:]] if is_secret else []  # the last word of "Bearer ..."
        found += [part for user in _USER.findall(value) for part in user[:-1].split(":", 1)]
        found += [basic_token(user[:-1]) for user in _USER.findall(value)]
        if query := _QUERY.search(value):
            found += [each.split("=", 1)[-1] for each in value[query.end(1) + 1 :].split("&")]
        yield from found + list(map(unquote, found))
