"""Keys, the ops that deltas translate to, and the changes that readers are told of."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias, TypeVar

import attrs
import msgspec

V = TypeVar("V")


if TYPE_CHECKING:  # a default, so that a bare `Key` passes strict checks
    import typing_extensions

    Of = typing_extensions.TypeVar("Of", default=Any)
else:
    Of = TypeVar("Of")


class Key(NamedTuple, Generic[Of]):
    """Where an entity stands. In a reconciler, write `key: Key[Pod]` to have `context.get(key)` typed.

    Attributes:
        source: The name of its source.
        kind: The name of its kind.
        scope: A model's UUID, a namespace, or empty.
        name: Its name, which is unique within the other three.
    """

    source: str
    kind: str
    scope: str
    name: str

    def __str__(self) -> str:
        return f"{self.source}:{self.kind}:{self.scope}:{self.name}"


@attrs.frozen
class Added(Generic[V]):
    """The entity appeared, or entered the watch's filter.

    Attributes:
        key: Which entity it is.
        value: Its value.
        revision: The cache's revision after this change.
        time: The Unix time at which the primary saw it. None at a watch's start, or if a replica's resync found it.
    """

    key: Key
    value: V
    revision: int
    time: float | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)


@attrs.frozen
class Updated(Generic[V]):
    """The entity's value went from `old` to `new`.

    Attributes:
        key: Which entity it is.
        old: The value before.
        new: The value after.
        revision: The cache's revision after this change.
        time: The Unix time at which the primary saw it. None at a watch's start, or if a replica's resync found it.
    """

    key: Key
    old: V
    new: V
    revision: int
    time: float | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)

    @property
    def value(self) -> V:
        """The new value, under the name that every change has."""
        return self.new


@attrs.frozen
class Removed(Generic[V]):
    """The entity is gone upstream, or left the watch's filter.

    Attributes:
        key: Which entity it was.
        value: Its last value.
        revision: The cache's revision after this change.
        time: The Unix time at which the primary saw it. None at a watch's start, or if a replica's resync found it.
        version: The upstream's version of the deletion, if it gave one.
    """

    key: Key
    value: V
    revision: int
    time: float | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)
    version: str = attrs.field(default="", kw_only=True, eq=False, repr=False)


@attrs.frozen
class Forgotten(Generic[V]):
    """The entity left the cache because no feed can see it any more. It may well still exist.

    Attributes:
        key: Which entity it is.
        value: The last value that was seen.
        revision: The cache's revision after this change.
        time: The Unix time at which the primary saw it. None at a watch's start, or if a replica's resync found it.
    """

    key: Key
    value: V
    revision: int
    time: float | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)


Change: TypeAlias = Added[V] | Updated[V] | Removed[V] | Forgotten[V]
"""What a watch gives. Each has a `key`, a `value` and a `revision`."""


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
        return attrs.evolve(change, old=unpacked(change.old), new=unpacked(change.new))
    return change


def old_value(change: Change[V]) -> V | None:
    return change.old if isinstance(change, Updated) else None if isinstance(change, Added) else change.value


class Put(msgspec.Struct, frozen=True, gc=False):
    """Add the entity, or replace its value.

    Attributes:
        kind: The name of its kind.
        name: Its name.
        value: An instance of the kind's class.
        scope: Its scope, if the kind has them.
    """

    kind: str
    name: str
    value: Any
    scope: str = ""


class Remove(msgspec.Struct, frozen=True):
    """Remove the entity, if it is there. If it owns its scope, its children go first.

    Attributes:
        kind: The name of its kind.
        name: Its name.
        scope: Its scope, if the kind has them.
        version: The upstream's version of the deletion, if it has one. It is passed on in `Removed`.
    """

    kind: str
    name: str
    scope: str = ""
    version: str = ""


class Forget(msgspec.Struct, frozen=True):
    """Drop the entity without saying that it was deleted."""

    kind: str
    name: str
    scope: str = ""


class Patch(msgspec.Struct, frozen=True, gc=False):
    """Replace the value with `edit(value)`, if the entity is there. It stays with the feed that put it."""

    kind: str
    name: str
    edit: Callable[[Any], Any]
    scope: str = ""


class Patches(msgspec.Struct, frozen=True):
    """A `Patch` for each name, as one op. It is for our own feeds, which may edit every entity at once."""

    kind: str
    scope: str
    edits: dict[str, Callable[[Any], Any]]


class Bad(msgspec.Struct, frozen=True):
    """An item could not be decoded. Give as much of its key as is known: the sweep spares whatever it may be.

    Waits don't take that for gone. It stands until the next snapshot, or a `Put` or `Remove` that can only be of the
    same entity.

    Attributes:
        reason: What is wrong with it, for the feed's health.
        kind: The name of its kind, if that is known.
        name: Its name, if that is known.
        scope: Its scope, if that is known.
    """

    reason: str
    kind: str | None = None
    name: str | None = None
    scope: str | None = None


class Ignored(msgspec.Struct, frozen=True):
    """An item of no interest, such as one of an unknown kind.

    Attributes:
        what: What sort of item it is. Each text is logged once.
    """

    what: str


Op: TypeAlias = Put | Remove | Forget | Patch | Bad | Ignored
