"""The source protocol: what to write to add an upstream."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from cachewatch.base import ConfigError, Duration, checked, parse_duration
from cachewatch.cache import Kind, Op

if TYPE_CHECKING:
    from ._sink import Sink

#: What one delta means: an op, a list of them, or None if it is of no interest.
Translation: TypeAlias = Op | list[Op] | None

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@+-]{0,127}")


class SourceOptions(TypedDict, total=False):
    """The settings that every source takes."""

    required: bool
    idle_timeout: Duration
    restart_min: Duration
    restart_max: Duration
    reveal: Iterable[str]


class Feed:
    """One stream of a source: the unit of restart, of mark and sweep, and of health.

    The attributes say what the feed covers, so that a read knows which feeds it depends on.
    """

    name: str = "main"
    #: Names of the kinds that it reports. None: all those of its source. Empty: it only patches.
    kinds: Collection[str] | None = None
    #: The one scope that it reports, or None for any; and what people call that scope.
    scope: str | None = None
    scope_name: str | None = None
    #: Whether it holds the gate and readiness. None: yes, unless another feed discovered it.
    required: bool | None = None
    #: Its snapshots are routine, so it stays live during them.
    polled: bool = False
    #: It finds other feeds with `Sink.discovered`.
    discovers: bool = False
    #: Seconds, in place of the source's. `math.inf` is for a feed with no connection to lose.
    idle_timeout: float | None = None
    #: Fingerprints a raw delta, such as `hash` of its bytes. A snapshot then skips `translate` for deltas that the
    #: cache already holds, so give it only if equal deltas translate to the same single `Put`.
    digest: Callable[[Any], Hashable] | None = None

    async def watch(self, sink: Sink) -> None:
        """Send a snapshot, then changes, for as long as possible. It is called again whenever it raises or returns."""
        raise NotImplementedError

    def translate(self, delta: Any) -> Translation:
        """Say what a delta means, without I/O. By default a delta is an op already."""
        translation: Translation = delta
        return translation


class Source:
    """One configured upstream. Set `kinds`, then override `watch` and `translate`; or `feeds`, for several streams."""

    #: Parents before their children.
    kinds: Sequence[Kind[Any]] = ()
    #: Whether its entities are saved in the state directory, and restored from it.
    warm_start: bool = True
    # The environment variables that hold its credentials, which the commands of jobs are not given.
    _secret_variables: tuple[str, ...] = ()

    @checked
    def __init__(
        self,
        name: str,
        *,
        required: bool = True,
        idle_timeout: Duration = 90,
        restart_min: Duration = 0.01,
        restart_max: Duration = 1,
        reveal: Iterable[str] = (),
    ) -> None:
        if not is_source_name(name):
            raise ConfigError("name", f"expected up to 128 letters, digits, '.', '_', '@', '+' and '-', got {name!r}")
        self.name = name
        self.required = required
        self.reveal = tuple(reveal)
        self.idle_timeout = parse_duration(idle_timeout)
        self.restart_min = parse_duration(restart_min)
        self.restart_max = parse_duration(restart_max)
        if self.restart_max < self.restart_min:
            raise ConfigError("restart_max", f"expected at least restart_min ({restart_min}), got {restart_max}")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    async def watch(self, sink: Sink) -> None:
        """As `Feed.watch`, for a source with one feed."""
        raise NotImplementedError

    def translate(self, delta: Any) -> Translation:
        """As `Feed.translate`, for a source with one feed."""
        translation: Translation = delta
        return translation

    def feeds(self) -> Sequence[Feed]:
        """The feeds to start with. It is called once each time that the source is started, and does no I/O."""
        if type(self).watch is Source.watch:
            raise ConfigError(f"source {self.name}", "expected it to define watch() or feeds()")
        return [_OnlyFeed(self)]

    def identity(self) -> str:
        """The settings that decide which data this source gives, without secrets.

        What was saved or cached under another identity is not resumed.
        """
        return f"{type(self).__module__}.{type(self).__qualname__}"

    def restore_kind(self, name: str, origin: str, details: Mapping[str, Any]) -> Kind[Any] | None:
        """For a warm start: the kind that was saved under this name. Override it if feeds `declare` kinds."""
        return next((kind for kind in self.kinds if kind.name == name), None)

    async def aclose(self) -> None:
        """Release what the feeds shared. It is called after the last of them has stopped."""


class _OnlyFeed(Feed):
    def __init__(self, source: Source) -> None:
        self._source = source

    async def watch(self, sink: Sink) -> None:
        await self._source.watch(sink)

    def translate(self, delta: Any) -> Translation:
        return self._source.translate(delta)


def is_source_name(name: object) -> bool:
    return isinstance(name, str) and _NAME.fullmatch(name) is not None


def check_sources(sources: Sequence[Source]) -> None:
    """Refuse what could not be started."""
    if not sources:
        raise ConfigError("sources", "expected at least one")
    for source in sources:
        if not isinstance(source, Source):
            raise ConfigError("sources", f"expected Source objects, got {source!r:.80}")
        if not hasattr(source, "restart_max"):
            raise ConfigError(type(source).__name__, "expected its __init__ to call super().__init__(name)")
        if not all(isinstance(kind, Kind) for kind in source.kinds):
            raise ConfigError(f"source {source.name}", "expected kinds to be a list of Kind objects")
        check_unique(f"source {source.name}", "kinds", [kind.name for kind in source.kinds])
        for kind in source.kinds:
            for name, index in kind.indexes.items():
                if problem := kind.check_index(index):
                    raise ConfigError(f"index {name} of kind {kind.name}", problem)
    check_unique("sources", "sources", [source.name for source in sources])


def check_feeds(source: str, feeds: Sequence[Feed], taken_names: Iterable[str] = ()) -> None:
    """A read that did not know of a feed that it depends on would answer "absent" for "not ready"."""
    for feed in feeds:
        if not isinstance(feed, Feed):
            raise ConfigError(f"source {source}", f"expected Feed objects, got {feed!r:.80}")
        kinds, timeout = feed.kinds or (), feed.idle_timeout
        for attribute, expected, valid in (
            ("name", "text", isinstance(feed.name, str)),
            ("kinds", "a list of names", not isinstance(kinds, str) and all(isinstance(k, str) for k in kinds)),
            ("scope", "text", isinstance(feed.scope, str | None)),
            ("idle_timeout", "seconds", timeout is None or (isinstance(timeout, int | float) and timeout > 0)),
        ):
            if not valid:
                problem = f"expected {expected}, got {getattr(feed, attribute)!r:.80}"
                raise ConfigError(f"{attribute} of feed {source}/{feed.name}", problem)
    check_unique(f"source {source}", "feeds", [*taken_names, *(feed.name for feed in feeds)])


def check_unique(setting: str, what: str, names: Iterable[str]) -> None:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise ConfigError(setting, f'two {what} are named "{name}"')
        seen.add(name)
