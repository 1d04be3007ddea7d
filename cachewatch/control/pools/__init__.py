"""Resource pools, which share a capacity among jobs. Programs use the names that `cachewatch.control` exports."""

from ._ledger import LEDGER_KIND, Admission, Books, Grant, Ledger, why_never
from ._pools import DeclarationError, Declared, Pool, Pools, Terms, describe, read_resources
from ._tree import DEFAULT_POOL, SLOTS, PerPool, PoolError, Resource, Tree, Turn, first_tree

__all__ = [
    "DEFAULT_POOL",
    "LEDGER_KIND",
    "SLOTS",
    "Admission",
    "Books",
    "DeclarationError",
    "Declared",
    "Grant",
    "Ledger",
    "PerPool",
    "Pool",
    "PoolError",
    "Pools",
    "Resource",
    "Terms",
    "Tree",
    "Turn",
    "describe",
    "first_tree",
    "read_resources",
    "why_never",
]
