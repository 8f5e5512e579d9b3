"""Ray's certificates, with which our connections are encrypted whenever Ray's own are."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import ipaddress
import os
import socket
import ssl
from typing import Any

_CERT, _KEY, _CA = _VARIABLES = "RAY_TLS_SERVER_CERT", "RAY_TLS_SERVER_KEY", "RAY_TLS_CA_CERT"
_CLOSED = ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError


class Tls:
    """This node's certificate and the authority that it trusts. Each end of a connection checks the other."""

    def __init__(self) -> None:
        for name in _VARIABLES:
            if not (path := os.environ.get(name)):
                raise ConnectionError(f"RAY_USE_TLS is on, but {name} is not set: it must name a PEM file")
            if not (os.path.isfile(path) and os.access(path, os.R_OK)):
                raise ConnectionError(f"{name} is {path}, which is missing or unreadable")
        self._caller, self._server = _context(ssl.PROTOCOL_TLS_CLIENT), _context(ssl.PROTOCOL_TLS_SERVER)
        self._caller.set_alpn_protocols(["h2"])  # Ray's servers, which liveness probes call, ask for it
        self._server.minimum_version = ssl.TLSVersion.TLSv1_3
        self._server.num_tickets = 0  # one would make a connection readable that has no message

    def wrap(self, connection: socket.socket, is_server: bool) -> ssl.SSLSocket:
        """Takes over a socket, which then never blocks. The handshake is still to be made."""
        connection.setblocking(False)
        context = self._server if is_server else self._caller
        return context.wrap_socket(connection, server_side=is_server, do_handshake_on_connect=False)

    def check(self, host: str | None) -> None:
        """Raises unless our own kind would accept us, at `host` if that is known. Ray would retry for minutes."""
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        caller, server = self._caller.wrap_bio(back, there), self._server.wrap_bio(there, back, server_side=True)
        try:
            for end in (caller, server) * 3:
                with contextlib.suppress(ssl.SSLWantReadError):
                    end.do_handshake()
            if host is not None:
                require_name(caller, host)
        except ssl.SSLError as error:
            raise ConnectionError(
                f"{_CERT} is {os.environ[_CERT]}, and {why_refused(error)}. It must be signed by {_CA} "
                "for both servers and clients, and name this node's address"
            ) from None


def _context(protocol: Any) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED  # see `require_name`
    cert, key, ca = (os.environ[name] for name in _VARIABLES)
    try:
        context.load_verify_locations(ca)
    except ssl.SSLError:
        raise ConnectionError(f"{_CA} is {ca}, which holds no PEM certificate") from None
    try:
        context.load_cert_chain(cert, key, password=b"")  # or OpenSSL would prompt for one
    except ssl.SSLError as error:
        raise ConnectionError(
            f"{_CERT} ({cert}) and {_KEY} ({key}) must be a PEM certificate and its key, "
            f"without a password ({_words(error)})"
        ) from None
    return context


def current(reread: bool = False) -> Tls | None:
    """None unless the environment turns Ray's TLS on."""
    if reread:
        _loaded.cache_clear()
    is_on = os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
    return _loaded(*map(os.environ.get, _VARIABLES)) if is_on else None


@functools.lru_cache(maxsize=1)
def _loaded(*paths: str | None) -> Tls:
    return Tls()


def require_name(caller: ssl.SSLSocket | ssl.SSLObject, host: str) -> None:
    """Checks the server's name as Ray does. `ssl` would refuse an address given as a DNS name, which Ray accepts."""
    certificate: Any = caller.getpeercert()
    names = [name for kind, name in certificate.get("subjectAltName", ()) if kind in ("DNS", "IP Address")]
    names = names or [name for part in certificate["subject"] for kind, name in part if kind == "commonName"]
    if not any(_matches(name, host) for name in names):
        error = ssl.SSLCertVerificationError()
        error.verify_message = f"it is for {', '.join(names) or 'no name'}, not for {host}"
        raise error


def _matches(name: str, host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return name.count(".") == host.count(".") and fnmatch.fnmatchcase(host.lower(), name.lower())
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(name.strip()) == address
    return False


def why_refused(error: OSError) -> str | None:
    """What TLS objects to, or None if the connection has merely failed."""
    if not isinstance(error, ssl.SSLError) or isinstance(error, _CLOSED):
        return None
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its TLS certificate is not accepted ({error.verify_message})"
    words = _words(error)
    if "wrong version" in words or "record layer" in words:
        return "it does not speak TLS, though RAY_USE_TLS is on here"
    return f"it refused our TLS certificate ({words})" if "alert" in words else f"TLS with it failed ({words})"


def _words(error: ssl.SSLError) -> str:
    return (error.reason or "unreadable").lower().replace("_", " ")
