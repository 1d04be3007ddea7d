"""The operations on the pool tree, the rules that they must keep, and pools that are declared at the start."""

from __future__ import annotations

import contextlib
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import EllipsisType
from typing import Any, Protocol

import attrs
import msgspec

from cachewatch.base import ConfigError, check_flag, check_integer, check_name, suggest
from cachewatch.cache import FrozenDict
from cachewatch.tasks import Portal, anywhere

from ._ledger import Ledger, PoolState, allocation_of
from ._tree import (
    DEFAULT_SLOTS,
    EPSILON,
    POLICY,
    ROOT,
    SLOTS,
    Node,
    PerPool,
    PoolError,
    Resource,
    Tree,
    add_up,
    check_amount,
    check_amounts,
    entitlements,
    root_resources,
)

# The whole tree is one record, and is walked at every admission.
MAX_POOLS = 1000
MAX_DEPTH = 16
MAX_KINDS = 32

_TERMS = Resource.__struct_fields__

Terms = Mapping[str, Resource | Mapping[str, Any]]

OPERATIONS = ("create", "get", "lookup", "query", "update", "delete")


def read_resources(resources: object) -> dict[str, Resource]:
    """Check the terms for each kind, given as `Resource` or as a mapping of its fields."""
    if not isinstance(resources, Mapping):
        raise ConfigError("resources", f"expected terms for each kind of resource, got {resources!r:.80}")
    return {check_name(kind, "resources"): _read_terms(terms, f"resources.{kind}") for kind, terms in resources.items()}


def _read_terms(terms: object, field: str) -> Resource:
    given = msgspec.structs.asdict(terms) if isinstance(terms, Resource) else terms
    if not isinstance(given, Mapping):
        raise ConfigError(field, f"expected some of {', '.join(_TERMS)}, got {terms!r:.80}")
    for key in given:
        if key not in _TERMS:
            raise ConfigError(f"{field}.{key!s:.80}", f"unknown field{suggest(str(key), _TERMS)}")
    reservation = check_amount(given.get("reservation", 0), f"{field}.reservation")
    share = check_amount(given.get("share", 1), f"{field}.share")
    limit = None if given.get("limit") is None else check_amount(given["limit"], f"{field}.limit")
    if limit is not None and limit < reservation:
        raise ConfigError(f"{field}.limit", f"{limit:g} is below the reservation of {reservation:g}")
    static = check_flag(given.get("static", False), f"{field}.static")
    return Resource(reservation=reservation, limit=limit, share=share, static=static)


def with_pool(tree: Tree, node: Node, *, force: bool = False) -> Tree:
    """Add or replace a pool. `force` waives the rules on amounts, and never those on the tree's shape."""
    if node.id == ROOT or node.parent is None:
        raise ConfigError("path", "the root has only a capacity; name a pool below it")
    check_name(node.name, "name")
    if node.policy != POLICY:
        raise ConfigError("policy", f'expected "{POLICY}", got {node.policy!r:.80}')
    for kind in node.resources:
        if kind not in tree.capacity:
            raise ConfigError(f"resources.{kind}", f"the capacity has no such kind{suggest(kind, tree.capacity)}")
    parent = _check_place(tree, node)
    for kind in node.resources:
        if kind not in parent.resources:
            raise ConfigError(f"resources.{kind}", f"the parent {tree.paths[parent.id]} has none of this kind")
    if not force:
        _check_limits(tree, node, parent)
    if any(other.name == node.name and other.id != node.id for other in tree.children[parent.id]):
        raise PoolError("already_exists", f'{tree.paths[parent.id]} already has a pool named "{node.name}"')
    changed = tree.with_nodes(node)
    if not force:
        _check_reservations(changed, parent, "resources.{}.reservation")
        _check_children(changed, node, "resources.{}")
    if node.controller_limit is not None:
        check_amount(node.controller_limit, "controller_limit", most=100)
    return changed


