"""Tells a busy Ray process from one that is frozen, dead or cut off.

A heartbeat sent from Python stops while a kernel holds the GIL. Every Ray process also runs a gRPC server
on native threads, which greets a new connection for as long as the process runs at all.
"""

from __future__ import annotations

import socket

Address = tuple[str, int]

QUIET_SECONDS = 1.0
"""How long a call may go unanswered before its device is probed, and the time between two probes."""
PATIENCE_SECONDS = 8.0
"""How long a process has to answer a probe."""
ENDED = "no process listens at its port"

_HTTP2_SETTINGS = 4
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, _HTTP2_SETTINGS, 0, 0, 0, 0, 0])


def why_unresponsive(address: Address, patience: float | None = None) -> str | None:
    """None if the Ray process that listens at `address` is running, else what happened instead."""
    patience = PATIENCE_SECONDS if patience is None else patience
    try:
        with socket.create_connection(address, timeout=patience) as connection:
            connection.sendall(_HTTP2_GREETING)
            frame = connection.recv(1024)
    except TimeoutError:
        return f"no answer for {patience:g} s (frozen or cut off)"
    except ConnectionRefusedError:
        return ENDED
    except OSError as error:
        return (error.strerror or str(error)).lower()
    return None if frame[3:4] == bytes([_HTTP2_SETTINGS]) else "what listens there is not Ray"
