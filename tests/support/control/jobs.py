"""Several "processes" on one store in virtual time, each of which can crash, pause or lose its connection."""

import contextlib

import pytest
import trio

from cachewatch.control import Control, open_control
from cachewatch.store import Store, Unavailable
from cachewatch.tasks import open_background
from tests.support.stores import InlineStore

LEASE = 30


class Link(Store):
    """One process's way to a shared store."""

    _is_open = True

    def __init__(self, store):
        self._store = store
        #: The kind of each write that got through.
        self.writes = []
        #: It freezes once that many writes have got through, before it hears of the last.
        self.freezes_after = None
        #: Asked before each write, with the record: it may raise, or freeze the link.
        self.before_write = lambda record: None
        self.loses_answers = 0
        self.frozen = trio.Event()
        self._thawed = trio.Event()
        self._thawed.set()

    def freeze(self):
        self._thawed = trio.Event()
        self.frozen.set()

    def thaw(self):
        self._thawed.set()

    async def _read(self, read, *arguments):
        await self._thawed.wait()
        return await read(*arguments)

    async def _write(self, write, record, argument):
        self.before_write(record)
        result = await self._read(write, record, argument)
        self.writes.append(record.kind)
        if len(self.writes) == self.freezes_after:
            self.freeze()
        await self._thawed.wait()
        if self.loses_answers:
            self.loses_answers -= 1
            raise Unavailable("the answer was lost")
        return result

    async def _get(self, kind, name):
        return await self._read(self._store._get, kind, name)

    async def _list(self, kind, labels):
        return await self._read(self._store._list, kind, labels)

    async def _create(self, record, body):
        return await self._write(self._store._create, record, body)

    async def _replace(self, record, body):
        return await self._write(self._store._replace, record, body)

    async def _delete(self, record, any_version):
        return await self._write(self._store._delete, record, any_version)

    def _feed(self, kinds):
        return self._store._feed(kinds)

    def _identity(self):
        return "link"

    async def _open(self):
        pass

    _close = _open


class World:
    def __init__(self, store, nursery):
        self.store = store
        self._nursery = nursery
        self._stops = {}

    async def start(self, control, *sources, link=None):
        """Run a control until `stop`, and give its link."""
        link, scope, ended = link or Link(self.store), trio.CancelScope(), trio.Event()

        async def run(task_status):
            with scope:
                async with open_control(control, *sources, store=link) as cache:
                    await cache.ready()
                    task_status.started()
                    await trio.sleep_forever()
            ended.set()

        self._stops[control] = scope, ended
        await self._nursery.start(run)
        return link

    async def stop(self, control):
        scope, ended = self._stops.pop(control)
        scope.cancel()
        await ended.wait()

    async def grants(self):
        return (await self.store.get("pool-tree", "root")).status["grants"]


@contextlib.asynccontextmanager
async def open_world():
    with trio.fail_after(100_000):
        async with InlineStore() as store, open_background() as nursery:
            yield World(store, nursery)


@pytest.fixture
async def world(autojump_clock):
    async with open_world() as opened:
        yield opened


class Sleeper(Control):
    """Its action "work" sleeps for as many seconds as a job's input says."""

    def __init__(self, handler=None, **options):
        super().__init__(**options)
        self.started, self.running, self.interrupted, self.most_at_once = [], set(), [], 0
        self.add("work", **(handler or {}))

    def add(self, action, **options):
        self.handler(action, **options)(self._work)

    async def _work(self, job, context):
        self.started.append(job.subject)
        self.running.add(job.subject)
        self.most_at_once = max(self.most_at_once, len(self.running))
        try:
            await trio.sleep(job.input or 0)
        except trio.Cancelled:
            self.interrupted.append(job.subject)
            raise
        finally:
            self.running.discard(job.subject)
        return f"slept {job.input}"


async def moment():
    """Long enough for all that is due now."""
    await trio.sleep(0.5)
