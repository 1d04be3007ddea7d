"""The sources that follow another cachewatch: live, gathered from its shards, or from a recording of its stream."""

from __future__ import annotations

import math
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, TextIO, Unpack

import msgspec
import trio

from cachewatch import net
from cachewatch.base import (
    ConfigError,
    FeedError,
    NeedsAttention,
    PathLike,
    Secret,
    Text,
    Texts,
    checked,
    describe_error,
    one_or_several,
    open_text,
    read_tokens,
    some_of,
)
from cachewatch.cache import Coverage, FeedState, Kind, Reading, Schema, Shard
from cachewatch.pipeline import Feed, Sink, Source, SourceOptions, attempt_of, is_source_name
from cachewatch.tasks import Signal, is_transient, open_background

from ._carried import LINK_NAME
from ._follower import Catalog, Follower, Rebuild
from ._frames import (
    MAX_FRAME_SIZE,
    MSGPACK,
    STREAM_FRAMES,
    Error,
    FeedFrame,
    FormatError,
    Frame,
    FrameTypes,
    MsgpackReader,
    Synced,
)

_DEFAULT_URL = "http://127.0.0.1:9470"
_TYPES = FrameTypes(STREAM_FRAMES)
_LONGEST_HEARTBEAT = 5.0
_CONNECT_TIMEOUT = 10.0
# It finds a damaged one too, or the file would be refused as if it were Juju's.
_HELLO = re.compile(r'[\s\[]*+(?:\{[^{\[]*)?"type"\s*:\s*"hello"')
_LINES_PER_SLICE = 500
_SLICE_SIZE = 1024 * 1024
_LONGEST_HELLO = 1000
_LINES_SEARCHED = 5  # one that is copied from a bug report may start with a remark or a Markdown fence
#: Seconds for which the first answer waits for a shard that has neither answered nor failed.
_SHARD_GRACE = 3.0
_REFUSAL_PAUSE = 1.0


