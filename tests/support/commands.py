"""Runs commands as users do, cut off from any daemon, Juju client or cluster of the person who tests.

`invoke` (or `await cli`, under Trio) runs one to its end and `Command` leaves it running, all in this process.
`Process` is for what needs a real one.
"""

import contextlib
import fcntl
import gc
import logging
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
import threading
import traceback
from unittest import mock

import trio

from cachewatch.cli import _client, _terminal, main
from tests.support.waiting import PATIENCE

_SETTINGS = ("CACHEWATCH_", "JUJU_", "NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES", "KUBERNETES_")
_LAUNCH = """
import sys
from cachewatch.cli import _client, _terminal, main
_client.DEFAULT_SERVER = sys.argv.pop(1)
main()
"""
_NOWHERE = "/nonexistent/cachewatch"


class _Running:
    """A running `cachewatch ARGUMENTS`. With `terminal`, both of its outputs go to a pseudo-terminal, as `stdout`."""

    def __init__(self, *arguments, env=None, terminal=False, default_server=f"unix:{_NOWHERE}"):
        clean = {name: value for name, value in os.environ.items() if not name.startswith(_SETTINGS)}
        isolation = {"JUJU_DATA": _NOWHERE, "KUBECONFIG": _NOWHERE, "TERM": "xterm"}
        environment = {**clean, **isolation, **{name: str(value) for name, value in (env or {}).items()}}
        out, err = (_open_terminal(), None) if terminal else (os.pipe(), os.pipe())
        self._start([*map(str, arguments)], environment, default_server, out[1], (err or out)[1])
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

    def wait(self):
        self.code = self._wait()
        for reader in self._readers:
            reader.join(PATIENCE)
        return self.code

    async def end(self):
        """Wait for its end, and return the exit code."""
        return await trio.to_thread.run_sync(self.wait, abandon_on_cancel=True)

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


class Process(_Running):
    def _start(self, arguments, environment, default_server, out, err):
        command = [sys.executable, "-c", _LAUNCH, default_server, *arguments]
        self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=environment)

    def _wait(self):
        return self._process.wait(PATIENCE)

    async def interrupt(self):
        self._process.send_signal(signal.SIGINT)
        return await self.end()

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()


class Command(_Running):
    """In a thread. It borrows the process's streams and environment, so only one can run at a time."""

    def _start(self, arguments, environment, default_server, out, err):
        self._ending = threading.Event()
        self._borrowed = stack = contextlib.ExitStack()
        self._streams = [open(os.dup(each), "w", encoding="utf-8") for each in (out, err)]  # noqa: PTH123, SIM115
        for patch in (
            mock.patch.multiple(sys, argv=["cachewatch", *arguments], stdout=self._streams[0], stderr=self._streams[1]),
            mock.patch.dict(os.environ, {"COLUMNS": "160", "LINES": "50", **environment}, clear=True),
            mock.patch.object(_client, "DEFAULT_SERVER", default_server),
            mock.patch.object(trio, "open_signal_receiver", lambda *_: contextlib.nullcontext(self)),
            mock.patch.object(signal, "signal", _only_for_sigint),
            mock.patch.multiple(gc, disable=mock.DEFAULT, freeze=mock.DEFAULT),
            _own_logging(),
            # Progress is shown sooner, so that a test need not sit through the delay.
            mock.patch.multiple(_terminal, _SHOWN_AFTER=0.05, _LOGGED_AFTER=0.05, _LOG_INTERVAL=0.1),
        ):
            stack.enter_context(patch)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _run(self):
        try:
            main()
            self._code = 0
        except SystemExit as end:
            self._code = end.code or 0
        except BaseException:
            self._code = "crashed"
            traceback.print_exc()
        finally:
            self._borrowed.close()
            for stream in self._streams:
                stream.close()

    def _wait(self):
        self._thread.join(PATIENCE)
        assert not self._thread.is_alive(), f"it never ended:\n{self.stdout}\n{self.stderr}"
        return self._code

    def __aiter__(self):
        return self

    async def __anext__(self):
        """The signals that the command receives: one, once the test is done with it."""
        while not self._ending.is_set():
            await trio.sleep(0.01)
        return signal.SIGTERM

    def __exit__(self, *exception):
        self._ending.set()
        assert self.wait() != "crashed", self.stdout + self.stderr


def _only_for_sigint(number, handler, install=signal.signal):
    """A thread may install no handler. Trio tries with this signal, to learn that it is in one."""
    return install(number, handler) if number == signal.SIGINT else None


@contextlib.contextmanager
def _own_logging():
    root = logging.getLogger()
    loggers = [root, *map(logging.getLogger, ("cachewatch", "cachewatch.testing", "websockets", "httpx2", "httpcore2"))]
    levels = [logger.level for logger in loggers]
    with (
        mock.patch.object(root, "handlers", [*root.handlers]),
        mock.patch.object(logging.getLogger("cachewatch.paths"), "filters", []),
        mock.patch.object(logging.getLogger("cachewatch.waits"), "filters", []),
        mock.patch.object(logging, "captureWarnings"),
    ):
        yield
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)


def _open_terminal():
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 160, 0, 0))
    return ours, theirs


def invoke(*arguments, code=0, **options):
    """Run a command to its end, and check its exit code."""
    with Command(*arguments, **options) as command:
        assert command.wait() == code, command.stdout + command.stderr
    return command


async def cli(*arguments, **options):
    """`invoke`, while the test's own Trio loop goes on."""
    return await trio.to_thread.run_sync(lambda: invoke(*arguments, **options))
