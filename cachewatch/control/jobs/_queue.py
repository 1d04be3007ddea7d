"""Waiting jobs in the order in which they start: by priority, then by age. No step's cost depends on their number."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Container, Iterator

from ..pools._entitlement import PerPool
from ._entry import Entry


def order(entry: Entry) -> tuple[int, int]:
    return -entry.spec.priority, entry.sequence


class Lane:
    """The jobs of one action in one pool, so that a process finds those it can run without passing over others."""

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


class Queue:
    def __init__(self) -> None:
        self._waiting: dict[str, Entry] = {}
        #: By pool, then by action and whether they are controller jobs. None is empty.
        self.lanes: dict[str, dict[tuple[str, bool], Lane]] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def get(self, name: str) -> Entry | None:
        return self._waiting.get(name)

    def add(self, entry: Entry) -> None:
        self.discard(entry.name)
        spec = entry.spec
        lanes = self.lanes.setdefault(spec.pool, {})
        if (lane := lanes.get((spec.action, spec.controller))) is None:
            lane = lanes[spec.action, spec.controller] = Lane()
        lane.add(entry)
        self._waiting[entry.name] = entry

    def discard(self, name: str) -> None:
        if (entry := self._waiting.pop(name, None)) is None:
            return
        spec = entry.spec
        lanes = self.lanes[spec.pool]
        lane = lanes[spec.action, spec.controller]
        lane.remove(name)
        if not lane.members:
            del lanes[spec.action, spec.controller]
            if not lanes:
                del self.lanes[spec.pool]

    def head(self, pool: str, actions: Container[str], controller: bool) -> Entry | None:
        """The first of a pool's ordinary jobs, or of its controller jobs, among those of these actions."""
        lanes = self.lanes.get(pool, {})
        heads = [lane.head() for key, lane in lanes.items() if key[1] == controller and key[0] in actions]
        return min(heads, key=order, default=None)

    def each_lane(self) -> Iterator[tuple[str, str, Lane]]:
        """With its pool and action. It walks copies, so a scrape may call it from its own thread."""
        for pool, lanes in list(self.lanes.items()):
            for (action, _), lane in list(lanes.items()):
                yield pool, action, lane

    def demand(self) -> PerPool:
        demand: PerPool = {}
        for pool, _, lane in self.each_lane():
            total = demand.setdefault(pool, {})
            for kind, amount in list(lane.demand.items()):
                total[kind] = total.get(kind, 0.0) + max(amount, 0.0)
        return demand
