"""What the actors send one another. A feed's messages share one path, so none overtakes another."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import attrs
import trio

from cachewatch.cache import FeedState, Op, Row, Steps

from ._source import Feed, Source


@attrs.define(eq=False)
class FeedRun:
    """One feed in service: what its watcher, its translator and the controller share."""

    source: Source
    feed: Feed
    state: FeedState
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    attempt: trio.CancelScope = attrs.Factory(trio.CancelScope)
    broken_batch: Exception | None = None  # why the translator ended the attempt
    next_snapshot_at: float = float("-inf")

    @property
    def stopped(self) -> bool:
        return self.scope.cancel_called


@attrs.frozen
class SnapshotStart:
    pass


@attrs.frozen
class SnapshotEnd:
    version: str | None
    asked_at: float
    sweep: bool


@attrs.frozen
class Resumed:
    pass


@attrs.frozen
class Deltas:
    """One upstream batch."""

    items: Iterable[Any]
    version: str | None


@attrs.frozen
class Ops:
    """A slice of one upstream batch, translated."""

    items: Sequence[Op | Row]
    digests: Sequence[Hashable] | None
    last: bool
    version: str | None


@attrs.frozen
class Failed:
    error: str


@attrs.frozen
class Discovered:
    feeds: Sequence[Feed]


@attrs.frozen
class Call:
    """Work for the controller to do in turn, as the only writer."""

    work: Callable[[], Steps | None]
    #: The feeds whose health it changes, known once it is done. None: any may be concerned.
    concerns: Sequence[FeedState] | None = None


@attrs.frozen
class Flush:
    """Is set once everything before it has been applied."""

    done: trio.Event = attrs.Factory(trio.Event)


_Control: TypeAlias = SnapshotStart | SnapshotEnd | Resumed | Failed | Discovered | Call | Flush
ToTranslator: TypeAlias = Deltas | _Control
ToController: TypeAlias = Ops | _Control
Envelope: TypeAlias = tuple[FeedRun, ToController] | tuple[None, Call | Flush]
