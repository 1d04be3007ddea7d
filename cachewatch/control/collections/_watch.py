"""What a collection knows of its source, kept current in the background.

Each document has a task that reads it again and wakes the collection only if it differs, so a pass costs no read and
an idle collection no pass. Each has its own retry delay too, which no other document's success resets.
"""

import functools
import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from typing import TypeVar

import attrs
import trio

from cachewatch.control.reconcile import brief
from cachewatch.store import same_data
from cachewatch.tasks import Backoff, Signal

from ._sources import Document, ReadFailed, RecordSource

T = TypeVar("T")

_READS_AT_ONCE = 8
_READ_TIMEOUT = 60
_PATIENCE = 5
_RETRY_DELAYS = (2, 30)


@attrs.frozen
class ReadResult:
    """A document, a failure (`ReadFailed.reason`) with its message, or neither: the document is absent."""

    document: Document | None = None
    failure: str | None = None
    message: str = ""
    #: Of an index alone: the source's identity, and whether two reads in a row gave this.
    identity: str | None = None
    settled: bool = attrs.field(default=False, eq=False)
    asked_at: float = attrs.field(default=-math.inf, eq=False)

    @property
    def age(self) -> float:
        """Seconds since the read began. The document may have changed in any of them."""
        return trio.current_time() - self.asked_at

    @property
    def absent(self) -> bool:
        return self.document is None and self.failure is None

    def same_as(self, other: "ReadResult") -> bool:
        ours, theirs = self.document, other.document
        return self == other and (ours is theirs or not ours or not theirs or same_data(ours.data, theirs.data))


_UNREAD = ReadResult(failure="transient", message="it is still being read")


class _Follower:
    """The latest reading of one document."""

    def __init__(self, read: Callable[[ReadResult], Awaitable[ReadResult]], interval: float) -> None:
        self.reading = _UNREAD
        self.was_read = trio.Event()
        #: The next read wakes the collection, whatever it gives.
        self.is_wanted = False
        self.hurry = Signal()
        self.scope = trio.CancelScope()
        self._read = read
        self._interval = interval

    async def follow(self, on_read: Callable[["_Follower", ReadResult], None]) -> None:
        """`on_read` is given the reading before."""
        backoff = Backoff(*_RETRY_DELAYS)
        with self.scope:
            while True:
                asked_at = trio.current_time()
                before, self.reading = self.reading, attrs.evolve(await self._read(self.reading), asked_at=asked_at)
                self.was_read.set()
                on_read(self, before)
                if not (failing := self.reading.failure not in (None, "invalid")):
                    backoff.reset()
                await self.hurry.wait(trio.current_time() + (backoff.next_delay() if failing else self._interval))


class IndexWatch:
    """One collection's view of an index and its records. Its methods are for one task at a time."""

    def __init__(self, source: RecordSource, path: str, nursery: trio.Nursery, wake: Callable[[], None]) -> None:
        self._source = source
        self._path = path
        self._nursery = nursery
        self._wake = wake
        self._limiter = trio.CapacityLimiter(_READS_AT_ONCE)
        self._records: dict[str, _Follower] = {}
        self._records_are_for = ReadResult()
        self._awaited: set[_Follower] = set()  # by a pass, which needs no waking for them
        self._index = _Follower(self._read_index, source.poll_interval)
        nursery.start_soon(self._index.follow, self._index_was_read)

    async def index(self) -> ReadResult:
        """Waits only if nothing is known yet."""
        await self._wait_for_first_reads([self._index])
        return self._index.reading

    def wake_when_settled(self) -> None:
        self._index.is_wanted = True

    def read_again(self, path: str) -> None:
        """Read the index or a followed record now, and then wake the collection."""
        follower = self._index if path == self._path else self._records[path]
        follower.is_wanted = True
        follower.hurry.set()

    async def records(self, paths: Collection[str], index: ReadResult) -> dict[str, ReadResult]:
        """Follow these records from now on, and no others. Waits only for those that are not known."""
        before, self._records_are_for = self._records_are_for, index
        is_new = not index.same_as(before)
        keeps_absences = not is_new and index.document is not None and index.document.version != ""
        for path, follower in list(self._records.items()):
            is_outdated = index.identity != before.identity or (follower.reading.absent and not keeps_absences)
            if path not in paths or is_outdated:
                self._records.pop(path).scope.cancel()
            elif is_new:
                follower.hurry.set()
        added = {
            path: _Follower(functools.partial(self._read_record, path), self._source.recheck_interval)
            for path in paths
            if path not in self._records
        }
        for follower in added.values():
            self._nursery.start_soon(follower.follow, self._was_read)
        self._records |= added
        followers = dict(self._records)
        await self._wait_for_first_reads(added.values())
        return {path: follower.reading for path, follower in followers.items()}

    def drop_records(self) -> None:
        while self._records:
            self._records.popitem()[1].scope.cancel()

    def close(self) -> None:
        self.drop_records()
        self._index.scope.cancel()

    async def _wait_for_first_reads(self, followers: Iterable[_Follower]) -> None:
        """Not for long: a slow document must hold up neither the others nor other collections."""
        self._awaited = {follower for follower in followers if not follower.was_read.is_set()}
        try:
            with trio.move_on_after(_PATIENCE):
                for follower in self._awaited:
                    await follower.was_read.wait()
        finally:
            self._awaited = set()

    def _was_read(self, follower: _Follower, before: ReadResult) -> None:
        if follower not in self._awaited and (follower.is_wanted or not follower.reading.same_as(before)):
            follower.is_wanted = False
            self._wake()

    def _index_was_read(self, follower: _Follower, before: ReadResult) -> None:
        if follower.reading.same_as(before):
            follower.reading = attrs.evolve(follower.reading, settled=True)
        self._was_read(follower, before)

    async def _read_record(self, path: str, known: ReadResult) -> ReadResult:
        async with self._limiter:
            return await self._read(path, known)

    async def _read_index(self, known: ReadResult) -> ReadResult:
        try:
            identity = await _in_time(self._source.identity)
        except Exception as error:
            return _failed(error)
        if not identity:
            return ReadResult()
        reading = await self._read(self._path, known if identity == known.identity else ReadResult())
        return attrs.evolve(reading, identity=identity)

    async def _read(self, path: str, known: ReadResult) -> ReadResult:
        try:
            document = await _in_time(functools.partial(self._source.read, path, known.document))
            if not (document is None or (isinstance(document, Document) and isinstance(document.data, Mapping))):
                raise TypeError(f"expected read() to give a Document of a mapping, or None, for {path}")
        except Exception as error:
            return _failed(error)
        return ReadResult(document)


async def _in_time(call: Callable[[], Awaitable[T]]) -> T:
    with trio.move_on_after(_READ_TIMEOUT):
        return await call()
    raise ReadFailed(f"the source did not answer within {_READ_TIMEOUT} s", "transient")


def _failed(error: Exception) -> ReadResult:
    if isinstance(error, ReadFailed):
        return ReadResult(failure=error.reason, message=brief(error))
    is_transient = isinstance(error, ConnectionError | TimeoutError | trio.TooSlowError)
    return ReadResult(failure="transient" if is_transient else "other", message=brief(error))
