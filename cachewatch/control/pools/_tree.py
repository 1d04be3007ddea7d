"""The pool tree as a value, and what each pool may use. A change gives a new tree, so a refused one leaves nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import msgspec

from cachewatch.base import CachewatchError, ConfigError, check_name, suggest

ROOT = "root"
DEFAULT_POOL = "/default"
#: The resource that a job needs one of, unless it says otherwise.
SLOTS = "slots"
DEFAULT_SLOTS = 16.0
POLICY = "PriorityFIFO"

EPSILON = 0.0009

#: By kind of resource.
Amounts: TypeAlias = Mapping[str, float]
#: By pool id, then kind.
PerPool: TypeAlias = dict[str, dict[str, float]]

#: Far above any real quantity, and far below where floats stop counting in ones.
MAX_AMOUNT = 1e15


class PoolError(CachewatchError):
    """A request about a pool was refused.

    Attributes:
        code: `not_found`, `already_exists`, `conflict`, `not_leaf`, `busy` or `not_deleted` (the root).
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


class Resource(msgspec.Struct, frozen=True, kw_only=True):
    """A pool's terms for one kind of resource.

    Args:
        reservation: What the pool gets, if it wants it, before any is shared out.
        limit: The most it gets; by default its parent's limit.
        share: Its weight among its siblings, for what is left after reservations.
        static: The reservation is kept free while the pool is idle, rather than lent to others.
    """

    reservation: float = 0
    limit: float | None = None
    share: float = 1
    static: bool = False


OMITTED = Resource(limit=0)


class Node(msgspec.Struct, frozen=True, kw_only=True):
    """One pool's configuration, as it is stored."""

    id: str
    name: str
    parent: str | None
    resources: dict[str, Resource]
    controller_limit: float | None = None
    policy: str = POLICY
    version: int = 1

    def terms(self, kind: str) -> Resource:
        return self.resources.get(kind, OMITTED)


class Tree:
    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = {node.id: node for node in nodes}
        self.children: dict[str, list[Node]] = {id: [] for id in self.nodes}
        for node in sorted(self.nodes.values(), key=lambda node: node.name):
            if node.parent is not None:
                self.children[node.parent].append(node)
        self.root = self.nodes[ROOT]
        #: Paths and limits follow from the parents, so no change can leave them stale.
        self.paths = {ROOT: "/"}
        self.limits = {ROOT: {kind: terms.reservation for kind, terms in self.root.resources.items()}}
        for node in self.walk():
            for child in self.children[node.id]:
                self.paths[child.id] = f"{self.paths[node.id].rstrip('/')}/{child.name}"
                self.limits[child.id] = {
                    kind: most if (own := child.terms(kind).limit) is None else min(own, most)
                    for kind, most in self.limits[node.id].items()
                }
        self._by_path = {path: id for id, path in self.paths.items()}

    @property
    def capacity(self) -> dict[str, float]:
        return self.limits[ROOT]

    @cached_property
    def kept_free(self) -> dict[str, dict[str, float]]:
        """The static reservations by pool and kind, scaled down where `force` has let them outgrow their parent's.

        Every pool above one is listed too.
        """
        kept: dict[str, dict[str, float]] = {}
        for kind, capacity in self.capacity.items():
            backed = {ROOT: capacity}
            for node in self.walk():
                promised = sum(child.terms(kind).reservation for child in self.children[node.id])
                scale = backed[node.id] / promised if promised > backed[node.id] else 1
                backed |= {child.id: child.terms(kind).reservation * scale for child in self.children[node.id]}
                if node.terms(kind).static:
                    for above in self.lineage(node.id):
                        kept.setdefault(above.id, {})
                    kept[node.id][kind] = backed[node.id]
        return kept

    def walk(self, id: str = ROOT) -> Iterator[Node]:
        """The pool and all below it, each before its children."""
        yield self.nodes[id]
        for child in self.children[id]:
            yield from self.walk(child.id)

    def lineage(self, id: str | None) -> Iterator[Node]:
        """The pool and all above it."""
        while id is not None:
            node = self.nodes[id]
            yield node
            id = node.parent

    def is_leaf(self, id: str) -> bool:
        """Whether jobs can wait there."""
        return id != ROOT and self.children.get(id) == []

    def lookup(self, path: object, field: str = "path") -> Node:
        if not isinstance(path, str) or not path.startswith("/"):
            raise ConfigError(field, f'expected a path that starts with "/", got {path!r:.80}')
        id = self._by_path.get(path if path in ("/", "//") else path.removesuffix("/"))
        if id is None:
            raise PoolError("not_found", f'there is no pool "{path:.200}"{suggest(path, self._by_path)}')
        return self.nodes[id]

    def find(self, pool: object) -> Node:
        """A pool by its path or its id."""
        if isinstance(pool, str) and pool.startswith("/"):
            return self.lookup(pool)
        if not isinstance(pool, str) or pool not in self.nodes:
            raise PoolError("not_found", f'no pool has the id {pool!r:.80}, and a path starts with "/"')
        return self.nodes[pool]

    def with_nodes(self, *nodes: Node) -> Tree:
        return Tree([*self.nodes.values(), *nodes])

    def without(self, id: str) -> Tree:
        return Tree(node for node in self.nodes.values() if node.id != id)