class Upstream(Source):
    """Follows another cachewatch, whose sources appear here under their own names.

    `idle_timeout` is 30 s by default, and fits at least three heartbeats. `reveal` is `["*"]` by default, since the
    upstream has decided what may be seen; it can narrow that, for kinds that have a class.

    Args:
        url: An address, or several to fail over between when a connection fails. `unix:PATH` is a socket.
        name: The source's own name, which selects all the sources that it brings.
        kinds: Copy only these kinds.
        scope: Copy only this model or namespace. A read of another is refused.
        classes: Your own `Kind`s, whose entities otherwise arrive as read-only plain data.
        prefix: Put before the names of the upstream's sources, where they would clash with others. Each `--upstream`
            after the first gets `upstream-N.`.
        token: The token to send.
        token_file: A file with the token, read for each connection.
        ca_cert_file: The CA to trust, read for each connection.
        shards: In place of `url`: the address, or addresses, of each shard. They become one source again.
    """

    #: The built-in kinds, by origin. The top-level package fills it in.
    origins: ClassVar[Mapping[str, Rebuild]] = {}

    @checked
    def __init__(
        self,
        url: Text | Texts = _DEFAULT_URL,
        *,
        name: str = "upstream",
        kinds: Iterable[Text] = (),
        scope: str | None = None,
        classes: Iterable[Kind[Any]] = (),
        prefix: str = "",
        token: Secret | None = None,
        token_file: PathLike | None = None,
        ca_cert_file: PathLike | None = None,
        shards: Iterable[Text | Texts] = (),
        **options: Unpack[SourceOptions],
    ) -> None:
        options.setdefault("idle_timeout", 30)
        options.setdefault("reveal", ["*"])  # the upstream has decided what may be seen
        super().__init__(name, **options)
        self._shards: list[list[str]] = [one_or_several(each) for each in shards]
        self.urls = [address for each in self._shards for address in each] or one_or_several(url)
        if self._shards and url != _DEFAULT_URL:
            raise ConfigError("shards", "expected either url or shards")
        if self._shards and scope is not None:
            raise ConfigError("scope", "one scope is in one shard; give that shard as url")
        self._kind_names = list(kinds)
        self._scope = scope
        self._prefix = _checked_prefix(prefix)
        self._token = token
        self._token_file = None if token_file is None else Path(token_file)
        self._ca_cert_file = None if ca_cert_file is None else Path(ca_cert_file)
        classes = tuple(classes)
        if not all(isinstance(kind, Kind) for kind in classes):
            raise ConfigError("classes", "expected a list of Kind objects")
        if token is not None and token_file is not None:
            raise ConfigError("token", "expected either token or token_file")
        if token is not None and not (token.isascii() and token.isprintable() and token.strip()):
            raise ConfigError("token", "expected printable ASCII")
        for each in self.urls:
            self._client(each)
        self._catalog = Catalog(self.origins, classes)
        self.__classes__ = classes  # for history, which is read while the upstream is down too
        self._followed = ""

    def identity(self) -> str:
        urls = sorted(self.urls)
        return repr(("upstream", self._shards or urls, sorted(self._kind_names), self._scope, self._prefix))

    def restore_kind(self, name: str, origin: str, details: Mapping[str, Any]) -> Kind[Any]:
        return self._catalog.rebuild(name, origin, details)

    def feeds(self) -> Sequence[Feed]:
        if not self._shards:
            return [_LinkFeed(self.urls, self._follow)]
        gathering = Gathering(len(self._shards))
        links = [_LinkFeed(urls, partial(self._follow, gathering=gathering)) for urls in self._shards]
        for number, link in enumerate(links, 1):
            link.name, link.kinds, link.required = f"(link {number})", (), False  # reads depend on its mirrors
        return [gathering, *links]

    async def fetch_schema(self, source: str, kind: Kind[Any]) -> Schema | None:
        parameters = {"source": source.removeprefix(self._prefix)}
        async with self._client(self._followed) as client:
            answer = await client.request("GET", f"/v1/schemas/{kind.name}", params=parameters)
        if answer.status not in (200, 404):  # an older release has no such route
            raise _refusal(self._followed, answer.status, answer.body)
        return msgspec.json.decode(answer.body, type=Schema) if answer.status == 200 else None

    def _client(self, url: str) -> net.HTTPClient:
        """Files are read for each connection, so a token or CA can be replaced while this runs."""
        tls = None if self._ca_cert_file is None else net.read_ca_file(self._ca_cert_file)
        token = read_tokens(self._token_file)[0] if self._token_file else self._token
        headers = {"Accept": MSGPACK, **({"Authorization": f"Bearer {token.strip()}"} if token else {})}
        try:
            if not url.startswith("unix:") and net.check_url(url).userinfo:
                raise ValueError("expected no user or password in it; use token_file")
            return net.HTTPClient(url, tls=tls, headers=headers)
        except ValueError as error:
            raise ConfigError("url", str(error)) from error

    async def _follow(self, url: str, sink: Sink, gathering: Gathering | None = None) -> None:
        admit = partial(gathering.admit, sink, url) if gathering else None
        if gathering:
            gathering.begin(sink)
        parameters = {
            "kind": self._kind_names,
            "scope": self._scope,
            "since": sink.version,
            "packed": list(self.origins),
            "heartbeat": f"{max(0.05, min(sink.idle_timeout / 3, _LONGEST_HEARTBEAT)):.3f}",
        }
        timeout = min(sink.idle_timeout, _CONNECT_TIMEOUT)
        try:
            async with (
                self._client(url) as client,
                client.stream("GET", "/v1/watch", params=parameters, timeout=timeout) as response,
                open_background() as nursery,
            ):
                if response.status != 200:
                    raise _refusal(url, response.status, await response.read(65536))
                nursery.start_soon(self._pass_on_requests, url, sink)
                asked = Coverage(within=(self._scope,) if self._scope else ())
                reader, follower = MsgpackReader(_TYPES), Follower(sink, self._catalog, self._prefix, asked, admit)
                while data := await response.receive():
                    self._followed = url
                    await follower.take(reader.feed(data))
                    if gathering and follower.synced:
                        gathering.note(sink, live=True)
                    await trio.lowlevel.checkpoint()
        except ConfigError as error:
            raise NeedsAttention(str(error)) from error
        except net.NetworkError as error:
            raise (NeedsAttention if error.untrusted else FeedError)(str(error)) from error
        except FormatError as error:
            raise FeedError(f"{url} does not send a cachewatch stream: {error}") from error
        finally:
            if gathering:
                gathering.note(sink, live=False)
        raise FeedError(f"{url} ended the stream")

    async def _pass_on_requests(self, url: str, sink: Sink) -> None:
        """The readings come back in the stream, after the changes that they made."""
        link = attempt_of(sink)
        while True:
            asked = await link.requests.take_all(partial(_brings, link.feed))
            wanted = [(source.removeprefix(self._prefix), scope) for source, scope in asked]
            try:
                async with self._client(url) as client:
                    answer = await client.request("POST", "/v1/readings", json=wanted, timeout=_CONNECT_TIMEOUT)
                if answer.status != 202:
                    raise _refusal(url, answer.status, answer.body)
            except (ConfigError, FeedError, net.NetworkError) as error:
                for name, scope in asked:
                    if (source := link.feed.carries.get(name)) is not None:
                        await link.note_reading(Reading(source, scope, trio.current_time(), str(error)))


