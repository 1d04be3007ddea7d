"""Chooses what a command reads from: its source flags, else a daemon, else Juju's current controller."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import quote

import attrs

from cachewatch._replicas import UpstreamSource
from cachewatch.base import ConfigError, NotReady, suggest
from cachewatch.daemon import SOURCE_TYPES, sources_from_flags
from cachewatch.replication import Recording

from ._client import DaemonClient, Refused, Unreachable
from ._errors import CommandError, ExitCode
from ._flags import SourceFlags
from ._local import LocalReading, open_local
from ._options import JUJU_KINDS
from ._origin import PAGE_SIZE, REPLICA_NAME, Document, Reading, nearest_model
from ._selector import Selector, one_kind
from ._server_flags import ServerFlags
from ._terminal import Progress, note

_POLL_INTERVAL = 1


@attrs.frozen
class Target:
    sources: SourceFlags
    daemon: ServerFlags

    @contextlib.asynccontextmanager
    async def open(self, selector: Selector) -> AsyncIterator[Reading]:
        flags = self.sources
        if flags and self.daemon.server is not None:
            flag = SOURCE_TYPES[next(iter(flags))].flag
            raise CommandError(f"give either --server or {flag}, which reads without a daemon", ExitCode.BAD_USAGE)
        if not flags:
            async with DaemonClient(self.daemon) as client:
                try:
                    await client.greet()
                except Unreachable as error:
                    if client.named or not error.absent:
                        raise
                    flags = {"juju": [_current_controller(client.url, selector)]}
                else:
                    yield RemoteReading(client)
                    return
        async with contextlib.AsyncExitStack() as stack:
            configured = sources_from_flags(flags, extra=self._settings(selector))
            sources = [await stack.enter_async_context(each.open()) for each in configured]
            yield LocalReading(
                await stack.enter_async_context(open_local(sources)),
                files=[each.name for each in configured if each.type == "file"],
                replays=all(isinstance(source, Recording) for source in sources),
            )

    def _settings(self, selector: Selector) -> dict[str, dict[str, object]]:
        """By source type: what keeps a source to the selection, and the credentials of an upstream."""
        files = {"token_file": self.daemon.token_file, "ca_cert_file": self.daemon.ca_cert_file}
        settings: dict[str, dict[str, object]] = {"upstream": {key: path for key, path in files.items() if path}}
        if selector.model:
            name = selector.model.rpartition(":")[2]
            settings["juju"] = settings["demo"] = {"models": [name], "poll_interval": _POLL_INTERVAL}
        if selector.namespace:
            settings["kubernetes"] = {"namespaces": [selector.namespace]}
        return settings


def _current_controller(url: str, selector: Selector) -> str:
    from cachewatch.juju.api import data_directory, read_controller

    absent = f"no daemon listens on {url}"
    if selector.namespace or (selector.kinds and not selector.names_juju_kind and not selector.model):
        what = ",".join(selector.kinds) or "RESOURCE"
        advice = f"name one with --server, or read a cluster with --kube {what}"
        raise CommandError(f"{absent}; {advice}{_juju_kind_hint(selector)}", ExitCode.UNREACHABLE)
    named = (selector.model or "").rpartition(":")[0] or selector.source
    try:
        name = read_controller(named, data_directory()).name
    except ConfigError as error:
        advice = "give --server or a source flag, or start `cachewatch serve --demo`"
        message = f"{absent}, and Juju has no controller to use ({error.problem}); {advice}"
        raise CommandError(message, ExitCode.UNREACHABLE) from error
    note(f'{absent}; using Juju\'s {"" if named else "current "}controller "{name}"')
    return name


def _juju_kind_hint(selector: Selector) -> str:
    return next(filter(None, (suggest(kind, JUJU_KINDS) for kind in selector.kinds if not selector.namespace)), "")


_LINK_IDLE_TIMEOUT = 10
#: Selects nothing, so that the daemon checks a query without running it.
_NO_NAME = " "


class RemoteReading(Reading):
    retry_interval = 0.25

    def __init__(self, client: DaemonClient) -> None:
        self._client = client

    async def page(self, selector: Selector, after: Any = None) -> Document:
        parameters = {**selector.parameters(), "limit": PAGE_SIZE, "continue": after}
        return await self._get(f"/v1/entities/{quote(one_kind(selector), safe='')}", **parameters)

    async def sources(self) -> list[Document]:
        return list((await self._get("/v1/sources"))["items"])

    async def summaries(self, source: str | None) -> Document:
        return await self._get("/v1/summaries", source=source)

    async def model_hint(self, model: str) -> str:
        try:
            page = await self.page(Selector(kinds=("model",)))
        except (Refused, NotReady):
            return ""
        return nearest_model(model, [item["scope_name"] for item in page["items"]])

    @contextlib.asynccontextmanager
    async def cached(self, selector: Selector, progress: Progress) -> AsyncIterator[LocalReading]:
        await self.when_ready(functools.partial(self._check, selector), progress)
        kinds = selector.kinds
        if kinds and (selector.model or selector.names_juju_kind):
            with contextlib.suppress(Refused, NotReady):
                await self._check(Selector(kinds=("model",)))
                kinds = (*kinds, "model")  # they give the scopes their names
        client = self._client
        source = UpstreamSource(
            client.url,
            name=REPLICA_NAME,
            kinds=dict.fromkeys(kinds),
            scope=selector.scope,
            token=client.token,
            ca_cert_file=client.ca_cert_file,
            idle_timeout=_LINK_IDLE_TIMEOUT,
        )
        async with open_local([source]) as cache:
            yield LocalReading(cache, origin=self)

    async def _check(self, selector: Selector) -> None:
        with _as_not_ready():
            nothing = attrs.evolve(selector, name=_NO_NAME)
            await self._client.check("/v1/watch", kind=list(selector.kinds), **nothing.parameters())

    async def _get(self, path: str, **parameters: Any) -> Document:
        with _as_not_ready():
            answer = await self._client.get(path, **parameters)
        if not isinstance(answer, dict) or not isinstance(answer.get("items"), list):
            raise Refused(f"{self._client.url} does not answer as a cachewatch daemon does", 200, "")
        return answer


@contextlib.contextmanager
def _as_not_ready() -> Iterator[None]:
    try:
        yield
    except Refused as error:
        if error.code == "not_ready":
            raise NotReady(str(error)) from error
        raise
