"""The faults that a test can give the fake controller."""

from collections.abc import Iterator
from typing import Any, Protocol

import msgspec

from cachewatch.juju.protocol import Refusal, redirected

from ._links import Link, Pipe
from ._model import FakeModel
from ._state import ActiveFault, FakeWatcher, Fault, State

_METHODS = frozenset(
    {"Login", "RedirectInfo", "Ping", "WatchAllModels", "WatchAll", "Next", "Stop", "ControllerConfig"}
    | {"AllModels", "ListModels", "ModelInfo", "ModelGet", "FullStatus"}
    | {"GetModelConstraints", "Get", "CharmConfig", "GetConfig", "GetConstraints"}
)
_STAGES = _METHODS | {"connect", "handshake"}


class Controller(Protocol):
    """A `FakeJuju`, as its faults see it."""

    name: str
    uuid: str
    ca_cert: str
    endpoints: list[str]
    faults: "Faults"


class Faults:
    """`FakeJuju.faults`. With `model`, a fault touches only connections to that model's URL."""

    def __init__(self, juju: "Controller", state: State, links: set[Link | Pipe]) -> None:
        self._juju, self._state, self._links, self._active = juju, state, links, state.faults

    def outage(self, endpoint: str | None = None) -> Fault:
        """Reset every connection, present and future, on one endpoint or all."""
        if endpoint is not None and endpoint not in self._juju.endpoints:
            raise ValueError(f"{endpoint!r} is not one of {self._juju.endpoints}")
        for link in list(self._links):
            if endpoint in (None, link.endpoint):
                link.reset()
        return ActiveFault(self._active, "outage", "connect", endpoint)

    def drop_connections(self, model: FakeModel | None = None) -> None:
        """Reset the present connections; new ones work."""
        for link in list(self._links):
            if model is None or link.model == model.uuid:
                link.reset()

    def silence_connections(self) -> None:
        """The present connections carry no more bytes, for ever, but stay open; new ones work."""
        for link in self._links:
            link.silent = True

    def stall(self, at: str, model: FakeModel | None = None) -> Fault:
        """Withhold answers at "connect" (TLS), "handshake" (WebSocket) or a method such as "Login" or "Next"."""
        return ActiveFault(self._active, "stall", _checked(at, _STAGES), _uuid(model))

    def fail(
        self, method: str, error: str, code: str = "", *, model: FakeModel | None = None, times: int | None = None
    ) -> Fault:
        """Answer calls of a method with an error."""
        fault = ActiveFault(self._active, "fail", _checked(method, _METHODS), _uuid(model), Refusal(error, code))
        fault.times = times
        return fault

    def upgrade_in_progress(self) -> Fault:
        """Drop connections. Those made meanwhile can ping and read status but never watch, even afterwards."""
        return self._restrict("upgrade in progress", None)

    def migration_in_progress(self, model: FakeModel) -> Fault:
        """Like `upgrade_in_progress`, for one model."""
        return self._restrict("model migration in progress", model)

    def redirect(self, to: "Controller", model: FakeModel | None = None, *, inline: bool = True) -> Fault:
        """Send logins to another controller, named in `error-info` if `inline` and else by `RedirectInfo`."""
        other: Faults = to.faults
        details = other._state.whereabouts(to.uuid, to.name, to.ca_cert)
        error = redirected(details if inline else None)
        fault = ActiveFault(self._active, "fail", "Login", _uuid(model), error)
        fault.redirect_info = {key: details[key] for key in ("servers", "ca-cert")}
        self.drop_connections(model)
        return fault

    def stop_watchers(self, model: FakeModel | None = None) -> None:
        """The pending or next `Next` fails with "watcher was stopped"."""
        for watcher in self._watchers(model):
            watcher.stop()

    def forget_watchers(self, model: FakeModel | None = None) -> None:
        """The pending or next `Next` fails with "unknown watcher id"."""
        for watcher in self._watchers(model):
            watcher.stop(Refusal("unknown watcher id", "not found"))

    def send_deltas(self, *deltas: Any, model: FakeModel | None = None) -> None:
        """Add anything to the present watchers' next batch, leaving the state alone. Bytes go out as they are."""
        encoded = [delta if isinstance(delta, bytes) else msgspec.json.encode(delta) for delta in deltas]
        for watcher in self._watchers(model):
            watcher.inject(encoded)

    def expire_logins(self) -> None:
        """Invalidate the cookies of client files that were written without a password."""
        self._state.cookies.clear()

    def clear(self) -> None:
        """End every lasting fault."""
        for fault in list(self._active):
            fault.clear()

    def _restrict(self, reason: str, model: FakeModel | None) -> Fault:
        self.drop_connections(model)
        return ActiveFault(self._active, "restrict", "Login", _uuid(model), Refusal(reason, reason))

    def _watchers(self, model: FakeModel | None) -> Iterator[FakeWatcher]:
        return (watcher for watcher in list(self._state.watchers) if model is None or watcher.model == model.uuid)


def _uuid(model: FakeModel | None) -> str | None:
    return model.uuid if model else None


def _checked(name: str, known: frozenset[str]) -> str:
    if name not in known:
        raise ValueError(f"{name!r} is not one of {', '.join(sorted(known))}")
    return name
