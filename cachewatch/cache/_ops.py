"""What a delta translates to. These are structs because one is made per entity."""

from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec


class Put(msgspec.Struct, frozen=True):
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
