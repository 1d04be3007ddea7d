"""What history keeps, where and for how long."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from cachewatch.base import (
    BadQuery,
    ConfigError,
    Duration,
    PathLike,
    Size,
    Text,
    check_size,
    checked,
    parse_duration,
    split_patterns,
)
from cachewatch.cache import Kind
from cachewatch.cache.fields import parse_path

_LEAST_SIZE = 1024 * 1024
# The API server changes these whenever anything else changes.
_BOOKKEEPING = ("metadata.resourceVersion", "metadata.managedFields")


class History:
    """Keep every change, so that the past can be asked about. Give it to `open_cache` as `history`.

    Args:
        retention: How long changes are kept.
        max_size: The most that the file may take, at least 1MiB. The oldest changes go first.
        kinds: Patterns for the kinds to keep, by any of their names; one that starts with `!` leaves kinds out, as in
            `["!leases", "!events"]`. Without any other, all the rest are kept.
        ignore: Field paths, each as `PATH` or `KIND:PATH`, such as `nodes:status.conditions.lastHeartbeatTime`. A
            change to these alone is not kept, and their past is unknown.
        directory: Where `history.db` is kept, if not in the state directory.
    """

    @checked
    def __init__(
        self,
        *,
        retention: Duration = "7d",
        max_size: Size = "1GiB",
        kinds: Iterable[Text] = (),
        ignore: Iterable[Text] = (),
        directory: PathLike | None = None,
    ) -> None:
        self.__rules__ = Rules(retention, max_size, kinds, ignore, directory)


class Rules:
    def __init__(
        self,
        retention: object,
        max_size: object,
        kinds: Iterable[str],
        ignore: Iterable[str],
        directory: PathLike | None,
    ) -> None:
        self.retention = parse_duration(retention)
        self.max_size = check_size(max_size)
        if self.max_size < _LEAST_SIZE:
            raise ConfigError("max_size", f"expected at least 1MiB, got {max_size!r}")
        self.directory = directory
        self._wanted, self._unwanted = split_patterns([pattern.strip().lower() for pattern in kinds])
        self._ignored = tuple(map(_kind_and_path, ignore))

    def keeps(self, kind: Kind[Any]) -> bool:
        """What names a scope is kept unless it is left out by name: without it, no model could be found."""
        return (kind.owns_scope or _matches(kind, self._wanted)) and not _matches(kind, self._unwanted)

    def ignored(self, kind: Kind[Any]) -> tuple[str, ...]:
        paths = [path for name, path in self._ignored if _matches(kind, [name]) and not kind.check_index(path)]
        return (*paths, *_BOOKKEEPING) if paths and kind.origin == "kubernetes" else tuple(paths)

    def unused(self, kinds: list[Kind[Any]]) -> list[str]:
        """The settings that apply to none of these kinds."""
        names = [name for name in self._wanted + self._unwanted if not any(_matches(kind, [name]) for kind in kinds)]
        used = {path for kind in kinds for path in self.ignored(kind)}
        return names + [path for _, path in self._ignored if path not in used]


def _matches(kind: Kind[Any], patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns for name in kind.names)


def _kind_and_path(text: str) -> tuple[str, str]:
    kind, colon, path = text.partition(":")
    if not colon or any(sign in kind for sign in "[\"'/"):  # that colon is the path's own
        kind, path = "*", text
    try:
        parsed = parse_path(path := path.strip(), "ignore")
    except BadQuery as error:
        raise ConfigError("ignore", error.problem) from None
    if not parsed.head or not parsed.is_named:
        raise ConfigError("ignore", f"expected a path that names each field on its way, got {path!r:.80}")
    return kind.strip().lower(), path
