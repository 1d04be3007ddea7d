"""A primary with a reconciler and jobs, a replica, and their readers."""

import contextlib
from collections import Counter
from itertools import pairwise

import trio

from cachewatch import Key, open_cache
from cachewatch.control import Control, JobError, open_control
from cachewatch.reading import engine_of
from cachewatch.replication import Publisher
from cachewatch.store import StoreError, Unavailable
from cachewatch.tasks import open_background
from tests.support.hosts import KINDS, Host
from tests.support.link import MemoryLink
from tests.support.stores import InlineStore

from . import checks
from .checks import require
from .system import System
from .world import BORN_BAD, IDLE, PRIMARY_AGE, REPLICA_AGE, UNDECODABLE, World

SLOTS, LEASE = 2, 6


class ControlSystem(System):
    async def set_up(self, stack):
        self.world, self.store = World(), await stack.enter_async_context(InlineStore())
        self.primary = self.add_process("primary", self._primary, PRIMARY_AGE)
        self.replica = self.add_process("replica", self._replica, REPLICA_AGE)
        self.link = MemoryLink(classes=KINDS, idle_timeout=IDLE, restart_max=0.5)
        self.submitted, self.running_jobs = [], 0

    async def _primary(self, process, options):
        control = self._control()
        try:
            async with open_control(control, *self.world.sources, store=self.store, **options) as cache:
                self.control = control
                self.link.publisher = cache.publisher = Publisher(engine_of(cache))
                async with open_background() as nursery:
                    nursery.start_soon(cache.publisher.run)
                    await self._read(process, cache)
        finally:
            self.store.failure = self.link.publisher = None
            self.link.cut()

    async def _replica(self, process, options):
        async with open_cache(self.link, **options) as cache:
            await self._read(process, cache)

    async def _read(self, process, cache):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(checks.check_gate, self.world, cache, process.max_age)
            nursery.start_soon(checks.check_waits, self.world, cache, process.max_age)
            nursery.start_soon(checks.check_gone, self.world, cache, process.max_age, BORN_BAD)
            await process.read(self.world, cache)

    def check_reads(self, process):
        checks.check_reads(self.world, process.cache, process.max_age)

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

        self.tasks.start_soon(run)

    def actions(self):
        world, chance = self.world, self.chance
        source = chance.choice(["lab", "lab", "extra", "fleet", "fleet"])
        key = Key(source, "host", chance.choice("xyz") if source == "fleet" else "", chance.choice("abc"))
        scripted = chance.choice([world.lab, world.extra])
        return [
            *[lambda: world.put(key, role=chance.choice(["web", "web", "failed"]))] * 6,
            *[lambda: world.remove(key)] * 2,
            *[lambda: world.put_twins("lab")] * 2,
            lambda: world.put(key, reborn=True),
            lambda: world.corrupt(key),
            lambda: world.repeat(key),
            scripted.fail,
            lambda: (scripted.cut_next_snapshot(after=chance.randrange(6)), scripted.fail()),
            lambda: self.for_a_while(scripted.outage()),
            lambda: self.for_a_while(scripted.stall()),
            lambda: self.for_a_while(self._failing(chance.choice(["finder", "all", "x", "y"]))),
            lambda: setattr(world.fleet, "per_site", not world.fleet.per_site),
            self.link.cut,
            lambda: self.for_a_while(self.link.stall()),
            self._crash_primary,
            lambda: self.crash(self.replica),
            *[lambda: self.faults.start_soon(self._submit)] * 2,
        ]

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
            self.crash(self.primary)

    async def _submit(self):
        if self.primary.cache is not None:
            with contextlib.suppress(JobError, StoreError), trio.move_on_after(1):
                self.submitted.append(await self.control.jobs.submit("chore", self.chance.choice("pqrs")))

    async def check_the_end(self):
        world = self.world
        for process in (self.primary, self.replica):
            checks.check_converged(world, process.cache, process.copies)
            checks.check_bounded(process.cache)
        with trio.move_on_after(120):
            while await self.control.jobs.list():
                await trio.sleep(1)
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
