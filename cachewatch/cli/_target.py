"""Chooses a command's origin: its source flags, else a daemon, else Juju's current controller."""

import contextlib
from collections.abc import AsyncIterator

import attrs

from cachewatch.base import ConfigError, suggest
from cachewatch.daemon import SOURCE_TYPES, SourceFlags

from ._client import DaemonClient, NoAnswer, ServerFlags, server_flags
from ._errors import BadUsage, CommandError, ExitCode
from ._flags import flag_group, source_flags, time_flag
from ._origin import DaemonOrigin, Origin
from ._selector import JUJU_KINDS, Selector
from ._terminal import note

_POLL_INTERVAL = 1


@attrs.frozen
class Target:
    sources: SourceFlags
    server: ServerFlags
    #: The past moment to look at.
    at: str | None = None

    @contextlib.asynccontextmanager
    async def open(self, selector: Selector) -> AsyncIterator[Origin]:
        flags = self.sources
        if flags and self.server.server is not None:
            raise BadUsage(f"give either --server or {_first(flags)}, which reads without a daemon")
        if flags and self.at:
            raise BadUsage(f"--at asks a daemon's history, and {_first(flags)} reads the present without a daemon")
        if flags.keys() == {"via"}:
            flags = {"juju": [_current_controller("--via is given without --juju", selector)], **flags}
        if flags and selector.kinds and SOURCE_TYPES.keys().isdisjoint(flags):  # `get pods --context prod`
            flags = {"kubernetes": selector.kinds, **flags}
        if not flags:
            async with DaemonClient(self.server) as client:
                try:
                    await client.greet()
                except NoAnswer as error:
                    if client.named or self.at or not error.absent:
                        raise
                    flags = {"juju": [_current_controller(f"no daemon listens on {client.url}", selector)]}
                else:
                    yield await DaemonOrigin.of(client, self.at)
                    return
        from ._local import open_sources  # it loads the engine

        async with open_sources(flags, self._settings(selector)) as origin:
            yield origin

    def _settings(self, selector: Selector) -> dict[str, dict[str, object]]:
        """By source type: what keeps a source to the selection, and the credentials of an upstream."""
        files = {"token_file": self.server.token_file, "ca_cert_file": self.server.ca_cert_file}
        settings: dict[str, dict[str, object]] = {"upstream": {key: path for key, path in files.items() if path}}
        if selector.model:
            name = selector.model.rpartition(":")[2]
            settings["juju"] = settings["demo"] = {"models": [name], "poll_interval": _POLL_INTERVAL}
        settings["kubernetes"] = {"poll_interval": _POLL_INTERVAL}
        if selector.namespace:
            settings["kubernetes"]["namespaces"] = [selector.namespace]
        return settings


target_flags = flag_group("target", Target, server=server_flags, sources=source_flags)
_AT_FLAG = time_flag("--at", "As it was then, by a daemon's history")
#: For the commands that can look at the past.
dated_target_flags = flag_group("target", Target, at=_AT_FLAG, server=server_flags, sources=source_flags)


def _first(flags: SourceFlags) -> str:
    first = next(iter(flags))
    return SOURCE_TYPES[first].flag if first in SOURCE_TYPES else f"--{first}"


def _current_controller(absent: str, selector: Selector) -> str:
    from cachewatch.juju.api import data_directory, read_controller

    if selector.namespace or (selector.kinds and not selector.names_juju_kind and not selector.model):
        what = ",".join(selector.kinds) or "RESOURCE"
        advice = f"name one with --server, or read a cluster with --kube {what}"
        hints = (suggest(kind, JUJU_KINDS) for kind in selector.kinds if not selector.namespace)
        raise CommandError(f"{absent}; {advice}{next(filter(None, hints), '')}", ExitCode.UNREACHABLE)
    named = (selector.model or "").rpartition(":")[0] or selector.source
    try:
        name = read_controller(named, data_directory()).name
    except ConfigError as error:
        advice = "give --server or a source flag, or start `cachewatch serve --demo`"
        message = f"{absent}, and Juju has no controller to use ({error.problem}); {advice}"
        raise CommandError(message, ExitCode.UNREACHABLE) from error
    note(f'{absent}; using Juju\'s {"" if named else "current "}controller "{name}"')
    return name
