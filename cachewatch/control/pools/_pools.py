"""The operations on the pool tree."""

from __future__ import annotations

import contextlib
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import EllipsisType
from typing import Any, Protocol

import msgspec

from cachewatch._checks import check_flag, check_integer
from cachewatch.cache import ConfigError, FrozenDict

from ._declared import split_path
from ._entitlement import PerPool, add_up, entitlements
from ._ledger import Books, Ledger, allocation_of
from ._rules import read_resources, revised, with_capacity, with_pool
from ._tree import POLICY, ROOT, Node, PoolError, Resource, Tree

Terms = Mapping[str, Resource | Mapping[str, Any]]

OPERATIONS = ("create", "get", "lookup", "query", "update", "delete")


class Pool(msgspec.Struct, frozen=True, kw_only=True):
    """A pool's configuration and use at one moment. Amounts are by kind of resource, over the pool's subtree."""

    id: str
    name: str
    path: str
    #: Ids.
    parent: str | None
    children: tuple[str, ...]
    #: Grows with every change to the configuration.
    version: int
    resources: Mapping[str, Resource]
    #: The percentage of the reservation that controller jobs may use.
    controller_limit: float | None
    policy: str
    #: What running jobs hold, what waiting jobs need, and what the pool may use for now.
    allocation: Mapping[str, float]
    demand: Mapping[str, float]
    entitlement: Mapping[str, float]


class Workload(Protocol):
    """What pools must know of jobs."""

    async def demand(self) -> PerPool:
        """What waiting jobs need, by pool."""

    async def has_jobs(self, pool: str) -> bool:
        """Whether the store holds an unfinished job of the pool."""


def describe(books: Books, demand: PerPool) -> dict[str, Pool]:
    """Every pool by its id, parents first."""
    tree, allocation = books.tree, allocation_of(books.grants.values())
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


class Pools:
    """The tree of a running `Control`. A `pool` argument is a path, or else an id.

    Bad input raises `ConfigError`, a refusal `PoolError` and a failed read or write `StoreError`.
    """

    def __init__(self, ledger: Ledger, workload: Workload) -> None:
        self._ledger = ledger
        self._workload = workload
        self._calls = Counter(dict.fromkeys(OPERATIONS, 0))
        self._failures = self._calls.copy()

    async def get(self, pool: str = "/") -> Pool:
        with self._counted("get"):
            books = await self._ledger.read()
            return describe(books, await self._workload.demand())[books.tree.find(pool).id]

    async def lookup(self, path: str) -> str:
        """The id of the pool at a path."""
        with self._counted("lookup"):
            return (await self._ledger.read()).tree.lookup(path).id

    async def query(self, *, parent: str | None = None) -> list[Pool]:
        """Every pool, each before its children; or the direct children of `parent`."""
        with self._counted("query"):
            books = await self._ledger.read()
            pools = describe(books, await self._workload.demand())
            if parent is None:
                return list(pools.values())
            return [pools[id] for id in pools[books.tree.find(parent).id].children]

    async def create(
        self, path: str, resources: Terms, *, controller_limit: float | None = None, policy: str = POLICY
    ) -> Pool:
        """Add a pool under one that exists."""
        with self._counted("create"):
            id, terms = str(uuid.uuid4()), read_resources(resources)

            def add(tree: Tree) -> Tree:
                parent, name = split_path(tree, path)
                options: dict[str, Any] = {"controller_limit": controller_limit, "policy": policy}
                return with_pool(tree, Node(id=id, name=name, parent=parent.id, resources=terms, **options))

            demand, books = await self._workload.demand(), await self._ledger.read()
            parent = add(books.tree).nodes[id].parent
            idle = parent if parent is not None and books.tree.is_leaf(parent) else None
            return describe(await self._change(add, idle=idle), demand)[id]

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
        with self._counted("update"):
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

    async def delete(self, pool: str) -> None:
        """Remove a leaf that has no jobs."""
        with self._counted("delete"):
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

    async def _change(self, change: Callable[[Tree], Tree], idle: str | None = None) -> Books:
        """`idle` is a pool that is to hold no more jobs, and so must have none."""
        # Grants from before the look at the jobs are those of finished ones, if it finds none.
        earlier = {grant.token for grant in self._ledger.books.grants.values()}
        has_jobs = idle is not None and await self._workload.has_jobs(idle)

        def decide(books: Books) -> Books:
            tree = change(books.tree)
            if has_jobs or any(grant.pool == idle and grant.token not in earlier for grant in books.grants.values()):
                raise PoolError("busy", f"{books.tree.paths[str(idle)]} has jobs that wait or run")
            return books._replace(tree=tree)

        return await self._ledger.change(decide)

    @contextlib.contextmanager
    def _counted(self, operation: str) -> Iterator[None]:
        self._calls[operation] += 1
        try:
            yield
        except Exception:
            self._failures[operation] += 1
            raise
