"""`cachewatch serve` in a thread, for tests that are not about a real process or signal."""

import queue
import re
import signal

import trio

from tests.support.commands import Command
from tests.support.daemon import Daemon
from tests.support.waiting import eventually


class _Serving(Command):
    def __init__(self, *arguments, **options):
        self.signals = queue.SimpleQueue()
        super().__init__("serve", *arguments, "--listen", "127.0.0.1:0", **options)

    async def __anext__(self):
        while self.signals.empty():
            await trio.sleep(0.005)
        return self.signals.get()


class InProcessDaemon(Daemon):
    def __init__(self, *arguments, env=None):
        super().__init__()
        self._arguments, self._env = arguments, env

    def start(self):
        self._serving = _Serving(*self._arguments, env=self._env)
        try:
            self.url = self.wait_log(r'is listening on ([^\s"]+)')[1]
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self, number=signal.SIGTERM):
        self._serving.signals.put(number)
        code = self._serving.wait()
        self._catch_up()
        assert code != "crashed", self.log
        return code

    def reload(self):
        seen = len(self._catch_up())
        self._serving.signals.put(signal.SIGHUP)
        return self.wait_log(r".*(reloaded the config|config is refused).*", start=seen)[0]

    def wait_until(self, probe):
        return eventually(probe, lambda: f"it never came true; the log:\n{self._serving.stderr}")

    def wait_log(self, pattern, start=0):
        return self.wait_until(lambda: re.search(pattern, "".join(self._catch_up()[start:])))

    def _catch_up(self):
        self.lines = re.findall(".*\n", self._serving.stderr)
        return self.lines
