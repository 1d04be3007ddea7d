"""One seeded run in virtual time. The seed chooses the system, its faults and the order of its tasks."""

import contextlib
import logging
import os
import random
import tempfile
from pathlib import Path
from unittest import mock

import trio
import trio.testing

from cachewatch.pipeline import _translator
from cachewatch.pipeline._translator import TRACE
from cachewatch.reading import _log, _watch
from cachewatch.tasks import _retry

from .control import ControlSystem
from .juju import JujuSystem
from .kubernetes import KubernetesSystem, ShardedSystem

#: Seeds take these in turn.
SYSTEMS = (ControlSystem, JujuSystem, KubernetesSystem, ShardedSystem)
_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


def simulate(seed, system=None):
    """Raises `checks.Broken`, perhaps in a group, if a promise is broken."""

    async def inline(function, *arguments, **_):
        await trio.lowlevel.checkpoint()
        return function(*arguments)

    system = system or SYSTEMS[seed % len(SYSTEMS)]
    scheduler = trio._core._run
    scheduler._r.seed(seed)
    _retry.jitter_source.seed(seed)
    random_bytes = random.Random(f"ids {seed}").randbytes
    with (
        tempfile.TemporaryDirectory(dir=_IN_MEMORY) as directory,
        mock.patch.object(scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING", True),
        mock.patch.object(trio.to_thread, "run_sync", inline),  # virtual time would run on while a thread works
        mock.patch.object(trio.testing.MockClock, "current_time", lambda clock: clock._virtual_base),  # only quicker
        mock.patch.multiple(os, fsync=lambda _: None, urandom=random_bytes),  # ids decide the order of some work
        mock.patch.object(random, "_urandom", random_bytes),
        mock.patch.object(_translator, "SLICE", 2),
        mock.patch.object(_watch, "BUFFER", 2),
        mock.patch.object(_log, "CAPACITY", 40),
        captured_log(TRACE if seed % 7 == 0 else logging.INFO) as records,
    ):
        trio.run(system(seed, Path(directory), records).run, clock=trio.testing.MockClock(autojump_threshold=0))


@contextlib.contextmanager
def captured_log(level):
    records, handler, logger = [], logging.Handler(), logging.getLogger("cachewatch")
    handler.emit, before = records.append, logger.level
    logger.setLevel(level)
    try:
        with mock.patch.multiple(logger, handlers=[handler], propagate=False):
            yield records
    finally:
        logger.setLevel(before)
