"""Which share of a source's scopes a shard takes. Processes of different releases must agree, so the hash is fixed."""

import functools
import hashlib
import re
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
