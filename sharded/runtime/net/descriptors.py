"""The limit on a process's open files, which counts its connections too."""

from __future__ import annotations

import contextlib
import errno
import resource

import psutil

SHORTAGES = errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM
"""What keeps this process from making a socket, and says nothing about any other."""
_SPARE = 256


def make_room(count: int, purpose: str) -> None:
    """Raises the limit so that `count` more fit, with some to spare where that is allowed."""
    needed = psutil.Process().num_fds() + count
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_capped = hard != resource.RLIM_INFINITY
    if is_capped and hard < needed:
        raise RuntimeError(
            f"this process may open {hard:,} files and connections, and needs {needed:,} for {purpose}: "
            "raise its hard limit (`ulimit -Hn`, or LimitNOFILE under systemd)"
        )
    wanted = min(needed + _SPARE, hard) if is_capped else needed + _SPARE
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError):  # macOS has a lower cap than it reports
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