def with_capacity(tree: Tree, capacity: object, *, force: bool = False) -> Tree:
    """Set the root's amounts. The default pool gains each new kind and loses each dropped one."""
    amounts = check_amounts(capacity, "capacity")
    if not 0 < len(amounts) <= MAX_KINDS:
        raise ConfigError("capacity", f"expected 1 to {MAX_KINDS} kinds of resource, got {len(amounts)}")
    nodes = [revised(tree.root, resources=root_resources(amounts))]
    if (default := tree.nodes.get("default")) is not None:
        kinds = [kind for kind in amounts if kind in default.resources or kind not in tree.capacity]
        nodes.append(revised(default, resources={kind: default.resources.get(kind, Resource()) for kind in kinds}))
    changed = tree.with_nodes(*nodes)
    if not force:
        _check_children(changed, changed.root, "capacity.{}")
    return changed


def revised(node: Node, **changes: object) -> Node:
    """The node with these changes, under its next version if they make a difference."""
    changed = msgspec.structs.replace(node, **changes)
    return node if changed == node else msgspec.structs.replace(changed, version=node.version + 1)


def _check_place(tree: Tree, node: Node) -> Node:
    if node.parent == node.id:
        raise ConfigError("parent", "a pool can't be its own parent")
    if node.parent not in tree.nodes:
        raise ConfigError("parent", f"no pool has the id {node.parent!r:.80}")
    if (old := tree.nodes.get(node.id)) is not None and old.parent != node.parent:
        raise ConfigError("parent", "a pool can't move to another parent")
    if old is None and (len(tree.nodes) >= MAX_POOLS or len(list(tree.lineage(node.parent))) > MAX_DEPTH):
        raise ConfigError("path", f"a tree has at most {MAX_POOLS} pools, on at most {MAX_DEPTH} levels")
    return tree.nodes[node.parent]


def _check_limits(tree: Tree, node: Node, parent: Node) -> None:
    for kind, terms in node.resources.items():
        most = tree.limits[parent.id][kind]
        if terms.limit is not None and terms.limit > most:
            raise ConfigError(f"resources.{kind}.limit", f"{terms.limit:g} is above the parent's limit of {most:g}")


def _check_reservations(tree: Tree, parent: Node, field: str) -> None:
    for kind in tree.capacity:
        reserved = sum(child.terms(kind).reservation for child in tree.children[parent.id])
        available = parent.terms(kind).reservation
        if reserved > available + EPSILON:
            problem = f"the pools under {tree.paths[parent.id]} would reserve {reserved:g} of its {available:g}"
            raise ConfigError(field.format(kind), problem)


def _check_children(tree: Tree, node: Node, field: str) -> None:
    """A pool may not shrink below what those under it were promised."""
    for below in tree.walk(node.id):
        for kind, terms in below.resources.items() if below is not node else ():
            if kind not in node.resources:
                raise ConfigError(field.format(kind), f"{tree.paths[below.id]} uses this kind")
            if terms.limit is not None and terms.limit > tree.limits[node.id][kind]:
                raise ConfigError(field.format(kind), f"{tree.paths[below.id]} has a higher limit, {terms.limit:g}")
    _check_reservations(tree, node, field)


class DeclarationError(ConfigError):
    """Says which declared pool is at fault."""

    def __init__(self, path: str, field: str, problem: str) -> None:
        super().__init__(f"pool {path}: {field}", problem)
        self.path = path
        self.field = field


def split_path(tree: Tree, path: object) -> tuple[Node, str]:
    """The parent and the name of a pool that need not exist yet."""
    if not isinstance(path, str) or not path.startswith("/") or "//" in path:
        raise ConfigError("path", f'expected a path such as "/ops/repairs", got {path!r:.80}')
    if path == "/":
        raise ConfigError("path", "the root has only a capacity; name a pool below it")
    above, _, name = path.removesuffix("/").rpartition("/")
    try:
        return tree.lookup(above or "/"), name
    except PoolError as error:
        raise ConfigError("parent", str(error)) from None


