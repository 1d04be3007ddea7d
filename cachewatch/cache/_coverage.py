"""What a feed leaves out on purpose, so that its silence about that is not taken for absence."""

from fnmatch import fnmatchcase

import msgspec

from ._shards import Shard


class Coverage(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The limits of a feed, besides its `kinds` and `scope`. It is part of the stream and of snapshots."""

    #: Patterns for the scopes that it reports or finds feeds for; None for any. Those that it holds count too.
    scopes: tuple[str, ...] | None = None
    #: How its scopes are chosen, for messages, where patterns can't say it.
    rule: str = ""
    #: Other scopes may yet turn up, as in a file that is followed, so a question about one may get its answer.
    growing: bool = False
    #: Its entities belong to no scope.
    unscoped: bool = False
    #: For a feed that finds others: the kinds that they report; None for any.
    kinds: tuple[str, ...] | None = None
    #: It reports only the entities that pass this label selector and these `where` clauses.
    labels: str = ""
    where: tuple[str, ...] = ()
    #: The top-level fields that its entities have; None for all.
    fields: tuple[str, ...] | None = None
    #: The scope that each stream on its way here was narrowed to.
    within: tuple[str, ...] = ()
    #: Its scopes are polled, or their sampled fields read, when a wait asks.
    on_request: bool = False
    #: The share of the source's scopes that it belongs to, and the kinds that it leaves to the first shard.
    shard: Shard | None = None
    left_to_first: tuple[str, ...] = ()
    #: For a feed that finds others: why a scope that it has not found may exist all the same.
    blind_spot: str = ""


EVERYTHING = Coverage()
#: Stands in `where` for filters that no clause can repeat.
FILTERED = "a stream's filters"


def admits(coverage: Coverage, scope: str, *, held: bool) -> bool:
    """`held`: the source is known to have, or have had, the scope, by whatever name."""
    if coverage.unscoped:
        return not scope
    if held or not (scope or coverage.within):
        return True
    chosen = coverage.scopes is None or any(_may_mean(pattern, scope) for pattern in coverage.scopes)
    return chosen and all(_may_mean(name.rpartition(":")[2], scope) for name in coverage.within)


def _may_mean(pattern: str, scope: str) -> bool:
    """Both are `[OWNER/]NAME`, and an owner counts only if both give one."""
    if ("/" in pattern) != ("/" in scope):
        pattern, scope = pattern.rpartition("/")[2], scope.rpartition("/")[2]
    return fnmatchcase(scope, pattern)
