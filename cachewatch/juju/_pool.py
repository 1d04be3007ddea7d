"""Lets entities share equal strings and sub-objects, which halves the memory that a fleet takes."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import msgspec

from cachewatch.cache import FrozenDict, freeze, keep_hashes
from cachewatch.juju._values import EMPTY, Config

T = TypeVar("T")

MAX_NESTING = 64
TOO_DEEP = f"nested more than {MAX_NESTING} levels deep"

_MAX_STRINGS = 5_000
_MAX_VALUES = 2_048
_CONTAINERS = frozenset({dict, list})
_decode_map = msgspec.json.Decoder(dict[str, Any] | None).decode


class Pool:
    """Belongs to one source. When full it starts afresh: what is common comes straight back."""

    def __init__(self) -> None:
        self.strings: dict[str, str] = keep_hashes({})
        self.intern = self.strings.setdefault  # called as `intern(text, text)`
        self.values: dict[Hashable, Any] = {}

    def trim(self) -> None:
        if len(self.strings) > _MAX_STRINGS:
            self.strings.clear()
            keep_hashes(self.strings)

    def share(self, value: T) -> T:
        """For a string, or a small frozen value that holds no numbers."""
        if type(value) is str:
            return self.strings.setdefault(value, value)  # type: ignore[arg-type, return-value]
        return value and (self.values.get(value) or self.keep(value, value))

    def made(self, make: Callable[[Any], T], argument: Hashable) -> T:
        """Return `make(argument)`, or what that gave before."""
        key = (make, argument)
        value: T | None = self.values.get(key)
        return self.keep(key, make(argument)) if value is None else value

    def decoded(self, decode: Callable[[bytes], T | None], raw: msgspec.Raw | bytes) -> T | None:
        """Like `made`, for JSON, of which only a hash is kept. An absent field gives None."""
        if not raw:
            return None
        text = b"" + raw
        key = (decode, hash(text))
        value: T | None = self.values.get(key)
        return self.keep(key, decode(text)) if value is None else value

    def config(self, raw: msgspec.Raw | bytes) -> Config:
        """Juju leaves out a map that is empty."""
        return self.decoded(decode_config, raw) or EMPTY

    def keep(self, key: Hashable, value: T) -> T:
        if len(self.values) >= _MAX_VALUES:
            self.values.clear()
        self.values[key] = value
        return value


def decode_config(text: bytes) -> Config:
    return frozen_config(_decode_map(text))


def frozen_config(config: dict[str, Any] | None) -> Config:
    if not config:
        return EMPTY
    if _CONTAINERS.isdisjoint(map(type, config.values())):
        return FrozenDict(config)
    frozen: Config = frozen_json(config)
    return frozen


def frozen_json(value: Any) -> Any:
    """Freeze free-form data. What is too deep for every later reader and encoder is refused here."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if type(item) in _CONTAINERS]
        if not containers:
            return freeze(value)
        level = [item for found in containers for item in (found.values() if type(found) is dict else found)]
    raise ValueError(TOO_DEEP)
