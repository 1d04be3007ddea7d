"""The one record that holds the pool tree and every grant, so that a single write decides who may start."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import msgspec
import trio

from cachewatch.base import suggest
from cachewatch.store import AlreadyExists, Conflict, NotFound, Record, Store, StoreError
from cachewatch.tasks import Backoff

from ._tree import ROOT, Amounts, Node, PerPool, Tree, Turn, add, add_up, entitlements, first_tree

LEDGER_KIND = "pool-tree"
_NAME = "root"

_ROUNDING = 1e-6


class Grant(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Room in a pool, and the right to claim one job once."""

    job: str  # its name
    pool: str
    needs: dict[str, float]
    #: The job's epoch once it is claimed. A job that gets there any other way has made the grant void.
    epoch: int
    token: str
    controller: bool = False
    #: What it counts against, if its trigger has a limit for each scope.
    share: str = ""


class _Spec(msgspec.Struct):
    pools: list[Node]


class _Status(msgspec.Struct):
    grants: dict[str, Grant] = {}
    served: list[str] = []


class PoolState(NamedTuple):
    """What the record holds."""

    tree: Tree
    #: By job id.
    grants: Mapping[str, Grant]
    #: The pools that have started a job, the latest last.
    served: tuple[str, ...] = ()


def state_in(record: Record, tree: Tree | None = None) -> PoolState:
    """`tree` is the record's, if that is known already."""
    try:
        status = msgspec.convert(record.status, _Status)
        return PoolState(tree or Tree(msgspec.convert(record.spec, _Spec).pools), status.grants, tuple(status.served))
    except (msgspec.ValidationError, KeyError) as error:
        raise StoreError(f'the record {LEDGER_KIND} "{_NAME}" is damaged: {error}') from error


def allocation_of(grants: Iterable[Grant]) -> PerPool:
    allocation: PerPool = {}
    for grant in grants:
        _hold(allocation, grant)
    return allocation


def _hold(allocation: PerPool, grant: Grant) -> None:
    held = allocation.setdefault(grant.pool, {})
    for kind, amount in grant.needs.items():
        held[kind] = held.get(kind, 0.0) + amount


