"""An HTTP proxy in front of the tests' S3 server, which injects S3 errors into selected requests."""

import http.client
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

DISCONNECT, TRUNCATE, UNCONDITIONAL = "disconnect", "truncate", "unconditional"


class Request(NamedTuple):
    method: str
    key: str  # for a listing, the prefix
    is_listing: bool


class StorageProxy(ThreadingHTTPServer):
    """`get_fault(request)` returns None, (status, code), or one of the constants above."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.get_fault = urlsplit(upstream).netloc, lambda request: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward_request(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = parse_qs(url.query)
        key = query["prefix"][0] if "prefix" in query else unquote(url.path[1:]).partition("/")[2]
        method = "DELETE" if url.query == "delete" else self.command
        fault = self.server.get_fault(Request(method, key, "list-type" in query))
        self.close_connection = fault in (DISCONNECT, TRUNCATE)
        if fault == DISCONNECT:
            return
        if isinstance(fault, tuple):
            status, content = fault[0], f"<Error><Code>{fault[1]}</Code><Message>Injected</Message></Error>".encode()
            headers = [("Content-Length", len(content))]
        else:
            with closing(http.client.HTTPConnection(self.server.upstream)) as connection:
                dropped_headers = ["Expect", *["If-None-Match"] * (fault == UNCONDITIONAL)]
                forwarded_headers = {name: value for name, value in self.headers.items() if name not in dropped_headers}
                connection.request(self.command, self.path, body, forwarded_headers)
                response = connection.getresponse()
                status, content = response.status, response.read()
                headers = [header for header in response.getheaders() if header[0] != "Connection"]
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if fault == TRUNCATE else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    def log_message(self, *_):
        pass
