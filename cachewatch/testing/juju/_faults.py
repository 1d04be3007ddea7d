"""Scripted faults of the fake controller."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

import msgspec
import trio

from ._model import FakeModel
from ._state import Json, RpcError, Watcher

if TYPE_CHECKING:
    from ._controller import FakeJuju


METHODS = frozenset(
    {"Login", "RedirectInfo", "Ping", "WatchAllModels", "WatchAll", "Next", "Stop", "ControllerConfig"}
    | {"AllModels", "ListModels", "ModelInfo", "ModelGet", "FullStatus"}
)
STAGES = METHODS | {"connect", "handshake"}


class Fault:
    """A lasting fault. It ends with `clear()`, or with its `with` block. `hits` counts what ran into it."""

    def __init__(self, active: list["Fault"], effect: str, at: str, target: str | None, times: int | None) -> None:
        self.hits = 0
        self._active, self._effect, self._at, self._target, self._times = active, effect, at, target, times
        self._error = RpcError("")
        self._redirect_info: Json = {}
        self._cleared = trio.Event()
        self._was_hit = trio.Event()
        active.append(self)

    def clear(self) -> None:
        if self in self._active:
            self._active.remove(self)
        self._cleared.set()

    async def wait_for_hits(self, count: int = 1) -> None:
        while self.hits < count:
            await self._was_hit.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def _hit(self) -> None:
        self.hits += 1
        self._was_hit.set()
        self._was_hit = trio.Event()
        if self.hits == self._times:
            self.clear()


class Faults:
    """`FakeJuju.faults`. With `model`, a fault touches only connections to that model's URL."""

    def __init__(self, juju: "FakeJuju") -> None:
        self._juju = juju
        self._active: list[Fault] = []

    def outage(self, endpoint: str | None = None) -> Fault:
        """Reset every connection, present and future, on one endpoint or all."""
        if endpoint is not None and endpoint not in self._juju.endpoints:
            raise ValueError(f"{endpoint!r} is not one of {self._juju.endpoints}")
        for link in list(self._juju._links):
            if endpoint in (None, link.endpoint):
                link.reset()
        return Fault(self._active, "outage", "connect", endpoint, None)

    def drop_connections(self, model: FakeModel | None = None) -> None:
        """Reset the present connections; new ones work."""
        for link in list(self._juju._links):
            if model is None or link.model == model.uuid:
                link.reset()

    def silence_connections(self) -> None:
        """The present connections carry no more bytes, for ever, but stay open; new ones work."""
        for link in self._juju._links:
            link.silent = True

    def stall(self, at: str, model: FakeModel | None = None) -> Fault:
        """Withhold answers at "connect" (TLS), "handshake" (WebSocket) or a method such as "Login" or "Next"."""
        return Fault(self._active, "stall", _checked(at, STAGES), _uuid(model), None)

    def fail(
        self, method: str, error: str, code: str = "", *, model: FakeModel | None = None, times: int | None = None
    ) -> Fault:
        """Answer calls of a method with an error."""
        fault = Fault(self._active, "fail", _checked(method, METHODS), _uuid(model), times)
        fault._error = RpcError(error, code)
        return fault

    def upgrade_in_progress(self) -> Fault:
        """Drop connections. Those made meanwhile can ping and read status but never watch, even afterwards."""
        return self._restrict("upgrade in progress", None)

    def migration_in_progress(self, model: FakeModel) -> Fault:
        """Like `upgrade_in_progress`, for one model."""
        return self._restrict("model migration in progress", model)

    def redirect(self, to: "FakeJuju", model: FakeModel | None = None, *, inline: bool = True) -> Fault:
        """Send logins to another controller, named in `error-info` if `inline` and else by `RedirectInfo`."""
        info = {"servers": to._servers(), "ca-cert": to.ca_cert}
        details = info | {"controller-tag": f"controller-{to.uuid}", "controller-alias": to.name}
        fault = Fault(self._active, "fail", "Login", _uuid(model), None)
        message = "redirection to alternative server required"
        fault._error = RpcError(message, "redirection required", details if inline else None)
        fault._redirect_info = info
        self.drop_connections(model)
        return fault

    def stop_watchers(self, model: FakeModel | None = None) -> None:
        """The pending or next `Next` fails with "watcher was stopped"."""
        for watcher in self._watchers(model):
            watcher.stop()

    def forget_watchers(self, model: FakeModel | None = None) -> None:
        """The pending or next `Next` fails with "unknown watcher id"."""
        for watcher in self._watchers(model):
            watcher.stop(RpcError("unknown watcher id", "not found"))

    def send_deltas(self, *deltas: Any, model: FakeModel | None = None) -> None:
        """Add anything to the present watchers' next batch, leaving the state alone. Bytes go out as they are."""
        encoded = [delta if isinstance(delta, bytes) else msgspec.json.encode(delta) for delta in deltas]
        for watcher in self._watchers(model):
            watcher.inject(encoded)

    def expire_logins(self) -> None:
        """Invalidate the cookies of client files that were written without a password."""
        self._juju._cookies.clear()

    def clear(self) -> None:
        """End every lasting fault."""
        for fault in list(self._active):
            fault.clear()

    def _restrict(self, reason: str, model: FakeModel | None) -> Fault:
        fault = Fault(self._active, "restrict", "Login", _uuid(model), None)
        fault._error = RpcError(reason, reason)
        self.drop_connections(model)
        return fault

    def _watchers(self, model: FakeModel | None) -> Iterator[Watcher]:
        return (watcher for watcher in list(self._juju._state.watchers) if model is None or watcher.model == model.uuid)

    def _strike(self, effect: str, at: str, target: str | None) -> Fault | None:
        for fault in self._active:
            if fault._effect == effect and fault._at == at and fault._target in (None, target):
                fault._hit()
                return fault
        return None

    async def _pass(self, at: str, model: str | None) -> None:
        while fault := self._strike("stall", at, model):
            await fault._cleared.wait()


def _uuid(model: FakeModel | None) -> str | None:
    return model.uuid if model else None


def _checked(name: str, known: frozenset[str]) -> str:
    if name not in known:
        raise ValueError(f"{name!r} is not one of {', '.join(sorted(known))}")
    return name
