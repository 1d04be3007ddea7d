"""Resource pools, which share a capacity among jobs. Programs use the names that `cachewatch.control` exports."""

from ._ledger import LEDGER_KIND, Admission, Grant, Ledger, PoolState, state_in, why_never
from ._pools import DeclarationError, DeclaredPools, Operations, Pool, Pools, Terms, describe, read_resources
from ._tree import (
    DEFAULT_POOL,
    SLOTS,
    PerPool,
    PoolError,
    Resource,
    Tree,
    Turn,
    check_amount,
    check_amounts,
    first_tree,
)