@attrs.define
class DeclaredPools:
    capacity: Mapping[str, float] | None = None
    #: Resources and controller limit, by path.
    pools: dict[str, tuple[dict[str, Resource], float | None]] = attrs.Factory(dict)

    def applied_to(self, tree: Tree) -> Tree:
        """The tree with all of this in it. Only the result must be valid, not the way there."""
        capacity = None if self.capacity is None else {SLOTS: DEFAULT_SLOTS, **self.capacity}
        if capacity is not None:
            tree = with_capacity(tree, capacity, force=True)
        for force in (True, False):
            for path in sorted(self.pools):
                try:
                    tree = with_pool(tree, self._node(tree, path), force=force)
                except ConfigError as error:
                    raise DeclarationError(path, error.setting, error.problem) from None
        return tree if capacity is None else with_capacity(tree, capacity)

    def _node(self, tree: Tree, path: str) -> Node:
        resources, controller_limit = self.pools[path]
        parent, name = split_path(tree, path)
        for node in tree.children[parent.id]:
            if node.name == name:
                return revised(node, resources=resources, controller_limit=controller_limit)
        id = str(uuid.uuid4())
        return Node(id=id, name=name, parent=parent.id, resources=resources, controller_limit=controller_limit)


class Pool(msgspec.Struct, frozen=True, kw_only=True):
    """A pool's configuration and use at one moment. Amounts are by kind of resource, over the pool's subtree.

    Attributes:
        id: It stays the same when the pool is renamed.
        name: The last part of its path.
        path: Its place in the tree, such as `/ops/repairs`.
        parent: The id of its parent; None for the root.
        children: The ids of its children.
        version: Grows with every change to the configuration.
        resources: Its terms for each kind of resource.
        controller_limit: The percentage of the reservation that controller jobs may use.
        policy: How waiting jobs are ordered. The only one is `PriorityFIFO`.
        allocation: What its running jobs hold.
        demand: What its waiting jobs need.
        entitlement: What it may use for now.
    """

    id: str
    name: str
    path: str
    parent: str | None
    children: tuple[str, ...]
    version: int
    resources: Mapping[str, Resource]
    controller_limit: float | None
    policy: str
    allocation: Mapping[str, float]
    demand: Mapping[str, float]
    entitlement: Mapping[str, float]


class Workload(Protocol):
    """What pools must know of jobs."""

    async def demand(self) -> PerPool:
        """What waiting jobs need, by pool."""

    async def has_jobs(self, pool: str) -> bool:
        """Whether the store holds an unfinished job of the pool."""


def describe(state: PoolState, demand: PerPool) -> dict[str, Pool]:
    """Every pool by its id, parents first."""
    tree, allocation = state.tree, allocation_of(state.grants.values())
    allocated, demanded = add_up(tree, allocation), add_up(tree, demand)
    entitled = entitlements(tree, add_up(tree, allocation, demand))
    return {
        node.id: Pool(
            id=node.id,
            name=node.name,
            path=tree.paths[node.id],
            parent=node.parent,
            children=tuple(child.id for child in tree.children[node.id]),
            version=node.version,
            resources=FrozenDict(node.resources),
            controller_limit=node.controller_limit,
            policy=node.policy,
            allocation=allocated[node.id],
            demand=demanded[node.id],
            entitlement=entitled[node.id],
        )
        for node in tree.walk()
    }


class Operations:
    """Counts the calls on `Pools`, for the metrics."""

    def __init__(self) -> None:
        self.calls = Counter(dict.fromkeys(OPERATIONS, 0))
        self.failures = self.calls.copy()

    @contextlib.contextmanager
    def counted(self, operation: str) -> Iterator[None]:
        self.calls[operation] += 1
        try:
            yield
        except Exception:
            self.failures[operation] += 1
            raise


