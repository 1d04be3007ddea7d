"""The source that follows another cachewatch."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Unpack

import msgspec
import trio

from cachewatch import net
from cachewatch._files import read_ca_file, read_tokens
from cachewatch.cache import ConfigError, Kind
from cachewatch.pipeline import Feed, FeedError, NeedsAttention, Sink, Source, SourceOptions, is_source_name

from ._catalog import Catalog, Rebuild
from ._codec import MSGPACK, FormatError, FrameTypes, MsgpackReader
from ._follower import LINK_NAME, Follower
from ._frames import STREAM_FRAMES

_TYPES = FrameTypes(STREAM_FRAMES)
_LONGEST_HEARTBEAT = 5.0
_CONNECT_TIMEOUT = 10.0


class Upstream(Source):
    """Follows the watch stream of the first of `url` that answers. Its sources appear here under their own names.

    `kinds` and `scope` narrow what is copied. `classes` lists your own `Kind`s, whose entities otherwise arrive as
    plain data. `prefix` is put before the names of the upstream's sources, where they would clash with others.
    """

    #: The built-in kinds, by origin. The top-level package fills it in.
    origins: ClassVar[Mapping[str, Rebuild]] = {}

    def __init__(
        self,
        url: str | Iterable[str] = "http://127.0.0.1:9470",
        *,
        name: str = "upstream",
        kinds: Iterable[str] = (),
        scope: str | None = None,
        classes: Iterable[Kind[Any]] = (),
        prefix: str = "",
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        ca_cert_file: str | os.PathLike[str] | None = None,
        **options: Unpack[SourceOptions],
    ) -> None:
        options.setdefault("idle_timeout", 30)
        options.setdefault("reveal", ["*"])  # the upstream has decided what may be seen
        super().__init__(name, **options)
        self.urls = _texts("url", [url] if isinstance(url, str) else url)
        self._kind_names = _texts("kinds", kinds)
        self._scope = scope
        self._prefix = prefix
        self._classes = tuple(classes)
        self._token = token
        self._token_file = None if token_file is None else Path(token_file)
        self._ca_cert_file = None if ca_cert_file is None else Path(ca_cert_file)
        self._check()
        self._catalog = Catalog(self.origins, self._classes)

    def _check(self) -> None:
        if not self.urls:
            raise ConfigError("url", "expected at least one")
        if not all(isinstance(kind, Kind) for kind in self._classes):
            raise ConfigError("classes", "expected a list of Kind objects")
        if self._prefix != "" and not is_source_name(self._prefix):
            raise ConfigError("prefix", f"expected the start of a source's name, got {self._prefix!r}")
        if self._token is not None and self._token_file is not None:
            raise ConfigError("token", "expected either token or token_file")
        if self._token is not None and not (
            self._token.isascii() and self._token.isprintable() and self._token.strip()
        ):
            raise ConfigError("token", "expected printable ASCII")
        for url in self.urls:
            self._client(url)

    def identity(self) -> str:
        return repr(("upstream", sorted(self.urls), sorted(self._kind_names), self._scope, self._prefix))

    def restore_kind(self, name: str, origin: str, details: Mapping[str, Any]) -> Kind[Any]:
        return self._catalog.rebuild(name, origin, details)

    def feeds(self) -> Sequence[Feed]:
        return [_LinkFeed(self)]

    def _client(self, url: str) -> net.HTTPClient:
        """Files are read for each connection, so a token or CA can be replaced while this runs."""
        tls = None if self._ca_cert_file is None else read_ca_file(self._ca_cert_file)
        token = read_tokens(self._token_file)[0] if self._token_file else self._token
        headers = {"Accept": MSGPACK, **({"Authorization": f"Bearer {token.strip()}"} if token else {})}
        try:
            if not url.startswith("unix:") and net.check_url(url).userinfo:
                raise ValueError("expected no user or password in it; use token_file")
            return net.HTTPClient(url, tls=tls, headers=headers)
        except ValueError as error:
            raise ConfigError("url", str(error)) from error

    async def _follow(self, url: str, sink: Sink) -> None:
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
            ):
                if response.status != 200:
                    raise _refusal(url, response.status, await response.read(65536))
                reader, follower = MsgpackReader(_TYPES), Follower(sink, self._catalog, self._prefix)
                while data := await response.receive():
                    await follower.take(reader.feed(data))
                    await trio.lowlevel.checkpoint()
        except ConfigError as error:
            raise NeedsAttention(str(error)) from error
        except net.NetworkError as error:
            raise (NeedsAttention if error.untrusted else FeedError)(str(error)) from error
        except FormatError as error:
            raise FeedError(f"{url} does not send a cachewatch stream: {error}") from error
        raise FeedError(f"{url} ended the stream")


class _LinkFeed(Feed):
    name = LINK_NAME

    def __init__(self, source: Upstream) -> None:
        self._source = source
        self._turn = 0
        self._not_before = dict.fromkeys(source.urls, -math.inf)

    async def watch(self, sink: Sink) -> None:
        """Take the addresses in turn. One that needs a person waits its time without holding up the others."""
        urls, now = self._source.urls, trio.current_time()
        in_turn = urls[self._turn :] + urls[: self._turn]
        url = min(in_turn, key=lambda url: max(self._not_before[url], now))
        self._turn = (urls.index(url) + 1) % len(urls)
        with sink.resting():
            await trio.sleep_until(self._not_before[url])
        try:
            await self._source._follow(url, sink)
        except NeedsAttention as error:
            if len(urls) == 1:
                raise
            self._not_before[url] = trio.current_time() + error.retry_after
            raise FeedError(str(error)) from error


def _refusal(url: str, status: int, body: bytes) -> FeedError:
    try:
        detail = f": {msgspec.json.decode(body)['error']['message']}"
    except (msgspec.DecodeError, LookupError, TypeError, ValueError, RecursionError):
        detail = ""
    hint = " (check the token)" if status == 401 else ""
    needs_a_person = 300 <= status < 500 and status not in (408, 429)
    return (NeedsAttention if needs_a_person else FeedError)(f"{url} answered {status}{detail}{hint}")


def _texts(setting: str, values: Iterable[str]) -> list[str]:
    listed = None if isinstance(values, str) or not isinstance(values, Iterable) else list(values)
    if listed is None or not all(isinstance(value, str) and value for value in listed):
        raise ConfigError(setting, f"expected a list of strings, got {values!r:.80}")
    return listed
