"""What makes a change to the tree valid. The first rule that fails is the one reported."""

from collections.abc import Mapping

import msgspec

from cachewatch._checks import check_flag, check_name
from cachewatch.cache import ConfigError, suggest

from .._amounts import check_amount, check_amounts
from ._entitlement import EPSILON
from ._tree import POLICY, ROOT, Node, PoolError, Resource, Tree, root_resources

# The whole tree is one record, and is walked at every admission.
MAX_POOLS = 1000
MAX_DEPTH = 16
MAX_KINDS = 32

_TERMS = Resource.__struct_fields__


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