class Pools:
    """The tree of a running `Control`. A `pool` argument is a path, or else an id.

    Bad input raises `ConfigError`, a refusal `PoolError` and a failed read or write `StoreError`.
    """

    def __init__(
        self, ledger: Ledger, workload: Workload, operations: Operations, portal: Portal | None = None
    ) -> None:
        self.__portal__ = portal
        self._ledger = ledger
        self._workload = workload
        self._operations = operations

    @anywhere
    async def get(self, pool: str = "/") -> Pool:
        """The pool with this path or id."""
        with self._operations.counted("get"):
            state = await self._ledger.read()
            return describe(state, await self._workload.demand())[state.tree.find(pool).id]

    @anywhere
    async def lookup(self, path: str) -> str:
        """The id of the pool at a path."""
        with self._operations.counted("lookup"):
            return (await self._ledger.read()).tree.lookup(path).id

    @anywhere
    async def query(self, *, parent: str | None = None) -> list[Pool]:
        """Every pool, each before its children; or the direct children of `parent`."""
        with self._operations.counted("query"):
            state = await self._ledger.read()
            pools = describe(state, await self._workload.demand())
            if parent is None:
                return list(pools.values())
            return [pools[id] for id in pools[state.tree.find(parent).id].children]

    @anywhere
    async def create(
        self, path: str, resources: Terms, *, controller_limit: float | None = None, policy: str = POLICY
    ) -> Pool:
        """Add a pool under one that exists."""
        with self._operations.counted("create"):
            id, terms = str(uuid.uuid4()), read_resources(resources)

            def add(tree: Tree) -> Tree:
                parent, name = split_path(tree, path)
                options: dict[str, Any] = {"controller_limit": controller_limit, "policy": policy}
                return with_pool(tree, Node(id=id, name=name, parent=parent.id, resources=terms, **options))

            demand, state = await self._workload.demand(), await self._ledger.read()
            parent = add(state.tree).nodes[id].parent
            idle = parent if parent is not None and state.tree.is_leaf(parent) else None
            return describe(await self._change(add, idle=idle), demand)[id]

    @anywhere
    async def update(
        self,
        pool: str,
        *,
        name: str | None = None,
        resources: Terms | None = None,
        controller_limit: float | EllipsisType | None = ...,
        capacity: Mapping[str, float] | None = None,
        version: int | None = None,
        force: bool = False,
    ) -> Pool:
        """Replace the parts that are given. The root has a `capacity`, and none of the others.

        With `version`, the pool must not have changed since. `force` waives the rules on amounts.
        """
        with self._operations.counted("update"):
            changes: dict[str, object] = {} if controller_limit is ... else {"controller_limit": controller_limit}
            changes |= {} if name is None else {"name": name}
            changes |= {} if resources is None else {"resources": read_resources(resources)}
            check_flag(force, "force")
            if version is not None:
                check_integer(version, "version", 1)
            demand, id = await self._workload.demand(), (await self._ledger.read()).tree.find(pool).id

            def revise(tree: Tree) -> Tree:
                node = tree.find(id)
                if version not in (None, node.version):
                    raise PoolError("conflict", f"{tree.paths[id]} is at version {node.version}, not {version}")
                if id == ROOT:
                    if changes:
                        raise ConfigError(next(iter(changes)), "the root has only a capacity")
                    return tree if capacity is None else with_capacity(tree, capacity, force=force)
                if capacity is not None:
                    raise ConfigError("capacity", "only the root has one")
                return with_pool(tree, revised(node, **changes), force=force)

            return describe(await self._change(revise), demand)[id]

    @anywhere
    async def delete(self, pool: str) -> None:
        """Remove a leaf that has no jobs."""
        with self._operations.counted("delete"):
            tree = (await self._ledger.read()).tree
            id = tree.find(pool).id

            def remove(tree: Tree) -> Tree:
                if tree.children[tree.find(id).id]:
                    raise PoolError("not_leaf", f"{tree.paths[id]} has pools under it")
                if id == ROOT:
                    raise PoolError("not_deleted", "the root can't be deleted")
                return tree.without(id)

            remove(tree)
            await self._change(remove, idle=id)

    async def _change(self, change: Callable[[Tree], Tree], idle: str | None = None) -> PoolState:
        """`idle` is a pool that is to hold no more jobs, and so must have none."""
        # Grants from before the look at the jobs are those of finished ones, if it finds none.
        earlier = {grant.token for grant in self._ledger.state.grants.values()}
        has_jobs = idle is not None and await self._workload.has_jobs(idle)

        def decide(state: PoolState) -> PoolState:
            tree = change(state.tree)
            if has_jobs or any(grant.pool == idle and grant.token not in earlier for grant in state.grants.values()):
                raise PoolError("busy", f"{state.tree.paths[str(idle)]} has jobs that wait or run")
            return state._replace(tree=tree)

        return await self._ledger.change(decide)
