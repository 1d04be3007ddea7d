"""Sends a list of any length and size, while holding little for a client that reads slowly."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from cachewatch.cache import SLICE, Row, weigh
from cachewatch.tasks import Signal, Turns, open_background

from ._routing import HTTPError, Response, Send, Served

T = TypeVar("T")

_ITEMS_PER_PIECE = 100
_PIECE_SIZE = 256 * 1024
_MAX_REPLACED_SIZE = 2**20


def list_response(
    turns: Turns,
    start: bytes,
    items: list[T],
    encode: Callable[[T], bytes],
    meanwhile: Callable[[], Awaitable[None]] | None = None,
) -> Response:
    """A JSON object whose last member is the list, which `start` opens. It empties `items` as it goes."""

    async def stream(send: Send) -> None:
        async with open_background() as nursery:
            if meanwhile is not None:
                nursery.start_soon(meanwhile)
            await send(start)
            while items:
                await turns.take()
                await send(_take_piece(items, encode))

    start += _take_piece(items, encode)
    return Response(stream=stream, finite=True) if items else Response(start)


def rows_response(served: Served, start: bytes, rows: list[Row], encode: Callable[[Row], bytes]) -> Response:
    """Rows never change, so the list stays consistent however slowly it is read."""
    return list_response(served.engine.turns, start, rows, encode, lambda: refuse_to_hoard(served, rows))


def _take_piece(items: list[T], encode: Callable[[T], bytes]) -> bytes:
    encoded, size = [], 0
    for item in items[:_ITEMS_PER_PIECE]:
        encoded.append(encode(item))
        if (size := size + len(encoded[-1])) >= _PIECE_SIZE:
            break
    del items[: len(encoded)]
    return b",".join(encoded) + (b"," if items else b"]}\n")


async def refuse_to_hoard(served: Served, rows: list[Row]) -> None:
    """Values that have been replaced cost nothing while the log has them too. After that, they are this reader's."""
    log, passed = served.publisher.log, Signal()
    while True:
        with log.hold(passed.set):
            await passed.wait()
        size = 0
        for first in range(0, len(rows), SLICE):
            await served.engine.turns.take()
            size += sum(weigh(row.value) for row in rows[first : first + SLICE] if not row.is_current)
        if size > _MAX_REPLACED_SIZE:
            raise HTTPError(503, "busy", "the client reads more slowly than the list changes")
