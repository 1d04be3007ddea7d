"""A web server of records on loopback, in a thread."""

import contextlib
import hashlib
import http.server

from tests.support.control.hooks import serving


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, headers = self.server, dict(self.server.headers)
        body = server.files.get(self.path, 404)
        status, body = (body, b"") if isinstance(body, int) else (200, body)
        if status == 200 and server.etags:
            headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
            if self.headers["If-None-Match"] == headers["ETag"]:
                status, body = 304, b""
        server.requests.append((self.path, status, self.headers["Authorization"]))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def record_server(tls=None):
    """`.files` maps a path to its body or to a status. `.requests` lists (path, status, authorization)."""
    with serving(_Handler, tls=tls) as server:
        server.files, server.headers, server.requests, server.etags = {}, {}, [], True
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        yield server
