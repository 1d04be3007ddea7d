"""What a feed leaves out on purpose, a shard's share included, so that its silence is not taken for absence."""

import functools
import hashlib
import re
from fnmatch import fnmatchcase
from typing import Annotated, NamedTuple, TypeAlias

import msgspec

from cachewatch.base import ConfigError, Rule

_MOST_SHARDS = 256
_Number: TypeAlias = Annotated[int, msgspec.Meta(ge=1, le=_MOST_SHARDS)]


class Shard(NamedTuple):
    number: _Number
    of: _Number

    def __str__(self) -> str:
        return f"{self.number}/{self.of}"

    def takes(self, scope_name: str) -> bool:
        """Without the owner, so all that a short name may mean is in one shard. The first has what has no scope."""
        return self.number == (_owner(scope_name.rpartition("/")[2], self.of) if scope_name else 1)

    def fits_beside(self, other: "Shard | None") -> bool:
        return other is not None and other.of == self.of and other.number != self.number


@functools.lru_cache(maxsize=16384)
def _owner(name: str, count: int) -> int:
    """Rendezvous hashing: one more shard takes its share from the others, and nothing else moves."""

    def score(number: int) -> bytes:
        return hashlib.sha256(f"{number}/{name}".encode(errors="surrogatepass")).digest()

    return max(range(1, count + 1), key=score)


def parse_shard(value: object, setting: str = "shard") -> Shard | None:
    if value is None:
        return None
    found = re.fullmatch(r"\s*([0-9]{1,3})\s*/\s*([0-9]{1,3})\s*", value) if isinstance(value, str) else None
    if found is None or not 1 <= int(found[1]) <= int(found[2]) <= _MOST_SHARDS:
        expected = f'a share such as "2/4", counted from 1, of at most {_MOST_SHARDS}'
        raise ConfigError(setting, f"expected {expected}, got {value!r:.80}")
    return Shard(int(found[1]), int(found[2]))


ShardSetting: TypeAlias = Annotated[str | None, Rule(check=parse_shard)]


class Coverage(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The limits of a feed, besides its `kinds` and `scope`. It is part of the stream and of snapshots.

    Attributes:
        scopes: Patterns for the scopes that it reports or finds feeds for; None for any. Those that it holds count too.
        rule: How its scopes are chosen, for messages, where patterns can't say it.
        growing: Other scopes may yet turn up, as in a file that is followed, so a question about one may get its
            answer.
        unscoped: Its entities belong to no scope.
        kinds: For a feed that finds others: the kinds that they report; None for any.
        labels: It reports only the entities that pass this label selector.
        where: It reports only the entities that pass these clauses.
        fields: The top-level fields that its entities have; None for all.
        within: The scope that each stream on its way here was narrowed to.
        on_request: Its scopes are polled, or their sampled fields read, when a wait asks.
        shard: The share of the source's scopes that it belongs to.
        left_to_first: The kinds that it leaves to the first shard.
        blind_spot: For a feed that finds others: why a scope that it has not found may exist all the same.
    """

    scopes: tuple[str, ...] | None = None
    rule: str = ""
    growing: bool = False
    unscoped: bool = False
    kinds: tuple[str, ...] | None = None
    labels: str = ""
    where: tuple[str, ...] = ()
    fields: tuple[str, ...] | None = None
    within: tuple[str, ...] = ()
    on_request: bool = False
    shard: Shard | None = None
    left_to_first: tuple[str, ...] = ()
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
