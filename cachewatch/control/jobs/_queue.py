"""This process's picture of the jobs, their order, and which start next. It may lag; writes never rely on it."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import logging
import math
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Mapping
from secrets import token_hex
from typing import Any

import trio

from cachewatch.base import NotReady, some_of
from cachewatch.cache import MID_BATCH, Added, Change, FeedState, Row, Updated, feed_doubt
from cachewatch.control.pools import LEDGER_KIND, Admission, Grant, PerPool, PoolState, Tree, Turn, why_never
from cachewatch.reading import Cache, engine_of
from cachewatch.store import Record, StoreError
from cachewatch.tasks import Signal, wall_time

from ._job import HISTORY_KIND, JOB_KIND, MAX_PAUSE, Entry, decode
from ._records import Records

log = logging.getLogger("cachewatch.control")

_CATCH_UP_TIMEOUT = 10


def order(entry: Entry) -> tuple[int, int]:
    return -entry.spec.priority, entry.sequence


def _share(entry: Entry) -> str:
    return entry.spec.origin.share if entry.spec.origin else ""


def _lane_key(entry: Entry) -> tuple[str, bool, str]:
    return entry.spec.action, entry.spec.controller, _share(entry)


def _is_within_share(entry: Entry, running: Counter[str]) -> bool:
    origin = entry.spec.origin
    return origin is None or origin.max_per_scope is None or running[origin.share] < origin.max_per_scope


class Lane:
    """The jobs of one action, pool and share, so that a process finds those it can run without passing over others."""

    def __init__(self) -> None:
        self.members: dict[str, Entry] = {}
        self.demand: dict[str, float] = {}
        self._heap: list[tuple[int, int, int, Entry]] = []
        self._tie_breaker = itertools.count()

    def add(self, entry: Entry) -> None:
        self.members[entry.name] = entry
        heapq.heappush(self._heap, (*order(entry), next(self._tie_breaker), entry))
        self._count(entry, 1)

    def remove(self, name: str) -> None:
        self._count(self.members.pop(name), -1)
        if len(self._heap) > 2 * len(self.members) + 100:
            self._heap = [item for item in self._heap if self.members.get(item[3].name) is item[3]]
            heapq.heapify(self._heap)

    def head(self) -> Entry:
        while self.members.get((entry := self._heap[0][3]).name) is not entry:
            heapq.heappop(self._heap)
        return entry

    def _count(self, entry: Entry, sign: int) -> None:
        for kind, amount in entry.spec.needs.items():
            self.demand[kind] = self.demand.get(kind, 0.0) + sign * amount


class JobQueue:
    def __init__(self) -> None:
        self._waiting: dict[str, Entry] = {}
        #: By pool, then by action, whether they are controller jobs, and share. None is empty.
        self.lanes: dict[str, dict[tuple[str, bool, str], Lane]] = {}
        #: Asked just before a job starts. Who says no must see to it that the job is put back, or ended.
        self.may_start: Callable[[Entry], bool] = lambda entry: True

    def __len__(self) -> int:
        return len(self._waiting)

    def get(self, name: str) -> Entry | None:
        return self._waiting.get(name)

    def add(self, entry: Entry) -> None:
        self.discard(entry.name)
        spec = entry.spec
        lanes = self.lanes.setdefault(spec.pool, {})
        if (lane := lanes.get(_lane_key(entry))) is None:
            lane = lanes[_lane_key(entry)] = Lane()
        lane.add(entry)
        self._waiting[entry.name] = entry

    def discard(self, name: str) -> None:
        if (entry := self._waiting.pop(name, None)) is None:
            return
        spec = entry.spec
        lanes = self.lanes[spec.pool]
        lane = lanes[_lane_key(entry)]
        lane.remove(name)
        if not lane.members:
            del lanes[_lane_key(entry)]
            if not lanes:
                del self.lanes[spec.pool]

    def head(self, pool: str, actions: Container[str], controller: bool, running: Counter[str]) -> Entry | None:
        """The first of a pool's ordinary jobs, or of its controller jobs, among those of these actions."""
        lanes = self.lanes.get(pool, {})
        heads = [lane.head() for key, lane in lanes.items() if key[1] == controller and key[0] in actions]
        return min((entry for entry in heads if _is_within_share(entry, running)), key=order, default=None)

    def each_lane(self) -> Iterator[tuple[str, str, Lane]]:
        """With its pool and action. It walks copies, so a scrape may call it from its own thread."""
        for pool, lanes in list(self.lanes.items()):
            for (action, *_), lane in list(lanes.items()):
                yield pool, action, lane

    def demand(self) -> PerPool:
        demand: PerPool = {}
        for pool, _, lane in self.each_lane():
            total = demand.setdefault(pool, {})
            for kind, amount in list(lane.demand.items()):
                total[kind] = total.get(kind, 0.0) + max(amount, 0.0)
        return demand


