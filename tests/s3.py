"""An S3 server on loopback, behind a proxy that records requests and injects faults.

The server is moto's. `SHARDED_TEST_S3=http://127.0.0.1:PORT` names another, which must accept the keys below.
"""

import contextlib
import functools
import http.client
import http.server
import os
import re
import secrets
import socket
import subprocess
import sys
import threading
import time
import urllib.parse
from dataclasses import dataclass
from typing import Any, NamedTuple

KEY, SECRET, REGION = "dummy-key-id", "dummy-secret-key", "us-east-1"
MOTO = """
import logging, sys
from moto.server import ThreadedMotoServer
from werkzeug.serving import BaseWSGIServer

logging.disable(logging.INFO)
BaseWSGIServer.request_queue_size = 512
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""
SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


@contextlib.contextmanager
def server():
    """Gives the port. moto has a process of its own, since it patches botocore, and ends with this one."""
    if given := os.environ.get("SHARDED_TEST_S3"):
        address = urllib.parse.urlsplit(given)
        if (address.scheme, address.hostname) != ("http", "127.0.0.1"):
            raise ValueError(f"SHARDED_TEST_S3={given} must have the form http://127.0.0.1:PORT")
        yield address.port
        return
    with subprocess.Popen([sys.executable, "-c", MOTO], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield int(process.stdout.readline())


@functools.cache
def _client(port):
    import boto3

    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", region_name=REGION, **keys)


class Request(NamedTuple):
    method: str
    path: str
    """Without the bucket, and with the query."""
    range: str | None


@dataclass
class Fault:
    how: Any
    method: str | None
    path: str
    times: float
    after: int
    hits: int = 0


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *args):
        pass

    def relay(self):
        bucket, length = self.server.bucket, int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:  # the client has gone
            return self.hang_up()
        path = urllib.parse.unquote(self.path).removeprefix(f"/{bucket.name}").lstrip("/")
        with bucket.in_flight(Request(self.command, path, self.headers.get("Range"))) as how:
            time.sleep(bucket.delay)
            if callable(how):
                how = how()
            if how == "drop":
                return self.hang_up()
            if isinstance(how, int):
                content = DENIED if how == 403 else SLOW_DOWN
                status, headers = how, [("Content-Length", str(len(content)))]
            else:
                status, headers, content = self.forward(body)
        if how == "cut" and not content:
            return self.hang_up()
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if how == "cut" else content)
        if how == "cut":
            self.hang_up()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def forward(self, body):
        """With the client's own Host header, which its signature covers."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.bucket.server_port)) as upstream:
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            reply = upstream.getresponse()
            content = reply.read()
        headers = {name.title(): value for name, value in reply.getheaders()}
        if self.command != "HEAD":
            headers["Content-Length"] = str(len(content))
        return reply.status, [h for h in headers.items() if h[0] not in ("Connection", "Transfer-Encoding")], content

    def hang_up(self):
        self.close_connection = True
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


class _Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


class Bucket:
    """A new, empty bucket with a proxy of its own. `put` and `objects` go around the proxy."""

    def __init__(self, server_port):
        self.name, self.server_port = f"test-{secrets.token_hex(6)}", server_port
        self.client = _client(server_port)
        self.client.create_bucket(Bucket=self.name)
        self.requests, self.faults, self.delay, self.most_in_flight = [], [], 0.0, 0
        self._in_flight, self._lock = 0, threading.Lock()
        self._proxy = _Proxy(("127.0.0.1", 0), _Handler)
        self._proxy.bucket = self
        self.endpoint = f"http://127.0.0.1:{self._proxy.server_port}"
        threading.Thread(target=self._proxy.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._proxy.shutdown()
        self._proxy.server_close()

    def url(self, path=""):
        return f"s3://{self.name}/{path}"

    @property
    def options(self):
        """The `storage_options`, as s3fs takes them."""
        return {"key": KEY, "secret": SECRET, "endpoint_url": self.endpoint, "client_kwargs": {"region_name": REGION}}

    def obstore(self, prefix=None, **options):
        from obstore.store import S3Store

        place = {"prefix": prefix, "endpoint": self.endpoint, "region": REGION, "client_options": {"allow_http": True}}
        return S3Store(self.name, access_key_id=KEY, secret_access_key=SECRET, **place, **options)

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def upload(self, path, key):
        """A file, or a folder with all that it holds."""
        for file in sorted(filter(lambda each: each.is_file(), [path, *path.rglob("*")])):
            self.put(key + str(file).removeprefix(str(path)), file.read_bytes())

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return sorted(entry["Key"] for page in pages for entry in page.get("Contents", ()))

    def objects(self, prefix=""):
        return {key: self.client.get_object(Bucket=self.name, Key=key)["Body"].read() for key in self.keys(prefix)}

    def fail(self, how, method=None, path="", times=1, after=0):
        """Spoils `times` of the requests whose path has a match of `path`, once `after` of them have passed.

        `how` is a status, "drop" (the server never sees the request), "cut" (it does, and the reply breaks off), or a
        function that returns one of those or None. The fault that is returned counts its `hits`.
        """
        self.faults.append(Fault(how, method, path, times, after))
        return self.faults[-1]

    @contextlib.contextmanager
    def in_flight(self, request):
        how = None
        with self._lock:
            self.requests.append(request)
            self._in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self._in_flight)
            for fault in self.faults:
                if how is None and fault.method in (None, request.method) and re.search(fault.path, request.path):
                    fault.after -= 1
                    if fault.after < 0 and fault.hits < fault.times:
                        fault.hits += 1
                        how = fault.how
        try:
            yield how
        finally:
            with self._lock:
                self._in_flight -= 1