class Ledger:
    """Its `state` only ever comes from the store, so memory can lag behind it but never disagree with it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._record: Record | None = None
        self._lock = trio.Lock()
        self.state = PoolState(first_tree(), {})

    def observe(self, record: Record) -> None:
        """Take in a state of the record, unless a later one is known. Raises `StoreError` if it is damaged."""
        known = self._record
        if record.name != _NAME or (known is not None and record.version <= known.version):
            return
        same_tree = known is not None and (known.uid, known.generation) == (record.uid, record.generation)
        self._record, self.state = record, state_in(record, self.state.tree if same_tree else None)

    async def read(self) -> PoolState:
        """The state as it is now."""
        known = self._record
        if (record := await self._store.get(LEDGER_KIND, _NAME)) is not None:
            self.observe(record)
        elif self._record is known:
            self._record, self.state = None, PoolState(first_tree(), {})
        return self.state

    async def change(self, decide: Callable[[PoolState], PoolState | None]) -> PoolState:
        """Write what `decide` makes of the state, asking it again whenever another process was quicker."""
        pause = Backoff(0.002, 0.2)
        async with self._lock:
            while True:
                record, state = self._record, self.state
                if (wanted := decide(state)) is None:
                    return state
                try:
                    written = await self._write(record, state, wanted)
                except (AlreadyExists, Conflict, NotFound):
                    await pause.sleep()
                    await self.read()
                    continue
                if self._record is None or self._record.version < written.version:
                    self._record, self.state = written, wanted
                return wanted

    async def _write(self, record: Record | None, old: PoolState, new: PoolState) -> Record:
        unchanged = record is not None and new.tree is old.tree
        spec = None if unchanged else msgspec.to_builtins(_Spec(list(new.tree.walk())))
        status = msgspec.to_builtins({"grants": new.grants, "served": new.served})
        if record is None:
            return await self._store.create(LEDGER_KIND, _NAME, spec=spec, status=status)
        return await self._store.update(record, spec=spec, status=status)


class Admission:
    """One round of decisions, over the grants that stand and the demand of waiting jobs."""

    def __init__(self, tree: Tree, grants: Iterable[Grant], demand: Mapping[str, Amounts]) -> None:
        grants = list(grants)
        allocation = allocation_of(grants)
        self._tree = tree
        self._allocated = add_up(tree, allocation)
        self._controllers = allocation_of(grant for grant in grants if grant.controller)
        self._wanted = add_up(tree, allocation, demand)
        self._entitled: PerPool = _usable(tree, self._wanted)
        #: Once a pool waits for room in its turn: what is allocated, plus the needs of all who do.
        self._spoken_for: PerPool | None = None

    def give_turn(self, turn: Turn) -> bool:
        """Entitle a pool that runs no job to its next one, unless the reservations of others leave too little.

        Jobs are whole and shares are not: three pools that share two slots would otherwise all wait for ever.
        True if the job can start. While it waits for room, a later turn may use only what it doesn't need.
        """
        pool, needs = turn
        has_room = _fits({}, needs, _room(self._tree, self._spoken_for or self._allocated, pool))
        if (has_room or self._spoken_for is None) and not _fits({}, needs, self._entitled[pool]):
            entitled = _usable(self._tree, self._wanted, turn)
            if not _fits({}, needs, entitled[pool]):
                return False
            if self._spoken_for is None:
                self._entitled = entitled
            else:
                self._entitled[pool] = {kind: needs.get(kind, 0.0) for kind in self._tree.capacity}
        if not has_room:
            self._spoken_for = self._spoken_for or {id: dict(held) for id, held in self._allocated.items()}
            add(self._tree, self._spoken_for, pool, needs)
        return has_room

    def within_controller_limit(self, pool: str, needs: Amounts) -> bool:
        limit = controller_limit(self._tree, pool)
        return limit is None or _fits(self._controllers.get(pool, {}), needs, limit)

    def admits(self, pool: str, needs: Amounts) -> bool:
        # Nothing is preempted, so another pool may hold more than its entitlement: the room above counts too.
        is_entitled = _fits(self._allocated[pool], needs, self._entitled[pool])
        return is_entitled and _fits({}, needs, _room(self._tree, self._allocated, pool))

    def allocate(self, grant: Grant) -> None:
        add(self._tree, self._allocated, grant.pool, grant.needs)
        if grant.controller:
            _hold(self._controllers, grant)


def controller_limit(tree: Tree, pool: str) -> dict[str, float] | None:
    node = tree.nodes[pool]
    if node.controller_limit is None:
        return None
    return {kind: terms.reservation * node.controller_limit / 100 for kind, terms in node.resources.items()}


def why_never(tree: Tree, pool: str, needs: Amounts, controller: bool) -> str | None:
    """Why such a job could not start even if no other job existed, or None if it could."""
    if pool not in tree.nodes:
        return "its pool has been deleted"
    path = tree.paths[pool]
    if not tree.is_leaf(pool):
        return f"jobs wait only in leaf pools, and {path} is not one"
    entitled = _usable(tree, add_up(tree, {pool: needs}), Turn(pool, needs))[pool]
    most = {kind: min(room, entitled[kind]) for kind, room in _room(tree, add_up(tree), pool).items()}
    cap = controller_limit(tree, pool) if controller else None
    for kind, amount in needs.items():
        if amount and kind not in tree.capacity:
            return f"it needs {amount:g} {kind}, and the capacity has no such kind{suggest(kind, tree.capacity)}"
        if amount > most.get(kind, 0.0) + _ROUNDING:
            return f"it needs {amount:g} {kind}, and {path} can get at most {most.get(kind, 0.0):g}"
        if cap is not None and amount > cap.get(kind, 0.0) + _ROUNDING:
            return f"it needs {amount:g} {kind}, and controller jobs in {path} may use at most {cap.get(kind, 0.0):g}"
    return None


def _usable(tree: Tree, wanted: PerPool, turn: Turn | None = None) -> PerPool:
    """The entitlements, less what an idle elastic pool would lend of the static reservations under it."""
    entitled = entitlements(tree, wanted, turn)
    if all(tree.nodes[id].parent in (None, ROOT) for id in tree.kept_free):
        return entitled
    keeping = {id: dict(amounts) for id, amounts in wanted.items()}
    for node in reversed(list(tree.walk())):
        if kept := tree.kept_free.get(node.id):
            add(tree, keeping, node.id, {kind: max(kept[kind] - keeping[node.id][kind], 0.0) for kind in kept})
    return {
        id: {kind: min(amount, entitled[id][kind]) for kind, amount in amounts.items()}
        for id, amounts in entitlements(tree, keeping, turn).items()
    }


def _room(tree: Tree, allocated: PerPool, pool: str) -> dict[str, float]:
    """What the pool can still take under every limit above it, leaving others' static reservations free."""
    lineage, kept = [node.id for node in tree.lineage(pool)], tree.kept_free

    def unused(id: str, kind: str) -> float:
        if id not in kept:
            return 0.0
        below = sum(unused(child.id, kind) for child in tree.children[id])
        return below if id in lineage else max(below, kept[id].get(kind, 0.0) - allocated[id][kind])

    return {
        kind: min(tree.limits[id][kind] - allocated[id][kind] - unused(id, kind) for id in lineage)
        for kind in tree.capacity
    }


def _fits(held: Amounts, needs: Amounts, bound: Amounts) -> bool:
    return all(
        held.get(kind, 0.0) + amount <= bound.get(kind, 0.0) + _ROUNDING for kind, amount in needs.items() if amount
    )
