"""One seeded run in virtual time: a primary with a reconciler and jobs, a replica, readers, and faults at random."""

import contextlib
import logging
import os
import random
import tempfile
from collections import Counter
from itertools import pairwise
from pathlib import Path
from unittest import mock

import trio
import trio.testing

from cachewatch import Key, open_cache
from cachewatch.control import Control, JobError, open_control
from cachewatch.pipeline import _translator
from cachewatch.pipeline._translator import TRACE
from cachewatch.reading import _log, _watch, engine_of
from cachewatch.replication import Publisher
from cachewatch.store import StoreError, Unavailable
from cachewatch.tasks import _retry, open_background
from tests.support.hosts import KINDS, Host
from tests.support.link import MemoryLink
from tests.support.stores import InlineStore

from . import checks
from .checks import require
from .world import BORN_BAD, IDLE, POLL, UNDECODABLE, World

STEPS, SLOTS, LEASE = 20, 2, 6
#: How old an answer may be without saying so: a deadline and a poll, and for a replica the link's deadline too.
PRIMARY_AGE = IDLE + POLL + 0.1
REPLICA_AGE = PRIMARY_AGE + IDLE


def simulate(seed):
    """Raises `checks.Broken`, perhaps in a group, if a promise is broken."""

    async def inline(function, *arguments, **_):
        await trio.lowlevel.checkpoint()
        return function(*arguments)

    scheduler = trio._core._run
    scheduler._r.seed(seed)
    _retry.jitter_source.seed(seed)
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING", True),
        mock.patch.object(trio.to_thread, "run_sync", inline),  # virtual time would run on while a thread works
        mock.patch.object(os, "fsync", lambda _: None),
        mock.patch.object(_translator, "SLICE", 2),
        mock.patch.object(_watch, "BUFFER", 2),
        mock.patch.object(_log, "CAPACITY", 40),
        captured_log(TRACE if seed % 8 == 0 else logging.INFO) as records,
    ):
        trio.run(System(seed, Path(directory), records).run, clock=trio.testing.MockClock(autojump_threshold=0))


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


class Process:
    """Runs again after each crash, which leaves its state directory as it was at that moment."""

    def __init__(self, main, directory):
        self._main, self._directory = main, directory
        self._scope, self._down_for, self._files = trio.CancelScope(), 0, {}
        self.cache, self.copies, self.starts = None, [], []

    async def run(self):
        while True:
            self.starts.append(trio.current_time())
            with trio.CancelScope() as self._scope:
                await self._main(self, {"state_dir": self._directory, "save_interval": 3})
            for path in self._snapshots():
                path.unlink()
            for path, data in self._files.items():
                path.write_bytes(data)
            await trio.sleep(self._down_for)

    def crash(self, down_for):
        self._files = {path: path.read_bytes() for path in self._snapshots()}
        self.cache, self._down_for = None, down_for
        self._scope.cancel()

    def _snapshots(self):
        return list(self._directory.glob("*.snapshot")) if self._directory else []

    async def read(self, world, cache, max_age):
        self.cache, self.copies = cache, [{}, {}]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(checks.check_gate, world, cache, max_age)
            nursery.start_soon(checks.check_waits, world, cache, max_age)
            nursery.start_soon(checks.check_gone, world, cache, max_age, BORN_BAD)
            nursery.start_soon(checks.check_watch, world, cache, self.copies[0], 0)
            nursery.start_soon(checks.check_watch, world, cache, self.copies[1], 0.2)


