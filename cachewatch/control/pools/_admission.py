"""Whether a job may start now, and whether it ever could."""

from collections.abc import Iterable, Mapping

from ._entitlement import Amounts, PerPool, Turn, add, add_up, entitlements
from ._ledger import Grant, allocation_of
from ._tree import Tree

_ROUNDING = 1e-6


class Admission:
    """One round of decisions, over the grants that stand and the demand of waiting jobs."""

    def __init__(self, tree: Tree, grants: Iterable[Grant], demand: Mapping[str, Amounts]) -> None:
        grants = list(grants)
        allocation = allocation_of(grants)
        self._tree = tree
        self._allocated = add_up(tree, allocation)
        self._controllers = allocation_of(grant for grant in grants if grant.controller)
        self._wanted = add_up(tree, allocation, demand)
        self._entitled: PerPool = entitlements(tree, self._wanted)

    def give_turn(self, turn: Turn) -> bool:
        """Entitle a pool that runs no job to its next one, unless the reservations of others leave too little.

        Jobs are whole and shares are not: three pools that share two slots would otherwise all wait for ever.
        """
        if not _fits({}, turn.needs, self._entitled[turn.pool]):
            entitled = entitlements(self._tree, self._wanted, turn)
            if not _fits({}, turn.needs, entitled[turn.pool]):
                return False
            self._entitled = entitled
        return True

    def within_controller_limit(self, pool: str, needs: Amounts) -> bool:
        limit = controller_limit(self._tree, pool)
        return limit is None or _fits(self._controllers.get(pool, {}), needs, limit)

    def admits(self, pool: str, needs: Amounts) -> bool:
        # Nothing is preempted, so another pool may hold more than its entitlement: the limits above count too.
        return _fits(self._allocated[pool], needs, self._entitled[pool]) and all(
            _fits(self._allocated[node.id], needs, self._tree.limits[node.id]) for node in self._tree.lineage(pool)
        )

    def allocate(self, grant: Grant) -> None:
        add(self._tree, self._allocated, grant.pool, grant.needs)
        if grant.controller:
            held = self._controllers.setdefault(grant.pool, {})
            for kind, amount in grant.needs.items():
                held[kind] = held.get(kind, 0.0) + amount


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
    most = entitlements(tree, add_up(tree, {pool: needs}), Turn(pool, needs))[pool]
    cap = controller_limit(tree, pool) if controller else None
    for kind, amount in needs.items():
        if amount > most.get(kind, 0.0) + _ROUNDING:
            return f"it needs {amount:g} {kind}, and {path} can get at most {most.get(kind, 0.0):g}"
        if cap is not None and amount > cap.get(kind, 0.0) + _ROUNDING:
            return f"it needs {amount:g} {kind}, and controller jobs in {path} may use at most {cap.get(kind, 0.0):g}"
    return None


def _fits(held: Amounts, needs: Amounts, bound: Amounts) -> bool:
    return all(
        held.get(kind, 0.0) + amount <= bound.get(kind, 0.0) + _ROUNDING for kind, amount in needs.items() if amount
    )
