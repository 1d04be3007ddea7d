"""The source protocol: what to write to add an upstream, and the sink that it writes to."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias, TypedDict

import trio

from cachewatch.base import ConfigError, Duration, NeedsAttention, checked, parse_duration
from cachewatch.cache import EVERYTHING, Coverage, Kind, Op, Schema, Steps, Writer

from ._controller import Call, Deltas, FeedRun, Flush, Resumed, SnapshotEnd, SnapshotStart, ToTranslator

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

    Attributes:
        name: Unique within its source.
        kinds: Names of the kinds that it reports. None: all those of its source. Empty: it only patches.
        scope: The one scope that it reports, or None for any.
        scope_name: What people call that scope.
        required: Whether it holds the gate and readiness. None: yes, unless another feed discovered it.
        polled: Its snapshots are routine, so it stays live during them.
        discovers: It finds other feeds with `Sink.discovered`.
        coverage: What else it leaves out, in place of the source's.
        idle_timeout: Seconds, in place of the source's. `math.inf` is for a feed with no connection to lose.
        digest: Fingerprints a raw delta, such as `hash` of its bytes. A snapshot then skips `translate` for deltas that
            the cache already holds, so give it only if equal deltas translate to the same single `Put`.
    """

    name: str = "main"
    kinds: Collection[str] | None = None
    scope: str | None = None
    scope_name: str | None = None
    required: bool | None = None
    polled: bool = False
    discovers: bool = False
    coverage: Coverage | None = None
    idle_timeout: float | None = None
    digest: Callable[[Any], Hashable] | None = None

    async def watch(self, sink: Sink) -> None:
        """Send a snapshot, then changes, for as long as possible. It is called again whenever it raises or returns."""
        raise NotImplementedError

    def translate(self, delta: Any) -> Translation:
        """Say what a delta means, without I/O. By default a delta is an op already."""
        translation: Translation = delta
        return translation


class Source:
    """One configured upstream. Set `kinds`, then override `watch` and `translate`; or `feeds`, for several streams.

    Attributes:
        name: It appears in keys, metrics and logs.
        kinds: The kinds that it reports, parents before their children.
        warm_start: Whether its entities are saved in the state directory, and restored from it.
        coverage: What its feeds leave out on purpose. Reads and waits take that as unknown.

    Args:
        required: Whether readiness and fleet-wide reads wait for it.
        idle_timeout: A connection that is silent for this long is restarted.
        restart_min: The first delay before a failed feed is restarted. Each failure doubles it.
        restart_max: The longest such delay.
        reveal: Shell-style patterns of the secret keys to serve unredacted.
    """

    kinds: Sequence[Kind[Any]] = ()
    warm_start: bool = True
    coverage: Coverage = EVERYTHING
    # The environment variables that hold its credentials, which the commands of jobs are not given.
    __secret_variables__: tuple[str, ...] = ()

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

    async def fetch_schema(self, source: str, kind: Kind[Any]) -> Schema | None:
        """The upstream's schema for a kind of this source, or of one that it carries, if it has one."""
        return None

    async def aclose(self) -> None:
        """Release what the feeds shared. It is called after the last of them has stopped."""