class View:
    def __init__(self, cache: Cache, source: str, records: Records) -> None:
        self.cache = cache
        self.records = records
        self.source = source
        #: Every job record, by name.
        self.entries: dict[str, Entry] = {}
        #: The name under which each job stands, by id.
        self.names: dict[str, str] = {}
        #: The pending jobs, less those that have a grant or wait for a retry.
        self.queue = JobQueue()
        #: A heap of those that wait for a retry: when each is due on our clock, its name and its record's version.
        self._resting: list[tuple[float, str, int]] = []
        self._rest_begun = Signal()
        #: For each record that someone should be moving on: since when, on our clock, no one has.
        self.unchanged_since: dict[str, float] = {}
        #: By job id.
        self.history: dict[str, Record] = {}
        self.awaited: dict[str, list[trio.Event]] = {}
        #: Set after each batch from the store.
        self.news = Signal()
        #: Told of each new state of a job that is being worked on or has ceased to be, and of None when it is gone.
        self.on_claimed_change: Callable[[str, Entry | None], None] = lambda name, entry: None

    def rows(self, kind: str) -> Mapping[str, Row]:
        """The store's records of a kind, as they are cached."""
        source = engine_of(self.cache).state.sources.get(self.source)
        return {} if source is None else source.rows(kind, "")

    def _feeds(self) -> list[FeedState]:
        source = engine_of(self.cache).state.sources.get(self.source)
        return list(source.feeds.values()) if source else []

    @property
    def live(self) -> bool:
        """Half a batch does no harm here, since every write compares the record that it was decided on."""
        return bool(feeds := self._feeds()) and all(feed_doubt(feed) in (None, MID_BATCH) for feed in feeds)

    async def catch_up(self) -> None:
        """Wait until it is live and shows what this process has written. An old picture is never passed off."""
        with trio.move_on_after(_CATCH_UP_TIMEOUT):
            if not self.live:
                await self.cache.wait_for(lambda reader: reader.get(JOB_KIND, "-", source=self.source) or True)
            if (written := self.records.last_write) is not None:
                await self.records.store.wait_until_cached(self.cache, written, timeout=2 * _CATCH_UP_TIMEOUT)
            return
        raise NotReady(f"not ready: {some_of(feed.describe() for feed in self._feeds())}")

    async def demand(self) -> PerPool:
        await self.catch_up()
        return self.queue.demand()

    async def has_jobs(self, pool: str) -> bool:
        for record in await self.records.store.__list_packed__(JOB_KIND):
            with contextlib.suppress(StoreError):
                entry = decode(record)
                requests = entry.spec.following if entry.finished else (entry.spec, *entry.spec.following)
                if any(request.pool == pool for request in requests):
                    return True
        return False

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        engine = engine_of(self.cache)
        with engine.state.lock:
            for table in engine.state.tables(None, self.source):
                for partition in table.partitions.values():
                    self._observe([Added(row.key, row.value, 0) for row in partition.rows.values()])
        with engine.listen(self._settled, changed=self._observe):
            yield

    def put_back(self, entry: Entry) -> None:
        """Return a job to the queue, unless there has been news of it since it was taken out."""
        if self.entries.get(entry.name) is entry:
            self.queue.add(entry)

    async def queue_retries(self) -> None:
        """Queue each job that waits for a retry when its time comes."""
        while True:
            await self._rest_begun.wait(self._resting[0][0] if self._resting else math.inf)
            while self._resting and self._resting[0][0] <= trio.current_time():
                _, name, version = heapq.heappop(self._resting)
                if (entry := self.entries.get(name)) is not None and entry.record.version == version:
                    self.put_back(entry)
                    self.news.set()

    def _rest(self, entry: Entry, until: float) -> None:
        # Only the time of day outlasts a restart. Another machine's may be wrong, hence the bound.
        due = trio.current_time() + min(until - wall_time(), MAX_PAUSE)
        heapq.heappush(self._resting, (due, entry.name, entry.record.version))
        self._rest_begun.set()

    def _settled(self, feed: FeedState | None) -> None:
        if feed is None or feed.source.name == self.source:
            self.news.set()

    def _observe(self, changes: list[Change[Any]]) -> None:
        if not changes or changes[0].key.source != self.source:
            return
        for change in changes:
            kind, record, present = change.key.kind, change.value, isinstance(change, Added | Updated)
            try:
                if kind == JOB_KIND:
                    self._job_changed(record, present)
                elif kind == HISTORY_KIND:
                    self._history_changed(record, present)
                elif kind == LEDGER_KIND and present:
                    self.records.ledger.observe(record)
            except StoreError as error:
                log.error("%s", error)

    def _job_changed(self, record: Record, present: bool) -> None:
        name, since = record.name, self.unchanged_since.pop(record.name, None)
        if (old := self.entries.pop(name, None)) is not None:
            self.queue.discard(name)
            for request in (old.spec, *old.spec.following):
                self.names.pop(request.id, None)
        new = decode(record) if present else None
        if new is not None:
            self.entries[name] = new
            for request in (new.spec, *new.spec.following):
                self.names[request.id] = name
            if new.status.state == "pending" and new.status.retry_at is not None:
                self._rest(new, new.status.retry_at)
            elif new.status.state == "pending":
                self.queue.add(new)
            if new.status.state != "pending" or new.status.in_question:
                same = old is not None and _pulse(old) == _pulse(new)
                self.unchanged_since[name] = since if same and since is not None else trio.current_time()
        if any(entry is not None and entry.status.state == "working" for entry in (old, new)):
            self.on_claimed_change(name, new)

    def _history_changed(self, record: Record, present: bool) -> None:
        id = record.name.rpartition("-")[2]
        if not present:
            self.history.pop(id, None)
            return
        self.history[id] = record
        for event in self.awaited.get(id, ()):
            event.set()


