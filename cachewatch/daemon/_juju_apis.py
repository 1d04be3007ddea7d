"""The read-only Juju controllers that `api_listen` asks for, kept in step with the config."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import trio

from cachewatch import server
from cachewatch.base import suggest
from cachewatch.reading import Reader
from cachewatch.server import Route

from ._setting import Setting
from ._sources import ConfiguredSource
from ._state_dir import default_state_dir

log = logging.getLogger("cachewatch.daemon")


class JujuAPIs:
    def __init__(self, nursery: trio.Nursery, cache: Reader, settings: server.Settings, state_dir: Path | None) -> None:
        self._nursery, self._cache, self._settings = nursery, cache, settings
        self._state_dir = state_dir or default_state_dir()
        self._running: dict[str, _Running] = {}
        self.route = Route("GET", "/v1/sources/{source}/juju-api", self._details)

    @contextlib.asynccontextmanager
    async def changing_to(self, addresses: Mapping[str, Setting]) -> AsyncIterator[None]:
        """Serve these sources. If that or the block fails, those of before are served again."""
        before = {name: running.address for name, running in self._running.items()}
        for address in addresses.values():  # by the tokens in force, which only a restart changes
            _check(address, self._settings)
        try:
            await self.serve(addresses)
            yield
        except Exception:
            await self.serve(before)
            raise

    async def serve(self, addresses: Mapping[str, Setting]) -> None:
        for name, running in list(self._running.items()):  # first, since an address may pass to another source
            if addresses.get(name) != running.address:
                del self._running[name]
                running.scope.cancel()
                await running.closed.wait()
        for name, address in addresses.items():
            if name not in self._running:
                self._running[name] = running = await self._nursery.start(self._hold, name, address)
                log.info("%s is served as a read-only Juju controller on %s", name, running.api.endpoint)

    async def _hold(self, name: str, address: Setting, task_status: trio.TaskStatus[_Running]) -> None:
        closed = trio.Event()
        opening = server.serve_juju_api(self._cache, name, address.raw, address.key, self._settings, self._state_dir)
        with trio.CancelScope() as scope, address.blamed():
            async with opening as api:
                task_status.started(_Running(address, api, scope, closed))
                await trio.sleep_forever()
        closed.set()

    async def _details(self, request: server.Request) -> server.Response:
        """A replica's source and the one that it brings are two names for one controller."""
        name = request.arguments["source"]
        known = {each: running.api.details() for each, running in self._running.items()}
        known = {details["name"]: details for details in known.values()} | known
        if name not in known:
            hint = suggest(name, known) or "; set api_listen in its table of the config file"
            raise server.HTTPError(404, "not_found", f'no source "{name:.200}" is served as a Juju controller{hint}')
        return server.json_response(known[name] | {"name": name})


class _Running(NamedTuple):
    address: Setting
    api: server.JujuAPI
    scope: trio.CancelScope
    closed: trio.Event


def _check(address: Setting, settings: server.Settings) -> None:
    with address.blamed():
        server.juju_address(address.raw, address.key, settings)


def api_addresses(sources: Iterable[ConfiguredSource], settings: server.Settings) -> dict[str, Setting]:
    """By the name of the source that each serves."""
    found: dict[str, Setting] = {}
    taken = {settings.listen, settings.probe_listen}
    for source in sources:
        for name, address in source.api_listen.items():
            _check(address, settings)
            if name in found:
                address.fail(f"{name} already has an address")
            if address.raw in taken and not address.raw.endswith(":0"):
                address.fail(f"{address.raw} is already in use in this config")
            found[name] = address
            taken.add(address.raw)
    return found
