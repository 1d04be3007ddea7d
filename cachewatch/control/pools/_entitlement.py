"""How much of each resource every pool may use, given what all of them want."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from ._tree import ROOT, Node, Tree

EPSILON = 0.0009

#: By kind of resource.
Amounts: TypeAlias = Mapping[str, float]
#: By pool id, then kind.
PerPool: TypeAlias = dict[str, dict[str, float]]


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
    weights, weight = [], 0.0
    for id in unmet:
        weight += shares[id]
        weights.append(weight)
    for id, weight in zip(reversed(unmet), reversed(weights), strict=True):
        extra = min(wants[id] - given[id], left * (shares[id] / weight))
        given[id] += extra
        left -= extra
    return left
