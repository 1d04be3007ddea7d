"""Finds a kind for each that a stream describes. The stream only picks among known ones: it can't name code to load."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypedDict

import msgspec

from cachewatch.cache import REDACTED, ConfigError, Hide, Kind, freeze

from ._codec import FormatError
from ._frames import KindFrame

#: Rebuilds a built-in kind from its name and details, or gives None for one that this release doesn't have.
Rebuild: TypeAlias = Callable[[str, Mapping[str, Any]], Kind[Any] | None]


class _PlainDetails(TypedDict, total=False):
    parent: str | None
    aliases: tuple[str, ...]


class PlainKind(Kind[Any]):
    """For a kind that we have no class for: its values pass through as read-only plain data."""

    def details(self) -> dict[str, Any]:
        return {"parent": self.parent, "aliases": tuple(sorted(self.names - {self.name}))}

    def encode(self, value: Any) -> Any:
        return value

    def decode(self, data: Any) -> Any:
        return data

    def admit(self, value: object) -> Any:
        return freeze(value)

    def redact(self, value: Any, hide: Hide) -> Any:
        """Its secrets were hidden upstream; this finds where."""

        def walk(name: str, item: Any) -> Any:
            if isinstance(item, dict):
                return {key: walk(key, inner) for key, inner in item.items()}
            if isinstance(item, list):
                return [walk(name, inner) for inner in item]
            return hide(name, item) if item == REDACTED else item

        return walk("", value)


class Catalog:
    def __init__(self, origins: Mapping[str, Rebuild], own_kinds: Iterable[Kind[Any]] = ()) -> None:
        self._origins = origins
        self._own = {kind.name: kind for kind in own_kinds}
        self._found: dict[tuple[str, str], tuple[KindFrame, Kind[Any]]] = {}

    def find(self, frame: KindFrame) -> Kind[Any]:
        """The same description gives the same kind, so that a new connection keeps the indexes."""
        key = (frame.source, frame.kind)
        if key not in self._found or self._found[key][0] != frame:
            details = {"parent": frame.parent, "aliases": frame.aliases} | frame.details
            self._found[key] = frame, self.rebuild(frame.kind, frame.origin, details)
        return self._found[key][1]

    def rebuild(self, name: str, origin: str, details: Mapping[str, Any]) -> Kind[Any]:
        try:
            kind = self._origins[origin](name, details) if origin in self._origins else self._own.get(name)
            return kind or PlainKind(name, dict, **msgspec.convert(details, _PlainDetails))
        except (ConfigError, LookupError, TypeError, ValueError, AttributeError) as error:
            raise FormatError(f"the description of kind {name!r:.80} is not valid: {error}") from error