def _pulse(entry: Entry) -> tuple[object, ...]:
    """What only the one in charge of a job changes: a cancel or a follow-up must not pass for a renewal."""
    return entry.spec.id, entry.status.state, entry.status.epoch, entry.status.renewals


class Planner:
    """Takes jobs out of the queue: into `chosen` to be started, or into `hopeless` if the tree has no room for them."""

    def __init__(self, queue: JobQueue, actions: Container[str]) -> None:
        self._queue = queue
        self._actions = actions
        self.chosen: list[tuple[Entry, Grant]] = []
        self.hopeless: list[Entry] = []
        #: Pools whose controller jobs have had to let others pass, and so go first once they can.
        self._set_aside: set[str] = set()
        self._running = Counter[str]()  # by share
        self._tree: Tree | None = None
        self._could_start: set[tuple[object, ...]] = set()

    def plan(self, state: PoolState, releases: Mapping[str, str], free_workers: int) -> PoolState | None:
        """The state after releasing these grants (job ids by token) and making new ones; None if nothing changes."""
        grants = {id: grant for id, grant in state.grants.items() if grant.token not in releases}
        released = len(grants) < len(state.grants)
        for id, grant in list(grants.items()):
            entry = self._queue.get(grant.job)
            if entry is not None and entry.awaits_claim(id, grant):
                self._queue.discard(grant.job)  # whatever becomes of the grant, the job's record will change
            elif entry is not None and entry.spec.id == id:
                del grants[id]  # the job has been through that epoch, and is back
                released = True
        served = state.served
        if free_workers > 0 and self._queue:
            served = self._choose(state, grants, free_workers)
        return PoolState(state.tree, grants, served) if released or self.chosen else None

    def _choose(self, state: PoolState, grants: dict[str, Grant], free_workers: int) -> tuple[str, ...]:
        tree = state.tree
        if tree is not self._tree:
            self._tree, self._could_start = tree, set()
        self._running = Counter(grant.share for grant in grants.values())
        rank = {pool: place for place, pool in enumerate(state.served)}
        pools = sorted(self._queue.lanes, key=lambda pool: (rank.get(pool, -1), pool))
        waiting = deque(pool for pool in pools if self._heads(tree, pool))
        if not waiting:
            return state.served
        admission = Admission(tree, grants.values(), self._queue.demand())
        running = {grant.pool for grant in grants.values()}
        for pool in waiting:
            entry = None if pool in running else self._next(tree, admission, pool)
            if entry is not None and admission.give_turn(Turn(pool, entry.spec.needs)):
                break
        else:
            if not grants and (entry := self._next(tree, admission, waiting[0])) is not None:
                # Each lacks a kind that another has reserved. No job will end to change that, so one goes ahead.
                turn = Turn(waiting[0], entry.spec.needs)
                admission, free_workers = Admission(tree, (), {turn.pool: turn.needs}), 1
                admission.give_turn(turn)

        served = dict.fromkeys(pool for pool in state.served if pool in tree.nodes)
        # Pools take turns, so that a storm in one can't take every worker.
        while waiting and len(self.chosen) < free_workers:
            pool = waiting.popleft()
            entry = self._next(tree, admission, pool)
            if entry is not None and admission.admits(pool, entry.spec.needs):
                spec = entry.spec
                epoch, share = entry.status.epoch + 1, _share(entry)
                grant = Grant(entry.name, pool, spec.needs, epoch, token_hex(8), spec.controller, share)
                self._running[share] += 1
                admission.allocate(grant)
                self._queue.discard(entry.name)
                self.chosen.append((entry, grant))
                grants[spec.id] = grant
                served.pop(pool, None)
                served[pool] = None
                waiting.append(pool)
        return tuple(served)

    def _next(self, tree: Tree, admission: Admission, pool: str) -> Entry | None:
        """The job that the pool must start before any other."""
        heads = self._heads(tree, pool)
        controller = heads.get(True)
        if controller is None:
            self._set_aside.discard(pool)
        elif not admission.within_controller_limit(pool, controller.spec.needs):
            self._set_aside.add(pool)
            return heads.get(False)
        elif pool in self._set_aside:
            return controller
        return min(heads.values(), key=order, default=None)

    def _heads(self, tree: Tree, pool: str) -> dict[bool, Entry]:
        """The first ordinary job and the first controller job, of those that this process can run."""
        heads = {}
        for controller in {key[1] for key in self._queue.lanes.get(pool, ())}:
            while (entry := self._queue.head(pool, self._actions, controller, self._running)) is not None:
                if not self._is_possible(tree, entry):
                    self.hopeless.append(entry)
                elif self._queue.may_start(entry):
                    heads[controller] = entry
                    break
                self._queue.discard(entry.name)
        return heads

    def _is_possible(self, tree: Tree, entry: Entry) -> bool:
        spec = entry.spec
        shape = (spec.pool, spec.controller, *spec.needs.items())
        if shape not in self._could_start and why_never(tree, spec.pool, spec.needs, spec.controller) is None:
            self._could_start.add(shape)
        return shape in self._could_start
