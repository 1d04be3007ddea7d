"""The translator actor: turns a feed's deltas into ops, a slice at a time."""

import logging
from collections.abc import Hashable
from itertools import islice
from typing import Any

import attrs
import trio

from cachewatch.base import describe_error, most_telling
from cachewatch.cache import SLICE, Bad, Forget, Ignored, Op, Patch, Patches, Put, Remove, Row

from ._controller import Deltas, Envelope, Failed, FeedRun, Ops, SnapshotEnd, SnapshotStart, ToTranslator
from ._source import Feed

log = logging.getLogger("cachewatch")

TRACE = 5

_OPS = frozenset({Put, Remove, Forget, Patch, Patches, Bad, Ignored})
_NOTHING = Ignored("")


@attrs.define(eq=False)
class Translator:
    _feed: Feed
    _run: FeedRun
    _controller: trio.MemorySendChannel[Envelope]
    _in_snapshot: bool = False
    _broken: bool = False
    _known: dict[Hashable, Row] | None = None  # by digest, while a snapshot lasts

    async def run(self, inbox: trio.MemoryReceiveChannel[ToTranslator]) -> None:
        while True:
            await self._handle(await inbox.receive())  # no variable here may keep a huge batch alive

    async def _handle(self, message: ToTranslator) -> None:
        if isinstance(message, Deltas):
            if not self._broken:
                await self._translate_batch(message)
            return
        if isinstance(message, SnapshotStart | SnapshotEnd | Failed):
            self._in_snapshot, self._known = isinstance(message, SnapshotStart), None
        if isinstance(message, Failed):
            self._broken = False
        if not self._broken:  # above all, not the end of a snapshot that we could not read whole
            await self._controller.send((self._run, message))

    async def _translate_batch(self, batch: Deltas) -> None:
        if self._in_snapshot and self._known is None and self._feed.digest is not None:
            self._known = await self._rows_by_digest()
        try:
            deltas = iter(batch.items)
            chunk = list(islice(deltas, SLICE))
            while True:
                ops, digests = self._translate(chunk)
                chunk = list(islice(deltas, SLICE))
                envelope = (self._run, Ops(ops, digests, not chunk, batch.version))
                try:
                    self._controller.send_nowait(envelope)
                except trio.WouldBlock:
                    await self._controller.send(envelope)
                if not chunk:
                    return  # to the inbox, which is a checkpoint
                await trio.lowlevel.checkpoint()
        except Exception as error:
            self._broken = True
            self._run.broken_batch = error if not isinstance(inner := most_telling(error), Exception) else inner
            self._run.attempt.cancel()

    async def _rows_by_digest(self) -> dict[Hashable, Row]:
        known: dict[Hashable, Row] = {}
        if not self._run.state.confirmed:  # the rows may be a predecessor's, which made other values of the same deltas
            return known
        paused_at = 0
        for partition in list(self._run.state.partitions.values()):
            known.update({row.digest: row for row in partition.rows.values() if row.feed is self._run.state})
            if len(known) - paused_at > 20 * SLICE:
                paused_at = len(known)
                await trio.lowlevel.checkpoint()
        known.pop(None, None)
        return known

    def _translate(self, deltas: list[Any]) -> tuple[list[Op | Row | Patches], list[Hashable] | None]:
        translate, digest_of, known = self._feed.translate, self._feed.digest, self._known
        ops: list[Op | Row | Patches] = []
        digests: list[Hashable] = []
        digest: Hashable = None
        for delta in deltas:
            try:
                if digest_of is not None:
                    digest = digest_of(delta)
                    if known and (row := known.get(digest)) is not None:
                        ops.append(row)
                        digests.append(digest)
                        continue
                result: Any = translate(delta)
            except Exception as error:
                result = Bad(describe_error(error))
            if type(result) in _OPS:
                ops.append(result)
                digests.append(digest)
            else:
                several = [_checked(op) for op in result] if isinstance(result, list | tuple) else [_checked(result)]
                ops += several
                digests += [None] * len(several)
        if log.isEnabledFor(TRACE):
            for op in ops:
                log.log(TRACE, "%s: %s", self._run.state, self._describe(op))
        return ops, digests if digest_of is not None else None

    def _describe(self, op: Op | Row | Patches) -> str:
        if isinstance(op, Row):
            return f"unchanged {op.key.kind} {op.name} in {op.key.scope!r}"
        if isinstance(op, Patches):
            return f"patch {op.kind} {', '.join(op.edits)} in {op.scope!r}"
        if isinstance(op, Bad | Ignored):
            return repr(op)
        text = f"{type(op).__name__.lower()} {op.kind} {op.name} in {op.scope!r}"
        table = self._run.state.source.tables.get(op.kind)
        if not isinstance(op, Put) or table is None:
            return text
        try:
            return f"{text}: {table.kind.to_json(table.redacted(op.value)).decode()}"
        except Exception:  # the controller reports it as a bad item
            return text


def _checked(op: Any) -> Op:
    if op is None:
        return _NOTHING
    checked: Op = op if type(op) in _OPS else Bad(f"expected Put, Remove or another op, got a {type(op).__name__}")
    return checked
