"""The upstreams of a simulation, and the record of what was true in them at every moment."""

import itertools
import math
from collections import defaultdict

import attrs
import trio

from cachewatch import Bad, Feed, FeedError, Key, Put, Source
from cachewatch.testing import ScriptedSource
from tests.support.hosts import KINDS, Host, Site

IDLE, POLL = 3, 2
SECRET = "hunter2"
UNDECODABLE = object()
#: These exist from the start and never go, so a read that lacks one has passed half a snapshot for all of it.
ANCHORS = ("first", "left", "right", "last")
#: No cache has a value for this one until the end, so only its being undecodable tells that it exists.
BORN_BAD = Key("extra", "host", "", "odd")
OPTIONS = {"idle_timeout": IDLE, "restart_max": 0.5}
#: How old an answer may be without saying so: a deadline and a poll, and for a replica the link's deadline too.
PRIMARY_AGE = IDLE + POLL + 0.1
REPLICA_AGE = PRIMARY_AGE + IDLE


class Truth:
    """What was true of one kind at every moment, told as `Host`s whatever the kind. A subclass is the upstream."""

    kind = Host
    #: What history is asked about. None stands for all.
    queried_sources = (None,)
    #: Settings with which history leaves out any other kind, and the field that `touch` changes.
    picky_history = {"kinds": ["!site"], "ignore": ["host:labels"]}  # noqa: RUF012

    def __init__(self):
        self.anchors = {}  # by source: the keys that are there from the start and never go
        self.history = defaultdict(lambda: [(-math.inf, None)])  # by key: (since when, value or None or UNDECODABLE)
        self._serial = itertools.count(1)

    def tell(self, key, value):
        raise NotImplementedError

    def as_host(self, value):
        """A cache's value in the terms of `history`."""
        return value

    def may_forget(self, key):
        """Whether a cache may lose sight of it: a resync can't tell that one was deleted if another has its name."""
        return len({value.uid for _, value in self.history[key] if isinstance(value, Host)}) > 1

    def now(self, key):
        return self.history[key][-1][1]

    def truth(self):
        return {key: past[-1][1] for key, past in self.history.items() if past[-1][1] is not None}

    def put(self, key, *, role="web", reborn=False, load=None):
        serial, known = next(self._serial), self._last_good(key)
        uid = serial if reborn or known is None else known.uid
        self._set(key, Host(load or serial, role, config={"password": f"{SECRET}-{serial}"}, uid=uid))

    def put_twins(self, source, scope=""):
        """Two values that are equal between any two batches, with enough between them to be applied in slices."""
        load = next(self._serial)
        for name in ("left", "first", "last", "right"):
            self.put(self.key(source, scope, name), load=load)

    def key(self, source, scope, name):
        return Key(source, "host", scope, name)

    def remove(self, key):
        self._set(key, None)

    def touch(self, key):
        if isinstance(value := self.now(key), Host):
            self._set(key, attrs.evolve(value, labels={"beat": str(next(self._serial))}))

    def corrupt(self, key):
        if self.now(key) is not None:
            self._set(key, UNDECODABLE)

    def _last_good(self, key):
        return next(value for _, value in reversed(self.history[key]) if value is not UNDECODABLE)

    def _set(self, key, value):
        self.history[key].append((trio.current_time(), value))
        self.tell(key, value)

    def recent(self, key, since):
        values = []
        for when, value in reversed(self.history[key]):
            values.append(value)
            if when < since:
                break
        return values

    def was_true(self, key, value, since):
        """Whether a cache that was right at some moment since then may hold this value (None: absent)."""
        past, value = self.history[key], value and self.as_host(value)
        if same(past[-1][1], value):
            return True
        recent = self.recent(key, since)
        if any(each is UNDECODABLE for each in recent):
            return value is None or any(same(each, value) for _, each in past)
        return any(same(each, value) for each in recent)

    def went_after(self, key, value):
        """Whether the object that had this value has been deleted since."""
        values, value = [each for _, each in self.history[key]], self.as_host(value)
        later = values[next(index for index, each in enumerate(values) if same(each, value)) :]
        return any(each is None or (isinstance(each, Host) and each.uid != value.uid) for each in later)


def same(one, other):
    """Equal but for secrets, which a replica doesn't have."""
    if isinstance(one, Host) and isinstance(other, Host):
        return (one.load, one.role, one.uid) == (other.load, other.role, other.uid)
    return one is other


class World(Truth):
    """A required source, an optional one, and one that finds its feeds."""

    queried_sources = (None, "lab", "lab", "extra", "fleet", "fleet")

    def __init__(self):
        super().__init__()
        self.anchors = {source: [Key(source, "host", "", name) for name in ANCHORS] for source in ("lab", "extra")}
        self.lab = ScriptedSource("lab", KINDS, page_size=2, **OPTIONS)
        self.extra = ScriptedSource("extra", KINDS, page_size=2, required=False, **OPTIONS)
        self.fleet = Fleet(self)
        self.sources = [self.lab, self.extra, self.fleet]
        for key in itertools.chain(*self.anchors.values()):
            self.put(key)
        self.put_twins("lab")
        self._set(BORN_BAD, UNDECODABLE)

    def may_forget(self, key):
        return key.source == "fleet" or super().may_forget(key)

    def repeat(self, key):
        if isinstance(value := self.now(key), Host) and key.source != "fleet":
            getattr(self, key.source).send([Put("host", key.name, value)] * 2)

    def tell(self, key, value):
        if key.source != "fleet":
            script(getattr(self, key.source), key, value)


def script(source, key, value):
    if value is None:
        source.remove(key.kind, key.name, key.scope)
    elif value is UNDECODABLE:
        source.corrupt(key.kind, key.name, key.scope)
    else:
        source.put(key.kind, key.name, value, key.scope)


class Fleet(Source):
    """Finds its feeds as Juju's does: one for all sites, or one for each, and it may switch while running."""

    kinds = KINDS

    def __init__(self, world):
        super().__init__("fleet", **OPTIONS)
        self.world, self.per_site, self.failing = world, True, set()

    def feeds(self):
        return [Finder(self)]

    def hosts(self, site=None):
        truth = self.world.truth().items()
        return {key: value for key, value in truth if key.source == "fleet" and site in (None, key.scope)}

    def sites(self, site=None):
        return sorted({key.scope for key in self.hosts(site)})


class Poll(Feed):
    polled = True

    def __init__(self, fleet, site=None):
        self.fleet, self.scope, self.name, self.required = fleet, site, site or "all", site is None

    async def watch(self, sink):
        while True:
            await sink.begin_snapshot()
            await self.read(sink)
            await sink.end_snapshot()
            with sink.resting():
                await trio.sleep(POLL)

    async def read(self, sink):
        hosts = self.fleet.hosts(self.scope).items()
        ops = [Put("site", site, Site(f"ops/{site}-site"), site) for site in self.fleet.sites(self.scope)]
        for key, value in hosts:
            bad = value is UNDECODABLE
            ops.append(Bad("corrupt", "host", key.name, key.scope) if bad else Put("host", key.name, value, key.scope))
        await sink.send(ops[:2])
        self.check()
        await sink.send(ops[2:])

    def check(self):
        if self.name in self.fleet.failing:
            raise FeedError("it is failing")


class Finder(Poll):
    discovers, kinds = True, ()

    def __init__(self, fleet):
        self.fleet, self.name = fleet, "finder"

    async def read(self, sink):
        self.check()
        fleet = self.fleet
        await sink.discovered([Poll(fleet, site) for site in fleet.sites()] if fleet.per_site else [Poll(fleet)])
