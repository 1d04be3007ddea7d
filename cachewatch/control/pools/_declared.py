"""Pools that a config file or a program declares, to be put into the store at the start."""

import uuid
from collections.abc import Mapping

import attrs

from cachewatch.cache import ConfigError

from ._rules import revised, with_capacity, with_pool
from ._tree import DEFAULT_SLOTS, SLOTS, Node, PoolError, Resource, Tree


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
class Declared:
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
        return Node(
            id=str(uuid.uuid4()), name=name, parent=parent.id, resources=resources, controller_limit=controller_limit
        )
