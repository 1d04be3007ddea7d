"""Chooses what a command reads from: its source flags, else a daemon, else Juju's current controller."""

import contextlib
from collections.abc import AsyncIterator

import attrs

from cachewatch.base import ConfigError, suggest
from cachewatch.daemon import SOURCE_TYPES, sources_from_flags
from cachewatch.replication import Recording

from .._client import DaemonClient, Unreachable
from .._exit import CommandError, ExitCode
from .._flags import SourceFlags
from .._server_flags import ServerFlags
from .._terminal import note
from .local import LocalReading, open_local
from .options import JUJU_KINDS
from .reading import Reading
from .remote import RemoteReading
from .selector import Selector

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
