"""Keys, and the changes that readers are told of."""

from typing import Generic, NamedTuple, TypeAlias, TypeVar

import attrs

V = TypeVar("V")


class Key(NamedTuple):
    """Where an entity stands. Scope is a model UUID, a namespace or empty."""

    source: str
    kind: str
    scope: str
    name: str

    def __str__(self) -> str:
        return f"{self.source}:{self.kind}:{self.scope}:{self.name}"


@attrs.frozen
class Added(Generic[V]):
    """The entity appeared, or entered the watch's filter."""

    key: Key
    value: V
    revision: int


@attrs.frozen
class Updated(Generic[V]):
    """The entity's value went from `old` to `new`."""

    key: Key
    old: V
    new: V
    revision: int

    @property
    def value(self) -> V:
        """The new value, under the name that every change has."""
        return self.new


@attrs.frozen
class Removed(Generic[V]):
    """The entity is gone upstream, or left the watch's filter. `value` is its last one."""

    key: Key
    value: V
    revision: int


@attrs.frozen
class Forgotten(Generic[V]):
    """The entity left the cache because no feed can see it any more. It may well still exist."""

    key: Key
    value: V
    revision: int


Change: TypeAlias = Added[V] | Updated[V] | Removed[V] | Forgotten[V]
