"""A receiver that keeps each delivery once, however often it comes: PAGER_TOKEN=... python receiver.py"""

import contextlib
import hmac
import os
import sqlite3
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MAX_BODY = 1 << 20


class Receiver(BaseHTTPRequestHandler):
    database = "pages.db"

    def do_POST(self):
        self.send_response(self.take())
        self.end_headers()

    def take(self):
        expected = f"Bearer {os.environ['PAGER_TOKEN']}"
        if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), expected.encode()):
            return 401
        key, length = self.headers.get("Idempotency-Key"), self.headers.get("Content-Length", "")
        if not key or not length.isdecimal() or int(length) > MAX_BODY:
            return 400
        if len(body := self.rfile.read(int(length))) < int(length):
            return 408  # the sender died on the way, and will send it whole
        # The key is stored in the same write as the page, so no crash can part them.
        with contextlib.closing(sqlite3.connect(self.database)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS pages (key TEXT UNIQUE, body TEXT)")
            database.execute("INSERT OR IGNORE INTO pages VALUES (?, ?)", (key, body.decode(errors="replace")))
        return 204


if __name__ == "__main__":
    if not os.environ.get("PAGER_TOKEN"):
        raise SystemExit("set PAGER_TOKEN")
    ThreadingHTTPServer(("127.0.0.1", 9480), Receiver).serve_forever()