def root_resources(capacity: Mapping[str, float]) -> dict[str, Resource]:
    return {kind: Resource(reservation=amount, limit=amount) for kind, amount in capacity.items()}


def first_tree() -> Tree:
    """The tree of a store in which no one has configured anything."""
    root = Node(id=ROOT, name=ROOT, parent=None, resources=root_resources({SLOTS: DEFAULT_SLOTS}))
    return Tree([root, Node(id="default", name="default", parent=ROOT, resources={SLOTS: Resource()})])


class Turn(NamedTuple):
    """A pool that gets `needs` ahead of all shares, though after the reservations of others."""

    pool: str
    needs: Amounts


def add_up(tree: Tree, *by_leaf: Mapping[str, Amounts]) -> PerPool:
    """Sum amounts over each pool's subtree. Those of a pool that is gone still count for the root."""
    totals = {id: dict.fromkeys(tree.capacity, 0.0) for id in tree.nodes}
    for amounts_by_leaf in by_leaf:
        for id, amounts in amounts_by_leaf.items():
            add(tree, totals, id, amounts)
    return totals


def add(tree: Tree, totals: PerPool, id: str, amounts: Amounts) -> None:
    for node in tree.lineage(id if id in tree.nodes else ROOT):
        total = totals[node.id]
        for kind, amount in amounts.items():
            if kind in total:
                total[kind] += amount


def entitlements(tree: Tree, wanted: PerPool, turn: Turn | None = None) -> PerPool:
    """`wanted` is allocation plus demand, summed over subtrees."""
    entitled: PerPool = {id: {} for id in tree.nodes}
    parents = [node.id for node in tree.walk() if tree.children[node.id]]
    for kind, capacity in tree.capacity.items():
        limits = {id: limit[kind] for id, limit in tree.limits.items()}
        wants = {id: min(wanted[id][kind], limit) for id, limit in limits.items()}
        floors = _floors(tree, kind, wants, turn) if turn else {}
        entitled[ROOT][kind] = capacity
        for id in parents:
            for child, amount in _divide(entitled[id][kind], tree.children[id], kind, wants, limits, floors).items():
                entitled[child][kind] = amount
    return entitled


def _reserved(node: Node, kind: str, want: float) -> float:
    terms = node.terms(kind)
    return terms.reservation if terms.static else min(want, terms.reservation)


def _floors(tree: Tree, kind: str, wants: Amounts, turn: Turn) -> dict[str, float]:
    """What each pool on the way down must get for the turn to reach its leaf."""
    floors, floor = {}, turn.needs.get(kind, 0.0)
    for node in tree.lineage(turn.pool):
        floors[node.id] = floor = max(floor, _reserved(node, kind, wants[node.id]))
        siblings = tree.children[node.parent] if node.parent else []
        floor += sum(_reserved(other, kind, wants[other.id]) for other in siblings if other is not node)
    return floors


def _divide(
    total: float, children: Sequence[Node], kind: str, wants: Amounts, limits: Amounts, floors: Amounts
) -> dict[str, float]:
    given = {child.id: _reserved(child, kind, wants[child.id]) for child in children}
    if (reserved := sum(given.values())) > total:
        given = {id: amount * total / reserved for id, amount in given.items()}
    left = max(0.0, total - reserved)
    for id in given.keys() & floors.keys():
        extra = max(0.0, min(min(floors[id], limits[id]) - given[id], left))
        given[id] += extra
        left -= extra

    shares = {child.id: child.terms(kind).share for child in children}
    left = _fill(given, wants, shares, left)
    # A pool without a share gets what no other wants.
    left = _fill(given, wants, {id: 1.0 for id, share in shares.items() if share == 0}, left)

    if left > EPSILON and (all_shares := sum(shares.values())):
        for id, share in shares.items():
            given[id] = min(given[id] + left * (share / all_shares), limits[id])
    return given


def _fill(given: dict[str, float], wants: Amounts, shares: Amounts, left: float) -> float:
    """Raise each pool towards its want in proportion to its share, and return what is left.

    Handing out in rounds converges on this same result, but takes without bound when shares differ widely.
    """
    unmet = [id for id, share in shares.items() if share > 0 and wants[id] > given[id]]
    unmet.sort(key=lambda id: (wants[id] - given[id]) / shares[id], reverse=True)
    weights = list(accumulate(shares[id] for id in unmet))
    for id, weight in zip(reversed(unmet), reversed(weights), strict=True):
        extra = min(wants[id] - given[id], left * (shares[id] / weight))
        given[id] += extra
        left -= extra
    return left


def check_amount(value: object, field: str, most: float = MAX_AMOUNT) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most:
        raise ConfigError(field, f"expected a number from 0 to {most:g}, got {value!r:.80}")
    return float(value)


def check_amounts(value: object, field: str) -> dict[str, float]:
    """An amount for each kind of resource."""
    if not isinstance(value, Mapping):
        raise ConfigError(field, f"expected an amount for each kind of resource, got {value!r:.80}")
    return {check_name(kind, field): check_amount(amount, f"{field}.{kind}") for kind, amount in value.items()}
