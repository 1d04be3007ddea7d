"""Keeps the event loop quick however many tasks have work to do."""

import math
from collections import defaultdict

import trio

_WOKEN_PER_PASS = 100


class Turns:
    """Trio runs every task that is ready before it looks at the sockets again, so a thousand short slices of work add
    up to one long pause. Tasks that take a turn before each slice share `share` seconds of a pass, and the rest queue.

    A turn is not given back, so a task that goes on to wait for a slow client holds up no other.
    """

    def __init__(self, share: float = 0.002) -> None:
        self._share = share
        self._open_until = -math.inf
        self._one_is_next = False
        self._queues = defaultdict[int, trio.lowlevel.ParkingLot](trio.lowlevel.ParkingLot)

    async def take(self, rank: int = 0) -> None:
        """Of those that queue, the lowest rank goes first. It is no checkpoint while the share lasts."""
        if trio.current_time() < self._open_until:
            return
        if self._one_is_next:
            await self._queues[rank].park()
        else:
            self._one_is_next = True
            await trio.lowlevel.cancel_shielded_checkpoint()
        self._one_is_next = self._wake_next()
        if (now := trio.current_time()) >= self._open_until:
            self._open_until = now + self._share

    def _wake_next(self) -> bool:
        for rank in sorted(self._queues):
            if self._queues[rank].unpark():
                return True
            del self._queues[rank]
        return False


async def wake_in_passes(waiting: trio.lowlevel.ParkingLot) -> int:
    """Wake as many as wait now, a few in each pass of the loop, and say how many that is."""
    count = len(waiting)
    for woken in range(0, count, _WOKEN_PER_PASS):
        if woken:
            await trio.lowlevel.checkpoint()
        waiting.unpark(count=_WOKEN_PER_PASS)
    return count