def _brings(link: FeedState, name: str, scope: str) -> bool:
    source = link.carries.get(name)
    return source is not None and any(feed.link is link and feed.may_share(scope) for feed in source.feeds_near(scope))


def _checked_prefix(prefix: str) -> str:
    if prefix != "" and not is_source_name(prefix):
        raise ConfigError("prefix", f"expected the start of a source's name, got {prefix!r}")
    return prefix


class _LinkFeed(Feed):
    name = LINK_NAME

    def __init__(self, urls: list[str], follow: Callable[[str, Sink], Awaitable[None]]) -> None:
        self._urls = urls
        self._follow = follow
        self._turn = 0
        self._not_before = dict.fromkeys(urls, -math.inf)

    async def watch(self, sink: Sink) -> None:
        """Take the addresses in turn. One that needs a person waits its time without holding up the others."""
        urls, now = self._urls, trio.current_time()
        in_turn = urls[self._turn :] + urls[: self._turn]
        url = min(in_turn, key=lambda url: max(self._not_before[url], now))
        self._turn = (urls.index(url) + 1) % len(urls)
        with sink.resting():
            await trio.sleep_until(self._not_before[url])
        try:
            await self._follow(url, sink)
        except NeedsAttention as error:
            if len(urls) == 1:
                raise
            self._not_before[url] = trio.current_time() + error.retry_after
            raise FeedError(str(error)) from error


class Gathering(Feed):
    """The carrier of the sources. It is live while any shard is, so one shard's failure is that shard's alone."""

    name = LINK_NAME
    idle_timeout = math.inf

    def __init__(self, links: int) -> None:
        self._links = links
        self._claims: dict[FeedState, tuple[str, Mapping[str, Shard]]] = {}
        self._live: set[FeedState] = set()
        self._tried: set[FeedState] = set()
        self._news = Signal()

    async def watch(self, sink: Sink) -> None:
        while not self._live:
            await self._news.wait()
        with trio.move_on_after(_SHARD_GRACE):
            while len(self._tried) < self._links:
                await self._news.wait()
        while self._live and any(link not in self._tried for link in self._claims):  # snapshots are under way
            await self._news.wait()
        await sink.snapshot(())
        while self._live:
            await self._news.wait()
        raise FeedError("no shard answers")

    def begin(self, sink: Sink) -> None:
        """Only now is all that the link's last attempt sent applied, so only now may another take its shard."""
        self._claims.pop(attempt_of(sink).feed, None)

    def admit(self, sink: Sink, url: str, shards: Mapping[str, Shard]) -> None:
        """Of two that don't fit together, the one that connected first stays."""
        if not shards:
            raise FeedError(f"{url} is not a shard: none of its sources has `shard`", retry_after=_REFUSAL_PAUSE)
        for other_url, claimed in self._claims.values():
            for source in shards.keys() & claimed.keys():
                own, other = shards[source], claimed[source]
                if not own.fits_beside(other):
                    why = "they overlap" if own == other else "they disagree on the count"
                    problem = f"{url} has shard {own} of {source}, and {other_url} has {other}: {why}"
                    raise FeedError(problem, retry_after=_REFUSAL_PAUSE)
        self._claims[attempt_of(sink).feed] = url, shards

    def note(self, sink: Sink, *, live: bool) -> None:
        link = attempt_of(sink).feed
        if link in self._tried and live == (link in self._live):
            return
        self._tried.add(link)
        if live:
            self._live.add(link)
        else:
            self._live.discard(link)
        self._news.set()


