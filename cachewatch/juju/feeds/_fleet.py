"""What the feeds of one running source share: its settings, the list of models, and turns at the controller."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence

import attrs
import trio

from cachewatch.base import FeedError
from cachewatch.juju.model import ModelRef, Pool
from cachewatch.pipeline import Sink

#: Attempts a second by all the failing feeds of single models together, unless routine polls make more.
_RETRY_RATE = 50


@attrs.frozen(kw_only=True)
class Plan:
    source_name: str
    mode: str
    patterns: tuple[str, ...] | None
    poll_interval: float
    poll_concurrency: int
    status_interval: float | None
    max_message_size: int
    idle_timeout: float


async def rest(sink: Sink) -> None:
    """Wait until cancelled, with nothing expected of the upstream."""
    with sink.resting():
        await trio.sleep_forever()


class Fleet:
    def __init__(self, plan: Plan, visible: list[str]) -> None:
        self.plan = plan
        self._visible = visible
        self.pool = Pool()
        self.models: dict[str, ModelRef] = {}
        self.changed = trio.Event()
        """Set, and replaced, when `models` changes or a watcher has synced."""
        self.refused: set[str] = set()
        """Watch calls that this release of the controller lists a facade for, but does not serve."""
        self.login_outdated = False
        """A feed was refused something that the discovery's login had promised."""
        self._synced: set[str | None] = set()
        self._turns = trio.Semaphore(plan.poll_concurrency)
        # Models that hang must not take every turn from those that answer.
        self._retry_turns = trio.Semaphore(max(1, plan.poll_concurrency // 2))

    def set_models(self, models: Sequence[ModelRef]) -> list[str]:
        """Keep those that the patterns ask for, and return the patterns that matched none."""
        self._visible[:] = [ref.full_name for ref in models]
        patterns = self.plan.patterns
        chosen = {ref.uuid: ref for ref in models if patterns is None or any(map(ref.matches, patterns))}
        if chosen != self.models:
            self.models = chosen
            self._synced &= {None, *chosen}
            self._announce()
        return [pattern for pattern in patterns or () if not any(ref.matches(pattern) for ref in chosen.values())]

    def note_synced(self, model_uuid: str | None) -> None:
        """Say that the watcher of a model, or of all, has delivered its snapshot."""
        self._synced.add(model_uuid)
        self._announce()

    def watched_models(self) -> list[str]:
        return [uuid for uuid in self.models if None in self._synced or uuid in self._synced]

    @contextlib.asynccontextmanager
    async def turn(self, *, retry: bool, meanwhile: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
        """Hold one of the `poll_concurrency` turns. `meanwhile` runs for as long as there is none to be had."""
        with contextlib.ExitStack() as held:
            for turns in (self._retry_turns, self._turns) if retry else (self._turns,):
                try:
                    turns.acquire_nowait()
                    held.callback(turns.release)
                except trio.WouldBlock:
                    async with trio.open_nursery() as nursery:
                        nursery.start_soon(meanwhile)
                        await turns.acquire()
                        held.callback(turns.release)
                        nursery.cancel_scope.cancel()
            yield

    @contextlib.contextmanager
    def paced(self) -> Iterator[None]:
        """Space out a model's failed attempts by the size of the fleet: each feed's backoff knows only of itself."""
        try:
            yield
        except FeedError as error:
            pause = min(len(self.models) / _RETRY_RATE, self.plan.poll_interval, 30)
            error.retry_after = max(error.retry_after, pause)
            raise

    def _announce(self) -> None:
        self.changed.set()
        self.changed = trio.Event()
