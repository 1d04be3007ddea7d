"""Runs the real command line: `run_cli` for a command that ends, `Daemon` for `cachewatch serve`.

    with Daemon("--file", path) as daemon:      # or Daemon(config_path); `async with` in a Trio test
        daemon.wait_ready()
        assert daemon.entities("unit", scope="shop")["total"] == 3

The methods block. Where the upstream runs in the test's own Trio loop, use `await daemon.aio.wait_ready()`.
"""

import functools
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from typing import NamedTuple
from urllib.parse import urlencode

import trio

from tests.support.waiting import PATIENCE, InThread, eventually

COMMAND = [sys.executable, "-m", "cachewatch"]


def run_cli(*arguments, env=None, **options):
    """Run a command to its end. `env` adds to the environment."""
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env={**os.environ, **(env or {})},
        **options,
    )


def free_ports(count):
    """Ports that nothing listens on now, for a server that must come back on the same one."""
    return [_reserve_port() for _ in range(count)]


def _reserve_port():
    """The kernel hands a port in TIME_WAIT to no other test, but a server that names it can still listen there."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    def json(self):
        return json.loads(self.body)


def fetch(url, path, *, method="GET", token=None, headers=None, body=None, tls=None, **parameters):
    """One request to the server at `url`, which may be `unix:PATH`. Other keywords are query parameters."""
    address = url.partition("://")[2]
    if url.startswith("unix:"):
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(PATIENCE)
        connection.sock.connect(url.removeprefix("unix:"))
    elif url.startswith("https:"):
        connection = http.client.HTTPSConnection(address, timeout=PATIENCE, context=tls)
    else:
        connection = http.client.HTTPConnection(address, timeout=PATIENCE)
    headers = {**({"Authorization": f"Bearer {token}"} if token else {}), **(headers or {})}
    try:
        connection.request(
            method, path + (f"?{urlencode(parameters, doseq=True)}" if parameters else ""), body, headers
        )
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())
    finally:
        connection.close()


async def fetch_async(url, path, **options):
    """`fetch`, for a server in the test's own Trio loop."""
    return await trio.to_thread.run_sync(functools.partial(fetch, url, path, **options), abandon_on_cancel=True)


class Daemon:
    """`cachewatch serve ARGUMENTS` on a free port. With `listen=None`, the config file decides where."""

    def __init__(self, *arguments, listen="127.0.0.1:0", env=None, token=None, tls=None, **popen_options):
        self._command = [*COMMAND, "serve", *map(str, arguments), *(["--listen", listen] if listen else [])]
        self._popen_options = {"stdin": subprocess.DEVNULL, "env": {**os.environ, **(env or {})}, **popen_options}
        self._request_options = {"token": token, "tls": tls}
        self._logged = threading.Condition()
        self._log_ended = False
        self.lines = []
        self.aio = InThread(self)

    @property
    def log(self):
        return "".join(self.lines)

    def start(self):
        self.process = subprocess.Popen(self._command, stderr=subprocess.PIPE, text=True, **self._popen_options)
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._log_reader.start()
        try:
            self.url = self.wait_log(r'is listening on ([^\s"]+)')[1]
        except BaseException:
            self.kill()
            raise
        return self

    def stop(self, number=signal.SIGTERM):
        """Send a signal, wait for the end and return the exit code."""
        self.process.send_signal(number)
        try:
            return self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            self._log_reader.join(PATIENCE)

    def kill(self):
        self.stop(signal.SIGKILL)

    def reload(self):
        """Send SIGHUP, and return the log line that says how it went."""
        seen = len(self.lines)
        self.process.send_signal(signal.SIGHUP)
        return self.wait_log(r".*(reloaded the config|config is refused).*", start=seen)[0]

    def get(self, path, **options):
        return fetch(self.url, path, **{**self._request_options, **options})

    def entities(self, kind, **parameters):
        answer = self.get(f"/v1/entities/{kind}", **parameters)
        assert answer.status == 200, answer.text
        return answer.json()

    def wait_ready(self):
        self.wait_until(lambda: self.get("/readyz").status == 200)

    def wait_until(self, probe):
        def probe_while_alive():
            assert self.process.poll() is None, f"the daemon ended:\n{self.log}"
            return probe()

        return eventually(probe_while_alive, lambda: f"it never came true; the log:\n{self.log}")

    def wait_log(self, pattern, start=0):
        """Wait for a log line, from line number `start` on, and return the match."""

        def find():
            return next(filter(None, (re.search(pattern, line) for line in self.lines[start:])), None)

        with self._logged:
            self._logged.wait_for(lambda: find() or self._log_ended, PATIENCE)
        match = find()
        assert match, f"no line matches {pattern!r}:\n{self.log}"
        return match

    def _read_log(self):
        with self.process.stderr:
            for line in self.process.stderr:
                with self._logged:
                    self.lines.append(line)
                    self._logged.notify_all()
        with self._logged:
            self._log_ended = True
            self._logged.notify_all()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self.stop()

    async def __aenter__(self):
        return await trio.to_thread.run_sync(self.start)

    async def __aexit__(self, *exc_info):
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self.stop)
