"""A reconciler's keys: those that wait, are timed, are paused or are failing."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Iterable

import attrs
import trio

from cachewatch.base import describe_error
from cachewatch.cache import FeedState, Key, State, feed_doubt
from cachewatch.tasks import Backoff, wall_time

RETRY_MIN, RETRY_MAX = 0.005, 1000.0
#: A shared retry rate may be exceeded by this many seconds' worth.
_BURST_SECONDS = 10
#: Of so many keys the error is kept, which is at most 1,000 characters. The others are only counted.
MAX_ERRORS = 1000


class _Lane:
    """Scopes take turns, and within a scope the oldest key is first."""

    def __init__(self) -> None:
        self._scopes: OrderedDict[tuple[str, str], OrderedDict[Key, None]] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._scopes)

    def add(self, key: Key) -> None:
        if (keys := self._scopes.get((key.source, key.scope))) is None:
            keys = self._scopes[key.source, key.scope] = OrderedDict()
        keys[key] = None

    def remove(self, key: Key) -> None:
        keys = self._scopes[key.source, key.scope]
        del keys[key]
        if not keys:
            del self._scopes[key.source, key.scope]

    def pop(self) -> Key:
        scope, keys = next(iter(self._scopes.items()))
        self._scopes.move_to_end(scope)
        self.remove(key := next(iter(keys)))
        return key


class KeyQueue:
    """A waiting key appears once, and one that is added while it runs waits until it is `done`.

    News and routine work (the first pass, resyncs, retries) take turns, so neither can starve the other.
    """

    def __init__(self, retry_rate: float | None = None) -> None:
        self.running: set[Key] = set()
        self._news, self._routine = _Lane(), _Lane()
        self._last_lane = self._routine
        self._waiting: dict[Key, tuple[_Lane, float]] = {}  # and since when
        self._again: dict[Key, bool] = {}  # and whether as routine
        self._timers: dict[Key, tuple[float, bool]] = {}
        self._heap: list[tuple[float, Key]] = []
        self._backoffs: dict[Key, Backoff] = {}
        self._retry_rate = retry_rate
        self._next_retry_at = -math.inf

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, key: Key) -> bool:
        return key in self._waiting

    @property
    def scheduled(self) -> int:
        return len(self._timers)

    def due(self, key: Key) -> float | None:
        return self._timers[key][0] if key in self._timers else None

    @property
    def next_timer(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def add(self, key: Key, now: float, *, routine: bool = False) -> None:
        if key in self.running:
            self._again[key] = routine and self._again.get(key, True)
            return
        lane = self._routine if routine else self._news
        old_lane, since = self._waiting.get(key, (None, now))
        if old_lane is lane or old_lane is self._news:
            return
        if old_lane is not None:
            old_lane.remove(key)
        lane.add(key)
        self._waiting[key] = lane, since

    def add_at(self, key: Key, when: float, *, routine: bool = False) -> None:
        """Of two times for one key, the earlier wins."""
        if when < self._timers.get(key, (math.inf,))[0]:
            self._timers[key] = when, routine
            heapq.heappush(self._heap, (when, key))
            if len(self._heap) > 2 * len(self._timers) + 100:
                self._heap = sorted((due, each) for each, (due, _) in self._timers.items())

    def retry(self, key: Key, now: float) -> None:
        when = now + self._backoffs.setdefault(key, Backoff(RETRY_MIN, RETRY_MAX)).next_delay()
        if self._retry_rate is not None:
            self._next_retry_at = max(self._next_retry_at, now - _BURST_SECONDS) + 1 / self._retry_rate
            when = max(when, self._next_retry_at)
        self.add_at(key, when, routine=True)

    def reset_backoff(self, key: Key) -> None:
        self._backoffs.pop(key, None)

    def forget(self, key: Key) -> None:
        """Drop its timer and its failures."""
        self._timers.pop(key, None)
        self._backoffs.pop(key, None)

    def drop(self, key: Key) -> None:
        """As `forget`, and it no longer waits."""
        self.forget(key)
        self._again.pop(key, None)
        if key in self._waiting:
            self._waiting.pop(key)[0].remove(key)

    def fire_timers(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            when, key = heapq.heappop(self._heap)
            if (timer := self._timers.get(key)) is not None and timer[0] == when:
                del self._timers[key]
                self.add(key, when, routine=timer[1])

    def take(self) -> tuple[Key, float] | None:
        """The next key, and since when it has waited. Call `done` after it."""
        other = self._news if self._last_lane is self._routine else self._routine
        if not (lane := other or self._last_lane):
            return None
        self._last_lane, key = lane, lane.pop()
        self.running.add(key)
        return key, self._waiting.pop(key)[1]

    def done(self, key: Key, now: float) -> None:
        self.running.remove(key)
        if key in self._again:
            self.add(key, now, routine=self._again.pop(key))


@attrs.define
class Failure:
    key: Key
    #: Unix time.
    since: float
    count: int = 0
    error: str = ""
    terminal: bool = False


class Failures:
    """The keys whose last pass failed."""

    def __init__(self) -> None:
        self.keys: dict[Key, Failure] = {}
        #: Those that have their error.
        self.described: dict[Key, Failure] = {}

    def record(self, key: Key, error: BaseException, *, terminal: bool) -> None:
        if (failure := self.keys.get(key)) is None:
            failure = self.keys[key] = Failure(key, wall_time())
        failure.count += 1
        failure.terminal = terminal
        if key in self.described or len(self.described) < MAX_ERRORS:
            failure.error = describe_error(error)
            self.described[key] = failure

    def clear(self, key: Key) -> None:
        self.keys.pop(key, None)
        self.described.pop(key, None)

    def clear_terminal(self, key: Key) -> None:
        """For an object that is gone, since no pass will come to clear it."""
        if key in self.keys and self.keys[key].terminal:
            self.clear(key)


class Scheduler:
    """The queue under Trio: it hands keys to workers, fires timers and holds the paused keys."""

    def __init__(self, state: State, retry_rate: float | None) -> None:
        self.queue = KeyQueue(retry_rate)
        self.paused: dict[Key, None] = {}
        self.failures = Failures()
        self._state = state
        self._idle = trio.lowlevel.ParkingLot()
        self._alarm = trio.CancelScope()
        self._paused_on: set[FeedState] = set()
        self._paused_at_layout = -1

    def add(self, key: Key, *, routine: bool = False) -> None:
        self.paused.pop(key, None)  # it may no longer need what it waited for
        self.queue.add(key, trio.current_time(), routine=routine)
        self._idle.unpark()

    def add_after(self, key: Key, seconds: float) -> None:
        self.queue.add_at(key, trio.current_time() + seconds)
        self._set_alarm()

    def retry(self, key: Key) -> None:
        self.queue.retry(key, trio.current_time())
        self._set_alarm()

    def drop(self, key: Key) -> None:
        self.paused.pop(key, None)
        self.failures.clear(key)
        self.queue.drop(key)

    def state_of(self, key: Key) -> str:
        """What a failing key does next."""
        if key in self.queue.running:
            return "running"
        if key in self.queue:
            return "waiting"
        if key in self.paused:
            return "held"
        return "terminal" if self.queue.due(key) is None else "scheduled"

    def held_for(self) -> list[str]:
        """Why keys are paused."""
        doubts = sorted(filter(None, map(feed_doubt, self._paused_on))) if self.paused else []
        return doubts or ["the cache can't answer for one of its kinds yet"] * bool(self.paused)

    def pause(self, key: Key, feeds: Iterable[FeedState]) -> None:
        """Until one of these feeds is live and between batches, or the cache's kinds or feeds change."""
        if not self.paused:
            self._paused_at_layout, self._paused_on = self._state.layout, set()
        self.paused[key] = None
        self._paused_on.update(feeds)

    def feed_settled(self, feed: FeedState | None) -> None:
        if not self.paused:
            return
        concerned = self._paused_on if feed is None else self._paused_on & {feed}
        if self._paused_at_layout != self._state.layout or any(not feed_doubt(each) for each in concerned):
            for key in list(self.paused):
                self.add(key)

    async def take(self) -> tuple[Key, float]:
        """As `KeyQueue.take`. It never gives a key to a task that has been cancelled."""
        await trio.lowlevel.checkpoint()
        while (taken := self.queue.take()) is None:
            await self._idle.park()
            await trio.lowlevel.checkpoint_if_cancelled()
        self.paused.pop(taken[0], None)
        return taken

    async def keep_time(self) -> None:
        while True:
            with trio.CancelScope(deadline=self.queue.next_timer) as self._alarm:
                await trio.sleep_forever()
            self.queue.fire_timers(trio.current_time())
            self._idle.unpark(count=len(self.queue))

    def _set_alarm(self) -> None:
        if self.queue.next_timer < self._alarm.deadline:
            self._alarm.deadline = self.queue.next_timer
