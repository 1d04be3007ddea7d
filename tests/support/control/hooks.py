"""A receiver of webhooks, on loopback."""

import contextlib
import http.server
import json
import threading


class Hook(http.server.BaseHTTPRequestHandler):
    """Notes each request in its server's `received`, and gives the next of its `answers`: status, headers and text."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append((self.headers, body))
        status, headers, text = self.server.answers.pop(0) if self.server.answers else (200, {}, "")
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(handler, port=0, tls=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", port), handler) as server:
        server.received, server.answers, server.url = [], [], f"http://127.0.0.1:{server.server_port}/s3cret"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
