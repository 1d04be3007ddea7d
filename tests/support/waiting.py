"""Waiting for what happens in real time: in other processes, in threads or across sockets."""

import contextlib
import functools
import os
import time

import trio

from cachewatch.base import NotReady

PATIENCE = 120  # Only a failing test waits this long.


def _countdown(seconds):
    """A function that says whether time is left. Time passes more slowly while more tasks run than there are cores."""
    start = time.monotonic()
    return lambda: time.monotonic() - start < seconds * max(1, os.getloadavg()[0] / os.cpu_count())


def eventually(probe, describe=lambda: "it never came true"):
    """Poll until `probe()` gives something true, and return that."""
    has_time = _countdown(40)  # another process may have to start, or a lease to run out
    while not (result := probe()):
        assert has_time(), describe()
        time.sleep(0.02)
    return result


async def until(probe, describe=lambda: "it never came true", every=0.005):
    """`eventually`, under Trio. Unlike `Cache.wait_for`, it also looks at stale data and health."""
    has_time = _countdown(15)
    with trio.move_on_after(PATIENCE):  # a virtual clock gets here first
        while True:
            with contextlib.suppress(NotReady):
                if result := probe():
                    return result
            if not has_time():
                break
            await trio.sleep(every)
    raise AssertionError(describe())


class InThread:
    """The blocking methods of `target`, to await from a Trio test."""

    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        async def call(*arguments, **options):
            method = functools.partial(getattr(self._target, name), *arguments, **options)
            return await trio.to_thread.run_sync(method, abandon_on_cancel=True)

        return call
