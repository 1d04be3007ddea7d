"""A ready-made source that a program pushes batches into."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn, Unpack

import attrs
import trio

from cachewatch.base import Closed, FeedError, NotReady, SourceStopped
from cachewatch.cache import Kind

from ._source import Feed, Sink, Source, SourceOptions, Translation
from ._watcher import attempt_of


@attrs.define
class _Request:
    act: Callable[[Sink], Awaitable[None]]
    needs_snapshot: bool = False
    done: trio.Event = attrs.Factory(trio.Event)
    error: Exception | None = None


async def _raise(error: Exception, sink: Sink) -> NoReturn:
    raise error


class PushSource(Source):
    """Takes batches of ops, or of anything that `translate` turns into ops. Each call returns once it is applied.

    It has no idle deadline unless `idle_timeout` is given; then push at least that often, if only an empty batch.
    """

    def __init__(
        self,
        name: str,
        kinds: Sequence[Kind[Any]],
        *,
        translate: Callable[[Any], Translation] | None = None,
        **options: Unpack[SourceOptions],
    ) -> None:
        options.setdefault("idle_timeout", math.inf)
        super().__init__(name, **options)
        self.kinds = tuple(kinds)
        self._translate = translate
        self._send, self._receive = trio.open_memory_channel[_Request](0)

    async def snapshot(self, batch: Iterable[Any]) -> None:
        """Give the complete state: whatever it leaves out is removed. It must come first, and after every failure."""
        await self._ask(_Request(lambda sink: sink.snapshot(batch)))

    async def push(self, batch: Iterable[Any]) -> None:
        """Apply changes. Raises `NotReady`, having applied nothing, if a snapshot is due."""
        await self._ask(_Request(lambda sink: sink.send(batch), needs_snapshot=True))

    async def fail(self, reason: str) -> None:
        """Say that the upstream is lost. The data is stale until the next snapshot."""
        await self._submit(_Request(partial(_raise, FeedError(reason))))
        await self._submit(_Request(Sink.flush))  # taken by the next attempt, so the failure is applied by then

    async def stop(self, reason: str = "the source was stopped") -> None:
        """End the cache, with `SourceStopped`."""
        await self._submit(_Request(partial(_raise, SourceStopped(reason))))

    def translate(self, delta: Any) -> Translation:
        return super().translate(delta) if self._translate is None else self._translate(delta)

    async def watch(self, sink: Sink) -> None:
        synced = False
        while True:
            synced |= await self._serve(sink, await self._receive.receive(), synced)

    async def aclose(self) -> None:
        self._receive.close()

    def feeds(self) -> Sequence[Feed]:
        if not self._receive.statistics().open_receive_channels:  # it has served an earlier cache
            self._send, self._receive = trio.open_memory_channel[_Request](0)
        return super().feeds()

    async def _serve(self, sink: Sink, request: _Request, synced: bool) -> bool:
        """Carry out a request, and say whether it was a snapshot."""
        try:
            if request.needs_snapshot and not synced:
                request.error = NotReady(f"source {self.name} needs a snapshot first, and again after each failure")
                return False
            await request.act(sink)
            await sink.flush()
            return request.act is not Sink.flush
        except BaseException:
            cause = attempt_of(sink).broken_batch
            request.error = cause or Closed(f"source {self.name} stopped before the batch was applied")
            raise
        finally:
            request.done.set()

    async def _submit(self, request: _Request) -> None:
        try:
            await self._send.send(request)
        except trio.BrokenResourceError:
            raise Closed("the cache is closed") from None
        await request.done.wait()

    async def _ask(self, request: _Request) -> None:
        await self._submit(request)
        if request.error is not None:
            raise request.error
