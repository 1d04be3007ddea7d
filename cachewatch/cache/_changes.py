"""Keys, the ops that deltas translate to, and the changes that readers are told of."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import attrs
import msgspec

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
    time: float | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)
    """The Unix time at which the primary saw it. None for a watch's start, and for what a replica's resync finds."""


@attrs.frozen
class Updated(Generic[V]):
    """The entity's value went from `old` to `new`."""

    key: Key
    old: V
    new: V
    revision: int
    time: float | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)
    """The Unix time at which the primary saw it. None for a watch's start, and for what a replica's resync finds."""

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
    time: float | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)
    """The Unix time at which the primary saw it. None for a watch's start, and for what a replica's resync finds."""
    #: The upstream's version of the deletion, if it gave one.
    version: str = attrs.field(default="", kw_only=True, eq=False, repr=False)


@attrs.frozen
class Forgotten(Generic[V]):
    """The entity left the cache because no feed can see it any more. It may well still exist."""

    key: Key
    value: V
    revision: int
    time: float | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)
    """The Unix time at which the primary saw it. None for a watch's start, and for what a replica's resync finds."""


Change: TypeAlias = Added[V] | Updated[V] | Removed[V] | Forgotten[V]


class Packed:
    """A value with parts that are held as JSON. It stays inside cachewatch: a program is given `unpacked(value)`."""

    __slots__ = ()

    def __unpacked__(self) -> Any:
        raise NotImplementedError


def unpacked(value: V) -> V:
    return value.__unpacked__() if isinstance(value, Packed) else value


def all_unpacked(values: list[V]) -> list[V]:
    has_packed = any(issubclass(cls, Packed) for cls in set(map(type, values)))
    return list(map(unpacked, values)) if has_packed else values


def unpacked_change(change: Change[V]) -> Change[V]:
    if not isinstance(change, Updated):
        return attrs.evolve(change, value=unpacked(change.value)) if isinstance(change.value, Packed) else change
    if isinstance(change.old, Packed) or isinstance(change.new, Packed):
        return Updated(change.key, unpacked(change.old), unpacked(change.new), change.revision)
    return change


class Put(msgspec.Struct, frozen=True, gc=False):
    """Add the entity, or replace its value."""

    kind: str
    name: str
    value: Any
    scope: str = ""


class Remove(msgspec.Struct, frozen=True):
    """Remove the entity, if it is there. If it owns its scope, its children go first."""

    kind: str
    name: str
    scope: str = ""
    #: The upstream's version of the deletion, if it has one.
    version: str = ""


class Forget(msgspec.Struct, frozen=True):
    """Drop the entity without saying that it was deleted."""

    kind: str
    name: str
    scope: str = ""


class Patch(msgspec.Struct, frozen=True):
    """Replace the value with `edit(value)`, if the entity is there. It stays with the feed that put it."""

    kind: str
    name: str
    edit: Callable[[Any], Any]
    scope: str = ""


class Bad(msgspec.Struct, frozen=True):
    """An item could not be decoded. Give as much of its key as is known: the sweep spares whatever it may be."""

    reason: str
    kind: str | None = None
    name: str | None = None
    scope: str | None = None


class Ignored(msgspec.Struct, frozen=True):
    """An item of no interest, such as one of an unknown kind. Each `what` is logged once."""

    what: str


Op: TypeAlias = Put | Remove | Forget | Patch | Bad | Ignored
