"""Repeats a request that failed for a passing reason."""

from __future__ import annotations

import errno
import random
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")

PAUSES_S = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)
"""The longest wait before each further attempt."""
REFUSALS = 4
"""How often an address may refuse to connect. Most likely it is wrong, which should be told soon."""

_PASSING_STATUS = (408, 429, 500, 502, 503, 504)
_STATUS_TEXT = re.compile(r"status(?: code)?: (\d{3})\b")
# The clients are optional, so their errors go by name. Those written in Rust tell the cause only in words.
_PASSING_CLASS = re.compile(r"Connect|Timeout|Payload|IncompleteRead|ResponseStreaming|HTTPClientError")
_PASSING_TEXT = re.compile(
    r"error sending request|body error|timed out|connection (closed|reset)|dispatch failure|streaming error", re.I
)
_RETRIED_TEXT = re.compile(r"after [1-9]\d* retries|reached max retries: [1-9]")
_REFUSED_TEXT = re.compile(r"connection ?refused|connect call failed|dns error|not known|name resolution", re.I)
_jitter = random.SystemRandom()  # leaves the user's seed alone


def retried(request: Callable[[], T]) -> T:
    """The result of `request`, which must be safe to repeat."""
    for attempt, pause in enumerate(PAUSES_S, 1):
        try:
            return request()
        except Exception as error:
            if not is_transient(error) or (attempt >= REFUSALS and _is_refusal(error)):
                raise
        time.sleep(pause * _jitter.uniform(0.5, 1))
    return request()


def is_transient(error: BaseException) -> bool:
    """Whether the server was busy or the connection broke."""
    if any(_RETRIED_TEXT.search(str(each)) for each in _causes(error)):  # by a client that the user has set up
        return False
    if any("(RequestTimeout)" in str(each) for each in _causes(error)):  # S3 gives it the status 400
        return True
    if (status := status_of(error)) is not None:
        return status in _PASSING_STATUS
    return any(
        getattr(each, "errno", None) == errno.EBUSY  # how s3fs says 503
        or any(_PASSING_CLASS.search(kind.__name__) for kind in type(each).__mro__)
        or (not isinstance(each, FileNotFoundError) and _PASSING_TEXT.search(str(each)))
        for each in _causes(error)
    )


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error of aiohttp, botocore, gcsfs or obstore, unless that was a success."""
    for each in _causes(error):
        response = getattr(each, "response", None)
        # Only gcsfs's `code` is a server's. aiohttp gives its own parse errors one.
        names = ("code",) if type(each).__name__ == "HttpError" else ("status", "status_code")
        found = [getattr(each, name, None) for name in names]
        found += [response.get("ResponseMetadata", {}).get("HTTPStatusCode")] if isinstance(response, dict) else []
        found += map(int, _STATUS_TEXT.findall(str(each)))
        for status in found:
            if isinstance(status, int) and 300 <= status < 600:
                return status
    return None


def _is_refusal(error: BaseException) -> bool:
    return any(_REFUSED_TEXT.search(f"{type(each).__name__} {each}") for each in _causes(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
