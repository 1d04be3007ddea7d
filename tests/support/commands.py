"""Runs the reading commands as users do, cut off from any daemon, Juju client or cluster of the person who tests."""

import contextlib
import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
import threading

import trio

from tests.support.waiting import PATIENCE

_SETTINGS = ("CACHEWATCH_", "JUJU_", "NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES", "KUBERNETES_")
_LAUNCH = """
import sys
from cachewatch.cli import _client, main
_client.DEFAULT_SERVER = sys.argv.pop(1)
main()
"""
_NOWHERE = "/nonexistent/cachewatch"


class Command:
    """A running `cachewatch ARGUMENTS`. With `terminal`, both of its outputs go to a pseudo-terminal, as `stdout`."""

    def __init__(self, *arguments, env=None, terminal=False, default_server=f"unix:{_NOWHERE}"):
        clean = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
        isolation = {"JUJU_DATA": _NOWHERE, "KUBECONFIG": _NOWHERE, "TERM": "xterm"}
        environment = {**clean, **isolation, **{name: str(value) for name, value in (env or {}).items()}}
        out, err = (_open_terminal(), None) if terminal else (os.pipe(), os.pipe())
        self.process = subprocess.Popen(
            [sys.executable, "-c", _LAUNCH, default_server, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=out[1],
            stderr=(err or out)[1],
            env=environment,
        )
        self._data = {"stdout": b"", "stderr": b""}
        self._arrived = threading.Condition()
        self._readers = []
        self._open = set()
        for name, ends in (("stdout", out), ("stderr", err)):
            if ends:
                os.close(ends[1])
                self._open.add(name)
                self._readers.append(threading.Thread(target=self._read, args=(name, ends[0]), daemon=True))
                self._readers[-1].start()

    @property
    def stdout(self):
        return self._data["stdout"].decode(errors="replace")

    @property
    def stderr(self):
        return self._data["stderr"].decode(errors="replace")

    @property
    def messages(self):
        """Standard error without the progress lines, which come and go with the machine's load."""
        return "".join(line for line in self.stderr.splitlines(keepends=True) if not re.match(r"\[\w+\] ", line))

    @property
    def rows(self):
        return [line.split() for line in self.stdout.splitlines()]

    async def shows(self, pattern, stream="stdout"):
        def wait():
            with self._arrived:
                self._arrived.wait_for(lambda: find() or stream not in self._open, PATIENCE)

        def find():
            return re.search(pattern, getattr(self, stream))

        await trio.to_thread.run_sync(wait, abandon_on_cancel=True)
        assert find(), f"no {pattern!r} in:\n{self.stdout}\n{self.stderr}"

    async def end(self, number=None):
        """Wait for its end, after sending a signal if one is given, and return the exit code."""
        if number is not None:
            self.process.send_signal(number)
        await trio.to_thread.run_sync(self.process.wait, PATIENCE, abandon_on_cancel=True)
        for reader in self._readers:
            await trio.to_thread.run_sync(reader.join, PATIENCE)
        self.code = self.process.returncode
        return self.code

    async def interrupt(self):
        return await self.end(signal.SIGINT)

    def _read(self, name, descriptor):
        with contextlib.suppress(OSError):  # a terminal ends with an error
            while data := os.read(descriptor, 65536):
                with self._arrived:
                    self._data[name] += data
                    self._arrived.notify_all()
        os.close(descriptor)
        with self._arrived:
            self._open.remove(name)
            self._arrived.notify_all()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()


def _open_terminal():
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 160, 0, 0))
    return ours, theirs


async def cli(*arguments, code=0, **options):
    """Run a command to its end, and check its exit code."""
    with Command(*arguments, **options) as command:
        assert await command.end() == code, command.stdout + command.stderr
    return command