class System:
    def __init__(self, seed, directory, log):
        self.chance, self.log = random.Random(seed), log
        self.primary = Process(self._primary, directory / "primary" if self.chance.random() < 0.5 else None)
        self.replica = Process(self._replica, directory / "replica" if self.chance.random() < 0.5 else None)
        self.link = MemoryLink(classes=KINDS, idle_timeout=IDLE, restart_max=0.5)
        self.submitted, self.running_jobs = [], 0

    async def run(self):
        self.world, tasks = World(), count_tasks()
        async with InlineStore() as self.store, open_background() as self.processes:
            self.processes.start_soon(self.primary.run)
            self.processes.start_soon(self.replica.run)
            async with trio.open_nursery() as self.faults:
                for _ in range(STEPS):
                    self.chance.choice(self._actions())()
                    await self._pass_time(self.chance.choice([0, 0, 0.01, 0.1, 0.6, 2]))
            await self._heal()
            await self._check_the_end()
        require(count_tasks() == tasks, "a good guest", "tasks are left")
        for record in self.log:
            checks.check_no_secret("the log", record.getMessage())
            require(not record.exc_info, "no bug is logged", record.getMessage(), record.exc_info)

    async def _primary(self, process, options):
        control = self._control()
        try:
            async with open_control(control, *self.world.sources, store=self.store, **options) as cache:
                self.control = control
                self.link.publisher = cache.publisher = Publisher(engine_of(cache))
                async with open_background() as nursery:
                    nursery.start_soon(cache.publisher.run)
                    await process.read(self.world, cache, PRIMARY_AGE)
        finally:
            self.store.failure = self.link.publisher = None
            self.link.cut()

    async def _replica(self, process, options):
        async with open_cache(self.link, **options) as cache:
            await process.read(self.world, cache, REPLICA_AGE)

    def _control(self):
        control = Control(workers=4, lease=LEASE, capacity={"slots": SLOTS})
        control.record_kind("copy")
        control.trigger(Host, source="lab", where="role=failed", action="repair")

        async def work(job, context):
            self.running_jobs += 1
            try:
                self._in_turn(require, self.running_jobs <= SLOTS, "no pool exceeds its limit")
                self._in_turn(checks.check_no_secret, "a job", repr(job))
                await trio.sleep(self.chance.choice([0, 1, 3]))
            finally:
                self.running_jobs -= 1

        control.handler("repair", attempts=100)(work)
        control.handler("chore", attempts=100)(work)

        @control.reconciler(Host, source="lab", shutdown_grace=0.001)
        async def keep_a_copy(key, context):
            host, since = context.get(key), trio.current_time() - PRIMARY_AGE
            self._in_turn(require, self.world.was_true(key, host, since), "stale says so", "a pass", key, host)
            if host is not None:
                await context.apply_record("copy", key.name, spec={"load": host.load})
            elif copy := context.get("copy", key.name):
                await context.delete(copy)

        keep_a_copy.watches("copy")(lambda key, value, cache: Key("lab", "host", "", key.name))
        return control

    def _in_turn(self, check, *arguments):
        """Check outside a handler or a pass, where an error would only be logged."""

        async def run():
            check(*arguments)

        self.processes.start_soon(run)

    def _actions(self):
        world, chance = self.world, self.chance
        source = chance.choice(["lab", "lab", "extra", "fleet", "fleet"])
        key = Key(source, "host", chance.choice("xyz") if source == "fleet" else "", chance.choice("abc"))
        scripted = chance.choice([world.lab, world.extra])
        return [
            *[lambda: world.put(key, role=chance.choice(["web", "web", "failed"]))] * 6,
            *[lambda: world.remove(key)] * 2,
            *[world.put_twins] * 2,
            lambda: world.put(key, reborn=True),
            lambda: world.corrupt(key),
            lambda: world.repeat(key),
            scripted.fail,
            lambda: (scripted.cut_next_snapshot(after=chance.randrange(6)), scripted.fail()),
            lambda: self._for_a_while(scripted.outage()),
            lambda: self._for_a_while(scripted.stall()),
            lambda: self._for_a_while(self._failing(chance.choice(["finder", "all", "x", "y"]))),
            lambda: setattr(world.fleet, "per_site", not world.fleet.per_site),
            self.link.cut,
            lambda: self._for_a_while(self.link.stall()),
            self._crash_primary,
            lambda: self.replica.cache and self.replica.crash(chance.choice([0.02, 2])),
            *[lambda: self.faults.start_soon(self._submit)] * 2,
        ]

    def _for_a_while(self, fault):
        async def hold():
            with fault:
                await trio.sleep(self.chance.choice([0.3, 2, 9]))

        self.faults.start_soon(hold)

    @contextlib.contextmanager
    def _failing(self, feed):
        self.world.fleet.failing.add(feed)
        yield
        self.world.fleet.failing.discard(feed)

    def _crash_primary(self):
        if self.primary.cache is not None:
            self.store.failure = Unavailable("the process is dead")  # so it rolls nothing back on its way out
            self.link.publisher = None
            self.link.cut()
            self.primary.crash(self.chance.choice([0.02, 2]))

    async def _submit(self):
        if self.primary.cache is not None:
            with contextlib.suppress(JobError, StoreError), trio.move_on_after(1):
                self.submitted.append(await self.control.jobs.submit("chore", self.chance.choice("pqrs")))

    async def _pass_time(self, seconds):
        """Reads are checked in the midst of the work too, a few turns of the scheduler into it."""
        for _ in range(self.chance.randrange(12)):
            await trio.lowlevel.checkpoint()
        for wait in (seconds, 0):
            for process, max_age in ((self.primary, PRIMARY_AGE), (self.replica, REPLICA_AGE)):
                if process.cache is not None:
                    checks.check_reads(self.world, process.cache, max_age)
            if not wait:
                return
            await trio.sleep(wait)

    async def _heal(self):
        for key, value in self.world.truth().items():
            if value is UNDECODABLE:
                self.chance.choice([self.world.put, self.world.remove])(key)
        await trio.sleep(9)
        with trio.move_on_after(120):
            while self.primary.cache is None or await self.control.jobs.list():
                await trio.sleep(2)

    async def _check_the_end(self):
        world = self.world
        for process in (self.primary, self.replica):
            checks.check_converged(world, process.cache, process.copies)
            checks.check_bounded(process.cache)
        checks.check_no_secret("the replica", repr(self.replica.cache.list(Host)))
        for source in (world.lab, world.extra):
            checks.check_attempts(source.attempts, self.primary.starts)

        copies = {record.name: record.spec["load"] for record in await self.store.list("copy")}
        hosts = {key.name: host for key, host in world.truth().items() if key.source == "lab"}
        require(copies == {name: host.load for name, host in hosts.items()}, "reconcilers converge", copies)

        history = await self.control.jobs.history(limit=1000)
        finished = Counter(job.id for job in history if job.state == "success")
        require(not await self.control.jobs.list(), "jobs finish")
        require(all(finished[job.id] == 1 for job in self.submitted), "each job is in the history once", history)
        for key in [key for key in world.history if key.source == "lab"]:
            repairs = sum(job.action == "repair" and job.input["name"] == key.name for job in history)
            failing = getattr(world.now(key), "role", None) == "failed"
            require(failing <= repairs <= occurrences(world.history[key]), "a trigger fires once", key, repairs)


def occurrences(past):
    """How often an entity has come to match the trigger."""
    good = [value for _, value in past if value is not UNDECODABLE]
    matching = [value.uid if value is not None and value.role == "failed" else None for value in good]
    return sum(now is not None and now != before for before, now in pairwise(matching))


def count_tasks():
    def below(task):
        return 1 + sum(below(child) for nursery in task.child_nurseries for child in nursery.child_tasks)

    return below(trio.lowlevel.current_root_task())
