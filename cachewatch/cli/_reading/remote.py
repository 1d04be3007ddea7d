"""Reading from a daemon. Only a command that follows changes copies anything, and then only its kinds and scope."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import quote

import attrs

from cachewatch._replicas import UpstreamSource
from cachewatch.base import NotReady

from .._client import DaemonClient, Refused
from .._terminal import Progress
from .local import LocalReading, open_local
from .reading import PAGE_SIZE, REPLICA_NAME, Document, Reading, nearest_model
from .selector import Selector, one_kind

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
