"""A program that runs one command, and ends it even if the daemon can't. It needs only the standard library.

Its argument is a socket to the daemon, which sends lines of JSON: the command, and then, whenever they change, the
times by the monotonic clock at which to stop it and by which it must be gone. The socket's end means "stop now". The
answers are objects with `pid`, and then `status` and `stopped`; or with `error`.
"""

import contextlib
import ctypes
import json
import os
import selectors
import signal
import subprocess
import sys
import time

#: Between SIGTERM and SIGKILL.
_GRACE = 2
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _children() -> list[int]:
    """On Linux these include every descendant whose parent has died, whatever its session."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):  # noqa: PTH208
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:  # noqa: PTH123
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


class Guard:
    def __init__(self, daemon: int) -> None:
        self._daemon = daemon
        self._unread = b""
        self._is_open = True
        self._pid = 0
        self._status: int | None = None
        self._wakeups, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker)
        # A service manager signals every process, and this one must outlast the command.
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)

    def run(self) -> None:
        lines: list[bytes] = []
        while self._is_open and len(lines) < 2:
            lines += self._receive(60)
        if not self._is_open:
            return None
        ends_at, gone_by = json.loads(lines[-1])
        if time.monotonic() >= ends_at:
            return self._tell(status=None, stopped=True)
        try:
            # Held until the end: `_reap` must be the one to collect it.
            self._process = subprocess.Popen(
                json.loads(lines[0]),
                start_new_session=True,
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        except OSError as error:
            return self._tell(error=error.strerror)
        self._pid = self._process.pid
        self._tell(pid=self._pid)
        stopped = self._watch(ends_at, gone_by)
        _signal(-self._pid, signal.SIGKILL)
        if stopped or self._status != 0:  # it may be run again; one that succeeds may have started a service
            self._kill_all()
        return self._tell(status=self._status, stopped=stopped)

    def _watch(self, ends_at: float, gone_by: float) -> bool:
        """Until the command has ended or must be killed. Whether it was told to stop."""
        kill_at = None
        while self._reap() and self._status is None:
            now = time.monotonic()
            if kill_at is None and (now >= ends_at or not self._is_open):
                _signal(-self._pid, signal.SIGTERM)
                kill_at = now + _GRACE
            if now >= (until := ends_at if kill_at is None else min(kill_at, gone_by)):
                break
            for line in self._receive(until - now):
                ends_at, gone_by = json.loads(line)
        return kill_at is not None

    def _kill_all(self) -> None:
        """A generation at a time. What runs as another user, or is stuck in the kernel, is given up on."""
        give_up_at = time.monotonic() + _GRACE
        while self._reap() and time.monotonic() < give_up_at:
            for pid in _children():
                _signal(pid, signal.SIGKILL)
            self._receive(0.05)

    def _reap(self) -> bool:
        """Whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    self._status = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def _receive(self, timeout: float) -> list[bytes]:
        """The daemon's next lines, if any come before a signal does."""
        with selectors.DefaultSelector() as selector:
            for descriptor in (self._wakeups, self._daemon) if self._is_open else (self._wakeups,):
                selector.register(descriptor, selectors.EVENT_READ)
            ready = [key.fd for key, _ in selector.select(timeout)]
        if self._wakeups in ready:
            os.read(self._wakeups, 4096)
        if self._daemon in ready:
            chunk = b""
            with contextlib.suppress(ConnectionError):
                chunk = os.read(self._daemon, 65536)
            self._unread, self._is_open = self._unread + chunk, bool(chunk)
        *lines, self._unread = self._unread.split(b"\n")
        return lines

    def _tell(self, **news: object) -> None:
        with contextlib.suppress(ConnectionError):
            os.write(self._daemon, json.dumps(news).encode() + b"\n")


if __name__ == "__main__":
    Guard(int(sys.argv[1])).run()
