"""Which waiting jobs start next. Plain code over the queue and the books."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Mapping
from secrets import token_hex

from ..pools._admission import Admission, why_never
from ..pools._entitlement import Turn
from ..pools._ledger import Books, Grant
from ..pools._tree import Tree
from ._entry import Entry
from ._queue import Queue, order


class Planner:
    """Takes jobs out of the queue: into `chosen` to be started, or into `hopeless` if the tree has no room for them."""

    def __init__(self, queue: Queue, actions: Container[str]) -> None:
        self._queue = queue
        self._actions = actions
        self.chosen: list[tuple[Entry, Grant]] = []
        self.hopeless: list[Entry] = []
        #: Pools whose controller jobs have had to let others pass, and so go first once they can.
        self._set_aside: set[str] = set()
        self._tree: Tree | None = None
        self._could_start: set[tuple[object, ...]] = set()

    def plan(self, books: Books, releases: Mapping[str, str], free_workers: int) -> Books | None:
        """The books after releasing these grants (job ids by token) and making new ones; None if nothing changes."""
        grants = {id: grant for id, grant in books.grants.items() if grant.token not in releases}
        released = len(grants) < len(books.grants)
        for id, grant in list(grants.items()):
            entry = self._queue.get(grant.job)
            if entry is not None and entry.awaits_claim(id, grant):
                self._queue.discard(grant.job)  # whatever becomes of the grant, the job's record will change
            elif entry is not None and entry.spec.id == id:
                del grants[id]  # the job has been through that epoch, and is back
                released = True
        served = books.served
        if free_workers > 0 and self._queue:
            served = self._choose(books, grants, free_workers)
        return Books(books.tree, grants, served) if released or self.chosen else None

    def _choose(self, books: Books, grants: dict[str, Grant], free_workers: int) -> tuple[str, ...]:
        tree = books.tree
        if tree is not self._tree:
            self._tree, self._could_start = tree, set()
        rank = {pool: place for place, pool in enumerate(books.served)}
        pools = sorted(self._queue.lanes, key=lambda pool: (rank.get(pool, -1), pool))
        waiting = deque(pool for pool in pools if self._heads(tree, pool))
        if not waiting:
            return books.served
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

        served = dict.fromkeys(pool for pool in books.served if pool in tree.nodes)
        # Pools take turns, so that a storm in one can't take every worker.
        while waiting and len(self.chosen) < free_workers:
            pool = waiting.popleft()
            entry = self._next(tree, admission, pool)
            if entry is not None and admission.admits(pool, entry.spec.needs):
                spec = entry.spec
                grant = Grant(entry.name, pool, spec.needs, entry.status.epoch + 1, token_hex(8), spec.controller)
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
            while (entry := self._queue.head(pool, self._actions, controller)) is not None:
                if self._is_possible(tree, entry):
                    heads[controller] = entry
                    break
                self._queue.discard(entry.name)
                self.hopeless.append(entry)
        return heads

    def _is_possible(self, tree: Tree, entry: Entry) -> bool:
        spec = entry.spec
        shape = (spec.pool, spec.controller, *spec.needs.items())
        if shape not in self._could_start and why_never(tree, spec.pool, spec.needs, spec.controller) is None:
            self._could_start.add(shape)
        return shape in self._could_start
