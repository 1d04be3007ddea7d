"""The work queue, without I/O: the caller gives the time."""

import heapq
import math
from collections import OrderedDict

from cachewatch.cache import Key
from cachewatch.pipeline import Backoff

RETRY_MIN, RETRY_MAX = 0.005, 1000.0
#: A shared retry rate may be exceeded by this many seconds' worth.
_BURST_SECONDS = 10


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


class Queue:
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
