"""History on a disk and a clock that fail, checked against what a reader saw at the time."""

import contextlib
import math
import sqlite3
import threading
from datetime import UTC, datetime
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import attrs
import trio

from cachewatch import BadQuery, History, NotReady
from cachewatch.history import _file, _recorder
from cachewatch.history._file import HistoryFile
from cachewatch.history._recorder import Recorder
from cachewatch.reading import engine_of
from cachewatch.tasks import WALL_CLOCK

from . import checks
from .checks import require
from .world import UNDECODABLE

#: Seconds of history that a crash or a failing disk may take with it, and that recording may take to go on.
MAY_LOSE, RECOVERY = 1, 5
_EPOCH = 1_800_000_000


class Clock:
    def __init__(self):
        self.offset, self._highest, self.has_jumped = _EPOCH, 0, False

    def __call__(self):
        return self.offset + trio.current_time()

    def highest(self):
        return max(self._highest, self())

    def is_new(self):
        """Whether it has never shown this time before."""
        return self() > self._highest + 0.01

    def jump(self, seconds):
        self._highest, self.has_jumped = self.highest(), True
        self.offset += seconds


@attrs.define
class Sight:
    """What a reader saw. `items` is None if it got no answer."""

    time: float
    source: str | None
    items: dict | None = None
    stale: bool = False
    incomplete: bool = False
    #: Nothing was wrong with the disk, the clock or the process, so history has no excuse.
    was_well: bool = attrs.field(default=False, eq=False)


