"""A watcher's queue: a snapshot first, then the latest state of each entity that has changed."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Generic, TypeVar

from cachewatch.tasks import Signal

from ._envelope import Refusal

V = TypeVar("V")

#: Clients look for these words, and then watch again.
STOPPED = "watcher was stopped"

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

# The kind, the verb and the entity.
Delta = tuple[str, bytes, V]


class AllWatcher(Generic[V]):
    """An AllWatcher (one model) or AllModelWatcher (`model` is None). An entity is encoded only as it is sent."""

    def __init__(self, model: str | None) -> None:
        self.model = model
        self.started = False
        self.error: Refusal | None = None
        self.waiting = 0  # calls of `Next`
        self._first: Iterable[Delta[V]] | None = None
        # Per entity: whether the client has seen it, the verb and the latest state.
        self._pending: dict[tuple[str, str, str], tuple[bool, bytes, V]] = {}
        self._wake = Signal()

    def encode(self, kind: str, entity: V) -> bytes:
        raise NotImplementedError

    def begin(self, first: Iterable[Delta[V]]) -> None:
        self.started, self._first, self._pending = True, first, {}
        self._wake.set()

    def note(self, model: str, kind: str, name: str, verb: bytes, entity: V, existed: bool) -> None:
        earlier = self._pending.pop((model, kind, name), None)
        seen = earlier[0] if earlier else existed
        if seen or verb == b"change":
            self._pending[model, kind, name] = (seen, verb, entity)
            self._wake.set()

    def stop(self, error: Refusal | None = None) -> None:
        self.error = self.error or error or Refusal(STOPPED)
        self._wake.set()

    def has_news(self) -> bool:
        return bool(self._first is not None or self.error or self._pending)

    async def wait(self) -> None:
        self.waiting += 1
        try:
            while not self.has_news():
                await self._wake.wait()
        finally:
            self.waiting -= 1

    def take(self, extra: Iterable[bytes] = ()) -> Iterator[bytes]:
        """The response to a `Next` call, in pieces. `extra` are whole deltas to end it with."""
        if self.error:
            raise self.error
        changes = ((key[1], verb, entity) for key, (_, verb, entity) in self._pending.items())
        deltas = chain(self._first or (), changes)
        self._first, self._pending = None, {}
        encoded = (b"%b%b]" % (_OPENINGS[kind, verb], self.encode(kind, entity)) for kind, verb, entity in deltas)
        return _listed(chain(encoded, extra))


def _listed(deltas: Iterable[bytes]) -> Iterator[bytes]:
    yield b'{"deltas":['
    for position, delta in enumerate(deltas):
        if position:
            yield b","
        yield delta
    yield b"]}"
