"""A watcher's queue: a snapshot first, then the latest state of each entity that has changed."""

from collections.abc import Callable, Iterable

import msgspec
import trio

from ._envelope import Refusal
from ._release import Release

ID_FIELDS = {
    "model": "model-uuid",
    "application": "name",
    "unit": "name",
    "machine": "id",
    "relation": "key",
    "charm": "charm-url",
    "branch": "id",
    "annotation": "tag",
    "remoteApplication": "name",
    "applicationOffer": "offer-name",
    "action": "id",
    "block": "id",
}
_OPENINGS = {
    (kind, verb): b'["%b","%b",' % (kind.encode(), verb) for kind in ID_FIELDS for verb in (b"change", b"remove")
}

# Revision of the last modification, kind, and the entity as JSON.
Row = tuple[int, str, bytes]
# The rows of one model or of all, oldest first.
Snapshot = Callable[[str | None], Iterable[Row]]


class AllWatcher:
    """An AllWatcher (one model) or AllModelWatcher (`model` is None). It is among `audience` until it stops."""

    def __init__(
        self, audience: set["AllWatcher"], snapshot: Snapshot, model: str | None, release: Release, *, offers: bool
    ) -> None:
        self.model = model
        self.started = False
        self.error: Refusal | None = None
        self._audience, self._snapshot = audience, snapshot
        self._release = release
        self._adapted = release.kinds_to_adapt(not release.has_base)
        self._hidden = "" if offers else "applicationOffer"
        # Per entity: whether the client has seen it, the verb and the latest state.
        self._pending: dict[tuple[str, str, str], tuple[bool, bytes, bytes]] = {}
        self._injected: list[bytes] = []
        self._wake = trio.Event()
        self._waiting = 0
        audience.add(self)

    @property
    def idle(self) -> bool:
        return self._waiting > 0 and not self._has_news()

    def note(self, model: str, kind: str, name: str, verb: bytes, encoded: bytes, existed: bool) -> None:
        if not self.started or self.model not in (None, model) or kind == self._hidden:
            return
        earlier = self._pending.pop((model, kind, name), None)
        seen = earlier[0] if earlier else existed
        if seen or verb == b"change":
            self._pending[model, kind, name] = (seen, verb, encoded)
            self._wake.set()

    def inject(self, deltas: Iterable[bytes]) -> None:
        self._injected.extend(deltas)
        self._wake.set()

    def stop(self, error: Refusal | None = None) -> None:
        self.error = self.error or error or Refusal("watcher was stopped")
        self._audience.discard(self)
        self._wake.set()

    async def wait(self) -> None:
        self._waiting += 1
        try:
            while not self._has_news():
                if self._wake.is_set():
                    self._wake = trio.Event()
                await self._wake.wait()
        finally:
            self._waiting -= 1

    def take(self) -> list[bytes]:
        """The response to a `Next` call, in pieces, so that a snapshot is copied once."""
        if self.error:
            raise self.error
        if self.started:
            deltas = ((key[1], verb, encoded) for key, (_, verb, encoded) in self._pending.items())
        else:
            deltas = (
                (kind, b"change", encoded) for _, kind, encoded in self._snapshot(self.model) if kind != self._hidden
            )
        pieces: list[bytes] = []
        for kind, verb, encoded in deltas:
            pieces += (b",", _OPENINGS[kind, verb], self._adapt(kind, encoded), b"]")
        for delta in self._injected:
            pieces += (b",", delta)
        pieces[:1] = [b'{"deltas":[']
        pieces.append(b"]}")
        self.started, self._pending, self._injected = True, {}, []
        return pieces

    def _has_news(self) -> bool:
        return bool(not self.started or self.error or self._pending or self._injected)

    def _adapt(self, kind: str, encoded: bytes) -> bytes:
        if kind in self._adapted:
            return msgspec.json.encode(self._release.adapt(kind, msgspec.json.decode(encoded)))
        return encoded