class Historian:
    """One process's history. It does the work of the recorder's thread, on virtual time."""

    def __init__(self, process, system):
        chance = system.history_chance
        self._process, self._system, self._world, self._chance = process, system, system.world, chance
        self._clock, self._retention = Clock(), chance.choice([7, 1000, 1000])
        self._picky = system.world.picky_history if system.seed % 5 == 1 else {}
        self.settings = History(retention=self._retention, directory=system.directory / "history", **self._picky)
        self._recorder, self._sights = None, []
        self._slow = self._full = self._squeezed = self._commits_left = 0
        self._is_dead, self._well_from, self._may_begin = False, 0, None

    @contextlib.contextmanager
    def installed(self):
        """With limits so low that a run reaches them."""

        def thread(target, **_):
            return SimpleNamespace(start=lambda: self._start(target.__self__), join=self._join)

        def commit(file, seen=None, real=HistoryFile.commit):
            self._before_commit()
            real(file, seen)

        time = SimpleNamespace(time=self._clock, monotonic=trio.current_time)
        threads = SimpleNamespace(Thread=thread, Event=threading.Event)
        with (
            mock.patch.multiple(
                _recorder, time=time, threading=threads, RETRY_DELAY=0.5, MAX_QUEUED=math.inf, _WEIGH_EVERY=1
            ),
            mock.patch.object(_file, "_ROWS", self._chance.choice([1, 2, 7])),
            mock.patch.object(Recorder, "flush", lambda recorder, timeout=None: self._write()),
            mock.patch.multiple(HistoryFile, commit=commit, make_room=lambda file: self._make_room(file)),
        ):
            WALL_CLOCK.set(self._clock)
            yield

    async def run(self):
        while True:
            await trio.sleep(_recorder._BEAT)
            self._write()

    def is_recording(self):
        return self._write() and self._recorder._unmended is None

    def _start(self, recorder):
        self._recorder, self._is_dead = recorder, False
        self._may_begin = self._may_begin or self._clock.highest()

    def _write(self):
        if self._recorder is None or self._is_dead or self._slow:
            return False
        self._recorder._beat()
        return self._recorder.problem is None

    def _join(self, timeout):
        self._write()
        self._recorder._release()
        self._recorder = None

    def _before_commit(self):
        self._commits_left -= 1
        if self._full and self._commits_left < 0:
            error = sqlite3.OperationalError("database or disk is full")
            error.sqlite_errorcode = sqlite3.SQLITE_FULL
            raise error

    def _make_room(self, file):
        """As at `max_size`, which is more than a run can fill."""
        if self._squeezed:
            self._may_begin = self._clock.highest() + 0.001
            file._trim(file.last_time + 1)

    def crash(self):
        """It may come between two transactions of one write."""
        self._excuse()
        self._full, self._commits_left = self._full + 1, self._chance.randrange(3)
        if self._commits_left:
            self._write()
        self._full, self._is_dead = self._full - 1, True

    def _jump(self, seconds):
        """A time that was not yet on disk, and that the clock shows again, may stand for either moment."""
        self._excuse()
        self._clock.jump(seconds)
        self._well_from = max(self._well_from, trio.current_time() + MAY_LOSE)
        written = self._recorder._seen / 1e6 if self._recorder else 0
        self._sights = [sight for sight in self._sights if sight.time <= max(written, self._clock())]

    def _excuse(self):
        for sight in self._sights:
            sight.was_well &= sight.time < self._clock.highest() - MAY_LOSE

    @contextlib.contextmanager
    def _trouble(self, name):
        self._excuse()
        setattr(self, name, getattr(self, name) + 1)
        if self._slow and self._chance.random() < 0.5:
            _recorder.MAX_QUEUED = 3000
        yield
        setattr(self, name, getattr(self, name) - 1)
        if not self._slow:
            _recorder.MAX_QUEUED = math.inf
        self._well_from = trio.current_time() + RECOVERY

    def step(self):
        chance = self._chance
        if self._picky and chance.random() < 0.5:
            self._world.touch(chance.choice(list(self._world.history)))
        if (roll := chance.random()) < 0.08:
            self._commits_left = chance.randrange(3)
            self._system.for_a_while(self._trouble(chance.choice(["_slow", "_full", "_full", "_squeezed"])), chance)
        elif roll < 0.11:
            self._jump(chance.choice([-4, -0.5, 3, 60]))
        elif roll < 0.4 and self._sights and self._process.cache is not None:
            self._check(chance.choice(self._sights[-6:]))

    async def look(self):
        """Only while nothing moves, since history counts in microseconds."""
        source, time = self._chance.choice(self._world.queried_sources), self._clock() + 2e-6
        is_new = self._clock.is_new()
        sight = self._sight(self._process.cache, time, source)
        await trio.sleep(4e-6)
        if is_new and not self._is_in_a_short_batch() and sight == self._sight(self._process.cache, time, source):
            sight.was_well = not (self._slow or self._full) and trio.current_time() >= self._well_from
            if self._process.cache is not None:  # history calls the middle of a long batch stale
                sight.was_well &= engine_of(self._process.cache).state.at_boundary()
            self._sights.append(sight)

    def _is_in_a_short_batch(self):
        """History gives all of such a batch the time of its end."""
        recorder = self._recorder
        is_held = recorder and recorder._observer and recorder._observer.is_waiting
        return is_held and recorder._microseconds() - recorder._held_since <= _recorder._SLOW_BATCH

    def _sight(self, reader, time, source):
        try:
            items = reader and reader.items(self._world.kind, source=source)
        except NotReady:
            items = None
        if items is None:
            return Sight(time, source)
        hosts = {key: self._world.as_host(value) for key, value in items}
        return Sight(time, source, hosts, items.stale, bool(items.incomplete))

    async def check_the_end(self):
        await trio.sleep(self._chance.random())
        await self.look()
        for sight in self._sights:
            self._check(sight)
        self._check_changes()

    def _check(self, seen):
        try:
            past = self._sight(self._process.cache.at(datetime.fromtimestamp(seen.time, UTC)), seen.time, seen.source)
        except (BadQuery, NotReady) as error:
            is_trimmed = seen.time <= max(self._may_begin, self._clock.highest() - self._retention)
            is_ahead = seen.time > self._clock()
            has_answer = seen.items is not None and seen.was_well
            require(is_trimmed or is_ahead or not has_answer, "history keeps what it can", seen, error)
            return
        details = self._process.name, seen.time - _EPOCH, seen.source
        if past.items is None or past.stale:
            is_excused = not seen.was_well or seen.items is None or seen.stale or seen.incomplete
            require(is_excused, "history keeps what it can", *details, "is not fresh")
            return
        require(seen.items is not None and not seen.stale, "history says when it was not looking", *details)
        require(past.incomplete or not seen.incomplete, "history says when it was not looking", *details, "incomplete")
        unknown = self._ever_undecodable() if past.incomplete else ()
        then, now = ({key: it for key, it in each.items.items() if key not in unknown} for each in (seen, past))
        checks.check_equal(now, then, "the past is what a reader saw", *details)

    def _ever_undecodable(self):
        return {key for key, past in self._world.history.items() if any(value is UNDECODABLE for _, value in past)}

    def _check_changes(self):
        world, changes, page = self._world, [], None
        while True:
            changes += (found := self._process.cache.history(world.kind, limit=10, page=page))
            if (page := found.next) is None:
                break
        checks.check_no_secret("history", repr(changes))
        require(all(one.time <= other.time for one, other in pairwise(changes)), "history is in order", changes)
        latest, loads = {}, {}
        for change in changes:
            key, old, new = change.key, *(each and world.as_host(each) for each in (change.old, change.new))
            require(latest.get(key, old) == old != new, "history has no noise", change)
            require(new is None or new.load >= loads.get(key, -math.inf), "history is in order", change)
            require(change.type != "removed" or world.went_after(key, change.old), "never evicts on doubt", change)
            is_birth = change.type == "added" and not world.may_forget(key)
            if (is_birth or change.type in ("updated", "removed")) and not self._clock.has_jumped:
                since = (change.after or change.time).timestamp() - _EPOCH - self._process.max_age
                require(world.was_true(key, change.old, since), "history dates a change truly", change)
            latest[key], loads[key] = new, (new or old).load