class Sink:
    """One attempt of one feed. Start with a snapshot, or with `resume`; then `send` each batch of changes.

    The attempt fails if the upstream is silent for `idle_timeout`. Every batch counts as contact, and so does `alive`.

    Attributes:
        idle_timeout: Seconds of silence after which the attempt fails. Ping well within it.
        version: The last version given to this sink or an earlier one, perhaps before a warm start. None: take a
            snapshot.
    """

    def __init__(
        self,
        writer: Writer,
        run: FeedRun,
        channel: trio.MemorySendChannel[ToTranslator],
        idle_timeout: float,
        set_feeds: Callable[[Sequence[Feed]], Steps],
    ) -> None:
        self._writer = writer
        self._run = run
        self._set_feeds = set_feeds
        self._channel = channel
        self._deadline = run.attempt
        self._resting = 0
        self._started = False
        self._snapshot_asked_at: float | None = None
        self._last_contact = trio.current_time()
        self.idle_timeout = idle_timeout
        self.version = run.state.version
        self._arm()

    async def snapshot(self, deltas: Iterable[Any], *, version: str | None = None) -> None:
        """Send the complete state as one batch. Entities of this feed that it leaves out are removed."""
        await self.begin_snapshot()
        await self.send(deltas)
        await self.end_snapshot(version=version)

    async def begin_snapshot(self) -> None:
        """Start a snapshot of several batches. Call it before asking the upstream: it spaces out snapshots."""
        self._pace()
        self._started, self.version = True, None
        await self._post(SnapshotStart())
        with self.resting():
            await trio.sleep_until(self._run.next_snapshot_at)
        self._snapshot_asked_at = trio.current_time()

    async def end_snapshot(self, *, version: str | None = None, sweep: bool = True) -> None:
        """Say that the snapshot is complete, and wait until it is applied.

        With `sweep=False`, its batches held only the differences from the last snapshot that this sink completed.
        """
        if self._snapshot_asked_at is None:
            raise NeedsAttention("the source called end_snapshot() without begin_snapshot()")
        self.alive()
        self.version = version
        await self._post(SnapshotEnd(version, self._snapshot_asked_at, sweep))
        await self.flush()
        self._last_contact = trio.current_time()  # applying is part of what a snapshot takes
        self._pace()

    async def resume(self) -> None:
        """Say that the upstream goes on from `version` without a gap. The feed is live again, with no snapshot."""
        if self.version is None:
            raise NeedsAttention("the source called resume() with no version to resume from")
        self._started = True
        self.alive()
        await self._post(Resumed())

    async def send(self, deltas: Iterable[Any], *, version: str | None = None) -> None:
        """Send one upstream batch, after which the upstream can resume from `version`.

        The batch is read later, a slice at a time, so don't change it. It may be a generator; if that raises, the
        attempt fails with its error. A feed that has a `version` may send its backlog before `resume`, and stays stale.
        """
        if not self._started and self.version is None:
            raise NeedsAttention("the source called send() before a snapshot or resume()")
        self.alive()
        if self._snapshot_asked_at is None:
            self.version = version
        await self._post(Deltas(deltas, self.version))

    async def flush(self) -> None:
        """Wait until everything sent so far is applied."""
        flush = Flush()
        await self._post(flush)
        with self.resting():
            await flush.done.wait()

    async def discovered(self, feeds: Sequence[Feed]) -> None:
        """Give the complete list of the feeds that this one has found. Never give part of it, as after an error.

        A feed whose name and coverage are unchanged keeps running, and the new object is dropped. Omitted feeds
        stop, and their entities go once any feeds that cover them have synced.
        """
        own = self._run.state
        others = [feed.name for feed in own.source.feeds.values() if feed.parent != own.name]
        check_feeds(own.source.name, feeds, others)
        await self._post(Call(partial(self._set_feeds, list(feeds))))

    async def declare(self, kind: Kind[Any]) -> None:
        """Add a kind that was learnt from the upstream."""

        def declare() -> None:
            self._writer.state.declare(self._run.state.source, kind)

        await self._post(Call(declare))

    async def cover(self, coverage: Coverage) -> None:
        """Replace the feed's `coverage` by what was learnt from the upstream."""
        await self._post(Call(partial(self._writer.state.set_coverage, self._run.state, coverage)))

    def alive(self) -> None:
        """Say that the upstream has answered, as to a ping."""
        self._last_contact = trio.current_time()
        self._run.state.last_contact = time.time()
        self._arm()

    def warn(self, problem: str | None) -> None:
        """Show a problem that leaves the data live in the feed's health, or clear it."""
        self._run.state.warning = problem

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Suspend the idle deadline while nothing is expected of the upstream, as between two polls."""
        self._resting += 1
        self._arm()
        try:
            yield
        finally:
            self._resting -= 1
            self._arm()

    def _arm(self) -> None:
        self._deadline.deadline = math.inf if self._resting else trio.current_time() + self.idle_timeout

    def _pace(self) -> None:
        """End the snapshot under way, whole or cut: the next one waits as long as this one took."""
        if self._snapshot_asked_at is not None:
            took = max(0.0, self._last_contact - self._snapshot_asked_at)
            self._run.next_snapshot_at = trio.current_time() + took
            self._snapshot_asked_at = None

    async def _post(self, message: ToTranslator) -> None:
        """It gives up its turn only once the channel is full, which spares a lone event a round of the scheduler."""
        await trio.lowlevel.checkpoint_if_cancelled()
        try:
            self._channel.send_nowait(message)
        except trio.WouldBlock:
            with self.resting():  # it is we who are slow, not the upstream
                await self._channel.send(message)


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
