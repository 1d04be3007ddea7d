"""Serves one cache's changes to any number of readers, from one log."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import trio

from cachewatch.cache import Query
from cachewatch.pipeline import Engine
from cachewatch.reading import LOG_SIZE, ChangeLog
from cachewatch.tasks import Turns, wake_in_passes

from ._describe import Redactor
from ._encoder import Encoder
from ._sharing import Encodings, Snapshots
from ._stream import Send, Stream

_ENTRY_ENCODINGS = 16 * 2**20
# Waking a reader and writing to its socket costs far more than a change does. So the more readers there are, the
# longer changes gather between two rounds of writes.
_REST_PER_READER = 0.00015
_LONGEST_REST = 0.05


class Publisher:
    """A route with a protocol of its own reads `log`, and starts from one of `snapshots`."""

    def __init__(self, engine: Engine, log_size: int = LOG_SIZE) -> None:
        self._engine = engine
        self.log = ChangeLog(engine, log_size)
        self.snapshots = Snapshots(engine, self.log)
        self._encodings = Encodings(_ENTRY_ENCODINGS)
        self._turns = Turns()  # its own, so that a change does not queue behind snapshots
        self._redactor = Redactor(engine.state.secret_key)
        self._streams: set[Stream] = set()
        self._waiting = trio.lowlevel.ParkingLot()
        self._past_resyncs = 0

    async def run(self) -> None:
        """Keep the log, and wake the readers."""
        self._engine.collectors.append(self._metrics)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.log.run)
                while True:
                    await self.log.news.wait()
                    await wake_in_passes(self._waiting)
                    if len(self._streams) > 1:
                        await trio.sleep(min(len(self._streams) * _REST_PER_READER, _LONGEST_REST))
        finally:
            self._engine.collectors.remove(self._metrics)

    def open(
        self,
        query: Query,
        *,
        since: str | None = None,
        heartbeat: float = 10,
        binary: bool = False,
        packed: Collection[str] = (),
    ) -> Stream:
        """Raises NotReady or BadQuery. `packed` names the origins whose kinds the reader can unpack."""
        self.log.start()
        encoder = Encoder(self._engine, self._redactor, self._encodings, binary=binary, packed=packed)
        return Stream(self._engine, self.log, self.snapshots, encoder, query, since, heartbeat)

    async def serve(self, stream: Stream, send: Send) -> None:
        """Send a stream until cancelled, or until its query has become impossible."""
        self._streams.add(stream)
        self.log.join()
        try:
            await stream.run(send, self.wait_for_news)
        finally:
            self._streams.remove(stream)
            self.log.leave()
            self._past_resyncs += stream.resyncs

    async def wait_for_news(self, until: float) -> None:
        """For a reader that is at the end of the log."""
        with trio.move_on_at(until):
            await self._waiting.park()
        await self._turns.take()

    def _metrics(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        streams = list(self._streams)
        lag = max((self.log.end - stream.position for stream in streams), default=0)
        resyncs = self._past_resyncs + sum(stream.resyncs for stream in streams)
        yield GaugeMetricFamily("cachewatch_stream_readers", "Open watch streams.", value=len(streams))
        yield GaugeMetricFamily("cachewatch_stream_lag", "Log entries that the slowest stream is behind.", value=lag)
        yield GaugeMetricFamily("cachewatch_change_log_bytes", "What the change log keeps alive.", value=self.log.size)
        yield CounterMetricFamily("cachewatch_stream_resyncs", "Times that a reader was told to resync.", value=resyncs)
