"""A collection of sites over records in memory, on virtual time."""

import contextlib
import itertools

import trio

from cachewatch.control import Control, Document, RecordSource
from cachewatch.tasks import WALL_CLOCK
from tests.support.control.reconcilers import running

#: The wall clock when virtual time starts.
NOON, NOON_TEXT = 1893499200.0, "2030-01-01T12:00:00Z"


class MemoryRecords(RecordSource):
    """`source[path] = ` data, an error to raise, or None. The index is polled every 10 s, and records every 60 s."""

    def __init__(self, *keys, **options):
        super().__init__(**options)
        self.name, self.documents, self.reads, self.versioned = "memory:1", {}, [], True
        self._versions = itertools.count()
        self.list(*keys)
        for key in keys:
            self[key] = {"title": key}

    def list(self, *entries):
        self["self"] = {"entries": [{"key": e, "kind": "site"} if isinstance(e, str) else e for e in entries]}

    def times_read(self, path):
        return [when for each, when in self.reads if each == path]

    def __setitem__(self, path, data):
        self.documents[path] = Document(data, str(next(self._versions))) if isinstance(data, dict) else data

    async def identity(self):
        return self.name

    async def read(self, path, known=None):
        self.reads.append((path, trio.current_time()))
        await trio.lowlevel.checkpoint()
        found = self.documents.get(path)
        if isinstance(found, Exception):
            raise found
        if found == "hang":
            await trio.sleep_forever()
        return found if self.versioned or found is None else Document(found.data)


class Sites:
    def __init__(self, control, name="sites"):
        self.cache, self.store, self.name = control.cache, control.store, name

    def named(self, name):
        return Sites(self, name)

    @property
    def record(self):
        return self.cache.get("collection", self.name)

    @property
    def status(self):
        return self.record.status

    @property
    def indexed(self):
        [condition] = self.status["conditions"]
        assert condition["type"] == "Indexed"
        return condition["status"], condition["reason"]

    @property
    def outcomes(self):
        return {row["key"]: row["outcome"] for row in self.status["entries"]}

    @property
    def children(self):
        return {child.name: child for child in self.cache.list("site")}


@contextlib.asynccontextmanager
async def collecting(source, *, store=None, declare=True, control=None, **options):
    control = control or Control()
    control.record_source("memory", source, kinds=["site"])
    if declare:
        control.collection("sites", **{"source": "memory", "kind": "site", **options})
    token = WALL_CLOCK.set(lambda: NOON + trio.current_time())
    try:
        async with running(control, store=store):
            await trio.sleep(0.5)
            yield Sites(control)
    finally:
        WALL_CLOCK.reset(token)