def _refusal(url: str, status: int, body: bytes) -> FeedError:
    try:
        detail = f": {msgspec.json.decode(body)['error']['message']}"
    except (msgspec.DecodeError, LookupError, TypeError, ValueError, RecursionError):
        detail = ""
    hint = " (check the token)" if status == 401 else ""
    needs_a_person = status >= 300 and not is_transient(status)
    return (NeedsAttention if needs_a_person else FeedError)(f"{url} answered {status}{detail}{hint}")


def is_recording(path: Path) -> bool:
    try:
        if not path.is_file():  # looking into a pipe would take its data
            return False
        with open_text(path) as file:
            return any(_HELLO.match(file.readline(_LONGEST_HELLO)) for _ in range(_LINES_SEARCHED))
    except OSError:
        return False


class Recording(Source):
    """Plays the file at once, and then stays as the recording ends. Its sources keep their names.

    Args:
        prefix: For a recording: put before the names of its sources.
    """

    origins: ClassVar[Mapping[str, Rebuild]] = {}
    warm_start = False

    @checked
    def __init__(
        self, path: PathLike, *, name: str = "recording", prefix: str = "", **options: Unpack[SourceOptions]
    ) -> None:
        options.setdefault("reveal", ["*"])  # it was redacted as it was recorded
        super().__init__(name, **options)
        self._path, self._prefix = Path(path), _checked_prefix(prefix)

    def feeds(self) -> Sequence[Feed]:
        playback = _Playback(self._path, Catalog(self.origins), self._prefix)
        return [playback, _Ending(playback)]


class _Ending(Feed):
    """Holds the gate until the whole file is played, so that the first read does not find some moment in it."""

    name = "(playback)"
    kinds = ()
    idle_timeout = math.inf

    def __init__(self, playback: _Playback) -> None:
        self._playback = playback

    async def watch(self, sink: Sink) -> None:
        await self._playback.tried.wait()
        if self._playback.failure is not None:
            raise NeedsAttention(self._playback.failure)
        await sink.snapshot(())
        await trio.sleep_forever()


class _Playback(Feed):
    name = LINK_NAME
    idle_timeout = math.inf

    def __init__(self, path: Path, catalog: Catalog, prefix: str) -> None:
        self._path, self._catalog, self._prefix = path, catalog, prefix
        self.tried = trio.Event()
        self.failure: str | None = None

    async def watch(self, sink: Sink) -> None:
        try:
            await self._play(sink)
            self.failure = None
        except Exception as error:
            self.failure = describe_error(error)
            raise
        finally:
            self.tried.set()
        await trio.sleep_forever()

    async def _play(self, sink: Sink) -> None:
        follower, bad_lines = Follower(sink, self._catalog, self._prefix), list[int]()
        try:
            with open_text(self._path) as file:
                frames = _frames(file, bad_lines)
                while chunk := await trio.to_thread.run_sync(_slice, frames):
                    await follower.take(chunk)
            if not follower.synced:
                raise FormatError("the recording ends before its snapshot does")
        except (OSError, FormatError) as error:
            unread = f" (these lines are not one frame each: {some_of(map(str, bad_lines))})" if bad_lines else ""
            raise NeedsAttention(f"{self._path}: {error}{unread}") from error
        await sink.send(())  # a recorder that was killed may have left its last batch open
        sink.warn(f"{self._path}: skipped unreadable lines: {some_of(map(str, bad_lines))}" if bad_lines else None)
        await sink.flush()


def _slice(frames: Iterator[tuple[Frame, int]]) -> list[Frame]:
    taken, total = [], 0
    for frame, size in islice(frames, _LINES_PER_SLICE):
        taken.append(frame)
        if (total := total + size) >= _SLICE_SIZE:
            break
    return taken


def _frames(file: TextIO, bad_lines: list[int]) -> Iterator[tuple[Frame, int]]:
    """Each with the length of its line."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_FRAME_SIZE), ""), 1):
        try:
            frame = None if line.isspace() else _TYPES.from_json(line)
        except FormatError:
            bad_lines.append(number)
            continue
        # A wait acts only on polls and readings that were made after it began, and none will be.
        for feed in frame.feeds if isinstance(frame, Synced) else [frame] if isinstance(frame, FeedFrame) else ():
            feed.polled, feed.coverage = False, msgspec.structs.replace(feed.coverage, on_request=False)
        if frame is not None and not isinstance(frame, Error):  # that only says why the recorder stopped
            yield frame, len(line)
