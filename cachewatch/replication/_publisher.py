"""Serves one cache's changes to any number of readers: the current state or a resumption, then the log."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import trio

from cachewatch.base import BadQuery
from cachewatch.cache import (
    Query,
)
from cachewatch.pipeline import Engine
from cachewatch.reading import ChangeLog

from ._describe import Redactor
from ._encoder import Encoder
from ._stream import Send, Stream

# Waking a reader and writing to its socket costs far more than a change does. So the more readers there are, the
# longer changes gather between two rounds of writes.
_REST_PER_READER = 0.00015
_LONGEST_REST = 0.05


class Publisher:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._log = ChangeLog(engine)
        self._redactor = Redactor()
        self._streams: set[Stream] = set()
        self._waiting = trio.lowlevel.ParkingLot()
        self._past_resyncs = 0

    async def run(self) -> None:
        """Keep the log, and wake the readers."""
        self._engine.collectors.append(self._metrics)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._log.run)
                while True:
                    await self._log.news.wait()
                    self._waiting.unpark_all()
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
        rows: bool = False,
    ) -> Stream:
        """Raises NotReady or BadQuery. `packed` names the origins whose kinds the reader can unpack."""
        if rows and binary:
            raise BadQuery("rows", "they come only in JSON")
        self._log.start()
        encoder = Encoder(self._engine, self._redactor, binary=binary, packed=packed, rows=rows)
        return Stream(self._engine, self._log, encoder, query, since, heartbeat)

    async def serve(self, stream: Stream, send: Send) -> None:
        """Send a stream until cancelled, or until its query has become impossible."""
        self._streams.add(stream)
        self._log.join()
        try:
            await stream.run(send, self._waiting.park)
        finally:
            self._streams.remove(stream)
            self._log.leave()
            self._past_resyncs += stream.resyncs

    def _metrics(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        streams = list(self._streams)
        lag = max((self._log.end - stream.position for stream in streams), default=0)
        resyncs = self._past_resyncs + sum(stream.resyncs for stream in streams)
        yield GaugeMetricFamily("cachewatch_stream_readers", "Open watch streams.", value=len(streams))
        yield GaugeMetricFamily("cachewatch_stream_lag", "Log entries that the slowest stream is behind.", value=lag)
        yield CounterMetricFamily("cachewatch_stream_resyncs", "Times that a reader was told to resync.", value=resyncs)
