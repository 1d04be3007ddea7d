"""The wake-up of a task that works until nothing is left to do."""

import math

import trio


class Signal:
    """Holds one wake-up: setting it never blocks, and one that comes while the task is busy is not lost."""

    __slots__ = ("_is_set", "_waiting")

    def __init__(self) -> None:
        self._is_set = False
        self._waiting = trio.lowlevel.ParkingLot()

    def set(self) -> None:
        self._is_set = True
        if self._waiting:
            self._waiting.unpark_all()

    async def wait(self, until: float = math.inf) -> None:
        if self._is_set:
            await trio.lowlevel.checkpoint()
        elif until == math.inf:
            await self._waiting.park()
        else:
            with trio.move_on_at(until):
                await self._waiting.park()
        self._is_set = False
