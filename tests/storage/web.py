"""A web server on loopback that records requests, and can be slow, faulty or plain."""

import contextlib
import gzip
import http.server
import re
import threading
import time
import urllib.parse
from email.utils import formatdate
from typing import NamedTuple


class Request(NamedTuple):
    path: str
    query: str
    range: str | None
    authorization: str | None


class _Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *args):
        pass

    def do_GET(self):
        web, url = self.server, urllib.parse.urlsplit(self.path)
        request = Request(urllib.parse.unquote(url.path), url.query, *map(self.headers.get, ("Range", "Authorization")))
        with web.lock:
            web.requests.append(request)
            web.in_flight += 1
            web.most_in_flight = max(web.most_in_flight, web.in_flight)
        time.sleep(web.delay)
        with web.lock:
            web.in_flight -= 1
            fault = web.fault(request)
        file = web.folder / request.path.lstrip("/")
        if isinstance(fault, int) or not file.exists():
            return self.answer(
                fault if isinstance(fault, int) else 404, f"no {self.path} for {request.authorization}".encode(), {}
            )
        if file.is_dir():
            self.directory = str(web.folder)
            return super().do_GET() if self.command == "GET" else super().do_HEAD()
        content, status, changed = file.read_bytes(), 200, file.stat().st_mtime_ns
        headers = {"ETag": f'"{changed}"', "Last-Modified": formatdate(changed / 1e9, usegmt=True)}
        headers = {name: value for name, value in headers.items() if name in web.validators}
        if request.range and web.has_ranges:
            first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", request.range).groups()
            span = range(len(content))[
                slice(int(first), int(last or len(content)) + 1) if first else slice(-int(last), None)
            ]
            headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{len(content)}"
            content, status = content[span.start : span.stop], 206
        elif fault == "gzip":
            content, headers["Content-Encoding"] = gzip.compress(content), "gzip"
        self.answer(status, content, headers, fault)

    do_HEAD = do_GET

    def answer(self, status, content, headers, fault=None):
        self.send_response(status)
        length = {"Connection": "close"} if fault == "no length" else {"Content-Length": len(content)}
        for name, value in (headers | length).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)
        self.close_connection |= fault == "cut"


class Web(http.server.ThreadingHTTPServer):
    """`fault` gives for a request a status, "cut", "gzip", "no length" or None."""

    request_queue_size, block_on_close = 512, False

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url, self.lock = folder, f"http://127.0.0.1:{self.server_port}", threading.Lock()
        self.requests, self.in_flight, self.most_in_flight = [], 0, 0
        self.delay, self.has_ranges, self.validators = 0.0, True, ("ETag", "Last-Modified")
        self.fault = lambda request: None

    def handle_error(self, request, address):
        """A client may hang up once it has enough."""

    def count(self, part):
        return sum(part in request.path for request in self.requests)

    def forget(self):
        self.requests.clear()
        self.most_in_flight = 0


@contextlib.contextmanager
def serving(folder):
    with Web(folder) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield web
        finally:
            web.shutdown()
